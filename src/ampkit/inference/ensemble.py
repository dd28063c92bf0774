"""A learned prior where one run is not enough: with few measurements, or behind an operator that does not mix.

Message passing then settles on one plausible signal, and reports only the variance around it. Runs from other plausible
starts find the others. What is left of the error is calibrated on signals that are drawn from the prior.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from ampkit.backend.arrays import compute_row_mean, compute_row_power, create_probe_rng, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.calibration import simulate_measurements
from ampkit.inference.initialization import Start, initialize_run
from ampkit.inference.outcome import Outcome, pool_diagnostics
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, SupportsSimulation

# From measurements, indices, a start, and the misfit that is typical of this operator.
type MemberRunner = Callable[[Array, Array, Start, float], Outcome]

_MEMBER_COUNT = 5  # Each costs a run. Their spread has 4 degrees of freedom for each pattern of error.
_GAUSSIAN_DRAW_COUNT = 64  # They give the linear estimate's error, and cost a few products each.
_SYNTHETIC_NOISE_RANGE = 1e-4, 3e-2  # Of the measurements' standard deviation, when the noise is to be learned.
_PROJECTION_RIDGE = 1e-3  # A direction with an eigenvalue well above this counts as measured.
_MAX_MISFIT_BASELINE = 10.0
# Of `_Pooled.features`. The error of a mean of K draws is (K + 1) / (K - 1) times their spread.
_NOMINAL_WEIGHTS, _WEIGHT_BOUNDS = np.array([1.0, 1.5, 0.0]), ([0.25, 0, 0], [4, 4, 2])
_WEIGHT_RIDGE = 0.1  # Keeps a feature that is zero on the prior's signals at its nominal weight.


class _Pooled(NamedTuple):
    outcome: Outcome
    features: Array  # (batch, N, 3): the members' variance, their spread, and the squared `linear_offset`.
    linear_offset: Array  # The linear estimate minus the pooled mean.


class PriorEnsemble:
    """Prepared, and perhaps calibrated, once, after which `run` may be called from any thread."""

    def __init__(self, problem: Problem, depends_on_start: bool) -> None:
        assert isinstance(problem.step, SupportsSimulation)
        signals, prior, unit = problem.step.synthetic_signals, problem.prior_moments, problem.traits.unit
        assert signals is not None and prior is not None and unit is not None
        self.problem, self.signals, self.unit = problem, signals, unit
        self.member_count = _MEMBER_COUNT if depends_on_start else 1
        self.weights, self.misfit_baseline = _NOMINAL_WEIGHTS, 1.0
        rng = create_probe_rng(problem.spec.seed, 0, 4)
        draws = prior.sample(_GAUSSIAN_DRAW_COUNT, rng)
        self.linear_errors = draws - self._estimate_linearly(self._measure_signals(draws * unit, rng)).mean

    def calibrate(self, run_member: MemberRunner) -> None:
        """Fit the weights and the typical misfit on signals that are drawn from the prior."""
        y = self._measure_signals(self.signals, create_probe_rng(self.problem.spec.seed, 1, 4))
        outcome, features, _ = self._pool(y, np.arange(len(y)), None, run_member)
        if self.problem.traits.trusts_variance:  # Any other step takes σ from the residual, and adapts by itself.
            baseline = np.quantile(np.nan_to_num(outcome.misfit, nan=1), 0.75)
            self.misfit_baseline = float(np.clip(baseline, 1, _MAX_MISFIT_BASELINE))
        errors = compute_row_power(outcome.mean - self.signals / self.unit)
        self.weights = _fit_feature_weights(features.mean(1), errors)

    def _measure_signals(self, signals: Array, rng: np.random.Generator) -> Array:
        problem, norm = self.problem, self.problem.normalization.norm
        if problem.noise_var is None:
            std = norm * float((problem.source.apply(signals) / norm).var(0).mean()) ** 0.5
            noise_stds = std * np.geomspace(*_SYNTHETIC_NOISE_RANGE, len(signals))
        else:
            noise_stds = np.full(len(signals), problem.noise_var**0.5)
        cases = zip(signals, noise_stds, strict=True)
        return np.stack([simulate_measurements(problem, *case, rng, self.signals) for case in cases])

    def run(self, y: Array, indices: Array, start: Array | None, run_member: MemberRunner) -> Outcome:
        """Return the pooled and calibrated outcome. The first member takes the user's `start`."""
        outcome, features, offset = self._pool(y, indices, start, run_member)
        variance = features @ self.weights
        # Of two estimates with known errors at a known distance, this combination has the least error.
        error, distance = compute_row_mean(variance), compute_row_power(offset) + 1e-30
        linear_error = np.maximum(square_magnitude(self.linear_errors).mean(), distance)
        share = np.clip((error - linear_error + distance) / (2 * distance), 0, 1)
        combined_error = (1 - share) * error + share * linear_error - share * (1 - share) * distance
        operator = self.problem.normalization.operator
        scaled = self.problem.to_solver_estimate(Estimate(offset, offset)).mean
        measured = operator.solve_regularized(operator.apply(scaled), _PROJECTION_RIDGE)
        offset = offset - self.problem.to_step_estimate(Estimate(measured, measured)).mean
        variance += square_magnitude(share * offset)  # The shift is an error where the prior was sure, and right.
        variance *= combined_error / (compute_row_mean(variance) + 1e-30)
        # The linear estimate can leave the range of the prior's signals.
        low = np.minimum(self.signals.min() / self.unit, outcome.mean)
        high = np.maximum(self.signals.max() / self.unit, outcome.mean)
        return outcome._replace(mean=np.clip(outcome.mean + share * offset, low, high), variance=variance)

    def _estimate_linearly(self, y: Array) -> Estimate:
        return initialize_run(self.problem, y, np.arange(len(y)), None, True)[1].estimate

    def _pool(self, y: Array, indices: Array, start: Array | None, run_member: MemberRunner) -> _Pooled:
        linear = self._estimate_linearly(y)
        starts = (linear._replace(mean=linear.mean + error) for error in self.linear_errors[1 : self.member_count])
        members = [run_member(y, indices, first, self.misfit_baseline) for first in (start, *starts)]
        means, variances = np.stack([m.mean for m in members]), np.stack([m.variance for m in members])
        # A run that has lost the signal has a large variance.
        weights = 1 / (variances.mean(2, keepdims=True, dtype=float) + 1e-30)
        weights /= weights.sum(0)
        mean = (weights * means).sum(0)
        parts = (weights * variances).sum(0), (weights * square_magnitude(means - mean)).sum(0)
        features = np.stack([*parts, square_magnitude(linear.mean - mean)], -1)
        return _Pooled(pool_diagnostics(members)._replace(mean=mean), features, linear.mean - mean)


def _fit_feature_weights(features: Array, errors: Array) -> Array:
    """Regress (batch, 1) mean squared errors on (batch, 3) mean features, with each signal relative to its level."""
    levels = features[:, :2].sum(1, keepdims=True) + errors + 1e-30
    matrix = np.vstack([np.nan_to_num(features / levels), _WEIGHT_RIDGE * np.eye(3)])
    targets = np.append(np.nan_to_num(errors / levels), _WEIGHT_RIDGE * _NOMINAL_WEIGHTS)
    # Real signals mislead a run more often than the prior's own do, so the members' spread always counts in full.
    return np.maximum(lsq_linear(matrix, targets, _WEIGHT_BOUNDS).x, [0, 1, 0])
