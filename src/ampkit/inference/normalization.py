"""Scaling an operator to columns of norm one, and removing a matrix's mean."""

from math import prod

import numpy as np
from scipy import sparse

from ampkit.backend.arrays import (
    compute_row_rms,
    create_probe_rng,
    draw_gaussian_noise,
    is_single_precision,
    square_magnitude,
)
from ampkit.backend.types import Array
from ampkit.operators.base import Decomposition, Operator, Scaled
from ampkit.operators.matrices import MAX_DECOMPOSED_SIDE, Matrix
from ampkit.operators.transforms import Mask
from ampkit.posterior.banded import get_banded
from ampkit.solvers.problem import Normalization

MAX_DENSIFIED_ENTRIES = 1 << 23  # Up to here any operator can be written out, and is then treated like its array.
# Past this side, a matrix below this density is solved sooner by conjugate gradients than it is decomposed.
_MAX_SPARSE_DECOMPOSED_SIDE = 600
_MAX_SPARSE_DENSITY = 0.02
_DENSITY_GROWTH_SIDE = 1000  # Past this side the density limit grows in proportion, as a decomposition's cost does.
_MIN_GAIN_DEVIATION = 0.08  # Columns whose norms differ by less are not worth the cost of a gain.
_MIN_PROBE_COUNT = 8  # For the mean column norm.
_MAX_PROBE_COUNT = 64  # For each column's.
_MEAN_PROBE_ENTRIES = 1 << 16  # This many random entries give the mean column norm to about 0.3%.


def normalize_operator(
    operator: Operator, dtype: np.dtype[np.inexact], *, allows_gain: bool, allows_centering: bool, is_reused: bool
) -> Normalization:
    """Normalize `operator`, which maps one field to itself. Raise `ValueError` if it is zero or not finite.

    Args:
        operator: The operator.
        dtype: The signal's.
        allows_gain: Whether each column may get its own scale, which needs a step that takes a precision per entry.
        allows_centering: Whether the measurements may be mixed to remove a mean.
        is_reused: Whether the user holds `operator`, so that a `Matrix` should cache the result.
    """
    if isinstance(operator, Matrix):
        options = allows_gain, allows_centering
        if is_reused:  # Caching makes a reference cycle, which would keep a temporary matrix in memory.
            return operator.get_cached(options, lambda: _normalize_matrix(operator, *options))
        return _normalize_matrix(operator, *options)
    if isinstance(operator, Mask) and allows_gain:
        return Normalization(operator, 1.0, np.abs(operator.apply_adjoint(np.ones((1, operator.shape[0])))[0]))
    scale = 1.0
    if not allows_gain and (power := operator.mean_column_power) is not None:
        powers = np.array(power, float)
    elif (svd := operator.decomposition()) is not None:
        scale = float(svd.singular.max()) or 1.0
        powers = np.array((svd.singular / scale) ** 2 @ svd.counts / operator.shape[1])
    elif (squared := operator.squared()) is not None:
        powers = squared.apply(np.ones((1, operator.shape[1]))).sum() / operator.shape[1]
    else:
        powers, scale = _probe_column_powers(operator, dtype, allows_gain)
    if not powers.max() > 0:
        raise ValueError("A must have a non-zero entry, but it maps everything to zero")
    if powers.ndim == 0:
        return Normalization(Scaled(operator, powers**-0.5 / scale), float(powers**0.5) * scale)
    norm, gain, factors = _equilibrate_columns(powers)
    return Normalization(Scaled(operator, factors / scale), norm * scale, gain)


def _probe_column_powers(operator: Operator, dtype: np.dtype[np.inexact], allows_gain: bool) -> tuple[Array, float]:
    """Return the squared column norms over scale², and that scale. Norms that do not clearly differ are averaged."""
    rng = create_probe_rng()
    total = np.zeros(operator.shape[1])
    scale = 0.0
    for count in range(1, _MAX_PROBE_COUNT + 1):
        response = operator.apply_adjoint(draw_gaussian_noise(rng, (1, operator.shape[0]), dtype))
        scale = scale or compute_row_rms(response).item() or 1.0
        total += square_magnitude(response[0] / scale)
        if allows_gain:  # Equal norms give a relative deviation of 0.5 by chance.
            is_mean_enough = count == _MIN_PROBE_COUNT and bool(total.std() <= 0.8 * total.mean())
        else:
            is_mean_enough = count == _MIN_PROBE_COUNT or count * min(operator.shape) >= _MEAN_PROBE_ENTRIES
        if is_mean_enough:
            return np.array(total.mean() / count), scale
    return total / count, scale


