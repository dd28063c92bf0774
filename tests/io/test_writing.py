import h5py
import numpy as np
import pytest
import scipy.io

from ampkit.io import read_array, write_arrays
from ampkit.io.chunked import ChunkedArray
from ampkit.io.records import read_fields

TABLE = np.array([[1.5, -2.0, 3e-3], [4.25, 5.0, 6.0]])
each_suffix = pytest.mark.parametrize("suffix", [".npz", ".mat", ".h5"])


@each_suffix
def test_write_arrays_round_trip(suffix, tmp_path):
    chunks = ChunkedArray((4, 3), np.dtype(complex), lambda: [TABLE * 1j, TABLE])
    write_arrays(path := tmp_path / f"data{suffix}", {"A": TABLE, "y": chunks, "note": "größer", "count": 3})
    expected = np.vstack([TABLE * 1j, TABLE])
    np.testing.assert_array_equal(read_array(f"{path}:a"), TABLE)
    np.testing.assert_array_equal(read_array(f"{path}:y"), expected)
    assert [values.tolist() for values in read_fields(path, "note", "count").values()] == [["größer"], [3]]
    library_reader = {".npz": np.load, ".mat": scipy.io.loadmat, ".h5": h5py.File}[suffix]
    np.testing.assert_array_equal(library_reader(path)["y"], expected)
    with pytest.raises(ValueError, match=r"several arrays \(A, "):
        read_array(path)


@each_suffix
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_write_arrays_keeps_previous_file_on_failure(suffix, failure, tmp_path):
    def iterate_chunks():
        yield TABLE
        raise failure

    write_arrays(path := tmp_path / f"out{suffix}", {"mean": TABLE})
    with pytest.raises(type(failure)):
        write_arrays(path, {"mean": ChunkedArray((4, 3), TABLE.dtype, iterate_chunks)})
    np.testing.assert_array_equal(read_array(path), TABLE)
    assert list(tmp_path.iterdir()) == [path]


@each_suffix
@pytest.mark.parametrize(
    ("shape", "dtype", "chunk"), [((2, 3), float, TABLE * 1j), ((1,), "U3", np.array(["long"])), ((4, 3), float, TABLE)]
)
def test_write_arrays_rejects_lossy_chunks(suffix, shape, dtype, chunk, tmp_path):
    with pytest.raises(ValueError, match=r"cannot store|fill shape"):
        write_arrays(tmp_path / f"out{suffix}", {"x": ChunkedArray(shape, np.dtype(dtype), lambda: [chunk])})
