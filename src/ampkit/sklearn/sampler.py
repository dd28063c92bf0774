"""Gibbs samplers for a linear model with a few large effects and many small ones.

    targets = A (effects + background) + noise,    noise ~ N(0, σ²)
    background ~ N(0, σ² C), with C from `BackgroundPrior`
    each non-zero effect ~ N(0, σ² slab_variance)

The columns of A are standardised. docs/regression.md gives the hyperpriors and the reasons for them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack
from scipy.sparse.linalg import lsqr

from ampkit.backend.types import Array
from ampkit.sklearn.design import Design, SparseDesign, SpectralDesign
from ampkit.sklearn.kernels import draw_destination, integrate_block, solve_block, sweep_sparse, sweep_spectral

# The scale of the noise prior, relative to the variance of the targets. It keeps σ² above rounding error.
MIN_NOISE_VARIANCE = 1e-14
# Effects redrawn jointly in one iteration. More mix faster among collinear features, at a quadratic cost.
MAX_BLOCK_SIZE = 48
# Effects that may move to another feature in one iteration. Each costs one product with the design.
RELOCATION_COUNT = 2
# With probability 1/2 the model is purely sparse: the background then fits about this many degrees of freedom. A
# smaller value lengthens the chain's jump between the two cases.
NEGLIGIBLE_DEGREES_OF_FREEDOM = 0.2
# The scale of the half-normal prior on `BackgroundPrior.exponent`. A negative one would imitate the noise.
EXPONENT_STD = 0.5
# The lowest knee, as a multiple of the median eigenvalue. A lower one would also let the background imitate the noise.
MIN_KNEE = 5.0
# Random-walk steps in (log variance, exponent, knee): for a narrow posterior, for a broad one or between separate
# modes, and for the shape.
STEP_SIZES = ((0.5, 0.0, 0.0), (6.0, 0.0, 0.0), (0.3, 0.15, 0.2))
# A search starts from the best background variance on this grid, relative to the noise and summed over the features.
# A chain that starts too low fills the background's role with many effects, which leave only slowly.
INITIAL_VARIANCE_RATIOS = np.geomspace(1e-2, 1e10, 25).tolist()
SEARCH_ROUND_COUNT = 16
# The sparse sampler redraws the hyperparameters and the whole background once in this many iterations, at the cost of
# about 4 * LANCZOS_STEP_COUNT products. More steps are more accurate on ill-conditioned designs.
REFRESH_INTERVAL = 16
LANCZOS_STEP_COUNT = 32
# Random vectors that estimate the spectrum. They inflate the variance of the hyperparameters by 1 / PROBE_COUNT.
PROBE_COUNT = 8


@dataclass(frozen=True)
class Model:
    """The fixed settings. `noise_variance` is None if it is learned."""

    observation_count: float
    noise_variance: float | None = None
    positive: bool = False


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
    """The variables that a chain keeps when its design or targets change."""

    effects: Array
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
        self.design, self.model, self.rng = design, model, rng
        self.targets, self.target_mean = design.center_targets(y)
        feature_count = len(design.centers)
        self.degrees_of_freedom = model.observation_count - design.has_intercept
        # The squared z-score that the largest of `feature_count` null effects reaches by chance.
        self.detection_threshold = 2 * math.log(feature_count + 2) + 2
        # P(k effects) ∝ 1 / ((k + 1)(k + 2)), as the odds of one more effect given k others.
        counts = np.arange(feature_count)
        self.prior_odds = (counts + 1) ** 2 / ((counts + 3) * (feature_count - counts))
        if feature_count >= self.degrees_of_freedom:
            # As many effects as observations would interpolate any targets, and the chain could not leave that state.
            self.prior_odds *= np.maximum(1 - counts / self.degrees_of_freedom, 0)
        # The prior on σ is flat, which costs its posterior one degree of freedom.
        self.noise_degrees_of_freedom = max(self.degrees_of_freedom - 1, 1)
        self.probabilities = np.zeros(feature_count)
        # A tall design resolves each coefficient, so one above this variance is an effect and not background.
        self.max_background_variance = math.inf
        self.state = state or ChainState(
            effects=np.zeros(feature_count),
            background_prior=BackgroundPrior(0.1 / feature_count if feature_count and not model.positive else 0.0),
            slab_variance=self.detection_threshold / model.observation_count,
            noise_variance=model.noise_variance or 1.0,
        )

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
    def _get_column(self, index: int) -> Array:
        """Return one column of the design."""

    def _relocate_effects(self) -> None:
        """Redraw the feature and the sign of some effects, given their magnitudes.

        Single-site updates cannot move an effect between strongly correlated features. This update can.
        """
        effects, noise_std = self.state.effects, self.state.noise_variance**0.5
        active = effects.nonzero()[0]
        if not len(active):
            return
        # Larger effects are selected more often. That is valid because the update keeps the magnitudes.
        cumulative = np.abs(effects[active]).cumsum()
        for selector, quantile in self.rng.random((min(RELOCATION_COUNT, len(active)), 2)).tolist():
            slot = cumulative.searchsorted(selector * cumulative[-1])
            source = active[slot]
            self.residual += effects[source] * self._get_column(source)
            magnitude, effects[source] = abs(effects[source]), 0
            scores = self.design.correlate(self.residual * (self.row_precisions / noise_std))
            destination, sign = draw_destination(
                scores, self.precisions, effects, magnitude / noise_std, self.model.positive, quantile
            )
            active[slot], effects[destination] = destination, sign * magnitude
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

    def _compute_log_density(
        self, prior: BackgroundPrior, variance_ratio: float, log_determinant: float, energy: float, effect_count: int
    ) -> float:
        """Return the log posterior of `prior`, whose background has `variance_ratio` times the noise variance.

        The Gaussian density of the data and of `effect_count` effects has `log_determinant` and the quadratic form
        `energy`. A learned σ² is integrated out.
        """
        # The background is negligible, or its share of the variance that the effects leave is Beta(1, 1/2).
        scaled_ratio = variance_ratio * self.model.observation_count / NEGLIGIBLE_DEGREES_OF_FREEDOM
        log_prior = math.log(scaled_ratio / (1 + scaled_ratio) ** 2 + variance_ratio / (1 + variance_ratio) ** 1.5 / 2)
        log_prior -= (prior.exponent / EXPONENT_STD) ** 2 / 2
        if self.model.noise_variance:
            return log_prior - (log_determinant + energy / self.model.noise_variance) / 2
        energy += MIN_NOISE_VARIANCE * self.noise_degrees_of_freedom
        return log_prior - (log_determinant + (self.noise_degrees_of_freedom + effect_count) * math.log(energy)) / 2

    def _update_background_prior(self, compute_log_density: Callable[[BackgroundPrior], float], search: bool) -> None:
        """Take a Metropolis step of each of the `STEP_SIZES`. With `search`, restart and take enough to mix."""
        prior = self.state.background_prior
        if not prior.variance:
            return
        if search:
            variances = [ratio / len(self.probabilities) for ratio in INITIAL_VARIANCE_RATIOS]
            priors = [BackgroundPrior(min(variance, self.max_background_variance)) for variance in variances]
            prior = max(priors, key=compute_log_density)
        prior = prior._replace(variance=min(prior.variance, self.max_background_variance))
        current = compute_log_density(prior)
        for _ in range(SEARCH_ROUND_COUNT if search else 1):
            for log_step, exponent_step, knee_step in (self.rng.standard_normal((3, 3)) * STEP_SIZES).tolist():
                knee = abs((prior.knee + knee_step + 1) % 2 - 1)  # Reflected into [0, 1].
                proposal = BackgroundPrior(
                    prior.variance * math.exp(log_step), abs(prior.exponent + exponent_step), knee
                )
                is_allowed = proposal.variance <= self.max_background_variance
                proposed = compute_log_density(proposal) if is_allowed else -math.inf
                if current - proposed < self.rng.exponential():
                    prior, current = proposal, proposed
        self.state.background_prior = prior

    def _update_noise_variance(self, energy: float, count: int) -> None:
        if not self.model.noise_variance:
            energy += MIN_NOISE_VARIANCE * self.noise_degrees_of_freedom
            self.state.noise_variance = energy / self.rng.chisquare(self.noise_degrees_of_freedom + count)

    def _update_slab_variance(self) -> None:
        """Redraw it under an inverse-gamma prior: each effect is Cauchy, with the detection threshold as its scale."""
        state = self.state
        energy = self.detection_threshold / self.model.observation_count
        energy += float(state.effects @ state.effects) / state.noise_variance
        state.slab_variance = energy / self.rng.chisquare(1 + np.count_nonzero(state.effects))


class SpectralSampler(Sampler[SpectralDesign]):
    """Integrates the background out. In the singular basis it only adds a variance to each row."""

    row_precisions: Array

    def __init__(
        self, design: SpectralDesign, y: Array, model: Model, rng: np.random.Generator, state: ChainState | None
    ) -> None:
        super().__init__(design, y, model, rng, state)
        self.targets, self.unexplained_energy = design.project(self.targets)
        self.residual = self.targets - design.multiply(self.state.effects)
        self.precisions = np.zeros(len(design.columns))
        median = float(np.median(design.eigenvalues)) if len(design.eigenvalues) else 1.0
        self.median_eigenvalue, self.inverse_eigenvalues = median, median / design.eigenvalues
        # The cutoff spans the eigenvalues above MIN_KNEE, and as far again, where it has no effect.
        self.max_knee_ratio = max(design.eigenvalues.max(initial=0) / median / MIN_KNEE, math.e) ** 2
        if len(design.centers) < self.degrees_of_freedom:
            self.max_background_variance = self.detection_threshold / median
        self._update_block(search=state is None)

    def step(self) -> None:
        state = self.state
        sweep_spectral(
            self.design.columns,
            self.row_precisions,
            self.residual,
            state.effects,
            self.probabilities,
            self.precisions,
            self.prior_odds,
            state.slab_variance,
            state.noise_variance**0.5,
            self.model.positive,
            self.rng,
        )
        self._relocate_effects()
        self._update_block()
        self._update_slab_variance()

    def compute_conditional_mean(self) -> Array:
        gains = self.signal_variances * self.row_precisions / self.design.eigenvalues
        return np.asarray(self.state.effects + self.design.correlate(gains * self.residual))

    def draw_deviation(self) -> Array:
        variances, null_variance = self.signal_variances / self.design.eigenvalues, self.state.background_prior.variance
        return np.asarray(
            self.state.noise_variance**0.5 * self.design.draw_deviation(variances, null_variance, self.rng)
        )

    def _get_column(self, index: int) -> Array:
        return np.asarray(self.design.columns[index])

    def _compute_signal_variances(self, prior: BackgroundPrior) -> Array:
        """Return the background's variance in each row of the design."""
        inverse_cutoff = 1 / (MIN_KNEE * self.max_knee_ratio**prior.knee)
        shape = (self.inverse_eigenvalues + inverse_cutoff) ** (-1 - prior.exponent)
        return np.asarray(prior.variance * self.median_eigenvalue * shape)

    def _update_block(self, search: bool = False) -> None:
        """Redraw the background prior and σ² with a block of effects integrated out, and then the block.

        Effects and background can explain the same signal, so a chain that conditions on either one mixes slowly.
        """
        state, indices = self.state, self._select_block()
        columns, effects = self.design.columns[indices], state.effects[indices]
        partial_residual = self.residual + effects @ columns
        other_effects = state.effects.copy()
        other_effects[indices] = 0
        other_count = int(np.count_nonzero(other_effects))
        other_energy = self.unexplained_energy + float(other_effects @ other_effects) / state.slab_variance

        @cache
        def solve(prior: BackgroundPrior) -> tuple[Array, Array, Array, float, float, float]:
            variances = self._compute_signal_variances(prior)
            factor, mean = np.zeros((len(indices), len(indices))), np.empty(len(indices))
            log_determinant, energy, signal_sum = integrate_block(
                columns, partial_residual, variances, state.slab_variance, factor, mean
            )
            return variances, factor, mean, log_determinant, energy, signal_sum

        def compute_log_density(prior: BackgroundPrior) -> float:
            log_determinant, energy, signal_sum = solve(prior)[3:]
            variance_ratio = signal_sum / self.model.observation_count
            return self._compute_log_density(prior, variance_ratio, log_determinant, energy + other_energy, other_count)

        self._update_background_prior(compute_log_density, search)
        self.signal_variances, factor, mean, _, energy, _ = solve(state.background_prior)
        self.row_precisions = 1 / (1 + self.signal_variances)
        if self.model.positive:
            # A truncated slab cannot be integrated out, so σ² is drawn given the current effects.
            energy = self.residual @ self.residual + effects @ effects / state.slab_variance
            other_count += len(indices)
        self._update_noise_variance(energy + other_energy, other_count)
        self._draw_block(indices, factor, mean)
        self.residual = partial_residual - state.effects[indices] @ columns


