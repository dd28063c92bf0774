"""FFTs and circulant filters in the namespace of their input. NumPy arrays go to SciPy's threaded FFT."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.fft

from ampkit.backend.arrays import is_complex_array
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.threads import get_thread_count
from ampkit.backend.types import Array, Shape
from ampkit.operators.conjugate_gradient import LinearMap

_MIN_THREADED_SIZE = 1 << 15  # Below this many entries, starting threads costs more than it saves.


def compute_fft(name: str, x: Array, axes: Sequence[int], **options: Any) -> Array:
    """Call the n-dimensional transform `name`, such as "rfftn", over `axes`. `options` go to it unchanged."""
    if (xp := get_namespace(x)) is np:
        worker_count = get_thread_count() if x.size > _MIN_THREADED_SIZE else 1
        return getattr(scipy.fft, name)(x, axes=tuple(axes), workers=worker_count, **options)
    options.pop("overwrite_x", None)
    if not name.startswith("r"):  # The standard's other transforms take only complex arrays.
        x = xp.astype(x, xp.result_type(x.dtype, xp.complex64), copy=False)
    return getattr(xp.fft, name)(x, axes=tuple(axes), **options)


def compute_dct(x: Array, axes: Sequence[int], inverse: bool) -> Array:
    """The orthonormal type-II cosine transform. The array API has none, so a device uses FFTs of twice the length."""
    if (xp := get_namespace(x)) is np:
        return compute_fft("idctn" if inverse else "dctn", x, axes, norm="ortho")
    if is_complex_array(x):
        return compute_dct(xp.real(x), axes, inverse) + 1j * compute_dct(xp.imag(x), axes, inverse)
    for axis in axes:
        length, x = x.shape[axis], xp.moveaxis(x, axis, -1)
        phases = _get_dct_phases(length).match(x)
        spectrum = compute_fft("fftn" if inverse else "rfftn", x * phases if inverse else x, [-1], s=[2 * length])
        x = xp.moveaxis(xp.real(spectrum[..., :length] if inverse else spectrum[..., :length] * phases), -1, axis)
    return x


@lru_cache(maxsize=16)
def _get_dct_phases(length: int) -> Constant:
    frequencies = np.arange(length)
    return Constant(np.exp(-0.5j * np.pi * frequencies / length) * np.sqrt((1 + (frequencies > 0)) / length))


class CirculantFilter:
    """Periodic convolution over the last axes of an array, which is zero-padded to `grid_shape`.

    `response` is the transfer function on the FFT grid, and broadcasts against the leading axes. `is_real` declares
    that the kernel is real. Only the half of `response` that `rfftn` returns is then needed.
    """

    def __init__(self, response: Array, grid_shape: Shape, is_real: bool = True) -> None:
        self.grid_shape = grid_shape
        self.is_real = is_real
        self._response = Constant(
            np.ascontiguousarray(response[..., : grid_shape[-1] // 2 + 1] if is_real else response)
        )

    def apply(self, x: Array, window: Sequence[slice] | None = None) -> Array:
        """Filter `x`, and return `window` of the result: by default the extent of `x`."""
        xp = get_namespace(x)
        if self.is_real and is_complex_array(x):
            return self.apply(xp.real(x), window) + 1j * self.apply(xp.imag(x), window)
        axes = range(-len(self.grid_shape), -1)
        window = window or [slice(length) for length in x.shape[axes.start :]]
        forward, inverse = ("rfftn", "irfftn") if self.is_real else ("fftn", "ifftn")
        # One axis at a time, so that no transform runs over padding, or over lines that the window drops.
        spectrum = compute_fft(forward, x, [-1], s=self.grid_shape[-1:])
        for axis in reversed(axes):
            spectrum = compute_fft("fftn", spectrum, [axis], s=[self.grid_shape[axis]], overwrite_x=True)
        spectrum *= self._response.match(x)
        for axis in axes:
            index: Any = (..., window[axis], *[slice(None)] * (-1 - axis))
            spectrum = compute_fft("ifftn", spectrum, [axis], overwrite_x=True)[index]
        return compute_fft(inverse, spectrum, [-1], s=self.grid_shape[-1:], overwrite_x=True)[..., window[-1]]


def build_circulant_inverse(spectrum: Array, shape: Shape, is_real: bool = True) -> LinearMap:
    """Divide by `spectrum` in the Fourier domain. The map takes flat rows, each a signal of `shape`."""
    inverse = CirculantFilter(1 / spectrum, spectrum.shape, is_real)

    def apply_inverse(x: Array) -> Array:
        xp = get_namespace(x)
        result: Array = xp.reshape(inverse.apply(xp.reshape(x, (-1, *shape))), x.shape)
        return result

    return apply_inverse


def get_fast_shape(lengths: Sequence[int] | Array) -> Shape:
    """The smallest shape that contains `lengths` and has a fast real FFT."""
    return tuple(scipy.fft.next_fast_len(int(length), real=True) for length in lengths)


def compute_response(kernel: Array, origin: Sequence[int], grid_shape: Shape, is_real: bool = False) -> Array:
    """The FFT over the last axes of `kernel`, wrapped round a periodic grid with the entry `origin` at index 0.

    With `is_real`, the half of it that `rfftn` returns.
    """
    lengths = kernel.shape[-len(grid_shape) :]
    indices = [(np.arange(n) - start) % period for n, start, period in zip(lengths, origin, grid_shape, strict=True)]
    wrapped = np.zeros(kernel.shape[: -len(grid_shape)] + grid_shape, kernel.dtype)
    index: Any = (..., *np.ix_(*indices))
    np.add.at(wrapped, index, kernel)
    return compute_fft("rfftn" if is_real else "fftn", wrapped, range(-len(grid_shape), 0))
