"""A signal step's error on x + σ z, which is the only input of state evolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import (
    compute_row_mean,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    get_float_dtype,
)
from ampkit.backend.types import Array
from ampkit.priors.scalar import ScalarPrior
from ampkit.steps import SignalSpec, SignalStep, denoise_rows
from ampkit.units.mixture import mixture_posterior

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)
_PANEL_EDGES = np.linspace(-9, 9, 37)  # In standard deviations: precision against time.


class Risk(NamedTuple):
    """Each array is a column with one row per example, or a single row for a scalar prior."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # σ² to the mean squared error and the divergence.
    prior_error: Array  # Before any measurement.
    constant_error: Array  # Of the best constant.
    power: Array


def check_scalar_prior(prior: object) -> ScalarPrior:
    """Return `prior`, or raise `TypeError` if it is not a scalar prior."""
    if not isinstance(prior, ScalarPrior):
        raise TypeError(f"prior must be a scalar prior such as GaussBernoulli or Discrete, got {type(prior).__name__}")
    return prior


def _build_quadrature(prior: ScalarPrior, noise_var: Array) -> tuple[Array, Array, Array]:
    """For each σ² in a column: nodes for x + σ z, their weights, and the density there.

    Panels follow every component's own width, so a narrow spike inside a wide slab is resolved.
    """
    weights, means, variances = prior.mixture
    widths = np.sqrt(variances + noise_var)[..., None]
    edges = np.sort((means[:, None] + widths * _PANEL_EDGES).reshape(len(noise_var), -1), 1)
    half = np.diff(edges)[..., None] / 2
    nodes = (edges[:, :-1, None] + half * (1 + _NODES)).reshape(len(noise_var), -1)
    density = weights @ (np.exp(-0.5 * ((nodes[:, None] - means[:, None]) / widths) ** 2) / widths) / np.sqrt(2 * np.pi)
    return nodes, (half * _WEIGHTS).reshape(nodes.shape), density


def mmse(prior: ScalarPrior, noise_var: Any) -> Array:
    """Return the minimum mean squared error of x given x + N(0, noise_var), with the shape of `noise_var`.

    Raises:
        TypeError: If `prior` is not a scalar prior.
    """
    column = np.asarray(noise_var, float).reshape(-1, 1)
    nodes, weights, density = _build_quadrature(check_scalar_prior(prior), column)
    variance = mixture_posterior(prior.mixture, nodes, 1 / column)[1]
    return np.reshape(np.sum(weights * density * variance, 1), np.shape(noise_var))


def compute_mutual_information(prior: ScalarPrior, noise_var: Array) -> Array:
    """Return the mutual information between x and x + N(0, noise_var), in nats."""
    _, weights, density = _build_quadrature(prior, noise_var.reshape(-1, 1))
    entropy = -(weights * density * np.log(density + 1e-300)).sum(1)
    return np.asarray(entropy.reshape(noise_var.shape) - 0.5 * (1 + np.log(2 * np.pi * noise_var)))


def get_example_signals(step: SignalStep, examples: Any, count: int, seed: int) -> Array:
    """Return (count, *shape) signals: the array `examples`, draws from it, or for None the step's own samples."""
    if examples is None:
        if not hasattr(step, "sample") or step.traits.signal_shape is None:
            raise ValueError(f"{type(step).__name__} cannot draw signals: pass examples, with the signals first")
        return np.asarray(step.sample(count, seed))
    if isinstance(examples, ScalarPrior):
        return examples.sample((1, 120_000), seed)
    signals = checks.check_array("examples", examples)
    return signals[None] if signals.ndim == 1 or signals.shape == step.traits.signal_shape else signals


def create_risk(step: SignalStep, examples: Any, seed: int) -> Risk:
    """Return the risk of `step`: by quadrature for a scalar prior without `examples`, otherwise by simulation."""
    if isinstance(step, ScalarPrior) and examples is None:

        def integrate_risk(noise_var: Array) -> tuple[Array, Array]:
            error = mmse(step, noise_var)
            return error, error / noise_var

        mean, variance = step.moments
        return Risk(integrate_risk, *(np.full((1, 1), value) for value in (variance, variance, variance + mean**2)))

    signals = get_example_signals(step, examples, 100, seed)
    spec = SignalSpec(
        signals.shape[1:], get_float_dtype(step.traits.single_precision, np.iscomplexobj(signals)), seed=seed
    )
    flat = signals.reshape(len(signals), -1).astype(get_float_dtype(False, spec.is_complex))
    draws = draw_gaussian_noise(create_probe_rng(seed), flat.shape, flat.dtype)  # The same at every step.

    def simulate_risk(noise_var: Array) -> tuple[Array, Array]:
        sigma = np.sqrt(noise_var)
        mean, _, divergence, _ = denoise_rows(step, flat + sigma * draws, sigma, spec)
        assert divergence is not None
        return compute_row_power(mean - flat), divergence

    center = (
        step.moments[0]
        if isinstance(step, ScalarPrior)
        else flat.mean(0)
        if step.traits.signal_shape and len(flat) > 1
        else 0
    )
    return Risk(
        simulate_risk,
        compute_row_power(flat - center),
        compute_row_mean(np.abs(flat - flat.mean(1, keepdims=True)) ** 2),
        compute_row_power(flat),
    )
