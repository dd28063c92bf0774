import numpy as np
import pytest
from sklearn.datasets import make_blobs

from ampkit.sklearn import AMPClassifier, AMPRegressor


def compute_error_and_coverage(model, X, y):
    mean, std = model.predict(X, return_std=True)
    return np.sqrt(np.mean((mean - y) ** 2)), np.mean(np.abs(mean - y) < 1.96 * std)


def test_rounded_duplicates_count_once(rng):
    X = rng.standard_normal((580, 200))
    y = 2 * X[:, :5].sum(1) + rng.standard_normal(580)
    model = AMPRegressor().fit(np.r_[X[:80], X[:3].round(6)], np.r_[y[:80], y[:3].round(6)])
    error, coverage = compute_error_and_coverage(model, X[80:], y[80:])
    assert error < 1.2 and coverage > 0.88


@pytest.mark.parametrize(("feature_std", "target_std"), [(1e-9, 0), (0.01, 0), (0.3, 0), (0.7, 0), (0, 0.1), (0.01, 1)])
def test_technical_replicates_keep_coverage(feature_std, target_std, rng):
    samples = np.r_[np.tile(np.arange(80), 3), 80:580]
    X = rng.standard_normal((580, 200))
    y = 2 * X[:, :5].sum(1) + rng.standard_normal(580)
    X = X[samples] + feature_std * rng.standard_normal((740, 200))
    y = y[samples] + target_std * rng.standard_normal(740)
    error, coverage = compute_error_and_coverage(AMPRegressor().fit(X[:240], y[:240]), X[240:], y[240:])
    optimal_error = np.sqrt(1 + target_std**2 + 20 * feature_std**2 / (1 + feature_std**2))
    assert error < 1.3 * optimal_error and coverage > 0.88


def test_replicates_do_not_narrow_coefficients_of_tall_design(rng):
    X = rng.standard_normal((100, 5))
    y = X.sum(1) + rng.standard_normal(100)
    model = AMPRegressor().fit(np.tile(X, (4, 1)) + 1e-3 * rng.standard_normal((400, 5)), np.tile(y, 4))
    assert model.coef_variance_.mean() == pytest.approx(model.noise_var_ / 100, rel=0.3)


@pytest.mark.parametrize("design", ["clusters", "one_hot"])
def test_groups_with_independent_noise_count_separately(design, rng):
    X = make_blobs(400, 50, centers=20, random_state=0)[0] if design == "clusters" else np.eye(40)[np.arange(400) % 40]
    y = X @ rng.standard_normal(X.shape[1]) + 0.1 * rng.standard_normal(400)
    model = AMPRegressor().fit(X[:200], y[:200])
    assert model.noise_var_ == pytest.approx(0.01, rel=0.35)
    assert compute_error_and_coverage(model, X[200:], y[200:])[0] < 0.14


def test_classifier_does_not_learn_from_replicates_of_noise(rng):
    X = rng.standard_normal((60, 100))
    replicates = np.tile(X, (4, 1)) + 0.05 * rng.standard_normal((240, 100))
    model = AMPClassifier().fit(replicates, np.tile(np.arange(60) % 2, 4))
    assert np.abs(model.predict_proba(rng.standard_normal((200, 100))) - 0.5).mean() < 0.15
