"""A Gaussian process, conditioned on the measurements themselves.

Each iteration refits the spectrum and the noise to the last posterior, and computes the next one. Behind a channel,
expectation propagation replaces each measurement by a Gaussian site.
"""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import (
    compute_row_mean,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    square_magnitude,
)
from ampkit.backend.types import Array, NamedArrays
from ampkit.operators.base import Operator, Scaled
from ampkit.posterior.stationary import Moments, create_stationary_posterior
from ampkit.priors.process import GaussianProcess
from ampkit.priors.spectrum import Spectrum
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.problem import Problem
from ampkit.solvers.sites import Sites, initialize_sites, update_sites
from ampkit.steps import MIN_POWER, Estimate, Evidence, InitialEstimate

# Of the variance of the measurements. From a low start, a rising spectrum can take the place of the noise.
_INITIAL_NOISE_SHARE = 0.9
_MIN_INITIAL_NOISE_SHARE = 1e-2
_MAX_CONFOUNDED_NOISE_SHARE = 0.1  # Likewise. A white level above this and the rest of the spectrum is signal.
_GAIN_PROBE_ENTRIES = 1 << 13


class ProcessState(NamedTuple):
    spectrum: Spectrum
    sites: Sites
    moments: Moments  # Under `spectrum` and `sites`.


