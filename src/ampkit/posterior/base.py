"""The interface of a Gaussian posterior.

The model is x ~ N(0, diag(variance)) and y = A x + N(0, noise_var). The covariance of y is
C = A diag(variance) Aᴴ + noise_var I.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import create_full, draw_gaussian_noise
from ampkit.backend.types import Array
from ampkit.operators.base import Operator

MIN_RELATIVE_NOISE = 1e-12  # Of a diagonal entry of C. It keeps a factorisation positive definite.


class Target(NamedTuple):
    """Measurements in the coordinates that a strategy solves in."""

    values: Array
    null_energy: Array  # (batch, 1): the squared norm of what `values` omits, which no signal can explain.


class Conditional(NamedTuple):
    """What one factorisation of C gives, for the residuals e = y - A mean. It is NaN if the factorisation fails."""

    gradient: Array  # (batch, N): Aᴴ C⁻¹ e.
    curvature: Array  # (N,): diag(Aᴴ C⁻¹ A).
    weight_energy: Array  # (batch,): ‖C⁻¹ e‖².
    inverse_trace: float  # tr(C⁻¹).
    log_evidence: Array  # (batch,): log N(e; 0, C).


class GaussianPosterior(ABC):
    """A strategy for one operator. It holds no data, so it may be called from any thread.

    In each method `y` is `(batch, M)`, `variance` is a number or `(N,)` and may have zeros, and `noise_var` is a
    positive number. All rows share them, and share one factorisation. For a prior mean, subtract A mean from `y`.

    Args:
        operator: Maps one field to itself.
        dtype: The signal's.
    """

    def __init__(self, operator: Operator, dtype: np.dtype[np.inexact]) -> None:
        self.operator = operator
        self.dtype = np.dtype(dtype)

    @abstractmethod
    def solve(self, y: Array, variance: Array | float, noise_var: float, start: Array | None = None) -> Array:
        """Return the `(batch, N)` posterior means. `start` estimates them, which saves iterations."""

    @abstractmethod
    def compute_variances(self, variance: Array | float, noise_var: float) -> Array:
        """Return the `(N,)` posterior variances, which do not depend on y."""

    @abstractmethod
    def compute_log_evidence(self, y: Array, variance: Array | float, noise_var: float) -> Array:
        """Return each row's log N(y; 0, C)."""

    def draw(self, y: Array, variance: Array | float, noise_var: float, rng: np.random.Generator) -> Array:
        """Return one posterior draw for each row of `y`, by perturbing the prior and the measurements."""
        signals = variance**0.5 * draw_gaussian_noise(rng, (len(y), self.operator.shape[1]), self.dtype)
        noise = noise_var**0.5 * draw_gaussian_noise(rng, y.shape, self.dtype)
        return signals + self.solve(y - self.operator.apply(signals) - noise, variance, noise_var)

    def prepare_target(self, y: Array) -> Target:
        """Return what the strategy needs of `y`. A solver calls it once, before its iterations."""
        return Target(y, create_full((y.shape[0], 1), 0.0, float, y))

    def _compute_log_density(self, energy: Array, log_determinant: float) -> Array:
        """Return log N(e; 0, C) from eᴴ C⁻¹ e and log det C."""
        half = 1.0 if self.dtype.kind == "c" else 0.5
        return -half * (self.operator.shape[0] * np.log(np.pi / half) + log_determinant + energy)


class FactorizedPosterior(GaussianPosterior):
    """A strategy that factorises C, and so is exact."""

    @abstractmethod
    def condition(self, target: Target, mean: Array | None, variance: Array | float, noise_var: float) -> Conditional:
        """Factorise C, and evaluate it on `target` less A times the `(batch, N)` prior `mean`, which may be None."""

    def solve(self, y: Array, variance: Array | float, noise_var: float, start: Array | None = None) -> Array:
        return variance * self.condition(self.prepare_target(y), None, variance, noise_var).gradient

    def compute_variances(self, variance: Array | float, noise_var: float) -> Array:
        target = self.prepare_target(np.zeros((1, self.operator.shape[0]), self.dtype))
        curvature = self.condition(target, None, variance, noise_var).curvature
        return variance * np.maximum(1 - variance * curvature, 0)

    def compute_log_evidence(self, y: Array, variance: Array | float, noise_var: float) -> Array:
        return self.condition(self.prepare_target(y), None, variance, noise_var).log_evidence
