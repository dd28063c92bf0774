import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import integrate, sparse
from scipy.ndimage import gaussian_filter1d
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from ampkit import priors
from ampkit.sklearn import AMPRegressor


@pytest.fixture
def problem(rng):
    X = rng.standard_normal((101, 30))
    return X, X[:, :3] @ [2, -1, 1.5] + 4 + 0.5 * rng.standard_normal(101)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([AMPRegressor(max_iter=48)])
def test_regressor_passes_estimator_checks(estimator, check):
    check(estimator)


def test_regressor_selects_true_effects(problem):
    model = AMPRegressor().fit(*problem)
    np.testing.assert_allclose(model.coef_[:3], [2, -1, 1.5], atol=0.15)
    assert np.flatnonzero(model.inclusion_probability_ > 0.9).tolist() == [0, 1, 2]
    assert sorted(members.tolist() for members in model.credible_sets_) == [[0], [1], [2]]
    X, y = problem
    assert model.noise_var_ == pytest.approx(np.var(y - X[:, :3] @ [2, -1, 1.5]), rel=0.1)
    assert model.intercept_ == pytest.approx(4, abs=0.15)
    assert model.result_.converged


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("value", [0.0, 0.1, 1e9 / 3])
def test_regressor_ignores_constant_feature(problem, container, value):
    X, y = problem
    X[:, 7] = value
    X[::2, 7] = np.nextafter(value, value * 2)
    model = AMPRegressor(max_iter=60, tol=0).fit(container(X), y)
    assert model.coef_[7] == model.inclusion_probability_[7] == 0


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_regressor_handles_constant_data(problem, container):
    X, y = problem
    np.testing.assert_array_equal(AMPRegressor().fit(container(X), np.full(101, 0.1)).predict(X), 0.1)
    mean, std = AMPRegressor().fit(container(np.ones_like(X)), y).predict(X, return_std=True)
    np.testing.assert_allclose(mean, y.mean())
    np.testing.assert_allclose(std, y.std(), rtol=0.1)


@pytest.mark.parametrize(("feature_scale", "target_scale"), [(1, 1e-200), (1e200, 1e200), (1e-200, 1)])
def test_regressor_is_scale_equivariant(problem, feature_scale, target_scale):
    X, y = problem
    model = AMPRegressor(max_iter=60, tol=0)
    expected = model.fit(X, y).predict(X, return_std=True)
    actual = model.fit(X * feature_scale, y * target_scale).predict(X * feature_scale, return_std=True)
    np.testing.assert_allclose(np.divide(actual, target_scale), expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(60, 20), (60, 200)])
def test_regressor_solves_noiseless_problem(shape, rng):
    X = rng.standard_normal(shape)
    X[:, 5] = X[:, 0]
    model = AMPRegressor().fit(X, X[:, :3] @ [1, 2, 3])
    np.testing.assert_allclose([model.coef_[[0, 5]].sum(), *model.coef_[1:3]], [1, 2, 3], atol=1e-5)


@pytest.mark.parametrize("kind", ["sparse", "dense", "smooth", "categorical"])
def test_regressor_predictive_std_is_calibrated(kind, rng):
    X, density = (rng.standard_normal((1200, 300)) + 3) * np.geomspace(0.1, 10, 300), 0.1
    if kind == "smooth":
        X = gaussian_filter1d(rng.standard_normal((1200, 100)), 5)
    elif kind == "categorical":
        X, density = np.hstack([np.eye(4)[rng.integers(4, size=1200)] for _ in range(5)]), 0.5
    coefficients = rng.standard_normal(X.shape[1]) * (0.05 if kind == "dense" else rng.random(X.shape[1]) < density)
    y = X / X.std(0) @ coefficients + 7 + 0.5 * rng.standard_normal(1200)
    mean, std = AMPRegressor().fit(X[:200], y[:200]).predict(X[200:], return_std=True)
    assert np.std(mean - y[200:]) < (0.95 if kind == "dense" else 0.7)
    assert np.std((mean - y[200:]) / std) == pytest.approx(1, abs=0.2)


