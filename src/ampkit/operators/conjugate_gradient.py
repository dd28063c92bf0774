"""Preconditioned conjugate gradients for a batch of right-hand sides, in the namespace of its input."""

from collections.abc import Callable
from math import ceil, log10
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import concatenate_rows, is_check_due, select_rows
from ampkit.backend.devices import get_namespace, to_numpy
from ampkit.backend.types import Array

type LinearMap = Callable[[Array], Array]

# The iteration limit for each decimal digit of `tolerance`. It trades time against accuracy when ill-conditioned.
MAX_ITERATIONS_PER_DIGIT = 30


class _Rows(NamedTuple):
    """The systems that have not converged."""

    indices: Array
    estimate: Array
    residual: Array
    direction: Array
    power: Array  # The squared norm of `residual` that the preconditioner defines.
    threshold: Array
    ridge: Array | float


def solve_conjugate_gradient(
    apply_matrix: LinearMap,
    rhs: Array,
    tolerance: Array | float,
    preconditioner: LinearMap | None = None,
    *,
    ridge: Array | float = 0.0,
    start: Array | None = None,
    max_iterations: int | None = None,
) -> Array:
    """Solve `(H + ridge I) x = rhs` for a Hermitian positive definite matrix. Each row stops on its own.

    Args:
        apply_matrix: Multiplies each row of a `(batch, N)` array by H. It receives only the unconverged rows.
        rhs: `(batch, N)` right-hand sides. The result has their shape and dtype.
        tolerance: The residual at which a row stops, relative to `rhs`, in the norm that the preconditioner defines.
            A `(batch, 1)` column needs `max_iterations`.
        preconditioner: Multiplies each row by a positive definite approximation of the inverse matrix.
        ridge: A number, or a `(batch, 1)` column in the precision of `rhs`.
        start: `(batch, N)` estimates. Each is rescaled to minimise the error, so it is never worse than zero.
        max_iterations: By default, `MAX_ITERATIONS_PER_DIGIT` for each digit of `tolerance`.
    """
    xp = get_namespace(rhs)
    epsilon = float(xp.finfo(rhs.dtype).eps)
    precondition = preconditioner or (lambda values: values)
    if max_iterations is None:
        max_iterations = ceil(MAX_ITERATIONS_PER_DIGIT * max(1, -log10(max(float(tolerance), epsilon))))

    residual, scale = _normalize_rows(rhs)
    estimate = xp.zeros_like(residual)
    direction = precondition(residual)
    power = _compute_dot(residual, direction)
    threshold = xp.maximum(tolerance**2 * power, epsilon**2 * power)
    if start is not None:
        start = _normalize_rows(xp.astype(start, rhs.dtype, copy=False))[0]
        product = apply_matrix(start) + ridge * start
        curvature = _compute_dot(start, product)
        step = _compute_dot(start, residual) / xp.where(curvature > 0, curvature, xp.inf)
        estimate = step * start
        residual = residual - step * product
        direction = precondition(residual)
        power = _compute_dot(residual, direction)

    rows = _Rows(np.arange(rhs.shape[0]), estimate, residual, direction, power, threshold, ridge)
    finished = list[tuple[Array, Array]]()
    for iteration in range(max_iterations):
        if is_check_due(rhs, iteration):
            is_active = to_numpy(rows.power > rows.threshold)[:, 0]
            if not is_active.any():
                break
            if not is_active.all():
                finished.append(select_rows((rows.indices, rows.estimate), ~is_active))
                rows = select_rows(rows, is_active)
        rows = _take_step(rows, apply_matrix, precondition)
    if not finished:
        return rows.estimate * scale
    indices, estimate = concatenate_rows([*finished, (rows.indices, rows.estimate)])
    return select_rows(estimate, np.argsort(indices)) * scale


def _take_step(rows: _Rows, apply_matrix: LinearMap, precondition: LinearMap) -> _Rows:
    """Run one iteration. A converged row that has not yet been removed takes a step of zero."""
    xp = get_namespace(rows.residual)
    is_active = rows.power > rows.threshold
    product = apply_matrix(rows.direction) + rows.ridge * rows.direction
    curvature = _compute_dot(rows.direction, product)
    step = rows.power / xp.where(is_active & (curvature > 0), curvature, xp.inf)
    residual = rows.residual - step * product
    preconditioned = precondition(residual)
    power = _compute_dot(residual, preconditioned)
    momentum = power / xp.where(is_active, rows.power, xp.inf)
    return rows._replace(
        estimate=rows.estimate + step * rows.direction,
        residual=residual,
        direction=preconditioned + momentum * rows.direction,
        power=power,
    )


def _normalize_rows(values: Array) -> tuple[Array, Array]:
    """Return the rows divided by their largest magnitudes, so that squares stay in range, and those magnitudes."""
    xp = get_namespace(values)
    scale = xp.max(xp.abs(values), axis=1, keepdims=True)
    return values / xp.where(scale > 0, scale, 1.0), scale


def _compute_dot(first: Array, second: Array) -> Array:
    xp = get_namespace(first)
    return xp.real(xp.vecdot(first, second))[:, None]
