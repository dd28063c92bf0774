"""A prior's own closed-form posterior, which takes one step."""

import numpy as np

from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.steps import Estimate, Evidence, InitialEstimate, Measurements


class ExactSolver(Solver[Estimate]):
    """Its state is the posterior."""

    name = "exact"
    min_iterations = 1
    has_fixed_schedule = True

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, Estimate]:
        return self.compute_message(start.estimate), start.estimate

    def measure(self, message: Message, data: Observations, state: Estimate) -> tuple[Evidence, Fit, Estimate]:
        assert self.problem.exact_posterior is not None
        measurements = Measurements(data.y, data.noise_var, data.min_noise_var)
        estimate, noise_var, chi_square = self.problem.exact_posterior(measurements)
        error = estimate.variance.sum(1, keepdims=True) / data.y.shape[1]
        fit = Fit(noise_var, (noise_var + error) * chi_square, noise_var + error, error)
        return Evidence(estimate.mean, np.full_like(noise_var, np.nan)), fit, estimate  # No σ is involved.

    def apply_signal_step[S](
        self, evidence: Evidence, data: Observations, state: Estimate, step_state: S
    ) -> tuple[Estimate, S]:
        return state, step_state
