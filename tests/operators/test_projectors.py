import numpy as np
import pytest
import skimage

from ampkit import operators

FAN = operators.FanBeam(60, 120, 2)
ANGLES = np.linspace(0.1, 6, 13)


def create_gaussian(size=49):
    rows, columns = np.mgrid[:size, :size] - size // 2
    return np.exp(-((columns - 6) ** 2 + (rows + 4) ** 2) / 30)


@pytest.mark.parametrize(
    "operator",
    [
        operators.FourierRadon(12, ANGLES, 4.3),
        operators.FourierRadon((3, 9, 9), ANGLES, [4, 5.5, 6], detector_count=11),
        operators.FourierRadon((2, 10, 10), ANGLES, [4, 5.5], FAN, support=np.ones((10, 10))),
        operators.Radon((2, 8, 8), ANGLES, [3, 4.5], FAN, support=np.tri(8)),
        operators.Radon(8, ANGLES, 3.3, operators.ConeBeam(12, 20, 2)),
        operators.Radon((5, 9, 9), ANGLES, geometry=operators.ConeBeam(12, 20, 1.5, 1, -2.5), row_count=8),
    ],
    ids=repr,
)
def test_projector_passes_dot_test(operator):
    assert operators.dot_test(operator) < 1e-7


@pytest.mark.parametrize("size", [128, 129])
def test_fourier_radon_matches_scikit_image(size):
    image = np.pad(skimage.transform.resize(skimage.data.shepp_logan_phantom(), (size - 8, size - 8)), 4)
    expected = skimage.transform.radon(image, np.degrees(ANGLES)).T.ravel()
    error = operators.FourierRadon(size, ANGLES).forward(image) - expected
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("geometry", [None, FAN])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fourier_radon_matches_ray_projector_with_center_per_slice(geometry, dtype):
    volume = np.stack([create_gaussian(), create_gaussian().T]).astype(dtype)
    arguments = volume.shape, ANGLES, [25.5, 29.2], geometry
    expected = operators.Radon(*arguments, detector_count=56).forward(volume)
    sinogram = operators.FourierRadon(*arguments, detector_count=56).forward(volume)
    assert sinogram.dtype == dtype
    np.testing.assert_allclose(sinogram, expected, atol=0.01 * expected.max())


@pytest.mark.parametrize("size", [48, 49])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_fourier_radon_normal_matches_two_products(size, is_truncated, rng):
    operator = operators.FourierRadon(size, ANGLES, 22.6, support=np.ones((size, size)) if is_truncated else None)
    x = (rng.standard_normal((2, size, size)) * create_gaussian(size) ** 0.3).reshape(2, -1)
    expected = operator.apply_adjoint(operator.apply(x))
    assert np.linalg.norm(operator.apply_normal(x) - expected) < 0.01 * np.linalg.norm(expected)


def test_fourier_radon_knows_mean_column_power():
    operator = operators.FourierRadon(24, ANGLES)
    assert operator.mean_column_power == pytest.approx((operator.to_array() ** 2).sum() / 24**2, rel=0.03)


def test_fourier_radon_matches_numpy_on_device(check_operator_on_device):
    check_operator_on_device(operators.FourierRadon(9, ANGLES))


@pytest.mark.parametrize("row_spacing", [1.5, 2.0])
def test_cone_beam_matches_analytic_ellipsoid(row_spacing):
    # Coordinates are (slice, row, column) in pixels, from the rotation axis in the plane of the orbit.
    geometry = operators.ConeBeam(200, 400, 1.5, row_spacing, center_row=68.5)
    aspect, origin, radii = row_spacing / 1.5, np.array([5, -3, 4]), np.array([52, 58, 64])
    slices, rows, columns = np.ogrid[:144, :144, :144]
    offsets = (slices - 68.5) * aspect - origin[0], rows - 72 - origin[1], columns - 72 - origin[2]
    level = np.sqrt(sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True)))
    volume = np.clip(0.5 + (1 - level) * radii.mean(), 0, 1)
    angles = np.array([0.3, 1.2, 2.9, 4.4])
    operator = operators.Radon(144, angles, 73.2, geometry)

    zeros = np.zeros_like(angles)
    source = 400 / 1.5 * np.column_stack([zeros, np.cos(angles), np.sin(angles)])[:, None]
    across = np.column_stack([zeros, -np.sin(angles), np.cos(angles)])[:, None] * (np.arange(144) - 73.2)[:, None]
    directions = across - source + np.outer((np.arange(144) - 68.5) * aspect, [1, 0, 0])[:, None, None]
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True) * radii
    start = (source - origin) / radii
    quadratic = (directions**2).sum(-1)
    discriminant = (directions * start).sum(-1) ** 2 - quadratic * ((start**2).sum(-1) - 1)
    expected = (2 * np.sqrt(discriminant.clip(0)) / quadratic).ravel()
    assert np.linalg.norm(operator.forward(volume) - expected) < 0.01 * np.linalg.norm(expected)


def test_cone_beam_finds_rows_that_see_slices():
    geometry = operators.ConeBeam(40, 80, 2, center_row=5)
    support = operators.FourierRadon(16, ANGLES, geometry=operators.FanBeam(40, 80, 2)).support
    volume = np.zeros((40, 16, 16))
    volume[20:24] = support
    operator = operators.Radon(volume.shape, ANGLES, geometry=geometry)
    seen_rows = np.flatnonzero(operator.forward(volume).reshape(40, -1).any(1))
    rows = geometry.find_rows(20, 24, 40, 16)
    assert 0 <= seen_rows[0] - rows.start <= 2
    assert 0 < rows.stop - seen_rows[-1] <= 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: operators.Radon(64, [0, 1], geometry=operators.ConeBeam(10, 20)), "source inside the volume"),
        (lambda: operators.Radon((8, 8), [0, 1], geometry=operators.ConeBeam(50, 60)), "slices, side, side"),
        (lambda: operators.Radon((3, 8, 8), [0, 1], [4, 4]), "one for each slice"),
        (lambda: operators.Radon((8, 9), [0, 1]), "size must"),
        (lambda: operators.FourierRadon(8, [0, 1], geometry=operators.ConeBeam(50, 60)), "use operators.Radon"),
        (lambda: operators.ConeBeam(50, 60, row_spacing=0), "row_spacing must"),
    ],
)
def test_projector_rejects_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
