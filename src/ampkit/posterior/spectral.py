"""The posterior for one prior variance, through a singular value decomposition: two products for each solve."""

import numpy as np

from ampkit.backend.arrays import cast_like, compute_row_power, repeat_columns, square_magnitude, sum_segments
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array
from ampkit.operators.base import Operator
from ampkit.operators.matrices import Matrix
from ampkit.posterior.base import Conditional, FactorizedPosterior, Target
from ampkit.posterior.spectrum import Solution, Spectrum


class SpectralPosterior(FactorizedPosterior):
    """`variance` must be one number, and the posterior variances are their mean over the entries.

    An operator without a decomposition is written out. `unknown_count` is the number of its non-zero columns.
    """

    def __init__(self, operator: Operator, dtype: np.dtype[np.inexact], unknown_count: int | None = None) -> None:
        super().__init__(operator, dtype)
        svd = operator.decomposition() or Matrix(operator.to_array(np.result_type(dtype, float))).decomposition()
        if svd is None:
            raise ValueError(f"operator is too large to decompose, with shape {operator.shape}")
        self.svd = svd
        self.null_count = operator.shape[0] - svd.rows.shape[0]
        self.singular = np.repeat(svd.singular, svd.counts)
        counts = np.append(svd.counts, self.null_count)
        self.spectrum = Spectrum(np.append(svd.singular**2, 0), counts, unknown_count or operator.shape[1])
        self._edges = np.append(0, np.cumsum(svd.counts))

    def prepare_target(self, y: Array) -> Target:
        """The values estimate `svd.rows` applied to x, with noise of variance noise_var / singular²."""
        rotated = self.svd.rotate(y) / cast_like(self.singular, y)
        if not self.null_count:
            return super().prepare_target(rotated)
        explained = self.operator.apply(self.svd.rows.apply_adjoint(rotated))
        return Target(rotated, compute_row_power(y - explained) * y.shape[1])

    def condition(self, target: Target, mean: Array | None, variance: Array | float, noise_var: float) -> Conditional:
        residual = target.values if mean is None else target.values - self.svd.rows.apply(mean)
        noise_gains = self.singular.astype(float) ** -2
        filters = 1 / (float(variance) + noise_var * noise_gains)
        weights = residual * filters
        size = self.operator.shape[1]
        in_range = Conditional(
            gradient=self.svd.rows.apply_adjoint(weights),
            curvature=np.full(size, filters.sum() / size),
            weight_energy=square_magnitude(weights) @ noise_gains,
            inverse_trace=filters @ noise_gains,
            log_evidence=self._compute_log_density(square_magnitude(residual) @ filters, -np.log(filters).sum()),
        )
        return self._add_null_space(in_range, target, noise_var)

    def _add_null_space(self, in_range: Conditional, target: Target, noise_var: float) -> Conditional:
        """Add the directions of y that hold noise alone, and the Jacobian of `prepare_target`."""
        null_energy = target.null_energy[:, 0] / noise_var
        log_determinant = 2 * np.log(self.singular, dtype=float).sum() + self.null_count * np.log(noise_var)
        half = 1.0 if self.dtype.kind == "c" else 0.5
        return in_range._replace(
            weight_energy=in_range.weight_energy + null_energy / noise_var,
            inverse_trace=in_range.inverse_trace + self.null_count / noise_var,
            log_evidence=in_range.log_evidence - half * (log_determinant + null_energy),
        )

    def update(
        self, target: Target, mean: Array, variance: Array, noise_var: Array, refit: bool, min_noise_var: Array | None
    ) -> Solution:
        """VAMP's linear step, on any device, with a (batch, 1) column of each variance.

        With `refit`, it first fits them to the residual, as in `Spectrum.fit_variances`.
        """
        residual = target.values - self.svd.rows.apply(mean)
        powers = self.spectrum.device_powers.match(variance)[:-1]
        is_grouped = len(self.svd.counts) < residual.shape[1]
        if refit:
            energy = square_magnitude(residual)
            energy = (sum_segments(energy, self._edges) if is_grouped else energy) * powers
            energy = get_namespace(energy).concat([energy, target.null_energy], axis=1)
            variance, noise_var = self.spectrum.fit_variances(energy, variance, noise_var, min_noise_var)
        filters = cast_like(powers / (variance * powers + noise_var), residual)
        if is_grouped:
            filters = repeat_columns(filters, self.svd.counts)
        return Solution(self.svd.rows.apply_adjoint(residual * filters), variance, noise_var)
