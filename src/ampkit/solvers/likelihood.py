"""The output step of generalized AMP and VAMP: the derivatives of a channel's log-likelihood."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, as_complex, as_real, compute_row_mean, compute_row_power
from ampkit.backend.types import Array
from ampkit.solvers.base import Fit, Observations
from ampkit.solvers.problem import Problem

MIN_CURVATURE = 1e-3  # Relative to 1 / |A x|². Lower lets an uninformative channel take unbounded steps.
_SCORING_STEP = 0.7  # The share of a Fisher scoring step that the excess variance takes: less is steadier and slower.


class LikelihoodState(NamedTuple):
    excess_variance: Array  # Before the channel: the noise, or error that the signal step does not report.
    channel_state: object


def initialize_likelihood(problem: Problem, data: Observations) -> LikelihoodState | None:
    """Return the first state, or None if there is no channel."""
    if problem.channel is None or data.channel_input is None:
        return None
    return LikelihoodState(data.noise_var, problem.channel.begin(data.channel_input))


def _differentiate(
    problem: Problem, mean: Array, variance: Array, data: Observations, channel_state: object
) -> tuple[Array, Array, object]:
    channel = problem.channel
    y = data.channel_input
    unit = data.unit
    assert channel is not None and y is not None
    z = mean * unit
    z_variance = np.broadcast_to(variance * unit**2, mean.shape)
    joins_parts = problem.observes_whole and problem.part_count == 2
    splits_parts = problem.spec.is_complex and not problem.observes_whole
    if joins_parts:
        prior = as_complex(z), z_variance[:, ::2] + z_variance[:, 1::2]
    else:
        prior = (as_real(z), np.repeat(z_variance, 2, 1) / 2) if splits_parts else (z, z_variance)
    new_z, new_variance = channel.posterior(y, *prior, channel_state)
    if joins_parts:
        new_z = as_real(new_z)
        new_variance = np.repeat(new_variance, 2, 1) / 2
    elif splits_parts:
        new_z = as_complex(new_z)
        new_variance = new_variance[:, ::2] + new_variance[:, 1::2]
    score = (new_z - z) / (unit * variance)
    curvature = (1 - new_variance / z_variance) / variance
    return score, curvature, channel.update_state(y, *prior, channel_state)


def evaluate_likelihood(
    problem: Problem, mean: Array, variance: Array, data: Observations, state: LikelihoodState
) -> tuple[Array, Array, Fit, LikelihoodState]:
    """Differentiate the log-likelihood of A x ~ N(mean, variance + excess) in `mean`, and refit the excess.

    Returns the first derivative, minus the second, the fit and the next state.
    """
    assert problem.channel is not None
    total = variance + state.excess_variance + problem.channel.min_variance * data.power
    score, curvature, channel_state = _differentiate(problem, mean, total, data, state.channel_state)
    residual = compute_row_mean(total)
    signal_error = compute_row_mean(variance)
    excess = (np.abs(score) ** 2 - curvature) * total
    growth = compute_row_mean(excess) / (compute_row_power(excess) + TINY_DOUBLE)
    growth *= 1 if problem.spec.is_complex else 2
    if problem.traits.trusts_variance:  # See `AMP._compute_fit`: only a clear excess counts.
        growth = np.minimum(growth, 1) - signal_error / residual
    change = residual * np.clip(_SCORING_STEP * growth, -_SCORING_STEP, 1)
    excess_variance = np.maximum(state.excess_variance + change, data.min_noise_var)
    if problem.learns_noise:
        noise_var = excess_variance
        predicted = residual
    else:
        noise_var = data.noise_var
        predicted = residual - state.excess_variance + data.noise_var
    fit = Fit(noise_var, residual, predicted, signal_error, channel_state=channel_state)
    return score, curvature, fit, LikelihoodState(excess_variance, channel_state)
