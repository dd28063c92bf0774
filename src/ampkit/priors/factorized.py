"""The "non-i.i.d. AMP" of Tramel et al. (2016): one learned distribution per entry, and no correlations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, NamedArrays, Shape
from ampkit.priors.base import LearnedPrior
from ampkit.priors.examples import Examples, as_training_examples
from ampkit.steps import Batch, Estimate, Evidence, IterationDefaults, StepTraits
from ampkit.units.formulas import sigmoid
from ampkit.units.layer import KINDS, Layer, match_moments

_SAMPLE_ENTRIES = 2_000_000  # Entries in which saturation at a bound is detected.
_MIN_SATURATED_FRACTION = 1e-4  # A bound that values reach this often is a hard limit.
_BOUND_MARGIN = 0.25  # Of the range, added beyond any other bound: room for new signals against a tighter prior.
_UNIT_STD_COUNT = 3.25  # The working unit is at most this many standard deviations.
_MIN_SLAB_VARIANCE, _MIN_BOUND_DISTANCE = 1e-5, 4e-3  # In working units. They keep the natural parameters finite.


class Marginals(NamedTuple):
    """Independent units fitted to (x - offset) / unit."""

    layer: Layer
    unit: float
    offset: float

    def normalize(self, rows: Array) -> Array:
        return ((rows - self.offset) / self.unit).astype(np.float32)


def _choose_range(examples: Examples, kind: str) -> tuple[float, float, float, float]:
    """Return the lower and upper bounds of the units, and the `unit` and `offset`, all in the user's units."""
    low, high = examples.low, examples.high
    sample = examples.draw(max(2, _SAMPLE_ENTRIES // examples.size), np.random.default_rng(0))
    if kind == "binary":
        if not np.isin(sample, (low, high)).all():
            raise ValueError(
                f"binary visible units need examples with two values, got others between {low:g} and {high:g}"
            )
        return low, high, (high - low) or 1.0, low
    margin = _BOUND_MARGIN * (high - low) or 0.01 * examples.scale
    threshold = max(_MIN_SATURATED_FRACTION, 2.5 / sample.size)
    is_saturated = [high > low and np.mean(sample == bound) > threshold for bound in (low, high)]
    low, high = low - margin * (not is_saturated[0]), high + margin * (not is_saturated[1])
    offset = float(examples.mean.mean())
    if kind.endswith("bernoulli"):
        low, high, offset = min(low, examples.background), max(high, examples.background), examples.background
    return low, high, min(high - low, _UNIT_STD_COUNT * examples.scale), offset


def fit_marginals(examples: Examples, kind: str, least_precision: float | None = None) -> Marginals:
    """Fit one unit per entry. `kind` "auto" takes a truncated slab, with a spike if the examples have a background."""
    if kind == "auto":
        kind = "truncated-gauss-bernoulli" if examples.is_sparse else "truncated-gaussian"
    has_spike, (low, high, unit, offset) = kind.endswith("bernoulli"), _choose_range(examples, kind)
    mean, variance = (examples.mean - offset) / unit, (examples.std / unit) ** 2
    slab_count = examples.count * (1 - has_spike * examples.background_fraction)
    low, high = (low - offset) / unit, (high - offset) / unit

    # Pseudo-observations with the moments of all entries pooled keep rare and constant entries well defined.
    sums = examples.count * np.stack([mean, variance + mean**2])
    pooled = sums.sum(1, keepdims=True) / max(slab_count.sum(), 1)
    pseudo_count = 2 if has_spike else 0.01
    slab_mean, slab_second_moment = (sums + pseudo_count * pooled) / (slab_count + pseudo_count)
    slab_variance = np.maximum(slab_second_moment - slab_mean**2, _MIN_SLAB_VARIANCE)
    slab_mean = np.clip(slab_mean, low + _MIN_BOUND_DISTANCE, high - _MIN_BOUND_DISTANCE)
    slab_variance = np.minimum(slab_variance, 0.98 * (slab_mean - low) * (high - slab_mean))
    density = ((mean * examples.count if kind == "binary" else slab_count) + 0.1) / (examples.count + 0.2)
    min_precision = -np.inf if least_precision is None else least_precision
    return Marginals(match_moments(kind, density, slab_mean, slab_variance, low, high, min_precision), unit, offset)


@dataclass(frozen=True, eq=False)
class UnitPrior[StateT](LearnedPrior[StateT]):
    """A learned prior whose entries are units."""

    def _with_marginals(self, examples: Examples, marginals: Marginals, arrays: NamedArrays) -> Self:
        layer, unit, offset = marginals
        arrays = arrays | examples.compute_moment_arrays(offset, unit) | {"visible": layer.parameters}
        bounds = [layer.low, layer.high] if layer.is_bounded else []
        return self._with_parameters(examples, unit, offset, arrays, visible_kind=layer.kind, bounds=bounds)

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        checks.check_choice("visible_kind", self._visible.kind, KINDS)
        return super()._get_array_shapes(size) | {"visible": (3, size)}

    @cached_property
    def _visible(self) -> Layer:
        facts, arrays = self._get_parameters()
        return Layer(facts["visible_kind"], arrays["visible"].copy(), *map(float, facts["bounds"]))

    def _compute_natural_parameters(self, evidence: Evidence) -> tuple[Array, Array]:
        """Return A and B of Tramel et al. (2016)."""
        noisy = evidence.noisy - self._shift if self._shift else evidence.noisy
        return evidence.precision, evidence.precision * noisy

    def _create_estimate(self, mean: Array, variance: Array) -> Estimate:
        return Estimate(mean + self._shift if self._shift else mean, variance)


@dataclass(frozen=True, eq=False)
class Factorized(UnitPrior[None]):
    """Independent entries, each with its own unit, fitted by maximum likelihood.

    Args:
        visible: The kind of unit: one of `units.KINDS`, or "auto" as for `GRBM`.
        least_precision: A lower bound on the slabs' precision, as for `GRBM`.
    """

    visible: str = "auto"
    least_precision: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("visible", self.visible, ("auto", *KINDS))

    @cached_property
    def traits(self) -> StepTraits:
        return self._create_traits(IterationDefaults(max_iterations=200), entry_precision=True, supports_devices=True)

    def fit(self, X: Any) -> Self:
        """Return a prior fitted to the `(examples, *signal_shape)` array `X`.

        Raises:
            ValueError: If `X` is not finite, or has fewer than 5 examples.
        """
        examples = as_training_examples(X)
        return self._with_marginals(examples, fit_marginals(examples, self.visible, self.least_precision), {})

    def initialize_state(self, batch: Batch) -> tuple[Estimate, None]:
        return self._get_marginal_estimate(batch), None

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        return self._create_estimate(*self._visible.moments(*self._compute_natural_parameters(evidence))[1:]), None

    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: None) -> Array | None:
        layer = self._visible
        return sigmoid(layer.moments(*self._compute_natural_parameters(evidence)).log_slab) if layer.has_spike else None

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw `count` signals, as a `(count, *signal_shape)` array."""
        field = np.zeros((checks.check_integer("count", count), self._visible.size), np.float32)
        return self._denormalize(self._visible.sample(field, np.random.default_rng(seed)))
