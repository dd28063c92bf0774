"""Regression and classification on real data"""

import warnings
from functools import partial

import numpy as np
from harness import make_row, run_sections, time_call
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import ElasticNetCV, LassoCV, LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ampkit.sklearn import AMPClassifier, AMPRegressor

PEERS = {
    "RidgeCV": make_pipeline(StandardScaler(), RidgeCV(np.logspace(-6, 6, 49))),
    "LassoCV": make_pipeline(StandardScaler(), LassoCV(alphas=30, tol=1e-3)),
    "ElasticNetCV": make_pipeline(StandardScaler(), ElasticNetCV(alphas=30, tol=1e-3)),
    "PLS": GridSearchCV(PLSRegression(), {"n_components": [1, 2, 3, 5, 8, 12, 18]}, scoring="neg_mean_squared_error"),
}


def load_data_sets(options):
    """Return the arrays of each file in `regression/`, by the file's stem."""
    paths = sorted((options.data / "regression").glob("*.npz"))
    if not paths:
        raise FileNotFoundError(f"No .npz files in {options.data / 'regression'}")
    return {path.stem: {key: array.astype(float) for key, array in np.load(path).items()} for path in paths}


def compute_relative_mse(model, X, y):
    """Return the five-fold held-out MSE over the variance of `y`, and the seconds taken."""
    with warnings.catch_warnings(action="ignore"):
        predict = partial(cross_val_predict, model, X, y, cv=KFold(5, shuffle=True, random_state=0))
        predictions, seconds = time_call(predict, 1, warm_up=False)
    return np.mean((predictions.ravel() - y) ** 2) / y.var(), seconds


def benchmark_prediction(options):
    AMPRegressor().fit(np.eye(4), np.arange(4))  # Compile the kernels.
    models, errors, durations = {"ampkit": AMPRegressor(), **PEERS}, [], []
    for name, data in load_data_sets(options).items():
        error, seconds = np.transpose([compute_relative_mse(model, data["X"], data["y"]) for model in models.values()])
        errors.append(error / error[1:].min())
        durations.append(seconds)
        best_peer = {list(PEERS)[error[1:].argmin()]: error[1:].min()}
        yield make_row(f"{name}, {data['X'].shape}: five-fold MSE over the variance", error[0], best_peer)
    for quantity, values, unit in (
        ("MSE over the best peer's on each set, geometric mean", np.exp(np.log(errors).mean(0)), ""),
        ("the same, worst set", np.max(errors, 0), ""),
        ("total time", np.sum(durations, 0), " s"),
    ):
        yield make_row(quantity, values[0], dict(zip(PEERS, values[1:], strict=True)), unit=unit)


def benchmark_finemapping(options):
    data = load_data_sets(options)["n3finemapping"]
    X = data["X"] - data["X"].mean(0)
    signal = X @ data["true_coefficients"]
    with warnings.catch_warnings(action="ignore"):
        errors = [
            np.mean((model.fit(X, data["y"]).predict(X) - data["y"].mean() - signal) ** 2)
            for model in (AMPRegressor(), PEERS["LassoCV"])
        ]
    yield make_row("n3finemapping: MSE of `X @ coef_` against the true signal", errors[0], {"LassoCV": errors[1]})
    rng, hits, sizes = np.random.default_rng(0), [], []
    for effect_count in np.tile([1, 2, 3, 5], 15):
        indices = rng.choice(X.shape[1], effect_count, replace=False)
        signal = X[:, indices] / X[:, indices].std(0) @ rng.standard_normal(effect_count)
        y = signal / signal.std() * rng.choice([0.33, 0.5, 0.8]) + rng.standard_normal(len(X))
        credible_sets = AMPRegressor().fit(X, y).credible_sets_
        hits += [np.isin(indices, members).any() for members in credible_sets]
        sizes += [len(members) for members in credible_sets]
    yield make_row(f"165 simulated effects: share of {len(hits)} credible sets with a true effect", np.mean(hits))
    yield make_row("median size of those sets", np.median(sizes))


def benchmark_noise(options):
    rng = np.random.default_rng(0)
    counts = [
        np.sum(AMPRegressor().fit(data["X"], rng.standard_normal((len(data["X"]), 5))).inclusion_probability_ > 0.9)
        for data in load_data_sets(options).values()
    ]
    yield make_row(f"pure-noise targets, {5 * len(counts)} fits: inclusion probabilities above 0.9", sum(counts))


def benchmark_classification(options):
    data, folds = load_data_sets(options)["colon"], StratifiedKFold(5, shuffle=True, random_state=0)
    logistic_regression = partial(LogisticRegressionCV, scoring="neg_log_loss", random_state=0)
    models = {
        "ampkit": AMPClassifier(),
        "L1": make_pipeline(StandardScaler(), logistic_regression(l1_ratios=(1,), solver="liblinear")),
        "L2": make_pipeline(StandardScaler(), logistic_regression(l1_ratios=(0,))),
    }
    with warnings.catch_warnings(action="ignore"):
        losses = {
            name: log_loss(data["y"], cross_val_predict(model, data["X"], data["y"], cv=folds, method="predict_proba"))
            for name, model in models.items()
        }
    loss = losses.pop("ampkit")
    yield make_row("colon: five-fold log loss", loss, {f"LogisticRegressionCV, {key}": losses[key] for key in losses})


if __name__ == "__main__":
    run_sections(__doc__, benchmark_prediction, benchmark_finemapping, benchmark_noise, benchmark_classification)
