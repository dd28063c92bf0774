"""The solver that an `ImagePrior` is trained in: each iteration is a Gaussian linear step and a pass of its network."""

from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.arrays import cast_like, compute_row_mean
from ampkit.backend.devices import get_device, get_namespace, to_numpy
from ampkit.backend.types import Array, NamedArrays
from ampkit.channels import Gaussian, Poisson
from ampkit.noise.model import NoiseModel
from ampkit.noise.sensor import KnownNoise, Sensor, Units
from ampkit.priors.imaging.layout import PlaneLayout, join_estimates
from ampkit.priors.imaging.prior import ImagePrior
from ampkit.priors.imaging.run import ImageRun
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate

# The network cannot resolve noise below this share of its mean squared error, so that much is no misfit.
_UNRESOLVED_NOISE_SHARE = 0.1
_NOISY_TOLERANCE_EXCESS = 0.9
_MIN_RELATIVE_VARIANCE = 1e-3  # Of the median. A wider range of row weights would stall conjugate gradients.


class RecurrentState(NamedTuple):
    runs: Array  # (batch,) `ImageRun` objects, which advance in place: a copy of a volume's state would be too large.


def get_known_noise(problem: Problem, unit: float) -> KnownNoise:
    """Return what the channel says of the noise of measurements that were divided by `unit`."""
    if isinstance(channel := problem.channel, Poisson):
        gain = 1 / (channel.gain * unit)
        return KnownNoise(NoiseModel(gain, channel.background * gain**2 + (problem.noise_var or 0) / unit**2))
    if isinstance(channel, Gaussian):
        variances = channel.variance.repeat(problem.part_count)
        floor = _MIN_RELATIVE_VARIANCE * np.median(variances[variances > 0])
        return KnownNoise(precisions=1 / np.maximum(variances, floor))
    return KnownNoise()


def stack_entries(entries: list[dict[str, Any]]) -> NamedArrays:
    """Return each signal's learned parameters as arrays with the signals first."""
    return {name: np.array([entry[name] for entry in entries]) for name in entries[0]}


class Recurrent(Solver[RecurrentState]):
    name = "recurrent"
    min_iterations = 4  # The first passes find the noise level, and may hardly move the estimate.
    uses_initial_estimate = False
    supports_devices = True

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, RecurrentState]:
        problem = self.problem
        assert isinstance(problem.step, ImagePrior)
        layout = PlaneLayout(problem.spec, get_device(data.y))
        network = problem.step.get_network(layout.network_device)
        runs = []
        for row, index in enumerate(data.batch.indices):
            units = Units(float(data.batch.unit[row, 0]), float(data.unit[row, 0]))
            known = get_known_noise(problem, units.measurements)
            sensor = Sensor(problem.source, self.operator, data.y[row : row + 1, :], units, known)
            runs.append(ImageRun(network, layout, sensor, start.estimate.mean[row : row + 1, :], index))
        state = RecurrentState(np.fromiter(runs, object))
        return self.compute_message(join_estimates([run.estimate for run in state.runs])), state

    def measure(
        self, message: Message, data: Observations, state: RecurrentState
    ) -> tuple[Evidence, Fit, RecurrentState]:
        rows = []
        for row, (run, known) in enumerate(zip(state.runs, self._get_known_variances(data, state), strict=True)):
            run.run_linear_step(message.mean[row : row + 1, :])
            sensor = run.sensor
            has_photons = sensor.noise is not None and sensor.noise.gain > 0
            noise_var = run.noise_var if known is None else known
            variances = np.array([noise_var, run.noise_var, has_photons * sensor.noise_var])
            rows.append([*variances / sensor.noise_ratio, sensor.compute_model_error(run.corrected_power)])
        columns = cast_like(np.array(rows), data.noise_var)
        noise_var, estimated, measured, model_error = (columns[:, i : i + 1] for i in range(4))
        unresolved = _UNRESOLVED_NOISE_SHARE * message.error
        fit = Fit(noise_var, estimated + unresolved, noise_var + unresolved, message.error)
        xp = get_namespace(data.y)
        evidence = Evidence(xp.concat([run.corrected for run in state.runs]), 1 / message.error)
        # Noise makes the passes contract fast. Without it they drift on in one direction, and small steps add up.
        factor = 1 + _NOISY_TOLERANCE_EXCESS * xp.clip(noise_var / message.error, max=1.0) ** 0.5
        fit = fit._replace(model_error=model_error, measured_noise_var=measured, tolerance_factor=factor)
        return evidence, fit, state

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: RecurrentState, step_state: S
    ) -> tuple[Estimate, S]:
        for run, known in zip(state.runs, self._get_known_variances(data, state), strict=True):
            noise = run.sensor.noise
            if noise is not None and noise.peak_density > 1:
                # The network reads white noise from fine detail. Correlated noise is stronger where the signal is.
                known = max(run.sensor.noise_var * noise.peak_density, known or 0)
            run.run_network(known)
        return join_estimates([run.estimate for run in state.runs]), step_state

    def compute_message(self, estimate: Estimate, evidence: Evidence | None = None) -> Message:
        error = compute_row_mean(estimate.variance)
        return Message(estimate.mean, error, error)

    def finalize(self, estimate: Estimate, data: Observations, state: RecurrentState, step_state: object) -> Estimate:
        """Remove whatever part of the residual exceeds the noise, so that exact measurements are reproduced."""
        assert isinstance(self.problem.step, ImagePrior)
        xp = get_namespace(data.y)
        means = []
        variances = []
        for row, (run, known) in enumerate(zip(state.runs, self._get_known_variances(data, state), strict=True)):
            noise_var = max(run.select_noise_var(known) or run.noise_var, known or 0, 1e-30)
            variance = estimate.variance[row : row + 1, :] * self.problem.step.compute_variance_factor(run)
            error = float(xp.mean(variance))
            mean, was_corrected = run.remove_excess_residual(estimate.mean[row : row + 1, :], noise_var, error)
            if was_corrected and self.problem.is_mask:  # A measured pixel is known at least as well as its measurement.
                precision = run.sensor.operator.apply_normal(xp.ones_like(variance)) / noise_var
                variance = variance / xp.clip(variance * precision, min=1.0)
            means.append(mean)
            variances.append(run.add_peak_variance(mean, variance))
        return Estimate(xp.concat(means), xp.concat(variances))

    def get_learned_parameters(self, data: Observations, state: RecurrentState) -> NamedArrays:
        entries = []
        for run, unit in zip(state.runs, to_numpy(data.unit)[:, 0].tolist(), strict=True):
            sensor = run.sensor
            entry = sensor.describe(sensor.compute_model_error(run.corrected_power))
            if self.problem.channel is None and self.problem.learns_noise:
                noise = sensor.noise
                if noise is None or not (noise.gain or any(noise.correlations)):
                    noise_var = min(run.noise_var, sensor.max_noise_var)
                    noise = NoiseModel(0.0, noise_var / sensor.noise_ratio * self.problem.part_count)
                entry |= noise.describe(unit)
            entries.append(entry)
        return stack_entries(entries)

    def _get_known_variances(self, data: Observations, state: RecurrentState) -> list[float | None]:
        """Return the variance of each signal's weighted noise, or None where it is learned."""
        if self.problem.learns_noise:
            return [None] * len(state.runs)
        if isinstance(self.problem.channel, Poisson):
            return [run.sensor.noise_var for run in state.runs]
        variances = to_numpy(data.min_noise_var + data.rough_noise_var)[:, 0].tolist()
        return [variance * run.sensor.noise_ratio for variance, run in zip(variances, state.runs, strict=True)]
