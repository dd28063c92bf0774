"""The contract of a signal step: anything that turns Gaussian evidence into a mean and a variance.

A step implements `initialize_state` and `step`, describes itself in `StepTraits`, and gains an optional ability by
implementing one of the protocols below. Steps work in working units: flat signals divided by `Batch.unit`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ampkit.annealing import Gaussian
from ampkit.backend import checks
from ampkit.backend.arrays import (
    cast_like,
    compute_row_mean,
    compute_row_rms,
    create_full,
    get_float_dtype,
    is_single_precision,
)
from ampkit.backend.devices import get_device
from ampkit.backend.threads import is_user_defined, lock_calls, parallel_map, split_range
from ampkit.backend.types import Array, NamedArrays, Shape
from ampkit.operators.base import Operator

CHUNK_ENTRIES = 400_000  # Entries per chunk of a batch: fewer stay in the cache, more amortise the interpreter.
MIN_POWER = 1e-24  # Floor of a mean square in working units, whose reciprocal must be finite in float32.


class Evidence(NamedTuple):
    """A noisy copy of each signal. In Tramel et al. (2016), A is `precision` and B is `precision * noisy`."""

    noisy: Array  # (batch, N)
    precision: Array  # (batch, 1), or (batch, N) with `StepTraits.entry_precision`. It may be zero.


class Estimate(NamedTuple):
    """The output of a signal step."""

    mean: Array  # (batch, N)
    variance: Array  # (batch, N): the expected squared error.
    divergence: Array | None = None  # (batch, 1): mean ∂mean/∂noisy. None for a posterior, where it is variance / σ².
    anomaly_score: Array | None = None  # (batch, 1): above 1 for a signal unlike the training examples.


@dataclass(frozen=True)
class SignalSpec:
    """What all signals of a problem have in common."""

    shape: Shape
    dtype: np.dtype[np.inexact]
    channel_axis: int | None = None
    rate: float = 1.0  # Measurements per unknown.
    seed: int = 0
    standalone: bool = False  # True in `denoise`, False inside a recovery.

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        """The axes along which entries have neighbours: not the channel axis, nor one of length 1."""
        return tuple(axis for axis, length in enumerate(self.shape) if axis != self.channel_axis and length > 1)

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def real_dtype(self) -> np.dtype[np.floating]:
        return np.empty(0, self.dtype).real.dtype


class Batch(NamedTuple):
    """The signals that are being processed, one row each."""

    spec: SignalSpec
    indices: Array  # (batch,): each signal's index in the whole job, for seeds.
    unit: Array  # (batch, 1): what each signal was divided by.
    power: Array  # (batch, 1): a rough mean of |x|² after that division.

    @property
    def shape(self) -> tuple[int, int]:
        """(batch, N)"""
        return len(self.indices), self.spec.size

    def create_estimate(self, mean: Array | float, variance: Array | float) -> Estimate:
        """Return new (batch, N) arrays on the batch's device, to which `mean` and `variance` are broadcast."""
        moments = (mean, self.spec.dtype), (variance, self.spec.real_dtype)
        return Estimate(*(create_full(self.shape, values, dtype, self.unit) for values, dtype in moments))


@dataclass(frozen=True)
class IterationDefaults:
    """How a step is iterated and diagnosed, unless the caller says otherwise."""

    tolerance: float = 0.03  # The undamped step at convergence, relative to the error bar.
    min_error_bar: float = 2e-4  # Relative to the signal: `tolerance` applies to no smaller error bar.
    max_error_bar: float = np.inf  # In working units: nor to a larger one, until the run has taken many steps.
    max_iterations: int = 300
    damping: float = 0.0
    misfit_limit: float = 4.0  # A larger `Result.misfit` means "does not fit".


@dataclass(frozen=True)
class StepTraits:
    """What validation, planning and the solvers need to know about a signal step."""

    signal_shape: Shape | None = None  # The shape it was learned on, or None for any.
    unit: float | None = None  # The scale of its signals, or None to take that from each signal's data.
    is_resizable: bool = False  # It also takes images of other shapes than `signal_shape`.
    is_real: bool = False
    is_posterior: bool = True  # Its variance is σ² times its divergence.
    is_separable: bool = False  # It treats all entries alike and independently, so it may act in any basis.
    is_spatial: bool = False  # All that it knows is that neighbouring entries are alike.
    is_stationary: bool = False  # A Gaussian process, which is conditioned on the measurements themselves.
    is_network: bool = False  # A step costs more than a small decomposition, and works at every noise level.
    is_recurrent: bool = False  # It is trained inside its own solver, and needs no white noise there.
    has_white_noise_form: bool = False  # A recurrent step that is better in VAMP, where the error is white noise.
    entry_precision: bool = False  # It takes one precision per entry.
    trusts_variance: bool = False  # σ follows its variance, as in (5) of Tramel et al. (2016), not the residual.
    single_precision: bool = False
    supports_devices: bool = False  # Its steps take arrays of any library, on any device.
    thread_safe: bool = True  # Chunks may run concurrently. For a user's subclass, see `is_thread_safe`.
    defaults: IterationDefaults = IterationDefaults()

    @property
    def uses_neighbours(self) -> bool:
        """Whether it compares neighbouring entries, as a user's function may."""
        return self.is_spatial or not (self.is_posterior or self.is_separable)


