"""State evolution: the scalar recursion that predicts the error of AMP, generalized AMP and VAMP."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import ndtri

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.channels import Channel, Gaussian
from ampkit.inference.validation import as_signal_step
from ampkit.operators import SpatiallyCoupled
from ampkit.posterior.spectrum import Spectrum
from ampkit.priors.scalar import ScalarPrior
from ampkit.solvers.vamp import compute_extrinsic_error
from ampkit.theory.risk import Risk, check_scalar_prior, create_risk, mmse

_MIN_ERROR = 1e-14  # Relative to the signal's power: exact recovery.
# The iteration limit and the relative tolerance, matched to the cost and precision of each way to compute the risk.
_QUADRATURE_LIMITS, _LATTICE_LIMITS, _SIMULATION_LIMITS = (5000, 1e-8), (5000, 1e-4), (200, 2e-3)


@dataclass(frozen=True)
class Evolution:
    """`mse[t]` is the error after iteration t + 1, and `sigma[t]` the noise that this iteration denoised.

    `mse[-1]` is the fixed point if `converged`. `blocks`, for a coupled matrix, is the error of each block.
    """

    mse: Array
    sigma: Array
    converged: bool
    blocks: Array | None = None


def _run_recursion(
    steps: Iterator[tuple[Array, Array]], power: float, iterations: int | None, max_iterations: int, tolerance: float
) -> Evolution:
    """Run a recursion that yields (errors, σ²) columns, for `iterations` steps or until it converges."""
    errors, noises, converged = list[Array](), [], False
    for error, noise in islice(
        steps, max_iterations if iterations is None else checks.check_integer("iterations", iterations)
    ):
        is_exact = error.max() <= 10 * _MIN_ERROR * power
        converged = bool(is_exact or (errors and np.abs(error[:, 0] - errors[-1]).mean() <= tolerance * error.mean()))
        errors.append(error[:, 0])
        noises.append(noise.mean())
        if (converged and iterations is None) or not error.mean() < 1e12 * power:
            break
    if not converged and iterations is None:
        warnings.warn(
            f"state evolution has not converged after {len(errors)} iterations: mse[-1] is not a fixed point",
            stacklevel=3,
        )
    return Evolution(np.mean(errors, 1), np.sqrt(noises), converged, np.array(errors))


@cache
def _get_normal_lattice() -> tuple[Array, Array]:
    """Return a Fibonacci lattice mapped to two standard normals. It integrates far better than random draws."""
    count, stride = 28657, 17711
    index = np.arange(count)
    return ndtri((index + 0.5) / count)[None], ndtri((index * stride % count + 0.5) / count)[None]


def create_information_function(channel: Channel | None, noise_var: float, power: float) -> Callable[[Array], Array]:
    """Return the map from the error of x to a measurement's mean Fisher information on A x: 1 / (rate σ²)."""
    if channel is None:
        return lambda error: 1 / (noise_var + error)
    if not isinstance(channel, Channel):
        raise TypeError(f"channel must be an instance of one of ampkit.channels, got {channel!r}")

    if isinstance(channel, Gaussian):
        return lambda error: np.mean(1 / np.add.outer(noise_var + error, channel.variance.ravel()), -1)

    def compute_information(error: float) -> float:
        known, unknown = _get_normal_lattice()
        variance = max(error + noise_var, channel.min_variance * power)
        mean = np.sqrt(max(power - error, 0)) * known
        y = channel.sample(mean + np.sqrt(variance) * unknown)
        posterior_variance = channel.posterior(y, mean, np.full(y.shape, variance), channel.begin(y))[1]
        return float(max(1 - posterior_variance.mean() / variance, 1e-9) / variance)

    return np.vectorize(compute_information)


def _iterate_amp(
    risk: Risk, rate: float, information: Callable[[Array], Array], error: Array
) -> Iterator[tuple[Array, Array]]:
    while True:
        noise = 1 / (rate * information(np.maximum(error, _MIN_ERROR * risk.power + 1e-300)))
        error = risk.evaluate(noise)[0]
        yield error, noise


def _iterate_vamp(risk: Risk, spectrum: Spectrum, noise_var: float, variance: Array) -> Iterator[tuple[Array, Array]]:
    floor = _MIN_ERROR * risk.power + 1e-300
    while True:
        noise = np.maximum(
            spectrum.compute_effective_noise(np.maximum(variance, floor), noise_var + 1e-3 * floor), floor
        )
        error, divergence = risk.evaluate(noise)
        yield error, noise
        variance = compute_extrinsic_error(error, np.clip(divergence, 0, 1 - 1e-9), noise)


