"""Without a prior: run the sparse model, and compare it with others on signals that it does not clearly explain."""

import threading
from dataclasses import replace
from functools import cached_property

import numpy as np

from ampkit.backend.arrays import select_rows
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.models.averaging import label_outcome
from ampkit.inference.models.by_evidence import EvidenceComparison
from ampkit.inference.models.by_holdout import HoldoutComparison
from ampkit.inference.models.candidates import MAX_SPARSE_DENSITY, Candidate, Role, create_process_executor
from ampkit.inference.models.inclusion import Selection, run_with_inclusion
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import replace_rows
from ampkit.inference.validation import build_problem
from ampkit.operators import Operator
from ampkit.solvers.problem import Problem

MIN_ROW_COUNT = 4  # Fewer measurements cannot fit the process's mean, scale and noise.
_PREVIEW_ITERATION_COUNT = 10  # Enough for the learned density to show a dense signal.


def can_select_model(system: LinearSystem) -> bool:
    """Return whether the models can be compared. No Gaussian measurements can stand in for magnitudes."""
    problem = system.problem
    return (problem.channel is None or problem.channel.shows_phase) and problem.source.shape[0] >= MIN_ROW_COUNT


class ModelSelector:
    """Prepared once, after which `run` may be called from any thread. Other models are prepared on first use.

    Args:
        system: Its problem is the first model: sparse entries, or sparse coefficients in the user's basis.
        y_dtype: The dtype of the measurements.
    """

    def __init__(self, system: LinearSystem, y_dtype: np.dtype[np.generic]) -> None:
        self.system = system
        self.first = Candidate(system.problem, role=Role.SCORED if system.is_small else Role.FINAL)
        # Behind a large blur each iteration needs conjugate gradients, and a dense signal takes every iteration.
        is_costly = not system.is_small and self.first.is_coherent
        self._preview = Candidate(system.problem, role=Role.TRIAL) if is_costly else None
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

    def run(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Selection:
        """Return the first model's result, with the signals that other models explain as well replaced."""
        if self._preview is None or start is not None or controls != Controls(device=controls.device):
            return self._run_all_models(y, indices, start, controls)
        preview_controls = replace(controls, max_iterations=_PREVIEW_ITERATION_COUNT)
        preview = run_with_inclusion(self._preview.executor, y, indices, None, preview_controls)
        dense_rows = np.flatnonzero((preview.outcome.learned["density"] > MAX_SPARSE_DENSITY) & y.any(1))
        outcome, probability = self._compare(preview, dense_rows, y, indices, controls)
        if len(rows := np.flatnonzero(outcome.learned["sparse_probability"] > 0)):
            final = self._run_all_models(y[rows], indices[rows], None, controls)
            outcome = replace_rows(outcome, rows, final.outcome)
            if probability is not None:
                probability[rows] = final.inclusion_probability
        return Selection(outcome, probability)

    def _run_all_models(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Selection:
        first = run_with_inclusion(self.first.executor, y, indices, start, controls)
        return self._compare(first, self.first.find_unresolved_rows(first.outcome, y, controls), y, indices, controls)

    def _compare(self, first: Selection, rows: Array, y: Array, indices: Array, controls: Controls) -> Selection:
        outcome, probability = first
        result = label_outcome(outcome, self.first.model, outcome)
        if len(rows):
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
