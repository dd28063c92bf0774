"""Rows picked from a fast orthogonal transform, with optional random signs in front."""

from copy import copy
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import as_complex, as_real
from ampkit.backend.devices import Constant, get_namespace, to_numpy
from ampkit.backend.jit import kernel
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Decomposition, Interleaved, Operator
from ampkit.operators.fft import compute_dct, compute_fft
from ampkit.operators.selection import Selection


def _check_indices(indices: Any, shape: Shape) -> Array:
    size = prod(shape)
    array = np.arange(size) if indices is None else np.asarray(to_numpy(indices))
    if array.dtype == bool:
        if array.shape not in (shape, (size,)):
            raise ValueError(f"a boolean mask of indices must have shape {shape}, got {array.shape}")
        array = np.flatnonzero(array)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"indices must be a non-empty 1-D array or a boolean mask, got shape {array.shape}")
    if array.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got dtype {array.dtype}")
    if array.min() < 0 or array.max() >= size:
        raise ValueError(f"indices are out of range: they must lie in 0..{size - 1}, got {array.min()}..{array.max()}")
    array = array.astype(np.intp)
    is_selected = np.zeros(size, bool)
    is_selected[array] = True
    if np.count_nonzero(is_selected) < array.size:
        raise ValueError(f"indices must be distinct, but {np.bincount(array).argmax()} is repeated")
    return array


class SubsampledTransform(Operator):
    """`transform(signs * x).ravel()[indices]`. The transform runs over every axis but `channel_axis`.

    Args:
        shape: The signal's shape.
        indices: Distinct flat indices of the coefficients, a boolean mask of `shape`, or None for every coefficient.
        signs: An array of ±1 with `shape`, or None.
        channel_axis: An axis of `shape` that is not transformed.

    Raises:
        ValueError: If `indices` are out of range or repeated, or `signs` are not ±1.
    """

    has_orthonormal_rows = True

    def __init__(
        self, shape: Shape | int, indices: Any = None, signs: Any = None, *, channel_axis: int | None = None
    ) -> None:
        shape = checks.check_shape("shape", shape)
        self.indices = _check_indices(indices, shape)
        super().__init__(shape, len(self.indices), channel_axis)
        self.axes = tuple(axis + 1 for axis in range(len(shape)) if axis != self.channel_axis)
        self.signs: Array | None = None
        if signs is not None:
            signs = checks.check_array("signs", signs)
            if signs.shape != shape or np.iscomplexobj(signs) or not (np.abs(signs) == 1).all():
                raise ValueError(f"signs must be an array of +1 and -1 with shape {shape}, got shape {signs.shape}")
            self.signs = signs = signs.astype(np.float32)
        self._selection = Selection(self.indices, prod(shape))
        self._signs = None if signs is None else Constant(signs)
        self.is_randomised = self.signs is not None and bool(self.signs.min() < self.signs.max())

    @classmethod
    def random(cls, shape: Shape | int, rate: float, seed: int = 0, *, signs: bool = True, **options: Any) -> Self:
        """Keep `rate` of the coefficients, chosen at random, with random signs in front unless `signs=False`."""
        shape = checks.check_shape("shape", shape)
        rng = np.random.default_rng(seed)
        count = max(1, round(checks.check_number("rate", rate, 0, 1, "(]") * prod(shape)))
        random_signs = rng.choice(np.array([-1, 1], np.float32), shape)
        indices = np.sort(rng.choice(prod(shape), count, replace=False))
        return cls._from_parts(shape, indices, random_signs if signs else None, **options)

    @classmethod
    def _from_parts(cls, shape: Shape, indices: Array, signs: Array | None, **options: Any) -> Self:
        return cls(shape, indices, signs, **options)

    def _transform(self, x: Array, inverse: bool) -> Array:
        return x

    def _apply_signs(self, x: Array) -> Array:
        x = get_namespace(x).reshape(x, (-1, *self.signal_shape))
        return x if self._signs is None else x * self._signs.match(x)

    def apply(self, x: Array) -> Array:
        return self._selection.gather(get_namespace(x).reshape(self._transform(self._apply_signs(x), False), x.shape))

    def apply_adjoint(self, y: Array) -> Array:
        xp = get_namespace(y)
        spectrum = xp.reshape(self._selection.scatter(y), (-1, *self.signal_shape))
        return xp.reshape(self._apply_signs(self._transform(spectrum, True)), (y.shape[0], -1))


