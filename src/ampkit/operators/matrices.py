"""The operator for a dense or sparse matrix."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ampkit.backend import checks
from ampkit.backend.arrays import (
    as_complex,
    cast_like,
    get_float_dtype,
    is_complex_array,
    is_single_precision,
    square_magnitude,
)
from ampkit.backend.devices import Constant, get_namespace, is_numpy, to_numpy
from ampkit.backend.types import Array
from ampkit.operators import dense_kernels, integer_kernels
from ampkit.operators.base import Composition, Decomposition, Operator

# A decomposition starts only below both limits, where it needs at most about 2.5 GB.
MAX_DECOMPOSED_SIDE = 5000
MAX_DECOMPOSED_ENTRY_COUNT = 1 << 26
_MAX_DIRECT_SOLVE_SIDE = 1024  # Past this, a decomposition costs more than a recovery's conjugate gradients.
_MIN_FUSED_ENTRY_COUNT = 1 << 20  # Below this, two BLAS products are faster than one fused pass.
_MAX_FUSED_BATCH_SIZE = 3  # For more signals, BLAS reuses each row that it reads.
_QUANTIZATION_RANGE = 4.2  # In standard deviations of a row. Wider clips less and rounds more coarsely.
_MAX_QUANTIZATION_ERROR = 5e-4  # Of the squared norm. Heavy-tailed entries exceed it, and are not quantised.
_MAX_COLUMN_POWER_RATIO = 4  # Past this, the quantisation error dominates the weak columns.
_MIN_GRAM_EIGENVALUE = 1e-9  # Relative to the largest. Below it, the Gram matrix has lost too many digits.
_MIN_SKETCHED_BYTE_COUNT = 1 << 24  # A smaller matrix stays in the cache as it is.
_MAX_SPARSE_BLOCK_ENTRIES = 1 << 26  # Products that a device holds at once: memory against kernel launches.


class Matrix(Operator):
    """A dense or sparse matrix that caches its analysis and decomposition, so that later calls reuse them.

    Args:
        array: An `(M, N)` array or SciPy sparse matrix. A dense one is not copied: leave it unchanged while this
            object is in use.

    Raises:
        ValueError: If `array` is empty or not 2-D.
    """

    def __init__(self, array: Any) -> None:
        if sparse.issparse(array := to_numpy(array)):
            # Copied first, because SciPy sorts and merges a matrix's entries in place, even to convert its dtype.
            dtype = get_float_dtype(is_single_precision(array.dtype), array.dtype.kind == "c")
            array = sparse.csr_array(array.copy()).astype(dtype, copy=False)
            array.sum_duplicates()
        else:
            array = checks.check_array("A", array, finite=False)  # `check_entries` finds NaN without an extra pass.
        if array.ndim != 2 or 0 in array.shape:
            raise ValueError(f"A must be a non-empty (M, N) matrix, got shape {array.shape}")
        self.is_sparse = sparse.issparse(array)
        if not (self.is_sparse or array.flags.forc):
            array = np.ascontiguousarray(array)
        super().__init__(array.shape[1], array.shape[0])
        self.array = array
        self.dtype = array.dtype
        self.is_complex = array.dtype.kind == "c"
        self._cache: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        return Matrix, (self.array,)

    def get_cached[T](self, key: Any, compute: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `compute` the first time."""
        with self._lock:
            if key not in self._cache:
                self._cache[key] = compute()
            value: T = self._cache[key]
            return value

    def _multiply(self, values: Array, transposed: bool) -> Array:
        xp = get_namespace(values)
        count = values.shape[0]
        if is_complex_array(values) and not self.is_complex:
            parts = self._multiply(xp.concat([xp.real(values), xp.imag(values)]), transposed)
            return as_complex(xp.stack([parts[:count, :], parts[count:, :]], axis=-1))[..., 0]
        if xp is not np and self.is_sparse:
            key = ("device", transposed)
            array = self.array.T if transposed else self.array
            return self.get_cached(key, lambda: _SparseProduct(sparse.csr_array(array))).multiply(values)
        if xp is not np:
            copy = self.get_cached("device", lambda: Constant(self.array)).match(values)
            return xp.matmul(values, copy if transposed else copy.T)
        dtype = get_float_dtype(is_single_precision(values.dtype), self.is_complex)
        matrix = self.array if dtype == self.dtype else self.get_cached(dtype, lambda: self.array.astype(dtype))
        matrix = matrix.T if transposed else matrix
        if self.is_sparse or 1 < len(values) < 32:  # BLAS is faster with a thin factor on the right.
            return np.ascontiguousarray((matrix @ values.T).T)
        return np.asarray(values @ matrix.T)

    def apply(self, x: Array) -> Array:
        return self._multiply(x, False)

    def apply_adjoint(self, y: Array) -> Array:
        xp = get_namespace(y)
        return xp.conj(self._multiply(xp.conj(y), True)) if self.is_complex else self._multiply(y, True)

    def _has_dense_kernels(self, x: Array) -> bool:
        if not is_numpy(x) or self.is_sparse or self.is_complex:
            return False
        return self.array.flags.c_contiguous and x.dtype == self.dtype and self.array.size >= _MIN_FUSED_ENTRY_COUNT

    def residual_and_adjoint(self, x: Array, y: Array) -> tuple[Array, Array]:
        if x.shape[0] > _MAX_FUSED_BATCH_SIZE or not self._has_dense_kernels(x):
            return super().residual_and_adjoint(x, y)
        return dense_kernels.compute_residual_and_adjoint(self.array, np.ones(self.shape[0]), x, y)

    def sketch(self, x: Array) -> Operator | None:
        is_large = self._has_dense_kernels(x) and self.array.nbytes >= _MIN_SKETCHED_BYTE_COUNT
        is_worthwhile = is_large and (len(x) <= _MAX_FUSED_BATCH_SIZE or _has_integer_products(self.shape))
        return self.get_cached("bytes", self._quantize) if is_worthwhile else None

    def _quantize(self) -> Operator | None:
        _, column_powers, row_powers = self.moments()
        if column_powers.max() > _MAX_COLUMN_POWER_RATIO * column_powers.min() or row_powers.min() == 0:
            return None
        scales = np.sqrt(row_powers / self.shape[1]) * _QUANTIZATION_RANGE / 127
        codes, error = dense_kernels.quantize_rows(self.array, scales)
        rounding = error / row_powers.sum()
        return _QuantizedMatrix(codes, scales, rounding) if rounding < _MAX_QUANTIZATION_ERROR else None

    def for_signal(self, is_complex: bool) -> Operator:
        if is_complex or not self.is_complex:
            return self
        return self.get_cached("interleaved", self._interleave)

    def _interleave(self) -> Matrix:
        stack = sparse.vstack if self.is_sparse else np.vstack
        return Matrix(stack([self.array.real, self.array.imag])[np.arange(2 * self.shape[0]).reshape(2, -1).T.ravel()])

    def squared(self) -> Operator:
        return self.get_cached("squared", lambda: Matrix(abs(self.array) ** 2))

    def to_array(self, dtype: Any = np.float64) -> Array:
        dense: Array = self.array.toarray() if self.is_sparse else self.array
        return dense.astype(get_float_dtype(is_single_precision(dtype), self.is_complex), copy=False)

    @property
    def can_decompose(self) -> bool:
        """Whether a decomposition fits in the memory limit."""
        entries = self.shape[0] * self.shape[1] * (1 + self.is_complex)
        return min(self.shape) <= MAX_DECOMPOSED_SIDE and entries <= MAX_DECOMPOSED_ENTRY_COUNT

    def decomposition(self) -> Decomposition | None:
        return self.get_cached("decomposition", self._decompose) if self.can_decompose else None

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        if "decomposition" in self._cache or min(self.shape) <= _MAX_DIRECT_SOLVE_SIDE:
            return super().solve_regularized(residual, ridge, tolerance, start)
        return self._solve_iteratively(residual, float(ridge), tolerance, start)

    def _decompose(self) -> Decomposition:
        matrix = self.to_array()
        is_wide = self.shape[0] <= self.shape[1]
        # The Gram matrix is several times faster than an SVD, but it squares the condition number.
        powers, vectors = np.linalg.eigh(matrix @ matrix.conj().T if is_wide else matrix.conj().T @ matrix)
        if powers[0] > _MIN_GRAM_EIGENVALUE * powers[-1]:
            singular = np.sqrt(powers)
            left = vectors if is_wide else matrix @ vectors / singular
            right = (left / singular).conj().T @ matrix if is_wide else vectors.conj().T
        else:
            left, singular, right = np.linalg.svd(matrix, full_matrices=False)
            is_significant = singular > singular[0] * (1e-6 if is_single_precision(self.dtype) else 1e-10)
            left = left[:, is_significant]
            singular = singular[is_significant]
            right = right[is_significant]
        rotation = Matrix(left)
        rows: Operator = Matrix(right)
        if self.is_sparse and is_wide and 20 * self.array.nnz < matrix.size and singular.min() > 1e-2 * singular.max():
            rows = Composition(Matrix((left / singular).conj().T), self)  # Cheaper than the dense rows.
        return Decomposition(rows, singular, np.ones(len(singular), int), rotation.apply_adjoint)

    def check_entries(self) -> None:
        """Raise `ValueError` unless the entries are finite, not all zero, and in a range that can be squared."""
        total = self.moments()[1].sum()
        if not np.isfinite(total):
            raise ValueError("A must be finite, got NaN, infinity or entries too large to square")
        limits = np.finfo(self.dtype)
        if total < float(limits.tiny / limits.eps) * self.array.size or total == 0:
            if not (largest := abs(self.array).max()):
                raise ValueError("A must have a non-zero entry, but it is all zeros")
            raise ValueError(f"A has entries too small to square in {self.dtype}, at most {largest:g}: rescale A and y")

    def moments(self) -> tuple[Array, Array, Array]:
        """Column sums, then the sums of |A|² down the columns and along the rows."""
        return self.get_cached("moments", self._compute_moments)

    def _compute_moments(self) -> tuple[Array, Array, Array]:
        if self.is_sparse or self.is_complex:
            power = self.squared().array if self.is_sparse else square_magnitude(self.array)  # type: ignore[attr-defined]
            return self.array.sum(0), power.sum(0).astype(float), power.sum(1).astype(float)
        is_row_major = self.array.flags.c_contiguous
        column_moments, row_moments = dense_kernels.compute_moments(self.array if is_row_major else self.array.T)
        if not is_row_major:
            column_moments, row_moments = row_moments, column_moments
        return column_moments[0], column_moments[1], row_moments[1]


