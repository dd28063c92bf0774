"""Errors that a CT scan's geometry leaves and that its residual cannot show."""

import numpy as np
from scipy import ndimage

from ampkit.backend.types import Array
from ampkit.operators.beams import compute_angle_weights
from ampkit.operators.fft import compute_fft

_MIN_CENTER_ERROR = 0.5  # In pixels. A smaller one is not resolved.
_MIN_WEDGE = np.radians(10)  # A narrower one is interpolated like the gaps between sparse views.
_UNPREDICTABLE_WEDGE = np.radians(120)  # Edges that continue into a narrower one predict a part of it.
_FIRST_UNKNOWN_RING = 2  # The object's finite extent determines lower frequencies in every direction.
_WEDGE_ERROR_WIDTH = 0.04  # How far a wedge's error spreads from the object, as a share of the image's side.


def compute_center_variance(mean: Array, center_error: float) -> Array | float:
    """Over a short arc, a wrong centre fits as well as the right one, and displaces the image by about its error."""
    if center_error < _MIN_CENTER_ERROR:
        return 0.0
    first, second = (ndimage.gaussian_filter(mean**power, center_error, axes=(-2, -1)) for power in (1, 2))
    return np.maximum(second - 2 * first * mean + mean**2, 0)


def compute_wedge_variance(mean: Array, variance: Array, angles: Array) -> Array | float:
    """The error, beyond `variance`, in the directions that a limited arc does not measure.

    The object is taken to have as much power in those directions as in the others. A posterior mean falls short of that
    power by its variance. The two widths were fitted to phantoms and real slices, over arcs of 60° to 150°.
    """
    wedge = np.pi - compute_angle_weights(angles, np.pi).sum()
    if wedge < _MIN_WEDGE or len(angles) < 3:
        return 0.0
    wrapped = np.sort(angles % np.pi)
    gaps = np.diff(wrapped, append=wrapped[0] + np.pi)
    side = mean.shape[-1]
    rows, columns = np.ix_(*[np.fft.fftfreq(side, 1 / side)] * 2)
    is_missing = (np.arctan2(-rows, columns) - wrapped[gaps.argmax()]) % np.pi < gaps.max()
    rings = np.rint(np.hypot(rows, columns)).astype(int)
    power = (abs(compute_fft("fftn", mean, (-2, -1), norm="ortho")) ** 2).reshape(-1, side, side).sum(0)

    def sum_rings(values: Array) -> Array:
        return np.bincount(rings.ravel(), values.ravel())[_FIRST_UNKNOWN_RING : side // 2]

    expected = sum_rings(power * ~is_missing) / np.maximum(sum_rings(~is_missing), 1) * sum_rings(is_missing)
    unpredictable_share = min(wedge / _UNPREDICTABLE_WEDGE, 1) ** 2
    deficit = unpredictable_share * abs(expected - sum_rings(power * is_missing)).sum() - variance.sum()
    envelope = ndimage.gaussian_filter(abs(mean), _WEDGE_ERROR_WIDTH * side, axes=(-2, -1))
    return envelope * (float(deficit) / float(envelope.sum())) if deficit > 0 else 0.0
