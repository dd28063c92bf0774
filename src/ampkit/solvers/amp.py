"""AMP, by equations (3)-(6) of Tramel et al. (2016), and its generalized form for a channel."""

from typing import NamedTuple

from ampkit.backend.arrays import TINY_SINGLE, cast_like, compute_row_mean, compute_row_power, square_magnitude
from ampkit.backend.devices import get_namespace, is_numpy
from ampkit.backend.types import Array
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.solvers.likelihood import MIN_CURVATURE, LikelihoodState, evaluate_likelihood, initialize_likelihood
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence, InitialEstimate

# The rounding error allowed in a product with a sketch, relative to the signal's error and to the noise.
# More saves exact products, and costs accuracy.
_SKETCH_ERROR_SHARE = 0.03
_SKETCH_NOISE_SHARE = 0.003


class _Anchor(NamedTuple):
    """The last exact product."""

    mean: Array
    projection: Array


class AMPState(NamedTuple):
    score: Array  # The last scaled residual, which the Onsager term remembers.
    noise_var: Array
    anchor: _Anchor | None
    likelihood: LikelihoodState | None


class AMP(Solver[AMPState]):
    """For entries that look i.i.d., where each |A|² in (3) and (5) equals its mean: this saves half of the products.

    With a denoiser it is the iteration of Bayati et al. (2012), whose A† is the adjoint of the normalized operator.
    """

    uses_entry_variances = False

    def __init__(self, problem: Problem, *, onsager: bool = True) -> None:
        super().__init__(problem)
        self.name = "amp" if onsager else "no-onsager"
        self.onsager = onsager
        self.supports_devices = problem.channel is None
        self.squared = self.operator.squared() if self.uses_entry_variances else None
        self.uses_initial_estimate = problem.traits.is_posterior  # A denoiser starts from the matched filter.

    def initialize_state(self, start: InitialEstimate, data: Observations) -> tuple[Message, AMPState]:
        xp = get_namespace(data.y)
        mean = start.estimate.mean
        zeros = xp.zeros_like(data.y)
        likelihood = initialize_likelihood(self.problem, data)
        anchor = None
        if likelihood is None and self.problem.traits.is_posterior and self.operator.sketch(mean) is not None:
            anchor = _Anchor(xp.zeros_like(mean), zeros)
        state = AMPState(zeros if start.score is None else start.score, data.noise_var, anchor, likelihood)
        return self.compute_message(start.estimate), state

    def compute_message(self, estimate: Estimate, evidence: Evidence | None = None) -> Message:
        if self.squared is not None:
            return Message(estimate.mean, estimate.variance, estimate.variance)
        message = super().compute_message(estimate)
        if estimate.divergence is None or evidence is None:
            return message
        return message._replace(response=estimate.divergence / evidence.precision)

    def measure(self, message: Message, data: Observations, state: AMPState) -> tuple[Evidence, Fit, AMPState]:
        xp = get_namespace(data.y)
        problem = self.problem
        mean = message.mean
        likelihood = state.likelihood
        if self.squared is None:
            error = message.error / problem.rate
            response = message.response / problem.rate
        else:
            error = response = xp.astype(self.squared.apply(message.error), xp.float64)  # (3)
        memory = cast_like(float(self.onsager) * response, mean) * state.score  # The Onsager term of (4).
        if likelihood is not None:
            z = self.operator.apply(mean) - memory
            score, curvature, fit, likelihood = evaluate_likelihood(problem, z, error, data, likelihood)
            curvature = xp.maximum(
                curvature if self.squared else compute_row_mean(curvature), MIN_CURVATURE / data.power
            )
        elif self.squared is None:
            return self._measure_uniformly(mean, memory, error, data, state)
        else:
            score, curvature, fit = self._weight_rows(data.y + memory - self.operator.apply(mean), error, data, state)
        score = xp.astype(score, mean.dtype)
        precision = curvature if self.squared is None else self.squared.apply_adjoint(cast_like(curvature, mean))  # (5)
        noisy = mean + self.operator.apply_adjoint(score) / cast_like(xp.maximum(precision, TINY_SINGLE), mean)  # (6)
        return Evidence(noisy, precision), fit, AMPState(score, fit.noise_var, None, likelihood)

    def _measure_uniformly(
        self, mean: Array, memory: Array, error: Array, data: Observations, state: AMPState
    ) -> tuple[Evidence, Fit, AMPState]:
        """Gaussian noise and one variance for all rows, where both products share a pass over the matrix."""
        residual, correction, anchor = self._compute_products(mean, data.y + memory, error, state)
        fit = self._compute_fit(compute_row_power(residual), error, data)
        fit = fit._replace(in_sample_residual=compute_row_power(residual - memory))
        variance = fit.predicted if self.problem.traits.trusts_variance else fit.residual
        precision = 1 / get_namespace(mean).maximum(variance, data.min_noise_var)  # (5)
        correction += mean  # (6)
        state = AMPState(residual * cast_like(precision, mean), fit.noise_var, anchor, None)
        return Evidence(correction, precision), fit, state

    def _weight_rows(
        self, residual: Array, error: Array, data: Observations, state: AMPState
    ) -> tuple[Array, Array, Fit]:
        """Gaussian noise and a variance per row. Returns the score, the curvature and the fit."""
        energy = square_magnitude(residual)
        total = error + state.noise_var
        xp = get_namespace(residual)
        fit = self._compute_fit(compute_row_mean(energy), compute_row_mean(error), data)
        if self.problem.learns_noise:
            # The ratio of the two sides of the likelihood equation, in which the solved rows count most.
            noise_var = state.noise_var * compute_row_mean(energy / total**2) / compute_row_mean(1 / total)
            fit = fit._replace(noise_var=xp.maximum(noise_var, data.min_noise_var))
        inflation = 1 if self.problem.traits.trusts_variance else compute_row_mean(energy / total)
        curvature = 1 / xp.maximum(total * inflation, data.min_noise_var)
        return residual * curvature, curvature, fit

    def _compute_products(
        self, mean: Array, target: Array, error: Array, state: AMPState
    ) -> tuple[Array, Array, _Anchor | None]:
        """Return r = target - A mean and Aᴴ r. A sketch serves for the change in `mean` since the last exact product.

        That change shrinks with the error, so a few exact products keep the rounding far below the residual.
        """
        anchor = state.anchor
        if anchor is None or (sketch := self.operator.sketch(mean)) is None:
            if is_numpy(mean) and not mean.any():
                return target, self.operator.apply_adjoint(target), None
            return *self.operator.residual_and_adjoint(mean, target), None
        change = mean - anchor.mean
        allowed = _SKETCH_ERROR_SHARE * error + _SKETCH_NOISE_SHARE * state.noise_var
        is_stale = ~(sketch.rounding * compute_row_power(change) < self.problem.rate * allowed)[:, 0]
        if is_stale.any():
            if len(mean) == 1:  # One pass over the matrix gives both products.
                residual, correction = self.operator.residual_and_adjoint(mean, target)
                return residual, correction, _Anchor(mean, target - residual)
            anchor = _Anchor(anchor.mean.copy(), anchor.projection.copy())
            anchor.mean[is_stale] = mean[is_stale]
            anchor.projection[is_stale] = self.operator.apply(mean[is_stale])
            change[is_stale] = 0
        return *sketch.residual_and_adjoint(change, target - anchor.projection), anchor

    def _compute_fit(self, residual: Array, error: Array, data: Observations) -> Fit:
        """Δ + V is normally taken from the residual, which stays right when the prior or the noise level is not.

        An RBM does better with (5) as printed: in a wrong mode the residual is large, and would weaken the evidence
        that corrects it. For the same reason, only a clear excess over its V counts as noise.
        """
        noise_var = data.noise_var
        if self.problem.learns_noise:
            excess = residual - (1 + self.problem.traits.trusts_variance) * error
            noise_var = get_namespace(excess).maximum(excess, data.min_noise_var)
        return Fit(noise_var, residual, error + noise_var, error)


class EntryAMP(AMP):
    """AMP with a variance per entry and per measurement, as a spatially coupled matrix needs."""

    uses_entry_variances = True
