"""Credible sets, by the definition of Wang, Sarkar, Carbonetto and Stephens (2020)."""

import numpy as np
from scipy import sparse

from ampkit.backend.types import Array
from ampkit.sklearn.compact import CompactMatrix, split_into_blocks
from ampkit.sklearn.features import Features, extract_columns

COVERAGE = 0.95
# Their purity threshold: features less correlated are not alternatives.
MIN_CORRELATION = 0.5
# A credible set needs one feature this probable, which limits it to about the reciprocal number of features.
MIN_LEAD_PROBABILITY = 0.01
# A feature is a candidate unless its correlated features are all inactive in `MAX_MISS_COUNT` of this many iterations.
# A set that covers exactly `COVERAGE` fails that test with a probability of 0.002.
SCREENING_ITERATION_COUNT = 6
MAX_MISS_COUNT = 3


class _Correlations:
    """The weighted correlations between the columns of a matrix, computed on demand."""

    def __init__(self, features: Features, weights: Array) -> None:
        self.values = features.values
        self.shares = (weights / weights.sum()).astype(features.dtype)
        feature_count = self.values.shape[1]
        scales = features.scales[:feature_count]
        self.means = (features.means - features.shifts)[:feature_count] / scales
        self.stds = np.maximum(features.stds[:feature_count] / scales, np.finfo(np.float32).eps)

    def find_correlated(self, first: Array, second: Array) -> Array:
        """Return whether each of the columns `first` is correlated with each of the columns `second`."""
        is_correlated = np.empty((len(first), len(second)), bool)
        for rows in split_into_blocks(len(first), len(self.shares), min_item_count=256):
            weighted = self._extract_columns(first[rows]).T * self.shares
            for columns in split_into_blocks(len(second), len(self.shares), min_item_count=256):
                products = weighted @ self._extract_columns(second[columns])
                covariances = products - np.outer(self.means[first[rows]], self.means[second[columns]])
                bounds = MIN_CORRELATION * np.outer(self.stds[first[rows]], self.stds[second[columns]])
                is_correlated[rows, columns] = np.abs(covariances) >= bounds
        return is_correlated

    def _extract_columns(self, indices: Array) -> Array:
        is_compact = isinstance(self.values, CompactMatrix)
        return extract_columns(self.values, indices) if is_compact else self.values[:, indices]  # type: ignore[index]


def find_credible_sets(supports: list[Array], features: Features, weights: Array) -> list[Array]:
    """Return disjoint sets of correlated features that each contain an effect in `COVERAGE` of the `supports`.

    Each set has indices into the original columns, with the most probable feature first.
    """
    correlations = _Correlations(features, weights)
    candidates = _screen_candidates(supports, correlations)
    is_correlated = correlations.find_correlated(candidates, candidates)
    visits = np.concatenate(supports)
    iterations = np.repeat(np.arange(len(supports)), [len(support) for support in supports])
    shape = (features.values.shape[1], len(supports))
    is_active = sparse.csr_array((np.ones(len(visits)), (visits, iterations)), shape)[candidates]
    iterations_by_feature = np.split(is_active.indices, is_active.indptr[1:-1])
    frequencies = np.diff(is_active.indptr) / len(supports)
    max_uncovered_count = (1 - COVERAGE) * len(supports)
    is_free = np.ones(len(candidates), bool)
    credible_sets = []
    for lead in np.argsort(-frequencies, kind="stable"):
        if frequencies[lead] < MIN_LEAD_PROBABILITY:
            break
        if not is_free[lead]:
            continue
        members = [lead]
        is_eligible = is_free.copy()
        is_uncovered = np.ones(len(supports))
        is_uncovered[iterations_by_feature[lead]] = 0
        while is_uncovered.sum() > max_uncovered_count:
            is_eligible &= is_correlated[members[-1]]
            gains = is_eligible * (is_active @ is_uncovered)
            if gains.sum() < is_uncovered.sum() - max_uncovered_count:
                break
            members.append(gains.argmax())
            is_uncovered[iterations_by_feature[members[-1]]] = 0
        else:
            is_free[members] = False
            credible_sets.append(features.indices[candidates[members]])
    return credible_sets


def _screen_candidates(supports: list[Array], correlations: _Correlations) -> Array:
    """Return the visited features that may belong to a set. Most of a wide design's are active only by chance."""
    candidates = np.unique(np.concatenate(supports))
    miss_counts = np.zeros(len(candidates), int)
    for iteration in np.linspace(0, len(supports) - 1, SCREENING_ITERATION_COUNT).astype(int):
        miss_counts += ~correlations.find_correlated(supports[iteration], candidates).any(0)
        is_kept = miss_counts < MAX_MISS_COUNT
        candidates = candidates[is_kept]
        miss_counts = miss_counts[is_kept]
    return candidates
