"""The position of the rotation axis on the detector, for one slice and along a stack."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import interpolate, ndimage, optimize

from ampkit.backend.types import Array
from ampkit.imaging.consistency import CoarseScan
from ampkit.imaging.sinograms import AIR_LEVEL, check_sinogram, estimate_noise_std, find_truncated_edges, prepare_slice
from ampkit.imaging.slices import UnusableSliceError
from ampkit.operators.beams import ConeBeam, FanBeam, check_geometry, compute_fan_angles

_MAX_MATCHED_STEP = np.radians(1.5)  # Between sparser views, interpolation biases the match of opposite rays.
_CENTER_RESOLUTION = 0.25  # In pixels. An estimate this close to the detector's middle is not told apart from it.
_MAX_MISMATCH = 0.3  # On a scale where unrelated rays give 1. Above it, the best match is no match.
_MAX_MATCHED_VIEW_COUNT = 32  # More views make the match of opposite rays more precise, and slower.
_ALIGNMENT_ERROR = 0.02  # How far the axis is from the middle where the data do not say, as a share of the detector.
_MAX_SAMPLED_SLICE_COUNT = 8  # Of a stack, from which the axis is fitted.


class CenterEstimate(NamedTuple):
    center: float
    error: float  # A rough standard error, which is infinite if the data do not determine the centre.


class AxisEstimate(NamedTuple):
    centers: Array  # One for each slice.
    error: float  # Their root mean square error, roughly.


def estimate_rotation_center(sinogram: Any, angles: Any, geometry: FanBeam | None = None) -> float:
    """Return the detector position of the rotation axis, or `detectors // 2` if the data do not contradict that.

    Dense views over at least half a turn are matched with their opposites. Otherwise the estimate comes from the
    object's centroid, which traces a sinusoid about the axis if the object is inside the field of view. Failing both,
    it is the position at which a coarse image explains the views best.

    Args:
        sinogram: `(views, detectors)` line integrals. For a stack, the result is the mean of `estimate_rotation_axis`.
        angles: `(views,)` angles in radians.
        geometry: A `FanBeam`, a `ConeBeam`, or None for parallel beams.

    Raises:
        ValueError: If `angles` does not match the views or looks like degrees, or `sinogram` looks like counts.
    """
    return float(np.mean(estimate_rotation_axis(sinogram, angles, geometry)))


def estimate_rotation_axis(sinogram: Any, angles: Any, geometry: FanBeam | None = None) -> Array:
    """Return the detector position of the rotation axis in each slice of a stack, where the axis may be tilted.

    A straight line is fitted to the centres of a few evenly spaced slices, and is upright unless they contradict that.

    Args:
        sinogram: `(slices, views, detectors)` line integrals. The result has the shape of the stack axes.
        angles: `(views,)` angles in radians.
        geometry: A `FanBeam`, a `ConeBeam`, or None for parallel beams. A cone beam's axis is taken to be upright.

    Raises:
        ValueError: If `angles` does not match the views or looks like degrees, or `sinogram` looks like counts.
    """
    check_geometry(geometry)
    return fit_rotation_axis(*check_sinogram(sinogram, angles), geometry).centers


def fit_rotation_axis(values: Array, angles: Array, geometry: FanBeam | None) -> AxisEstimate:
    """`estimate_rotation_axis` for validated arguments, with its error."""
    if isinstance(geometry, ConeBeam) and values.ndim > 2:
        distances = abs(np.arange(values.shape[-3]) - geometry.get_center_row(values.shape[-3]))
        central_rows = values[..., np.sort(np.argsort(distances)[:3]), :, :]
        centers, error = fit_rotation_axis(central_rows, angles, geometry.central_fan)
        return AxisEstimate(np.full(values.shape[:-2], centers.mean()), error)
    if values.ndim > 3:
        axes = [fit_rotation_axis(stack, angles, geometry) for stack in values]
        return AxisEstimate(np.array([axis.centers for axis in axes]), max(axis.error for axis in axes))
    slices = values.reshape(-1, *values.shape[-2:])
    middle = values.shape[-1] // 2
    estimates = {}
    for index in np.linspace(0, len(slices) - 1, min(len(slices), _MAX_SAMPLED_SLICE_COUNT)).round().astype(int):
        with suppress(UnusableSliceError):
            estimate = locate_center(prepare_slice(slices[index], angles).views, angles, geometry)
            if np.isfinite(estimate.error):
                estimates[index] = estimate
    prior_error = _ALIGNMENT_ERROR * values.shape[-1]
    if not estimates:
        return AxisEstimate(np.full(values.shape[:-2], float(middle)), prior_error)
    centers, error = _fit_line(estimates, len(slices))
    if (offset := abs(centers - middle).max()) <= max(_CENTER_RESOLUTION, 3 * error):
        centers[:] = middle
        error = min(float(np.hypot(error, offset)), prior_error)
    return AxisEstimate(centers.clip(0, values.shape[-1] - 1).reshape(values.shape[:-2]), error)


def locate_center(views: Array, angles: Array, geometry: FanBeam | None, allows_search: bool = True) -> CenterEstimate:
    """Estimate the centre of finite `(views, detectors)` line integrals by the most precise method that applies."""
    estimate = CenterEstimate(0.0, np.inf)
    if not (peak := abs(views).max()):
        return estimate
    views = views / peak
    wrapped = np.sort(angles % (2 * np.pi))
    gaps = np.diff(wrapped, append=wrapped[0] + 2 * np.pi)
    is_truncated = find_truncated_edges(views).any(1).mean() > 0.1
    # A fan beam's centroids are symmetric about the axis only over a full turn.
    has_centroids = not is_truncated and (geometry is None or gaps.max() < np.pi / 3)
    if np.median(gaps) < _MAX_MATCHED_STEP or not has_centroids:
        estimate = CenterEstimate(*_match_opposite_rays(views, angles, geometry))
    if estimate.error > _CENTER_RESOLUTION and has_centroids:
        estimate = CenterEstimate(*_fit_centroids(views, angles, 1 if geometry is None else 2))
    if allows_search and not np.isfinite(estimate.error):
        estimate = CenterEstimate(*CoarseScan.build(views, angles, geometry).search_center())
    return estimate if 0 <= estimate.center <= views.shape[1] - 1 else CenterEstimate(0.0, np.inf)


def _fit_line(estimates: dict[int, CenterEstimate], slice_count: int) -> tuple[Array, float]:
    """Every slice's centre, and a standard error. Absolute deviations are minimised, to ignore a bad slice."""
    indices = np.array(list(estimates))
    centers, errors = np.transpose(list(estimates.values()))
    weights = 1 / np.hypot(errors, _CENTER_RESOLUTION / 4)
    error = float(np.sum(np.maximum(errors, 1e-6) ** -2.0) ** -0.5)
    # The best line in that norm passes through two of the points, and the best constant through one.
    first, second = np.triu_indices(len(indices))
    slopes = (centers[second] - centers[first]) / np.maximum(indices[second] - indices[first], 1)
    intercepts = centers[first] - slopes * indices[first]
    costs = abs(intercepts[:, None] + np.outer(slopes, indices) - centers) @ weights
    costs[first != second] += 3 * len(indices) ** 0.5  # A tilt must be significant.
    best = costs.argmin()
    return intercepts[best] + slopes[best] * np.arange(slice_count), error


def _fit_centroids(views: Array, angles: Array, harmonic_count: int) -> tuple[float, float]:
    """The constant term of a trigonometric fit to the views' centroids, and its standard error."""
    smooth = ndimage.gaussian_filter1d(views, 2)
    is_object = smooth > max(AIR_LEVEL * smooth.max(), 2 * estimate_noise_std(views))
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

    margin = 0.04 if np.ptp(angles) > 1.5 * np.pi else 0.2  # Only a full turn can have its axis near an end.
    candidates, spacing = np.linspace(margin * positions[-1], (1 - margin) * positions[-1], 101, retstep=True)
    best = min(candidates, key=compute_mismatch)
    found = optimize.minimize_scalar(compute_mismatch, bounds=(best - spacing, best + spacing), options={"xatol": 0.01})
    if found.fun > _MAX_MISMATCH:
        return 0.0, np.inf
    # The error is a fraction of the shift that would double the mismatch.
    curvature = (compute_mismatch(found.x - 1) + compute_mismatch(found.x + 1)) / 2 - found.fun
    return float(found.x), float(np.sqrt(found.fun / curvature / len(rows)) / 4) if curvature > 0 else np.inf
