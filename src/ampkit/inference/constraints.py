"""`nonnegative=True`: a restricted prior where there is one, and otherwise a projection after every signal step."""

from dataclasses import dataclass, replace

from ampkit.backend.arrays import compute_row_mean, is_known_true
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array
from ampkit.priors.scalar import Discrete, GaussBernoulli
from ampkit.priors.sparse import SparseMixture
from ampkit.solvers.problem import Problem
from ampkit.steps import Batch, Estimate, Evidence, SignalStep
from ampkit.units.mixture import mixture_posterior
from ampkit.units.responsibilities import compute_slab_probability


@dataclass(frozen=True)
class FoldedGaussBernoulli(GaussBernoulli):
    """A zero-mean `GaussBernoulli` whose Gaussian is folded onto x ≥ 0."""

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        return Estimate(*mixture_posterior(self._working_mixture, *evidence, nonnegative=True)[:2]), None

    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: None) -> Array | None:
        return compute_slab_probability(self._working_mixture, *evidence, nonnegative=True)


def restrict_prior(step: SignalStep) -> SignalStep:
    """Return `step` conditioned on x ≥ 0 where that has a closed form, and otherwise `step` itself."""
    if isinstance(step, SparseMixture):
        return replace(step, nonnegative=True)
    if type(step) is GaussBernoulli and step.mean == 0:
        return FoldedGaussBernoulli(step.density, 0.0, step.variance)
    if type(step) is Discrete:
        weights, values, _ = step.mixture
        if not (is_allowed := values >= 0).any():
            raise ValueError(f"nonnegative=True needs a prior with a value of 0 or more, got values={step.values}")
        return Discrete(tuple(values[is_allowed]), tuple(weights[is_allowed]))
    return step


def is_nonnegative(step: SignalStep) -> bool:
    """Return whether `step` is one that `restrict_prior` has conditioned."""
    return step.nonnegative if isinstance(step, SparseMixture) else type(step) in (FoldedGaussBernoulli, Discrete)


def project_nonnegative(problem: Problem, estimate: Estimate, evidence: Evidence) -> Estimate:
    """Set the signal's negative entries to zero. These no longer respond to the evidence, so the divergence falls."""
    xp = get_namespace(estimate.mean)
    signal = problem.to_signal(estimate.mean)
    if is_known_true(is_kept := ~(signal < 0)):
        return estimate
    responsive = xp.astype(is_kept, signal.dtype)
    responsive = responsive if problem.basis is None else compute_row_mean(responsive)
    derivative = estimate.variance * evidence.precision if estimate.divergence is None else estimate.divergence
    mean = problem.to_coefficients(xp.maximum(signal, 0.0))
    return estimate._replace(mean=mean, divergence=compute_row_mean(derivative * responsive))
