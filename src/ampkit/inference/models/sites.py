"""A channel as Gaussian measurements, each with a noise variance of its own.

Expectation propagation under the Gaussian process finds them. A saturated reading or an outlier gets little weight.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import brentq

from ampkit.backend.arrays import create_probe_rng, draw_gaussian_noise, select_rows, square_magnitude
from ampkit.backend.types import Array, NamedArrays
from ampkit.channels.additive import Outliers, OutlierState
from ampkit.inference.initialization import initialize_run
from ampkit.inference.models.dense_process import DenseProcess
from ampkit.inference.models.iterative_process import GaussianSolver, IterativeProcess
from ampkit.inference.models.stationary import compute_coefficient_stds
from ampkit.inference.models.system import LinearSystem, weight_rows
from ampkit.operators.base import Composition, Operator
from ampkit.solvers.base import Observations
from ampkit.solvers.likelihood import LikelihoodState, evaluate_likelihood, initialize_likelihood
from ampkit.solvers.problem import Problem

_MAX_ITERATION_COUNT, _STEP_TOLERANCE = 25, 0.05  # The step is relative to the error bar of A x.
_STEP_SIZE = 0.6  # Less is steadier and slower.
_MIN_INFORMATION = 1e-3  # A measurement that removes less of its prediction's variance is left out.
_MAX_SITE_RATIO = 1e8  # Of a site's precision to its prediction's, as far as the subtraction resolves it.
_MIN_NOISE_SHARE = 0.02  # Of a prediction's variance. With fewer rows than columns, learned noise would fall to zero.
_MIN_INITIAL_NOISE_SHARE = 1e-4
_SOLVE_TOLERANCE = 0.003
# Of the variance of A x. A stationary process predicts an edge or a peak poorly, and would take it for outliers.
_OUTLIER_TOLERANCE = 0.05


class Sites(NamedTuple):
    """One signal's Gaussian measurements of A x, in the user's units. A weight is 1 over a standard deviation."""

    values: Array
    weights: Array
    noise_std: float  # Before the channel.
    learned: NamedArrays  # The channel's parameters.


class _Prediction(NamedTuple):
    """Each measurement's A x, given all the others."""

    mean: Array
    variance: Array
    scale_growth: float  # MacKay's update for the variance of the process.


class _Predictor(ABC):
    """For one signal, whose DCT coefficients have the standard deviations `stds` times a factor."""

    @abstractmethod
    def predict(self, values: Array, precisions: Array, factor: float) -> _Prediction: ...


class _DensePredictor(_Predictor):
    def __init__(self, matrix: Array, stds: Array) -> None:
        self.columns = matrix * stds
        if len(matrix) < len(stds):  # The same covariance, from a square factor.
            self.columns = np.linalg.qr(self.columns.conj().T, "r").conj().T

    def predict(self, values: Array, precisions: Array, factor: float) -> _Prediction:
        columns = factor * self.columns
        gram = columns.conj().T * precisions @ columns
        lower = cholesky(gram + (1 + 1e-14 * gram.trace().real) * np.eye(len(gram)), lower=True)
        whitened = solve_triangular(lower, columns.conj().T, lower=True)
        scores, variance = whitened @ (precisions * values), square_magnitude(whitened).sum(0)
        leverages = np.minimum(variance * precisions, 1 - 1 / _MAX_SITE_RATIO)
        energy = square_magnitude(solve_triangular(lower, scores, trans="C", lower=True)).sum()
        mean = values - (values - scores @ whitened.conj()) / (1 - leverages)
        return _Prediction(mean, variance / (1 - leverages), (energy + 1) / (leverages.sum() + 1))


class _IterativePredictor(_Predictor):
    """All predictions share one variance, which the error on a simulated signal gives."""

    def __init__(self, system: LinearSystem, operator: Operator, stds: Array, rng: np.random.Generator) -> None:
        self.system, self.operator, self.stds = system, operator, stds
        self.noise, self.signal = (draw_gaussian_noise(rng, (1, side), system.dtype) for side in operator.shape)
        self.solutions = np.vstack([np.zeros_like(self.signal), self.signal])

    def predict(self, values: Array, precisions: Array, factor: float) -> _Prediction:
        weights, gains = np.sqrt(precisions), factor * self.stds
        weighted = weight_rows(self.operator, weights)
        rhs = gains * weighted.apply_adjoint(np.vstack([weights * values, -self.noise]))
        rhs[1:] += self.signal
        self.solutions = GaussianSolver(self.system, weighted).solve(gains, rhs, self.solutions, _SOLVE_TOLERANCE)
        fitted, error = self.operator.apply(gains * self.solutions)
        leverage_sum = square_magnitude(weights * error).sum() + 1e-30
        odds = leverage_sum / (square_magnitude(weights * error + self.noise * (weights > 0)).sum() + 1e-30)
        used = precisions[precisions > 0]

        def compute_excess(log_variance: float) -> float:
            ratios = np.exp(log_variance) * used
            return float(np.log((ratios / (1 + ratios)).sum() / (1 / (1 + ratios)).sum() / odds))

        variance = np.exp(brentq(compute_excess, np.log(odds / used.max()) - 1, np.log(odds / used.min()) + 1))
        growth = (square_magnitude(self.solutions[0]).sum() + 1) / (leverage_sum + 1)
        return _Prediction(fitted - variance * precisions * (values - fitted), np.full(len(values), variance), growth)


