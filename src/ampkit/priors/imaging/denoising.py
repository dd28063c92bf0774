"""Denoising an image or a volume with the plain denoiser, for each channel's noise model."""

from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.devices import to_numpy
from ampkit.denoisers.planes import compute_color_rotation
from ampkit.noise.estimation import estimate_noise, estimate_white_noise
from ampkit.noise.model import NoiseModel
from ampkit.noise.patches import find_noiseless_pixels
from ampkit.priors.imaging.denoiser import NoisyPlanes, apply_denoiser
from ampkit.priors.imaging.layout import PlaneLayout, combine_orientations
from ampkit.priors.imaging.network import Network
from ampkit.priors.unet import BackendArray
from ampkit.steps import SignalSpec

_MAX_ROTATED_SKEWNESS = 0.6
_MIN_SIGMA = 1e-3  # Of a rotated channel, such as the chrominance of a grey image, relative to the channels' noise.


class PlaneNoise(NamedTuple):
    """The noise of `(channels, depth, height, width)` planes."""

    models: list[NoiseModel]  # One for each channel.
    is_learned: bool = False  # It may then be correlated between channels and between planes, which is measured.
    local_sigma: BackendArray | None = None  # A factor on each pixel's standard deviation.

    @staticmethod
    def create_white(layout: PlaneLayout, noise_var: float) -> PlaneNoise:
        return PlaneNoise([NoiseModel(0.0, noise_var / (1 + layout.spec.is_complex))] * layout.channel_count)

    def compute_mean_variance(self, layout: PlaneLayout, planes: BackendArray) -> float:
        """Return the mean noise variance of an entry of the signal, which may be complex."""
        pairs = zip(self.models, planes, strict=True)
        variances = [max(model.gain * float(values.mean()) + model.intercept, 0) for model, values in pairs]
        return float(np.mean(variances)) * (1 + layout.spec.is_complex)

    def describe(self, spec: SignalSpec, unit: float) -> dict[str, Any]:
        """Return the entries of `Result.learned`, each with a value for every channel if there is a colour axis."""
        models = self.models
        if spec.is_complex:
            models = [model._replace(intercept=2 * model.intercept) for model in models[: len(models) // 2]]
        entries = [model.describe(unit) for model in models]
        if spec.channel_axis is None:
            return entries[0]
        return {name: np.array([entry[name] for entry in entries]) for name in entries[0]}


def learn_plane_noise(layout: PlaneLayout, planes: BackendArray) -> PlaneNoise:
    """Return each channel's noise model. Regions that are exactly constant, such as padding, have no noise."""
    values = to_numpy(planes)
    is_complex = layout.spec.is_complex
    # The two parts of a complex channel share their noise, whose level does not follow either of them.
    channels = values.reshape(1 + is_complex, -1, *values.shape[1:]).swapaxes(0, 1)
    frames = np.moveaxis(channels, 2 + layout.normal_axes[0], 2)
    models = [estimate_noise(x, allows_gain=not is_complex) or estimate_white_noise(x) for x in frames]
    models *= 1 + is_complex
    is_noiseless = np.stack(list(map(find_noiseless_pixels, values, models, strict=True)))
    if not is_noiseless.any():
        return PlaneNoise(models, is_learned=True)
    return PlaneNoise(models, True, layout.network_device.convert((~is_noiseless).astype(np.float32)))


def denoise_planes(
    network: Network, layout: PlaneLayout, planes: BackendArray, noise: PlaneNoise
) -> tuple[BackendArray, BackendArray]:
    """Return the posterior mean and variance: stabilize the noise, rotate the colours, and denoise each channel."""
    xp = network.backend.namespace
    stabilizers = [model.create_stabilizer(float(x.mean())) for model, x in zip(noise.models, planes, strict=True)]
    stabilized = [stabilizer.apply(values) for stabilizer, values in zip(stabilizers, planes, strict=True)]
    images, skewness = (xp.stack(parts) for parts in zip(*stabilized, strict=True))
    # Channels of a few photons stay apart: the noise of their differences is far from Gaussian.
    is_rotated = max(abs(stabilizer.skewness) for stabilizer in stabilizers) < _MAX_ROTATED_SKEWNESS
    rotation = compute_color_rotation(layout.spec) if is_rotated else np.eye(len(planes), dtype=np.float32)
    rotation = layout.network_device.convert(rotation)
    images = xp.tensordot(rotation, images, 1)
    # A sum of channels has the photons of them all, and a difference has no skew.
    skewness = xp.tensordot(rotation**3, skewness, 1)
    local_sigma = xp.ones_like(images[:, :1, :1, :1])
    if noise.local_sigma is not None:
        local_sigma = xp.sqrt(xp.tensordot(rotation**2, noise.local_sigma**2, 1))

    estimates = []
    for index, volume in enumerate(images):
        model = noise.models[index]._replace(gain=0.0, intercept=1.0)
        if noise.is_learned and is_rotated and len(images) > 1 + layout.spec.is_complex:
            model = estimate_noise(np.moveaxis(to_numpy(volume), layout.normal_axes[0], 0), allows_gain=False) or model
        correlations = np.insert(model.correlations, layout.normal_axes[0], 0.0).tolist()
        if noise.is_learned and len(layout.normal_axes) > 1:
            across = estimate_noise(to_numpy(volume).swapaxes(0, 1), allows_gain=False)
            correlations[0] = across.correlations[0] if across else 0.0
        # No noise exceeds the whole variance. Told otherwise, the network would add artefacts of that size. Rare
        # photons have less than unit variance when stabilized, but it is trained on that.
        max_sigma = np.inf if noise.models[index].gain else 1.1 * float(volume.std())
        sigma = max(min(model.intercept**0.5, max_sigma), _MIN_SIGMA)
        arrays = volume / sigma, local_sigma[index], skewness[index]
        mean, variance = combine_orientations(
            [_denoise_across(network, axis, correlations, *arrays) for axis in layout.normal_axes]
        )
        # Coarse noise passes a denoiser, so the error grows with it.
        estimates.append((sigma * mean, sigma**2 * model.possible_excess * variance))

    mean = xp.tensordot(rotation.T, xp.stack([estimate[0] for estimate in estimates]), 1)
    variance = xp.tensordot(rotation.T**2, xp.stack([estimate[1] for estimate in estimates]), 1)
    moments = [stabilizer.invert(*pair) for stabilizer, *pair in zip(stabilizers, mean, variance, strict=True)]
    mean, variance = (xp.stack(parts) for parts in zip(*moments, strict=True))
    return (mean if noise.local_sigma is None else xp.where(noise.local_sigma > 0, mean, planes)), variance


def _denoise_across(
    network: Network, axis: int, correlations: list[float], *volumes: BackendArray
) -> tuple[BackendArray, BackendArray]:
    """Denoise the planes across `axis`, given a volume with unit noise, its local σ and its skewness."""
    xp = network.backend.namespace
    images, local_sigma, skewness = (xp.moveaxis(volume, axis, 0) for volume in volumes)
    one = xp.ones_like(images[:, :1, :1])
    row_correlation, column_correlation = np.delete(correlations, axis).tolist()
    noisy = NoisyPlanes(images, local_sigma, skewness, (row_correlation * one, column_correlation * one))
    if len(images) > 2 and not correlations[axis]:  # It has learned to use neighbours whose noise is independent.
        neighbors = xp.concat([images[1:2], images[:-1]]), xp.concat([images[1:], images[-2:-1]])
        noisy = noisy._replace(neighbors=neighbors, has_neighbors=1.0)
    mean, variance = apply_denoiser(network, noisy)
    return xp.moveaxis(mean, 0, axis), xp.moveaxis(variance, 0, axis)
