import dask.array
import numpy as np

import ampkit


def test_recover_is_lazy_for_dask_array(sparse_problem):
    A = sparse_problem[1]
    y = ampkit.priors.GaussBernoulli(0.05).sample((12, 400), 1) @ A.T
    result = ampkit.recover(dask.array.from_array(y, (5, 90)), A)
    assert isinstance(result.mean, dask.array.Array)
    mean, converged = dask.compute(result.mean, result.converged)
    np.testing.assert_allclose(mean, ampkit.recover(y, A).mean, atol=1e-9)
    assert converged.all()
