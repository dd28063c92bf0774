"""Comparing models by their evidence, where the system is small enough for dense linear algebra."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ampkit.backend.arrays import TINY_DOUBLE, compute_row_mean, compute_row_power, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.models.averaging import average_outcomes, label_outcome
from ampkit.inference.models.candidates import Candidate, Model, ProblemFactory, create_process_executor
from ampkit.inference.models.evidence import compute_log_evidence
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import STATUS_CODES, Outcome, replace_rows
from ampkit.result import Status

_TEMPERATURE = 2.0  # Divides the log-evidence, which is approximate for every model.
# Real signals follow neither the process nor a wavelet model, and the average of both beats each. So between these two
# the temperature is this share of the number of measurements.
_BLEND_TEMPERATURE_SHARE = 0.125
_WAVELET_SHIFTS = (5, 10, 15)  # Each costs a run, and averages out errors that depend on the wavelet's alignment.
_MIN_WEIGHT = 0.02  # A lighter model is dropped, and its variants are not run.
_DECISIVE_EVIDENCE = 0.4  # Nats per measurement over the process, past which the DCT makes wavelets pointless.
_MAX_OSCILLATING_WEIGHT = 0.75  # More keeps more of a sparse estimate's accuracy, and covers fewer of its errors.
_MAX_INVERSE_ERROR = 3.0  # In reported variances. More inverts more noiseless systems, and more noisy ones.


class _Scored(NamedTuple):
    outcome: Outcome
    log_evidence: Array


class EvidenceComparison:
    def __init__(self, system: LinearSystem, first: Candidate, build_problem: ProblemFactory) -> None:
        self.system = system
        self.first = first
        self.bases = [Candidate(build_problem(basis=name)) for name in first.list_rival_bases()]
        self.blend_temperature = max(_TEMPERATURE, _BLEND_TEMPERATURE_SHARE * system.operator.shape[0])

    @cached_property
    def _shifted_wavelets(self) -> list[Candidate]:
        return [self.bases[1].shift_wavelet(shift) for shift in _WAVELET_SHIFTS]

    def run(self, first: Outcome, process: Outcome, y: Array, indices: Array, controls: Controls) -> Outcome:
        """Return the average over all models, given the outcomes of the first one and of the process."""
        process_evidence = np.nan_to_num(process.learned["log_evidence"], nan=-1e300)
        smooth = scored_process = _Scored(label_outcome(process, Model.PROCESS, first), process_evidence)
        models = [self._score(self.first, first, first, y, smooth.outcome)]

        def run_candidate(candidate: Candidate, is_selected: Array) -> _Scored:
            log_evidence = np.full(len(y), -np.inf)
            if not len(rows := np.flatnonzero(is_selected)):
                return _Scored(scored_process.outcome, log_evidence)
            outcome = candidate.executor.run(y[rows], indices[rows], None, controls)
            scored = self._score(candidate, outcome, *select_rows((first, y, scored_process.outcome), rows))
            log_evidence[rows] = scored.log_evidence
            return _Scored(replace_rows(scored_process.outcome, rows, scored.outcome), log_evidence)

        if self.bases:
            # In samples, sparse cosines show as a correlation or as lines.
            has_structure = (process_evidence > models[0].log_evidence) | process.learned["has_lines"]
            dct = run_candidate(self.bases[0], has_structure | (not self.system.problem.selects_entries))
            models.append(dct)
        if len(self.bases) > 1:
            margin = _DECISIVE_EVIDENCE * self.system.operator.shape[0]
            wavelet = run_candidate(self.bases[1], dct.log_evidence < process_evidence + margin)
            best = np.max([model.log_evidence for model in (smooth, *models)], 0)
            is_competitive = wavelet.log_evidence > best + self.blend_temperature * np.log(_MIN_WEIGHT)
            shifted = [run_candidate(candidate, is_competitive) for candidate in self._shifted_wavelets]
            smooth = self._blend([smooth, wavelet, *shifted])
        models.append(smooth)
        weights = _compute_weights(np.stack([model.log_evidence for model in models]) / _TEMPERATURE)

        # Among coherent columns a sparse run can alternate for ever between supports that fit equally well, and then
        # returns their average. Its variance may miss other such supports, so the process keeps a share.
        is_oscillating = self.first.has_similar_columns & (first.status == STATUS_CODES[Status.STEP_LIMIT])
        excess = is_oscillating * np.maximum(weights[0] - _MAX_OSCILLATING_WEIGHT, 0)
        weights[0] -= excess
        weights[-1] += excess
        outcomes = [model.outcome for model in models]
        outcomes[0] = outcomes[0]._replace(status=np.where(is_oscillating, smooth.outcome.status, first.status))
        return self._prefer_inverse(average_outcomes(outcomes, weights), process_evidence, y, indices)

    def _prefer_inverse(self, outcome: Outcome, process_evidence: Array, y: Array, indices: Array) -> Outcome:
        """Invert a square system unless the data show noise. The variance allows for hidden noise."""
        row_count, size = self.system.operator.shape
        if row_count != size or not self.system.problem.learns_noise:
            return outcome
        noiseless = create_process_executor(replace(self.system.problem, noise_var=0.0))
        inverse = noiseless.run(y, indices, None, Controls())
        # Both fits are at their best noise level, but half of the prior's mass is at zero.
        is_plausible = (inverse.learned["log_evidence"] - process_evidence) / _TEMPERATURE > np.log(_MIN_WEIGHT)
        is_near = compute_row_power(inverse.mean - outcome.mean) < _MAX_INVERSE_ERROR * compute_row_mean(
            outcome.variance
        )
        is_determined = compute_row_mean(inverse.variance) < _MIN_WEIGHT * compute_row_mean(outcome.variance)
        mean = np.where(is_plausible[:, None] & is_near & is_determined, inverse.mean, outcome.mean)
        return outcome._replace(mean=mean, variance=outcome.variance + square_magnitude(mean - outcome.mean))

    def _score(self, candidate: Candidate, outcome: Outcome, first: Outcome, y: Array, process: Outcome) -> _Scored:
        labeled = label_outcome(outcome, candidate.model, first)
        log_evidence = compute_log_evidence(self.system, candidate.problem, outcome, y)
        is_usable = np.isfinite(log_evidence) & (outcome.status < STATUS_CODES[Status.DOES_NOT_FIT])
        if candidate.has_confounded_coefficients:
            # Its solver learns a variance of zero for coefficients that are confounded or not measured. So the variance
            # is raised to the process's, and to the disagreement with it.
            variance = labeled.variance
            for floor in (process.variance, square_magnitude(labeled.mean - process.mean)):
                shortfall = 1 - compute_row_mean(variance) / (compute_row_mean(floor) + TINY_DOUBLE)
                variance = variance + np.maximum(shortfall, 0) * floor
            labeled = labeled._replace(variance=variance)
        return _Scored(labeled, np.where(is_usable, log_evidence, -np.inf))

    def _blend(self, models: list[_Scored]) -> _Scored:
        """Average the process, which is first, with the wavelet models, which share an equal prior probability."""
        log_evidence = np.stack([model.log_evidence for model in models])
        scores = log_evidence / self.blend_temperature
        scores[0] += np.log(len(models) - 1)
        outcome = average_outcomes([model.outcome for model in models], _compute_weights(scores), are_exclusive=False)
        return _Scored(outcome, log_evidence.max(0))


def _compute_weights(scores: Array) -> Array:
    weights = softmax(scores, 0)
    weights *= weights >= _MIN_WEIGHT
    return np.asarray(weights / weights.sum(0))
