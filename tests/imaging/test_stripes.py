import numpy as np
import pytest
import skimage
from scipy import ndimage

from ampkit import operators
from ampkit.imaging import stripes

ANGLES = np.arange(120) * np.pi / 120
RADIUS = np.hypot(*np.mgrid[-80:80, -80:80])


def project(image):
    return operators.Radon(160, ANGLES).forward(image).reshape(120, 160)


@pytest.fixture
def views(rng):
    texture = 1 + ndimage.gaussian_filter(rng.standard_normal(RADIUS.shape), 2)
    rows, columns = np.mgrid[-80:80, -80:80]
    return project(0.01 * texture * (np.hypot(rows / 70, (columns - 8) / 45) < 1))


@pytest.mark.parametrize("image", [RADIUS < 50, abs(RADIUS - 50) < 1.5, RADIUS < 1.5], ids=["disc", "tube", "wire"])
def test_estimate_stripes_keeps_object_centered_on_axis(image, rng):
    clean = project(0.05 * image)
    noisy = clean + 0.01 * rng.standard_normal(clean.shape)
    assert abs(stripes.estimate_stripes(noisy, ANGLES, 80).correct(noisy) - noisy).max() < 0.01


def test_estimate_stripes_finds_dead_element_and_weak_neighbors(views, rng):
    gains = np.ones(160)
    gains[60:63] = 0.7, 0.1, 0.8
    fit = stripes.estimate_stripes(views * gains + 0.005 * rng.standard_normal(views.shape), ANGLES, 80)
    np.testing.assert_array_equal(np.flatnonzero(fit.is_dead), [61])
    np.testing.assert_allclose(fit.gains[60:63], gains[60:63], atol=0.05)
    assert abs(fit.correct(views * gains) - views)[:, ~fit.is_dead].mean(0).max() < 0.02


def test_refit_stripes_improves_on_first_estimate(views, rng):
    offsets = 0.01 * rng.standard_normal(160)
    readings = views + offsets + 0.005 * rng.standard_normal(views.shape)
    first = stripes.estimate_stripes(readings, ANGLES, 80)
    second = stripes.refit_stripes(first, readings, views, ANGLES)
    errors = [np.std((fit.correct(readings) - views).mean(0)) for fit in (first, second)]
    assert errors[1] < errors[0] < 0.7 * offsets.std()


@pytest.mark.parametrize("side", [32, 64])
def test_estimate_stripes_leaves_clean_phantom_unchanged(side, rng):
    phantom = np.pad(skimage.transform.resize(skimage.data.shepp_logan_phantom(), (side - 8, side - 8)), 4)
    views = operators.Radon(side, ANGLES).forward(0.1 * phantom).reshape(120, side)
    views += 0.01 * rng.standard_normal(views.shape)
    assert abs(stripes.estimate_stripes(views, ANGLES, side // 2).correct(views) - views).max() < 0.002
