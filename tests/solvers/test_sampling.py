import numpy as np
import pytest
from scipy import stats
from scipy.ndimage import gaussian_filter

import ampkit
from ampkit.annealing import Gaussian

BLUR = gaussian_filter(np.eye(784).reshape(784, 28, 28), (0, 2, 2))[:, 1::3, 1::3].reshape(784, -1).T


def test_sampler_deblurs_and_flags_anomaly(digits):
    pytest.importorskip("torch")
    x = digits[:7].reshape(7, -1).copy()
    x[-1] = 1 - x[-1]
    result = ampkit.recover(x @ BLUR.T, BLUR, "mnist-best", noise_var=1e-8)
    assert set(result.solver) == {"sampling"}
    assert result.status.tolist() == ["converged"] * 6 + ["does not fit"]
    error = np.mean((result.mean[:6].reshape(6, -1) - x[:6]) ** 2)
    assert error < 0.005
    assert 0.5 < result.variance[:6].mean() / error < 2


def test_level_covariance_matches_gaussian_posterior(rng):
    prior = Gaussian(np.zeros(9), rng.random(9), rng.standard_normal((3, 9)))
    exact = np.linalg.inv(np.linalg.inv(np.diag(prior.diagonal) + prior.factors.T @ prior.factors) + np.eye(9) / 0.49)
    np.testing.assert_allclose(prior.condition_on_noisy_copy(0.7).apply_covariance(np.eye(9)), exact, atol=1e-12)


def test_annealed_draws_match_examples(digits):
    pytest.importorskip("torch")
    drawn = ampkit.load_prior("mnist-best").sample(24)
    assert drawn.shape == (24, 28, 28)
    assert drawn.mean() == pytest.approx(digits.mean(), rel=0.25)
    assert np.mean(np.abs(drawn) < 0.02) == pytest.approx(np.mean(digits < 0.02), abs=0.05)
    assert stats.pearsonr(drawn.std(0).ravel(), digits.std(0).ravel()).statistic > 0.9
    with pytest.raises(ValueError, match="cannot draw signals"):
        ampkit.load_prior("photo-best").sample(1)