class _SparseProduct:
    """A CSR matrix on a device. The array API has no sparse type, so each row's sum is a difference of running sums."""

    def __init__(self, matrix: Any) -> None:
        self.data, self.columns, self.bounds = map(
            Constant, (matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64))
        )
        self.block_size = max(1, _MAX_SPARSE_BLOCK_ENTRIES // max(matrix.nnz, 1))

    def multiply(self, values: Array) -> Array:
        """Return `values @ matrix.T`."""
        xp = get_namespace(values)
        blocks = []
        data, columns, bounds = (constant.match(values) for constant in (self.data, self.columns, self.bounds))
        for start in range(0, values.shape[0], self.block_size):
            terms = xp.take(values[start : min(start + self.block_size, values.shape[0]), :], columns, axis=1) * data
            sums = xp.cumulative_sum(terms, axis=1, dtype=xp.result_type(terms, xp.float64), include_initial=True)
            blocks.append(xp.astype(xp.diff(xp.take(sums, bounds, axis=1), axis=1), terms.dtype))
        return xp.concat(blocks)


def _has_integer_products(shape: tuple[int, int]) -> bool:
    return integer_kernels.outpaces_blas() and max(shape) <= integer_kernels.MAX_LENGTH


class _QuantizedMatrix(Operator):
    """A matrix quantised to int8. A few signals need less memory bandwidth, and a batch uses integer arithmetic."""

    def __init__(self, codes: Array, scales: Array, rounding: float) -> None:
        super().__init__(codes.shape[1], len(codes))
        self.codes = codes
        self.scales = scales
        self.rounding = rounding

    @cached_property
    def _transposed_codes(self) -> Array:
        return integer_kernels.transpose_codes(self.codes)

    def residual_and_adjoint(self, x: Array, y: Array) -> tuple[Array, Array]:
        if len(x) <= _MAX_FUSED_BATCH_SIZE or not _has_integer_products(self.shape):
            return dense_kernels.compute_residual_and_adjoint(self.codes, self.scales, x, y)
        scales = cast_like(self.scales, x)
        residual = y.astype(x.dtype)
        if (is_nonzero := x.any(1)).any():
            residual[is_nonzero] -= integer_kernels.multiply_codes(self.codes, x[is_nonzero]) * scales
        return residual, integer_kernels.multiply_codes(self._transposed_codes, residual * scales)

    def apply(self, x: Array) -> Array:
        return -self.residual_and_adjoint(x, np.zeros((len(x), self.shape[0]), x.dtype))[0]

    def apply_adjoint(self, y: Array) -> Array:
        return self.residual_and_adjoint(np.zeros((len(y), self.shape[1]), y.dtype), y)[1]
