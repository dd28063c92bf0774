"""What the sensor alone settles, whatever the prior: every direction, a bound, or not even the signal's offset."""

import numpy as np

from ampkit.backend.arrays import compute_row_mean, compute_row_power, select_rows
from ampkit.backend.types import Array
from ampkit.inference.models.candidates import Model, get_model
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import STATUS_CODES, Outcome, is_exact, replace_rows
from ampkit.posterior.stationary.sampled import find_sampled_entries
from ampkit.result import Status

# The variance of an unmeasured offset, relative to the signal's power. No data bound it; this covers most photographs.
_OFFSET_VARIANCE = 10.0
# Below both, the entries at zero fix the offset. The error is relative to the signal's power.
_MAX_ANCHORING_DENSITY = 0.5
_MAX_ANCHORING_ERROR = 0.25
_MAX_ROUNDING_RATIO = 1e4  # A residual within this multiple of the rounding variance shows that there is no noise.


def solve_noiseless_signals(system: LinearSystem, outcome: Outcome, y: Array) -> Outcome:
    """Solve exactly where the operator has full column rank, and the noise is zero as given or by the residual."""
    problem = system.problem
    row_count, size = system.operator.shape
    if problem.channel is not None or problem.noise_var or row_count < size + problem.learns_noise:
        return outcome
    is_inexact = ~is_exact(outcome)
    if problem.learns_noise and problem.traits.is_separable and problem.traits.is_posterior:
        # Such a run would have converged to the exact answer, so the decomposition is spared.
        is_process = outcome.learned.get("model") == Model.PROCESS
        is_inexact &= (outcome.status != STATUS_CODES[Status.CONVERGED]) | is_process
    operator = problem.normalization.operator
    if not is_inexact.any() or (svd := operator.decomposition()) is None or svd.rows.shape[0] < size:
        return outcome
    values = system.scale_measurements(y, outcome.unit)
    values = problem.remove_mean(values) if problem.normalization.is_centered else values
    mean = svd.solve_regularized(values, 0)
    mean += svd.solve_regularized(values - operator.apply(mean), 0)  # One step of iterative refinement.
    residual = compute_row_power(values - operator.apply(mean))
    min_noise_var = system.compute_min_noise_var(y, outcome.unit)
    if not len(rows := np.flatnonzero(is_inexact & (residual <= _MAX_ROUNDING_RATIO * min_noise_var)[:, 0])):
        return outcome
    gain = np.ones(size) if problem.normalization.gain is None else problem.normalization.gain
    noise_std = (np.sqrt(residual) * system.get_noise_unit(outcome.unit))[:, 0]
    exact = outcome._replace(
        mean=mean / gain,
        variance=min_noise_var * (svd.singular.astype(float) ** -2 @ svd.counts / size) / gain**2,
        status=np.full_like(outcome.status, STATUS_CODES[Status.CONVERGED]),
        solver=np.full_like(outcome.solver, "exact"),
        misfit=np.ones(len(y)),
        noise_std=noise_std,
        learned=outcome.learned | ({"noise_var": noise_std**2} if problem.learns_noise else {}),
    )
    return replace_rows(outcome, rows, select_rows(exact, rows))


def enforce_saturation(system: LinearSystem, outcome: Outcome, y: Array) -> Outcome:
    """Where a saturated measurement is a single entry of the signal, move that entry's estimate beyond the limit."""
    problem = system.problem
    if problem.channel is None or problem.source.is_complex or system.spec.is_complex:
        return outcome
    bounds = problem.channel.compute_saturation_bounds(problem.to_channel_input(y))
    if bounds is None or (samples := find_sampled_entries(problem.source, system.dtype)) is None:
        return outcome
    gains = samples.gains * outcome.unit
    mean = outcome.mean.astype(float)
    # The margin survives the rounding of the result to the precision of y.
    margin = 4 * np.finfo(np.result_type(y.dtype, np.float32)).eps * abs(y)
    mean[:, samples.indices] = np.clip(mean[:, samples.indices] * gains, bounds[0] + margin, bounds[1] - margin) / gains
    return outcome._replace(mean=mean)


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
    learned = outcome.learned
    is_shift_invariant = get_model(system.problem) in (Model.DCT, Model.WAVELET, Model.PROCESS)
    is_free = np.full(len(outcome.mean), system.problem.traits.uses_neighbours or is_shift_invariant)
    if "density" in learned:
        is_free |= learned["density"] > _MAX_ANCHORING_DENSITY
        is_free |= (compute_row_mean(outcome.variance) > _MAX_ANCHORING_ERROR * outcome.power)[:, 0]
    if "model" in learned:
        is_free |= ~np.isin(learned["model"], [Model.SPARSE, Model.BASIS])
    return is_free
