import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import ampkit
from ampkit import operators

TOP_HALF = operators.Mask((28, 28), np.arange(392))


def test_ensemble_calibrates_rbm_behind_mask(digits):
    x = digits[:40]
    result = ampkit.recover(x.reshape(40, -1)[:, :392], TOP_HALF, "mnist-grbm")
    assert result.converged.mean() > 0.9
    assert 0.5 < result.variance.mean() / np.mean((result.mean - x) ** 2) < 2
    assert result.variance[:, :14].mean() < 0.01 * result.variance[:, 14:].mean()


def test_rbm_with_few_measurements_matches_gaussian_and_is_calibrated(digits):
    examples, x = digits[40:].reshape(-1, 784), digits[:40].reshape(40, -1)
    A, mean, covariance = operators.random_matrix(15, 784), examples.mean(0), np.cov(examples.T)
    gaussian = mean + (x - mean) @ A.T @ np.linalg.solve(A @ covariance @ A.T, A @ covariance)
    result = ampkit.recover(x @ A.T, A, "mnist-grbm", noise_var=1e-8)
    mse = np.mean((result.mean.reshape(x.shape) - x) ** 2)
    assert mse < 1.1 * np.mean((gaussian - x) ** 2)
    assert 0.5 < mse / result.variance.mean() < 2


def test_ensemble_keeps_prior_nonnegative_and_calls_back_for_one_run(digits):
    A, iterations = operators.random_matrix(15, 784), []
    y = A @ digits[0].ravel()
    result = ampkit.recover(y, A, "mnist-grbm", noise_var=1e-8, callback=iterations.append)
    assert result.mean.min() >= 0
    assert [iterate.iteration for iterate in iterations].count(1) <= 2  # The solver and its fallback.


@pytest.mark.parametrize(("prior", "max_mse"), [("mnist-grbm", 0.007), ("mnist-factorized", 0.03)])
def test_learned_prior_behind_blur_is_not_overconfident(prior, max_mse, digits):
    A = gaussian_filter(np.eye(784).reshape(784, 28, 28), (0, 2, 2))[:, 1::3, 1::3].reshape(784, -1).T
    x = digits[:12].reshape(12, -1)
    result = ampkit.recover(x @ A.T, A, prior)
    errors = ((result.mean.reshape(x.shape) - x) ** 2).mean(1)
    assert errors.mean() < max_mse
    assert (errors < 4 * result.variance.mean((1, 2))).all()
