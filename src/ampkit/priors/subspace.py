"""The principal subspace of the examples, and the linear estimate that initialises a learned prior."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from ampkit.annealing import Gaussian
from ampkit.backend.arrays import cast_like
from ampkit.backend.devices import Constant
from ampkit.backend.types import Array
from ampkit.priors.examples import Examples
from ampkit.steps import Estimate, InitialEstimate, LinearModel, Measurements

MAX_SAMPLE_ENTRIES = 1 << 26  # Entries of the examples that a fit holds in memory.
_FACTOR_RANK = 96  # A better initial estimate against its cost and the size of a saved prior.
_MAX_FACTOR_EXAMPLES = 10_000
_OVERSAMPLING, _POWER_ITERATION_COUNT = 16, 3  # Accuracy of the trailing axes against time.
_MAX_SQUARED_COSINE = 0.6  # Between an axis and an example that contributes most of its variance.


def compute_principal_axes(centered: Array, rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return up to `rank` orthonormal rows, and the variance of the (count, N) rows `centered` along each.

    An axis that reproduces one example is left out. It arises when examples are few and nearly orthogonal.
    """
    width = min(rank + _OVERSAMPLING, *centered.shape)
    axes = rng.standard_normal((centered.shape[1], width), np.float32)
    for _ in range(1 if width == min(centered.shape) else _POWER_ITERATION_COUNT):
        axes = linalg.qr(centered.T @ (centered @ axes), mode="economic")[0]
    scores = (centered @ axes).astype(float)
    variances, rotation = np.linalg.eigh(scores.T @ scores / len(centered))
    variances, rotation = np.maximum(variances[::-1][:rank], 0), rotation[:, ::-1][:, :rank]
    energies = np.square(scores @ rotation)
    is_aligned = energies > _MAX_SQUARED_COSINE * np.vecdot(centered, centered)[:, None]
    is_kept = ~(is_aligned & (energies > 0.5 * energies.sum(0))).any(0)
    if not is_kept.any():
        return np.full((1, len(axes)), len(axes) ** -0.5, np.float32), np.zeros(1)
    return (axes @ rotation[:, is_kept]).T.astype(np.float32), variances[is_kept]


def compute_covariance_factors(examples: Examples, unit: float) -> Array:
    """Return rows F such that FᵀF is the leading part of the covariance of x / unit."""
    rng = np.random.default_rng(0)
    count = min(_MAX_FACTOR_EXAMPLES, max(2, MAX_SAMPLE_ENTRIES // 4 // examples.size))
    sample = examples.draw(count, rng, np.float32, examples.mean, unit)
    axes, variances = compute_principal_axes(sample, min(_FACTOR_RANK, max(1, len(sample) // 4)), rng)
    return np.asarray(axes * np.sqrt(variances)[:, None], np.float16)


def prepare_linear_estimate(model: LinearModel, prior: Gaussian) -> Callable[[Measurements], InitialEstimate]:
    """Return the posterior under the low-rank part of `prior`, with its diagonal part treated as noise."""
    mean, diagonal, factors = prior
    gain = np.asarray(1 if model.gain is None else model.gain, model.spec.real_dtype)
    measured = model.operator.apply(np.vstack([mean, factors]) * gain)
    eigenvalues, rotation = np.linalg.eigh(measured[1:] @ measured[1:].T)
    parts = mean, diagonal, measured[0], rotation.T @ measured[1:], rotation.T @ factors, np.maximum(eigenvalues, 0)
    constants, diagonal_noise_var = list(map(Constant, parts)), float(diagonal.mean() / model.rate)

    def compute_estimate(measurements: Measurements) -> InitialEstimate:
        mean, diagonal, center, measured, factors, eigenvalues = (part.match(measurements.y) for part in constants)
        residual = measurements.y - center
        noise_var = cast_like(measurements.noise_var + diagonal_noise_var, measurements.y)
        scores = residual @ measured.T / (eigenvalues + noise_var)
        variance = diagonal + (noise_var / (eigenvalues + noise_var)) @ factors**2
        return InitialEstimate(Estimate(mean + scores @ factors, variance), (residual - scores @ measured) / noise_var)

    return compute_estimate
