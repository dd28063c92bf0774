"""The plan: which solver runs, which takes over where it fails, and how the error bars are calibrated."""

from collections.abc import Callable
from enum import Enum, StrEnum, auto
from functools import partial
from typing import NamedTuple

from ampkit.inference.analysis import Analysis
from ampkit.result import Status
from ampkit.solvers.amp import AMP, EntryAMP
from ampkit.solvers.base import Solver
from ampkit.solvers.denoising import Denoising
from ampkit.solvers.exact import ExactSolver
from ampkit.solvers.expectation_propagation import ExpectationPropagation
from ampkit.solvers.problem import Problem
from ampkit.solvers.process import ProcessSolver
from ampkit.solvers.recurrent import Recurrent
from ampkit.solvers.sampling import Sampler
from ampkit.solvers.splitting import HoldoutSplitting, Splitting
from ampkit.solvers.subbands import SubbandVAMP
from ampkit.solvers.vamp import VAMP
from ampkit.steps import StepTraits

SOLVER_CHOICES = ("auto", "amp", "vamp", "no-onsager")

type SolverFactory = Callable[[Problem], Solver]


class StepKind(Enum):
    SCALAR_PRIOR = auto()  # One distribution for all entries, as in `SparseMixture`.
    SHRINKAGE = auto()  # A denoiser of single entries or blocks.
    DENOISER = auto()  # It compares neighbouring entries, as a user's function may.
    RECURRENT = auto()  # `ImagePrior`.
    NETWORK = auto()  # `Neural`.
    PROCESS = auto()  # `GaussianProcess`.
    LEARNED = auto()  # Any other prior, such as an RBM or a mixture of Gaussians.


class OperatorKind(StrEnum):
    """Each value names the property of `Analysis` that defines the kind."""

    CLOSED_FORM = "has_exact_posterior"
    IDENTITY = "suits_plain_denoiser"
    IMAGING = "is_imaging"
    COLORING = "colors_errors"
    UNEVEN = "is_uneven"
    FOURIER_IN_WAVELETS = "is_fourier_in_wavelets"
    FACTORIZABLE = "is_worth_factorizing"
    MILDLY_COHERENT = "is_coherent_and_factorizable"
    COHERENT_IID = "is_coherent_and_iid"
    COHERENT = "is_coherent"
    SAMPLED = "is_worth_sampling"
    UNMIXED = "leaves_prior_unmixed"
    UNDERDETERMINED = "leaves_prior_unresolved"
    IID_FOR_VAMP = "is_iid_and_suits_vamp"
    IID = "is_iid"
    COUPLED = "is_coupled"
    LINEAR = "is_linear"
    SHOWS_PHASE = "shows_phase"


class Calibration(Enum):
    """How to find error that a run cannot see. A solver that reports no variance always gets `RegressionCalibrator`."""

    NONE = auto()
    BOOTSTRAP = auto()
    ENSEMBLE = auto()
    FITTED_ENSEMBLE = auto()


class Plan(NamedTuple):
    solver: SolverFactory
    fallback: SolverFactory | None = None
    fallback_status: Status = Status.STEP_LIMIT  # The fallback takes the signals with this status or a worse one.
    calibration: Calibration = Calibration.NONE


