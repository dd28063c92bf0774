"""A result overlays its input, as each format's own library reads the two. The denoiser is the identity."""

import resource
import subprocess
import sys
from pathlib import Path

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.spatial.transform import Rotation

from ampkit.io import chunked, entries, images, read_array

pytestmark = pytest.mark.usefixtures("calls")


@pytest.fixture(params=range(8))
def rng(request, monkeypatch):
    """A generator for each seed. Odd seeds keep every array on disk."""
    if request.param % 2:
        monkeypatch.setattr(chunked, "MAX_TRANSPOSED_BYTES", 500)
        monkeypatch.setattr(entries, "MIN_STREAMED_BYTES", 0)
        monkeypatch.setattr(images, "MIN_STREAMED_STACK_BYTES", 0)
    return np.random.default_rng(request.param)


def draw_values(rng, stack_axis_count, dtype="u2", color_shape=()):
    shape = (*rng.integers(1, 5, stack_axis_count), *rng.integers(5, 9, 2), *color_shape)
    return rng.integers(0, 120, shape).astype(dtype)


def test_denoise_keeps_nifti_geometry(run_command, rng):
    values, suffix = draw_values(rng, rng.integers(4), "f4").T, rng.choice([".nii", ".nii.gz"])
    affine = nibabel.affines.from_matvec(Rotation.random(rng=rng).as_matrix() * rng.uniform(-3, 3, 3), rng.random(3))
    source = rng.choice([nibabel.Nifti1Image, nibabel.Nifti2Image])(values, affine, dtype=rng.choice(["i2", "f4"]))
    source.set_qform(affine + np.eye(4, k=3), "scanner")
    source.header.set_xyzt_units("mm", "msec")
    source.header["pixdim"][4] = 750
    nibabel.save(source, f"a{suffix}")
    source = nibabel.load(f"a{suffix}")
    run_command(f"denoise a{suffix} -o b{suffix}")
    for name, expected in [("b", source.get_fdata()), ("b-std", np.full(values.shape, 2))]:
        result = nibabel.load(name + suffix)
        np.testing.assert_allclose(result.get_fdata(), expected, atol=1e-4, strict=False)
        assert result.shape == source.shape
        for getter in ("get_sform", "get_qform"):
            np.testing.assert_equal(getattr(result, getter)(coded=True), getattr(source, getter)(coded=True))
        assert result.header.get_zooms() == source.header.get_zooms()
        assert result.header.get_xyzt_units() == ("mm", "msec")
    run_command(f"denoise a{suffix} -o b.h5")
    np.testing.assert_allclose(read_array("b.h5:mean"), source.get_fdata(), atol=1e-4)
    run_command("denoise b.h5 -o c.nii")
    np.testing.assert_allclose(nibabel.load("c.nii").affine, source.affine, atol=1e-5)


