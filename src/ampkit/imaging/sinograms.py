"""Sinogram preprocessing: flat and dark fields, unusable measurements, and the centre of rotation."""

from typing import Any

import numpy as np
from scipy import interpolate, ndimage, optimize

from ampkit.backend import checks
from ampkit.backend.devices import get_device
from ampkit.backend.types import Array, Shape
from ampkit.imaging.defects import estimate_noise_std
from ampkit.imaging.slices import broadcast_argument
from ampkit.operators.radon import FanBeam, check_angles, compute_fan_angles

_MIN_RELATIVE_GAIN = 0.02  # A detector element whose flat field is below this fraction of the median is dead.
_TRUNCATION_LEVEL = 0.1  # Edge values above this fraction of the peak mean that the object overfills the detector.
_AIR_LEVEL = 0.03  # Values below this fraction of the peak are air, whose drift would bias a centroid.
_MAX_MATCHED_STEP = np.radians(1.5)  # Between sparser views, interpolation biases the match of opposite rays.
_CENTER_RESOLUTION = 0.25  # In pixels. An estimate this close to the detector's middle is not told apart from it.
_MAX_MISMATCH = 0.3  # On a scale where unrelated rays give 1. Above it, the best match is no match.
_MAX_MATCHED_VIEW_COUNT = 32  # More views make the match of opposite rays more precise, and slower.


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


def estimate_rotation_center(sinogram: Any, angles: Any, geometry: FanBeam | None = None) -> float:
    """Return the detector position of the rotation axis, or `detectors // 2` if the data do not contradict that.

    Dense views over at least half a turn are matched with their opposites. Otherwise the estimate comes from the
    object's centroid, which traces a sinusoid about the axis if the object is inside the field of view.

    Args:
        sinogram: `(views, detectors)` line integrals. Slices along any stack axes are averaged.
        angles: `(views,)` angles in radians.
        geometry: A `FanBeam`, or None for parallel beams.

    Raises:
        ValueError: If `angles` does not match the views, or looks like degrees.
    """
    values, angles = check_sinogram(sinogram, angles)
    slices = values.reshape(-1, *values.shape[-2:])
    views = np.zeros(slices.shape[1:])
    for projections in slices:
        views += fill_invalid(projections, find_valid_measurements(projections)) / len(slices)
    middle = views.shape[1] // 2
    if not (peak := abs(views).max()):
        return float(middle)
    gaps = np.diff(np.sort(angles % (2 * np.pi)), append=(angles % (2 * np.pi)).min() + 2 * np.pi)
    # A fan beam's centroids are symmetric about the axis only over a full turn.
    has_centroids = not is_truncated(views) and (geometry is None or gaps.max() < np.pi / 3)
    center, error = 0.0, np.inf
    if np.median(gaps) < _MAX_MATCHED_STEP or not has_centroids:
        center, error = _match_opposite_rays(views / peak, angles, geometry)
    if error > _CENTER_RESOLUTION and has_centroids:
        center, error = _fit_centroids(views / peak, angles, 1 if geometry is None else 2)
    is_significant = abs(center - middle) > max(_CENTER_RESOLUTION, 3 * error)
    return float(center if is_significant and 0 <= center <= views.shape[1] - 1 else middle)


def check_sinogram(sinogram: Any, angles: Any) -> tuple[Array, Array]:
    """Validate `(..., views, detectors)` data, which may hold NaN, and its `(views,)` angles."""
    values, angles = _check_real("sinogram", sinogram), check_angles(angles)
    if len(angles) != values.shape[-2]:
        raise ValueError(
            f"angles must have one entry for each of the {values.shape[-2]} views, got {len(angles)}: "
            f"sinogram is (views, detectors) and has shape {values.shape}"
        )
    return values, angles


def find_valid_measurements(sinogram: Array) -> Array:
    """False where a `(views, detectors)` sinogram is not finite, is clipped, or comes from a stuck element."""
    is_valid: Array = np.isfinite(sinogram)
    if not is_valid.any():
        raise ValueError("sinogram must have a finite measurement in every slice, got only NaN or zero counts")
    # Zero counts that were clipped before the logarithm share one value, far above all the others.
    values = sinogram[is_valid]
    others = values[values < values.max()]
    if len(others) > len(values) / 2 and np.ptp(others) > 0 and values.max() - others.max() > np.ptp(others) / 2:
        is_valid &= sinogram < values.max()
    views = fill_invalid(sinogram, is_valid)
    smooth = ndimage.median_filter(views, (1, 9), mode="mirror")
    threshold = max(6 * estimate_noise_std(views), _AIR_LEVEL * np.ptp(smooth))
    is_stuck = (np.ptp(views, 0) == 0) & (np.ptp(smooth, 0) > 0) & (abs(views - smooth).max(0) > threshold)
    is_valid[:, is_stuck] = False
    return is_valid


def fill_invalid(sinogram: Array, is_valid: Array) -> Array:
    """A copy with invalid measurements interpolated along the detector, or taken from the nearest valid view."""
    views, positions = np.array(sinogram), np.arange(sinogram.shape[1])
    for index in np.flatnonzero(~is_valid.all(1)):
        usable = np.flatnonzero(is_valid.any(1))
        source = usable[abs(usable - index).argmin()]
        views[index] = np.interp(positions, positions[is_valid[source]], sinogram[source, is_valid[source]])
    return views


