"""The design matrix A: diag(√weights) X, with the intercept and the covariates projected out."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, lsqr
from sklearn.utils.extmath import safe_sparse_dot

from ampkit.backend.types import Array
from ampkit.sklearn.column_kernels import correlate_columns, multiply_columns
from ampkit.sklearn.compact import CompactMatrix, split_into_blocks
from ampkit.sklearn.features import Matrix, is_decomposable

# Eigenvalues of the Gram matrix below this fraction of the largest are rounding error.
RANK_TOLERANCE = 1e-13
# A sparse matrix is diagonalised, which makes the sampler mix faster, only if the dense factor has at most this many
# entries, or this multiple of the non-zero count.
MAX_FACTOR_SIZE = 2**18
MAX_FACTOR_RATIO = 8


class Design(ABC):
    """A matrix with the same least-squares problem as A = diag(√weights) X - `basis` @ `loadings`.T.

    The orthonormal columns of `basis` span the weighted intercept and covariates. `covariate_map` converts
    coordinates in it to the coefficients of the centred covariates. `centers` has the covariates' last.
    """

    dtype: type = np.float64

    def __init__(self, X: Matrix | CompactMatrix, weights: Array, center: bool, covariates: Array | None) -> None:
        if covariates is None:
            covariates = np.empty((len(weights), 0))
        self.feature_count = X.shape[1]
        self.root_weights = np.sqrt(weights)
        if isinstance(X, CompactMatrix):
            # The projection is exact only for the weights that the kernels apply.
            self.root_weights = self.root_weights.astype(np.float32).astype(float)
            weights = self.root_weights**2
        self.weight_sum = float(weights.sum())
        self.has_intercept = center
        covariate_centers = center * (weights @ covariates) / self.weight_sum
        centered = self.root_weights[:, None] * (covariates - covariate_centers)
        left_vectors, singular_values, right_vectors = np.linalg.svd(centered, full_matrices=False)
        is_kept = singular_values**2 > RANK_TOLERANCE * self.weight_sum
        constant = center * self.root_weights / self.weight_sum**0.5
        self.basis = np.column_stack([constant, left_vectors[:, is_kept]])
        self.fixed_count = int(center + is_kept.sum())
        self.covariate_map = np.zeros((covariates.shape[1], self.basis.shape[1]))
        self.covariate_map[:, 1:] = right_vectors[is_kept].T / singular_values[is_kept]
        self.loadings = np.ascontiguousarray(((self.basis.T * self.root_weights) @ X).T)
        self.centers = np.r_[self.loadings[:, 0] / self.weight_sum**0.5, covariate_centers]

    def center_targets(self, y: Array) -> tuple[Array, float, Array]:
        """Return the weighted targets without their part in `basis`, their mean, and that part's coordinates."""
        mean = self.has_intercept * float(self.root_weights**2 @ y) / self.weight_sum
        centered = self.root_weights * (y - mean)
        coordinates = centered @ self.basis
        return centered - self.basis @ coordinates, mean, coordinates

    @abstractmethod
    def multiply(self, coefficients: Array) -> Array:
        """Return the product with `coefficients`, shape (features,)."""

    @abstractmethod
    def correlate(self, residual: Array) -> Array:
        """Return the product of the transpose with `residual`, shape (rows,)."""

    @abstractmethod
    def solve_least_squares(self, targets: Array) -> tuple[float, int]:
        """Return the squared norm of the least-squares residual of centred `targets`, and the rank of A."""


