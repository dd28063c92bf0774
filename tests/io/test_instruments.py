import h5py
import numpy as np
import pytest
import scipy.io
import tifffile

from ampkit.io import entries, scans
from ampkit.io.ct import read_scan
from ampkit.io.mri import read_coil_maps, read_kspace, read_sampling_mask

HEADER = """<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace><matrixSize><x>8</x><y>6</y><z>1</z></matrixSize></encodedSpace>
<reconSpace><matrixSize><x>4</x><y>6</y><z>1</z></matrixSize></reconSpace>
<encodingLimits><kspace_encoding_step_1><center>2</center></kspace_encoding_step_1></encodingLimits>
<trajectory>cartesian</trajectory></encoding></ismrmrdHeader>"""
COUNTERS = ["kspace_encode_step_1", "kspace_encode_step_2", "slice", "contrast", "phase", "repetition", "set"]
FIELDS = [
    "active_channels",
    "discard_pre",
    "discard_post",
    "center_sample",
    "number_of_samples",
    "encoding_space_ref",
    "trajectory_dimensions",
]
HEAD = [("flags", "u8"), *((name, "u2") for name in FIELDS), ("idx", [(name, "u2") for name in COUNTERS])]
HEAD += [(name, "f4", 3) for name in ("position", "read_dir", "phase_dir", "slice_dir")]
ACQUISITION = np.dtype([("head", HEAD), ("traj", h5py.vlen_dtype("f4")), ("data", h5py.vlen_dtype("f4"))])


@pytest.fixture
def kspace(rng):
    """(slices, coils, height, width)"""
    return rng.standard_normal((2, 3, 8, 12), np.float32).view(np.complex64)


def write_cfl(path, array):
    path.write_bytes(array.astype(np.complex64).tobytes("F"))
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n# Command\nbart 7\n")
    return path


def write_ismrmrd(path, header, acquisitions):
    records = np.zeros(len(acquisitions), ACQUISITION)
    for record, (data, trajectory, flags, line, slice_index) in zip(records, acquisitions, strict=True):
        record["data"], record["traj"] = np.ravel(data).view("f4"), np.ravel(trajectory).astype("f4")
        head = record["head"]
        head["flags"], head["active_channels"], head["center_sample"] = flags, len(data), data.shape[1] - 4
        head["number_of_samples"] = data.shape[1]
        head["trajectory_dimensions"] = 2 if len(trajectory) else 0
        head["idx"]["kspace_encode_step_1"], head["idx"]["slice"] = line, slice_index
    with h5py.File(path, "w") as file:
        file["dataset/xml"], file["dataset/data"] = [header], records
    return path


def test_read_kspace_reads_bart_slices(kspace, tmp_path):
    path = write_cfl(tmp_path / "a.cfl", kspace.transpose(2, 3, 1, 0).reshape(1, 8, 6, 3, *[1] * 9, 2))
    np.testing.assert_array_equal(read_kspace(path).kspace, kspace)
    np.testing.assert_array_equal(read_coil_maps(path).planes, kspace)


