"""`AMPClassifier`."""

from typing import Any, Self

import numpy as np
from scipy.special import expit, log_expit, log_ndtr, log_softmax, logsumexp, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from ampkit.backend.types import Array
from ampkit.sklearn.base import LinearEstimator
from ampkit.sklearn.design import build_design
from ampkit.sklearn.features import Features, Matrix, count_observations
from ampkit.sklearn.posterior import ChainSummary, run_chain, run_until_converged
from ampkit.sklearn.sampler import ChainState, Model, build_sampler

# The variance of the Gaussian that approximates a label's likelihood at probability 1/2. It sets the priors' scale.
LOGIT_NOISE_VARIANCE = 4.0
# Updates of the Gaussian approximation before the final run, and sampler iterations in each. Well-separated classes
# need the most updates, because the logits grow by a bounded amount in each.
UPDATE_COUNT = 12
UPDATE_ITERATION_COUNT = 32
# The weight of the previous approximation in an update. It prevents oscillation and averages the Monte Carlo error.
DAMPING = 0.4
# The floor on a label's precision, which keeps its pseudo-target finite.
MIN_PRECISION = 1e-8
# The largest factor by which one update rescales the logits.
MAX_SCALE_STEP = 1.5
# The logistic distribution as a mixture of Gaussians, which can be averaged over a Gaussian logit in closed form. The
# distribution functions differ by less than 5e-5.
MIXTURE_WEIGHTS = np.array([[0.25220], [0.58523], [0.16257]])
MIXTURE_STDS = 1 / np.array([[0.90793], [0.57779], [0.36404]])


class AMPClassifier(ClassifierMixin, LinearEstimator):  # type: ignore[misc]
    """Bayesian logistic regression with a few large effects and many small ones, and nothing to tune.

    The probabilities include the uncertainty of the coefficients. More than two classes use the softmax link.

    Args:
        fit_intercept: Whether to fit a constant term.
        max_iter: The iteration limit of the final sampler run for each class.
        tol: Sampling stops when the Monte Carlo error of the fitted logits is below this fraction of their posterior
            standard deviation.
        random_state: The seed of the sampler.

    Attributes:
        classes_: The sorted labels.
        coef_: The posterior mean, shape (1, features) for two classes and (classes, features) for more.
        coef_variance_: The posterior variance of each coefficient.
        intercept_: The constant terms, shape (1,) or (classes,).
        inclusion_probability_: The probability that each feature has a large effect, shape (features,) for two
            classes and (classes, features) for more.
        credible_sets_: A list of index arrays, as for `AMPRegressor`. For more than two classes, one list for each.
        n_iter_: The largest iteration count of any class's final run.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Args:
            X: An array, data frame or SciPy sparse matrix, shape (samples, features).
            y: The labels, shape (samples,).
            sample_weight: How many observations each sample stands for, shape (samples,). Weights that average
                less than 1 are scaled up.

        Raises:
            ValueError: If an input is not finite or has the wrong shape, or `y` has fewer than two classes.
        """
        X, y, weights = self._validate_training_data(X, y, sample_weight)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has one class with a positive weight ({classes[0]}), expected at least 2 classes")
        weights = weights * max(1, count_observations(X, labels, weights) / weights.sum())
        features = Features.standardize(X, weights, self.fit_intercept)
        summaries = self._sample_posteriors(features.values, np.eye(len(classes))[:, labels], weights)
        self.classes_ = classes
        self._set_posteriors([summary.posterior.restore_units(features) for summary in summaries], squeeze=False)
        self._set_selection(summaries, features, weights, squeeze=len(classes) == 2)
        return self

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        X = self._validate_features(X)
        means, variances = np.zeros((2, len(self.classes_), X.shape[0]))
        means[-len(self.coef_) :] = (X @ self.coef_.T + self.intercept_).T
        variances[-len(self.coef_) :] = [posterior.compute_std(X) ** 2 for posterior in self._posteriors]
        logits = [_compute_log_odds(means, variances, index)[0] for index in range(len(means))]
        return np.asarray(log_softmax(log_expit(logits), axis=0).T)

    def predict_proba(self, X: Any) -> Array:
        """Return the posterior probability of each class, shape (samples, classes)."""
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def decision_function(self, X: Any) -> Array:
        """Return the log odds of `classes_[1]`, shape (samples,). For more than two classes, `predict_log_proba`."""
        values = self.predict_log_proba(X)
        return values[:, 1] - values[:, 0] if len(self.classes_) == 2 else values

    def predict(self, X: Any) -> Array:
        """Return the most probable label for each row of `X`."""
        indices = self.predict_log_proba(X).argmax(1)
        return np.asarray(self.classes_[indices])

    def _sample_posteriors(self, X: Matrix, indicators: Array, weights: Array) -> list[ChainSummary]:
        """Alternate between a Gaussian approximation of the labels' likelihood and the regression sampler.

        The approximation matches the gradient and the curvature of the log likelihood, averaged over the posterior.
        `indicators` has shape (classes, samples). With two classes, the logit of the first is fixed at 0.
        """
        limits, rng = self._get_limits(), np.random.default_rng(self._draw_seed())
        model = Model(float(weights.sum()), LOGIT_NOISE_VARIANCE)
        class_indices = range(len(indicators) == 2, len(indicators))
        means, variances, precisions, shifts = np.zeros((4, *indicators.shape))
        if self.fit_intercept:
            log_counts = np.log(indicators @ weights)
            means += (log_counts - log_counts[0])[:, None]
        states: dict[int, ChainState] = {}
        summaries = {}
        for update in range(UPDATE_COUNT + 1):
            damping = DAMPING if update else 0
            for index in class_indices:
                log_odds, slopes = _compute_log_odds(means, variances, index)
                precision = np.maximum(slopes, MIN_PRECISION)
                shift = precision * means[index] + indicators[index] - expit(log_odds)
                precisions[index] = damping * precisions[index] + (1 - damping) * precision
                shifts[index] = damping * shifts[index] + (1 - damping) * shift
                design = build_design(X, LOGIT_NOISE_VARIANCE * weights * precisions[index], self.fit_intercept)
                sampler = build_sampler(design, shifts[index] / precisions[index], model, rng, states.get(index))
                states[index] = sampler.state
                if update == UPDATE_COUNT:
                    summaries[index] = run_until_converged(sampler, *limits)
                else:
                    posterior = run_chain(sampler, UPDATE_ITERATION_COUNT).posterior
                    means[index] = X @ posterior.coefficients + posterior.intercept
                    variances[index] = posterior.compute_std(X) ** 2
            scale = _compute_logit_scale(means, variances, indicators, weights)
            means *= scale
            variances *= scale**2
        return list(summaries.values())


