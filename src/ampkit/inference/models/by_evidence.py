"""Comparing models by their evidence, where the system is small enough for dense linear algebra."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ampkit.backend.arrays import compute_row_mean, compute_row_power, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.convergence import Controls
from ampkit.inference.models.averaging import average_outcomes, label_outcome
from ampkit.inference.models.candidates import Candidate, Model, ProblemFactory
from ampkit.inference.models.dense_process import DenseProcess
from ampkit.inference.models.evidence import compute_log_evidence
from ampkit.inference.models.stationary import create_outcome
from ampkit.inference.models.system import LinearSystem, Target
from ampkit.inference.outcome import STATUS_CODES, Outcome, replace_rows
from ampkit.result import Status
from ampkit.solvers.expectation_propagation import ExpectationPropagation

_TEMPERATURE = 2.0  # Divides the log-evidence, which is approximate for sparse models.
# Real signals follow neither the process nor a wavelet model, and the average of both beats each. So between these two
# the temperature is this share of the number of measurements.
_BLEND_TEMPERATURE_SHARE = 0.125
_WAVELET_SHIFTS = (5, 10, 15)  # Each costs a run, and averages out errors that depend on the wavelet's alignment.
_MIN_WEIGHT = 0.02  # A lighter model is dropped, and its variants are not run.
_DECISIVE_EVIDENCE = 0.4  # Nats per measurement over the process, past which the DCT makes wavelets pointless.
_MAX_OSCILLATING_WEIGHT = 0.75  # More keeps more of a sparse estimate's accuracy, and covers fewer of its errors.
_MAX_INVERSE_ERROR = 3.0  # In reported variances. More inverts more noiseless systems, and more noisy ones.
_MIN_BASIS_SIZE = 32


class _Scored(NamedTuple):
    outcome: Outcome
    log_evidence: Array


class EvidenceComparison:
    def __init__(self, system: LinearSystem, first: Candidate, build_problem: ProblemFactory) -> None:
        self.system, self.first, self.process = system, first, DenseProcess(system)
        # Among coherent columns only expectation propagation is reliable, and it does not run in a basis.
        tries_bases = first.model is Model.SPARSE and not first.is_coherent and system.spec.size >= _MIN_BASIS_SIZE
        self.bases = [Candidate(build_problem(basis=name)) for name in (Model.DCT, Model.WAVELET) if tries_bases]
        self.blend_temperature = max(_TEMPERATURE, _BLEND_TEMPERATURE_SHARE * system.operator.shape[0])

    @cached_property
    def _shifted_wavelets(self) -> list[Candidate]:
        return [self.bases[1].shift_wavelet(shift) for shift in _WAVELET_SHIFTS]

    def run(self, outcome: Outcome, y: Array, indices: Array, controls: Controls) -> Outcome:
        """Return the average over all models, given the first one's `outcome`."""
        system, target = self.system, self.system.create_target(y, outcome.unit)
        fit, log_evidence, noiseless_probability = self.process.fit(target)
        process = _Scored(label_outcome(create_outcome(system, target, fit), Model.PROCESS, outcome), log_evidence)
        models, smooth = [self._score(self.first, outcome, outcome, y, process)], process
        margin = _DECISIVE_EVIDENCE * system.operator.shape[0]

        def run_candidate(candidate: Candidate, is_selected: Array) -> _Scored:
            if not len(rows := np.flatnonzero(is_selected)):
                return _Scored(process.outcome, np.full(len(y), -np.inf))
            retry = candidate.executor.run(y[rows], indices[rows], None, controls)
            scored = self._score(candidate, retry, *select_rows((outcome, y, process), rows))
            scores = np.full(len(y), -np.inf)
            scores[rows] = scored.log_evidence
            return _Scored(replace_rows(process.outcome, rows, scored.outcome), scores)

        if self.bases:
            models.append(run_candidate(self.bases[0], np.ones(len(y), bool)))
            wavelet = run_candidate(self.bases[1], models[1].log_evidence < log_evidence + margin)
            best = np.max([model.log_evidence for model in (process, *models)], 0)
            is_open = wavelet.log_evidence > best + self.blend_temperature * np.log(_MIN_WEIGHT)
            smooth = self._blend([process, wavelet, *(run_candidate(c, is_open) for c in self._shifted_wavelets)])
        models.append(smooth)
        weights = _compute_weights(np.stack([model.log_evidence for model in models]) / _TEMPERATURE)
        # Expectation propagation can alternate for ever between supports that fit equally well, and then returns their
        # average. Its variance may miss other such supports, so the process keeps a share, which covers them.
        is_oscillating = outcome.solver == ExpectationPropagation.name
        is_oscillating &= outcome.status == STATUS_CODES[Status.STEP_LIMIT]
        excess = is_oscillating * np.maximum(weights[0] - _MAX_OSCILLATING_WEIGHT, 0)
        weights[0], weights[-1] = weights[0] - excess, weights[-1] + excess
        first = models[0].outcome._replace(status=np.where(is_oscillating, smooth.outcome.status, outcome.status))
        average = average_outcomes([first, *(model.outcome for model in models[1:])], weights)
        return self._prefer_inverse(average, target, noiseless_probability)

    def _prefer_inverse(self, outcome: Outcome, target: Target, noiseless_probability: Array) -> Outcome:
        """Invert a system of full column rank unless the data show noise. The variance allows for hidden noise."""
        system = self.system
        if len(system.rows) < system.spec.size:
            return outcome
        inverse = np.linalg.solve(system.rows, system.rotate(target.y)[0].T).T
        is_near = compute_row_power(inverse - outcome.mean) < _MAX_INVERSE_ERROR * compute_row_mean(outcome.variance)
        is_noiseless = is_near & (noiseless_probability[:, None] > _MIN_WEIGHT)
        mean = np.where(is_noiseless, inverse, outcome.mean)
        return outcome._replace(mean=mean, variance=outcome.variance + square_magnitude(mean - outcome.mean))

    def _score(self, candidate: Candidate, outcome: Outcome, template: Outcome, y: Array, process: _Scored) -> _Scored:
        system, labeled = self.system, label_outcome(outcome, candidate.model, template)
        log_evidence = compute_log_evidence(system, candidate.problem, outcome, y)
        jacobian = system.operator.shape[0] * (1 + system.spec.is_complex) * np.log(outcome.unit / template.unit)[:, 0]
        is_usable = np.isfinite(log_evidence) & (outcome.status < STATUS_CODES[Status.DIVERGED])
        if candidate.has_confounded_coefficients:
            # Its solver learns a variance of zero for coefficients that are confounded or not measured. So the variance
            # is raised to the process's, and to the disagreement with it.
            variance = labeled.variance
            for floor in (process.outcome.variance, square_magnitude(labeled.mean - process.outcome.mean)):
                variance = variance + floor * np.maximum(
                    1 - compute_row_mean(variance) / (compute_row_mean(floor) + 1e-300), 0
                )
            labeled = labeled._replace(variance=variance)
        return _Scored(labeled, np.where(is_usable, log_evidence - jacobian, -np.inf))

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
