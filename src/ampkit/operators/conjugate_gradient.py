"""Preconditioned conjugate gradients for a batch of right-hand sides, in the namespace of its input."""

from collections.abc import Callable
from math import ceil, log10

import numpy as np

from ampkit.backend.arrays import concatenate_rows, is_check_due, select_rows
from ampkit.backend.devices import get_namespace, to_numpy
from ampkit.backend.types import Array

type LinearMap = Callable[[Array], Array]

# The iteration limit for each decimal digit of `tolerance`. It trades time against accuracy when ill-conditioned.
MAX_ITERATIONS_PER_DIGIT = 30


def solve_conjugate_gradient(
    apply_matrix: LinearMap, rhs: Array, tolerance: float, preconditioner: LinearMap | None = None
) -> Array:
    """Solve `H x = rhs` for a Hermitian positive definite H. Each row stops on its own.

    Args:
        apply_matrix: Multiplies each row of a `(batch, N)` array by H.
        rhs: `(batch, N)` right-hand sides. The result has their shape and dtype.
        tolerance: The relative residual at which a row stops, in the norm that the preconditioner defines.
        preconditioner: Multiplies each row by a positive definite approximation of the inverse of H.
    """
    xp = get_namespace(rhs)
    precondition = preconditioner or (lambda values: values)
    tolerance = max(tolerance, float(xp.finfo(rhs.dtype).eps))

    def compute_dot(first: Array, second: Array) -> Array:
        return xp.real(xp.vecdot(first, second))[:, None]

    # Rows are normalised, so that their squared norms neither underflow nor overflow.
    scale = xp.max(xp.abs(rhs), axis=1, keepdims=True)
    residual = rhs / xp.where(scale > 0, scale, 1.0)
    estimate, direction = xp.zeros_like(residual), precondition(residual)
    power = compute_dot(residual, direction)
    threshold = tolerance**2 * power
    indices, finished = np.arange(rhs.shape[0]), list[tuple[Array, Array]]()
    for iteration in range(ceil(MAX_ITERATIONS_PER_DIGIT * max(1, -log10(tolerance)))):
        is_active = power > threshold
        if is_check_due(rhs, iteration) and not (is_kept := to_numpy(is_active)[:, 0]).all():
            if not is_kept.any():
                break
            finished.append(select_rows((indices, estimate), ~is_kept))
            state = indices, estimate, residual, direction, power, threshold, is_active
            indices, estimate, residual, direction, power, threshold, is_active = select_rows(state, is_kept)
        product = apply_matrix(direction)
        curvature = compute_dot(direction, product)
        step = power / xp.where(is_active & (curvature > 0), curvature, xp.inf)
        estimate, residual = estimate + step * direction, residual - step * product
        preconditioned, previous_power = precondition(residual), power
        power = compute_dot(residual, preconditioned)
        direction = preconditioned + (power / xp.where(is_active, previous_power, xp.inf)) * direction
    if finished:
        indices, estimate = concatenate_rows([*finished, (indices, estimate)])
        estimate = select_rows(estimate, np.argsort(indices))
    return estimate * scale
