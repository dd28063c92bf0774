"""The facts about a problem that planning reads. Each is measured on first use, so a plan pays only for its own."""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter

from ampkit.backend.arrays import (
    compute_row_power,
    create_probe_rng,
    draw_gaussian_noise,
    get_float_dtype,
    is_single_precision,
    square_magnitude,
)
from ampkit.channels import Outliers
from ampkit.inference.coherence import MILD_COHERENCE, STRONG_COHERENCE, Coherence, has_parallel_columns, probe_columns
from ampkit.operators.parameters import SupportsParameters
from ampkit.operators.transforms import Fourier
from ampkit.operators.wavelet import Wavelet
from ampkit.posterior.banded import get_banded
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Measurements

MAX_FACTORIZATION_WORK = 4.3e9  # Multiplications in one step of expectation propagation or sampling.
_MAX_CHEAP_FACTORIZATION_WORK = 5e7  # Up to here it costs no more than a bootstrap of VAMP and its retries.
_MAX_SAMPLER_ROW_COUNT = 1500  # Each noise level stores a square matrix of this side.
_MAX_SMALL_SIDE = 1000  # Up to here a decomposition costs less than the network passes that VAMP saves.
_MIN_IID_SIDE = 24  # Below this, no matrix is large enough for AMP's averages.
_SPECTRUM_PROBE_WORK = 1 << 23  # Multiplications for the spectrum test: more detects smaller deviations.
_MAX_UNRESOLVED_SHARE = 0.4  # Lower gives more problems an ensemble of runs, at five times the cost.
_BUMP_RADIUS, _BUMP_SMOOTHING = 0.125, 2.0  # The test error of `whitens_errors`: a share of the side, and pixels.


