"""The geometry of a CT scan: its beam, its angles, and the line that each detector element measures."""

from dataclasses import dataclass
from math import ceil, floor
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array

_MAX_ANGLE_SPAN = 4 * np.pi + 0.1  # Past two turns, the angles are taken to be degrees given by mistake.


@dataclass(frozen=True)
class FanBeam:
    """A point source and a flat detector. All three lengths are in one unit, such as millimetres.

    A pixel of the image is one detector element as seen at the rotation axis: see `pixel_size`. At angle 0 the source
    is below the image, beyond its last row.

    Attributes:
        source_to_axis: The distance from the source to the rotation axis.
        source_to_detector: The distance from the source to the detector.
        detector_spacing: The distance between detector elements.
    """

    source_to_axis: float
    source_to_detector: float
    detector_spacing: float = 1.0

    def __post_init__(self) -> None:
        for name in ("source_to_axis", "source_to_detector", "detector_spacing"):
            checks.check_number(name, getattr(self, name), 0, ends="(]")
        if self.source_to_detector < self.source_to_axis:
            raise ValueError(
                f"source_to_detector must be at least source_to_axis ({self.source_to_axis:g}), "
                f"got {self.source_to_detector:g}"
            )

    @property
    def pixel_size(self) -> float:
        """The side of an image pixel, in the unit of the distances."""
        return self.detector_spacing * self.source_to_axis / self.source_to_detector

    @property
    def orbit_radius(self) -> float:
        """The distance from the source to the rotation axis, in pixels."""
        return self.source_to_detector / self.detector_spacing


@dataclass(frozen=True)
class ConeBeam(FanBeam):
    """A point source on a circular orbit, and a flat detector with several rows. All lengths are in one unit.

    The plane of the orbit has the geometry of a `FanBeam`. A slice of the volume is one detector row as seen at the
    rotation axis, and slices are in the order of the rows.

    Attributes:
        source_to_axis: The distance from the source to the rotation axis.
        source_to_detector: The distance from the source to the detector.
        detector_spacing: The distance between the elements of a detector row.
        row_spacing: The distance between detector rows. The default is `detector_spacing`.
        center_row: The row position of the plane of the orbit, which may be off the detector. The default is
            `row_count // 2`.
    """

    row_spacing: float | None = None
    center_row: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.row_spacing is not None:
            checks.check_number("row_spacing", self.row_spacing, 0, ends="(]")
        if self.center_row is not None:
            checks.check_number("center_row", self.center_row)

    @property
    def slice_spacing(self) -> float:
        """The distance between slices, in the unit of the distances."""
        return (self.row_spacing or self.detector_spacing) * self.source_to_axis / self.source_to_detector

    @property
    def central_fan(self) -> FanBeam:
        """The geometry in the plane of the orbit."""
        return FanBeam(self.source_to_axis, self.source_to_detector, self.detector_spacing)

    def get_center_row(self, row_count: int) -> float:
        """Return `center_row`, or its default for a detector with `row_count` rows."""
        return float(row_count // 2 if self.center_row is None else self.center_row)

    def find_rows(self, first_slice: int, last_slice: int, row_count: int, detector_count: int) -> slice:
        """Return the detector rows whose rays cross the field of view in slices `first_slice:last_slice`."""
        center_row = self.get_center_row(row_count)
        half_depth = np.sin(np.arctan(detector_count / 2 / self.orbit_radius))
        heights = np.array([first_slice - 1, last_slice]) - center_row
        rows = center_row + np.outer(heights, [1 / (1 - half_depth), 1 / (1 + half_depth)])
        return slice(max(floor(rows.min()), 0), min(ceil(rows.max()) + 1, row_count))


def check_angles(angles: Any) -> Array:
    """Validate projection angles in radians, and return them as a `(views,)` float64 copy."""
    values = np.atleast_1d(checks.check_array("angles", angles).squeeze())
    if values.ndim != 1 or np.iscomplexobj(values):
        raise ValueError(f"angles must be a real (views,) array, got {values.dtype} with shape {values.shape}")
    if np.ptp(values) > _MAX_ANGLE_SPAN:
        raise ValueError(
            f"angles must be in radians, but {values.min():g} to {values.max():g} looks like degrees: "
            "pass numpy.radians(angles)"
        )
    return values.astype(np.float64)


def check_geometry(geometry: Any, size: int = 0) -> None:
    """Raise unless `geometry` is None, or a beam whose source is outside an image of side `size`."""
    if geometry is None:
        return
    if not isinstance(geometry, FanBeam):
        raise TypeError(
            f"geometry must be an operators.FanBeam, an operators.ConeBeam or None, got {type(geometry).__name__}"
        )
    if geometry.orbit_radius < size / 2**0.5:
        region = "volume" if isinstance(geometry, ConeBeam) else "image"
        raise ValueError(
            f"geometry puts the source inside the {region}: source_to_axis is {geometry.source_to_axis:g}, "
            f"and the {region}'s side is {geometry.pixel_size * size:g}"
        )


def compute_fan_angles(offsets: Array, geometry: FanBeam | None) -> Array:
    """The angle between the central ray and the ray at each of the detector `offsets` from it."""
    return np.zeros_like(offsets) if geometry is None else np.arctan(offsets / geometry.orbit_radius)


def compute_lines(angles: Array, offsets: Array, geometry: FanBeam | None) -> tuple[Array, Array]:
    """Each ray as the line `column cos(angle) - row sin(angle) = distance`, in pixels from the rotation axis.

    Returns the `(views, offsets)` angles and the `(offsets,)` distances.
    """
    fan_angles = compute_fan_angles(offsets, geometry)
    return angles[:, None] - fan_angles, offsets * np.cos(fan_angles)


def find_bounded_pixels(size: int, angles: Array, distances: Array) -> Array:
    """The `(size, size)` mask of the pixels with `column cos(angle) - row sin(angle) < distance` for every line."""
    positions = np.arange(size) - size // 2
    cosines = np.cos(angles)
    limits = (distances + positions[:, None] * np.sin(angles)) / cosines  # No float is a zero of the cosine.
    lower = limits.max(1, where=cosines < 0, initial=-np.inf, keepdims=True)
    upper = limits.min(1, where=cosines > 0, initial=np.inf, keepdims=True)
    tolerance = 1e-6  # A pixel on a line is outside, whichever way the line's angle is rounded.
    return (positions > lower + tolerance) & (positions < upper - tolerance)


def compute_edge_lines(
    angles: Array, center: float, detector_count: int, geometry: FanBeam | None
) -> tuple[Array, Array]:
    """The lines one element beyond each end of the detector, oriented for `find_bounded_pixels`, each `(views, 2)`."""
    line_angles, distances = compute_lines(angles, np.array([-1.0, detector_count]) - center, geometry)
    return line_angles + np.array([np.pi, 0]), np.broadcast_to(distances * np.array([-1, 1]), line_angles.shape)


def compute_angle_weights(angles: Array, period: float) -> Array:
    """The arc that each view stands for, modulo `period`. A missing wedge is assigned to no view."""
    order = np.argsort(angles % period)
    wrapped = (angles % period)[order]
    gaps = np.diff(wrapped, append=wrapped[0] + period)
    if len(gaps) > 1 and gaps.max() > 2 * (second_gap := np.sort(gaps)[-2]) > 0:
        gaps[gaps.argmax()] = second_gap
    weights = np.empty(len(angles))
    weights[order] = (gaps + np.roll(gaps, 1)) / 2
    return weights
