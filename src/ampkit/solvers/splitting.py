"""Splitting, for a denoiser behind an operator that does not turn errors into white noise.

Message passing would amplify the coloured error there. This solver alternates a regularised least-squares step and the
denoiser at a prescribed σ: first half-quadratic splitting with a falling σ (Zhang et al., 2021), during which it learns
the noise, then ADMM. It has no error estimate of its own, so its variance is calibrated on a synthetic signal.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter

from ampkit.backend.arrays import (
    TINY_DOUBLE,
    TINY_SINGLE,
    ProbeStream,
    cast_like,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    square_magnitude,
)
from ampkit.backend.types import Array, NamedArrays
from ampkit.channels import Gaussian
from ampkit.noise.sensor import KnownNoise, Sensor, Units
from ampkit.operators.base import Operator
from ampkit.operators.parameters import SupportsParameters
from ampkit.operators.weighted import RowWeighted
from ampkit.posterior import SpectralPosterior
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.problem import Problem
from ampkit.solvers.recurrent import get_known_noise, stack_entries
from ampkit.steps import Estimate, Evidence, InitialEstimate

# σ of each warm-up step, in units of the signal's standard deviation. A larger one fills gaps sooner.
_WARM_UP_SIGMAS = np.geomspace(1.5, 0.13, 8)
# ADMM's σ, in the same units, is this factor times the fourth root of the relative noise, within this range.
_ADMM_SIGMA_FACTOR = 0.48
_ADMM_SIGMA_RANGE = 0.18, 0.45
# Times the operator's gain on a photograph. A larger ridge would smooth the image, and confirm too high a noise level.
_MAX_WARM_UP_RIDGE = 0.2
_SIGMA_DECAY = 0.93  # A late decay makes ADMM converge for any bounded denoiser (Chan, Wang and Elgendy, 2017).
_SOLVE_TOLERANCE = 4e-2  # Of conjugate gradients. The next iteration corrects what a solve leaves.
_MIN_RIDGE = 1e-3  # Smaller costs conjugate-gradient steps, and ADMM reaches the same fixed point.
_NOISE_QUANTILE = 0.08  # The noise is read from this share of the windows.
_HELD_OUT_SHARE = 0.03  # More gives a steadier σ, and leaves fewer measurements to fit.
_NOMINAL_ERROR = 0.12  # In the same units as σ: the error bar to which the stopping test refers.


class _FixedSensor(NamedTuple):
    """What is read of a `Sensor`, for an operator without parameters."""

    operator: Operator
    y: Array  # (1, M)


class SplittingState(NamedTuple):
    iteration: int
    sensors: Array  # (batch,) objects with an `operator` and a `y`.
    signal_std: Array
    noise_var: Array
    noisy: Array  # The denoiser's last input. Less its output, this is ADMM's dual variable.


class Splitting(Solver[SplittingState]):
    """Treats the noise as white and Gaussian: after weighting rows of known variances, or on a channel's rough A x."""

    name = "splitting"
    min_iterations = 2 * len(_WARM_UP_SIGMAS)
    tolerance_range = 0.0, 0.05
    reports_variance = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        spec = problem.spec
        self._fits_parameters = isinstance(problem.source, SupportsParameters) and problem.basis is None
        self._noise_ratio = 1.0  # The noise variance after weighting, over its mean before.
        if isinstance(problem.channel, Gaussian):
            precisions = get_known_noise(problem, 1.0).precisions
            assert precisions is not None
            self._noise_ratio = float(1 / (precisions.mean() * problem.channel.variance.mean()))
            self.operator = RowWeighted(self.operator, np.sqrt(precisions / precisions.mean()))
        rng = create_probe_rng(spec.seed, 0, ProbeStream.SPLITTING)
        # The operator's gain on a field with a photograph's spectrum converts the data's spread to the signal's.
        frequencies = np.ix_(*(fft.fftfreq(length, 1 / length) for length in spec.shape))
        radius = np.sqrt(sum(frequencies[axis] ** 2 for axis in spec.spatial_axes))
        spectrum = draw_gaussian_noise(rng, spec.shape, np.complex64) * (radius > 0) / (3 + radius)
        field = fft.ifftn(spectrum, axes=spec.spatial_axes).real.reshape(1, -1).astype(spec.dtype)
        field = problem.to_coefficients(field)
        self.field_gain = (
            compute_row_power(self.operator.apply(field)) / (compute_row_power(field) + TINY_DOUBLE) + TINY_SINGLE
        )
        if problem.learns_noise:
            noise = draw_gaussian_noise(rng, (1, self.operator.shape[0]), spec.dtype)
            energy = self._compute_local_energy(self.operator, noise)
            self.is_measured = energy >= 0.1 * energy.mean()
            self.unit_noise_level = np.quantile(energy[self.is_measured], _NOISE_QUANTILE)

    def _get_known_noise_var(self, data: Observations) -> Array:
        """Return a column of the noise variance that is known. If the noise is learned, this is a lower bound."""
        return data.min_noise_var + data.rough_noise_var * self._noise_ratio

    def _compute_local_energy(self, operator: Operator, residual: Array) -> Array:
        """Return the mean square, in windows of about 64 entries, of the detail in a residual's least-squares image."""
        spec = self.problem.spec
        axes = spec.spatial_axes
        image = operator.solve_regularized(residual, _MIN_RIDGE, _SOLVE_TOLERANCE)
        image = self.problem.to_signal(image).reshape(spec.shape)
        detail = square_magnitude(image - uniform_filter(image, 3, axes=axes))
        return np.ravel(uniform_filter(detail, round(64 ** (1 / max(len(axes), 1))), axes=axes))

    def _estimate_noise(self, sensor: Sensor | _FixedSensor, mean: Array) -> float:
        """Where the image is flat, or the operator attenuates it, the residual is noise alone."""
        energy = self._compute_local_energy(sensor.operator, sensor.y - sensor.operator.apply(mean[None]))
        return float(np.quantile(energy[self.is_measured], _NOISE_QUANTILE) / self.unit_noise_level)

    def _create_sensor(self, data: Observations, row: int) -> Sensor | _FixedSensor:
        problem = self.problem
        operator = self.operator
        y = data.y[row : row + 1]
        if not self._fits_parameters:
            return _FixedSensor(operator, operator.weight_measurements(y) if isinstance(operator, RowWeighted) else y)
        precisions = operator.weights**2 if isinstance(operator, RowWeighted) else np.ones(y.size, np.float32)
        units = Units(data.batch.unit[row].item(), data.unit[row].item())
        return Sensor(problem.source, problem.operator, y, units, KnownNoise(precisions=precisions))

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, SplittingState]:
        problem = self.problem
        mean = start.estimate.mean
        sensors = [self._create_sensor(data, row) for row in range(len(mean))]
        y = np.concatenate([sensor.y for sensor in sensors])
        constant = self.operator.apply(problem.to_coefficients(np.ones_like(mean[:1])))
        level = y @ constant.conj().T / cast_like(square_magnitude(constant).sum() + 1e-6 * mean.shape[1], y)
        signal_std = np.sqrt(compute_row_power(y - level * constant) / self.field_gain + 1e-12 * data.batch.power)
        noise_var = self._get_known_noise_var(data)
        state = SplittingState(0, np.fromiter(sensors, object), signal_std, noise_var, mean)
        return self.compute_message(start.estimate), state

    def measure(
        self, message: Message, data: Observations, state: SplittingState
    ) -> tuple[Evidence, Fit, SplittingState]:
        state = self._update_model(message.mean, data, state)
        iteration, sensors, signal_std, noise_var, _ = state
        warm_up_count = len(_WARM_UP_SIGMAS)
        if iteration < warm_up_count:
            sigma = signal_std * _WARM_UP_SIGMAS[iteration]
            ridges = np.minimum(noise_var / sigma**2, _MAX_WARM_UP_RIDGE * self.field_gain)
        else:
            relative_noise = np.sqrt(noise_var / self.field_gain) / signal_std
            decay = _SIGMA_DECAY ** max(iteration - 3 * warm_up_count, 0)
            sigma = signal_std * decay * np.clip(_ADMM_SIGMA_FACTOR * relative_noise**0.25, *_ADMM_SIGMA_RANGE)
            ridges = noise_var / sigma**2
        centers = 2 * message.mean - state.noisy if iteration > warm_up_count else message.mean
        noisy = np.array(message.mean)
        for row, sensor in enumerate(sensors):
            residual = sensor.y - sensor.operator.apply(centers[row : row + 1])
            ridge = max(ridges[row, 0], _MIN_RIDGE)
            noisy[row] += sensor.operator.solve_regularized(residual, ridge, _SOLVE_TOLERANCE)[0]
        error = (_NOMINAL_ERROR * signal_std) ** 2
        fit = Fit(noise_var, noise_var + error, noise_var + error, error)
        if self._fits_parameters:
            fit = fit._replace(model_error=np.array([[sensor.compute_model_error(0.0)] for sensor in sensors]))
        return Evidence(noisy, sigma**-2), fit, state._replace(iteration=iteration + 1, noisy=noisy)

    def _update_model(self, mean: Array, data: Observations, state: SplittingState) -> SplittingState:
        """Refit the noise throughout the warm-up, and the operator's parameters in, at and after its end."""
        warm_up_count = len(_WARM_UP_SIGMAS)
        if self._fits_parameters and state.iteration in (warm_up_count // 2, warm_up_count, 3 * warm_up_count // 2):
            for sensor, row in zip(state.sensors, mean, strict=True):
                sensor.refit(row[None])
        if not self.problem.learns_noise or state.iteration > warm_up_count:
            return state
        estimates = np.vstack(list(map(self._estimate_noise, state.sensors, mean, strict=True)))
        return state._replace(noise_var=np.maximum(estimates, self._get_known_noise_var(data)))

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: SplittingState, step_state: S
    ) -> tuple[Estimate, S]:
        estimate, step_state = super().apply_signal_step(evidence, data, state, step_state)
        variance = cast_like((_NOMINAL_ERROR * state.signal_std) ** 2, estimate.mean)
        return Estimate(estimate.mean, np.broadcast_to(variance, estimate.mean.shape)), step_state

    def get_learned_parameters(self, data: Observations, state: SplittingState) -> NamedArrays:
        return stack_entries([sensor.describe(0.0) for sensor in state.sensors]) if self._fits_parameters else {}


