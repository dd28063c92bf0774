"""Convolution with a point spread function, followed by decimation."""

from collections.abc import Sequence
from functools import cached_property, partial, reduce
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import LinearMap, solve_conjugate_gradient
from ampkit.operators.fft import CirculantFilter, compute_dct, compute_fft, compute_response, get_fast_shape

BOUNDARIES = ("open", "periodic", "zero")

# The mean relative change of the spectrum under a reflection, above which a circulant preconditioner needs fewer steps.
_MAX_COSINE_ASYMMETRY = 0.15


class Convolution(Operator):
    """Convolution with `psf`, whose centre is `psf.shape // 2`, then every `stride`-th pixel from the first.

    Args:
        psf: The point spread function, with one axis for each spatial axis of `shape`. With `channel_axis` it may
            also have that axis, for one PSF per channel.
        shape: The signal's shape.
        boundary: "open": the scene continues past the frame, so the frame is smaller than the signal by the PSF's
            size less one, as in SciPy's mode "valid". "periodic": the signal wraps round. "zero": it is zero outside.
        stride: The decimation factor on each spatial axis.
        channel_axis: The axis of `shape` that holds colour.
        margins: With an open boundary, by how much the signal exceeds the frame on each spatial axis, if that is less
            than the PSF reaches. The frame starts at `margins // 2`, and the scene is zero outside the signal.

    Attributes:
        output_shape: The shape of the frame that `forward` returns flattened.

    Raises:
        ValueError: If `psf` is zero, leaves no frame, or has the wrong number of axes.
    """

    is_randomised = False

    def __init__(
        self,
        psf: Any,
        shape: Shape | int,
        boundary: str = "open",
        stride: int = 1,
        *,
        channel_axis: int | None = None,
        margins: Sequence[int] | None = None,
    ) -> None:
        shape = checks.check_shape("shape", shape)
        channel_axis = checks.check_axis("channel_axis", channel_axis, shape)
        checks.check_choice("boundary", boundary, BOUNDARIES)
        self.boundary = boundary
        self.stride = checks.check_integer("stride", stride)
        self.psf = check_psf(psf, shape, channel_axis)
        self._lengths = tuple(length for axis, length in enumerate(shape) if axis != channel_axis)
        sizes = np.array(self.psf.shape[1:])
        excess = self._check_margins(margins)
        self._window = [slice(0, length, stride) for length in (self._lengths - excess).tolist()]
        self._frame = tuple(len(range(0, part.stop, stride)) for part in self._window)
        frame = iter(self._frame)
        self.output_shape = tuple(length if axis == channel_axis else next(frame) for axis, length in enumerate(shape))
        super().__init__(shape, prod(self.output_shape), channel_axis)
        self.is_complex = np.iscomplexobj(self.psf)
        padding = (sizes - excess) // 2 + (excess < sizes - 1) * (excess % 2)
        self._grid_shape = self._lengths if boundary == "periodic" else get_fast_shape(self._lengths + padding)
        self._has_circulant_gram = boundary == "periodic" and not any(length % stride for length in self._lengths)
        self._has_toeplitz_gram = boundary == "open" and not padding.any()
        origin = sizes // 2 + excess // 2  # Moves the frame to the start of the grid.
        response = compute_response(self.psf, origin, self._grid_shape, not self.is_complex)
        self._filter = CirculantFilter(response, self._grid_shape, not self.is_complex)
        self._adjoint_filter = CirculantFilter(response.conj(), self._grid_shape, not self.is_complex)

    def _check_margins(self, margins: Sequence[int] | None) -> Array:
        limits = np.subtract(self.psf.shape[1:], 1) * (self.boundary == "open")
        if margins is not None and np.shape(margins) != limits.shape:
            raise ValueError(f"margins must have one entry for each of {len(limits)} spatial axes, got {margins}")
        pairs = zip(limits if margins is None else margins, limits, strict=True)
        excess = np.array([checks.check_integer("margins", margin, 0, limit) for margin, limit in pairs])
        if (excess >= self._lengths).any():
            raise ValueError(f"psf must not be larger than the image {self._lengths}, got shape {self.psf.shape[1:]}")
        return excess

    def _split_channels(self, rows: Array, shape: Shape) -> Array:
        """Flat rows as (batch, channels, *spatial axes)."""
        xp = get_namespace(rows)
        images: Array = xp.reshape(rows, (-1, *shape))
        return images[:, None, ...] if self.channel_axis is None else xp.moveaxis(images, self.channel_axis + 1, 1)

    def _merge_channels(self, images: Array) -> Array:
        xp = get_namespace(images)
        rows: Array = xp.reshape(xp.moveaxis(images, 1, (self.channel_axis or 0) + 1), (images.shape[0], -1))
        return rows

    def apply(self, x: Array) -> Array:
        return self._merge_channels(self._filter.apply(self._split_channels(x, self.signal_shape), self._window))

    def apply_adjoint(self, y: Array) -> Array:
        frames = self._split_channels(y, self.output_shape)
        if self.stride > 1:
            shape = (*frames.shape[:2], *(part.stop for part in self._window))
            upsampled = get_namespace(y).zeros(shape, dtype=y.dtype, device=y.device)
            upsampled[..., *self._window] = frames
            frames = upsampled
        return self._merge_channels(self._adjoint_filter.apply(frames, [slice(length) for length in self._lengths]))

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        if self._has_circulant_gram:
            return self.apply_adjoint(self.build_gram_preconditioner(ridge)(residual))
        return super().solve_regularized(residual, ridge, tolerance, start)

    def solve_weighted(
        self, residual: Array, weights: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        """Minimise Σ weights |A x - residual|² + ridge ‖x‖² as Aᴴ S (S A Aᴴ S + ridge I)⁻¹ S residual, S² = weights."""
        xp = get_namespace(residual)
        roots = xp.sqrt(weights)
        is_measured = xp.astype(weights > 0, weights.dtype)
        mean_weight = float(xp.sum(weights) / xp.sum(is_measured))
        inverse = self.build_gram_preconditioner(ridge / mean_weight)
        # The weights scale the matrix in the passband and not outside it, so the preconditioner takes their mean.
        scales = is_measured / xp.sqrt(weights + mean_weight)
        dual = solve_conjugate_gradient(
            lambda y: roots * self.apply_gram(roots * y) + ridge * y,
            roots * residual,
            tolerance,
            lambda y: scales * inverse(scales * y),
        )
        return self.apply_adjoint(roots * dual)

    def build_gram_preconditioner(self, ridge: float) -> LinearMap:
        # Unlike AᴴA, A Aᴴ stays Toeplitz under cropping and decimation.
        grid_shape, spectrum = self._circulant_spectrum
        # A mirrored frame has no jump at its edge, so for a symmetric PSF cosines need several times fewer steps.
        if self.boundary != "periodic" and not self.is_complex and _is_mirror_symmetric(spectrum + ridge):
            return partial(self._filter_cosines, Constant(1 / (self._cosine_spectrum + ridge)))
        return partial(self._filter_frames, CirculantFilter(1 / (spectrum + ridge), grid_shape, not self.is_complex))

    def _filter_frames(self, circulant: CirculantFilter, y: Array) -> Array:
        return self._merge_channels(circulant.apply(self._split_channels(y, self.output_shape)))

    def _filter_cosines(self, response: Constant, y: Array) -> Array:
        axes = range(-len(self._frame), 0)
        coefficients = compute_dct(self._split_channels(y, self.output_shape), axes, inverse=False)
        coefficients *= response.match(y)
        return self._merge_channels(compute_dct(coefficients, axes, inverse=True))

    def apply_gram(self, y: Array) -> Array:
        if self._has_toeplitz_gram or self._has_circulant_gram:
            return self._filter_frames(self._gram_filter, y)
        return super().apply_gram(y)

    @cached_property
    def _autocorrelation(self) -> tuple[Array, list[int]]:
        """The PSF's autocorrelation at the lags between measurements, and the index of lag zero on each axis."""
        sizes = self.psf.shape[1:]
        axes = range(1, self.psf.ndim)
        radii = [(size - 1) // self.stride for size in sizes]
        if self.boundary != "periodic":
            radii = np.minimum(radii, np.subtract(self._frame, 1)).tolist()
        grid_shape = get_fast_shape([size + self.stride * radius for size, radius in zip(sizes, radii, strict=True)])
        forward, inverse = ("fftn", "ifftn") if self.is_complex else ("rfftn", "irfftn")
        power = square_magnitude(compute_fft(forward, self.psf, axes, s=grid_shape))
        lags = np.ix_(*(self.stride * np.arange(-radius, radius + 1) for radius in radii))
        return compute_fft(inverse, power, axes, s=grid_shape)[:, *lags], radii

    @cached_property
    def _gram_filter(self) -> CirculantFilter:
        if self._has_circulant_gram:
            grid_shape, spectrum = self._circulant_spectrum
        else:
            kernel, radii = self._autocorrelation
            grid_shape = get_fast_shape(np.add(self._frame, radii))
            spectrum = compute_response(kernel, radii, grid_shape, not self.is_complex).real
        return CirculantFilter(spectrum, grid_shape, not self.is_complex)

    @cached_property
    def _circulant_spectrum(self) -> tuple[Shape, Array]:
        """A grid, and on it the eigenvalues of the circulant matrix nearest to A Aᴴ (T. Chan's preconditioner)."""
        is_real = not self.is_complex
        if self._has_circulant_gram and self.stride == 1:
            return self._frame, square_magnitude(
                compute_response(self.psf, [0] * len(self._frame), self._frame, is_real)
            )
        kernel, radii = self._autocorrelation
        grid_shape = self._frame
        if not self._has_circulant_gram:
            tapers = [
                np.maximum(1 - abs(np.arange(-radius, radius + 1)) / length, 0)
                for radius, length in zip(radii, self._frame, strict=True)
            ]
            kernel = kernel * reduce(np.multiply.outer, tapers)
            grid_shape = get_fast_shape(self._frame)
        return grid_shape, np.maximum(compute_response(kernel, radii, grid_shape, is_real).real, 0)

    @cached_property
    def _cosine_spectrum(self) -> Array:
        """The diagonal of the Toeplitz form of A Aᴴ in the basis of the cosine transform."""
        spectrum, radii = self._autocorrelation
        for radius, length in zip(radii, self._frame, strict=True):
            # At lag l, the basis vector of frequency θ has autocorrelation ((n - l) cos θl - sin θl / sin θ) / n.
            kernel = np.moveaxis(spectrum, 1, -1)
            lags = np.arange(-radius, radius + 1)
            cosine_sums = compute_response(kernel * (length - abs(lags)), [radius], (2 * length,), True).real
            sine_sums = compute_response(kernel * np.sign(lags), [radius], (2 * length,), True).imag
            cosine_sums[..., 1:length] += sine_sums[..., 1:length] / np.sin(np.pi * np.arange(1, length) / length)
            spectrum = cosine_sums[..., :length] / length
        return np.maximum(spectrum, 0)


def _is_mirror_symmetric(spectrum: Array) -> bool:
    """Whether a positive `(channels, *frequencies)` half spectrum is nearly even along every axis."""
    reflections = (np.roll(np.flip(spectrum, axis), 1, axis) for axis in range(1, spectrum.ndim - 1))
    return all(np.mean(abs(spectrum - other) / (spectrum + other)) < _MAX_COSINE_ASYMMETRY for other in reflections)


def check_psf(psf: Any, shape: Shape, channel_axis: int | None) -> Array:
    """Validate `psf` for an image of `shape`, and return a copy with shape (1 or channels, *spatial axes)."""
    values = checks.check_array("psf", psf)
    spatial_axis_count = len(shape) - (channel_axis is not None)
    if values.ndim == spatial_axis_count:
        planes = values[None]
    elif (
        channel_axis is not None
        and values.ndim == len(shape)
        and values.shape[channel_axis] in (1, shape[channel_axis])
    ):
        planes = np.moveaxis(values, channel_axis, 0)
    else:
        raise ValueError(
            f"psf must have {spatial_axis_count} spatial axes to match an image of shape {shape} "
            f"with channel_axis={channel_axis}, got {values.ndim} axes in shape {values.shape}"
        )
    if not planes.reshape(len(planes), -1).any(1).all():
        raise ValueError("psf must have a non-zero entry in every channel, got all zeros")
    return planes.astype(np.result_type(planes, np.float64))
