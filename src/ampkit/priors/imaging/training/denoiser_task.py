"""Training the plain denoiser, through the transform that stabilizes photon noise."""

from functools import partial

import torch
from torch import Tensor

from ampkit.noise.stabilizer import Stabilizer
from ampkit.priors.imaging.denoiser import NoisyPlanes, apply_denoiser
from ampkit.priors.imaging.network import Network
from ampkit.priors.imaging.training.noise import NOISE_KINDS
from ampkit.priors.imaging.training.task import Batch, ImageTask, compute_variance_loss

_MSE_FLOOR = 0.01  # Of the noise variance. It keeps empty images from dominating the logarithmic loss.
_compute_image_mean = partial(torch.mean, dim=(1, 2), keepdim=True)


class DenoiserTask(ImageTask):
    def _compute_errors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the squared error and the variance, over the noise variance."""
        stabilizer = Stabilizer(batch["level"], batch["std"], batch["skewness"])
        (previous, _), (images, skewness), (following, _) = map(stabilizer.apply, batch["noisy"].unbind(1))
        correlations = batch["row_correlation"], batch["column_correlation"]
        noisy = NoisyPlanes(
            images, batch["local_sigma"], skewness, correlations, (previous, following), batch["has_neighbors"]
        )
        mean, variance = stabilizer.invert(*apply_denoiser(Network(self.weights, self.backend), noisy))
        return ((mean - batch["clean"]) / batch["std"]) ** 2, variance / batch["std"] ** 2

    def train_step(self, step: int) -> None:
        squared_error, variance = self._compute_errors(self.get_next_batch(step))
        mean_loss = torch.log(_compute_image_mean(squared_error) + _MSE_FLOOR)
        variance_loss = compute_variance_loss(squared_error, variance, _compute_image_mean)
        self.optimizer.minimize_loss((mean_loss + 0.05 * variance_loss).mean())

    @torch.no_grad()
    def compute_validation_error(self) -> float:
        parts = []
        for batch in self.iterate_validation_batches():
            parts.append((batch["kind"], *map(_compute_image_mean, self._compute_errors(batch))))
        kinds, mse, variance = map(torch.cat, zip(*parts, strict=True))
        gains = -10 * torch.log10(mse + _MSE_FLOOR)
        self.figures = {"gain": float(gains.mean()), "MSE / variance": float((mse / variance).median())}
        self.figures |= {kind: float(gains[kinds == index].mean()) for index, kind in enumerate(NOISE_KINDS)}
        return -self.figures["gain"]
