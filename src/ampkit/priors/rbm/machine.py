"""A restricted Boltzmann machine with any units, and its TAP approximation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ampkit.backend.arrays import compute_row_power, select_rows
from ampkit.backend.devices import Constant, get_namespace, is_numpy
from ampkit.backend.types import Array
from ampkit.units.kernels import PRECISION
from ampkit.units.layer import Layer, Moments

_MAX_REACTION_FRACTION = 0.7  # Of an untruncated unit's precision: TAP accuracy against a margin for stability.


class TAPState(NamedTuple):
    """The moments that a sweep needs, with one row per signal or fixed point."""

    visible_mean: Array
    hidden_mean: Array
    hidden_variance: Array


@dataclass(frozen=True)
class Machine:
    """P(x, h) ∝ exp(xᵀ W h) times each unit's own weight: (8). Equation numbers are from Tramel et al. (2016)."""

    visible: Layer
    hidden: Layer
    weights: Array  # (visible, hidden)

    @cached_property
    def squared_weights(self) -> Array:
        return self.weights * self.weights

    @cached_property
    def _constants(self) -> tuple[Constant, Constant]:
        return Constant(self.weights), Constant(self.squared_weights)

    def _match_weights(self, other: Array) -> tuple[Array, Array]:
        """Return the weights and their squares on the device of `other`."""
        if is_numpy(other):
            return self.weights, self.squared_weights
        return self._constants[0].match(other), self._constants[1].match(other)

    def compute_hidden_evidence(
        self, visible_mean: Array, visible_variance: Array, hidden_mean: Array
    ) -> tuple[Array, Array]:
        """Return the precision and the field on the hidden units: (19)."""
        weights, squared_weights = self._match_weights(visible_mean)
        precision = _limit_reaction(visible_variance @ squared_weights, self.hidden)
        field = visible_mean @ weights
        field += hidden_mean * precision
        return precision, field

    def compute_visible_evidence(self, state: TAPState) -> tuple[Array, Array]:
        """Return the precision and the field on the visible units: (21)."""
        weights, squared_weights = self._match_weights(state.hidden_mean)
        precision = _limit_reaction(state.hidden_variance @ squared_weights.T, self.visible)
        field = state.hidden_mean @ weights.T
        field += state.visible_mean * precision
        return precision, field

    def clamp_visible(self, visible: Array) -> TAPState:
        """Return the state with the visible units fixed at the (batch, N) values `visible`."""
        field = visible @ (self.weights if is_numpy(visible) else self._match_weights(visible)[0])
        return TAPState(visible, *self.hidden.moments(0.0, field)[1:])

    def update_visible(self, state: TAPState, precision: Array | float = 0.0, field: Array | float = 0.0) -> Moments:
        """Return the visible moments under the external evidence `precision` and `field`: (22) and (23)."""
        total_precision, total_field = self.compute_visible_evidence(state)
        total_precision += precision
        total_field += field
        return self.visible.moments(total_precision, total_field)

    def update_hidden(self, state: TAPState, mean: Array, variance: Array, damping: float) -> tuple[Moments, TAPState]:
        """Return the hidden moments (20) given the visible `mean` and `variance`, and the damped next state."""
        hidden = self.hidden.moments(*self.compute_hidden_evidence(mean, variance, state.hidden_mean))
        return hidden, TAPState(
            mean, damp(state.hidden_mean, hidden.mean, damping), damp(state.hidden_variance, hidden.variance, damping)
        )

    def find_fixed_point(
        self,
        state: TAPState,
        precision: Array | float = 0.0,
        field: Array | float = 0.0,
        *,
        max_sweeps: int = 200,
        tolerance: float = 1e-4,
        damping: float = 0.5,
    ) -> tuple[Moments, TAPState]:
        """Sweep each row until the root-mean-square change in its visible means is below `tolerance`."""
        shape, dtype = state.visible_mean.shape, self.weights.dtype
        evidence = tuple(np.broadcast_to(np.asarray(values, dtype), shape) for values in (precision, field))
        rows, moments = np.arange(shape[0]), Moments(*np.empty((3, *shape), dtype))
        final_state = TAPState(*map(np.empty_like, state))
        for sweep in range(max_sweeps):
            visible = self.update_visible(state, *evidence)
            is_finished = ~(compute_row_power(visible.mean - state.visible_mean)[:, 0] > tolerance**2) & (sweep > 0)
            is_finished |= sweep == max_sweeps - 1
            mean = damp(state.visible_mean, visible.mean, damping)
            _, state = self.update_hidden(state, mean, visible.variance, damping)
            if is_finished.any():
                for output, values in zip((*moments, *final_state), (*visible, *state), strict=True):
                    output[rows[is_finished]] = values[is_finished]
                rows, evidence, state = select_rows((rows, evidence, state), ~is_finished)
                if not len(rows):
                    break
        return moments, final_state

    def compute_log_partition(self, state: TAPState) -> Array:
        """Return the TAP estimate of ln Z at each fixed point in `state`."""
        visible_evidence = self.compute_visible_evidence(state)
        visible = self.visible.moments(*visible_evidence)
        hidden_evidence = self.compute_hidden_evidence(visible.mean, visible.variance, state.hidden_mean)
        hidden = self.hidden.moments(*hidden_evidence)
        total: Array = np.vecdot(visible.mean @ self.weights, hidden.mean).astype(float)
        total += 0.5 * np.vecdot(visible.variance @ self.squared_weights, hidden.variance)
        for layer, moments, (precision, field) in (
            (self.visible, visible, visible_evidence),
            (self.hidden, hidden, hidden_evidence),
        ):
            second_moment = moments.mean**2 + moments.variance
            total += (layer.log_partition(moments) - field * moments.mean + 0.5 * precision * second_moment).sum(1)
        return total

    def compute_log_weight(self, visible: Array) -> Array:
        """Return ln P(x) + ln Z for each row, with the hidden units marginalised exactly."""
        hidden = self.hidden.log_partition(self.hidden.moments(0.0, visible @ self.weights))
        return np.asarray(self.visible.log_weight(visible).sum(1, dtype=float) + hidden.sum(1))

    def run_gibbs(self, visible: Array, step_count: int, rng: np.random.Generator) -> Array:
        """Return the visible values after `step_count` steps of block Gibbs sampling from `visible`."""
        for _ in range(step_count):
            visible = self.visible.sample(self.hidden.sample(visible @ self.weights, rng) @ self.weights.T, rng)
        return visible


def _limit_reaction(reaction: Array, layer: Layer) -> Array:
    """Negate `reaction`, perhaps in place, and limit it so that an untruncated unit keeps a positive precision."""
    if not layer.is_bounded:
        limit = _MAX_REACTION_FRACTION * layer.match_parameters(reaction)[PRECISION, :]
        reaction = get_namespace(reaction).minimum(reaction, limit)
    reaction *= -1
    return reaction


def damp(previous: Array, current: Array, damping: float) -> Array:
    """Return the average of `previous` and `current` that gives `previous` the weight `damping`."""
    return current + damping * (previous - current) if damping else current
