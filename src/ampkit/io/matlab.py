"""MATLAB .mat files.

Versions 5 to 7 are parsed here, because SciPy's compiled reader can crash the process on a damaged type code, and
parses compressed data before its checksum is verified. Version 7.3 is HDF5.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.entries import (
    Entries,
    Entry,
    FileArray,
    check_declared_size,
    check_entry_count,
    make_unreadable_entry,
)
from ampkit.io.errors import ContentError

HEADER_SIZE = 128
MI_MATRIX = 14
MI_COMPRESSED = 15
_STORAGE_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_STORAGE_DTYPES |= {16: "u1", 17: "u2", 18: "u4"}  # UTF-8, UTF-16 and UTF-32.
_CELL = 1
_STRUCT = 2
_CHAR = 4
_SPARSE = 5
_OPAQUE = 17
_CLASS_DTYPES = dict(enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], 6))
# Listing reads smaller variables whole, so that a checksum covers their names. Trades that against listing time.
_MAX_VERIFIED_BYTES = 1 << 24


class _Element(NamedTuple):
    code: int
    data: memoryview
    byte_order: str

    def to_array(self) -> Array:
        return np.frombuffer(self.data, self.byte_order + _STORAGE_DTYPES[self.code])

    def iterate_children(self) -> Iterator[_Element]:
        position = 0
        while position < len(self.data):
            code, size = struct.unpack_from(self.byte_order + "II", self.data, position)
            start = position + 8
            next_position = position + 8 + size + -size % 8
            if code >> 16:  # A small element packs its size and code in four bytes.
                code, size, start, next_position = code & 0xFFFF, code >> 16, position + 4, position + 8
            yield _Element(code, self.data[start : start + size], self.byte_order)
            position = next_position


class _Matrix(NamedTuple):
    class_code: int
    shape: Shape
    name: str
    parts: Iterator[_Element]
    is_complex: bool = False


def _parse_matrix(element: _Element) -> _Matrix:
    if element.code != MI_MATRIX:
        raise ValueError(f"expected a MATLAB array, got element type {element.code}")
    parts = element.iterate_children()
    if not element.data:
        return _Matrix(_CELL, (0, 0), "", parts)
    flags = int(next(parts).to_array()[0])
    shape = () if flags & 0xFF == _OPAQUE else tuple(next(parts).to_array().tolist())
    return _Matrix(flags & 0xFF, shape, str(next(parts).data, "utf-8"), parts, bool(flags & 0x800))


def _decode_matrix(matrix: _Matrix) -> FileArray:
    if matrix.class_code == _CHAR:
        part = next(matrix.parts)
        text = str(part.data, "utf-8", "replace") if part.code == 16 else "".join(map(chr, part.to_array().tolist()))
        row_count = min(matrix.shape[0], len(text))
        return np.array([text[row::row_count] for row in range(row_count)], str)
    if matrix.class_code == _SPARSE:
        from scipy.sparse import csc_array

        rows = next(matrix.parts).to_array()
        starts = next(matrix.parts).to_array()
        sparse = csc_array((_decode_values(matrix, len(rows)), rows, starts), shape=matrix.shape, copy=True)
        sparse.check_format()
        return sparse
    return _decode_values(matrix).reshape(matrix.shape, order="F")


def _decode_values(matrix: _Matrix, capacity: int | None = None) -> Array:
    """MATLAB stores values in the narrowest type that holds them. `capacity` is a sparse matrix's index count."""
    dtype = np.dtype(_CLASS_DTYPES.get(matrix.class_code, "f8"))
    part = next(matrix.parts)
    is_logical_sparse = len(part.data) == capacity  # One byte per value, although tagged as double.
    real = np.frombuffer(part.data, "u1") if is_logical_sparse else part.to_array()
    values = real.astype(np.result_type(dtype, np.complex64) if matrix.is_complex else dtype)
    if matrix.is_complex:
        values.imag = next(matrix.parts).to_array()
    if capacity is not None and len(values) < capacity:
        return np.pad(values, (0, capacity - len(values)))
    return values


