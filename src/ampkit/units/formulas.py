"""Scalar formulas for one unit whose weight is exp(field x - precision x² / 2). They keep their argument's type.

Numba compiles them into the kernels. Called from Python, they take arrays of any library.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from ampkit.backend.devices import get_namespace
from ampkit.backend.jit import clip_above, clip_below, exp, get_scalar_type, log, portable_formula, sqrt, where

MIN_PRECISION_FRACTION = 0.05  # An untruncated unit keeps at least this much of its own precision, under any evidence.


def _compute_gauss_legendre(count: int, log_cutoff: float, dtype: Any) -> Any:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype), dtype(log_cutoff)


_SINGLE_RULE, _DOUBLE_RULE = _compute_gauss_legendre(12, 15, np.float32), _compute_gauss_legendre(40, 40, np.float64)


def _get_quadrature_rule(value: Any) -> Any:
    """Nodes and weights on [0, 1], and the drop in log-weight at which the integral is truncated."""
    nodes, weights, log_cutoff = _SINGLE_RULE if value.dtype == get_namespace(value).float32 else _DOUBLE_RULE
    return nodes.tolist(), weights.tolist(), float(log_cutoff)


@overload(_get_quadrature_rule, jit_options={"forceinline": True})
def _overload_quadrature_rule(value: Any) -> Any:
    nodes, weights, log_cutoff = _SINGLE_RULE if value == types.float32 else _DOUBLE_RULE

    def get_rule(value: Any) -> Any:
        return nodes, weights, log_cutoff

    return get_rule


@portable_formula
def sigmoid(x: Any) -> Any:
    f = get_scalar_type(x)
    return f(1) / (f(1) + exp(-x))


@portable_formula
def compute_gaussian_moments(precision: Any, field: Any) -> Any:
    """Log-partition, mean and variance on the whole line. The precision must be positive."""
    f = get_scalar_type(field)
    variance = f(1) / precision
    mean = field * variance
    return f(0.5) * (field * mean + log(f(2 * math.pi) * variance)), mean, variance


@portable_formula
def _compute_extent(precision: Any, slope: Any, limit: Any) -> Any:
    """The t at which exp(-slope t - precision t² / 2) becomes negligible, at most `limit`."""
    f = get_scalar_type(slope)
    log_cutoff = _get_quadrature_rule(slope)[2]
    discriminant = slope * slope + f(2) * precision * log_cutoff
    extent = f(2) * log_cutoff / (slope + sqrt(clip_below(discriminant, f(0))))
    return where((discriminant > 0) & (limit > 0), clip_above(limit, extent), limit)


@portable_formula
def split_segments(precision: Any, field: Any, low: Any, high: Any) -> Any:
    """Split [low, high] into two segments that each decay from a peak: (peak, slope, width) upwards, then downwards.

    With a positive precision both start at the clipped mode. With a negative one, they start at the two bounds.
    """
    f = get_scalar_type(field)
    is_concave = precision >= 0
    clipped = clip_above(clip_below(field / precision, low), high)
    extremum = where(precision != 0, clipped, where(field > 0, high, low))
    up, down = where(is_concave, extremum, low), where(is_concave, extremum, high)
    is_flat = is_concave & (low < extremum) & (extremum < high)  # The slope is exactly zero there, up to rounding.
    up_slope = where(is_flat, f(0), clip_below(precision * up - field, f(0)))
    down_slope = where(is_flat, f(0), clip_below(field - precision * down, f(0)))
    up_width = _compute_extent(precision, up_slope, where(is_concave, high - extremum, extremum - low))
    down_width = _compute_extent(precision, down_slope, where(is_concave, extremum - low, high - extremum))
    return up, up_slope, up_width, down, down_slope, down_width


@portable_formula
def _add_node(index: int, linear: Any, quadratic: Any, sums: Any) -> Any:
    nodes, weights, _ = _get_quadrature_rule(linear)
    node = nodes[index]
    weight = weights[index] * exp(node * (linear + quadratic * node))
    return sums[0] + weight, sums[1] + weight * node, sums[2] + weight * (node * node)


@portable_formula
def _add_four_nodes(index: int, linear: Any, quadratic: Any, sums: Any) -> Any:
    sums = _add_node(index + 1, linear, quadratic, _add_node(index, linear, quadratic, sums))
    return _add_node(index + 3, linear, quadratic, _add_node(index + 2, linear, quadratic, sums))


@portable_formula
def compute_segment_moments(precision: Any, slope: Any, width: Any) -> Any:
    """Mass, mean and variance of exp(-slope t - precision t² / 2) on [0, width]."""
    f = get_scalar_type(slope)
    linear, quadratic = -slope * width, f(-0.5) * precision * width * width
    # The first twelve nodes are written out: an inner loop would stop the loop over units from vectorising.
    sums = _add_four_nodes(0, linear, quadratic, (f(0), f(0), f(0)))
    sums = _add_four_nodes(8, linear, quadratic, _add_four_nodes(4, linear, quadratic, sums))
    for index in range(12, len(_get_quadrature_rule(slope)[0])):
        sums = _add_node(index, linear, quadratic, sums)
    mean = sums[1] / sums[0]
    return sums[0] * width, mean * width, (sums[2] / sums[0] - mean * mean) * width * width


@portable_formula
def compute_segment_masses(precision: Any, field: Any, up: Any, up_mass: Any, down: Any, down_mass: Any) -> Any:
    """Both segments' masses relative to the higher peak, and that peak's log-weight."""
    f = get_scalar_type(field)
    log_ratio = (down - up) * (field - f(0.5) * precision * (down + up))
    peak, lower = where(log_ratio > 0, down, up), exp(-abs(log_ratio))
    height = peak * (field - f(0.5) * precision * peak)
    return where(log_ratio > 0, up_mass * lower, up_mass), where(log_ratio > 0, down_mass, down_mass * lower), height


@portable_formula
def truncated_gaussian(precision: Any, field: Any, low: Any, high: Any) -> Any:
    """Log-partition, mean and variance on [low, high], for a precision of any sign.

    The erf forms cancel in the tails and do not exist below zero, so this integrates outwards from the peaks.
    """
    up, up_slope, up_width, down, down_slope, down_width = split_segments(precision, field, low, high)
    up_mass, up_mean, up_variance = compute_segment_moments(precision, up_slope, up_width)
    down_mass, down_mean, down_variance = compute_segment_moments(precision, down_slope, down_width)
    up_mass, down_mass, height = compute_segment_masses(precision, field, up, up_mass, down, down_mass)
    mass = up_mass + down_mass
    up_weight, down_weight = up_mass / mass, down_mass / mass
    separation = (down - up) - (down_mean + up_mean)
    mean = where(
        up_weight > down_weight, (up + up_mean) + down_weight * separation, (down - down_mean) - up_weight * separation
    )
    variance = up_weight * up_variance + down_weight * down_variance + up_weight * down_weight * separation * separation
    return height + log(mass), mean, variance


@portable_formula
def mix_with_spike(log_odds: Any, mean: Any, variance: Any) -> Any:
    """Mean and variance of a slab with these moments and log-odds against a spike at zero."""
    slab = sigmoid(log_odds)
    return slab * mean, slab * (variance + sigmoid(-log_odds) * mean * mean)


@portable_formula
def compute_binary_moments(precision: Any, field: Any) -> Any:
    """Log-odds, mean and variance of a unit that is 0 or 1: (20) of Tramel et al. (2016), as h² = h."""
    log_odds = field - get_scalar_type(field)(0.5) * precision
    mean = sigmoid(log_odds)
    return log_odds, mean, mean * sigmoid(-log_odds)


@portable_formula
def add_precisions(prior: Any, precision: Any) -> Any:
    """The total precision of an untruncated unit, which must stay positive."""
    return clip_below(prior + precision, get_scalar_type(prior)(MIN_PRECISION_FRACTION) * prior)


@portable_formula
def compute_shrinkage(precision: Any, prior_variance: Any) -> Any:
    """For a Gaussian under noise: the log-evidence at its mean, the posterior variance and the evidence's precision."""
    f = get_scalar_type(precision)
    shrinkage = f(1) / (f(1) + prior_variance * precision)
    return f(0.5) * log(shrinkage), prior_variance * shrinkage, precision * shrinkage


@portable_formula
def compute_half_gaussian_moments(precision: Any, noisy: Any, prior_variance: Any) -> Any:
    """Log-evidence, mean and variance of a zero-mean Gaussian folded onto x ≥ 0, given a noisy copy."""
    f = get_scalar_type(noisy)
    prior_precision = f(1) / prior_variance
    total, field = prior_precision + precision, precision * noisy
    # Integrate about the clipped mode, or two huge log-weights would have to cancel.
    mode = clip_below(field / total, f(0))
    log_mass, shift, variance = truncated_gaussian(total, clip_above(field, f(0)), -mode, mode + f(math.inf))
    exponent = prior_precision * mode * mode + precision * (mode - noisy) * (mode - noisy)
    return log_mass - f(0.5) * (log(f(math.pi / 2) * prior_variance) + exponent), mode + shift, variance
