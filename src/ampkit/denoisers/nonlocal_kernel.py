"""Non-local means and its exact divergence, in one pass.

Pixel i gets x̂ᵢ = yᵢ + Σⱼ wᵢⱼ (yⱼ - yᵢ) / Wᵢ, with wᵢⱼ a function of the patch distance dᵢⱼ. The value yᵢ enters
dᵢⱼ as the centre of its own patch and, when the two patches overlap, once more inside j's; the divergence has both.
Nothing is mirrored at the border, since a mirrored pixel would enter yet again: a pair that reaches outside counts
with the distance that noise alone would give.
"""

from typing import Any

import numpy as np

from ampkit.backend.jit import borrow_array, formula, kernel
from ampkit.backend.types import Array

TILE_WIDTH = 512  # The rows of sums that one image row touches then stay in the first-level cache.


@formula
def _compute_column_distances(
    columns: Array, image: Array, y: int, dy: int, start: int, dx: int, taps: Any, noise_distance: Any
) -> None:
    """Squared differences, summed down a patch's height and over the planes, for each column from `start`."""
    (planes, height, width), half = image.shape, len(taps) // 2
    columns[:] = 0
    missing = np.float32(0)
    low, high = max(0, -start, -start - dx), min(len(columns), width - start, width - start - dx)
    inside = columns[low:high]
    for k in range(len(taps)):
        row, tap = y + k - half, taps[k]
        if row < 0 or row + dy >= height:
            missing += tap * noise_distance
            continue
        for plane in range(planes):
            source, other = image[plane, row, start + low :], image[plane, row + dy, start + low + dx :]
            for x in range(len(inside)):
                inside[x] += tap * (other[x] - source[x]) ** 2
    if missing:
        inside += missing
    columns[:low] = noise_distance
    columns[high:] = noise_distance


@formula
def _compute_weights(
    columns: Array, taps: Any, profile: Any, noise_distance: Any, weights: Array, slopes: Array
) -> None:
    """Each pair's weight, and twice its derivative in the patch's sum of squares."""
    f = np.float32
    knee, cutoff, _ = profile
    steepness = f(1 / max(cutoff - knee, 1e-6))
    for x in range(len(weights)):
        distance = f(0)
        for k in range(len(taps)):
            distance += taps[k] * columns[x + k]
        t = min(max((cutoff - distance / noise_distance) * steepness, f(0)), f(1))
        cube = t * t * t
        weights[x] = cube * t
        slopes[x] = cube * (f(-8) * steepness / noise_distance) if t < 1 else f(0)


@formula
def _accumulate_pairs(
    sums: Array, column: int, image: Array, pixel: Any, offset: Any, taps: Any, weights: Array, slopes: Array
) -> None:
    """Add a run of pairs to one row of `sums`, from `column`. Each is a pixel and the one `offset` from it."""
    (planes, height, width), half, count = image.shape, len(taps) // 2, len(weights)
    (y, start), (dy, dx) = pixel, offset
    centre, weight_sum, product_sum = -taps[half] * taps[half], sums[0, column:], sums[1, column:]
    for x in range(count):
        weight_sum[x] += weights[x]
    for plane in range(planes):
        source, other = image[plane, y, start:], image[plane, y + dy, start + dx :]
        difference_sum, derivative_sum = sums[2 + 2 * plane, column:], sums[3 + 2 * plane, column:]
        for x in range(count):
            difference = other[x] - source[x]
            derivative = slopes[x] * centre * difference  # ∂w/∂y at pixel i.
            difference_sum[x] += weights[x] * difference
            derivative_sum[x] += derivative
            product_sum[x] += derivative * difference
        if abs(dy) <= half and abs(dx) <= half and 0 <= y - dy < height:
            # The pixel also lies in j's patch, where it is compared with the pixel at the opposite offset.
            low, high = max(0, dx - start), min(count, width + dx - start)
            overlap, opposite = taps[half + dy] * taps[half + dx], image[plane, y - dy, start - dx + low :]
            source, other, overlap_slopes, derivative_sum, overlap_products = (
                source[low:],
                other[low:],
                slopes[low:],
                derivative_sum[low:],
                product_sum[low:],
            )
            for x in range(high - low):
                derivative = overlap_slopes[x] * overlap * (source[x] - opposite[x])
                derivative_sum[x] += derivative
                overlap_products[x] += derivative * (other[x] - source[x])


