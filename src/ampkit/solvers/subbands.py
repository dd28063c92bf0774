"""VAMP with a variance per wavelet subband, for Fourier sampling without random signs, as in MRI.

There the effective noise is coloured. Dividing the residual by the sampling density makes the estimate unbiased,
and the residual's spectrum then gives each subband's variance: the variable-density AMP of Millard, Hess, Mailhé
and Tanner. The density is estimated from the sampling pattern.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from ampkit.backend.arrays import TINY_SINGLE, cast_like, compute_row_mean, square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.transforms import Fourier
from ampkit.operators.wavelet import Wavelet
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.problem import Problem
from ampkit.solvers.vamp import compute_extrinsic_error, compute_extrinsic_mean
from ampkit.steps import Estimate, Evidence, InitialEstimate

_SHIFTS = (1, 2, 3, 5)  # Each costs a signal step and two transforms, and removes some blocking artefacts.
_MAX_DIVERGENCE = 0.9


def _estimate_sampling_density(fourier: Fourier, is_complex: bool) -> Array:
    """The share of sampled frequencies round each one, in a window that widens away from the centre."""
    sampled = np.zeros(fourier.signal_shape, np.float32)
    sampled.flat[fourier.indices] = 1
    if not is_complex:
        sampled.flat[fourier.mirrored(fourier.indices)] = 1
    axes = [axis - 1 for axis in fourier.axes]
    grids = np.ix_(*(np.fft.fftfreq(n, 1 / n) * (axis in axes) for axis, n in enumerate(sampled.shape)))
    radius_squared = sum(grid**2 for grid in grids)
    density = sampled
    for width in (3, 7, 15):
        density = np.where(radius_squared >= width**2, uniform_filter(sampled, width, mode="wrap", axes=axes), density)
    return density.ravel()


def _samples_whole_lines(fourier: Fourier) -> bool:
    """Whether, along some axis but not all, nearly every sampled frequency has a sampled neighbour."""
    sampled = np.zeros(fourier.signal_shape, bool)
    sampled.flat[fourier.indices] = True
    shares = [(sampled & np.roll(sampled, 1, axis - 1)).sum() / len(fourier.indices) for axis in fourier.axes]
    return bool(max(shares) > 0.95 > min(shares))


class SubbandState(NamedTuple):
    target: Array
    noise_var: Array
    unmeasured_power: Array  # (batch, subbands). Zero unless whole lines are sampled.
    noisy: Array  # The last evidence,
    precision: Array  # and its precision per subband.


class SubbandVAMP(Solver[SubbandState]):
    name = "vamp-subbands"
    damping = 0.2
    tolerance_range = 0.15, 1.0

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        svd = self.operator.decomposition()
        fourier = problem.source
        basis = problem.basis
        spec = problem.spec
        assert svd is not None and isinstance(fourier, Fourier) and isinstance(basis, Wavelet)
        self.svd = svd
        self.edges = basis.edges
        self.sizes = np.diff(basis.edges)
        self.singular = np.repeat(svd.singular, svd.counts).astype(spec.real_dtype)
        frequencies = fourier.row_frequencies(spec.is_complex)
        self.compensation = 1 / _estimate_sampling_density(fourier, spec.is_complex)[frequencies]
        self.shares = basis.spectra(frequencies).astype(spec.real_dtype)  # Of each subband in each measurement.
        self.coverage = self.shares @ self.compensation / self.sizes  # One, if the density is right.
        self.step_size = self.compensation
        self.max_divergence = _MAX_DIVERGENCE
        self.has_lines = _samples_whole_lines(fourier)
        if self.has_lines:
            # Aliasing then falls along one axis and is not noise, so full steps and the Onsager term overshoot.
            self.step_size = np.minimum(self.compensation, 2)
            self.max_divergence = 0.3

    def _repeat_per_entry(self, values: Array, like: Array) -> Array:
        return np.repeat(cast_like(values, like), self.sizes, 1)

    def _average_per_subband(self, energy: Array) -> Array:
        average: Array = energy @ self.shares.T / self.sizes
        return average

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, SubbandState]:
        target = self.svd.rotate(data.y) / self.singular
        mean = start.estimate.mean
        noise_var = data.noise_var
        energy = square_magnitude(target)
        error = self._average_per_subband(energy * self.compensation) + TINY_SINGLE
        unmeasured_power = self._average_per_subband(self.has_lines * energy * (self.compensation - 1))
        if self.problem.learns_noise:
            noise_var = np.maximum(0.1 * error.min(1, keepdims=True) * self.singular.min() ** 2, data.min_noise_var)
        return Message(mean, error, error), SubbandState(target, noise_var, unmeasured_power, mean, 1 / error)

    def compute_message(self, estimate: Estimate, evidence: Evidence | None = None) -> Message:
        assert evidence is not None
        noise_var = 1 / evidence.precision[:, self.edges[:-1]].astype(float)
        divergence = np.add.reduceat(estimate.variance, self.edges[:-1], 1) / (self.sizes * noise_var)
        divergence = np.clip(divergence, 1e-6, _MAX_DIVERGENCE)
        error = compute_extrinsic_error(divergence * noise_var, divergence, noise_var)
        divergence = self._repeat_per_entry(np.minimum(divergence, self.max_divergence), estimate.mean)
        return Message(compute_extrinsic_mean(estimate.mean, evidence.noisy, divergence), error, error)

    def measure(self, message: Message, data: Observations, state: SubbandState) -> tuple[Evidence, Fit, SubbandState]:
        residual = state.target - self.svd.rows.apply(message.mean)
        noise_var = state.noise_var
        energy = square_magnitude(residual)
        noise_gain = self.singular**-2.0
        row_error = cast_like(message.error, residual) @ self.shares
        weight = 1 / (row_error + cast_like(noise_var, residual) * noise_gain)
        # The weakest frequencies determine the noise. With whole lines, aliasing would be mistaken for noise.
        if self.problem.learns_noise and not self.has_lines:
            ratio = compute_row_mean(energy * weight * weight * noise_gain) / compute_row_mean(weight * noise_gain)
            noise_var = np.maximum(noise_var * ratio, data.min_noise_var)
        error = compute_row_mean(row_error) / compute_row_mean(noise_gain[None])
        misfit = 1 if self.has_lines else compute_row_mean(energy * weight)
        fit = Fit(noise_var, (error + noise_var) * misfit, error + noise_var, error)
        aliasing = self.compensation * ((self.compensation - 1) * energy + cast_like(noise_var, residual) * noise_gain)
        # Whatever a subband's samples do not cover stays as it was, error included.
        variance = self._average_per_subband(aliasing) + (1 - self.coverage) ** 2 * message.error + TINY_SINGLE
        # Whole lines are soon fitted exactly, after which their residual says nothing of the missing ones.
        precision = 1 / np.maximum(variance, 1.5 * state.unmeasured_power)
        noisy = message.mean + self.svd.rows.apply_adjoint(residual * self.step_size)
        state = state._replace(noise_var=noise_var, noisy=noisy, precision=precision)
        return Evidence(noisy, self._repeat_per_entry(precision, noisy)), fit, state

    def _average_over_shifts(self, mean: Array, data: Observations, state: SubbandState, step_state: object) -> Array:
        """Subband noise levels hold for a shifted image too, whose artefacts fall elsewhere and so average out."""
        problem = self.problem
        spec = self.problem.spec
        axes = tuple(axis + 1 for axis in range(len(spec.shape)) if axis != spec.channel_axis)

        def roll_signals(values: Array, shift: int) -> Array:
            return np.roll(values.reshape(-1, *spec.shape), shift, axes).reshape(values.shape)

        noisy = problem.to_signal(state.noisy)
        total = problem.to_signal(mean)
        precision = self._repeat_per_entry(state.precision, mean)
        for shift in _SHIFTS:
            evidence = Evidence(problem.to_coefficients(roll_signals(noisy, shift)), precision)
            estimate, _ = problem.step.step(evidence, data.batch, step_state)
            total += roll_signals(problem.to_signal(estimate.mean), -shift)
        return problem.to_coefficients(total / (len(_SHIFTS) + 1))

    def finalize(self, estimate: Estimate, data: Observations, state: SubbandState, step_state: object) -> Estimate:
        """Restore the measured frequencies, which shrinkage has attenuated, as far as they exceed the noise."""
        mean = self._average_over_shifts(estimate.mean, data, state, step_state)
        residual = state.target - self.svd.rows.apply(mean)
        level = cast_like(self._average_per_subband(square_magnitude(residual) * self.compensation), mean) @ self.shares
        weight = np.maximum(1 - cast_like(state.noise_var, mean) / (self.singular**2 * level + TINY_SINGLE), 0)
        min_error = state.unmeasured_power @ self.sizes[:, None] / self.edges[-1]
        inflation = np.maximum(min_error / (compute_row_mean(estimate.variance) + TINY_SINGLE), 1)
        variance = estimate.variance * cast_like(inflation, mean)
        return Estimate(mean + self.svd.rows.apply_adjoint(residual * weight), variance)
