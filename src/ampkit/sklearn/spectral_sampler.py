"""The Gibbs sampler for a diagonalised design."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import cache

import numpy as np

from ampkit.backend.types import Array
from ampkit.sklearn.design import SpectralDesign
from ampkit.sklearn.kernels import draw_exchange, integrate_block, solve_block, sweep_spectral
from ampkit.sklearn.sampler import (
    MAX_BLOCK_SIZE,
    NEGLIGIBLE_DEGREES_OF_FREEDOM,
    BackgroundPrior,
    ChainState,
    Model,
    Sampler,
)

# Moves of an effect to another feature in one iteration. Each costs about one product with the design.
MOVE_COUNT = 2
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


class SpectralSampler(Sampler[SpectralDesign]):
    """Integrates the background out. In the singular basis it only adds a variance to each row."""

    row_precisions: Array

    def __init__(
        self, design: SpectralDesign, y: Array, model: Model, rng: np.random.Generator, state: ChainState | None
    ) -> None:
        super().__init__(design, y, model, rng, state)
        self.targets, self.unexplained_energy = design.project(self.targets)
        self.residual = self.targets - design.multiply(self.state.effects)
        self.precisions = np.zeros(design.feature_count)
        self.median_eigenvalue = float(np.median(design.eigenvalues)) if len(design.eigenvalues) else 1.0
        self.inverse_eigenvalues = self.median_eigenvalue / design.eigenvalues
        # The cutoff spans the eigenvalues above MIN_KNEE, and as far again, where it has no effect.
        self.max_knee_ratio = max(design.eigenvalues.max(initial=0) / self.median_eigenvalue / MIN_KNEE, math.e) ** 2
        if self.is_tall:
            self.max_background_variance = self.detection_threshold / self.median_eigenvalue
        if not len(design.eigenvalues):
            self.state.background_prior = BackgroundPrior(0.0)
        self.is_new = state is None
        self._update_block(search=self.is_new)

    def warm_up(self, iteration_count: int) -> None:
        """Start a new chain twice, with and without a background, and continue from the more probable state.

        Among collinear features a background can imitate a few large effects, and no single update replaces it.
        """
        initial_state = deepcopy(self.state)
        if not (self.is_new and initial_state.background_prior.variance and iteration_count > 1):
            super().warm_up(iteration_count)
            return
        self.is_new = False
        super().warm_up(iteration_count // 4 + 1)
        dense_state = self.state
        dense_log_density = self.log_density
        initial_state.background_prior = BackgroundPrior(0.0)
        self._restore_state(initial_state)
        super().warm_up(iteration_count - iteration_count // 4 - 1)
        negligible_variance = NEGLIGIBLE_DEGREES_OF_FREEDOM / self.design.eigenvalues.sum()
        self.state.background_prior = BackgroundPrior(negligible_variance)
        self._update_block()
        if not self.log_density > dense_log_density:
            self._restore_state(dense_state)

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
        if self.model.positive:  # A truncated slab cannot be integrated out.
            for _ in range(MOVE_COUNT):
                self._relocate_effect()
        else:
            self._exchange_effects()
        self._update_block()
        self._update_slab_variance()
        self.iteration += 1

    def compute_conditional_mean(self) -> Array:
        gains = self.signal_variances * self.row_precisions / self.design.eigenvalues
        return self.state.effects + self.design.correlate(gains * self.residual)

    def draw_deviation(self) -> Array:
        variances = self.signal_variances / self.design.eigenvalues
        deviation = self.design.draw_deviation(variances, self.state.background_prior.variance, self.rng)
        return self.state.noise_variance**0.5 * deviation

    def compute_conditional_residual(self) -> tuple[Array, float]:
        variance = self.state.noise_variance * float(self.signal_variances @ self.row_precisions)
        return self.row_precisions * self.residual, variance

    def _get_column(self, index: int) -> Array:
        return self.design.columns[index]

    def _restore_state(self, state: ChainState) -> None:
        self.state = state
        self.residual = self.targets - self.design.multiply(state.effects)
        self._update_block()

    def _compute_support_log_prior(self, effect_count: int) -> float:
        """Return the terms of the log posterior that depend only on the number of effects and on their variance."""
        slab_variance = self.state.slab_variance
        log_odds = np.log(np.maximum(self.prior_odds[:effect_count], np.finfo(float).tiny)).sum()
        scale = self.detection_threshold / self.model.observation_count
        return float(log_odds) - ((effect_count + 1) * math.log(slab_variance) + scale / slab_variance) / 2

    def _exchange_effects(self) -> None:
        """Add, remove or move effects, with the sizes of a whole block of them integrated out.

        Among collinear features, an effect can change only if the others change too. Updates that condition on their
        sizes never leave a support such as three terms that together imitate a fourth.
        """
        state = self.state
        columns = self.design.columns
        block = self._select_block()
        partial_residual = self.residual + state.effects[block] @ columns[block]
        state.effects[block] = 0
        # A random subset of the effects must keep its size, on which the probability of selecting it depends.
        is_resizable = not state.effects.any()
        products = (np.vstack([partial_residual, columns[block]]) * self.row_precisions) @ columns.T
        scores = products[0]
        gram_rows = products[1:]
        for _ in range(MOVE_COUNT):
            # A slot is one of the block's effects, or the one empty slot.
            is_kept = np.arange(len(block)) != self.rng.integers(len(block) + is_resizable)
            kept_count = int(is_kept.sum())
            if kept_count == min(MAX_BLOCK_SIZE, len(scores)):
                continue
            block = block[is_kept]
            gram_rows = gram_rows[is_kept]
            empty_weight = 0.0
            if is_resizable:
                odds = max(self.prior_odds[kept_count], np.finfo(float).eps)
                empty_weight = (kept_count + 2) / (kept_count + 1) / odds
            choice = draw_exchange(
                block,
                gram_rows,
                scores / state.noise_variance**0.5,
                self.precisions,
                state.effects,
                state.slab_variance,
                empty_weight,
                self.rng.random(),
            )
            if choice >= 0:
                block = np.append(block, choice)
                gram_rows = np.vstack([gram_rows, columns @ (columns[choice] * self.row_precisions)])
        factor = np.ascontiguousarray(gram_rows[:, block])
        mean = scores[block]
        solve_block(factor, mean, state.slab_variance)
        self._draw_block(block, factor, mean)
        self.residual = partial_residual - state.effects[block] @ columns[block]

    def _compute_signal_variances(self, prior: BackgroundPrior) -> Array:
        """Return the background's variance in each row of the design."""
        inverse_cutoff = 1 / (MIN_KNEE * self.max_knee_ratio**prior.knee)
        shape = (self.inverse_eigenvalues + inverse_cutoff) ** (-1 - prior.exponent)
        return prior.variance * self.median_eigenvalue * shape

    def _update_block(self, search: bool = False) -> None:
        """Redraw the background prior and σ² with a block of effects integrated out, and then the block.

        Effects and background can explain the same signal, so a chain that conditions on either one mixes slowly.
        """
        state = self.state
        indices = self._select_block()
        columns = self.design.columns[indices]
        effects = state.effects[indices]
        partial_residual = self.residual + effects @ columns
        other_effects = state.effects.copy()
        other_effects[indices] = 0
        other_count = int(np.count_nonzero(other_effects))
        other_energy = self.unexplained_energy + float(other_effects @ other_effects) / state.slab_variance

        @cache
        def solve_effects(prior: BackgroundPrior) -> tuple[Array, Array, Array, float, float, float]:
            variances = self._compute_signal_variances(prior)
            factor = np.zeros((len(indices), len(indices)))
            mean = np.empty(len(indices))
            log_determinant, energy, signal_sum = integrate_block(
                columns, partial_residual, variances, state.slab_variance, factor, mean
            )
            return variances, factor, mean, log_determinant, energy, signal_sum

        def compute_log_density(prior: BackgroundPrior) -> float:
            log_determinant, energy, signal_sum = solve_effects(prior)[3:]
            log_prior = self._compute_log_prior(signal_sum / self.model.observation_count)
            log_prior -= (prior.exponent / EXPONENT_STD) ** 2 / 2
            if self.model.noise_variance:
                return log_prior - (log_determinant + energy / self.model.noise_variance) / 2
            # A learned σ² is integrated out.
            log_energy = math.log(energy + other_energy + self.prior_energy)
            return log_prior - (log_determinant + (self.noise_degrees_of_freedom + other_count) * log_energy) / 2

        log_density = self._update_background_prior(compute_log_density, search)
        # Densities of states are comparable only if all their effects are integrated out.
        self.log_density = math.nan if other_count else log_density + self._compute_support_log_prior(len(indices))
        self.signal_variances, factor, mean, _, energy, _ = solve_effects(state.background_prior)
        self.row_precisions = 1 / (1 + self.signal_variances)
        if self.model.positive:
            # A truncated slab cannot be integrated out, so σ² is drawn given the current effects.
            energy = self.residual @ self.residual + effects @ effects / state.slab_variance
            other_count += len(indices)
        state.noise_variance = self._draw_noise_variance(energy + other_energy, other_count)
        self._draw_block(indices, factor, mean)
        self.residual = partial_residual - state.effects[indices] @ columns

    def _update_background_prior(self, compute_log_density: Callable[[BackgroundPrior], float], search: bool) -> float:
        """Take a Metropolis step of each of the `STEP_SIZES`, and return the log density, or NaN without a background.

        With `search`, restart and take enough steps to mix.
        """
        prior = self.state.background_prior
        if not prior.variance:
            return math.nan
        if search:
            variances = [ratio / self.design.feature_count for ratio in INITIAL_VARIANCE_RATIOS]
            priors = [BackgroundPrior(min(variance, self.max_background_variance)) for variance in variances]
            prior = max(priors, key=compute_log_density)
        prior = prior._replace(variance=min(prior.variance, self.max_background_variance))
        current = compute_log_density(prior)
        for _ in range(SEARCH_ROUND_COUNT if search else 1):
            for log_step, exponent_step, knee_step in (self.rng.standard_normal((3, 3)) * STEP_SIZES).tolist():
                knee = abs((prior.knee + knee_step + 1) % 2 - 1)  # Reflected into [0, 1].
                exponent = abs(prior.exponent + exponent_step)
                proposal = BackgroundPrior(prior.variance * math.exp(log_step), exponent, knee)
                is_allowed = proposal.variance <= self.max_background_variance
                proposed = compute_log_density(proposal) if is_allowed else -math.inf
                if current - proposed < self.rng.exponential():
                    prior = proposal
                    current = proposed
        self.state.background_prior = prior
        return current