class MatrixFreeDesign(Design):
    """Applies A column by column. `columns` is diag(√weights) X, and `arrays` is its form for `column_kernels`."""

    columns: Any
    arrays: tuple[Array, ...]

    def multiply(self, coefficients: Array) -> Array:
        product: Array = np.zeros(len(self.basis), self.dtype)
        multiply_columns(self.arrays, coefficients, product)
        return product - self.basis @ (coefficients @ self.loadings)

    def correlate(self, residual: Array) -> Array:
        return self.correlate_subset(residual, np.arange(self.feature_count))

    def correlate_subset(self, residual: Array, indices: Array) -> Array:
        """Return the entries `indices` of `correlate(residual)`."""
        correlations = np.empty(len(indices))
        correlate_columns(self.arrays, indices, residual.astype(self.dtype), correlations)
        return correlations - self.loadings[indices] @ (residual @ self.basis)

    def solve_least_squares(self, targets: Array) -> tuple[float, int]:
        if self.feature_count >= len(targets):
            return 0.0, len(targets)
        operator = LinearOperator(self.columns.shape, self.multiply, self.correlate, dtype=float)
        return lsqr(operator, targets, atol=1e-3)[3] ** 2, self.feature_count

    @cached_property
    def squared_norms(self) -> Array:
        """The squared norm of each column of A."""
        return np.maximum(self._sum_column_squares() - (self.loadings**2).sum(1), 0)

    def build_operator(self) -> LinearOperator:
        """Return A as an operator for vectors and matrices, in float64."""

        def multiply(coefficients: Array) -> Array:
            return self.columns @ coefficients - self.basis @ (self.loadings.T @ coefficients)

        def correlate(residual: Array) -> Array:
            return (residual.T @ self.columns).T - self.loadings @ (self.basis.T @ residual)

        return LinearOperator(self.columns.shape, multiply, correlate, multiply, float, correlate)

    def compute_gram(self, indices: Array) -> Array:
        """Return AᵀA for the columns `indices`."""
        loadings = self.loadings[indices]
        return self._multiply_column_pairs(indices) - loadings @ loadings.T

    def compute_row_gram(self) -> Array:
        """Return AAᵀ."""
        gram = self._multiply_row_pairs()
        gram -= self.basis @ (self.basis.T @ gram)
        return gram - (gram @ self.basis) @ self.basis.T

    @abstractmethod
    def _sum_column_squares(self) -> Array:
        """Return the squared norm of each of the `columns`."""

    @abstractmethod
    def _multiply_column_pairs(self, indices: Array) -> Array:
        """Return the inner products between the `columns` with these `indices`."""

    @abstractmethod
    def _multiply_row_pairs(self) -> Array:
        """Return the inner products between the rows of `columns`."""


class SparseDesign(MatrixFreeDesign):
    def __init__(self, X: Matrix, weights: Array, center: bool, covariates: Array | None = None) -> None:
        super().__init__(X, weights, center, covariates)
        self.columns = sparse.csc_array(sparse.diags_array(self.root_weights) @ X)
        self.arrays = (self.columns.data, self.columns.indices, self.columns.indptr)

    def _sum_column_squares(self) -> Array:
        return self.columns.power(2).sum(0)

    def _multiply_column_pairs(self, indices: Array) -> Array:
        block = self.columns[:, indices]
        return safe_sparse_dot(block.T, block, dense_output=True)

    def _multiply_row_pairs(self) -> Array:
        return safe_sparse_dot(self.columns, self.columns.T, dense_output=True)


class CompactDesign(MatrixFreeDesign):
    dtype = np.float32

    def __init__(self, X: CompactMatrix, weights: Array, center: bool, covariates: Array | None = None) -> None:
        super().__init__(X, weights, center, covariates)
        self.columns = X.scale_rows(self.root_weights)
        self.arrays = (X.codes, X.offsets, X.factors, self.columns.row_factors)

    def _sum_column_squares(self) -> Array:
        sums = np.empty(self.feature_count)
        for columns in split_into_blocks(self.feature_count, len(self.basis)):
            block = self.columns.decode(slice(None), columns, np.float32)
            sums[columns] = np.vecdot(block.T, block.T)
        return sums

    def _multiply_column_pairs(self, indices: Array) -> Array:
        gram = np.zeros((len(indices), len(indices)))
        for rows in split_into_blocks(len(self.basis), len(indices), min_item_count=len(indices)):
            block = self.columns.decode(rows, indices)
            gram += block.T @ block
        return gram

    def _multiply_row_pairs(self) -> Array:
        row_count = len(self.basis)
        gram = np.zeros((row_count, row_count))
        for columns in split_into_blocks(self.feature_count, row_count, min_item_count=row_count):
            block = self.columns.decode(slice(None), columns)
            gram += block @ block.T
        return gram


