"""One operator for each plane of a volume or frame of a series."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from ampkit.backend.devices import get_namespace
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array
from ampkit.operators.base import Operator


class Stacked[PartT: Operator](Operator):
    """A block-diagonal operator: `parts[i]` measures index `i` of the signal's first axis.

    The parts have one signal shape and one field. Each solves its own systems, which keeps its arrays in the cache.
    """

    def __init__(self, parts: Sequence[PartT]) -> None:
        first = parts[0]
        edges = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()
        channel_axis = None if first.channel_axis is None else first.channel_axis + 1
        super().__init__((len(parts), *first.signal_shape), edges[-1], channel_axis)
        self.parts = parts
        self.is_complex = first.is_complex
        self.complex_signal = first.complex_signal
        self.is_randomised = first.is_randomised
        self._rows = [slice(*ends) for ends in pairwise(edges)]
        self._columns = [slice(*ends) for ends in pairwise(range(0, self.shape[1] + 1, first.shape[1]))]

    def _map_parts(self, function: Callable[[int], Array], like: Array) -> Array:
        xp = get_namespace(like)
        indices = range(len(self.parts))
        joined: Array = xp.concat(parallel_map(function, indices) if xp is np else list(map(function, indices)), axis=1)
        return joined

    def apply(self, x: Array) -> Array:
        return self._map_parts(lambda index: self.parts[index].apply(x[:, self._columns[index]]), x)

    def apply_adjoint(self, y: Array) -> Array:
        return self._map_parts(lambda index: self.parts[index].apply_adjoint(y[:, self._rows[index]]), y)

    def apply_normal(self, x: Array) -> Array:
        return self._map_parts(lambda index: self.parts[index].apply_normal(x[:, self._columns[index]]), x)

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        def solve_part(index: int) -> Array:
            part_start = None if start is None else start[:, self._columns[index]]
            return self.parts[index].solve_regularized(residual[:, self._rows[index]], ridge, tolerance, part_start)

        return self._map_parts(solve_part, residual)

    @property
    def mean_column_power(self) -> float | None:
        powers = [power for part in self.parts if (power := part.mean_column_power) is not None]
        return sum(powers) / len(powers) if len(powers) == len(self.parts) else None
