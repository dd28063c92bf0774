"""Which axis of a file's array runs over the signals."""

from math import prod
from typing import NamedTuple

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, PathName
from ampkit.io.entries import check_declared_size
from ampkit.io.errors import FileError, wrap_file_errors
from ampkit.io.lazy import LazyArray, move_axis_first
from ampkit.io.reading import (
    TABLE_SUFFIXES,
    get_suffix,
    is_image_source,
    load_array,
    make_table_options,
    read_column_names,
    read_image_stack,
    split_source,
)
from ampkit.io.records import get_file_kind
from ampkit.io.tables import TableOptions

ORIENTATIONS = ("rows", "columns", None)
_ORIENTATION_HINT = "choose with --signals rows or --signals columns"
# Shorter columns of measurements are monotonic by chance too often to be taken for an axis.
_MIN_AXIS_LENGTH = 8


class Batch(NamedTuple):
    """The signals of a file.

    Attributes:
        rows: An array or a lazy array, with the signals first.
        single: Whether the file has one vector or image, with no batch axis.
        channel_axis: The color axis of one signal, if it is an image that has one.
        names: The signals' names, if they are the named columns of a table.
    """

    rows: Array | LazyArray
    single: bool
    channel_axis: int | None = None
    names: list[str] | None = None


def load_dense_array(
    source: PathName,
    default: str | None = None,
    options: TableOptions = TableOptions(),  # noqa: B008
) -> Array | LazyArray:
    """Read an array, lazily if it is large. A sparse matrix is made dense."""
    array = load_array(source, default, True, options)
    if isinstance(array, np.ndarray | LazyArray):
        return array
    with wrap_file_errors(source):
        check_declared_size(array.shape, array.dtype)
        return np.asarray(array.toarray())


def read_measurements(
    source: PathName, length: int, signals: str | None = None, decimal: str | None = None, header: bool | None = None
) -> Batch:
    """Read one vector of measurements, or a batch in rows or in columns.

    Args:
        source: As in `read_array`.
        length: The number of measurements of each signal.
        signals: "rows" or "columns". By default, whichever fits `length`.
        decimal: As in `read_array`.
        header: As in `read_array`.

    Returns:
        A batch whose rows have shape (signals, length).

    Raises:
        ValueError: If the file is unreadable, or its shape fits neither orientation or both.
    """
    checks.check_choice("signals", signals, ORIENTATIONS)
    is_own_file = get_file_kind(source) == "measurements"
    signals = "rows" if is_own_file else signals
    array = load_dense_array(source, "y" if is_own_file else None, make_table_options(decimal, header, length))
    names = read_column_names(source, decimal, header)
    if prod(array.shape) == length:
        return Batch(np.reshape(array, (1, length)), True, names=names if names and len(names) == 1 else None)
    lengths = {"columns": array.shape[0], "rows": array.shape[1]} if array.ndim == 2 else {}
    matches = [key for key in lengths if lengths[key] == length and signals in (key, None)]
    if len(matches) == 2:
        raise FileError(f"{source}: the {length} by {length} array fits either orientation: {_ORIENTATION_HINT}")
    if not matches:
        raise FileError(
            f"{source}: expected {length} measurements per signal{f' in {signals}' if signals else ''}, "
            f"one for each row of the matrix, got shape {array.shape}"
        )
    if matches == ["rows"]:
        return Batch(array, False)
    if signals is None and length >= _MIN_AXIS_LENGTH and get_suffix(split_source(source)[0]) in TABLE_SUFFIXES:
        steps = np.diff(np.asarray(array)[:, 0].real)
        if steps.min() > 0 or steps.max() < 0:
            raise FileError(
                f"{source}: the first column is monotonic, like an axis of times or wavelengths: "
                f"select the measurements as {source}:COLUMN, or take every column with --signals columns"
            )
    return Batch(move_axis_first(array, -1), False, names=names)


def read_signals(
    source: PathName,
    signals: str | None = None,
    decimal: str | None = None,
    size: int | None = None,
    *,
    header: bool | None = None,
) -> Batch:
    """Read signals or training examples.

    Args:
        source: As in `read_array`. The pages of a TIFF file are a batch.
        signals: "rows" if the first axis runs over the signals, or "columns" if the last does. By default,
            whichever fits `size`, or else "rows".
        decimal: As in `read_array`.
        size: The number of entries of each signal, if it is known.
        header: As in `read_array`.

    Raises:
        ValueError: If the file is unreadable or its orientation is ambiguous.
    """
    checks.check_choice("signals", signals, ORIENTATIONS)
    path = split_source(source)[0]
    options = make_table_options(decimal, header, size)
    if is_image_source(path):
        stack = read_image_stack(source).planes
        return Batch(stack, len(stack) == 1 and not path.is_dir(), 2 if stack.ndim == 4 else None)
    array = load_dense_array(source, None, options)
    shape = array.shape
    entry_count = prod(array.shape)
    if entry_count == max(shape, default=1) and size in (None, entry_count):
        return Batch(np.reshape(array, (1, -1)), True)
    if entry_count == size:
        return Batch(np.asarray(array)[None], True)
    if not shape:
        raise FileError(f"{source}: expected signals of {size} entries, got one number")
    if signals is None and size is not None:
        if entry_count // shape[0] == entry_count // shape[-1] == size:
            raise FileError(f"{source}: the array of shape {shape} fits either orientation: {_ORIENTATION_HINT}")
        signals = "columns" if entry_count // shape[-1] == size else "rows"
    elif signals is None and len(shape) == 3 and shape[0] == shape[1] != shape[2]:
        raise FileError(f"{source}: shape {shape} looks like images stacked along the last axis: {_ORIENTATION_HINT}")
    return Batch(move_axis_first(array, -1) if signals == "columns" else array, False)
