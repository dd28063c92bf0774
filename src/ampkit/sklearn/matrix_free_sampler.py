"""The Gibbs sampler for a design that is too large to diagonalise."""

import math

import numpy as np

from ampkit.backend.types import Array
from ampkit.sklearn.column_kernels import relocate_within_windows, sweep_columns
from ampkit.sklearn.design import MatrixFreeDesign
from ampkit.sklearn.kernels import solve_block
from ampkit.sklearn.sampler import BackgroundPrior, ChainState, Model, Sampler

# Adjacent features among which every effect moves in every iteration. Correlated features are usually adjacent.
WINDOW_SIZE = 16
# Iterations between the updates that cost a further pass over the design.
EXTRA_PASS_INTERVAL = 4
# A background with less than this variance, relative to the noise, adds little to the Monte Carlo error.
WEAK_BACKGROUND_RATIO = 0.3
# Iterations between recomputations of the residual.
REFRESH_INTERVAL = 32
# Random-walk steps in the logarithm of the background's scale. Its posterior narrows as the background grows.
SCALE_STEP_SIZES = np.geomspace(2, 0.002, 16)


class MatrixFreeSampler(Sampler[MatrixFreeDesign]):
    """Keeps the background in the chain, so that an iteration costs about one pass over the design.

    It has no principal components, so its background has one variance in every direction.
    """

    def __init__(
        self, design: MatrixFreeDesign, y: Array, model: Model, rng: np.random.Generator, state: ChainState | None
    ) -> None:
        super().__init__(design, y, model, rng, state)
        self.precisions = design.squared_norms
        if self.is_tall:
            self.max_background_variance = self.detection_threshold / float(np.mean(self.precisions))
        variance = min(self.state.background_prior.variance, self.max_background_variance)
        self.state.background_prior = BackgroundPrior(variance)

    def step(self) -> None:
        if self.iteration % REFRESH_INTERVAL == 0:  # Rounding errors accumulate in the residual.
            self.residual = self.targets - self.design.multiply(self.compute_conditional_mean())
        self._sweep_features()
        if self.iteration % EXTRA_PASS_INTERVAL == 0:
            self._relocate_effect()
        self._update_block()
        self._update_noise_variance()
        if self.state.background_prior.variance:
            self._update_background_variance()
            self._rescale_background()
        self._update_slab_variance()
        self.iteration += 1

    def compute_conditional_mean(self) -> Array:
        return self.state.effects + self.state.background

    def draw_deviation(self) -> float:
        return 0.0

    def compute_conditional_residual(self) -> tuple[Array, float]:
        return self.residual, 0.0

    def _get_column(self, index: int) -> Array:
        return self.design.multiply(np.eye(1, self.design.feature_count, index)[0])

    def _sweep_features(self) -> None:
        """Redraw every coefficient, and then move every effect within a window of adjacent features."""
        state = self.state
        design = self.design
        residual: Array = self.residual.astype(design.dtype)
        shifts = np.zeros(design.basis.shape[1])
        arrays = (design.arrays, design.loadings, self.precisions, residual, shifts, state.effects)
        settings = (state.slab_variance, state.noise_variance**0.5, self.model.positive, self.rng)
        variance = state.background_prior.variance
        background = state.background
        is_weak = variance * design.feature_count < WEAK_BACKGROUND_RATIO
        if is_weak and self.iteration % EXTRA_PASS_INTERVAL:
            # Redrawing the background doubles the cost of a sweep. Condition on it instead.
            variance = 0.0
            background = np.zeros_like(background)
        sweep_columns(*arrays, background, self.probabilities, self.prior_odds, variance, *settings)
        sources = self.rng.permutation(state.effects.nonzero()[0])
        starts = sources - self.rng.integers(WINDOW_SIZE, size=len(sources))
        relocate_within_windows(*arrays, sources, starts, WINDOW_SIZE, *settings)
        self.residual = residual + design.basis @ shifts

    def _update_block(self) -> None:
        indices = self._select_block()
        if len(indices) > 1:
            previous = self.state.effects.copy()
            gram = self.design.compute_gram(indices)
            correlations = self.design.correlate_subset(self.residual, indices) + gram @ previous[indices]
            solve_block(gram, correlations, self.state.slab_variance)
            self._draw_block(indices, gram, correlations)
            self.residual -= self.design.multiply(self.state.effects - previous)

    def _update_noise_variance(self) -> None:
        """Redraw σ² with the background's relative variance fixed, and then with its absolute variance fixed."""
        state = self.state
        energy = self.residual @ self.residual + state.effects @ state.effects / state.slab_variance
        effect_count = int(np.count_nonzero(state.effects))
        if state.background_prior.variance:
            total_energy = energy + state.background @ state.background / state.background_prior.variance
            state.noise_variance = self._draw_noise_variance(total_energy, effect_count + len(state.background))
        proposal = self._draw_noise_variance(energy, effect_count)
        variance = state.background_prior.variance * state.noise_variance / proposal
        if not variance or self._propose_background_variance(variance):
            state.noise_variance = proposal

    def _update_background_variance(self) -> None:
        """Redraw it given the background. This mixes well where the data determine the background's coefficients."""
        background = self.state.background
        energy = background @ background / self.state.noise_variance
        self._propose_background_variance(energy / self.rng.chisquare(len(background)))

    def _rescale_background(self) -> None:
        """Redraw a common factor on the background and its standard deviation. This mixes well in the other case."""
        state = self.state
        fitted = self.targets - self.residual - self.design.multiply(state.effects)
        slope = float(fitted @ self.residual) / state.noise_variance
        curvature = float(fitted @ fitted) / state.noise_variance
        variance = state.background_prior.variance
        factor = 1.0
        log_likelihood = 0.0
        for step in (SCALE_STEP_SIZES * self.rng.standard_normal(len(SCALE_STEP_SIZES))).tolist():
            proposal = factor * math.exp(step)
            proposed = slope * (proposal - 1) - curvature * (proposal - 1) ** 2 / 2
            if self._propose_background_variance(variance * proposal**2, proposed - log_likelihood):
                factor = proposal
                log_likelihood = proposed
        state.background *= factor
        self.residual -= (factor - 1) * fitted

    def _propose_background_variance(self, variance: float, log_likelihood_ratio: float = 0.0) -> bool:
        """Take a Metropolis step to `variance`, and return whether it was accepted."""
        feature_count = self.design.feature_count
        log_ratio = log_likelihood_ratio + self._compute_log_prior(variance * feature_count)
        log_ratio -= self._compute_log_prior(self.state.background_prior.variance * feature_count)
        is_accepted = -log_ratio < self.rng.exponential() and variance <= self.max_background_variance
        if is_accepted:
            self.state.background_prior = BackgroundPrior(variance)
        return is_accepted
