"""Training examples: validated once, then read in blocks, so that they may stay on disk."""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ampkit.backend import checks
from ampkit.backend.fingerprint import compute_fingerprint
from ampkit.backend.types import Array, Shape

MIN_GROUP_SIZE = 5  # Every vector that a prior stores is a statistic of at least this many examples.
_BLOCK_ENTRIES = 1 << 21  # Entries per read: memory against the overhead of a read.
_SAMPLE_ENTRIES = 200_000  # Entries from which the background value is estimated.
_MIN_BACKGROUND_FRACTION = 0.15  # The frequency at which a non-zero value counts as the background.
_MIN_SPARSITY = 0.05  # The fraction of background entries above which a prior gets a spike.
_REFERENCE_COUNT = 128  # Examples against which all are first screened for isolation: precision against time.
_ISOLATION_RATIO = 0.05  # Of the median support. A larger ratio would also exclude the tails of the distribution.
_MAX_WINDOW_OVERLAP = 16  # Windows that contain one sample. More are nearly duplicates.
_MAX_WINDOW_COUNT = 50_000  # Accuracy against training time.


class Examples:
    """Rows of an array, memory map, sparse matrix or HDF5 dataset, with their range and moments.

    Args:
        X: `(examples, *signal_shape)` real values.
        min_count: The minimum number of examples.
        shape: The shape of one signal, if `X` is flat.
        indices: The sorted rows of `X` to use. The default is all.

    Raises:
        TypeError: If `X` is not real.
        ValueError: If `X` is ragged, masked or not finite, or has too few examples.
    """

    def __init__(
        self, X: Any, min_count: int = MIN_GROUP_SIZE, shape: Shape | None = None, indices: Array | None = None
    ) -> None:
        if np.ma.is_masked(X):
            raise ValueError("X must have no masked entries")
        if hasattr(X, "tocsr"):
            X = X.tocsr()
        elif hasattr(X, "to_numpy") or not isinstance(getattr(X, "dtype", None), np.dtype):
            try:
                X = np.asarray(X)
            except ValueError:
                shapes = sorted({np.shape(example) for example in X})
                raise ValueError(f"X must contain examples of one shape, got shapes {shapes[:4]}") from None
        if X.dtype.kind not in "biuf":
            raise TypeError(f"X must contain real numbers, in examples of one shape, got dtype {X.dtype}")
        if len(X.shape) < 2 or 0 in X.shape:
            raise ValueError(f"X must be a non-empty (examples, *signal_shape) array, got shape {X.shape}")
        self.source, self._indices = X, indices
        self.excluded_count = 0  # Isolated examples, which `as_training_examples` removed.
        self.count: int = X.shape[0] if indices is None else len(indices)
        if self.count < min_count:
            raise ValueError(f"X must contain at least {min_count} examples, got {self.count}")
        self.shape: Shape = shape or tuple(X.shape[1:])
        self.size = prod(self.shape)
        if self.size != prod(X.shape[1:]):
            raise ValueError(f"X must contain examples of shape {shape}, got {X.shape[1:]}")
        self._compute_statistics()

    def _compute_statistics(self) -> None:
        # The background is the value that examples often take exactly: zero, or else the most frequent one.
        sample = self.draw(max(2, _SAMPLE_ENTRIES // self.size), np.random.default_rng(0))
        values, counts = np.unique(sample, return_counts=True)
        is_frequent = counts.max() > _MIN_BACKGROUND_FRACTION * sample.size and len(values) > 1
        self.background = float(values[counts.argmax()] * (is_frequent and np.mean(sample == 0) <= _MIN_SPARSITY))
        # Moments about one example and relative to the sample's peak neither cancel nor underflow.
        origin, peak = self.read_rows(slice(0, 1))[0], float(np.abs(values).max()) or 1.0
        total, squares, background_count = np.zeros((3, self.size))
        self.low, self.high = np.inf, -np.inf
        for block in self.iterate_blocks():
            low, high = block.min(), block.max()
            if not np.isfinite([low, high, peak]).all():
                raise ValueError("X must be finite, got NaN or infinity")
            self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
            background_count += (block == self.background).sum(0)
            block -= origin
            block /= peak
            total += block.sum(0)
            squares += np.einsum("ij,ij->j", block, block)
        variance = np.maximum(squares / self.count - (total / self.count) ** 2, 0)
        self.mean: Array = origin + peak * total / self.count
        self.std: Array = peak * np.sqrt(variance)
        self.scale = peak * float(np.sqrt(variance.mean() + np.var(self.mean / peak))) or abs(self.high) or 1.0
        self.background_fraction: Array = background_count / self.count
        self.is_sparse = bool(self.background_fraction.mean() > _MIN_SPARSITY)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the shape and of every value, in order."""
        return compute_fingerprint(self.shape, [compute_fingerprint(block) for block in self.iterate_blocks()])

    @cached_property
    def isolated_indices(self) -> Array:
        """The indices of the examples that a mean, a principal axis or a weight vector could reproduce.

        The support of a centered example x is Σ (x·y)² / |x|⁴ over the other examples y: how many copies of x their
        energy along x amounts to. An isolated example has too little for a group, and far less than is typical.
        """
        rng = np.random.default_rng(0)
        indices = np.sort(rng.choice(self.count, min(self.count, _REFERENCE_COUNT), replace=False))
        reference = self.read_rows(indices)
        center = np.median(reference, 0)
        reference = (reference - center) / self.scale
        trimmed_count = min(MIN_GROUP_SIZE - 2, (len(indices) - 1) // 5)  # A few copies are not yet a group.
        support, start = np.empty(self.count), 0
        for block in self.iterate_blocks():
            block, rows = (block - center) / self.scale, np.arange(start, start := start + len(block))
            overlaps = np.sort(np.square(block @ reference.T * (rows[:, None] != indices)), 1)
            total, squared_energy = overlaps[:, : len(indices) - trimmed_count].sum(1), np.vecdot(block, block) ** 2
            support[rows] = np.divide(total, squared_energy, out=np.full(len(rows), np.inf), where=squared_energy > 0)
        support *= self.count / len(indices)
        candidates = np.flatnonzero(support < min(MIN_GROUP_SIZE - 1, _ISOLATION_RATIO * float(np.median(support))))
        # A rare class can be missing from the reference, so the candidates are compared with all examples.
        support, row_count = np.zeros(len(candidates)), max(1, _BLOCK_ENTRIES // max(self.size, _REFERENCE_COUNT**2))
        for block in self.iterate_blocks() if len(candidates) else ():
            block, pending = (block - center) / self.scale, np.flatnonzero(support < MIN_GROUP_SIZE)
            for start in range(0, len(pending), row_count):
                rows = pending[start : start + row_count]
                vectors = (self.read_rows(candidates[rows]) - center) / self.scale
                # Each term is capped at one copy, so that a larger outlier does not count as a group.
                support[rows] += np.minimum((vectors @ block.T / np.vecdot(vectors, vectors)[:, None]) ** 2, 1).sum(1)
        return candidates[support < MIN_GROUP_SIZE]

    def create_shifted_windows(self) -> Examples | None:
        """If the rows are consecutive pieces of one recording, return its overlapping windows; otherwise None."""
        if len(self.shape) > 1 or self.size < _MAX_WINDOW_OVERLAP:
            return None
        rows = self.read_rows(slice(None))
        is_joined = np.diff(np.arange(self.count) if self._indices is None else self._indices) == 1
        boundary_step, inner_step, row_span = (
            np.abs(differences).sum() / max(differences.size, 1)
            for differences in ((rows[1:, 0] - rows[:-1, -1])[is_joined], np.diff(rows), rows[:, 0] - rows[:, -1])
        )
        if is_joined.sum() < MIN_GROUP_SIZE or not boundary_step < min(2 * inner_step, row_span / 2):
            return None
        windows, stride = split_recording(rows.ravel(), self.size)
        start_rows = np.arange(len(windows)) * stride // self.size
        return Examples(windows, indices=np.flatnonzero(np.append(is_joined, False)[start_rows]))

    def select(self, indices: Array) -> Examples:
        """Return the examples at the sorted `indices`, without a copy."""
        subset = Examples(self.source, 1, self.shape, indices if self._indices is None else self._indices[indices])
        subset.excluded_count = self.excluded_count
        return subset

    def read_rows(self, indices: Array | slice) -> Array:
        """Return a new float64 (rows, size) array. HDF5 needs `indices` sorted and unique."""
        block = self.source[indices if self._indices is None else self._indices[indices]]
        return np.array(block.toarray() if hasattr(block, "toarray") else block, float).reshape(-1, self.size)

    def iterate_blocks(self) -> Iterator[Array]:
        """Yield all examples, as new (rows, size) arrays."""
        row_count = max(1, _BLOCK_ENTRIES // self.size)
        for start in range(0, self.count, row_count):
            yield self.read_rows(slice(start, start + row_count))

    def draw(
        self,
        count: int,
        rng: np.random.Generator,
        dtype: DTypeLike = np.float64,
        center: Array | float = 0.0,
        unit: float = 1.0,
    ) -> Array:
        """Return (x - center) / unit for up to `count` distinct examples, in storage order."""
        indices = np.sort(rng.choice(self.count, min(count, self.count), replace=False))
        sample, row_count = np.empty((len(indices), self.size), dtype), max(1, _BLOCK_ENTRIES // self.size)
        for start in range(0, len(indices), row_count):
            sample[start : start + row_count] = (self.read_rows(indices[start : start + row_count]) - center) / unit
        return sample

    def compute_moment_arrays(self, offset: float, unit: float) -> dict[str, Array]:
        """Return the "mean" and "variance" of (x - offset) / unit, as a prior stores them."""
        mean, variance = (self.mean - offset) / unit, (self.std / unit) ** 2 + 1e-8
        return {"mean": mean.astype(np.float32), "variance": variance.astype(np.float32)}


def as_examples(X: Any, min_count: int = MIN_GROUP_SIZE) -> Examples:
    """Return `X` as `Examples`, validating it unless it already is one with at least `min_count` rows."""
    if not isinstance(X, Examples):
        return Examples(X, min_count)
    return X if X.count >= min_count else Examples(X.source, min_count, X.shape, X._indices)


def as_training_examples(X: Any, min_count: int = MIN_GROUP_SIZE) -> Examples:
    """Return `X` as `Examples` without the isolated ones, which a prior that learned from them would disclose."""
    examples = as_examples(X, min_count)
    # One outlier can support another, so repeat until none is left.
    while len(isolated := examples.isolated_indices):
        if examples.count - len(isolated) < MIN_GROUP_SIZE:
            raise ValueError(f"X must contain at least {MIN_GROUP_SIZE} examples that are not outliers, got fewer")
        examples = examples.select(np.setdiff1d(np.arange(examples.count), isolated))
        examples.excluded_count += len(isolated)
    return examples


def split_recording(recording: Any, window: int) -> tuple[Array, int]:
    """Return overlapping windows of one long recording as examples, without a copy.

    Args:
        recording: `(samples,)`, or `(samples, channels)`. A single row or column counts as `(samples,)`.
        window: Samples per window.

    Returns:
        A read-only `(examples, window)` or `(examples, window, channels)` view, and the stride in samples.

    Raises:
        ValueError: If `recording` has more than two axes, or is shorter than four windows.
    """
    window, samples = checks.check_integer("window", window), np.asanyarray(recording).squeeze()
    if np.ma.is_masked(samples):
        raise ValueError("the recording must have no masked entries")
    if samples.ndim not in (1, 2) or len(samples) < 4 * window:
        raise ValueError(
            f"with window={window}, expected a (samples,) or (samples, channels) recording of at least "
            f"{4 * window} samples, got shape {np.shape(recording)}"
        )
    stride = max(-(-window // _MAX_WINDOW_OVERLAP), -(-len(samples) // _MAX_WINDOW_COUNT))
    stride |= 1  # An even stride would see only some phases of a signal with an even period.
    windows = np.lib.stride_tricks.sliding_window_view(samples, window, 0)[::stride]
    return np.moveaxis(windows, -1, 1), stride
