"""Files that the `ismrmrd` package writes."""

import re
import warnings

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ampkit.io.mri import read_kspace

with warnings.catch_warnings(action="ignore"):
    import ismrmrd

CALIBRATION = ismrmrd.ACQ_IS_PARALLEL_CALIBRATION
SIZE = (8, 6, 1)


def format_header(size=SIZE, recon_size=None, fov=None, recon_fov=None, trajectory="cartesian", mode=None):
    schema = ismrmrd.xsd

    def make_space(matrix, lengths):
        return schema.encodingSpaceType(
            matrixSize=schema.matrixSizeType(**dict(zip("xyz", matrix, strict=True))),
            fieldOfView_mm=schema.fieldOfViewMm(**dict(zip("xyz", map(float, lengths or matrix), strict=True))),
        )

    encoding = schema.encodingType(
        encodedSpace=make_space(size, fov),
        reconSpace=make_space(recon_size or size, recon_fov or fov),
        encodingLimits=schema.encodingLimitsType(),
        trajectory=schema.trajectoryType(trajectory),
    )
    if mode:
        factor = schema.accelerationFactorType(kspace_encoding_step_1=2, kspace_encoding_step_2=1)
        encoding.parallelImaging = schema.parallelImagingType(
            accelerationFactor=factor, calibrationMode=schema.calibrationModeType(mode)
        )
    conditions = schema.experimentalConditionsType(H1resonanceFrequency_Hz=128_000_000)
    return schema.ToXML(schema.ismrmrdHeader(experimentalConditions=conditions, encoding=[encoding]))


def make_acquisition(samples, trajectory=None, flag=None, counters=(), **fields):
    trajectory = None if trajectory is None else trajectory.astype(np.float32)
    acquisition = ismrmrd.Acquisition.from_array(samples.astype(np.complex64), trajectory, **fields)
    for name, value in dict(counters).items():
        setattr(acquisition.idx, name, value)
    if flag:
        acquisition.set_flag(flag)
    return acquisition


def make_lines(kspace, indices=range(6), flag=None, fields=(), **counters):
    return [
        make_acquisition(kspace[..., index], None, flag, {"kspace_encode_step_1": index, **counters}, **dict(fields))
        for index in indices
    ]


@pytest.fixture
def read_scan(tmp_path):
    def write_and_read(header, acquisitions):
        dataset = ismrmrd.Dataset(tmp_path / "a.h5")
        dataset.write_xml_header(header)
        for acquisition in acquisitions:
            dataset.append_acquisition(acquisition)
        dataset.close()
        return read_kspace(tmp_path / "a.h5")

    return write_and_read


@pytest.fixture
def kspace(rng):
    """(coils, readout, lines)"""
    return rng.standard_normal((2, 8, 12), np.float32).view(np.complex64)


@pytest.mark.parametrize("mode", ["separate", None])
def test_separate_calibration_is_not_image_data(read_scan, kspace, mode):
    scan = read_scan(format_header(mode=mode), make_lines(5 * kspace, [2, 3], CALIBRATION) + make_lines(kspace, [0, 2]))
    np.testing.assert_array_equal(scan.kspace[0], kspace * [1, 0, 1, 0, 0, 0])
    np.testing.assert_array_equal(scan.calibration[0], 5 * kspace * np.float32([0, 0, 1, 1, 0, 0]))


def test_embedded_calibration_serves_later_repetitions(read_scan, kspace):
    first = make_lines(kspace, [3], CALIBRATION) + make_lines(
        kspace, [2], ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING
    )
    scan = read_scan(format_header(mode="embedded"), first + make_lines(kspace, [0, 2], repetition=1))
    np.testing.assert_array_equal(scan.kspace, [kspace * [0, 0, 1, 1, 0, 0], kspace * [1, 0, 1, 0, 0, 0]])
    np.testing.assert_array_equal(scan.calibration, scan.kspace[:1])


