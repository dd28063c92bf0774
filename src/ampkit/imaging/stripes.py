"""Stripes: the offset and gain of each detector element, which become rings in a reconstruction.

The views are averaged in blocks of neighbouring angles, and each block is high-pass filtered along the detector. A
stripe is the same in every block and unrelated to its neighbours. The object's detail differs between blocks or, if it
is centred on the axis, spans several elements. Each has a variance, and the offset is their Wiener estimate.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage

from ampkit.backend.types import Array

_BLOCK_COUNT = 8
_SMOOTHING = 100.0  # Of the high-pass filter, whose cutoff is then at a period of 20 elements.
_NEIGHBORHOOD = 7  # A median over this many elements ignores a dead one between two weak ones.
_OUTLIER_RATIO = 6.0  # An element has its own variance where its offset's square exceeds the others by this factor.
_CROSSTALK = np.array([0.02, 0.15, 1, 0.15, 0.02])  # The share of an outlier's error that its neighbours may have.
_MAX_MIRROR_MISMATCH = 0.25  # On a scale where unrelated detail gives 1.
_MIN_GAIN = 0.5  # A weaker element is treated as dead.


class Stripes(NamedTuple):
    """A detector row's response, `reading = gain × line integral + offset`. All fields are `(detectors,)`."""

    offsets: Array
    gains: Array
    prior_variance: Array  # Of each element's mean error.
    smoothing_weights: Array  # Each element's share in its neighbours' local trend.

    @property
    def is_dead(self) -> Array:
        return self.gains < _MIN_GAIN

    def correct(self, views: Array) -> Array:
        """Invert the response. The values of dead elements are meaningless."""
        corrected = (views - self.offsets.astype(views.dtype)) / np.maximum(self.gains, _MIN_GAIN).astype(views.dtype)
        return corrected


def estimate_stripes(views: Array, angles: Array, center: float | None = None) -> Stripes:
    """Fit the stripes of finite `(views, detectors)` line integrals, and their prior, with no estimate of the image."""
    detector_count = views.shape[1]
    zeros = np.zeros(detector_count)
    if len(views) < _BLOCK_COUNT or detector_count < 2 * _NEIGHBORHOOD:
        return Stripes(zeros, zeros + 1, zeros, zeros + 1)
    blocks = _average_blocks(views, angles)
    weights = zeros + 1
    is_symmetric = _find_symmetric_elements((blocks - _compute_trend(blocks, weights)).mean(0), center)
    common_variance = _estimate_common_variance(blocks, center)
    step_variance = _compute_step_variance(blocks.mean(0))
    for _ in range(4):  # Each round keeps the outliers of the last out of the trend.
        detail = blocks - _compute_trend(blocks, weights)
        isolated = detail - ndimage.median_filter(detail * weights, (1, _NEIGHBORHOOD), mode="nearest")
        object_variance = _compute_object_variance(detail * weights, common_variance)
        lower, upper = np.quantile(isolated, [0.25, 0.75], axis=0)
        persistent = np.maximum(lower, 0) + np.minimum(upper, 0)
        feature_variance = step_variance + _compute_motion_variance(detail, blocks - detail)
        is_outlier = persistent**2 > _OUTLIER_RATIO * (common_variance + object_variance + feature_variance)
        is_outlier &= ~is_symmetric
        outlier_variance = np.convolve(np.where(is_outlier, isolated.mean(0) ** 2, 0), _CROSSTALK**2, "same")
        weights = 1 / (1 + outlier_variance / (common_variance + object_variance))
        weights[[0, -1]] = 1  # An extrapolated trend would be no reference.
    return _fit_response(blocks, 0 * blocks, common_variance + outlier_variance, weights)


def refit_stripes(stripes: Stripes, views: Array, predicted: Array, angles: Array) -> Stripes:
    """Refit the offsets and gains to uncorrected `views`, given the `predicted` line integrals. The prior is kept."""
    if not stripes.prior_variance.any():
        return stripes
    blocks = _average_blocks(views, angles)
    refitted = _fit_response(
        blocks, _average_blocks(predicted, angles), stripes.prior_variance, stripes.smoothing_weights
    )
    return refitted._replace(gains=np.where(stripes.is_dead | refitted.is_dead, stripes.gains, refitted.gains))


def _fit_response(blocks: Array, predicted: Array, prior_variance: Array, weights: Array) -> Stripes:
    expected = predicted + _compute_trend(blocks - predicted, weights)
    errors = blocks - expected
    object_variance = _compute_object_variance(errors * weights, float(np.median(prior_variance)))
    mean_errors = errors.mean(0) * prior_variance / (prior_variance + object_variance)
    # A gain could explain the mean error as well as an offset does, which sets its prior variance.
    levels = expected.mean(0)
    variations = expected - levels
    gain_variance = mean_errors**2 / (np.maximum(levels**2, np.mean(expected**2)) + object_variance)
    covariance = (errors * variations).mean(0)
    power = (variations**2).mean(0)
    unexplained = errors.var(0) - covariance**2 / (power + object_variance)
    slopes = (
        gain_variance * covariance / (gain_variance * power + object_variance + unexplained / 3)
    )  # Blocks are correlated.
    return Stripes(mean_errors - slopes * levels, 1 + slopes, prior_variance, weights)


