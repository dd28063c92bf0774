"""A scalar mixture of Gaussians and point masses, real or complex, with the sums that learn its parameters."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import cast_like, is_complex_array, square_magnitude
from ampkit.backend.devices import get_device, get_namespace
from ampkit.backend.jit import clip_below, exp, formula, kernel, reduction_kernel
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array
from ampkit.units.formulas import compute_half_gaussian_moments, compute_shrinkage

_BLOCK_SIZE = 512  # Entries per pass: the scratch arrays then stay in the first-level cache.
_MIN_LOG_RESPONSIBILITY = -60.0  # Relative to the largest. It keeps slow subnormals away.


class Mixture(NamedTuple):
    """Arrays of shape (batch, groups, components). A variance of zero makes a point mass."""

    weights: Array
    means: Array
    variances: Array


# The kernels use only scalar loops: Numba takes seconds to compile each array expression or slice assignment.


@formula
def _fill_gaussian_component(
    noisy: Array, precision: Array, is_uniform: bool, model: Array, count: int, out: Array
) -> None:
    """Rows of `out`: the weighted log-evidence, the posterior variance per plane, each plane's mean, and scratch."""
    f, planes = noisy.dtype.type, len(noisy)
    log_weight, prior_variance, scratch = f(model[0]), f(model[1]), 2 + planes
    if is_uniform:  # One logarithm and one division then serve every entry.
        log_evidence, variance, gain = compute_shrinkage(precision[0], prior_variance)
        for i in range(count):
            out[0, i], out[1, i], out[scratch, i] = log_weight + f(planes) * log_evidence, variance, gain
    else:
        for i in range(count):
            log_evidence, out[1, i], out[scratch, i] = compute_shrinkage(precision[i], prior_variance)
            out[0, i] = log_weight + f(planes) * log_evidence
    for plane in range(planes):
        prior_mean = f(model[2 + plane])
        for i in range(count):
            residual = noisy[plane, i] - prior_mean
            out[0, i] -= f(0.5) * residual * residual * out[scratch, i]
            out[2 + plane, i] = prior_mean + residual * prior_variance * out[scratch, i]


@formula
def _fill_half_gaussian_component(noisy: Array, precision: Array, model: Array, count: int, out: Array) -> None:
    """The same for a zero-mean Gaussian folded onto x ≥ 0."""
    f = noisy.dtype.type
    for i in range(count):
        log_evidence, out[2, i], out[1, i] = compute_half_gaussian_moments(precision[i], noisy[0, i], f(model[1]))
        out[0, i] = f(model[0]) + log_evidence


@reduction_kernel
def _combine_components(parts: Array, count: int, mean: Array, variance: Array, scratch: Array, sums: Array) -> None:
    """Weight the components by their evidence, and add to each one's count, second moment and first moments."""
    f = parts.dtype.type
    components, planes = len(parts), len(mean)
    for i in range(count):
        scratch[0, i], scratch[1, i], variance[i] = parts[0, 0, i], f(0), f(0)
    for k in range(1, components):
        for i in range(count):
            scratch[0, i] = max(scratch[0, i], parts[k, 0, i])
    for k in range(components):
        for i in range(count):
            parts[k, 0, i] = exp(max(parts[k, 0, i] - scratch[0, i], f(_MIN_LOG_RESPONSIBILITY)))
            scratch[1, i] += parts[k, 0, i]
    for i in range(count):
        scratch[1, i] = f(1) / scratch[1, i]
    for plane in range(planes):
        for i in range(count):
            mean[plane, i] = f(0)
    for k in range(components):
        responsibility, second = f(0), f(0)
        for i in range(count):
            parts[k, 0, i] *= scratch[1, i]
            term = parts[k, 0, i] * parts[k, 1, i] * f(planes)
            variance[i] += term
            responsibility += parts[k, 0, i]
            second += term
        for plane in range(planes):
            first = f(0)
            for i in range(count):
                weighted = parts[k, 0, i] * parts[k, 2 + plane, i]
                mean[plane, i] += weighted
                first += weighted
                second += weighted * parts[k, 2 + plane, i]
            sums[k, 2 + plane] += first
        sums[k, 0] += responsibility
        sums[k, 1] += second
    for k in range(components):
        for plane in range(planes):
            for i in range(count):
                deviation = parts[k, 2 + plane, i] - mean[plane, i]
                variance[i] += parts[k, 0, i] * deviation * deviation


def _create_kernel(nonnegative: bool) -> Callable[..., None]:
    # `nonnegative` is a compile-time constant, so the usual case never compiles the quadrature.
    @kernel
    def fill_rows(
        start_row: int,
        stop_row: int,
        is_uniform: bool,
        edges: Array,
        noisy: Array,
        precision: Array,
        model: Array,
        out: Array,
        sums: Array,
    ) -> None:
        planes, components = noisy.shape[2], model.shape[2]
        parts = np.empty((components, 3 + planes, _BLOCK_SIZE), noisy.dtype)
        buffers = np.empty((3, 2, _BLOCK_SIZE), noisy.dtype)
        values, mean, scratch = buffers[0][:planes], buffers[1][:planes], buffers[2]
        for row in range(start_row, stop_row):
            for group in range(len(edges) - 1):
                for start in range(edges[group], edges[group + 1], _BLOCK_SIZE):
                    count, block_precision = min(_BLOCK_SIZE, edges[group + 1] - start), precision[row, start:]
                    for plane in range(planes):
                        for i in range(count):
                            values[plane, i] = noisy[row, start + i, plane]
                    for k in range(components):
                        component = model[row, group, k]
                        if nonnegative:  # noqa: SIM102  # Numba prunes only a branch on the constant alone.
                            if component[1] > 0:
                                _fill_half_gaussian_component(values, block_precision, component, count, parts[k])
                                continue
                        _fill_gaussian_component(values, block_precision, is_uniform, component, count, parts[k])
                    # The variance overwrites the precision.
                    _combine_components(parts, count, mean, block_precision, scratch, sums[row, group])
                    for plane in range(planes):
                        for i in range(count):
                            out[row, start + i, plane] = mean[plane, i]

    return fill_rows


