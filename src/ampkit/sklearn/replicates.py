"""How many independent observations the rows are. Rows that share their noise would imply that there is none."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import NearestNeighbors

from ampkit.backend.types import Array
from ampkit.sklearn.chains import WARM_UP_ITERATION_COUNT, build_sampler, run_chains
from ampkit.sklearn.design import build_design
from ampkit.sklearn.features import Features, Matrix
from ampkit.sklearn.sampler import Model

# Rows are compared in a random projection to this many dimensions, which changes their distances by about 10%.
SKETCH_SIZE = 64
# The distances that the neighbour search computes. With more rows, each is compared with those of similar projection.
MAX_DISTANCE_COUNT = 2**24
# A group of replicates has at most this many rows, and the next row is at least `MIN_GAP` times as far away.
MAX_REPLICATE_COUNT = 32
MIN_GAP = 2.0
# The fewest groups, or residual degrees of freedom, from which a noise variance is estimated.
MIN_DEGREES_OF_FREEDOM = 6
# Groups are split only if that predicts a held-out group better by this log density: as if the error were 0.6 times.
MIN_LOG_DENSITY_GAIN = 0.5


class Observations(NamedTuple):
    """Each row's weight in the least-squares problem, and the number of independent observations that it is.

    The two have the same sum. A row's noise has a precision proportional to their ratio.
    """

    weights: Array
    counts: Array


def label_identical_rows(X: Matrix) -> Array:
    """Return an integer for each row of `X`, which is the same for identical rows."""
    if isinstance(X, np.ndarray):
        hashes = [hash(row.tobytes()) for row in X]
    else:
        rows = X.tocsr()
        splits = rows.indptr[1:-1]
        parts = zip(np.split(rows.indices, splits), np.split(rows.data, splits), strict=True)
        hashes = [hash(indices.tobytes() + values.tobytes()) for indices, values in parts]
    return np.unique(hashes, return_inverse=True)[1]


def count_observations(patterns: Array, y: Array, weights: Array) -> Array:
    """Return the number of independent observations that each row is, given `patterns` from `label_identical_rows`.

    A row with weight 3 and three copies of it must give one fit. Counting either as three observations would imply
    zero noise wherever the features can interpolate the targets. So identical rows count once, unless their features
    also occur with another target: then the design has replicates, and equal targets are ties.
    """
    first_rows, labels = _label_distinct_rows(patterns, y)
    distinct_patterns = patterns[first_rows]
    is_replicated = np.bincount(distinct_patterns)[distinct_patterns] > 1
    total_weights = np.bincount(labels, weights)
    counts = np.where(is_replicated, np.maximum(total_weights, 1), 1)
    return weights * (counts / total_weights)[labels]


class ReplicateFinder:
    """Finds groups of nearly identical rows whose targets share their noise, such as technical replicates."""

    def __init__(self, features: Features, weights: Array, patterns: Array) -> None:
        self.features = features
        self.weights = weights
        self.patterns = patterns

    def weigh_rows(self, y: Array) -> tuple[Observations, float]:
        """Return weights and counts by which each group is one observation of `y`, and the weight that became 1."""
        separate = Observations(self.weights, count_observations(self.patterns, y, self.weights))
        groups, sizes = self._find_groups(y)
        counts = separate.counts
        grouped_counts = np.where(sizes > 1, counts / np.bincount(groups, counts)[groups], counts)
        grouped = Observations(self.weights / sizes, grouped_counts)
        is_shared = sizes.max() > 1 and self._is_noise_shared(y, groups, sizes, separate, grouped)
        weights, counts = grouped if is_shared else separate
        mean_weight = weights.sum() / counts.sum()
        return Observations(weights / mean_weight, counts), mean_weight

    def weigh_labels(self, labels: Array) -> Array:
        """Return weights by which each group of replicates is one observation of its class in `labels`."""
        groups, sizes = self._find_groups(labels)
        group_weights = np.bincount(groups, self.weights)[groups]
        cells = np.unique(labels * len(groups) + groups, return_inverse=True)[1]
        is_mixed = np.bincount(cells)[cells] < np.bincount(groups)[groups]
        # Rows that are close by chance sometimes differ in their labels. A group that is most of a class is a cluster.
        is_replicate = (sizes > 1) & (group_weights < 0.45 * np.bincount(labels, self.weights)[labels])
        if self.weights @ (is_replicate & is_mixed) > self.weights @ is_replicate / 20:
            return self.weights
        return np.where(is_replicate, self.weights / sizes, self.weights)

    def _find_groups(self, y: Array) -> tuple[Array, Array]:
        """Return each row's group, and the number of distinct rows in it."""
        first_rows, labels = _label_distinct_rows(self.patterns, y)
        distinct_groups = _group_neighbors(self._sketch[first_rows], y[first_rows], len(self.features.indices))
        groups = distinct_groups[labels]
        return groups, np.bincount(distinct_groups)[groups]

    @cached_property
    def _sketch(self) -> Array:
        column_count = len(self.features.indices)
        if column_count <= SKETCH_SIZE:
            projection = np.eye(column_count, max(column_count, 1))
        else:
            projection = np.random.default_rng(0).standard_normal((column_count, SKETCH_SIZE))
        return self.features.multiply(projection.astype(self.features.dtype))

    def _is_noise_shared(
        self, y: Array, groups: Array, sizes: Array, separate: Observations, grouped: Observations
    ) -> bool:
        """Return whether the targets vary within the groups by less than half the noise variance."""
        features = self.features
        group_count = groups.max() + 1
        weights = grouped.weights
        shares = weights / weights.sum()
        group_means = (np.bincount(groups, weights * y) / np.bincount(groups, weights))[groups]
        within_variance = shares @ (y - group_means) ** 2 / (shares @ (1 - 1 / sizes))
        between_variance = shares @ (group_means - shares @ y) ** 2
        if group_count < MIN_DEGREES_OF_FREEDOM or within_variance > between_variance / 2:
            return False
        column_count = len(features.indices)
        if column_count < group_count:
            design = build_design(features.values, weights, features.has_intercept, features.covariates)
            energy, rank = design.solve_least_squares(design.center_targets(y)[0])
            degrees_of_freedom = group_count - rank - design.fixed_count
            if degrees_of_freedom >= MIN_DEGREES_OF_FREEDOM:
                return bool(within_variance < energy / weights.sum() * group_count / degrees_of_freedom / 2)
        # The features interpolate the groups, so the noise is only bounded by the targets' variance.
        if column_count <= group_count and self.patterns.max() < group_count:
            return False  # A designed experiment: new rows repeat these, and only replicates can measure the noise.
        # Replicates and small clusters look alike, but a fit to the separate rows of replicates fails on new groups.
        is_held_out = groups % 4 == 0
        gains = self._score_held_out(y, separate, is_held_out) - self._score_held_out(y, grouped, is_held_out)
        group_gains = np.bincount(groups // 4, is_held_out * grouped.counts * gains)
        standard_error = group_gains.std(ddof=1) / len(group_gains) ** 0.5
        return bool(group_gains.mean() < 3 * standard_error + MIN_LOG_DENSITY_GAIN)

    def _score_held_out(self, y: Array, observations: Observations, is_held_out: Array) -> Array:
        """Return each row's log predictive density, under a short fit to the rows that are not held out."""
        features = self.features
        observation_count = float(observations.counts @ ~is_held_out)
        weights = observations.weights * ~is_held_out
        weights *= observation_count / weights.sum()
        design = build_design(features.values, weights, features.has_intercept, features.covariates)
        chain = build_sampler(design, y, Model(observation_count), np.random.default_rng(0))
        chain.warm_up(WARM_UP_ITERATION_COUNT // 2)
        posterior = run_chains([chain], WARM_UP_ITERATION_COUNT // 2).posterior
        means, variances = posterior.compute_training_moments(features)
        variances += posterior.noise_std**2
        return -((y - means) ** 2 / variances + np.log(variances)) / 2


def _label_distinct_rows(patterns: Array, y: Array) -> tuple[Array, Array]:
    """Return the first row of each distinct pair of a pattern and a target, and each row's index among those."""
    levels = np.unique(y, return_inverse=True)[1]
    return np.unique(levels * len(patterns) + patterns, return_index=True, return_inverse=True)[1:]


def _group_neighbors(points: Array, y: Array, feature_count: int) -> Array:
    """Label the groups of rows that a gap separates from all others, or that are neighbours with a unique target."""
    row_count = len(points)
    _, levels, level_counts = np.unique(y, return_inverse=True, return_counts=True)
    block_size = max(MAX_DISTANCE_COUNT // row_count, 4 * MAX_REPLICATE_COUNT)
    blocks = np.array_split(np.argsort(points.sum(1), kind="stable"), -(-row_count // block_size))
    if len(blocks) > 1 and row_count > MIN_DEGREES_OF_FREEDOM * feature_count:
        # Most rows of a tall design measure the noise, so replicates matter only if they are common.
        rows = blocks[len(blocks) // 2]
        sources = _link_neighbors(points, rows, levels, level_counts)[0]
        if len(np.unique(sources)) < len(rows) / 10:
            return np.arange(row_count)
    edges = np.hstack([_link_neighbors(points, rows, levels, level_counts) for rows in blocks])
    graph = sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (row_count, row_count))
    return connected_components(graph.multiply(graph.T), directed=False)[1]


def _link_neighbors(points: Array, rows: Array, levels: Array, level_counts: Array) -> Array:
    """Return pairs of one of `rows` and a possible replicate, shape (2, pairs). `levels` labels the equal targets."""
    neighbor_count = min(MAX_REPLICATE_COUNT, len(rows) // MIN_DEGREES_OF_FREEDOM + 1)
    if neighbor_count < 2:
        return np.empty((2, 0), int)
    search = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute")
    distances, indices = search.fit(points[rows] - points[rows].mean(0)).kneighbors()
    # Rounding errors in the distances between identical rows are not gaps.
    distances += 1e-5 * distances[:, -1:]
    neighbors = rows[indices[:, :-1]]
    ranks = np.arange(1, neighbor_count)
    has_same_target = np.logical_and.accumulate(levels[neighbors] == levels[rows, None], 1)
    is_last = has_same_target & (level_counts[levels[rows], None] == ranks + 1)
    is_last |= distances[:, 1:] > MIN_GAP * distances[:, :-1]
    is_replicate = ranks <= (is_last * ranks).max(1, keepdims=True)
    return np.array([np.repeat(rows, is_replicate.sum(1)), neighbors[is_replicate]])
