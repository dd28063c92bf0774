"""The one loop, over a chunk of signals that each stop on their own.

It takes and returns NumPy arrays. In between, the arrays may be on a device, from which each iteration transfers only
the mask of the signals that have stopped.
"""

from itertools import count
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import (
    TINY_SINGLE,
    cast_like,
    compute_row_mean,
    compute_row_power,
    is_known_true,
    select_rows,
)
from ampkit.backend.devices import HOST, Device, get_namespace, to_numpy
from ampkit.backend.threads import is_user_defined
from ampkit.backend.types import Array, NamedArrays
from ampkit.inference.constraints import project_nonnegative
from ampkit.inference.convergence import Controls, ConvergenceMonitor, Progress, compute_final_estimate
from ampkit.inference.diagnostics import diagnose_fit
from ampkit.inference.initialization import Start, initialize_run
from ampkit.inference.outcome import HISTORY_KEYS, STATUS_CODES, Outcome, merge_outcomes
from ampkit.result import Iterate, Status
from ampkit.solvers.base import Fit, Message, Observations, Solver
from ampkit.steps import Estimate, Evidence, SupportsInclusion, SupportsLearning

_DIVERGENCE_RATIO = 1e6  # A residual this many times the first means "diverged".


class _Signals(NamedTuple):
    """The state of the signals that are still running. The driver selects its rows, and reads no opaque field."""

    rows: Array  # In the chunk.
    data: Observations
    progress: Progress
    solver_state: object
    step_state: object
    max_residual: Array | None = None


class _Stopped(NamedTuple):
    """What the diagnosis needs of signals that stopped in the same iteration."""

    rows: Array
    data: Observations
    estimate: Estimate
    evidence: Evidence
    fit: Fit
    step_state: object
    learned: NamedArrays
    has_converged: Array
    is_stable: Array
    iteration: int


def run_solver(
    solver: Solver, y: Array, indices: Array, start: Start, controls: Controls, misfit_baseline: float = 1.0
) -> Outcome:
    """Iterate until every signal has converged, diverged or reached the step limit.

    Args:
        solver: The measurement step, which holds the problem.
        y: (batch, M) measurements, in the user's units.
        indices: Each signal's index in the whole job.
        start: The first estimates, or None.
        controls: The step limit, tolerance, damping, callback and device.
        misfit_baseline: The misfit that this operator gives for signals that the prior describes.
    """
    device = select_run_device(solver, controls)
    with device.activate():
        return _iterate(solver, y, indices, start, controls, misfit_baseline, device)


def select_run_device(solver: Solver, controls: Controls) -> Device:
    """Return the requested device if the solver and the signal step support it, and otherwise the host."""
    problem = solver.problem
    is_supported = solver.supports_devices and problem.traits.supports_devices and not is_user_defined(problem.step)
    return controls.device if is_supported else HOST


def _iterate(
    solver: Solver, y: Array, indices: Array, start: Start, controls: Controls, baseline: float, device: Device
) -> Outcome:
    problem = solver.problem
    monitor = ConvergenceMonitor(solver, controls)
    xp = device.namespace
    data, initial, step_state = initialize_run(
        problem, y, indices, None if solver.has_fixed_schedule else start, solver.uses_initial_estimate, device
    )
    first = initial.estimate
    message, solver_state = solver.initialize_state(initial._replace(estimate=problem.to_solver_estimate(first)), data)
    signals = _Signals(np.arange(len(y)), data, monitor.initialize_state(first), solver_state, step_state)
    finished = list[_Stopped]()
    history = list[tuple[Array, Array]]()

    for iteration in count(1):
        rows, data, progress, solver_state, step_state, max_residual = signals
        evidence, fit, solver_state = solver.measure(message, data, solver_state)
        if max_residual is None:
            max_residual = _DIVERGENCE_RATIO * xp.maximum(fit.residual, data.power)
        is_stable = (fit.residual < max_residual) & xp.isfinite(compute_row_power(evidence.noisy))
        if not is_known_true(is_stable):  # A user's denoiser must never receive NaN.
            evidence = Evidence(xp.where(is_stable, evidence.noisy, 0), xp.where(is_stable, evidence.precision, 1))
        step_evidence = problem.to_step_evidence(evidence)
        estimate, step_state = solver.apply_signal_step(step_evidence, data, solver_state, step_state)
        if problem.nonnegative:
            estimate = project_nonnegative(problem, estimate, step_evidence)
        progress, has_converged = monitor.update(progress, estimate, fit, iteration)
        is_stable = is_stable & xp.isfinite(progress.step_power + progress.error)
        signals = _Signals(rows, data, progress, solver_state, step_state, max_residual)

        sigma = xp.sqrt(compute_row_mean(1 / xp.maximum(evidence.precision, TINY_SINGLE))) * data.batch.unit
        history.append((rows, _create_history_entries(signals, sigma, fit)))
        if controls.callback is not None:
            controls.callback(_create_iterate(solver, iteration, estimate, step_evidence.noisy, sigma, data))

        is_done = to_numpy(has_converged | ~is_stable)[:, 0] | (iteration == monitor.max_iterations)
        done_count = int(is_done.sum())
        if done_count:
            state = signals, step_evidence, fit, has_converged, is_stable
            done = state if done_count == len(rows) else select_rows(state, is_done)
            finished.append(_stop_signals(solver, *done, first, iteration))
            if done_count == len(rows):
                break
        new_message = solver.compute_message(problem.to_solver_estimate(estimate), evidence)
        message = _damp_message(new_message, message, progress.damping)
        if done_count:
            signals, message = select_rows((signals, message), ~is_done)
    outcomes = [(stopped.rows, _finish_signals(solver, HOST.move(stopped), baseline)) for stopped in finished]
    return merge_outcomes(outcomes)._replace(history=_assemble_history(history))


