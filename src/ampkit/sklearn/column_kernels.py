"""The compiled loops over the columns of a `MatrixFreeDesign`. Variances are relative to the noise variance.

`columns` is the (data, indices, indptr) of a CSC matrix, or the four arrays of a `CompactMatrix`. The design's basis is
projected out implicitly: the true residual is `residual + basis @ shifts`.
"""
# mypy: allow-untyped-calls

import math
from typing import Any

import numpy as np
from numba.extending import overload

from ampkit.backend.jit import formula, reduction_kernel
from ampkit.backend.types import Array
from ampkit.sklearn.kernels import compute_inclusion_probability, draw_coefficient

type ColumnArrays = tuple[Array, ...]

_OVERLOAD_OPTIONS: Any = {
    "jit_options": {"fastmath": {"contract", "reassoc", "nsz"}, "forceinline": True},
    "strict": False,
}


def _dot_column(columns: ColumnArrays, index: int, vector: Array) -> float:
    """Return the inner product of one column with `vector`."""
    raise TypeError("_dot_column is callable only from a kernel")


def _add_column(columns: ColumnArrays, index: int, coefficient: float, vector: Array) -> None:
    """Add a multiple of one column to `vector`."""
    raise TypeError("_add_column is callable only from a kernel")


@overload(_dot_column, **_OVERLOAD_OPTIONS)
def _overload_dot_column(columns: Any, index: Any, vector: Any) -> Any:
    def dot_sparse(columns: Any, index: Any, vector: Any) -> Any:
        values, row_indices, starts = columns
        total = 0.0
        for entry in range(starts[index], starts[index + 1]):
            total += values[entry] * vector[row_indices[entry]]
        return total

    def dot_compact(columns: Any, index: Any, vector: Any) -> Any:
        codes, offsets, factors, row_factors = columns
        offset = offsets[index]
        total = np.float32(0)
        for row in range(len(vector)):
            total += (np.float32(codes[index, row]) - offset) * row_factors[row] * vector[row]
        return np.float64(total * factors[index])

    return dot_sparse if len(columns) == 3 else dot_compact


@overload(_add_column, **_OVERLOAD_OPTIONS)
def _overload_add_column(columns: Any, index: Any, coefficient: Any, vector: Any) -> Any:
    def add_sparse(columns: Any, index: Any, coefficient: Any, vector: Any) -> None:
        values, row_indices, starts = columns
        for entry in range(starts[index], starts[index + 1]):
            vector[row_indices[entry]] += coefficient * values[entry]

    def add_compact(columns: Any, index: Any, coefficient: Any, vector: Any) -> None:
        codes, offsets, factors, row_factors = columns
        offset = offsets[index]
        factor = np.float32(coefficient * factors[index])
        for row in range(len(vector)):
            vector[row] += (np.float32(codes[index, row]) - offset) * factor * row_factors[row]

    return add_sparse if len(columns) == 3 else add_compact


@formula
def _correlate_residual(columns: ColumnArrays, loadings: Array, index: int, residual: Array, shifts: Array) -> float:
    correlation = _dot_column(columns, index, residual)
    for axis in range(len(shifts)):
        correlation += loadings[index, axis] * shifts[axis]
    return correlation


@formula
def _update_residual(
    columns: ColumnArrays, loadings: Array, index: int, change: float, residual: Array, shifts: Array
) -> None:
    if change != 0:
        _add_column(columns, index, -change, residual)
        for axis in range(len(shifts)):
            shifts[axis] += change * loadings[index, axis]


@reduction_kernel
def multiply_columns(columns: ColumnArrays, coefficients: Array, product: Array) -> None:
    """Add the product with `coefficients` to `product`. A zero coefficient costs nothing."""
    for index in range(len(coefficients)):
        if coefficients[index] != 0:
            _add_column(columns, index, coefficients[index], product)


@reduction_kernel
def correlate_columns(columns: ColumnArrays, indices: Array, vector: Array, correlations: Array) -> None:
    """Fill `correlations` with the inner products of `vector` with the columns `indices`."""
    for slot in range(len(indices)):
        correlations[slot] = _dot_column(columns, indices[slot], vector)


@reduction_kernel
def sweep_columns(
    columns: ColumnArrays,
    loadings: Array,
    precisions: Array,
    residual: Array,
    shifts: Array,
    effects: Array,
    background: Array,
    probabilities: Array,
    prior_odds: Array,
    background_variance: float,
    slab_variance: float,
    noise_std: float,
    positive: bool,
    rng: np.random.Generator,
) -> None:
    """Redraw each effect with its `background` coefficient, given the others. Fills `probabilities`."""
    effect_count = 0
    for effect in effects:
        effect_count += effect != 0
    for index in range(len(effects)):
        precision = precisions[index]
        previous = effects[index] + background[index]
        effect_count -= effects[index] != 0
        correlation = _correlate_residual(columns, loadings, index, residual, shifts)
        score = (correlation + precision * previous) / noise_std
        probabilities[index] = compute_inclusion_probability(
            score, precision, background_variance, slab_variance, prior_odds[effect_count], positive
        )
        effect = 0.0
        if rng.random() < probabilities[index]:
            ratio = 1 + background_variance * precision
            effect = draw_coefficient(score / ratio, precision / ratio, slab_variance, positive, rng)
        effect_count += effect != 0
        effects[index] = noise_std * effect
        remaining_score = score - precision * effect
        background[index] = noise_std * draw_coefficient(remaining_score, precision, background_variance, False, rng)
        _update_residual(columns, loadings, index, effects[index] + background[index] - previous, residual, shifts)


@reduction_kernel
def relocate_within_windows(
    columns: ColumnArrays,
    loadings: Array,
    precisions: Array,
    residual: Array,
    shifts: Array,
    effects: Array,
    sources: Array,
    starts: Array,
    window_size: int,
    slab_variance: float,
    noise_std: float,
    positive: bool,
    rng: np.random.Generator,
) -> None:
    """Redraw the feature and the size of each effect in `sources`, among the `window_size` features from its start."""
    for slot in range(len(sources)):
        source = sources[slot]
        _update_residual(columns, loadings, source, -effects[source], residual, shifts)
        effects[source] = 0
        destination = source
        destination_score = 0.0
        max_logit = -math.inf
        for index in range(max(starts[slot], 0), min(starts[slot] + window_size, len(effects))):
            if effects[index] != 0:
                continue
            score = _correlate_residual(columns, loadings, index, residual, shifts) / noise_std
            ratio = 1 + slab_variance * precisions[index]
            z_score = score * math.sqrt(slab_variance / ratio)
            logit = (z_score**2 - math.log(ratio)) / 2
            if positive:
                logit += math.log(math.erfc(-z_score / math.sqrt(2)))
            logit -= math.log(-math.log(rng.random()))  # The maximum over Gumbel noise is a draw from the softmax.
            if logit > max_logit:
                destination = index
                destination_score = score
                max_logit = logit
        effect = noise_std * draw_coefficient(destination_score, precisions[destination], slab_variance, positive, rng)
        effects[destination] = effect
        _update_residual(columns, loadings, destination, effect, residual, shifts)
