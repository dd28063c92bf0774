"""The contract of a channel: how a measurement y arises from z = A x."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, cast

import numpy as np

from ampkit.backend.types import Array, NamedArrays


class Channel[StateT = Any](ABC):
    """Works in the user's units on (batch, M) float64 arrays. Gaussian noise of `noise_var` comes before it.

    A subclass writes `posterior` and `_draw`. One that learns parameters from y keeps them in a `NamedTuple` state.
    """

    # "parts": a complex z's real and imaginary parts are observed apart, so the methods below see real arrays.
    # "whole": it gives one real y for a real or complex z. "never": z must be real.
    complex_mode: ClassVar[str] = "parts"
    min_variance: ClassVar[float] = 1e-12  # Relative to the mean of |z|².
    damping: ClassVar[float] = 0.0
    max_noise_share: ClassVar[float] = 0.5  # Learned noise above this share of |z|² means "does not fit".
    shows_scale: ClassVar[bool] = True
    shows_phase: ClassVar[bool] = True
    adds_noise: ClassVar[bool] = False  # Whether it is a full model of the noise, leaving none to learn.

    def check(self, y: Array) -> None:  # noqa: B027
        """Raise `ValueError` for measurements that this channel cannot produce."""

    def begin(self, y: Array) -> StateT:
        """Return the first state: None, or the parameters to learn, with one row per signal."""
        return cast(StateT, None)

    def update_state(self, y: Array, mean: Array, variance: Array, state: StateT) -> StateT:
        """Return the state after one step of learning, given the arguments of `posterior`."""
        return state

    def get_learned_parameters(self, state: StateT) -> NamedArrays:
        """Return its entries of `Result.learned`, one row per signal."""
        return {}

    def rough(self, y: Array) -> tuple[Array, Array | float]:
        """Return a first estimate of z, and the variance of its error."""
        return y, 0.0

    def compute_noise_variance(self, z: Array) -> Array | None:
        """Return the variance of `rough` at each z, if `rough` is z plus noise of zero mean. Otherwise return None."""
        return None

    def compute_saturation_bounds(self, y: Array) -> tuple[Array, Array] | None:
        """Return the lower and upper bounds on z that saturated values of `y` imply, or None if it never saturates."""
        return None

    @abstractmethod
    def posterior(self, y: Array, mean: Array, variance: Array, state: StateT) -> tuple[Array, Array]:
        """The mean and variance of z given y, where z ~ N(mean, variance) beforehand."""

    @abstractmethod
    def _draw(self, z: Array, rng: np.random.Generator) -> Array: ...

    def sample(self, z: Array, seed: int | np.random.Generator = 0) -> Array:
        """Simulate the measurements of `z = A x`."""
        z, rng = np.asarray(z), np.random.default_rng(seed)
        if np.iscomplexobj(z) and self.complex_mode == "parts":
            return self._draw(np.ascontiguousarray(z, complex).view(float), rng).view(complex)
        return self._draw(z, rng)

    def imitate(self, z: Array, rng: np.random.Generator) -> Array:
        """`sample`, as near as it can come while some of its parameters are still to be learned."""
        return self.sample(z, rng)


def reject_invalid(y: Array, is_invalid: Array, channel: Channel, expected: str) -> None:
    """Raise `ValueError` for the first value of `y` that `is_invalid` marks."""
    if is_invalid.any():
        name = type(channel).__name__
        raise ValueError(f"y contains {y[is_invalid][0]:g}, which {name} cannot produce: expected {expected}")
