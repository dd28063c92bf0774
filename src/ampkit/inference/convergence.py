"""Each signal's stopping test, adaptive damping and running average."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import (
    compute_row_dot,
    compute_row_mean,
    compute_row_power,
    create_full,
    is_known_true,
    is_single_precision,
    square_magnitude,
)
from ampkit.backend.devices import HOST, Device, get_namespace
from ampkit.backend.types import Array
from ampkit.result import Iterate
from ampkit.solvers.base import Fit, Solver
from ampkit.steps import Estimate

_MAX_DAMPING = 0.7
_DAMPING_STEP_RATIO = 0.75  # What an oscillation multiplies the step size by.
_DAMPING_DECREMENT = 0.03  # Per step that continues the last one.
_MIN_SINGLE_ERROR_BAR = 1e-2  # Steps under -70 dB of the signal end a run in single precision.
# A broad posterior improves slowly for about this long. From twice this its mean only fluctuates, and is averaged.
_TRANSIENT_ITERATIONS = 15
_AVERAGE_DECAY = 0.9


@dataclass(frozen=True)
class Controls:
    """The user's options for the iteration. None means the default of the step and the solver."""

    max_iterations: int | None = None
    tolerance: float | None = None
    damping: float | None = None  # By default it adapts.
    callback: Callable[[Iterate], object] | None = None
    device: Device = HOST  # Where a solver that supports it iterates.


class Progress(NamedTuple):
    """Where each signal stands after an iteration. Scalars are (batch, 1) columns."""

    estimate: Estimate
    damping: Array
    error: Array  # The mean variance.
    step_power: Array  # The mean square of the undamped step.
    change: Array | None = None  # The last change in the mean, and its mean square.
    change_power: Array | None = None
    average: Estimate | None = None


def get_default_max_iterations(solver: Solver) -> int:
    """Only a long signal makes slow progress near a threshold. A short one that has not converged by then will not."""
    problem = solver.problem
    limit = min(problem.traits.defaults.max_iterations, solver.default_max_iterations, max(300, problem.spec.size // 4))
    return solver.min_iterations if solver.has_fixed_schedule else limit


class ConvergenceMonitor:
    def __init__(self, solver: Solver, controls: Controls) -> None:
        problem = solver.problem
        defaults = problem.traits.defaults
        self.solver = solver
        self.max_iterations = controls.max_iterations or get_default_max_iterations(solver)
        if solver.is_oscillatory and controls.tolerance != 0:
            # Given more steps, it would pause on one of its answers by chance, and report that one's variance alone.
            self.max_iterations = min(self.max_iterations, solver.default_max_iterations)
        if solver.has_fixed_schedule:
            controls = Controls(tolerance=np.inf, damping=0.0)
        default_tolerance = float(np.clip(defaults.tolerance, *solver.tolerance_range))
        default_damping = max(defaults.damping, solver.damping, problem.channel.damping if problem.channel else 0)
        self.tolerance = default_tolerance if controls.tolerance is None else controls.tolerance
        self.min_damping = default_damping if controls.damping is None else controls.damping
        self.adapts_damping = controls.damping is None
        is_single = is_single_precision(problem.spec.dtype)
        self.min_error_bar = max(defaults.min_error_bar, _MIN_SINGLE_ERROR_BAR * is_single)
        self.max_error_bar = defaults.max_error_bar
        self.averages = solver.is_oscillatory or problem.traits.signal_shape is not None

    def initialize_state(self, estimate: Estimate) -> Progress:
        zeros = create_full((estimate.mean.shape[0], 1), 0.0, float, estimate.mean)
        return Progress(estimate, zeros + self.min_damping, zeros, zeros)

    def update(self, previous: Progress, estimate: Estimate, fit: Fit, iteration: int) -> tuple[Progress, Array]:
        """Return the progress with this estimate, and a column of whether each signal has converged."""
        change = estimate.mean - previous.estimate.mean
        error = compute_row_mean(estimate.variance)
        change_power = compute_row_power(change)
        step_power = change_power / (1 - previous.damping) ** 2  # Damping must not pass for convergence.
        if self.solver.is_oscillatory and iteration > 1:  # Its error bars can still shrink while the mean is steady.
            step_power = step_power + (error**0.5 - previous.error**0.5) ** 2
        max_error = (self.max_error_bar * max(1, iteration / _TRANSIENT_ITERATIONS)) ** 2
        min_error = self.min_error_bar**2 * _compute_contrast(estimate.mean) + 1e-20
        threshold = self.tolerance**2 * (get_namespace(error).clip(error, max=max_error) + min_error)
        if fit.tolerance_factor is not None:
            threshold = threshold * fit.tolerance_factor**2
        has_converged = (step_power < threshold) & (iteration >= self.solver.min_iterations)
        average = None
        if self.averages and iteration >= 2 * _TRANSIENT_ITERATIONS:
            average = _update_average(previous.average or estimate, estimate)
        damping = self._adapt_damping(previous, change)
        return Progress(estimate, damping, error, step_power, change, change_power, average), has_converged

    def _adapt_damping(self, previous: Progress, change: Array) -> Array:
        """Damp a signal more while its changes reverse without shrinking, and less again once they align."""
        if not self.adapts_damping or previous.change is None or previous.change_power is None:
            return previous.damping
        xp = get_namespace(change)
        alignment = compute_row_dot(change, previous.change)
        increased = xp.minimum(1 - _DAMPING_STEP_RATIO * (1 - previous.damping), _MAX_DAMPING)
        decreased = xp.maximum(previous.damping - _DAMPING_DECREMENT, self.min_damping)
        is_reversed = alignment < -0.95 * previous.change_power
        return xp.where(is_reversed, increased, xp.where(alignment > 0, decreased, previous.damping))


def _update_average(average: Estimate, estimate: Estimate) -> Estimate:
    """Return the running moments of the mixture of the recent estimates."""
    difference = average.mean - estimate.mean
    variance = average.variance + (1 - _AVERAGE_DECAY) * square_magnitude(difference)
    variance = _AVERAGE_DECAY * variance + (1 - _AVERAGE_DECAY) * estimate.variance
    return Estimate(estimate.mean + _AVERAGE_DECAY * difference, variance)


def compute_final_estimate(progress: Progress, has_converged: Array) -> Estimate:
    """Return the last estimate or, for a signal that has not converged, its average with wider error bars."""
    if is_known_true(has_converged) or progress.change is None:
        return progress.estimate
    xp = get_namespace(has_converged)
    estimate = progress.estimate
    average = progress.average or estimate
    variance = xp.where(has_converged, estimate.variance, average.variance + square_magnitude(progress.change))
    return Estimate(xp.where(has_converged, estimate.mean, average.mean), variance)


def _compute_contrast(mean: Array) -> Array:
    """The signal's power without most of its constant part, which says little about the detail."""
    xp = get_namespace(mean)
    power = compute_row_power(mean)
    return xp.maximum(power - square_magnitude(xp.sum(mean, axis=1, keepdims=True) / mean.shape[1]), 1e-5 * power)
