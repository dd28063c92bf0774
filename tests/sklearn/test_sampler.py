from itertools import product

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import logsumexp

from ampkit.sklearn import sampler as sampler_module
from ampkit.sklearn.design import SparseDesign, SpectralDesign
from ampkit.sklearn.posterior import run_chain
from ampkit.sklearn.sampler import BackgroundPrior, ChainState, Model, Sampler, build_sampler

SLAB_VARIANCE = 0.7


def make_sampler(design_type, X, y, model, rng, background_variance, monkeypatch):
    """Return a sampler with fixed hyperparameters and an isotropic background."""
    monkeypatch.setattr(Sampler, "_update_background_prior", lambda *_, **__: None)
    monkeypatch.setattr(Sampler, "_update_slab_variance", lambda *_: None)
    monkeypatch.setattr(sampler_module, "MIN_KNEE", 1e12)
    state = ChainState(np.zeros(X.shape[1]), BackgroundPrior(background_variance), SLAB_VARIANCE, 1.0)
    return build_sampler(design_type(sparse.csc_array(X), np.ones(len(y)), True), y, model, rng, state)


@pytest.mark.parametrize("design_type", [SpectralDesign, SparseDesign])
def test_sampler_matches_exact_enumeration(design_type, rng, monkeypatch):
    X = rng.standard_normal((14, 5)) + 1
    X[:, 1] = X[:, 0] + 0.2 * rng.standard_normal(14)
    y = X[:, 0] + 0.4 * X[:, 2] + rng.standard_normal(14)
    sampler = make_sampler(design_type, X, y, Model(14), rng, 0.03, monkeypatch)
    summary = run_chain(sampler, 4000)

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
    draws = np.array([(sampler.step(), sampler.state.effects[0])[1] for _ in range(2000)])

    grid, step = np.linspace(0, 6, 6000, retstep=True)
    likelihood_ratio = np.exp(np.sum(X**2) * (slope * grid - grid**2 / 2))
    masses = stats.halfnorm.pdf(grid, scale=SLAB_VARIANCE**0.5) * likelihood_ratio * step / 3
    assert np.mean(draws > 0) == pytest.approx(masses.sum() / (1 + masses.sum()), rel=0.35)
    assert draws[draws > 0].mean() == pytest.approx(grid @ masses / masses.sum(), rel=0.3)


def test_sparse_sampler_agrees_with_spectral_sampler(rng, monkeypatch):
    monkeypatch.setattr(sampler_module, "MIN_KNEE", 1e12)
    monkeypatch.setattr(sampler_module, "STEP_SIZES", np.array(sampler_module.STEP_SIZES) * [1, 0, 1])
    X = sparse.random_array((300, 500), density=0.05, format="csc", rng=rng) * 8
    y = X @ np.r_[1.5, -1, 0.08 * rng.standard_normal(498)] + rng.standard_normal(300)
    posteriors = []
    for design_type in (SpectralDesign, SparseDesign):
        sampler = build_sampler(design_type(X, np.ones(300), True), y, Model(300), rng)
        run_chain(sampler, 64)
        posteriors.append(run_chain(sampler, 256).posterior)
    expected, actual = posteriors
    assert np.sum((actual.coefficients - expected.coefficients) ** 2) < 0.1 * np.sum(expected.deviations**2)
    assert np.sum(actual.deviations**2) == pytest.approx(np.sum(expected.deviations**2), rel=0.3)
