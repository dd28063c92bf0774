import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

import ampkit
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.planning import Plan
from ampkit.inference.validation import build_problem
from ampkit.solvers.amp import AMP
from ampkit.solvers.vamp import VAMP


def test_fallback_replaces_only_failed_signals(sparse_problem, error_db):
    _, A, x = sparse_problem
    A = A * np.geomspace(1, 1e-3, len(A))[:, None]
    y = np.stack([A @ x, np.zeros(len(A)), A @ x[::-1]])
    outcome = PlanExecutor(build_problem(y, A, None), Plan(AMP, VAMP)).run(y, np.arange(3), None, Controls())
    assert outcome.solver.tolist() == ["vamp", "amp", "vamp"]
    assert error_db(outcome.mean * outcome.unit, np.stack([x, 0 * x, x[::-1]])) < -60
    np.testing.assert_array_equal(np.isfinite(outcome.history[..., 0]).sum(1), outcome.iterations)


@pytest.mark.parametrize("is_blur", [False, True])
def test_max_iterations_only_limits(is_blur, sparse_problem):
    _, A, x = sparse_problem
    A = gaussian_filter1d(np.eye(120), 2)[::2] if is_blur else A
    y = A @ x[: A.shape[1]]
    expected = ampkit.recover(y, A)
    np.testing.assert_array_equal(ampkit.recover(y, A, max_iterations=5000).mean, expected.mean)
    for limit in (2, expected.iterations - 1):
        actual = ampkit.recover(y, A, max_iterations=limit)
        assert (actual.solver, actual.iterations, actual.converged) == (expected.solver, limit, False)
        np.testing.assert_array_equal(actual.history["step"], expected.history["step"][:limit])


@pytest.mark.parametrize("prior", [None, ampkit.priors.SparseMixture()])
def test_large_max_iterations_keeps_average_of_oscillating_run(prior):
    rng, positions = np.random.default_rng(911), np.arange(160)
    x = rng.standard_normal((4, 160)) * (rng.random((4, 160)) < 0.06)
    A = np.exp(-0.5 * ((positions[::2, None] - positions) / 1.5) ** 2)
    y = x @ A.T + 0.01 * np.random.default_rng(0).standard_normal((4, 80))
    result = ampkit.recover(y, A, prior, max_iterations=100_000)
    np.testing.assert_array_equal(result.variance, ampkit.recover(y, A, prior).variance)
    ratios = ((result.mean - x) ** 2).mean(1) / result.variance.mean(1)
    assert ratios[result.converged].max() < 10
