"""Seeded damage to files. A read gives our own one-line error, or else the right values if we wrote the file."""

import gzip
import struct
import tracemalloc
import zlib
from contextlib import suppress

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile

from ampkit.io import read_array, write_arrays
from ampkit.io.errors import FileError
from ampkit.io.reading import list_arrays
from ampkit.io.tensors import read_tensors, write_tensors

ARRAYS = {"y": np.arange(12.0).reshape(3, 4), "noise_var": np.array(0.5), "operator": np.array("dct")}


def flip_bits(path, count):
    """Yield after each single flip, mostly outside the padding."""
    content, rng = path.read_bytes(), np.random.default_rng(0)
    indices = np.flatnonzero(np.convolve(np.frombuffer(content, np.uint8), np.ones(4), "same"))
    for index in rng.choice(indices, count):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1 << rng.integers(8)]) + content[index + 1 :])
        yield


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".h5"])
def test_write_arrays_checksums_every_value(suffix, tmp_path):
    write_arrays(path := tmp_path / f"a{suffix}", ARRAYS)
    refusal_count = 0
    for _ in flip_bits(path, 300):
        try:
            listing = list_arrays(path)
        except FileError:
            refusal_count += 1
            continue
        assert listing.keys() == ARRAYS.keys()
        for name, array in listing.items():
            assert isinstance(array, FileError) or np.array_equal(array.squeeze(), ARRAYS[name])
    assert refusal_count


def test_write_tensors_checksums_header_and_values(tmp_path):
    write_tensors(path := tmp_path / "a.safetensors", "prior", {"unit": 1.25}, {"y": ARRAYS["y"]})
    for _ in flip_bits(path, 400):
        with suppress(FileError):
            header, arrays = read_tensors(path, "prior")
            np.testing.assert_equal((header, arrays), ({"unit": 1.25}, {"y": ARRAYS["y"]}))


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("run/y", data=ARRAYS["y"], chunks=(2, 2), compression="gzip")
        file["link"], file["run"].attrs["units"] = h5py.SoftLink("/run/y"), "counts"


def write_cfl_header(path):
    path.with_suffix(".cfl").write_bytes(bytes(96))
    path.write_text("# Dimensions\n1 3 4 1\n")


WRITERS = {
    "a.mat": lambda path: scipy.io.savemat(path, {"run": ARRAYS, "S": scipy.sparse.eye_array(3), "z": 1j}),
    "a.h5": write_hdf5,
    "a.npy": lambda path: np.save(path, ARRAYS["y"]),
    "a.hdr": write_cfl_header,
    "a.tif": lambda path: tifffile.imwrite(path, np.ones((2, 5, 6), np.uint16), compression="lzw"),
    "a-idx.gz": lambda path: path.write_bytes(gzip.compress(struct.pack(">HBB2I6x", 0, 8, 2, 2, 3))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_list_arrays_raises_only_file_error(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    refusal_count = 0
    for _ in flip_bits(path, 200):
        try:
            list_arrays(path.with_suffix(".cfl") if name == "a.hdr" else path)
        except FileError as error:
            refusal_count += 1
            assert str(error).isprintable()
    assert refusal_count


def test_read_array_diagnoses_random_text(tmp_path):
    """The table parser names a cause of its own: no exception from a bug is merely wrapped."""
    tokens = [
        *["0", "1", "2", "1.5", "-2,25", "1e9", "y", "y", "Total", "NA", "2024-03-01", "2i", "#", '"', '"1"', "s"],
        *",,,,;;\t  |\n\n\n\n\n\r",
    ]
    rng, path = np.random.default_rng(0), tmp_path / "a.csv"
    for _ in range(600):
        path.write_text("".join(rng.choice(tokens, rng.integers(1, 25))))
        options = {"decimal": rng.choice([None, ".", ","]), "header": rng.choice([None, True, False])}
        try:
            assert read_array(f"{path}{rng.choice(['', ':y'])}", **options).dtype.kind in "fc"
        except FileError as error:
            assert error.__cause__ is None, path.read_text()


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a-idx.gz", "a.png"])
def test_read_array_refuses_declared_size_before_allocation(name, tmp_path):
    if name == "a.png":
        fields = b"IHDR" + struct.pack(">IIBBBBB", 8000, 8000, 8, 2, 0, 0, 0)
        content = b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + zlib.crc32(fields).to_bytes(4) + b"\0\0\0\2IDATxx"
    elif "idx" in name:
        content = struct.pack(">HBB3I", 0, 8, 3, 600, 600, 600)
    else:
        header = nibabel.Nifti1Header()
        header.set_data_shape((400, 400, 400))
        content = header.binaryblock + bytes(4)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="the file is truncated:"):
            read_array(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
