"""The noise model of a sensor."""

from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array
from ampkit.noise.stabilizer import Stabilizer

_MIN_VARIANCE_SHARE = 0.05  # Of the mean. No measurement is trusted more than this allows, as the model is not exact.


class NoiseModel(NamedTuple):
    """Noise of variance `gain * signal + intercept`. White noise has no gain and no correlation.

    A camera's intercept is its read variance less its gain times its baseline. One frame cannot tell those two apart.
    """

    gain: float
    intercept: float
    correlations: tuple[float, float] = (0.0, 0.0)  # Between adjacent rows, and between adjacent columns.
    peak_density: float = 1.0  # The largest value of its spectrum, over the mean.
    # Where a correlation is suspected and not accepted: by how much it would raise the noise's coarse part.
    possible_excess: float = 1.0

    def compute_variances(self, signal: Array) -> Array:
        """Return the noise variance of each measurement, given its expected value."""
        xp = get_namespace(signal)
        variances = xp.clip(self.gain * signal + self.intercept, min=0.0)
        return xp.clip(variances, min=_MIN_VARIANCE_SHARE * float(xp.mean(variances)))

    def create_stabilizer(self, level: float) -> Stabilizer:
        """Return the transform to unit noise, for a signal whose mean is `level`."""
        std = max(self.gain * level + self.intercept, self.gain**2 / 1e4, 1e-30) ** 0.5
        return Stabilizer(level, std, self.gain / std)

    def describe(self, unit: float, offset: float = 0.0) -> dict[str, Any]:
        """Return the entries of `Result.learned`, for measurements that were `offset` plus `unit` times these."""
        return {
            "noise_gain": self.gain * unit,
            "noise_intercept": (self.intercept * unit - self.gain * offset) * unit,
            "noise_correlation": np.array(self.correlations),
        }