class Mask(SubsampledTransform):
    """Some of the signal's own entries."""

    def __init__(self, shape: Shape | int, indices: Any = None, signs: Any = None, **options: Any) -> None:
        super().__init__(shape, indices, signs, **options)
        self.is_randomised = self.is_randomised and self.shape[0] == self.shape[1]  # Signs alone mix nothing.

    @classmethod
    def random(cls, shape: Shape | int, rate: float, seed: int = 0, *, signs: bool = False, **options: Any) -> Self:
        """Keep `rate` of the entries, chosen at random."""
        return super().random(shape, rate, seed, signs=signs, **options)


class DCT(SubsampledTransform):
    """Rows of the orthonormal type-II cosine transform."""

    def _transform(self, x: Array, inverse: bool) -> Array:
        return compute_dct(x, self.axes, inverse)


@kernel
def _apply_butterflies(x: Array) -> None:
    """The unnormalised Walsh-Hadamard transform along the middle axis, in place."""
    length, inner = x.shape[1:]
    for block in x.reshape(len(x), -1):
        half = inner
        while half < length * inner:
            for start in range(0, length * inner, 2 * half):
                if half < 8:  # Too short to pay for slicing.
                    for i in range(start, start + half):
                        block[i], block[i + half] = block[i] + block[i + half], block[i] - block[i + half]
                else:
                    low = block[start : start + half]
                    high = block[start + half : start + 2 * half]
                    for i in range(half):
                        low[i], high[i] = low[i] + high[i], low[i] - high[i]
            half *= 2


class Hadamard(SubsampledTransform):
    """Rows of the orthonormal Walsh-Hadamard transform, in Sylvester's order. Lengths must be powers of two."""

    def __init__(self, shape: Shape | int, indices: Any = None, signs: Any = None, **options: Any) -> None:
        super().__init__(shape, indices, signs, **options)
        self._length = prod(self.signal_shape[axis - 1] for axis in self.axes)
        if self._length & (self._length - 1):
            raise ValueError(f"shape must have lengths that are powers of two for Hadamard, got {self.signal_shape}")

    def _transform(self, x: Array, inverse: bool) -> Array:
        xp = get_namespace(x)
        shape = x.shape
        x = x * self._length**-0.5
        for axis in self.axes:
            if xp is np:
                x = np.ascontiguousarray(x)
                _apply_butterflies(as_real(x.reshape(prod(shape[:axis]), shape[axis], -1)))
                continue
            for level in range(shape[axis].bit_length() - 1):
                low, high = xp.unstack(xp.reshape(x, (prod(shape[:axis]) << level, 2, -1)), axis=1)
                x = xp.stack([low + high, low - high], axis=1)
        return xp.reshape(x, shape)


