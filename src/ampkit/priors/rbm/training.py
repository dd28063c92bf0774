"""Training a Boltzmann machine by TAP or by contrastive divergence."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ampkit.backend.jit import kernel
from ampkit.backend.progress import show_progress
from ampkit.backend.threads import get_thread_count, limit_blas_threads, parallel_map, split_kernel, split_range
from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.checkpoints import Checkpoint, save_on_interrupt
from ampkit.priors.rbm.machine import Machine, TAPState, damp
from ampkit.units.kernels import FIELD, PRECISION

_RESTART_PERIOD = 20  # Steps for which a fixed point persists: fewer sweeps against coverage of the modes.
_CHECKPOINT_SECONDS = 20  # Work lost in a crash against time spent writing.
_DAMPING = 0.3  # Stability of the TAP sweeps against their speed.
_MIN_ROWS_PER_THREAD = 50
_WARMUP_STEP_COUNT = 30
_ADAM_BETA1, _ADAM_BETA2, _ADAM_EPSILON = 0.9, 0.995, 1e-4
_UNIT_RATE_FACTOR = 6  # The units' own parameters tolerate a larger step than the weights.
_CENTER_UPDATE_RATE = 0.05  # Of the moving average of the hidden means.
_MIN_PRECISION_FRACTION = 0.05  # Of an untruncated unit's initial precision.
_MAX_COUPLING_NORM = 0.97  # Two Gaussian layers are normalisable only below 1.


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `GRBM` that concern training, with the schedule resolved."""

    method: str
    optimizer: str
    batch_size: int
    learning_rate: float
    weight_decay: float
    momentum: float
    sweeps: int
    least_precision: float | None
    seed: int
    step_count: int
    time_limit: float | None


class Parameters(NamedTuple):
    """One array per group of parameters: the values, their sufficient statistics or their gradients."""

    weights: Array
    visible: Array
    hidden: Array


def compute_clamped_statistics(machine: Machine, visible: Array) -> Parameters:
    """Return the mean sufficient statistics of data or Gibbs samples, with the hidden units marginalised."""
    hidden = machine.hidden.moments(0.0, visible @ machine.weights)
    active = (visible != 0).astype(visible.dtype)
    products = visible.T @ (hidden.mean / len(visible))
    return Parameters(
        products, machine.visible.statistics(visible, 0.0, active), machine.hidden.expected_statistics(hidden)
    )


def compute_tap_statistics(machine: Machine, state: TAPState, sweep_count: int) -> tuple[Parameters, TAPState]:
    """Return the model's mean sufficient statistics after `sweep_count` damped sweeps, and the state that results."""
    for _ in range(sweep_count):
        visible = machine.update_visible(state)
        mean = damp(state.visible_mean, visible.mean, _DAMPING)
        hidden, state = machine.update_hidden(state, mean, visible.variance, _DAMPING)
    products = visible.variance.T @ (hidden.variance / len(mean))
    products *= machine.weights
    products += visible.mean.T @ (hidden.mean / len(mean))
    unit_statistics = machine.visible.expected_statistics(visible), machine.hidden.expected_statistics(hidden)
    return Parameters(products, *unit_statistics), state


# An RBM trains without PyTorch, and this fused pass is faster than array operations.
@kernel
def _apply_adam(
    start: int, stop: int, values: Array, gradient: Array, moments: Array, rate: float, decay: float
) -> None:
    """Overwrite `gradient` with Adam's update, and add that to `values`."""
    f = np.float32
    for row in range(start, stop):
        for i in range(values.shape[1]):
            slope = gradient[row, i] - f(decay) * values[row, i] + f(1e-12)  # Never subnormal, which is slow.
            moments[0, row, i] += f(1 - _ADAM_BETA1) * (slope - moments[0, row, i])
            moments[1, row, i] += f(1 - _ADAM_BETA2) * (slope * slope - moments[1, row, i])
            gradient[row, i] = f(rate) * moments[0, row, i] / (np.sqrt(moments[1, row, i]) + f(_ADAM_EPSILON))
            values[row, i] += gradient[row, i]


