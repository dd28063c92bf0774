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


def add_noise(sinogram, rng, noise_std=0.01):
    return sinogram + noise_std * rng.standard_normal(sinogram.shape)


@pytest.mark.parametrize("tilt", [0, 0.4])
def test_estimate_rotation_axis_fits_line_through_usable_slices(tilt, rng):
    centers = 37.3 + tilt * np.arange(12)
    stack = add_noise(np.array([project(ANGLES, center, detector_count=80) for center in centers]), rng)
    stack[0] = np.nan
    stack[3] = add_noise(0 * stack[3], rng)
    estimates = imaging.estimate_rotation_axis(stack, ANGLES)
    np.testing.assert_allclose(estimates, centers, atol=0.15)
    assert (np.ptp(estimates) == 0) == (tilt == 0)


@pytest.mark.parametrize("center", [32, 37])
def test_reconstruct_ct_covers_center_error_of_limited_fan(center, rng):
    angles = np.radians(np.arange(90))
    result = imaging.reconstruct_ct(add_noise(project(angles, center, FAN, 80), rng), angles, size=65, geometry=FAN)
    assert result.learned["center"] == pytest.approx(center, abs=3)
    assert np.mean((result.mean - IMAGE) ** 2) < 4 * result.variance.mean()


def test_reconstruct_ct_takes_center_per_slice_and_flags_unusable_slice(rng):
    centers = [30.0, 32.0, 34.5]
    stack = add_noise(np.array([project(ANGLES, center, detector_count=70) for center in centers]), rng)
    stack[0] = np.nan
    result = imaging.reconstruct_ct(stack, ANGLES, centers, 65)
    assert result.status.tolist() == ["undetermined", "converged", "converged"]
    assert np.isinf(result.variance[0]).all()
    assert max(map(compute_relative_error, result.mean[1:])) < 0.15
    np.testing.assert_array_equal(result.learned["center"], [np.nan, 32, 34.5])


def test_reconstruct_ct_flags_only_slice_of_stack_and_rejects_lone_slice():
    result = imaging.reconstruct_ct(np.full((1, 30, 20), np.nan), ANGLES)
    assert result.mean.shape == (1, 20, 20)
    assert result.status.tolist() == ["undetermined"]
    with pytest.raises(ValueError, match="finite measurement"):
        imaging.reconstruct_ct(np.full((30, 20), np.nan), ANGLES)


@pytest.mark.parametrize("size", [31, 65])
def test_reconstruct_ct_accepts_half_acquisition_at_any_size(size, rng):
    angles = np.arange(120) * np.pi / 60
    result = imaging.reconstruct_ct(add_noise(project(angles, 7, detector_count=42), rng), angles, size=size)
    assert result.converged
    assert compute_relative_error(result.mean, sinograms.resize_images(IMAGE, size)) < 0.15


def test_reconstruct_ct_removes_stripes(rng):
    angles = np.arange(60) * np.pi / 60
    clean = add_noise(project(angles), rng)
    striped = clean.copy()
    striped[:, 21:24] *= [0.7, 0.1, 0.8]
    striped[:, [29, 41]] += [0.3, -0.2]
    result = imaging.reconstruct_ct(striped, angles)
    assert result.learned["dead_element_count"] == 1
    assert compute_relative_error(result.mean) < 0.08


def test_reconstruct_ct_reports_wrong_geometry(rng):
    result = imaging.reconstruct_ct(add_noise(project(2 * ANGLES), rng), ANGLES, max_iterations=2)
    assert result.status == "does not fit"
    assert "360 degrees" in result.learned["misfit_cause"]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda views, angles: (views, angles, 35.5), ""),
        (lambda views, angles: (views, angles, 39), "center is probably 35.0"),
        (lambda views, angles: (views, 2 * angles), "span 180 degrees"),
        (lambda views, angles: (views, np.random.default_rng(0).permutation(angles)), "order"),
        (lambda views, angles: (np.random.default_rng(0).permutation(views), angles), "order"),
        (lambda views, angles: (views.T, angles), "transposed"),
    ],
)
def test_preview_ct_names_likely_mistake(corrupt, cause, rng):
    angles = np.arange(70) * np.pi / 70
    _, learned = imaging.preview_ct(*corrupt(add_noise(project(angles, 35, detector_count=70), rng), angles))
    assert cause in learned["misfit_cause"]
    assert bool(learned["misfit_cause"]) == bool(cause)


@pytest.mark.parametrize("function", [imaging.reconstruct_ct, imaging.preview_ct, imaging.estimate_rotation_center])
@pytest.mark.parametrize(("flat", "detector_count"), [(1.0, 65), (2e4, 65), (np.uint16(2e4), 24)])
def test_counts_without_flat_are_rejected(function, flat, detector_count):
    counts = (flat * np.exp(-project(ANGLES, detector_count=detector_count))).astype(type(flat))
    with pytest.raises(ValueError, match="flat"):
        function(counts, ANGLES)


@pytest.mark.parametrize("scale", [1, 255])
def test_line_integrals_are_not_taken_for_counts(scale):
    radius = np.hypot(*np.mgrid[-32:33, -32:33])
    for image in (IMAGE, abs(radius - 25) < 2, skimage.data.camera()[::8, ::8] / 255):
        sinogram = operators.Radon(len(image), ANGLES).forward(scale * image).reshape(30, -1)
        assert sinograms.check_sinogram(sinogram, ANGLES)[0] is sinogram


