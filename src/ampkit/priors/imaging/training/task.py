"""What the training of both networks shares: the weights, the stream of batches, and the loss of a variance."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ampkit.backend.types import NamedArrays
from ampkit.priors.optimizer import Optimizer
from ampkit.priors.torch_backend import TorchBackend
from ampkit.priors.trainer import TrainingTask, get_device

type Batch = dict[str, Tensor]
type BatchFactory = Callable[[Generator], NamedArrays]

# The few weights of the dense layers tolerate, and need, larger steps than the kernels.
_RATE_FACTORS = {"controller": 6.0, "head": 2.0, "tail": 1.0, "block": 2.0}
_LOSS_SCALE = 2048.0


class TrainingData(NamedTuple):
    draw_batch: BatchFactory
    draw_validation_batch: BatchFactory
    validation_batch_count: int
    seed: int
    worker_count: int = 0  # Processes that draw batches. With 0, this process draws them.


class _BatchStream(torch.utils.data.IterableDataset[NamedArrays]):
    def __init__(self, draw_batch: BatchFactory, seed: list[int]) -> None:
        self.draw_batch = draw_batch
        self.seed = seed

    def __iter__(self) -> Iterator[NamedArrays]:
        worker = torch.utils.data.get_worker_info()
        if worker:
            cv2.setNumThreads(0)
        rng = np.random.default_rng([*self.seed, worker.id if worker else 0])
        while True:
            yield self.draw_batch(rng)


class ImageTask(TrainingTask):
    """Trains on the GPU in half precision if there is one, and otherwise on the CPU.

    `figures` has the details of the last validation.
    """

    def __init__(self, weights: NamedArrays, data: TrainingData) -> None:
        self.data = data
        self.device = get_device()
        is_cuda = self.device.type == "cuda"
        self.backend = TorchBackend(torch.float16 if is_cuda else torch.float32)
        self.weights = {
            name: torch.tensor(values, dtype=torch.float32, device=self.device, requires_grad=True)
            for name, values in weights.items()
        }
        kernels = []
        others = []
        for name, weight in self.weights.items():
            if name.endswith(("kernel", "projection")) and not name.startswith(("head", "tail")):
                kernels.append(weight)
            else:
                others.append((weight, _RATE_FACTORS[name.partition(".")[0].rstrip("0123456789")]))
        self.optimizer = Optimizer(kernels, others, torch.bfloat16 if is_cuda else torch.float32, _LOSS_SCALE)
        self.figures: dict[str, float] = {}
        self._stream: Iterator[Batch] | None = None

    def get_next_batch(self, step: int) -> Batch:
        """The stream is seeded by its first `step`, so that a resumed run sees new problems."""
        if self._stream is None:
            torch.manual_seed(self.data.seed + step)
            loader = torch.utils.data.DataLoader(
                _BatchStream(self.data.draw_batch, [self.data.seed, step]),
                batch_size=None,
                num_workers=self.data.worker_count,
                pin_memory=self.device.type == "cuda",
                multiprocessing_context="fork" if self.data.worker_count else None,
            )
            self._stream = iter(loader)
        return {name: values.to(self.device, non_blocking=True) for name, values in next(self._stream).items()}

    def iterate_validation_batches(self) -> Iterator[Batch]:
        rng = np.random.default_rng(0)
        for _ in range(self.data.validation_batch_count):
            batch = self.data.draw_validation_batch(rng)
            yield {name: torch.from_numpy(values).to(self.device) for name, values in batch.items()}


def compute_variance_loss(squared_error: Tensor, variance: Tensor, compute_mean: Callable[[Tensor], Tensor]) -> Tensor:
    """Return each image's Gaussian negative log-likelihood, with no gradient in the mean."""
    squared_error = squared_error.detach()
    mse = compute_mean(squared_error)
    floor = 0.003 * mse + 1e-9
    ratio = (squared_error + floor) / (variance + floor)
    likelihood = torch.where(ratio < 200, ratio, 200 * (1 + (ratio / 200).log())) - ratio.log()
    # The likelihood alone lets a few large variances raise their mean far above the MSE.
    level_loss = torch.log((compute_mean(variance) + floor) / (mse + floor)).abs()
    return compute_mean(likelihood) + 0.7 * level_loss
