import numpy as np
import pytest

from ampkit import metrics


@pytest.mark.parametrize("scale", [1, 1e-100])
def test_compute_correlation_matches_numpy(rng, scale):
    first, second = rng.standard_normal((2, 3, 50))
    expected = [np.corrcoef(*pair)[0, 1] for pair in zip(first, second, strict=True)]
    np.testing.assert_allclose(metrics.compute_correlation(scale * first, scale * second), expected)


def test_compute_correlation_is_zero_for_constant_row(rng):
    assert metrics.compute_correlation(np.ones((1, 8)), rng.standard_normal((1, 8))) == 0


def test_compute_mse_uses_complex_magnitude():
    assert metrics.to_decibels(metrics.compute_mse(np.array([[6 + 8j, 10j]]), np.zeros((1, 2)))) == pytest.approx(20)