class Analysis:
    """Measures the normalized operator, so that a matrix gives the same facts in any container."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._normalization, self._matrix = problem, problem.normalization, problem.normalization.matrix
        self._row_count, self._column_count = problem.operator.shape
        channel = problem.channel
        self.has_channel = channel is not None
        self.hides_phase = channel is not None and not channel.shows_phase
        self.hides_scale = channel is not None and not channel.shows_scale
        self.is_nearly_linear = not (self.hides_phase or self.hides_scale or isinstance(channel, Outliers))
        self.is_imaging_model = problem.is_mask or isinstance(problem.source, SupportsParameters)
        self.is_small = min(problem.operator.shape) <= _MAX_SMALL_SIDE

    # The operator.

    @cached_property
    def is_iid(self) -> bool:
        """Whether the normalized entries look zero-mean and i.i.d., which is what AMP needs."""
        normalization, operator, matrix = self._normalization, self._normalization.operator, self._matrix
        if min(operator.shape) < _MIN_IID_SIDE or (normalization.mean_weight and not normalization.is_centered):
            return False
        if matrix is None or (column_powers := normalization.column_powers) is None:
            is_opaque = operator.squared() is None and operator.decomposition() is None
            return operator.is_randomised and normalization.gain is None and is_opaque and self._has_iid_spectrum()
        row_powers, row_chance = matrix.moments()[2], 2.5 * (2 * np.mean(column_powers**2) / self._column_count) ** 0.5
        return (
            (normalization.gain is not None or self._column_power_spread < 0.1)
            and bool(row_powers.std() / row_powers.mean() < 0.08 + row_chance)
            and matrix.get_cached(("iid spectrum", normalization.gain is None), self._has_iid_spectrum)
        )

    def _has_iid_spectrum(self) -> bool:
        """Whether the second moment of the squared singular values is Marchenko and Pastur's, by random probes."""
        operator, row_count, size = self._normalization.operator, self._row_count, self._column_count
        unknown_count = self._problem.unknown_count
        probe_count = int(np.clip(_SPECTRUM_PROBE_WORK // (row_count * size), 1, 64))
        dtype = get_float_dtype(is_single_precision(operator.dtype), operator.is_complex)
        probes = draw_gaussian_noise(create_probe_rng(), (probe_count, size), dtype)
        zeros = np.zeros((probe_count, row_count), dtype)
        once, twice = (operator.sketch(probes) or operator).residual_and_adjoint(probes, zeros)
        moment = compute_row_power(twice).mean() * size / (compute_row_power(once).mean() * row_count)
        chance = (min(1, 2 * row_count / unknown_count) / (probe_count * min(row_count, unknown_count))) ** 0.5
        return bool(abs(moment / (1 + unknown_count / row_count) - 1) < 0.02 + 3 * chance)

    @property
    def _column_power_spread(self) -> float:
        """The relative standard deviation of the squared column norms, beyond chance."""
        powers = self._normalization.column_powers
        return 0.0 if powers is None else float(powers.std() - 2.5 * (2 / min(self._problem.operator.shape)) ** 0.5)

    @cached_property
    def is_mixing(self) -> bool:
        """Whether the operator is plainly of a kind that returns errors as white noise."""
        source, operator = self._problem.source, self._normalization.operator
        if (source.has_orthonormal_rows or isinstance(source, Fourier)) and source.is_randomised:
            return True
        if not self.is_iid:
            return False
        # Small i.i.d. blocks have the spectrum of one large one, but too few entries per row to average over.
        row = operator.apply_adjoint(np.eye(1, self._row_count)) if self._matrix is None else self._matrix.array[:1]
        return bool(2 * (row != 0).sum() >= self._column_count)

    @property
    def is_coupled(self) -> bool:
        """Whether the operator is designed for AMP with a variance per entry, as a spatially coupled one is."""
        return self._matrix is None and self._problem.source.squared() is not None

    @property
    def is_uneven(self) -> bool:
        """Whether entries are measured so unevenly that the signal step's one σ cannot describe them."""
        return self._normalization.gain is None and (self._problem.is_mask or self._column_power_spread > 0.7)

    @cached_property
    def whitens_errors(self) -> bool:
        """Whether AᴴA - I turns a smooth, local error into noise that is rough and spread out, or into nothing."""
        spec, operator = self._problem.spec, self._problem.operator
        axes = spec.spatial_axes
        axis = max(axes, key=lambda axis: spec.shape[axis], default=0)
        positions = np.linspace(0, 1, spec.shape[axis]).reshape(-1, *[1] * (len(spec.shape) - axis - 1))
        is_inside = np.broadcast_to(abs(positions - 0.5) < _BUMP_RADIUS, spec.shape)
        field = draw_gaussian_noise(create_probe_rng(), spec.shape, spec.dtype)
        error = (gaussian_filter(field, _BUMP_SMOOTHING, axes=axes) * is_inside).reshape(1, -1)
        noise = (operator.apply_normal(error) - error).reshape(spec.shape)
        energy = square_magnitude(noise)
        is_rough = square_magnitude(np.diff(noise, axis=axis)).sum() > energy.sum()  # White noise gives twice this.
        is_spread = (energy * (abs(positions - 0.5) > 0.35)).sum() > 0.15 * energy.sum()  # Likewise.
        return bool((is_rough and is_spread) or energy.sum() <= 1e-6 * square_magnitude(error).sum())

    @property
    def is_fourier_in_wavelets(self) -> bool:
        source = self._problem.source
        return isinstance(source, Fourier) and not source.is_randomised and isinstance(self._problem.basis, Wavelet)

    @property
    def has_parallel_columns(self) -> bool:
        matrix = self._matrix
        return matrix is not None and matrix.get_cached("parallel", lambda: has_parallel_columns(matrix))

    @cached_property
    def coherence(self) -> Coherence:
        problem = self._problem
        if problem.basis is None and self.has_parallel_columns:
            return Coherence.STRONG
        if self.is_mixing or self.is_coupled:
            return Coherence.NONE
        excess, powers = probe_columns(problem.operator, problem.spec.dtype)
        # Without noise, only the span of the rows matters.
        if excess <= STRONG_COHERENCE and not self.is_iid:
            svd = problem.operator.decomposition()
            if svd is not None and len(svd.singular) > 1:
                excess = max(excess, probe_columns(svd.rows, problem.spec.dtype)[0])
        if excess > STRONG_COHERENCE:
            return Coherence.STRONG
        # A basis can align with the operator in a few coarse coefficients, or leave some of them unmeasured.
        is_aligned = problem.basis is not None and (
            not problem.source.is_randomised or problem.selects_entries or powers.std() > 0.7 * powers.mean()
        )
        return Coherence.MILD if is_aligned or excess > MILD_COHERENCE else Coherence.NONE

    # The operator and a learned prior.

    @property
    def has_exact_posterior(self) -> bool:
        return self._problem.exact_posterior is not None

    @property
    def has_prior_moments(self) -> bool:
        return self._problem.prior_moments is not None

    @cached_property
    def distorts_prior(self) -> bool:
        """Whether the operator amplifies or misses the prior's leading patterns, as a random one does not."""
        problem = self._problem
        if (prior := problem.prior_moments) is None:
            return False
        patterns = problem.to_solver_estimate(Estimate(prior.factors[:16], prior.factors[:16])).mean
        gain = square_magnitude(problem.operator.apply(patterns)).sum() / (square_magnitude(patterns).sum() + 1e-30)
        return not 0.5 < gain < 2

    @cached_property
    def leaves_prior_unresolved(self) -> bool:
        """Whether the linear estimate leaves so much of the prior's variance that unlike signals fit the data."""
        problem, prior = self._problem, self._problem.prior_moments
        if prior is None or (estimator := problem.initial_estimator) is None:
            return False
        noise_var = np.zeros((1, 1))
        initial = estimator(Measurements(np.zeros((1, self._row_count), problem.spec.dtype), noise_var, noise_var))
        return bool(initial.estimate.variance.mean() > _MAX_UNRESOLVED_SHARE * prior.mean_variance)

    # Which solvers apply, and are affordable.

    @property
    def _is_decomposable(self) -> bool:
        return self._problem.operator.decomposition() is not None

    @property
    def can_project(self) -> bool:
        is_wide = 8 <= self._row_count < self._column_count
        return is_wide and not self.has_channel and self._normalization.gain is None and self._is_decomposable

    @property
    def _factorization_work(self) -> int:
        problem = self._problem
        return min(problem.operator.shape) ** 2 * self._column_count * (4 if problem.spec.is_complex else 1)

    @property
    def can_factorize(self) -> bool:
        """For expectation propagation. In a basis it is no more accurate than VAMP, at a hundred times the cost."""
        applies = not self.has_channel and self._problem.basis is None
        if applies and get_banded(self._matrix) is not None:
            return True
        return applies and self._factorization_work <= MAX_FACTORIZATION_WORK and self._is_decomposable

    @property
    def is_cheap_to_factorize(self) -> bool:
        return self._factorization_work <= _MAX_CHEAP_FACTORIZATION_WORK

    @property
    def can_sample(self) -> bool:
        work = self._row_count**2 * self._column_count
        is_affordable = self._row_count <= _MAX_SAMPLER_ROW_COUNT and work <= MAX_FACTORIZATION_WORK
        return is_affordable and not self.has_channel and self.has_prior_moments
