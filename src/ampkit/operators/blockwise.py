"""Block compressed sensing: one matrix applied to every block of a signal."""

from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import select_rows
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.matrices import Matrix


class Blockwise(Operator):
    """One matrix on every block, in row-major order. The measurements are `(blocks, M)`, flattened.

    Args:
        matrix: `(M, prod(block_shape))`, acting on a block flattened in row-major order.
        shape: The signal's shape. It is zero-padded at the end of each axis to a whole number of blocks.
        block_shape: A block's shape. If it omits `channel_axis`, each channel is measured separately.
        channel_axis: The axis of `shape` that holds colour.

    Raises:
        ValueError: If `block_shape` does not match `shape` or the columns of `matrix`.
    """

    is_randomised = False

    def __init__(
        self, matrix: Any, shape: Shape | int, block_shape: Shape | int, *, channel_axis: int | None = None
    ) -> None:
        shape = checks.check_shape("shape", shape)
        block_shape = checks.check_shape("block_shape", block_shape)
        channel_axis = checks.check_axis("channel_axis", channel_axis, shape)
        if channel_axis is not None and len(block_shape) == len(shape) - 1:
            block_shape = (*block_shape[:channel_axis], 1, *block_shape[channel_axis:])
        if len(block_shape) != len(shape):
            raise ValueError(f"block_shape must have one length for each axis of shape {shape}, got {block_shape}")
        self.matrix = Matrix(checks.check_array("matrix", matrix))
        self.block_shape = block_shape
        if self.matrix.shape[1] != prod(block_shape):
            raise ValueError(
                f"matrix must have {prod(block_shape)} columns for block_shape {block_shape}, got {self.matrix.shape}"
            )
        self._counts = tuple(-(-length // side) for length, side in zip(shape, block_shape, strict=True))
        super().__init__(shape, prod(self._counts) * self.matrix.shape[0], channel_axis)
        self.is_complex = self.matrix.is_complex
        self._padded_shape = tuple(count * side for count, side in zip(self._counts, block_shape, strict=True))
        # Blocks that the border truncates in the same way share one submatrix, and so one decomposition.
        is_inside = self._split_blocks(np.ones((1, self.shape[1]), bool))
        _, first_indices, labels = np.unique(np.packbits(is_inside, 1), True, True, axis=0)
        self._groups = [
            (np.flatnonzero(labels == label), Matrix(self.matrix.array * is_inside[index]))
            for label, index in enumerate(first_indices)
        ]

    def _split_blocks(self, x: Array) -> Array:
        """(batch, N) to (batch * blocks, block size)."""
        xp = get_namespace(x)
        sides = np.ravel([self._counts, self.block_shape], "F").tolist()
        padded = xp.zeros((x.shape[0], *self._padded_shape), dtype=x.dtype, device=x.device)
        padded[:, *map(slice, self.signal_shape)] = xp.reshape(x, (-1, *self.signal_shape))
        tiled = xp.reshape(padded, (-1, *sides))
        order = 0, *range(1, tiled.ndim, 2), *range(2, tiled.ndim, 2)
        return xp.reshape(xp.permute_dims(tiled, order), (-1, prod(self.block_shape)))

    def _merge_blocks(self, blocks: Array) -> Array:
        xp = get_namespace(blocks)
        tiled = xp.reshape(blocks, (-1, *self._counts, *self.block_shape))
        order = 0, *np.arange(1, tiled.ndim).reshape(2, -1).ravel("F").tolist()
        padded = xp.reshape(xp.permute_dims(tiled, order), (-1, *self._padded_shape))
        return xp.reshape(padded[:, *map(slice, self.signal_shape)], (padded.shape[0], -1))

    def apply(self, x: Array) -> Array:
        return get_namespace(x).reshape(self.matrix.apply(self._split_blocks(x)), (x.shape[0], -1))

    def apply_adjoint(self, y: Array) -> Array:
        return self._merge_blocks(self.matrix.apply_adjoint(get_namespace(y).reshape(y, (-1, self.matrix.shape[0]))))

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        xp = get_namespace(residual)
        measurements = xp.reshape(residual, (-1, self.matrix.shape[0]))
        offsets = np.arange(0, measurements.shape[0], prod(self._counts))[:, None]
        rows = [(offsets + indices).ravel() for indices, _ in self._groups]
        solutions = [
            matrix.solve_regularized(select_rows(measurements, indices), ridge, tolerance)
            for indices, (_, matrix) in zip(rows, self._groups, strict=True)
        ]
        return self._merge_blocks(select_rows(xp.concat(solutions), np.argsort(np.concatenate(rows))))
