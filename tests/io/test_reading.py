import gzip
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.io
from scipy import sparse

from ampkit.io import entries, hdf5, read_array, write_arrays
from ampkit.io.errors import FileError
from ampkit.io.orientation import read_measurements
from ampkit.io.reading import list_arrays

TABLE = np.array([[1.5, -2.0, 3e-3], [4.25, 5.0, 6.0]])


def make_npy_header(shape):
    text = repr({"descr": "<f8", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("y.csv", b"", "empty"),
        ("y.npy", make_npy_header((100,)) + bytes(8), "truncated"),
        ("y.npy", make_npy_header((10**7, 10**7)), "exceeds the limit"),
        ("y-idx3-ubyte", struct.pack(">HBB3I", 0, 8, 3, 10**9, 28, 28), "exceeds the limit"),
        ("y-idx3-ubyte", struct.pack(">HBB3I", 0, 8, 3, 2, 28, 28), "truncated"),
        ("y.mtx", b"%%MatrixMarket matrix coordinate real general\n9999999999 9 1\n1 1 1\n", "exceeds the limit"),
        ("y.mtx", b"%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 1,5", "got b','"),
        ("y.cfl", bytes(8), "y.hdr.* is missing"),
        ("y.docx", b"x", "unsupported file type"),
        *[
            (f"y.{suffix}", b"no such format here " * 20, "damaged or of another type")
            for suffix in ("npy", "npz", "mat", "h5", "png", "tif", "xlsx", "mtx", "nii")
        ],
    ],
)
def test_read_array_names_file_and_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=f"{name}: .*{message}") as caught:
        read_array(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_read_array_rejects_pickles(tmp_path):
    np.save(tmp_path / "y.npy", np.array([{}]))
    np.savez(tmp_path / "y.npz", y=np.array([{}]))
    for name in ("y.npy", "y.npz"):
        with pytest.raises(ValueError, match="pickled"):
            read_array(tmp_path / name)


def test_read_array_scales_idx_images(tmp_path):
    (path := tmp_path / "x-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">HBB3I2B", 0, 8, 3, 1, 1, 2, 0, 255)))
    assert read_array(path).tolist() == [[[0, 1]]]


def test_read_array_reads_sparse_matrices(tmp_path):
    matrix = sparse.csc_array(TABLE * (TABLE > 1))
    sparse.save_npz(tmp_path / "a.npz", matrix)
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    scipy.io.savemat(tmp_path / "a.mat", {"S": matrix})
    (tmp_path / "b.mtx").write_text((tmp_path / "a.mtx").read_text().rstrip() + " ")
    for name in ("a.npz", "a.mtx", "b.mtx", "a.mat"):
        np.testing.assert_array_equal(read_array(tmp_path / name).toarray(), matrix.toarray())


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
def test_read_array_inverts_savemat(options, tmp_path, rng):
    arrays = {dtype: (rng.random((3, 5)) * 99).astype(dtype) for dtype in ("f8", "f4", "i2", "u1")}
    arrays["c16"] = TABLE + 1j * TABLE[::-1]
    scipy.io.savemat(tmp_path / "a.mat", arrays, **options)
    for name, expected in arrays.items():
        np.testing.assert_array_equal(read_array(f"{tmp_path}/a.mat:{name}"), expected, strict=True)


def test_read_array_selects_in_matlab_structs_and_cells(tmp_path):
    cells = np.array([["text", TABLE], [2 * TABLE, {"y": 3 * TABLE}]], object)
    scans = np.array([(TABLE,), (4 * TABLE,)], [("y", object)])
    instance = scipy.io.matlab.MatlabObject(scans, "Sensor")
    content = {
        "run": {"operator": "none", "detector": {"y": TABLE}},
        "cells": cells,
        "scans": scans,
        "sensor": instance,
    }
    scipy.io.savemat(path := tmp_path / "a.mat", content)
    for name, factor in [("run.detector.y", 1), ("cells{2}", 2), ("cells/4/y", 3), ("scans(2).y", 4)]:
        np.testing.assert_array_equal(read_array(f"{path}:{name}"), factor * TABLE)
    listing = list_arrays(path)
    assert listing["run/operator"].tolist() == ["none"]
    assert "MATLAB object" in str(listing["sensor"])
    scipy.io.savemat(path, {"title": "none", "sensor": instance, "y": TABLE})
    np.testing.assert_array_equal(read_array(path), TABLE)


def test_read_array_reads_matlab_7_3(tmp_path):
    matrix = sparse.csc_array(TABLE * (TABLE > 1))
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["Z"] = np.rec.fromarrays([TABLE.T, 2 * TABLE.T], names="real,imag")
        file["S/data"], file["S/ir"], file["S/jc"] = matrix.data, matrix.indices.astype("u8"), matrix.indptr
        file["S"].attrs["MATLAB_sparse"] = np.uint64(2)
        file["#refs#/a"], file["label"] = TABLE.T, np.zeros(6, "u4")
        file["C"] = np.array([[file["#refs#/a"].ref]], h5py.ref_dtype)
        for name, kind in {"Z": "double", "S": "double", "#refs#/a": "double", "C": "cell", "label": "string"}.items():
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
    np.testing.assert_array_equal(read_array(f"{path}:Z"), TABLE * (1 + 2j))
    np.testing.assert_array_equal(read_array(f"{path}:S").toarray(), matrix.toarray())
    np.testing.assert_array_equal(read_array(f"{path}:C{{1}}"), TABLE)
    assert isinstance(list_arrays(path)["label"], FileError)


def test_read_array_follows_hdf5_links(tmp_path):
    with h5py.File(tmp_path / "frames.h5", "w") as file:
        file["frames"], file["alias"], file["title"] = TABLE, h5py.SoftLink("/frames"), "one array, two names"
    with h5py.File(path := tmp_path / "a.nxs", "w") as file:
        file["instrument/data"] = 2 * TABLE
        file["entry/hard"], file["entry/cycle"] = file["instrument/data"], file["/"]
        file["entry/soft"] = h5py.SoftLink("/instrument/data")
        file["entry/external"] = h5py.ExternalLink("frames.h5", "/frames")
        file["entry/broken"] = h5py.ExternalLink("missing.h5", "/frames")
    for name, factor in [("hard", 2), ("soft", 2), ("external", 1)]:
        np.testing.assert_array_equal(read_array(f"{path}:/entry/{name}"), factor * TABLE)
    assert "missing.h5" in str(list_arrays(path)["entry/broken"])
    np.testing.assert_array_equal(read_array(tmp_path / "frames.h5"), TABLE)


@pytest.mark.parametrize("layout", ["contiguous", "chunked", "one row", "virtual"])
def test_read_array_rejects_unstored_dataset(layout, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        if layout == "virtual":
            mapping = h5py.VirtualLayout((10**9, 20), "f4")
            mapping[:] = h5py.VirtualSource("absent.h5", "y", (10**9, 20))
            file.create_virtual_dataset("y", mapping)
        else:
            dataset = file.create_dataset("y", (10**9, 20), "f4", chunks=None if layout == "contiguous" else (99, 20))
        if layout == "one row":
            dataset[0] = 1
    with pytest.raises(ValueError, match=r"stores (none|only)|absent\.h5.* is missing"):
        read_measurements(path, 20)


def test_list_arrays_survives_damaged_hdf5_heap(tmp_path, monkeypatch):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["y"], file["title"] = TABLE, "hello"
    content = bytearray(path.read_bytes())
    start = content.index(b"GCOL") + 16
    content[start : start + 64] = bytes(64)  # HDF5 never advances past a free-space object of size zero.
    path.write_bytes(content)
    monkeypatch.setattr(hdf5, "HEAP_TIMEOUT", 0.2)
    listing = list_arrays(path)
    assert "damaged" in str(listing["title"])
    np.testing.assert_array_equal(listing["y"], TABLE)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("layout", ["C.npy", "F.npy", "C.npz", "F.npz", "C.h5"])
def test_read_measurements_accepts_either_orientation(is_streamed, layout, tmp_path, monkeypatch, rng):
    if is_streamed:
        monkeypatch.setattr(entries, "MIN_STREAMED_BYTES", 0)

    def save_array(array):
        array, path = np.asarray(array, order=layout[0]), tmp_path / f"{rng.integers(1 << 30)}{layout}"
        {".npy": np.save, ".npz": np.savez}.get(path.suffix, lambda path, y: write_arrays(path, {"y": y}))(path, array)
        return path

    y = rng.standard_normal((7, 5))
    for array in (y, y.T):
        rows = read_measurements(save_array(array), 5).rows
        assert isinstance(rows, np.ndarray) != is_streamed
        for index in (slice(2, 6), slice(5, 99), slice(None, None, 2), np.array([4, 1, 4]), 3, -1):
            np.testing.assert_array_equal(rows[index], y[index], strict=True)
    assert read_measurements(save_array(y[:1].T), 5).single
    np.testing.assert_array_equal(read_measurements(save_array(y[:5]), 5, "columns").rows[:], y[:5].T)
    with pytest.raises(ValueError, match="--signals rows or --signals columns"):
        read_measurements(save_array(y[:5]), 5)


def test_read_array_imports_no_heavy_library(tmp_path):
    (tmp_path / "y.csv").write_text("1.5\n2.5\n")
    program = "import sys, ampkit.io; ampkit.io.read_array('y.csv'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()
    assert not {"pandas", "h5py", "scipy", "numba", "PIL", "nibabel", "ampkit.operators"} & set(modules)


def test_read_array_closes_hdf5_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"], file["y"], file["broken"] = TABLE, TABLE, h5py.SoftLink("/missing")
    results = list_arrays(path), read_array(f"{path}:x")
    with pytest.raises(ValueError, match="several") as caught:
        read_array(path)
    with h5py.File(path, "w"):  # This fails while any handle is open, even one that only `caught` refers to.
        assert results and caught.value