@formula
def _finish_row(
    sums: Array,
    column: int,
    image: Array,
    y: int,
    left: int,
    right: int,
    center_weight: Any,
    mean: Array,
    divergence: Array,
) -> None:
    plane_weight, inverse, product_sum, slope = (
        np.float32(1 / len(image)),
        sums[0, column:],
        sums[1, column:],
        divergence[y, left:right],
    )
    for x in range(len(slope)):
        inverse[x] = np.float32(1) / (inverse[x] + center_weight)
        slope[x] = (center_weight + product_sum[x] * plane_weight) * inverse[x]
    for plane in range(len(image)):
        source, result = image[plane, y, left:], mean[plane, y, left:]
        difference_sum, derivative_sum = sums[2 + 2 * plane, column:], sums[3 + 2 * plane, column:]
        for x in range(len(slope)):
            shift = difference_sum[x] * inverse[x]
            result[x] = source[x] + shift
            slope[x] -= derivative_sum[x] * shift * inverse[x] * plane_weight


def apply_nonlocal_means(
    start_row: int, stop_row: int, image: Array, radius: int, taps: Any, profile: Any, mean: Array, divergence: Array
) -> None:
    """Fill rows `start_row` to `stop_row`. `image` is (planes, height, width) in units of σ.

    `profile` is (knee, cutoff, center weight): with d the patch distance over its value for noise alone, a weight falls
    from one at the knee to zero at the cutoff. A knee at the cutoff gives 0/1 weights, and no true divergence.
    """
    planes, height, width = image.shape
    buffer_width = min(width, TILE_WIDTH) + 4 * radius + len(taps)
    # A ring buffer of rows. Each contains W, Σ ∂w (yⱼ - yᵢ), then per plane Σ w (yⱼ - yᵢ) and Σ ∂w.
    sums, scratch = (
        np.zeros((min(radius + 1, height), 2 + 2 * planes, buffer_width), np.float32),
        np.empty((3, buffer_width), np.float32),
    )
    _fill_rows(start_row, stop_row, image, radius, taps, profile, mean, divergence, sums, scratch)


@kernel
def _fill_rows(
    start_row: int,
    stop_row: int,
    image: Array,
    radius: int,
    taps: Any,
    profile: Any,
    mean: Array,
    divergence: Array,
    sums: Array,
    scratch: Array,
) -> None:
    # The loops below are short, and counting references to each slice would add a sixth to their time.
    image, sums, scratch = borrow_array(image), borrow_array(sums), borrow_array(scratch)
    columns, all_weights, all_slopes = scratch[0], scratch[1], scratch[2]
    f = np.float32
    planes, height, width = mean.shape
    half, noise_distance = len(taps) // 2, f(2 * planes)
    radius_y, radius_x = min(radius, height - 1), min(radius, width - 1)
    for left in range(0, width, TILE_WIDTH):
        right = min(left + TILE_WIDTH, width)
        origin, sums[:] = left - 2 * radius_x, 0
        for y in range(max(start_row - radius_y, 0), stop_row):
            ring = y % len(sums)
            for dy in range(max(start_row - y, 0), min(radius_y, height - 1 - y) + 1):
                for dx in range(-radius_x if dy else 1, radius_x + 1):
                    # Each pair is weighed once, and serves both of its pixels.
                    start, stop = max(left - max(dx, 0), -dx, 0), min(right - min(dx, 0), width - dx, width)
                    if stop <= start or dx * dx + dy * dy > radius * (radius + 1):
                        continue
                    weights, slopes = all_weights[: stop - start], all_slopes[: stop - start]
                    _compute_column_distances(
                        columns[: stop - start + 2 * half], image, y, dy, start - half, dx, taps, noise_distance
                    )
                    _compute_weights(columns, taps, profile, noise_distance, weights, slopes)
                    _accumulate_pairs(sums[ring], start - origin, image, (y, start), (dy, dx), taps, weights, slopes)
                    other_sums = sums[(y + dy) % len(sums)]
                    _accumulate_pairs(
                        other_sums, start + dx - origin, image, (y + dy, start + dx), (-dy, -dx), taps, weights, slopes
                    )
            if y >= start_row:
                _finish_row(sums[ring], left - origin, image, y, left, right, profile[2], mean, divergence)
            sums[ring] = 0
