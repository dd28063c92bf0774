"""Training a denoising network across noise levels."""

from math import log

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ampkit.backend.types import Array
from ampkit.priors.neural.data import TrainingData
from ampkit.priors.neural.networks import (
    MAX_SIGMA,
    MIN_SIGMA,
    Architecture,
    Posterior,
    build_network,
    has_fast_bfloat16,
)
from ampkit.priors.optimizer import Optimizer
from ampkit.priors.trainer import TrainingTask, get_device

_BAND_COUNT = 16  # Bands of σ. The loss in each is divided by its own moving average.
_MEDIAN_SIGMA = 0.35  # Training concentrates on the noise levels that a recovery passes.
_LOG_SIGMA_STD = 1.15
_CALIBRATION_WEIGHT = 0.3  # Accuracy of the variance against that of the mean.
_VALIDATION_SIGMAS = 0.1, 0.4, 1.2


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


class DenoisingTask(TrainingTask):
    """Trains a new network. `train_step` raises `FloatingPointError` if the loss is not finite."""

    def __init__(self, architecture: Architecture, data: TrainingData, seed: int) -> None:
        self._network = build_network(architecture, seed)
        self._data = data
        self._seed = seed
        self._device = get_device()
        self._reduced_precision = has_fast_bfloat16(self._device)
        self.weights = dict(self._network.named_parameters())
        kernels = []
        others = []
        for name, weight in self.weights.items():
            if weight.ndim == 4 and not name.startswith(("body.first", "body.last")):
                kernels.append(weight)
            else:
                others.append((weight, 1.0))
        self.optimizer = Optimizer(kernels, others, torch.bfloat16 if self._reduced_precision else torch.float32)
        sigmas = self._to_tensor(np.geomspace(MIN_SIGMA, MAX_SIGMA, 2 * _BAND_COUNT + 1)[1::2])
        self._band_errors = sigmas**2 / (1 + sigmas**2)
        self._min_band_errors = 1e-4 * sigmas**2

    def get_state(self) -> list[Tensor]:
        return [*super().get_state(), self._band_errors]

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self._device)

    def _denoise(self, clean: Tensor, sigma: Tensor, rng: np.random.Generator) -> Posterior:
        noise = self._to_tensor(rng.standard_normal(clean.shape, np.float32))
        noisy = clean + sigma.view(-1, *[1] * (clean.ndim - 1)) * noise
        posterior: Posterior = self._network(noisy, sigma, self._reduced_precision)
        return posterior

    def train_step(self, step: int) -> None:
        rng = np.random.default_rng([self._seed, step])
        clean = self._to_tensor(self._data.draw_batch(rng))
        sigmas = np.clip(_MEDIAN_SIGMA * rng.lognormal(0, _LOG_SIGMA_STD, len(clean)), MIN_SIGMA, MAX_SIGMA)
        edges = np.geomspace(MIN_SIGMA, MAX_SIGMA, _BAND_COUNT + 1)[1:-1]
        bands = torch.from_numpy(np.digitize(sigmas, edges)).to(self._device)
        posterior = self._denoise(clean, self._to_tensor(sigmas), rng)
        error = ((posterior.mean - clean) ** 2).flatten(1).mean(1)
        mean_error = self._band_errors[bands]
        calibration_loss = _compute_calibration_loss(posterior, clean, self._network.architecture.spike, mean_error)
        loss = (error / mean_error).mean() + _CALIBRATION_WEIGHT * calibration_loss
        if not loss.isfinite():
            raise FloatingPointError(f"training diverged at step {step}: reduce learning_rate")
        self.optimizer.minimize_loss(loss)
        self._band_errors.index_add_(0, bands, (error.detach() - mean_error) * min(0.01, 1 / len(clean)))
        self._band_errors.clamp_(min=self._min_band_errors)

    @torch.no_grad()
    def compute_validation_error(self) -> float:
        """Return the sum over noise levels of the log squared error."""
        rng = np.random.default_rng(0)
        error = 0.0
        chunks = torch.split(self._to_tensor(self._data.validation), max(1, (1 << 17) // self._data.examples.size))
        for sigma in _VALIDATION_SIGMAS:
            residuals = (self._denoise(x, x.new_full((len(x),), sigma), rng).mean - x for x in chunks)
            error += log(1e-12 + sum(float(residual.square().sum()) for residual in residuals))
        return error
