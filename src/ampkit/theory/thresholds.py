"""The thresholds of Bayes AMP and of the Bayes-optimal estimator."""

from typing import Any

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.channels import Channel
from ampkit.priors.scalar import ScalarPrior
from ampkit.theory.evolution import create_information_function
from ampkit.theory.risk import check_scalar_prior, compute_mutual_information, mmse


def spinodal(prior: ScalarPrior, *, channel: Channel | None = None) -> float:
    """Return the least M/N at which AMP with the true `prior` recovers noiseless measurements exactly.

    Raises:
        TypeError: If `prior` is not a scalar prior.
        ValueError: If `channel` allows no exact recovery of continuous values.
    """
    unit = check_scalar_prior(prior).unit
    information = create_information_function(channel, 0.0, unit**2)

    def compute_fixed_point_rate(log_noise: Array | float) -> Array:
        """The rate at which state evolution has a fixed point at this σ². AMP must be above every one."""
        noise = np.exp(log_noise) * unit**2
        return np.asarray(1 / (noise * information(mmse(prior, noise) + 1e-300)))

    is_discrete = not prior.mixture.variances.any()
    if channel is not None and not is_discrete and channel.shows_phase:
        raise ValueError(
            f"no rate recovers continuous values exactly through {type(channel).__name__}: use state_evolution"
        )
    grid = np.linspace(-3 if channel is not None and is_discrete else -14, 12 if channel is None else 4, 27)
    rates = compute_fixed_point_rate(grid)
    best = int(rates.argmax())
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    refined = minimize_scalar(lambda point: -compute_fixed_point_rate(point), bounds=bounds, options={"xatol": 1e-2})
    return float(max(-refined.fun, rates[best]))


def free_energy(prior: ScalarPrior, rate: float, noise_var: float, mse: Any) -> Array:
    """Return the replica free energy at M/N = `rate` for each value in the array `mse`, up to a constant.

    Its stationary points are the fixed points of state evolution, and its minimum is the Bayes-optimal error.

    Raises:
        ValueError: If `mse` is negative, or is zero without noise.
    """
    rate, error = checks.check_number("rate", rate, 0, ends="(]"), checks.check_array("mse", mse).astype(float)
    total = checks.check_number("noise_var", noise_var, 0) + error
    if (error < 0).any() or (total <= 0).any():
        raise ValueError(f"mse must be positive, got {error.min():g}")
    information = compute_mutual_information(check_scalar_prior(prior), total / rate)
    return np.asarray(information + rate / 2 * (np.log(total) - error / total))


def _find_fixed_points(prior: ScalarPrior, rate: float, noise_var: float) -> Array:
    """Return the errors at the fixed points of state evolution, in increasing order."""

    def compute_residual(log_noise: Array | float) -> Array:
        return np.asarray((noise_var + mmse(prior, np.exp(log_noise))) / np.exp(log_noise) - rate)

    grid = np.linspace(
        np.log(0.99 * max(noise_var, 1e-30 * prior.unit**2) / rate),
        np.log(1.01 * (noise_var + prior.unit**2) / rate),
        300,
    )
    crossings = np.flatnonzero(np.diff(compute_residual(grid) > 0))
    return np.array([float(mmse(prior, np.exp(brentq(compute_residual, grid[i], grid[i + 1])))) for i in crossings])


def bayes_optimal_error(prior: ScalarPrior, rate: float, noise_var: float = 0.0) -> float:
    """Return the minimum mean squared error at M/N = `rate`. Between the two thresholds, AMP does not reach it."""
    rate, noise_var = checks.check_number("rate", rate, 0, ends="(]"), checks.check_number("noise_var", noise_var, 0)
    if noise_var == 0 and rate >= bayes_threshold(prior):
        return 0.0
    errors = _find_fixed_points(check_scalar_prior(prior), rate, noise_var)
    return float(errors[free_energy(prior, rate, noise_var, errors).argmin()])


def bayes_threshold(prior: ScalarPrior, noise_var: float = 0.0) -> float:
    """Return the M/N at which the Bayes-optimal error drops. Without noise it is the information dimension.

    Raises:
        ValueError: If `noise_var` is too large for a first-order transition.
    """
    weights, _, variances = check_scalar_prior(prior).mixture
    if checks.check_number("noise_var", noise_var, 0) == 0:
        return float(weights[variances > 0].sum())
    noise = np.geomspace(noise_var / 10, 1e3 * prior.unit**2, 600)
    rates = (noise_var + mmse(prior, noise)) / noise
    increasing = np.flatnonzero(np.diff(rates) > 0)  # Only here do two stable fixed points coexist.
    if len(increasing) < 3:
        raise ValueError(
            f"at noise_var = {noise_var:g} the error falls smoothly with the rate: a threshold needs less noise"
        )

    def compute_energy_difference(rate: float) -> float:
        energies = free_energy(prior, rate, noise_var, _find_fixed_points(prior, rate, noise_var))
        return float(energies[-1] - energies[0])

    low, high = rates[increasing[0]], rates[increasing[-1]]
    return float(brentq(compute_energy_difference, low + 0.02 * (high - low), high - 0.02 * (high - low), xtol=1e-6))
