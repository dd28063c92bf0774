"""A recovery problem in working units, where signals and the operator's columns have a scale of about one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ampkit.annealing import Gaussian
from ampkit.backend.arrays import as_complex, as_real, cast_like, compute_row_rms, compute_row_sum, get_float_dtype
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.types import Array
from ampkit.channels.base import Channel
from ampkit.operators.base import Composition, Operator
from ampkit.operators.matrices import Matrix
from ampkit.operators.transforms import Mask
from ampkit.operators.wavelet import Wavelet
from ampkit.steps import (
    Estimate,
    Evidence,
    ExactSolution,
    InitialEstimate,
    LinearModel,
    Measurements,
    SignalSpec,
    SignalStep,
    StepTraits,
    SupportsExactPosterior,
    SupportsInitialEstimate,
    SupportsSimulation,
)


@dataclass(frozen=True)
class Normalization:
    """With y - mean_weight · mean(y) for y, the measurements are `norm` times `operator` applied to gain · x.

    The columns of `operator` have norm one: each of them if there is a `gain`, otherwise on average.
    """

    operator: Operator
    norm: float
    gain: Array | None = None  # Zero for an entry that no measurement sees.
    mean_weight: float = 0.0
    is_centered: bool = False  # Whether `mean_weight` applies to the operator and y, or only to y's power.
    matrix: Matrix | None = None  # What `operator` scales, if that is a matrix.
    column_powers: Array | None = None  # For a matrix: its squared column norms, relative to the typical one.


@dataclass(frozen=True)
class Problem:
    """Solvers see gain · x, so that every column has norm one. The signal step sees x, or its coefficients."""

    source: Operator  # As the user gave it.
    normalization: Normalization
    spec: SignalSpec
    step: SignalStep
    noise_var: float | None  # In the user's units. None: learn it.
    channel: Channel | None
    basis: Operator | None  # An orthogonal analysis transform.
    nonnegative: bool = False  # Whether estimates are projected onto x ≥ 0, which the signal step does not ensure.

    @cached_property
    def traits(self) -> StepTraits:
        return self.step.traits

    @cached_property
    def operator(self) -> Operator:
        operator = self.normalization.operator
        return operator if self.basis is None else Composition(operator, self.basis.H)

    @cached_property
    def unknown_count(self) -> int:
        """The number of entries that some measurement sees."""
        gain = self.normalization.gain
        return self.spec.size if gain is None else int(np.count_nonzero(gain))

    @property
    def rate(self) -> float:
        return self.operator.shape[0] / self.unknown_count

    @property
    def part_count(self) -> int:
        """Working measurements per user's measurement: two where a real signal has complex ones."""
        return self.operator.shape[0] // self.source.shape[0]

    @property
    def learns_noise(self) -> bool:
        return self.noise_var is None

    @cached_property
    def selects_entries(self) -> bool:
        """Whether each measurement is a single entry of the signal."""
        if (matrix := self.normalization.matrix) is None:
            return isinstance(self.source, Mask)
        return bool((matrix.array[:1] != 0).sum() == 1 and ((matrix.array != 0).sum(1) == 1).all())

    @property
    def is_mask(self) -> bool:
        """Whether each measurement is a single entry of what the signal step sees."""
        return self.basis is None and self.selects_entries

    def compute_seen_mean(self, values: Array) -> Array:
        """Return each row's mean over the entries that are seen. The other entries must be zero."""
        return compute_row_sum(values) / self.unknown_count

    # What the signal step prepares, once per problem.

    @property
    def _linear_model(self) -> LinearModel:
        return LinearModel(self.operator, self.normalization.gain, self.spec, self.rate, self.learns_noise)

    @cached_property
    def initial_estimator(self) -> Callable[[Measurements], InitialEstimate] | None:
        if not isinstance(self.step, SupportsInitialEstimate):
            return None
        return self.step.prepare_initial_estimate(self._linear_model)

    @cached_property
    def exact_posterior(self) -> Callable[[Measurements], ExactSolution] | None:
        if self.channel is not None or not isinstance(self.step, SupportsExactPosterior):
            return None
        prepare = partial(self.step.prepare_exact_posterior, self._linear_model)
        if isinstance(self.source, Matrix):  # Later calls with the same `Matrix` skip the work.
            return self.source.get_cached((self.step, self.learns_noise), prepare)
        return prepare()

    @cached_property
    def prior_moments(self) -> Gaussian | None:
        """The mean and covariance of a learned prior, if it describes signals of this shape."""
        is_own_shape = self.traits.signal_shape == self.spec.shape
        return self.step.gaussian if is_own_shape and isinstance(self.step, SupportsSimulation) else None

    # Between the solver's coordinates and the signal step's.

    @cached_property
    def _gains(self) -> Constant | None:
        """Rows: the gain, its square and its pseudo-inverse."""
        if (gain := self.normalization.gain) is None:
            return None
        return Constant(np.stack([gain, gain**2, np.divide(1, gain, where=gain > 0, out=np.zeros_like(gain))]))

    def to_step_evidence(self, evidence: Evidence) -> Evidence:
        precision = cast_like(evidence.precision, evidence.noisy)
        if self._gains is None:
            return Evidence(evidence.noisy, precision)
        gains = self._gains.match(evidence.noisy)
        return Evidence(evidence.noisy * gains[2, :], precision * gains[1, :])

    def to_solver_estimate(self, estimate: Estimate) -> Estimate:
        if self._gains is None:
            return estimate
        gains = self._gains.match(estimate.mean)
        return estimate._replace(mean=estimate.mean * gains[0, :], variance=estimate.variance * gains[1, :])

    def to_step_estimate(self, estimate: Estimate) -> Estimate:
        if self._gains is None:
            return estimate
        inverse = self._gains.match(estimate.mean)[2, :]
        return Estimate(estimate.mean * inverse, estimate.variance * inverse**2)

    # Between coefficients in the basis and the signal.

    def to_coefficients(self, signals: Array) -> Array:
        return signals if self.basis is None else self.basis.apply(signals)

    def to_signal(self, coefficients: Array) -> Array:
        return coefficients if self.basis is None else self.basis.apply_adjoint(coefficients)

    def to_signal_variance(self, variance: Array) -> Array:
        if isinstance(self.basis, Wavelet):
            return self.basis.signal_variance(variance)
        if self.basis is None:
            return variance
        xp = get_namespace(variance)
        return xp.broadcast_to(xp.mean(variance, axis=1, keepdims=True), variance.shape)

    # The user's measurements.

    @property
    def observes_whole(self) -> bool:
        """Whether the channel gives one real value for a whole complex measurement."""
        return self.channel is not None and self.channel.complex_mode == "whole"

    def to_channel_input(self, y: Array) -> Array:
        """Return the user's measurements as a channel takes them: float64, with complex ones in parts."""
        in_parts = (self.part_count == 2 or self.spec.is_complex) and not self.observes_whole
        return as_real(y.astype(get_float_dtype(False, in_parts)))

    def estimate_projections(self, y: Array) -> tuple[Array, Array]:
        """Return a rough A x, as working measurements in the user's units, and a column of its error variances."""
        z = self.to_channel_input(y)
        variance = np.zeros((len(y), 1))
        if self.channel is not None:
            z, channel_variance = self.channel.rough(z)
            variance += channel_variance
        if self.observes_whole:
            return np.repeat(z, self.part_count, 1) / self.part_count**0.5, variance
        return (as_complex(z), 2 * variance) if self.spec.is_complex else (z, variance)

    def remove_mean(self, z: Array) -> Array:
        weight = self.normalization.mean_weight
        return z - weight * z.mean(1, keepdims=True) if weight else z

    def estimate_signal_rms(self, z: Array) -> Array:
        """Return a rough root mean square of each signal in the user's units, from `estimate_projections`."""
        if self.channel is not None and not self.channel.shows_scale:
            return np.full((len(z), 1), self.traits.unit or 1.0)
        return compute_row_rms(self.remove_mean(z)) * float(self.rate**0.5 / self.normalization.norm)
