"""Priors with independent, identically distributed entries."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from math import hypot

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import draw_gaussian_noise, get_float_dtype
from ampkit.backend.types import Array, Shape
from ampkit.priors.base import Prior
from ampkit.steps import Batch, Estimate, Evidence, IterationDefaults, StepTraits
from ampkit.units.mixture import Mixture, mixture_posterior
from ampkit.units.responsibilities import compute_slab_probability


@dataclass(frozen=True)
class ScalarPrior(Prior[None]):
    """Each entry is drawn from one mixture of Gaussians and point masses."""

    @property
    @abstractmethod
    def mixture(self) -> Mixture:
        """The distribution of one entry in the user's units, as 1-D arrays."""

    @cached_property
    def traits(self) -> StepTraits:
        # Near a threshold, and with a spatially coupled matrix, convergence is slow but monotonic.
        defaults = IterationDefaults(max_iterations=1000)
        return StepTraits(
            unit=self.unit, is_separable=True, entry_precision=True, supports_devices=True, defaults=defaults
        )

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean and variance of one entry."""
        return _compute_moments(self.mixture)

    @property
    def unit(self) -> float:
        """The root mean square of one entry."""
        weights, means, variances = self.mixture
        return hypot(*np.sqrt(weights) * means, *np.sqrt(weights * variances)) or 1.0

    @cached_property
    def _working_mixture(self) -> Mixture:
        weights, means, variances = self.mixture
        return Mixture(weights, means / self.unit, variances / self.unit / self.unit)

    def initialize_state(self, batch: Batch) -> tuple[Estimate, None]:
        return batch.create_estimate(*_compute_moments(self._working_mixture)), None

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        return Estimate(*mixture_posterior(self._working_mixture, *evidence)[:2]), None

    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: None) -> Array | None:
        return compute_slab_probability(self._working_mixture, *evidence)

    def sample(self, shape: Shape | int, seed: int | np.random.Generator = 0, *, complex_signal: bool = False) -> Array:
        """Draw an array of independent entries with this `shape`, complex if `complex_signal`."""
        shape, rng = checks.check_shape("shape", shape), np.random.default_rng(seed)
        weights, means, variances = self.mixture
        components = rng.choice(len(weights), shape, p=weights)
        noise = draw_gaussian_noise(rng, shape, get_float_dtype(False, complex_signal))
        return np.asarray(means[components] + np.sqrt(variances)[components] * noise)


def _compute_moments(mixture: Mixture) -> tuple[float, float]:
    weights, means, variances = mixture
    mean = float(weights @ means)
    return mean, float(weights @ (variances + (means - mean) ** 2))


@dataclass(frozen=True)
class GaussBernoulli(ScalarPrior):
    """An entry is Gaussian, with `mean` and `variance`, with probability `density`; otherwise zero. Real or complex."""

    density: float = 0.1
    mean: float = 0.0
    variance: float = 1.0

    def __post_init__(self) -> None:
        checks.check_number("density", self.density, 0, 1, "(]")
        checks.check_number("mean", self.mean)
        checks.check_number("variance", self.variance, 0, ends="(]")

    @property
    def mixture(self) -> Mixture:
        parts = np.array([[1 - self.density, self.density], [0, self.mean], [0, self.variance]], float)
        return Mixture(*parts[:, parts[0] > 0])


@dataclass(frozen=True)
class Discrete(ScalarPrior):
    """An entry takes one of a few real `values`, by default ±1, with equal or given `weights`."""

    values: tuple[float, ...] = (-1.0, 1.0)
    weights: tuple[float, ...] | None = None

    @cached_property
    def traits(self) -> StepTraits:
        return replace(super().traits, is_real=True)

    def __post_init__(self) -> None:
        values = checks.check_array("values", self.values)
        weights = np.ones(values.shape) if self.weights is None else checks.check_array("weights", self.weights)
        if values.ndim != 1 or np.iscomplexobj(values) or weights.shape != values.shape or (weights <= 0).any():
            raise ValueError(
                f"values must be real, with one positive weight each, got {self.values} and {self.weights}"
            )

    @property
    def mixture(self) -> Mixture:
        weights = np.ones(len(self.values)) if self.weights is None else np.array(self.weights, float)
        return Mixture(weights / weights.sum(), np.array(self.values, float), np.zeros(len(weights)))
