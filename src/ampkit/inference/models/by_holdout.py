"""Comparing models by their error on held-out measurements, which needs only products with the operator."""

from dataclasses import replace

import numpy as np

from ampkit.backend.arrays import ProbeStream, create_probe_rng, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.models.averaging import average_outcomes, label_outcome
from ampkit.inference.models.candidates import Candidate, Model, ProblemFactory, Role
from ampkit.inference.models.system import LinearSystem, take_rows
from ampkit.inference.outcome import STATUS_CODES, Outcome, replace_rows
from ampkit.posterior.stationary import FourierGrid, create_stationary_posterior
from ampkit.result import Status

# More held-out measurements detect smaller differences, and leave fewer for the trial runs.
_HELD_OUT_SHARE = 0.08
_MAX_HELD_OUT_COUNT = 2000
_TRIAL_ITERATION_COUNT = 30  # Enough to rank the models.
_MIN_SIGNIFICANCE = 2.0  # Standard errors by which a sparse model must beat the process, whose variance is safer.
_UNDECIDED_WEIGHT = 0.25  # Of the first model, where neither it nor the process is significantly better.


class HoldoutComparison:
    def __init__(self, system: LinearSystem, first: Candidate, build_problem: ProblemFactory) -> None:
        self.system = system
        self._build_problem = build_problem
        self._candidates = {first.model: first}
        spec = system.spec
        source = system.problem.source
        held_out_count = min(int(_HELD_OUT_SHARE * source.shape[0]) + 2, _MAX_HELD_OUT_COUNT)
        order = create_probe_rng(spec.seed, 0, ProbeStream.HOLDOUT).permutation(source.shape[0])
        self.held_out = order[:held_out_count]
        self.kept = np.sort(order[held_out_count:])
        kept_source = take_rows(source, self.kept)
        bases = [first.problem.basis, *first.list_rival_bases()]
        self.trials = [Candidate(build_problem(basis=basis, A=kept_source), role=Role.TRIAL) for basis in bases]
        self._kept_system = LinearSystem(self.trials[0].problem)
        grid = FourierGrid(spec.shape, spec.spatial_axes, spec.is_complex)
        self._kept_posterior = create_stationary_posterior(self._kept_system.operator, grid, spec.seed)

    def run(self, first: Outcome, process: Outcome, y: Array, indices: Array, controls: Controls) -> Outcome:
        """Return the outcome of the best model, given those of the first one and of the process."""
        kept_y = y[:, self.kept]
        trial_controls = replace(controls, max_iterations=_TRIAL_ITERATION_COUNT)
        means = [self._condition_process(process, kept_y, first.unit)]
        for trial in self.trials:
            outcome = trial.executor.run(kept_y, indices, None, trial_controls)
            means.append(outcome.mean * (outcome.unit / first.unit))
        gains, significance = self._compare_predictions(means, y / first.unit)
        gains = np.where(significance > _MIN_SIGNIFICANCE, gains, 0)
        has_winner = gains.max(0) > 0
        winners = gains.argmax(0)

        # Held-out rows say little about unmeasured directions, so a tie leaves a sparse first fit plausible.
        is_tied = (significance[0] > 0) & (first.status == STATUS_CODES[Status.CONVERGED])
        first_weight = np.where(has_winner & (winners == 0), 1, _UNDECIDED_WEIGHT * is_tied)
        outcomes = [label_outcome(process, Model.PROCESS, first), label_outcome(first, self.trials[0].model, first)]
        result = average_outcomes(outcomes, np.stack([1 - first_weight, first_weight]))
        for index, trial in enumerate(self.trials[1:], 1):
            if len(rows := np.flatnonzero(has_winner & (winners == index))):
                outcome = self._get_candidate(trial.model).executor.run(y[rows], indices[rows], None, controls)
                result = replace_rows(result, rows, label_outcome(outcome, trial.model, select_rows(first, rows)))
        return result

    def _condition_process(self, process: Outcome, kept_y: Array, unit: Array) -> Array:
        """Return the mean of the process on the kept rows. It keeps the spectrum that it learned from all rows."""
        system = self._kept_system
        spectrum = (process.learned["amplitude_spectrum"].reshape(len(unit), -1) / unit) ** 2
        noise_var = (process.noise_std[:, None] / system.get_noise_unit(unit)) ** 2
        return self._kept_posterior.condition(system.scale_measurements(kept_y, unit), spectrum, noise_var).mean

    def _get_candidate(self, model: Model) -> Candidate:
        if model not in self._candidates:
            self._candidates[model] = Candidate(self._build_problem(basis=model), role=Role.FINAL)
        return self._candidates[model]

    def _compare_predictions(self, means: list[Array], y: Array) -> tuple[Array, Array]:
        """Return each later mean's gain over the first, and that gain in standard errors, as (means - 1, batch)."""
        problem = self.system.problem
        residuals = np.stack([problem.source.apply(mean) - y for mean in means])
        errors = square_magnitude(residuals[..., self.held_out] / problem.normalization.norm)
        # Each row counts by the ratio of its errors, as rows can differ in scale by orders of magnitude.
        errors = np.nan_to_num(errors, nan=1e100, posinf=1e100) + 1e-100
        contrasts = (errors[0] - errors[1:]) / (errors[0] + errors[1:])
        significance = contrasts.mean(2) / (contrasts.std(2) + 1e-9) * len(self.held_out) ** 0.5
        return np.log(errors[0] / errors[1:]).mean(2), significance
