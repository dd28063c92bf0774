"""Each mixture component's share in a noisy observation. It runs once per recovery, so it needs no kernel."""

import numpy as np
from scipy.special import log_ndtr

from ampkit.backend.arrays import cast_like, is_complex_array, repeat_columns, select_rows, square_magnitude
from ampkit.backend.devices import get_device, get_namespace, to_numpy
from ampkit.backend.types import Array
from ampkit.units.mixture import Mixture

_MIN_PRECISION = 1e-20  # Stands for an unmeasured entry, and has a finite reciprocal in float32.


def compute_log_density(residual: Array, variance: Array) -> Array:
    """Return the log-density of a zero-mean Gaussian, which is circular if `residual` is complex."""
    xp, exponent = get_namespace(residual), 1.0 if is_complex_array(residual) else 0.5
    return -exponent * (xp.log(np.pi / exponent * variance) + square_magnitude(residual) / variance)


def compute_log_joint(
    mixture: Mixture, noisy: Array, precision: Array, edges: Array | None = None, nonnegative: bool = False
) -> Array:
    """Return ln p(component, noisy) as a (components, batch, N) array. The arguments are `mixture_posterior`'s."""
    xp, device = get_namespace(noisy), get_device(noisy)
    parts = (device.convert(np.moveaxis(np.array(to_numpy(part), ndmin=3), 2, 0)) for part in mixture)
    if edges is not None and len(edges) > 2:
        parts = (xp.stack([repeat_columns(rows, np.diff(edges)) for rows in xp.unstack(part)]) for part in parts)
    weights, means, variances = parts
    noise_var = 1 / xp.maximum(precision, _MIN_PRECISION)
    total = cast_like(variances, noisy) + noise_var
    log_joint = cast_like(xp.log(weights), noisy) + compute_log_density(noisy - xp.astype(means, noisy.dtype), total)
    if nonnegative:  # Folding doubles the density on x ≥ 0. A point mass has a score of zero, and is unchanged.
        scores = to_numpy(noisy * xp.sqrt(variances / total / noise_var))
        log_joint += cast_like(np.log(2) + log_ndtr(scores), log_joint)
    return log_joint


def compute_slab_probability(
    mixture: Mixture, noisy: Array, precision: Array, edges: Array | None = None, nonnegative: bool = False
) -> Array | None:
    """Return each entry's posterior probability of being non-zero, or None if `mixture` has no point mass at zero."""
    xp = get_namespace(noisy)
    is_spike = to_numpy((mixture.means == 0) & (mixture.variances == 0)).reshape(-1, mixture.weights.shape[-1]).all(0)
    if not is_spike.any():
        return None
    log_joint = compute_log_joint(mixture, noisy, precision, edges, nonnegative)
    joint = xp.exp(xp.maximum(log_joint - xp.max(log_joint, axis=0), -60.0))  # The floor keeps slow subnormals away.
    return xp.sum(select_rows(joint, ~is_spike), axis=0) / xp.sum(joint, axis=0)