def test_read_kspace_splits_volume_along_readout(kspace, tmp_path):
    volume = np.fft.fftshift(np.fft.fft(np.fft.ifftshift(kspace, 0), axis=0, norm="ortho"), 0)
    path = write_cfl(tmp_path / "a.cfl", volume.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(read_kspace(path).kspace, kspace, atol=1e-5)


def test_read_kspace_finds_coil_axis(kspace, tmp_path):
    np.save(tmp_path / "a.npy", kspace[0])
    scipy.io.savemat(tmp_path / "a.mat", {"coils": kspace[0].transpose(1, 2, 0)})
    for name in ("a.npy", "a.mat"):
        np.testing.assert_array_equal(read_kspace(tmp_path / name).kspace, kspace[:1])
    np.save(tmp_path / "a.npy", kspace.transpose(2, 3, 1, 0))
    np.testing.assert_array_equal(read_kspace(tmp_path / "a.npy", coil_axis=2).kspace, kspace)
    with pytest.raises(ValueError, match="--coil-axis"):
        read_kspace(tmp_path / "a.npy")


@pytest.mark.parametrize("has_coils", [True, False])
def test_read_kspace_reads_fastmri(has_coils, kspace, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["kspace"], file["mask"], file["ismrmrd_header"] = kspace if has_coils else kspace[:, 0], [1] * 6, HEADER
    record = read_kspace(tmp_path / "a.h5")
    np.testing.assert_array_equal(record.kspace, kspace if has_coils else kspace[:, :1])
    assert record.geometry.shape == (2, 4, 6)


def test_read_kspace_reads_cartesian_ismrmrd(kspace, tmp_path):
    kspace[..., :2, :] = kspace[..., [0, 2]] = 0  # A partial echo, partial Fourier and a skipped line.
    lines = [(kspace[index, :, 2:, line], [], 0, line - 1, index) for line in (1, 3, 4, 5) for index in (1, 0)]
    noise, calibration = ((np.ones((3, 6), np.complex64), [], 1 << bit, 2, 0) for bit in (18, 19))
    record = read_kspace(write_ismrmrd(tmp_path / "a.h5", HEADER, [noise, calibration, *lines, lines[0]]))
    np.testing.assert_allclose(record.kspace, kspace)


def test_read_kspace_reads_trajectories(rng, tmp_path):
    k = np.outer(np.arange(-16, 16) / 32, np.exp(1j * np.pi * np.arange(5) / 5))  # (samples, spokes)
    positions, data = np.stack([k.imag, k.real], -1), rng.standard_normal((32, 5, 6), np.float32).view(np.complex64)
    scipy.io.savemat(tmp_path / "a.mat", {"data": data, "k": k, "w": abs(k)})
    trajectory = write_cfl(tmp_path / "t.cfl", 32 * np.stack([k.imag, k.real, 0 * k.real]))
    header = HEADER.replace("cartesian", "radial").replace("<x>8</x><y>6", "<x>32</x><y>32")
    readouts = [(data[index].T, positions[index], 0, index, 0) for index in range(32)]
    for record in (
        read_kspace(tmp_path / "a.mat"),
        read_kspace(write_cfl(tmp_path / "a.cfl", data[None]), trajectory),
        read_kspace(write_ismrmrd(tmp_path / "a.h5", header, readouts)),
    ):
        np.testing.assert_array_equal(record.kspace, data.reshape(1, -1, 3).swapaxes(1, 2))
        np.testing.assert_allclose(record.coordinates[0], positions.reshape(-1, 2), atol=1e-6)
        assert record.shape == (32, 32)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("units", [None, "radians"])
def test_read_scan_reads_data_exchange(is_streamed, units, rng, tmp_path, monkeypatch):
    if is_streamed:
        monkeypatch.setattr(entries, "MIN_STREAMED_BYTES", 0)
        monkeypatch.setattr(scans, "_BAND_BYTES", 700)
    counts, flat, dark = (rng.random((length, 5, 8)) for length in (5, 3, 2))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["exchange/data"], file["exchange/data_white"], file["exchange/data_dark"] = counts, flat, dark
        file["exchange/theta"] = np.arange(5) * (np.pi if units else 180) / 5
        file["exchange/theta"].attrs.update({"units": units} if units else {})
    scan = read_scan(tmp_path / "a.h5")
    for actual, expected in [(scan.projections, counts), (scan.flat, flat), (scan.dark, dark)]:
        np.testing.assert_array_equal(actual, expected.swapaxes(0, 1))
    np.testing.assert_allclose(scan.angles, np.arange(5) * np.pi / 5)


def test_read_scan_keeps_tiff_counts_comparable(rng, tmp_path):
    counts = rng.integers(1, 900, (6, 2, 8), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", counts)
    tifffile.imwrite(tmp_path / "flat.tif", np.full((2, 8), 1000, np.float32))
    scan = read_scan(tmp_path / "a.tif", flat=tmp_path / "flat.tif")
    np.testing.assert_allclose(scan.projections / scan.flat, counts.swapaxes(0, 1) / 1000, rtol=1e-6)
    (tmp_path / "angles.txt").write_text("".join(f"{angle}\n" for angle in ["0", 0.5, 1.5, 2.5, 2.75, 3.125]))
    assert read_scan(tmp_path / "a.tif", tmp_path / "angles.txt").angles[:2].tolist() == [0, 0.5]
    np.save(tmp_path / "angles.npy", np.arange(5.0))
    with pytest.raises(ValueError, match="6 views, got 5 angles"):
        read_scan(tmp_path / "a.tif", tmp_path / "angles.npy")


def test_read_scan_reads_helsinki_geometry(rng, tmp_path):
    geometry = {"distanceSourceOrigin": 400, "distanceSourceDetector": 550, "pixelSize": 0.05, "pixelSizePost": 0.2}
    sinogram = rng.random((3, 8))
    content = {"type": "2d", "sinogram": sinogram, "parameters": geometry | {"angles": [0, 90, 180]}}
    scipy.io.savemat(tmp_path / "a.mat", {"CtDataLimited": content})
    scan = read_scan(tmp_path / "a.mat")
    np.testing.assert_equal((scan.projections, scan.angles), (sinogram[None], np.arange(3) * np.pi / 2))
    assert (scan.fan_beam, scan.center) == ((400, 550, 0.2), 3.5)


@pytest.mark.parametrize(("extent", "shape", "expected"), [(0.8, (32, 24), (32, 24)), (1, None, (32, 24))])
def test_read_kspace_scales_bart_trajectory_by_field_of_view(extent, shape, expected, rng, tmp_path):
    positions = extent * rng.uniform(-0.5, 0.5, (2, 40, 9, 2))  # (frames, samples, spokes, axes)
    stored = np.pad(positions * (32, 24), [(0, 0)] * 3 + [(0, 1)]).transpose(3, 1, 2, 0)
    trajectory = write_cfl(tmp_path / "t.cfl", stored.reshape(3, 40, 9, *[1] * 7, 2))
    scan = read_kspace(
        write_cfl(tmp_path / "a.cfl", np.ones((1, 40, 9, 3, 1, 4, 1, 1, 1, 1, 2))), trajectory, None, shape
    )
    assert (scan.shape, scan.geometry.axes, scan.geometry.shape) == (expected, "TQYX", (2, 4, *expected))
    np.testing.assert_allclose(scan.coordinates, positions.reshape(2, -1, 2).repeat(4, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "expected"), [((8, 1), (8, 1)), ((8,), (8, 1)), ((6, 1), (1, 6)), ((1, 8, 6), (8, 6))]
)
def test_read_sampling_mask_finds_its_axis(stored, expected, kspace, tmp_path):
    np.savez(tmp_path / "a.npz", kspace=kspace, mask=np.ones(stored))
    assert read_sampling_mask(tmp_path / "a.npz", read_kspace(tmp_path / "a.npz")).planes.shape == (1, *expected)


@pytest.mark.parametrize("axes", ["y:theta:x", "x:y:theta"])
def test_read_scan_obeys_axes_of_each_exchange_series(axes, rng, tmp_path):
    counts, flat, order = rng.random((2, 5, 8)), rng.random((2, 2, 8)), axes.split(":")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["exchange/data"], file["exchange/data_white"], file["exchange/theta"] = np.ones((3, 1, 4)), 1, [0, 1, 2]
        for name, values in [("data", counts), ("data_white", flat)]:
            file[f"exchange_1/{name}"] = values.transpose([["y", "theta", "x"].index(axis) for axis in order])
            file[f"exchange_1/{name}"].attrs["axes"] = np.bytes_(axes)
        file["exchange_1/theta"], file["measurement/instrument/detector/pixel_size_x"] = np.arange(5) * 30, 6.5e-6
    scan = read_scan(f"{tmp_path}/a.h5:exchange_1/data")
    np.testing.assert_equal((scan.projections, scan.flat), (counts, flat))
    np.testing.assert_allclose(scan.angles, np.arange(5) * np.pi / 6)
    assert (scan.spacing, scan.unit) == ({"X": pytest.approx(6.5)}, "um")


@pytest.mark.parametrize("theta", [None, np.linspace(0, np.pi, 5), np.linspace(0, 180, 5)])
def test_read_scan_settles_unlabeled_angles(theta, tmp_path):
    import hdf5plugin

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("exchange/data", data=np.ones((5, 2, 64), "u2"), **hdf5plugin.Blosc())
        file.update({} if theta is None else {"exchange/theta": theta})
    np.testing.assert_allclose(read_scan(tmp_path / "a.h5").angles, np.linspace(0, np.pi, 5))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_read_scan_separates_nxtomo_frames(is_streamed, rng, tmp_path, monkeypatch):
    import pint
    from nxtomo import NXtomo

    if is_streamed:
        monkeypatch.setattr(entries, "MIN_STREAMED_BYTES", 0)
    frames, units, written = rng.random((8, 3, 6)), pint.get_application_registry(), NXtomo()
    written.instrument.detector.data = frames
    written.instrument.detector.image_key_control = [2, 1, 0, 0, 3, 0, 1, -1]
    written.instrument.detector.set_transformation_from_lr_flipped(is_streamed)
    written.instrument.detector.x_pixel_size = 0.002 * units.millimeter
    written.sample.rotation_angle = np.arange(8.0) * units.degree
    written.save(str(tmp_path / "a.nx"), "entry0000")
    scan, slices = read_scan(tmp_path / "a.nx"), frames.swapaxes(0, 1)[..., :: -1 if is_streamed else 1]
    for actual, indices in [(scan.projections, [2, 3, 5]), (scan.flat, [1, 6]), (scan.dark, [0])]:
        np.testing.assert_array_equal([actual[index] for index in range(3)], slices[:, indices])
    np.testing.assert_allclose(scan.angles, np.radians([2, 3, 5]))
    assert scan.spacing == {"X": pytest.approx(2)}
