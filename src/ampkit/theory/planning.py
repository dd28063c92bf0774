"""`plan`: how many measurements a target error needs."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from os import PathLike
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.inference.validation import as_signal_step
from ampkit.metrics import to_decibels
from ampkit.priors.examples import as_examples
from ampkit.priors.learning import MIN_EXAMPLE_COUNT, learn_prior
from ampkit.priors.scalar import ScalarPrior
from ampkit.theory.risk import get_example_signals, mmse
from ampkit.theory.sweeps import Trial

_MIN_ASYMPTOTIC_SIZE = 10_000  # Below this, signals differ too much for the recursion's sharp threshold.


@dataclass(frozen=True)
class Plan:
    """The `measurements` needed; the error in dB, `curve_db`, at each of `curve_measurements`; and the `method`."""

    measurements: int
    rate: float
    curve_measurements: Array
    curve_db: Array
    method: str


def plan(
    prior: Any,
    target_db: float = -20.0,
    noise_var: float = 0.0,
    *,
    size: int | None = None,
    examples: Any = None,
    max_rate: float = 1.0,
    time_limit: float = 120.0,
    seed: int = 0,
) -> Plan:
    """Return the least M, with a Gaussian matrix of variance 1/N, at which the mean error reaches `target_db`.

    Args:
        prior: A prior or denoiser, or an array of examples from which to learn one.
        target_db: 10 log10 of the mean squared error over the signals' mean square.
        noise_var: The variance of the noise on each measurement.
        size: N, for a scalar prior. From 10,000 up it uses state evolution; below, it simulates.
        examples: Signals to simulate with, which the prior was not trained on. Without them it uses the prior's own
            samples, which can be easier or harder than real signals.
        max_rate: The largest M/N to consider.
        time_limit: Seconds for learning a prior from examples.
        seed: Seeds the simulation.

    Raises:
        ValueError: If `target_db` is not reached at `max_rate`, or `size` or `examples` is missing.
    """
    target_db, noise_var = (
        checks.check_number("target_db", target_db, -120, 0, "[)"),
        checks.check_number("noise_var", noise_var, 0),
    )
    max_rate, rng = checks.check_number("max_rate", max_rate, 0, 10, "(]"), np.random.default_rng(seed)
    if not (callable(prior) or isinstance(prior, str | PathLike) or hasattr(prior, "step")):
        data = as_examples(prior, 2 * MIN_EXAMPLE_COUNT)
        rows = rng.permutation(data.draw(100_000, rng)).reshape(-1, *data.shape)
        examples, training = np.split(rows, [min(len(rows) // 4, 600)])
        prior = learn_prior(training, time_limit=time_limit, noise_var=noise_var, seed=seed)
    step = as_signal_step(prior)

    if isinstance(step, ScalarPrior) and examples is None:
        if size is None:
            raise ValueError("size must give the signal's length N, since a scalar prior has none")
        if checks.check_integer("size", size) >= _MIN_ASYMPTOTIC_SIZE:
            return _plan_by_state_evolution(step, size, target_db, noise_var, max_rate)
        signals, source = (
            step.sample((int(np.clip(400_000 // size, 64, 1000)), size), rng),
            "signals drawn from the prior",
        )
    else:
        signals = get_example_signals(step, examples, 300, seed)
        source = "the prior's own samples" if examples is None else "the examples"
        signals = rng.permutation(signals[np.sort(rng.permutation(len(signals))[:400])])
    size, groups = signals[0].size, np.array_split(signals, min(4, len(signals)))

    def measure_error(rows: int) -> float:
        trials = (
            Trial(step, group, size, 0, "gaussian", noise_var, seed + 1 + index) for index, group in enumerate(groups)
        )
        mse, power = np.hstack([trial((rows / size, None)) for trial in trials])[:2]
        return float(to_decibels(mse.sum() / (power.sum() + 1e-300)))

    return _plan_by_search(measure_error, size, target_db, max_rate, f"simulation on {source}")


def _create_unreachable_error(target_db: float, rows: float, best_db: float) -> ValueError:
    return ValueError(
        f"target_db = {target_db:g} is unreachable at this noise: M = {rows:.0f} reaches {best_db:.1f} dB. "
        "Relax the target, lower the noise, or raise max_rate"
    )


def _plan_by_state_evolution(
    prior: ScalarPrior, size: int, target_db: float, noise_var: float, max_rate: float
) -> Plan:
    noise = np.geomspace(1e4, 1e-15, 2000) * prior.unit**2
    errors = mmse(prior, noise)
    # To pass each σ², the rate must exceed the one with a fixed point there, and at every larger σ².
    rows, errors_db = size * np.maximum.accumulate((noise_var + errors) / noise), to_decibels(errors / prior.unit**2)
    reached = np.flatnonzero((errors_db <= target_db) & (rows <= max_rate * size))
    if not len(reached):
        raise _create_unreachable_error(target_db, max_rate * size, errors_db[rows <= max_rate * size].min(initial=0))
    row_count = ceil(rows[reached[0]])
    curve = np.unique(np.ceil(np.linspace(0.02, 1, 50) * min(2 * row_count, max_rate * size))).astype(int)
    return Plan(
        row_count,
        row_count / size,
        curve,
        errors_db[np.maximum(np.searchsorted(rows, curve, "right") - 1, 0)],
        "state evolution",
    )


def _plan_by_search(
    measure_error: Callable[[int], float], size: int, target_db: float, max_rate: float, method: str
) -> Plan:
    max_rows = max(1, int(max_rate * size))
    low, high, curve = 0, min(max(1, size // 20), max_rows), dict[int, float]()
    while curve.setdefault(high, measure_error(high)) > target_db:
        if high == max_rows:
            raise _create_unreachable_error(target_db, max_rows, curve[max_rows])
        low, high = high, min(2 * high, max_rows)
    while high - low > max(1, 0.025 * high):
        middle = (low + high) // 2
        low, high = (middle, high) if curve.setdefault(middle, measure_error(middle)) > target_db else (low, middle)
    rows = np.array(sorted(curve))
    return Plan(high, high / size, rows, np.array([curve[count] for count in rows]), method)
