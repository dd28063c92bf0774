"""The solver that an `ImagePrior` is trained in: each iteration is a Gaussian linear step and a pass of its network."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import cast_like, compute_row_mean, compute_row_power
from ampkit.backend.devices import get_device, get_namespace, to_numpy
from ampkit.backend.types import Array
from ampkit.priors.imaging.passes import PassRunner
from ampkit.priors.imaging.prior import ImagePrior
from ampkit.solvers.base import Fit, Message, Observations
from ampkit.solvers.images import ImageSolver
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate

# The network cannot resolve noise below this share of its mean squared error, so that much is no misfit.
_UNRESOLVED_NOISE_SHARE = 0.1
_MAX_FINAL_GAIN = 30.0  # Of the last correction. A larger one would amplify any noise that was missed.


class RecurrentState(NamedTuple):
    images: Array  # (batch,) `ImageState` objects, as each image has a linear solve of its own.
    estimate: Estimate
    noise_var: Array  # What the last correction may assume.


class Recurrent(ImageSolver[RecurrentState]):
    name = "recurrent"
    min_iterations = 4  # The first passes find the noise level, and may hardly move the estimate.
    uses_initial_estimate = False
    supports_devices = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._runners: dict[str, PassRunner] = {}

    def _get_runner(self, data: Observations) -> PassRunner:
        device, step = get_device(data.y), self.problem.step
        assert isinstance(step, ImagePrior)
        if str(device) not in self._runners:
            self._runners[str(device)] = PassRunner(step.get_network, self.operator, self.problem.spec, device)
        return self._runners[str(device)]

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, RecurrentState]:
        runner, known = self._get_runner(data), to_numpy(self.get_known_noise_var(data))[:, 0].tolist()
        noise_vars = [None if self.problem.learns_noise else noise_var for noise_var in known]
        rows = _split_rows(self.get_measurements(data)), _split_rows(start.estimate.mean), noise_vars
        images = list(map(runner.initialize_state, *rows, data.batch.indices, strict=True))
        state = RecurrentState(np.fromiter(images, object), runner.get_estimates(images), data.noise_var)
        return self.compute_message(state.estimate), state

    def measure(
        self, message: Message, data: Observations, state: RecurrentState
    ) -> tuple[Evidence, Fit, RecurrentState]:
        xp, runner = get_namespace(data.y), self._get_runner(data)
        images = list(map(runner.run_pass, state.images, _split_rows(message.mean), strict=True))
        estimated_noise = xp.concat([runner.get_noise_var(image) for image in images])
        noise_var = estimated_noise if self.problem.learns_noise else self.get_known_noise_var(data)
        safe_noise_var = xp.maximum(noise_var, estimated_noise) if images[0].checks_noise else noise_var
        state = RecurrentState(np.fromiter(images, object), runner.get_estimates(images), safe_noise_var)
        error = compute_row_mean(state.estimate.variance)
        unresolved = _UNRESOLVED_NOISE_SHARE * error
        evidence = Evidence(xp.concat([image.corrected for image in images]), 1 / message.error)
        return evidence, Fit(noise_var, estimated_noise + unresolved, noise_var + unresolved, error), state

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: RecurrentState, step_state: S
    ) -> tuple[Estimate, S]:
        return state.estimate, step_state  # `measure` ran the network, whose outputs set the next linear step.

    def finalize(self, estimate: Estimate, data: Observations, state: RecurrentState, step_state: object) -> Estimate:
        """Remove whatever part of the residual exceeds the noise, so that exact measurements are reproduced."""
        xp, residual = get_namespace(data.y), self.get_measurements(data) - self.operator.apply(estimate.mean)
        gains = (compute_row_power(residual) / state.noise_var - 1) * self.problem.rate
        corrections = [
            self.operator.solve_regularized(row, 1 / min(gain, _MAX_FINAL_GAIN), 0.1) if gain > 0 else 0 * mean
            for row, mean, gain in zip(
                _split_rows(residual), _split_rows(estimate.mean), to_numpy(gains)[:, 0].tolist(), strict=True
            )
        ]
        mean, variance = estimate.mean + xp.concat(corrections), estimate.variance
        if self.problem.is_mask:  # A measured pixel is known at least as well as its measurement.
            is_measured = self.operator.apply_adjoint(xp.ones_like(residual)) != 0
            limit = cast_like(state.noise_var * self.problem.rate, variance)
            variance = xp.where(is_measured & (gains > 0), xp.minimum(variance, limit), variance)
        return Estimate(mean, variance)


def _split_rows(values: Array) -> list[Array]:
    return [values[row : row + 1, :] for row in range(values.shape[0])]
