"""Writing named arrays atomically and with checksums, a chunk of rows at a time."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ampkit.backend.types import Array, PathName, Shape
from ampkit.io import matlab
from ampkit.io.atomic import atomic_write, check_writable
from ampkit.io.reading import get_suffix, is_image_source

if TYPE_CHECKING:
    import h5py

ARRAY_SUFFIXES = (".npz", ".mat", ".h5", ".hdf5")
_MAX_MATLAB_BYTES = (1 << 31) - (1 << 20)
_MAX_COMPACT_BYTES = 1 << 15
# Trades the cost of reading one row against the size of the chunk index.
_HDF5_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class ChunkedArray:
    """An array that need not fit in memory. Each call of `read` yields its chunks in order along the first axis."""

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


def as_chunked_array(value: Any) -> ChunkedArray:
    """Return `value` if it is a `ChunkedArray`, and otherwise its array as one chunk."""
    if isinstance(value, ChunkedArray):
        return value
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"expected an array of numbers or text, got {type(value).__name__}")
    return ChunkedArray(array.shape, array.dtype, lambda: [array])


def check_output(path: PathName, suffixes: tuple[str, ...], inputs: Iterable[PathName] = (), largest: int = 0) -> None:
    """Check before any work that an output can be written.

    Args:
        path: The output file.
        suffixes: The allowed suffixes.
        inputs: The files and directories that the job reads.
        largest: The size in bytes of the largest array to store.

    Raises:
        ValueError: If `path` has another suffix, would replace or join an input, or cannot hold `largest` bytes.
        OSError: If `path` is not writable.
    """
    target = Path(path)
    if get_suffix(target) not in suffixes:
        raise ValueError(f"cannot write {path}: its name must end in {', '.join(suffixes)}")
    for source in map(Path, inputs):
        if not (source.exists() and target.parent.is_dir()):
            continue
        if target.exists() and target.samefile(source):
            raise ValueError(f"cannot write {path}: it is an input of this command")
        if source.is_dir() and target.parent.samefile(source) and is_image_source(target):
            raise ValueError(f"cannot write {path}: its directory of images is an input of this command")
    if get_suffix(target) == ".mat" and largest > _MAX_MATLAB_BYTES:
        raise ValueError(f"cannot write {path}: a .mat variable holds at most 2 GB, so use .h5 or .npz")
    check_writable(target)


def _write_npz(path: Path, arrays: dict[str, ChunkedArray]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                for chunk in array.iterate_chunks():
                    file.write(np.ravel(chunk).view(np.uint8).data)


def _write_hdf5(path: Path, arrays: dict[str, ChunkedArray]) -> None:
    import h5py

    # A Python file turns a full disk into an ordinary OSError. From version 1.10, HDF5 checksums all its metadata.
    with path.open("w+b") as raw, h5py.File(raw, "w", libver=("v110", "v110")) as file:
        for name, array in arrays.items():
            is_text = array.dtype.kind == "U"
            encode: Any = np.strings.encode if is_text else np.asarray
            dtype = array.dtype
            if is_text:
                dtype = np.dtype(f"S{max((encode(chunk).itemsize for chunk in array.iterate_chunks()), default=1)}")
            dataset, start = _create_dataset(file, name, array.shape, dtype), 0
            for chunk in array.iterate_chunks():
                dataset[slice(start, start := start + len(chunk)) if array.shape else ()] = encode(chunk).astype(
                    dtype, copy=False
                )


def _create_dataset(file: h5py.File, name: str, shape: Shape, dtype: np.dtype[Any]) -> h5py.Dataset:
    """Create a dataset whose values have a checksum."""
    import h5py

    if shape or dtype.itemsize > _MAX_COMPACT_BYTES:
        options = (
            {"chunks": _compute_chunk_shape(shape, dtype.itemsize), "fletcher32": True} if shape and all(shape) else {}
        )
        return file.create_dataset(name, shape, dtype, **options)
    # A scalar cannot be chunked, but a compact one lies in the object header, which has a checksum.
    parent, _, leaf = name.rpartition("/")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    properties.set_obj_track_times(False)
    stored_type, space = h5py.h5t.py_create(dtype, logical=True), h5py.h5s.create(h5py.h5s.SCALAR)
    return h5py.Dataset(
        h5py.h5d.create(file.require_group(parent or "/").id, leaf.encode(), stored_type, space, properties)
    )


def _compute_chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """Return a C-contiguous block of at most `_HDF5_CHUNK_BYTES` that divides `shape` almost evenly."""
    lengths, capacity = list[int](), max(1, _HDF5_CHUNK_BYTES // itemsize)
    for length in reversed(shape):
        lengths.insert(0, -(-length // -(-length // capacity)))
        capacity //= lengths[0]
    return tuple(lengths)


def _write_mat(path: Path, arrays: dict[str, ChunkedArray]) -> None:
    from scipy.io import savemat

    with path.open("wb") as file:
        savemat(file, {})
        for name, array in arrays.items():
            values = np.concatenate(list(array.iterate_chunks())) if array.shape else next(array.iterate_chunks())
            # A list of strings becomes a cell array, as a character matrix would pad them with spaces.
            is_cell = array.dtype.kind == "U" and array.shape
            savemat(buffer := io.BytesIO(), {name: values.astype(object) if is_cell else values}, oned_as="column")
            # Only a compressed element has a checksum. Level 0 adds it without the time to compress.
            data = zlib.compress(buffer.getbuffer()[matlab.HEADER_SIZE :], level=0)
            file.writelines([struct.pack("=II", matlab.MI_COMPRESSED, len(data)), data])


def write_arrays(path: PathName, arrays: Mapping[str, Any]) -> None:
    """Write named arrays with checksums. A failure leaves an earlier file intact, and a success keeps its mode.

    Args:
        path: A .npz, .mat, .h5 or .hdf5 file.
        arrays: Dense arrays, numbers or strings by name.

    Raises:
        ValueError: If `path` has another suffix, or its format cannot hold a name or an array.
        TypeError: If a value is none of those.
        OSError: If `path` is not writable.
    """
    chunked = {name: as_chunked_array(value) for name, value in arrays.items()}
    check_output(path, ARRAY_SUFFIXES, largest=max((array.nbytes for array in chunked.values()), default=0))
    if get_suffix(path) == ".mat" and (name := next((name for name in chunked if name.startswith("_")), None)):
        raise ValueError(f"cannot write {path}: a MATLAB variable's name must not start with '_', got {name!r}")
    with atomic_write(path) as temporary:
        {".npz": _write_npz, ".mat": _write_mat}.get(get_suffix(path), _write_hdf5)(temporary, chunked)
