"""Arrays that stay on disk and are read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.types import Array, PathName, Shape
from ampkit.io.errors import ContentError, wrap_file_errors

# A slice with step 1, or increasing indices.
type Selection = slice | Array
# Reads a selection along one axis, and the whole of the other axes.
type AxisReader = Callable[[int, Selection], Array]


@dataclass(frozen=True)
class LazyArray:
    """A read-only array on disk. Indexing the first axis by an integer, a slice or indices returns a NumPy array."""

    path: PathName
    read_axis: AxisReader
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | list[int] | Array) -> Array:
        selection: Selection
        positions: slice | Array
        if isinstance(index, slice) and index.step is None:
            start, stop, _ = index.indices(len(self))
            selection = slice(start, max(start, stop))
            positions = slice(None)
        else:
            indices = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
            if ((indices < -len(self)) | (indices >= len(self))).any():
                raise IndexError(f"index {index} is out of bounds for {len(self)} rows")
            selection, positions = np.unique(indices % len(self), return_inverse=True)
        with wrap_file_errors(self.path):
            return self.read_axis(0, selection)[positions]

    def __array__(self, dtype: np.dtype[Any] | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def transpose(self, axes: Shape) -> LazyArray:
        """Return a view with permuted axes, as `numpy.ndarray.transpose` does."""
        return LazyArray(
            self.path,
            lambda axis, selection: self.read_axis(axes[axis], selection).transpose(axes),
            tuple(self.shape[axis] for axis in axes),
            self.dtype,
        )


def move_axis_first(array: Array | LazyArray, axis: int) -> Array | LazyArray:
    """Return a view of `array` with `axis` as its first axis."""
    axis %= array.ndim
    return array.transpose((axis, *range(axis), *range(axis + 1, array.ndim)))


def open_raw_array(path: Path, offset: int, shape: Shape, dtype: np.dtype[Any], fortran: bool = False) -> LazyArray:
    """Open the uncompressed array at byte `offset` of a file."""
    if fortran:
        return open_raw_array(path, offset, shape[::-1], dtype).transpose(tuple(range(len(shape)))[::-1])

    def read_axis(axis: int, selection: Selection) -> Array:
        if axis and not isinstance(selection, slice) and len(selection) > 1:  # One read per value would be too slow.
            return np.asarray(np.memmap(path, dtype, "r", offset, shape).take(selection, axis))
        # Reading instead of mapping keeps a limit on the address space from stopping a large job.
        indices, run_length = (
            (np.array([selection.start]), selection.stop - selection.start)
            if isinstance(selection, slice)
            else (selection, 1)
        )
        stride = prod(shape[axis + 1 :])
        starts = np.add.outer(np.arange(prod(shape[:axis])) * shape[axis], indices).ravel() * stride
        runs = np.empty((len(starts), run_length * stride), dtype)
        with path.open("rb") as file:
            for start, run in zip(starts.tolist(), runs.view(np.uint8), strict=True):
                file.seek(offset + start * dtype.itemsize)
                if file.readinto(run.data) < len(run):
                    raise ContentError("the file is truncated")
        return runs.reshape(*shape[:axis], len(indices) * run_length, *shape[axis + 1 :])

    return LazyArray(path, read_axis, shape, dtype)


def stack_lazily(path: PathName, count: int, load_row: Callable[[int], Array]) -> LazyArray:
    """Return the stack of `load_row(0)` to `load_row(count - 1)`, which must agree in shape and dtype."""
    first_row = load_row(0)
    shape = (count, *first_row.shape)
    dtype = first_row.dtype

    def read_axis(axis: int, selection: Selection) -> Array:
        indices = np.arange(shape[axis])[selection]
        rows = np.empty((*shape[:axis], len(indices), *shape[axis + 1 :]), dtype)
        for position, index in enumerate(range(count) if axis else indices.tolist()):
            rows[position] = load_row(index).take(indices, axis - 1) if axis else load_row(index)
        return rows

    return LazyArray(path, read_axis, shape, dtype)
