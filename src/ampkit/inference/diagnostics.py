"""Whether a finished estimate fits the data, which is separate from whether the iteration converged."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import compute_row_dot, compute_row_mean, compute_row_power
from ampkit.backend.types import Array
from ampkit.channels import Channel
from ampkit.inference.outcome import STATUS_CODES
from ampkit.result import Status
from ampkit.solvers.base import Fit, Observations
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, SupportsLearning

_NEGLIGIBLE_RESIDUAL = 1e-9  # Relative to the measurements' power. A smaller residual is never a misfit.
_FAINT_NOISE = 1e-4  # Likewise: noise that a learned prior cannot resolve.
# With learned noise, these two together mean "does not fit", although neither would alone.
_SUSPECT_ANOMALY_SCORE, _SUSPECT_MISFIT = 1.1, 1.25
# With few measurements, whatever a learned prior cannot express looks like noise. So it does not fit where it needs
# some noise and predicts the measurements poorly. These are shares of their power; lower ones reject more noisy data.
_MAX_CONFOUNDING_RATE, _MIN_CONFOUNDED_NOISE, _MAX_UNPREDICTED = 0.5, 0.005, 0.13
_UNRESOLVED_RAMP = 0.15, 0.35  # Over these shares of unresolved signal, learned noise comes to count as error too.


class Diagnosis(NamedTuple):
    """(batch, 1) columns."""

    status: Array
    misfit: Array
    inflation: Array  # A factor for the variance.
    is_determined: Array


def diagnose_fit(problem: Problem, estimate: Estimate, data: Observations, fit: Fit, status: Array) -> Diagnosis:
    """Compare the residuals of `estimate` with their prediction, and worsen the column `status` where they differ."""
    traits, row_count, noise_var = problem.traits, problem.operator.shape[0], fit.noise_var
    is_learned = traits.signal_shape is not None
    floor = _NEGLIGIBLE_RESIDUAL * data.power + 30 * (0 if problem.noise_var else data.min_noise_var)
    solver_estimate = problem.to_solver_estimate(estimate)
    error = problem.compute_seen_mean(solver_estimate.variance) / problem.rate
    # With little noise even a wrong estimate fits y. The solver's residual is out of sample, so it does not.
    misfit = (fit.residual + floor) / (fit.predicted + floor)
    power, unexplained, is_too_large = data.power, noise_var, np.zeros(noise_var.shape, bool)
    if problem.channel is None:
        if fit.in_sample_residual is not None and traits.is_separable and traits.is_posterior:
            in_sample, expected = fit.in_sample_residual, fit.predicted  # For the last input: it saves a product.
        else:
            fitted = problem.operator.apply(solver_estimate.mean)
            in_sample, expected = compute_row_power(data.y - fitted), noise_var + error
            # Noise is uncorrelated with the fit. A signal larger than the prior allows leaves a scaled copy of it.
            is_too_large = compute_row_dot(data.y - fitted, fitted) > 0.25 * compute_row_power(fitted) + 0.5 * in_sample
        faint_noise = _FAINT_NOISE * data.power * (problem.learns_noise and is_learned)
        misfit = np.maximum(misfit, in_sample / (expected + floor + faint_noise))
        power, unexplained = compute_row_power(data.y), np.minimum(in_sample, 2 * noise_var + error)
    if estimate.anomaly_score is not None:  # A network's variance grows on anomalies, and would hide their misfit.
        misfit = misfit * np.maximum(estimate.anomaly_score, 1)
    small_sample_factor = 1 + 8 / row_count
    is_wrong = ~(misfit < traits.defaults.misfit_limit * small_sample_factor)
    if fit.model_error is not None:
        is_wrong |= fit.model_error > 1
    if problem.learns_noise:  # Learned noise can absorb any mistake.
        is_wrong |= (unexplained > (problem.channel or Channel).max_noise_share * power) & (power > 0)
        is_wrong |= is_too_large & is_learned
        if is_learned and not traits.is_spatial and problem.rate < _MAX_CONFOUNDING_RATE:
            excess = np.maximum(noise_var, fit.residual - fit.signal_error)
            unpredicted = np.maximum(noise_var + error, fit.residual)
            is_wrong |= (excess > _MIN_CONFOUNDED_NOISE * power) & (unpredicted > _MAX_UNPREDICTED * power)
        if (score := estimate.anomaly_score) is not None:
            is_wrong |= (score > _SUSPECT_ANOMALY_SCORE) & (misfit > _SUSPECT_MISFIT * small_sample_factor)
    status = np.where(is_wrong, np.maximum(status, STATUS_CODES[Status.DOES_NOT_FIT]), status)

    # Error that the residual shows and the step does not report widens the error bars, as far as it is significant.
    # A step that was given σ from the residual has already allowed for its ordinary fluctuation.
    fluctuation = 3 * (2 / row_count) ** 0.5 * (fit.predicted - fit.signal_error * traits.trusts_variance)
    inflation = 1 + np.maximum(fit.residual - fit.predicted - fluctuation, 0) / (fit.signal_error + floor + 1e-300)
    if problem.learns_noise and isinstance(problem.step, SupportsLearning):
        low, high = _UNRESOLVED_RAMP
        inflation += np.clip((error / data.power - low) / (high - low), 0, 1) * noise_var / (error + 1e-300)
    inflation = np.where((status == STATUS_CODES[Status.DIVERGED]) | ~np.isfinite(inflation), 1, inflation)
    # While the signal's own error fills the residual, y cannot tell noise from signal, or one prior from another.
    is_resolved = compute_row_mean(estimate.variance) < 0.25 * data.batch.power
    is_determined = (error < 3 * noise_var + _FAINT_NOISE * power) & is_resolved
    return Diagnosis(status, misfit, inflation, is_determined & (status == STATUS_CODES[Status.CONVERGED]))
