"""The exact posterior of a Gaussian mixture, under white noise or under linear measurements with Gaussian noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ampkit.backend.arrays import cast_like
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array
from ampkit.steps import Estimate, Evidence, ExactSolution, LinearModel, Measurements

_MIN_RESPONSIBILITY = 1e-4  # Less probable components are skipped: accuracy against time.
_MAX_EXACT_COST, _MAX_MATRIX_ENTRIES = 3e10, 1 << 25  # Of components × M³, and of M × N: seconds, and 256 MB.
_NOISE_LEVELS_PER_DECADE = 3  # Resolution of a learned noise variance against time.
# When the noise is learned, so is a factor on each signal's covariance. Otherwise any signal that is more variable
# than its component would be taken for a noisy one. The factor has this range, and an inverse-gamma prior.
_SCALE_RANGE, _SCALE_DEGREES_OF_FREEDOM = (0.25, 1e3), 5
_NOISE_PENALTY = 0.75  # Nats per e-fold of noise: accuracy on clean data against that on faintly noisy data.
_SINGLE_PRECISION_FLOOR = 1e-4  # Smaller variances, in working units, are lost to cancellation in float32.


class Components(NamedTuple):
    """Component k has the covariance Uᵀ diag(axis_variances[k]) U + floors[k] I, where U = axes[k] @ basis."""

    weights: Array
    means: Array
    basis: Array
    axes: Array
    axis_variances: Array
    floors: Array

    @property
    def dtype(self) -> type[np.floating]:
        """The precision that the posterior needs."""
        return np.float32 if np.median(self.floors) > _SINGLE_PRECISION_FLOOR else np.float64


def _mix_posteriors(
    responsibilities: Array, compute_posterior: Callable[[int, Array], tuple[Array, Array]], means: Array
) -> Estimate:
    """Mix `compute_posterior(component, rows)`, calling it only where that component is probable."""
    mean, variance = np.zeros((2, len(responsibilities), means.shape[1]), means.dtype)
    total, is_probable = np.zeros((len(responsibilities), 1)), responsibilities > _MIN_RESPONSIBILITY
    for k in np.flatnonzero(is_probable.any(0)):
        rows = np.flatnonzero(is_probable[:, k])
        component_mean, component_variance = compute_posterior(int(k), rows)
        total[rows, 0] += responsibilities[rows, k]
        # A running mean and variance, in which nothing cancels.
        weight, difference = cast_like(responsibilities[rows, k, None] / total[rows], mean), component_mean - mean[rows]
        mean[rows] += weight * difference
        variance[rows] = (1 - weight) * (variance[rows] + weight * difference**2) + weight * component_variance
    return Estimate(mean, variance)


def denoise_mixture(components: Components, evidence: Evidence) -> Estimate:
    """Return the posterior mean and variance under white noise."""
    weights, means, basis, axes, axis_variances, floors = components
    noisy = evidence.noisy.astype(means.dtype, copy=False)
    noise_var = 1 / np.maximum(cast_like(evidence.precision, noisy), 1e-20)
    # Distances are expanded about the overall mean, where the terms that cancel are smallest.
    origin = cast_like(weights @ means, noisy)
    offsets, centers = (noisy - origin).astype(float), (means - origin).astype(float)
    distances = (offsets**2).sum(1, keepdims=True) - 2 * offsets @ centers.T + (centers**2).sum(1)
    projected, projected_centers = (noisy - origin) @ basis.T, (means - origin) @ basis.T
    log_evidence = np.empty(distances.shape)
    for k, floor in enumerate(floors):
        scores, isotropic = (projected - projected_centers[k]) @ axes[k].T, floor + noise_var
        # Two non-negative terms: the axes are orthonormal only to rounding, which a single difference would amplify.
        outside = np.maximum(distances[:, k] - (scores**2).sum(1), 0) * (axes.shape[1] < noisy.shape[1])
        chi_square = (scores**2 / (axis_variances[k] + isotropic)).sum(1) + outside / isotropic[:, 0]
        log_determinant = np.log1p(axis_variances[k] / isotropic).sum(1)
        log_determinant = log_determinant + noisy.shape[1] * np.log(isotropic[:, 0], dtype=float)
        log_evidence[:, k] = -0.5 * (chi_square + log_determinant)

    def compute_posterior(k: int, rows: Array) -> tuple[Array, Array]:
        directions, residual, level = axes[k] @ basis, noisy[rows] - means[k], noise_var[rows]
        isotropic_gain = floors[k] / (floors[k] + level)
        axis_gain = (axis_variances[k] + floors[k]) / (axis_variances[k] + floors[k] + level) - isotropic_gain
        mean = means[k] + isotropic_gain * residual + (axis_gain * (residual @ directions.T)) @ directions
        return mean, level * (isotropic_gain + axis_gain @ directions**2)

    mean, variance = _mix_posteriors(softmax(log_evidence + np.log(weights), 1), compute_posterior, means)[:2]
    return Estimate(cast_like(mean, evidence.noisy), cast_like(variance, evidence.noisy))


def _fit_scale(chi_square: Array, count: int) -> tuple[Array, Array]:
    """Return the most probable factor on the covariance of `count` measurements, and the deviance that it leaves."""
    total, count = chi_square + _SCALE_DEGREES_OF_FREEDOM, count + _SCALE_DEGREES_OF_FREEDOM
    scale = np.clip(total / count, *_SCALE_RANGE)
    return scale, total / scale + count * np.log(scale)


def is_exact_posterior_affordable(components: Components, model: LinearModel) -> bool:
    """Return whether `ExactPosterior` fits its limits on time and memory."""
    row_count, column_count = model.operator.shape
    return len(components.weights) * row_count**3 <= _MAX_EXACT_COST and row_count * column_count <= _MAX_MATRIX_ENTRIES


class ExactPosterior:
    """Diagonalises each component's covariance of y once, which then serves every signal and noise level."""

    def __init__(self, components: Components, model: LinearModel) -> None:
        self.components, self.learns_noise = components, model.learns_noise
        matrix = model.operator.to_array()
        self.matrix, self.centers = cast_like(matrix, components.means), components.means @ matrix.T
        self.measured_basis, gram = components.basis @ matrix.T, matrix @ matrix.T

        def diagonalize(k: int) -> tuple[Array, Array]:
            measured = components.axes[k] @ self.measured_basis
            covariance = measured.T * components.axis_variances[k] @ measured + components.floors[k] * gram
            eigenvalues, vectors = np.linalg.eigh(covariance)
            return np.maximum(eigenvalues, 1e-15 * eigenvalues[-1]), vectors

        self.eigenvalues, self.vectors = zip(*parallel_map(diagonalize, range(len(components.weights))), strict=True)

    def _rotate(self, y: Array, k: int) -> Array:
        return np.asarray((y - self.centers[k]) @ self.vectors[k])

    def _estimate_noise_variance(self, y: Array) -> Array:
        highest = float(np.mean(self.eigenvalues) + self.centers.var(0).mean())
        # The lowest candidate is negligible beside nearly all of the prior's own variances.
        lowest = min(1e-6 * highest, 0.01 * float(np.quantile(self.eigenvalues, 0.1)))
        levels = np.geomspace(lowest, highest, 1 + round(_NOISE_LEVELS_PER_DECADE * np.log10(highest / lowest)))
        log_evidence = np.empty((len(self.eigenvalues), len(y), len(levels)))
        for k, eigenvalues in enumerate(self.eigenvalues):
            variances = eigenvalues[:, None] + levels
            deviance = _fit_scale(self._rotate(y, k) ** 2 @ (1 / variances), y.shape[1])[1] + np.log(variances).sum(0)
            log_evidence[k] = np.log(self.components.weights[k]) - 0.5 * deviance
        return np.asarray(levels[(logsumexp(log_evidence, 0) - _NOISE_PENALTY * np.log(levels)).argmax(1), None])

    def __call__(self, measurements: Measurements) -> ExactSolution:
        weights, means, basis, axes, axis_variances, floors = self.components
        y, noise_var = measurements.y.astype(float), measurements.noise_var
        if self.learns_noise:
            noise_var = np.maximum(self._estimate_noise_variance(y), measurements.min_noise_var)
        levels, level_indices = np.unique(noise_var[:, 0].astype(np.float32), return_inverse=True)
        chi_square, log_determinant = np.empty((2, len(y), len(weights)))
        for k, eigenvalues in enumerate(self.eigenvalues):
            chi_square[:, k] = (self._rotate(y, k) ** 2 / (eigenvalues + noise_var)).sum(1)
            log_determinant[:, k] = np.log(eigenvalues + levels[:, None]).sum(1)[level_indices]
        scale, deviance = (
            _fit_scale(chi_square, y.shape[1]) if self.learns_noise else (np.ones_like(chi_square), chi_square)
        )
        responsibilities = softmax(np.log(weights) - 0.5 * (deviance + log_determinant), 1)

        def compute_posterior(k: int, rows: Array) -> tuple[Array, Array]:
            vectors, directions = cast_like(self.vectors[k], means), axes[k] @ basis
            measured = cast_like(axes[k] @ self.measured_basis, means) * axis_variances[k, :, None]
            cross_covariance = (measured @ vectors).T @ directions + (floors[k] * vectors.T) @ self.matrix
            precision = cast_like(1 / (self.eigenvalues[k] + noise_var[rows]), means)
            prior_variance = axis_variances[k] @ directions**2 + floors[k]
            mean = means[k] + cast_like(self._rotate(y[rows], k) * precision, means) @ cross_covariance
            rounding = 10 * np.finfo(means.dtype).eps * prior_variance
            variance = np.maximum(prior_variance - precision @ cross_covariance**2, rounding)
            return mean, variance * cast_like(scale[rows, k, None], means)

        estimate = _mix_posteriors(responsibilities, compute_posterior, means)
        mean_scale, mean_chi_square = (
            np.vecdot(responsibilities, values)[:, None] for values in (scale, chi_square / scale)
        )
        return ExactSolution(estimate, noise_var * mean_scale, mean_chi_square / y.shape[1])