def is_truncated(views: Array) -> bool:
    """Whether the object extends past the detector in some of these finite `(views, detectors)` projections."""
    edges = np.maximum(views[:, :2].mean(1), views[:, -2:].mean(1))
    return bool(np.quantile(edges, 0.9) > max(_TRUNCATION_LEVEL * views.max(), 3 * estimate_noise_std(views)))


def _check_real(name: str, values: Any) -> Array:
    array = checks.check_array(name, values, finite=False)
    if array.ndim < 2 or np.iscomplexobj(array):
        raise ValueError(f"{name} must be a real (views, detectors) array, got {array.dtype} with shape {array.shape}")
    return array


def _average_frames(name: str, frames: Any, shape: Shape) -> Array:
    values = checks.check_array(name, frames, finite=False)
    means = values.mean(-2, keepdims=True) if values.ndim > 1 else values
    return broadcast_argument(name, means, (*shape[:-2], 1, shape[-1]))


def _fit_centroids(views: Array, angles: Array, harmonic_count: int) -> tuple[float, float]:
    """The constant term of a trigonometric fit to the views' centroids, and its standard error."""
    smooth = ndimage.gaussian_filter1d(views, 2)
    is_object = smooth > max(_AIR_LEVEL * smooth.max(), 2 * estimate_noise_std(views))
    # Everything between the object's two outer edges counts, with a margin for their tails.
    is_inside = np.maximum.accumulate(is_object, 1) & np.maximum.accumulate(is_object[:, ::-1], 1)[:, ::-1]
    is_inside = ndimage.maximum_filter1d(is_inside, 5)
    weights = (views - (0 if is_inside.all() else np.median(views[~is_inside]))) * is_inside
    masses = weights.sum(1)
    phases = np.outer(angles, np.arange(1, harmonic_count + 1))
    design = np.column_stack([np.ones(len(angles)), np.cos(phases), np.sin(phases)])
    if (masses <= 0).any() or len(design) <= design.shape[1] or np.linalg.matrix_rank(design) < design.shape[1]:
        return 0.0, np.inf
    centroids, inverse = weights @ np.arange(views.shape[1]) / masses, np.linalg.pinv(design)
    residual = centroids - design @ (inverse @ centroids)
    error = np.linalg.norm(residual) * np.linalg.norm(inverse[0]) / (len(design) - design.shape[1]) ** 0.5
    return float(inverse[0] @ centroids), float(error)


def _match_opposite_rays(views: Array, angles: Array, geometry: FanBeam | None) -> tuple[float, float]:
    """The centre at which rays agree best with their opposites, and a rough standard error."""
    angles, indices = np.unique(angles, return_index=True)
    if len(angles) < 3:
        return 0.0, np.inf
    views, positions = ndimage.gaussian_filter1d(views[indices], 1.0), np.arange(views.shape[1], dtype=float)
    interpolator = interpolate.RegularGridInterpolator((angles, positions), views, bounds_error=False, fill_value=None)
    step = float(np.median(np.diff(angles)))
    # A half turn ends one step before the view opposite its first, so one step is extrapolated.
    last_angle = angles[-1] + 1.01 * step
    largest_fan_angle = compute_fan_angles(positions[-1:] / 2, geometry)[0]
    rows = np.flatnonzero(angles + np.pi - 2 * largest_fan_angle <= last_angle)
    if not len(rows):
        return 0.0, np.inf
    rows = rows[:: len(rows) // _MAX_MATCHED_VIEW_COUNT + 1]
    floor = 1e-4 * views[rows].var() + 1e-12  # Air matches air at any centre, and must not count as a match.

    def compute_mismatch(center: float) -> float:
        opposite_angles = angles[rows, None] + np.pi - 2 * compute_fan_angles(positions - center, geometry)
        opposite_positions = np.broadcast_to(2 * center - positions, opposite_angles.shape)
        is_measured = (
            (opposite_angles <= last_angle) & (opposite_positions >= 0) & (opposite_positions <= positions[-1])
        )
        if np.count_nonzero(is_measured) < len(positions) / 8:
            return 1.0
        first = views[rows][is_measured]
        second = interpolator((opposite_angles[is_measured], opposite_positions[is_measured]))
        return float((np.mean((first - second) ** 2) + floor) / (first.var() + second.var() + floor))

    candidates, spacing = np.linspace(0.1 * positions[-1], 0.9 * positions[-1], 101, retstep=True)
    best = min(candidates, key=compute_mismatch)
    found = optimize.minimize_scalar(compute_mismatch, bounds=(best - spacing, best + spacing), options={"xatol": 0.01})
    if found.fun > _MAX_MISMATCH:
        return 0.0, np.inf
    # The error is a fraction of the shift that would double the mismatch.
    curvature = (compute_mismatch(found.x - 1) + compute_mismatch(found.x + 1)) / 2 - found.fun
    return float(found.x), float(np.sqrt(found.fun / curvature / len(rows)) / 4) if curvature > 0 else np.inf
