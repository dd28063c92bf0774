"""The posterior from products with the operator alone: conjugate gradients, Lanczos quadrature and random probes."""

from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter

from ampkit.backend.arrays import (
    cast_like,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    square_magnitude,
)
from ampkit.backend.devices import get_namespace, to_numpy
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator, Scaled
from ampkit.operators.conjugate_gradient import solve_conjugate_gradient
from ampkit.posterior.base import GaussianPosterior, Target
from ampkit.posterior.lanczos import compute_quadrature
from ampkit.posterior.spectrum import Solution, Spectrum

# Each of these trades accuracy for time.
_PROBE_COUNT = 8
_LANCZOS_STEP_COUNT = 80
_LANCZOS_PROBE_ENTRIES = 16384
_MAX_UPDATE_ITERATIONS = 300


class IterativePosterior(GaussianPosterior):
    """Its variances and log evidence are stochastic estimates, which `seed` fixes.

    Args:
        operator: Maps one field to itself.
        dtype: The signal's.
        unknown_count: The number of non-zero columns. By default, all.
        shape: The arrangement of the columns, over which their estimated norms are smoothed. By default, the signal's.
        tolerance: The error at which `solve` stops, as a share of the posterior's standard deviation.
        seed: Seeds the probes.
    """

    def __init__(
        self,
        operator: Operator,
        dtype: np.dtype[np.inexact],
        unknown_count: int | None = None,
        *,
        shape: Shape | None = None,
        tolerance: float = 3e-3,
        seed: int = 0,
    ) -> None:
        super().__init__(operator, dtype)
        self.unknown_count = unknown_count or operator.shape[1]
        self.shape = shape or operator.signal_shape
        self.tolerance = tolerance
        self.seed = seed
        self._is_wide = operator.shape[0] <= operator.shape[1]

    @cached_property
    def spectrum(self) -> Spectrum:
        return self._estimate_spectrum(self.operator)

    def _estimate_spectrum(self, operator: Operator) -> Spectrum:
        side = min(operator.shape)
        probe_count = int(np.clip(_LANCZOS_PROBE_ENTRIES // side, 1, _PROBE_COUNT))
        probes = draw_gaussian_noise(create_probe_rng(self.seed), (probe_count, side), self.dtype)
        multiply = operator.apply_gram if self._is_wide else operator.apply_normal
        powers, weights = np.hstack(compute_quadrature(multiply, probes, _LANCZOS_STEP_COUNT))
        powers = np.where(powers > 1e-11 * powers.max(), powers, 0)
        counts = np.append(weights * (side / probe_count), operator.shape[0] - side)
        return Spectrum(np.append(powers, 0), counts, self.unknown_count)

    @cached_property
    def column_powers(self) -> Array:
        """A smoothed estimate of the squared column norms, for the preconditioner."""
        probes = draw_gaussian_noise(create_probe_rng(), (_PROBE_COUNT // 2, self.operator.shape[0]), self.dtype)
        powers = square_magnitude(self.operator.apply_adjoint(probes)).mean(0)
        smoothed = uniform_filter(powers.reshape(self.shape), 5).ravel()
        return np.where(powers > 0, np.maximum(smoothed, powers / 2), 0)

    def solve(self, y: Array, variance: Array | float, noise_var: float, start: Array | None = None) -> Array:
        # In units of the prior's deviations, the system is (I + G AᴴA G) w = G Aᴴ y / √noise_var.
        std = cast_like(np.sqrt(variance), y)
        gains = std / noise_var**0.5
        diagonal = 1 + gains**2 * self.column_powers

        def apply_matrix(values: Array) -> Array:
            return gains * self.operator.apply_normal(gains * values)

        # The tolerance is absolute, as the residual starts far larger in measured directions than in the others.
        # So this solves for the change from `start`.
        if start is None:
            first = np.zeros((len(y), self.operator.shape[1]), y.dtype)
        else:
            first = start / np.where(std > 0, std, np.inf)
            y = y - self.operator.apply(first * std)
        residual = gains * self.operator.apply_adjoint(y / noise_var**0.5) - first
        error = float(np.sqrt((square_magnitude(residual) / diagonal).mean(1).max()))
        tolerance = self.tolerance / max(error, 2 * self.tolerance)
        change = solve_conjugate_gradient(apply_matrix, residual, tolerance, lambda x: x / diagonal, ridge=1.0)
        return (first + change) * std

    def compute_variances(self, variance: Array | float, noise_var: float) -> Array:
        zeros = np.zeros((_PROBE_COUNT, self.operator.shape[0]), self.dtype)
        errors = self.draw(zeros, variance, noise_var, create_probe_rng(self.seed))
        return square_magnitude(errors).mean(0)

    def compute_log_evidence(self, y: Array, variance: Array | float, noise_var: float) -> Array:
        mean = self.solve(y, variance, noise_var)
        energy = square_magnitude(y - self.operator.apply(mean)).sum(1) / noise_var
        energy += (square_magnitude(mean) / np.where(variance > 0, variance, np.inf)).sum(1)
        spectrum = self._estimate_spectrum(Scaled(self.operator, np.sqrt(variance)))
        return self._compute_log_density(energy, spectrum.counts @ np.log(spectrum.powers + noise_var))

    def update(
        self, target: Target, mean: Array, variance: Array, noise_var: Array, refit: bool, min_noise_var: Array | None
    ) -> Solution:
        """VAMP's linear step, as in `SpectralPosterior.update`."""
        residual = target.values - self.operator.apply(mean)
        ridge = cast_like(noise_var / variance, residual)
        if self._is_wide:
            weights = self._solve_shorter_side(residual, ridge)
            change = self.operator.apply_adjoint(weights)
            remainder = weights * ridge
        else:
            change = self._solve_shorter_side(self.operator.apply_adjoint(residual), ridge)
            remainder = residual - self.operator.apply(change)
        gradient = change / cast_like(variance, change)
        if not refit:
            return Solution(gradient, variance, noise_var)
        spectrum = self.spectrum
        gradient_energy = compute_row_power(change) * change.shape[1] / variance**2
        weight_energy = compute_row_power(remainder) * residual.shape[1] / noise_var**2
        refitted = spectrum.update_variances(variance, noise_var, gradient_energy, weight_energy, min_noise_var)
        # The gradient keeps its direction. Only its length follows the refitted values.
        length = spectrum.compute_traces(*refitted)[0] / spectrum.compute_traces(variance, noise_var)[0]
        return Solution(gradient * cast_like(length, change), *refitted)

    def _solve_shorter_side(self, rhs: Array, ridge: Array) -> Array:
        """Return (A Aᴴ + ridge)⁻¹ rhs for a wide operator, and otherwise (AᴴA + ridge)⁻¹ rhs."""
        xp = get_namespace(rhs)
        operator = self.operator
        powers = self.spectrum.powers[:-1]
        condition = (float(powers.max()) + ridge) / (float(powers.min()) + ridge)
        tolerance = xp.sqrt(xp.maximum(1e-3 / condition, 1e-10))
        multiply = operator.apply_gram if self._is_wide else operator.apply_normal
        # The rows share a preconditioner, at their median ridge. It changes only the cost of each row's solution.
        build_preconditioner = operator.build_gram_preconditioner if self._is_wide else operator.build_preconditioner
        preconditioner = build_preconditioner(float(np.median(to_numpy(ridge))))
        return solve_conjugate_gradient(
            multiply, rhs, tolerance, preconditioner, ridge=ridge, max_iterations=_MAX_UPDATE_ITERATIONS
        )
