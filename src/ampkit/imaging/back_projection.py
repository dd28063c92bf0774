"""Filtered back-projection for parallel and fan beams, and its form for cone beams by Feldkamp, Davis and Kress."""

import numpy as np
import scipy.fft

from ampkit.backend.jit import kernel
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array
from ampkit.operators import ConeBeam, FanBeam, FourierRadon
from ampkit.operators.beams import compute_angle_weights, compute_fan_angles
from ampkit.operators.fft import compute_fft


def back_project_filtered(
    views: Array, angles: Array, center: float, geometry: FanBeam | None, size: int, slices: Array | None = None
) -> Array:
    """Return `(slices, size, size)` images from finite `(rows, views, detectors)` line integrals.

    Without a `ConeBeam` there is one row and one slice. With one, `slices` are positions in units of its rows.
    """
    row_count, _, detector_count = views.shape
    # The filtered views are needed wherever a pixel projects, which may be off the detector.
    reach = size / 2**0.5 + 1
    margin = int(np.ceil(max(reach - center, reach - (detector_count - 1 - center), detector_count / 8)))
    weights = _compute_ray_weights(angles, center, detector_count, geometry).astype(np.float32)
    if geometry is None:
        filtered = _apply_ramp_filter(views[0] * weights, margin)
        support = np.ones((size, size), bool)
        operator = FourierRadon(size, angles, center + margin, detector_count=filtered.shape[1], support=support)
        return operator.apply_adjoint(filtered.reshape(1, -1)).reshape(1, size, size)

    center_row = 0.0
    row_heights = np.zeros(1)
    if isinstance(geometry, ConeBeam):
        center_row = geometry.get_center_row(row_count)
        row_heights = (np.arange(row_count) - center_row) * geometry.slice_spacing / geometry.pixel_size
    radius = geometry.orbit_radius
    filtered = np.empty((len(angles), detector_count + 2 * margin, row_count + 1), np.float32)
    for row, height in enumerate(row_heights):
        cosines = radius / np.sqrt(radius**2 + (np.arange(detector_count) - center) ** 2 + height**2)
        filtered[..., row] = _apply_ramp_filter(views[row] * weights * cosines.astype(np.float32), margin)
    filtered[..., -1] = filtered[..., -2]
    heights = np.zeros(1) if slices is None else slices - center_row
    volume = np.zeros((size, size, len(heights)), np.float32)
    arguments = filtered, angles, radius, center + margin, center_row, heights, volume
    split_kernel(_back_project_divergent, size, 3.0 * len(angles) * size * len(heights), *arguments)
    return np.ascontiguousarray(volume.transpose(2, 0, 1))


def _compute_ray_weights(angles: Array, center: float, detector_count: int, geometry: FanBeam | None) -> Array:
    """Each ray's arc, shared smoothly with the opposite ray where that is measured too, as in Parker's weights."""
    arcs = compute_angle_weights(angles, 2 * np.pi)
    offsets = np.arange(detector_count) - center
    wrapped = np.sort(angles % (2 * np.pi))
    gaps = np.diff(wrapped, append=wrapped[0] + 2 * np.pi)
    total_arc = arcs.sum()
    is_full_turn = total_arc > 2 * np.pi - 1e-6
    if geometry is None and not is_full_turn:
        return np.outer(compute_angle_weights(angles, np.pi), np.ones(detector_count))
    start = wrapped[(gaps.argmax() + 1) % len(gaps)] - (total_arc - 2 * np.pi + gaps.max()) / 2

    def compute_window(view_angles: Array, positions: Array) -> Array:
        # The distance to the nearest end of the detector, and to the nearest end of the arc.
        window = np.minimum(positions + center + 0.5, detector_count - 0.5 - center - positions).clip(0) ** 2
        if is_full_turn:
            return window
        turned = (view_angles - start) % (2 * np.pi)
        return window * np.minimum(turned, total_arc - turned).clip(0) ** 2

    direct = compute_window(angles[:, None], offsets) + np.finfo(float).tiny
    opposite = compute_window(angles[:, None] + np.pi - 2 * compute_fan_angles(offsets, geometry), -offsets)
    return arcs[:, None] * direct / (direct + opposite)


def _apply_ramp_filter(views: Array, margin: int) -> Array:
    """Filter `(views, detectors)`, extended by `margin` on each side, where a truncated view falls smoothly to 0."""
    padded = np.pad(views.astype(np.float32, copy=False), ((0, 0), (margin, margin)), "edge")
    taper = np.cos(np.pi / 2 * np.minimum(np.arange(1, margin + 1) * 8 / views.shape[1], 1)) ** 2
    padded[:, :margin] *= taper[::-1]
    padded[:, -margin:] *= taper
    length = scipy.fft.next_fast_len(2 * padded.shape[1], True)
    # The band-limited ramp is sampled in space, since sampling |f| itself would shift the image's level.
    lags = np.minimum(np.arange(length), length - np.arange(length))
    taps = np.where(lags % 2, -1 / (np.pi * np.maximum(lags, 1)) ** 2, 0.25 * (lags == 0))
    spectra = compute_fft("rfftn", padded, [-1], s=[length]) * scipy.fft.rfft(taps).real.astype(np.float32)
    return np.ascontiguousarray(compute_fft("irfftn", spectra, [-1], s=[length])[:, : padded.shape[1]])


@kernel
def _back_project_divergent(
    first_row: int,
    last_row: int,
    filtered: Array,
    angles: Array,
    radius: float,
    center: float,
    center_row: float,
    heights: Array,
    volume: Array,
) -> None:
    """Add `(views, detectors, rows + 1)` values to `(size, size, slices)`, weighted by the magnification squared."""
    size = len(volume)
    for view in range(len(angles)):
        cosine = np.cos(angles[view])
        sine = np.sin(angles[view])
        values = filtered[view]
        for row in range(first_row, last_row):
            for column in range(size):
                x = column - size // 2
                y = row - size // 2
                magnification = radius / (radius - x * sine - y * cosine)
                position = center + magnification * (x * cosine - y * sine)
                if not (magnification > 0 and 0 <= position < len(values) - 1):
                    continue
                element = int(position)
                across = position - element
                for index in range(len(heights)):
                    height = min(max(center_row + magnification * heights[index], 0.0), values.shape[1] - 2)
                    lower = int(height)
                    along = height - lower
                    left = values[element, lower] * (1 - along) + values[element, lower + 1] * along
                    right = values[element + 1, lower] * (1 - along) + values[element + 1, lower + 1] * along
                    volume[row, column, index] += magnification**2 * (left + across * (right - left))
