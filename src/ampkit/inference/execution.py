"""Running a plan: its solver on every signal, and its fallback on those that fail."""

import threading
from dataclasses import replace
from functools import partial

import numpy as np

from ampkit.backend.arrays import select_rows
from ampkit.backend.devices import Device
from ampkit.backend.types import Array
from ampkit.inference.calibration import calibrate_by_bootstrap
from ampkit.inference.convergence import Controls, get_default_max_iterations
from ampkit.inference.driver import run_solver, select_run_device
from ampkit.inference.ensemble import PriorEnsemble
from ampkit.inference.initialization import Start
from ampkit.inference.outcome import STATUS_CODES, Outcome, is_exact, pool_draws, replace_rows
from ampkit.inference.planning import Calibration, Plan, SolverFactory
from ampkit.inference.rescaling import calibrate_by_rescaling
from ampkit.solvers.base import Solver
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate

_DRAW_INDEX_STRIDE = 1 << 40  # Keeps the seeds of further posterior draws apart from every signal's index.


class PlanExecutor:
    """Prepared once, after which `run` may be called from any thread."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan = problem, plan
        self._solvers, self._lock = dict[SolverFactory, Solver](), threading.Lock()
        solver = self._get_solver(plan.solver)  # Any decomposition is made now, while BLAS still has every thread.
        self._ensemble: PriorEnsemble | None = None
        if plan.calibration in (Calibration.ENSEMBLE, Calibration.FITTED_ENSEMBLE):
            self._ensemble = PriorEnsemble(problem, depends_on_start=not solver.models_correlations)
            if plan.calibration is Calibration.FITTED_ENSEMBLE:
                self._ensemble.calibrate(partial(self._run_with_fallback, controls=Controls()))

    def _get_solver(self, factory: SolverFactory) -> Solver:
        with self._lock:
            if factory not in self._solvers:
                self._solvers[factory] = factory(self.problem)
            return self._solvers[factory]

    def select_device(self, controls: Controls) -> Device:
        """Return the device on which the plan's first solver iterates."""
        return select_run_device(self._get_solver(self.plan.solver), controls)

    def run(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Outcome:
        """Recover a chunk of signals. The arguments are those of `run_solver`."""
        if self._ensemble is None:
            outcome = self._run_with_fallback(y, indices, start, 1.0, controls)
        else:
            outcome = self._ensemble.run(y, indices, start, partial(self._run_with_fallback, controls=controls))
        return outcome._replace(mean=np.maximum(outcome.mean, 0)) if self.problem.nonnegative else outcome

    def _run_with_fallback(
        self, y: Array, indices: Array, start: Start, baseline: float, controls: Controls
    ) -> Outcome:
        if isinstance(start, Estimate):  # The callback follows one run, and not an ensemble's further members.
            controls = replace(controls, callback=None)
        plan, outcome = self.plan, self._run_calibrated(self.plan.solver, y, indices, start, controls, baseline)
        has_failed = (outcome.status >= STATUS_CODES[plan.fallback_status]) & ~self.is_cut_short(outcome, controls)
        if plan.fallback is not None and len(rows := np.flatnonzero(has_failed)):
            retry = self._run_calibrated(plan.fallback, *select_rows((y, indices, start), rows), controls, baseline)
            if (is_better := retry.status < outcome.status[rows]).any():
                outcome = replace_rows(outcome, rows[is_better], select_rows(retry, is_better))
        return outcome

    def is_cut_short(self, outcome: Outcome, controls: Controls) -> Array:
        """Return whether each signal stopped at a limit that the caller set, which is not a failure of the solver."""
        default_limit = get_default_max_iterations(self._get_solver(self.plan.solver))
        limit = controls.max_iterations or default_limit
        return (outcome.iterations >= limit) & (limit < default_limit or controls.tolerance == 0)

    def _run_calibrated(
        self, factory: SolverFactory, y: Array, indices: Array, start: Start, controls: Controls, baseline: float
    ) -> Outcome:
        solver = self._get_solver(factory)
        outcome = run_solver(solver, y, indices, start, controls, baseline)
        rerun = partial(run_solver, solver, controls=replace(controls, callback=None))
        if solver.draw_count > 1:
            draws = (rerun(y, indices + draw * _DRAW_INDEX_STRIDE, None) for draw in range(1, solver.draw_count))
            outcome = pool_draws([outcome, *draws])
        if self.plan.calibration is Calibration.RESCALING:
            return calibrate_by_rescaling(self.problem, outcome, y, indices, rerun)
        if self.plan.calibration is Calibration.BOOTSTRAP:
            # A solver that sees correlations, and has no error left, would have seen any other exact solution.
            rows = np.flatnonzero(~(solver.models_correlations & is_exact(outcome)))
            if len(rows):
                calibrated = calibrate_by_bootstrap(self.problem, *select_rows((outcome, y, indices), rows), rerun)
                return replace_rows(outcome, rows, calibrated)
        return outcome