def _equilibrate_columns(column_powers: Array) -> tuple[float, Array, Array]:
    """Return the typical column norm, each column's gain, and the factors that give the columns norm one."""
    seen = column_powers > 1e-24 * column_powers.max()
    norm = float(column_powers[seen].mean()) ** 0.5
    gain = np.where(seen, np.sqrt(column_powers) / norm, 0)
    return norm, gain, np.divide(1, gain * norm, where=seen, out=np.zeros(len(gain)))


def _is_large_and_sparse(matrix: Matrix) -> bool:
    if min(matrix.shape) <= _MAX_SPARSE_DECOMPOSED_SIDE or 2 * (matrix.array[:1] != 0).sum() > matrix.shape[1]:
        return False
    density = _MAX_SPARSE_DENSITY * min(
        max(min(matrix.shape) / _DENSITY_GROWTH_SIDE, 1), MAX_DECOMPOSED_SIDE / _DENSITY_GROWTH_SIDE
    )
    return bool((matrix.array != 0).sum() < density * prod(matrix.shape))


def _rescale_extreme_entries(matrix: Matrix) -> tuple[Matrix, float]:
    """Return the matrix and 1, or a copy divided by its largest entry and that entry if its squares leave the range."""
    limit = float(np.finfo(np.float32 if is_single_precision(matrix.dtype) else np.float64).max) ** 0.5
    with np.errstate(all="ignore"):
        if 1 / limit < matrix.moments()[1].sum() < limit:
            return matrix, 1.0
    peak = float(abs(matrix.array).max())
    if not np.isfinite(peak):
        raise ValueError("A must be finite, got NaN or infinity")
    if peak == 0:
        raise ValueError("A must have a non-zero entry, but it is all zeros")
    return Matrix(matrix.array / peak), peak


def _normalize_matrix(matrix: Matrix, allows_gain: bool, allows_centering: bool) -> Normalization:
    if not matrix.is_sparse and _is_large_and_sparse(matrix):
        matrix = Matrix(sparse.csr_array(matrix.array))
    matrix, scale = _rescale_extreme_entries(matrix)
    row_count, column_count = matrix.shape
    sums, column_powers, _ = matrix.moments()
    # A mean shows as one large singular value, along the vector of ones. Scale that direction down to the rest.
    total = float(column_powers.sum())
    mean_power = float(square_magnitude(sums).sum()) / row_count
    mean_weight = 0.0
    typical_power = (total - mean_power) / max(row_count - 1, 1)
    chance = 4 / column_count**0.5 + (row_count / column_count) ** 0.5
    has_mean = row_count > 8 and mean_power > typical_power * (1 + chance) and typical_power > 1e-14 * total
    if has_mean and get_banded(matrix) is None:  # A band's mean is local, and removing it would fill the matrix.
        mean_weight = 1 - (typical_power / mean_power) ** 0.5
        removed = square_magnitude(sums) / row_count * mean_weight * (2 - mean_weight)
        column_powers = np.maximum(column_powers - removed, 0)
    is_small = prod(matrix.shape) <= MAX_DENSIFIED_ENTRIES
    can_densify = not matrix.is_sparse or (is_small and not _is_large_and_sparse(matrix))
    if is_centered := bool(mean_weight) and allows_centering and can_densify:
        centered = matrix.to_array(matrix.dtype) - mean_weight / row_count * sums
        matrix = Matrix(centered.astype(matrix.dtype, copy=False))
        column_powers = matrix.moments()[1]

    norm, gain, factors = _equilibrate_columns(column_powers)
    has_gain = allows_gain and np.abs(gain - 1).max() > _MIN_GAIN_DEVIATION
    if not has_gain:
        norm = float(column_powers.mean()) ** 0.5
    operator = _ScaledMatrix(matrix, factors if has_gain else np.array(1 / norm))
    return Normalization(operator, norm * scale, gain if has_gain else None, mean_weight, is_centered, matrix, gain**2)


class _ScaledMatrix(Scaled):
    """A matrix with scaled columns, which is written out only if it must be decomposed."""

    def __init__(self, matrix: Matrix, factors: Array) -> None:
        super().__init__(matrix, factors)
        self.matrix = matrix

    def _materialize(self) -> Matrix:
        return Matrix((self.matrix.array * self.factors).astype(self.matrix.dtype, copy=False))

    def decomposition(self) -> Decomposition | None:
        if self.matrix.is_sparse and _is_large_and_sparse(self.matrix):
            return None
        if self.factors.ndim == 0 or not self.matrix.can_decompose:
            return super().decomposition()
        return self.matrix.get_cached(("equilibrated", self.factors.tobytes()), self._materialize).decomposition()