def test_regressor_matches_ridge_behind_dominant_baseline(rng):
    concentrations = rng.standard_normal((500, 15))
    spectra = gaussian_filter1d(rng.standard_normal((15, 80)), 3)
    X = concentrations @ spectra + 100 * rng.standard_normal((500, 1)) + 1e-3 * rng.standard_normal((500, 80))
    y = concentrations[:, 0] + 0.2 * rng.standard_normal(500)
    errors = [
        np.mean((model.fit(X[:100], y[:100]).predict(X[100:]) - y[100:]) ** 2)
        for model in (AMPRegressor(), RidgeCV(np.logspace(-6, 6, 49)))
    ]
    assert errors[0] < 1.1 * errors[1]


def test_regressor_selects_many_effects_in_tall_design(rng):
    X = rng.standard_normal((5000, 120))
    model = AMPRegressor().fit(X, X[:, :60].sum(1) + rng.standard_normal(5000))
    assert np.flatnonzero(model.inclusion_probability_ > 0.9).tolist() == list(range(60))


def test_regressor_finds_nothing_in_noise(rng):
    X = gaussian_filter1d(rng.standard_normal((50, 500)), 3)
    model = AMPRegressor().fit(X, rng.standard_normal((50, 4)))
    assert model.inclusion_probability_.max() < 0.9
    assert model.noise_var_.min() > 0.3


def test_credible_sets_group_indistinguishable_features(problem, rng):
    X, y = problem
    X[:, 10] = -X[:, 0]
    X[:, 11] = X[:, 0] + 1e-3 * rng.standard_normal(101)
    model = AMPRegressor().fit(X, y)
    assert sorted(sorted(members) for members in model.credible_sets_) == [[0, 10, 11], [1], [2]]
    np.testing.assert_allclose(model.inclusion_probability_[[0, 10, 11]], 0.36, atol=0.15)


def test_regressor_weights_are_relative_precisions(rng):
    X, noise_stds = rng.standard_normal((80, 120)), np.repeat([0.1, 5], 40)
    y = X[:, 0] + noise_stds * rng.standard_normal(80)
    model, scaled = (AMPRegressor().fit(X, y, scale / noise_stds**2) for scale in (1, 1e-6))
    assert model.coef_[0] == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(scaled.coef_, model.coef_, atol=1e-8)


def test_regressor_noise_survives_duplicate_rows(rng):
    X, y = rng.standard_normal((40, 100)), rng.standard_normal(40)
    assert AMPRegressor().fit(np.tile(X, (3, 1)), np.tile(y, 3)).noise_var_ > 0.3


def test_regressor_counts_ties_in_replicated_design(rng):
    X = rng.integers(2, size=(2000, 2)).astype(float)
    y = rng.random(2000) < 0.3 + 0.3 * X[:, 0]
    model = AMPRegressor().fit(X, y)
    assert model.coef_[0] == pytest.approx(LinearRegression().fit(X, y).coef_[0], abs=0.01)
    assert model.coef_variance_[0] == pytest.approx(4 * 0.225 / 2000, rel=0.4)


def test_regressor_fits_targets_independently(problem):
    X, y = problem
    model = AMPRegressor().fit(X, np.column_stack([X[:, 9] - y, y]))
    np.testing.assert_allclose(model.coef_[1], AMPRegressor().fit(X, y).coef_)
    assert model.inclusion_probability_.shape == (2, 30)
    assert [len(sets) for sets in model.credible_sets_] == [4, 3]
    assert pickle.loads(pickle.dumps(model)).predict(X, return_std=True)[1].shape == (101, 2)


