"""How the camera commands divide volumes and hyperstacks. The reconstruction is the identity."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import ampkit
from ampkit.streaming.slabs import blend_slabs, plan_slabs

CALIBRATION = {"resolution": (10, 10), "imagej": True}


@pytest.fixture
def hyperstack(run_command, rng):
    values = rng.random((2, 30, 2, 8, 9), np.float32)
    tifffile.imwrite("a.tif", values, metadata={"axes": "TZCYX", "unit": "um", "spacing": 0.3}, **CALIBRATION)
    return values


def test_channels_and_time_points_run_in_turn(run_command, calls, hyperstack):
    assert run_command("denoise a.tif -o b.npz --picture b.png")["signals"] == 4
    np.testing.assert_array_equal([call["image"] for call in calls], hyperstack.swapaxes(1, 2).reshape(4, 30, 8, 9))
    assert (calls[0]["ndim"], calls[0]["voxel_size"]) == (3, pytest.approx((0.3, 0.1, 0.1)))
    assert run_command("denoise a.tif -o b.npz --ndim 2")["signals"] == 120


def test_plain_stack_is_a_volume_only_on_request(run_command, calls):
    np.save("a.npy", np.ones((5, 8, 9)))
    assert run_command("denoise a.npy -o b.npz")["signals"] == 5
    report = run_command("denoise a.npy -o b.tif --ndim 3 --voxel-size 2 1 1")
    assert (report["signals"], report["files"], calls[-1]["voxel_size"]) == (1, ["b.tif"], (2, 1, 1))
    assert tifffile.TiffFile("b.tif").series[0].coord_scales == {"Z": 2, "Y": 1, "X": 1}


def test_slabs_join_to_the_whole_volume(run_command, calls, hyperstack):
    np.save("mask.npy", np.arange(30 * 8 * 9).reshape(30, 8, 9))
    assert run_command("inpaint a.tif --mask mask.npy -o b.tif --slab-depth 18")["slabs"] == 3
    np.testing.assert_allclose(tifffile.imread("b.tif"), hyperstack, rtol=1e-5)
    np.testing.assert_array_equal(calls[-1]["mask"], np.load("mask.npy")[-18:])


def test_slabs_resume(run_command, calls, hyperstack, monkeypatch):
    denoise = ampkit.imaging.denoise

    def interrupt_sixth_call(**arguments):
        if len(calls) == 5:
            raise KeyboardInterrupt
        return denoise(**arguments)

    monkeypatch.setattr(ampkit.imaging, "denoise", interrupt_sixth_call)
    run_command("denoise a.tif -o b.h5 --slab-depth 18", 130)
    monkeypatch.setattr(ampkit.imaging, "denoise", denoise)
    run_command("denoise a.tif -o b.h5 --slab-depth 18")
    assert len(calls) == 12
    np.testing.assert_allclose(ampkit.io.read_array("b.h5:mean"), hyperstack, rtol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_blend_slabs_fades_smoothly_between_slabs(seed):
    depth, margin, extra = np.random.default_rng(seed).integers([40, 3, 1], [200, 9, 40])
    ranges = plan_slabs(depth, 1, margin, 2 * margin + extra)
    assert max(part.stop - part.start for part in ranges) <= 2 * margin + extra
    ramp = np.concatenate(list(blend_slabs((np.arange(depth, dtype=float)[part] for part in ranges), ranges)))
    np.testing.assert_allclose(ramp, np.arange(depth), atol=1e-9)
    steps = (np.full(part.stop - part.start, float(index)) for index, part in enumerate(ranges))
    assert extra < margin or np.diff(np.concatenate(list(blend_slabs(steps, ranges)))).max(initial=0) < 0.6


def test_deconvolve_computes_each_channel_psf_from_file(run_command, calls):
    channels = [{"EmissionWavelength": 450}, {"EmissionWavelength": 0.6, "EmissionWavelengthUnit": "µm"}]
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.1, "PhysicalSizeY": 0.1, "PhysicalSizeZ": 0.3, "Channel": channels}
    tifffile.imwrite("a.tif", np.ones((2, 7, 12, 12), "u2"), ome=True, metadata=metadata)
    assert "--numerical-aperture, --refractive-index to" in run_command("deconvolve a.tif -o b.tif", 2)
    run_command("deconvolve a.tif --numerical-aperture 1.2 --refractive-index 1.33 -o b.tif")
    for call, wavelength in zip(calls, [0.45, 0.6], strict=True):
        expected = ampkit.imaging.compute_psf((7, 12, 12), (0.3, 0.1, 0.1), 1.2, wavelength, 1.33)
        np.testing.assert_allclose(call["psf"], expected, rtol=1e-5)
    assert 'EmissionWavelength="450"' in tifffile.TiffFile("b.tif").ome_metadata


def test_psf_decides_number_of_axes(run_command, calls, hyperstack):
    np.savez("psf.npz", plane=np.ones((3, 3)), volume=np.ones((3, 3, 3)))
    assert run_command("deconvolve a.tif --psf psf.npz:plane -o b.npz")["signals"] == 120
    assert run_command("deconvolve a.tif --psf psf.npz:volume -o b.npz")["signals"] == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("denoise plane.npy --ndim 3", "one plane"),
        ("denoise a.tif --voxel-size 0.5 0.1 0.1", "--voxel-size contradicts the file's voxel size along Z"),
        ("denoise a.tif --voxel-size 0 1 1", "must be positive"),
        ("denoise a.tif --slab-depth 5", "--slab-depth must exceed"),
        ("deconvolve a.tif --psf plane.npy --ndim 3", "PSF with 3 spatial axes"),
        ("deconvolve plane.npy --psf psf.tif", "PSF with 2 spatial axes"),
        ("deconvolve a.tif --psf psf.tif", "the PSF psf.tif contradicts"),
        ("deconvolve a.tif --psf plane.npy --wavelength 500", "got both"),
        ("inpaint a.tif --mask psf.tif", "expected one mask"),
    ],
)
def test_bad_volume_options_name_their_cause(run_command, calls, hyperstack, line, message):
    np.save("plane.npy", np.ones((8, 9)))
    tifffile.imwrite(
        "psf.tif", np.ones((5, 8, 9), "u2"), metadata={"axes": "ZYX", "unit": "um", "spacing": 1}, **CALIBRATION
    )
    assert message in run_command(f"{line} -o b.npz", 2)
    assert not list(Path().glob("*b.npz*"))


def test_integer_images_keep_counts_unless_prior_has_unit_range(run_command, calls):
    Image.fromarray(np.full((28, 28), 51, np.uint8)).save("a.png")
    for prior, expected in [("total-variation", (51, 255)), ("mnist-factorized", (0.2, 1 / 255))]:
        run_command(f"denoise a.png --prior {prior} --noise-var 255 -o b.npz")
        assert (calls[-1]["image"].max(), calls[-1]["noise_var"]) == pytest.approx(expected)
        np.testing.assert_allclose(np.load("b.npz")["mean"], 51)


def test_channel_axis_applies_to_psf_file(run_command, calls, rng):
    for name, shape in [("a.tif", (3, 8, 9)), ("psf.tif", (3, 5, 5))]:
        tifffile.imwrite(name, rng.random(shape, np.float32), photometric="minisblack")
    run_command("deconvolve a.tif --psf psf.tif --channel-axis 0 -o b.npz")
    np.testing.assert_array_equal(calls[0]["psf"], tifffile.imread("psf.tif").transpose(1, 2, 0))
    np.testing.assert_array_equal(np.load("b.npz")["mean"], tifffile.imread("a.tif"))
