"""Measurements as Gaussian sites: a value of A x, and a noise variance, for each.

Without a channel they are the measurements and the noise. Behind one, expectation propagation finds them, and a
saturated reading or an outlier gets a large variance.
"""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, compute_row_mean, compute_row_power
from ampkit.backend.types import Array
from ampkit.channels.additive import Outliers, OutlierState
from ampkit.posterior.stationary import Moments
from ampkit.priors.spectrum import add_momentum
from ampkit.solvers.base import Observations
from ampkit.solvers.likelihood import LikelihoodState, evaluate_likelihood
from ampkit.solvers.problem import Problem

_STEP_SIZE = 0.7  # Less is steadier and slower.
_NOISE_PSEUDO_COUNT = 0.5
_MAX_NOISE_GROWTH = 10.0  # In one iteration. The spectrum grows too, to explain the same misfit.
_MIN_INFORMATION = 1e-3  # A site that removes less of its prediction's variance is replaced by a placeholder.
_PLACEHOLDER_VARIANCE = 1e7  # Relative to that variance. With less, a run of placeholders would pin the estimate.
_MIN_NOISE_SHARE = 0.02  # Of a prediction's variance. With fewer rows than columns, learned noise would fall to zero.
# Of the variance of A x. A stationary process predicts an edge or a peak poorly, and would take it for outliers.
_OUTLIER_TOLERANCE = 0.05


class Sites(NamedTuple):
    """In working units."""

    values: Array  # (batch, M)
    variances: Array  # (batch, M), or (batch, 1) without a channel.
    is_informative: Array  # Shaped like `variances`. False where a site is only a placeholder.
    noise_var: Array  # (batch, 1): the Gaussian noise before the channel.
    noise_step: Array  # (batch, 1): the last change in its logarithm.
    channel_state: object = None


def initialize_sites(problem: Problem, y: Array, power: Array, noise_var: Array, data: Observations) -> Sites:
    """Return the first sites, from rough measurements `y` with the variance `power`."""
    sites = Sites(y, noise_var, np.ones(noise_var.shape, bool), noise_var, np.zeros(noise_var.shape))
    if problem.channel is None or data.channel_input is None:
        return sites
    if isinstance(problem.channel, Outliers):
        y = _clip_extremes(data.channel_input / data.unit).view(y.dtype)
        power = y.var(1, keepdims=True) + noise_var
    sites = sites._replace(channel_state=problem.channel.begin(data.channel_input))
    first = _match_moments(problem, sites, y, np.broadcast_to(power, y.shape), data)
    return first._replace(channel_state=sites.channel_state)


def update_sites(problem: Problem, sites: Sites, moments: Moments, data: Observations) -> Sites:
    """Return the next sites, from the posterior that `sites` gave."""
    min_noise_var = np.maximum(data.min_noise_var, moments.min_noise_var)
    # MacKay's update, under a prior that removes noise which explains less than about one measurement.
    prior_term = _NOISE_PSEUDO_COUNT / (sites.noise_var * moments.weights.shape[1])
    growth = compute_row_power(moments.weights) / (compute_row_mean(moments.inverse_diagonal) + prior_term)
    step = np.minimum(add_momentum(np.log(growth + TINY_DOUBLE), sites.noise_step), np.log(_MAX_NOISE_GROWTH))
    noise_var = problem.learns_noise * np.exp(step) * sites.noise_var
    sites = sites._replace(noise_step=step)
    if problem.channel is None:
        noise_var = np.maximum(noise_var, min_noise_var)
        return sites._replace(variances=noise_var, noise_var=noise_var)

    mean = sites.values - moments.weights / moments.inverse_diagonal
    variance = np.maximum(1 / moments.inverse_diagonal - sites.variances, 1e-6 * sites.noise_var)
    noise_floor = problem.learns_noise * _MIN_NOISE_SHARE * np.median(variance, 1, keepdims=True)
    noise_var = np.maximum(np.maximum(noise_var, noise_floor), data.min_noise_var)
    new = _match_moments(problem, sites._replace(noise_var=noise_var), mean, variance, data)
    old_precisions = (1 - _STEP_SIZE) / sites.variances
    new_precisions = _STEP_SIZE / np.maximum(new.variances, min_noise_var)
    variances = 1 / (old_precisions + new_precisions)
    values = variances * (old_precisions * sites.values + new_precisions * new.values)
    return new._replace(values=values, variances=variances)


def _match_moments(problem: Problem, sites: Sites, mean: Array, variance: Array, data: Observations) -> Sites:
    """Return the sites that move each prediction N(mean, variance) of A x as the channel does."""
    channel = problem.channel
    assert channel is not None and data.channel_input is not None
    channel_state = sites.channel_state
    if isinstance(channel_state, OutlierState):
        tolerance = _OUTLIER_TOLERANCE * mean.var(1, keepdims=True) * data.unit**2
        channel_state = channel_state._replace(tolerance=tolerance)
    state = LikelihoodState(sites.noise_var, channel_state)
    score, curvature, _, state = evaluate_likelihood(problem, mean, variance, data, state)
    noise_var = sites.noise_var

    # A count of zero has a slope but no curvature, which no Gaussian site can express.
    if (count_variances := channel.compute_noise_variance((mean + score * variance) * data.unit)) is not None:
        values = data.y.astype(mean.dtype)
        variances = count_variances / data.unit / data.unit + noise_var
        is_informative = np.ones(mean.shape, bool)
    elif isinstance(channel, Outliers):  # The site of a doubtful one would have a value far from any measurement.
        measured = data.channel_input.view(mean.dtype) / data.unit
        is_informative = abs(score) * (variance + sites.noise_var) >= abs(measured - mean) / 2
        values = measured
        variances = np.maximum(noise_var, _MIN_NOISE_SHARE * np.median(variance, 1, keepdims=True))
    else:
        is_informative = curvature * (variance + noise_var) > _MIN_INFORMATION
        curvature = np.where(is_informative, curvature, 1)
        values = mean + score / curvature
        variances = np.maximum(1 / curvature - variance, noise_var)
    values = np.where(is_informative, values, mean)
    variances = np.where(is_informative, variances, _PLACEHOLDER_VARIANCE * (variance + noise_var))
    return Sites(values, variances, is_informative, noise_var, sites.noise_step, state.channel_state)


def _clip_extremes(values: Array) -> Array:
    """Bound the outliers. `Outliers.rough` removes them, and with them the peaks of a signal that is mostly flat."""
    median = np.median(values, 1, keepdims=True)
    bound = 3 * np.quantile(abs(values - median), 0.9, 1, keepdims=True)
    return np.ascontiguousarray(np.clip(values, median - bound, median + bound))
