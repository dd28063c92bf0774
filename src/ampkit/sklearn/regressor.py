"""`AMPRegressor`."""

import warnings
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.recovery import recover
from ampkit.result import Result, Status
from ampkit.sklearn.base import LinearEstimator, drop_unweighted_rows
from ampkit.sklearn.chains import MAX_DRAW_COUNT, ChainSummary
from ampkit.sklearn.design import Design, MatrixFreeDesign, SpectralDesign, build_design
from ampkit.sklearn.features import Matrix, impute_means, scale_matrix, standardize_columns
from ampkit.sklearn.noise import estimate_resolution
from ampkit.sklearn.posterior import Posterior
from ampkit.sklearn.replicates import ReplicateFinder, count_observations, label_identical_rows
from ampkit.sklearn.sampler import MIN_NOISE_VARIANCE, Model
from ampkit.sklearn.target_fit import fit_target


class AMPRegressor(MultiOutputMixin, RegressorMixin, LinearEstimator):  # type: ignore[misc]
    """Bayesian linear regression with a few large effects and many small ones, and nothing to tune.

    Args:
        prior: A prior or denoiser for the coefficients, which `recover` then estimates. None samples the posterior
            of the default model, on standardised features.
        noise_var: The variance of the noise on a target of weight 1. None learns it.
        fit_intercept: Whether to fit a constant term.
        positive: Whether the coefficients must be non-negative.
        covariates: The columns whose coefficients are neither shrunk nor constrained: indices, names or a mask.
        missing_values: The value that marks a missing feature, in addition to NaN.
        max_iter: The iteration limit of each of the two chains.
        tol: Sampling stops when the Monte Carlo error of the fitted values is below this fraction of their posterior
            standard deviation. With a `prior`, it is the `tolerance` of `recover`.
        random_state: The seed of the sampler.

    Attributes:
        coef_: The posterior mean, shape (features,). For a 2-D `y`, this and the next six attributes have the
            targets first.
        coef_variance_: The posterior variance of each coefficient.
        intercept_: The constant term.
        noise_var_: The noise variance: as given, or as learned for a sample of average weight.
        inclusion_probability_: The probability that each feature has a large effect. With a `prior`, that of `result_`.
        credible_sets_: A list of index arrays. Each is a group of correlated features that contains a large effect
            with probability 0.95. None with a `prior`.
        outliers_: Whether each training sample's target is an outlier, which the fit all but ignores.
        n_iter_: The largest iteration count of any target.
        result_: The coefficients as a `Result`.
    """

    def __init__(
        self,
        prior: Any = None,
        *,
        noise_var: float | None = None,
        fit_intercept: bool = True,
        positive: bool = False,
        covariates: Any = None,
        missing_values: float = np.nan,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.prior = prior
        self.noise_var = noise_var
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.covariates = covariates
        self.missing_values = missing_values
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Args:
            X: An array, data frame or SciPy sparse matrix, shape (samples, features).
            y: The targets, shape (samples,) or (samples, targets). Each target has its own model.
            sample_weight: Non-negative weights, shape (samples,), inversely proportional to the noise variances.

        Raises:
            ValueError: If an input is infinite or has the wrong shape, or a parameter is out of range.
        """
        X, y, weights = self._validate_training_data(X, y, sample_weight, y_numeric=True, multi_output=True)
        y = np.asarray(y.toarray() if sparse.issparse(y) else y, dtype=float)
        outliers = np.zeros((y.size // len(y), len(y)), bool)
        has_weight = weights > 0
        X, y, weights = drop_unweighted_rows(X, y, weights)
        patterns = label_identical_rows(X)
        if not np.ptp(patterns) and not np.ptp(y, 0).any():
            raise ValueError("X and y have 1 sample that is distinct and has a positive weight, expected at least 2")
        if self.noise_var is not None:
            checks.check_number("noise_var", self.noise_var, 0)
        if self.prior is None:
            outliers[:, has_weight] = self._fit_default_model(X, y, weights, patterns)
        else:
            self._fit_prior(X, y, weights, patterns)
        self.outliers_ = outliers[0] if y.ndim == 1 else outliers
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the targets of `X`, shape (samples, features).

        Returns:
            The posterior mean, with the shape of `y`. With `return_std`, also the standard deviation of a new
            target of average weight, which includes the noise.
        """
        means, stds = self._compute_moments(X, return_std)
        index = 0 if self.coef_.ndim == 1 else slice(None)
        if not return_std:
            return means[index].T
        noise_stds = [[posterior.noise_std] for posterior in self._posteriors]
        return means[index].T, np.hypot(stds, noise_stds)[index].T

    def _set_posteriors(self, posteriors: list[Posterior], squeeze: bool) -> None:
        super()._set_posteriors(posteriors, squeeze)
        index = 0 if squeeze else slice(None)
        self.feature_means_ = posteriors[0].centers
        with np.errstate(over="ignore"):
            variances = np.square([posterior.noise_std for posterior in posteriors])
        self.noise_var_ = (variances if self.noise_var is None else np.full(len(variances), self.noise_var))[index]

    def _fit_default_model(self, X: Matrix, y: Array, weights: Array, patterns: Array) -> list[Array]:
        """Set the fitted attributes, and return each target's outliers."""
        limits = self._get_limits()
        seed = self._draw_seed()
        features = self._standardize_features(X, weights)
        replicate_finder = ReplicateFinder(features, weights, patterns)

        @lru_cache(maxsize=2)  # Targets with Gaussian noise share their weights.
        def get_design(row_weights: bytes) -> SpectralDesign | MatrixFreeDesign:
            return build_design(features.values, np.frombuffer(row_weights), self.fit_intercept, features.covariates)

        fits = []
        posteriors = []
        for column in y.reshape(len(y), -1).T:
            values, scale, shift = _standardize_target(column, weights, self.fit_intercept)
            observations, mean_weight = replicate_finder.weigh_rows(values)
            noise_variance = None
            if self.noise_var is not None:
                noise_variance = max(self.noise_var / mean_weight / scale / scale, MIN_NOISE_VARIANCE)
            resolution = estimate_resolution(values, observations.counts)
            model = Model(float(observations.counts.sum()), noise_variance, bool(self.positive), resolution)
            rng = np.random.default_rng(seed)
            fit = fit_target(features, values, observations, model, lambda row: get_design(row.tobytes()), limits, rng)
            posterior = fit.summary.posterior
            if not values.any():
                posterior = replace(posterior, coefficients=np.zeros(len(features.indices)))
            fits.append(fit)
            posteriors.append(posterior.restore_units(features, scale, shift))
        summaries = [fit.summary for fit in fits]
        self._set_posteriors(posteriors, y.ndim == 1)
        self._set_selection(summaries, features, weights, y.ndim == 1)
        self.result_ = self._build_result(summaries, np.array([fit.misfit for fit in fits]), limits[1])
        return [fit.is_outlier for fit in fits]

    def _build_result(self, summaries: list[ChainSummary], misfits: Array, tolerance: float) -> Result:
        index = 0 if self.coef_.ndim == 1 else slice(None)
        statuses = [Status.CONVERGED if run.is_converged(tolerance) else Status.STEP_LIMIT for run in summaries]
        return Result(
            mean=self.coef_,
            variance=self.coef_variance_,
            status=np.array(statuses, object)[index],
            iterations=np.array([summary.iteration_count for summary in summaries])[index],
            solver=np.full(len(summaries), "gibbs", object)[index],
            misfit=misfits[index],
            noise_var=self.noise_var_,
            learned={},
            history={},
            inclusion_probability=self.inclusion_probability_,
        )

    def _fit_prior(self, X: Matrix, y: Array, weights: Array, patterns: Array) -> None:
        if self._find_covariates().any():
            raise ValueError(f"covariates is {self.covariates!r}, expected None: a prior covers every coefficient")
        self._standardize_features(X, weights)
        X = impute_means(X, weights, self.missing_values)
        target_labels = label_identical_rows(y.reshape(len(y), -1))
        mean_weight = weights.sum() / count_observations(patterns, target_labels, weights).sum()
        weights = weights / mean_weight
        noise_variance = None if self.noise_var is None else self.noise_var / mean_weight
        seed = self._draw_seed()
        design = build_design(X, weights, self.fit_intercept)
        centered_targets, offsets, _ = zip(*map(design.center_targets, y.reshape(len(y), -1).T), strict=True)
        A = design.matrix if isinstance(design, SpectralDesign) else design.build_operator()
        targets = np.array(centered_targets)
        if self.fit_intercept:
            # Centring removes one dimension, which would otherwise count as a noiseless measurement.
            basis = _build_complement_basis(design.root_weights / design.weight_sum**0.5)
            A = basis @ A
            targets = (basis @ targets.T).T
        self.result_ = result = recover(
            targets[0] if y.ndim == 1 else targets,
            A,
            self.prior,
            noise_var=noise_variance,
            nonnegative=self.positive,
            max_iterations=self.max_iter,
            tolerance=self.tol,
            progress=False,
            seed=seed,
        )
        # In regression, learned noise that explains most of y is not a failure.
        accepted = {Status.CONVERGED} | ({Status.DOES_NOT_FIT} if self.noise_var is None else set())
        for status in sorted(set(np.ravel(result.status)) - accepted):
            warnings.warn(f"recover ended with the status '{status}'", ConvergenceWarning, stacklevel=3)
        means = result.mean.reshape(len(targets), -1)
        variances = result.variance.reshape(len(targets), -1)
        noise_variances = np.maximum(np.ravel(result.noise_var), MIN_NOISE_VARIANCE * (targets**2).mean(1) + 1e-300)
        posteriors = []
        rng = np.random.default_rng(seed)
        for mean, variance, offset, noise_std in zip(means, variances, offsets, noise_variances**0.5, strict=True):
            scales = np.sqrt(variance, dtype=float)
            scaled_design = build_design(scale_matrix(X, scales / noise_std), weights, self.fit_intercept)
            deviations = scales * _draw_unit_deviations(scaled_design, rng) / MAX_DRAW_COUNT**0.5
            offset_std = self.fit_intercept * noise_std / design.weight_sum**0.5
            posteriors.append(Posterior(mean, deviations, design.centers, offset, offset_std, noise_std))
        self._set_posteriors(posteriors, y.ndim == 1)
        self.coef_variance_ = variances.reshape(self.coef_.shape)
        self.n_iter_ = int(np.max(result.iterations))
        self.inclusion_probability_ = result.inclusion_probability
        self.credible_sets_ = None


def _standardize_target(y: Array, weights: Array, center: bool) -> tuple[Array, float, float]:
    """Return `(y - shift) / scale`, the scale and the shift. A constant target becomes 0."""
    target = standardize_columns(y[:, None], weights, center)
    if not len(target.indices):
        return np.zeros(len(y)), abs(y[0]) or 1.0, y[0]
    return np.asarray(target.values)[:, 0], target.scales[0], target.shifts[0]


def _build_complement_basis(unit_vector: Array) -> LinearOperator:
    """Return orthonormal rows that span the complement of a positive `unit_vector`: a Householder reflection's."""
    size = len(unit_vector)
    normal = np.r_[unit_vector[0] + 1, unit_vector[1:]] / (unit_vector[0] + 1) ** 0.5

    def multiply(values: Array) -> Array:
        return np.asarray(values[1:] - np.multiply.outer(normal[1:], normal @ values))

    def correlate(values: Array) -> Array:
        return np.insert(values, 0, 0, axis=0) - np.multiply.outer(normal, normal[1:] @ values)

    return LinearOperator((size - 1, size), multiply, correlate, multiply, float, correlate)


def _draw_unit_deviations(design: Design, rng: np.random.Generator) -> Array:
    """Draw from the posterior under the isotropic Gaussian prior that makes its average variance 1.

    `recover` reports marginal variances only. Predictions also need the correlations, because the data determine some
    sums of coefficients much better than any one coefficient.
    """
    feature_count = len(design.centers)
    if not isinstance(design, SpectralDesign):
        return rng.standard_normal((MAX_DRAW_COUNT, feature_count))
    candidates = np.geomspace(1, 1e6, 121)
    fitted_counts = np.sum(1 - 1 / (1 + np.outer(candidates, design.eigenvalues)), axis=1)
    variance = candidates[np.abs(candidates * (1 - fitted_counts / feature_count) - 1).argmin()]
    return np.array([design.draw_deviation(variance, variance, rng) for _ in range(MAX_DRAW_COUNT)])
