"""The posterior of a stationary Gaussian signal with a given spectrum, and a noise variance for each measurement."""

from ampkit.operators.base import Operator
from ampkit.posterior.stationary.base import Moments, StationaryPosterior
from ampkit.posterior.stationary.general import DenseStationaryPosterior, IterativeStationaryPosterior
from ampkit.posterior.stationary.grid import FourierGrid
from ampkit.posterior.stationary.sampled import SampledPosterior, find_sampled_entries

__all__ = ["FourierGrid", "Moments", "StationaryPosterior", "create_stationary_posterior", "is_small_system"]

# Up to both limits, a factorisation of the measurements' covariance takes a few hundredths of a second.
MAX_DENSE_ROW_COUNT = 640
_MAX_DENSE_WORK = 7e8
_MAX_DENSE_ENTRIES = 1 << 23


def is_small_system(operator: Operator) -> bool:
    """Return whether `operator` is small enough to factorise in every iteration."""
    row_count, size = operator.shape
    return row_count <= MAX_DENSE_ROW_COUNT and row_count * size <= min(_MAX_DENSE_ENTRIES, _MAX_DENSE_WORK / row_count)


def create_stationary_posterior(operator: Operator, grid: FourierGrid, seed: int = 0) -> StationaryPosterior:
    """Return the cheapest strategy for `operator`, which maps one field to itself."""
    if (samples := find_sampled_entries(operator, grid.field)) is not None:
        return SampledPosterior(operator, grid, seed, samples)
    if is_small_system(operator):
        return DenseStationaryPosterior(operator, grid, seed)
    return IterativeStationaryPosterior(operator, grid, seed)
