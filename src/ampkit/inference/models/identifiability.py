"""What the operator alone settles, whatever the prior: every direction, or not even the signal's offset."""

import numpy as np

from ampkit.backend.arrays import compute_row_mean, compute_row_power, select_rows
from ampkit.backend.types import Array
from ampkit.inference.models.candidates import Model, get_model
from ampkit.inference.models.stationary import SOLVER_NAME
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import STATUS_CODES, Outcome, is_exact, replace_rows
from ampkit.result import Status

# The variance of an unmeasured offset, relative to the signal's power. No data bound it; this covers most photographs.
_OFFSET_VARIANCE = 10.0
_MAX_ANCHORING_DENSITY = 0.5  # Below this, the entries at zero fix the offset.
_MAX_ROUNDING_RATIO = 1e4  # A residual within this multiple of the rounding variance shows that there is no noise.


def solve_noiseless_signals(system: LinearSystem, outcome: Outcome, y: Array) -> Outcome:
    """Solve exactly where the operator has full column rank, and the noise is zero as given or by the residual."""
    problem, (row_count, size) = system.problem, system.operator.shape
    if problem.channel is not None or problem.noise_var or row_count < size + problem.learns_noise:
        return outcome
    is_open = ~is_exact(outcome)
    if problem.learns_noise and problem.traits.is_separable and problem.traits.is_posterior:
        # Such a run would have converged to the exact answer, so the decomposition is spared.
        is_open &= (outcome.status != STATUS_CODES[Status.CONVERGED]) | (outcome.solver == SOLVER_NAME)
    operator, gain = problem.normalization.operator, problem.normalization.gain
    if not is_open.any() or (svd := operator.decomposition()) is None or svd.rows.shape[0] < size:
        return outcome
    target = system.create_target(y, outcome.unit)
    values = problem.remove_mean(target.y) if problem.normalization.is_centered else target.y
    mean = svd.solve_regularized(values, 0)
    mean += svd.solve_regularized(values - operator.apply(mean), 0)  # One step of iterative refinement.
    residual = compute_row_power(values - operator.apply(mean))
    if not len(rows := np.flatnonzero(is_open & (residual <= _MAX_ROUNDING_RATIO * target.min_noise_var)[:, 0])):
        return outcome
    gain = np.ones(size) if gain is None else gain
    noise_std = np.sqrt(residual[:, 0]) * target.noise_unit[:, 0]
    exact = outcome._replace(
        mean=mean / gain,
        variance=target.min_noise_var * (svd.singular.astype(float) ** -2 @ svd.counts / size) / gain**2,
        status=np.full_like(outcome.status, STATUS_CODES[Status.CONVERGED]),
        solver=np.full_like(outcome.solver, "exact"),
        misfit=np.ones(len(y)),
        noise_std=noise_std,
        learned=outcome.learned | ({"noise_var": noise_std**2} if problem.learns_noise else {}),
    )
    return replace_rows(outcome, rows, select_rows(exact, rows))


def flag_unmeasured_offset(system: LinearSystem, outcome: Outcome) -> Outcome:
    """Where neither the operator nor the model fixes a channel's offset, widen the variance and say so."""
    if not (is_free := _has_free_offset(system, outcome)).any() or not len(system.unmeasured_offsets):
        return outcome
    power = compute_row_power(outcome.mean) + compute_row_mean(outcome.variance)
    variance = outcome.variance + _OFFSET_VARIANCE * power * is_free[:, None] * system.unmeasured_offsets.sum(0)
    learned = outcome.learned | {name: outcome.learned[name] & ~is_free for name in {"determined"} & {*outcome.learned}}
    status = np.maximum(outcome.status, is_free * STATUS_CODES[Status.UNDETERMINED])
    return outcome._replace(variance=variance, status=status, learned=learned)


def _has_free_offset(system: LinearSystem, outcome: Outcome) -> Array:
    """Return whether each signal's model is indifferent to adding a constant."""
    traits, learned = system.problem.traits, outcome.learned
    is_free = np.full(
        len(outcome.mean), traits.uses_neighbours or get_model(system.problem) in (Model.DCT, Model.WAVELET)
    )
    if "density" in learned:
        is_free |= learned["density"] > _MAX_ANCHORING_DENSITY
    if "model" in learned:
        is_free |= ~np.isin(learned["model"], [Model.SPARSE, Model.BASIS])
    return is_free
