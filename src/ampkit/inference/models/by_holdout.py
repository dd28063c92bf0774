"""Comparing models by their error on held-out measurements, which needs only products with the operator."""

from dataclasses import replace

import numpy as np

from ampkit.backend.arrays import create_probe_rng, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.models.averaging import average_outcomes, label_outcome
from ampkit.inference.models.candidates import Candidate, Model, ProblemFactory, Role
from ampkit.inference.models.iterative_process import IterativeProcess
from ampkit.inference.models.stationary import create_outcome
from ampkit.inference.models.system import LinearSystem, take_rows
from ampkit.inference.outcome import STATUS_CODES, Outcome, replace_rows
from ampkit.result import Status

# More held-out measurements detect smaller differences, and leave fewer for the trial runs.
_HELD_OUT_SHARE, _MAX_HELD_OUT_COUNT = 0.08, 2000
_TRIAL_ITERATION_COUNT = 30  # Enough to rank the models.
_MIN_SIGNIFICANCE = 2.0  # Standard errors by which a sparse model must beat the process, whose variance is safer.
_UNDECIDED_WEIGHT = 0.25  # Of the first model, where neither it nor the process is significantly better.


class HoldoutComparison:
    def __init__(self, system: LinearSystem, first: Candidate, build_problem: ProblemFactory) -> None:
        source = system.problem.source
        row_count = source.shape[0]
        held_out_count = min(int(_HELD_OUT_SHARE * row_count) + 2, _MAX_HELD_OUT_COUNT)
        order = create_probe_rng(system.spec.seed, 0, 8).permutation(row_count)
        self.held_out, self.kept = order[:held_out_count], np.sort(order[held_out_count:])
        kept = take_rows(source, self.kept)
        tries_bases = first.model is Model.SPARSE and not first.is_coherent
        bases = [first.problem.basis, *[Model.DCT, Model.WAVELET] * tries_bases]
        self.trials = [Candidate(build_problem(basis=basis, A=kept), role=Role.TRIAL) for basis in bases]
        self.trial_process = IterativeProcess(LinearSystem(self.trials[0].problem))
        self.system, self.process, self._build_problem = system, IterativeProcess(system), build_problem
        self._candidates = {first.model: first}

    def run(self, outcome: Outcome, y: Array, indices: Array, controls: Controls) -> Outcome:
        """Return the outcome of the best model on all measurements, given the first one's `outcome`."""
        trial_y, trial_controls = y[:, self.kept], replace(controls, max_iterations=_TRIAL_ITERATION_COUNT)
        trials = [_run_process(self.trial_process, trial_y, indices, outcome.unit, has_variance=False)]
        trials += [trial.executor.run(trial_y, indices, None, trial_controls) for trial in self.trials]
        gains, significance = self._compare_predictions(trials, y, outcome.unit)
        gains = np.where(significance > _MIN_SIGNIFICANCE, gains, 0)
        winners = np.where(gains.max(0) > 0, gains.argmax(0), -1)  # -1 is the process.
        result = label_outcome(outcome, self.trials[0].model, outcome)
        for winner in np.unique(winners[winners != 0]):
            rows = np.flatnonzero(winners == winner)
            template, first = select_rows((outcome, result), rows)
            if winner < 0:
                retry = _run_process(self.process, y[rows], indices[rows], template.unit)
                # Held-out rows say little about unmeasured directions, so a tie leaves a sparse first fit plausible.
                is_tied = (significance[0, rows] > 0) & (template.status == STATUS_CODES[Status.CONVERGED])
                weights = np.stack([1 - _UNDECIDED_WEIGHT * is_tied, _UNDECIDED_WEIGHT * is_tied])
                retry = average_outcomes([label_outcome(retry, Model.PROCESS, template), first], weights)
            else:
                model = self.trials[winner].model
                retry = self._get_candidate(model).executor.run(y[rows], indices[rows], None, controls)
                retry = label_outcome(retry, model, template)
            result = replace_rows(result, rows, retry)
        return result

    def _get_candidate(self, model: Model) -> Candidate:
        if model not in self._candidates:
            self._candidates[model] = Candidate(self._build_problem(basis=model), role=Role.ALONE)
        return self._candidates[model]

    def _compare_predictions(self, trials: list[Outcome], y: Array, unit: Array) -> tuple[Array, Array]:
        """Return each later trial's gain over the first, and that gain in standard errors, as (trials - 1, batch)."""
        problem = self.system.problem
        predictions = np.stack([problem.source.apply(trial.mean * (trial.unit / unit)) for trial in trials])
        errors = square_magnitude((predictions - y / unit)[..., self.held_out] / problem.normalization.norm)
        # Each row counts by the ratio of its errors, as rows can differ in scale by orders of magnitude.
        errors = np.nan_to_num(errors, nan=1e100, posinf=1e100) + 1e-100
        contrasts = (errors[0] - errors[1:]) / (errors[0] + errors[1:])
        significance = contrasts.mean(2) / (contrasts.std(2) + 1e-9) * len(self.held_out) ** 0.5
        return np.log(errors[0] / errors[1:]).mean(2), significance


def _run_process(
    process: IterativeProcess, y: Array, indices: Array, unit: Array, has_variance: bool = True
) -> Outcome:
    target = process.system.create_target(y, unit)
    return create_outcome(process.system, target, process.fit(target, indices, has_variance))
