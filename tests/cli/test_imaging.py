"""The imaging commands against `ampkit.imaging`, on small inputs and with a fast denoiser."""

from contextlib import nullcontext
from pathlib import Path

import h5py
import imageio.v3 as iio
import numpy as np
import pytest
import tifffile
from scipy import ndimage
from scipy.io import savemat
from skimage import data, transform

import ampkit
from ampkit import imaging

FAST_OPTIONS = {"prior": ampkit.denoisers.TotalVariation(), "max_iterations": 4}


@pytest.fixture
def reconstruct(run_command):
    """Return a function that runs an imaging command, and returns its result file and its report."""

    def run(line):
        report = run_command(f"{line} --prior total-variation --max-iterations 4 -o x.npz --picture x.png", (0, 3))
        assert iio.imread("x.png").std() > 10
        return np.load("x.npz"), report

    return run


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual["mean"], expected.mean, atol=1e-3 * np.abs(expected.mean).max())
    np.testing.assert_allclose(actual["variance"], expected.variance, atol=1e-2 * expected.variance.max())
    np.testing.assert_array_equal(actual["status"], expected.status)


@pytest.fixture
def images(photo, rng):
    return (photo[:, :32].reshape(3, 32, 32)[..., :29] + 0.02 * rng.standard_normal((3, 32, 29))).astype(np.float32)


@pytest.mark.parametrize("workers", ["", "--workers 2"])
def test_denoise_treats_tiff_pages_as_slices(reconstruct, images, workers):
    tifffile.imwrite("stack.tif", images, photometric="minisblack")
    assert_matches(reconstruct(f"denoise stack.tif {workers}")[0], imaging.denoise(images, **FAST_OPTIONS))
    assert not Path("x.npz.parts").exists()


@pytest.mark.parametrize("axis", [0, -1])
def test_denoise_uses_declared_channel_axis(reconstruct, images, axis):
    image = np.moveaxis(images, 0, axis)
    np.save("image.npy", image)
    result = reconstruct(f"denoise image.npy --channel-axis {axis}")[0]
    assert_matches(result, imaging.denoise(image, axis, **FAST_OPTIONS))


def test_inpaint_applies_gray_mask_to_color_image(reconstruct, rng):
    image, is_missing = data.astronaut()[100:132, 200:230], rng.random((32, 30)) < 0.3
    iio.imwrite("image.png", image)
    iio.imwrite("mask.png", np.uint8(255) * is_missing)
    expected = imaging.inpaint(image, is_missing, -1, **FAST_OPTIONS)
    assert_matches(reconstruct("inpaint image.png --mask mask.png")[0], expected)


def test_deconvolve_upsamples(reconstruct, images):
    psf = np.outer(*2 * [[1.0, 4, 6, 4, 1]])
    np.savez("frame.npz", image=ndimage.convolve(images[0], psf / 256)[::2, ::2], psf=psf)
    expected = imaging.deconvolve(np.load("frame.npz")["image"], psf, "zero", 2, **FAST_OPTIONS)
    assert_matches(
        reconstruct("deconvolve frame.npz:image --psf frame.npz:psf --boundary zero --upsampling 2")[0], expected
    )


def test_mri_reads_cfl_with_maps_and_mask(reconstruct, images, rng):
    maps = np.exp(2j * rng.random((2, 1, 1)) * np.linspace(-1, 1, 29)) * np.ones((32, 1)) / 2**0.5
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(maps * images[0], (1, 2)), norm="ortho"), (1, 2))
    kspace, is_sampled = kspace.astype(np.complex64), abs(np.arange(29) - 14) < 9
    Path("kspace.cfl").write_bytes(kspace.transpose(1, 2, 0).tobytes("F"))
    Path("kspace.hdr").write_text("# Dimensions\n32 29 1 2\n")
    np.savez("calibration.npz", maps=maps, mask=is_sampled)
    result = reconstruct("mri kspace.cfl --maps calibration.npz:maps --mask calibration.npz:mask")[0]
    assert_matches(result, imaging.reconstruct_mri(kspace, is_sampled, maps, **FAST_OPTIONS))


