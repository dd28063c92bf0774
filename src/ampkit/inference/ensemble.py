"""A learned prior where one run is not enough: with few measurements, or behind an operator that does not mix.

Message passing then converges to one plausible signal, and reports only the variance around it. Runs from other
plausible starts find the others. What is left of the error is calibrated on signals that are drawn from the prior.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import lsq_linear

from ampkit.backend.arrays import (
    TINY_SINGLE,
    ProbeStream,
    compute_row_mean,
    compute_row_power,
    create_probe_rng,
    square_magnitude,
)
from ampkit.backend.types import Array
from ampkit.inference.calibration import Calibrator, simulate_measurements
from ampkit.inference.convergence import Controls
from ampkit.inference.initialization import Start, initialize_run
from ampkit.inference.outcome import Outcome, pool_diagnostics
from ampkit.solvers.base import Solver
from ampkit.steps import Estimate, SupportsSimulation

_MEMBER_COUNT = 5  # Each costs a run. Their spread has 4 degrees of freedom for each pattern of error.
_GAUSSIAN_DRAW_COUNT = 64  # They give the linear estimate's error, and cost a few products each.
_SYNTHETIC_NOISE_RANGE = 1e-4, 3e-2  # Of the measurements' standard deviation, when the noise is to be learned.
_PROJECTION_RIDGE = 1e-3  # A direction with an eigenvalue well above this counts as measured.
_WEIGHT_RIDGE = 0.1  # Keeps a feature that is zero on the prior's signals at its nominal weight.


class EnsembleCalibrator(Calibrator):
    """Pools several runs. With `is_fitted`, one trial on the prior's signals sets the weights for all later calls."""

    def __init__(self, solver: Solver, *, is_fitted: bool) -> None:
        super().__init__(solver)
        problem = self.problem
        assert isinstance(problem.step, SupportsSimulation)
        signals = problem.step.synthetic_signals
        assert signals is not None and problem.prior_moments is not None and problem.traits.unit is not None
        self._unit = problem.traits.unit
        self._signals = signals
        self._member_count = 1 if solver.models_correlations else _MEMBER_COUNT
        # Of the features in `recover`. The error of a mean of K draws is (K + 1) / (K - 1) times their spread.
        self._weights = np.array([1, (_MEMBER_COUNT + 1) / (_MEMBER_COUNT - 1), 0])
        rng = create_probe_rng(problem.spec.seed, 0, ProbeStream.ENSEMBLE)
        draws = problem.prior_moments.sample(_GAUSSIAN_DRAW_COUNT, rng)
        noise_std = self._compute_noise_levels(draws * self._unit)
        y = simulate_measurements(problem, draws * self._unit, noise_std, [rng] * len(draws), signals)
        self._linear_errors = draws - self._estimate_linearly(y).mean
        if is_fitted:
            self._fit_weights()

    def _fit_weights(self) -> None:
        """Regress each trial signal's error on its mean features, relative to its level. Fit the typical misfit too."""
        signals = self._signals
        count = len(signals)
        rngs = [create_probe_rng(self.problem.spec.seed, 1, ProbeStream.ENSEMBLE)] * count
        unit = np.full((count, 1), self._unit)
        noise_std = self._compute_noise_levels(signals)
        trial = self.run_trial(signals / unit, unit, noise_std, rngs, signals, np.arange(count), Controls())
        if self.problem.traits.trusts_variance:  # Any other step takes σ from the residual, and adapts by itself.
            baseline = np.quantile(np.nan_to_num(trial.outcome.misfit, nan=1), 0.75)
            self.misfit_baseline = float(np.clip(baseline, 1, 10))
        features = trial.outcome.variance.mean(1)
        errors = compute_row_mean(trial.errors)
        levels = features[:, :2].sum(1, keepdims=True) + errors + TINY_SINGLE
        matrix = np.vstack([np.nan_to_num(features / levels), _WEIGHT_RIDGE * np.eye(3)])
        targets = np.append(np.nan_to_num(errors / levels), _WEIGHT_RIDGE * self._weights)
        weights = lsq_linear(matrix, targets, bounds=([0.25, 0, 0], [4, 4, 2])).x
        # Real signals mislead a run more often than the prior's own do, so the members' spread always counts in full.
        self._weights = np.maximum(weights, [0, 1, 0])

    def _compute_noise_levels(self, signals: Array) -> Array:
        problem = self.problem
        if problem.noise_var is not None:
            return np.full(len(signals), problem.noise_var**0.5)
        norm = problem.normalization.norm
        std = norm * float((problem.source.apply(signals) / norm).var(0).mean()) ** 0.5
        return std * np.geomspace(*_SYNTHETIC_NOISE_RANGE, len(signals))

    def _estimate_linearly(self, y: Array) -> Estimate:
        return initialize_run(self.problem, y, np.arange(len(y)), None, True)[1].estimate

    def recover(self, y: Array, indices: Array, start: Start, controls: Controls) -> Outcome:
        """Pool the members, of which the first takes `start` and the callback.

        The variance has a last axis of three features: the members' own, their spread, and the squared distance
        from the linear estimate.
        """
        linear = self._estimate_linearly(y)
        members = [super().recover(y, indices, start, controls)]
        for error in self._linear_errors[1 : self._member_count]:
            perturbed = linear._replace(mean=linear.mean + error)
            members.append(super().recover(y, indices, perturbed, replace(controls, callback=None)))
        means = np.stack([member.mean for member in members])
        variances = np.stack([member.variance for member in members])
        weights = 1 / (
            variances.mean(2, keepdims=True, dtype=float) + TINY_SINGLE
        )  # A failed run has a large variance.
        weights /= weights.sum(0)
        mean = (weights * means).sum(0)
        spread = (weights * square_magnitude(means - mean)).sum(0)
        features = np.stack([(weights * variances).sum(0), spread, square_magnitude(linear.mean - mean)], -1)
        return pool_diagnostics(members)._replace(mean=mean, variance=features)

    def run(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Outcome:
        """Return the pooled outcome, blended with the linear estimate where their errors are alike."""
        outcome = self.recover(y, indices, start, controls)
        variance = outcome.variance @ self._weights
        offset = self._estimate_linearly(y).mean - outcome.mean
        # Of two estimates with known errors at a known distance, this combination has the least error.
        error = compute_row_mean(variance)
        distance = compute_row_power(offset) + TINY_SINGLE
        linear_error = np.maximum(square_magnitude(self._linear_errors).mean(), distance)
        share = np.clip((error - linear_error + distance) / (2 * distance), 0, 1)
        combined_error = (1 - share) * error + share * linear_error - share * (1 - share) * distance
        shift = share * self._remove_measured_part(offset)
        variance += square_magnitude(shift)  # The shift is an error where the prior was sure, and right.
        variance *= combined_error / (compute_row_mean(variance) + TINY_SINGLE)
        # The linear estimate can leave the range of the prior's signals.
        low = np.minimum(self._signals.min() / self._unit, outcome.mean)
        high = np.maximum(self._signals.max() / self._unit, outcome.mean)
        return outcome._replace(mean=np.clip(outcome.mean + shift, low, high), variance=variance)

    def _remove_measured_part(self, signals: Array) -> Array:
        problem = self.problem
        scaled = problem.to_solver_estimate(Estimate(signals, signals)).mean
        measured = problem.operator.solve_regularized(problem.operator.apply(scaled), _PROJECTION_RIDGE)
        return signals - problem.to_step_estimate(Estimate(measured, measured)).mean
