"""Running a plan: its solver on every signal, and its fallback on those that fail."""

import threading

import numpy as np

from ampkit.backend.arrays import select_rows
from ampkit.backend.devices import Device
from ampkit.backend.types import Array
from ampkit.inference.bootstrap import BootstrapCalibrator
from ampkit.inference.calibration import Calibrator
from ampkit.inference.convergence import Controls, get_default_max_iterations
from ampkit.inference.driver import select_run_device
from ampkit.inference.ensemble import EnsembleCalibrator
from ampkit.inference.outcome import STATUS_CODES, Outcome, replace_rows
from ampkit.inference.planning import Calibration, Plan, SolverFactory
from ampkit.inference.rescaling import RegressionCalibrator
from ampkit.solvers.base import Solver
from ampkit.solvers.problem import Problem


class PlanExecutor:
    """Prepared once, after which `run` may be called from any thread."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem = problem
        self.plan = plan
        self._calibrators: dict[SolverFactory, Calibrator] = {}
        self._lock = threading.Lock()
        # Any decomposition is made now, while BLAS still has every thread.
        self.solver = self._get_calibrator(plan.solver).solver

    def _get_calibrator(self, factory: SolverFactory) -> Calibrator:
        with self._lock:
            if factory not in self._calibrators:
                self._calibrators[factory] = _create_calibrator(factory(self.problem), self.plan.calibration)
            return self._calibrators[factory]

    def select_device(self, controls: Controls) -> Device:
        """Return the device on which the plan's first solver iterates."""
        return select_run_device(self.solver, controls)

    def run(self, y: Array, indices: Array, start: Array | None, controls: Controls) -> Outcome:
        """Recover a chunk of signals. The arguments are those of `run_solver`."""
        plan = self.plan
        outcome = self._get_calibrator(plan.solver).run(y, indices, start, controls)
        has_failed = (outcome.status >= STATUS_CODES[plan.fallback_status]) & ~self.has_reached_limit(outcome, controls)
        if plan.fallback is not None and len(rows := np.flatnonzero(has_failed)):
            retry = self._get_calibrator(plan.fallback).run(*select_rows((y, indices, start), rows), controls)
            if (is_better := retry.status < outcome.status[rows]).any():
                outcome = replace_rows(outcome, rows[is_better], select_rows(retry, is_better))
        return outcome._replace(mean=np.maximum(outcome.mean, 0)) if self.problem.nonnegative else outcome

    def has_reached_limit(self, outcome: Outcome, controls: Controls) -> Array:
        """Return whether each signal stopped at a limit that the caller set, which is not a failure of the solver."""
        default_limit = get_default_max_iterations(self.solver)
        limit = controls.max_iterations or default_limit
        return (outcome.iterations >= limit) & (limit < default_limit or controls.tolerance == 0)


def _create_calibrator(solver: Solver, calibration: Calibration) -> Calibrator:
    if not solver.reports_variance:
        return RegressionCalibrator(solver)
    if calibration is Calibration.BOOTSTRAP:
        return BootstrapCalibrator(solver)
    if calibration is Calibration.NONE or solver.problem.prior_moments is None:
        return Calibrator(solver)
    return EnsembleCalibrator(solver, is_fitted=calibration is Calibration.FITTED_ENSEMBLE)
