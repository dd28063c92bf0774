"""A measured point spread function, prepared for deconvolution."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from ampkit.backend import checks
from ampkit.backend.arrays import square_magnitude
from ampkit.backend.types import Array, Shape
from ampkit.operators.convolution import check_psf

_MIN_CORNER_SIDE = 3  # A smaller corner of a PSF cannot show whether it is flat.
_DETECTION_THRESHOLD = 5.5  # Standard deviations by which light differs from the pedestal.
_MIN_REGION_FRACTION = 0.01  # Of the light. A separate region with less is a hot pixel or a stray bead.
_MAX_TRIMMED_FRACTION = 1e-5  # Of the sum of magnitudes, on each axis.
_CORE_ENERGY_FRACTION = 0.99


class PreparedPsf(NamedTuple):
    kernels: Array  # (1 or channels, *spatial axes), centred at `size // 2`, each with a sum of one.
    pedestals: Array  # (1 or channels,): the level that was subtracted from each.

    @property
    def core_shape(self) -> Shape:
        """The centred box that holds nearly all of the kernels' energy. Outside it they only spread a smooth haze."""
        return _find_centered_box(square_magnitude(self.kernels), 1 - _CORE_ENERGY_FRACTION)


def prepare_psf(psf: Any, shape: Shape, channel_axis: int | None = None, dark: float | None = None) -> PreparedPsf:
    """Centre a PSF whose origin is index 0, remove its pedestal and the noise on it, trim it and normalise it.

    Args:
        psf: It has the spatial axes of `shape`, of any length, and may also have its colour axis.
        shape: The shape of one image or volume.
        channel_axis: The axis of `shape` that holds colour.
        dark: The pedestal. None estimates it, and 0 subtracts nothing.

    Raises:
        ValueError: If `psf` has the wrong number of axes, is zero, or has no positive sum above `dark`.
    """
    dark = None if dark is None else checks.check_number("dark", dark)
    kernels = _move_origin_to_center(check_psf(psf, shape, channel_axis))
    pedestals = np.zeros(len(kernels))
    for channel, kernel in enumerate(kernels):
        level, is_lit = (0.0, True) if dark == 0 else _separate_pedestal(kernel)
        pedestals[channel] = level if dark is None else dark
        kernels[channel] = (kernel - pedestals[channel]) * is_lit
    box = _find_centered_box(abs(kernels), _MAX_TRIMMED_FRACTION)
    starts = np.array(kernels.shape[1:]) // 2 - np.array(box) // 2
    kernels = kernels[:, *map(slice, starts, starts + box, strict=True)]
    axes = tuple(range(1, kernels.ndim))
    sums = kernels.sum(axes, keepdims=True).real
    if dark and (sums <= 0).any():
        raise ValueError(f"psf must have a positive sum after subtracting dark={dark:g}, got {sums.min():g}")
    # A kernel that sums to about zero, such as a derivative, has no gain to normalise.
    has_gain = sums > 1e-3 * abs(kernels).sum(axes, keepdims=True)
    return PreparedPsf(kernels / np.where(has_gain, sums, 1), pedestals)


def _compute_profiles(values: Array) -> list[Array]:
    """For each spatial axis of `(channels, *spatial axes)` values, the share of their sum at each index."""
    shares = values / (values.sum() or 1)
    return [np.moveaxis(shares, axis, 0).reshape(values.shape[axis], -1).sum(1) for axis in range(1, values.ndim)]


