"""Input validation and fitted attributes that the regressor and the classifier share."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.sklearn.chains import DEFAULT_MAX_ITERATION_COUNT, DEFAULT_TOLERANCE, MAX_DISAGREEMENT, ChainSummary
from ampkit.sklearn.compact import split_into_blocks
from ampkit.sklearn.credible_sets import find_credible_sets
from ampkit.sklearn.features import Features, Matrix, scale_matrix, split_missing
from ampkit.sklearn.posterior import Posterior

# Input of these types is not converted. Any other becomes the first.
_INPUT_OPTIONS: Any = {
    "dtype": [np.float64, np.float32, np.float16, np.int8, np.uint8, np.int16, np.uint16, np.bool_],
    "ensure_all_finite": "allow-nan",
}


class LinearEstimator(BaseEstimator):  # type: ignore[misc]
    """A linear model with one `Posterior` for each output."""

    covariates: Any
    fit_intercept: bool
    missing_values: float
    max_iter: int | None
    tol: float | None
    random_state: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def _validate_training_data(
        self, X: Any, y: Any, sample_weight: Any, **options: Any
    ) -> tuple[Matrix, Array, Array]:
        """Return `X`, `y` and the weights."""
        if not isinstance(self.missing_values, Real):
            raise TypeError(f"missing_values is {self.missing_values!r}, expected a number or NaN")
        X = _fill_masked(X)
        X, y = validate_data(self, X, y, accept_sparse="csc", ensure_min_samples=2, **_INPUT_OPTIONS, **options)
        return X, y, _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)

    def _standardize_features(self, X: Matrix, weights: Array) -> Features:
        """Return the standardised `X`, and store the moments that replace a missing value."""
        features = Features.standardize(X, weights, self.fit_intercept, self._find_covariates(), self.missing_values)
        self._imputed_means = features.expand(features.means)
        self._imputed_stds = features.expand(features.stds)
        return features

    def _find_covariates(self) -> Array:
        """Return whether each column is one of `covariates`."""
        is_covariate = np.zeros(self.n_features_in_, bool)
        selection = np.ravel([] if self.covariates is None else np.asarray(self.covariates).tolist())
        if selection.dtype.kind == "U":
            names = getattr(self, "feature_names_in_", [])
            if unknown := sorted(set(selection.tolist()) - set(names)):
                raise ValueError(f"covariates has {unknown}, expected column names of the data frame X")
            return np.isin(names, selection)
        if len(selection):
            try:
                is_covariate[selection] = True
            except IndexError:
                expected = f"indices, names or a boolean mask of the {len(is_covariate)} columns of X"
                raise ValueError(f"covariates is {self.covariates!r}, expected {expected}") from None
        return is_covariate

    def _compute_moments(self, X: Any, with_std: bool) -> tuple[Array, Array]:
        """Return each linear function's posterior mean and standard deviation, with shape (outputs, samples).

        The standard deviation is 0 unless `with_std`. It includes the variance of the missing features.
        """
        check_is_fitted(self)
        X = validate_data(self, _fill_masked(X), accept_sparse="csr", reset=False, **_INPUT_OPTIONS)
        means, stds = np.zeros((2, len(self._posteriors), X.shape[0]))
        coefficients = np.atleast_2d(self.coef_)
        row_size = X.shape[1] if isinstance(X, np.ndarray) else X.nnz // X.shape[0]
        draw_count = with_std * len(self._posteriors[0].deviations)
        for rows in split_into_blocks(X.shape[0], row_size + draw_count, min_item_count=128):
            block, is_missing = split_missing(X[rows], self.missing_values)
            if is_missing is not None:
                block = block + scale_matrix(is_missing, self._imputed_means)
            means[:, rows] = (block @ coefficients.T + self.intercept_).T
            for index, posterior in enumerate(self._posteriors if with_std else []):
                stds[index, rows] = posterior.compute_std(block)
                if is_missing is not None:
                    ratios = posterior.coefficients * self._imputed_stds / posterior.noise_std
                    missing_std = posterior.noise_std * np.sqrt(is_missing @ ratios**2)
                    stds[index, rows] = np.hypot(stds[index, rows], missing_std)
        return means, stds

    def _get_limits(self) -> tuple[int, float]:
        """Return the validated `max_iter` and `tol`."""
        return (
            DEFAULT_MAX_ITERATION_COUNT if self.max_iter is None else checks.check_integer("max_iter", self.max_iter),
            DEFAULT_TOLERANCE if self.tol is None else checks.check_number("tol", self.tol, 0),
        )

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _set_posteriors(self, posteriors: list[Posterior], squeeze: bool) -> None:
        """Set the coefficient attributes, without the output axis if `squeeze`."""
        index = 0 if squeeze else slice(None)
        self._posteriors = posteriors
        self.coef_ = np.array([posterior.coefficients for posterior in posteriors])[index]
        with np.errstate(over="ignore"):
            self.coef_variance_ = np.array([(posterior.deviations**2).sum(0) for posterior in posteriors])[index]
        self.intercept_ = np.array([posterior.intercept for posterior in posteriors])[index]

    def _set_selection(self, summaries: list[ChainSummary], features: Features, weights: Array, squeeze: bool) -> None:
        """Set the variable selection attributes, without the output axis if `squeeze`. Warn of unconverged chains."""
        index = 0 if squeeze else slice(None)
        covariate_probabilities = np.ones(features.covariates.shape[1])
        probabilities = [np.r_[summary.inclusion_probabilities, covariate_probabilities] for summary in summaries]
        self.inclusion_probability_: Array | None = features.expand(np.array(probabilities))[index]
        self.credible_sets_: Any = [find_credible_sets(run.supports, features, weights) for run in summaries][index]
        self.n_iter_ = max(summary.iteration_count for summary in summaries)
        error = max(summary.monte_carlo_error for summary in summaries)
        disagreement = max(summary.disagreement for summary in summaries)
        tolerance = self._get_limits()[1]
        if tolerance and disagreement > MAX_DISAGREEMENT:
            cause = f"Two chains have not mixed: a feature's inclusion probabilities differ by {disagreement:.2f}"
        elif tolerance and error >= tolerance:
            cause = f"The relative Monte Carlo error is {error:.2g}, above tol={tolerance},"
        else:
            return
        warnings.warn(f"{cause} after {self.n_iter_} iterations. Increase max_iter.", ConvergenceWarning, stacklevel=3)


def drop_unweighted_rows(X: Matrix, y: Array, weights: Array) -> tuple[Matrix, Array, Array]:
    """Return `X`, `y` and `weights` without the rows of zero weight."""
    rows = np.flatnonzero(weights)
    return (X, y, weights) if len(rows) == len(y) else (X[rows], y[rows], weights[rows])


def _fill_masked(X: Any) -> Any:
    """Return a masked array with NaN for its masked entries, which scikit-learn would read as data."""
    if not isinstance(X, np.ma.MaskedArray):
        return X
    return np.ma.filled(X.astype(np.promote_types(X.dtype, np.float16)), np.nan)
