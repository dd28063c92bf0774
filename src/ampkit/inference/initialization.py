"""The start of a run: measurements in working units, and the estimate that precedes all evidence."""

import numpy as np

from ampkit.backend.arrays import (
    TINY_DOUBLE,
    TINY_SINGLE,
    cast_like,
    compute_row_mean,
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    is_single_precision,
    square_magnitude,
)
from ampkit.backend.devices import HOST, Device, get_device, get_namespace
from ampkit.backend.types import Array
from ampkit.posterior.lanczos import run_lanczos
from ampkit.solvers.base import Observations
from ampkit.solvers.problem import Problem
from ampkit.steps import MIN_POWER, Estimate, InitialEstimate, Measurements, SupportsWarmStart, create_batch

type Start = Array | Estimate | None  # The user's (batch, N) signals, or an estimate in working units.

# Noise to be learned starts at this share of the measurements' power. A denoiser cannot lower it later.
_INITIAL_NOISE_SHARE = 1e-2
_INITIAL_DENOISER_NOISE_SHARE = 1e-6
# The relative error of a product, which counts as noise.
_SINGLE_ROUNDING = 3e-7
_DOUBLE_ROUNDING = 1e-12
_MAX_CHANNEL_SCALE = 1e100  # A channel computes variances in the user's units, which must stay in range.
_SPECTRAL_STEP_COUNT = 40


def initialize_run(
    problem: Problem, y: Array, indices: Array, start: Start, uses_initial_estimate: bool, device: Device = HOST
) -> tuple[Observations, InitialEstimate, object]:
    """Return the observations, the first estimate and the signal step's first state, all on `device`."""
    data, estimate, step_state = _scale_measurements(problem, y, indices, device)
    channel = problem.channel
    step = problem.step
    is_scale_known = channel is None or channel.shows_scale or problem.traits.unit
    if isinstance(start, Estimate):
        initial = InitialEstimate(device.move(start))
    elif start is not None:
        initial = InitialEstimate(_convert_start(problem, start, data))
    elif channel is not None and not channel.shows_phase:
        return data, InitialEstimate(_compute_phaseless_start(problem, estimate, data)), step_state
    elif uses_initial_estimate and is_scale_known and problem.initial_estimator is not None:
        noise_var = data.noise_var + data.rough_noise_var
        initial = problem.initial_estimator(Measurements(data.y, noise_var, data.min_noise_var))
    else:
        return data, InitialEstimate(estimate), step_state
    if isinstance(step, SupportsWarmStart):
        step_state = step.warm_start(initial.estimate.mean, step_state)
    return data, initial, step_state


def _scale_measurements(
    problem: Problem, y: Array, indices: Array, device: Device
) -> tuple[Observations, Estimate, object]:
    spec = problem.spec
    channel = problem.channel
    z, rough_noise_var = problem.estimate_projections(y)
    batch = create_batch(problem.step, spec, indices, problem.estimate_signal_rms(z))
    unit = batch.unit * problem.normalization.norm
    if channel is not None and not ((unit > 1 / _MAX_CHANNEL_SCALE) & (unit < _MAX_CHANNEL_SCALE)).all():
        raise ValueError(
            f"with a channel, A x must have a scale from {1 / _MAX_CHANNEL_SCALE:g} to {_MAX_CHANNEL_SCALE:g}, "
            f"got {unit.min():g} to {unit.max():g}: rescale y and A"
        )
    z = z / unit
    rough_noise_var = rough_noise_var / unit / unit  # unit² may be out of range.
    is_single = any(map(is_single_precision, (y.dtype, spec.dtype, problem.source.dtype)))
    rounding = (_SINGLE_ROUNDING if is_single else _DOUBLE_ROUNDING) ** 2 * compute_row_power(z) + MIN_POWER
    z = (problem.remove_mean(z) if problem.normalization.is_centered else z).astype(spec.dtype, copy=False)
    estimate, step_state = problem.step.initialize_state(device.move(batch))
    if channel is not None and not channel.shows_scale:
        # The prior gives the scale. Signs times √(π/2) of it are A x plus uncorrelated noise (Bussgang's theorem).
        batch = batch._replace(power=compute_row_power(estimate.mean) + compute_row_mean(estimate.variance))
        z = z * cast_like(np.sqrt(np.pi / 2 * batch.power / problem.rate / compute_row_power(z)), z)
        rough_noise_var = (np.pi / 2 - 1) * batch.power / problem.rate
    power = batch.power / problem.rate
    min_noise_var = np.maximum((problem.noise_var or 0) / problem.part_count / unit / unit, rounding)
    noise_share = _INITIAL_NOISE_SHARE if problem.traits.is_posterior else _INITIAL_DENOISER_NOISE_SHARE
    noise_var = np.maximum(min_noise_var, problem.learns_noise * noise_share * power)
    channel_input = None if channel is None else problem.to_channel_input(y)
    data = Observations(batch, z, unit, power, noise_var, min_noise_var, rough_noise_var, channel_input)
    return device.move(data), estimate, step_state


