import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.ndimage import gaussian_filter1d

import ampkit
from ampkit import operators, priors
from ampkit.inference import analysis

PRIOR = priors.GaussBernoulli(0.1)


def build_blur(columns, width):
    return gaussian_filter1d(np.eye(columns), width)[::2]


@pytest.mark.parametrize("duplicate_count", [20, 100])
def test_identical_columns_widen_error_bars(duplicate_count, rng):
    A, x = operators.random_matrix(100, 200, seed=rng), PRIOR.sample((6, 200), rng)
    A[:, :duplicate_count] = A[:, -duplicate_count:]
    result = ampkit.recover(x @ A.T, A)
    assert 0.5 < result.variance.mean() / np.mean((result.mean - x) ** 2) < 5


def test_bootstrap_calibrates_vamp_behind_blur(rng, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_FACTORIZATION_WORK", 0)
    monkeypatch.setattr("ampkit.posterior.banded._MAX_WORK", 0)
    A, x = build_blur(600, 2), PRIOR.sample((4, 600), rng)
    result = ampkit.recover(x @ A.T, A)
    assert 0.3 < result.variance.mean() / np.mean((result.mean - x) ** 2) < 3


def test_bootstrap_covers_unmeasured_subband(rng):
    A, x = build_blur(256, 2), np.cumsum(PRIOR.sample((4, 256), rng), 1)
    result = ampkit.recover(x @ A.T, A, basis="haar")
    assert 0.2 < result.variance.mean() / np.mean((result.mean - x) ** 2) < 5


def test_large_diagonal_blocks_are_not_overconfident(rng):
    A, x = block_diag(*rng.standard_normal((3, 80, 160))), priors.GaussBernoulli(0.17).sample((6, 480), rng)
    result = ampkit.recover(x @ A.T, A, priors.SparseMixture())
    errors = ((result.mean - x) ** 2).mean(1)
    assert (errors < 4 * result.variance.mean(1) + 1e-6)[result.converged].all()
    assert np.median(errors) < 1e-6
