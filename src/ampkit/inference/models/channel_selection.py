"""Choosing the model behind a channel: on Gaussian measurements that stand in for it, scaled to equal noise."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ampkit.backend.arrays import compute_row_mean, compute_row_power, select_rows
from ampkit.backend.types import Array
from ampkit.channels import Gaussian, Outliers
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.models.averaging import label_outcome, rescale_outcome
from ampkit.inference.models.candidates import Candidate, Model, Role, create_process_executor
from ampkit.inference.models.inclusion import Selection, run_with_inclusion
from ampkit.inference.models.selection import MIN_ROW_COUNT, ModelSelector
from ampkit.inference.models.system import LinearSystem, take_rows
from ampkit.inference.outcome import STATUS_CODES, Outcome, replace_parts
from ampkit.inference.validation import build_problem
from ampkit.operators import Matrix
from ampkit.operators.weighted import RowWeighted
from ampkit.result import Status

_MIN_RELATIVE_VARIANCE = 1e-8  # Of a noiseless measurement, to the mean. Less makes the system ill-conditioned.


class ChannelModelSelector:
    """A `ModelSelector` for a problem with a channel that shows the phase."""

    def __init__(self, system: LinearSystem) -> None:
        self.system = system
        self.first = Candidate(system.problem, role=Role.FINAL)
        self._lock = threading.Lock()

    @cached_property
    def _process_executor(self) -> PlanExecutor:
        return create_process_executor(self.system.problem)

    @cached_property
    def _shared_weights(self) -> Array | None:
        """The weights that all signals have, if y is already A x plus independent noise."""
        problem = self.system.problem
        analysis = self.first.analysis
        if analysis.hides_scale and analysis.is_mixing:  # Bussgang's theorem gives the noise in a sign.
            noise_var = (1 - 2 / np.pi) * (1 + problem.spec.is_complex)
            return np.full(self.system.operator.shape[0], noise_var**-0.5)
        if not isinstance(problem.channel, Gaussian):
            return None
        variances = (problem.channel.variance + (problem.noise_var or 0)).repeat(problem.part_count)
        return np.sqrt(problem.part_count / np.maximum(variances, _MIN_RELATIVE_VARIANCE * variances.mean()))

    @cached_property
    def _shared_selector(self) -> ModelSelector:
        assert self._shared_weights is not None
        return self._build_selector(self._shared_weights)

    def _build_selector(self, weights: Array) -> ModelSelector:
        """For the rows that have a weight, each multiplied by it."""
        system = self.system
        problem = system.problem
        rows = np.flatnonzero(weights)
        operator = take_rows(problem.source.for_signal(system.spec.is_complex), rows)
        # A matrix stays one, as only its entries show its mean and its columns' norms.
        is_matrix = isinstance(operator, Matrix)
        whitened = build_problem(
            np.empty(len(rows), system.dtype),
            operator.array * weights[rows, None] if is_matrix else RowWeighted(operator, weights[rows]),  # type: ignore[attr-defined]
            problem.step,
            noise_var=None if problem.learns_noise and isinstance(problem.channel, Outliers) else 1.0,
            shape=system.spec.shape,
            channel_axis=system.spec.channel_axis,
            basis=problem.basis,
            nonnegative=problem.nonnegative,
            complex_signal=system.spec.is_complex,
            seed=system.spec.seed,
        )
        return ModelSelector(LinearSystem(whitened), system.dtype)

    def run(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Selection:
        """Return the first model's result, with the signals that other models explain better replaced."""
        first = run_with_inclusion(self.first.executor, y, indices, start, controls)
        result = label_outcome(first.outcome, self.first.model, first.outcome)
        probability = first.inclusion_probability
        unresolved = self.first.find_unresolved_rows(first.outcome, y, controls)
        if not len(unresolved):
            return Selection(result, probability)
        select = self._select_on_sites if self._shared_weights is None else self._select_on_measurements
        parts = list[tuple[Array, Outcome]]()
        for rows, rival in select(unresolved, first.outcome, y, indices, replace(controls, callback=None)):
            if (is_replaced := self._replaces_first(rival.outcome, select_rows(result, rows))).any():
                parts.append((rows[is_replaced], select_rows(rival.outcome, is_replaced)))
                if probability is not None:
                    probability[rows[is_replaced]] = select_rows(rival.inclusion_probability, is_replaced)
        return Selection(replace_parts(result, parts), probability)

    def _select_on_measurements(
        self, rows: Array, first: Outcome, y: Array, indices: Array, controls: Controls
    ) -> Iterator[tuple[Array, Selection]]:
        with self._lock:
            selector = self._shared_selector
        values = self.system.problem.estimate_projections(y[rows])[0] * self._shared_weights
        yield rows, self._run_selector(selector, values, indices[rows], controls, select_rows(first, rows))

    def _select_on_sites(
        self, rows: Array, first: Outcome, y: Array, indices: Array, controls: Controls
    ) -> Iterator[tuple[Array, Selection]]:
        """The process sees the channel itself, and gives each signal its own Gaussian measurements."""
        with self._lock:
            executor = self._process_executor
        processes = executor.run(y[rows], indices[rows], None, Controls())
        for index, row in enumerate(rows[:, None]):
            process = select_rows(processes, np.array([index]))
            template = select_rows(first, row)
            weights = process.learned["site_weights"][0]
            values = (process.learned["site_values"] * weights)[:, weights > 0]
            if values.size < MIN_ROW_COUNT or not np.isfinite(values).all():
                continue
            # No sparse model describes lines in samples as well, least of all through sites that the process fitted.
            if self.system.problem.selects_entries and process.learned["has_lines"].item():
                outcome = label_outcome(process, Model.PROCESS, template)
                if self.system.is_nonnegative:
                    outcome = outcome._replace(mean=np.maximum(outcome.mean, 0))
                yield row, Selection(outcome, np.ones(outcome.mean.shape))
                continue
            # The channel's own parameters are the process's.
            learned = {name: process.learned.get(name, value) for name, value in template.learned.items()}
            template = template._replace(noise_std=process.noise_std, learned=learned)
            yield row, self._run_selector(self._build_selector(weights), values, indices[row], controls, template)

    def _run_selector(
        self, selector: ModelSelector, y: Array, indices: Array, controls: Controls, first: Outcome
    ) -> Selection:
        """Return the selection on the scaled measurements `y`, with the units and the noise level of `first`."""
        outcome, probability = selector.run(y, indices, None, controls)
        ratio = outcome.unit / first.unit
        if self.first.analysis.hides_scale:
            ratio = np.sqrt(first.power / (compute_row_power(outcome.mean) + compute_row_mean(outcome.variance)))
        learned = first.learned | outcome.learned
        if "noise_var" in learned:
            learned["noise_var"] = first.noise_std**2
        outcome = rescale_outcome(outcome, first, ratio)._replace(noise_std=first.noise_std, learned=learned)
        return Selection(outcome, probability)

    def _replaces_first(self, outcome: Outcome, first: Outcome) -> Array:
        """The first run saw the channel itself. It stays where it is reliable, and no other model does better."""
        is_better = (outcome.variance.mean(1) < first.variance.mean(1)) & (outcome.learned["sparse_probability"] < 0.5)
        is_unreliable = self.first.has_similar_columns | (first.status != STATUS_CODES[Status.CONVERGED])
        return np.asarray(is_better | is_unreliable)