def test_mri_reads_trajectory(reconstruct, images):
    k = np.linspace(-0.5, 0.49, 40)[:, None] * np.exp(1j * np.linspace(0, np.pi, 20, endpoint=False))
    samples = ampkit.operators.NonuniformFourier((32, 29), k).forward(images[0] + 0j).reshape(k.shape)
    savemat("radial.mat", {"data": samples, "k": k})
    expected = imaging.reconstruct_mri(samples, coordinates=k, shape=(32, 29), **FAST_OPTIONS)
    assert_matches(reconstruct("mri radial.mat --shape 32x29")[0], expected)


@pytest.fixture
def sinogram():
    """Return 24 views of a phantom over 180 degrees, with the rotation axis at detector 19 of 35."""
    phantom = transform.resize(data.shepp_logan_phantom(), (32, 32), anti_aliasing=False)
    return np.pad(0.1 * transform.radon(phantom, 7.5 * np.arange(24)).T, ((0, 0), (3, 0)))


def test_ct_reads_data_exchange(reconstruct, sinogram):
    counts = 100 + 1000 * np.exp(-np.stack([sinogram, 2 * sinogram], 1))
    with h5py.File("scan.h5", "w") as file:
        file["exchange/data"], file["exchange/theta"] = counts, 7.5 * np.arange(24)
        file["exchange/data_white"], file["exchange/data_dark"] = np.full((4, 2, 35), 1100), np.full((4, 2, 35), 100)
    result, report = reconstruct("ct scan.h5")
    assert report["center"] == pytest.approx(19, abs=0.3)
    angles = np.radians(7.5 * np.arange(24))
    fields = {"flat": np.full(35, 1100), "dark": np.full(35, 100)}
    assert_matches(
        result, imaging.reconstruct_ct(counts.swapaxes(0, 1), angles, report["center"], **fields, **FAST_OPTIONS)
    )


@pytest.mark.parametrize("angles", ["--arc 180", "--angles degrees.csv --degrees"])
def test_ct_takes_angles_and_geometry_from_options(reconstruct, sinogram, angles):
    np.save("sinogram.npy", sinogram)
    np.savetxt("degrees.csv", 7.5 * np.arange(24))
    result = reconstruct(f"ct sinogram.npy {angles} --center 19 --size 21 --fan-beam 900 1000 1")[0]
    geometry = ampkit.operators.FanBeam(900, 1000, 1)
    assert_matches(
        result, imaging.reconstruct_ct(sinogram, np.radians(7.5 * np.arange(24)), 19, 21, geometry, **FAST_OPTIONS)
    )


def test_ct_takes_a_center_for_each_slice_and_flags_an_unusable_one(run_command, sinogram):
    np.save("stack.npy", [sinogram, np.nan * sinogram, np.roll(sinogram, -2, 1)])
    report = run_command("ct stack.npy --arc 180 --center 19:17 --prior total-variation -o x.npz", 3)
    result = np.load("x.npz")
    assert (report["status"]["undetermined"], result["status"][1]) == (1, "undetermined")
    np.testing.assert_array_equal(result["learned_center"][::2], [19, 17])
    np.testing.assert_allclose(result["mean"][2], result["mean"][0], atol=0.01)


def test_ct_prints_cause_of_misfit(run_command, sinogram):
    np.save("sinogram.npy", sinogram)
    stdout = run_command("ct sinogram.npy --arc 180 --center 14 --prior total-variation -o x.npz", 3, as_json=False)
    assert "does not fit" in stdout and "likely cause: the rotation center" in stdout


