"""`AMPClassifier`."""

from copy import deepcopy
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from ampkit.backend.types import Array
from ampkit.sklearn.base import LinearEstimator, drop_unweighted_rows
from ampkit.sklearn.chains import ChainSummary, build_sampler, run_chains, run_until_converged
from ampkit.sklearn.design import build_design
from ampkit.sklearn.features import Features
from ampkit.sklearn.posterior import Posterior
from ampkit.sklearn.replicates import ReplicateFinder, count_observations, label_identical_rows
from ampkit.sklearn.sampler import ChainState, Model
from ampkit.sklearn.softmax import average_softmax, compute_logit_scale, fit_exponent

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
# The logit of a class without samples. Its probability underflows to 0.
MIN_LOGIT = -1e6
# The largest distance of a pseudo-target from its logit. The likelihood of a wrongly predicted label has no curvature,
# so Newton's step for it is unbounded. The bound does not change the gradient, and so neither the fixed point.
MAX_LOGIT_STEP = 4.0


class AMPClassifier(ClassifierMixin, LinearEstimator):  # type: ignore[misc]
    """Bayesian logistic regression with a few large effects and many small ones, and nothing to tune.

    The probabilities include the uncertainty of the coefficients. More than two classes use the softmax link.

    Args:
        fit_intercept: Whether to fit a constant term.
        covariates: The columns whose coefficients are not shrunk: indices, names or a mask.
        missing_values: The value that marks a missing feature, in addition to NaN.
        max_iter: The iteration limit of each of the two final chains for each class.
        tol: Sampling stops when the Monte Carlo error of the fitted logits is below this fraction of their posterior
            standard deviation.
        random_state: The seed of the sampler.

    Attributes:
        classes_: The sorted labels. One whose samples all have zero weight gets probability 0.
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
        covariates: Any = None,
        missing_values: float = np.nan,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.covariates = covariates
        self.missing_values = missing_values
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
            ValueError: If an input is infinite or has the wrong shape, or `y` has fewer than two classes.
        """
        X, y, weights = self._validate_training_data(X, y, sample_weight)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        X, labels, weights = drop_unweighted_rows(X, labels, weights)
        observed = np.unique(labels)
        if len(observed) < 2:
            label = classes[observed[0]]
            raise ValueError(f"y has one class with a positive weight ({label}), expected at least 2 classes")
        patterns = label_identical_rows(X)
        observation_count = count_observations(patterns, labels, weights).sum()
        weights = weights * max(1, observation_count / weights.sum())
        features = self._standardize_features(X, weights)
        weights = ReplicateFinder(features, weights, patterns).weigh_labels(labels)
        indicators = (labels == observed[:, None]).astype(float)
        fitted = self._sample_posteriors(features, indicators, weights)
        self._exponent = 1.0
        if len(observed) > 2:
            moments = [summary.posterior.compute_training_moments(features) for summary in fitted]
            means, variances = np.stack(moments, 1)
            self._exponent = fit_exponent(means, variances, indicators, weights)
        summaries_by_class = dict(zip(observed[-len(fitted) :], fitted, strict=True))
        summaries = [
            summaries_by_class.get(index) or _build_constant_summary(features, 0 if index in observed else MIN_LOGIT)
            for index in range(len(classes) == 2, len(classes))
        ]
        self.classes_ = classes
        self._set_posteriors([summary.posterior.restore_units(features) for summary in summaries], squeeze=False)
        self._set_selection(summaries, features, weights, squeeze=len(classes) == 2)
        return self

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`."""
        moments = self._compute_moments(X, with_std=True)
        means, stds = np.pad(moments, ((0, 0), (int(len(self.classes_) == 2), 0), (0, 0)))
        log_probabilities = average_softmax(means, stds**2)[0]
        return np.asarray(log_softmax(self._exponent * log_probabilities, axis=0).T)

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

    def _sample_posteriors(self, features: Features, indicators: Array, weights: Array) -> list[ChainSummary]:
        """Alternate between a Gaussian approximation of the labels' likelihood and the regression sampler.

        The approximation matches the gradient and the curvature of the log likelihood, averaged over the posterior.
        `indicators` has shape (classes, samples). With two classes, the logit of the first is fixed at 0.
        """
        limits = self._get_limits()
        rng = np.random.default_rng(self._draw_seed())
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
                log_probabilities, slopes = average_softmax(means, variances)
                gradient = indicators[index] - np.exp(log_probabilities[index])
                precision = np.maximum(slopes[index], np.abs(gradient) / MAX_LOGIT_STEP) + MIN_PRECISION
                shift = precision * means[index] + gradient
                precisions[index] = damping * precisions[index] + (1 - damping) * precision
                shifts[index] = damping * shifts[index] + (1 - damping) * shift
                row_weights = LOGIT_NOISE_VARIANCE * weights * precisions[index]
                design = build_design(features.values, row_weights, self.fit_intercept, features.covariates)
                targets = shifts[index] / precisions[index]
                chain = build_sampler(design, targets, model, rng, states.get(index))
                states[index] = chain.state
                if update == UPDATE_COUNT:
                    second_chain = build_sampler(design, targets, model, rng, deepcopy(chain.state))
                    summaries[index] = run_until_converged([chain, second_chain], *limits)
                else:
                    posterior = run_chains([chain], UPDATE_ITERATION_COUNT).posterior
                    means[index], variances[index] = posterior.compute_training_moments(features)
            scale = compute_logit_scale(means, variances, indicators, weights)
            means *= scale
            variances *= scale**2
        return list(summaries.values())


def _build_constant_summary(features: Features, logit: float) -> ChainSummary:
    """Return the summary of a class whose logit is fixed."""
    zeros = np.zeros(len(features.indices))
    posterior = Posterior(zeros, zeros[None], zeros, logit, 0.0, 1.0)
    return ChainSummary(posterior, np.zeros(features.values.shape[1]), [np.empty(0, int)], 0.0, 0.0, 0)
