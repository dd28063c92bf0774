"""Sinogram preprocessing: flat and dark fields, unusable measurements, and the region that the views bound."""

from math import ceil
from typing import Any, NamedTuple

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import get_device
from ampkit.backend.types import Array, Shape
from ampkit.imaging.slices import UnusableSliceError, broadcast_argument
from ampkit.imaging.stripes import Stripes, estimate_stripes
from ampkit.operators.beams import FanBeam, check_angles, compute_edge_lines, find_bounded_pixels

AIR_LEVEL = 0.03  # Values below this fraction of the peak are air.
_MIN_RELATIVE_GAIN = 0.02  # A detector element whose flat field is below this fraction of the median is dead.
_TRUNCATION_LEVEL = 0.1  # Edge values above this fraction of the peak mean that the object overfills the detector.
# The grid's side over the detector's when the object overfills it. Larger leaves less of a bright rim, and is slower.
_TRUNCATED_GRID_FACTOR = 1.4
_MAX_OVERHANG = 0.02  # Of the field of view's area. An object that only touches the detector's edge is confined to it.
_MIN_RELATIVE_NOISE = 1e-3  # Of the peak. It stands in for rounding and interpolation in noiseless data.
_MAX_NEGATIVE_SHARE = 1e-3  # Noise puts 3e-5 of the air below four standard deviations.
_MAX_LINE_INTEGRAL = 20.0  # No detector measures a transmission below exp(-20).


class PreparedSlice(NamedTuple):
    """One detector row's `(views, detectors)` data, before the image is known."""

    views: Array  # Corrected for `stripes`, and interpolated where `is_valid` is False.
    is_valid: Array
    stripes: Stripes


def compute_line_integrals(counts: Any, flat: Any, dark: Any = None) -> Array:
    """Return `-log((counts - dark) / (flat - dark))`, with NaN at dead detector elements and zero counts.

    Args:
        counts: `(views, detectors)` detector readings, with any stack axes first.
        flat: Readings with no object: a number, `(detectors,)`, or `(..., frames, detectors)`, which are averaged.
        dark: Readings with no beam, shaped likewise. None is zero.

    Raises:
        ValueError: If the shapes do not match, or `flat` does not exceed `dark`.
    """
    values = _check_real("counts", counts)
    offset = 0.0 if dark is None else _average_frames("dark", dark, values.shape)
    gain = _average_frames("flat", flat, values.shape) - offset
    if not (typical_gain := np.nanmedian(gain)) > 0:
        raise ValueError(f"flat must exceed dark, got a median difference of {typical_gain:g}")
    transmission = (values - offset) / np.where(gain > _MIN_RELATIVE_GAIN * typical_gain, gain, np.nan)
    integrals: Array = -np.log(np.where(transmission > 0, transmission, np.nan))
    return get_device(counts).convert(integrals.astype(values.dtype, copy=False))