def _convert_start(problem: Problem, start: Array, data: Observations) -> Estimate:
    """The user's start, with the error that its residual implies."""
    xp = get_namespace(data.y)
    mean = problem.to_coefficients(xp.astype(get_device(data.y).convert(start) / data.batch.unit, data.y.dtype))
    error = 0.5 * data.batch.power
    if problem.channel is None:
        residual = data.y - problem.operator.apply(problem.to_solver_estimate(Estimate(mean, xp.real(mean))).mean)
        error = compute_row_power(residual) * problem.rate + 1e-12 * data.batch.power
    return Estimate(mean, xp.broadcast_to(cast_like(error, mean), mean.shape))


def _compute_phaseless_start(problem: Problem, estimate: Estimate, data: Observations) -> Estimate:
    """Zero is a fixed point of phase retrieval.

    So start from the prior's mean if it fixes a phase, else from a constant if its magnitudes correlate with y, and
    else from the spectral estimate.
    """
    assert data.channel_input is not None
    intensity = square_magnitude(data.channel_input)
    power = data.batch.power
    intensity /= np.maximum(compute_row_mean(intensity), TINY_DOUBLE)
    needs_start = (compute_row_power(estimate.mean) <= 0.1 * power) & intensity.any(1, keepdims=True)
    constant = problem.to_coefficients(np.ones((1, problem.spec.size), problem.spec.dtype))
    response = square_magnitude(problem.operator.apply(constant)).reshape(1, -1, problem.part_count).sum(2)
    # This estimates the squared overlap. An image denoiser succeeds from even a small one.
    overlap = compute_row_mean(response / max(response.mean(), TINY_SINGLE) * (intensity - 1))
    overlap /= compute_row_power(intensity - 1) + TINY_DOUBLE
    is_constant = overlap > (0.05 if problem.traits.is_spatial else 0.15 + 5 / intensity.shape[1] ** 0.5)
    direction = np.repeat(constant, len(power), 0)
    overlap = np.where(is_constant, np.clip(overlap, 0.1, 0.9), 0.5)
    if (rows := (needs_start & ~is_constant)[:, 0]).any():
        direction[rows] = _compute_spectral_directions(problem, intensity[rows], data.batch.indices[rows])
    mean = direction * cast_like(np.sqrt(overlap * power / compute_row_power(direction)), direction)
    variance = cast_like((1 - overlap) * power, mean)
    return Estimate(np.where(needs_start, mean, estimate.mean), np.where(needs_start, variance, estimate.variance))


def _compute_spectral_directions(problem: Problem, intensity: Array, indices: Array) -> Array:
    """The leading eigenvector of each Aᴴ diag(weights) A, with the weights that give the largest overlap."""
    operator = problem.operator
    spec = problem.spec
    basis = list[Array]()
    is_complex = spec.is_complex or problem.part_count == 2
    offset = max((problem.rate * (1 if is_complex else 2)) ** 0.5 - 1, 0.1)
    weights = np.repeat((intensity - 1) / (intensity + offset), problem.part_count, 1).astype(spec.real_dtype)
    rngs = (create_probe_rng(spec.seed, index) for index in indices)
    starts = np.stack([draw_gaussian_noise(rng, (spec.size,), spec.dtype) for rng in rngs])
    rules = run_lanczos(
        lambda x: operator.apply_adjoint(weights * operator.apply(x)), starts, _SPECTRAL_STEP_COUNT, basis
    )
    shares = cast_like(np.stack([vectors[:, -1] for _, vectors in rules], 1), starts)
    return sum((share[:, None] * vector for share, vector in zip(shares, basis, strict=True)), np.zeros_like(starts))