def test_interleaved_calibration_combines_repetitions(read_scan, kspace):
    lines = [line for index in range(2) for line in make_lines(kspace, range(index, 6, 2), repetition=index)]
    scan = read_scan(format_header(mode="interleaved"), lines)
    assert (scan.geometry.axes, scan.geometry.shape) == ("TYX", (2, 8, 6))
    np.testing.assert_array_equal(scan.calibration, [kspace])


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (format_header(SIZE, (8, 12, 1), (16, 6, 1), (8, 6, 1)), (4, 6)),
        (re.sub("(?s)<reconSpace>.*</reconSpace>", "", format_header()), (8, 6)),
        (format_header(trajectory="other"), (8, 6)),
    ],
    ids=["interpolation", "no recon space", "no stored trajectory"],
)
def test_crop_follows_field_of_view(read_scan, kspace, header, expected):
    scan = read_scan(header, make_lines(kspace))
    assert (scan.geometry.shape, scan.coordinates) == (expected, None)


def test_volume_is_cropped_along_readout(read_scan, rng):
    volume = rng.standard_normal((1, 8, 6, 4))
    kspace = np.fft.fftshift(np.fft.fft(np.fft.ifftshift(volume, 1), axis=1, norm="ortho"), 1)
    lines = [line for index in range(4) for line in make_lines(kspace[..., index], kspace_encode_step_2=index)]
    scan = read_scan(format_header((8, 6, 4), (4, 6, 2)), lines)
    np.testing.assert_allclose(scan.kspace, volume.swapaxes(0, 1)[2:6], atol=1e-5)
    assert (scan.is_volume, scan.geometry.shape) == (True, (4, 6, 2))


def test_slices_are_sorted_and_located(read_scan, kspace, rng):
    directions, origin, heights = Rotation.random(rng=rng).as_matrix().T, rng.random(3) * 50, [0, 2, 1]
    lines = []
    for index, height in enumerate(heights):
        fields = dict(zip(["read_dir", "phase_dir", "slice_dir"], map(tuple, directions), strict=True))
        fields["position"] = tuple(origin + 7 * height * directions[2])
        lines += make_lines(kspace * (1 + height), fields=fields, slice=index)
    scan = read_scan(format_header(SIZE, (4, 6, 1), (16, 18, 5), (8, 18, 5)), lines)
    np.testing.assert_allclose(scan.kspace, np.multiply.outer([1, 2, 3], kspace), rtol=1e-6)
    assert scan.geometry.spacing == pytest.approx({"Y": 2, "X": 3, "Z": 7})
    # One voxel from the center of the last slice, along the readout and the lines. ISMRMRD is LPS, and NIfTI RAS.
    expected = (origin + [2, 3, 14] @ directions) * [-1, -1, 1]
    np.testing.assert_allclose((scan.geometry.affine @ [3, 4, 2, 1])[:3], expected, atol=1e-4)


def test_each_repetition_has_its_own_trajectory(read_scan, kspace, rng):
    positions = rng.uniform(-0.5, 0.5, (3, 8, 2))
    readouts = [
        make_acquisition(kspace[..., index], positions[index], None, {"repetition": index // 2}, discard_post=2)
        for index in range(3)
    ]
    scan = read_scan(format_header(trajectory="spiral"), readouts)
    np.testing.assert_allclose(scan.coordinates[0], positions[:2, :6].reshape(-1, 2), rtol=1e-6)
    np.testing.assert_allclose(scan.coordinates[1][:6], positions[2, :6], rtol=1e-6)
    np.testing.assert_array_equal(scan.kspace[1], np.pad(kspace[:, :6, 2], ((0, 0), (0, 6))))


@pytest.mark.parametrize(
    ("header", "message"),
    [(format_header((8, 60000, 1)), "only 48 samples"), (format_header(trajectory="radial"), "expected coordinates")],
    ids=["matrix", "trajectory"],
)
def test_header_that_contradicts_data_is_refused(read_scan, kspace, header, message):
    with pytest.raises(ValueError, match=message):
        read_scan(header, make_lines(kspace))


def test_aborted_scan_keeps_each_slice_calibration(read_scan, kspace):
    lines = []
    for repetition, number in [(0, 0), (0, 1), (1, 0)]:
        lines += make_lines(kspace * (1 + number), [repetition], repetition=repetition, slice=number)
    scan = read_scan(format_header(mode="interleaved"), lines)
    assert (scan.geometry.axes, scan.calibration_indices.tolist()) == ("QYX", [0, 1, 0])
    np.testing.assert_array_equal(scan.calibration[1][..., 0], 2 * kspace[..., 0])