class SpectralDesign(Design):
    """UᵀA, where U holds the left singular vectors of A. Its rows are orthogonal, with squared norms `eigenvalues`.

    `columns`, shape (features, rank), is its transpose. `matrix` is A itself, as an operator unless X is an array.
    """

    def __init__(
        self, X: Matrix | CompactMatrix, weights: Array, center: bool, covariates: Array | None = None
    ) -> None:
        super().__init__(X, weights, center, covariates)
        is_tall = X.shape[0] > X.shape[1]
        self.matrix: Array | LinearOperator
        if isinstance(X, np.ndarray):
            matrix = X * self.root_weights[:, None]
            matrix -= self.basis @ self.loadings.T
            self.matrix = matrix
            gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
        else:
            design = _build_matrix_free_design(X, weights, center, covariates)
            self.matrix = design.build_operator()
            gram = design.compute_gram(np.arange(X.shape[1])) if is_tall else design.compute_row_gram()
        eigenvalues, vectors = linalg.eigh(gram, driver="evd", overwrite_a=True, check_finite=False)
        # The covariates may span every column, and then the largest eigenvalue is rounding error too.
        is_kept = eigenvalues > RANK_TOLERANCE * eigenvalues.max(initial=np.max(self.loadings[:, 1:] ** 2, initial=0))
        self.eigenvalues = eigenvalues[is_kept]
        vectors = vectors[:, is_kept]
        self._left_vectors = None if is_tall else vectors
        self.columns = np.ascontiguousarray(vectors * self.eigenvalues**0.5 if is_tall else self.matrix.T @ vectors)

    def project(self, targets: Array) -> tuple[Array, float]:
        """Return Uᵀ targets, and the squared norm of the part of `targets` outside the range of A."""
        if self._left_vectors is None:
            projection = self.multiply(self.matrix.T @ targets) / self.eigenvalues
            fitted = self.matrix @ self.correlate(projection / self.eigenvalues)
        else:
            projection = targets @ self._left_vectors
            fitted = self._left_vectors @ projection
        return projection, float(np.sum((targets - fitted) ** 2))

    def multiply(self, coefficients: Array) -> Array:
        return np.asarray(self.columns.T @ coefficients)

    def correlate(self, residual: Array) -> Array:
        return np.asarray(self.columns @ residual)

    def solve_least_squares(self, targets: Array) -> tuple[float, int]:
        return self.project(targets)[1], len(self.eigenvalues)

    def draw_deviation(self, variances: Array | float, null_variance: float, rng: np.random.Generator) -> Array:
        """Draw coefficients minus their posterior mean, under a Gaussian prior and noise of unit variance.

        The prior has `variances` along the right singular vectors, and `null_variance` in the null space. The draw
        does not depend on the signs of the vectors.
        """
        noise = rng.standard_normal(len(self.columns))
        changes = np.sqrt(variances / (1 + variances * self.eigenvalues)) - null_variance**0.5
        return null_variance**0.5 * noise + self.correlate(changes / self.eigenvalues * self.multiply(noise))


def build_design(
    X: Matrix | CompactMatrix, weights: Array, center: bool, covariates: Array | None = None
) -> SpectralDesign | MatrixFreeDesign:
    """Return the spectral form, unless it would take too long or need much more memory than a sparse `X`."""
    if isinstance(X, np.ndarray):
        is_spectral = True
    elif isinstance(X, CompactMatrix):
        is_spectral = is_decomposable(*X.shape)
    else:
        is_spectral = min(X.shape) * X.shape[1] <= max(MAX_FACTOR_SIZE, MAX_FACTOR_RATIO * X.nnz)
    build = SpectralDesign if is_spectral else _build_matrix_free_design
    return build(X, weights, center, covariates)


def _build_matrix_free_design(
    X: Matrix | CompactMatrix, weights: Array, center: bool, covariates: Array | None
) -> MatrixFreeDesign:
    if isinstance(X, CompactMatrix):
        return CompactDesign(X, weights, center, covariates)
    return SparseDesign(X, weights, center, covariates)