def _find_centered_box(values: Array, excluded_fraction: float) -> Shape:
    """The smallest shape, centred at `size // 2`, that leaves out at most this share of `values` on each axis."""
    box = []
    for profile in _compute_profiles(values):
        shells = np.bincount(abs(np.arange(len(profile)) - len(profile) // 2), profile)
        radius = np.count_nonzero(np.cumsum(shells[:0:-1]) > excluded_fraction)
        box.append(min(2 * int(radius) + 1, len(profile)))
    return tuple(box)


def _move_origin_to_center(kernels: Array) -> Array:
    """Apply `fftshift` to a PSF whose light is in the corners of the plane, and wraps round its edges."""
    contrast = kernels.real - np.median(kernels.real, range(1, kernels.ndim), keepdims=True)
    # The fourth power leaves the peak, and discounts the noise of a large frame.
    profiles = _compute_profiles((contrast / (abs(contrast).max() or 1)) ** 4)
    is_at_origin = [profile[abs(np.fft.fftfreq(len(profile))) < 0.2].sum() > 0.8 for profile in profiles]
    axes = [axis + 1 for axis, is_shifted in enumerate(is_at_origin) if is_shifted]
    if min(kernels.shape[1:][-2:]) <= _MIN_CORNER_SIDE or not all(is_at_origin[-2:]):
        return kernels
    # A one-sided kernel also starts at index 0, but the entry before it is as dark as the middle.
    wraps = any(profiles[axis - 1][-1] > 1e-8 + 100 * np.median(profiles[axis - 1]) for axis in axes)
    return np.fft.fftshift(kernels, axes) if wraps else kernels


def _find_darkest_corner(kernel: Array) -> Array:
    """The darkest patch in a corner of the planes. A 3-D PSF is darkest there near focus."""
    sides = [max(length // 16, _MIN_CORNER_SIDE) for length in kernel.shape]
    depths = [[slice(start, start + sides[0]) for start in range(0, len(kernel), sides[0])]] * (kernel.ndim - 2)
    ends = [(slice(side), slice(-side, None)) for side in sides[-2:]]
    return min((kernel[window] for window in product(*depths, *ends)), key=np.median)


def _separate_pedestal(kernel: Array) -> tuple[float, Array | bool]:
    """The flat level under a measured PSF, and where its light stands out from that. Otherwise zero, and everywhere."""
    if np.iscomplexobj(kernel) or min(kernel.shape[-2:]) < 4 * _MIN_CORNER_SIDE:
        return 0.0, True
    corner = _find_darkest_corner(kernel)
    level = float(np.median(corner))
    height = kernel.max() - level
    # Noise is neither smooth nor symmetric, whereas the tail of a computed PSF is at least one of the two.
    centered = kernel[..., 1 - kernel.shape[-2] % 2 :, 1 - kernel.shape[-1] % 2 :]
    asymmetry = np.std(centered - np.flip(centered, (-2, -1)))
    roughness = min(np.sqrt(np.mean(np.diff(corner, 2) ** 2) / 6), asymmetry)
    is_flat = np.median(abs(corner - level)) <= 2 * roughness + 1e-3 * min(abs(level), height)
    if not is_flat or not corner.any():
        return 0.0, True
    noise_std = _estimate_noise_std(kernel[..., : corner.shape[-2], :], corner)
    # A level below its own variation is a diffraction ring, unless the pedestal was subtracted and left its noise.
    is_ring = level < noise_std and corner.min() >= 0
    if is_ring or height <= _DETECTION_THRESHOLD * noise_std:
        return 0.0, True
    background = corner
    for _ in range(3):  # The level's error is multiplied by the number of pixels, so it needs all of the dark ones.
        is_lit = _detect_light(kernel - level, noise_std, background.size)
        if not is_lit.any():
            return 0.0, True
        if np.count_nonzero(~is_lit) <= corner.size:
            break
        background = kernel[~is_lit]
        level = float(background.mean())
    labels, _ = ndimage.label(is_lit)
    region_sums = np.bincount(labels.ravel(), (abs(kernel - level) * is_lit).ravel())
    return level, (region_sums > _MIN_REGION_FRACTION * region_sums.sum())[labels]


def _estimate_noise_std(edge: Array, corner: Array) -> float:
    """A robust estimate from second differences along `edge`, and no less than the spread in `corner`."""
    spread = np.quantile(abs(corner - np.median(corner)), 0.68)
    return float(max(np.median(abs(np.diff(edge, 2))) / (0.6745 * 6**0.5), spread))


def _detect_light(excess: Array, noise_std: float, level_sample_count: int) -> Array:
    """Where `excess` is significant at some scale, apart from what a finer scale has found."""
    is_lit = np.zeros(excess.shape, bool)
    side = 1
    while side < max(excess.shape) / 2:
        box = np.minimum(side, excess.shape)
        mean = ndimage.uniform_filter(np.where(is_lit, 0, excess), box, mode="constant") if side > 1 else excess
        mean_std = noise_std * np.sqrt(1 / box.prod() + 1 / level_sample_count)
        is_lit |= ndimage.maximum_filter(abs(mean) > _DETECTION_THRESHOLD * mean_std + 1e-12 * excess.max(), side + 2)
        side = 2 * side + 1
    return is_lit
