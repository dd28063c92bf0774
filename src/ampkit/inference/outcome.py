"""The results of a chunk of signals, before they are converted to the user's units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.arrays import combine_arrays, compute_row_mean
from ampkit.backend.types import Array, NamedArrays
from ampkit.result import Status

HISTORY_KEYS = ("step", "sigma", "variance", "residual")
STATUS_CODES = {status: code for code, status in enumerate(Status)}  # A higher code is worse.
_EXACT_ERROR = 1e-8  # Relative to the signal's power.


class Outcome(NamedTuple):
    """One row per signal. Moments stay divided by `unit`, as a variance in the user's units may be out of range."""

    mean: Array  # (batch, N), of the signal and not of its coefficients.
    variance: Array
    unit: Array  # (batch, 1)
    power: Array  # (batch, 1): the mean of |x / unit|² that the measurements imply.
    status: Array  # Of `STATUS_CODES`.
    iterations: Array
    solver: Array
    misfit: Array
    noise_std: Array  # In the user's units.
    learned: NamedArrays  # In the user's units.
    history: Array  # (batch, steps, 4), by `HISTORY_KEYS`, in the user's units. NaN after a signal has stopped.
    last_step: tuple[Any, ...] = ()  # With `SupportsInclusion`: the last evidence, and the step's state if it has one.


def pad_history(history: Array, step_count: int) -> Array:
    """Return `history` extended with NaN to `step_count` steps."""
    if history.shape[1] == step_count:
        return history
    return np.pad(history, ((0, 0), (0, step_count - history.shape[1]), (0, 0)), constant_values=np.nan)


def merge_outcomes(parts: Sequence[tuple[Array, Outcome]]) -> Outcome:
    """Join pairs of increasing row indices and their outcome, which cover every row once, in the order of the rows."""
    return parts[0][1] if len(parts) == 1 else _assign_rows(parts, sum(len(rows) for rows, _ in parts))


def replace_rows(outcome: Outcome, rows: Array, replacement: Outcome) -> Outcome:
    """Return `outcome` with `replacement` at the increasing indices `rows`."""
    return replace_parts(outcome, [(rows, replacement)])


def replace_parts(outcome: Outcome, parts: Sequence[tuple[Array, Outcome]]) -> Outcome:
    """`replace_rows` for several disjoint pairs of indices and their outcome, with one copy."""
    count = len(outcome.mean)
    if len(parts) == 1 and len(parts[0][0]) == count:
        return parts[0][1]
    return _assign_rows([(slice(None), outcome), *parts], count) if parts else outcome


def _assign_rows(parts: Sequence[tuple[Array | slice, Outcome]], count: int) -> Outcome:
    step_count = max(outcome.history.shape[1] for _, outcome in parts)
    padded = [outcome._replace(history=pad_history(outcome.history, step_count)) for _, outcome in parts]

    def assign(*arrays: Array) -> Array:
        merged = np.empty((count, *arrays[0].shape[1:]), np.result_type(*arrays))
        for (rows, _), values in zip(parts, arrays, strict=True):
            merged[rows] = values
        return merged

    return combine_arrays(assign, padded)


def is_exact(outcome: Outcome) -> Array:
    """Return whether each signal's reported error is negligible."""
    return (compute_row_mean(outcome.variance) <= _EXACT_ERROR * outcome.power)[:, 0]


def pool_draws(draws: Sequence[Outcome]) -> Outcome:
    """Return the mean and variance of several posterior draws."""
    means = np.stack([draw.mean for draw in draws])
    count = len(draws)
    variance = means.var(0, ddof=1) * (1 + 1 / count) + draws[0].variance / count
    return pool_diagnostics(draws)._replace(mean=means.mean(0), variance=variance)


def pool_diagnostics(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the first outcome, with the median status and misfit of all."""
    middle = len(outcomes) // 2
    return outcomes[0]._replace(
        status=np.sort([outcome.status for outcome in outcomes], 0)[middle],
        misfit=np.sort([outcome.misfit for outcome in outcomes], 0)[middle],
    )