def test_ct_preview_reconstructs_middle_slice(run_command, sinogram):
    np.save("stack.npy", [0 * sinogram + np.nan, sinogram, 2 * sinogram])
    report = run_command("ct stack.npy --arc 180 --preview -o x.npz --picture x.png")
    expected, _ = imaging.preview_ct(sinogram, np.radians(7.5 * np.arange(24)), report["center"])
    np.testing.assert_allclose(np.load("x.npz")["mean"], expected, atol=1e-6)
    assert report["center"] == pytest.approx(19, abs=0.3) and report["estimated_seconds"] > 0
    run_command("ct stack.npy --arc 180 --prior total-variation --max-iterations 1 -o x.npz", 3)
    assert "does not replace a finished result" in run_command("ct stack.npy --arc 180 --preview -o x.npz", 2)


def test_ct_cone_beam_slabs_match_whole_volume(run_command):
    z, y, x = np.ogrid[-20:20, -8:8, -8:8]
    volume, angles = 0.05 * ((z / 17) ** 2 + ((y - 1) / 5) ** 2 + (x / 4) ** 2 < 1), np.arange(16) * np.pi / 8
    operator = ampkit.operators.Radon(volume.shape, angles, geometry=ampkit.operators.ConeBeam(120, 240, 2))
    np.save("scan.npy", operator.forward(volume).reshape(40, 16, 16))
    line = "ct scan.npy --arc 360 --cone-beam 120 240 2 --prior total-variation"
    assert run_command(f"{line} --slab-depth 26 -o slabs.npz", (0, 3))["slabs"] == 2
    run_command(f"{line} -o whole.npz --picture whole.png", (0, 3))
    run_command(f"{line} --preview -o preview.npz")
    errors = {name: np.std(np.load(f"{name}.npz")["mean"] - volume, (1, 2)) for name in ("slabs", "whole")}
    assert errors["slabs"].max() < 1.2 * errors["whole"].max() < 0.01
    assert np.std(np.load("preview.npz")["mean"] - volume[20]) < 0.01


def test_mri_takes_separate_calibration(reconstruct, images, rng):
    maps = np.exp(2j * rng.random((3, 1, 1)) * np.linspace(-1, 1, 29)) * np.ones((32, 1)) / 3**0.5
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(maps * images[0], (1, 2)), norm="ortho"), (1, 2))
    sampled, reference = kspace * (np.arange(29) % 2), kspace[:, 6:26, 4:24]
    np.savez("scan.npz", kspace=sampled, reference=reference)
    result = reconstruct("mri scan.npz --calibration scan.npz:reference")[0]
    assert_matches(result, imaging.reconstruct_mri(sampled, calibration=reference, **FAST_OPTIONS))


def test_mri_keeps_dimensions_of_bart_volume(run_command, rng):
    volume = ndimage.gaussian_filter(rng.random((5, 12, 10)), 1)
    Path("k.cfl").write_bytes(
        np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(volume), norm="ortho")).astype("c8").tobytes("F")
    )
    Path("k.hdr").write_text("# Dimensions\n5 12 10\n")
    assert run_command("mri k.cfl --prior total-variation --noise-var 1e-8 -o x.cfl", (0, 3))["signals"] == 1
    np.testing.assert_allclose(ampkit.io.read_array("x.cfl"), volume, atol=1e-2)


