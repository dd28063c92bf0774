"""Whether a finished estimate fits the data, which is separate from whether the iteration converged."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, compute_row_dot, compute_row_mean, compute_row_power
from ampkit.backend.types import Array
from ampkit.channels import Channel
from ampkit.inference.outcome import STATUS_CODES
from ampkit.result import Status
from ampkit.solvers.base import Fit, Observations
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, SupportsLearning

_NEGLIGIBLE_RESIDUAL = 1e-9  # Relative to the measurements' power. A smaller residual is never a misfit.
_MIN_RESOLVABLE_NOISE = 1e-4  # Likewise, for a learned prior.
# With learned noise, these two together mean "does not fit", although neither would alone.
_SUSPECT_ANOMALY_SCORE = 1.1
_SUSPECT_MISFIT = 1.25
# With few measurements, whatever a learned prior cannot express looks like noise. So it does not fit where it needs
# some noise and predicts the measurements poorly. These are shares of their power; lower ones reject more noisy data.
_MIN_CONFOUNDED_NOISE = 0.005
_MAX_UNPREDICTED = 0.13
_UNRESOLVED_RAMP = 0.15, 0.35  # Over these shares of unresolved signal, learned noise comes to count as error too.


class Diagnosis(NamedTuple):
    """(batch, 1) columns."""

    status: Array
    misfit: Array
    inflation: Array  # A factor for the variance.
    is_determined: Array


class _Residuals(NamedTuple):
    """Mean squares over the measurements, as (batch, 1) columns."""

    misfit: Array
    power: Array  # Of y.
    unexplained: Array  # The part of `power` that is put down to noise.
    is_too_large: Array | bool = False  # Whether the signal is larger than the prior allows.


def diagnose_fit(problem: Problem, estimate: Estimate, data: Observations, fit: Fit, status: Array) -> Diagnosis:
    """Compare the residuals of `estimate` with their prediction, and worsen the column `status` where they differ."""
    floor = _NEGLIGIBLE_RESIDUAL * data.power + 30 * (0 if problem.noise_var else data.min_noise_var)
    mean, variance, *_ = problem.to_solver_estimate(estimate)
    error = problem.compute_seen_mean(variance) / problem.rate
    residuals = _compute_residuals(problem, mean, error, data, fit, floor)
    misfit = residuals.misfit
    if estimate.anomaly_score is not None:  # A network's variance grows on anomalies, and would hide their misfit.
        misfit = misfit * np.maximum(estimate.anomaly_score, 1)
    significant_misfit = misfit / (1 + 8 / problem.operator.shape[0])  # Few measurements give a rough misfit.

    is_wrong = ~(significant_misfit < problem.traits.defaults.misfit_limit)
    if fit.model_error is not None:
        is_wrong |= fit.model_error > 1
    if problem.learns_noise:
        is_wrong |= _does_noise_hide_error(problem, residuals, error, fit)
        if estimate.anomaly_score is not None:
            is_wrong |= (estimate.anomaly_score > _SUSPECT_ANOMALY_SCORE) & (significant_misfit > _SUSPECT_MISFIT)
    status = np.where(is_wrong, np.maximum(status, STATUS_CODES[Status.DOES_NOT_FIT]), status)

    inflation = _compute_inflation(problem, error, data, fit, floor)
    inflation = np.where((status == STATUS_CODES[Status.DIVERGED]) | ~np.isfinite(inflation), 1, inflation)
    # While the signal's own error fills the residual, y cannot tell noise from signal, or one prior from another.
    is_determined = error < 3 * fit.noise_var + _MIN_RESOLVABLE_NOISE * residuals.power
    is_determined &= compute_row_mean(estimate.variance) < 0.25 * data.batch.power
    return Diagnosis(status, misfit, inflation, is_determined & (status == STATUS_CODES[Status.CONVERGED]))


def _compute_residuals(
    problem: Problem, mean: Array, error: Array, data: Observations, fit: Fit, floor: Array
) -> _Residuals:
    # With little noise even a wrong estimate fits y. The solver's residual is out of sample, so it does not.
    misfit = (fit.residual + floor) / (fit.predicted + floor)
    if problem.channel is not None:
        return _Residuals(misfit, data.power, fit.noise_var)
    if fit.model_error is not None:  # The problem's own operator and noise are out of date.
        measured = 0 if fit.measured_noise_var is None else fit.measured_noise_var
        return _Residuals(misfit, compute_row_power(data.y), fit.noise_var - measured)
    traits = problem.traits
    is_too_large: Array | bool = False
    if fit.in_sample_residual is not None and traits.is_separable and traits.is_posterior:
        in_sample = fit.in_sample_residual  # For the last input: it saves a product.
        expected = fit.predicted
    else:
        fitted = problem.operator.apply(mean)
        residual = data.y - fitted
        in_sample = compute_row_power(residual)
        expected = fit.noise_var + error
        # Noise is uncorrelated with the fit. A signal larger than the prior allows leaves a scaled copy of it.
        is_too_large = compute_row_dot(residual, fitted) > 0.25 * compute_row_power(fitted) + 0.5 * in_sample
    if problem.learns_noise and traits.signal_shape is not None:
        expected = expected + _MIN_RESOLVABLE_NOISE * data.power
    misfit = np.maximum(misfit, in_sample / (expected + floor))
    unexplained = np.minimum(in_sample, 2 * fit.noise_var + error)
    return _Residuals(misfit, compute_row_power(data.y), unexplained, is_too_large)


def _does_noise_hide_error(problem: Problem, residuals: _Residuals, error: Array, fit: Fit) -> Array:
    """Learned noise can absorb any mistake. Return where it has probably done so."""
    power = residuals.power
    is_wrong = (residuals.unexplained > (problem.channel or Channel).max_noise_share * power) & (power > 0)
    if problem.traits.signal_shape is None:
        return is_wrong
    is_wrong |= residuals.is_too_large
    if not problem.traits.is_spatial and problem.rate < 0.5:
        excess = np.maximum(fit.noise_var, fit.residual - fit.signal_error)
        unpredicted = np.maximum(fit.noise_var + error, fit.residual)
        is_wrong |= (excess > _MIN_CONFOUNDED_NOISE * power) & (unpredicted > _MAX_UNPREDICTED * power)
    return is_wrong


def _compute_inflation(problem: Problem, error: Array, data: Observations, fit: Fit, floor: Array) -> Array:
    """Error that the residual shows and the step does not report widens the error bars, as far as it is significant."""
    # A step that was given σ from the residual has already allowed for its ordinary fluctuation.
    level = fit.predicted - fit.signal_error * problem.traits.trusts_variance
    fluctuation = 3 * (2 / problem.operator.shape[0]) ** 0.5 * level
    inflation = 1 + np.maximum(fit.residual - fit.predicted - fluctuation, 0) / (fit.signal_error + floor + TINY_DOUBLE)
    if problem.learns_noise and isinstance(problem.step, SupportsLearning):
        share = np.interp(error / data.power, _UNRESOLVED_RAMP, (0, 1))
        inflation += share * fit.noise_var / (error + TINY_DOUBLE)
    return inflation
