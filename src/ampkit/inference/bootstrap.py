"""Among coherent columns a run can converge to a wrong answer that fits y, with small error bars.

So recover a shuffled copy of the estimate, and add the error that this run fails to report.
"""

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, compute_row_mean, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.calibration import Calibrator, Trial
from ampkit.inference.outcome import STATUS_CODES, Outcome, is_exact
from ampkit.operators.wavelet import Wavelet
from ampkit.result import Status
from ampkit.solvers.problem import Problem

_MAX_VARIANCE_GROWTH = 3  # A signal whose calibration adds more than this multiple has not converged,
_BOOTSTRAP_TOLERANCE = 0.02  # unless that is below this share of its power.


class BootstrapCalibrator(Calibrator):
    def needs_trial(self, outcome: Outcome) -> Array:
        # A solver that sees correlations, and has no error left, would have seen any other exact solution.
        return ~(self.solver.models_correlations & is_exact(outcome))

    def synthesize_signals(self, mean: Array, rng: np.random.Generator) -> Array:
        return _shuffle_signal(self.problem, mean, rng)

    def fit_variance(self, outcome: Outcome, trial: Trial) -> Outcome:
        error = compute_row_mean(trial.errors)
        reported = compute_row_mean(trial.outcome.variance) * trial.scale**2
        power = trial.outcome.power * trial.scale**2
        is_unreported = error > reported + 1e-6 * power
        # An estimate that shares a value among similar columns has less power than the truth, and so has its shuffle.
        power_ratio = np.clip(outcome.power / power, 1, 2)
        spread_errors = (trial.errors + error) / 2  # Errors recur nearby, not on the same entries.
        added = np.where(is_unreported, power_ratio * (1 - reported / (error + TINY_DOUBLE)) * spread_errors, 0)
        limit = np.maximum(_MAX_VARIANCE_GROWTH * compute_row_mean(outcome.variance), _BOOTSTRAP_TOLERANCE * power)
        status = (compute_row_mean(added) > limit)[:, 0] * STATUS_CODES[Status.STEP_LIMIT]
        return outcome._replace(variance=outcome.variance + added, status=np.maximum(outcome.status, status))


def _shuffle_signal(problem: Problem, signal: Array, rng: np.random.Generator) -> Array:
    """Return a (1, N) copy whose large and small coefficients are permuted separately, in each wavelet subband."""
    values = problem.to_coefficients(signal[None].astype(np.result_type(signal, float)))[0]
    groups = np.zeros(1, int)
    if isinstance(basis := problem.basis, Wavelet):
        values = _fill_empty_subbands(np.split(values, basis.edges[1:-1]))
        groups = 2 * np.repeat(np.arange(len(basis.edges) - 1), np.diff(basis.edges))
    powers = square_magnitude(values)
    groups = groups + (powers > 0.1 * powers.mean())
    shuffled = np.empty_like(values)
    shuffled[np.argsort(groups, kind="stable")] = values[np.argsort(groups + rng.random(len(values)))]
    return problem.to_signal(shuffled[None])


def _fill_empty_subbands(subbands: list[Array]) -> Array:
    """A subband that is hardly measured is learned as empty. Extrapolate it from the two before."""
    for index in range(2, len(subbands)):
        older, last, power = (
            square_magnitude(values).mean() + TINY_DOUBLE for values in subbands[index - 2 : index + 1]
        )
        if power < 1e-4 * last:
            subbands[index] = np.resize(subbands[index - 1], len(subbands[index])) * min(last / older, 1) ** 0.5
    return np.concatenate(subbands)
