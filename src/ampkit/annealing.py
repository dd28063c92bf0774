"""Drawing signals with a denoiser alone: denoise, add slightly less noise than before, and repeat."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.types import Array

STEP_COUNT = 32  # Accuracy of a draw against its time.
_NEW_NOISE_WEIGHT = 0.8  # The amplitude of each step's noise that is new. At 1 the draws vary too little.


class Gaussian(NamedTuple):
    """A prior's first two moments. The covariance is diag(diagonal) + factorsᵀ factors."""

    mean: Array
    diagonal: Array
    factors: Array

    @property
    def mean_variance(self) -> float:
        return float((self.diagonal + (self.factors**2).sum(0)).mean())

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` rows."""
        scores, noise = (rng.standard_normal((count, size), np.float32) for size in self.factors.shape)
        return np.asarray(self.mean + scores @ self.factors + noise * np.sqrt(self.diagonal))

    def compute_noise_schedule(self) -> Array:
        """Return σ for each step, from a level that masks all but the leading axes down to 0.1."""
        largest_std = float(np.linalg.norm(self.factors[0])) + float(self.diagonal.max()) ** 0.5
        return np.geomspace(np.clip(0.6 * largest_std, 2, 16), 0.1, STEP_COUNT, dtype=np.float32)

    def condition_on_noisy_copy(self, sigma: float) -> Gaussian:
        """Return it with the posterior covariance given the signal in noise of level `sigma` (Woodbury's identity)."""
        weights = 1 / (self.diagonal + sigma**2)
        eigenvalues, rotation = np.linalg.eigh(self.factors * weights @ self.factors.T)
        factors = (rotation / np.sqrt(1 + eigenvalues)).T @ self.factors * (sigma**2 * weights)
        return Gaussian(self.mean, sigma**2 * weights * self.diagonal, factors)

    def apply_covariance(self, values: Array) -> Array:
        """Return each row of `values` multiplied by the covariance."""
        product: Array = values * self.diagonal + values @ self.factors.T @ self.factors
        return product


def mix_noise(removed: Array, new: Array) -> Array:
    """Return unit noise for the next step, from the noise that the denoiser has just `removed` and a `new` draw."""
    noise: Array = _NEW_NOISE_WEIGHT * new + (1 - _NEW_NOISE_WEIGHT**2) ** 0.5 * removed
    return noise
