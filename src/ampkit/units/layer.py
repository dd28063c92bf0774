"""A layer: independent units of one kind, each with its own parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from ampkit.backend.arrays import cast_like
from ampkit.backend.devices import Constant, get_namespace, is_numpy
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array
from ampkit.units import formulas, kernels
from ampkit.units.kernels import FIELD, LOG_ODDS, PRECISION

KINDS = ("binary", "gaussian", "gauss-bernoulli", "truncated-gaussian", "truncated-gauss-bernoulli")
_MAX_ROOT = 1e6  # Of a matched precision or field, which float32 must still resolve.
_MIN_RELATIVE_PRECISION = -2000  # Times 1 / (high - low)²: the mass is then almost all at the two bounds.


class Moments(NamedTuple):
    """The posterior of each unit, as (batch, size) arrays."""

    log_slab: Array  # Log of the mass away from the spike; of all the mass where there is no spike.
    mean: Array
    variance: Array


@dataclass(frozen=True)
class Layer:
    """Units with weight exp(η + V x - U x² / 2) on [low, high], plus a spike of weight one at zero for some kinds.

    `parameters` has the rows U, V and η, and its dtype sets the precision of the arithmetic. A binary unit uses
    only V. An untruncated unit needs a positive total precision, so evidence can take away at most 95% of its own.
    """

    kind: str
    parameters: Array
    low: float = -np.inf
    high: float = np.inf

    @property
    def has_spike(self) -> bool:
        """Whether a unit is exactly zero with a positive probability."""
        return self.kind == "binary" or self.kind.endswith("bernoulli")

    @property
    def is_bounded(self) -> bool:
        """Whether a unit is confined to a finite interval."""
        return self.kind == "binary" or self.kind.startswith("truncated")

    @property
    def size(self) -> int:
        """The number of units."""
        return int(self.parameters.shape[1])

    def slab(self) -> Layer:
        """Return the same units without their spike."""
        return replace(self, kind=self.kind.replace("gauss-bernoulli", "gaussian"))

    def moments(self, precision: Array | float = 0.0, field: Array | float = 0.0) -> Moments:
        """Return the moments under the evidence exp(field x - precision x² / 2): (7) of Tramel et al. (2016).

        `precision` and `field` broadcast to (batch, size). The result is on the device of `field`.
        """
        if not is_numpy(field):
            return self._compute_device_moments(precision, field)  # type: ignore[arg-type]
        parameters = self.parameters
        shape = np.broadcast_shapes(np.shape(precision), np.shape(field), (1, self.size))
        out = np.empty((3, *shape), parameters.dtype)
        arrays = parameters, _broadcast_like(precision, out[0]), _broadcast_like(field, out[0]), out
        if self.kind == "binary":
            split_kernel(kernels.fill_binary_moments, shape[0], self.size / 2, *arrays)
        elif self.is_bounded:
            bounds = parameters.dtype.type(self.low), parameters.dtype.type(self.high)
            split_kernel(kernels.fill_truncated_moments, shape[0], 5 * self.size, *arrays, self.has_spike, *bounds)
        else:
            split_kernel(kernels.fill_gaussian_moments, shape[0], self.size, *arrays, self.has_spike)
        return Moments(*out)

    @cached_property
    def _constants(self) -> tuple[Constant, Constant]:
        return Constant(self.parameters), Constant(np.array([self.low, self.high]))

    def match_parameters(self, other: Array) -> Array:
        """Return `parameters` on the device of `other`. A device's copy is cached, so it misses later changes."""
        return self.parameters if is_numpy(other) else self._constants[0].match(other)

    def _compute_device_moments(self, precision: Array | float, field: Array) -> Moments:
        xp, precision = get_namespace(field), cast_like(precision, field)
        prior_precision, prior_field, log_odds = xp.unstack(self.match_parameters(field))
        if self.kind == "binary":
            return Moments(*formulas.compute_binary_moments(precision, prior_field + field))
        if self.is_bounded:
            bounds = xp.unstack(self._constants[1].match(field))
            slab = formulas.truncated_gaussian(prior_precision + precision, prior_field + field, *bounds)
        else:
            total = xp.broadcast_to(formulas.add_precisions(prior_precision, precision), field.shape)
            slab = formulas.compute_gaussian_moments(total, prior_field + field)
        log_slab = slab[0] + log_odds
        return Moments(log_slab, *(formulas.mix_with_spike(log_slab, *slab[1:]) if self.has_spike else slab[1:]))

    def log_partition(self, moments: Moments) -> Array:
        """Return each unit's float64 log-partition function under the evidence that gave `moments`."""
        return np.logaddexp(0, moments.log_slab, dtype=float) if self.has_spike else moments.log_slab.astype(float)

    def log_weight(self, values: Array) -> Array:
        """Return the unnormalised log-density of `values`: minus infinity where a unit cannot take them."""
        parameters = self.parameters
        if self.kind == "binary":
            return np.where((values == 0) | (values == 1), parameters[FIELD] * values, -np.inf)
        slab = parameters[LOG_ODDS] + values * (parameters[FIELD] - 0.5 * parameters[PRECISION] * values)
        slab = np.where((self.low <= values) & (values <= self.high), slab, -np.inf)
        return np.where(values == 0, 0, slab) if self.has_spike else slab

    def statistics(self, mean: Array, variance: Array | float, active: Array) -> Array:
        """Return the batch means of -x²/2, x and [x ≠ 0]: the gradients of the log-weight in U, V and η."""
        statistics = np.zeros_like(self.parameters)
        statistics[FIELD] = mean.mean(0)
        if self.kind != "binary":
            statistics[PRECISION] = -0.5 * (mean * mean + variance).mean(0)
            statistics[LOG_ODDS] = active.mean(0) if self.has_spike else 0
        return statistics

    def expected_statistics(self, moments: Moments) -> Array:
        """Return the expectation of `statistics` under `moments`."""
        active = moments.mean if self.kind == "binary" else 0.5 + 0.5 * np.tanh(0.5 * moments.log_slab)
        return self.statistics(moments.mean, moments.variance, active)

    def sample(self, field: Array, rng: np.random.Generator) -> Array:
        """Return one draw per entry of the (batch, size) `field`."""
        log_slab = self.moments(0.0, field).log_slab
        if self.kind == "binary":
            return np.asarray(rng.random(log_slab.shape, log_slab.dtype) < expit(log_slab), log_slab.dtype)
        bounds = float(self.low), float(self.high)
        return kernels.sample_slabs(
            self.parameters, _broadcast_like(field, log_slab), log_slab, self.has_spike, *bounds, rng
        )


