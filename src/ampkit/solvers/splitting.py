"""Splitting, for an image denoiser behind an operator that does not turn errors into white noise.

Message passing would amplify the coloured error there. This solver alternates a regularised least-squares step and the
denoiser at a prescribed σ: first half-quadratic splitting with a falling σ (Zhang et al., 2021), during which it learns
the noise, then ADMM. It has no error estimate of its own, so its plan calibrates the variance on a rescaled copy.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter

from ampkit.backend.arrays import (
    cast_like,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    square_magnitude,
)
from ampkit.backend.types import Array
from ampkit.solvers.base import Fit, Message, Observations
from ampkit.solvers.images import ImageSolver
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate

# σ, in units of the signal's standard deviation. A larger one fills gaps sooner, and trusts the data more.
_FIRST_SIGMA, _LAST_WARM_UP_SIGMA = 1.5, 0.13
# ADMM's σ, in the same units, is this factor times the fourth root of the relative noise, within this range.
_ADMM_SIGMA_FACTOR, _ADMM_SIGMA_RANGE = 0.48, (0.18, 0.45)
_WARM_UP_COUNT = 8
# The warm-up's ridge is scaled by the first, and at most the second times the operator's gain on a photograph.
# Otherwise too high a noise estimate would smooth the image, and so confirm itself.
_WARM_UP_RIDGE_FACTOR, _MAX_WARM_UP_RIDGE = 0.3, 0.2
# Past this iteration σ decays, which makes ADMM converge for any bounded denoiser (Chan, Wang and Elgendy, 2017).
_DECAY_START, _SIGMA_DECAY = 24, 0.93
_SOLVE_TOLERANCE = 4e-2  # Of conjugate gradients. The next iteration corrects what a solve leaves.
_MIN_RIDGE = 1e-3  # Smaller costs conjugate-gradient steps, and ADMM reaches the same fixed point.
_NOISE_RIDGE = 3e-3  # The smaller, the more the noise estimate rests on directions that the signal hardly reaches.
_NOISE_QUANTILE, _NOISE_WINDOW_ENTRIES = 0.08, 64  # The noise is read from this share of windows of this size.
_NOMINAL_ERROR = 0.12  # In the same units as σ: the error bar to which the stopping test refers.


class SplittingState(NamedTuple):
    iteration: Array
    signal_std: Array
    noise_var: Array
    noisy: Array  # The denoiser's last input. Less its output, this is ADMM's dual variable.


class Splitting(ImageSolver[SplittingState]):
    name = "splitting"
    min_iterations = _WARM_UP_COUNT + 8
    tolerance_range = 0.0, 0.05

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        spec, rng = problem.spec, create_probe_rng(problem.spec.seed, 0, 5)
        self.axes = tuple(axis for axis in range(len(spec.shape)) if axis != spec.channel_axis)
        # The operator's gain on a field with a photograph's spectrum converts the data's spread to the signal's.
        frequencies = np.ix_(*(fft.fftfreq(length, 1 / length) for length in spec.shape))
        radius = np.sqrt(sum(frequencies[axis] ** 2 for axis in self.axes))
        white = draw_gaussian_noise(rng, spec.shape, np.complex64)
        field = fft.ifftn(white * (radius > 0) / (3 + radius), axes=self.axes).real.reshape(1, -1).astype(spec.dtype)
        self.field_gain = compute_row_power(self.operator.apply(field)) / (compute_row_power(field) + 1e-300)
        if problem.learns_noise:
            energy = self._compute_local_energy(draw_gaussian_noise(rng, (1, self.operator.shape[0]), spec.dtype))[0]
            self.is_measured = energy >= 0.1 * energy.mean()
            self.unit_noise_level = np.quantile(energy[self.is_measured], _NOISE_QUANTILE)

    def _compute_local_energy(self, residual: Array) -> Array:
        """The local mean square of the fine detail that least squares makes of `residual`."""
        images = self.operator.solve_regularized(residual, _NOISE_RIDGE, _SOLVE_TOLERANCE).reshape(
            -1, *self.problem.spec.shape
        )
        axes, side = [axis + 1 for axis in self.axes], round(_NOISE_WINDOW_ENTRIES ** (1 / len(self.axes)))
        detail = square_magnitude(images - uniform_filter(images, 3, axes=axes))
        return np.reshape(uniform_filter(detail, side, axes=axes), (len(residual), -1))

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, SplittingState]:
        mean, y = start.estimate.mean, self.get_measurements(data)
        constant = self.operator.apply(np.ones_like(mean[:1]))
        level = y @ constant.conj().T / cast_like(square_magnitude(constant).sum() + 1e-6 * mean.shape[1], y)
        variance = compute_row_power(y - level * constant) / (self.field_gain + 1e-30) + 1e-12 * data.batch.power
        state = SplittingState(np.zeros(variance.shape), np.sqrt(variance), self.get_known_noise_var(data), mean)
        return self.compute_message(start.estimate), state

    def measure(
        self, message: Message, data: Observations, state: SplittingState
    ) -> tuple[Evidence, Fit, SplittingState]:
        iteration, y, noise_var = int(state.iteration[0, 0]), self.get_measurements(data), state.noise_var
        dual = state.noisy - message.mean if iteration > _WARM_UP_COUNT else np.zeros_like(message.mean)
        residual = y - self.operator.apply(message.mean - dual)
        if self.problem.learns_noise and iteration <= _WARM_UP_COUNT:
            # Where the image is flat, or the operator attenuates it, the residual is noise alone.
            level = np.quantile(self._compute_local_energy(residual)[:, self.is_measured], _NOISE_QUANTILE, axis=1)
            noise_var = np.maximum(level[:, None] / self.unit_noise_level, self.get_known_noise_var(data))
        relative_noise = np.sqrt(noise_var / (self.field_gain + 1e-30)) / state.signal_std
        sigma = state.signal_std * _get_relative_sigma(iteration, relative_noise)
        ridges = noise_var / sigma**2
        if iteration < _WARM_UP_COUNT:
            ridges = np.minimum(_WARM_UP_RIDGE_FACTOR * ridges, _MAX_WARM_UP_RIDGE * self.field_gain)
        ridges = np.maximum(ridges, _MIN_RIDGE)
        solve = partial(self.operator.solve_regularized, tolerance=_SOLVE_TOLERANCE)
        corrections = map(solve, residual[:, None], ridges[:, 0], strict=True)
        noisy = message.mean + np.concatenate(list(corrections))
        error = (_NOMINAL_ERROR * state.signal_std) ** 2
        state = SplittingState(state.iteration + 1, state.signal_std, noise_var, noisy)
        return Evidence(noisy, sigma**-2), Fit(noise_var, noise_var + error, noise_var + error, error), state

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: SplittingState, step_state: S
    ) -> tuple[Estimate, S]:
        estimate, step_state = super().apply_signal_step(evidence, data, state, step_state)
        variance = cast_like((_NOMINAL_ERROR * state.signal_std) ** 2, estimate.mean)
        return Estimate(estimate.mean, np.broadcast_to(variance, estimate.mean.shape)), step_state


def _get_relative_sigma(iteration: int, relative_noise: Array) -> Array | float:
    if iteration < _WARM_UP_COUNT:
        return float(np.geomspace(_FIRST_SIGMA, _LAST_WARM_UP_SIGMA, _WARM_UP_COUNT)[iteration])
    sigma = np.clip(_ADMM_SIGMA_FACTOR * relative_noise**0.25, *_ADMM_SIGMA_RANGE)
    return sigma * _SIGMA_DECAY ** max(iteration - _DECAY_START, 0)
