"""Fitting a Gaussian mixture: k-means clusters, each with a shrunk and cross-validated covariance."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array, Shape
from ampkit.priors.examples import MIN_GROUP_SIZE
from ampkit.priors.mixture_posterior import Components
from ampkit.priors.subspace import compute_principal_axes

_EXAMPLES_PER_COMPONENT = 35  # Locality of a component against the precision of its covariance.
_MAX_COMPONENT_COUNT, _MAX_PARTITION_COUNT = 400, 10  # Accuracy against the time of a recovery.
_MAX_AXIS_ENTRIES = 1 << 24  # Full-rank covariances are used up to this total size, 64 MB in a file.
_MAX_FULL_RANK = 2048  # A decomposition of this size takes about a second.
_LOW_RANK, _LOW_RANK_SUBSPACE = 96, 320  # Otherwise each covariance has this rank, inside one shared subspace.
_EXAMPLES_PER_DIMENSION = 40  # More hardly improve a covariance, and cost time.
_MIN_SINGLE_PRECISION_RATIO = 1e-4  # Of the least to the largest variance, for decompositions in float32.
_CLUSTERING_DIMENSION, _KMEANS_ITERATION_COUNT = 64, 8  # Larger values cost time and gain nothing.
_MIN_VARIANCE = 1e-13  # In working units: the square of the rounding error of float32 parameters.
_BANDWIDTH = 0.35  # Relative width of the kernel over eigenvalues: bias against variance of their correction.
_GRID_SIZE = 48  # Eigenvalues at which the correction is evaluated.


class Covariance(NamedTuple):
    """A covariance that is arbitrary inside the shared subspace and isotropic outside it."""

    vectors: Array  # (D, D): eigenvectors as columns, by increasing sample eigenvalue.
    variances: Array  # (D,)
    outside_variance: float  # Per dimension.


def correct_eigenvalues(eigenvalues: Array, energies: Array, degrees_of_freedom: float) -> Array:
    """Return the variance that a new example has along each eigenvector of an estimated covariance.

    Sample eigenvalues are too extreme, since the eigenvectors were fitted to the same examples. With the resolvent
    G = (C - z)⁻¹, Im(xᵀ G x) is the energy of x near the eigenvalue Re z, and the Sherman-Morrison formula gives its
    value for a covariance that leaves x out. Each eigenvalue is scaled by that energy over the one that C predicts.

    Args:
        eigenvalues: (D,) positive eigenvalues of C = (scatter matrix + constant) / `degrees_of_freedom`.
        energies: (count, D) squared coordinates of the centered examples along the eigenvectors.
        degrees_of_freedom: The divisor of the scatter matrix.
    """
    grid = np.geomspace(eigenvalues.min(), 1.001 * eigenvalues.max(), _GRID_SIZE)
    resolvent = 1 / (eigenvalues[:, None] - grid * (1 + 1j * _BANDWIDTH))
    resolvent = resolvent.astype(np.result_type(energies, np.complex64))
    inflation = len(energies) / max(len(energies) - 1, 1)  # An example is also left out of the mean.
    forms = inflation * (energies @ resolvent.view(energies.dtype)).view(resolvent.dtype)
    held_out = (inflation * forms / (1 - forms / degrees_of_freedom)).imag.mean(0)
    ratios = held_out / (eigenvalues @ resolvent.imag)
    variances: Array = eigenvalues * np.interp(np.log(eigenvalues), np.log(grid), ratios)
    return variances.clip(_MIN_VARIANCE)


def _estimate_covariance(
    scores: Array,
    outside_energy: Array,
    outside_size: int,
    target: tuple[Array | float, float] = (0, 0),
    shrinkage: float = 0,
) -> Covariance:
    """Return the covariance of centered examples, plus `shrinkage` pseudo-examples with the covariance `target`."""
    degrees_of_freedom = max(len(scores) - 1 + shrinkage, 1)
    eigenvalues, vectors = linalg.eigh((scores.T @ scores + shrinkage * target[0]) / degrees_of_freedom, driver="evd")
    outside_variance = (outside_energy.sum() / max(outside_size, 1) + shrinkage * target[1]) / degrees_of_freedom
    resolution = _MIN_VARIANCE * max(float(eigenvalues[-1]), 1)
    variances = correct_eigenvalues(eigenvalues.clip(0) + resolution, (scores @ vectors) ** 2, degrees_of_freedom)
    if (is_null := eigenvalues < resolution).any():  # These are no different from the directions outside.
        outside_variance = (variances[is_null].sum() + outside_size * outside_variance) / (is_null.sum() + outside_size)
        variances[is_null] = outside_variance
    return Covariance(vectors, variances, max(float(outside_variance), _MIN_VARIANCE))


def _partition_examples(scores: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Return the row indices of at most `count` k-means clusters, none smaller than `MIN_GROUP_SIZE`."""
    from scipy.cluster.vq import kmeans2, vq

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Empty clusters are removed below.
        centers, labels = kmeans2(scores, min(count, len(scores)), _KMEANS_ITERATION_COUNT, minit="points", rng=rng)
    sizes = np.bincount(labels, minlength=len(centers))
    is_kept = sizes >= min(MIN_GROUP_SIZE, int(sizes.max()))
    labels = vq(scores, centers[is_kept])[0]
    clusters = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return (
        clusters
        if min(map(len, clusters)) >= MIN_GROUP_SIZE
        else _partition_examples(scores, len(clusters) // 2 or 1, rng)
    )


def _choose_sizes(
    shape: Shape, count: int | None, rank: int | None, partition_count: int | None
) -> tuple[int, int, int]:
    """Return the component count, the rank and the partition count for (examples, N) data, with defaults filled in."""
    component_count = count or int(np.clip(shape[0] // _EXAMPLES_PER_COMPONENT, 1, _MAX_COMPONENT_COUNT))
    limit = 1 if count or component_count == 1 else min(_MAX_COMPONENT_COUNT // component_count, _MAX_PARTITION_COUNT)
    full_rank = min(*shape, _MAX_FULL_RANK)
    full_rank_limit = (_MAX_AXIS_ENTRIES - full_rank * shape[1]) // (component_count * full_rank**2)
    if rank is None and full_rank_limit >= (partition_count or 1):
        rank, limit = full_rank, min(limit, full_rank_limit)
    return component_count, rank or (_LOW_RANK if component_count > 1 else _LOW_RANK_SUBSPACE), partition_count or limit


def fit_components(
    data: Array, count: int | None, rank: int | None, partition_count: int | None, shrinkage: float, seed: int
) -> Components:
    """Fit the centered float32 rows `data`, which it overwrites. The other arguments are `GaussianMixture`'s."""
    rng, size = np.random.default_rng(seed), data.shape[1]
    component_count, rank, partition_count = _choose_sizes(data.shape, count, rank, partition_count)
    dimension = max(rank, _LOW_RANK_SUBSPACE)
    stride = 1 + len(data) // (_EXAMPLES_PER_DIMENSION * dimension)
    # Only double precision resolves the weakest axes of smooth signals.
    basis, _ = compute_principal_axes(np.asarray(data[::stride], float if rank > _LOW_RANK else None), dimension, rng)
    rank, outside_size, scores = min(rank, len(basis)), size - len(basis), data @ basis.T
    data -= scores @ basis
    features = scores[:, :_CLUSTERING_DIMENSION].copy()
    partitions = [_partition_examples(features, component_count, rng) for _ in range(partition_count)]

    def center_cluster(rows: Array, dtype: DTypeLike = float) -> tuple[Array, Array]:
        inside, outside = scores[rows].astype(dtype, copy=False), data[rows]
        outside -= outside.mean(0)
        return inside - inside.mean(0), np.vecdot(outside, outside).astype(float)

    deviations = (center_cluster(rows[:: min(stride, len(rows) // MIN_GROUP_SIZE)]) for rows in partitions[0])
    pooled_scores, pooled_energy = map(np.concatenate, zip(*deviations, strict=True))
    pooled = _estimate_covariance(pooled_scores, pooled_energy, outside_size)
    is_well_conditioned = (
        pooled.variances.min() * min(shrinkage, 1) > _MIN_SINGLE_PRECISION_RATIO * pooled.variances.max()
    )
    dtype = np.float32 if is_well_conditioned else np.float64
    target = (pooled.vectors * pooled.variances @ pooled.vectors.T).astype(dtype), pooled.outside_variance
    if component_count > 1 and (count is None or partition_count > 1):
        partitions.append([np.arange(len(data))])  # One Gaussian, which the evidence selects wherever it fits best.
    clusters = [rows for partition in partitions for rows in partition]

    def fit_cluster(rows: Array) -> tuple[Array, Array, Array, float]:
        covariance = pooled
        if len(rows) < len(data):
            covariance = _estimate_covariance(*center_cluster(rows, dtype), outside_size, target, shrinkage)
        elif len(partitions[0]) > 1:
            covariance = _estimate_covariance(*center_cluster(rows[::stride]), outside_size)
        discarded_energy = covariance.variances[:-rank].sum() + outside_size * covariance.outside_variance
        floor = discarded_energy / (size - rank) if rank < size else covariance.variances.min()
        mean = scores[rows].mean(0, float) @ basis + data[rows].mean(0, float)
        axes = covariance.vectors[:, -rank:].T.astype(np.float32)
        return mean, axes, np.maximum(covariance.variances[-rank:] - floor, 0), floor

    means, axes, axis_variances, floors = map(np.array, zip(*parallel_map(fit_cluster, clusters), strict=True))
    weights = np.array([len(rows) / (len(partitions) * len(data)) for rows in clusters])
    return Components(weights, means, basis, axes, axis_variances.astype(np.float32), floors.astype(np.float32))
