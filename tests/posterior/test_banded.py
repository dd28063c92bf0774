import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter1d

import ampkit
from ampkit import operators, priors
from ampkit.posterior.banded import get_banded


def test_get_banded_rejects_scattered_entries(rng):
    assert get_banded(operators.Matrix(sparse.random_array((500, 1000), density=0.02, rng=rng))) is None


def test_recover_resolves_a_long_blur_exactly(rng, error_db):
    A, x = gaussian_filter1d(np.eye(1000), 2)[::2], priors.GaussBernoulli(0.05).sample(1000, rng)
    result = ampkit.recover(A @ x, A)
    assert result.solver == "vamp-entries"
    assert error_db(result.mean, x) < -60
