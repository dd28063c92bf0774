"""An orthogonal wavelet transform for signals of any size."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise, product
from math import prod
from operator import add, mul

import numpy as np
import pywt

from ampkit.backend import checks
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator


class Wavelet(Operator):
    """Periodized wavelet analysis. Coefficients come subband by subband, coarsest first; `edges` delimits them.

    Along an odd length the last sample joins the coarse half untouched, which keeps the transform orthogonal.

    Args:
        shape: The signal's shape.
        wavelet: The PyWavelets name of an orthogonal wavelet. Any other name raises `ValueError`.
        levels: The number of levels. By default the coarsest subband has a side of 8 to 16.
        channel_axis: An axis of `shape` that is not transformed.
        spacing: The side of a voxel on each spatial axis. A coarse axis is split only once the others have reached it.
    """

    has_orthonormal_rows = True
    is_randomised = False

    def __init__(
        self,
        shape: Shape | int,
        wavelet: str = "sym4",
        levels: int | None = None,
        *,
        channel_axis: int | None = None,
        spacing: Sequence[float] | None = None,
    ) -> None:
        shape = checks.check_shape("shape", shape)
        super().__init__(shape, prod(shape), channel_axis)
        if wavelet not in pywt.wavelist(kind="discrete") or not pywt.Wavelet(wavelet).orthogonal or wavelet == "dmey":
            raise ValueError(f"wavelet must name an orthogonal wavelet such as 'haar' or 'sym4', got {wavelet!r}")
        self.wavelet = wavelet
        lengths = [length for axis, length in enumerate(shape) if axis != self.channel_axis]
        levels = max(1, max(lengths).bit_length() - 4) if levels is None else checks.check_integer("levels", levels)
        # Each level: the axes it splits, and the shape it starts from.
        self._levels: list[tuple[list[int], Shape]] = []
        self._bands: list[Shape] = []
        spatial_axes = [axis for axis in range(len(shape)) if axis != self.channel_axis]
        voxel_sides = np.ones(len(shape))
        voxel_sides[spatial_axes] = check_spacing(spacing, len(spatial_axes)) or 1
        for _ in range(levels):
            axes = [axis for axis in spatial_axes if shape[axis] > 1]
            if not axes:
                break
            axes = [axis for axis in axes if voxel_sides[axis] < 2 * voxel_sides[axes].min()]
            voxel_sides[axes] *= 2
            self._levels.append((axes, shape))
            sides = [((n + 1) // 2, n // 2) if axis in axes else (n,) for axis, n in enumerate(shape)]
            shape, *details = product(*sides)
            self._bands = details + self._bands
        self._bands.insert(0, shape)
        self.edges = np.cumsum([0, *map(prod, self._bands)])

    def spectra(self, frequencies: Array) -> Array:
        """(subbands, frequencies): each subband's fraction of the power at these flat Fourier indices.

        Columns sum to one.
        """
        multi_index = np.unravel_index(frequencies, self.signal_shape)
        taps = np.array(pywt.Wavelet(self.wavelet).dec_lo)
        coarse, details = np.ones(len(frequencies)), list[Array]()
        strides = [1] * len(self.signal_shape)
        for axes, _ in self._levels:
            parts = [coarse]
            for axis in axes:
                phases = np.outer(np.fft.fftfreq(self.signal_shape[axis]) * strides[axis], np.arange(len(taps)))
                strides[axis] *= 2
                low = (np.abs(np.exp(2j * np.pi * phases) @ taps) ** 2 / 2).clip(0, 1)[multi_index[axis]]
                parts = [half for part in parts for half in (part * low, part * (1 - low))]
            coarse, details = parts[0], parts[1:] + details
        return np.stack([coarse, *details])

    def _split(self, x: Array, axis: int) -> tuple[Array, Array]:
        xp, length = get_namespace(x), x.shape[axis] // 2 * 2
        x = xp.moveaxis(x, axis, -1)
        coarse, detail = _analyze(x[..., :length], self.wavelet)
        return xp.moveaxis(_append_tail(coarse, x, length), -1, axis), xp.moveaxis(detail, -1, axis)

    def _merge(self, coarse: Array, detail: Array, axis: int, is_variance: bool) -> Array:
        xp, length = get_namespace(coarse), detail.shape[axis]
        coarse, detail = xp.moveaxis(coarse, axis, -1), xp.moveaxis(detail, axis, -1)
        if is_variance:
            even = _interleave(*[(coarse[..., :length] + detail) / 2] * 2)
        else:
            even = _synthesize(coarse[..., :length], detail, self.wavelet)
        return xp.moveaxis(_append_tail(even, coarse, length), -1, axis)

    def apply(self, x: Array) -> Array:
        xp = get_namespace(x)
        coarse, details = xp.reshape(x, (-1, *self.signal_shape)), list[Array]()
        for axes, _ in self._levels:
            parts = [coarse]
            for axis in axes:
                parts = [half for part in parts for half in self._split(part, axis + 1)]
            coarse, details = parts[0], parts[1:] + details
        return xp.concat([xp.reshape(band, (x.shape[0], -1)) for band in [coarse, *details]], axis=1)

    def _merge_bands(self, y: Array, is_variance: bool) -> Array:
        xp, ranges = get_namespace(y), pairwise(self.edges.tolist())
        bands = [xp.reshape(y[:, a:b], (-1, *shape)) for (a, b), shape in zip(ranges, self._bands, strict=True)]
        for axes, _ in reversed(self._levels):
            parts, bands = bands[: 2 ** len(axes)], bands[2 ** len(axes) :]
            for axis in reversed(axes):
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [self._merge(*pair, axis + 1, is_variance) for pair in pairs]
            bands = parts + bands
        return xp.reshape(bands[0], y.shape)

    def apply_adjoint(self, y: Array) -> Array:
        return self._merge_bands(y, False)

    def signal_variance(self, variance: Array) -> Array:
        """Each entry's variance from the coefficients', each spread over its block. Exact for Haar's wavelet."""
        return self._merge_bands(variance, True)


