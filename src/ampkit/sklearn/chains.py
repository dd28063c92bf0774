"""Running Markov chains: their summary, and the stopping rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ampkit.backend.types import Array
from ampkit.sklearn.design import MatrixFreeDesign, SpectralDesign
from ampkit.sklearn.matrix_free_sampler import MatrixFreeSampler
from ampkit.sklearn.posterior import Posterior
from ampkit.sklearn.sampler import ChainState, Model
from ampkit.sklearn.spectral_sampler import SpectralSampler

type Chain = SpectralSampler | MatrixFreeSampler

# Iterations of each chain that are discarded before the first run. Each run is twice as long as the one before.
WARM_UP_ITERATION_COUNT = 64
DEFAULT_MAX_ITERATION_COUNT = 31 * WARM_UP_ITERATION_COUNT
# The Monte Carlo error of the fitted values over their posterior standard deviation. It adds its square to the MSE.
DEFAULT_TOLERANCE = 0.15
# Chains whose inclusion probabilities for one feature differ by more than this have not mixed.
MAX_DISAGREEMENT = 0.8
# Consecutive batches of each chain, whose means estimate the Monte Carlo error.
BATCH_COUNT = 4
# Draws kept for error bars, which have a relative error of 1 / √(2 count). Wide models keep fewer, to save memory.
MAX_DRAW_COUNT = 128
MIN_DRAW_COUNT = 32
MAX_DRAW_ENTRY_COUNT = 2**21


@dataclass(frozen=True)
class ChainSummary:
    """The result of a run. `supports` has the indices of the non-zero effects at each iteration.

    `disagreement` is the largest difference between two chains' inclusion probabilities for one feature.
    """

    posterior: Posterior
    inclusion_probabilities: Array
    supports: list[Array]
    monte_carlo_error: float
    disagreement: float
    iteration_count: int

    def is_converged(self, tolerance: float) -> bool:
        return self.monte_carlo_error < tolerance and self.disagreement <= MAX_DISAGREEMENT


def build_sampler(
    design: SpectralDesign | MatrixFreeDesign,
    y: Array,
    model: Model,
    rng: np.random.Generator,
    state: ChainState | None = None,
) -> Chain:
    """Return the sampler for `design` and the targets `y`. It continues from `state`, and updates it in place."""
    if isinstance(design, SpectralDesign):
        return SpectralSampler(design, y, model, rng, state)
    return MatrixFreeSampler(design, y, model, rng, state)


def run_chains(chains: Sequence[Chain], iteration_count: int) -> ChainSummary:
    """Advance each of the `chains`, which have one design and target, by `iteration_count` iterations."""
    feature_count = chains[0].design.feature_count
    total_count = len(chains) * iteration_count
    max_draw_count = np.clip(MAX_DRAW_ENTRY_COUNT // max(feature_count, 1), MIN_DRAW_COUNT, MAX_DRAW_COUNT)
    draw_interval = -(-total_count // max_draw_count)
    batch_count = min(BATCH_COUNT, iteration_count)
    mean = np.zeros(feature_count)
    probabilities = np.zeros((len(chains), feature_count))
    noise_variance = 0.0
    residual_energy = 0.0
    draws = []
    supports = []
    batch_means = []
    batch_sizes = []
    for chain, chain_probabilities in zip(chains, probabilities, strict=True):
        for iterations in np.array_split(range(iteration_count), batch_count):
            residual_sum = np.zeros(len(chain.targets))
            for iteration in iterations:
                chain.step()
                conditional_mean = chain.compute_conditional_mean()
                residual, conditional_variance = chain.compute_conditional_residual()
                mean += conditional_mean / total_count
                chain_probabilities += chain.probabilities / iteration_count
                noise_variance += chain.state.noise_variance / total_count
                residual_sum += residual
                residual_energy += (residual @ residual + conditional_variance) / total_count
                supports.append(chain.state.effects.nonzero()[0])
                if iteration % draw_interval == 0:
                    draws.append(conditional_mean + chain.draw_deviation())
            batch_means.append(residual_sum / len(iterations))
            batch_sizes.append(len(iterations))

    error = np.inf
    if batch_count == BATCH_COUNT:
        mean_residual = np.average(batch_means, 0, batch_sizes)
        error_variance = np.var(batch_means, 0, ddof=1).sum() / len(batch_means)
        # One observation's noise stands for the offset, and keeps the ratio finite if no effect is ever drawn.
        variance = noise_variance + max(float(residual_energy - mean_residual @ mean_residual), 0)
        error = (error_variance / variance) ** 0.5
    deviations = (np.array(draws) - mean) / len(draws) ** 0.5
    posterior = _build_posterior(chains[0], mean, deviations, noise_variance**0.5)
    disagreement = float(np.ptp(probabilities, 0).max(initial=0))
    return ChainSummary(posterior, probabilities.mean(0), supports, float(error), disagreement, iteration_count)


def run_until_converged(chains: Sequence[Chain], max_iteration_count: int, tolerance: float) -> ChainSummary:
    """Double the length of the run until the `chains` have converged. Earlier runs are the warm-up."""
    run_length = min(WARM_UP_ITERATION_COUNT, max_iteration_count // 3)
    for chain in chains:
        chain.warm_up(run_length - chain.iteration)
    total_count = run_length
    while True:
        remaining_count = max_iteration_count - total_count
        # The last run takes all the remaining iterations, so that it is never the shorter one.
        run_length = 2 * run_length if 0 < 6 * run_length <= remaining_count else remaining_count
        summary = run_chains(chains, run_length)
        total_count += run_length
        if summary.is_converged(tolerance) or total_count == max_iteration_count:
            return replace(summary, iteration_count=total_count)


def _build_posterior(chain: Chain, mean: Array, deviations: Array, noise_std: float) -> Posterior:
    """Append the covariates' coefficients, which are the least-squares fit of what the features leave."""
    design = chain.design
    covariate_mean = design.covariate_map @ (chain.target_coordinates - mean @ design.loadings)
    induced_deviations = -deviations @ design.loadings @ design.covariate_map.T
    own_deviations = noise_std * design.covariate_map.T[1:]
    zeros = np.zeros((len(own_deviations), len(mean)))
    deviations = np.block([[deviations, induced_deviations], [zeros, own_deviations]])
    offset_std = design.has_intercept * noise_std / design.weight_sum**0.5
    return Posterior(np.r_[mean, covariate_mean], deviations, design.centers, chain.target_mean, offset_std, noise_std)
