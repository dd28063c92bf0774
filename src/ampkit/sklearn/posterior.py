"""The posterior of a linear function."""

from dataclasses import dataclass

import numpy as np

from ampkit.backend.types import Array
from ampkit.sklearn.compact import split_into_blocks
from ampkit.sklearn.features import Features, Matrix


@dataclass(frozen=True)
class Posterior:
    """A posterior over linear functions f(x) = offset + (x - centers) @ coefficients.

    `deviations`, shape (draws, features), has the coefficients' covariance as `deviations.T @ deviations`. The offset
    is independent of the coefficients.
    """

    coefficients: Array
    deviations: Array
    centers: Array
    offset: float
    offset_std: float
    noise_std: float

    @property
    def intercept(self) -> float:
        """The posterior mean of f(0)."""
        return self.offset - float(self.centers @ self.coefficients)

    def compute_std(self, X: Matrix) -> Array:
        """Return the posterior standard deviation of f for each row of `X`."""
        deviations = X @ self.deviations.T - self.deviations @ self.centers
        # In units of the noise, the squares neither underflow nor overflow.
        stds = self.noise_std * np.linalg.norm(deviations / self.noise_std, axis=1)
        return np.hypot(stds, self.offset_std)

    def compute_training_moments(self, features: Features) -> tuple[Array, Array]:
        """Return the posterior mean and variance of f for each row of the standardised `features`."""
        means = features.multiply(self.coefficients) + self.intercept
        variances = np.full(len(means), self.offset_std**2)
        for draws in split_into_blocks(len(self.deviations), len(means), min_item_count=16):
            deviations = self.deviations[draws]
            products = features.multiply(deviations.T.astype(features.dtype)) - deviations @ self.centers
            variances += np.vecdot(products, products)
        return means, variances

    def restore_units(self, features: Features, target_scale: float = 1.0, target_shift: float = 0.0) -> Posterior:
        """Convert from standardised features and targets to the original ones."""
        factors = target_scale / features.scales
        return Posterior(
            features.expand(self.coefficients * factors),
            features.expand(self.deviations * factors),
            features.expand(self.centers * features.scales + features.shifts),
            self.offset * target_scale + target_shift,
            self.offset_std * target_scale,
            self.noise_std * target_scale,
        )
