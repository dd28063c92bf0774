"""Standardisation of dense and sparse feature matrices, and the effective number of observations."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from ampkit.backend.types import Array

type Matrix = Array | sparse.csc_array

# A column whose standard deviation is below this fraction of its largest magnitude varies only by rounding error.
CONSTANT_TOLERANCE = 1e-14


@dataclass(frozen=True)
class Features:
    """The non-constant columns of a matrix, as `(X[:, indices] - shifts) / scales`.

    The columns have unit weighted variance (unit mean square without an intercept). A sparse column with zeros is
    not shifted, so the columns are not necessarily centred.
    """

    values: Matrix
    indices: Array
    shifts: Array
    scales: Array
    feature_count: int

    @classmethod
    def standardize(cls, X: Matrix, weights: Array, center: bool) -> Self:
        """Standardise a copy of `X`, shape (samples, features), with positive row `weights`."""
        if isinstance(X, np.ndarray):
            # Dividing by a power of two is exact, and prevents overflow and underflow in the squares.
            magnitudes = _round_to_power_of_two(np.abs(X).max(0))
            values: Matrix = X / magnitudes
            shifts = center * values[0]
            values -= shifts
            means = np.average(values, 0, weights)
            variances = np.average((values - means) ** 2, 0, weights)
        else:
            values = sparse.csc_array(X, copy=True)
            values.sum_duplicates()
            counts = np.diff(values.indptr)
            magnitudes = _round_to_power_of_two(abs(values).max(0).todense().ravel())
            values.data /= np.repeat(magnitudes, counts)
            shifts = np.zeros(X.shape[1])
            is_shifted = center & (counts == X.shape[0])
            shifts[is_shifted] = values.data[values.indptr[:-1][is_shifted]]
            values.data -= np.repeat(shifts, counts)
            means, variances = mean_variance_axis(values, 0, weights)
        stds = np.sqrt(np.maximum(variances, 0) if center else variances + means**2)
        indices = np.flatnonzero(stds > CONSTANT_TOLERANCE)
        shifts, scales = (shifts * magnitudes)[indices], (stds * magnitudes)[indices]
        return cls(scale_matrix(values[:, indices], 1 / stds[indices]), indices, shifts, scales, X.shape[1])

    def expand(self, values: Array) -> Array:
        """Insert zeros for the constant columns along the last axis of `values`."""
        expanded = np.zeros((*values.shape[:-1], self.feature_count))
        expanded[..., self.indices] = values
        return expanded


def _round_to_power_of_two(magnitudes: Array) -> Array:
    return np.asarray(np.ldexp(0.5, np.frexp(magnitudes)[1]))


def scale_matrix(X: Matrix, column_factors: Array) -> Matrix:
    """Return a copy of `X` with each column multiplied by its factor."""
    return X * column_factors if isinstance(X, np.ndarray) else sparse.csc_array(X @ sparse.diags_array(column_factors))


def count_observations(X: Matrix, y: Array, weights: Array) -> float:
    """Return the number of independent observations among the weighted rows of `X` and `y`.

    A row with weight 3 and three copies of it must give one fit. Counting either as three observations would imply
    zero noise wherever the features can interpolate the targets. So identical rows count once, unless their features
    also occur with another target: then the design has replicates, and equal targets are ties.
    """
    if isinstance(X, np.ndarray):
        hashes = [hash(row.tobytes()) for row in X]
    else:
        rows = X.tocsr()
        splits = rows.indptr[1:-1]
        parts = zip(np.split(rows.indices, splits), np.split(rows.data, splits), strict=True)
        hashes = [hash(indices.tobytes() + values.tobytes()) for indices, values in parts]
    patterns = np.unique(hashes, return_inverse=True)[1]
    distinct, labels = np.unique(np.column_stack([patterns, y]), axis=0, return_inverse=True)
    patterns = distinct[:, 0].astype(int)
    is_replicated = np.bincount(patterns)[patterns] > 1
    return float(np.where(is_replicated, np.maximum(np.bincount(labels, weights), 1), 1).sum())
