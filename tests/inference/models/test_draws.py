import pickle

import numpy as np
import pytest
from scipy import fft, stats

import ampkit
from ampkit import denoisers, operators, posterior, priors

PRIOR = priors.GaussBernoulli(0.1)


def test_inclusion_probability_matches_bayes_rule(rng):
    y = PRIOR.sample(300, rng) + 0.3 * rng.standard_normal(300)
    slab, spike = 0.1 * stats.norm.pdf(y, 0, 1.09**0.5), 0.9 * stats.norm.pdf(y, 0, 0.3)
    result = ampkit.recover(y, np.eye(300), PRIOR, noise_var=0.09)
    np.testing.assert_allclose(result.inclusion_probability, slab / (slab + spike), atol=0.01)


@pytest.mark.parametrize("prior", ["mnist-grbm", "mnist-support", "mnist-factorized"])
def test_inclusion_probability_finds_digit_support(prior, digits):
    A, x = operators.random_matrix(400, 784), digits[0].ravel()
    probability = ampkit.recover(A @ x, A, prior).inclusion_probability
    assert np.mean((probability.ravel() > 0.5) == (x > 0)) > 0.97


@pytest.mark.parametrize(
    "options", [{"prior": denoisers.SoftThreshold()}, {"prior": priors.Discrete()}, {"basis": "dct"}]
)
def test_inclusion_probability_is_none_without_spike(options, sparse_problem):
    assert ampkit.recover(*sparse_problem[:2], max_iterations=3, **options).inclusion_probability is None


@pytest.mark.parametrize("is_dense", [True, False])
def test_sample_matches_gaussian_posterior(is_dense, rng, monkeypatch):
    monkeypatch.setattr(posterior, "_MAX_DENSE_ENTRIES", 10_000 * is_dense)
    A = operators.random_matrix(30, 40, seed=rng)
    y = A @ rng.standard_normal(40) + 0.1 * rng.standard_normal(30)
    covariance = np.linalg.inv(A.T @ A / 0.01 + np.eye(40))
    draws = ampkit.recover(y, A, priors.GaussBernoulli(1.0), noise_var=0.01).sample(2000)
    directions = np.stack([np.ones(40), A[0], np.eye(40)[0]])
    ratios = (draws @ directions.T).var(0) / np.diag(directions @ covariance @ directions.T)
    np.testing.assert_allclose(ratios, 1, atol=0.35)


def test_sample_keeps_zeros_and_fits_measurements(rng):
    A, x = operators.random_matrix(100, 200, seed=rng), PRIOR.sample((2, 200), rng)
    y = x @ A.T + 0.03 * rng.standard_normal((2, 100))
    result = ampkit.recover(y, A)
    draws = result.sample(200, seed=1)
    assert draws.shape == (200, 2, 200)
    np.testing.assert_allclose((draws != 0).mean(0), result.inclusion_probability, atol=0.02)
    assert 0.6 < np.mean((draws - result.mean) ** 2) / result.variance.mean() < 1.6
    assert np.std(draws @ A.T - y) < 0.045
    np.testing.assert_array_equal(result.sample(3, seed=1), result.sample(3, seed=1))


def test_sample_covers_window_means_of_smooth_signals(rng):
    A = operators.random_matrix(40, 128, seed=rng)
    x = fft.idct(rng.standard_normal((12, 128)) / (1 + np.arange(128) / 4), norm="ortho")
    result = ampkit.recover(x @ A.T, A)
    draws = result.sample(100)
    windows, expected = (values.reshape(*values.shape[:-1], 8, 16).mean(-1) for values in (draws, x))
    assert 0.7 < np.std((windows.mean(0) - expected) / windows.std(0)) < 1.5
    noise_stds = np.sqrt(result.noise_var)
    assert np.median(noise_stds) < 0.01
    assert (np.std((draws - x) @ A.T, axis=(0, 2)) < 1.5 * noise_stds + 1e-5).all()


def test_sample_rejects_results_without_posterior(sparse_problem):
    y, A, _ = sparse_problem
    for result in (ampkit.recover(y, A, denoisers.SoftThreshold()), pickle.loads(pickle.dumps(ampkit.recover(y, A)))):
        with pytest.raises(ValueError, match="no posterior draws"):
            result.sample(3)
    with pytest.raises(ValueError, match="count"):
        ampkit.recover(y, A).sample(0)
