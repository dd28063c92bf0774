import numpy as np
import pytest
from scipy import stats

from ampkit.sklearn import AMPRegressor
from ampkit.sklearn.noise import _fit_student, estimate_resolution


def test_student_fit_matches_scipy(rng):
    errors = 3 * rng.standard_t(3, 500)
    log_likelihood, squared_scale = _fit_student(errors**2, np.full(500, 1 / 500), 3)
    scale = stats.t.fit(errors, f0=3, floc=0)[2]
    assert squared_scale == pytest.approx(scale**2, rel=0.02)
    assert log_likelihood == pytest.approx(stats.t.logpdf(errors, 3, scale=scale).mean(), abs=1e-4)


def test_resolution_is_step_of_discrete_target(rng):
    counts = np.ones(400)
    assert estimate_resolution(rng.standard_normal(400), counts) == 0
    assert estimate_resolution(3.0 * (rng.random(400) < 0.3), counts) == 3
    assert 0.3 < estimate_resolution(rng.normal(0, 5, 400).round(), counts) < 1.5


@pytest.mark.parametrize(("shape", "count", "size"), [((200, 40), 10, 20), ((200, 40), 30, 1e4), ((80, 300), 3, 30)])
def test_regressor_ignores_outliers(shape, count, size, rng):
    X = rng.standard_normal((shape[0] + 500, shape[1]))
    y = X[:, :4] @ [2, -1, 1.5, 1] + rng.standard_normal(len(X))
    y[500 : 500 + count] += size * rng.uniform(1, 2, count)
    weights = np.r_[np.zeros(500), np.ones(shape[0])]
    model = AMPRegressor().fit(X, y, weights)
    mean, std = model.predict(X[:500], return_std=True)
    assert np.flatnonzero(model.outliers_).tolist() == list(range(500, 500 + count))
    assert np.sqrt(np.mean((mean - y[:500]) ** 2)) < 1.2
    assert 0.65 < np.std((mean - y[:500]) / std) < 1.25


def test_regressor_predicts_mean_of_skewed_noise(rng):
    X = rng.standard_normal((3000, 3))
    model = AMPRegressor().fit(X, X[:, 0] + rng.exponential(size=3000))
    assert model.intercept_ == pytest.approx(1, abs=0.06)
    assert model.noise_var_ == pytest.approx(1, rel=0.2)


def test_regressor_predicts_rate_of_rare_value(rng):
    X = rng.integers(2, size=(2000, 1)) + 0.01 * rng.standard_normal((2000, 1))
    y = rng.random(2000) < 0.02 + 0.1 * X[:, 0]
    np.testing.assert_allclose(AMPRegressor().fit(X, y).predict([[0], [1]]), [0.02, 0.12], atol=0.025)


def test_two_valued_target_is_not_interpolated(rng):
    """Each of 40 two-valued markers disagrees with the class in 6% of the rows, so some match 30 rows exactly."""
    y = rng.random(1030) < 0.3
    X = rng.standard_normal((1030, 1000))
    X[:, :40] = 3 * (y[:, None] ^ (rng.random((1030, 40)) < 0.06)) + 0.12 * X[:, :40]
    model = AMPRegressor().fit(X[:30], y[:30])
    mean, std = model.predict(X[30:], return_std=True)
    assert model.noise_var_ > 0.1 * y.var()
    assert np.abs((mean - y[30:]) / std).max() < 5
    assert np.mean((mean - y[30:]) ** 2) < 0.2 * y.var()


def test_noise_that_grows_with_prediction_is_not_discounted(rng):
    X = rng.uniform(0, 1, (2000, 1))
    y = np.exp(4 * X[:, 0]) * rng.uniform(0, 2, 2000)
    model = AMPRegressor().fit(X, y)
    assert model.coef_[0] == pytest.approx(np.polyfit(X[:, 0], y, 1)[0], rel=0.03)
    assert not model.outliers_.any()
