"""A mixture of Gaussians over whole signals, whose posterior has a closed form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape
from ampkit.priors.base import LearnedPrior
from ampkit.priors.examples import MIN_GROUP_SIZE, as_training_examples
from ampkit.priors.mixture_fit import fit_components
from ampkit.priors.mixture_posterior import Components, ExactPosterior, denoise_mixture, is_exact_posterior_affordable
from ampkit.priors.subspace import MAX_SAMPLE_ENTRIES
from ampkit.steps import (
    Batch,
    Estimate,
    Evidence,
    ExactSolution,
    IterationDefaults,
    LinearModel,
    Measurements,
    StepTraits,
)


@dataclass(frozen=True, eq=False)
class GaussianMixture(LearnedPrior[None]):
    """Gaussians fitted to clusters of the examples, with covariances whose eigenvalues are cross-validated.

    With Gaussian noise and up to a few hundred measurements, `recover` computes its posterior exactly.

    Args:
        components: Clusters in each partition. The default grows with the number of examples. A cluster of fewer
            than 5 examples is merged into its neighbours.
        rank: Each covariance has this rank, plus a multiple of the identity. The default is full rank if the prior
            then takes at most 64 MB, and otherwise 96.
        partitions: Independent clusterings, pooled into one mixture. Several smooth it when examples are few.
        shrinkage: Pseudo-examples per cluster that have the covariance of all clusters pooled.
        seed: Seeds the clustering.
    """

    components: int | None = None
    rank: int | None = None
    partitions: int | None = None
    shrinkage: float = 6.0
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("components", "rank", "partitions"):
            if getattr(self, name) is not None:
                checks.check_integer(name, getattr(self, name), 1, 100_000)
        checks.check_number("shrinkage", self.shrinkage, 0)

    @cached_property
    def traits(self) -> StepTraits:
        defaults = IterationDefaults(tolerance=0.05, max_iterations=100, misfit_limit=6.0)
        return self._create_traits(defaults, single_precision=self._components.dtype == np.float32)

    def fit(self, X: Any) -> Self:
        """Return a prior fitted to the `(examples, *signal_shape)` array `X`.

        Raises:
            ValueError: If `X` is not finite, or has fewer than 5 examples or fewer examples than `components`.
        """
        examples = as_training_examples(X)
        if (self.components or 1) > examples.count + examples.excluded_count:
            raise ValueError(
                f"X must contain at least {self.components} examples, one per component, got {examples.count}"
            )
        offset, unit = float(examples.mean.mean()), examples.scale
        count = max(self.components or 0, MIN_GROUP_SIZE, MAX_SAMPLE_ENTRIES // examples.size)
        data = examples.draw(count, np.random.default_rng(self.seed), np.float32, examples.mean, unit)
        components = fit_components(data, self.components, self.rank, self.partitions, self.shrinkage, self.seed)
        arrays = components._asdict() | examples.compute_moment_arrays(offset, unit)
        arrays["means"] = (components.means + (examples.mean - offset) / unit).astype(np.float32)
        return self._with_parameters(examples, unit, offset, arrays)

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        count, rank, dimension = self.arrays["axes"].shape
        shapes = {"weights": (count,), "floors": (count,), "means": (count, size), "axis_variances": (count, rank)}
        return super()._get_array_shapes(size) | shapes | {"basis": (dimension, size)}

    @cached_property
    def _components(self) -> Components:
        """In working units. The dtype of `means` and `basis` sets the precision of the arithmetic."""
        facts, arrays = self._get_parameters()
        stored = Components(*(arrays[name] for name in Components._fields))
        means = stored.means.astype(stored.dtype) + stored.dtype(facts["offset"] / self.unit)
        return stored._replace(means=means, basis=stored.basis.astype(stored.dtype, copy=False))

    def prepare_exact_posterior(self, model: LinearModel) -> Callable[[Measurements], ExactSolution] | None:
        return (
            ExactPosterior(self._components, model) if is_exact_posterior_affordable(self._components, model) else None
        )

    def initialize_state(self, batch: Batch) -> tuple[Estimate, None]:
        mean, variance, *_ = self._get_marginal_estimate(batch)
        return Estimate(mean.astype(batch.spec.dtype), variance.astype(batch.spec.dtype)), None

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        return denoise_mixture(self._components, evidence), None

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw `count` signals, as a `(count, *signal_shape)` array."""
        weights, _, basis, axes, axis_variances, floors = self._components
        rng = np.random.default_rng(seed)
        labels = rng.choice(len(weights), checks.check_integer("count", count), p=weights / weights.sum())
        scores = np.stack([(rng.standard_normal(axes.shape[1]) * np.sqrt(axis_variances[k])) @ axes[k] for k in labels])
        isotropic = np.sqrt(floors[labels, None]) * rng.standard_normal((count, basis.shape[1]))
        return self._denormalize(self.arrays["means"][labels] + scores @ basis + isotropic)
