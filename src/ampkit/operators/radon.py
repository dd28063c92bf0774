"""The Radon transform for parallel and fan beams, by Joseph's method."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import run_on_host
from ampkit.backend.jit import kernel, reduction_kernel
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.fft import build_circulant_inverse, get_fast_shape

# Positions along a ray are fixed-point integers, so the two kernels compute identical weights in any precision.
_FRACTION_BITS = 32
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1
_PADDING = 2  # Zero columns on each side of the image, which replace bounds checks.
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
        for field in fields(self):
            checks.check_number(field.name, getattr(self, field.name), 0, ends="(]")
        if self.source_to_detector < self.source_to_axis:
            raise ValueError(
                f"source_to_detector must be at least source_to_axis ({self.source_to_axis:g}), "
                f"got {self.source_to_detector:g}"
            )

    @property
    def pixel_size(self) -> float:
        """The side of an image pixel, in the unit of the distances."""
        return self.detector_spacing * self.source_to_axis / self.source_to_detector


class Radon(Operator):
    """Line integrals of a square image, in scikit-image's geometry and units: lengths are in pixels.

    The measurements are `(views, detectors)`, flattened. The rotation axis passes through pixel `size // 2`.

    Args:
        size: The image's side.
        angles: `(views,)` angles in radians.
        center: The detector position onto which the rotation axis projects. The default is `detector_count // 2`.
        geometry: A `FanBeam`, or None for parallel beams.
        detector_count: The number of detector elements. The default is `size`.

    Raises:
        ValueError: If `angles` look like degrees, `center` is off the detector, or the source is inside the image.
    """

    is_randomised = False

    def __init__(
        self,
        size: int,
        angles: Any,
        center: float | None = None,
        geometry: FanBeam | None = None,
        *,
        detector_count: int | None = None,
    ) -> None:
        self.size = size = checks.check_integer("size", size)
        self.angles, self.geometry = check_angles(angles), geometry
        count = size if detector_count is None else checks.check_integer("detector_count", detector_count)
        self.center = count // 2 if center is None else checks.check_number("center", center, 0, count - 1)
        self.output_shape = len(self.angles), count
        super().__init__((size, size), len(self.angles) * count)
        offsets = np.arange(count) - float(self.center)
        fan_angles = compute_fan_angles(offsets, geometry)
        if geometry is not None and geometry.source_to_axis < geometry.pixel_size * size / 2**0.5:
            raise ValueError(
                f"geometry puts the source inside the image: source_to_axis is {geometry.source_to_axis:g}, "
                f"and the image's side is {geometry.pixel_size * size:g}"
            )
        ray_angles = self.angles[:, None] - fan_angles
        self._rays, self._lengths = _trace_rays(size, ray_angles, offsets * np.cos(fan_angles))

    @run_on_host
    def apply(self, x: Array) -> Array:
        if np.iscomplexobj(x):
            return self.apply(x.real) + 1j * self.apply(x.imag)
        y = np.empty((len(x), self.shape[0]), x.dtype)
        planes = np.zeros((2, self.size, self.size + 2 * _PADDING), x.dtype)
        for image, sinogram in zip(x.reshape(-1, *self.signal_shape), y, strict=True):
            planes[0, :, _PADDING:-_PADDING], planes[1, :, _PADDING:-_PADDING] = image, image.T
            split_kernel(_project, len(sinogram), self.size, self._rays, self._lengths, planes.ravel(), sinogram)
        return y

    @run_on_host
    def apply_adjoint(self, y: Array) -> Array:
        if np.iscomplexobj(y):
            return self.apply_adjoint(y.real) + 1j * self.apply_adjoint(y.imag)
        x = np.empty((len(y), *self.signal_shape), y.dtype)
        for image, sinogram in zip(x, y, strict=True):
            planes = np.zeros((2, self.size, self.size + 2 * _PADDING), y.dtype)
            values = (sinogram * self._lengths).astype(y.dtype)
            split_kernel(_back_project, self.size, len(values), self._rays, values, planes.ravel())
            np.add(planes[0, :, _PADDING:-_PADDING], planes[1, :, _PADDING:-_PADDING].T, out=image)
        return x.reshape(len(y), -1)

    @cached_property
    def _normal_spectrum(self) -> Array:
        """The approximate eigenvalues of AᴴA outside its null space, by the Fourier slice theorem."""
        grid_shape = get_fast_shape(self.signal_shape)
        rows, columns = np.ix_(*map(np.fft.fftfreq, grid_shape))
        radius = np.maximum(np.hypot(rows, columns), 1 / (np.pi * self.size))
        # Where the views' slices no longer overlap, each contributes one ray's length.
        spectrum: Array = np.maximum(len(self.angles) / (np.pi * radius), self.size)
        return spectrum

    def build_preconditioner(self, ridge: float) -> LinearMap:
        return build_circulant_inverse(self._normal_spectrum + ridge, self.signal_shape)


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


def compute_fan_angles(offsets: Array, geometry: FanBeam | None) -> Array:
    """The angle between the central ray and the ray at each of the detector `offsets` from it."""
    if geometry is None:
        return np.zeros_like(offsets)
    if not isinstance(geometry, FanBeam):
        raise TypeError(f"geometry must be an operators.FanBeam or None, got {type(geometry).__name__}")
    return np.arctan(offsets * geometry.detector_spacing / geometry.source_to_detector)


def _trace_rays(size: int, angles: Array, distances: Array) -> tuple[Array, Array]:
    """Describe each line `column cos(angle) - row sin(angle) = distance` for the kernels.

    A steep ray steps through the rows of the padded image, and any other through the rows of its transpose, which
    follows it in memory. Returns (start, step, first row, last row) for each ray, and its length per row.
    """
    cosine, sine = np.cos(angles), np.sin(angles)
    is_steep = abs(cosine) >= abs(sine)
    major, minor = np.where(is_steep, cosine, -sine), np.where(is_steep, -sine, cosine)
    slope = -minor / major
    intercept = distances / major + size // 2 * (1 - slope)
    # The rows in which the ray is within one pixel of the image.
    limits = np.array([-1 - intercept, size - intercept]) / np.where(abs(slope) < 1e-12, 1e-12, slope)
    first, last = np.ceil(np.sort(limits, 0)).clip(0, size)
    width = size + 2 * _PADDING
    start, step = (np.rint(values * 2.0**_FRACTION_BITS).astype(np.int64) for values in (intercept, slope))
    start += (_PADDING + ~is_steep * np.int64(size * width)) << _FRACTION_BITS
    rays = np.stack([start, step + (width << _FRACTION_BITS), first.astype(np.int64), last.astype(np.int64)], -1)
    return rays.reshape(-1, 4), 1 / abs(major).ravel()


@reduction_kernel
def _project(first_ray: int, last_ray: int, rays: Array, lengths: Array, planes: Array, sinogram: Array) -> None:
    real = planes.dtype.type
    for ray in range(first_ray, last_ray):
        step, total, correction = rays[ray, 1], real(0), real(0)
        position = rays[ray, 0] + rays[ray, 2] * step
        for _ in range(rays[ray, 2], rays[ray, 3]):
            index = np.uint64(position >> _FRACTION_BITS)
            left = planes[index]
            total += left
            correction += real(position & _FRACTION_MASK) * (planes[index + np.uint64(1)] - left)
            position += step
        sinogram[ray] = (total + correction * 2.0**-_FRACTION_BITS) * lengths[ray]


@kernel
def _back_project(first_row: int, last_row: int, rays: Array, values: Array, planes: Array) -> None:
    """The transpose of `_project`. Threads take disjoint rows, so their writes do not conflict."""
    real = planes.dtype.type
    for ray in range(len(rays)):
        step, first = rays[ray, 1], max(rays[ray, 2], first_row)
        position, value = rays[ray, 0] + first * step, values[ray]
        slope = value * real(2.0**-_FRACTION_BITS)
        for _ in range(first, min(rays[ray, 3], last_row)):
            index = np.uint64(position >> _FRACTION_BITS)
            right = real(position & _FRACTION_MASK) * slope
            planes[index] += value - right
            planes[index + np.uint64(1)] += right
            position += step
