"""A CT scanner as an operator: a projector, and a detector whose response is refitted between a solver's passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ampkit.backend.types import Array
from ampkit.imaging.redundancy import estimate_projector_error, measure_noise_var
from ampkit.imaging.sinograms import PreparedSlice, fill_invalid, has_negative_values
from ampkit.imaging.stripes import Stripes, refit_stripes
from ampkit.operators import Mask, Operator
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.parameters import SensorFit
from ampkit.operators.projector import Projector

# Up to this share, invalid measurements are replaced by their prediction, so that AᵀA stays one convolution.
_MAX_IMPUTED_SHARE = 0.02


class Scanner(Operator):
    """Maps an image or a volume to `measurements`: the line integrals after the first correction for stripes.

    Args:
        projector: The geometry.
        rows: Each detector row's data.
    """

    is_randomised = False

    def __init__(self, projector: Projector, rows: Sequence[PreparedSlice]) -> None:
        self.projector = projector
        self._stripes = [row.stripes for row in rows]
        self._is_valid = np.stack([row.is_valid for row in rows])
        invalid_share = 1 - self._is_valid.mean()
        self.selection: Array | slice = slice(None)  # Of the projector's flat measurements.
        self._inner: Operator = projector
        if invalid_share > _MAX_IMPUTED_SHARE * projector.is_convolution:
            self.selection = self._is_valid.ravel()
            self._inner = Mask(projector.shape[0], self.selection) @ projector
        views = np.stack([row.views for row in rows])
        self.measurements = views.ravel()[self.selection]
        self._lower_bound = None if has_negative_values(views) else 0.0
        self._support = None
        if projector.support is not None:
            self._support = np.broadcast_to(projector.support, projector.signal_shape).ravel()
        self._max_noise_var = np.inf
        if invalid_share <= _MAX_IMPUTED_SHARE:  # Interpolated measurements have too little noise.
            noise_var = measure_noise_var(views, projector.angles, projector.radius, projector.geometry)
            self._max_noise_var = noise_var + estimate_projector_error(views)
        super().__init__(projector.signal_shape, len(self.measurements))

    @property
    def mean_column_power(self) -> float | None:
        return self._inner.mean_column_power

    def apply(self, x: Array) -> Array:
        return self._inner.apply(x)

    def apply_adjoint(self, y: Array) -> Array:
        return self._inner.apply_adjoint(y)

    def apply_normal(self, x: Array) -> Array:
        return self._inner.apply_normal(x)

    def build_preconditioner(self, ridge: float) -> LinearMap:
        return self.projector.build_preconditioner(ridge)

    def fit_parameters(self, y: Array, estimate: Array | None) -> SensorFit:
        """Refit each element's offset and gain to the residual, and predict the invalid measurements again."""
        stripes = self._stripes
        if estimate is not None and (any(row.prior_variance.any() for row in stripes) or not self._is_valid.all()):
            predicted = self.projector.apply(estimate).reshape(self._is_valid.shape)
            views = predicted.astype(y.dtype, order="C")
            views.reshape(-1)[self.selection] = y[0]
            stripes = list(map(self._refit_row, stripes, views, predicted, self._is_valid, strict=True))
            y = views.reshape(1, -1)[:, self.selection]
        learned = self.describe_stripes(stripes)
        return SensorFit(
            self,
            y,
            lower_bound=self._lower_bound,
            learned=learned,
            support=self._support,
            max_noise_var=self._max_noise_var,
        )

    def _refit_row(self, initial: Stripes, views: Array, predicted: Array, is_valid: Array) -> Stripes:
        """Replace the `initial` correction of `views` by a refitted one, in place."""

        def impute(values: Array) -> Array:
            # The neighbours' residual is added, or an early pass's smooth error would stay in the gap as a ring.
            return predicted + fill_invalid(values - predicted, is_valid) if is_valid.any() else predicted

        imputed = impute(views)
        readings = np.where(initial.is_dead, imputed, imputed * initial.gains + initial.offsets)
        stripes = refit_stripes(initial, readings, predicted, self.projector.angles)
        views[:] = impute(stripes.correct(readings))
        return stripes

    def describe_stripes(self, stripes: Sequence[Stripes] | None = None) -> dict[str, Any]:
        """Entries for `Result.learned`, by default from the first fit."""
        return describe_stripes(stripes or self._stripes, self.projector.output_shape[:-2])


def describe_stripes(stripes: Sequence[Stripes], row_shape: tuple[int, ...]) -> dict[str, Any]:
    """Entries for `Result.learned`, for detector rows of `row_shape`."""
    return {
        "stripe_offsets": np.reshape([row.offsets for row in stripes], (*row_shape, -1)),
        "stripe_gains": np.reshape([row.gains for row in stripes], (*row_shape, -1)),
        "dead_element_count": sum(int(row.is_dead.sum()) for row in stripes),
    }
