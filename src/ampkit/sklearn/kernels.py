"""The compiled inner loops of the samplers. Variances are relative to the noise variance."""

import math

import numpy as np

from ampkit.backend.jit import exp, formula, reduction_kernel
from ampkit.backend.types import Array


@formula
def compute_inclusion_probability(
    score: float, precision: float, background_variance: float, slab_variance: float, prior_odds: float, positive: bool
) -> float:
    """Return P(effect ≠ 0) for one coefficient b with log likelihood `score b - precision b² / 2`."""
    null_ratio = 1 + background_variance * precision
    slab_ratio = null_ratio + slab_variance * precision
    z_score = score * math.sqrt(slab_variance / (null_ratio * slab_ratio))
    prior_odds *= math.sqrt(null_ratio / slab_ratio)
    if positive:
        z_score = max(z_score, -30.0)  # erfc underflows below this.
        prior_odds *= math.erfc(-z_score / math.sqrt(2))
    return prior_odds / (prior_odds + math.exp(-z_score * z_score / 2))


@formula
def draw_coefficient(
    score: float, precision: float, prior_variance: float, positive: bool, rng: np.random.Generator
) -> float:
    """Draw b under a centred Gaussian prior, or a half-Gaussian one if `positive`."""
    std = math.sqrt(prior_variance / (1 + prior_variance * precision))
    bound = -score * std
    while True:
        if positive and bound > 0:
            # Rejection from an exponential proposal stays efficient far in the tail.
            rate = (bound + math.sqrt(bound * bound + 4)) / 2
            excess = -math.log1p(-rng.random()) / rate
            if rng.random() < math.exp(-((bound + excess - rate) ** 2) / 2):
                return std * excess
        else:
            excess = rng.standard_normal() - bound
            if excess > 0 or not positive:
                return std * excess


@reduction_kernel
def sweep_spectral(
    columns: Array,
    row_precisions: Array,
    residual: Array,
    effects: Array,
    probabilities: Array,
    precisions: Array,
    prior_odds: Array,
    slab_variance: float,
    noise_std: float,
    positive: bool,
    rng: np.random.Generator,
) -> None:
    """Redraw each effect given the others. Updates `residual` and `effects`; fills `probabilities` and `precisions`."""
    effect_count = 0
    for effect in effects:
        effect_count += effect != 0
    for index in range(len(effects)):
        correlation = precision = 0.0
        for row in range(len(residual)):
            weighted = columns[index, row] * row_precisions[row]
            correlation += weighted * residual[row]
            precision += weighted * columns[index, row]
        previous, effect = effects[index], 0.0
        effect_count -= previous != 0
        score = (correlation + precision * previous) / noise_std
        probability = compute_inclusion_probability(
            score, precision, 0.0, slab_variance, prior_odds[effect_count], positive
        )
        if rng.random() < probability:
            effect = noise_std * draw_coefficient(score, precision, slab_variance, positive, rng)
        effect_count += effect != 0
        effects[index], probabilities[index], precisions[index] = effect, probability, precision
        if effect != previous:
            for row in range(len(residual)):
                residual[row] -= (effect - previous) * columns[index, row]


@reduction_kernel
def draw_destination(
    scores: Array, precisions: Array, effects: Array, magnitude: float, positive: bool, quantile: float
) -> tuple[int, int]:
    """Return the feature and the sign of an effect of given `magnitude`, among the features without an effect.

    The log likelihood of coefficient b is `scores b - precisions b² / 2`.
    """
    max_logit = -math.inf
    for index in range(len(scores)):
        gain = magnitude * (scores[index] if positive else abs(scores[index]))
        if effects[index] == 0:
            max_logit = max(max_logit, gain - precisions[index] * magnitude**2 / 2)
    weights, total = np.zeros(2 * len(scores)), 0.0
    for index in range(len(scores)):
        if effects[index] == 0:
            for side in range(1 if positive else 2):
                logit = magnitude * ((1 - 2 * side) * scores[index] - precisions[index] * magnitude / 2) - max_logit
                if logit > -30:  # Skips most of the exponentials.
                    weights[2 * index + side] = math.exp(logit)
                    total += weights[2 * index + side]
    choice, remainder = 0, quantile * total
    for index in range(len(weights)):
        if weights[index] > 0 and remainder >= 0:
            choice, remainder = index, remainder - weights[index]
    return choice // 2, 1 - 2 * (choice % 2)