def _add_entries(entries: Entries, name: str, matrix: _Matrix, load_element: Callable[[], _Element]) -> None:
    """Add the leaves of `matrix`. Cells and struct arrays are numbered from 1, in column-major order."""
    check_entry_count(entries)
    count = prod(matrix.shape)
    if matrix.class_code in (_CELL, _STRUCT):
        fields = [""]
        if matrix.class_code == _STRUCT:
            width = int(next(matrix.parts).to_array()[0])
            fields = [f"/{field.decode()}" for field in np.frombuffer(next(matrix.parts).data, f"S{width}").tolist()]
        for index in range(count if fields else 0):
            prefix = name if matrix.class_code == _STRUCT and count == 1 else f"{name}/{index + 1}"
            for field in fields:
                child = next(matrix.parts)
                _add_entries(entries, prefix + field, _parse_matrix(child), partial(_Element, *child))
    elif matrix.class_code in (_CHAR, _SPARSE, *_CLASS_DTYPES):

        def load(lazy: bool) -> FileArray:
            check_declared_size((max(matrix.shape),) if matrix.class_code == _SPARSE else matrix.shape, np.dtype("f4"))
            return _decode_matrix(_parse_matrix(load_element()))

        entries[name] = Entry(load, matrix.class_code != _CHAR)
    else:
        entries[name] = make_unreadable_entry(f"{name} is a MATLAB object, such as a string or table, not an array")


def _read_variable(path: Path, offset: int, byte_order: str, max_bytes: int | None = None) -> _Element:
    """Read the top-level element at `offset`, or only its first `max_bytes`."""
    with path.open("rb") as file:
        file.seek(offset)
        code, size = struct.unpack(byte_order + "II", file.read(8))
        data = file.read(min(size, max_bytes or size))
    if code != MI_COMPRESSED:
        return _Element(code, memoryview(data), byte_order)
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(data, max_bytes or 1 << 32)  # The format's limit for one variable.
    if decompressor.unused_data or not (max_bytes or decompressor.eof):
        raise ValueError("the compressed data and its declared size disagree")
    return next(_Element(code, memoryview(data), byte_order).iterate_children())


def list_matlab_entries(path: Path) -> Entries:
    """List the variables of a .mat file of any version, and the leaves of its structs and cells."""
    entries: Entries = {}
    with path.open("rb") as file:
        header = file.read(HEADER_SIZE)
        file_size = path.stat().st_size
        byte_order = {b"\0\1IM": "<", b"\1\0MI": ">"}.get(header[124:])
        if byte_order is None:
            return _list_other_version(path)
        while (offset := file.tell()) < file_size:
            size = struct.unpack(byte_order + "II", file.read(8))[1]
            if file.seek(size, 1) > file_size:
                raise ContentError(f"the file is truncated or damaged: the variable at byte {offset} exceeds its end")
            load_element = partial(_read_variable, path, offset, byte_order)
            matrix = _parse_matrix(load_element(4096))
            if size <= _MAX_VERIFIED_BYTES or matrix.class_code in (_CELL, _STRUCT):
                element = load_element()
                matrix = _parse_matrix(element) if matrix.class_code in (_CELL, _STRUCT) else matrix
            if matrix.name:  # The unnamed variable is MATLAB's internal storage for objects.
                _add_entries(entries, matrix.name, matrix, load_element)
    return entries


def _list_other_version(path: Path) -> Entries:
    import h5py
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import matfile_version

    from ampkit.io.hdf5 import list_hdf5_entries

    if h5py.is_hdf5(path):
        return list_hdf5_entries(path)
    if matfile_version(path)[0] != 0:
        raise ValueError("unknown MAT-file version")

    def load_version_4(name: str, lazy: bool) -> FileArray:  # SciPy reads this version in pure Python.
        return loadmat(path, variable_names=[name], spmatrix=False)[name]

    return {name: Entry(partial(load_version_4, name), kind != "char") for name, _, kind in whosmat(path)}
