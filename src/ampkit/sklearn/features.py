"""Standardisation of feature matrices, with missing values and covariates."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from ampkit.backend.types import Array
from ampkit.sklearn.compact import CompactMatrix, split_into_blocks

type Matrix = Array | sparse.csc_array

# A column whose standard deviation is below this fraction of its largest magnitude varies only by rounding error.
CONSTANT_TOLERANCE = 1e-14
# A dense matrix with at most this many entries is always converted to float64.
MAX_EXPANDED_SIZE = 2**22
# The multiplications that the eigendecomposition of a design may cost, unless the design is very tall.
MAX_DECOMPOSITION_COST = 2**32
# The steps between a column's extremes in uint8 codes. It has many divisors, so equally spaced levels are exact.
CODE_STEP_COUNT = 240


class Columns(NamedTuple):
    """The non-constant columns of a matrix, as `values = (X[:, indices] - shifts) / scales`.

    They have unit weighted variance (unit mean square without an intercept), and are not necessarily centred.
    `means` and `stds` are in the units of X.
    """

    values: Matrix | CompactMatrix
    indices: Array
    shifts: Array
    scales: Array
    means: Array
    stds: Array


@dataclass(frozen=True)
class Features:
    """A standardised matrix: `values` has the columns whose coefficients are shrunk, and `covariates` the others.

    The remaining arrays are as in `Columns`. They, and all coefficient vectors, have the covariates last.
    """

    values: Matrix | CompactMatrix
    covariates: Array
    indices: Array
    shifts: Array
    scales: Array
    means: Array
    stds: Array
    feature_count: int
    has_intercept: bool

    @classmethod
    def standardize(cls, X: Matrix, weights: Array, center: bool, is_covariate: Array, missing_value: float) -> Self:
        """Standardise a copy of `X`, shape (samples, features), with positive row `weights`."""
        covariate_indices = np.flatnonzero(is_covariate)
        covariates = standardize_columns(extract_columns(X, covariate_indices), weights, center, missing_value)
        covariates = covariates._replace(indices=covariate_indices[covariates.indices])
        if _requires_compact_storage(X):
            shrunk = _encode_columns(X, weights, center, missing_value, is_covariate)
        else:
            shrunk_indices = np.flatnonzero(~is_covariate)
            shrunk = standardize_columns(X[:, shrunk_indices], weights, center, missing_value)
            shrunk = shrunk._replace(indices=shrunk_indices[shrunk.indices])
        indices, shifts, scales, means, stds = map(np.concatenate, zip(shrunk[1:], covariates[1:], strict=True))
        covariate_values = np.asarray(covariates.values)
        return cls(shrunk.values, covariate_values, indices, shifts, scales, means, stds, X.shape[1], center)

    @property
    def dtype(self) -> type:
        """The precision of `values`."""
        return np.float32 if isinstance(self.values, CompactMatrix) else np.float64

    def multiply(self, coefficients: Array) -> Array:
        """Return the product with `coefficients`, shape (columns,) or (columns, count)."""
        shrunk, free = np.split(coefficients, [self.values.shape[1]])
        return self.values @ shrunk + self.covariates @ free

    def expand(self, values: Array) -> Array:
        """Restore the columns' original order along the last axis of `values`, with zeros for the constant ones."""
        expanded = np.zeros((*values.shape[:-1], self.feature_count))
        expanded[..., self.indices] = values
        return expanded


def is_decomposable(row_count: int, column_count: int) -> bool:
    """Return whether a dense design's eigendecomposition costs less than the sampler's sweeps over the design."""
    rank = min(row_count, column_count)
    return rank**2 * column_count <= MAX_DECOMPOSITION_COST or row_count >= 8 * column_count


def extract_columns(X: Matrix | CompactMatrix, indices: Array) -> Array:
    """Return the columns `indices` of `X` as a dense array."""
    if isinstance(X, CompactMatrix):
        return X.decode(slice(None), indices, np.float32)
    return X[:, indices] if isinstance(X, np.ndarray) else X[:, indices].toarray()


def scale_matrix(X: Matrix, column_factors: Array) -> Matrix:
    """Return a copy of `X` with each column multiplied by its factor."""
    return X * column_factors if isinstance(X, np.ndarray) else sparse.csc_array(X @ sparse.diags_array(column_factors))


def split_missing(X: Matrix, missing_value: float) -> tuple[Matrix, Matrix | None]:
    """Return `X` in float64 with zeros for the missing entries, and their indicator matrix if there are any."""
    is_missing = _find_missing(X if isinstance(X, np.ndarray) else X.data, missing_value)
    if not is_missing.any():
        return X.astype(float, copy=False), None
    if isinstance(X, np.ndarray):
        return np.where(is_missing, 0, X).astype(float, copy=False), is_missing.astype(float)
    observed = X.astype(float)
    observed.data[is_missing] = 0
    return observed, type(X)((is_missing.astype(float), X.indices, X.indptr), X.shape)


