"""The facts about a problem that planning reads. Each is measured on first use, so a plan pays only for its own."""

from functools import cached_property

import numpy as np

from ampkit.backend.arrays import TINY_SINGLE, square_magnitude
from ampkit.channels import Outliers
from ampkit.inference.coherence import Coherence, classify_coherence, has_parallel_columns
from ampkit.inference.randomness import compute_column_power_std, has_iid_entries, whitens_errors
from ampkit.operators.parameters import SupportsParameters
from ampkit.operators.transforms import Fourier, Mask
from ampkit.operators.wavelet import Wavelet
from ampkit.posterior.banded import get_banded
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Measurements

MAX_FACTORIZATION_WORK = 4.3e9  # Multiplications in one step of expectation propagation or sampling.
_MAX_CHEAP_FACTORIZATION_WORK = 5e7  # Up to here it costs no more than a bootstrap of VAMP and its retries.
_MAX_SMALL_SIDE = 1500  # Up to here, decomposing square matrices of this side costs less than a network's passes.
_MAX_UNRESOLVED_SHARE = 0.4  # Lower gives more problems an ensemble of runs, at five times the cost.


class Analysis:
    """Measures the normalised operator, so that a matrix gives the same facts in any container."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._traits = problem.traits
        self._matrix = problem.normalization.matrix
        self._row_count, self._column_count = problem.operator.shape
        channel = problem.channel
        self.is_linear = channel is None
        self.hides_phase = channel is not None and not channel.shows_phase
        self.shows_phase = not self.hides_phase
        self.hides_scale = channel is not None and not channel.shows_scale
        self._is_nearly_linear = not (self.hides_phase or self.hides_scale or isinstance(channel, Outliers))

    # Randomness.

    @cached_property
    def is_iid(self) -> bool:
        """Whether the normalised entries look zero-mean and i.i.d., which is what AMP needs."""
        return has_iid_entries(self._problem)

    @property
    def is_iid_and_suits_vamp(self) -> bool:
        """Generalised AMP is unstable without phases or with a denoiser, and VAMP needs fewer passes of a network."""
        is_amp_unstable = self.hides_phase or not (self.is_linear or self._traits.is_posterior)
        saves_passes = self._traits.is_network and min(self._row_count, self._column_count) <= _MAX_SMALL_SIDE
        return (is_amp_unstable or saves_passes) and self.is_iid

    @cached_property
    def is_mixing(self) -> bool:
        """Whether the operator is plainly of a kind that returns errors as white noise."""
        source = self._problem.source
        if (source.has_orthonormal_rows or isinstance(source, Fourier)) and source.is_randomised:
            return True
        if not self.is_iid:
            return False
        # Small i.i.d. blocks have the spectrum of one large one, but too few entries per row to average over.
        operator = self._problem.normalization.operator
        row = operator.apply_adjoint(np.eye(1, self._row_count)) if self._matrix is None else self._matrix.array[:1]
        return bool(2 * (row != 0).sum() >= self._column_count)

    @property
    def is_coupled(self) -> bool:
        """Whether the operator is designed for AMP with a variance per entry, and the step takes one."""
        return self._traits.entry_precision and self._matrix is None and self._problem.source.squared() is not None

    # Images.

    @property
    def suits_plain_denoiser(self) -> bool:
        """Whether every pixel is measured once, and the step has a network for that alone."""
        source = self._problem.source
        is_identity = isinstance(source, Mask) and source.shape[0] == source.shape[1] and source.signs is None
        return is_identity and self._traits.has_white_noise_form and self._problem.is_mask and self._is_nearly_linear

    @property
    def is_imaging(self) -> bool:
        """Whether a recurrent step needs its own solver even where errors return as white noise."""
        problem = self._problem
        has_sensor_model = problem.is_mask or isinstance(problem.source, SupportsParameters)
        lacks_white_noise_form = self.is_linear and not self._traits.has_white_noise_form
        return lacks_white_noise_form or (has_sensor_model and self._is_nearly_linear)

    @property
    def colors_errors(self) -> bool:
        """Whether a denoiser that compares neighbours would receive errors that are not white, and amplify them."""
        problem = self._problem
        if not self._is_nearly_linear:
            return False
        has_parameters = isinstance(problem.source, SupportsParameters)
        return has_parameters or not whitens_errors(problem.operator, problem.spec) or self._has_parallel_columns

    @property
    def is_uneven(self) -> bool:
        """Whether too few measurements cover the entries so unevenly that the step's one σ cannot describe them."""
        problem = self._problem
        is_applicable = self.is_linear and self._row_count < self._column_count and problem.normalization.gain is None
        is_uneven = is_applicable and (problem.is_mask or compute_column_power_std(problem) > 0.7)
        return is_uneven and problem.operator.decomposition() is not None

    @property
    def is_fourier_in_wavelets(self) -> bool:
        """Whether the noise differs between subbands, and the step takes a precision for each."""
        problem = self._problem
        is_unsigned_fourier = isinstance(problem.source, Fourier) and not problem.source.is_randomised
        is_applicable = self.is_linear and self._traits.entry_precision
        return is_applicable and is_unsigned_fourier and isinstance(problem.basis, Wavelet)

    # Columns that resemble each other.

    @property
    def _has_parallel_columns(self) -> bool:
        matrix = self._matrix
        return matrix is not None and matrix.get_cached("parallel", lambda: has_parallel_columns(matrix))

    @cached_property
    def coherence(self) -> Coherence:
        if self._problem.basis is None and self._has_parallel_columns:
            return Coherence.STRONG
        if self.is_mixing or self.is_coupled:
            return Coherence.NONE
        return classify_coherence(self._problem, self.is_iid)

    @property
    def is_coherent(self) -> bool:
        """Coherence is acted on only behind measurements that are roughly linear."""
        return not (self.hides_phase or self.hides_scale) and self.coherence > Coherence.NONE

    @property
    def is_coherent_and_iid(self) -> bool:
        return self.is_coherent and self.is_iid

    @property
    def is_coherent_and_factorizable(self) -> bool:
        """For expectation propagation. In a basis it is no more accurate than VAMP, at a hundred times the cost."""
        problem = self._problem
        if not (self.is_linear and problem.basis is None and self._traits.entry_precision and self.is_coherent):
            return False
        if get_banded(self._matrix) is not None:
            return True
        return self._factorization_work <= MAX_FACTORIZATION_WORK and problem.operator.decomposition() is not None

    @property
    def is_worth_factorizing(self) -> bool:
        """Whether expectation propagation should go first. For a learned prior, an ensemble of VAMP is cheaper."""
        if not self.is_coherent_and_factorizable:
            return False
        is_strong = self.coherence == Coherence.STRONG
        is_cheap = self._factorization_work <= _MAX_CHEAP_FACTORIZATION_WORK
        if self._traits.is_separable:
            return is_strong or is_cheap
        return is_strong and (is_cheap or self._problem.prior_moments is None)

    @property
    def _factorization_work(self) -> int:
        side = min(self._row_count, self._column_count)
        return side**2 * self._column_count * (4 if self._problem.spec.is_complex else 1)

    # The operator and a learned prior.

    @property
    def has_exact_posterior(self) -> bool:
        return self._problem.exact_posterior is not None

    @cached_property
    def _distorts_prior(self) -> bool:
        """Whether the operator amplifies or misses the prior's leading patterns, as a random one does not."""
        problem = self._problem
        assert problem.prior_moments is not None
        factors = problem.prior_moments.factors[:16]
        patterns = problem.to_solver_estimate(Estimate(factors, factors)).mean
        gain = square_magnitude(problem.operator.apply(patterns)).sum() / (
            square_magnitude(patterns).sum() + TINY_SINGLE
        )
        return not 0.5 < gain < 2

    @property
    def is_worth_sampling(self) -> bool:
        """Whether a network would receive coloured noise, and a matrix for each noise level is affordable."""
        work = self._row_count**2 * self._column_count
        is_affordable = self._row_count <= _MAX_SMALL_SIDE and work <= MAX_FACTORIZATION_WORK
        if not (is_affordable and self.is_linear and self._problem.prior_moments is not None):
            return False
        return self._distorts_prior or self._problem.is_mask or self.is_uneven or self.coherence == Coherence.STRONG

    @property
    def leaves_prior_unmixed(self) -> bool:
        """Whether a prior that can be simulated meets an operator on which its own variance is unreliable."""
        if self._problem.prior_moments is None or self.hides_phase:
            return False
        return not self.is_mixing or self._distorts_prior

    @property
    def leaves_prior_unresolved(self) -> bool:
        """Whether unlike signals fit the data, and the step's variance covers only the one that it converges to."""
        problem = self._problem
        prior = problem.prior_moments
        if prior is None or self.hides_phase or not self._traits.trusts_variance or problem.initial_estimator is None:
            return False
        noise_var = np.zeros((1, 1))
        zeros = np.zeros((1, self._row_count), problem.spec.dtype)
        linear = problem.initial_estimator(Measurements(zeros, noise_var, noise_var)).estimate
        return bool(linear.variance.mean() > _MAX_UNRESOLVED_SHARE * prior.mean_variance)
