"""The models that compete, each a problem with a plan of its own."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, StrEnum, auto

import numpy as np
from scipy.special import pdtrc

from ampkit.backend.arrays import compute_row_mean, compute_row_power, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.analysis import Analysis
from ampkit.inference.coherence import Coherence
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.outcome import STATUS_CODES, Outcome, is_exact
from ampkit.inference.planning import Calibration, select_plan
from ampkit.operators.transforms import DCT
from ampkit.operators.wavelet import Wavelet
from ampkit.priors.process import GaussianProcess
from ampkit.result import Status
from ampkit.solvers.problem import Problem
from ampkit.steps import SignalSpec

type ProblemFactory = Callable[..., Problem]  # Takes `basis`, and optionally another operator as `A`.

# A fit is clearly sparse below all of these. Lower values send more signals to the comparison, which costs time.
MAX_SPARSE_DENSITY = 0.4
_SPARSE_FIT_THRESHOLDS = (0.01, 0.75), (0.25, 0.45)  # Either pair: unexplained power, and non-zeros per measurement.
_NEGLIGIBLE_SHARE = 1e-4  # Above this unexplained share of the power, the support must also look random.
_CLUSTER_P_VALUE = 1e-4
_MIN_BASIS_SIZE = 32


class Model(StrEnum):
    """The values of `Result.learned["model"]`."""

    SPARSE = "sparse"
    DCT = "dct"
    WAVELET = "wavelet"
    BASIS = "basis"  # The user's own.
    PROCESS = "gaussian process"


class Role(Enum):
    """What is read of a candidate's outcome."""

    SCORED = auto()  # Its evidence, by which it is averaged with other models.
    TRIAL = auto()  # Only its mean.
    FINAL = auto()  # Everything, as the result.


class Candidate:
    """A `SparseMixture` on the signal's entries, or on its coefficients in a basis."""

    def __init__(self, problem: Problem, *, role: Role = Role.SCORED) -> None:
        self.problem = problem
        self.analysis = Analysis(problem)
        self.model = get_model(problem)
        has_basis = problem.basis is not None
        plan = select_plan(self.analysis, problem.traits)
        # A comparison with the process covers what a bootstrap would find, except VAMP's wrong exact supports.
        if role is Role.TRIAL or (role is Role.SCORED and (has_basis or self.analysis.is_worth_factorizing)):
            plan = plan._replace(calibration=Calibration.NONE)
        self.executor = PlanExecutor(problem, plan)
        # A costly comparison is spared for the user's basis, where the solver's variance holds for any signal.
        is_costly = has_basis and role is Role.FINAL
        self.is_final = is_costly and (self.analysis.is_fourier_in_wavelets or not self.has_similar_columns)

    @property
    def has_similar_columns(self) -> bool:
        return self.analysis.coherence > Coherence.NONE

    @property
    def is_coherent(self) -> bool:
        """Whether columns resemble each other so much that a wrong sparse answer can fit the measurements."""
        return self.analysis.coherence == Coherence.STRONG

    @property
    def has_confounded_coefficients(self) -> bool:
        """Whether the operator aligns with the basis, as a mask does with fine wavelets. No solver here sees that."""
        is_aligned = self.model is Model.WAVELET and not self.analysis.is_mixing
        return self.problem.basis is not None and (is_aligned or self.is_coherent)

    def list_rival_bases(self) -> list[Model]:
        """Return the bases in which sparsity competes with this model."""
        problem = self.problem
        # Among coherent columns only expectation propagation is reliable, and it does not run in a basis.
        if self.model is not Model.SPARSE or self.is_coherent or problem.spec.size < _MIN_BASIS_SIZE:
            return []
        if problem.selects_entries:  # Samples alias fine wavelets, and a complex line is not a cosine.
            return [] if problem.spec.is_complex else [Model.DCT]
        return [Model.DCT, Model.WAVELET]

    def find_unresolved_rows(self, outcome: Outcome, y: Array, controls: Controls) -> Array:
        """Return the indices of the signals on which other models should be tried."""
        is_final = self._is_clearly_sparse(outcome) | self.executor.has_reached_limit(outcome, controls)
        return np.flatnonzero(~(is_final | self.is_final) & y.any(1))

    def _is_clearly_sparse(self, outcome: Outcome) -> Array:
        """Return whether so few entries predict each signal's measurements so well that no other model can compete."""
        problem = self.problem
        density = outcome.learned["density"]
        noise_var = (outcome.noise_std / problem.normalization.norm / outcome.unit[:, 0]) ** 2 * problem.rate
        unexplained = compute_row_mean(outcome.variance)[:, 0] + noise_var / problem.part_count
        share = unexplained / outcome.power[:, 0]
        support_share = density / problem.spec.rate
        is_clear = (outcome.status == STATUS_CODES[Status.CONVERGED]) & (density < MAX_SPARSE_DENSITY)
        is_clear &= np.any([(share < limit) & (support_share < size) for limit, size in _SPARSE_FIT_THRESHOLDS], 0)
        if problem.basis is None and (rows := is_clear & (share > _NEGLIGIBLE_SHARE)).any():
            is_clear[rows] = ~_has_clustered_support(outcome.mean[rows])
        is_aligned = problem.basis is not None and self.has_similar_columns
        if self.is_coherent or is_aligned or self.has_confounded_coefficients:
            is_clear &= is_exact(outcome) & (problem.basis is None or not self.is_coherent)
        return np.asarray(is_clear)

    def shift_wavelet(self, shift: int) -> Candidate:
        """Return this wavelet model for signals that are rolled by `shift` along each spatial axis."""
        return Candidate(replace(self.problem, basis=_ShiftedWavelet(self.problem.spec, shift)))


def create_process_executor(problem: Problem) -> PlanExecutor:
    """Return the executor of `problem` with the Gaussian process as its prior. The working units stay the same."""
    problem = replace(problem, step=GaussianProcess(), basis=None, nonnegative=False)
    return PlanExecutor(problem, select_plan(Analysis(problem), problem.traits))


def get_model(problem: Problem) -> Model:
    if problem.traits.is_stationary:
        return Model.PROCESS
    if problem.basis is None:
        return Model.SPARSE
    if isinstance(problem.basis, Wavelet):
        return Model.WAVELET
    return Model.DCT if isinstance(problem.basis, DCT) else Model.BASIS


def _has_clustered_support(mean: Array) -> Array:
    """Return whether large entries are adjacent more often than by chance, as in a pulse that wavelets describe."""
    is_large = square_magnitude(mean) > 0.1 * compute_row_power(mean)
    pair_count = (is_large[:, 1:] & is_large[:, :-1]).sum(1)
    expected = is_large.sum(1) ** 2 / mean.shape[1]
    return np.asarray(pdtrc(pair_count - 1, expected) < _CLUSTER_P_VALUE)


class _ShiftedWavelet(Wavelet):
    def __init__(self, spec: SignalSpec, shift: int) -> None:
        super().__init__(spec.shape, channel_axis=spec.channel_axis)
        self._shift = shift
        self._axes = tuple(axis + 1 for axis in range(len(spec.shape)) if axis != spec.channel_axis)

    def _roll(self, x: Array, shift: int) -> Array:
        return np.roll(x.reshape(-1, *self.signal_shape), shift, self._axes).reshape(x.shape)

    def apply(self, x: Array) -> Array:
        return super().apply(self._roll(x, self._shift))

    def apply_adjoint(self, y: Array) -> Array:
        return self._roll(super().apply_adjoint(y), -self._shift)

    def signal_variance(self, variance: Array) -> Array:
        return self._roll(super().signal_variance(variance), -self._shift)
