"""The Fourier transform at arbitrary frequencies, on FINUFFT."""

from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import get_float_dtype, is_single_precision, square_magnitude
from ampkit.backend.devices import get_namespace, run_on_host
from ampkit.backend.threads import get_thread_count
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.fft import CirculantFilter, build_circulant_inverse, compute_fft, compute_response, get_fast_shape

# FINUFFT's relative error in single and double precision. Each digit widens its interpolation kernel by one.
_SINGLE_TOLERANCE, _DOUBLE_TOLERANCE = 1e-5, 1e-9
_MAX_SINGLE_PRECISION_LENGTH = 512  # Rounding the coordinates adds an error in proportion to the axis length.
# Measured trajectories overshoot the Nyquist frequency of 0.5 slightly. Far past it, the units are wrong.
_MAX_FREQUENCY = 0.75


class NonuniformFourier(Operator):
    """`y[m] = sum(x[n] * exp(-2j * pi * coordinates[m] @ (n - shape // 2))) / sqrt(N)`.

    On the Cartesian grid this is the centred, orthonormal FFT.

    Args:
        shape: The signal's shape, with one to three axes.
        coordinates: `(..., len(shape))` frequencies in cycles per pixel, from -0.5 to 0.5, in the order of the axes.
            For an image they may instead be complex, `kx + 1j * ky`, where x runs along the last axis.

    Raises:
        ValueError: If `coordinates` has the wrong shape, or is in other units.
    """

    is_complex = True
    is_randomised = False

    def __init__(self, shape: Shape | int, coordinates: Any) -> None:
        shape = checks.check_shape("shape", shape)
        self.coordinates = check_coordinates(coordinates, shape).reshape(-1, len(shape))
        super().__init__(shape, len(self.coordinates))

    @run_on_host
    def _transform(self, values: Array, shape: Shape, is_adjoint: bool) -> Array:
        import finufft  # Deferred: it takes longer to load than the rest of this package.

        is_single = is_single_precision(values.dtype)
        dtype = get_float_dtype(is_single and max(shape) <= _MAX_SINGLE_PRECISION_LENGTH, True)
        tolerance = max(_SINGLE_TOLERANCE if is_single else _DOUBLE_TOLERANCE, 2 * max(shape) * np.finfo(dtype).eps)
        # A plan is cheap, and is neither thread-safe nor picklable, so each call has its own.
        plan = finufft.Plan(2, shape, len(values), tolerance, -1, dtype.name, nthreads=get_thread_count())
        plan.setpts(*np.ascontiguousarray(2 * np.pi * self.coordinates.T, np.finfo(dtype).dtype))
        scaled = np.ascontiguousarray(values * self.shape[1] ** -0.5, dtype)
        result: Array = plan.execute_adjoint(scaled) if is_adjoint else plan.execute(scaled.reshape(-1, *shape))
        return result.reshape(len(values), -1).astype(get_float_dtype(is_single, True), copy=False)

    def apply(self, x: Array) -> Array:
        return self._transform(x, self.signal_shape, False)

    def apply_adjoint(self, y: Array) -> Array:
        return self._transform(y, self.signal_shape, True)

    @cached_property
    def _normal_kernel(self) -> Array:
        """AᴴA is the convolution with this kernel, which has lag zero at index `signal_shape - 1`."""
        shape = tuple(2 * length - 1 for length in self.signal_shape)
        return self._transform(np.full((1, self.shape[0]), self.shape[1] ** -0.5), shape, True).reshape(shape)

    def _compute_spectrum(self, kernel: Array, grid_shape: Shape) -> Array:
        return compute_response(kernel, [length - 1 for length in self.signal_shape], grid_shape).real

    @cached_property
    def normal_filter(self) -> CirculantFilter:
        """AᴴA on unflattened signals, by Toeplitz embedding."""
        grid_shape = get_fast_shape(self._normal_kernel.shape)
        return CirculantFilter(self._compute_spectrum(self._normal_kernel, grid_shape), grid_shape, is_real=False)

    def apply_normal(self, x: Array) -> Array:
        xp = get_namespace(x)
        return xp.reshape(self.normal_filter.apply(xp.reshape(x, (-1, *self.signal_shape))), x.shape)

    def compute_circulant_spectrum(self, maps: Array) -> Array:
        """The eigenvalues of the circulant matrix nearest to AᴴA, for this transform behind `(coils, *shape)` maps."""
        shape, axes = self.signal_shape, range(-len(self.signal_shape), 0)
        grid_shape = self.normal_filter.grid_shape
        power = sum(square_magnitude(compute_fft("fftn", coil, axes, s=grid_shape)) for coil in maps)
        lags = np.ix_(*(np.arange(1 - length, length) for length in shape))
        taper = compute_fft("ifftn", np.asarray(power), axes)[lags].conj() / prod(shape)
        return np.maximum(self._compute_spectrum(self._normal_kernel * taper, shape), 0)

    @cached_property
    def _circulant_spectrum(self) -> Array:
        return self.compute_circulant_spectrum(np.ones((1, *self.signal_shape)))

    def build_preconditioner(self, ridge: float) -> LinearMap:
        return build_circulant_inverse(self._circulant_spectrum + ridge, self.signal_shape, is_real=False)


def check_coordinates(coordinates: Any, shape: Shape) -> Array:
    """Validate k-space `coordinates` for a signal of `shape`, and return a real `(..., len(shape))` copy."""
    values = checks.check_array("coordinates", coordinates)
    if len(shape) > 3:
        raise ValueError(f"shape must have one to three axes, got {shape}")
    if np.iscomplexobj(values):
        values = np.stack([values.imag, values.real], -1)
    elif values.ndim == len(shape) == 1:
        values = values[:, None]
    if values.ndim < 2 or values.shape[-1] != len(shape):
        raise ValueError(f"coordinates must have shape (..., {len(shape)}) for shape {shape}, got {values.shape}")
    if (largest := abs(values).max()) > _MAX_FREQUENCY:
        raise ValueError(
            f"coordinates must be in cycles per pixel, from -0.5 to 0.5, got a magnitude of {largest:g}: "
            "divide cycles per field of view by shape, or radians by 2 pi"
        )
    return values.astype(np.float64)
