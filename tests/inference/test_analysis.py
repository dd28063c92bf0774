import numpy as np
import pytest
from scipy import sparse
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.linalg import LinearOperator

import ampkit
from ampkit import operators
from ampkit.inference.analysis import Analysis
from ampkit.inference.coherence import Coherence
from ampkit.inference.validation import build_problem


@pytest.mark.parametrize("factor", [1, -3, 1j])
def test_coherence_finds_one_parallel_pair(factor, rng):
    A = operators.random_matrix(300, 1000, seed=rng)
    A = A + 1j * np.roll(A, 1, 0) if factor == 1j else A
    assert Analysis(build_problem(A[:, 0], A, None)).coherence == Coherence.NONE
    A[:, 17] = factor * A[:, 803]
    assert Analysis(build_problem(A[:, 0], A, None)).coherence == Coherence.STRONG


def test_is_iid_measures_matrix_free_operator(sparse_problem, monkeypatch):
    monkeypatch.setattr("ampkit.inference.validation.MAX_DENSIFIED_ENTRIES", 0)
    y, A, _ = sparse_problem
    for B, expected in ((A, True), (gaussian_filter1d(A, 1), False), (A + 0.1, False)):
        problem = build_problem(y, LinearOperator(B.shape, B.dot, B.T.dot), None)
        assert problem.normalization.matrix is None
        assert Analysis(problem).is_iid == expected


def test_iid_plan_needs_no_decomposition(sparse_problem, monkeypatch):
    monkeypatch.setattr(operators.Matrix, "decomposition", lambda self: pytest.fail("the matrix was decomposed"))
    assert ampkit.recover(*sparse_problem[:2]).solver == "amp"


@pytest.mark.parametrize(("row_count", "stays_sparse"), [(400, False), (1000, True)])
def test_sparse_matrix_with_mean_has_no_parallel_columns(row_count, stays_sparse, rng):
    A = sparse.random_array((row_count, 3 * row_count), density=12 / row_count, rng=rng)
    problem = build_problem(np.zeros(row_count), A, None)
    assert problem.normalization.matrix.is_sparse == stays_sparse
    assert Analysis(problem).coherence < Coherence.STRONG
