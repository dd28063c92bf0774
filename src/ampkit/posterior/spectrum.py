"""The traces of C = v A Aᴴ + Δ I for one prior variance v and the noise variance Δ, from the eigenvalues of A Aᴴ."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import TINY_SINGLE, cast_like, compute_row_sum
from ampkit.backend.devices import Constant, get_namespace, is_numpy
from ampkit.backend.types import Array


class Solution(NamedTuple):
    """VAMP's linear step. The variances are (batch, 1) columns."""

    gradient: Array  # Aᴴ C⁻¹ (y - A mean).
    variance: Array  # v, perhaps refitted to the residual.
    noise_var: Array  # Δ, likewise.


class Spectrum:
    """The eigenvalues of A Aᴴ, zeros included: `counts[i]` of them equal `powers[i]`. State evolution uses it too."""

    def __init__(self, powers: Array, counts: Array, unknown_count: float) -> None:
        self.powers = powers
        self.counts = counts.astype(float)
        self.unknown_count = unknown_count
        range_counts = self.counts * (powers > 0)
        self._nullity = float(max(unknown_count - range_counts.sum(), 0))
        self.device_powers = Constant(powers.astype(float))
        self._weights = Constant(np.stack([self.counts * powers, self.counts, range_counts], 1))

    def _sum_inverses(self, variance: Array, noise_var: Array | float) -> tuple[Array, Array, Array]:
        """Return tr(Aᴴ C⁻¹ A), tr(C⁻¹), and the part of tr(C⁻¹) in the range of A."""
        variance = np.asarray(variance, float) if is_numpy(variance) else variance
        sums = (1 / (variance * self.device_powers.match(variance) + noise_var)) @ self._weights.match(variance)
        return sums[..., 0:1], sums[..., 1:2], sums[..., 2:3]

    def compute_traces(self, variance: Array, noise_var: Array | float) -> tuple[Array, Array]:
        """Return tr(Aᴴ C⁻¹ A) and tr(C⁻¹)."""
        return self._sum_inverses(variance, noise_var)[:2]

    def compute_effective_noise(self, variance: Array, noise_var: Array | float) -> Array:
        """Return the variance of the noisy copy of x that the measurements give: N / tr(Aᴴ C⁻¹ A) - v."""
        trace, _, range_trace = self._sum_inverses(variance, noise_var)
        return (noise_var * range_trace + self._nullity) / trace  # Nothing cancels if every direction is fixed.

    def compute_extrinsic(self, mean: Array, solution: Solution) -> tuple[Array, Array]:
        """Return the noisy copy of x that the measurements give, and its variance."""
        gradient, variance, noise_var = solution
        step_size = cast_like(self.unknown_count / self.compute_traces(variance, noise_var)[0], gradient)
        return mean + gradient * step_size, self.compute_effective_noise(variance, noise_var)

    def fit_variances(
        self, energy: Array, variance: Array, noise_var: Array, min_noise_var: Array | None, step_count: int = 3
    ) -> tuple[Array, Array]:
        """Fit v to the residual's `energy` at each eigenvalue, and Δ too if it has a floor `min_noise_var`."""
        powers = self.device_powers.match(variance)
        for _ in range(step_count):
            weights = energy / (variance * powers + noise_var) ** 2
            energies = weights @ powers[:, None], compute_row_sum(weights)
            variance, noise_var = self.update_variances(variance, noise_var, *energies, min_noise_var)
        return variance, noise_var

    def update_variances(
        self, variance: Array, noise_var: Array, gradient_energy: Array, weight_energy: Array, floor: Array | None
    ) -> tuple[Array, Array]:
        """One multiplicative step towards the likeliest v and Δ. Where y cannot tell them apart, their ratio stays."""
        xp = get_namespace(variance)
        trace, inverse_trace = self.compute_traces(variance, noise_var)
        if floor is not None:
            noise_var = xp.maximum(noise_var * weight_energy / inverse_trace, floor)
        return xp.maximum(variance * gradient_energy / trace, TINY_SINGLE), noise_var
