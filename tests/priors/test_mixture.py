import numpy as np
import pytest
from scipy import stats

import ampkit
from ampkit import priors
from ampkit.priors.mixture_fit import correct_eigenvalues


def draw_smooth_signals(count, rng, size=96):
    """Gaussian signals whose variances span ten decades."""
    basis = np.linalg.qr(np.random.default_rng(1).standard_normal((size, size)))[0]
    return 3 + rng.standard_normal((count, size)) * np.geomspace(1, 1e-5, size) @ basis


@pytest.mark.parametrize("rank", [2, None])
def test_mixture_posterior_matches_dense_algebra(rank, rng):
    X = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 10)) + rng.integers(3, size=(300, 1))
    X += 0.3 * rng.standard_normal((300, 10))
    prior = priors.GaussianMixture(3, rank).fit(X)
    components, unit = prior._components, prior.unit
    for A in (rng.standard_normal((4, 10)), np.eye(10)):
        y, weights, means, second_moments = A @ X[0] + 0.5 * rng.standard_normal(len(A)), [], [], []
        for k in range(3):
            axes, center = components.axes[k] @ components.basis, components.means[k] * unit
            covariance = unit**2 * (axes.T * components.axis_variances[k] @ axes + components.floors[k] * np.eye(10))
            y_covariance = A @ covariance @ A.T + 0.25 * np.eye(len(A))
            gain = covariance @ A.T @ np.linalg.inv(y_covariance)
            weights.append(components.weights[k] * stats.multivariate_normal(A @ center, y_covariance).pdf(y))
            means.append(center + gain @ (y - A @ center))
            second_moments.append(np.diag(covariance - gain @ A @ covariance) + means[-1] ** 2)
        mean, second_moment = (np.average(values, 0, weights) for values in (means, second_moments))
        actual = ampkit.recover(y, A, prior, noise_var=0.25) if len(A) == 4 else prior.denoise(y, 0.5)
        np.testing.assert_allclose(actual.mean, mean, atol=1e-3)
        np.testing.assert_allclose(actual.variance, second_moment - mean**2, rtol=0.02)


def test_correct_eigenvalues_matches_true_variances(rng):
    true_variances = np.geomspace(1, 1e-3, 100)
    X = rng.standard_normal((130, 100)) * true_variances**0.5
    X -= X.mean(0)
    eigenvalues, vectors = np.linalg.eigh(X.T @ X / 129)
    expected = true_variances @ vectors**2
    actual = correct_eigenvalues(eigenvalues, (X @ vectors) ** 2, 129)
    assert np.abs(np.log(actual / expected)).mean() < 0.3 < 0.6 < np.abs(np.log(eigenvalues / expected)).mean()


@pytest.mark.parametrize("components", [1, None])
@pytest.mark.parametrize("example_count", [80, 400])
@pytest.mark.parametrize("noise_var", [None, 0])
def test_mixture_matches_one_gaussian_with_calibrated_variance(components, example_count, noise_var, rng):
    X, x, A = draw_smooth_signals(example_count, rng), draw_smooth_signals(200, rng), rng.random((48, 96)) < 0.5
    mean, covariance = X.mean(0), np.cov(X.T)
    linear = mean + np.linalg.solve(A @ covariance @ A.T, A @ (x - mean).T).T @ A @ covariance
    result = ampkit.recover(x @ A.T, A, priors.GaussianMixture(components).fit(X), noise_var=noise_var)
    error = np.mean((result.mean - x) ** 2)
    assert error < 1.15 * np.mean((linear - x) ** 2)
    assert 0.5 < error / result.variance.mean() < 2


def test_mixture_distinguishes_large_signal_from_noise(rng):
    prior, A = priors.GaussianMixture(1).fit(draw_smooth_signals(400, rng)), rng.standard_normal((48, 96))
    x = draw_smooth_signals(20, rng)
    large = ampkit.recover((3 + 10 * (x - 3)) @ A.T, A, prior)
    noisy = ampkit.recover(x @ A.T + 0.3 * rng.standard_normal((20, 48)), A, prior)
    assert np.median(large.noise_var) < 0.01
    assert 0.03 < np.median(noisy.noise_var) < 0.2


def test_mixture_merges_small_clusters(rng):
    X = rng.standard_normal((60, 8))
    X[0] *= 100
    prior = priors.GaussianMixture(60).fit(X)
    assert prior.arrays["weights"].min() >= 5 / 60


def test_mixture_stores_no_axis_along_one_example(rng):
    X = rng.standard_normal((12, 4000)) * np.geomspace(1, 2, 12)[:, None]
    basis = priors.GaussianMixture().fit(X).arrays["basis"]
    assert np.abs(basis @ X.T / np.linalg.norm(X, axis=1)).max() < 0.85


@pytest.mark.parametrize("shape", [(12, 2000), (100, 300), (400, 20)])
def test_mixture_predicts_total_variance_of_new_signals(shape, rng):
    prior = priors.GaussianMixture(1).fit(rng.standard_normal(shape))
    assert 0.85 < prior.sample(200).var(0).mean() < 1.4  # The kernel overestimates when examples are few.
