"""Denoising with an `ImagePrior`: the noise model is learned from the image, and the denoiser then runs once."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import cast_like
from ampkit.backend.devices import get_device, to_numpy
from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.imaging.denoising import PlaneNoise, learn_plane_noise
from ampkit.priors.imaging.layout import PlaneLayout
from ampkit.priors.imaging.prior import ImagePrior
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.recurrent import get_known_noise, stack_entries
from ampkit.steps import Estimate, Evidence, InitialEstimate


class DenoisingState(NamedTuple):
    noisy: Array
    noises: Array  # (batch,) `PlaneNoise` objects.


class Denoising(Solver[DenoisingState]):
    """For an operator that measures every pixel once."""

    name = "denoising"
    min_iterations = 1
    has_fixed_schedule = True
    uses_initial_estimate = False
    supports_devices = True

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, DenoisingState]:
        noisy = self.operator.apply_adjoint(data.y)
        noises = (self._find_noise(noisy[row : row + 1, :], data, row) for row in range(noisy.shape[0]))
        return self.compute_message(start.estimate), DenoisingState(noisy, np.fromiter(noises, object))

    def _find_noise(self, noisy: Array, data: Observations, row: int) -> PlaneNoise:
        layout = PlaneLayout(self.problem.spec, get_device(noisy))
        planes = layout.to_planes(noisy)
        if self.problem.learns_noise:
            return learn_plane_noise(layout, planes)
        known = get_known_noise(self.problem, float(data.unit[row, 0]))
        if known.model is not None:
            return PlaneNoise([known.model] * len(planes))
        noise = PlaneNoise.create_white(layout, float((data.min_noise_var + data.rough_noise_var)[row, 0]))
        if known.precisions is None:
            return noise
        variances = abs(self.operator.apply_adjoint(1 / known.precisions[None])).astype(np.float32)
        local_sigma = np.sqrt(variances / variances.mean()) * (1 + 1j if self.problem.spec.is_complex else 1)
        return noise._replace(local_sigma=layout.to_planes(layout.device.convert(local_sigma)))

    def measure(
        self, message: Message, data: Observations, state: DenoisingState
    ) -> tuple[Evidence, Fit, DenoisingState]:
        layout = PlaneLayout(self.problem.spec, get_device(data.y))
        variances = [
            [noise.compute_mean_variance(layout, layout.to_planes(state.noisy[row : row + 1, :]))]
            for row, noise in enumerate(state.noises)
        ]
        noise_var = cast_like(np.maximum(variances, 1e-30), data.noise_var)
        zeros = 0 * noise_var
        fit = Fit(noise_var, noise_var, noise_var, zeros, model_error=zeros, measured_noise_var=noise_var)
        return Evidence(state.noisy, 1 / noise_var), fit, state

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: DenoisingState, step_state: S
    ) -> tuple[Estimate, S]:
        assert isinstance(self.problem.step, ImagePrior)
        return self.problem.step.apply_denoiser(evidence.noisy, self.problem.spec, list(state.noises)), step_state

    def get_learned_parameters(self, data: Observations, state: DenoisingState) -> NamedArrays:
        if not self.problem.learns_noise:
            return {}
        pairs = zip(state.noises, to_numpy(data.unit)[:, 0].tolist(), strict=True)
        return stack_entries([noise.describe(self.problem.spec, unit) for noise, unit in pairs])
