"""The prior that `recover` learns from each signal's own measurements."""

from dataclasses import dataclass

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import cast_like, create_full, square_magnitude, sum_segments
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.base import Prior
from ampkit.steps import MIN_POWER, Batch, Estimate, Evidence, SignalSpec, StepTraits
from ampkit.units.mixture import Mixture, mixture_posterior
from ampkit.units.responsibilities import compute_slab_probability

_FIXED_POINT_STEP_COUNT = 40  # EM steps in `denoise`: accuracy against time.
# The ratio between the initial variances of successive components. Groups such as subbands have heavier tails.
_VARIANCE_RATIO, _GROUP_VARIANCE_RATIO = 3.0, 6.0
# Pseudo-observations that regularise EM: fewer adapt faster, more keep a component from collapsing.
_WEIGHT_PSEUDO_COUNT, _MEAN_PSEUDO_COUNT = 0.1, 2


@dataclass(frozen=True)
class SparseMixture(Prior[Mixture | None]):
    """A spike at zero and a few Gaussians, refitted by expectation-maximization at every iteration.

    Args:
        components: The number of Gaussians.
        nonnegative: Whether to fold them onto x ≥ 0.
        groups: Boundaries, from 0 to N, of runs of entries that each get a mixture of their own.
    """

    components: int = 3
    nonnegative: bool = False
    groups: tuple[int, ...] | None = None

    traits = StepTraits(is_separable=True, entry_precision=True, supports_devices=True)

    def __post_init__(self) -> None:
        checks.check_integer("components", self.components, 1, 64)

    def _get_edges(self, spec: SignalSpec) -> Array:
        return np.array(self.groups or (0, spec.size))

    def check(self, spec: SignalSpec) -> None:
        edges = self._get_edges(spec)
        if edges[0] != 0 or edges[-1] != spec.size or (np.diff(edges) < 1).any():
            raise ValueError(f"groups must increase from 0 to {spec.size}, got {self.groups}")
        if self.nonnegative and spec.is_complex:
            raise ValueError("a non-negative prior describes real signals: pass complex_signal=False")

    def _initialize_mixture(self, power: Array, spec: SignalSpec) -> Mixture:
        """Return a mixture of density M / 2N with the (batch, groups) mean square `power`."""
        density = float(np.clip(spec.rate / 2, 0.01, 0.5))
        ratios = (_GROUP_VARIANCE_RATIO if self.groups else _VARIANCE_RATIO) ** np.arange(self.components)
        fractions = ratios**-0.5 / (ratios**-0.5).sum()
        variances = power[..., None] * cast_like(np.append(0, ratios / (density * fractions @ ratios)), power)
        weights = create_full(variances.shape, np.append(1 - density, density * fractions), float, power)
        return Mixture(weights, get_namespace(power).zeros_like(variances), variances)

    def initialize_state(self, batch: Batch) -> tuple[Estimate, Mixture | None]:
        spec, estimate = batch.spec, batch.create_estimate(0.0, batch.power)
        # Groups differ in power by orders of magnitude, so they are initialised from the first evidence.
        return estimate, None if self.groups else self._initialize_mixture(batch.power, spec)

    def step(self, evidence: Evidence, batch: Batch, state: Mixture | None) -> tuple[Estimate, Mixture]:
        edges = self._get_edges(batch.spec)
        if state is None:
            xp, shape = get_namespace(evidence.noisy), evidence.noisy.shape
            power, noise_var = (
                sum_segments(xp.broadcast_to(xp.astype(values, xp.float64), shape), edges)
                / cast_like(np.diff(edges), batch.power)
                for values in (square_magnitude(evidence.noisy), 1 / xp.maximum(evidence.precision, 1e-20))
            )
            state = self._initialize_mixture(xp.maximum(power - noise_var, 0.1 * power) + MIN_POWER, batch.spec)
        mean, variance, statistics = mixture_posterior(state, *evidence, edges, self.nonnegative)
        return Estimate(mean, variance), self._update_mixture(state, *statistics)

    def _update_mixture(self, previous: Mixture, counts: Array, sums: Array, square_sums: Array) -> Mixture:
        """The maximization step."""
        xp = get_namespace(counts)
        slab_sum, slab_count = (xp.sum(values[..., 1:], axis=-1, keepdims=True) for values in (square_sums, counts))
        means = xp.zeros_like(sums) if self.nonnegative else sums / (counts + _MEAN_PSEUDO_COUNT)
        # One pseudo-observation near the slab's overall power keeps a component from collapsing onto a few values.
        regularizer = xp.sqrt(xp.maximum(slab_sum / (slab_count + 1e-12) * previous.variances, 0.0))
        scatter = square_sums - 2 * xp.real(xp.conj(means) * sums) + counts * square_magnitude(means)
        variances = xp.maximum((scatter + regularizer) / (counts + 1), MIN_POWER)
        means[..., 0], variances[..., 0] = 0, 0
        weights = counts + _WEIGHT_PSEUDO_COUNT
        return Mixture(weights / xp.sum(weights, axis=-1, keepdims=True), means, variances)

    def step_to_fixed_point(self, evidence: Evidence, batch: Batch, state: Mixture | None) -> Estimate:
        for _ in range(_FIXED_POINT_STEP_COUNT):
            estimate, state = self.step(evidence, batch, state)
        return estimate

    def compute_inclusion_probability(self, evidence: Evidence, batch: Batch, state: Mixture | None) -> Array | None:
        return state and compute_slab_probability(state, *evidence, self._get_edges(batch.spec), self.nonnegative)

    def get_learned_parameters(self, batch: Batch, state: Mixture | None) -> NamedArrays:
        spec, unit = batch.spec, batch.unit[..., None]
        sizes = np.diff(self._get_edges(spec))
        weights, means, variances = state or self._initialize_mixture(batch.power.repeat(len(sizes), 1), spec)
        parameters = {
            "weights": weights,
            "means": (means * unit).astype(np.result_type(spec.dtype, float)),
            "variances": variances * unit**2,
        }
        density = 1 - weights[..., 0] @ sizes / spec.size
        return {"density": density} | {name: part if self.groups else part[:, 0] for name, part in parameters.items()}
