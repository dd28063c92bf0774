import numpy as np
import pytest
from scipy import sparse
from scipy.ndimage import gaussian_filter1d

from ampkit import operators
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.operators.base import Scaled
from ampkit.posterior import BandedPosterior, DensePosterior, IterativePosterior, SpectralPosterior, create_posterior
from ampkit.posterior.lanczos import compute_quadrature

NOISE_VAR = 1e-2


def invert_covariance(A, variance, y):
    """Return C⁻¹, and the log density of each row of `y`, from the definitions."""
    covariance = A * variance @ A.conj().T + NOISE_VAR * np.eye(len(A))
    inverse, half = np.linalg.inv(covariance), 1 if np.iscomplexobj(y) else 0.5
    energy = np.vecdot(y, y @ inverse.T).real
    return inverse, -half * (np.linalg.slogdet(covariance * np.pi / half)[1] + energy)


def check_conditional(posterior, A, variance, rng):
    y, mean = (draw_gaussian_noise(rng, (2, size), posterior.dtype) for size in A.shape)
    residual = y - mean @ A.T
    inverse, log_evidence = invert_covariance(A, variance, residual)
    weights, curvature = residual @ inverse.T, np.vecdot(A.T, (inverse @ A).T).real
    curvature = curvature if np.ndim(variance) else curvature.mean()
    expected = weights @ A.conj(), curvature, np.vecdot(weights, weights), inverse.trace(), log_evidence
    for pair in zip(posterior.condition(posterior.prepare_target(y), mean, variance, NOISE_VAR), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("shape", [(20, 30), (30, 20)])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("strategy", [SpectralPosterior, DensePosterior])
def test_condition_matches_dense_inverse(strategy, dtype, shape, rng):
    A = draw_gaussian_noise(rng, shape, dtype)
    variance = rng.random(shape[1]) * (np.arange(shape[1]) > 2) if strategy is DensePosterior else 0.7
    check_conditional(strategy(operators.Matrix(A), dtype), A, variance, rng)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("phase", [1, np.exp(0.3j)])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_banded_condition_matches_dense_inverse(mode, phase, container, rng):
    A = gaussian_filter1d(np.eye(701), 1.5, mode=mode)[::2][rng.permutation(351)]
    A = A * phase ** rng.standard_normal(A.shape)
    A[:, 5], A[7] = 0, 0
    factors = 1 + rng.random(701)
    posterior = create_posterior(Scaled(operators.Matrix(container(A)), factors), A.dtype)
    assert isinstance(posterior, BandedPosterior)
    check_conditional(posterior, A * factors, 10 ** rng.uniform(-4, 1, 701), rng)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("strategy", [DensePosterior, IterativePosterior])
def test_posterior_matches_closed_form(strategy, dtype, rng):
    A = draw_gaussian_noise(rng, (100, 200), dtype) / 10
    variance = np.geomspace(1e-3, 1, 200) * (np.arange(200) > 2)
    y = draw_gaussian_noise(rng, (1, 200), dtype) * variance**0.5 @ A.T
    inverse, log_evidence = invert_covariance(A, variance, y)
    mean = variance * (y @ inverse.T @ A.conj())
    variances = variance - variance**2 * np.vecdot(A.T, (inverse @ A).T).real
    posterior = strategy(operators.Matrix(A), dtype)
    for start in (None, 1.1 * mean):
        np.testing.assert_allclose(posterior.solve(y, variance, NOISE_VAR, start), mean, atol=0.01)
    np.testing.assert_allclose(posterior.compute_log_evidence(y, variance, NOISE_VAR), log_evidence, atol=5)
    assert np.mean(posterior.compute_variances(variance, NOISE_VAR)[3:] / variances[3:]) == pytest.approx(1, abs=0.12)
    draws = posterior.draw(y.repeat(500, 0), variance, NOISE_VAR, rng)
    np.testing.assert_allclose(np.mean(abs(draws - mean) ** 2, 0), variances, rtol=0.3)


def test_quadrature_integrates_matrix_function(rng):
    eigenvalues, vector = np.geomspace(0.1, 10, 300), rng.standard_normal(300)
    [(nodes, weights)] = compute_quadrature(lambda x: x * eigenvalues, vector[None], 40)
    assert vector @ vector * (weights @ np.log(nodes)) == pytest.approx(vector**2 @ np.log(eigenvalues), rel=1e-4)
