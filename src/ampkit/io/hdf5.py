"""HDF5 files, including NeXus and MATLAB 7.3."""

import json
import subprocess
import sys
import zlib
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401  # Registers the compression filters of X-ray detectors.
import numpy as np

from ampkit.backend.types import Array
from ampkit.io.entries import (
    MIN_STREAMED_BYTES,
    Entries,
    Entry,
    FileArray,
    check_declared_size,
    check_entry_count,
    make_unreadable_entry,
)
from ampkit.io.errors import ContentError
from ampkit.io.lazy import LazyArray, Selection

_MATLAB_CLASSES = {"double", "single", "logical", "char", "struct", "cell"}
_MATLAB_CLASSES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_SIZE_PRESERVING_FILTERS = (h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32)
# Seconds for one small read: trades the delay before a damaged file is refused against tolerance of a slow disk.
HEAP_TIMEOUT = 5.0
_HEAP_READER = """
import faulthandler, json, sys, h5py, numpy
path, requests, timeout = sys.argv[1:]
file, replies = h5py.File(path), []
for name, attribute in json.loads(requests):
    item, strings = file[name], []
    for start in range(0, len(item) if not attribute and item.shape else 1, 64):
        faulthandler.dump_traceback_later(float(timeout), exit=True)
        values = item.attrs[attribute] if attribute else item[start : start + 64] if item.shape else item[()]
        if attribute or not item.dtype.names:
            strings += numpy.array(values, object).ravel().tolist()
    replies.append(strings)
print(json.dumps(replies, default=lambda value: value.decode(errors="replace")))
"""


def read_heap(file: h5py.File, requests: Sequence[tuple[str, str]]) -> list[list[str]]:
    """Read variable-length values, and return the strings among them for each (name, attribute or "") of `requests`.

    HDF5 keeps such values in a heap that has no checksum, and its parser loops forever on some damage. A loop in C
    cannot be interrupted, so a subprocess does the reading. Numeric arrays never use the heap.
    """
    command = [sys.executable, "-P", "-c", _HEAP_READER, file.filename, json.dumps(requests), str(HEAP_TIMEOUT)]
    process = subprocess.run(command, capture_output=True)
    if process.returncode:
        names = ", ".join(" ".join(request).strip() for request in requests)
        raise ContentError(f"the file is damaged: cannot read the variable-length values of {names}")
    return list(json.loads(process.stdout))


