import numpy as np
import pytest
from scipy import integrate, sparse, stats
from scipy.special import expit, softmax
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

from ampkit.sklearn import AMPClassifier, classifier
from ampkit.sklearn.softmax import average_softmax


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([AMPClassifier(max_iter=24)])
def test_classifier_passes_estimator_checks(estimator, check, monkeypatch):
    # The checks fit about a hundred models, so shorten the fixed part of each fit.
    monkeypatch.setattr(classifier, "UPDATE_COUNT", 3)
    monkeypatch.setattr(classifier, "UPDATE_ITERATION_COUNT", 8)
    check(estimator)


@pytest.mark.parametrize(("mean", "std"), [(0.5, 0.01), (-3, 1), (6, 4)])
def test_average_softmax_matches_quadrature(mean, std):
    def integrate_normal(function):
        return integrate.quad(lambda z: function(mean + std * z) * stats.norm.pdf(z), -10, 10)[0]

    log_probabilities, slopes = average_softmax(np.array([[0.0], [mean]]), np.array([[0.0], [std**2]]))
    assert np.exp(log_probabilities[1]) == pytest.approx(integrate_normal(expit), abs=5e-5)
    assert slopes[1] == pytest.approx(integrate_normal(stats.logistic.pdf), abs=2e-4)


def test_average_softmax_is_softmax_without_variance(rng):
    means = 3 * rng.standard_normal((7, 50))
    means[0, 0] = 900
    log_probabilities, _ = average_softmax(means, np.zeros_like(means))
    np.testing.assert_allclose(np.exp(log_probabilities), softmax(means, 0), atol=3e-4)


def test_classifier_matches_maximum_likelihood_on_tall_data(rng):
    X = rng.standard_normal((4000, 3)) * [1, 10, 0.1] + 2
    y = rng.random(4000) < expit((X - 2) @ [1, -0.2, 15] - 2)
    model, expected = AMPClassifier().fit(X, y), LogisticRegression(alpha=0, tol=1e-8, max_iter=999).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=0.02)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=0.01)


@pytest.mark.parametrize("class_count", [2, 4])
def test_classifier_is_calibrated(class_count, rng):
    X = rng.standard_normal((4400, 100))
    truth = softmax(2 * X[:, :class_count], axis=1)
    y = np.array(list("abcd"))[(truth.cumsum(1) < rng.random((4400, 1))).sum(1)]
    model = AMPClassifier().fit(X[:400], y[:400])
    probabilities = model.predict_proba(X[400:])
    assert log_loss(y[400:], probabilities) < log_loss(y[400:], truth[400:]) + 0.04
    assert probabilities.max(1).mean() == pytest.approx(model.score(X[400:], y[400:]), abs=0.04)
    is_selected = np.atleast_2d(model.inclusion_probability_).max(0) > 0.9
    assert np.flatnonzero(is_selected).tolist() == list(range(class_count))


def test_classifier_predicts_base_rate_from_noise(rng):
    X, y = rng.standard_normal((200, 300)), np.arange(100) < 25
    model = AMPClassifier().fit(X[:100], y)
    assert np.abs(model.predict_proba(X[100:])[:, 1] - 0.25).mean() < 0.07
    assert model.credible_sets_ == []


def test_classifier_is_confident_on_separable_classes(rng):
    y = np.arange(200) % 2
    X = rng.standard_normal((200, 5)) + 10 * y[:, None]
    assert log_loss(y[100:], AMPClassifier().fit(X[:100], y[:100]).predict_proba(X[100:])) < 0.03


def test_classifier_fits_large_sparse_input(rng):
    X = sparse.hstack([rng.standard_normal((900, 1)), sparse.random_array((900, 1500), density=0.01, rng=rng)], "csr")
    y = rng.random(900) < expit(2 * X[:, [0]].toarray().ravel())
    model = AMPClassifier(max_iter=90, tol=0).fit(X, y)
    assert model.coef_[0, 0] == pytest.approx(2, rel=0.25)
    assert [members.tolist() for members in model.credible_sets_] == [[0]]


def test_classifier_is_confident_on_many_separable_classes():
    X, y = make_blobs(600, 10, centers=20, random_state=0)
    model = AMPClassifier(max_iter=48, tol=0).fit(X[:200], y[:200])
    assert log_loss(y[200:], model.predict_proba(X[200:])) < 0.06
    assert np.abs(model.coef_).max() < 10


@pytest.mark.parametrize("class_count", [3, 4])
def test_classifier_keeps_class_of_zero_weight(class_count, rng):
    y = np.arange(40) % class_count
    X = rng.standard_normal((40, 3)) + 3 * y[:, None]
    model = AMPClassifier(max_iter=24, tol=0).fit(X, y, sample_weight=y != 1)
    expected = AMPClassifier(max_iter=24, tol=0).fit(X[y != 1], y[y != 1]).predict_proba(X)
    assert model.classes_.tolist() == list(range(class_count))
    assert model.coef_.shape == model.inclusion_probability_.shape == (class_count, 3)
    np.testing.assert_allclose(model.predict_proba(X), np.insert(expected, 1, 0, axis=1), atol=1e-9)


def test_classifier_does_not_shrink_covariates(rng):
    X = rng.standard_normal((600, 40))
    y = rng.random(600) < expit(0.15 * X[:, 3] + 0.5)
    expected = LogisticRegression(alpha=0).fit(X[:, [3]], y).coef_[0, 0]
    X[::10, 5] = np.nan
    assert AMPClassifier(covariates=[3]).fit(X, y).coef_[0, 3] == pytest.approx(expected, rel=0.1)