def _damp_message(new: Message, old: Message, damping: Array) -> Message:
    if is_known_true(damping == 0):
        return new
    return Message(*(a + cast_like(damping, a) * (b - a) for a, b in zip(new, old, strict=True)))


def _create_history_entries(signals: _Signals, sigma: Array, fit: Fit) -> Array:
    progress = signals.progress
    unit = signals.data.batch.unit
    columns = progress.step_power**0.5 * unit, sigma, progress.error * unit**2, fit.residual * signals.data.unit**2
    return get_namespace(sigma).concat(columns, axis=1)


def _assemble_history(steps: list[tuple[Array, Array]]) -> Array:
    """Scatter each iteration's rows and entries into one (batch, steps, 4) array."""
    rows, entries = zip(*steps, strict=True)
    history = np.full((len(rows[0]), len(steps), len(HISTORY_KEYS)), np.nan, np.float32)
    iterations = np.repeat(np.arange(len(steps)), list(map(len, rows)))
    history[np.concatenate(rows), iterations] = to_numpy(get_namespace(entries[0]).concat(entries))
    return history


def _create_iterate(
    solver: Solver, iteration: int, estimate: Estimate, noisy: Array, sigma: Array, data: Observations
) -> Iterate:
    problem = solver.problem
    unit = data.batch.unit
    shape = (-1, *problem.spec.shape)
    xp = get_namespace(noisy)
    mean, noisy = (xp.reshape(problem.to_signal(values) * unit, shape) for values in (estimate.mean, noisy))
    variance = xp.reshape(problem.to_signal_variance(estimate.variance) * unit**2, shape)
    return Iterate(iteration, data.batch.indices, mean, variance, noisy, sigma[:, 0], solver.name)


def _stop_signals(
    solver: Solver,
    signals: _Signals,
    evidence: Evidence,
    fit: Fit,
    has_converged: Array,
    is_stable: Array,
    first: Estimate,
    iteration: int,
) -> _Stopped:
    """Finalize signals on their device. A diverged signal gets its row of `first` back."""
    xp = get_namespace(is_stable)
    estimate = compute_final_estimate(signals.progress, has_converged)
    mean, variance, *_ = solver.finalize(estimate, signals.data, signals.solver_state, signals.step_state)
    if not is_known_true(is_stable):
        first = select_rows(first, signals.rows)
        mean = xp.where(is_stable, mean, first.mean)
        variance = xp.where(is_stable, variance, first.variance)
    estimate = Estimate(mean, variance, anomaly_score=signals.progress.estimate.anomaly_score)
    is_state_read = isinstance(solver.problem.step, SupportsLearning | SupportsInclusion)
    step_state = signals.step_state if is_state_read else None
    learned = solver.get_learned_parameters(signals.data, signals.solver_state)
    learned = {name: np.asarray(to_numpy(values)) for name, values in learned.items()}
    return _Stopped(
        signals.rows, signals.data, estimate, evidence, fit, step_state, learned, has_converged, is_stable, iteration
    )


def _finish_signals(solver: Solver, stopped: _Stopped, misfit_baseline: float) -> Outcome:
    """Diagnose signals that have stopped, on the host."""
    rows, data, estimate, evidence, fit, step_state, learned, has_converged, is_stable, iteration = stopped
    problem = solver.problem
    signal_count = len(rows)
    mean, variance, *_ = estimate
    status = np.where(has_converged, STATUS_CODES[Status.CONVERGED], STATUS_CODES[Status.STEP_LIMIT])
    status = np.where(is_stable, status, STATUS_CODES[Status.DIVERGED])
    diagnosis = diagnose_fit(problem, estimate, data, fit._replace(residual=fit.residual / misfit_baseline), status)

    noise_std = (np.sqrt(fit.noise_var * problem.part_count) * data.unit)[:, 0]
    if problem.channel is not None:
        learned |= problem.channel.get_learned_parameters(fit.channel_state)
    if isinstance(problem.step, SupportsLearning):
        learned |= problem.step.get_learned_parameters(data.batch, step_state)
    if problem.learns_noise:
        learned.setdefault("noise_var", noise_std**2)
    if learned:
        learned["determined"] = diagnosis.is_determined[:, 0]
    evidence = Evidence(evidence.noisy, np.broadcast_to(evidence.precision, evidence.noisy.shape))
    last_step = evidence, () if step_state is None else step_state
    return Outcome(
        mean=problem.to_signal(mean),
        variance=problem.to_signal_variance(variance * cast_like(diagnosis.inflation, variance)),
        unit=data.batch.unit,
        power=data.batch.power,
        status=diagnosis.status[:, 0],
        iterations=np.full(signal_count, iteration),
        solver=np.full(signal_count, solver.name, "U16"),
        misfit=diagnosis.misfit[:, 0],
        noise_std=noise_std,
        learned=learned,
        history=np.empty((signal_count, 0, len(HISTORY_KEYS)), np.float32),
        last_step=last_step if isinstance(problem.step, SupportsInclusion) else (),
    )
