import csv

import nibabel
import numpy as np
import pytest
from PIL import Image

from ampkit.io import read_array
from ampkit.io.estimates import check_estimate_output, label_signals, write_estimates

RAMP = np.linspace(0, 1, 48).reshape(1, 6, 8)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (200, 0), (2, -1), (1e-200, 0), (1e-4, 0.5), (0, 7), (1e60, 0)])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_write_estimates_keeps_image_values(scale, offset, suffix, tmp_path):
    mean = scale * RAMP + offset
    write_estimates(path := tmp_path / f"out{suffix}", mean, 0 * mean)
    np.testing.assert_allclose(read_array(path), mean[0], atol=scale / 65535)
    if scale and suffix == ".png":
        np.testing.assert_allclose(np.asarray(Image.open(path)) / 65535, RAMP[0], atol=1e-4)


def test_write_estimates_counts_clipped_overshoot(tmp_path):
    mean = 1.01 * RAMP
    report = write_estimates(tmp_path / "out.png", mean, 0 * mean + 1e-4)
    assert (report["value_range"], report["png_clipped_values"]) == ((0, 1), 1)
    with pytest.raises(ValueError, match="NaN"):
        write_estimates(tmp_path / "out.png", mean * np.nan, mean)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_write_estimates_keeps_phase(suffix, tmp_path):
    mean = np.concatenate([RAMP * np.exp(6j * RAMP)] * 2)
    files = write_estimates(tmp_path / f"out{suffix}", mean, 0 * mean.real)["files"]
    assert [file.stem for file in files] == ["out-0", "out-0-phase", "out-1", "out-1-phase"]
    np.testing.assert_allclose(read_array(files[2]) * np.exp(1j * read_array(files[3])), mean[1], atol=1e-4)


@pytest.mark.parametrize("suffix", [".cfl", ".nii", ".nii.gz"])
def test_write_estimates_writes_volume(suffix, tmp_path, rng):
    mean, variance = rng.standard_normal((3, 4, 5)) * (1 + 2j), rng.random((3, 4, 5))
    write_estimates(tmp_path / f"out{suffix}", mean, variance)
    for name, expected in [("out", mean), ("out-std", variance**0.5)]:
        path = tmp_path / f"{name}{suffix}"
        if suffix == ".cfl":
            assert path.with_suffix(".hdr").read_text() == "# Dimensions\n4 5 3\n"
            stored = np.fromfile(path, np.complex64).reshape((4, 5, 3), order="F")
        else:
            stored = np.asarray(nibabel.load(path).dataobj)
        np.testing.assert_allclose(stored, expected.transpose(1, 2, 0), rtol=1e-6)
        np.testing.assert_array_equal(read_array(path), stored)


def test_write_estimates_rejects_cfl_overflow(tmp_path):
    with pytest.raises(ValueError, match="single precision"):
        write_estimates(tmp_path / "out.cfl", 1e60 * RAMP, RAMP)
    assert not list(tmp_path.iterdir())


def test_write_estimates_keeps_csv_names_as_text(tmp_path):
    names, mean = ["=1+1", "007", "größe", "a;=b", "-x"], np.array([[0.1, -2.5, 1e-200, 4, 5]])
    options = {"status": np.array(["converged"]), "signal_names": ["@y"], "entry_names": names}
    write_estimates(path := tmp_path / "out.csv", mean, 0 * mean + 4, **options)
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert rows[0] == {"signal": "'@y", "entry": "'=1+1", "mean": "0.1", "std": "2.0", "status": "converged"}
    assert [row["entry"] for row in rows[1:]] == ["'007", "größe", "a;'=b", "'-x"]
    np.testing.assert_array_equal(read_array(f"{path}:mean"), mean[0])


def test_write_estimates_splits_complex_csv(tmp_path):
    write_estimates(path := tmp_path / "out.csv", np.array([[1 + 2j], [3 - 4j]]), np.ones((2, 1)))
    assert [read_array(f"{path}:mean_{part}").tolist() for part in ("real", "imag")] == [[1, 3], [2, -4]]


@pytest.mark.parametrize(("output", "source"), [("a.png", "a-1.png"), ("a.cfl", "a-std.cfl")])
def test_check_estimate_output_protects_inputs(output, source, tmp_path):
    (tmp_path / source).touch()
    with pytest.raises(ValueError, match="is an input"):
        check_estimate_output(tmp_path / output, label_signals(output, 2, (4, 4))[1], False, [tmp_path / source])
