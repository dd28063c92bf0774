import numpy as np
import pytest

import ampkit
from ampkit import operators, priors
from ampkit.operators import matrices


@pytest.mark.parametrize("solver", ["amp", "vamp", "vamp-cg"])
@pytest.mark.parametrize("rows", [150, 400])
def test_gaussian_prior_gives_ridge_estimate(solver, rows, rng, monkeypatch):
    if solver == "vamp-cg":
        monkeypatch.setattr(matrices, "MAX_DECOMPOSED_SIDE", 10)
    A = operators.random_matrix(rows, 250, seed=rng)
    y = A @ rng.standard_normal(250) + 0.3 * rng.standard_normal(rows)
    covariance = np.linalg.inv(A.T @ A / 0.09 + np.eye(250))
    result = ampkit.recover(
        y, A, priors.GaussBernoulli(1.0), noise_var=0.09, solver=solver[:4].strip("-"), tolerance=1e-4
    )
    assert result.solver == solver
    assert np.mean((result.mean - covariance @ A.T @ y / 0.09) ** 2) < 0.02 * np.diag(covariance).mean()
    assert result.variance.mean() == pytest.approx(np.diag(covariance).mean(), rel=0.3)
