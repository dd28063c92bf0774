"""Convolution with a point spread function, followed by decimation."""

from functools import cached_property, partial, reduce
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.fft import CirculantFilter, compute_fft, compute_response, get_fast_shape

BOUNDARIES = ("open", "periodic", "zero")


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

    Attributes:
        output_shape: The shape of the frame that `forward` returns flattened.

    Raises:
        ValueError: If `psf` is zero, is larger than the signal, or has the wrong number of axes.
    """

    is_randomised = False

    def __init__(
        self, psf: Any, shape: Shape | int, boundary: str = "open", stride: int = 1, *, channel_axis: int | None = None
    ) -> None:
        shape = checks.check_shape("shape", shape)
        channel_axis = checks.check_axis("channel_axis", channel_axis, shape)
        checks.check_choice("boundary", boundary, BOUNDARIES)
        self.boundary, self.stride = boundary, checks.check_integer("stride", stride)
        self.psf = check_psf(psf, shape, channel_axis)
        self._lengths = tuple(length for axis, length in enumerate(shape) if axis != channel_axis)
        sizes = self.psf.shape[1:]
        self._window = [
            slice((size - 1) // 2, length - size // 2, stride) if boundary == "open" else slice(0, length, stride)
            for length, size in zip(self._lengths, sizes, strict=True)
        ]
        self._frame = tuple(len(range(part.start, part.stop, stride)) for part in self._window)
        frame = iter(self._frame)
        self.output_shape = tuple(length if axis == channel_axis else next(frame) for axis, length in enumerate(shape))
        super().__init__(shape, prod(self.output_shape), channel_axis)
        self.is_complex = np.iscomplexobj(self.psf)
        padded = np.add(self._lengths, np.floor_divide(sizes, 2) * (boundary == "zero"))
        self._grid_shape = self._lengths if boundary == "periodic" else get_fast_shape(padded.tolist())
        response = compute_response(self.psf, [size // 2 for size in sizes], self._grid_shape)
        self._filter = CirculantFilter(response, self._grid_shape, not self.is_complex)
        self._adjoint_filter = CirculantFilter(response.conj(), self._grid_shape, not self.is_complex)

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
        grid = get_namespace(y).zeros((*frames.shape[:2], *self._grid_shape), dtype=y.dtype, device=y.device)
        grid[..., *self._window] = frames
        return self._merge_channels(self._adjoint_filter.apply(grid, [slice(length) for length in self._lengths]))

    def solve_regularized(self, residual: Array, ridge: float, tolerance: float = 1e-2) -> Array:
        if self._has_circulant_gram:
            return self.apply_adjoint(self.build_gram_preconditioner(ridge)(residual))
        return super().solve_regularized(residual, ridge, tolerance)

    def build_gram_preconditioner(self, ridge: float) -> LinearMap:
        # Unlike AᴴA, A Aᴴ stays Toeplitz under cropping and decimation.
        grid_shape, spectrum = self._gram_spectrum
        return partial(self._filter_frames, CirculantFilter(1 / (spectrum + ridge), grid_shape, not self.is_complex))

    @property
    def _has_circulant_gram(self) -> bool:
        return self.boundary == "periodic" and not any(length % self.stride for length in self._lengths)

    def _filter_frames(self, circulant: CirculantFilter, y: Array) -> Array:
        return self._merge_channels(circulant.apply(self._split_channels(y, self.output_shape)))

    def apply_gram(self, y: Array) -> Array:
        if self.boundary == "open":
            return self._filter_frames(self._gram_filter, y)
        return super().apply_gram(y)

    @cached_property
    def _autocorrelation(self) -> tuple[Array, list[int]]:
        """The PSF's autocorrelation at multiples of the stride, and the index of lag zero on each axis."""
        sizes = self.psf.shape[1:]
        axes, radii = range(1, self.psf.ndim), [(size - 1) // self.stride for size in sizes]
        power = square_magnitude(compute_fft("fftn", self.psf, axes, s=get_fast_shape([2 * n - 1 for n in sizes])))
        lags = np.ix_(*(self.stride * np.arange(-radius, radius + 1) for radius in radii))
        return compute_fft("ifftn", power, axes)[:, *lags], radii

    @cached_property
    def _gram_filter(self) -> CirculantFilter:
        kernel, radii = self._autocorrelation
        grid_shape = get_fast_shape(np.add(self._frame, radii).tolist())
        return CirculantFilter(compute_response(kernel, radii, grid_shape).real, grid_shape, not self.is_complex)

    @cached_property
    def _gram_spectrum(self) -> tuple[Shape, Array]:
        """A grid, and on it the eigenvalues of the circulant matrix nearest to A Aᴴ (T. Chan's preconditioner)."""
        (kernel, radii), grid_shape = self._autocorrelation, self._frame
        if not self._has_circulant_gram:
            tapers = [
                np.maximum(1 - abs(np.arange(-radius, radius + 1)) / length, 0)
                for radius, length in zip(radii, self._frame, strict=True)
            ]
            kernel, grid_shape = kernel * reduce(np.multiply.outer, tapers), get_fast_shape(self._frame)
        return grid_shape, np.maximum(compute_response(kernel, radii, grid_shape).real, 0)


def check_psf(psf: Any, shape: Shape, channel_axis: int | None) -> Array:
    """Validate `psf` for an image of `shape`, and return a copy with shape (1 or channels, *spatial axes)."""
    values = checks.check_array("psf", psf)
    lengths = tuple(length for axis, length in enumerate(shape) if axis != channel_axis)
    if values.ndim == len(lengths):
        planes = values[None]
    elif (
        channel_axis is not None
        and values.ndim == len(shape)
        and values.shape[channel_axis] in (1, shape[channel_axis])
    ):
        planes = np.moveaxis(values, channel_axis, 0)
    else:
        raise ValueError(
            f"psf must have {len(lengths)} spatial axes to match an image of shape {shape} "
            f"with channel_axis={channel_axis}, got shape {values.shape}"
        )
    if any(size > length for size, length in zip(planes.shape[1:], lengths, strict=True)):
        raise ValueError(f"psf must not be larger than the image {lengths}, got shape {planes.shape[1:]}")
    if not planes.reshape(len(planes), -1).any(1).all():
        raise ValueError("psf must have a non-zero entry in every channel, got all zeros")
    return planes.astype(np.result_type(planes, np.float64))