class SiteFitter:
    def __init__(self, system: LinearSystem) -> None:
        self.system, spec = system, system.spec
        # The spectrum is fitted to the channel's rough values, with their error as noise to be learned.
        rough = LinearSystem(replace(system.problem, noise_var=None))
        self.process = DenseProcess(rough) if system.is_dense else IterativeProcess(rough)
        self.operator = Composition(system.operator, self.process.transform.H)
        probe = draw_gaussian_noise(create_probe_rng(), (1, spec.size), system.dtype)
        self.is_row_nonzero = system.operator.apply(probe)[0] != 0

    @cached_property
    def _matrix(self) -> Array:
        return self.operator.to_array(self.system.dtype)

    def fit(self, y: Array, indices: Array) -> list[Sites]:
        """Return the sites of each row of the user's measurements `y`."""
        system, process, sites = self.system, self.process, []
        data = initialize_run(system.problem, y, indices, None, False)[0]
        data = data._replace(y=data.y.astype(system.dtype))
        if isinstance(system.problem.channel, Outliers):
            data = data._replace(y=_clip_extremes(system.problem.to_channel_input(y) / data.unit).view(system.dtype))
        target = process.system.create_target(y, data.batch.unit)._replace(y=data.y)
        fit = process.fit(target)[0] if isinstance(process, DenseProcess) else process.fit(target, indices, False)
        for row, index in enumerate(indices):
            stds = compute_coefficient_stds(system, fit.exponent[row], fit.knee[row], fit.scale[row] ** 0.5)
            stds[0] += 3 * abs(process.transform.apply(fit.mean[row, None])[0, 0]) * system.measures_constant
            predictor: _Predictor
            if system.is_dense:
                predictor = _DensePredictor(self._matrix, stds)
            else:
                predictor = _IterativePredictor(
                    system, self.operator, stds, create_probe_rng(system.spec.seed, index, 7)
                )
            sites.append(self._propagate(predictor, select_rows(data, np.array([row])), fit.noise_var[row]))
        return sites

    def _propagate(self, predictor: _Predictor, data: Observations, noise_var: float) -> Sites:
        problem, state = self.system.problem, initialize_likelihood(self.system.problem, data)
        assert problem.channel is not None and state is not None
        noise_var = max(noise_var, data.rough_noise_var.item(), _MIN_INITIAL_NOISE_SHARE * data.power.item())
        precisions, factor, previous = np.full(data.y.shape[1], 1 / noise_var), 1.0, 0 * data.y[0]
        fields, unit = precisions * data.y[0], data.unit.item()
        for _ in range(_MAX_ITERATION_COUNT):
            mean, variance, growth = predictor.predict(fields / (precisions + 1e-300), precisions, factor)
            variance = np.maximum(variance, 1e-12 * variance.mean())  # A row of zeros has none.
            values, new_precisions, state = _compute_sites(problem, mean, variance, data, state)
            precisions += _STEP_SIZE * (new_precisions - precisions)
            fields += _STEP_SIZE * (new_precisions * values - fields)
            factor *= growth ** (_STEP_SIZE / 2 * problem.channel.shows_scale)
            if np.mean(square_magnitude(mean - previous) / variance) < _STEP_TOLERANCE**2:
                break
            previous = mean
        noise_std = float(np.sqrt(state.excess_variance.item() * problem.part_count)) * unit
        learned = problem.channel.get_learned_parameters(state.channel_state)
        return Sites(values * unit, self.is_row_nonzero * np.sqrt(new_precisions) / unit, noise_std, learned)


def _compute_sites(
    problem: Problem, mean: Array, variance: Array, data: Observations, state: LikelihoodState
) -> tuple[Array, Array, LikelihoodState]:
    """Return the values and precisions that move these predictions as the channel does, and the next state."""
    assert problem.channel is not None and data.channel_input is not None
    unit, slack = data.unit.item(), state.excess_variance.item()
    if isinstance(state.channel_state, OutlierState):
        tolerance = _OUTLIER_TOLERANCE * float(mean.var()) * unit**2
        state = state._replace(channel_state=state.channel_state._replace(tolerance=tolerance))
    score, curvature, _, state = evaluate_likelihood(problem, mean[None], variance[None], data, state)
    min_slack = _MIN_NOISE_SHARE * np.median(variance)
    state = state._replace(
        excess_variance=np.maximum(state.excess_variance, min_slack) if problem.learns_noise else data.noise_var
    )
    # A count of zero has a slope but no curvature, which no Gaussian site can express.
    if (noise_var := problem.channel.compute_noise_variance((mean + score[0] * variance) * unit)) is not None:
        return data.y[0], 1 / (noise_var / unit / unit + data.noise_var.item()), state
    if isinstance(
        problem.channel, Outliers
    ):  # A site for a doubtful one would have a value far from anything measured.
        values = data.channel_input[0].view(mean.dtype) / unit
        is_inlier = abs(score[0]) * (variance + slack) >= abs(values - mean) / 2
        return values, is_inlier / max(state.excess_variance.item(), min_slack), state
    share = np.minimum(curvature[0] * variance, 1 - 1 / _MAX_SITE_RATIO)
    precisions = np.where(share > _MIN_INFORMATION, share / (1 - share) / variance, 0)
    return mean + score[0] * variance / np.maximum(share, _MIN_INFORMATION), precisions, state


def _clip_extremes(values: Array) -> Array:
    """Bound the outliers. `Outliers.rough` removes them, and with them the peaks of a signal that is mostly flat."""
    median = np.median(values, 1, keepdims=True)
    bound = 3 * np.quantile(abs(values - median), 0.9, 1, keepdims=True)
    return np.ascontiguousarray(np.clip(values, median - bound, median + bound))
