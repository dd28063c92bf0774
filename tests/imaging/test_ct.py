import numpy as np
import pytest
import skimage

from ampkit import imaging, operators
from ampkit.imaging import sinograms

IMAGE = 0.1 * np.pad(skimage.transform.resize(skimage.data.shepp_logan_phantom(), (51, 51)), ((9, 5), (4, 10)))
ANGLES = np.arange(30) * np.pi / 30
FAN = operators.FanBeam(120, 240, 2)


def project(angles, center=None, geometry=None, detector_count=None):
    operator = operators.Radon(len(IMAGE), angles, center, geometry, detector_count=detector_count)
    return operator.forward(IMAGE).reshape(operator.output_shape)


def compute_relative_error(estimate, expected=IMAGE):
    return np.linalg.norm(estimate - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("view_count", "span", "geometry", "detector_count"),
    [(180, 1, None, 80), (15, 1, None, 80), (180, 1, None, 36), (24, 2, FAN, 80), (200, 1.2, FAN, 80)],
)
@pytest.mark.parametrize("offset", [0, -0.5, 3.3])
def test_estimate_rotation_center_finds_axis(view_count, span, geometry, detector_count, offset, rng):
    angles, center = np.arange(view_count) * span * np.pi / view_count, detector_count // 2 + offset
    sinogram = project(angles, center, geometry, detector_count)
    estimate = imaging.estimate_rotation_center(
        sinogram + 0.003 * rng.standard_normal(sinogram.shape), angles, geometry
    )
    assert estimate == pytest.approx(center, abs=0.2 if offset else 0)


def test_reconstruct_ct_beats_back_projection():
    sinogram = skimage.transform.radon(IMAGE, np.degrees(ANGLES)).T
    baseline = compute_relative_error(skimage.transform.iradon(sinogram.T, np.degrees(ANGLES)))
    result = imaging.reconstruct_ct(sinogram, ANGLES)
    assert result.converged
    assert compute_relative_error(result.mean) < 0.6 * baseline


def test_reconstruct_ct_accepts_raw_counts_with_defects(rng):
    flat, dark = rng.uniform(3e4, 4e4, 70), np.full((3, 70), 100)
    counts = rng.poisson(flat * np.exp(-project(ANGLES, 33.4, detector_count=70))) + 100
    counts[:, 25], counts[7, 40], counts[:, 44], flat[44] = 0, 0, 100, 0
    result = imaging.reconstruct_ct(counts, ANGLES, size=65, flat=flat + 100, dark=dark)
    assert compute_relative_error(result.mean) < 0.2


def test_reconstruct_ct_accepts_fan_beam_stack():
    sinogram = project(2 * ANGLES, geometry=FAN)
    result = imaging.reconstruct_ct([sinogram, 2 * sinogram], 2 * ANGLES, geometry=FAN)
    assert compute_relative_error(result.mean, np.stack([IMAGE, 2 * IMAGE])) < 0.2


def test_find_valid_measurements_flags_only_defects():
    sinogram = project(ANGLES)
    disc = np.tile(np.sqrt(np.maximum(400 - np.arange(-32, 33) ** 2, 0)), (30, 1))
    assert sinograms.find_valid_measurements(sinogram).all()
    assert sinograms.find_valid_measurements(disc).all()
    expected = np.ones(sinogram.shape, bool)
    expected[:, 30] = expected[3, 20] = expected[9, 35] = False
    sinogram[:, 30], sinogram[3, 20], sinogram[9, 35] = 0, np.inf, -np.log(1e-6)
    np.testing.assert_array_equal(sinograms.find_valid_measurements(sinogram), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"angles": ANGLES[1:]}, "each of the 30 views"),
        ({"angles": np.degrees(ANGLES)}, "degrees"),
        ({"angles": ANGLES, "flat": 1, "dark": 2}, "flat must exceed dark"),
        ({"angles": ANGLES, "flat": np.ones(7)}, "flat must broadcast"),
    ],
)
def test_reconstruct_ct_rejects_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        imaging.reconstruct_ct(np.ones((30, 20)), **arguments)
