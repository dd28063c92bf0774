"""Tests of whether an operator behaves like a random matrix, which message passing assumes."""

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from ampkit.backend.arrays import (
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    get_float_dtype,
    is_single_precision,
    square_magnitude,
)
from ampkit.operators.base import Operator
from ampkit.solvers.problem import Problem
from ampkit.steps import SignalSpec

_MIN_IID_SIDE = 24  # Below this, no matrix is large enough for AMP's averages.
_SPECTRUM_PROBE_WORK = 1 << 23  # Multiplications for the spectrum test: more detects smaller deviations.


def has_iid_entries(problem: Problem) -> bool:
    """Return whether the normalised operator's mean, norms and spectrum are those of an i.i.d. matrix."""
    normalization = problem.normalization
    operator = normalization.operator
    matrix = normalization.matrix
    has_gain = normalization.gain is not None
    if min(operator.shape) < _MIN_IID_SIDE or (normalization.mean_weight and not normalization.is_centered):
        return False
    if matrix is None or normalization.column_powers is None:
        is_opaque = operator.squared() is None and operator.decomposition() is None
        return operator.is_randomised and not has_gain and is_opaque and _has_iid_spectrum(problem)
    row_powers = matrix.moments()[2]
    chance = 2.5 * (2 * np.mean(normalization.column_powers**2) / operator.shape[1]) ** 0.5
    has_even_rows = bool(row_powers.std() / row_powers.mean() < 0.08 + chance)
    has_even_columns = has_gain or compute_column_power_std(problem) < 0.1
    key = "iid spectrum", has_gain
    return has_even_rows and has_even_columns and matrix.get_cached(key, lambda: _has_iid_spectrum(problem))


def _has_iid_spectrum(problem: Problem) -> bool:
    """Return whether random probes give the squared singular values Marchenko and Pastur's second moment."""
    operator = problem.normalization.operator
    row_count, column_count = operator.shape
    probe_count = int(np.clip(_SPECTRUM_PROBE_WORK // (row_count * column_count), 1, 64))
    dtype = get_float_dtype(is_single_precision(operator.dtype), operator.is_complex)
    probes = draw_gaussian_noise(create_probe_rng(), (probe_count, column_count), dtype)
    zeros = np.zeros((probe_count, row_count), dtype)
    once, twice = (operator.sketch(probes) or operator).residual_and_adjoint(probes, zeros)
    moment = compute_row_power(twice).mean() * column_count / (compute_row_power(once).mean() * row_count)
    chance = (min(1, 2 * problem.rate) / (probe_count * min(row_count, problem.unknown_count))) ** 0.5
    # AMP tolerates a few percent at any size, so a large operator is held to no more than one of moderate size.
    return bool(abs(moment / (1 + 1 / problem.rate) - 1) < max(0.06, 0.02 + 3 * chance))


def compute_column_power_std(problem: Problem) -> float:
    """Return the relative standard deviation of a matrix's squared column norms, beyond chance."""
    powers = problem.normalization.column_powers
    return 0.0 if powers is None else float(powers.std() - 2.5 * (2 / min(problem.operator.shape)) ** 0.5)


def whitens_errors(operator: Operator, spec: SignalSpec) -> bool:
    """Return whether AᴴA - I turns a smooth, local error into noise that is rough and spread out, or into nothing."""
    axis = max(spec.spatial_axes, key=lambda axis: spec.shape[axis], default=0)
    distances = abs(np.linspace(-1, 1, spec.shape[axis]))  # From the centre, along the longest axis.
    is_central = distances < 0.25
    error = np.zeros(spec.shape, spec.dtype)
    central: Any = (*[slice(None)] * axis, is_central)
    field = draw_gaussian_noise(create_probe_rng(), error[central].shape, spec.dtype)
    error[central] = gaussian_filter(field, 2.0, axes=spec.spatial_axes)
    noise = operator.apply_normal(error.reshape(1, -1)).reshape(spec.shape) - error
    energy = square_magnitude(noise)
    total = energy.sum()
    # White noise gives twice each of these two limits.
    is_rough = square_magnitude(np.diff(noise, axis=axis)).sum() > total
    is_spread = energy.compress(distances > 0.7, axis).sum() > 0.15 * total
    return bool((is_rough and is_spread) or total <= 1e-6 * square_magnitude(error).sum())
