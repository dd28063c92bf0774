"""The pixels of a blurred frame that say nothing of the scene: saturated, dead or hot ones."""

import numpy as np
from scipy import ndimage

from ampkit.backend.types import Array, Shape
from ampkit.noise.estimation import estimate_noise, estimate_white_noise

_MIN_SATURATED_COUNT = 8  # Fewer pixels can share the maximum by chance.
_MIN_NOISE_PER_STEP = 0.1  # Rounding alone gives a smooth frame three times this.
# A defective pixel lies outside its neighbours' range by this multiple of that range, plus this many noise standard
# deviations. Lower values catch fainter defects, and discard more valid pixels.
_DEFECT_RANGE_FACTOR = 3.0
_DEFECT_NOISE_FACTOR = 6.0


def find_saturation_level(frames: Array) -> float:
    """The maximum of real `(..., height, width)` frames if many pixels are clipped to it, and otherwise infinity."""
    highest = frames.max()
    is_highest = frames == highest
    second = frames.max(where=~is_highest, initial=frames.min())
    # In an unclipped histogram the highest value is no more frequent than the one below it.
    if np.count_nonzero(is_highest) < max(_MIN_SATURATED_COUNT, 2 * int(np.count_nonzero(frames == second))):
        return np.inf
    # Noise would vary a plateau that is not clipped. In a frame without noise, a plateau is part of the scene.
    noise = estimate_noise(frames, allows_gain=False) or estimate_white_noise(frames.astype(float))
    return float(highest) if noise.intercept > (_MIN_NOISE_PER_STEP * float(highest - second)) ** 2 else np.inf


def find_saturated_pixels(frame: Array, level: float, psf_shape: Shape) -> Array:
    """The clipped pixels within a PSF of an unclipped one. Those farther in stay as data, and keep a region bright."""
    is_clipped = frame >= level
    if not is_clipped.any():
        return is_clipped
    is_excluded: Array = is_clipped & ~ndimage.minimum_filter(is_clipped, [4 * size + 1 for size in psf_shape])
    return is_excluded


def find_defective_pixels(frame: Array, psf: Array, stride: int) -> Array:
    """Isolated pixels in the planes of a blurred frame that are sharper than anything `psf` can produce."""
    *depth, row, column = map(int, np.unravel_index(psf.argmax(), psf.shape))
    point = np.pad(psf[tuple(depth)][row % stride :: stride, column % stride :: stride], 1)
    excess, extent = _compare_with_neighbors(point)
    if (excess > 0.75 * _DEFECT_RANGE_FACTOR * extent).flat[point.argmax()] or min(frame.shape[-2:]) < 3:
        return np.zeros(frame.shape, bool)  # A point source would look like a hot pixel.
    excess, extent = _compare_with_neighbors(frame)
    # The other terms stay positive in a noiseless frame, and in a dark one whose pixels count one photon or none.
    step = np.min(extent, where=extent > 0, initial=frame.std())
    noise_std = max(estimate_white_noise(frame).intercept ** 0.5, step)
    threshold = max(_DEFECT_NOISE_FACTOR * noise_std, 0.1 * frame.std())
    is_defective: Array = excess > _DEFECT_RANGE_FACTOR * extent * (frame != 0) + threshold
    return is_defective


def _compare_with_neighbors(frame: Array) -> tuple[Array, Array]:
    """How far each pixel lies outside the range of its eight neighbours in the plane, and the extent of that range."""
    padded = np.pad(frame, [(0, 0)] * (frame.ndim - 2) + [(1, 1)] * 2, "reflect")
    bounds = []
    for select in (np.minimum, np.maximum):
        sides = select(padded[..., :-2], padded[..., 2:])
        rows = select(sides, padded[..., 1:-1])
        bounds.append(select(select(rows[..., :-2, :], rows[..., 2:, :]), sides[..., 1:-1, :]))
    low, high = bounds
    return np.maximum(frame - high, low - frame), high - low
