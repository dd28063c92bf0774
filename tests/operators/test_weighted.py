import numpy as np
import pytest

from ampkit import operators
from ampkit.operators.base import Scaled
from ampkit.operators.conjugate_gradient import solve_conjugate_gradient
from ampkit.operators.weighted import RowWeighted


def count_calls(monkeypatch, operator, name):
    calls, method = [], getattr(operator, name)
    monkeypatch.setattr(operator, name, lambda values: calls.append(1) or method(values))
    return calls


@pytest.mark.parametrize("spread", [0.0, 0.05])
def test_row_weights_keep_preconditioner(spread, rng, monkeypatch):
    profile = np.exp(-(np.arange(-6, 7) ** 2) / 8)
    blur = operators.Convolution(np.outer(profile, profile), (64, 64))
    operator = Scaled(blur, 0.1)
    y = operator.apply(rng.standard_normal((1, 64 * 64)))
    calls = count_calls(monkeypatch, blur, "apply_gram")
    operator.solve_regularized(y, 1e-3)
    plain_count = len(calls)
    calls.clear()
    RowWeighted(operator, 1 + spread * rng.random(y.size)).solve_regularized(y, 1e-3)
    assert len(calls) <= 1.2 * plain_count


def test_weighted_mask_is_solved_without_iteration(rng, monkeypatch):
    mask = operators.Mask(5, [0, 2, 3])
    calls = count_calls(monkeypatch, mask, "apply")
    solution = RowWeighted(Scaled(mask, 2.0), [1.0, 0.0, 3.0]).solve_regularized(np.ones((1, 3)), 1.0)
    np.testing.assert_allclose(solution, [[2 / 5, 0, 0, 6 / 37, 0]])
    assert not calls


@pytest.mark.parametrize("weights", [[1, 1], [0, 0, 0], [1, -1, 1], [1, np.nan, 1], [1, np.inf, 1]])
def test_row_weighted_rejects_invalid_weights(weights):
    with pytest.raises(ValueError, match="weights must"):
        RowWeighted(operators.Mask(3), weights)


def test_conjugate_gradient_saves_iterations_from_start(rng):
    eigenvalues, rhs, ridge = np.geomspace(1, 100, 200), rng.standard_normal((2, 200)), np.array([[0.1], [30.0]])
    expected, calls = rhs / (eigenvalues + ridge), []

    def solve(start):
        calls.clear()
        actual = solve_conjugate_gradient(
            lambda x: calls.append(1) or x * eigenvalues, rhs, 1e-4, ridge=ridge, start=start
        )
        np.testing.assert_allclose(actual, expected, atol=2e-3)
        return len(calls)

    cold_count = solve(None)
    assert solve(expected * (1 + 1e-3 * rng.standard_normal(200))) < cold_count / 2
    assert solve(1e6 * rng.standard_normal(rhs.shape)) <= cold_count + 3
