"""The layouts in which k-space is given, validated and split into planes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy import spatial

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape
from ampkit.imaging.slices import Index, UnusableSliceError
from ampkit.operators.nonuniform import check_coordinates
from ampkit.operators.sense import check_sampling_mask

_NYQUIST_RADIUS = 24  # In samples: the part of a trajectory that shows its field of view.
_MAX_TRIANGULATED_COUNT = 100_000  # Of the samples nearest to the centre.


class Plane(NamedTuple):
    """The samples of one image, or of one volume whose three axes are Fourier encoded."""

    samples: Array  # (coils, samples)
    shape: Shape
    mask: Array | None
    coordinates: Array | None  # (samples, axes), instead of `mask`.

    def compute_frequencies(self) -> Array:
        """The `(samples, axes)` positions, in cycles per pixel."""
        if self.coordinates is not None:
            return self.coordinates
        frequencies: Array = (np.argwhere(np.asarray(self.mask)) - np.floor_divide(self.shape, 2)) / self.shape
        return frequencies

    def fill_grid(self) -> Array:
        """Cartesian samples as `(coils, *shape)`, with zeros where there are none."""
        grid = np.zeros((len(self.samples), *self.shape), self.samples.dtype)
        grid[:, self.mask] = self.samples
        return grid


@dataclass(frozen=True)
class Scan:
    """A stack of planes."""

    name: str  # Of the argument.
    data: Array  # (*stack, coils, *shape), or (*stack, coils, samples) with `coordinates`.
    shape: Shape
    masks: Array  # (*stack, *shape), or (*stack, samples).
    coordinates: Array | None = None  # (*stack, samples, axes)

    @property
    def stack_shape(self) -> Shape:
        return self.data.shape[: -1 - (len(self.shape) if self.coordinates is None else 1)]

    @property
    def coil_count(self) -> int:
        return self.data.shape[len(self.stack_shape)]

    def get_plane(self, index: Index) -> Plane:
        mask = self.masks[index]
        if not mask.any():
            raise UnusableSliceError(f"{self.name} must have a sample in slice {index}, but it is all zeros or masked")
        samples = self.data[index][:, mask].astype(np.result_type(self.data, np.complex64), copy=False)
        if self.coordinates is None:
            return Plane(samples, self.shape, mask, None)
        return Plane(samples, self.shape, None, self.coordinates[index][mask])

    def has_fixed_sampling(self, index: Index) -> bool:
        """Whether all planes on the stack axis after `index` have the same samples."""
        patterns = [self.masks] if self.coordinates is None else [self.masks, self.coordinates]
        return all((pattern[index] == pattern[index][0]).all() for pattern in patterns)


def average_planes(planes: Sequence[Plane]) -> Plane:
    """The time average of a series: the mean of each Cartesian position's samples, or the union of trajectories."""
    first = planes[0]
    if first.mask is None:
        coordinates = np.concatenate([plane.compute_frequencies() for plane in planes])
        return Plane(np.hstack([plane.samples for plane in planes]), first.shape, None, coordinates)
    total = np.zeros((len(first.samples), *first.shape), first.samples.dtype)
    counts = np.zeros(first.shape, np.float32)
    for plane in planes:
        total[:, plane.mask] += plane.samples
        counts[plane.mask] += 1
    return Plane(total[:, counts > 0] / counts[counts > 0], first.shape, counts > 0, None)


def check_cartesian_scan(kspace: Any, mask: Any = None, axis_count: int = 2, name: str = "kspace") -> Scan:
    """Validate `(*stack, coils, *shape)` k-space, or `shape` alone for one coil."""
    data = checks.check_array(name, kspace)
    if data.ndim < axis_count:
        axes = "depth, " * (axis_count - 2) + "height, width"
        raise ValueError(f"{name} must have shape (coils, {axes}) or ({axes}), got {data.shape}")
    data = data[None] if data.ndim == axis_count else data
    is_sampled = data != 0 if mask is None else check_sampling_mask(mask, data.shape)
    masks = np.asarray(is_sampled.any(-1 - axis_count))
    if mask is not None and (masks != is_sampled.all(-1 - axis_count)).any():
        raise ValueError(f"mask must be the same for every coil of kspace {data.shape}, got shape {np.shape(mask)}")
    return Scan(name, data, data.shape[-axis_count:], masks)


def check_trajectory_scan(
    kspace: Any, coordinates: Any, shape: Shape | None, map_shape: Shape, has_planes: bool
) -> Scan:
    """Validate `(*stack, coils, *samples)` k-space, with one trajectory or one for each plane."""
    data = checks.check_array("kspace", kspace)
    axis_count = 3 if np.shape(coordinates)[-1:] == (3,) and not np.iscomplexobj(coordinates) else 2
    shape = shape or map_shape[-axis_count:]
    if not shape and axis_count == 3:
        raise ValueError("shape must be given as (depth, height, width) for coordinates with 3 components, got None")
    points = check_coordinates(coordinates, shape or (1, 1))
    coil_axis, point_stack_shape = _match_trajectory(data.shape, points.shape[:-1], has_planes and axis_count == 2)
    data = data.reshape(*(data.shape[: coil_axis + 1] or (1,)), -1)
    points = points.reshape(*point_stack_shape, data.shape[-1], points.shape[-1])
    masks = np.asarray(data.any(-2))
    stacked_points = np.broadcast_to(points, (*masks.shape, points.shape[-1]))
    return Scan("kspace", data, shape or estimate_shape(points), masks, stacked_points)


def _match_trajectory(data_shape: Shape, point_shape: Shape, has_planes: bool) -> tuple[int, Shape]:
    """The coil axis of the data, or -1 if they have none, and the stack axes of the trajectory."""
    for axis in range(1 + has_planes, len(data_shape)):
        if data_shape[axis:] in (point_shape, (prod(point_shape),)):
            return axis - 1, ()
    for axis in range(1, len(data_shape) - 1):
        stack_shape = data_shape[:axis]
        sample_shape = data_shape[axis + 1 :]
        if point_shape in ((*stack_shape, 1, *sample_shape), (*stack_shape, *sample_shape)):
            return axis, stack_shape
    if not has_planes and data_shape in (point_shape, (prod(point_shape),)):
        return -1, ()
    expected = f"({'planes, ' * has_planes}coils, *{point_shape})"
    raise ValueError(f"kspace must have shape {expected} to match coordinates, got {data_shape}")


def estimate_shape(coordinates: Array) -> Shape:
    """The largest square image for which the trajectory samples twice a calibration region at the Nyquist rate."""
    points = np.unique(coordinates.reshape(-1, 2), axis=0)
    points = points[np.argsort(np.hypot(*points.T))[:_MAX_TRIANGULATED_COUNT]]
    if len(points) > _NYQUIST_RADIUS**2 and np.linalg.matrix_rank(points - points[0]) == 2:
        triangles = points[spatial.Delaunay(points).simplices]
        radii = np.linalg.norm(triangles.mean(1), axis=1)
        # A triangle's median edge is the sample spacing, both on a grid and between densely sampled curves.
        spacings = np.median(np.linalg.norm(triangles - np.roll(triangles, 1, 1), axis=2), 1)
        largest_spacings = np.maximum.accumulate(spacings[np.argsort(radii)])
        if (is_enough := np.sort(radii) >= _NYQUIST_RADIUS * largest_spacings).any():
            side = 2 * round(0.5 / largest_spacings[is_enough.argmax()])
            return side, side
    raise ValueError("shape must be given: the centre of the trajectory is too sparse to show the field of view")
