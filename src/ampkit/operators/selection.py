"""A fixed selection of columns, and its adjoint, on any device."""

from functools import cached_property

import numpy as np

from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.types import Array


class Selection:
    """The distinct columns `indices` of rows with `size` entries."""

    def __init__(self, indices: Array, size: int) -> None:
        self.indices = indices
        self.size = size
        self._indices = Constant(indices)

    def gather(self, rows: Array) -> Array:
        """(batch, size) to (batch, selected)."""
        return get_namespace(rows).take(rows, self._indices.match(rows), axis=1)

    def scatter(self, values: Array) -> Array:
        """(batch, selected) to (batch, size), with zeros in the other columns."""
        if (xp := get_namespace(values)) is not np:  # The array API cannot assign through indices.
            padded = xp.concat([values, xp.zeros_like(values[:, :1])], axis=1)
            return xp.take(padded, self._sources.match(values), axis=1)
        rows = np.zeros((len(values), self.size), values.dtype)
        for row, row_values in zip(rows, values, strict=True):
            row[self.indices] = row_values
        return rows

    @cached_property
    def _sources(self) -> Constant:
        sources = np.full(self.size, len(self.indices))
        sources[self.indices] = np.arange(len(self.indices))
        return Constant(sources)
