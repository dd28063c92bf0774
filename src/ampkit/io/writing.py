"""Writing named arrays atomically and with checksums, a chunk of rows at a time."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ampkit.backend.types import PathName, Shape
from ampkit.io import matlab
from ampkit.io.atomic import atomic_write, check_writable
from ampkit.io.chunked import ChunkedArray, as_chunked_array
from ampkit.io.reading import get_suffix, is_image_source

if TYPE_CHECKING:
    import h5py

ARRAY_SUFFIXES = (".npz", ".mat", ".h5", ".hdf5")
_MAX_MATLAB_BYTES = (1 << 31) - (1 << 20)
_MAX_COMPACT_BYTES = 1 << 15
# Trades the cost of reading one row against the size of the chunk index.
_HDF5_CHUNK_BYTES = 1 << 18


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


class _DeferredErrorFile(io.FileIO):
    """A file that keeps a write error for later: HDF5 crashes if it cannot flush a file that it is closing."""

    error: OSError | None = None

    def _attempt(self, operation: Callable[[Any], int], argument: Any, default: int) -> int:
        try:
            return operation(argument) if self.error is None else default
        except OSError as error:
            self.error = error
            return default

    def write(self, data: Any) -> int:
        remainder = memoryview(data).cast("B")
        while remainder:
            remainder = remainder[self._attempt(super().write, remainder, len(remainder)) :]
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        return self._attempt(super().truncate, size, size or 0)

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error


def _write_hdf5(path: Path, arrays: dict[str, ChunkedArray]) -> None:
    import h5py

    with _DeferredErrorFile(path, "w+") as raw:
        try:
            with h5py.File(raw, "w", libver=("v110", "v110")) as file:  # This version checksums all its metadata.
                for name, array in arrays.items():
                    _write_dataset(file, name, array, raw.raise_error)
        finally:
            raw.raise_error()


def _write_dataset(file: h5py.File, name: str, array: ChunkedArray, check_written: Callable[[], None]) -> None:
    if array.dtype.kind == "U":
        encoded = array.map_values(lambda chunk: np.asarray(np.strings.encode(chunk)))
        byte_count = max((chunk.itemsize for chunk in encoded.read()), default=1)
        array = ChunkedArray(array.shape, np.dtype(f"S{byte_count}"), encoded.read)
    dataset = _create_dataset(file, name, array.shape, array.dtype)
    start = 0
    for chunk in array.iterate_chunks():
        if not array.shape:
            dataset[()] = chunk
            continue
        leading_shape = array.shape[: len(array.shape) - chunk.ndim + 1]
        offset = start // max(1, prod(chunk.shape[1:]))
        start += chunk.size
        while chunk.size:  # One hyperslab for each run of rows along the last leading axis.
            *index, first = map(int, np.unravel_index(offset, leading_shape))
            count = min(len(chunk), leading_shape[-1] - first)
            dataset[*index, first : first + count] = chunk[:count]
            check_written()
            chunk = chunk[count:]
            offset += count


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
    stored_type = h5py.h5t.py_create(dtype, logical=True)
    space = h5py.h5s.create(h5py.h5s.SCALAR)
    return h5py.Dataset(
        h5py.h5d.create(file.require_group(parent or "/").id, leaf.encode(), stored_type, space, properties)
    )


def _compute_chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """Return a C-contiguous block of at most `_HDF5_CHUNK_BYTES` that divides `shape` almost evenly."""
    lengths = list[int]()
    capacity = max(1, _HDF5_CHUNK_BYTES // itemsize)
    for length in reversed(shape):
        lengths.insert(0, -(-length // -(-length // capacity)))
        capacity //= lengths[0]
    return tuple(lengths)


def _write_mat(path: Path, arrays: dict[str, ChunkedArray]) -> None:
    from scipy.io import savemat

    with path.open("wb") as file:
        savemat(file, {})
        for name, array in arrays.items():
            values = array.to_array()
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
