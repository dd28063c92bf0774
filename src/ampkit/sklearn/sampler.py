"""The model that the Gibbs samplers share: a linear one with a few large effects and many small ones.

    targets = A (effects + background) + noise,    noise ~ N(0, σ²)
    background ~ N(0, σ² C), with C from `BackgroundPrior`
    each non-zero effect ~ N(0, σ² slab_variance)

The columns of A are standardised. docs/regression.md gives the hyperpriors and the reasons for them.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ampkit.backend.types import Array
from ampkit.sklearn.design import Design
from ampkit.sklearn.kernels import draw_destination

# The scale of the noise prior, relative to the variance of the targets. It keeps σ² above rounding error.
MIN_NOISE_VARIANCE = 1e-14
# Effects redrawn jointly in one iteration. More mix faster among collinear features, at a quadratic cost.
MAX_BLOCK_SIZE = 48
# With probability 1/2 the model is purely sparse: the background then fits about this many degrees of freedom. A
# smaller value lengthens the chain's jump between the two cases.
NEGLIGIBLE_DEGREES_OF_FREEDOM = 0.2


@dataclass(frozen=True)
class Model:
    """The fixed settings.

    `noise_variance` is None if it is learned. Its prior then has the weight of one residual of size `resolution`.
    """

    observation_count: float
    noise_variance: float | None = None
    positive: bool = False
    resolution: float = 0.0


class BackgroundPrior(NamedTuple):
    """Along a principal component with eigenvalue e, the targets' variance is proportional to
    (e / (1 + e / cutoff))^(1 + `exponent`). `variance` is about that of a coefficient along the median component.

    The eigenvalues are relative to their median, and `knee`, from 0 to 1, positions the cutoff on a logarithmic scale.
    The cutoff lets a few components dominate the features, such as a baseline in spectra, without dominating the
    targets. `exponent` = 0 with no cutoff is ridge regression.
    """

    variance: float
    exponent: float = 0.0
    knee: float = 0.25


@dataclass
class ChainState:
    """The variables that a chain keeps when its design or targets change. `background` is 0 if it is integrated out."""

    effects: Array
    background: Array
    background_prior: BackgroundPrior
    slab_variance: float
    noise_variance: float


class Sampler[DesignType: Design](ABC):
    """One Markov chain. Subclasses differ in how they treat the background."""

    residual: Array
    # The inverse covariance of `residual`, which is diagonal, and each column's squared norm under it.
    row_precisions: Array | float = 1.0
    precisions: Array

    def __init__(
        self, design: DesignType, y: Array, model: Model, rng: np.random.Generator, state: ChainState | None
    ) -> None:
        self.design = design
        self.model = model
        self.rng = rng
        self.iteration = 0
        self.targets, self.target_mean, self.target_coordinates = design.center_targets(y)
        feature_count = design.feature_count
        self.degrees_of_freedom = max(model.observation_count - design.fixed_count, 1)
        self.is_tall = feature_count < self.degrees_of_freedom
        # The squared z-score that the largest of `feature_count` null effects reaches by chance.
        self.detection_threshold = 2 * math.log(feature_count + 2) + 2
        # P(k effects) ∝ 1 / ((k + 1)(k + 2)), as the odds of one more effect given k others.
        counts = np.arange(feature_count)
        self.prior_odds = (counts + 1) ** 2 / ((counts + 3) * (feature_count - counts))
        if not self.is_tall:
            # As many effects as observations would interpolate any targets, and the chain could not leave that state.
            self.prior_odds *= np.maximum(1 - counts / self.degrees_of_freedom, 0)
        # The prior on σ is flat, which costs its posterior one degree of freedom.
        self.noise_degrees_of_freedom = max(self.degrees_of_freedom - 1, 1)
        min_noise_variance = max(MIN_NOISE_VARIANCE, (100 * float(np.finfo(design.dtype).eps)) ** 2)
        self.prior_energy = min_noise_variance * self.noise_degrees_of_freedom + model.resolution**2
        self.probabilities = np.zeros(feature_count)
        # A tall design resolves each coefficient, so one above this variance is an effect and not background.
        self.max_background_variance = math.inf
        self.state = state or ChainState(
            effects=np.zeros(feature_count),
            background=np.zeros(feature_count),
            background_prior=BackgroundPrior(1 / feature_count if feature_count and not model.positive else 0.0),
            slab_variance=self.detection_threshold / model.observation_count,
            noise_variance=model.noise_variance or 0.5,
        )

    def warm_up(self, iteration_count: int) -> None:
        """Advance the chain by `iteration_count` iterations, which need not be draws from the posterior."""
        for _ in range(iteration_count):
            self.step()

    @abstractmethod
    def step(self) -> None:
        """Advance the chain by one iteration."""

    @abstractmethod
    def compute_conditional_mean(self) -> Array:
        """Return the mean of the coefficients given the state of the chain."""

    @abstractmethod
    def draw_deviation(self) -> Array | float:
        """Draw the coefficients minus that mean."""

    @abstractmethod
    def compute_conditional_residual(self) -> tuple[Array, float]:
        """Return the residual of that mean, and the summed variance of the fitted values about it."""

    @abstractmethod
    def _get_column(self, index: int) -> Array:
        """Return one column of the design."""

    def _relocate_effect(self) -> None:
        """Redraw the feature and the sign of one effect, given its magnitude, for one product with the design.

        Single-site updates cannot move an effect between strongly correlated features. This update can.
        """
        effects = self.state.effects
        active = effects.nonzero()[0]
        if not len(active):
            return
        # Larger effects are selected more often. That is valid because the update keeps the magnitudes.
        cumulative = np.abs(effects[active]).cumsum()
        source = active[cumulative.searchsorted(self.rng.random() * cumulative[-1])]
        self.residual += effects[source] * self._get_column(source)
        magnitude = abs(effects[source])
        effects[source] = 0
        noise_std = self.state.noise_variance**0.5
        scores = self.design.correlate(self.residual * (self.row_precisions / noise_std))
        destination, sign = draw_destination(
            scores, self.precisions, effects, magnitude / noise_std, self.model.positive, self.rng.random()
        )
        effects[destination] = sign * magnitude
        self.residual -= effects[destination] * self._get_column(destination)

    def _select_block(self) -> Array:
        active = self.state.effects.nonzero()[0]
        return active if len(active) <= MAX_BLOCK_SIZE else self.rng.choice(active, MAX_BLOCK_SIZE, replace=False)

    def _draw_block(self, indices: Array, factor: Array, mean: Array) -> None:
        """Redraw the effects `indices`. Under `positive`, rejecting negative draws is a valid Metropolis step."""
        if len(indices):
            deviation = lapack.dtrtrs(factor.T, self.rng.standard_normal(len(mean)))[0]
            draw = mean + self.state.noise_variance**0.5 * deviation
            if not self.model.positive or draw.min() > 0:
                self.state.effects[indices] = draw

    def _compute_log_prior(self, variance_ratio: float) -> float:
        """Return the log prior density of the logarithm of the background's variance over the noise variance."""
        # The background is negligible, or its share of the variance that the effects leave is Beta(1, 1/2).
        scaled_ratio = variance_ratio * self.model.observation_count / NEGLIGIBLE_DEGREES_OF_FREEDOM
        negligible_density = scaled_ratio / (1 + scaled_ratio) ** 2
        beta_density = variance_ratio / (1 + variance_ratio) ** 1.5 / 2
        return math.log(negligible_density + beta_density)

    def _draw_noise_variance(self, energy: float, effect_count: int) -> float:
        """Draw σ², given the quadratic form `energy` of the data and of `effect_count` effects."""
        if self.model.noise_variance:
            return self.model.noise_variance
        return (energy + self.prior_energy) / self.rng.chisquare(self.noise_degrees_of_freedom + effect_count)

    def _update_slab_variance(self) -> None:
        """Redraw it under an inverse-gamma prior: each effect is Cauchy, with the detection threshold as its scale."""
        state = self.state
        energy = self.detection_threshold / self.model.observation_count
        energy += float(state.effects @ state.effects) / state.noise_variance
        state.slab_variance = energy / self.rng.chisquare(1 + np.count_nonzero(state.effects))
