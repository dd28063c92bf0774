"""The Radon transform by the Fourier slice theorem, for parallel and fan beams."""

from functools import cached_property, lru_cache
from math import ceil
from typing import Any

import numpy as np
import scipy.fft

from ampkit.backend.arrays import get_float_dtype, is_complex_array, is_single_precision
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.threads import get_thread_count
from ampkit.backend.types import Array, Shape
from ampkit.operators.beams import ConeBeam, FanBeam, compute_edge_lines, compute_lines, find_bounded_pixels
from ampkit.operators.fft import compute_fft
from ampkit.operators.projector import Projector

_TOLERANCE = 1e-4  # Of FINUFFT. It is far below the error of any pixel model, and allows a small oversampled grid.
_GUARD_LENGTH = 8  # Samples between a projection and its periodic copy, in which its ringing decays.


class FourierRadon(Projector):
    """`Radon` for parallel and fan beams, at the cost of a few FFTs however many views there are.

    Projections are those of the bilinearly interpolated image, without frequencies above the detector's Nyquist limit.
    For parallel beams and a support that every view sees whole, AᵀA is applied as one convolution, on any device.

    Args:
        size: The image's side, or a volume's shape `(slices, side, side)`.
        angles: `(views,)` angles in radians.
        center: The detector position onto which the rotation axis projects, or one for each slice. The default is
            `detector_count // 2`.
        geometry: A `FanBeam`, or None for parallel beams.
        detector_count: The number of detector elements. The default is the image's side.
        support: A `(side, side)` mask. The operator ignores the pixels where it is False. The default is the pixels
            that every view sees.

    Raises:
        ValueError: If `angles` look like degrees, `center` is off the detector, or the source is inside the image.
    """

    def __init__(
        self,
        size: int | Shape,
        angles: Any,
        center: Any = None,
        geometry: FanBeam | None = None,
        *,
        detector_count: int | None = None,
        support: Any = None,
    ) -> None:
        if isinstance(geometry, ConeBeam):
            raise ValueError("geometry must be a FanBeam or None, got a ConeBeam: use operators.Radon")
        super().__init__(size, angles, center, geometry, detector_count=detector_count, support=support)
        detector_count = self.output_shape[-1]
        middle = float(np.mean(self.center))
        edge_angles, edge_distances = compute_edge_lines(self.angles, middle, detector_count, geometry)
        is_seen = find_bounded_pixels(self.size, edge_angles.ravel(), edge_distances.ravel())
        if self.support is None:
            self.support = is_seen
            self._mask = Constant(is_seen.astype(np.float32))
        self.is_convolution = geometry is None and not (self.support & ~is_seen).any()

        radius = self.radius
        reach = max(np.max(self.center), detector_count - 1 - np.min(self.center))
        length = 2 * scipy.fft.next_fast_len(ceil((max(radius + reach, detector_count) + _GUARD_LENGTH) / 2), True)
        grid_angles = self.angles
        if geometry is not None:  # A projection of this radius has angular harmonics up to π × radius.
            angle_count = scipy.fft.next_fast_len(ceil(np.pi * radius) + _GUARD_LENGTH)
            grid_angles = np.arange(angle_count) * np.pi / angle_count
        self._grid = _get_polar_grid(self.size, grid_angles.tobytes(), length)
        self._support_share = float(self.support.mean())

    @property
    def mean_column_power(self) -> float | None:
        return len(self.angles) * self._grid.view_power * self._support_share if self.is_convolution else None

    def _project(self, signal: Array) -> Array:
        spectra = self._grid.sample_spectra(signal.reshape(-1, self.size, self.size))
        if self.geometry is not None:
            pairs = zip(spectra, np.broadcast_to(self.center, len(spectra)), strict=True)
            return np.stack([self._sample_fan(*pair) for pair in pairs]).reshape(self.output_shape)
        spectra *= self._shifts.astype(spectra.dtype)
        views = compute_fft("irfftn", spectra, [-1], s=[self._grid.length])
        return views[..., : self.output_shape[-1]].reshape(self.output_shape)

    def _back_project(self, sinogram: Array) -> Array:
        sinograms = sinogram.reshape(-1, *self.output_shape[-2:])
        if self.geometry is None:
            spectra = compute_fft("rfftn", sinograms, [-1], s=[self._grid.length])[..., :-1]
            spectra *= (self._shifts.conj() * self._grid.quadrature).astype(spectra.dtype)
        else:
            pairs = zip(sinograms, np.broadcast_to(self.center, len(sinograms)), strict=True)
            spectra = np.stack([self._spread_fan(*pair) for pair in pairs])
        return self._grid.spread_spectra(spectra).reshape(self.signal_shape)

    @cached_property
    def _shifts(self) -> Array:
        """The phases that move each slice's rotation axis to its detector position."""
        return np.exp(-2j * np.pi * self._grid.frequencies * np.reshape(self.center, (-1, 1, 1)))

    def _plan_fan(self, center: float, dtype: Any) -> tuple[Any, Array]:
        """A plan that evaluates the parallel sinogram's 2-D Fourier series at the fan's rays, and its missing phase."""
        angles, distances = compute_lines(self.angles, np.arange(self.output_shape[-1]) - center, self.geometry)
        phases = 2 * np.pi * distances / self._grid.length
        angle_count, frequency_count = self._grid.response.shape
        points = (angles + np.pi) % (2 * np.pi) - np.pi, np.broadcast_to(phases, angles.shape)
        plan = _create_plan((2 * angle_count, frequency_count), points, 1, dtype)
        return plan, np.exp(1j * (frequency_count // 2) * phases).astype(dtype)  # FINUFFT centres its modes.

    def _sample_fan(self, spectra: Array, center: float) -> Array:
        plan, phases = self._plan_fan(center, spectra.dtype)
        spectra = spectra * self._grid.quadrature
        full_turn = np.concatenate([spectra, spectra.conj()])
        harmonics = np.fft.fftshift(compute_fft("fftn", full_turn, [0], norm="forward"), 0)
        return (plan.execute(harmonics).reshape(self.output_shape[-2:]) * phases).real

    def _spread_fan(self, sinogram: Array, center: float) -> Array:
        plan, phases = self._plan_fan(center, get_float_dtype(is_single_precision(sinogram.dtype), True))
        harmonics = plan.execute_adjoint((sinogram * phases.conj()).ravel())
        first_half, second_half = np.split(compute_fft("ifftn", np.fft.ifftshift(harmonics, 0), [0]), 2)
        return (first_half + second_half.conj()) * self._grid.quadrature

    def apply_normal(self, x: Array) -> Array:
        """AᵀA x. As a convolution it includes the ringing that falls off the detector, under 1% of the result."""
        xp = get_namespace(x)
        if not self.is_convolution or is_complex_array(x):
            return super().apply_normal(x)
        images = self._apply_support(xp.reshape(x, (-1, self.size, self.size)))
        return xp.reshape(self._apply_support(self._grid.convolve(images)), x.shape)


class _PolarGrid:
    """The frequencies that parallel views measure. It does not depend on the centre, so a stack's slices share it."""

    def __init__(self, size: int, angles: Array, length: int) -> None:
        self.size = size
        self.length = length
        self.frequencies = np.arange(length // 2) / length
        # Weights of the inverse transform, in which a positive frequency also stands for its negative.
        self.quadrature = (np.where(self.frequencies == 0, 1, 2) / length).astype(np.float32)
        rows = np.outer(-np.sin(angles), self.frequencies)
        columns = np.outer(np.cos(angles), self.frequencies)
        self.response = ((np.sinc(rows) * np.sinc(columns)) ** 2).astype(np.float32)  # Of bilinear interpolation.
        self.view_power = float((self.response**2).mean(0) @ self.quadrature)  # One pixel's energy in one view.
        self._points = 2 * np.pi * rows, 2 * np.pi * columns

    def sample_spectra(self, images: Array) -> Array:
        """The `(images, angles, frequencies)` Fourier transforms of the projections."""
        dtype = get_float_dtype(is_single_precision(images.dtype), True)
        plan = _create_plan((self.size, self.size), self._points, -1, dtype, len(images))
        spectra: Array = plan.execute(np.ascontiguousarray(images, dtype)).reshape(-1, *self.response.shape)
        spectra *= self.response
        return spectra

    def spread_spectra(self, spectra: Array) -> Array:
        """The transpose of `sample_spectra`."""
        plan = _create_plan((self.size, self.size), self._points, -1, spectra.dtype, len(spectra))
        return plan.execute_adjoint((spectra * self.response).reshape(len(spectra), -1)).real

    @cached_property
    def _transfer_function(self) -> Constant:
        """The spectrum of AᵀA's kernel, on a grid wide enough for every lag."""
        period = scipy.fft.next_fast_len(2 * self.size - 1, True)
        # The kernel is even, so only its rows from lag 0 on are computed. A phase centres them for FINUFFT.
        weights = self.response**2 * self.quadrature * np.exp(1j * (self.size // 2) * self._points[0])
        plan = _create_plan((self.size, period), self._points, -1, np.dtype(np.complex128))
        kernel = np.fft.ifftshift(plan.execute_adjoint(weights.ravel()).real, 1)
        kernel[0] /= 2
        spectrum = compute_fft("rfftn", kernel, [0, 1], s=[period, period])
        return Constant(2 * spectrum.real.astype(np.float32))

    def convolve(self, images: Array) -> Array:
        """AᵀA for an unbounded detector. Rows that are zero or discarded are not transformed."""
        transfer_function = self._transfer_function.match(images)
        lengths = [transfer_function.shape[0]]
        spectra = compute_fft("fftn", compute_fft("rfftn", images, [-1], s=lengths), [-2], s=lengths)
        spectra *= transfer_function
        rows = compute_fft("ifftn", spectra, [-2], overwrite_x=True)[..., : self.size, :]
        return compute_fft("irfftn", rows, [-1], s=lengths)[..., : self.size]


@lru_cache(maxsize=2)
def _get_polar_grid(size: int, angles: bytes, length: int) -> _PolarGrid:
    return _PolarGrid(size, np.frombuffer(angles), length)


def _create_plan(shape: Shape, points: tuple[Array, Array], sign: int, dtype: Any, batch_size: int = 1) -> Any:
    """A plan is cheap, and is neither thread-safe nor picklable, so each product has its own."""
    import finufft  # Deferred: it takes longer to load than the rest of this package.

    precision = np.finfo(dtype)
    tolerance = max(_TOLERANCE, 2 * max(shape) * float(precision.eps))
    plan = finufft.Plan(2, shape, batch_size, tolerance, sign, dtype.name, nthreads=get_thread_count(), upsampfac=1.25)
    plan.setpts(*(np.ascontiguousarray(values, precision.dtype).ravel() for values in points))
    return plan
