"""Error measures for estimates."""

import numpy as np

from ampkit.backend.arrays import compute_row_dot, compute_row_power
from ampkit.backend.types import Array

_MIN_POWER_RATIO = 1e-30  # -300 dB, so that an exact estimate has a finite score.


def compute_mse(estimate: Array, truth: Array) -> Array:
    """Return the `(batch,)` mean squared errors between two `(batch, N)` arrays."""
    return compute_row_power(estimate - truth)[:, 0]


def compute_correlation(estimate: Array, truth: Array) -> Array:
    """Return the `(batch,)` Pearson correlations of two `(batch, N)` arrays; zero where either row is constant."""
    dtype = np.result_type(estimate, truth)
    first, second = (np.asarray(values - values.mean(1, keepdims=True), dtype) for values in (estimate, truth))
    norms = np.sqrt(compute_row_power(first)) * np.sqrt(compute_row_power(second))
    return (compute_row_dot(first, second) / np.where(norms > 0, norms, 1))[:, 0]


def to_decibels(power_ratio: Array | float) -> Array:
    """Return `10 log10(power_ratio)`, with a floor of -300 dB."""
    return np.asarray(10 * np.log10(np.maximum(power_ratio, _MIN_POWER_RATIO)))