class SparseSampler(Sampler[SparseDesign]):
    """Keeps the background in the chain, so that an iteration's cost is linear in the number of non-zeros.

    It has no principal components, so its background has one variance in every direction.
    """

    def __init__(
        self, design: SparseDesign, y: Array, model: Model, rng: np.random.Generator, state: ChainState | None
    ) -> None:
        super().__init__(design, y, model, rng, state)
        row_count, feature_count = design.columns.shape
        self.precisions = design.squared_norms
        self.background = np.zeros(feature_count)
        self.iteration = 0
        if feature_count < self.degrees_of_freedom:
            self.max_background_variance = self.detection_threshold / float(np.median(self.precisions))
        rules = [self._compute_quadrature(rng.choice([-1.0, 1.0], row_count)) for _ in range(PROBE_COUNT)]
        self.eigenvalues = np.concatenate([nodes for nodes, _ in rules])
        self.multiplicities = np.concatenate([weights for _, weights in rules]) / PROBE_COUNT

    def step(self) -> None:
        state, design = self.state, self.design
        if self.iteration % REFRESH_INTERVAL == 0 or self.model.positive:
            self._update_background()
        self.iteration += 1
        shift = sweep_sparse(
            design.columns.data,
            design.columns.indices,
            design.columns.indptr,
            design.means,
            self.precisions,
            self.residual,
            state.effects,
            self.background,
            self.probabilities,
            self.prior_odds,
            state.background_prior.variance,
            state.slab_variance,
            state.noise_variance**0.5,
            self.model.positive,
            self.rng,
        )
        self.residual += shift * design.constant
        self._relocate_effects()
        self._update_block()
        self._update_slab_variance()

    def compute_conditional_mean(self) -> Array:
        return np.asarray(self.state.effects + self.background)

    def draw_deviation(self) -> float:
        return 0.0

    def _get_column(self, index: int) -> Array:
        columns = self.design.columns
        entries = slice(*columns.indptr[index : index + 2])
        column: Array = -self.design.means[index] * self.design.constant
        column[columns.indices[entries]] += columns.data[entries]
        return column

    def _update_block(self) -> None:
        indices, design = self._select_block(), self.design
        if len(indices) > 1:
            gram, previous = design.compute_gram(indices), self.state.effects.copy()
            correlations = design.correlate(self.residual)[indices] + gram @ previous[indices]
            solve_block(gram, correlations, self.state.slab_variance)
            self._draw_block(indices, gram, correlations)
            self.residual -= design.multiply(self.state.effects - previous)

    def _update_background(self) -> None:
        """Redraw the background prior and σ² with the background integrated out, and then the background."""
        state, design = self.state, self.design
        self.residual = self.targets - design.multiply(state.effects)
        effect_count = int(np.count_nonzero(state.effects))
        effect_energy = float(state.effects @ state.effects) / state.slab_variance
        if self.model.positive:
            self._update_noise_variance(effect_energy + self.residual @ self.residual, effect_count)
            return
        nodes, weights = self._compute_quadrature(self.residual)

        def compute_energy(background_variance: float) -> float:
            return effect_energy + float(weights @ (1 / (1 + background_variance * nodes)))

        def compute_log_density(prior: BackgroundPrior) -> float:
            log_determinant = self.multiplicities @ np.log1p(prior.variance * self.eigenvalues)
            variance_ratio, energy = prior.variance * len(self.background), compute_energy(prior.variance)
            return self._compute_log_density(prior, variance_ratio, log_determinant, energy, effect_count)

        self._update_background_prior(compute_log_density, search=True)
        self._update_noise_variance(compute_energy(state.background_prior.variance), effect_count)
        # Ridge regression from a draw of the prior, on targets with a draw of the noise, is a posterior draw.
        noise_std, background_std = state.noise_variance**0.5, state.background_prior.variance**0.5
        self.background = noise_std * background_std * self.rng.standard_normal(len(self.background))
        perturbed = self.residual + noise_std * self.rng.standard_normal(len(self.residual))
        perturbed -= design.multiply(self.background)
        self.background += lsqr(design.matrix, perturbed, 1 / background_std, iter_lim=4 * LANCZOS_STEP_COUNT)[0]
        self.residual -= design.multiply(self.background)

    def _compute_quadrature(self, vector: Array) -> tuple[Array, Array]:
        """Return nodes and weights with vᵀ f(AAᵀ) v ≈ weights @ f(nodes), by the Lanczos iteration."""
        energy = norm_squared = float(vector @ vector)
        diagonal: list[float] = []
        previous, norms = np.zeros_like(vector), []
        while len(diagonal) < LANCZOS_STEP_COUNT and norm_squared > 1e-20 * energy:
            norms.append(norm_squared**0.5)
            current = vector / norms[-1]
            vector = self.design.multiply(self.design.correlate(current)) - norms[-1] * previous
            diagonal.append(current @ vector)
            vector -= diagonal[-1] * current
            previous, norm_squared = current, float(vector @ vector)
        if not diagonal:
            return np.zeros(1), np.zeros(1)
        nodes, vectors = linalg.eigh_tridiagonal(np.array(diagonal), np.array(norms[1:]))
        return np.maximum(nodes, 0), energy * vectors[0] ** 2


def build_sampler(
    design: SpectralDesign | SparseDesign,
    y: Array,
    model: Model,
    rng: np.random.Generator,
    state: ChainState | None = None,
) -> SpectralSampler | SparseSampler:
    """Return the sampler for `design` and the targets `y`. It continues from `state`, and updates it in place."""
    if isinstance(design, SpectralDesign):
        return SpectralSampler(design, y, model, rng, state)
    return SparseSampler(design, y, model, rng, state)
