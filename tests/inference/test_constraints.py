import numpy as np
import pytest

import ampkit
from ampkit import denoisers, operators, priors


@pytest.mark.parametrize(
    "prior",
    [
        priors.GaussBernoulli(0.1),
        priors.SparseMixture(),
        denoisers.SoftThreshold(),
        priors.Discrete((-1, 0, 1), (0.1, 0.9, 0.1)),
    ],
)
def test_nonnegative_improves_sparse_recovery(prior, rng):
    A, x = operators.random_matrix(130, 400, seed=rng), abs(priors.GaussBernoulli(0.1).sample((4, 400), rng))
    x = np.sign(x) if isinstance(prior, priors.Discrete) else x
    y = x @ A.T + 0.02 * rng.standard_normal((4, 130))
    free, constrained = (ampkit.recover(y, A, prior, nonnegative=flag).mean for flag in (False, True))
    assert constrained.min() >= 0
    assert np.mean((constrained - x) ** 2) < np.mean((np.maximum(free, 0) - x) ** 2) + 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"prior": "photo-best"},
        {"prior": denoisers.TotalVariation()},
        {"prior": denoisers.NonLocalMeans()},
        {"basis": "haar"},
    ],
)
def test_nonnegative_combines_with_image_priors(options, rng):
    image, A = np.pad(np.ones((12, 12)), 10), operators.Convolution(np.ones((3, 3)) / 9, (32, 32), "periodic")
    y = A.forward(image) + 0.05 * rng.standard_normal(1024)
    result = ampkit.recover(y, A, nonnegative=True, max_iterations=25, **options)
    assert result.mean.min() == 0
    assert np.mean((result.mean - image) ** 2) < np.mean((y - image.ravel()) ** 2)


def test_nonnegative_rejects_negative_prior():
    with pytest.raises(ValueError, match="value of 0 or more"):
        ampkit.recover([1.0], [[1.0]], priors.Discrete((-2, -1)), nonnegative=True)
