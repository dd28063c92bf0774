"""Channels that tell only which interval a measurement fell in, always or where they saturate."""

import math
from dataclasses import dataclass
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

    def compute_saturation_bounds(self, y: Array) -> tuple[Array, Array]:
        return np.where(y >= self.edges[-2], self.edges[-2], -np.inf), np.where(
            y < self.edges[1], self.edges[1], np.inf
        )


@dataclass(frozen=True)
class Clipping(Channel[None]):
    """y = clip(z, low, high): exact inside that range, and saturated at its ends. Either end may be infinite."""

    low: float = -np.inf
    high: float = np.inf

    def __post_init__(self) -> None:
        for name, limit in (("low", self.low), ("high", self.high)):
            if limit not in (-np.inf, np.inf):
                checks.check_number(name, limit)
        if not self.low < self.high:
            raise ValueError(f"low must be less than high, got low={self.low:g} and high={self.high:g}")

    @property
    def _tolerance(self) -> float:
        """A value this near to a limit is at it, as when the limit was rounded to single precision."""
        limits = [abs(float(limit)) for limit in (self.low, self.high) if np.isfinite(limit)]
        return float(np.finfo(np.float32).eps) * max(limits, default=0.0)

    def check(self, y: Array) -> None:
        is_outside = (y < self.low - self._tolerance) | (y > self.high + self._tolerance)
        reject_invalid(y, is_outside, self, f"a value from low={self.low:g} to high={self.high:g}")

    def compute_saturation_bounds(self, y: Array) -> tuple[Array, Array]:
        lower = np.where(y >= self.high - self._tolerance, self.high, -np.inf)
        upper = np.where(y <= self.low + self._tolerance, self.low, np.inf)
        return lower, upper

    def rough(self, y: Array) -> tuple[Array, Array]:
        is_saturated = np.isfinite(self.compute_saturation_bounds(y)).any(0)
        return y, is_saturated.mean(1, keepdims=True) * y.var(1, keepdims=True) / 2

    def posterior(self, y: Array, mean: Array, variance: Array, state: None) -> tuple[Array, Array]:
        lower, upper = self.compute_saturation_bounds(y)
        is_saturated = np.isfinite(lower) | np.isfinite(upper)
        new_mean = y.astype(float)
        new_variance = np.zeros(y.shape)
        arguments = (values[is_saturated] for values in (lower, upper, mean, variance))
        new_mean[is_saturated], new_variance[is_saturated] = _compute_interval_moments(*arguments)
        return new_mean, new_variance

    def _draw(self, z: Array, rng: np.random.Generator) -> Array:
        return np.clip(z, self.low, self.high)
