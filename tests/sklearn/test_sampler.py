from itertools import product

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logsumexp

from ampkit.sklearn import matrix_free_sampler, spectral_sampler
from ampkit.sklearn.chains import build_sampler, run_chains, run_until_converged
from ampkit.sklearn.compact import CompactMatrix
from ampkit.sklearn.design import CompactDesign, SparseDesign, SpectralDesign
from ampkit.sklearn.sampler import BackgroundPrior, ChainState, Model, Sampler

SLAB_VARIANCE = 0.7


def make_design(design_type, X):
    row_count, column_count = X.shape
    if design_type is CompactDesign:
        factors = np.ones(column_count, np.float32)
        matrix = CompactMatrix(X.T.astype(np.float32, "C"), 0 * factors, factors, np.ones(row_count, np.float32))
    else:
        matrix = sparse.csc_array(X)
    return design_type(matrix, np.ones(row_count), True)


def make_sampler(design_type, X, y, model, rng, background_variance, monkeypatch):
    """Return a sampler with fixed hyperparameters and an isotropic background."""

    def update_noise_variance(self):
        state = self.state
        energy = self.residual @ self.residual + state.effects @ state.effects / SLAB_VARIANCE
        count = np.count_nonzero(state.effects)
        if background_variance:
            energy += state.background @ state.background / background_variance
            count += len(state.background)
        state.noise_variance = self._draw_noise_variance(energy, count)

    monkeypatch.setattr(spectral_sampler.SpectralSampler, "_update_background_prior", lambda *_: 0.0)
    monkeypatch.setattr(matrix_free_sampler.MatrixFreeSampler, "_propose_background_variance", lambda *_: False)
    monkeypatch.setattr(matrix_free_sampler.MatrixFreeSampler, "_update_noise_variance", update_noise_variance)
    monkeypatch.setattr(matrix_free_sampler, "WINDOW_SIZE", 3)
    monkeypatch.setattr(Sampler, "_update_slab_variance", lambda *_: None)
    monkeypatch.setattr(spectral_sampler, "MIN_KNEE", 1e12)
    state = ChainState(*np.zeros((2, X.shape[1])), BackgroundPrior(background_variance), SLAB_VARIANCE, 1.0)
    return build_sampler(make_design(design_type, X), y, model, rng, state)


@pytest.mark.parametrize("design_type", [SpectralDesign, SparseDesign, CompactDesign])
@pytest.mark.parametrize("block_size", [2, 48])
def test_sampler_matches_exact_enumeration(design_type, block_size, rng, monkeypatch):
    monkeypatch.setattr("ampkit.sklearn.sampler.MAX_BLOCK_SIZE", block_size)
    monkeypatch.setattr(spectral_sampler, "MAX_BLOCK_SIZE", block_size)
    X = rng.standard_normal((14, 5)) + 1
    X[:, 1] = X[:, 0] + 0.2 * rng.standard_normal(14)
    y = X[:, 0] + 0.4 * X[:, 2] + rng.standard_normal(14)
    sampler = make_sampler(design_type, X, y, Model(14), rng, 0.03, monkeypatch)
    summary = run_chains([sampler], 4000)

    A, targets = X - X.mean(0), y - y.mean()
    supports, log_weights, means = np.array(list(product([0, 1], repeat=5))), [], []
    for support in supports:
        variances, count = 0.03 + SLAB_VARIANCE * support, support.sum()
        covariance = np.eye(14) + A * variances @ A.T
        dual = np.linalg.solve(covariance, targets)
        log_prior = -np.log((count + 1) * (count + 2) * np.sum(supports.sum(1) == count))
        log_weights.append(log_prior - np.linalg.slogdet(covariance)[1] / 2 - 12 / 2 * np.log(targets @ dual))
        means.append(variances * (dual @ A))
    weights = np.exp(log_weights - logsumexp(log_weights))
    np.testing.assert_allclose(summary.inclusion_probabilities, weights @ supports, atol=0.04)
    np.testing.assert_allclose(summary.posterior.coefficients, weights @ means, atol=0.13)