class _Trainer:
    """Gradient ascent on the likelihood. All of its arrays, and the machine's, are updated in place."""

    def __init__(self, machine: Machine, center: Array, options: TrainingOptions) -> None:
        self.visible, self.hidden, self.options, self.visible_center = machine.visible, machine.hidden, options, center
        self.parameters = Parameters(machine.weights, self.visible.parameters, self.hidden.parameters)
        self.moments = Parameters(*(np.zeros((2, *values.shape), np.float32) for values in self.parameters))
        self.min_precisions = [_MIN_PRECISION_FRACTION * values[PRECISION] for values in self.parameters[1:]]
        self.chains = machine.clamp_visible(np.tile(center, (options.batch_size, 1)))
        self.hidden_center = machine.hidden.moments().mean[0]
        self.singular_vector = np.ones(machine.hidden.size, np.float32)

    def get_arrays(self) -> NamedArrays:
        arrays = *self.parameters, *self.moments, *self.chains, self.hidden_center, self.singular_vector
        return {str(index): array for index, array in enumerate(arrays)}

    def create_machine(self) -> Machine:
        return Machine(self.visible, self.hidden, self.parameters.weights)

    def _compute_gradient(self, machine: Machine, batch: Array, step: int, rows: slice) -> tuple[Parameters, Array]:
        data = compute_clamped_statistics(machine, batch[rows])
        if self.options.method == "cd":
            rng = np.random.default_rng([self.options.seed, step, 1 + rows.start])
            model = compute_clamped_statistics(machine, machine.run_gibbs(batch[rows], self.options.sweeps, rng))
        else:
            chains = TAPState(*(values[rows] for values in self.chains))
            restarts = ((np.arange(rows.start, rows.stop) + step) % _RESTART_PERIOD == 0) | (step == 1)
            for view, values in zip(chains, machine.clamp_visible(batch[rows][restarts]), strict=True):
                view[restarts] = values
            model, state = compute_tap_statistics(machine, chains, self.options.sweeps)
            for view, values in zip(chains, state, strict=True):
                view[...] = values
        differences = (
            np.subtract(actual, expected, out=expected) for actual, expected in zip(data, model, strict=True)
        )
        return Parameters(*differences), data.hidden[FIELD]

    def step(self, batch: Array, step: int, completed: float) -> None:
        machine, options = self.create_machine(), self.options
        machine.squared_weights  # noqa: B018 (computed once, before the threads share it)
        part_count = min(get_thread_count() if options.method == "tap" else 2, len(batch) // _MIN_ROWS_PER_THREAD)
        parts = parallel_map(partial(self._compute_gradient, machine, batch, step), split_range(len(batch), part_count))
        (gradient, *others), hidden_means = zip(*parts, strict=True)
        for total, *terms in zip(gradient, *others, strict=True):
            for term in terms:
                total += term
            if terms:
                total /= len(parts)
        self.hidden_center += _CENTER_UPDATE_RATE * (np.mean(hidden_means, 0) - self.hidden_center)
        if options.optimizer == "adam":
            rate = options.learning_rate * min(1, step / _WARMUP_STEP_COUNT, 2 * (1 - completed) + 0.005)
            self._apply_centered_adam(gradient, step, rate)
        else:
            decays = options.weight_decay, 0, 0
            for values, slope, (velocity, _), decay in zip(
                self.parameters, gradient, self.moments, decays, strict=True
            ):
                velocity *= options.momentum
                velocity += options.learning_rate * (slope - decay * values)
                values += velocity
        self._apply_constraints()

    def _apply_centered_adam(self, gradient: Parameters, step: int, rate: float) -> None:
        """Adam on the weights of (x - x̄)ᵀ W (h - h̄), which are nearly independent of the fields."""
        weight_update, left = gradient.weights, np.stack([gradient.visible[FIELD], self.visible_center], 1)
        weight_update -= left @ np.stack([self.hidden_center, gradient.hidden[FIELD]])
        rate *= (1 - _ADAM_BETA2**step) ** 0.5 / (1 - _ADAM_BETA1**step)
        rates_and_decays = [(rate, float(self.options.weight_decay))] + 2 * [(_UNIT_RATE_FACTOR * rate, 0.0)]
        for values, slope, moments, rest in zip(self.parameters, gradient, self.moments, rates_and_decays, strict=True):
            split_kernel(_apply_adam, len(values), values.shape[1] / 2, values, slope, moments, *rest)
        self.parameters.visible[FIELD] -= weight_update @ self.hidden_center
        self.parameters.hidden[FIELD] -= self.visible_center @ weight_update

    def _apply_constraints(self) -> None:
        """Untruncated units need a positive precision; two layers of them also need a weak enough coupling."""
        weights, precisions = self.parameters.weights, [values[PRECISION] for values in self.parameters[1:]]
        if self.options.least_precision is not None and self.visible.kind != "binary":
            np.maximum(precisions[0], self.options.least_precision, out=precisions[0])
        for layer, precision, floor in zip((self.visible, self.hidden), precisions, self.min_precisions, strict=True):
            if not layer.is_bounded:
                np.maximum(precision, floor, out=precision)
        if not (self.visible.is_bounded or self.hidden.is_bounded):
            coupling, vector = weights / np.sqrt(np.outer(*precisions)), self.singular_vector
            for _ in range(3):  # Power iteration, continued from the previous step.
                vector[:] = (coupling @ vector) @ coupling + 1e-12
                squared_norm = np.linalg.norm(vector)
                vector /= squared_norm
            weights *= min(1, _MAX_COUPLING_NORM / squared_norm**0.5)


def train_machine(
    machine: Machine,
    center: Array,
    draw_batch: Callable[[np.random.Generator], Array],
    options: TrainingOptions,
    checkpoint: Checkpoint,
    progress: bool | None,
) -> Machine:
    """Maximise the likelihood of batches from `draw_batch`, whose mean is `center`. It modifies `machine`'s arrays.

    Raises:
        FloatingPointError: If training diverges.
    """
    trainer, step, completed = _Trainer(machine, center, options), 0, 0.0
    if snapshot := checkpoint.load():
        step, completed = snapshot.counters["step"], snapshot.counters["completed"]
        for name, values in trainer.get_arrays().items():
            values[...] = snapshot.arrays[name]

    def save_checkpoint() -> None:
        checkpoint.save({"step": step, "completed": completed}, trainer.get_arrays())

    with show_progress("Training the RBM", 1, progress) as advance, limit_blas_threads():
        advance(completed)
        first_step, save_time = step + 1, time.monotonic()
        while completed < 1 - 1e-9:
            with save_on_interrupt(save_checkpoint):
                start_time = time.monotonic()
                trainer.step(draw_batch(np.random.default_rng([options.seed, step + 1])), step + 1, completed)
                if not np.isfinite(trainer.parameters.hidden).all():
                    raise FloatingPointError(f"training diverged at learning_rate={options.learning_rate:g}: reduce it")
                step += 1
                elapsed = (time.monotonic() - start_time) * (step > first_step)  # The first step compiles kernels.
                increment = max(1 / options.step_count, elapsed / (options.time_limit or np.inf))
                completed += increment
                advance(increment)
                if completed >= 1 - 1e-9 or start_time - save_time > _CHECKPOINT_SECONDS:
                    save_checkpoint()
                    save_time = time.monotonic()
    return trainer.create_machine()
