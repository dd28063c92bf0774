"""An operator with a weight on each measurement, which turns noise of known variances into white noise."""

from typing import Any

import numpy as np

from ampkit.backend.arrays import cast_like
from ampkit.backend.devices import Constant, get_namespace, to_numpy
from ampkit.backend.types import Array
from ampkit.operators.base import Operator, Scaled
from ampkit.operators.conjugate_gradient import LinearMap


class RowWeighted(Operator):
    """`inner` with its rows multiplied by `weights`. Construction costs a few passes over `weights`.

    Its regularised solve is `inner.solve_weighted`, which is exact for orthonormal rows such as a `Mask`'s. Without
    one, it uses the preconditioner of `inner` at the mean squared weight.

    Args:
        inner: The operator.
        weights: `(M,)` non-negative factors, such as reciprocal standard deviations. Zero removes a measurement.

    Raises:
        ValueError: If `weights` has another shape, has a negative or non-finite entry, or is all zeros.
    """

    def __init__(self, inner: Operator, weights: Array) -> None:
        super().__init__(inner.signal_shape, inner.shape[0], inner.channel_axis)
        weights = np.asarray(to_numpy(weights))
        if weights.shape != inner.shape[:1]:
            raise ValueError(f"weights must have shape {inner.shape[:1]}, got {weights.shape}")
        low = float(weights.min())
        high = float(weights.max())
        if not (low >= 0 and 0 < high < np.inf):
            raise ValueError(f"weights must be finite, non-negative and not all zero, got {low:g} to {high:g}")
        self.inner = inner
        self.weights = weights.astype(np.result_type(weights, np.float32), copy=False)
        self.dtype = inner.dtype
        self.is_complex = inner.is_complex
        self.complex_signal = inner.complex_signal
        self.is_external = inner.is_external
        self.is_randomised = inner.is_randomised
        self._weights = Constant(self.weights)
        self._uniform = Scaled(inner, high) if low == high else None

    def weight_measurements(self, y: Array) -> Array:
        """Return `(batch, M)` measurements of `inner` as measurements of this operator."""
        return y * self._weights.match(y)

    def apply(self, x: Array) -> Array:
        return self.weight_measurements(self.inner.apply(x))

    def apply_adjoint(self, y: Array) -> Array:
        return self.inner.apply_adjoint(self.weight_measurements(y))

    def apply_normal(self, x: Array) -> Array:
        return super().apply_normal(x) if self._uniform is None else self._uniform.apply_normal(x)

    def apply_gram(self, y: Array) -> Array:
        return self.weight_measurements(self.inner.apply_gram(self.weight_measurements(y)))

    def for_signal(self, is_complex: bool) -> Operator:
        inner = self.inner.for_signal(is_complex)
        return RowWeighted(inner, self.weights.repeat(inner.shape[0] // self.shape[0]))

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        if self._uniform is not None:
            return self._uniform.solve_regularized(residual, ridge, tolerance, start)
        weights = self._weights.match(residual)
        xp = get_namespace(residual)
        unweighted = residual / xp.where(weights > 0, weights, xp.inf)
        solution = self.inner.solve_weighted(unweighted, weights**2, float(ridge), tolerance, start)
        return self._solve_iteratively(residual, float(ridge), tolerance, start) if solution is None else solution

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        return Scaled(self.inner, np.mean(self.weights**2) ** 0.5).build_preconditioner(ridge)

    def build_gram_preconditioner(self, ridge: float) -> LinearMap | None:
        is_used = self.weights > 0
        typical_weight = np.mean(self.weights[is_used] ** 2) ** 0.5
        preconditioner = Scaled(self.inner, typical_weight).build_gram_preconditioner(ridge)
        if preconditioner is None or is_used.all():
            return preconditioner
        mask = Constant(is_used.astype(np.float32))

        # A row of weight zero is decoupled from the others, and does not affect Aᴴ (A Aᴴ + ridge I)⁻¹ y.
        def precondition_used_rows(y: Array) -> Array:
            return mask.match(y) * preconditioner(mask.match(y) * y)

        return precondition_used_rows

    def to_array(self, dtype: Any = np.float64) -> Array:
        array = self.inner.to_array(dtype)
        return cast_like(self.weights[:, None], array) * array
