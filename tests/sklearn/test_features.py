import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression

from ampkit.sklearn import AMPRegressor, design, features
from ampkit.sklearn.features import Features


@pytest.fixture(params=["dense", "sparse", "compact", "matrix_free_sparse", "matrix_free_compact"])
def convert(request, monkeypatch):
    """Return a function that converts X, after selecting each storage and sampler for small inputs."""
    if "compact" in request.param:
        monkeypatch.setattr(features, "MAX_EXPANDED_SIZE", 0)
    if "matrix_free" in request.param:
        monkeypatch.setattr(design, "is_decomposable", lambda *_: False)
        monkeypatch.setattr(design, "MAX_FACTOR_SIZE", 0)
        monkeypatch.setattr(design, "MAX_FACTOR_RATIO", 0)
    return sparse.csr_array if "sparse" in request.param else np.float32


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(
    ("make_values", "expected_dtype"),
    [
        (lambda rng: rng.integers(3, size=(50, 9), dtype=np.int8), np.uint8),
        (lambda rng: rng.integers(-128, 128, (50, 9), dtype=np.int8), np.uint8),
        (lambda rng: rng.random((50, 9)) < 0.3, np.uint8),
        (lambda rng: np.float32((rng.integers(3, size=(50, 9)) - 0.37) / 0.61), np.uint8),
        (lambda rng: np.float32(np.c_[rng.integers(3, size=(50, 6)), rng.normal(5, 1e-2, (50, 3))]), np.float32),
    ],
)
def test_compact_features_match_dense_features(make_values, expected_dtype, center, rng, monkeypatch):
    X = make_values(rng)
    X[:, 2] = 1
    X[:, 4] = 0
    arguments = (X, rng.uniform(0.5, 2, 50), center, np.arange(9) == 1, np.nan)
    expected = Features.standardize(*arguments)
    monkeypatch.setattr(features, "MAX_EXPANDED_SIZE", 0)
    monkeypatch.setattr("ampkit.sklearn.compact.BLOCK_ENTRY_COUNT", 100)
    actual = Features.standardize(*arguments)
    assert actual.values.codes.dtype == expected_dtype
    np.testing.assert_array_equal(actual.indices, expected.indices)
    for name in ("scales", "means", "stds"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5, rtol=1e-5)
    restored = actual.multiply(np.diag(actual.scales)) + actual.shifts
    np.testing.assert_allclose(restored, X[:, actual.indices], atol=1e-4)
    np.testing.assert_allclose(np.eye(50) @ actual.values, actual.values.decode(slice(None), slice(None)), atol=1e-6)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_covariates_are_not_shrunk(convert, fit_intercept, rng):
    # Without an intercept, a mean that all features share would be confounded with that of a covariate.
    X = rng.integers(3, size=(300, 60)) - float(not fit_intercept)
    X[:, 1] += X[:, 0]
    X[:, 7] = rng.normal(50, 10, 300)
    y = X[:, [0, 1, 7]] @ [0.05, 1, 0.004] + 3 * fit_intercept + rng.standard_normal(300)
    model = AMPRegressor(covariates=[7, 0], fit_intercept=fit_intercept).fit(convert(X), y)
    columns = X[:, [0, 1, 7]] - fit_intercept * X[:, [0, 1, 7]].mean(0)
    expected = LinearRegression(fit_intercept=fit_intercept).fit(X[:, [0, 1, 7]], y)
    stds = np.sqrt(np.diag(np.linalg.inv(columns.T @ columns)))
    np.testing.assert_allclose(model.coef_[[0, 1, 7]] / stds, expected.coef_ / stds, atol=0.5)
    np.testing.assert_allclose(np.sqrt(model.coef_variance_[[0, 1, 7]]), stds, rtol=0.3)
    np.testing.assert_allclose((model.predict(convert(X)) - y) @ X[:, [0, 7]] / 300, 0, atol=1e-4)
    assert np.flatnonzero(model.inclusion_probability_ > 0.9).tolist() == [0, 1, 7]
    assert [members.tolist() for members in model.credible_sets_] == [[1]]


@pytest.mark.parametrize("container", [pd.DataFrame, sparse.csr_array])
def test_collinear_covariates_give_least_squares(container, rng):
    X = np.c_[np.eye(3)[np.arange(60) % 3], rng.standard_normal(60)]
    y = rng.standard_normal(60)
    model = AMPRegressor(covariates=np.ones(4, bool)).fit(container(X), y)
    np.testing.assert_allclose(model.predict(container(X)), LinearRegression().fit(X, y).predict(X), atol=1e-9)


def test_covariates_are_selected_by_name(rng):
    X = pd.DataFrame(rng.standard_normal((50, 3)), columns=["a", "age", "b"])
    y = rng.standard_normal(50)
    by_name, by_index = (AMPRegressor(covariates=selection).fit(X, y) for selection in (X.columns[1:2], [1]))
    np.testing.assert_array_equal(by_name.coef_, by_index.coef_)


@pytest.mark.parametrize("missing_value", [np.nan, -9])
def test_missing_values_are_imputed_and_widen_std(convert, missing_value, rng):
    complete = rng.integers(3, size=(1400, 30)).astype(float)
    y = complete[:, :2] @ [1, -1] + 0.5 * rng.standard_normal(1400)
    X = np.where(rng.random(complete.shape) < 0.03, missing_value, complete)
    X[:, 9] = missing_value
    X[900:, 0] = missing_value
    model = AMPRegressor(missing_values=missing_value).fit(convert(X[:400]), y[:400])
    np.testing.assert_allclose(model.coef_[[0, 1, 9]], [1, -1, 0], atol=0.1)
    mean, std = model.predict(convert(X), return_std=True)
    for rows in (slice(400, 900), slice(900, None)):
        assert np.sqrt(np.mean(((mean - y) / std)[rows] ** 2)) == pytest.approx(1, abs=0.15)


def test_masked_entries_are_missing(rng):
    X = np.ma.masked_array(rng.integers(3, size=(40, 5), dtype=np.int8), rng.random((40, 5)) < 0.1)
    y = X.data[:, 0] + rng.standard_normal(40)
    filled = X.astype(float).filled(np.nan)
    np.testing.assert_allclose(AMPRegressor().fit(X, y).predict(X), AMPRegressor().fit(filled, y).predict(filled))


def test_large_int8_design_is_not_expanded(rng):
    X = rng.integers(3, size=(1000, 6000), dtype=np.int8)
    X[:, 1001] = X[:, 1000]
    y = X[:, [5, 1000]] @ [1.0, -1.0] + rng.standard_normal(1000)
    model = AMPRegressor(max_iter=48, tol=0)
    model.fit(X, y)  # Compile the kernels before measuring.
    tracemalloc.start()
    model.fit(X, y).predict(X, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size * 4
    assert sorted(sorted(members) for members in model.credible_sets_) == [[5], [1000, 1001]]
