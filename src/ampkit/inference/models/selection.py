"""Without a prior: run the sparse model, and compare it with others on signals that it does not clearly explain."""

import threading
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import select_rows
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.models.averaging import label_outcome
from ampkit.inference.models.by_evidence import EvidenceComparison
from ampkit.inference.models.by_holdout import HoldoutComparison
from ampkit.inference.models.candidates import Candidate, Role, create_process_executor
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import Outcome, replace_rows
from ampkit.inference.validation import build_problem
from ampkit.operators import Operator
from ampkit.solvers.problem import Problem

MIN_ROW_COUNT = 4  # Fewer measurements cannot fit the process's mean, scale and noise.


def can_select_model(system: LinearSystem) -> bool:
    """Return whether the models can be compared. No Gaussian measurements can stand in for magnitudes."""
    problem = system.problem
    return (problem.channel is None or problem.channel.shows_phase) and problem.source.shape[0] >= MIN_ROW_COUNT


class Selection(NamedTuple):
    outcome: Outcome
    inclusion_probability: Array | None  # None unless the first model has a spike on the signal's entries.


class ModelSelector:
    """Prepared once, after which `refine` may be called from any thread. Other models are prepared on first use.

    Args:
        system: Its problem is the first model: sparse entries, or sparse coefficients in the user's basis.
        y_dtype: The dtype of the measurements.
    """

    def __init__(self, system: LinearSystem, y_dtype: np.dtype[np.generic]) -> None:
        self.system = system
        self.first = Candidate(system.problem, role=Role.SCORED if system.is_small else Role.FINAL)
        self._y_dtype = y_dtype
        self._lock = threading.Lock()

    def _build_problem(self, basis: Operator | str | None, A: Operator | None = None) -> Problem:
        problem = self.system.problem
        source = problem.source if A is None else A
        return build_problem(
            np.empty(source.shape[0], self._y_dtype),
            source,
            problem.step if basis is problem.basis else None,
            noise_var=problem.noise_var,
            shape=problem.spec.shape,
            channel_axis=problem.spec.channel_axis,
            basis=basis,
            complex_signal=problem.spec.is_complex,
            seed=problem.spec.seed,
        )

    @cached_property
    def _rivals(self) -> tuple[PlanExecutor, EvidenceComparison | HoldoutComparison]:
        comparison_type = EvidenceComparison if self.system.is_small else HoldoutComparison
        comparison = comparison_type(self.system, self.first, self._build_problem)
        return create_process_executor(self.system.problem), comparison

    def refine(self, first: Selection, y: Array, indices: Array, controls: Controls) -> Selection:
        """Return the first model's result, with the signals that other models explain as well replaced."""
        outcome, probability = first
        result = label_outcome(outcome, self.first.model, outcome)
        if len(rows := self.first.find_unresolved_rows(outcome, y, controls)):
            with self._lock:
                process_executor, comparison = self._rivals
            outcome, y, indices = select_rows((outcome, y, indices), rows)
            process = process_executor.run(y, indices, None, Controls())
            average = comparison.run(outcome, process, y, indices, replace(controls, callback=None))
            result = replace_rows(result, rows, average)
            if probability is not None:  # No other model has an entry that is exactly zero.
                weight = result.learned["sparse_probability"][:, None].astype(probability.dtype)
                probability = weight * probability + (1 - weight)
        if self.system.is_nonnegative:
            result = result._replace(mean=np.maximum(result.mean, 0))
        return Selection(result, probability)
