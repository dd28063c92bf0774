"""Lanczos iteration on a batch of vectors, each with its own symmetric map."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal

from ampkit.backend.arrays import TINY_SINGLE, cast_like, compute_row_dot, compute_row_power, compute_row_rms
from ampkit.backend.types import Array


def run_lanczos(
    multiply: Callable[[Array], Array],
    starts: Array,
    step_count: int,
    basis: list[Array] | None = None,
    tolerance: float = 0.0,
) -> list[tuple[Array, Array]]:
    """Return the eigenvalues and eigenvectors of each row's tridiagonal matrix. Append its vectors to `basis`.

    For a positive definite map, it stops once conjugate gradients would have a relative residual below `tolerance`.
    """
    current = starts / cast_like(compute_row_rms(starts) + TINY_SINGLE, starts)
    previous = np.zeros_like(starts)
    diagonal = []
    off_diagonal = [np.zeros((len(starts), 1))]
    pivot = relative_residual = np.ones((len(starts), 1))
    for _ in range(min(step_count, starts.shape[1])):
        if basis is not None:
            basis.append(current)
        residual = multiply(current) - cast_like(off_diagonal[-1], starts) * previous
        diagonal.append(compute_row_dot(residual, current))
        residual -= cast_like(diagonal[-1], starts) * current
        off_diagonal.append(np.sqrt(compute_row_power(residual)))
        with np.errstate(all="ignore"):  # A singular map has a pivot of zero, and never meets the tolerance.
            pivot = diagonal[-1] - off_diagonal[-2] ** 2 / pivot
            relative_residual = relative_residual * off_diagonal[-1] / abs(pivot)
        is_exhausted = off_diagonal[-1] <= 1e-5 * np.abs(diagonal[0])  # Every eigenvalue has been found.
        if (is_exhausted | (relative_residual < tolerance)).all():
            break
        previous = current
        current = residual / cast_like(off_diagonal[-1] + TINY_SINGLE, starts)
    return list(map(eigh_tridiagonal, np.hstack(diagonal), np.hstack(off_diagonal)[:, 1:-1], strict=True))


def compute_quadrature(multiply: Callable[[Array], Array], starts: Array, step_count: int) -> list[tuple[Array, Array]]:
    """Return nodes and weights for each row v of `starts`, with vᴴ f(H) v ≈ ‖v‖² · weights @ f(nodes).

    H is positive semidefinite. If it is well conditioned, fewer than `step_count` products are needed.
    """
    return [(nodes, vectors[0] ** 2) for nodes, vectors in run_lanczos(multiply, starts, step_count, tolerance=1e-3)]