def _broadcast_like(values: Array | float, template: Array) -> Array:
    if np.shape(values) == template.shape:
        return np.require(values, template.dtype, ["C", "W"])
    return np.full_like(template, values)


def match_moments(
    kind: str, density: Array, mean: Array, variance: Array, low: float, high: float, least_precision: float = -np.inf
) -> Layer:
    """Return the float32 layer whose units are non-zero with this `density`, and then have this `mean` and `variance`.

    The three arrays have one entry per unit. `low` and `high` bound a truncated `kind`.
    Where that variance needs a precision below `least_precision`, only the mean is matched.
    """
    parameters = np.zeros((3, len(density)))
    if kind == "binary":
        parameters[FIELD] = logit(density)
        return Layer(kind, parameters.astype(np.float32), 0.0, 1.0)
    parameters[PRECISION] = np.maximum(1 / variance, least_precision)
    parameters[FIELD] = mean * parameters[PRECISION]
    layer = Layer(kind, parameters, low, high) if kind.startswith("truncated") else Layer(kind, parameters)
    slab = layer.slab()
    if layer.is_bounded:
        parameters[PRECISION], parameters[FIELD] = _match_truncated_moments(mean, variance, low, high, least_precision)
    if layer.has_spike:
        parameters[LOG_ODDS] = logit(density) - slab.moments().log_slab[0]
    return replace(layer, parameters=parameters.astype(np.float32))


def _match_truncated_moments(
    mean: Array, variance: Array, low: float, high: float, min_precision: float
) -> tuple[Array, Array]:
    """Return precisions and fields. The mean is monotonic in the field; at that mean, so is the variance."""

    def compute_moments(precision: Array, field: Array) -> Moments:
        return Layer("truncated-gaussian", np.zeros((3, len(field)), np.float32), low, high).moments(precision, field)

    def compute_mean_error(excess_field: Array, precision: Array, mean: Array) -> Array:
        return np.asarray(compute_moments(precision, precision * mean + excess_field).mean[0] - mean)

    def find_field(precision: Array, mean: Array) -> Array:
        return np.asarray(precision * mean + _find_roots(compute_mean_error, -_MAX_ROOT, precision, mean))

    def compute_variance_error(precision: Array, mean: Array, variance: Array) -> Array:
        return np.asarray(np.log(compute_moments(precision, find_field(precision, mean)).variance[0] / variance))

    lower_bound = max(min_precision, _MIN_RELATIVE_PRECISION / (high - low) ** 2)
    precision = np.maximum(_find_roots(compute_variance_error, lower_bound, mean, variance), min_precision)
    return precision, find_field(precision, mean)


def _find_roots(function: Callable[..., Array], lower_bound: float, *arguments: Array) -> Array:
    """Return each entry's root in [lower_bound, 10⁶], or the better end of that range. It searches a sinh scale."""
    from scipy.optimize.elementwise import find_root

    bracket = tuple(np.arcsinh([lower_bound, _MAX_ROOT]))
    result = find_root(
        lambda x, *rest: function(np.sinh(x), *rest), bracket, args=arguments, tolerances={"xatol": 3e-5}
    )
    return np.asarray(np.sinh(np.where(np.less(*np.abs(result.f_bracket)), *result.bracket)))
