"""What the CT projectors share: their geometry, their support and their preconditioner."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import Constant, get_namespace, run_on_host
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.beams import FanBeam, check_angles, check_geometry, compute_angle_weights
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.fft import build_circulant_inverse, get_fast_shape


class Projector(Operator):
    """Line integrals of a square image or of a stack of them. `Radon` documents the arguments."""

    is_randomised = False
    is_convolution = False  # Whether `apply_normal` costs much less than the two products.

    def __init__(
        self,
        size: int | Shape,
        angles: Any,
        center: Any = None,
        geometry: FanBeam | None = None,
        *,
        detector_count: int | None = None,
        row_count: int | None = None,
        support: Any = None,
    ) -> None:
        shape = checks.check_shape("size", size) if np.iterable(size) else (checks.check_integer("size", size),) * 2
        if len(shape) not in (2, 3) or shape[-1] != shape[-2]:
            raise ValueError(f"size must be a side, (side, side) or (slices, side, side), got {size}")
        self.size = shape[-1]
        self.angles = check_angles(angles)
        check_geometry(geometry, self.size)
        self.geometry = geometry
        count = self.size if detector_count is None else checks.check_integer("detector_count", detector_count)
        rows = shape[:-2] if row_count is None else (checks.check_integer("row_count", row_count),)
        self.center = count // 2 if center is None else check_center(center, count, rows)
        self.output_shape = (*rows, len(self.angles), count)
        self.support = None if support is None else np.asarray(support, bool)
        if self.support is not None and self.support.shape != shape[-2:]:
            raise ValueError(f"support must have shape {shape[-2:]}, got {self.support.shape}")
        self._mask = None if self.support is None else Constant(self.support.astype(np.float32))
        super().__init__(shape, int(np.prod(self.output_shape)))

    @cached_property
    def radius(self) -> float:
        """The greatest distance of a pixel in the support from the rotation axis."""
        positions = np.arange(self.size, dtype=np.float32) - self.size // 2
        is_used = True if self.support is None else self.support
        return float(np.hypot(positions[:, None], positions).max(where=is_used, initial=1))

    @abstractmethod
    def _project(self, signal: Array) -> Array:
        """One real signal of `signal_shape` to measurements of `output_shape`."""

    @abstractmethod
    def _back_project(self, sinogram: Array) -> Array:
        """The transpose of `_project`."""

    def _apply_support(self, x: Array) -> Array:
        """Set the pixels outside the support to zero, in an array of any shape that holds whole images."""
        if self._mask is None:
            return x
        xp = get_namespace(x)
        return xp.reshape(xp.reshape(x, (-1, self.size, self.size)) * self._mask.match(x), x.shape)

    @run_on_host
    def apply(self, x: Array) -> Array:
        if np.iscomplexobj(x):
            return self.apply(x.real) + 1j * self.apply(x.imag)
        y = np.empty((len(x), *self.output_shape), x.dtype)
        for index, signal in enumerate(x.reshape(-1, *self.signal_shape)):
            y[index] = self._project(self._apply_support(signal))
        return y.reshape(len(x), self.shape[0])

    @run_on_host
    def apply_adjoint(self, y: Array) -> Array:
        if np.iscomplexobj(y):
            return self.apply_adjoint(y.real) + 1j * self.apply_adjoint(y.imag)
        x = np.empty((len(y), *self.signal_shape), y.dtype)
        for index, sinogram in enumerate(y.reshape(-1, *self.output_shape)):
            x[index] = self._apply_support(self._back_project(sinogram))
        return x.reshape(len(y), self.shape[1])

    @cached_property
    def _normal_spectrum(self) -> Array:
        """The approximate eigenvalues of AᴴA outside its null space, by the Fourier slice theorem."""
        grid_shape = get_fast_shape((self.size, self.size))
        rows, columns = np.ix_(*(np.fft.fftfreq(length).astype(np.float32) for length in grid_shape))
        radius = np.maximum(np.hypot(rows, columns), 1 / (np.pi * self.size))
        view_density = len(self.angles) / float(compute_angle_weights(self.angles, np.pi).sum())
        # Where the views' slices no longer overlap, each contributes one ray's length.
        density = np.maximum(view_density / radius, self.size)
        return density * np.sinc(0.9 * np.minimum(radius, 0.5)) ** 4  # Linear interpolation, over all directions.

    def build_preconditioner(self, ridge: float) -> LinearMap:
        inverse = build_circulant_inverse(self._normal_spectrum + float(ridge), (self.size, self.size))
        # Conjugate gradients start inside the support, and this keeps them there.
        return lambda x: self._apply_support(inverse(x))


def check_center(center: Any, detector_count: int, stack_shape: Shape) -> Any:
    """Validate the detector position of the rotation axis: a float, or an array of `stack_shape`."""
    if np.ndim(center) == 0:
        return checks.check_number("center", center, 0, detector_count - 1)
    centers = checks.check_array("center", center)
    if centers.shape != stack_shape:
        raise ValueError(
            f"center must be one number, or one for each slice in shape {stack_shape}, got shape {centers.shape}"
        )
    for value in (centers.min(), centers.max()):
        checks.check_number("center", value, 0, detector_count - 1)
    return centers.astype(np.float64)