@pytest.mark.parametrize("shape", [(101, 30), (20, 30)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_regressor_sparse_input_matches_dense(problem, shape, fit_intercept, rng):
    X, y = problem[0][: shape[0]].clip(0), problem[1][: shape[0]]
    X[:, 4] += 1e8 * fit_intercept
    model, weights = AMPRegressor(fit_intercept=fit_intercept, max_iter=60, tol=0), rng.uniform(0.5, 2, len(y))
    expected = model.fit(X, y, weights).coef_
    np.testing.assert_allclose(model.fit(sparse.csr_matrix(X), y, weights).coef_, expected, atol=1e-6)


@pytest.mark.parametrize("positive", [False, True])
def test_regressor_does_not_densify(positive, rng):
    X = sparse.random_array((3000, 8000), density=0.005, format="csr", rng=rng)
    y = X[:, :4] @ np.full(4, 5.0) + 0.3 * rng.standard_normal(3000)
    model = AMPRegressor(positive=positive, max_iter=90, tol=0)
    model.fit(X[:600, :2000], y[:600])  # Compile the kernel before measuring.
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 8000 * 8 / 4
    assert np.flatnonzero(model.inclusion_probability_ > 0.9).tolist() == [0, 1, 2, 3]
    assert model.noise_var_ == pytest.approx(0.09, rel=0.2)


def test_regressor_positive_constrains_coefficients(problem):
    model = AMPRegressor(positive=True).fit(*problem)
    assert model.coef_.min() >= 0
    np.testing.assert_allclose(model.coef_[:3], [2, 0, 1.5], atol=0.3)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_regressor_uses_given_prior(container, rng):
    prior = priors.GaussBernoulli(0.1)
    X = rng.standard_normal((600, 200)) + 1
    y = X @ prior.sample(200, rng) + 7 + 0.5 * rng.standard_normal(600)
    model = AMPRegressor(prior, noise_var=0.25).fit(container(X[:120]), y[:120], rng.uniform(0.9, 1.1, 120))
    mean, std = model.predict(X[120:], return_std=True)
    assert model.noise_var_ == 0.25
    assert np.std(mean - y[120:]) < 0.8
    assert np.std((mean - y[120:]) / std) == pytest.approx(1, abs=0.25)


def test_regressor_warns_at_iteration_limit(problem):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = AMPRegressor(max_iter=5).fit(*problem)
    assert (model.n_iter_, model.result_.status) == (5, "step limit")


@pytest.mark.parametrize(
    "parameters", [{"max_iter": 0}, {"tol": -1}, {"noise_var": -1}, {"covariates": [30]}, {"covariates": ["age"]}]
)
def test_regressor_rejects_invalid_parameter(problem, parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        AMPRegressor(**parameters).fit(*problem)


@pytest.mark.parametrize("degree", [3, 5])
def test_regressor_selects_lorenz_terms(degree, rng):
    def compute_derivative(_, state):
        x, y, z = state
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    times = np.arange(0, 10, 0.002)
    states = integrate.solve_ivp(compute_derivative, (0, 10), [-8, 8, 27], t_eval=times, rtol=1e-8, atol=1e-8).y.T
    observed = states + 0.01 * rng.standard_normal(states.shape)
    library = PolynomialFeatures(degree, include_bias=False)
    model = AMPRegressor().fit(library.fit_transform(observed), np.gradient(observed, times, axis=0, edge_order=2))
    selected = [set(library.get_feature_names_out()[row > 0.5]) for row in model.inclusion_probability_]
    assert selected == [{"x0", "x1"}, {"x0", "x1", "x0 x2"}, {"x2", "x0 x1"}]


def test_regressor_warns_of_unmixed_chains(problem, monkeypatch):
    for module in ("base", "chains"):
        monkeypatch.setattr(f"ampkit.sklearn.{module}.MAX_DISAGREEMENT", 0)
    with pytest.warns(ConvergenceWarning, match="not mixed"):
        assert not AMPRegressor(max_iter=200).fit(*problem).result_.converged
