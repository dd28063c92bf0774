import numpy as np
import pytest
from scipy import fft
from scipy.ndimage import gaussian_filter1d

import ampkit
from ampkit import operators, priors
from ampkit.inference.convergence import Controls
from ampkit.inference.driver import run_solver
from ampkit.inference.validation import build_problem
from ampkit.solvers.expectation_propagation import ExpectationPropagation

PRIOR = priors.GaussBernoulli(0.1)


def build_blur(columns, width):
    return gaussian_filter1d(np.eye(columns), width)[::2]


COHERENT = {
    "blur": lambda A: build_blur(200, 2),
    "low frequencies": lambda A: fft.dct(np.eye(200), norm="ortho", axis=0)[:100],
    "smooth rows": lambda A: gaussian_filter1d(A, 2),
    "near duplicates": lambda A: np.hstack([A[:, :100], A[:, :100] + 0.01 * A[:, 100:]]),
    "blocks": lambda A: A * np.kron(np.eye(4), np.ones((25, 50))),
    "heavy tails": lambda A: A / np.roll(A, 7, 1)[::-1],
}


@pytest.mark.parametrize("family", COHERENT)
def test_propagation_separates_coherent_columns(family, rng, error_db):
    A, x = COHERENT[family](operators.random_matrix(100, 200, seed=rng)), PRIOR.sample((3, 200), rng)
    result = ampkit.recover(x @ A.T, A)
    assert result.converged.all()
    assert error_db(result.mean, x) < -60


def test_propagation_resolves_spikes_from_low_frequencies(rng, error_db):
    A, x = fft.dct(np.eye(800), norm="ortho", axis=0)[:50], np.zeros(800)
    x[[90, 130, 400, 610]] = 1, -0.7, 2, 0.5
    result = ampkit.recover(A @ x, A)
    assert result.converged
    assert error_db(result.mean, x) < -60


def test_propagation_matches_gaussian_posterior(rng):
    A = build_blur(120, 2) * (rng.random((60, 1)) < 0.7)
    y = A @ rng.standard_normal(120) + 0.01 * rng.standard_normal(60)
    covariance = np.linalg.inv(A.T @ A / 1e-4 + np.eye(120))
    solver = ExpectationPropagation(build_problem(y, A, priors.GaussBernoulli(1.0), noise_var=1e-4))
    outcome = run_solver(solver, y[None], np.arange(1), None, Controls())
    np.testing.assert_allclose((outcome.mean * outcome.unit)[0], covariance @ A.T @ y / 1e-4, atol=0.02)
    np.testing.assert_allclose((outcome.variance * outcome.unit**2)[0], np.diag(covariance), rtol=0.02)
