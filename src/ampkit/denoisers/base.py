"""Base classes of denoisers: an error estimate by SURE, and a Monte Carlo divergence."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ampkit.backend.arrays import (
    cast_like,
    compute_row_dot,
    compute_row_mean,
    compute_row_power,
    create_full,
    create_probe_rng,
    draw_gaussian_noise,
)
from ampkit.backend.devices import get_device, get_namespace
from ampkit.backend.types import Array
from ampkit.denoisers.planes import estimate_noise_from_flat_regions
from ampkit.steps import (
    Batch,
    Estimate,
    Evidence,
    InitialEstimate,
    IterationDefaults,
    LinearModel,
    Measurements,
    SignalSpec,
    SignalStep,
    StepTraits,
)

_MIN_RISK_FRACTION = 0.7  # Of σ² times the divergence. SURE is a small difference, which a wrong σ makes negative.
_UNIFORM_VARIANCE_FRACTION = 0.2  # Variance spread over all entries, relative to that which follows the derivative.
_PROBE_STEP = 0.1  # In units of σ: long enough to average over discontinuities, short enough to be linear.
_MIN_CONSTANT_RESPONSE = 1e-3  # Below this relative power, the measurements do not determine a constant.


class Denoiser[StateT = Any](SignalStep[StateT]):
    """A signal step with no probability model. A subclass implements `apply`."""

    @property
    def traits(self) -> StepTraits:
        return StepTraits(is_posterior=False)

    @abstractmethod
    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: StateT) -> tuple[Array, Array]:
        """Denoise (batch, N) rows, given a column of σ. Return the estimate and ∂estimate/∂noisy, per entry or row."""

    def _create_state(self, batch: Batch) -> StateT:
        return None  # type: ignore[return-value]

    def initialize_state(self, batch: Batch) -> tuple[Estimate, StateT]:
        variance = np.broadcast_to(batch.power.astype(batch.spec.real_dtype), batch.shape)
        return Estimate(np.zeros(batch.shape, batch.spec.dtype), variance), self._create_state(batch)

    def step(self, evidence: Evidence, batch: Batch, state: StateT) -> tuple[Estimate, StateT]:
        noise_var = 1 / np.maximum(evidence.precision.astype(float), 1e-30)
        mean, derivative = self.apply(evidence.noisy, np.sqrt(noise_var), batch, state)
        divergence = compute_row_mean(derivative)
        risk = compute_row_power(mean - evidence.noisy) + noise_var * (2 * divergence - 1)  # Stein's unbiased estimate.
        risk = np.maximum(risk, noise_var * np.maximum(divergence**2, _MIN_RISK_FRACTION * np.abs(divergence)))
        if derivative.shape[1] == 1:
            return Estimate(mean, np.broadcast_to(cast_like(risk, mean), mean.shape), divergence), state
        # The error is concentrated where the output follows the input.
        variance = np.abs(derivative)
        average = compute_row_mean(variance) + 1e-9
        variance += cast_like(_UNIFORM_VARIANCE_FRACTION * average, mean)
        variance *= cast_like(risk / ((1 + _UNIFORM_VARIANCE_FRACTION) * average), mean)
        return Estimate(mean, variance, divergence), state


class ImageDenoiser[StateT = Any](Denoiser[StateT]):
    """A denoiser for signals whose neighbouring entries are correlated."""

    @property
    def traits(self) -> StepTraits:
        return replace(super().traits, is_spatial=True, defaults=IterationDefaults(tolerance=0.15, max_iterations=50))

    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate] | None:
        return prepare_constant_estimate(model)

    def estimate_noise_variance(self, noisy: Array, spec: SignalSpec) -> Array | None:
        return estimate_noise_from_flat_regions(noisy, spec)


def prepare_constant_estimate(model: LinearModel) -> Callable[[Measurements], InitialEstimate]:
    """Return the least-squares fit of a constant image. Most of a photograph's energy is in its mean."""
    response = model.operator.apply(np.ones((1, model.spec.size), model.spec.dtype))
    power = compute_row_power(response)
    if power < _MIN_CONSTANT_RESPONSE / model.rate:
        response = np.zeros_like(response)

    def compute_estimate(measurements: Measurements) -> InitialEstimate:
        y, xp = measurements.y, get_namespace(measurements.y)
        shape, pattern = (y.shape[0], model.spec.size), get_device(y).convert(response)
        level = xp.sum(y * xp.conj(pattern), axis=1, keepdims=True) / (y.shape[1] * (power.item() + 1e-30))
        variance = cast_like((compute_row_power(y - level * pattern) + 1e-12) * model.rate, y)
        mean = create_full(shape, level, model.spec.dtype, y)
        return InitialEstimate(Estimate(mean, xp.broadcast_to(variance, shape)))

    return compute_estimate


def draw_probes(batch: Batch) -> Array:
    """Return one Gaussian probe per signal, seeded by its index so that it does not depend on the batch."""
    spec = batch.spec
    return np.stack(
        [draw_gaussian_noise(create_probe_rng(spec.seed, i), (spec.size,), spec.dtype) for i in batch.indices]
    )


def estimate_divergence(
    denoise: Callable[[Array], Array], noisy: Array, sigma: Array, probes: Array
) -> tuple[Array, Array]:
    """Return `denoise(noisy)`, and a column of Monte Carlo divergences from a second call along `probes`."""
    step = np.maximum(_PROBE_STEP * sigma, 100 * np.finfo(noisy.dtype).eps * np.sqrt(compute_row_power(noisy)))
    mean = denoise(noisy)
    difference = denoise(noisy + cast_like(step, noisy) * probes) - mean
    return mean, compute_row_dot(probes, difference) / (step * compute_row_power(probes))
