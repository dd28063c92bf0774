"""Passes over a large dense matrix. For one signal they are memory-bound, so each reads the matrix once."""

import numpy as np

from ampkit.backend.jit import reduction_kernel
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array


@reduction_kernel
def _accumulate_residual_and_adjoint(
    first: int, last: int, matrix: Array, scales: Array, x: Array, y: Array, residual: Array
) -> Array:
    real = x.dtype.type
    adjoint = np.zeros_like(x)
    for m in range(first, last, 4):  # Four rows at a time; at the end the last one repeats, with no weight.
        n, o, p = min(m + 1, last - 1), min(m + 2, last - 1), min(m + 3, last - 1)
        a, b, c, d = real(0), real(0), real(0), real(0)
        for i in range(len(x)):
            a += real(matrix[m, i]) * x[i]
            b += real(matrix[n, i]) * x[i]
            c += real(matrix[o, i]) * x[i]
            d += real(matrix[p, i]) * x[i]
        for row, product in ((m, a), (n, b), (o, c), (p, d)):
            residual[row] = y[row] - scales[row] * product
        a, b = residual[m] * scales[m], residual[n] * scales[n] * real(n > m)
        c, d = residual[o] * scales[o] * real(o > n), residual[p] * scales[p] * real(p > o)
        for i in range(len(x)):
            adjoint[i] += (
                a * real(matrix[m, i]) + b * real(matrix[n, i]) + c * real(matrix[o, i]) + d * real(matrix[p, i])
            )
    return adjoint


def compute_residual_and_adjoint(matrix: Array, scales: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """r = y - A x and Aᵀ r for each signal, where A is `matrix` with its rows multiplied by `scales`."""
    residual, adjoint, scales = np.empty(y.shape, x.dtype), np.empty_like(x), scales.astype(x.dtype)
    for row in range(len(x)):
        arrays = matrix, scales, x[row], y[row].astype(x.dtype), residual[row]
        adjoint[row] = sum(split_kernel(_accumulate_residual_and_adjoint, len(matrix), matrix.shape[1] / 20, *arrays))
    return residual, adjoint


@reduction_kernel
def _accumulate_moments(first: int, last: int, matrix: Array, row_moments: Array) -> Array:
    real = matrix.dtype.type
    column_moments, partial_sums = np.zeros((2, matrix.shape[1])), np.zeros((2, matrix.shape[1]), matrix.dtype)
    for m in range(first, last, 4):  # Four rows at a time, as above.
        n, o, p = min(m + 1, last - 1), min(m + 2, last - 1), min(m + 3, last - 1)
        u, v, w = real(n > m), real(o > n), real(p > o)
        a1 = b1 = c1 = d1 = a2 = b2 = c2 = d2 = real(0)
        for i in range(matrix.shape[1]):
            a, b, c, d = matrix[m, i], u * matrix[n, i], v * matrix[o, i], w * matrix[p, i]
            partial_sums[0, i] += a + b + c + d
            partial_sums[1, i] += a * a + b * b + c * c + d * d
            a1, b1, c1, d1 = a1 + a, b1 + b, c1 + c, d1 + d
            a2, b2, c2, d2 = a2 + a * a, b2 + b * b, c2 + c * c, d2 + d * d
        for row, total, power in ((p, d1, d2), (o, c1, c2), (n, b1, b2), (m, a1, a2)):  # A repeat is overwritten.
            row_moments[0, row], row_moments[1, row] = total, power
        if m // 4 % 32 == 31 or p == last - 1:  # Partial sums keep float32 fast and accurate.
            column_moments += partial_sums
            partial_sums[:] = 0
    return column_moments


def compute_moments(matrix: Array) -> tuple[Array, Array]:
    """The columns' sums and sums of squares, then the rows'."""
    row_moments = np.empty((2, len(matrix)))
    return np.sum(
        split_kernel(_accumulate_moments, len(matrix), matrix.shape[1] / 10, matrix, row_moments), 0
    ), row_moments


@reduction_kernel
def _quantize_row_range(first: int, last: int, matrix: Array, scales: Array, codes: Array) -> float:
    real, total_error = matrix.dtype.type, 0.0
    for m in range(first, last):
        inverse, row_error = real(1 / scales[m]), real(0)
        for i in range(matrix.shape[1]):
            exact = matrix[m, i] * inverse
            code = np.rint(min(max(exact, real(-127)), real(127)))
            codes[m, i] = np.int8(code)
            row_error += (exact - code) * (exact - code)
        total_error += row_error * scales[m] ** 2
    return total_error


def quantize_rows(matrix: Array, scales: Array) -> tuple[Array, float]:
    """The int8 multiples of each row's scale nearest to the entries, and the sum of squared errors."""
    codes = np.empty(matrix.shape, np.int8)
    return codes, sum(split_kernel(_quantize_row_range, len(matrix), matrix.shape[1] / 10, matrix, scales, codes))
