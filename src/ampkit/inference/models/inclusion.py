"""`Result.inclusion_probability`, from the last evidence that a prior with a spike received."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.devices import to_numpy
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.outcome import Outcome
from ampkit.solvers.problem import Problem
from ampkit.steps import Batch, Evidence, SupportsInclusion


class Selection(NamedTuple):
    outcome: Outcome
    inclusion_probability: Array | None  # (batch, N), or None unless the prior has a spike on the signal's entries.


def run_with_inclusion(
    executor: PlanExecutor, y: Array, indices: Array, start: Array | None, controls: Controls
) -> Selection:
    """`executor.run`, with the inclusion probabilities of its outcome."""
    problem = executor.problem
    outcome = executor.run(y, indices, start, controls)
    if problem.basis is not None or not isinstance(problem.step, SupportsInclusion):
        return Selection(outcome, None)
    device = executor.select_device(controls)
    with device.activate():  # It costs as much as an iteration.
        evidence, state = device.move(outcome.last_step)
        batch = Batch(problem.spec, indices, outcome.unit, outcome.power)
        return Selection(outcome, to_numpy(problem.step.compute_inclusion_probability(evidence, batch, state or None)))


def has_inclusion_probability(problem: Problem) -> bool:
    """Return whether `run_with_inclusion` gives probabilities, before there are any measurements."""
    if problem.basis is not None or not isinstance(problem.step, SupportsInclusion):
        return False
    batch = Batch(problem.spec, np.arange(1), np.ones((1, 1)), np.ones((1, 1)))
    estimate, state = problem.step.initialize_state(batch)
    evidence = Evidence(estimate.mean, np.ones_like(estimate.variance))
    _, state = problem.step.step(evidence, batch, state)
    return problem.step.compute_inclusion_probability(evidence, batch, state) is not None