def state_evolution(
    prior: Any,
    rate: float,
    noise_var: float = 0.0,
    *,
    channel: Channel | None = None,
    spectrum: Any = None,
    examples: Any = None,
    start: float | None = None,
    iterations: int | None = None,
    seed: int = 0,
) -> Evolution:
    """Predict the error at each iteration of an undamped run, for matrix entries of variance 1/N.

    Args:
        prior: Any prior or denoiser that `recover` takes.
        rate: Real measurements per real unknown.
        noise_var: The variance of the Gaussian noise.
        channel: Gives the recursion of generalized AMP. The signal is real.
        spectrum: The matrix's singular values, or a representative sample of them, which gives the recursion of VAMP.
            Orthonormal rows are `[1.0]`.
        examples: Signals, with the signals first, or a scalar prior to draw them from. A scalar prior needs none,
            and a learned one that can sample uses its own.
        start: The error before the first iteration. With `Magnitude` it defaults to half of the prior's variance.
        iterations: Run exactly this many. By default it runs until it converges, and warns if it does not.
        seed: Seeds the noise added to examples.

    Raises:
        ValueError: If a number is out of range, both `channel` and `spectrum` are given, or `examples` are missing.
    """
    step, rate = as_signal_step(prior), checks.check_number("rate", rate, 0, ends="(]")
    noise_var, risk = checks.check_number("noise_var", noise_var, 0), create_risk(step, examples, seed)
    power, initial_error = (
        float(risk.power.mean()),
        risk.constant_error if spectrum is not None and step.traits.is_spatial else risk.prior_error,
    )
    if start is not None:
        initial_error = np.full_like(initial_error, checks.check_number("start", start, 0))
    elif channel is not None and not getattr(channel, "shows_phase", True):
        initial_error = initial_error / 2
    if spectrum is None:
        steps = _iterate_amp(risk, rate, create_information_function(channel, noise_var, power), initial_error)
    elif channel is not None:
        raise ValueError("state evolution takes a channel or a spectrum, not both")
    else:
        singular = checks.check_array("spectrum", spectrum).ravel().astype(float)
        if singular.min() < 0 or singular.max() == 0:
            raise ValueError(
                f"spectrum must be non-negative and not all zero, got {singular.min():g} to {singular.max():g}"
            )
        steps = _iterate_vamp(
            risk,
            Spectrum(singular**2, np.full(len(singular), min(rate, 1) / len(singular)), 1),
            noise_var,
            initial_error,
        )
    max_iterations, tolerance = _SIMULATION_LIMITS
    if isinstance(step, ScalarPrior) and examples is None:
        max_iterations, tolerance = _QUADRATURE_LIMITS if channel is None else _LATTICE_LIMITS
    result = _run_recursion(steps, power, iterations, max_iterations, tolerance)
    return Evolution(result.mse, result.sigma, result.converged)


def coupled_state_evolution(
    prior: ScalarPrior, operator: SpatiallyCoupled, noise_var: float = 0.0, *, iterations: int | None = None
) -> Evolution:
    """Predict the error of each block behind a spatially coupled `operator`. The rest is as for `state_evolution`.

    Raises:
        TypeError: If `prior` is not a scalar prior, or `operator` is not a `SpatiallyCoupled`.
    """
    if not isinstance(operator, SpatiallyCoupled):
        raise TypeError(f"operator must be a SpatiallyCoupled, got {type(operator).__name__}")
    (mean, variance), noise_var = check_scalar_prior(prior).moments, checks.check_number("noise_var", noise_var, 0)
    power, profile, blocks = variance + mean**2, operator.profile, len(operator.profile)

    def iterate_blocks() -> Iterator[tuple[Array, Array]]:
        error = np.full(blocks, variance)
        while True:
            residual_variance = noise_var + profile @ np.maximum(error, _MIN_ERROR * power) / blocks
            noise = blocks / (profile.T @ (operator.rates / residual_variance))
            error = mmse(prior, noise)
            yield error[:, None], noise

    return _run_recursion(iterate_blocks(), power, iterations, 20_000, 1e-8)
