import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

import ampkit
from ampkit import operators, priors
from ampkit.inference import normalization

PRIOR = priors.GaussBernoulli(0.1)


def test_zero_column_returns_prior(sparse_problem):
    _, A, x = sparse_problem
    A[:, 7] = 0
    for solver in ("amp", "vamp"):
        result = ampkit.recover(A @ x, A, priors.GaussBernoulli(0.1, 0.5, 1.0), solver=solver)
        assert (result.mean[7], result.variance[7]) == pytest.approx((0.05, 0.125 - 0.05**2), rel=1e-6)


def test_mask_returns_prior_for_unmeasured_entries(sparse_problem):
    x, mask = sparse_problem[2], operators.Mask(400, np.arange(0, 400, 2))
    result = ampkit.recover(x[::2], mask, PRIOR, noise_var=1e-8)
    np.testing.assert_allclose(result.mean[::2], x[::2], atol=1e-3)
    np.testing.assert_allclose(result.variance[1::2], 0.1)


def test_normalization_equilibrates_matrix_free_operator(rng, error_db):
    rows, sizes, x = operators.DCT.random(6000, 0.45), 10 ** rng.uniform(-1, 1, 6000), PRIOR.sample(6000, rng)
    A = LinearOperator(rows.shape, lambda v: rows.forward(sizes * v), lambda v: sizes * rows.adjoint(v))
    result = ampkit.recover(A @ x, A)
    assert (result.solver, result.status) == ("vamp-cg", "converged")
    assert error_db(result.mean, x) < -60


@pytest.mark.parametrize("is_dense", [False, True])
def test_large_sparse_matrix_is_not_decomposed(is_dense, rng, monkeypatch, error_db):
    monkeypatch.setattr(normalization, "_MAX_SPARSE_DECOMPOSED_SIDE", 100)
    monkeypatch.setattr(operators.Matrix, "decomposition", lambda self: pytest.fail("the matrix was decomposed"))
    A = sparse.random_array((800, 1200), density=0.015, rng=rng, data_sampler=rng.standard_normal)
    x = PRIOR.sample(1200, rng)
    result = ampkit.recover(A @ x, A.toarray() if is_dense else A)
    assert result.solver == "vamp-cg"
    assert error_db(result.mean, x) < -60
