"""Error that a run cannot see, found by running again on synthetic signals."""

from collections.abc import Callable

import numpy as np

from ampkit.backend.arrays import (
    compute_row_mean,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    square_magnitude,
)
from ampkit.backend.types import Array
from ampkit.inference.outcome import STATUS_CODES, Outcome
from ampkit.operators.wavelet import Wavelet
from ampkit.result import Status
from ampkit.solvers.problem import Problem

type Runner = Callable[[Array, Array, Array | None], Outcome]  # From measurements, indices and a start.

_MAX_VARIANCE_GROWTH = 3  # A signal whose calibration adds more than this multiple has not converged,
_BOOTSTRAP_TOLERANCE = 0.02  # unless that is below this share of its power.
_MAX_BOOTSTRAP_ERROR_RATIO = 1.25  # Error over variance that is put down to chance.


def calibrate_by_bootstrap(problem: Problem, outcome: Outcome, y: Array, indices: Array, run: Runner) -> Outcome:
    """Among coherent columns a run can converge to a wrong answer that fits `y`, with small error bars.

    So measure and recover a synthetic signal like the estimate, and add the error that this run fails to report.
    """
    rngs = [create_probe_rng(problem.spec.seed, index, 2) for index in indices]
    signals = np.stack([_shuffle_signal(problem, *pair) for pair in zip(outcome.mean, rngs, strict=True)])
    cases = zip(signals * outcome.unit, outcome.noise_std, rngs, strict=True)
    other = run(np.stack([simulate_measurements(problem, *case, y) for case in cases]), indices, None)
    unit_ratio = other.unit / outcome.unit
    errors, power = square_magnitude(other.mean * unit_ratio - signals), compute_row_power(signals)
    error, reported = compute_row_mean(errors), compute_row_mean(other.variance) * unit_ratio**2
    is_unreported = error > _MAX_BOOTSTRAP_ERROR_RATIO * reported + 1e-6 * power
    # An estimate that shares a value among similar columns has less power than the truth, and so has its shuffle.
    power_ratio = np.clip(outcome.power / (other.power * unit_ratio**2), 1, 2)
    unreported = (1 - reported / (error + 1e-300)) * (errors + error) / 2  # Errors recur nearby, not on each entry.
    return _add_variance(outcome, np.where(is_unreported, power_ratio * unreported, 0), _BOOTSTRAP_TOLERANCE * power)


def _add_variance(outcome: Outcome, variance: Array, negligible: Array) -> Outcome:
    limit = np.maximum(_MAX_VARIANCE_GROWTH * compute_row_mean(outcome.variance), negligible)
    status = (compute_row_mean(variance) > limit)[:, 0] * STATUS_CODES[Status.STEP_LIMIT]
    return outcome._replace(variance=outcome.variance + variance, status=np.maximum(outcome.status, status))


def simulate_measurements(
    problem: Problem, signal: Array, noise_std: float, rng: np.random.Generator, like: Array
) -> Array:
    """Measure one signal in the user's units, in the precision of `like`."""
    z = problem.source.apply(signal[None])[0]
    z = z + noise_std * draw_gaussian_noise(rng, z.shape, z.dtype)
    z = z if problem.channel is None else problem.channel.imitate(z, rng)
    return z.astype(np.result_type(like, np.complex64 if np.iscomplexobj(z) else np.float32))


def _shuffle_signal(problem: Problem, signal: Array, rng: np.random.Generator) -> Array:
    """Permute the large coefficients among themselves, and likewise the small ones, within each wavelet subband."""
    values, groups = problem.to_coefficients(signal[None].astype(np.result_type(signal, float)))[0], np.zeros(1, int)
    if isinstance(basis := problem.basis, Wavelet):
        values = _fill_empty_subbands(np.split(values, basis.edges[1:-1]))
        groups = 2 * np.repeat(np.arange(len(basis.edges) - 1), np.diff(basis.edges))
    groups = groups + (square_magnitude(values) > 0.1 * square_magnitude(values).mean())
    shuffled = np.empty_like(values)
    shuffled[np.argsort(groups, kind="stable")] = values[np.argsort(groups + rng.random(len(values)))]
    shuffled_signal: Array = problem.to_signal(shuffled[None])[0]
    return shuffled_signal


def _fill_empty_subbands(subbands: list[Array]) -> Array:
    """A subband that is hardly measured is learned as empty. Extrapolate it from the two before."""
    for index in range(2, len(subbands)):
        older, last, power = (square_magnitude(values).mean() + 1e-300 for values in subbands[index - 2 : index + 1])
        if power < 1e-4 * last:
            subbands[index] = np.resize(subbands[index - 1], len(subbands[index])) * min(last / older, 1) ** 0.5
    return np.concatenate(subbands)
