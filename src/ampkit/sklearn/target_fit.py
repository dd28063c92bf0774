"""The default model's fit of one regression target."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ampkit.backend.types import Array
from ampkit.sklearn.chains import (
    WARM_UP_ITERATION_COUNT,
    ChainSummary,
    build_sampler,
    run_chains,
    run_until_converged,
)
from ampkit.sklearn.design import MatrixFreeDesign, SpectralDesign
from ampkit.sklearn.features import Features
from ampkit.sklearn.noise import NoiseFit, fit_noise
from ampkit.sklearn.replicates import Observations
from ampkit.sklearn.sampler import Model

# Updates of the rows' precisions. Each divides the influence of an outlier by about the number of rows.
MAX_UPDATE_COUNT = 8
# The precisions have converged when no row's changes by more than this factor.
MAX_PRECISION_RATIO = 1.7


@dataclass(frozen=True)
class TargetFit:
    """`misfit` is the mean squared residual of the rows that are not outliers, over the noise variance."""

    summary: ChainSummary
    is_outlier: Array
    misfit: float


def fit_target(
    features: Features,
    y: Array,
    observations: Observations,
    model: Model,
    get_design: Callable[[Array], SpectralDesign | MatrixFreeDesign],
    limits: tuple[int, float],
    rng: np.random.Generator,
) -> TargetFit:
    """Sample the posterior for the standardised targets `y`, with two independent chains.

    The first chain's warm-up shows whether the noise has heavy tails. If so, the rows are reweighted and it restarts.
    `get_design` returns the design for given row weights, and `limits` has `max_iter` and `tol`.
    """
    pilot_length = max(min(WARM_UP_ITERATION_COUNT, limits[0] // 3) // 2, 1)
    precisions = np.ones(len(y))

    def fit_residuals(summary: ChainSummary) -> tuple[Array, NoiseFit | None]:
        means, variances = summary.posterior.compute_training_moments(features)
        noise = fit_noise(y, means, variances, observations, model.resolution, features.has_intercept)
        return y - means, noise

    for update in range(MAX_UPDATE_COUNT + 1):
        design = get_design(observations.weights * precisions)
        chain = build_sampler(design, y, model, rng)
        chain.warm_up(pilot_length)
        residuals, noise = fit_residuals(run_chains([chain], pilot_length))
        if noise is None or update == MAX_UPDATE_COUNT:
            break
        if np.abs(np.log(noise.precisions / precisions)).max() < np.log(MAX_PRECISION_RATIO):
            break
        precisions = noise.precisions
    summary = run_until_converged([chain, build_sampler(design, y, model, rng)], *limits)

    is_outlier = np.zeros(len(y), bool)
    if update:
        residuals, final_noise = fit_residuals(summary)
        noise = final_noise or noise
    else:
        residuals = y - features.multiply(summary.posterior.coefficients) - summary.posterior.intercept
    if update and noise is not None:
        is_outlier = noise.is_outlier
        posterior = noise.correct_posterior(summary.posterior, model.observation_count, features.has_intercept)
        summary = replace(summary, posterior=posterior)
    mean_square = np.average(residuals**2, weights=observations.weights * ~is_outlier)
    return TargetFit(summary, is_outlier, mean_square / summary.posterior.noise_std**2)
