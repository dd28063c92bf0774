"""Arrays that are produced and written a chunk at a time."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.types import Array, Shape

# A larger array is transposed through a temporary file, in blocks of this size. Trades memory against passes over it.
MAX_TRANSPOSED_BYTES = 1 << 28


@dataclass(frozen=True)
class ChunkedArray:
    """An array that need not fit in memory.

    Each call of `read` yields its values in row-major order. A chunk is `(count, *shape[axis:])` for some axis.
    """

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[], Iterable[Array]]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def iterate_chunks(self) -> Iterator[Array]:
        """Yield the chunks in `dtype`. Raises `ValueError` if that truncates them, or they do not fill `shape`."""
        size = 0
        for chunk in self.read():
            if not np.can_cast(chunk.dtype, self.dtype, "safe" if self.dtype.kind in "US" else "same_kind"):
                raise ValueError(f"cannot store values of dtype {chunk.dtype} as {self.dtype}")
            size += chunk.size
            yield chunk.astype(self.dtype, copy=False)
        if size != prod(self.shape):
            raise ValueError(f"expected chunks that fill shape {self.shape}, got {size} values")

    def map_values(self, function: Callable[[Array], Array]) -> ChunkedArray:
        """Return the array of an elementwise `function` of the values."""
        dtype = function(np.zeros(1, self.dtype)).dtype
        return ChunkedArray(self.shape, dtype, lambda: map(function, self.iterate_chunks()))

    def to_array(self) -> Array:
        values = np.empty(self.shape, self.dtype)
        start = 0
        for chunk in self.iterate_chunks():
            values.reshape(-1)[start : start + chunk.size] = chunk.ravel()
            start += chunk.size
        return values


def as_chunked_array(value: Any) -> ChunkedArray:
    """Return `value` if it is a `ChunkedArray`, and otherwise its array as one chunk."""
    if isinstance(value, ChunkedArray):
        return value
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"expected an array of numbers or text, got {type(value).__name__}")
    return ChunkedArray(array.shape, array.dtype, lambda: [array])


@dataclass(frozen=True)
class LabeledArray:
    """A chunked array with a label for each axis. Each chunk holds whole rows over the last `row_axis_count` axes."""

    values: ChunkedArray
    axes: str
    row_axis_count: int

    def map_values(self, function: Callable[[Array], Array]) -> LabeledArray:
        return LabeledArray(self.values.map_values(function), self.axes, self.row_axis_count)

    def transpose(self, new_axes: str, directory: Path) -> ChunkedArray:
        """Return the array over `new_axes`, which may add or omit axes of length 1. No chunk splits a row or a page.

        Args:
            new_axes: The labels in their new order.
            directory: Where to keep a temporary copy, if the array is large and its rows change order.
        """
        lengths = dict(zip(self.axes, self.values.shape, strict=True))
        shape = tuple(lengths.get(axis, 1) for axis in new_axes)
        old_order = [axis for axis in self.axes if lengths[axis] > 1]
        new_order = [axis for axis in new_axes if lengths.get(axis, 1) > 1]
        leading_axes = [axis for axis in old_order if axis in self.axes[: len(self.axes) - self.row_axis_count]]
        row_axes = old_order[len(leading_axes) :]

        def iterate_rows() -> Iterator[Array]:
            permutation = [0, *(1 + row_axes.index(axis) for axis in new_order[len(leading_axes) :])]
            row_shape = shape[new_axes.index(leading_axes[-1]) + 1 :] if leading_axes else shape
            for chunk in self.values.iterate_chunks():
                rows = chunk.reshape(-1, *(lengths[axis] for axis in row_axes)).transpose(permutation)
                yield rows.reshape(-1, *row_shape) if leading_axes else rows.reshape(shape)

        def transpose_values(values: Array) -> Array:
            values = values.reshape([lengths[axis] for axis in old_order])
            permuted = values.transpose([old_order.index(axis) for axis in new_order])
            return np.expand_dims(permuted, tuple(index for index, length in enumerate(shape) if length == 1))

        def iterate_blocks() -> Iterator[Array]:
            if self.values.nbytes <= MAX_TRANSPOSED_BYTES:
                yield transpose_values(self.values.to_array())
                return
            with tempfile.TemporaryFile(dir=directory) as file:
                for chunk in self.values.iterate_chunks():
                    file.write(chunk.tobytes())
                file.flush()
                view = transpose_values(np.memmap(file, self.values.dtype, "r"))
                # Rows and columns stay together, unless the array starts with them.
                page_index = min((index for index, axis in enumerate(new_axes) if axis in "YX"), default=len(shape))
                yield from _split_array(view, max(page_index, 1))

        is_streamable = new_order[: len(leading_axes)] == leading_axes
        return ChunkedArray(shape, self.values.dtype, iterate_rows if is_streamable else iterate_blocks)


def _split_array(array: Array, axis_count: int) -> Iterator[Array]:
    """Yield `array` in blocks of about `MAX_TRANSPOSED_BYTES`, cutting only its first `axis_count` axes."""
    row_count = MAX_TRANSPOSED_BYTES // array[0].nbytes
    if row_count == 0 and axis_count > 1:
        for row in array:
            yield from _split_array(row, axis_count - 1)
        return
    for start in range(0, len(array), max(row_count, 1)):
        yield np.ascontiguousarray(array[start : start + max(row_count, 1)])
