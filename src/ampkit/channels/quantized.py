"""Channels that tell only which interval a measurement fell in."""

import math
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.jit import kernel
from ampkit.backend.types import Array
from ampkit.channels.base import Channel, reject_invalid
from ampkit.units.formulas import truncated_gaussian


@kernel
def _compute_interval_moments(low: Array, high: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    f = np.float32
    new_mean, new_variance = np.empty_like(mean), np.empty_like(mean)
    for i in range(len(mean)):
        # Standardised about the clipped mode, where single precision is enough.
        std, mode = math.sqrt(variance[i]), min(max(mean[i], low[i]), high[i])
        below, above = (low[i] - mode) / std, (high[i] - mode) / std
        _, shift, share = truncated_gaussian(f(1), f((mean[i] - mode) / std), f(below), f(above))
        unbounded = below < -5 and above > 5
        new_mean[i] = mode if unbounded else mode + std * shift
        new_variance[i] = variance[i] if unbounded else variance[i] * share
    return new_mean, new_variance


class _Intervals(Channel[None]):
    """Reports the nearest of the sorted `levels`."""

    def __init__(self, levels: Array) -> None:
        self.levels = levels
        self.edges = np.concatenate([[-np.inf], (levels[1:] + levels[:-1]) / 2, [np.inf]])

    def _find_bins(self, values: Array) -> Array:
        return np.searchsorted(self.edges[1:-1], values, "right")

    def check(self, y: Array) -> None:
        expected = f"one of its {len(self.levels)} levels from {self.levels[0]:g} to {self.levels[-1]:g}"
        reject_invalid(
            y, np.abs(y - self.levels[self._find_bins(y)]) > 0.01 * np.diff(self.levels).min(), self, expected
        )

    def posterior(self, y: Array, mean: Array, variance: Array, state: None) -> tuple[Array, Array]:
        bins = self._find_bins(y).ravel()
        moments = _compute_interval_moments(self.edges[bins], self.edges[bins + 1], mean.flatten(), variance.flatten())
        return moments[0].reshape(y.shape), moments[1].reshape(y.shape)

    def _draw(self, z: Array, rng: np.random.Generator) -> Array:
        return self.levels[self._find_bins(z)]


class Sign(_Intervals):
    """y = ±1. The signal's size is lost, so it comes from the prior; without one the mean square is about 1."""

    min_variance = 1e-6
    shows_scale = False

    def __init__(self) -> None:
        super().__init__(np.array([-1.0, 1.0]))


class Quantizer(_Intervals):
    """A converter that reports the nearest level, and saturates at the outer two.

    Give `bits` with the range `low` to `high`, which is cut into 2**bits equal steps with a level in the middle
    of each; or give the `levels`.
    """

    def __init__(self, bits: int | None = None, low: float = -1.0, high: float = 1.0, *, levels: Any = None) -> None:
        if (bits is None) == (levels is None):
            raise ValueError("Quantizer takes either bits or levels")
        if levels is None:
            count, low = 2 ** checks.check_integer("bits", bits, 1, 24), checks.check_number("low", low)
            levels = low + (checks.check_number("high", high, low, ends="(]") - low) * (np.arange(count) + 0.5) / count
        levels = np.unique(checks.check_array("levels", levels)).astype(float)
        if len(levels) < 2:
            raise ValueError(f"levels must contain at least two different values, got {levels}")
        super().__init__(levels)

    def rough(self, y: Array) -> tuple[Array, Array]:
        saturated = np.isin(self._find_bins(y), (0, len(self.levels) - 1))
        return y, np.diff(self.levels).mean() ** 2 / 12 + (saturated * y**2).mean(1, keepdims=True) / 2
