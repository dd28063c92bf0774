"""One evaluation of the plain denoiser. Images are `(planes, height, width)`, and scalars `(planes, 1, 1)`."""

from typing import NamedTuple

from ampkit.priors.imaging.network import Network
from ampkit.priors.unet import BackendArray

_MIN_RELATIVE_SIGMA = 0.004  # The lowest noise level of its training, relative to the image's standard deviation.
_MAX_INPUT = 2000.0  # In noise standard deviations. It keeps a hot pixel within half precision.
_MIN_LOCAL_SIGMA = 0.02  # Of the mean level: the network reads any less as no noise.


class NoisyPlanes(NamedTuple):
    """Images whose noise has a mean variance of one."""

    images: BackendArray
    local_sigma: BackendArray  # Each pixel's noise standard deviation.
    skewness: BackendArray  # Of each pixel's noise before it was stabilized: one over the root of its photon count.
    correlations: tuple[BackendArray, BackendArray]  # Of the noise in adjacent rows, and in adjacent columns.
    neighbors: tuple[BackendArray, BackendArray] | None = None  # The adjacent planes of a volume.
    has_neighbors: BackendArray | float = 0.0


def apply_denoiser(network: Network, noisy: NoisyPlanes) -> tuple[BackendArray, BackendArray]:
    """Return the posterior mean and variance of each pixel."""
    xp = network.backend.namespace
    images = noisy.images
    ones = xp.ones_like(images)
    centered = images - images.mean((1, 2))[:, None, None]
    contrast = xp.sqrt((centered**2).mean((1, 2)))[:, None, None]
    trained_sigma = xp.clip(_MIN_RELATIVE_SIGMA * contrast, 1, None)

    # Correlated noise leaves the highest frequencies clean, so the network also sees those amplified.
    row_gain, column_gain = (correlation / (1.1 - correlation) for correlation in noisy.correlations)
    sharpened = row_gain * _compute_curvature(network, centered.mT).mT
    sharpened = sharpened + column_gain * _compute_curvature(network, centered)
    differences = [xp.zeros_like(images)] * 2
    if noisy.neighbors is not None:
        differences = [noisy.has_neighbors * (neighbor - images) for neighbor in noisy.neighbors]
    scaled = [centered, sharpened / 2, (differences[0] + differences[1]) / 2, (differences[0] - differences[1]) / 2]
    scaled = [xp.clip(values / trained_sigma, -_MAX_INPUT, _MAX_INPUT) for values in scaled]
    correlation_maps = [correlation * ones for correlation in noisy.correlations]
    inputs = [scaled[0], noisy.local_sigma * ones, *scaled[1:], noisy.skewness * ones, *correlation_maps]

    row_correlation, column_correlation = noisy.correlations
    product = row_correlation * column_correlation
    mean_skewness = inputs[5].mean((1, 2))[:, None, None]
    features = [*noisy.correlations, product, product**2, mean_skewness, noisy.has_neighbors + 0 * contrast]
    outputs = network.evaluate(inputs, xp.concat(features, axis=1)[:, :, 0])

    fade = trained_sigma**-2  # Below the trained levels, Tweedie's formula says how the correction shrinks.
    is_noisy = noisy.local_sigma > _MIN_LOCAL_SIGMA
    mean = images + is_noisy * fade * trained_sigma * outputs[:, 0]
    log_odds = xp.clip(outputs[:, 1] / xp.clip(noisy.local_sigma, _MIN_LOCAL_SIGMA, None), -20, 20)
    prior_precision = fade * xp.exp(-log_odds) + 1 / (16 * xp.clip(contrast, 1, None) ** 2)
    return mean, noisy.local_sigma**2 / (1 + prior_precision)


def _compute_curvature(network: Network, images: BackendArray) -> BackendArray:
    """The negative second difference along the last axis, with the edges repeated."""
    padded = network.backend.namespace.concat([images[..., :1], images, images[..., -1:]], axis=-1)
    return 2 * images - padded[..., :-2] - padded[..., 2:]