# For each kind of step, the first kind of operator that applies decides. Any other operator gets `DEFAULT_PLAN`.
# A learned prior at the step limit is usually near its answer, so only a misfit starts its fallback.
# `Splitting` has no misfit, so it replaces only a run that diverged.
DEFAULT_PLAN = Plan(VAMP)
PLANS: dict[StepKind, dict[OperatorKind, Plan]] = {
    StepKind.SCALAR_PRIOR: {
        OperatorKind.FOURIER_IN_WAVELETS: Plan(SubbandVAMP),
        OperatorKind.FACTORIZABLE: Plan(ExpectationPropagation, calibration=Calibration.BOOTSTRAP),
        OperatorKind.MILDLY_COHERENT: Plan(VAMP, ExpectationPropagation, calibration=Calibration.BOOTSTRAP),
        OperatorKind.COHERENT_IID: Plan(AMP, VAMP, calibration=Calibration.BOOTSTRAP),
        OperatorKind.COHERENT: Plan(VAMP, calibration=Calibration.BOOTSTRAP),
        OperatorKind.IID_FOR_VAMP: Plan(VAMP, AMP),
        OperatorKind.IID: Plan(AMP, VAMP),
        OperatorKind.COUPLED: Plan(EntryAMP),
    },
    StepKind.SHRINKAGE: {
        OperatorKind.COHERENT_IID: Plan(AMP, VAMP, calibration=Calibration.BOOTSTRAP),
        OperatorKind.COHERENT: Plan(VAMP, Splitting, Status.DIVERGED, Calibration.BOOTSTRAP),
        OperatorKind.IID_FOR_VAMP: Plan(VAMP, AMP),
        OperatorKind.IID: Plan(AMP, VAMP),
        OperatorKind.LINEAR: Plan(VAMP, Splitting, Status.DIVERGED),
    },
    StepKind.DENOISER: {
        OperatorKind.COLORING: Plan(Splitting),
        OperatorKind.UNEVEN: Plan(Splitting),
        OperatorKind.IID_FOR_VAMP: Plan(VAMP, AMP),
        OperatorKind.IID: Plan(AMP, VAMP),
        OperatorKind.LINEAR: Plan(VAMP, Splitting, Status.DIVERGED),
    },
    StepKind.RECURRENT: {
        OperatorKind.IDENTITY: Plan(Denoising),
        OperatorKind.IMAGING: Plan(Recurrent),
        OperatorKind.COLORING: Plan(Recurrent),
        OperatorKind.UNEVEN: Plan(Recurrent),
        OperatorKind.IID_FOR_VAMP: Plan(VAMP, AMP),
        OperatorKind.IID: Plan(AMP, VAMP),
        OperatorKind.LINEAR: Plan(VAMP, Recurrent, Status.DIVERGED),
    },
    StepKind.NETWORK: {
        OperatorKind.SAMPLED: Plan(Sampler),
        OperatorKind.UNEVEN: Plan(HoldoutSplitting),
        OperatorKind.UNMIXED: Plan(VAMP, calibration=Calibration.FITTED_ENSEMBLE),
        OperatorKind.IID_FOR_VAMP: Plan(VAMP, AMP, Status.DOES_NOT_FIT),
        OperatorKind.IID: Plan(AMP, VAMP, Status.DOES_NOT_FIT),
        OperatorKind.LINEAR: Plan(VAMP, Splitting, Status.DIVERGED),
    },
    StepKind.PROCESS: {
        OperatorKind.SHOWS_PHASE: Plan(ProcessSolver),
    },
    StepKind.LEARNED: {
        OperatorKind.CLOSED_FORM: Plan(ExactSolver),
        OperatorKind.UNEVEN: Plan(HoldoutSplitting),
        OperatorKind.FACTORIZABLE: Plan(ExpectationPropagation, calibration=Calibration.FITTED_ENSEMBLE),
        OperatorKind.UNMIXED: Plan(VAMP, calibration=Calibration.FITTED_ENSEMBLE),
        OperatorKind.UNDERDETERMINED: Plan(VAMP, calibration=Calibration.ENSEMBLE),
        OperatorKind.IID_FOR_VAMP: Plan(VAMP, AMP, Status.DOES_NOT_FIT),
        OperatorKind.IID: Plan(AMP, VAMP, Status.DOES_NOT_FIT),
        OperatorKind.COUPLED: Plan(EntryAMP),
    },
}


def classify_step(traits: StepTraits) -> StepKind:
    if traits.is_stationary:
        return StepKind.PROCESS
    if traits.is_recurrent:
        return StepKind.RECURRENT
    if traits.uses_neighbours:
        return StepKind.DENOISER
    if traits.is_separable:
        return StepKind.SCALAR_PRIOR if traits.is_posterior else StepKind.SHRINKAGE
    return StepKind.NETWORK if traits.is_network else StepKind.LEARNED


def classify_operator(analysis: Analysis, step_kind: StepKind) -> OperatorKind | None:
    """Return the first kind in the step's row of `PLANS` that applies. The facts of later kinds are not measured."""
    return next((kind for kind in PLANS[step_kind] if getattr(analysis, kind)), None)


def select_plan(analysis: Analysis, traits: StepTraits) -> Plan:
    """Return the plan for `solver="auto"`."""
    step_kind = classify_step(traits)
    operator_kind = classify_operator(analysis, step_kind)
    return DEFAULT_PLAN if operator_kind is None else PLANS[step_kind][operator_kind]


def select_requested_plan(choice: str, analysis: Analysis, traits: StepTraits) -> Plan:
    """Return the plan for a `solver` other than "auto", which has no fallback and no calibration."""
    has_entry_variances = traits.entry_precision and traits.is_posterior
    if choice == "vamp":
        return Plan(SubbandVAMP if has_entry_variances and analysis.is_fourier_in_wavelets else VAMP)
    solver = EntryAMP if has_entry_variances and not analysis.is_iid else AMP
    return Plan(partial(solver, onsager=choice == "amp"))