def impute_means(X: Matrix, weights: Array, missing_value: float) -> Matrix:
    """Return `X` in float64, with each missing entry replaced by the weighted mean of its column."""
    observed, indicators = split_missing(X, missing_value)
    if indicators is None:
        return observed
    observed_weights = np.maximum(weights.sum() - weights @ indicators, weights.min())
    return observed + scale_matrix(indicators, weights @ observed / observed_weights)


def standardize_columns(X: Matrix, weights: Array, center: bool, missing_value: float = np.nan) -> Columns:
    """Standardise a float64 copy of `X`. A sparse column with zeros is not shifted."""
    X = impute_means(X, weights, missing_value)
    if isinstance(X, np.ndarray):
        # Dividing by a power of two is exact, and prevents overflow and underflow in the squares.
        magnitudes = _round_to_power_of_two(np.abs(X).max(0))
        values: Matrix = X / magnitudes
        shifts = center * values[0]
        values -= shifts
        means = weights @ values / weights.sum()
        variances = weights @ (values - means) ** 2 / weights.sum()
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
    stds = np.sqrt(np.maximum(variances, 0))
    scales = stds if center else np.hypot(stds, means)
    indices = np.flatnonzero(scales > CONSTANT_TOLERANCE)
    statistics = magnitudes * np.array([shifts, scales, shifts + means, stds])
    return Columns(scale_matrix(values[:, indices], 1 / scales[indices]), indices, *statistics[:, indices])


def _find_missing(values: Array, missing_value: float) -> Array:
    return np.isnan(values) if np.isnan(missing_value) else np.isnan(values) | (values == missing_value)


def _round_to_power_of_two(magnitudes: Array) -> Array:
    return np.asarray(np.ldexp(0.5, np.frexp(magnitudes)[1]))


def _requires_compact_storage(X: Matrix) -> bool:
    if not isinstance(X, np.ndarray) or X.size <= MAX_EXPANDED_SIZE:
        return False
    return X.dtype != np.float64 or not is_decomposable(*X.shape)


def _encode_columns(X: Array, weights: Array, center: bool, missing_value: float, is_excluded: Array) -> Columns:
    """Standardise `X` block by block: in uint8 codes if they are exact, as for genotypes, and otherwise in float32."""
    row_count, column_count = X.shape
    shares = (weights / weights.sum()).astype(np.float32)
    codes = np.empty((column_count, row_count), np.uint8)
    indices = []
    statistics = []
    stop = 0
    for columns in split_into_blocks(column_count, row_count):
        block = np.ascontiguousarray(X[:, columns].T).astype(np.promote_types(X.dtype, np.float32))
        block[is_excluded[columns]] = 0
        levels, lows, steps = _convert_to_levels(block, shares, missing_value)
        means = levels @ shares
        stds = np.sqrt((levels - means[:, None]) ** 2 @ shares)
        offsets = means if center else -lows / steps
        kept = np.flatnonzero(np.hypot(stds, means - offsets))
        if codes.dtype == np.uint8:
            rounded = np.rint(levels)
            if np.abs(levels - rounded).max() < 1e-3:  # The rounding error of float32 input.
                levels = rounded
            else:
                codes = codes.astype(np.float32)
        codes[stop : stop + len(kept)] = levels[kept]
        stop += len(kept)
        indices.append(columns.start + kept)
        statistics.append(np.array([lows, steps, means, stds, offsets], float)[:, kept])
    lows, steps, means, stds, offsets = np.hstack(statistics)
    scales = np.hypot(stds, means - offsets)
    factors = (1 / scales).astype(np.float32)
    values = CompactMatrix(codes[:stop], offsets.astype(np.float32), factors, np.ones(row_count, np.float32))
    shifts = center * (lows + steps * offsets)
    return Columns(values, np.concatenate(indices), shifts, steps * scales, lows + steps * means, steps * stds)


def _convert_to_levels(block: Array, shares: Array, missing_value: float) -> tuple[Array, Array, Array]:
    """Return float32 `levels` from 0 to 255, and `lows` and `steps` with `block = lows + steps * levels` by rows.

    A missing entry gets the integer level nearest to its row's mean. `block` is overwritten.
    """
    is_missing = _find_missing(block, missing_value)
    has_missing = is_missing.any()
    if has_missing:
        block[is_missing] = np.nan
    lows = np.nan_to_num(np.fmin.reduce(block, 1))
    ranges = np.nan_to_num(np.fmax.reduce(block, 1)) - lows
    is_constant = ranges <= CONSTANT_TOLERANCE * np.abs(lows)
    ranges[is_constant] = np.where(lows, np.abs(lows), 1)[is_constant]
    steps = ranges / CODE_STEP_COUNT
    is_integral = (ranges % 1 == 0) & (ranges < 256)
    steps[is_integral] = 1 / np.maximum(CODE_STEP_COUNT // ranges[is_integral], 1)
    block -= lows[:, None]
    block /= steps[:, None]
    levels = block.astype(np.float32, copy=False)
    levels[is_constant] = 0
    if has_missing:
        levels[is_missing] = 0
        means = levels @ shares / np.maximum(~is_missing @ shares, shares.min())
        np.copyto(levels, np.rint(means)[:, None], where=is_missing)
    return levels, lows, steps