class Denoised(NamedTuple):
    """The result of `SignalStep.denoise`, shaped like its input."""

    mean: Array
    variance: Array


class SignalStep[StateT = Any](ABC):
    """A prior or a denoiser. It is immutable: whatever changes during a run is in its state.

    A state is None or a `NamedTuple`, possibly nested, that only its step reads. Every array in it has one row per
    signal, which lets the driver drop finished signals with `backend.arrays.select_rows`. A step modifies neither its
    arguments nor their arrays.
    """

    @property
    def traits(self) -> StepTraits:
        """Override it with a class attribute, or with a `cached_property` if it depends on the instance."""
        return StepTraits()

    def check(self, spec: SignalSpec) -> None:  # noqa: B027
        """Raise `ValueError` if it cannot handle such signals."""

    @abstractmethod
    def initialize_state(self, batch: Batch) -> tuple[Estimate, StateT]:
        """Return the estimate before any evidence, and the first state."""

    @abstractmethod
    def step(self, evidence: Evidence, batch: Batch, state: StateT) -> tuple[Estimate, StateT]:
        """Return the estimate under `evidence`, and the next state."""

    def denoise(self, noisy: Any, sigma: Any, *, channel_axis: int | None = None, seed: int = 0) -> Denoised:
        """Estimate a signal, and its error variance, from a copy with Gaussian noise.

        Args:
            noisy: One signal. A prior with a shape of its own also takes a batch, with the signals first.
            sigma: The standard deviation of the noise: one positive number, or one per signal.
            channel_axis: The axis of the signal that holds colour.
            seed: Seeds any random probes.

        Raises:
            ValueError: If `noisy` is not finite or has the wrong shape, or `sigma` is not positive.
        """
        device, noisy, traits = get_device(noisy), checks.check_array("noisy", noisy), self.traits
        shape = traits.signal_shape or noisy.shape
        if traits.is_resizable and traits.signal_shape and noisy.ndim > 1 and noisy.shape[-1] != prod(shape):
            shape = noisy.shape[-2:]
        if not any(accepted in (noisy.shape, noisy.shape[1:]) for accepted in (shape, (prod(shape),))):
            raise ValueError(f"noisy must have shape {shape}, or be a batch of such, got {noisy.shape}")
        flat, sigma = noisy.reshape(-1, prod(shape)), checks.check_array("sigma", sigma).reshape(-1, 1)
        if len(sigma) not in (1, len(flat)) or not (sigma > 0).all():
            raise ValueError(f"sigma must be one positive number or one per signal, got {sigma.ravel()}")
        dtype = get_float_dtype(traits.single_precision or is_single_precision(noisy.dtype), np.iscomplexobj(noisy))
        channel_axis = checks.check_axis("channel_axis", channel_axis, shape)
        spec = SignalSpec(shape or (1,), dtype, channel_axis, seed=seed, standalone=True)
        estimate = denoise_rows(self, flat, np.broadcast_to(sigma.astype(float), (len(flat), 1)), spec)
        return Denoised(*(device.convert(moment.reshape(noisy.shape)) for moment in (estimate.mean, estimate.variance)))


class LinearModel(NamedTuple):
    """y = operator(gain · x) + Gaussian noise, in working units, for a step that needs the operator."""

    operator: Operator
    gain: Array | None  # (N,). None means ones, as it always is for a step without `entry_precision`.
    spec: SignalSpec
    rate: float  # Measurements per entry that some measurement sees.
    learns_noise: bool


class Measurements(NamedTuple):
    """The data of a `LinearModel`."""

    y: Array  # (batch, M)
    noise_var: Array  # (batch, 1): as given, or the first estimate if it is learned.
    min_noise_var: Array  # (batch, 1): the floor for a learned noise variance.


class InitialEstimate(NamedTuple):
    """A start that was computed from the measurements."""

    estimate: Estimate
    score: Array | None = None  # (batch, M): (y - A mean) / noise_var, which is AMP's memory at this estimate.


class ExactSolution(NamedTuple):
    """A closed-form posterior."""

    estimate: Estimate
    noise_var: Array  # (batch, 1): as given or as learned.
    chi_square: Array  # (batch, 1): the whitened squared residual per measurement, near 1 for a good fit.


@runtime_checkable
class SupportsInitialEstimate(Protocol):
    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate] | None:
        """Return a function that gives a better start than `initialize_state`, or None. Called once per problem."""