def check_sinogram(sinogram: Any, angles: Any, flat: Any = None, dark: Any = None) -> tuple[Array, Array]:
    """Return validated `(..., views, detectors)` line integrals, which may hold NaN, and their `(views,)` angles."""
    values = _check_real("sinogram", sinogram)
    angles = check_angles(angles)
    if len(angles) != values.shape[-2]:
        hint = ", so it may be transposed" if len(angles) == values.shape[-1] else ""
        raise ValueError(
            f"angles must have one entry for each of the {values.shape[-2]} views, got {len(angles)}: "
            f"sinogram is (views, detectors) and has shape {values.shape}{hint}"
        )
    if flat is not None:
        return compute_line_integrals(values, flat, dark), angles
    if dark is not None:
        raise ValueError("dark must come with flat, got flat=None")
    slices = (values[index] for index in np.ndindex(values.shape[:-2]))
    views = max(slices, key=lambda views: np.ptp(np.nan_to_num(views[:: len(views) // 8 + 1], posinf=0, neginf=0)))
    if np.isfinite(views).any() and _is_intensity(fill_invalid(views, np.isfinite(views))):
        raise ValueError(
            f"sinogram must be line integrals, which are 0 in air, but its values from {np.nanmin(views):g} to "
            f"{np.nanmax(views):g} look like counts or transmissions: pass the reading with no object as flat"
        )
    return values, angles


def prepare_slice(sinogram: Array, angles: Array, center: float | None = None) -> PreparedSlice:
    """Find a `(views, detectors)` sinogram's unusable measurements and stripes, and correct for both."""
    is_valid = find_valid_measurements(sinogram)
    stripes = estimate_stripes(fill_invalid(sinogram, is_valid), angles, center)
    stripes = stripes._replace(gains=stripes.gains * is_valid.any(0))
    is_valid &= ~stripes.is_dead
    return PreparedSlice(fill_invalid(stripes.correct(sinogram), is_valid), is_valid, stripes)


def find_valid_measurements(sinogram: Array) -> Array:
    """False where a `(views, detectors)` sinogram is not finite, is clipped, or comes from a stuck element."""
    is_valid: Array = np.isfinite(sinogram)
    if not is_valid.any():
        raise UnusableSliceError("sinogram must have a finite measurement, got only NaN or zero counts")
    # Zero counts that were clipped before the logarithm share one value, far above all the others.
    values = sinogram[is_valid]
    others = values[values < values.max()]
    if len(others) > len(values) / 2 and np.ptp(others) > 0 and values.max() - others.max() > np.ptp(others) / 2:
        is_valid &= sinogram < values.max()
    views = fill_invalid(sinogram, is_valid)
    constant_columns = np.flatnonzero(np.ptp(views, 0) == 0)
    if len(constant_columns):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(views, ((0, 0), (4, 4)), "reflect"), 9, 1)
        smooth = np.median(windows[:, constant_columns], -1)
        threshold = max(6 * estimate_noise_std(views), AIR_LEVEL * np.ptp(views))
        is_stuck = (np.ptp(smooth, 0) > 0) & (abs(views[:, constant_columns] - smooth).max(0) > threshold)
        is_air = (views[0] <= views.min()) & (np.ptp(views, 0) == 0)  # Without noise, the air at each end is constant.
        is_outer_air = np.minimum.accumulate(is_air) | np.minimum.accumulate(is_air[::-1])[::-1]
        is_valid[:, constant_columns[is_stuck & ~is_outer_air[constant_columns]]] = False
    return is_valid


def fill_invalid(sinogram: Array, is_valid: Array) -> Array:
    """A copy with invalid measurements interpolated along the detector, or taken from the nearest valid view."""
    views = np.array(sinogram)
    positions = np.arange(sinogram.shape[1])
    usable = np.flatnonzero(is_valid.any(1))
    for index in np.flatnonzero(~is_valid.all(1)):
        source = usable[abs(usable - index).argmin()]
        views[index] = np.interp(positions, positions[is_valid[source]], sinogram[source, is_valid[source]])
    return views


def estimate_noise_std(views: Array) -> float:
    """A robust estimate of white noise's standard deviation, from second differences along the detector."""
    if views.shape[-1] <= 2:
        return 0.0
    rows = views.reshape(-1, views.shape[-1])
    return float(np.median(abs(np.diff(rows[:: len(rows) // 64 + 1], 2))) / (0.6745 * 6**0.5))


def has_negative_values(views: Array) -> bool:
    """Whether line integrals fall below zero or below the air's level, as drift and phase contrast make them."""
    air = views[views < AIR_LEVEL * views.max()]
    if len(air) < 2:
        return False
    noise_std = max(estimate_noise_std(air), _MIN_RELATIVE_NOISE * float(views.max()))
    if np.mean(views < -4 * estimate_noise_std(views) - noise_std) > _MAX_NEGATIVE_SHARE:
        return True
    # Without a wide band of air, the values near zero are the object's own tails.
    has_air = len(air) > views.size / 8
    return has_air and bool(np.mean(views < np.median(air) - 4 * noise_std) > _MAX_NEGATIVE_SHARE)


def find_truncated_edges(views: Array, noise_std: float | None = None) -> Array:
    """Whether the object extends past each end of the detector, `(views, 2)`, in finite `(..., views, detectors)`."""
    edges = np.stack([views[..., :2].mean(-1), views[..., -2:].mean(-1)], -1)
    noise_factor = max(3, np.sqrt(np.log(edges.size)) + 1)  # The largest of this many edges' noise stays below it.
    noise_std = estimate_noise_std(views) if noise_std is None else noise_std
    threshold = max(_TRUNCATION_LEVEL * views.max(), noise_factor * noise_std)
    return (edges > threshold).reshape(-1, *edges.shape[-2:]).any(0)


def find_support(
    views: Array,
    angles: Array,
    center: Any,
    geometry: FanBeam | None,
    min_side: int = 1,
    noise_std: float | None = None,
) -> Array:
    """The square mask of the pixels that may hold the object, on a grid about the axis.

    An end of the detector that reads air in every view bounds the object. The grid's side is the detector's, or
    `min_side` if that is larger, unless the object reaches its edge. `center` may differ between slices.
    """
    detector_count = views.shape[-1]
    is_truncated = find_truncated_edges(views, noise_std)
    left_angles, left_distances = compute_edge_lines(angles, np.max(center), detector_count, geometry)
    right_angles, right_distances = compute_edge_lines(angles, np.min(center), detector_count, geometry)
    line_angles = np.column_stack([left_angles[:, 0], right_angles[:, 1]])
    distances = np.column_stack([left_distances[:, 0], right_distances[:, 1]])
    side = max(ceil(2 * distances.max() * _TRUNCATED_GRID_FACTOR), min_side) | 1

    def find_pixels(is_bound: Array) -> Array:
        is_bound = np.broadcast_to(is_bound, line_angles.shape)
        return find_bounded_pixels(side, line_angles[is_bound], distances[is_bound])

    support = find_pixels(np.array(True))
    if is_truncated.any():
        # Air at the edge of some views bounds only a connected object. One with parts outside loses mass in some views.
        masses = views.sum(-1).reshape(-1, len(angles)).sum(0)
        mass_tolerance = _MAX_OVERHANG + (0 if geometry is None else detector_count / 8 / geometry.orbit_radius)
        has_whole_mass = masses.std() < mass_tolerance * masses.mean()
        only_touches = has_whole_mass and find_pixels(~is_truncated).sum() < (1 + _MAX_OVERHANG) * support.sum()
        if not only_touches:
            support = find_pixels(~is_truncated.any(0))
    is_occupied = (views > _TRUNCATION_LEVEL * views.max()).reshape(-1, detector_count).any(0)
    extent = abs(np.flatnonzero(is_occupied) - np.mean(center)).max(initial=0)
    # Pixels `-side // 2` to `(side - 1) // 2` from the axis must hold every offset in use.
    offsets = np.flatnonzero(support.any(0) | support.any(1)) - side // 2
    tight_side = max(-2 * offsets.min(initial=0), 2 * offsets.max(initial=0) + 1)
    if not is_truncated.any() and extent <= max(detector_count, min_side) / 2 + 1:
        tight_side = max(detector_count, min_side)
    if geometry is not None:
        tight_side = min(tight_side, int(2**0.5 * geometry.orbit_radius))
    return resize_images(support, int(tight_side))


def resize_images(images: Array, side: int, fill_value: float = 0) -> Array:
    """Crop or pad the last two axes, keeping the rotation axis at pixel `side // 2`."""
    start = images.shape[-1] // 2 - side // 2
    if side <= images.shape[-1]:
        return images[..., start : start + side, start : start + side]
    widths = (-start, side - images.shape[-1] + start)
    return np.pad(images, [(0, 0)] * (images.ndim - 2) + [widths] * 2, constant_values=fill_value)


def _is_intensity(views: Array) -> bool:
    """Whether finite `(views, detectors)` readings are counts or transmissions, and so no line integrals."""
    if np.quantile(views, 0.05) > _MAX_LINE_INTEGRAL and np.ptp(views) > 0 and np.array_equal(views, views.round()):
        return True
    # Air is then the brightest band of elements, lies to one side, and is the same in every view.
    bands = np.array([band.mean(1) for band in np.array_split(views, min(16, views.shape[1]), 1)])
    levels = bands.mean(1)
    air = levels.argmax()
    contrast = levels[air] - np.median(levels[len(levels) // 4 : len(levels) * 3 // 4 + 1])
    is_steady = bands[air].std() < 0.25 * contrast and max(levels[0], levels[-1]) > levels[air] - contrast / 2
    is_transmission = abs(levels[air] - 1) < 0.15
    return bool(is_steady and (is_transmission or levels[air] > _MAX_LINE_INTEGRAL))


def _check_real(name: str, values: Any) -> Array:
    array = checks.check_array(name, values, finite=False)
    if array.ndim < 2 or np.iscomplexobj(array):
        raise ValueError(f"{name} must be a real (views, detectors) array, got {array.dtype} with shape {array.shape}")
    return array


def _average_frames(name: str, frames: Any, shape: Shape) -> Array:
    values = checks.check_array(name, frames, finite=False)
    means = values.mean(-2, keepdims=True) if values.ndim > 1 else values
    return broadcast_argument(name, means, (*shape[:-2], 1, shape[-1]))
