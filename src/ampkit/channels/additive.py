"""Noise added to the measurements."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from ampkit.backend import checks
from ampkit.backend.arrays import compute_row_mean
from ampkit.backend.types import Array, NamedArrays
from ampkit.channels.base import Channel

_MIN_OUTLIER_RATIO = 10  # Of their variance to that of z. Smaller outliers would absorb the signal's error.


class Gaussian(Channel[None]):
    """Gaussian noise with a known `variance` for each measurement; for a complex one, E|noise|²."""

    complex_mode = "parts"
    adds_noise = True

    def __init__(self, variance: Any) -> None:
        self.variance = checks.check_array("variance", variance).copy()
        if self.variance.ndim > 1 or np.iscomplexobj(self.variance) or (self.variance < 0).any():
            raise ValueError(f"variance must be one non-negative number per measurement, got {self.variance}")

    def _get_part_variances(self, y: Array) -> Array:
        part_count = int(y.shape[-1]) // self.variance.size
        return np.repeat(self.variance / part_count, part_count)

    def rough(self, y: Array) -> tuple[Array, float]:
        return y, float(self._get_part_variances(y).mean())

    def posterior(self, y: Array, mean: Array, variance: Array, state: None) -> tuple[Array, Array]:
        noise = self._get_part_variances(y)
        weight = variance / (variance + noise)
        return mean + weight * (y - mean), weight * noise

    def _draw(self, z: Array, rng: np.random.Generator) -> Array:
        return z + np.sqrt(self._get_part_variances(z)) * rng.standard_normal(z.shape)

    def sample(self, z: Array, seed: int | np.random.Generator = 0) -> Array:
        """Simulate the measurements of `z = A x`."""
        return Channel.sample(Gaussian(np.broadcast_to(self.variance, np.shape(z)[-1:])), z, seed)


class OutlierState(NamedTuple):
    fraction: Array
    variance: Array
    tolerance: Array | float = 0.0  # A variance of the residual that is never put down to outliers.


@dataclass(frozen=True)
class Outliers(Channel[OutlierState]):
    """A `fraction` of the measurements get extra Gaussian noise of this `variance`. None learns either from y."""

    fraction: float | None = None
    variance: float | None = None

    def __post_init__(self) -> None:
        if self.fraction is not None:
            checks.check_number("fraction", self.fraction, 0, 1, "()")
        if self.variance is not None:
            checks.check_number("variance", self.variance, 0, ends="(]")

    def begin(self, y: Array) -> OutlierState:
        power = np.maximum(y.var(1, keepdims=True), 1e-300)
        variance = np.full_like(power, self.variance) if self.variance else _MIN_OUTLIER_RATIO * power
        return OutlierState(np.full_like(power, self.fraction or 0.05), variance)

    def rough(self, y: Array) -> tuple[Array, Array]:
        median = np.median(y, 1, keepdims=True)
        std = 1.48 * np.median(np.abs(y - median), 1, keepdims=True)
        return np.where(np.abs(y - median) > 3.5 * std, median, y), 0.1 * std**2

    @staticmethod
    def _classify(residual: Array, variance: Array, state: OutlierState) -> tuple[Array, Array]:
        """Return each measurement's outlier probability, and the share of an outlier's residual that is noise."""
        inlier_variance = variance + state.tolerance
        odds = state.variance / inlier_variance
        log_ratio = 0.5 * (residual**2 / inlier_variance * odds / (1 + odds) - np.log1p(odds))
        return expit(logit(state.fraction) + log_ratio), state.variance / (variance + state.variance)

    def posterior(self, y: Array, mean: Array, variance: Array, state: OutlierState) -> tuple[Array, Array]:
        residual = y - mean
        probability, share = self._classify(residual, variance, state)
        weight = probability * share
        return y - weight * residual, weight * (variance + (1 - probability) * share * residual**2)

    def update_state(self, y: Array, mean: Array, variance: Array, state: OutlierState) -> OutlierState:
        probability, share = self._classify(y - mean, variance, state)
        fraction = compute_row_mean(probability)
        energy = compute_row_mean(probability * share * (share * (y - mean) ** 2 + variance)) / (fraction + 1e-300)
        return OutlierState(
            state.fraction if self.fraction else np.clip(fraction, 1e-4, 0.45),
            state.variance if self.variance else np.maximum(energy, _MIN_OUTLIER_RATIO * compute_row_mean(variance)),
        )

    def get_learned_parameters(self, state: OutlierState) -> NamedArrays:
        return {"outlier_fraction": state.fraction[:, 0], "outlier_variance": state.variance[:, 0]}

    def imitate(self, z: Array, rng: np.random.Generator) -> Array:
        return z if self.fraction is None or self.variance is None else self.sample(z, rng)

    def _draw(self, z: Array, rng: np.random.Generator) -> Array:
        if self.fraction is None or self.variance is None:
            raise ValueError("simulating Outliers needs both fraction and variance")
        std: Array = (rng.random(z.shape) < self.fraction) * self.variance**0.5
        return z + std * rng.standard_normal(z.shape)