@runtime_checkable
class SupportsExactPosterior(Protocol):
    def prepare_exact_posterior(self, model: LinearModel) -> Callable[[Measurements], ExactSolution] | None:
        """Return a closed form that replaces the iteration, or None if too costly. The caller caches it."""


@runtime_checkable
class SupportsWarmStart[StateT](Protocol):
    def warm_start(self, mean: Array, state: StateT) -> StateT:
        """Return the state of a run that starts from the (batch, N) estimate `mean`."""


@runtime_checkable
class SupportsFixedPoint[StateT](Protocol):
    def step_to_fixed_point(self, evidence: Evidence, batch: Batch, state: StateT) -> Estimate:
        """Return the estimate of `step` once its state has converged under constant `evidence`."""


@runtime_checkable
class SupportsLearning[StateT](Protocol):
    """A step that learns its parameters from each signal's measurements."""

    def get_learned_parameters(self, batch: Batch, state: StateT) -> NamedArrays:
        """Return its entries of `Result.learned`, one row per signal, in the user's units."""


@runtime_checkable
class SupportsInclusion[StateT](Protocol):
    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: StateT) -> Array | None:
        """Return each entry's posterior probability of lying outside the spike, or None if there is no spike."""


@runtime_checkable
class SupportsNoiseEstimate(Protocol):
    def estimate_noise_variance(self, noisy: Array, spec: SignalSpec) -> Array | None:
        """Return its own (batch, 1) estimate of σ², or None. It reveals noise that `y` does not."""


@runtime_checkable
class SupportsSimulation(Protocol):
    """A learned prior on which a solver can be calibrated. Both properties are None, or neither."""

    @property
    def gaussian(self) -> Gaussian | None:
        """The mean and covariance of its signals, in working units."""

    @property
    def synthetic_signals(self) -> Array | None:
        """A few flat signals drawn from it, in the user's units."""


def is_thread_safe(step: SignalStep) -> bool:
    """Return whether `step` may run in several threads at once. A user's subclass must set `thread_safe = True`."""
    return step.traits.thread_safe and (not is_user_defined(step) or bool(getattr(step, "thread_safe", False)))


def validate_spec(step: SignalStep, spec: SignalSpec) -> SignalSpec:
    """Return `spec`, with the step's own shape if it has one. Raise `ValueError` if the step cannot handle it."""
    traits = step.traits
    if traits.is_real and spec.is_complex:
        raise ValueError(f"prior {type(step).__name__} describes real signals, but the signal is complex")
    shape = traits.signal_shape
    if shape is not None and not (traits.is_resizable and len(spec.shape) > 1):
        if prod(shape) != spec.size:
            raise ValueError(f"prior describes signals of {prod(shape)} entries, but A has {spec.size} columns")
        spec = replace(spec, shape=shape, channel_axis=None)
    step.check(spec)
    return spec


def create_batch(step: SignalStep, spec: SignalSpec, indices: Array, rms: Array) -> Batch:
    """Choose working units for signals whose root mean square in the user's units is about the column `rms`."""
    unit = np.full(rms.shape, step.traits.unit) if step.traits.unit else np.where(rms > 0, rms, 1.0)
    return Batch(spec, indices, unit, np.maximum((rms / unit) ** 2, MIN_POWER))


def denoise_rows(step: SignalStep, noisy: Array, sigma: Array, spec: SignalSpec) -> Estimate:
    """Denoise (batch, N) signals in the user's units, given a (batch, 1) column of noise standard deviations."""
    spec = validate_spec(step, spec)

    def denoise_chunk(rows: slice) -> Estimate:
        chunk, std = noisy[rows], sigma[rows]
        total = np.maximum(compute_row_rms(chunk), std)
        rms = np.maximum(total * np.sqrt(1 - (std / total) ** 2), std)
        batch = create_batch(step, spec, np.arange(rows.start, rows.stop), rms)
        unit = cast_like(batch.unit, chunk)
        scaled = (chunk / unit).astype(spec.dtype, copy=False)
        evidence = Evidence(scaled, cast_like(np.minimum(batch.unit / std, MIN_POWER**-0.5) ** 2, scaled))
        with lock_calls([] if is_thread_safe(step) else [step]):
            _, state = step.initialize_state(batch)
            if isinstance(step, SupportsFixedPoint):
                mean, variance, divergence, _ = step.step_to_fixed_point(evidence, batch, state)
            else:
                mean, variance, divergence, _ = step.step(evidence, batch, state)[0]
        if divergence is None:
            divergence = compute_row_mean(variance) * evidence.precision
        return Estimate(mean * unit, variance * unit**2, divergence)

    chunks = split_range(len(noisy), -(-noisy.size // CHUNK_ENTRIES))
    parts = parallel_map(denoise_chunk, chunks) if is_thread_safe(step) else list(map(denoise_chunk, chunks))
    return parts[0] if len(parts) == 1 else Estimate(*map(np.concatenate, list(zip(*parts, strict=True))[:3]))
