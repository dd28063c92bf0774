"""Measurements arranged as frames, in which neighbours are alike and so reveal the noise."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ampkit.backend.devices import to_numpy
from ampkit.backend.types import Array
from ampkit.noise.model import NoiseModel
from ampkit.noise.patches import SIDE
from ampkit.operators.base import Operator
from ampkit.operators.transforms import Mask

_MAX_BOUND_VIOLATION = 6.0  # Standard deviations by which the mean of a patch may lie below a lower bound.


class Frames(NamedTuple):
    """NumPy arrays of `(..., height, width)`, with any colour axis first."""

    values: Array
    is_valid: Array | None
    operator: Operator

    @staticmethod
    def build(operator: Operator, y: Array, weights: Array | None) -> Frames | None:
        """Return the frames of `(1, M)` real measurements, if `operator` is a `Mask` or has an `output_shape`."""
        y = to_numpy(y)
        is_valid = None if weights is None else weights > 0
        shape = getattr(operator, "output_shape", ())
        if isinstance(operator, Mask) and operator.signs is None:
            shape = operator.signal_shape
            is_valid = operator.apply_adjoint(np.ones_like(y)) > 0
            y = operator.apply_adjoint(y)
        if np.iscomplexobj(y) or len(shape) - (operator.channel_axis is not None) < 2:
            return None

        def arrange(values: Array) -> Array:
            return np.moveaxis(values.reshape(shape), operator.channel_axis or 0, 0)

        return Frames(arrange(y), None if is_valid is None or is_valid.all() else arrange(is_valid), operator)

    def smooth_measurements(self) -> Array:
        """Return `(1, M)` local means, which stand in for the signal until there is an estimate."""
        means = np.moveaxis(self._compute_local_means(5), 0, self.operator.channel_axis or 0).reshape(1, -1)
        return self.operator.apply(means) if isinstance(self.operator, Mask) else means

    def find_lower_bound(self, noise: NoiseModel) -> tuple[float | None, bool]:
        """Return the highest level of no light that the frames do not fall below, and whether they have a background.

        The candidates are zero, the level of no photon noise, and that of a flat background.
        """
        means = self._compute_local_means(SIDE)
        lowest = float(means.min())
        std = (max(noise.gain * lowest + noise.intercept, 0) * noise.peak_density) ** 0.5 / SIDE
        tolerance = _MAX_BOUND_VIOLATION * std + 1e-6 * float(abs(self.values).max())
        bounds = [0.0, -noise.intercept / noise.gain] if noise.gain > 0 else [0.0]
        darkest = np.quantile(means.ravel()[:: 1 + means.size // 100_000], [0.02, 0.12, 0.25])
        has_background = bool(darkest[2] - darkest[0] < tolerance / 2)  # Noise alone spreads them by half as much.
        if has_background:
            bounds.append(float(darkest[1]))
        return max((bound for bound in bounds if bound <= lowest + tolerance), default=None), has_background

    def _compute_local_means(self, side: int) -> Array:
        if self.is_valid is None:
            return ndimage.uniform_filter(self.values, side, axes=(-2, -1))
        counts = ndimage.uniform_filter(self.is_valid.astype(self.values.dtype), side, axes=(-2, -1))
        sums = ndimage.uniform_filter(self.values * self.is_valid, side, axes=(-2, -1))
        prior_count = 0.1 / side**2  # Where nothing is measured, the mean is that of the frames.
        return (sums + prior_count * self.values[self.is_valid].mean()) / (counts + prior_count)
