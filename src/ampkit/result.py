"""What `recover` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ampkit.backend import checks
from ampkit.backend.types import Array, NamedArrays


class Status(StrEnum):
    """How a signal's run ended, from best to worst. Each compares equal to its text."""

    CONVERGED = "converged"
    UNDETERMINED = "undetermined"
    STEP_LIMIT = "step limit"
    DOES_NOT_FIT = "does not fit"
    DIVERGED = "diverged"


@dataclass(frozen=True)
class Result:
    """Recovered signals, in the units of the input. For a batch, every field but `history` has the signals first.

    Attributes:
        mean: The estimate.
        variance: Each entry's expected squared error, E|x - mean|².
        status: A `Status` per signal.
        iterations: The steps each signal took.
        solver: The solver that gave each signal's answer.
        misfit: The unexplained part of `y` over what the prior and the noise predict. Near 1 is a good fit.
        noise_var: The noise variance, as given or as learned.
        learned: Parameters learned from `y`. "model" names the model that was chosen without a prior, and
            "determined" says whether `y` identifies its parameters and the noise.
        history: "step", "sigma", "variance" and "residual", each `(iterations,)` or `(iterations, batch)`.
            Entries after a signal has stopped are NaN.
        inclusion_probability: Each entry's probability of being non-zero under a prior with a spike, otherwise None.
    """

    mean: Array
    variance: Array
    status: Any
    iterations: Any
    solver: Any
    misfit: Any
    noise_var: Any
    learned: dict[str, Any] = field(repr=False)
    history: NamedArrays = field(repr=False)
    inclusion_probability: Array | None = field(default=None, repr=False)
    _sampler: Callable[[int, int], Array] | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampler": None}  # It references the operator, which may be huge or not picklable.

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw signals from the posterior, to put an error bar on any function of the signal.

        It uses the `A` that was passed to `recover`, which must not have been modified since.

        Args:
            count: The number of draws.
            seed: Seeds them.

        Returns:
            A `(count, *mean.shape)` array.

        Raises:
            ValueError: If `count` is not positive, or this result has no posterior to draw from.
        """
        count, seed = checks.check_integer("count", count), checks.check_integer("seed", seed, 0)
        if self._sampler is None:
            raise ValueError(
                "this result has no posterior draws: sample needs a result of recover, neither lazy nor unpickled, "
                "without a channel, and with the default prior, SparseMixture or GaussBernoulli"
            )
        return self._sampler(count, seed)

    @property
    def converged(self) -> Any:
        """Whether each signal converged to an answer that fits the data."""
        return self.status == Status.CONVERGED.value


class Iterate(NamedTuple):
    """What a callback receives after each iteration, for the signals still running, with the signals first."""

    iteration: int
    indices: Array  # Their indices in the batch.
    mean: Array
    variance: Array
    noisy: Array  # The signal step's input: the signal plus nearly Gaussian noise.
    sigma: Array  # The solver's estimate of that noise's standard deviation, one per signal.
    solver: str
