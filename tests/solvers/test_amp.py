from dataclasses import replace

import numpy as np
import pytest

import ampkit
from ampkit import operators, priors
from ampkit.operators import matrices

PRIOR = priors.GaussBernoulli(0.1)


def test_amp_matches_published_equations(rng):
    """(3)-(6) of Tramel et al. (2016) written out, with the per-entry variances that an uneven matrix calls for."""
    F = operators.random_matrix(30, 40, seed=rng) * np.geomspace(0.3, 3, 30)[:, None]
    y = F @ PRIOR.sample(40, rng) + 0.1 * rng.standard_normal(30)

    class Trusted(priors.GaussBernoulli):
        @property
        def traits(self):
            return replace(super().traits, trusts_variance=True)

    a, c, score = np.zeros(40), np.full(40, 0.1), np.zeros(30)
    for _ in range(4):
        V = F**2 @ c
        score = (y - (F @ a - V * score)) / (0.01 + V)
        A = F.T**2 @ (1 / (0.01 + V))
        B = A * a + F.T @ score
        slab = 1 / (1 + 9 * np.sqrt(1 + A) * np.exp(-(B**2) / (2 * (1 + A))))
        a = slab * B / (1 + A)
        c = slab * (1 / (1 + A) + (B / (1 + A)) ** 2) - a**2
    result = ampkit.recover(y, F, Trusted(0.1), noise_var=0.01, solver="amp", damping=0, max_iterations=4, tolerance=0)
    np.testing.assert_allclose(result.mean, a, atol=1e-10)


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-2])
def test_amp_sketch_preserves_accuracy(noise, sparse_problem, rng, monkeypatch, error_db):
    y, A, x = sparse_problem
    y = y + noise * rng.standard_normal(len(y))
    exact = error_db(ampkit.recover(y, A).mean, x)
    monkeypatch.setattr(matrices, "_MIN_FUSED_ENTRY_COUNT", 0)
    monkeypatch.setattr(matrices, "_MIN_SKETCHED_BYTE_COUNT", 0)
    assert operators.Matrix(A).sketch(x[None]) is not None
    assert error_db(ampkit.recover(y, A).mean, x) < max(exact + 0.3, -100)
    batch = ampkit.recover(y * np.geomspace(1e-3, 1e3, 7)[:, None], A).mean / np.geomspace(1e-3, 1e3, 7)[:, None]
    assert max(error_db(mean, x) for mean in batch) < max(exact + 0.3, -100)


def test_soft_threshold_recovers_behind_uneven_columns(sparse_problem, error_db):
    _, A, x = sparse_problem
    A = A * np.geomspace(0.1, 10, len(x))
    assert error_db(ampkit.recover(A @ x, A, ampkit.denoisers.SoftThreshold()).mean, x) < -50
