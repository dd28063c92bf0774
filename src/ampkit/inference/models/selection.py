"""Without a prior: run the sparse model, and compare it with others on signals that it does not clearly explain."""

import threading
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import select_rows
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.models.averaging import label_outcome
from ampkit.inference.models.by_evidence import EvidenceComparison
from ampkit.inference.models.by_holdout import HoldoutComparison
from ampkit.inference.models.candidates import Candidate, Model, Role
from ampkit.inference.models.line_spectrum import CosineProcess, ToneProcess
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import STATUS_CODES, Outcome, is_exact, replace_rows
from ampkit.inference.validation import build_problem
from ampkit.operators import Operator
from ampkit.result import Status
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
        self.system, self._y_dtype, self._lock = system, y_dtype, threading.Lock()
        self.first = Candidate(system.problem, role=Role.SCORED if system.is_dense else Role.ALONE)
        self._comparison: EvidenceComparison | HoldoutComparison | None = None

    def _build_problem(self, basis: Operator | str | None, A: object = None) -> Problem:
        problem, spec = self.first.problem, self.first.problem.spec
        A = problem.source if A is None else A
        return build_problem(
            np.empty(np.shape(A)[0], self._y_dtype),  # type: ignore[call-overload]
            A,
            problem.step if basis is problem.basis else None,
            noise_var=problem.noise_var,
            shape=spec.shape,
            channel_axis=spec.channel_axis,
            basis=basis,
            complex_signal=spec.is_complex,
            seed=spec.seed,
        )

    @cached_property
    def _line_processes(self) -> list[CosineProcess | ToneProcess]:
        """Behind an operator that mixes, the solver's answer on the DCT's own frequencies needs no check."""
        tones = ToneProcess(self.system)
        return [tones] if self.first.analysis.is_mixing else [CosineProcess(self.system), tones]

    def refine(self, first: Selection, y: Array, indices: Array, controls: Controls) -> Selection:
        """Return the first model's result, with the signals that other models explain as well replaced."""
        outcome, probability = first
        result = label_outcome(outcome, self.first.model, outcome)
        if len(rows := self.first.find_open_rows(outcome, y, controls)):
            result = replace_rows(result, rows, self._compare(*select_rows((outcome, y, indices), rows), controls))
            if probability is not None:  # No other model has an entry that is exactly zero.
                weight = result.learned["sparse_probability"][:, None].astype(probability.dtype)
                probability = weight * probability + (1 - weight)
        if (is_dct := result.learned["model"] == Model.DCT).any():
            result = self._refit_lines(
                result, is_dct & ~self.first.executor.has_reached_limit(outcome, controls), y, indices
            )
        if self.system.is_nonnegative:
            result = result._replace(mean=np.maximum(result.mean, 0))
        return Selection(result, probability)

    def _refit_lines(self, outcome: Outcome, is_open: Array, y: Array, indices: Array) -> Outcome:
        is_open = is_open & (outcome.status < STATUS_CODES[Status.DIVERGED]) & outcome.mean.any(1) & ~is_exact(outcome)
        if len(rows := np.flatnonzero(is_open)) and not (self.first.is_final and self.first.analysis.is_mixing):
            for process in self._line_processes:
                outcome = replace_rows(outcome, rows, process.refine(*select_rows((outcome, y, indices), rows)))
        return outcome

    def _compare(self, outcome: Outcome, y: Array, indices: Array, controls: Controls) -> Outcome:
        with self._lock:
            if self._comparison is None:
                comparison_type = EvidenceComparison if self.system.is_dense else HoldoutComparison
                self._comparison = comparison_type(self.system, self.first, self._build_problem)
        return self._comparison.run(outcome, y, indices, replace(controls, callback=None))
