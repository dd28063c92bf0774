"""Photon counts."""

import math
from dataclasses import dataclass

import numpy as np

from ampkit.backend import checks
from ampkit.backend.jit import kernel
from ampkit.backend.types import Array
from ampkit.channels.base import Channel, reject_invalid

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_MIN_RATE = 0.1  # Keeps a measurement that expects no counts from passing for a noiseless one.
_MAX_RATE = 1e18  # NumPy draws no larger counts.
_LOG_DENSITY_RANGE = 20.0  # The fall in log-density beyond which the posterior is ignored.


@kernel
def _compute_rate_moments(counts: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Moments of the density ∝ rateᶜ exp(-rate) N(rate; mean, variance), by quadrature round its mode."""
    new_mean, new_variance = np.empty_like(mean), np.empty_like(mean)
    for i in range(len(counts)):
        count, v, centre = counts[i], variance[i], mean[i] - variance[i]
        root = math.sqrt(centre * centre + 4 * count * v)
        mode = (centre + root) / 2 if centre >= 0 else 2 * count * v / (root - centre)
        slope = (mode - centre) / v
        if count > 0:
            width = math.sqrt(2 * _LOG_DENSITY_RANGE / (1 / v + count / mode**2))
            right = min(
                math.sqrt(2 * _LOG_DENSITY_RANGE * v), width + _LOG_DENSITY_RANGE * mode / count
            )  # The Gamma tail is the longer.
        else:
            width = right = 2 * _LOG_DENSITY_RANGE / (slope + math.sqrt(slope * slope + 2 * _LOG_DENSITY_RANGE / v))
        left = min(mode, width)
        mass = first = second = 0.0
        for k in range(len(_NODES)):
            t = (right - left + (right + left) * _NODES[k]) / 2
            log_ratio = t * (slope + t / (2 * v)) - (count * math.log1p(t / mode) if count > 0 else 0.0)
            weight = _WEIGHTS[k] * math.exp(-log_ratio)
            mass, first, second = mass + weight, first + weight * t, second + weight * t * t
        new_mean[i], new_variance[i] = mode + first / mass, second / mass - (first / mass) ** 2
    return new_mean, new_variance


@dataclass(frozen=True)
class Poisson(Channel[None]):
    """y counts events that arrive at the rate `gain * z + background`."""

    gain: float = 1.0
    background: float = 0.0

    complex_mode = "never"
    adds_noise = True

    def __post_init__(self) -> None:
        checks.check_number("gain", self.gain, 0, ends="(]")
        checks.check_number("background", self.background, 0)

    def check(self, y: Array) -> None:
        reject_invalid(y, y < 0, self, "counts, which are never negative")
        reject_invalid(y, np.abs(y - np.rint(y)) > 1e-6 * np.maximum(y, 1), self, "whole counts")

    def rough(self, y: Array) -> tuple[Array, Array]:
        return (y - self.background) / self.gain, (y.mean(1, keepdims=True) + _MIN_RATE) / self.gain**2

    def compute_noise_variance(self, z: Array) -> Array:
        return np.maximum(self.gain * z + self.background, _MIN_RATE) / self.gain**2

    def posterior(self, y: Array, mean: Array, variance: Array, state: None) -> tuple[Array, Array]:
        rate, rate_variance = _compute_rate_moments(
            y.flatten(), (self.gain * mean + self.background).ravel(), (self.gain**2 * variance).ravel()
        )
        return (rate.reshape(y.shape) - self.background) / self.gain, rate_variance.reshape(y.shape) / self.gain**2

    def imitate(self, z: Array, rng: np.random.Generator) -> Array:
        return self._draw(np.minimum(np.nan_to_num(z), _MAX_RATE / self.gain), rng)  # `z` may be a diverged estimate's.

    def _draw(self, z: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(np.maximum(self.gain * z + self.background, 0)).astype(float)
