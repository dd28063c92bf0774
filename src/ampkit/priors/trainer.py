"""The training loop of every network: the schedule, validation, the best weights and checkpoints."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from math import inf

import torch
from torch import Tensor

from ampkit.backend.progress import show_progress
from ampkit.backend.types import NamedArrays
from ampkit.priors.checkpoints import Checkpoint, save_on_interrupt
from ampkit.priors.optimizer import Optimizer

_WARMUP_STEP_COUNT = 50
_DECAY_FRACTION = 0.7  # The learning rate falls linearly over this last part of the run.
_MAX_STALLED_COUNT = 6  # After so many validations without a gain, the schedule runs faster by the next factor.
_STALLED_SPEEDUP = 4.0


@dataclass(frozen=True)
class Schedule:
    """Training ends after `step_count` steps or `time_limit` seconds. Each validation also writes a checkpoint."""

    step_count: int
    learning_rate: float
    time_limit: float | None
    validation_count: int


class TrainingTask(ABC):
    """A network's weights, with its loss and its data."""

    weights: dict[str, Tensor]
    optimizer: Optimizer

    @abstractmethod
    def train_step(self, step: int) -> None:
        """Draw the batch of this `step`, and pass its loss to the optimizer."""

    @abstractmethod
    def compute_validation_error(self) -> float:
        """Return the error on held-out data, with the same noise every time."""

    def get_state(self) -> list[Tensor]:
        """Return the tensors that a checkpoint must restore."""
        return [*self.weights.values(), *self.optimizer.get_state()]


@dataclass
class _Counters:
    step: int = 0
    completed: float = 0.0  # From 0 to 1. It sets the learning rate.
    speedup: float = 1.0
    best_error: float = inf
    stalled_count: int = 0


def get_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def _reset_torch_modes() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(get_device().type, enabled=False),
        torch.random.fork_rng(),
    ):
        yield


@_reset_torch_modes()
def train_network(
    create_task: Callable[[], TrainingTask], schedule: Schedule, checkpoint: Checkpoint, progress: bool | None
) -> NamedArrays:
    """Train, and return the weights with the least validation error, which may be the initial ones.

    The caller's gradient mode, autocast mode and random state have no effect, and are left as they were.
    """
    task = create_task()
    best_weights = {name: weight.detach().clone() for name, weight in task.weights.items()}
    state = {str(index): tensor.detach() for index, tensor in enumerate([*task.get_state(), *best_weights.values()])}
    if snapshot := checkpoint.load():
        counters = _Counters(**snapshot.counters)
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(snapshot.arrays[name]))
    else:
        counters = _Counters(best_error=task.compute_validation_error())

    def save_checkpoint() -> None:
        checkpoint.save(asdict(counters), {name: tensor.cpu().numpy() for name, tensor in state.items()})

    def validate_weights() -> None:
        counters.stalled_count += 1
        if (error := task.compute_validation_error()) < counters.best_error:
            counters.best_error = error
            counters.stalled_count = 0
            for name, weight in task.weights.items():
                best_weights[name].copy_(weight.detach())
        if counters.stalled_count >= _MAX_STALLED_COUNT:
            counters.speedup = _STALLED_SPEEDUP

    warmup_step_count = min(_WARMUP_STEP_COUNT, 1 + schedule.step_count // 4)
    with show_progress("Training the network", 1, progress) as advance:
        advance(counters.completed)
        clock = time.monotonic()
        while (previous := counters.completed) < 1:
            with save_on_interrupt(save_checkpoint):
                factor = min(1, (counters.step + 1) / warmup_step_count, (1 - previous) / _DECAY_FRACTION + 0.005)
                task.optimizer.set_learning_rate(schedule.learning_rate * factor)
                task.train_step(counters.step + 1)
                elapsed = time.monotonic() - clock
                clock += elapsed
                counters.step += 1
                step_share = (counters.speedup + 1e-9) / schedule.step_count
                counters.completed += max(step_share, elapsed / (schedule.time_limit or inf))
                advance(counters.completed - previous)
                if int(counters.completed * schedule.validation_count) > int(previous * schedule.validation_count):
                    validate_weights()
                    save_checkpoint()
    return {name: weight.cpu().contiguous().numpy() for name, weight in best_weights.items()}
