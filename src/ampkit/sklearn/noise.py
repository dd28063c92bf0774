"""Student's t noise, as weights on the rows of a Gaussian model."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betaln

from ampkit.backend.types import Array
from ampkit.sklearn.posterior import Posterior
from ampkit.sklearn.replicates import Observations

DEGREES_OF_FREEDOM = (2.0, 3.0, 5.0, 10.0)
# The log likelihood ratio at which heavy tails replace Gaussian noise, for which the sampler is exact.
MIN_LOG_LIKELIHOOD_RATIO = 4.0
# A residual this many times the root mean square of all smaller ones is an outlier, and not the noise's tail.
OUTLIER_THRESHOLD = 6.0


@dataclass(frozen=True)
class NoiseFit:
    """The distribution of a fit's residuals.

    `precisions` has each row's expected precision, with an average of 1. `mean` and `variance` exclude the outliers.
    """

    degrees_of_freedom: float
    precisions: Array
    is_outlier: Array
    mean: float
    variance: float

    def correct_posterior(self, posterior: Posterior, observation_count: float, has_intercept: bool) -> Posterior:
        """Convert the `posterior` of the Gaussian model with `precisions` as its weights to that of this noise."""
        # Fixed weights overstate the Fisher information of Student's t by this factor.
        inflation = (self.degrees_of_freedom + 3) / (self.degrees_of_freedom + 1)
        noise_std = max(posterior.noise_std, self.variance**0.5)
        return replace(
            posterior,
            deviations=posterior.deviations * inflation**0.5,
            offset=posterior.offset + has_intercept * self.mean,  # The mean of skewed noise is not its mode.
            offset_std=has_intercept * noise_std / observation_count**0.5,
            noise_std=noise_std,
        )


def estimate_resolution(y: Array, counts: Array) -> float:
    """Return the typical step between the values of a discrete target. It is 0 if no two targets are equal.

    Features can match a few values exactly by chance, but that is no evidence that the next error is below one step.
    """
    values, levels = np.unique(y, return_inverse=True)
    level_counts = np.bincount(levels, counts)
    if len(values) == 1:
        return 0.0
    mode = level_counts.round(6).argmax()
    tie_probability = max(level_counts[mode] - 1, 0) / counts.sum()
    distances = np.abs(np.delete(values, mode) - values[mode])
    median = _compute_median(distances, np.delete(level_counts, mode))
    return float(min(2 * tie_probability, 1) * median)


def fit_noise(
    y: Array, means: Array, variances: Array, observations: Observations, resolution: float, has_intercept: bool
) -> NoiseFit | None:
    """Fit Student's t to the residuals of `y` about the posterior `means`. Return None if the noise is Gaussian."""
    weights, counts = observations
    shares = counts / counts.sum()
    row_precisions = weights / counts
    residuals = y - means
    squared_errors = (residuals**2 + variances) * row_precisions
    # An error of one step is never in the tail, or the rarer value of a two-valued target would be.
    floor = resolution**2 + np.finfo(float).eps ** 2
    # Outliers on one side shift the intercept, and with it every residual.
    median = has_intercept * _compute_median(residuals, counts)
    energies = ((residuals - median) ** 2 + variances) * row_precisions + floor
    # Noise that grows with the prediction is not heavy-tailed. Discounting it would flatten the fit to a skewed target.
    trend = _fit_trend(energies, means, shares)
    energies /= trend
    gaussian_variance = min(shares @ energies, shares @ ((squared_errors + floor) / trend))
    gaussian_log_likelihood = -(np.log(2 * np.pi * gaussian_variance) + 1) / 2
    fits = [(*_fit_student(energies, shares, degrees), degrees) for degrees in DEGREES_OF_FREEDOM]
    log_likelihood, squared_scale, degrees_of_freedom = max(fits)
    if counts.sum() * (log_likelihood - gaussian_log_likelihood) < MIN_LOG_LIKELIHOOD_RATIO:
        return None
    precisions = 1 / (degrees_of_freedom + energies / squared_scale)
    is_outlier = _find_outliers(energies, shares)
    mean = np.average(residuals, weights=weights * ~is_outlier)
    variance = np.average(squared_errors, weights=counts * ~is_outlier)
    return NoiseFit(
        degrees_of_freedom, precisions / np.average(precisions, weights=weights), is_outlier, mean, variance
    )


def _compute_median(values: Array, counts: Array) -> float:
    # Counts that sum to exactly one half are common, and rounding must not decide on which side the median is.
    return float(np.quantile(values, 0.5 - 1e-9, weights=counts, method="inverted_cdf"))


def _fit_trend(energies: Array, means: Array, shares: Array) -> Array:
    """Return the factor by which the squared errors vary with the `means`, as an exponential in their quantile."""
    levels = np.unique(means.round(9), return_inverse=True)[1]
    level_shares = np.bincount(levels, shares)
    quantiles = (level_shares.cumsum() - level_shares / 2)[levels] - 0.5
    # The quantiles have a variance of 1/12, or less with ties, which shrinks the slope.
    slope = 12 * shares @ (quantiles * np.log(energies))
    return np.exp(slope * quantiles)


def _fit_student(energies: Array, shares: Array, degrees_of_freedom: float) -> tuple[float, float]:
    """Return the maximum over the scale of the mean log likelihood of squared errors, and that squared scale."""

    def compute_loss(log_variance: float) -> float:
        ratios = energies / (degrees_of_freedom * np.exp(log_variance))
        return (log_variance + (degrees_of_freedom + 1) * (shares @ np.log1p(ratios))) / 2

    upper_bound = np.log(shares @ energies)
    optimum = minimize_scalar(compute_loss, bounds=(upper_bound - 40, upper_bound), options={"xatol": 1e-2})
    log_normalizer = betaln(degrees_of_freedom / 2, 1 / 2) + np.log(degrees_of_freedom) / 2
    return -optimum.fun - log_normalizer, np.exp(optimum.x)


def _find_outliers(energies: Array, shares: Array) -> Array:
    order = np.argsort(energies)
    cumulative_shares = shares[order].cumsum()
    mean_energies = (shares * energies)[order].cumsum() / cumulative_shares
    is_gap = (energies[order[1:]] > OUTLIER_THRESHOLD**2 * mean_energies[:-1]) & (cumulative_shares[:-1] > 0.5)
    return energies >= energies[order[1:]][is_gap].min(initial=np.inf)
