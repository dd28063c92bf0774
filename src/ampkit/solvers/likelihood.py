"""The output step of generalized AMP and VAMP: the derivatives of a channel's log-likelihood."""

from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import as_complex, as_real, compute_row_mean, compute_row_power
from ampkit.backend.types import Array
from ampkit.solvers.base import Fit, Observations
from ampkit.solvers.problem import Problem

MIN_CURVATURE = 1e-3  # Relative to 1 / |A x|². Lower lets an uninformative channel take unbounded steps.
_SLACK_STEP = 0.7  # The share of a Fisher scoring step that the slack takes: less is steadier and slower.


class LikelihoodState(NamedTuple):
    slack: Array  # Extra variance before the channel: the noise, or error that the signal step does not report.
    channel_state: object


def initialize_likelihood(problem: Problem, data: Observations) -> LikelihoodState | None:
    """Return the first state, or None if there is no channel."""
    if problem.channel is None or data.channel_input is None:
        return None
    return LikelihoodState(data.noise_var, problem.channel.begin(data.channel_input))


def _differentiate(
    problem: Problem, mean: Array, variance: Array, data: Observations, channel_state: object
) -> tuple[Array, Array, object]:
    channel, y, unit = problem.channel, data.channel_input, data.unit
    assert channel is not None and y is not None
    z, z_variance = mean * unit, np.broadcast_to(variance * unit**2, mean.shape)
    joins_parts = problem.observes_whole and problem.part_count == 2
    splits_parts = problem.spec.is_complex and not problem.observes_whole
    if joins_parts:
        prior = as_complex(z), z_variance[:, ::2] + z_variance[:, 1::2]
    else:
        prior = (as_real(z), np.repeat(z_variance, 2, 1) / 2) if splits_parts else (z, z_variance)
    new_z, new_variance = channel.posterior(y, *prior, channel_state)
    if joins_parts:
        new_z, new_variance = as_real(new_z), np.repeat(new_variance, 2, 1) / 2
    elif splits_parts:
        new_z, new_variance = as_complex(new_z), new_variance[:, ::2] + new_variance[:, 1::2]
    score, curvature = (new_z - z) / (unit * variance), (1 - new_variance / z_variance) / variance
    return score, curvature, channel.update_state(y, *prior, channel_state)


def evaluate_likelihood(
    problem: Problem, mean: Array, variance: Array, data: Observations, state: LikelihoodState
) -> tuple[Array, Array, Fit, LikelihoodState]:
    """Differentiate the log-likelihood of A x ~ N(mean, variance + slack) in `mean`, and refit the slack.

    Returns the first derivative, minus the second, the fit and the next state.
    """
    assert problem.channel is not None
    total = variance + state.slack + problem.channel.min_variance * data.power
    score, curvature, channel_state = _differentiate(problem, mean, total, data, state.channel_state)
    residual, signal_error = compute_row_mean(total), compute_row_mean(variance)
    excess = (np.abs(score) ** 2 - curvature) * total
    growth = (1 if problem.spec.is_complex else 2) * compute_row_mean(excess) / (compute_row_power(excess) + 1e-300)
    if problem.traits.trusts_variance:  # See `AMP._compute_fit`: only a clear excess counts.
        growth = np.minimum(growth, 1) - signal_error / residual
    slack = np.maximum(state.slack + residual * np.clip(_SLACK_STEP * growth, -_SLACK_STEP, 1), data.min_noise_var)
    if problem.learns_noise:
        noise_var, predicted = slack, residual
    else:
        noise_var, predicted = data.noise_var, residual - state.slack + data.noise_var
    fit = Fit(noise_var, residual, predicted, signal_error, channel_state=channel_state)
    return score, curvature, fit, LikelihoodState(slack, channel_state)
