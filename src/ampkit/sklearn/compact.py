"""A large dense feature matrix in one or four bytes per entry, which is never expanded as a whole."""

from dataclasses import dataclass, replace

import numpy as np

from ampkit.backend.types import Array

# Entries that are decoded at a time. The block stays in the cache.
BLOCK_ENTRY_COUNT = 2**18


def split_into_blocks(item_count: int, item_size: int, min_item_count: int = 1) -> list[slice]:
    """Split `range(item_count)` into slices of about `BLOCK_ENTRY_COUNT` entries."""
    step = max(BLOCK_ENTRY_COUNT // max(item_size, 1), min_item_count)
    return [slice(start, start + step) for start in range(0, item_count, step)]


@dataclass(frozen=True)
class CompactMatrix:
    """Entry (i, j) is `row_factors[i] * (codes[j, i] - offsets[j]) * factors[j]`.

    `codes` is uint8 or float32, and the other arrays are float32. A product has the precision of its other operand.
    """

    codes: Array
    offsets: Array
    factors: Array
    row_factors: Array

    __array_ufunc__ = None  # Makes `array @ self` call `__rmatmul__`.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_factors), len(self.codes)

    def scale_rows(self, row_factors: Array) -> CompactMatrix:
        """Return the matrix with each row multiplied by its factor. The codes are shared."""
        return replace(self, row_factors=(self.row_factors * row_factors).astype(np.float32))

    def decode(self, rows: slice, columns: slice | Array, dtype: np.typing.DTypeLike = np.float64) -> Array:
        """Return the entries `[rows, columns]` as an array."""
        block = self._decode_unscaled(rows, columns, dtype)
        block *= self.factors[columns, None]
        block *= self.row_factors[rows]
        return block.T

    def __matmul__(self, coefficients: Array) -> Array:
        scaled = coefficients.T * self.factors
        product = np.zeros((*coefficients.shape[1:], self.shape[0]), scaled.dtype)
        for rows, columns in self._split_into_tiles():
            product[..., rows] += scaled[..., columns] @ self._decode_unscaled(rows, columns, scaled.dtype)
        return (product * self.row_factors).T

    def __rmatmul__(self, vectors: Array) -> Array:
        scaled = vectors * self.row_factors
        product = np.zeros((*vectors.shape[:-1], self.shape[1]), scaled.dtype)
        for rows, columns in self._split_into_tiles():
            product[..., columns] += scaled[..., rows] @ self._decode_unscaled(rows, columns, scaled.dtype).T
        return product * self.factors

    def _decode_unscaled(self, rows: slice, columns: slice | Array, dtype: np.typing.DTypeLike) -> Array:
        block = self.codes[columns, rows].astype(dtype)
        block -= self.offsets[columns, None]
        return block

    def _split_into_tiles(self) -> list[tuple[slice, slice]]:
        row_count, column_count = self.shape
        row_blocks = split_into_blocks(row_count, min(column_count, 64))
        column_blocks = split_into_blocks(column_count, min(row_count, row_blocks[0].stop))
        return [(rows, columns) for rows in row_blocks for columns in column_blocks]
