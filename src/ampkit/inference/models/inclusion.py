"""`Result.inclusion_probability`, from the last evidence that a prior with a spike received."""

import numpy as np

from ampkit.backend.types import Array
from ampkit.inference.outcome import Outcome
from ampkit.solvers.problem import Problem
from ampkit.steps import Batch, Evidence, SupportsInclusion


def compute_inclusion_probability(problem: Problem, outcome: Outcome, indices: Array) -> Array | None:
    """Return (batch, N) probabilities, or None unless the prior has a spike on the signal's own entries."""
    if problem.basis is not None or not isinstance(problem.step, SupportsInclusion):
        return None
    evidence, state = outcome.last_step
    batch = Batch(problem.spec, indices, outcome.unit, outcome.power)
    return problem.step.compute_inclusion_probability(evidence, batch, state or None)


def has_inclusion_probability(problem: Problem) -> bool:
    """Return whether `compute_inclusion_probability` gives an array, before there are any measurements."""
    if problem.basis is not None or not isinstance(problem.step, SupportsInclusion):
        return False
    batch = Batch(problem.spec, np.arange(1), np.ones((1, 1)), np.ones((1, 1)))
    estimate, state = problem.step.initialize_state(batch)
    evidence = Evidence(estimate.mean, np.ones_like(estimate.variance))
    _, state = problem.step.step(evidence, batch, state)
    return problem.step.compute_inclusion_probability(evidence, batch, state) is not None
