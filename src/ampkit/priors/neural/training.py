"""Training a denoising network across noise levels."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import inf, log

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ampkit.backend.progress import show_progress
from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.checkpoints import Checkpoint, save_on_interrupt
from ampkit.priors.muon import orthogonalize_updates
from ampkit.priors.neural.data import TrainingData
from ampkit.priors.neural.networks import (
    MAX_SIGMA,
    MIN_SIGMA,
    Architecture,
    Network,
    Posterior,
    build_network,
    get_device,
    has_fast_bfloat16,
)

_BAND_COUNT = 16  # Bands of σ. The loss in each is divided by its own moving average.
_MEDIAN_SIGMA, _LOG_SIGMA_STD = 0.35, 1.15  # Training concentrates on the noise levels that a recovery passes.
_CALIBRATION_WEIGHT = 0.3  # Accuracy of the variance against that of the mean.
_MOMENTUM, _WEIGHT_DECAY, _MAX_GRADIENT_NORM = 0.9, 0.05, 2.0
_WARMUP_STEP_COUNT, _DECAY_FRACTION = 50, 0.7  # The learning rate falls linearly over this last part of the run.
_MAX_VALIDATION_COUNT = 40  # Each also writes a checkpoint.
_VALIDATION_SIGMAS = 0.1, 0.4, 1.2
_MAX_STALLED_COUNT, _STALLED_SPEEDUP = 6, 4.0  # After so many validations without a gain, the schedule runs faster.


@dataclass(frozen=True)
class Schedule:
    step_count: int
    learning_rate: float
    time_limit: float | None
    seed: int


@dataclass
class _Counters:
    step: int = 0
    completed: float = 0.0  # From 0 to 1. It sets the learning rate.
    speedup: float = 1.0
    best_error: float = inf
    stalled_count: int = 0


def _compute_calibration_loss(posterior: Posterior, clean: Tensor, spike: float | None, mean_error: Tensor) -> Tensor:
    """A proper scoring rule for the slab's variance and the spike's odds. It has no gradient in the mean."""
    error = (posterior.slab_mean.detach() - clean) ** 2
    slab_loss = 0.5 * ((error / posterior.slab_variance).clamp(max=1e3) + torch.log(posterior.slab_variance))
    if posterior.spike_odds is None or spike is None:
        return slab_loss.mean()
    is_spike = ((clean - spike).abs() < 1e-6).float()
    spike_loss = functional.binary_cross_entropy_with_logits(posterior.spike_odds, is_spike)
    # Under heavy noise the slab is far from Gaussian, so the total variance is also scored.
    variance = posterior.variance + 1e-12
    total_loss = (variance - (posterior.mean.detach() - clean) ** 2 * torch.log(variance)).flatten(1).mean(1)
    mixture_loss = (0.3 * (slab_loss * (1 - is_spike)).mean() + spike_loss) / (1.05 - is_spike.mean())
    return mixture_loss + 2 * (total_loss / mean_error).mean()


class _Optimizer:
    """Muon for the inner convolutions, where it needs far fewer steps, and AdamW for the other weights.

    `torch.optim.Muon` always computes in bfloat16, which is ten times slower on a CPU without instructions for it.
    """

    def __init__(self, network: Network, reduced_precision: bool) -> None:
        self.weights, self.dtype = list(network.parameters()), torch.bfloat16 if reduced_precision else torch.float32
        self.momenta = {
            weight: torch.zeros_like(weight)
            for name, weight in network.named_parameters()
            if weight.ndim == 4 and not name.startswith(("body.first", "body.last"))
        }
        others = [weight for weight in self.weights if weight not in self.momenta]
        groups = [{"params": [weight], "weight_decay": _WEIGHT_DECAY * (weight.ndim > 1)} for weight in others]
        self.adamw = torch.optim.AdamW(groups, betas=(_MOMENTUM, 0.99), eps=1e-10)
        for weight in others:  # Allocated now, so that a checkpoint can be copied into them.
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.adamw.state[weight] = {"step": torch.zeros((), dtype=torch.float32, device="cpu"), **moments}

    def get_tensors(self) -> list[Tensor]:
        return [*self.momenta.values(), *(tensor for state in self.adamw.state.values() for tensor in state.values())]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights, _MAX_GRADIENT_NORM)
        for group in self.adamw.param_groups:
            group["lr"] = rate
        self.adamw.step()
        for weight, momentum in self.momenta.items():
            assert weight.grad is not None
            update = momentum.lerp_(weight.grad, 1 - _MOMENTUM).lerp(weight.grad, 1 - _MOMENTUM)
            weight.mul_(1 - _WEIGHT_DECAY * rate).sub_(
                orthogonalize_updates(update[None], 4, self.dtype)[0], alpha=rate
            )


class _Trainer:
    def __init__(self, network: Network, data: TrainingData, schedule: Schedule) -> None:
        self.network, self.data, self.schedule, self.device = network, data, schedule, get_device()
        self.reduced_precision = has_fast_bfloat16(self.device)
        self.optimizer = _Optimizer(network, self.reduced_precision)
        sigmas = self._to_tensor(np.geomspace(MIN_SIGMA, MAX_SIGMA, 2 * _BAND_COUNT + 1)[1::2])
        self.band_errors, self.min_band_errors = sigmas**2 / (1 + sigmas**2), 1e-4 * sigmas**2
        self.best_weights = {name: weight.clone() for name, weight in network.state_dict().items()}
        tensors = *network.state_dict().values(), *self.best_weights.values(), *self.optimizer.get_tensors()
        self.tensors = {str(index): tensor for index, tensor in enumerate((*tensors, self.band_errors))}
        self.counters = _Counters()

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def _denoise(self, clean: Tensor, sigma: Tensor, rng: np.random.Generator) -> Posterior:
        noise = self._to_tensor(rng.standard_normal(clean.shape, np.float32))
        noisy = clean + sigma.view(-1, *[1] * (clean.ndim - 1)) * noise
        posterior: Posterior = self.network(noisy, sigma, self.reduced_precision)
        return posterior

    def step(self, step: int, completed: float) -> None:
        rng = np.random.default_rng([self.schedule.seed, step])
        clean = self._to_tensor(self.data.draw_batch(rng))
        sigmas = np.clip(_MEDIAN_SIGMA * rng.lognormal(0, _LOG_SIGMA_STD, len(clean)), MIN_SIGMA, MAX_SIGMA)
        bands = np.digitize(sigmas, np.geomspace(MIN_SIGMA, MAX_SIGMA, _BAND_COUNT + 1)[1:-1])
        posterior, band = self._denoise(clean, self._to_tensor(sigmas), rng), torch.from_numpy(bands).to(self.device)
        error, mean_error = ((posterior.mean - clean) ** 2).flatten(1).mean(1), self.band_errors[band]
        calibration_loss = _compute_calibration_loss(posterior, clean, self.network.architecture.spike, mean_error)
        loss = (error / mean_error).mean() + _CALIBRATION_WEIGHT * calibration_loss
        if not loss.isfinite():
            raise FloatingPointError(f"training diverged at learning_rate={self.schedule.learning_rate:g}: reduce it")
        self.network.zero_grad()
        torch.autograd.backward(loss)
        self.band_errors.index_add_(0, band, (error.detach() - mean_error) * min(0.01, 1 / len(clean)))
        self.band_errors.clamp_(min=self.min_band_errors)
        factor = min(1, step / _WARMUP_STEP_COUNT, (1 - completed) / _DECAY_FRACTION + 0.005)
        self.optimizer.step(self.schedule.learning_rate * factor)

    @torch.no_grad()
    def validate(self) -> None:
        """Keep the weights if their mean log squared error, with the same noise every time, is the least so far."""
        rng, counters, error = np.random.default_rng(0), self.counters, 0.0
        chunks = torch.split(self._to_tensor(self.data.validation), max(1, (1 << 17) // self.data.examples.size))
        for sigma in _VALIDATION_SIGMAS:
            residuals = (self._denoise(x, x.new_full((len(x),), sigma), rng).mean - x for x in chunks)
            error += log(1e-12 + sum(float(residual.square().sum()) for residual in residuals))
        counters.stalled_count += 1
        if error < counters.best_error:
            counters.best_error, counters.stalled_count = error, 0
            for name, weight in self.network.state_dict().items():
                self.best_weights[name].copy_(weight)
        if counters.stalled_count >= _MAX_STALLED_COUNT:
            counters.speedup = _STALLED_SPEEDUP

    def run(self, save_checkpoint: Callable[[], None], advance: Callable[[float], None]) -> None:
        counters, step_count, time_limit = self.counters, self.schedule.step_count, self.schedule.time_limit or inf
        validation_count = min(_MAX_VALIDATION_COUNT, 1 + step_count // 50, 3 + time_limit / 10) // 1
        advance(counters.completed)
        clock = time.monotonic()
        while (previous := counters.completed) < 1:
            with save_on_interrupt(save_checkpoint):
                self.step(counters.step + 1, previous)
                elapsed, clock = time.monotonic() - clock, time.monotonic()
                counters.step += 1
                counters.completed += max(counters.speedup / step_count, elapsed / time_limit)
                advance(counters.completed - previous)
                if int(counters.completed * validation_count) > int(previous * validation_count):
                    self.validate()
                    save_checkpoint()


def train_network(
    architecture: Architecture, data: TrainingData, schedule: Schedule, checkpoint: Checkpoint, progress: bool | None
) -> NamedArrays:
    """Train a new network, and return the weights with the least validation error.

    The caller's gradient mode, autocast mode and default dtype have no effect.

    Raises:
        FloatingPointError: If training diverges.
    """
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(get_device().type, enabled=False):
        trainer = _Trainer(build_network(architecture, schedule.seed), data, schedule)
        if snapshot := checkpoint.load():
            trainer.counters = _Counters(**snapshot.counters)
            for name, tensor in trainer.tensors.items():
                tensor.copy_(torch.from_numpy(snapshot.arrays[name]))

        def save_checkpoint() -> None:
            checkpoint.save(asdict(trainer.counters), {name: x.cpu().numpy() for name, x in trainer.tensors.items()})

        with show_progress("Training the network", 1, progress) as advance:
            trainer.run(save_checkpoint, advance)
    return {name: weight.cpu().contiguous().numpy() for name, weight in trainer.best_weights.items()}