class Fourier(SubsampledTransform):
    """Rows of the unitary Fourier transform, in `numpy.fft` order. The signal is real unless `complex_signal`."""

    is_complex = True

    def __init__(
        self,
        shape: Shape | int,
        indices: Any = None,
        signs: Any = None,
        *,
        complex_signal: bool = False,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(shape, indices, signs, channel_axis=channel_axis)
        self.complex_signal = self.has_orthonormal_rows = bool(complex_signal)

    def _transform(self, x: Array, inverse: bool) -> Array:
        out = compute_fft("ifftn" if inverse else "fftn", x, self.axes, norm="ortho")
        return get_namespace(out).real(out) if inverse and not self.complex_signal else out

    def for_signal(self, is_complex: bool) -> Operator:
        variant = copy(self)
        variant.complex_signal = variant.has_orthonormal_rows = is_complex
        return variant if is_complex else RealFourier(variant)

    @property
    def real_rate(self) -> float:
        """Independent real measurements per real unknown: the `rate` that `theory` takes."""
        return len(self.row_frequencies(bool(self.complex_signal))) / self.shape[1]

    def row_frequencies(self, is_complex: bool) -> Array:
        """The flat frequency behind each row of `for_signal(is_complex).decomposition()`."""
        if is_complex:
            return self.indices
        rows = _HalfSpectrum(self)
        return np.repeat(self.indices[rows.order], 1 + (np.arange(len(rows.order)) < rows.complex_count))

    def mirrored(self, indices: Array) -> Array:
        """The flat index of each frequency's negative."""
        multi_index = np.unravel_index(indices, self.signal_shape)
        flipped = tuple(-index if axis + 1 in self.axes else index for axis, index in enumerate(multi_index))
        return np.ravel_multi_index(flipped, self.signal_shape, mode="wrap")


class ModulatedFourier(Fourier):
    """The operator of Bayati et al. (2012): `fft2(signs * x, norm="ortho").ravel()[indices]`."""

    def __init__(
        self, signs: Any, indices: Any, complex_signal: bool = False, *, channel_axis: int | None = None
    ) -> None:
        super().__init__(np.shape(signs), indices, signs, complex_signal=complex_signal, channel_axis=channel_axis)

    @classmethod
    def _from_parts(cls, shape: Shape, indices: Array, signs: Array | None, **options: Any) -> Self:
        return cls(np.ones(shape) if signs is None else signs, indices, **options)


class RealFourier(Interleaved):
    """`Fourier` on a real signal. A coefficient also fixes its conjugate, so merged rows are orthogonal."""

    inner: Fourier

    @cached_property
    def _rows(self) -> _HalfSpectrum:
        return _HalfSpectrum(self.inner)

    def decomposition(self) -> Decomposition:
        rows = self._rows
        counts = np.array([2 * rows.unpaired_count, rows.shape[0] - 2 * rows.unpaired_count])
        return Decomposition(rows, np.array([0.5**0.5, 1.0])[counts > 0], counts[counts > 0], rows.rotate)


class _HalfSpectrum(Operator):
    """Orthonormal real rows: frequencies measured once, those measured with their negative, then the real ones."""

    has_orthonormal_rows = True

    def __init__(self, fourier: Fourier) -> None:
        shape = fourier.signal_shape
        last = fourier.axes[-1] - 1
        sampled = fourier.indices
        mirror = fourier.mirrored(fourier.indices)
        position = np.full(fourier.shape[1], -1, np.int32)
        position[sampled] = np.arange(len(sampled))
        partner = position[mirror]
        groups = [
            np.flatnonzero(test) for test in (partner < 0, (partner >= 0) & (sampled < mirror), sampled == mirror)
        ]
        self.order = np.concatenate(groups)
        self.partners = partner[groups[1]]
        self.unpaired_count = len(groups[0])
        self.complex_count = len(groups[0]) + len(groups[1])
        super().__init__(shape, self.complex_count + len(self.order), fourier.channel_axis)
        self.fourier = fourier
        self.half_shape = (*shape[:last], shape[last] // 2 + 1, *shape[last + 1 :])

        sampled_index, mirror_index = (
            np.array(np.unravel_index(flat[self.order], shape)) for flat in (sampled, mirror)
        )
        self.is_conjugated = sampled_index[last] >= self.half_shape[last]
        half_indices = np.ravel_multi_index(
            tuple(np.where(self.is_conjugated, mirror_index, sampled_index)), self.half_shape
        )
        # Where a frequency and its negative are both stored, the inverse transform requires both.
        redundant_rows = np.flatnonzero(
            sampled_index[last, : self.complex_count] == mirror_index[last, : self.complex_count]
        )
        redundant_indices = np.ravel_multi_index(tuple(mirror_index[:, redundant_rows]), self.half_shape)
        self._half = Selection(half_indices, prod(self.half_shape))
        self._redundant = Selection(redundant_rows, len(half_indices))
        self._stored = Selection(np.append(half_indices, redundant_indices), prod(self.half_shape))

    def _pack(self, coefficients: Array, scale: float = 1.0) -> Array:
        xp = get_namespace(coefficients)
        count = self.complex_count
        real_parts = [xp.real(coefficients[:, count:])] if count < coefficients.shape[1] else []
        return xp.concat([as_real(coefficients[:, :count]) * scale, *real_parts], axis=1)

    def rotate(self, y: Array) -> Array:
        xp = get_namespace(y)
        y = as_complex(y)
        merged = Selection(self.order, y.shape[1]).gather(y)
        if len(self.partners):
            paired = slice(None), slice(self.unpaired_count, self.complex_count)
            merged[paired] = (merged[paired] + xp.conj(Selection(self.partners, y.shape[1]).gather(y))) * 0.5**0.5
        return self._pack(xp.where(Constant(self.is_conjugated).match(y), xp.conj(merged), merged))

    def apply(self, x: Array) -> Array:
        spectrum = compute_fft("rfftn", self.fourier._apply_signs(x), self.fourier.axes, norm="ortho")
        return self._pack(self._half.gather(get_namespace(x).reshape(spectrum, (x.shape[0], -1))), 2**0.5)

    def apply_adjoint(self, y: Array) -> Array:
        xp = get_namespace(y)
        count = 2 * self.complex_count
        real_parts = [y[:, count:]] if count < y.shape[1] else []
        coefficients = xp.concat([as_complex(y[:, :count] * 0.5**0.5), *real_parts], axis=1)
        coefficients = xp.concat([coefficients, xp.conj(self._redundant.gather(coefficients))], axis=1)
        spectrum = xp.reshape(self._stored.scatter(coefficients), (-1, *self.half_shape))
        lengths = [self.signal_shape[axis - 1] for axis in self.fourier.axes]
        x = compute_fft("irfftn", spectrum, self.fourier.axes, s=lengths, norm="ortho", overwrite_x=True)
        return xp.reshape(self.fourier._apply_signs(x), (y.shape[0], -1))
