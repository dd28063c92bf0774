import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator

import ampkit
from ampkit import channels, operators, priors
from ampkit.inference.validation import build_problem

PRIOR = priors.GaussBernoulli(0.1)


ONES = np.ones((3, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [1, np.nan, 2]}, "y must be finite"),
        ({"y": []}, "y must not be empty"),
        ({"y": np.ones(4)}, r"y must have shape \(3,\)"),
        ({"y": "abc"}, "y must contain numbers"),
        ({"A": ONES * np.inf}, "A must be finite"),
        ({"A": 0 * ONES}, "non-zero"),
        ({"A": np.ones(3)}, r"\(M, N\) matrix"),
        ({"A": LinearOperator((3, 4), lambda x: ONES @ x)}, "no adjoint"),
        ({"A": LinearOperator((3, 4), lambda x: ONES @ x, lambda y: 2 * ONES.T @ y)}, "wrong adjoint"),
        ({"noise_var": -1}, "noise_var must"),
        ({"noise_var": [1, 2]}, "one noise variance for each"),
        ({"prior": priors.GRBM}, "prior must be an instance"),
        ({"shape": (3, 3)}, "9 entries"),
        ({"start": np.ones(5)}, "start must"),
        ({"solver": "lasso"}, "solver must"),
        ({"damping": 1}, "damping must"),
        ({"basis": "curvelet"}, "basis must"),
        ({"basis": np.ones((4, 4))}, "orthogonal"),
        ({"complex_signal": True, "nonnegative": True}, "nonnegative"),
        ({"y": [1j, 0, 0], "complex_signal": False}, "y is complex"),
    ],
)
def test_recover_names_invalid_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ampkit.recover(**{"y": np.ones(3), "A": ONES} | change)


def test_channel_rejects_scale_out_of_range():
    with pytest.raises(ValueError, match="rescale y and A"):
        ampkit.recover(np.full(3, 1e-200), np.eye(3), channel=channels.Magnitude())


@pytest.mark.parametrize(("condition", "is_densified"), [(2, False), (100, True)])
def test_sizeable_operator_is_densified_only_if_ill_conditioned(condition, is_densified, rng, error_db):
    transform, gains = operators.DCT.random(1100, 0.5), rng.permutation(np.geomspace(1, condition, 550))
    A = LinearOperator(transform.shape, lambda x: gains * transform.forward(x), lambda y: transform.adjoint(gains * y))
    x = priors.GaussBernoulli(0.05).sample(1100, rng)
    assert (build_problem(A @ x, A, None).normalization.matrix is not None) == is_densified
    assert error_db(ampkit.recover(A @ x, A).mean, x) < -60
