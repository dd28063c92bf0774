"""Phase retrieval."""

import numpy as np
from scipy.special import i0e, i1e

from ampkit.backend.types import Array
from ampkit.channels.base import Channel, reject_invalid


class Magnitude(Channel[None]):
    """y = |z|. Unless the prior fixes it, the signal comes back up to a global sign or phase."""

    complex_mode = "whole"
    damping = 0.3
    max_noise_share = 0.1  # Wrong fixed points are common here, and pass for this much noise or more.
    shows_phase = False

    def check(self, y: Array) -> None:
        reject_invalid(y, y < 0, self, "magnitudes, which are never negative")

    def posterior(self, y: Array, mean: Array, variance: Array, state: None) -> tuple[Array, Array]:
        magnitude = np.abs(mean)
        if np.iscomplexobj(mean):  # The phase has a von Mises distribution.
            concentration = 2 * y * magnitude / variance
            alignment = i1e(concentration) / i0e(concentration)
        else:
            alignment = np.tanh(y * magnitude / variance)
        return y * alignment * mean / np.maximum(magnitude, 1e-300), y * y * (1 - alignment) * (1 + alignment)

    def _draw(self, z: Array, rng: np.random.Generator) -> Array:
        return np.abs(z)
