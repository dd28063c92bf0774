"""The softmax likelihood, averaged over independent Gaussian logits. Arrays have shape (classes, samples)."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_ndtr, log_softmax, softmax

from ampkit.backend.types import Array

# The logistic distribution as a mixture of Gaussians, which can be averaged over a Gaussian logit in closed form. The
# distribution functions differ by less than 5e-5.
MIXTURE_WEIGHTS = np.array([0.25220, 0.58523, 0.16257])[:, None, None]
MIXTURE_STDS = 1 / np.array([0.90793, 0.57779, 0.36404])[:, None, None]
# The largest factor by which one update rescales the logits.
MAX_SCALE_STEP = 1.5


def average_softmax(means: Array, variances: Array) -> tuple[Array, Array]:
    """Return each class's log probability, and its probability's derivative by its mean logit."""
    other_means, other_variances = _combine_other_classes(means, variances)
    stds = np.sqrt(MIXTURE_STDS**2 + variances + other_variances)
    z_scores = (means - other_means) / stds
    log_probabilities = np.logaddexp.reduce(log_ndtr(z_scores) + np.log(MIXTURE_WEIGHTS))
    slopes = np.sum(MIXTURE_WEIGHTS * np.exp(-(z_scores**2) / 2) / stds, 0) / (2 * np.pi) ** 0.5
    # Unless the probabilities sum to 1, the gradients push all logits one way, which no label resists.
    return log_softmax(log_probabilities, 0), slopes


def compute_logit_scale(means: Array, variances: Array, indicators: Array, weights: Array) -> float:
    """Return one Newton step for the common factor on all logits that maximises the expected log likelihood.

    The priors' scales are learned, so this direction is almost free, and the updates alone move along it slowly.
    """
    log_probabilities, slopes = average_softmax(means, variances)
    shares = softmax(means, 0)
    margins = means - np.sum(shares * means, 0)
    gradients = (indicators - np.exp(log_probabilities)) * margins - slopes * variances
    curvatures = shares * margins**2 + slopes * variances
    # The heavy-tailed hyperpriors decay as 1 / scale.
    step = (gradients.sum(0) @ weights - 1) / (curvatures.sum(0) @ weights + 1)
    return float(np.clip(1 + step, 1 / MAX_SCALE_STEP, MAX_SCALE_STEP))


def fit_exponent(means: Array, variances: Array, indicators: Array, weights: Array) -> float:
    """Return the power of the probabilities that best predicts each label from the other samples.

    Each class has its own posterior, so their average softmax is too flat where many classes are well separated.
    """
    log_probabilities, slopes = average_softmax(means, variances)
    # One Newton step removes a label from the posterior. Monte Carlo error can put its leverage above 1.
    cavity_variances = variances / np.maximum(1 - slopes * variances, 0.1)
    cavity_means = means - cavity_variances * (indicators - np.exp(log_probabilities))
    held_out = average_softmax(cavity_means, cavity_variances)[0]
    # By Laplace's rule of succession, one label in all goes to the other classes, whatever the data show.
    error_rate = 1 / (weights.sum() + 2)
    runner_up = softmax(np.where(indicators, -np.inf, held_out), 0)
    targets = (1 - error_rate) * indicators + error_rate * runner_up

    def compute_loss(exponent: float) -> float:
        return -np.sum(targets * log_softmax(exponent * held_out, 0), 0) @ weights

    return float(minimize_scalar(compute_loss, bounds=(1, 4), options={"xatol": 1e-3}).x)


def _combine_other_classes(means: Array, variances: Array) -> tuple[Array, Array]:
    """Return the log sum of the other classes' exponentials, and its variance to first order."""
    log_sums = _accumulate_others(means)
    log_variances = np.log(np.maximum(variances, np.finfo(float).tiny))
    return log_sums, np.exp(_accumulate_others(2 * means + log_variances) - 2 * log_sums)


def _accumulate_others(logarithms: Array) -> Array:
    """Return the log sum of the exponentials of all rows but each one, without a subtraction."""
    padded = np.pad(logarithms, ((1, 1), (0, 0)), constant_values=-np.inf)
    before = np.logaddexp.accumulate(padded)[:-2]
    after = np.logaddexp.accumulate(padded[::-1])[::-1][2:]
    return np.logaddexp(before, after)