class HoldoutSplitting(Splitting):
    """For a prior behind a mask or very uneven columns, where ADMM loses accuracy or diverges.

    Half-quadratic splitting continues to the end, at the σ that the error on a few held-out rows implies. Those are
    orthonormal rows of the operator's decomposition, in which strong columns count no more than weak ones.
    """

    min_iterations = len(_WARM_UP_SIGMAS)
    tolerance_range = 0.0, 0.1  # Its steps are short.

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._posterior = SpectralPosterior(self.operator, problem.spec.dtype)
        rank = len(self._posterior.singular)
        count = max(min(4, rank // 2), round(_HELD_OUT_SHARE * rank), 1)
        self._held_out = create_probe_rng(problem.spec.seed).choice(rank, count, replace=False)

    def _compute_residual(self, mean: Array, data: Observations) -> Array:
        return self._posterior.prepare_target(data.y).values - self._posterior.svd.rows.apply(mean)

    def _correct_mean(self, mean: Array, residual: Array, error: Array, data: Observations) -> Array:
        """Weight each row by how far `error` exceeds its noise."""
        weights = error / (error + data.min_noise_var / self._posterior.singular**2)
        return mean + self._posterior.svd.rows.apply_adjoint(residual * cast_like(weights, residual))

    def measure(
        self, message: Message, data: Observations, state: SplittingState
    ) -> tuple[Evidence, Fit, SplittingState]:
        residual = self._compute_residual(message.mean, data)
        error = compute_row_power(residual[:, self._held_out]) + TINY_SINGLE
        residual[:, self._held_out] = 0
        annealed = 4 * data.batch.power * 0.6 ** (state.iteration + 1)  # Heavy smoothing first fills large gaps.
        variance = np.maximum(annealed, np.maximum(0.7 * error, self.problem.rate * data.min_noise_var))
        evidence = Evidence(self._correct_mean(message.mean, residual, 10 * variance, data), 1 / variance)
        level = error / self.problem.rate
        return evidence, Fit(data.min_noise_var, level, level, level), state._replace(iteration=state.iteration + 1)

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: SplittingState, step_state: S
    ) -> tuple[Estimate, S]:
        return self.problem.step.step(evidence, data.batch, step_state)  # The stopping test uses the step's variance.

    def finalize(self, estimate: Estimate, data: Observations, state: SplittingState, step_state: object) -> Estimate:
        """Restore every measurement, as far as its residual exceeds the noise."""
        residual = self._compute_residual(estimate.mean, data)
        error = np.maximum(compute_row_power(residual) - self.problem.rate * data.min_noise_var, TINY_SINGLE)
        return estimate._replace(mean=self._correct_mean(estimate.mean, residual, error, data))