class ProcessSolver(Solver[ProcessState]):
    name = "gaussian-process"
    min_iterations = 6  # The test for lines needs a background that has settled.
    models_correlations = True
    uses_initial_estimate = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        assert isinstance(problem.step, GaussianProcess)
        spec = problem.spec
        self.model = problem.step.get_spectrum_model(spec)
        # The columns keep their own norms, and the rows their mean: the prior and the noise are white in neither.
        operator = Scaled(problem.source.for_signal(spec.is_complex), 1 / problem.normalization.norm)
        self.posterior = create_stationary_posterior(operator, self.model.grid, spec.seed)
        self._initial_gain = self._measure_initial_gain()
        self._confounding_power = _measure_confounding_power(operator, self.model.grid.field)

    def _measure_initial_gain(self) -> float:
        """Return the variance of the measurements under the initial spectrum of a signal with unit power."""
        grid = self.model.grid
        probes = draw_gaussian_noise(create_probe_rng(), (_GAIN_PROBE_ENTRIES // grid.size + 1, grid.size), grid.field)
        signals = grid.apply(probes * np.sqrt(self.model.initialize(np.ones((1, 1))).variances))
        variation = self.posterior.remove_offset(self.posterior.operator.apply(signals))[0]
        return float(square_magnitude(variation).mean()) + MIN_POWER

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, ProcessState]:
        normalization = self.problem.normalization
        y = data.y.astype(self.model.grid.field)
        if normalization.is_centered:
            y = y + y.mean(1, keepdims=True) * normalization.mean_weight / (1 - normalization.mean_weight)
        power = self._compute_variation(y, data)
        # Confounded white power starts in the spectrum, and `_attribute_floor` attributes it.
        is_identifiable = self.problem.channel is None and not self._confounding_power
        noise_share = _INITIAL_NOISE_SHARE if is_identifiable else _MIN_INITIAL_NOISE_SHARE
        noise_var = np.maximum(data.min_noise_var, self.problem.learns_noise * noise_share * power)
        sites = initialize_sites(self.problem, y, power, noise_var, data)
        spectrum = self.model.initialize(self._compute_variation(sites.values, data) / self._initial_gain)
        # Conjugate gradients need some noise, and the posterior says how much only once it exists.
        noise_vars = np.maximum(sites.variances, _MIN_INITIAL_NOISE_SHARE * power * bool(self.posterior.start_count))
        moments = self.posterior.condition(sites.values, spectrum.variances, noise_vars)
        return self.compute_message(start.estimate), ProcessState(spectrum, sites, moments)

    def _compute_variation(self, y: Array, data: Observations) -> Array:
        """Return the power of the measurements that a constant signal does not explain."""
        return compute_row_power(self.posterior.remove_offset(y)[0]) + data.min_noise_var + MIN_POWER

    def measure(self, message: Message, data: Observations, state: ProcessState) -> tuple[Evidence, Fit, ProcessState]:
        spectrum, sites, moments = state
        spectrum = self.model.refit(spectrum, moments, has_fixed_data=self.problem.channel is None)
        sites = update_sites(self.problem, sites, moments, data)
        moments = self.posterior.condition(sites.values, spectrum.variances, sites.variances, moments.solutions)

        # Each measurement is predicted from the others.
        signal_error = compute_row_mean(np.maximum(1 / moments.inverse_diagonal - sites.variances, 0))
        predicted = signal_error + sites.noise_var
        chi_square = compute_row_mean(square_magnitude(moments.weights) / moments.inverse_diagonal)
        noise_var = sites.noise_var + self._attribute_floor(spectrum, sites, data)[1]
        fit = Fit(noise_var, chi_square * predicted, predicted, signal_error, channel_state=sites.channel_state)
        evidence = Evidence(moments.mean.astype(self.problem.spec.dtype), 1 / compute_row_mean(moments.variance))
        return evidence, fit, ProcessState(spectrum, sites, moments)

    def _attribute_floor(self, spectrum: Spectrum, sites: Sites, data: Observations) -> tuple[Array, Array]:
        """Return the spectrum without the white part that is attributed to noise, and the variance of that noise.

        Where the data cannot tell the two apart, the share of noise is the share of the entries that is measured. So a
        full recording is denoised, and among few samples an error bar covers what the sensor would have read.
        """
        if not (self._confounding_power and self.problem.learns_noise):
            return spectrum.variances, np.zeros_like(sites.noise_var)
        variances, floor = self.model.flatten_floor(spectrum)
        limit = _MAX_CONFOUNDED_NOISE_SHARE * self._compute_variation(sites.values, data) / self._confounding_power
        limit = np.maximum(limit, variances.mean(1, keepdims=True) - floor)
        level = np.minimum(self.problem.spec.rate * floor, limit)
        return np.maximum(variances - level, 0.01 * variances), self._confounding_power * level

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: ProcessState, step_state: S
    ) -> tuple[Estimate, S]:
        return data.batch.create_estimate(state.moments.mean, state.moments.variance), step_state

    def finalize(self, estimate: Estimate, data: Observations, state: ProcessState, step_state: object) -> Estimate:
        spectrum, sites, moments = state
        variances, floor_noise_var = self._attribute_floor(spectrum, sites, data)
        noise_vars = sites.variances + floor_noise_var
        final = self.posterior.condition(sites.values, variances, noise_vars, moments.solutions, is_final=True)
        # Each fitted parameter makes the fit look better than it is, and adds error of its own.
        resolved_count = moments.leverages.sum(1) + 1
        inflation = (1 + spectrum.background.parameter_count / resolved_count)[:, None] ** 2
        variance = inflation * final.variance
        if self.problem.channel is None or self.problem.channel.shows_scale:
            return data.batch.create_estimate(final.mean, variance)
        growth = data.batch.power / (compute_row_power(final.mean) + compute_row_mean(variance))
        return data.batch.create_estimate(np.sqrt(growth) * final.mean, growth * variance)

    def get_learned_parameters(self, data: Observations, state: ProcessState) -> NamedArrays:
        spectrum, sites, moments = state
        grid = self.model.grid
        unit = data.batch.unit
        exponent, knee, std = self.model.summarize(spectrum)
        jacobian = 2 * grid.half * sites.values.shape[1] * np.log(data.unit[:, 0])
        learned = {
            "amplitude_spectrum": (np.sqrt(spectrum.variances) * unit).reshape(-1, *grid.signal_shape),
            "has_lines": spectrum.find_lines(moments),
            "spectrum_exponent": exponent,
            "spectrum_knee": knee,
            "spectrum_std": std * unit[:, 0],
        }
        if self.problem.channel is None:
            learned["log_evidence"] = spectrum.compute_log_evidence(moments) - jacobian
        else:
            learned["site_values"] = sites.values * data.unit
            learned["site_weights"] = sites.is_informative / (np.sqrt(sites.variances) * data.unit)
        return learned


def _measure_confounding_power(operator: Operator, dtype: np.dtype[np.inexact]) -> float:
    """Return p if A Aᴴ = p I, where white noise in the signal and in the measurements look the same. Otherwise 0."""
    probe = draw_gaussian_noise(create_probe_rng(), (1, operator.shape[0]), dtype)
    response = operator.apply_gram(probe)
    row_power = float(np.vdot(probe, response).real / square_magnitude(probe).sum())
    return row_power if np.allclose(response / row_power, probe, atol=1e-4) else 0.0
