"""NumPy, IDX and Matrix Market files."""

import gzip
import io
import struct
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.entries import (
    MAX_TEXT_BYTES,
    Entries,
    Entry,
    FileArray,
    check_compressed_size,
    check_declared_size,
    check_stored_size,
    read_declared_bytes,
)
from ampkit.io.errors import ContentError
from ampkit.io.lazy import open_raw_array

_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def _read_npy_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[Any]]:
    version = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0)(file)


def read_npy(path: Path, lazy: bool) -> FileArray:
    """Read a .npy file."""
    with path.open("rb") as file:
        shape, fortran, dtype = _read_npy_header(file)
        offset = file.tell()
    is_streamed = check_declared_size(shape, dtype, lazy)
    check_stored_size(shape, dtype, path.stat().st_size - offset)
    return open_raw_array(path, offset, shape, dtype, fortran) if is_streamed else np.load(path)


def _read_npz_member(path: Path, member: zipfile.ZipInfo, lazy: bool) -> FileArray:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, fortran, dtype = _read_npy_header(file)
        header_size = file.tell()
        is_streamed = check_declared_size(shape, dtype, lazy and member.compress_type == zipfile.ZIP_STORED)
        check_stored_size(shape, dtype, member.file_size - header_size)
        if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            check_compressed_size(member.file_size, path.stat().st_size)
        file.seek(0)
        array = None if is_streamed else np.lib.format.read_array(file)
        while file.read(1 << 22):  # zipfile verifies the CRC only at the end of the member.
            pass
    if array is not None:
        return array
    with path.open("rb") as raw:  # The local header ends with the lengths of two variable fields.
        raw.seek(member.header_offset + 26)
        offset = member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4))) + header_size
    return open_raw_array(path, offset, shape, dtype, fortran)


def list_npz_entries(path: Path) -> Entries:
    """List the arrays of a .npz file, or its one matrix if `scipy.sparse.save_npz` wrote it."""
    entries = {}
    with zipfile.ZipFile(path) as archive:
        # The zip directory has no checksum, so a damaged name or length could hide a member. Opening compares names.
        for member in archive.infolist():
            if b"PK\1\2" in member.comment:
                raise zipfile.BadZipFile("overlapping directory records")
            with archive.open(member) as file:
                if member.filename.endswith(".npy"):
                    is_numeric = _read_npy_header(file)[2].kind not in "US"
                    entries[member.filename[:-4]] = Entry(partial(_read_npz_member, path, member), is_numeric)
    if not {"format", "shape", "data"} <= entries.keys() or entries["format"].is_numeric:
        return entries

    def load_matrix(lazy: bool) -> FileArray:
        from scipy.sparse import load_npz

        for entry in entries.values():  # Checks each declared size.
            entry.load(False)
        matrix = load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return matrix

    return {"matrix": Entry(load_matrix)}


def _open_decompressed(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def read_idx(path: Path, lazy: bool) -> Array:
    """Read an IDX file, gzipped or not. Bytes in three axes are images, and are scaled to [0, 1]."""
    with _open_decompressed(path) as file:
        magic, code, axis_count = struct.unpack(">HBB", file.read(4))
        if magic or code not in _IDX_DTYPES:
            raise ContentError("expected an IDX header")
        shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
        dtype = np.dtype(_IDX_DTYPES[code])
        check_declared_size(shape, dtype)
        values = read_declared_bytes(file, shape, dtype)
    return values / np.float32(255) if code == 8 and axis_count == 3 else values


def read_matrix_market(path: Path, lazy: bool) -> FileArray:
    """Read a Matrix Market file: sparse if it lists coordinates, otherwise dense."""
    from scipy.io import mminfo, mmread

    with _open_decompressed(path) as file:
        content = file.read(MAX_TEXT_BYTES + 1) + b"\n"  # SciPy can crash on a last line that has no end.
    if len(content) > MAX_TEXT_BYTES + 1:
        raise ContentError(f"the file exceeds the limit of {MAX_TEXT_BYTES >> 20} MB for text: save it as .npz")
    *shape, entry_count = mminfo(io.BytesIO(content))[:3]
    check_declared_size((max(*shape, entry_count), 2), np.dtype(float))
    # SciPy ignores the rest of a line after a stray character, and would read 1,5 as 1.
    if stray := content[content.find(b"\n", content.rfind(b"%")) :].translate(None, b"0123456789+-.eE \t\r\n"):
        raise ContentError(f"expected decimal numbers in the Matrix Market entries, got {stray[:1]!r}")
    matrix = mmread(io.BytesIO(content), spmatrix=False)
    return matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