def _compute_logit_scale(means: Array, variances: Array, indicators: Array, weights: Array) -> float:
    """Return one Newton step for the common factor on all logits that maximises the expected log likelihood.

    The priors' scales are learned, so this direction is almost free, and the updates alone move along it slowly.
    """
    gradient, curvature = -1.0, 1.0  # The heavy-tailed hyperpriors decay as 1 / scale.
    shares = softmax(means, axis=0)
    for index, margins in enumerate(means - np.sum(shares * means, axis=0)):
        log_odds, slopes = _compute_log_odds(means, variances, index)
        gradient += weights @ ((indicators[index] - expit(log_odds)) * margins - slopes * variances[index])
        curvature += weights @ (shares[index] * margins**2 + slopes * variances[index])
    return float(np.clip(1 + gradient / curvature, 1 / MAX_SCALE_STEP, MAX_SCALE_STEP))


def _compute_log_odds(means: Array, variances: Array, index: int) -> tuple[Array, Array]:
    """Return the log odds of class `index` averaged over Gaussian logits, and its probability's derivative by its mean.

    `means` and `variances` have shape (classes, samples).
    """
    other_means, other_variances = np.delete(means, index, 0), np.delete(variances, index, 0)
    variance = variances[index] + np.sum(softmax(other_means, axis=0) ** 2 * other_variances, axis=0)
    stds = np.sqrt(MIXTURE_STDS**2 + variance)
    z_scores = (means[index] - logsumexp(other_means, axis=0)) / stds
    positive, negative = (logsumexp(log_ndtr(sign * z_scores), 0, MIXTURE_WEIGHTS) for sign in (1, -1))
    return positive - negative, np.sum(MIXTURE_WEIGHTS * np.exp(-(z_scores**2) / 2) / stds, 0) / (2 * np.pi) ** 0.5