@pytest.mark.parametrize(
    ("degrees", "center", "geometry", "detector_count"),
    [
        (np.arange(0, 180, 2), 36.4, None, 76),
        (np.arange(0, 181, 2), 38, None, 76),
        (np.arange(-40, 200, 2), 38, None, 76),
        (np.arange(0, 360, 2), 8, None, 44),
        (np.arange(0, 361, 2), 39.5, FAN, 76),
        (np.arange(30, 256, 2), 38, FAN, 76),
        (np.arange(0, 360, 2), 35, FAN, 44),
    ],
)
def test_preview_ct_inverts_projection(degrees, center, geometry, detector_count):
    image = skimage.filters.gaussian(IMAGE, 2)
    operator = operators.Radon(65, np.radians(degrees), center, geometry, detector_count=detector_count)
    sinogram = operator.forward(image).reshape(operator.output_shape)
    estimate, learned = imaging.preview_ct(sinogram, np.radians(degrees), size=65, geometry=geometry)
    assert learned["center"] == pytest.approx(center, abs=0.2)
    assert learned["misfit_cause"] == ""
    assert compute_relative_error(estimate, image) < 0.06


def create_volume(slice_count=16, side=32):
    slices, rows, columns = np.ogrid[:slice_count, :side, :side]
    outer = ((slices - 8) / 6.5) ** 2 + ((rows - 16) / 11) ** 2 + ((columns - 15) / 9) ** 2 < 1
    inner = (slices - 10) ** 2 + (rows - 13) ** 2 + (columns - 17) ** 2 < 9
    return skimage.filters.gaussian(0.05 * outer + 0.05 * inner, 0.8)


@pytest.mark.parametrize("geometry", [operators.ConeBeam(90, 180, 2), operators.ConeBeam(90, 180, 2, 3, 5.5)])
def test_preview_ct_inverts_cone_beam(geometry):
    volume = create_volume()
    angles = np.arange(90) * np.pi / 45
    sinogram = operators.Radon(volume.shape, angles, geometry=geometry).forward(volume).reshape(16, 90, 32)
    estimate, _ = imaging.preview_ct(sinogram, angles, geometry=geometry)
    assert compute_relative_error(estimate, volume) < 0.12
    np.testing.assert_allclose(imaging.preview_ct(sinogram, angles, geometry=geometry, slices=[9])[0], estimate[9:10])


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((30, 20), {"ndim": 3}, "at least 2 rows"),
        ((1, 30, 20), {"geometry": operators.ConeBeam(90, 180)}, "at least 2 rows"),
        ((4, 30, 20), {"geometry": operators.ConeBeam(5, 10)}, "source inside the volume"),
        ((4, 30, 20), {"center": [9, 10]}, "one for each slice"),
        ((20, 30), {}, "transposed"),
    ],
)
def test_reconstruct_ct_rejects_bad_shape(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        imaging.reconstruct_ct(np.ones(shape), ANGLES, **arguments)


def test_find_support_holds_detached_part_outside_field_of_view():
    rows, columns = np.mgrid[-32:33, -32:33]
    image = 1.0 * ((np.hypot(rows, columns) < 4) | (np.hypot(rows, columns - 26) < 3))
    angles = np.arange(90) * np.pi / 90
    views = operators.Radon(65, angles, detector_count=44).forward(image).reshape(90, 44)
    assert sinograms.resize_images(sinograms.find_support(views, angles, 22, None), 65)[image > 0].all()


@pytest.mark.parametrize("noise_std", [0, 0.003, 0.1])
def test_has_negative_values_ignores_noise(noise_std, rng):
    assert not sinograms.has_negative_values(add_noise(project(ANGLES), rng, noise_std))


def test_reconstruct_ct_is_nonnegative_unless_data_disagree(rng):
    sinogram = add_noise(project(ANGLES), rng, 0.003)
    assert imaging.reconstruct_ct(sinogram, ANGLES).mean.min() == 0
    fringed = sinogram - 0.7 * np.diff(sinogram, 2, prepend=0, append=0)  # Phase contrast adds a Laplacian.
    assert imaging.reconstruct_ct(fringed, ANGLES).mean.min() < -0.1 * IMAGE.max()


@pytest.mark.parametrize("geometry", [None, operators.ConeBeam(90, 180, 2)])
def test_reconstruct_ct_recovers_volume_with_dead_row(geometry, rng):
    volume = create_volume()
    angles = np.arange(15) * 2 * np.pi / 15
    sinogram = operators.Radon(volume.shape, angles, 15.3, geometry).forward(volume).reshape(16, 15, 32)
    sinogram = add_noise(sinogram, rng)
    sinogram[5] = np.nan
    result = imaging.reconstruct_ct(sinogram, angles, geometry=geometry, ndim=3)
    assert result.converged
    assert result.mean.shape == result.variance.shape == volume.shape
    assert compute_relative_error(result.mean, volume) < 0.15


@pytest.mark.parametrize("size", [41, 65])
def test_reconstruct_ct_gives_start_and_callback_the_results_shape(size):
    iterates = []
    start = sinograms.resize_images(IMAGE, size)
    imaging.reconstruct_ct(project(ANGLES), ANGLES, size=size, start=start, callback=iterates.append, max_iterations=1)
    assert iterates[0].mean.shape == iterates[0].variance.shape == (1, size, size)


def test_reconstruct_ct_covers_missing_wedge(rng):
    angles = np.radians(np.arange(20, 90, 2))
    result = imaging.reconstruct_ct(add_noise(project(angles), rng), angles, 32)
    assert 0.3 < np.mean((result.mean - IMAGE) ** 2) / result.variance.mean() < 3