@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped", "color", "planar"])
def test_denoise_keeps_tiff_geometry(run_command, rng, kind):
    labels = [label for label in (rng.permutation([*"TZC"]) if kind == "ome" else "TZC") if rng.random() < 0.7]
    values, axes = draw_values(rng, len(labels), rng.choice(["u1", "u2", "f4"])), "".join(labels) + "YX"
    x, y, z, t = rng.integers(1, 40, 4) / 8
    options = {"resolution": (x, y), "photometric": "minisblack"}
    if kind == "imagej":
        options |= {"imagej": True, "metadata": {"axes": axes, "unit": "nm", "spacing": z, "finterval": t}}
    elif kind == "ome":
        sizes = {"PhysicalSizeX": x, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": y, "PhysicalSizeZ": z}
        options = {"ome": True, "photometric": "minisblack", "metadata": {"axes": axes, "TimeIncrement": t, **sizes}}
    elif kind == "shaped":
        options |= {"resolutionunit": "CENTIMETER", "extratags": [(274, "H", 1, int(rng.integers(1, 9)), False)]}
    else:
        values = draw_values(rng, len(labels), "u2", [rng.integers(3, 5)])
        values = np.moveaxis(values, -1, -3) if kind == "planar" else values
        options |= {"photometric": "rgb", "planarconfig": "separate" if kind == "planar" else "contig"}
    tifffile.imwrite("a.tif", values, **options)
    assert run_command("denoise a.tif -o b.tif")["files"] == ["b.tif"]
    with tifffile.TiffFile("a.tif") as source, tifffile.TiffFile("b.tif") as result:
        (expected,), (actual,) = source.series, result.series
        assert (actual.kind, actual.axes, actual.shape) == (expected.kind, expected.axes, expected.shape)
        assert actual.coord_units == expected.coord_units
        assert actual.coord_scales == pytest.approx(expected.coord_scales)
        assert actual.keyframe.tags.valueof(274, 1) == expected.keyframe.tags.valueof(274, 1)
        np.testing.assert_array_equal(actual.asarray(), expected.asarray())
    run_command("denoise a.tif -o b.npz")
    full_scale = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    np.testing.assert_allclose(np.load("b.npz")["mean"], np.asarray(read_array("a.tif")) * full_scale, atol=1e-3)


def test_denoise_keeps_bart_dimensions(run_command, rng):
    dimensions = np.ones(16, int)
    dimensions[rng.choice(3, rng.integers(2, 4), replace=False)] = 5
    dimensions[rng.choice([3, 5, 10, 13], rng.integers(3), replace=False)] = 2
    dimensions[:3] += (dimensions[:3] > 1) * np.arange(3)
    content = rng.random(2 * dimensions.prod(), np.float32).tobytes()
    Path("a.cfl").write_bytes(content)
    Path("a.hdr").write_text(f"# Dimensions\n{' '.join(map(str, dimensions))}\n")
    run_command("denoise a.cfl -o b.cfl")
    written = list(map(int, Path("b.hdr").read_text().split()[2:]))
    assert written + [1] * (16 - len(written)) == dimensions.tolist()
    assert Path("b.cfl").read_bytes() == content


@pytest.mark.parametrize("is_animated", [False, True])
def test_denoise_keeps_png_counts_and_density(run_command, rng, is_animated):
    dtype, color_shape = [("u1", ()), ("u1", (3,)), ("u2", ())][rng.integers(3 - is_animated)]
    frames = rng.integers(0, np.iinfo(dtype).max, (1 + 2 * is_animated, 6, 7, *color_shape), dtype)
    first, *others = map(Image.fromarray, frames)
    first.getexif()[274] = int(rng.integers(1, 9))
    first.save("a.png", dpi=(254, 508), exif=first.getexif(), save_all=is_animated, append_images=others, duration=40)
    run_command("denoise a.png -o b.png")
    with Image.open("a.png") as source, Image.open("b.png") as result:
        assert (result.mode, result.n_frames, result.info["dpi"]) == (source.mode, len(frames), source.info["dpi"])
        assert result.getexif().get(274, 1) == source.getexif()[274]
        for index, frame in enumerate(frames):
            result.seek(index)
            np.testing.assert_array_equal(result, frame)
            assert result.info.get("duration") == (40 if is_animated else None)


def test_denoise_keeps_16_bit_color_png(run_command):
    values = np.random.default_rng(0).integers(0, 65535, (6, 7, 3), "u2")
    Path("a.png").write_bytes(imagecodecs.png_encode(values))
    run_command("denoise a.png -o b.png")
    np.testing.assert_array_equal(imagecodecs.png_decode(Path("b.png").read_bytes()), values)
    report = run_command("denoise a.png -o b.npz") | run_command("evaluate b.npz a.png")
    assert report["mse"] < 1e-4


def test_denoise_converts_geometry_between_formats(run_command):
    values = np.random.default_rng(0).random((2, 5, 6, 7), np.float32)
    metadata = {"axes": "TZYX", "unit": "um", "spacing": 2, "finterval": 3}
    tifffile.imwrite("a.tif", values, imagej=True, resolution=(4, 2), metadata=metadata)
    run_command("denoise a.tif -o b.nii")
    volume = nibabel.load("b.nii")
    np.testing.assert_array_equal(volume.dataobj, values.transpose(2, 3, 1, 0))
    assert (volume.header.get_zooms(), volume.header.get_xyzt_units()) == ((0.5, 0.25, 2, 3), ("micron", "sec"))
    run_command("denoise b.nii -o c.tif")
    with tifffile.TiffFile("c.tif") as file:
        assert (file.series[0].axes, file.series[0].coord_scales) == ("TZYX", {"T": 3, "Z": 2, "Y": 0.5, "X": 0.25})
        np.testing.assert_array_equal(file.asarray(), values)


def test_upsampling_keeps_world_position(run_command):
    affine = nibabel.affines.from_matvec(np.diag([2.0, -3, 4]), [5, 6, 7])
    nibabel.save(nibabel.Nifti1Image(np.ones((8, 9, 6), "f4"), affine), "a.nii")
    np.save("psf.npy", np.ones((3, 3, 3)))
    run_command("deconvolve a.nii --psf psf.npy --upsampling 2 -o b.nii")
    assert nibabel.load("b.nii").shape == (16, 18, 12)
    np.testing.assert_allclose(nibabel.load("b.nii").affine @ [2, 4, 6, 1], affine @ [1, 2, 3, 1], atol=1e-6)


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".h5"])
def test_learned_entries_are_saved_and_printed(run_command, suffix):
    np.save("a.npy", np.ones((2, 3, 6, 7)))
    stdout = run_command(f"denoise a.npy -o b{suffix}", as_json=False)
    assert "learned gain: 1.5\n" in stdout and "noise var: 9\n" in stdout and "likely cause" not in stdout
    np.testing.assert_array_equal(read_array(f"b{suffix}:learned_offsets"), np.broadcast_to(np.arange(20), (2, 3, 20)))
    assert {row["name"].split("/")[0] for row in run_command(f"info b{suffix}")["arrays"]} >= {"learned_model"}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_rerun_removes_only_its_own_stale_files(run_command, suffix):
    for count, output in [(11, "x"), (1, "x-7")]:
        np.save("a.npy", np.ones((count, 6, 7)) * 1j)
        run_command(f"denoise a.npy -o {output}{suffix}")
    Image.new("L", (4, 4)).save(f"x-8{suffix}")
    np.save("a.npy", np.ones((2, 6, 7)))
    run_command(f"denoise a.npy -o x{suffix}")
    assert sorted(path.stem for path in Path().glob(f"x*{suffix}")) == ["x-0", "x-1", "x-7", "x-7-phase", "x-8"]


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".mat"])
def test_write_arrays_reports_full_disk(tmp_path, suffix):
    program = (
        "import sys, numpy; from ampkit.io import write_arrays\n"
        "try: write_arrays(sys.argv[1], {name: numpy.ones((10, 64, 64)) for name in 'abc'})\n"
        "except OSError as error: sys.exit(str(error))"
    )
    process = subprocess.run(
        [sys.executable, "-B", "-c", program, f"a{suffix}"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000)),
    )
    assert (process.returncode, process.stderr) == (1, f"cannot write a{suffix}: File too large\n")
    assert not list(tmp_path.iterdir())


def test_hdf5_result_of_hyperstack_has_its_axes(run_command):
    values = np.random.default_rng(0).random((2, 5, 3, 6, 7), np.float32)
    tifffile.imwrite("a.tif", values, imagej=True, metadata={"axes": "TZCYX"})
    run_command("denoise a.tif -o b.h5")
    with h5py.File("b.h5") as file:
        np.testing.assert_array_equal(file["mean"], values)
        assert (file["axes"][()], file["status"].shape) == (b"TZCYX", (2, 3))