def _estimate_common_variance(blocks: Array, center: float | None) -> float:
    """The variance of the offsets that all elements have, from the half of them where the object has least detail."""
    roughness = ndimage.correlate1d(blocks, np.array([1, -2, 1]) / 6**0.5, mode="mirror")
    means = roughness.mean(0)
    chance_variance = _compute_mean_variance(roughness)
    is_quiet = chance_variance <= np.median(chance_variance)
    magnitude = np.median(abs(means[is_quiet]))
    if center is not None:  # What mirror images about the axis share is the object's.
        mirror_indices = round(2 * center) - np.flatnonzero(is_quiet)
        has_mirror = (mirror_indices >= 0) & (mirror_indices < len(means))
        if has_mirror.mean() > 0.5:
            differences = means[is_quiet][has_mirror] - means[mirror_indices[has_mirror]]
            magnitude = min(magnitude, np.median(abs(differences)) / 2**0.5)
    significance = 1 + 8 / is_quiet.sum() ** 0.5
    return max(float((magnitude / 0.6745) ** 2 - significance * np.median(chance_variance[is_quiet])), 0)


def _find_symmetric_elements(detail: Array, center: float | None) -> Array:
    """Where the mean detail is its own mirror image about the axis, as for a wire or a tube that is centred on it."""
    is_symmetric = np.zeros(len(detail), bool)
    if center is not None:
        mirrored = ndimage.map_coordinates(detail, [2 * center - np.arange(len(detail))])
        mismatch = ndimage.uniform_filter1d((detail - mirrored) ** 2, _NEIGHBORHOOD)
        is_symmetric = mismatch < _MAX_MIRROR_MISMATCH * ndimage.uniform_filter1d(
            detail**2 + mirrored**2, _NEIGHBORHOOD
        )
    return is_symmetric


def _average_blocks(views: Array, angles: Array) -> Array:
    indices = np.array_split(np.argsort(angles), _BLOCK_COUNT)
    return np.array([views[block].mean(0, dtype=np.float64) for block in indices])


def _compute_trend(blocks: Array, weights: Array) -> Array:
    """Whittaker's smoother along each row: the weighted fit with a penalty on second differences."""
    ones = np.full(len(weights) - 2, _SMOOTHING)
    bands = np.array([np.convolve(ones, taps) for taps in ([1, 4, 1], [-2, -2, 0], [1, 0, 0])])
    bands[0] += weights
    return linalg.solveh_banded(bands, (blocks * weights).T, lower=True).T


def _compute_mean_variance(detail: Array) -> Array:
    """The variance of each element's mean over the blocks, pooled with its neighbours'."""
    return ndimage.median_filter(detail.var(0, ddof=1) / len(detail), _NEIGHBORHOOD, mode="mirror")


def _compute_step_variance(profile: Array) -> Array:
    """The square of any step beyond the local slope. It is an edge that is centred on the axis, and has a cusp."""
    smooth = ndimage.median_filter(profile, _NEIGHBORHOOD, mode="nearest")
    steps = abs(np.diff(smooth, prepend=smooth[0]))
    slopes = ndimage.percentile_filter(steps, 30, 3 * _NEIGHBORHOOD, mode="constant")
    return np.maximum(ndimage.maximum_filter1d(steps, _NEIGHBORHOOD) - 3 * slopes, 0) ** 2


def _compute_motion_variance(detail: Array, trend: Array) -> Array:
    """The variance between blocks that a narrow feature causes by moving over a few elements, and a gain does not."""
    max_gain_errors = 2 * (detail**2).mean(0) / ((trend**2).mean(0) + np.finfo(float).tiny ** 0.5)
    variance = np.maximum(detail.var(0) - max_gain_errors * trend.var(0), 0)
    background = ndimage.median_filter(variance, 2 * _NEIGHBORHOOD + 1, mode="mirror")
    return np.maximum(ndimage.maximum_filter1d(variance, 3) - 3 * background, 0)


def _compute_object_variance(detail: Array, common_variance: float) -> Array:
    """The variance of whatever in each element's mean detail is not a stripe."""
    extended = ndimage.median_filter(detail.mean(0), _NEIGHBORHOOD, mode="mirror")
    extended_power = ndimage.maximum_filter1d(extended**2, _NEIGHBORHOOD)
    floor = 1e-12 * np.mean(detail**2) + np.finfo(float).tiny
    return _compute_mean_variance(detail) + np.maximum(extended_power - common_variance, 0) + floor
