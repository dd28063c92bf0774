"""Base classes of priors: settings, learned arrays and saving."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from ampkit.annealing import Gaussian
from ampkit.backend import checks
from ampkit.backend.types import Array, NamedArrays, PathName, Shape
from ampkit.io.tensors import write_tensors
from ampkit.priors.examples import Examples
from ampkit.priors.subspace import prepare_linear_estimate
from ampkit.steps import (
    Batch,
    Estimate,
    InitialEstimate,
    IterationDefaults,
    LinearModel,
    Measurements,
    SignalStep,
    StepTraits,
)

_SYNTHETIC_SIGNAL_COUNT = 24  # Estimates a mean error to about 20%; more would slow a solver's calibration.
_MIN_DIAGONAL_FRACTION = 0.02  # Of each entry's variance. It keeps the low-rank covariance well conditioned.
_MIN_ERROR_BAR = 0.03  # Relative to the signal. Iterating a learned prior further gains nothing.


@dataclass(frozen=True, eq=False)
class Prior[StateT = Any](SignalStep[StateT]):
    """A signal step with a probability model. Its dataclass fields are its settings."""

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of the constructor, as JSON values."""
        return {item.name: np.asarray(getattr(self, item.name)).tolist() for item in fields(self) if item.repr}

    def _get_parameters(self) -> tuple[dict[str, Any], NamedArrays]:
        return {}, {}

    def save(self, path: PathName) -> None:
        """Write the prior atomically to `path`, as a safetensors file that `ampkit.load_prior` reads.

        Raises:
            ValueError: If the prior is not fitted.
            OSError: If `path` is not writable.
        """
        facts, arrays = self._get_parameters()
        write_tensors(path, "prior", {"family": type(self).__name__, "settings": self.settings, "facts": facts}, arrays)


@dataclass(frozen=True, eq=False)
class LearnedPrior[StateT = Any](Prior[StateT]):
    """A prior that `fit` learns from examples. `fit` returns a new, fitted prior and does not modify this one.

    It models (x - offset) / unit. `facts` contains those two, the signal's shape, and notes such as a data credit.
    """

    facts: dict[str, Any] = field(default_factory=dict, repr=False, kw_only=True)
    arrays: NamedArrays = field(default_factory=dict, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        for array in self.arrays.values():
            array.flags.writeable = False

    def _with_parameters(
        self, examples: Examples, unit: float, offset: float, arrays: NamedArrays, **facts: Any
    ) -> Self:
        facts |= {"shape": list(examples.shape), "unit": unit, "offset": offset}
        return replace(self, facts=facts | {"excluded_example_count": examples.excluded_count}, arrays=arrays)

    def _get_array_shapes(self, size: int) -> dict[str, Shape]:
        """Return the shape of each required array. -1 matches any length."""
        return {"mean": (size,), "variance": (size,)} | ({"factors": (-1, size)} if "factors" in self.arrays else {})

    def restore(self, facts: dict[str, Any], arrays: NamedArrays) -> Self:
        """Return this prior with `facts` and `arrays` from a file. The kernels do not check shapes, so this does."""
        prior = replace(self, facts=facts, arrays=arrays)
        checks.check_shape("shape", facts["shape"])
        checks.check_number("unit", facts["unit"], 0, ends="(]")
        checks.check_number("offset", facts["offset"])
        for name, expected in prior._get_array_shapes(prod(facts["shape"])).items():
            if name not in arrays:
                raise ValueError(f"it lacks {name!r}")
            actual = arrays[name].shape
            if len(actual) != len(expected) or any(e not in (-1, a) for e, a in zip(expected, actual, strict=True)):
                raise ValueError(f"array {name!r} has shape {actual}, expected {expected}")
        return prior

    def with_notes(self, **notes: Any) -> Self:
        """Return a copy with these JSON values added to `facts`, such as the source of its examples."""
        return replace(self, facts=self.facts | notes)

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}  # Without cached properties.

    def _get_parameters(self) -> tuple[dict[str, Any], NamedArrays]:
        if not self.arrays:
            family = type(self).__name__
            raise ValueError(f"prior {family} is not fitted: use the prior that {family}(...).fit(X) returns")
        return self.facts, self.arrays

    @property
    def signal_shape(self) -> Shape:
        """The shape of the examples."""
        return tuple(self._get_parameters()[0]["shape"])

    @property
    def unit(self) -> float:
        """The scale of the examples."""
        return float(self._get_parameters()[0]["unit"])

    @property
    def comparison(self) -> list[dict[str, Any]]:
        """For a prior from `learn_prior`: each candidate's family, settings, held-out MSE and training seconds."""
        return list(self.facts.get("comparison", []))

    def _create_traits(self, defaults: IterationDefaults, **changes: Any) -> StepTraits:
        defaults = replace(defaults, min_error_bar=_MIN_ERROR_BAR)
        return replace(
            StepTraits(self.signal_shape, self.unit, is_real=True, single_precision=True, defaults=defaults), **changes
        )

    @cached_property
    def _shift(self) -> float:
        """The offset in working units."""
        return float(np.float32(self._get_parameters()[0]["offset"] / self.unit))

    def _normalize(self, X: Any) -> Array:
        values, shape = checks.check_array("X", X), self.signal_shape
        if not any(accepted in (values.shape, values.shape[1:]) for accepted in (shape, (prod(shape),))):
            raise ValueError(f"X must have shape {shape}, or be a batch of such, got {values.shape}")
        return np.asarray((values.reshape(-1, prod(shape)) - self.facts["offset"]) / self.unit, np.float32)

    def _denormalize(self, values: Array) -> Array:
        return np.reshape(values.astype(float) * self.unit + self.facts["offset"], (-1, *self.signal_shape))

    @cached_property
    def gaussian(self) -> Gaussian | None:
        """The mean and a low-rank covariance of the examples in working units, if the prior stores them."""
        if "factors" not in self.arrays:
            return None
        factors, variance = self.arrays["factors"].astype(np.float32), self.arrays["variance"]
        diagonal = np.maximum(variance - (factors**2).sum(0), _MIN_DIAGONAL_FRACTION * variance)
        return Gaussian(self.arrays["mean"] + self._shift, diagonal, factors)

    @abstractmethod
    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw `count` signals, as a `(count, *signal_shape)` array."""

    @cached_property
    def synthetic_signals(self) -> Array | None:
        if self.gaussian is None:
            return None
        return self.sample(_SYNTHETIC_SIGNAL_COUNT).reshape(_SYNTHETIC_SIGNAL_COUNT, -1)

    def prepare_initial_estimate(self, model: LinearModel) -> Callable[[Measurements], InitialEstimate] | None:
        if self.gaussian is None or model.spec.shape != self.signal_shape:
            return None
        return prepare_linear_estimate(model, self.gaussian)

    def _get_marginal_estimate(self, batch: Batch) -> Estimate:
        return batch.create_estimate(self.arrays["mean"] + self._shift, self.arrays["variance"])
