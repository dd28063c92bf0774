"""`AMPRegressor`."""

import warnings
from dataclasses import replace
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
from ampkit.sklearn.base import LinearEstimator
from ampkit.sklearn.design import Design, SpectralDesign, build_design
from ampkit.sklearn.features import Features, Matrix, count_observations, scale_matrix
from ampkit.sklearn.posterior import MAX_DRAW_COUNT, ChainSummary, Posterior, run_until_converged
from ampkit.sklearn.sampler import MIN_NOISE_VARIANCE, Model, build_sampler


class AMPRegressor(MultiOutputMixin, RegressorMixin, LinearEstimator):  # type: ignore[misc]
    """Bayesian linear regression with a few large effects and many small ones, and nothing to tune.

    Args:
        prior: A prior or denoiser for the coefficients, which `recover` then estimates. None samples the posterior
            of the default model, on standardised features.
        noise_var: The variance of the noise on a target of weight 1. None learns it.
        fit_intercept: Whether to fit a constant term.
        positive: Whether the coefficients must be non-negative.
        max_iter: The iteration limit.
        tol: Sampling stops when the Monte Carlo error of the fitted values is below this fraction of their posterior
            standard deviation. With a `prior`, it is the `tolerance` of `recover`.
        random_state: The seed of the sampler.

    Attributes:
        coef_: The posterior mean, shape (features,). For a 2-D `y`, this and the next five attributes have the
            targets first.
        coef_variance_: The posterior variance of each coefficient.
        intercept_: The constant term.
        noise_var_: The noise variance: as given, or as learned for a sample of average weight.
        inclusion_probability_: The probability that each feature has a large effect. With a `prior`, that of `result_`.
        credible_sets_: A list of index arrays. Each is a group of correlated features that contains a large effect
            with probability 0.95. None with a `prior`.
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
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.prior = prior
        self.noise_var = noise_var
        self.fit_intercept = fit_intercept
        self.positive = positive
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
            ValueError: If an input is not finite or has the wrong shape, or a parameter is out of range.
        """
        X, y, weights = self._validate_training_data(X, y, sample_weight, y_numeric=True, multi_output=True)
        y = np.asarray(y.toarray() if sparse.issparse(y) else y, dtype=float)
        observation_count = count_observations(X, y, weights)
        if observation_count < 2:
            raise ValueError("X and y have 1 sample that is distinct and has a positive weight, expected at least 2")
        mean_weight = weights.sum() / observation_count
        noise_variance = None
        if self.noise_var is not None:
            noise_variance = checks.check_number("noise_var", self.noise_var, 0) / mean_weight
        fit_model = self._fit_default_model if self.prior is None else self._fit_prior
        fit_model(X, y, weights / mean_weight, noise_variance)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the targets of `X`, shape (samples, features).

        Returns:
            The posterior mean, with the shape of `y`. With `return_std`, also the standard deviation of a new
            target of average weight, which includes the noise.
        """
        X = self._validate_features(X)
        mean = X @ self.coef_.T + self.intercept_
        if not return_std:
            return np.asarray(mean)
        stds = [np.hypot(posterior.compute_std(X), posterior.noise_std) for posterior in self._posteriors]
        return mean, np.column_stack(stds).reshape(mean.shape)

    def _set_posteriors(self, posteriors: list[Posterior], squeeze: bool) -> None:
        super()._set_posteriors(posteriors, squeeze)
        index = 0 if squeeze else slice(None)
        self.feature_means_ = posteriors[0].centers
        with np.errstate(over="ignore"):
            variances = np.square([posterior.noise_std for posterior in posteriors])
        self.noise_var_ = (variances if self.noise_var is None else np.full(len(variances), self.noise_var))[index]

    def _fit_default_model(self, X: Matrix, y: Array, weights: Array, noise_variance: float | None) -> None:
        (max_iteration_count, tolerance), seed = self._get_limits(), self._draw_seed()
        features = Features.standardize(X, weights, self.fit_intercept)
        design = build_design(features.values, weights, self.fit_intercept)
        summaries, posteriors, misfits = [], [], []
        for column in y.reshape(len(y), -1).T:
            target = Features.standardize(column[:, None], weights, self.fit_intercept)
            if len(target.indices):
                values, scale, shift = target.values[:, 0], target.scales[0], target.shifts[0]
            else:
                values, scale, shift = np.zeros(len(y)), abs(column[0]) or 1.0, column[0]
            variance = None if noise_variance is None else max(noise_variance / scale / scale, MIN_NOISE_VARIANCE)
            model = Model(design.weight_sum, variance, bool(self.positive))
            sampler = build_sampler(design, values, model, np.random.default_rng(seed))
            summaries.append(run_until_converged(sampler, max_iteration_count, tolerance))
            posterior = summaries[-1].posterior
            if not len(target.indices):
                posterior = replace(posterior, coefficients=np.zeros(len(features.indices)))
            residual = values - features.values @ posterior.coefficients - posterior.intercept
            misfits.append(np.average(residual**2, weights=weights) / posterior.noise_std**2)
            posteriors.append(posterior.restore_units(features, scale, shift))
        self._set_posteriors(posteriors, y.ndim == 1)
        self._set_selection(summaries, features, weights, y.ndim == 1)
        self.result_ = self._build_result(summaries, np.array(misfits), tolerance)

    def _build_result(self, summaries: list[ChainSummary], misfits: Array, tolerance: float) -> Result:
        index = 0 if self.coef_.ndim == 1 else slice(None)
        statuses = [Status.CONVERGED if run.monte_carlo_error < tolerance else Status.STEP_LIMIT for run in summaries]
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

    def _fit_prior(self, X: Matrix, y: Array, weights: Array, noise_variance: float | None) -> None:
        seed, design = self._draw_seed(), build_design(X, weights, self.fit_intercept)
        centered_targets, offsets = zip(*map(design.center_targets, y.reshape(len(y), -1).T), strict=True)
        A, targets = design.matrix, np.array(centered_targets)
        if self.fit_intercept:
            # Centring removes one dimension, which would otherwise count as a noiseless measurement.
            basis = _build_complement_basis(design.root_weights / design.weight_sum**0.5)
            A, targets = basis @ A, (basis @ targets.T).T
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
        means, variances = result.mean.reshape(len(targets), -1), result.variance.reshape(len(targets), -1)
        noise_variances = np.maximum(np.ravel(result.noise_var), MIN_NOISE_VARIANCE * (targets**2).mean(1) + 1e-300)
        posteriors, rng = [], np.random.default_rng(seed)
        for mean, variance, offset, noise_std in zip(means, variances, offsets, noise_variances**0.5, strict=True):
            scales = np.sqrt(variance, dtype=float)
            scaled_design = build_design(scale_matrix(X, scales / noise_std), weights, self.fit_intercept)
            deviations = scales * _draw_unit_deviations(scaled_design, rng) / MAX_DRAW_COUNT**0.5
            offset_std = self.fit_intercept * noise_std / design.weight_sum**0.5
            posteriors.append(Posterior(mean, deviations, design.centers, offset, offset_std, noise_std))
        self._set_posteriors(posteriors, y.ndim == 1)
        self.coef_variance_, self.n_iter_ = variances.reshape(self.coef_.shape), int(np.max(result.iterations))
        self.inclusion_probability_, self.credible_sets_ = result.inclusion_probability, None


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