def read_text_attributes(file: h5py.File, requests: Sequence[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Return the text of each (name, attribute) of `requests` that exists. Colons join an array of strings."""
    present = [(name, attribute) for name, attribute in requests if name in file and attribute in file[name].attrs]
    on_heap = [(name, attribute) for name, attribute in present if file[name].attrs.get_id(attribute).dtype.hasobject]
    values = dict(zip(on_heap, read_heap(file, on_heap), strict=True)) if on_heap else {}
    for name, attribute in set(present) - set(on_heap):
        stored = np.ravel(file[name].attrs[attribute])
        values[name, attribute] = (
            np.strings.decode(stored, errors="replace") if stored.dtype.kind == "S" else stored
        ).tolist()
    return {request: ":".join(map(str, strings)) for request, strings in values.items()}


def _read_matlab_class(item: h5py.HLObject) -> str:
    request = (item.name, "MATLAB_class")
    return read_text_attributes(item.file, [request])[request] if "MATLAB_class" in item.attrs else ""


def _check_chunk_sizes(dataset: h5py.Dataset) -> None:
    """HDF5 trusts a chunk to decode to its declared size, and reads out of bounds if damage makes it smaller."""
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    compressor_mask = sum(1 << index for index, code in enumerate(filters) if code not in _SIZE_PRESERVING_FILTERS)
    chunk_bytes = prod(dataset.chunks) * dataset.id.get_type().get_size()

    def is_too_small(chunk: h5py.h5d.StoreInfo) -> bool | None:
        is_compressed = compressor_mask & ~chunk.filter_mask
        return (
            chunk.size <= 4 * (h5py.h5z.FILTER_FLETCHER32 in filters)
            or (not is_compressed and chunk.size < chunk_bytes)
            or None
        )

    is_damaged = dataset.id.chunk_iter(is_too_small)
    if compressor_mask.bit_count() == 1 and dataset.compression in ("gzip", "lzf") and not is_damaged:
        skipped_mask, data = dataset.id.read_direct_chunk(dataset.id.get_chunk_info(0).chunk_offset)
        if dataset.compression == "lzf":  # Its parameters record the decoded size.
            is_damaged = properties.get_filter_by_id(h5py.h5z.FILTER_LZF)[1][2:3] not in ((), (chunk_bytes,))
        elif not skipped_mask:
            is_damaged = len(zlib.decompressobj().decompress(data, chunk_bytes)) < chunk_bytes
    if is_damaged:
        raise ContentError(f"the file is damaged: a chunk of {dataset.name} is smaller than it declares")


def check_storage(dataset: h5py.Dataset) -> None:
    """Raise `ContentError` if `dataset` declares values that were never written, which HDF5 would return as zeros."""
    if dataset.is_virtual:
        directory = Path(dataset.file.filename).parent
        for source in dataset.virtual_sources():
            if source.file_name != "." and not (directory / source.file_name).is_file():
                raise ContentError(f"the source file {source.file_name} of the dataset {dataset.name} is missing")
        stored_fraction = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources()) / dataset.size
    elif dataset.chunks:
        chunk_count = prod(-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        stored_fraction = dataset.id.get_num_chunks() / chunk_count
    else:
        stored_fraction = float(dataset.id.get_storage_size() > 0)
    # A small array may omit chunks of zeros on purpose, and costs nothing to read.
    if stored_fraction == 0 or (stored_fraction < 0.5 and dataset.nbytes > MIN_STREAMED_BYTES):
        raise ContentError(
            f"the dataset {dataset.name} declares shape {dataset.shape}, "
            f"but stores {f'only {stored_fraction:.1%}' if stored_fraction else 'none'} of its values"
        )
    if dataset.chunks and not dataset.dtype.hasobject:
        _check_chunk_sizes(dataset)


def _join_complex(values: Array) -> Array:
    return values["real"] + 1j * values["imag"] if values.dtype.names else values


def _read_dataset(dataset: h5py.Dataset, matlab_class: str, lazy: bool) -> FileArray:
    if not dataset.size or (matlab_class and "MATLAB_empty" in dataset.attrs):
        return np.empty(0)
    check_storage(dataset)
    if h5py.check_string_dtype(dataset.dtype):
        check_declared_size(dataset.shape, np.dtype(f"S{dataset.dtype.itemsize}"))
        if dataset.dtype.hasobject:
            return np.array(read_heap(dataset.file, [(dataset.name, "")])[0], str).reshape(dataset.shape)
        return np.array(dataset.asstr("utf-8", "replace")[()], str).reshape(dataset.shape)
    if dataset.dtype.hasobject:
        raise ContentError(f"expected numbers in {dataset.name}, got references or variable-length values")

    def read_axis(axis: int, selection: Selection) -> Array:
        return _join_complex(dataset[(*(slice(None),) * axis, selection)])

    array: Array | LazyArray
    if check_declared_size(dataset.shape, dataset.dtype, lazy):
        dtype = _join_complex(np.empty(0, dataset.dtype)).dtype
        array = LazyArray(dataset.file.filename, read_axis, dataset.shape, dtype)
    else:
        array = _join_complex(np.asarray(dataset[()]))
    if matlab_class:  # MATLAB stores its axes in reverse.
        array = array.transpose(tuple(range(array.ndim))[::-1])
    return np.array(["".join(map(chr, row)) for row in array[:]]) if matlab_class == "char" else array


def _read_matlab_sparse(group: h5py.Group, lazy: bool) -> FileArray:
    from scipy.sparse import csc_array

    values, rows, starts = (
        _read_dataset(group[name], "", False) if name in group else np.empty(0, int) for name in ("data", "ir", "jc")
    )
    matrix = csc_array((values, rows, starts), shape=(int(group.attrs["MATLAB_sparse"]), len(starts) - 1))
    matrix.check_format()
    return matrix


def _add_entries(entries: Entries, name: str, item: h5py.HLObject, ancestors: tuple[h5py.HLObject, ...]) -> None:
    check_entry_count(entries)
    if item in ancestors:  # A link cycle.
        return
    matlab_class = _read_matlab_class(item)
    ancestors = (*ancestors, item)
    if matlab_class and matlab_class not in _MATLAB_CLASSES:
        entries[name] = make_unreadable_entry(f"{name} is a MATLAB {matlab_class} object, not an array")
    elif "MATLAB_sparse" in item.attrs:
        entries[name] = Entry(partial(_read_matlab_sparse, item))
    elif isinstance(item, h5py.Group):
        for key in item:
            child_name = f"{name}/{key}".lstrip("/")
            link = item.get(key, getlink=True)
            if key in ("#refs#", "#subsystem#"):  # MATLAB's internal storage.
                continue
            if isinstance(link, h5py.SoftLink | h5py.ExternalLink) and item.get(key) is None:
                target = f"{getattr(link, 'filename', '')}:{link.path}".lstrip(":")
                entries[child_name] = make_unreadable_entry(f"{child_name} links to {target}, which is missing")
            else:
                _add_entries(entries, child_name, item[key], ancestors)
    elif isinstance(item, h5py.Dataset) and item.size and h5py.check_ref_dtype(item.dtype) is h5py.Reference:
        check_declared_size(item.shape, np.dtype(float))
        check_storage(item)
        parent, _, field = name.rpartition("/")
        for number, reference in enumerate(np.ravel(item[()]), 1):  # A cell array, or one field of a struct array.
            child_name = f"{parent}/{number}/{field}" if parent and not matlab_class else f"{name}/{number}"
            if reference:
                _add_entries(entries, child_name, item.file[reference], ancestors)
    elif isinstance(item, h5py.Dataset):
        is_numeric = matlab_class != "char" and (item.dtype.kind in "biufc" or item.dtype.names == ("real", "imag"))
        entries[name] = Entry(partial(_read_dataset, item, matlab_class), is_numeric, item.id)


def list_hdf5_entries(path: Path) -> Entries:
    """List the datasets of an HDF5 file under each of their names, following soft and external links."""
    entries: Entries = {}
    _add_entries(entries, "", h5py.File(path, "r")["/"], ())
    return entries
