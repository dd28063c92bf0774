"""Posterior summaries of a chain: moments, the stopping rule and credible sets."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from ampkit.backend.types import Array
from ampkit.sklearn.features import Features, Matrix
from ampkit.sklearn.sampler import SparseSampler, SpectralSampler

# Iterations discarded before the first run. Each later run is twice as long as the one before.
WARM_UP_ITERATION_COUNT = 128
DEFAULT_MAX_ITERATION_COUNT = 31 * WARM_UP_ITERATION_COUNT
# The Monte Carlo error of the fitted values over their posterior standard deviation. It adds its square to the MSE.
DEFAULT_TOLERANCE = 0.15
# Consecutive batches whose means estimate the Monte Carlo error.
BATCH_COUNT = 8
# Draws kept for error bars, which have a relative error of 1 / √(2 count). Wide models keep fewer, to save memory.
MAX_DRAW_COUNT = 128
MIN_DRAW_COUNT = 32
MAX_DRAW_ENTRY_COUNT = 2**21
# Samples in one product with the draws.
CHUNK_SIZE = 4096
COVERAGE = 0.95
# The purity threshold of Wang, Sarkar, Carbonetto and Stephens (2020): features less correlated are not alternatives.
MIN_CORRELATION = 0.5
# A credible set needs one feature this probable, which limits it to about the reciprocal number of features.
MIN_LEAD_PROBABILITY = 0.01


@dataclass(frozen=True)
class Posterior:
    """A posterior over linear functions f(x) = offset + (x - centers) @ coefficients.

    `deviations`, shape (draws, features), has the coefficients' covariance as `deviations.T @ deviations`. The offset
    is independent of the coefficients.
    """

    coefficients: Array
    deviations: Array
    centers: Array
    offset: float
    offset_std: float
    noise_std: float

    @property
    def intercept(self) -> float:
        """The posterior mean of f(0)."""
        return self.offset - float(self.centers @ self.coefficients)

    def compute_std(self, X: Matrix) -> Array:
        """Return the posterior standard deviation of f for each row of `X`."""
        # In units of the noise, the squares neither underflow nor overflow.
        deviations = np.ascontiguousarray(self.deviations.T / self.noise_std)
        rows, shifts = X if isinstance(X, np.ndarray) else X.tocsr(), self.centers @ deviations
        starts = range(0, X.shape[0], CHUNK_SIZE)
        variances = [((rows[start : start + CHUNK_SIZE] @ deviations - shifts) ** 2).sum(1) for start in starts]
        return np.asarray(np.hypot(self.noise_std * np.sqrt(np.concatenate(variances)), self.offset_std))

    def restore_units(self, features: Features, target_scale: float = 1.0, target_shift: float = 0.0) -> Posterior:
        """Convert from standardised features and targets to the original ones."""
        factors = target_scale / features.scales
        return Posterior(
            features.expand(self.coefficients * factors),
            features.expand(self.deviations * factors),
            features.expand(self.centers * features.scales + features.shifts),
            self.offset * target_scale + target_shift,
            self.offset_std * target_scale,
            self.noise_std * target_scale,
        )


@dataclass(frozen=True)
class ChainSummary:
    """The result of a run. `supports` has the indices of the non-zero effects at each iteration."""

    posterior: Posterior
    inclusion_probabilities: Array
    supports: list[Array]
    monte_carlo_error: float
    iteration_count: int


def run_chain(sampler: SpectralSampler | SparseSampler, iteration_count: int) -> ChainSummary:
    """Advance `sampler` by `iteration_count` iterations, and summarise them."""
    design, feature_count = sampler.design, len(sampler.probabilities)
    draw_count = np.clip(MAX_DRAW_ENTRY_COUNT // max(feature_count, 1), MIN_DRAW_COUNT, MAX_DRAW_COUNT)
    draws = np.empty((min(draw_count, iteration_count), feature_count))
    batch_count = min(BATCH_COUNT, len(draws))
    batch_sums, batch_sizes = np.zeros((batch_count, feature_count)), np.zeros((batch_count, 1))
    probabilities, supports, noise_variance = np.zeros(feature_count), [], 0.0
    for index, iterations in enumerate(np.array_split(range(iteration_count), len(draws))):
        batch = index * batch_count // len(draws)
        for _ in iterations:
            sampler.step()
            probabilities += sampler.probabilities
            noise_variance += sampler.state.noise_variance / iteration_count
            supports.append(sampler.state.effects.nonzero()[0])
            mean = sampler.compute_conditional_mean()
            batch_sums[batch] += mean
        batch_sizes[batch] += len(iterations)
        draws[index] = mean + sampler.draw_deviation()
    mean = batch_sums.sum(0) / batch_sizes.sum()
    deviations = (draws - mean) / len(draws) ** 0.5
    offset_std = design.has_intercept * (noise_variance / design.weight_sum) ** 0.5
    posterior = Posterior(mean, deviations, design.centers, sampler.target_mean, offset_std, noise_variance**0.5)
    error_variance = np.sum(design.multiply((batch_sums / batch_sizes - mean).T) ** 2)
    error_variance /= batch_count * max(batch_count - 1, 1)
    # One observation's noise stands for the offset, and keeps the ratio finite if no effect is ever drawn.
    variance = noise_variance + sum(np.sum(design.multiply(part.T) ** 2) for part in np.array_split(deviations, 8))
    error = (error_variance / variance) ** 0.5 if batch_count == BATCH_COUNT else np.inf
    return ChainSummary(posterior, probabilities / iteration_count, supports, float(error), iteration_count)


def run_until_converged(
    sampler: SpectralSampler | SparseSampler, max_iteration_count: int, tolerance: float
) -> ChainSummary:
    """Double the length of the run until its Monte Carlo error is below `tolerance`. Earlier runs are the warm-up."""
    total_count = run_length = min(WARM_UP_ITERATION_COUNT, max_iteration_count // 3)
    for _ in range(run_length):
        sampler.step()
    while True:
        remaining_count = max_iteration_count - total_count
        # The last run takes all the remaining iterations, so that it is never the shorter one.
        run_length = 2 * run_length if 0 < 6 * run_length <= remaining_count else remaining_count
        summary = run_chain(sampler, run_length)
        total_count += run_length
        if summary.monte_carlo_error < tolerance or total_count == max_iteration_count:
            return replace(summary, iteration_count=total_count)


def find_credible_sets(summary: ChainSummary, features: Features, weights: Array) -> list[Array]:
    """Return disjoint sets of correlated features that each contain an effect with probability `COVERAGE`.

    Each set has indices into the original columns, with the most probable feature first.
    """
    # A feature that the chain never visited adds no coverage.
    visited, visits = np.unique(np.concatenate(summary.supports), return_inverse=True)
    iterations = np.repeat(np.arange(len(summary.supports)), [len(support) for support in summary.supports])
    is_active = sparse.csr_array((np.ones(len(visits)), (visits, iterations)), (len(visited), len(summary.supports)))
    iterations_by_feature = np.split(is_active.indices, is_active.indptr[1:-1])
    frequencies = np.diff(is_active.indptr) / len(summary.supports)
    columns, weights = features.values[:, visited], weights / weights.sum()
    means = weights @ columns
    stds = np.sqrt(np.maximum(weights @ columns**2 - means**2, 1e-300))
    is_free, credible_sets = np.ones(len(visited), bool), []

    def correlate(index: int) -> Array:
        column = columns[:, [index]] @ np.ones(1) - means[index]
        return np.asarray(np.abs((weights * column) @ columns) / (stds * stds[index]))

    for lead in np.argsort(-frequencies, kind="stable"):
        if frequencies[lead] < MIN_LEAD_PROBABILITY:
            break
        if not is_free[lead]:
            continue
        members, is_eligible = [lead], is_free.copy()
        is_uncovered = np.ones(len(summary.supports))
        is_uncovered[iterations_by_feature[lead]] = 0
        while is_uncovered.mean() > 1 - COVERAGE:
            is_eligible &= correlate(members[-1]) >= MIN_CORRELATION
            gains = is_eligible * (is_active @ is_uncovered)
            if gains.sum() < is_uncovered.sum() - (1 - COVERAGE) * len(is_uncovered):
                break
            members.append(gains.argmax())
            is_uncovered[iterations_by_feature[members[-1]]] = 0
        else:
            is_free[members] = False
            credible_sets.append(features.indices[visited[members]])
    return credible_sets
