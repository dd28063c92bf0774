"""The weighted, centred design matrix A = diag(√weights) (X - centers), in the two forms that the sampler uses."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator
from sklearn.utils.extmath import safe_sparse_dot

from ampkit.backend.types import Array
from ampkit.sklearn.features import Matrix

# Eigenvalues of the Gram matrix below this fraction of the largest are rounding error.
RANK_TOLERANCE = 1e-13
# A sparse matrix is diagonalised, which makes the sampler mix faster, only if the dense factor has at most this many
# entries, or this multiple of the non-zero count.
MAX_FACTOR_SIZE = 2**18
MAX_FACTOR_RATIO = 8


class Design(ABC):
    """A matrix with the same least-squares problem as A. `matrix` is A itself, as an operator if X is sparse."""

    def __init__(self, X: Matrix, weights: Array, center: bool) -> None:
        self.weight_sum = float(weights.sum())
        self.root_weights = np.sqrt(weights)
        self.has_intercept = center
        self.centers = center * (weights @ X) / self.weight_sum

    def center_targets(self, y: Array) -> tuple[Array, float]:
        """Return the weighted, centred targets and their mean."""
        mean = self.has_intercept * float(self.root_weights**2 @ y) / self.weight_sum
        return self.root_weights * (y - mean), mean

    @abstractmethod
    def multiply(self, coefficients: Array) -> Array:
        """Return the product with `coefficients`, shape (features,) or (features, count)."""

    @abstractmethod
    def correlate(self, residual: Array) -> Array:
        """Return the product of the transpose with `residual`, shape (rows,) or (rows, count)."""


class SparseDesign(Design):
    """A = columns - outer(constant, means), where `constant` is the unit vector along √weights."""

    def __init__(self, X: Matrix, weights: Array, center: bool) -> None:
        super().__init__(X, weights, center)
        self.columns = sparse.csc_array(sparse.diags_array(self.root_weights) @ X)
        self.rows = self.columns.T
        self.constant = self.root_weights / self.weight_sum**0.5
        self.means = self.centers * self.weight_sum**0.5
        self.squared_norms = np.maximum(self.columns.power(2).sum(0) - self.means**2, 0)

    def multiply(self, coefficients: Array) -> Array:
        return np.asarray(self.columns @ coefficients - np.multiply.outer(self.constant, self.means @ coefficients))

    def correlate(self, residual: Array) -> Array:
        return np.asarray(self.rows @ residual - np.multiply.outer(self.means, self.constant @ residual))

    def compute_gram(self, indices: Array) -> Array:
        """Return AᵀA for the columns `indices`."""
        block, means = self.columns[:, indices], self.means[indices]
        return np.asarray(safe_sparse_dot(block.T, block, dense_output=True) - np.outer(means, means))

    @property
    def matrix(self) -> LinearOperator:
        multiply, correlate = self.multiply, self.correlate
        return LinearOperator(self.columns.shape, multiply, correlate, multiply, float, correlate)


class SpectralDesign(Design):
    """UᵀA, where U holds the left singular vectors of A. Its rows are orthogonal, with squared norms `eigenvalues`.

    `columns`, shape (features, rank), is its transpose.
    """

    def __init__(self, X: Matrix, weights: Array, center: bool) -> None:
        super().__init__(X, weights, center)
        row_count, feature_count = X.shape
        is_tall = row_count > feature_count
        self.matrix: Array | LinearOperator
        if isinstance(X, np.ndarray):
            self.matrix = matrix = (X - self.centers) * self.root_weights[:, None]
            gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
        else:
            design = SparseDesign(X, weights, center)
            self.matrix = design.matrix
            if is_tall:
                gram = design.compute_gram(np.arange(feature_count))
            else:
                # (S - c mᵀ)(S - c mᵀ)ᵀ = SSᵀ - v cᵀ - c vᵀ, with v = S m - c |m|² / 2.
                correction = design.columns @ design.means - design.constant * (design.means @ design.means) / 2
                cross = np.outer(correction, design.constant)
                gram = safe_sparse_dot(design.columns, design.rows, dense_output=True) - cross - cross.T
        eigenvalues, vectors = linalg.eigh(gram, driver="evd", overwrite_a=True, check_finite=False)
        is_kept = eigenvalues > RANK_TOLERANCE * eigenvalues.max(initial=0)
        self.eigenvalues, vectors = eigenvalues[is_kept], vectors[:, is_kept]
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

    def draw_deviation(self, variances: Array | float, null_variance: float, rng: np.random.Generator) -> Array:
        """Draw coefficients minus their posterior mean, under a Gaussian prior and noise of unit variance.

        The prior has `variances` along the right singular vectors, and `null_variance` in the null space. The draw
        does not depend on the signs of the vectors.
        """
        noise = rng.standard_normal(len(self.columns))
        changes = np.sqrt(variances / (1 + variances * self.eigenvalues)) - null_variance**0.5
        return np.asarray(
            null_variance**0.5 * noise + self.correlate(changes / self.eigenvalues * self.multiply(noise))
        )


def build_design(X: Matrix, weights: Array, center: bool) -> SpectralDesign | SparseDesign:
    """Return the spectral form, unless it would need much more memory than a sparse `X`."""
    if isinstance(X, np.ndarray) or min(X.shape) * X.shape[1] <= max(MAX_FACTOR_SIZE, MAX_FACTOR_RATIO * X.nnz):
        return SpectralDesign(X, weights, center)
    return SparseDesign(X, weights, center)
