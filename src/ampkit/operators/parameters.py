"""The contract of an operator whose parameters are learned from the measurements, between a solver's passes."""

from collections.abc import Mapping
from math import inf
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, runtime_checkable

from ampkit.backend.types import Array
from ampkit.operators.base import Operator


class SensorFit(NamedTuple):
    """One signal's measurement model, `y = operator(x) + noise`, in the user's units.

    Attributes:
        operator: Has the shape of the operator that was fitted. The next refit calls its `fit_parameters`.
        y: `(1, M)` measurements, corrected for whatever `operator` leaves out, such as offsets and gains.
        weights: `(M,)` relative precisions, with 0 for a measurement that carries no information. None means ones.
        lower_bound: A physical bound on a real signal, which the solver applies where the data agree with it.
        model_error: The structured residual over the most that a right model leaves. Above 1 is `does not fit`.
        learned: Entries for `Result.learned`. "misfit_cause" names the likely cause of a `model_error` above 1.
        support: `(N,)` booleans, outside which the signal is zero. None means everywhere.
        max_noise_var: The noise variance that redundant measurements show, at a weight of 1. Learned noise is held to
            it, so that texture is not taken for noise.
    """

    operator: Operator
    y: Array
    weights: Array | None = None
    lower_bound: float | None = None
    model_error: float = 0.0
    learned: Mapping[str, Any] = MappingProxyType({})
    support: Array | None = None
    max_noise_var: float = inf


@runtime_checkable
class SupportsParameters(Protocol):
    def fit_parameters(self, y: Array, estimate: Array | None) -> SensorFit:
        """Refit to the raw `(1, M)` measurements, given the `(1, N)` estimate, which is None before the first pass.

        The arrays are NumPy's, in the user's units. The operator is not modified: the fit holds a new one, or itself.
        """
