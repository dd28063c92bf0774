"""Vector AMP, which needs no i.i.d. matrix, and its generalized form for a channel."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import TINY_SINGLE, cast_like, compute_row_mean
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array
from ampkit.posterior import IterativePosterior, SpectralPosterior
from ampkit.posterior.base import Target
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.likelihood import MIN_CURVATURE, LikelihoodState, evaluate_likelihood, initialize_likelihood
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate, SupportsNoiseEstimate

_CHANNEL_DAMPING = 0.3  # The weight of the last pseudo-measurements: more is steadier and slower.
_NOISE_EXCESS_RATIO = 1.3  # A denoiser's own σ² counts only past this multiple of the solver's, as it is rough.


def compute_extrinsic_mean(mean: Array, noisy: Array, divergence: Array) -> Array:
    """Return the part of an estimate whose error is independent of the noise in its input `noisy`."""
    result: Array = noisy * cast_like(-divergence, mean)
    result += mean
    result *= cast_like(1 / (1 - divergence), mean)
    return result


def compute_extrinsic_error(error: Array, divergence: Array, noise_var: Array) -> Array:
    """Return the error of the extrinsic mean. For a posterior it is error / (1 - divergence)."""
    numerator = get_namespace(error).maximum(error - divergence**2 * noise_var, 0.05 * (1 - divergence) * error)
    extrinsic_error: Array = numerator / (1 - divergence) ** 2
    return extrinsic_error


class _GaussianData(NamedTuple):
    """Measurements with Gaussian noise: the real ones, or pseudo-measurements that replace a channel."""

    y: Array
    target: Target
    noise_var: Array


class VAMPState(NamedTuple):
    gaussian: _GaussianData | None  # None before the first step behind a channel that hides the phase or scale.
    likelihood: LikelihoodState | None


class VAMP(Solver[VAMPState]):
    """Through a decomposition if the operator offers one, and otherwise by conjugate gradients."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.supports_devices = problem.channel is None
        spec = problem.spec
        self.posterior: SpectralPosterior | IterativePosterior
        if self.operator.decomposition() is not None:
            self.name = "vamp"
            self.posterior = SpectralPosterior(self.operator, spec.dtype, problem.unknown_count)
        else:
            self.name = "vamp-cg"
            self.posterior = IterativePosterior(self.operator, spec.dtype, problem.unknown_count, seed=spec.seed)
        self.spectrum = spectrum = self.posterior.spectrum
        powers = spectrum.powers[spectrum.powers > 0]
        condition = powers.max() / powers.min()
        # Learning parameters on the way makes undamped steps overshoot on an uneven spectrum.
        self.damping = 0.2 if condition > 10 else 0.0
        # With nearly orthogonal rows, noise and error look alike in y. A denoiser can see the excess in its input.
        hides_noise = spectrum.counts[spectrum.powers == 0].sum() < 20 and condition < 100
        self.estimate_noise = None
        if hides_noise and problem.learns_noise and isinstance(problem.step, SupportsNoiseEstimate):
            self.estimate_noise = problem.step.estimate_noise_variance
        # Whether y is nearly A x plus Gaussian noise, so that its residual shows the message's error.
        self.is_linear = problem.channel is None or (problem.channel.shows_phase and problem.channel.shows_scale)

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, VAMPState]:
        gaussian = None
        if self.is_linear:
            target = self.posterior.prepare_target(data.y)
            gaussian = _GaussianData(data.y, target, data.rough_noise_var + data.noise_var)
        return self.compute_message(start.estimate), VAMPState(gaussian, initialize_likelihood(self.problem, data))

    def compute_message(self, estimate: Estimate, evidence: Evidence | None = None) -> Message:
        mean = estimate.mean
        error = self.problem.compute_seen_mean(estimate.variance)
        if evidence is not None:
            xp = get_namespace(mean)
            noise_var = 1 / evidence.precision
            if estimate.divergence is None:
                divergence = xp.clip(error / noise_var, 1e-9, 0.999)
                error = divergence * noise_var
            else:
                divergence = xp.clip(estimate.divergence, 1e-9, 0.95)
            mean = compute_extrinsic_mean(mean, evidence.noisy, divergence)
            error = compute_extrinsic_error(error, divergence, noise_var)
        return Message(mean, error + TINY_SINGLE, error + TINY_SINGLE)

    def measure(self, message: Message, data: Observations, state: VAMPState) -> tuple[Evidence, Fit, VAMPState]:
        gaussian, likelihood = state
        if likelihood is not None:
            return self._measure_through_channel(message, data, gaussian, likelihood)
        assert gaussian is not None
        xp = get_namespace(data.y)
        problem = self.problem
        trusts_variance = problem.traits.trusts_variance
        error = message.error * (2 if trusts_variance and problem.learns_noise else 1)  # See `AMP._compute_fit`.
        floor = data.min_noise_var if problem.learns_noise else None
        solution = self.posterior.update(gaussian.target, message.mean, error, gaussian.noise_var, True, floor)
        noisy, residual = self.spectrum.compute_extrinsic(message.mean, solution)
        noise_var = solution.noise_var
        if self.estimate_noise is not None and (level := self.estimate_noise(noisy, problem.spec)) is not None:
            excess = xp.where(level > _NOISE_EXCESS_RATIO * residual, level - residual, 0)
            residual = residual + excess
            noise_var = noise_var + excess / min(problem.rate, 1)
        predicted = self.spectrum.compute_effective_noise(message.error, noise_var)
        variance = xp.minimum(predicted, 2 * residual) if trusts_variance else residual
        state = VAMPState(gaussian._replace(noise_var=solution.noise_var), None)
        return Evidence(noisy, 1 / variance), Fit(noise_var, residual, predicted, predicted), state

    def _measure_through_channel(
        self, message: Message, data: Observations, previous: _GaussianData | None, likelihood: LikelihoodState
    ) -> tuple[Evidence, Fit, VAMPState]:
        """Replace the channel by Gaussian pseudo-measurements, and run the linear step on those."""
        mean, variance, _ = message
        if previous is None:
            z = self.operator.apply(mean)
            z_variance = variance / self.problem.rate
        else:
            y, target, noise_var = previous
            gradient, variance, _ = self.posterior.update(target, mean, variance, noise_var, self.is_linear, None)
            trace, inverse_trace = self.spectrum.compute_traces(variance, noise_var)
            residual = y - self.operator.apply(mean + cast_like(variance, gradient) * gradient)
            z = y - residual * (y.shape[1] / (noise_var * inverse_trace))
            z_variance = variance * trace / inverse_trace
        score, curvature, fit, likelihood = evaluate_likelihood(self.problem, z, z_variance, data, likelihood)
        curvature = np.clip(compute_row_mean(curvature), MIN_CURVATURE / data.power, 0.999 / z_variance)
        y = (z + score / curvature).astype(mean.dtype)
        noise_var = 1 / curvature - z_variance
        if previous is not None:
            y = (1 - _CHANNEL_DAMPING) * y + _CHANNEL_DAMPING * previous.y
            noise_var = (1 - _CHANNEL_DAMPING) * noise_var + _CHANNEL_DAMPING * previous.noise_var
        target = self.posterior.prepare_target(y)
        solution = self.posterior.update(target, mean, variance, noise_var, False, None)
        noisy, variance = self.spectrum.compute_extrinsic(mean, solution)
        return Evidence(noisy, 1 / variance), fit, VAMPState(_GaussianData(y, target, noise_var), likelihood)
