"""What a camera's sensor adds to an image: a dark level, saturation, and dead or hot pixels."""

import numpy as np
from scipy import ndimage

from ampkit.backend.types import Array, Shape

_MIN_DARK_PATCH_SIDE = 3  # A smaller corner of a PSF cannot show whether it is flat.
_MAX_DARK_FRACTION = 0.2  # Of the PSF's peak. A higher floor is part of the blur, as in a box filter.
_MIN_SATURATED_COUNT = 8  # Fewer pixels can share the maximum by chance.
# A defective pixel lies outside its neighbours' range by this multiple of that range, plus this many noise standard
# deviations. Lower values catch fainter defects, and discard more valid pixels.
_DEFECT_RANGE_FACTOR, _DEFECT_NOISE_FACTOR = 3.0, 6.0
_NEIGHBORS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool)


def estimate_noise_std(values: Array) -> float:
    """A robust estimate of white noise's standard deviation, from second differences along the last axis."""
    return float(np.median(abs(np.diff(values, 2))) / (0.6745 * 6**0.5)) if values.shape[-1] > 2 else 0.0


def estimate_dark_level(psf: Array) -> float:
    """The pedestal under a measured 2-D PSF: the level of its darkest corner if that is flat, and otherwise zero."""
    height, width = (max(length // 16, _MIN_DARK_PATCH_SIDE) for length in psf.shape)
    if np.iscomplexobj(psf) or min(psf.shape) < 4 * _MIN_DARK_PATCH_SIDE:
        return 0.0
    corner = min((psf[::i, ::j][:height, :width] for i in (1, -1) for j in (1, -1)), key=np.median)
    level = float(np.median(corner))
    # The tail of a computed PSF is smooth, so it varies far more than its noise estimate.
    is_flat = np.median(abs(corner - level)) <= 2 * estimate_noise_std(corner) + 1e-3 * level
    return level if is_flat and 0 < level < _MAX_DARK_FRACTION * psf.max() else 0.0


def find_saturation_level(image: Array) -> float:
    """The maximum of a real image if many pixels are clipped to it, and otherwise infinity."""
    highest = image.max()
    is_highest = image == highest
    second = image.max(where=~is_highest, initial=image.min())
    # In an unclipped histogram the highest value is no more frequent than the one below it.
    is_clipped = np.count_nonzero(is_highest) >= max(_MIN_SATURATED_COUNT, 2 * int(np.count_nonzero(image == second)))
    return float(highest) if is_clipped else np.inf


def find_saturated_pixels(plane: Array, level: float, psf_shape: Shape) -> Array:
    """The clipped pixels within a PSF of an unclipped one. Those farther in stay as data, and keep a region bright."""
    is_clipped = plane >= level
    is_excluded: Array = is_clipped & ~ndimage.minimum_filter(is_clipped, [2 * size + 1 for size in psf_shape])
    return is_excluded


def find_defective_pixels(plane: Array, psf: Array, stride: int) -> Array:
    """Isolated pixels of a blurred plane that are sharper than anything the 2-D `psf` can produce."""
    peak = np.unravel_index(psf.argmax(), psf.shape)
    point = np.pad(psf[peak[0] % stride :: stride, peak[1] % stride :: stride], 1)
    excess, extent = _compare_with_neighbors(point)
    if (excess > 0.75 * _DEFECT_RANGE_FACTOR * extent).flat[point.argmax()] or min(plane.shape) < 3:
        return np.zeros(plane.shape, bool)  # A point source would look like a hot pixel.
    excess, extent = _compare_with_neighbors(plane)
    # The second term stays positive in a noiseless, quantised image.
    threshold = max(_DEFECT_NOISE_FACTOR * estimate_noise_std(plane), 0.1 * plane.std())
    is_defective: Array = excess > _DEFECT_RANGE_FACTOR * extent * (plane != 0) + threshold
    return is_defective


def _compare_with_neighbors(plane: Array) -> tuple[Array, Array]:
    """How far each pixel lies outside the range of its eight neighbours, and the extent of that range."""
    low = ndimage.minimum_filter(plane, footprint=_NEIGHBORS, mode="mirror")
    high = ndimage.maximum_filter(plane, footprint=_NEIGHBORS, mode="mirror")
    return np.maximum(plane - high, low - plane), high - low
