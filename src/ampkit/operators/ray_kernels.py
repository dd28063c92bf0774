"""Joseph's projector and its exact transpose, for an image and for a volume in a cone beam."""

import numpy as np

from ampkit.backend.jit import kernel, reduction_kernel
from ampkit.backend.types import Array

# Positions along a ray are fixed-point integers, so a kernel and its transpose have identical weights in any precision.
_FRACTION_BITS = 32
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1
PADDING = 2  # Zeros on each side of an image row and of a column of voxels, which replace bounds checks.


def trace_rays(size: int, angles: Array, distances: Array) -> tuple[Array, Array, Array]:
    """Describe each line `column cos(angle) - row sin(angle) = distance` for the kernels.

    A steep ray steps through the rows of the padded image, and any other through the rows of its transpose, which
    follows it in memory.

    Returns:
        For each ray: (start, step, first row, last row); its signed length per row, which is positive towards the
        detector; and its position at row 0, measured in that direction from its point nearest to the rotation axis.
    """
    cosine = np.cos(angles)
    sine = np.sin(angles)
    is_steep = abs(cosine) >= abs(sine)
    major = np.where(is_steep, cosine, -sine)
    minor = np.where(is_steep, -sine, cosine)
    slope = -minor / major
    intercept = distances / major + size // 2 * (1 - slope)
    # The rows in which the ray is within one pixel of the image.
    limits = np.array([-1 - intercept, size - intercept]) / np.where(abs(slope) < 1e-12, 1e-12, slope)
    first, last = np.ceil(np.sort(limits, 0)).clip(0, size).astype(np.int64)
    width = size + 2 * PADDING
    start, step = (np.rint(values * 2.0**_FRACTION_BITS).astype(np.int64) for values in (intercept, slope))
    start += (PADDING + ~is_steep * np.int64(size * width)) << _FRACTION_BITS
    rays = np.stack([start, step + (width << _FRACTION_BITS), first, last], -1)
    lengths = np.where(is_steep, -1, 1) / major
    return rays.reshape(-1, 4), lengths.ravel(), (-lengths * (distances * minor + size // 2)).ravel()


@reduction_kernel
def project_image(first_ray: int, last_ray: int, rays: Array, planes: Array, sums: Array) -> None:
    real = planes.dtype.type
    for ray in range(first_ray, last_ray):
        step = rays[ray, 1]
        total = real(0)
        correction = real(0)
        position = rays[ray, 0] + rays[ray, 2] * step
        for _ in range(rays[ray, 2], rays[ray, 3]):
            index = np.uint64(position >> _FRACTION_BITS)
            left = planes[index]
            total += left
            correction += real(position & _FRACTION_MASK) * (planes[index + np.uint64(1)] - left)
            position += step
        sums[ray] = total + correction * 2.0**-_FRACTION_BITS


@kernel
def back_project_image(first_row: int, last_row: int, rays: Array, values: Array, planes: Array) -> None:
    """The transpose of `project_image`. Threads take disjoint rows, so their writes do not conflict."""
    real = planes.dtype.type
    for ray in range(len(rays)):
        step = rays[ray, 1]
        first = max(rays[ray, 2], first_row)
        position = rays[ray, 0] + first * step
        value = values[ray]
        slope = value * real(2.0**-_FRACTION_BITS)
        for _ in range(first, min(rays[ray, 3], last_row)):
            index = np.uint64(position >> _FRACTION_BITS)
            right = real(position & _FRACTION_MASK) * slope
            planes[index] += value - right
            planes[index + np.uint64(1)] += right
            position += step


@kernel
def _locate_rows(
    depth: float, center_row: float, center_slice: float, row_count: int, column_length: int
) -> tuple[int, int, int, int]:
    """Where a detector column's rays cross a padded column of voxels, at `depth` times the distance to the axis.

    Returns the first and last detector rows inside it, and the first one's position and the step, in fixed point.
    """
    depth = max(depth, 1e-3)
    origin = center_slice + PADDING - center_row * depth
    first = max(int(np.ceil((PADDING - 1 - origin) / depth)), 0)
    last = min(int(np.ceil((column_length - PADDING - origin) / depth)), row_count)
    return first, last, int((origin + first * depth) * 2.0**_FRACTION_BITS), int(depth * 2.0**_FRACTION_BITS)


@kernel
def project_volume(
    first_ray: int,
    last_ray: int,
    rays: Array,
    depths: Array,
    center_row: float,
    center_slice: float,
    columns: Array,
    sums: Array,
) -> None:
    """The rays of one detector column share a line in the image plane, and so an interpolated column of voxels.

    `columns` is `(padded pixels, padded slices)`, and `sums` is `(lines, detector rows)`. `depths` has each line's
    relative distance from the source at image row 0, and its change per row.
    """
    real = columns.dtype.type
    scale = real(2.0**-_FRACTION_BITS)
    column = np.empty(columns.shape[1], columns.dtype)
    for ray in range(first_ray, last_ray):
        totals = sums[ray]
        for row in range(rays[ray, 2], rays[ray, 3]):
            position = rays[ray, 0] + row * rays[ray, 1]
            pixel = position >> _FRACTION_BITS
            weight = real(position & _FRACTION_MASK) * scale
            for index in range(len(column)):
                column[index] = columns[pixel, index] + weight * (columns[pixel + 1, index] - columns[pixel, index])
            depth = depths[ray, 0] + row * depths[ray, 1]
            first, last, height, step = _locate_rows(depth, center_row, center_slice, len(totals), len(column))
            for detector_row in range(first, last):
                voxel = np.uint64(height >> _FRACTION_BITS)
                lower = column[voxel]
                fraction = real(height & _FRACTION_MASK) * scale
                totals[np.uint64(detector_row)] += lower + fraction * (column[voxel + np.uint64(1)] - lower)
                height += step


@kernel
def back_project_volume(
    first_row: int,
    last_row: int,
    rays: Array,
    depths: Array,
    center_row: float,
    center_slice: float,
    values: Array,
    columns: Array,
) -> None:
    """The transpose of `project_volume`. Threads take disjoint image rows."""
    real = columns.dtype.type
    scale = real(2.0**-_FRACTION_BITS)
    # Separate sums for the two neighbours keep consecutive detector rows from waiting for each other's stores.
    lower = np.empty(columns.shape[1], columns.dtype)
    upper = np.empty(columns.shape[1], columns.dtype)
    for ray in range(len(rays)):
        ray_values = values[ray]
        for row in range(max(rays[ray, 2], first_row), min(rays[ray, 3], last_row)):
            lower[:] = 0
            upper[:] = 0
            depth = depths[ray, 0] + row * depths[ray, 1]
            first, last, height, step = _locate_rows(depth, center_row, center_slice, len(ray_values), len(lower))
            for detector_row in range(first, last):
                voxel = np.uint64(height >> _FRACTION_BITS)
                value = ray_values[np.uint64(detector_row)]
                share = real(height & _FRACTION_MASK) * scale * value
                lower[voxel] += value - share
                upper[voxel + np.uint64(1)] += share
                height += step
            position = rays[ray, 0] + row * rays[ray, 1]
            pixel = position >> _FRACTION_BITS
            weight = real(position & _FRACTION_MASK) * scale
            left = columns[pixel]
            right = columns[pixel + 1]
            for index in range(len(lower)):
                total = lower[index] + upper[index]
                left[index] += total - weight * total
                right[index] += weight * total
