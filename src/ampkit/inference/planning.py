"""The plan: which solver runs, which takes over where it fails, and how the error bars are calibrated."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from ampkit.inference.analysis import Analysis
from ampkit.inference.coherence import Coherence
from ampkit.result import Status
from ampkit.solvers.amp import AMP, EntryAMP
from ampkit.solvers.base import Solver
from ampkit.solvers.exact import ExactSolver
from ampkit.solvers.expectation_propagation import ExpectationPropagation
from ampkit.solvers.problem import Problem
from ampkit.solvers.projection import Projection
from ampkit.solvers.recurrent import Recurrent
from ampkit.solvers.sampling import Sampler
from ampkit.solvers.splitting import Splitting
from ampkit.solvers.subbands import SubbandVAMP
from ampkit.solvers.vamp import VAMP
from ampkit.steps import StepTraits

SOLVER_CHOICES = ("auto", "amp", "vamp", "no-onsager")

type SolverFactory = Callable[[Problem], Solver]


class Calibration(Enum):
    """How to find error that a run cannot see. The methods are in `calibration`, `rescaling` and `ensemble`."""

    NONE = auto()
    RESCALING = auto()
    BOOTSTRAP = auto()
    ENSEMBLE = auto()
    FITTED_ENSEMBLE = auto()


class Plan(NamedTuple):
    solver: SolverFactory
    fallback: SolverFactory | None = None
    fallback_status: Status = Status.STEP_LIMIT  # The fallback takes the signals with this status or a worse one.
    calibration: Calibration = Calibration.NONE


def select_plan(analysis: Analysis, traits: StepTraits) -> Plan:
    """Return the plan for `solver="auto"`: the first row that applies. Within a row, cheap facts come first."""
    if analysis.has_exact_posterior:
        return Plan(ExactSolver)
    is_self_sufficient = not (analysis.has_channel or traits.has_white_noise_form)
    is_imaging = analysis.is_imaging_model and analysis.is_nearly_linear
    if traits.is_recurrent and (is_self_sufficient or is_imaging or _needs_splitting(analysis, traits)):
        return Plan(Recurrent)
    if _needs_splitting(analysis, traits):
        return Plan(Splitting, calibration=Calibration.RESCALING)
    if traits.is_network and analysis.can_sample and _colors_noise(analysis):
        return Plan(Sampler)
    if analysis.is_uneven and analysis.can_project:
        return Plan(Projection, calibration=_select_calibration(analysis, traits))
    if _needs_subbands(analysis, traits):
        return Plan(SubbandVAMP, Projection if analysis.can_project else None, Status.DIVERGED)
    can_propagate = _get_coherence(analysis, traits) and traits.entry_precision and analysis.can_factorize
    if can_propagate and (analysis.coherence == Coherence.STRONG or analysis.is_cheap_to_factorize):
        return Plan(ExpectationPropagation, calibration=Calibration.BOOTSTRAP)
    if _needs_entry_variances(analysis, traits):
        return Plan(ExpectationPropagation, calibration=_select_calibration(analysis, traits))

    # Message passing with one variance, or with AMP's variance per entry.
    plan = partial(Plan, calibration=_select_calibration(analysis, traits))
    # A learned prior at the step limit is usually near its answer, and costly to run again.
    failure = Status.DOES_NOT_FIT if traits.signal_shape else Status.STEP_LIMIT
    if can_propagate:
        return plan(AMP if analysis.is_iid else VAMP, ExpectationPropagation, failure)
    if analysis.is_iid and _prefers_vamp(analysis, traits):
        return plan(VAMP, AMP, failure)
    if analysis.is_iid:
        return plan(AMP, VAMP, failure)
    if analysis.is_coupled and traits.entry_precision:
        return plan(EntryAMP)
    if not traits.entry_precision and analysis.can_project:
        return plan(VAMP, Projection, Status.DIVERGED)  # Projection has no misfit, so it must not overrule one.
    return plan(VAMP)


def select_requested_plan(choice: str, analysis: Analysis, traits: StepTraits) -> Plan:
    """Return the plan for a `solver` other than "auto", which has no fallback and no calibration."""
    if choice == "vamp":
        return Plan(SubbandVAMP if _needs_subbands(analysis, traits) else VAMP)
    solver = EntryAMP if traits.entry_precision and not analysis.is_iid else AMP
    return Plan(partial(solver, onsager=choice == "amp"))


def _select_calibration(analysis: Analysis, traits: StepTraits) -> Calibration:
    if _get_coherence(analysis, traits):
        return Calibration.BOOTSTRAP
    if not analysis.has_prior_moments or analysis.hides_phase:
        return Calibration.NONE
    if not analysis.is_mixing or analysis.distorts_prior:
        return Calibration.FITTED_ENSEMBLE
    # A network's variance covers every plausible signal. An RBM's covers only the one that it has settled on.
    is_multimodal = traits.trusts_variance and analysis.leaves_prior_unresolved
    return Calibration.ENSEMBLE if is_multimodal else Calibration.NONE


def _get_coherence(analysis: Analysis, traits: StepTraits) -> Coherence:
    """Coherence is acted on for a separable step, behind measurements that are roughly linear."""
    is_relevant = traits.is_separable and not (analysis.hides_phase or analysis.hides_scale)
    return analysis.coherence if is_relevant else Coherence.NONE


def _needs_entry_variances(analysis: Analysis, traits: StepTraits) -> bool:
    """For a learned prior behind coherent columns. An ensemble of VAMP runs is the cheaper and rougher alternative."""
    if traits.signal_shape is None or not traits.entry_precision or analysis.coherence != Coherence.STRONG:
        return False
    return analysis.can_factorize and (analysis.is_cheap_to_factorize or not analysis.has_prior_moments)


def _colors_noise(analysis: Analysis) -> bool:
    return analysis.distorts_prior or analysis.is_uneven or analysis.coherence == Coherence.STRONG


def _needs_splitting(analysis: Analysis, traits: StepTraits) -> bool:
    """A denoiser that looks at neighbours, as a user's function may, amplifies any error that is not white."""
    applies = traits.uses_neighbours and analysis.is_nearly_linear
    return applies and (not analysis.whitens_errors or analysis.has_parallel_columns)


def _needs_subbands(analysis: Analysis, traits: StepTraits) -> bool:
    return analysis.is_fourier_in_wavelets and traits.entry_precision and not analysis.has_channel


def _prefers_vamp(analysis: Analysis, traits: StepTraits) -> bool:
    """Generalized AMP is fragile without phases or with a denoiser, and VAMP needs fewer passes of a network."""
    is_fragile = analysis.hides_phase or (analysis.has_channel and not traits.is_posterior)
    return is_fragile or (traits.is_network and analysis.is_small)