def test_denoise_resumes_after_invalid_slice(run_command, images):
    line = "denoise stack.npy --prior total-variation -o x.nii"
    np.save("stack.npy", np.concatenate([images, np.nan * images[:1]]))
    assert "stack.npy, slice 3" in run_command(line, 2)
    assert len(list(Path("x.nii.parts").iterdir())) == 3
    assert "different job" in run_command(f"{line} --noise-var 1", 2)
    np.save("stack.npy", images[[0, 1, 2, 0]])
    assert run_command(line, (0, 3))["files"] == ["x.nii", "x-std.nii"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ct gray.npy", "--angles FILE or --arc"),
        ("ct gray.npy --angles degrees.npy", "degrees"),
        ("ct gray.npy --angles color.npy", "12 views"),
        ("ct counts.npy --arc 180", "(--flat)"),
        ("ct gray.npy --arc 180 --flat 2 --center 5,5", "--center must be"),
        ("ct rows.npy --arc 180 --flat 2 --center degrees.npy", "each of 4 slices, got 12"),
        ("ct gray.npy --arc 180 --flat 2 --cone-beam 50 60 1", "at least 2 planes"),
        ("ct rows.npy --arc 360 --flat 2 --cone-beam 2 60 30", "source"),
        ("mri gray.npy", "complex"),
        ("mri lone.cfl", "lone.hdr"),
        ("denoise color.npy", "--channel-axis"),
        ("denoise degrees.npy", "expected an image"),
        ("inpaint gray.npy --mask gray.npy", "hides everything"),
        ("deconvolve gray.npy --psf zero.npy", "psf"),
    ],
)
def test_imaging_commands_report_bad_input(run_command, line, message):
    np.save("gray.npy", np.ones((12, 12)))
    np.save("color.npy", np.ones((12, 12, 3)))
    np.save("counts.npy", np.tile(np.uint16(20000 * (1 - 0.8 * np.hanning(12) ** 2)), (12, 1)))
    np.save("rows.npy", np.ones((4, 12, 12)))
    np.save("zero.npy", np.zeros((3, 3)))
    np.save("degrees.npy", 15.0 * np.arange(12))
    Path("lone.cfl").write_bytes(bytes(64))
    assert message in run_command(f"{line} --prior total-variation -o x.npz", 2)
    assert not list(Path().glob("*x.npz*"))


def test_deconvolve_runs_slabs_on_workers(run_command, rng):
    volume = ndimage.gaussian_filter(rng.random((40, 12, 12)), 2).astype(np.float32)
    psf = np.ones((3, 3, 3)) / 27
    np.savez("a.npz", image=ndimage.convolve(volume, psf) + 1e-3 * rng.standard_normal(volume.shape), psf=psf)
    line = "deconvolve a.npz:image --psf a.npz:psf --prior total-variation --max-iterations 4 --slab-depth 28"
    run_command(f"{line} -o serial.npz", (0, 3))
    assert run_command(f"{line} --workers 2 -o parallel.npz", (0, 3))["slabs"] == 2
    np.testing.assert_allclose(np.load("parallel.npz")["mean"], np.load("serial.npz")["mean"], atol=1e-5)
    whole = imaging.deconvolve(np.load("a.npz")["image"], psf, **FAST_OPTIONS).mean
    slab_errors, whole_errors = (np.std(mean - volume, (1, 2)) for mean in (np.load("serial.npz")["mean"], whole))
    assert (slab_errors < 1.2 * whole_errors).all()  # No plane shows a seam.
    run_command(f"{line} --preview -o preview.npz")
    assert np.std(np.load("preview.npz")["mean"] - volume[20]) < 0.5 * volume.std()


def test_one_slice_shows_its_passes_on_a_terminal(run_command, images, monkeypatch):
    amounts = []
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("ampkit.streaming.slices.show_progress", lambda *_, **__: nullcontext(amounts.append))
    np.savez("a.npz", image=images[0], psf=np.ones((3, 3)))
    run_command("deconvolve a.npz:image --psf a.npz:psf -o x.npz", (0, 3))
    assert sum(amounts) == np.load("x.npz")["iterations"] > 1


def test_denoise_runs_slabs_on_dask(run_command, rng):
    from distributed import LocalCluster

    np.save("a.npy", rng.random((30, 8, 8), np.float32))
    line = "denoise a.npy --ndim 3 --prior total-variation --slab-depth 22"
    addresses = {"protocol": "tcp", "host": "127.0.0.1", "scheduler_port": 0}
    addresses |= dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **addresses) as cluster:
        assert run_command(f"{line} --scheduler {cluster.scheduler_address} -o dask.npz", (0, 3))["slabs"] == 2
    run_command(f"{line} -o serial.npz", (0, 3))
    np.testing.assert_allclose(np.load("dask.npz")["mean"], np.load("serial.npz")["mean"], atol=1e-6)
