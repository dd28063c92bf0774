"""Batch kernels over the scalar formulas. Each fills rows `start` to `stop` of its outputs."""

from typing import Any

import numpy as np

from ampkit.backend.jit import exp, formula, kernel
from ampkit.backend.types import Array
from ampkit.units.formulas import (
    add_precisions,
    compute_binary_moments,
    compute_gaussian_moments,
    compute_segment_masses,
    compute_segment_moments,
    mix_with_spike,
    sigmoid,
    split_segments,
    truncated_gaussian,
)

# Rows of a layer's parameter array, and of the output.
PRECISION, FIELD, LOG_ODDS = 0, 1, 2
LOG_SLAB, MEAN, VARIANCE = 0, 1, 2


@formula
def _store_moments(out: Array, row: int, unit: int, slab: Any, log_odds: Any, has_spike: bool) -> None:
    log_slab = slab[0] + log_odds
    mean, variance = mix_with_spike(log_slab, slab[1], slab[2])
    out[LOG_SLAB, row, unit] = log_slab
    out[MEAN, row, unit] = mean if has_spike else slab[1]
    out[VARIANCE, row, unit] = variance if has_spike else slab[2]


@kernel
def fill_binary_moments(start: int, stop: int, parameters: Array, precision: Array, field: Array, out: Array) -> None:
    for row in range(start, stop):
        for unit in range(parameters.shape[1]):
            moments = compute_binary_moments(precision[row, unit], parameters[FIELD, unit] + field[row, unit])
            out[LOG_SLAB, row, unit], out[MEAN, row, unit], out[VARIANCE, row, unit] = moments


@kernel
def fill_gaussian_moments(
    start: int, stop: int, parameters: Array, precision: Array, field: Array, out: Array, has_spike: bool
) -> None:
    for row in range(start, stop):
        for unit in range(parameters.shape[1]):
            total = add_precisions(parameters[PRECISION, unit], precision[row, unit])
            _store_moments(
                out,
                row,
                unit,
                compute_gaussian_moments(total, parameters[FIELD, unit] + field[row, unit]),
                parameters[LOG_ODDS, unit],
                has_spike,
            )


@kernel
def fill_truncated_moments(
    start: int,
    stop: int,
    parameters: Array,
    precision: Array,
    field: Array,
    out: Array,
    has_spike: bool,
    low: Any,
    high: Any,
) -> None:
    for row in range(start, stop):
        for unit in range(parameters.shape[1]):
            total = parameters[PRECISION, unit] + precision[row, unit]
            slab = truncated_gaussian(total, parameters[FIELD, unit] + field[row, unit], low, high)
            _store_moments(out, row, unit, slab, parameters[LOG_ODDS, unit], has_spike)


@kernel
def sample_slabs(
    parameters: Array, field: Array, log_slab: Array, has_spike: bool, low: float, high: float, rng: np.random.Generator
) -> Array:
    """Exact draws for any precision: pick a segment by its mass, then reject from a uniform on it."""
    f = field.dtype.type
    draws = np.zeros_like(field)
    for row in range(len(field)):
        for unit in range(parameters.shape[1]):
            if has_spike and rng.random() >= sigmoid(log_slab[row, unit]):
                continue
            precision, total = parameters[PRECISION, unit], parameters[FIELD, unit] + field[row, unit]
            up, up_slope, up_width, down, down_slope, down_width = split_segments(precision, total, f(low), f(high))
            up_mass = compute_segment_moments(precision, up_slope, up_width)[0]
            down_mass = compute_segment_moments(precision, down_slope, down_width)[0]
            up_mass, down_mass, _ = compute_segment_masses(precision, total, up, up_mass, down, down_mass)
            is_upwards = rng.random() * (up_mass + down_mass) < up_mass
            slope, width = (up_slope, up_width) if is_upwards else (down_slope, down_width)
            while True:
                t = f(rng.random() * width)
                if not rng.random() > exp(-t * (slope + f(0.5) * precision * t)):  # A NaN ends the loop too.
                    break
            draws[row, unit] = up + t if is_upwards else down - t
    return draws