_KERNELS = {nonnegative: _create_kernel(nonnegative) for nonnegative in (False, True)}


def mixture_posterior(
    mixture: Mixture, noisy: Array, precision: Array, edges: Array | None = None, nonnegative: bool = False
) -> tuple[Array, Array, Mixture]:
    """Return the posterior means and variances, and each component's expected count, sum of x and sum of |x|².

    Args:
        mixture: The prior. Its arrays broadcast to (batch, groups, components).
        noisy: (batch, N) real or complex observations of x.
        precision: Their noise precision, which broadcasts to (batch, N).
        edges: Boundaries, from 0 to N, of groups of entries with their own parameters.
        nonnegative: Whether the Gaussians are folded onto x ≥ 0.
    """
    batch, size = noisy.shape
    edges = np.array([0, size]) if edges is None else edges
    if get_namespace(noisy) is not np:
        return _compute_device_posterior(get_device(noisy).move(mixture), noisy, precision, edges, nonnegative)
    real, planes = noisy.real.dtype, 1 + np.iscomplexobj(noisy)
    model = np.empty((batch, len(edges) - 1, mixture.weights.shape[-1], 2 + planes))
    model[..., 0], model[..., 1] = np.log(np.maximum(mixture.weights, 1e-300)), mixture.variances / planes
    model[..., 2] = mixture.means.real
    model[..., 3:] = mixture.means.imag[..., None]
    variance = np.empty((batch, size), real)
    np.multiply(precision, planes, out=variance)
    mean, sums = np.empty(noisy.shape, noisy.dtype), np.zeros_like(model)
    values, means = (
        array.view(real).reshape(batch, size, planes) for array in (np.require(noisy, None, ["C", "W"]), mean)
    )
    split_kernel(
        _KERNELS[nonnegative],
        batch,
        5 * size,
        np.shape(precision)[-1:] in ((), (1,)),
        edges,
        values,
        variance,
        model,
        means,
        sums,
    )
    first = sums[..., 2] + 1j * sums[..., 3] if planes == 2 else sums[..., 2]
    return mean, variance, Mixture(sums[..., 0], first, sums[..., 1])


def _compute_device_posterior(
    mixture: Mixture, noisy: Array, precision: Array, edges: Array, nonnegative: bool
) -> tuple[Array, Array, Mixture]:
    """`mixture_posterior` in an array namespace, on (batch, components, entries) arrays for each group."""
    xp, planes, groups = get_namespace(noisy), 1 + is_complex_array(noisy), []
    precision, shape = cast_like(precision, noisy) * planes, (noisy.shape[0], len(edges) - 1, mixture.weights.shape[-1])
    log_weights = cast_like(xp.log(clip_below(mixture.weights, 1e-300)), noisy)
    model = log_weights, xp.astype(mixture.means, noisy.dtype), cast_like(mixture.variances / planes, noisy)
    for group, (start, stop) in enumerate(pairwise(edges.tolist())):
        log_weight, center, width = (xp.broadcast_to(values, shape)[:, group, :, None] for values in model)
        values = noisy[:, None, start:stop]
        weights = precision[:, None, start:stop] if precision.shape[-1] > 1 else precision[:, None, :]
        log_evidence, variances, gain = compute_shrinkage(weights, width)
        residual = values - center
        log_evidence = planes * log_evidence - 0.5 * gain * square_magnitude(residual)
        means = center + residual * (width * gain)
        if nonnegative:
            folded = compute_half_gaussian_moments(weights, values, width)
            pairs = zip(folded, (log_evidence, means, variances), strict=True)
            log_evidence, means, variances = (xp.where(width > 0, *pair) for pair in pairs)
        log_evidence += log_weight
        shares = exp(clip_below(log_evidence - xp.max(log_evidence, axis=1, keepdims=True), _MIN_LOG_RESPONSIBILITY))
        shares /= xp.sum(shares, axis=1, keepdims=True)
        weighted_means, variances = shares * means, planes * variances
        mean = xp.sum(weighted_means, axis=1)
        variance = xp.sum(shares * (variances + square_magnitude(means - mean[:, None, :])), axis=1)
        terms = shares, weighted_means, shares * (variances + square_magnitude(means))
        sums = (xp.astype(xp.sum(term, axis=2), xp.result_type(term, xp.float64))[:, None, :] for term in terms)
        groups.append((mean, variance, *sums))
    mean, variance, *statistics = (
        parts[0] if len(parts) == 1 else xp.concat(parts, axis=1) for parts in zip(*groups, strict=True)
    )
    return mean, variance, Mixture(*statistics)
