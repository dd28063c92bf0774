"""Spatially coupled matrices, which let AMP recover a signal from close to its information dimension."""

from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import cast_like, repeat_columns, sum_segments
from ampkit.backend.devices import get_namespace
from ampkit.backend.threads import split_range
from ampkit.backend.types import Array
from ampkit.operators.base import Operator
from ampkit.operators.matrices import Matrix


def coupling_profile(blocks: int, behind: int = 2, ahead: float = 0.01) -> Array:
    """Relative variances: one on each diagonal block and the `behind` before it, and `ahead` on the next."""
    lag = np.subtract.outer(np.arange(blocks), np.arange(blocks))
    return np.where(lag == -1, ahead, (lag >= 0) & (lag <= behind))


class SpatiallyCoupled(Operator):
    """A band of Gaussian blocks. The first, measured at `seed_rate`, is solved first and starts a wave.

    The other blocks are measured at `bulk_rate`. Entries have variance `profile[row block, column block] / N`.

    Args:
        size: N, the signal's length.
        blocks: The number of blocks, at most `size`.
        seed_rate: Measurements per entry in the first block.
        bulk_rate: Measurements per entry in the others.
        seed: Seeds the entries.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, size: int, blocks: int = 5, seed_rate: float = 0.8, bulk_rate: float = 0.425, seed: int = 0
    ) -> None:
        size = checks.check_integer("size", size)
        self.columns = split_range(size, checks.check_integer("blocks", blocks, 1, size))
        seed_rate = checks.check_number("seed_rate", seed_rate, 0, ends="(]")
        self.rates = np.array([seed_rate] + [checks.check_number("bulk_rate", bulk_rate, 0, ends="(]")] * (blocks - 1))
        self.profile = coupling_profile(blocks)
        widths = np.array([part.stop - part.start for part in self.columns])
        self.heights = np.maximum(np.rint(self.rates * widths), 1).astype(int)
        super().__init__(size, int(self.heights.sum()))
        rng = np.random.default_rng(seed)
        self._strips: list[tuple[slice, slice, Matrix]] = []
        for height, row_stop, variances in zip(self.heights, np.cumsum(self.heights), self.profile, strict=True):
            block_indices = np.flatnonzero(variances)
            strip = rng.standard_normal((height, widths[block_indices].sum()), np.float32)
            strip *= np.repeat(np.sqrt(variances[block_indices] / size), widths[block_indices]).astype(np.float32)
            columns = slice(self.columns[block_indices[0]].start, self.columns[block_indices[-1]].stop)
            self._strips.append((slice(int(row_stop - height), int(row_stop)), columns, Matrix(strip)))
        self._variances = _BlockConstant(self.profile / size, self.heights, widths)

    def apply(self, x: Array) -> Array:
        return get_namespace(x).concat([strip.apply(x[:, columns]) for _, columns, strip in self._strips], axis=1)

    def apply_adjoint(self, y: Array) -> Array:
        x = get_namespace(y).zeros((y.shape[0], self.shape[1]), dtype=y.dtype, device=y.device)
        for rows, columns, strip in self._strips:
            x[:, columns] += strip.apply_adjoint(y[:, rows])
        return x

    def squared(self) -> Operator:
        return self._variances


class _BlockConstant(Operator):
    def __init__(self, values: Array, heights: Array, widths: Array) -> None:
        super().__init__(int(widths.sum()), int(heights.sum()))
        self.values, self.heights, self.widths = values, heights, widths

    @staticmethod
    def _multiply(x: Array, values: Array, input_sizes: Any, output_sizes: Any) -> Array:
        sums = sum_segments(x, np.append(0, np.cumsum(input_sizes)))
        return repeat_columns(sums @ cast_like(values, x), output_sizes)

    def apply(self, x: Array) -> Array:
        return self._multiply(x, self.values.T, self.widths, self.heights)

    def apply_adjoint(self, y: Array) -> Array:
        return self._multiply(y, self.values, self.heights, self.widths)
