"""Sparse PCA: AMP on a rank-one spike in Gaussian noise, and its state evolution.

The symmetric model is Y = √(snr / N) v vᵀ + W, and the rectangular one Y = √(snr / N) u vᵀ + W with M rows.
W has unit variance, v has the given prior, and u is standard Gaussian.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import eigsh, svds

from ampkit.backend import checks
from ampkit.backend.arrays import create_probe_rng
from ampkit.backend.types import Array
from ampkit.priors.scalar import ScalarPrior
from ampkit.theory.risk import check_scalar_prior, mmse
from ampkit.units.mixture import mixture_posterior


class Spike(NamedTuple):
    """The result of `sparse_pca`."""

    mean: Array  # Of v; up to a sign if the prior is symmetric.
    variance: Array
    left: Array | None  # The mean of u.
    converged: bool
    iterations: int


class SpikeEvolution(NamedTuple):
    """The result of `sparse_pca_evolution`."""

    overlap: Array  # The cosine between the estimate and v, per iteration.
    pca_overlap: float
    converged: bool


def _compute_pca_overlap(power: float, snr: float, rate: float | None) -> float:
    """The squared cosine between the leading vector and v."""
    strength = snr * power
    if rate is None:
        return max(1 - 1 / (strength * power), 0.0)
    return max((rate * strength**2 - 1) / (strength * (rate * strength + 1)), 0)


def _compute_precision(energy: float, snr: float, rate: float | None) -> float:
    """The precision of the evidence on v, when its last estimate has this mean square."""
    return snr * energy if rate is None else snr * rate * snr * energy / (1 + snr * energy)


def spiked_matrix(
    prior: ScalarPrior, size: int, snr: float, rate: float | None = None, seed: int = 0
) -> tuple[Array, Array]:
    """Draw Y and its v, which has `size` entries. Y is symmetric, or with a `rate` has that many rows per column."""
    rng, strength = (
        np.random.default_rng(seed),
        (checks.check_number("snr", snr, 0) / checks.check_integer("size", size)) ** 0.5,
    )
    right = check_scalar_prior(prior).sample(size, rng)
    left = (
        right
        if rate is None
        else rng.standard_normal(max(1, round(checks.check_number("rate", rate, 0, ends="(]") * size)))
    )
    noise = rng.standard_normal((len(left), size))
    return strength * np.outer(left, right) + ((noise + noise.T) / 2**0.5 if rate is None else noise), right


def sparse_pca(Y: Any, prior: ScalarPrior, snr: float, *, max_iterations: int = 200, seed: int = 0) -> Spike:
    """Estimate v by low-rank AMP, started from plain PCA. A `Y` that is not symmetric gets the rectangular model.

    Args:
        Y: The `(M, N)` observation, with noise of unit variance.
        prior: The scalar prior of the entries of v.
        snr: The strength of the spike, as in `spiked_matrix`.
        max_iterations: The iteration limit.
        seed: Seeds the eigensolver.

    Raises:
        ValueError: If `Y` is not a real matrix of at least 3 by 3.
    """
    Y, snr = checks.check_array("Y", Y), checks.check_number("snr", snr, 0, ends="(]")
    if Y.ndim != 2 or min(Y.shape) < 3 or np.iscomplexobj(Y):
        raise ValueError(f"Y must be a real matrix of at least 3 by 3, got shape {Y.shape} and dtype {Y.dtype}")
    (rows, size), power = Y.shape, check_scalar_prior(prior).unit ** 2
    rate = None if rows == size and np.allclose(Y[:, :64], Y[:64].T) else rows / size
    gain, squared_overlap = (snr / size) ** 0.5, max(_compute_pca_overlap(power, snr, rate), 1e-3)
    initial_vector = create_probe_rng(seed).standard_normal(min(Y.shape))
    vector = (
        eigsh(Y, 1, which="LA", v0=initial_vector, tol=1e-4)[1][:, 0]
        if rate is None
        else svds(Y, 1, v0=initial_vector, tol=1e-2)[2][0]
    )
    # PCA is AMP's fixed point under a Gaussian prior, so the memory term starts at its value there.
    mean = vector * (size * power * squared_overlap) ** 0.5 * (-1 if vector.sum() * prior.moments[0] < 0 else 1)
    variance, left = np.full(size, power * (1 - squared_overlap)), None
    memory = mean if rate is None else Y @ mean * (gain / (1 + snr * power))
    field = mean / variance
    for iteration in range(1, checks.check_integer("max_iterations", max_iterations) + 1):
        energy = float(mean @ mean) / size
        if iteration > 1 or rate is not None:
            field = gain * (Y @ mean) - snr * variance.mean() * memory
        if rate is None:
            precision, memory = snr * energy, mean
        else:
            left = memory = field / (1 + snr * energy)
            precision, field = (
                snr * float(left @ left) / size,
                gain * (left @ Y) - snr * rate / (1 + snr * energy) * mean,
            )
        precision = max(precision, 1e-12)
        new_mean, variance = (
            row[0] for row in mixture_posterior(prior.mixture, field[None] / precision, np.array(precision))[:2]
        )
        converged, mean = np.mean((new_mean - mean) ** 2) < 1e-8 * power, new_mean
        if converged:
            break
    return Spike(mean, variance, left, bool(converged), iteration)


def sparse_pca_evolution(
    prior: ScalarPrior, snr: float, rate: float | None = None, *, iterations: int = 1000
) -> SpikeEvolution:
    """Predict the overlap of `sparse_pca`: symmetric, or rectangular with M/N = `rate`."""
    power, snr = check_scalar_prior(prior).unit ** 2, checks.check_number("snr", snr, 0, ends="(]")
    squared_overlap = _compute_pca_overlap(
        power, snr, None if rate is None else checks.check_number("rate", rate, 0, ends="(]")
    )
    energies, converged = [max(squared_overlap * power, prior.moments[0] ** 2)], False
    while len(energies) <= checks.check_integer("iterations", iterations) and not converged:
        energies.append(
            max(power - float(mmse(prior, 1 / max(_compute_precision(energies[-1], snr, rate), 1e-14 / power))), 0)
        )
        converged = abs(energies[-1] - energies[-2]) < 1e-10 * power
    return SpikeEvolution(np.sqrt(np.array(energies[1:]) / power), squared_overlap**0.5, converged)
