"""Expectation propagation: VAMP with a variance per entry, for operators with coherent columns.

One variance for all entries is right only if the operator spreads each error evenly over the rest. Here each entry's
message has its own, at the cost of a Cholesky factorization per signal and step: a banded one for a blur.
"""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import TINY_SINGLE, compute_row_mean, compute_row_power, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.posterior import BandedPosterior, DensePosterior
from ampkit.posterior.base import Target
from ampkit.priors.sparse import SparseMixture
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate

_WARM_UP_STEP_COUNT = 15  # More steps separate more similar columns before the prior starts to adapt.
_COUPLED_PRIOR_DAMPING = 0.7  # For a prior that couples entries, as an RBM does. With less, a run can lose the signal.
_RESOLUTION = 1e-12  # The smallest variance, relative to the largest, that the factorization can tell from zero.


def compute_sites(estimate: Estimate, evidence: Evidence) -> tuple[Array, Array]:
    """Return the mean and variance of the Gaussian priors under which `evidence` would give `estimate`."""
    variance = estimate.variance.astype(float) + TINY_SINGLE
    gradient = (estimate.mean - evidence.noisy) * evidence.precision
    # A bimodal entry would need a negative precision. A wide message replaces it, but not so wide that matching
    # the mean moves its centre far beyond the evidence, which a self-tuned prior would follow.
    min_precision = 1 / (4 * (variance + square_magnitude(estimate.mean)))
    precision = np.maximum(1 / variance - evidence.precision, min_precision)
    error = 1 / np.maximum(precision, np.abs(gradient) / (np.abs(evidence.noisy) + 2))
    return estimate.mean + error * gradient, error


class PropagationState(NamedTuple):
    target: Target
    noise_var: Array
    warm_up: Estimate


class ExpectationPropagation(Solver[PropagationState]):
    name = "vamp-entries"
    damping = 0.3
    tolerance_range = 0.1, 1.0
    is_oscillatory = models_correlations = True
    min_iterations = 10  # A few strong columns can converge before the rest have begun to move.
    default_max_iterations = 70

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.prior_moments is not None:
            self.damping = _COUPLED_PRIOR_DAMPING
        dtype = problem.spec.dtype
        self.posterior = BandedPosterior.from_operator(self.operator, dtype) or DensePosterior(self.operator, dtype)

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, PropagationState]:
        """Warm up by sparse Bayesian learning with MacKay's update, which is stable however alike the columns are."""
        state = PropagationState(self.posterior.prepare_target(data.y), data.noise_var, start.estimate)
        if self.problem.prior_moments is not None:  # A learned prior's linear estimate is a better start.
            error = start.estimate.variance.astype(float) + 1e-4 * compute_row_mean(start.estimate.variance)
            return Message(start.estimate.mean, error, error), state
        zeros = np.zeros_like(start.estimate.mean)
        error = np.broadcast_to(self.problem.compute_seen_mean(start.estimate.variance) + TINY_SINGLE, zeros.shape)
        for _ in range(_WARM_UP_STEP_COUNT):
            (noisy, precision), _, state = self.measure(Message(zeros, error, error), data, state)
            shrinkage = error / (error + 1 / precision)
            error = shrinkage * square_magnitude(noisy) + TINY_SINGLE
        error = error + 1e-4 * compute_row_mean(error)  # Pruned entries may return.
        return Message(zeros, error, error), state._replace(warm_up=Estimate(shrinkage * noisy, shrinkage / precision))

    def compute_message(self, estimate: Estimate, evidence: Evidence | None = None) -> Message:
        assert evidence is not None
        mean, error = compute_sites(estimate, evidence)
        return Message(mean, error, error)

    def measure(
        self, message: Message, data: Observations, state: PropagationState
    ) -> tuple[Evidence, Fit, PropagationState]:
        floor = _RESOLUTION * message.error.max(1, keepdims=True)
        error = message.error + floor
        noise_var = state.noise_var
        conditionals = [
            self.posterior.condition(*select_rows((state.target, message.mean), np.array([row])), error[row], noise)
            for row, noise in enumerate(noise_var[:, 0])
        ]
        gradient, curvature, weight_energy, inverse_trace, _ = map(np.vstack, zip(*conditionals, strict=True))
        if self.problem.learns_noise:  # As in `Spectrum.update_variances`.
            noise_var = np.maximum(noise_var * weight_energy / inverse_trace, data.min_noise_var)
        curvature = np.maximum(curvature, TINY_SINGLE)
        precision = 1 / np.maximum(1 / curvature - error, floor)
        level = 1 / compute_row_mean(precision)
        evidence = Evidence((message.mean + gradient / curvature).astype(data.y.dtype), precision)
        return evidence, Fit(noise_var, level, level, level), state._replace(noise_var=noise_var)

    def finalize(self, estimate: Estimate, data: Observations, state: PropagationState, step_state: object) -> Estimate:
        """A self-tuned prior can grow without bound among very similar columns. The warm-up then replaces it."""
        problem = self.problem
        if not isinstance(problem.step, SparseMixture):
            return estimate
        mean, variance, *_ = problem.to_step_estimate(state.warm_up)
        mean = np.maximum(mean, 0) if problem.step.nonnegative else mean
        error = compute_row_mean(problem.to_solver_estimate(estimate).variance)
        is_replaced = (error > compute_row_power(state.warm_up.mean)) & (variance > 0)  # Unmeasured entries stay.
        return Estimate(np.where(is_replaced, mean, estimate.mean), np.where(is_replaced, variance, estimate.variance))