@pytest.mark.parametrize("design_type", [SpectralDesign, SparseDesign])
@pytest.mark.parametrize("slope", [-0.5, 0.4])
def test_positive_sampler_matches_quadrature(design_type, slope, rng, monkeypatch):
    X = np.linspace(-2, 2, 9)[:, None]
    sampler = make_sampler(design_type, X, slope * X[:, 0], Model(9, 1.0, True), rng, 0.0, monkeypatch)
    draws = np.array([(sampler.step(), sampler.state.effects[0])[1] for _ in range(6000)])

    grid, step = np.linspace(0, 6, 6000, retstep=True)
    likelihood_ratio = np.exp(np.sum(X**2) * (slope * grid - grid**2 / 2))
    masses = stats.halfnorm.pdf(grid, scale=SLAB_VARIANCE**0.5) * likelihood_ratio * step / 3
    assert np.mean(draws > 0) == pytest.approx(masses.sum() / (1 + masses.sum()), rel=0.35)
    assert draws[draws > 0].mean() == pytest.approx(grid @ masses / masses.sum(), rel=0.3)


def test_sparse_sampler_agrees_with_spectral_sampler(rng, monkeypatch):
    monkeypatch.setattr(spectral_sampler, "MIN_KNEE", 1e12)
    monkeypatch.setattr(spectral_sampler, "STEP_SIZES", np.array(spectral_sampler.STEP_SIZES) * [1, 0, 1])
    X = sparse.random_array((300, 500), density=0.05, format="csc", rng=rng) * 8
    y = X @ np.r_[1.5, -1, 0.08 * rng.standard_normal(498)] + rng.standard_normal(300)
    posteriors = []
    for design_type in (SpectralDesign, SparseDesign):
        sampler = build_sampler(design_type(X, np.ones(300), True), y, Model(300), rng)
        run_chains([sampler], 64)
        posteriors.append(run_chains([sampler], 256).posterior)
    expected, actual = posteriors
    assert np.sum((actual.coefficients - expected.coefficients) ** 2) < 0.1 * np.sum(expected.deviations**2)
    assert np.sum(actual.deviations**2) == pytest.approx(np.sum(expected.deviations**2), rel=0.3)


def test_matrix_free_hyperparameters_match_quadrature(rng, monkeypatch):
    X = rng.standard_normal((20, 30))
    y = 0.3 * X @ rng.standard_normal(30) + rng.standard_normal(20)
    sampler = build_sampler(make_design(SparseDesign, X), y, Model(20), rng)
    sampler.prior_odds[:] = 0
    draws = [(sampler.step(), sampler.state.background_prior.variance * 30)[1] for _ in range(6000)]

    A = X - X.mean(0)
    eigenvalues, vectors = np.linalg.eigh(A @ A.T / 30)
    ratios = np.geomspace(1e-6, 1e8, 500)
    variances = 1 + np.outer(ratios, eigenvalues[1:])
    log_weights = -np.log(variances).sum(1) / 2 - 18 / 2 * np.log(((y @ vectors[:, 1:]) ** 2 / variances).sum(1))
    log_weights += [sampler._compute_log_prior(ratio) for ratio in ratios]
    expected = np.exp(log_weights - logsumexp(log_weights)) @ (ratios / (1 + ratios))
    assert np.mean(np.divide(draws, np.add(draws, 1))) == pytest.approx(expected, abs=0.07)


def test_chains_with_different_supports_are_not_converged(rng, monkeypatch):
    """Two identical columns give the same fitted values, so only the inclusion probabilities show the failure."""
    X = np.repeat(rng.standard_normal((200, 1)), 2, axis=1)
    y = X[:, 0] + rng.standard_normal(200)
    monkeypatch.setattr(spectral_sampler.SpectralSampler, "_exchange_effects", lambda _: None)
    chains = [make_sampler(SpectralDesign, X, y, Model(200), rng, 0.0, monkeypatch) for _ in range(2)]
    for index, chain in enumerate(chains):
        chain.state.effects[index] = 1
        chain.prior_odds[1] = 0
        chain._restore_state(chain.state)
    summary = run_until_converged(chains, 300, 0.15)
    assert summary.monte_carlo_error < 0.15
    assert not summary.is_converged(0.15)
