"""The named entries of a file, and the checks on their declared sizes."""

import io
from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.errors import ContentError

MAX_LOADED_BYTES = 8 << 30
MAX_STREAMED_BYTES = 1 << 40
MAX_TEXT_BYTES = 1 << 29
MAX_ENTRY_COUNT = 100_000
# Smaller arrays are loaded even when they may stay on disk: trades memory against one read call per chunk.
MIN_STREAMED_BYTES = 1 << 26
_MAX_DEFLATE_RATIO = 1032
_READ_BLOCK_BYTES = 1 << 22

# A NumPy array, a SciPy sparse array or a `LazyArray`, as the user's file dictates.
type FileArray = Any


class Entry(NamedTuple):
    """One item of a file, not yet read."""

    load: Callable[[bool], FileArray]  # The argument says whether a large array may stay on disk.
    is_numeric: bool = True
    identity: Hashable = None  # Equal for several links to one array.


type Entries = dict[str, Entry]


def make_unreadable_entry(cause: str) -> Entry:
    """Return an entry that is listed, and raises `ContentError(cause)` when loaded."""

    def raise_cause(lazy: bool) -> NoReturn:
        raise ContentError(cause)

    return Entry(raise_cause, is_numeric=False)


def check_entry_count(entries: Entries) -> None:
    """Raise `ContentError` if a listing has grown beyond `MAX_ENTRY_COUNT`."""
    if len(entries) > MAX_ENTRY_COUNT:
        raise ContentError(f"the file exceeds the limit of {MAX_ENTRY_COUNT:,} entries")


def check_declared_size(shape: Shape, dtype: np.dtype[Any], lazy: bool = False) -> bool:
    """Validate a header before any data is read, and return whether the array should stay on disk."""
    if dtype.hasobject:
        raise ContentError("expected numbers, got pickled Python objects, which ampkit never loads")
    if dtype.kind not in "biufcUS" and dtype.names != ("real", "imag"):
        raise ContentError(f"expected numbers, got dtype {dtype}")
    lazy = lazy and len(shape) > 1
    byte_count = prod(map(int, shape)) * dtype.itemsize
    limit = MAX_STREAMED_BYTES if lazy else MAX_LOADED_BYTES
    if byte_count > limit or min(shape, default=0) < 0:
        raise ContentError(f"the declared shape {tuple(shape)} of {dtype} exceeds the limit of {limit >> 30:,} GiB")
    return lazy and byte_count > MIN_STREAMED_BYTES


def check_stored_size(shape: Shape, dtype: np.dtype[Any], byte_count: int) -> None:
    """Raise `ContentError` unless `byte_count` stored bytes hold an array of this shape and dtype."""
    if byte_count < prod(shape) * dtype.itemsize:
        raise ContentError(f"the file is truncated: shape {shape} of {dtype} needs more than {byte_count:,} bytes")


def check_compressed_size(declared_byte_count: int, byte_count: int) -> None:
    """Raise `ContentError` unless `byte_count` bytes of Deflate data can expand to `declared_byte_count`."""
    if declared_byte_count > _MAX_DEFLATE_RATIO * byte_count:
        raise ContentError(
            f"the file is truncated: its {byte_count:,} bytes cannot hold the declared {declared_byte_count:,}"
        )


def read_declared_bytes(file: io.BufferedIOBase, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Read a row-major array from a stream of unknown length. Memory grows only with the bytes that exist."""
    content = bytearray()
    byte_count = prod(shape) * dtype.itemsize
    # The one byte more reaches the end, where gzip verifies its CRC.
    while block := file.read(min(_READ_BLOCK_BYTES, byte_count + 1 - len(content))):
        content += block
    check_stored_size(shape, dtype, len(content))
    return np.frombuffer(content, dtype, prod(shape)).reshape(shape)