def check_spacing(spacing: Sequence[float] | None, axis_count: int | None = None) -> tuple[float, ...] | None:
    """Validate a voxel's sides, and their number if `axis_count` is given."""
    if spacing is None:
        return None
    if np.ndim(spacing) != 1 or axis_count not in (None, len(spacing)):
        raise ValueError(f"spacing must have one length for each of {axis_count or 'the'} spatial axes, got {spacing}")
    return tuple(checks.check_number("spacing", side, 0, ends="()") for side in spacing)


def _analyze(x: Array, wavelet: str) -> tuple[Array, Array]:
    """One periodized level along the last axis, whose length is even."""
    if (xp := get_namespace(x)) is np:
        return pywt.dwt(np.ascontiguousarray(x), wavelet, "periodization")
    low, high = pywt.Wavelet(wavelet).filter_bank[:2]
    shifted = [xp.roll(x, index - len(low) // 2, axis=-1)[..., ::2] for index in range(len(low))]
    coarse, detail = (reduce(add, map(mul, shifted, taps, strict=True)) for taps in (low, high))
    return coarse, detail


def _synthesize(coarse: Array, detail: Array, wavelet: str) -> Array:
    """The inverse of `_analyze`."""
    if (xp := get_namespace(coarse)) is np:
        return pywt.idwt(np.ascontiguousarray(coarse), np.ascontiguousarray(detail), wavelet, "periodization")
    low, high = pywt.Wavelet(wavelet).filter_bank[:2]
    terms = (_interleave(a * coarse + b * detail, xp.zeros_like(coarse)) for a, b in zip(low, high, strict=True))
    return reduce(add, (xp.roll(term, len(low) // 2 - index, axis=-1) for index, term in enumerate(terms)))


def _interleave(even: Array, odd: Array) -> Array:
    xp = get_namespace(even)
    return xp.reshape(xp.stack([even, odd], axis=-1), (*even.shape[:-1], -1))


def _append_tail(values: Array, source: Array, start: int) -> Array:
    """Append the sample that an odd length leaves past `start` on the last axis of `source`."""
    return values if start == source.shape[-1] else get_namespace(values).concat([values, source[..., start:]], axis=-1)
