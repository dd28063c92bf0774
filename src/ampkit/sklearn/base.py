"""Input validation and fitted attributes that the regressor and the classifier share."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.sklearn.features import Features, Matrix
from ampkit.sklearn.posterior import (
    DEFAULT_MAX_ITERATION_COUNT,
    DEFAULT_TOLERANCE,
    ChainSummary,
    Posterior,
    find_credible_sets,
)


class LinearEstimator(BaseEstimator):  # type: ignore[misc]
    """A linear model with one `Posterior` for each output."""

    max_iter: int | None
    tol: float | None
    random_state: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_training_data(
        self, X: Any, y: Any, sample_weight: Any, **options: Any
    ) -> tuple[Matrix, Array, Array]:
        """Return `X`, `y` and the weights, without the rows of zero weight."""
        X, y = validate_data(self, X, y, accept_sparse="csc", dtype=np.float64, ensure_min_samples=2, **options)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        rows = np.flatnonzero(weights)
        return (X, y, weights) if len(rows) == len(y) else (X[rows], y[rows], weights[rows])

    def _validate_features(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)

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
        """Set the variable selection attributes, without the output axis if `squeeze`. Warn of an unconverged chain."""
        index = 0 if squeeze else slice(None)
        probabilities = np.array([summary.inclusion_probabilities for summary in summaries])
        self.inclusion_probability_: Array | None = features.expand(probabilities)[index]
        self.credible_sets_: Any = [find_credible_sets(summary, features, weights) for summary in summaries][index]
        self.n_iter_ = max(summary.iteration_count for summary in summaries)
        error, tolerance = max(summary.monte_carlo_error for summary in summaries), self._get_limits()[1]
        if error >= tolerance > 0:
            message = f"The relative Monte Carlo error is {error:.2g} after {self.n_iter_} iterations, above "
            warnings.warn(f"{message}tol={tolerance}. Increase max_iter.", ConvergenceWarning, stacklevel=3)
