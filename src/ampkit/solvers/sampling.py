"""Posterior sampling, for a network behind an operator that does not mix its signals, such as a blur or a mask.

Message passing would give the network coloured noise, on which it was not trained. Here its noise is white because
the solver adds it. Each run draws one signal, and several give a mean and error bars.
"""

from typing import NamedTuple

import numpy as np

from ampkit.annealing import STEP_COUNT, Gaussian, mix_noise
from ampkit.backend.arrays import (
    TINY_SINGLE,
    ProbeStream,
    cast_like,
    compute_row_mean,
    create_probe_rng,
    square_magnitude,
)
from ampkit.backend.types import Array
from ampkit.posterior.spectrum import Spectrum
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate

# The misfit is averaged over these steps. Later, the Gaussian is too rough a model of the remaining error.
_MISFIT_STEPS = range(4, 20)
_TYPICAL_MISFIT = 1.3  # That average for signals that the prior describes.


class _Level(NamedTuple):
    """The covariance of the estimate's error at one noise level, and its image in the measurements."""

    covariance: Gaussian
    mean_variance: float
    spectrum: Spectrum
    rotation: Array


class SamplerState(NamedTuple):
    level_index: int
    noisy: Array
    noise_var: Array
    log_misfit: Array


class Sampler(Solver[SamplerState]):
    name = "sampling"
    min_iterations = STEP_COUNT
    has_fixed_schedule = True
    draw_count = 5  # The error of the pooled mean is 1 + 1 / draw_count times the posterior mean's.

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        prior = problem.prior_moments
        assert prior is not None
        self.sigmas = prior.compute_noise_schedule()
        self.levels = []
        rows = self.operator.apply_adjoint(np.eye(self.operator.shape[0]))
        for covariance in (prior, *map(prior.condition_on_noisy_copy, self.sigmas)):
            powers, rotation = np.linalg.eigh(covariance.apply_covariance(rows) @ rows.T)
            spectrum = Spectrum(np.maximum(powers, 1e-10 * powers[-1]), np.ones(len(powers)), problem.unknown_count)
            self.levels.append(_Level(covariance, covariance.mean_variance, spectrum, rotation.astype(np.float32)))

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, SamplerState]:
        mean = np.broadcast_to(self.levels[0].covariance.mean, data.batch.shape)
        message = self.compute_message(Estimate(mean, start.estimate.variance))
        return message, SamplerState(0, mean, data.noise_var, np.zeros_like(data.noise_var))

    def _condition(self, message: Message, data: Observations, state: SamplerState) -> tuple[Array, Fit]:
        """Return the mean given the measurements, under the error covariance of the current level, and its fit."""
        covariance, mean_variance, spectrum, rotation = self.levels[state.level_index]
        residual = (data.y - self.operator.apply(message.mean)) @ rotation
        scale = message.error / mean_variance
        energy = square_magnitude(residual)
        noise_var = state.noise_var
        if self.problem.learns_noise:
            noise_var = spectrum.fit_variances(energy, scale, noise_var, data.min_noise_var)[1]
        total = scale * spectrum.powers + noise_var
        weights = cast_like(residual * scale / total, residual) @ rotation.T
        predicted = compute_row_mean(total)
        fit = Fit(noise_var, predicted * (compute_row_mean(energy / total) + TINY_SINGLE), predicted, predicted)
        return message.mean + covariance.apply_covariance(self.operator.apply_adjoint(weights)), fit

    def measure(self, message: Message, data: Observations, state: SamplerState) -> tuple[Evidence, Fit, SamplerState]:
        index = state.level_index
        mean, fit = self._condition(message, data, state)
        log_misfit = state.log_misfit + (np.log(fit.residual / fit.predicted) if index in _MISFIT_STEPS else 0)
        fit = fit._replace(residual=fit.predicted * np.exp(log_misfit / len(_MISFIT_STEPS)) / _TYPICAL_MISFIT)
        rngs = (
            create_probe_rng(self.problem.spec.seed, signal, ProbeStream.SAMPLING, index)
            for signal in data.batch.indices
        )
        noise = np.stack([rng.standard_normal(mean.shape[1], np.float32) for rng in rngs])
        if index:
            noise = mix_noise((state.noisy - message.mean) / self.sigmas[index - 1], noise)
        evidence = Evidence(mean + self.sigmas[index] * noise, np.full((len(mean), 1), self.sigmas[index] ** -2))
        return evidence, fit, SamplerState(index + 1, evidence.noisy, fit.noise_var, log_misfit)

    def finalize(self, estimate: Estimate, data: Observations, state: SamplerState, step_state: object) -> Estimate:
        return estimate._replace(mean=self._condition(self.compute_message(estimate), data, state)[0])