@reduction_kernel
def solve_block(factor: Array, mean: Array, slab_variance: float) -> float:
    """Solve a ridge regression in place, and return the log determinant of its posterior precision.

    `factor` is the Gram matrix on entry, and its lower triangle the Cholesky factor on return. `mean` has the
    correlations on entry, and the posterior mean on return.
    """
    log_determinant = 0.0
    for row in range(len(mean)):
        # The second term keeps identical columns positive definite when there is no noise.
        jitter = 1 / slab_variance + 1e-14 * factor[row, row]
        for column in range(row + 1):
            value = factor[row, column]
            for inner in range(column):
                value -= factor[row, inner] * factor[column, inner]
            if column < row:
                factor[row, column] = value / factor[column, column]
                mean[row] -= factor[row, column] * mean[column]
            else:
                factor[row, row] = math.sqrt(max(value, 0.0) + jitter)
        mean[row] /= factor[row, row]
        log_determinant += 2 * math.log(factor[row, row])
    for row in range(len(mean) - 1, -1, -1):
        mean[row] /= factor[row, row]
        for column in range(row):
            mean[column] -= factor[row, column] * mean[row]
    return log_determinant


@reduction_kernel
def integrate_block(
    columns: Array, residual: Array, signal_variances: Array, slab_variance: float, factor: Array, mean: Array
) -> tuple[float, float, float]:
    """Integrate out the effects on `columns`, where each row of `residual` has variance 1 + `signal_variances`.

    Fills `factor` and `mean` as `solve_block` does. Returns the log determinant and the quadratic form of the marginal
    density of `residual`, and the sum of `signal_variances`.
    """
    block_size, row_count = columns.shape
    precisions, errors = np.empty(row_count), np.empty(row_count)
    log_determinant = energy = signal_sum = 0.0
    for row in range(row_count):
        precisions[row], errors[row] = 1 / (1 + signal_variances[row]), residual[row]
        log_determinant -= math.log(precisions[row])
        signal_sum += signal_variances[row]
    for first in range(block_size):
        correlation = 0.0
        for row in range(row_count):
            correlation += columns[first, row] * precisions[row] * residual[row]
        mean[first] = correlation
        for second in range(first + 1):
            product = 0.0
            for row in range(row_count):
                product += columns[first, row] * precisions[row] * columns[second, row]
            factor[first, second] = product
    log_determinant += solve_block(factor, mean, slab_variance)
    # Summing squared errors, not subtracting the explained energy, stays accurate without noise.
    for index in range(block_size):
        energy += mean[index] ** 2 / slab_variance
        for row in range(row_count):
            errors[row] -= mean[index] * columns[index, row]
    for row in range(row_count):
        energy += precisions[row] * errors[row] ** 2
    return log_determinant, energy, signal_sum


@reduction_kernel
def draw_exchange(
    block: Array,
    gram_rows: Array,
    scores: Array,
    precisions: Array,
    effects: Array,
    slab_variance: float,
    empty_weight: float,
    quantile: float,
) -> int:
    """Return the feature that joins `block`, or -1 for none, with the sizes of all these effects integrated out.

    `gram_rows` has the inner products of the block's columns with all columns. A feature's weight is its Bayes
    factor, and that of none is `empty_weight`. Features with non-zero `effects` are excluded.
    """
    block_size, feature_count = gram_rows.shape
    factor = np.empty((block_size, block_size))
    mean = np.empty(block_size)
    for row in range(block_size):
        mean[row] = scores[block[row]]
        for column in range(block_size):
            factor[row, column] = gram_rows[row, block[column]]
    solve_block(factor, mean, slab_variance)
    # Schur complements: the score and the precision of each feature, after the block has explained what it can.
    whitened = gram_rows.copy()
    remaining_scores = scores.copy()
    remaining_precisions = precisions.copy()
    for row in range(block_size):
        for column in range(row):
            entry = factor[row, column]
            for index in range(feature_count):
                whitened[row, index] -= entry * whitened[column, index]
        inverse_diagonal = 1 / factor[row, row]
        for index in range(feature_count):
            whitened[row, index] *= inverse_diagonal
            remaining_precisions[index] -= whitened[row, index] ** 2
            remaining_scores[index] -= mean[row] * gram_rows[row, index]
    ratios = np.empty(feature_count)
    logits = np.empty(feature_count)
    for index in range(feature_count):
        ratios[index] = 1 + slab_variance * (max(remaining_precisions[index], 0.0) + 1e-14 * precisions[index])
        logit = slab_variance * remaining_scores[index] ** 2 / (2 * ratios[index])
        logits[index] = logit if effects[index] == 0 else -math.inf
    for index in block:
        logits[index] = -math.inf
    max_logit = 0.0
    for logit in logits:
        max_logit = max(max_logit, logit)
    weights = np.empty(feature_count)
    total = empty_weight * math.exp(-max_logit)
    for index in range(feature_count):
        weights[index] = exp(logits[index] - max_logit) / math.sqrt(ratios[index])
        total += weights[index]
    remainder = quantile * total
    for index in range(feature_count):
        remainder -= weights[index]
        if remainder < 0:
            return index
    return -1
