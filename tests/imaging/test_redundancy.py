import numpy as np
import pytest

from ampkit import imaging, operators
from ampkit.imaging.redundancy import measure_noise_var


def project_texture(angles, geometry, rng):
    image = rng.random((96, 96)) * np.clip((44 - np.hypot(*np.mgrid[-48:48, -48:48])) / 8, 0, 1)
    return operators.FourierRadon(96, angles, geometry=geometry).forward(image).reshape(1, len(angles), 96)


@pytest.mark.parametrize(("span", "geometry"), [(1, None), (-2, None), (2, operators.FanBeam(300, 300))])
def test_measure_noise_var_ignores_texture(span, geometry, rng):
    angles = np.arange(200) * span * np.pi / 200
    views = project_texture(angles, geometry, rng)
    views += 0.1 * rng.standard_normal(views.shape)
    assert measure_noise_var(views, angles, 48, geometry) == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize("angles", [np.arange(20) * np.pi / 20, np.linspace(0, 1.8, 200) ** 2])
def test_measure_noise_var_is_unbounded_for_few_or_uneven_views(angles, rng):
    assert measure_noise_var(project_texture(angles, None, rng), angles, 48, None) == np.inf


def test_reconstruct_ct_keeps_texture_out_of_noise(rng):
    angles = np.arange(120) * np.pi / 120
    views = project_texture(angles, None, rng)[0]
    result = imaging.reconstruct_ct(views + 0.1 * rng.standard_normal(views.shape), angles)
    assert result.learned["noise_intercept"] < 0.015
