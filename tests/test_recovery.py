import numpy as np
import pylops
import pytest
from scipy import fft, sparse
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import ampkit
from ampkit import channels, denoisers, operators, priors

PRIOR = priors.GaussBernoulli(0.1)


def set_condition_number(A, condition):
    left, _, right = np.linalg.svd(A, full_matrices=False)
    return left * np.geomspace(1, 1 / condition, len(A)) @ right


FAMILIES = {
    "masks": lambda A: A > 0,
    "integers": lambda A: np.rint(100 * A).astype(int),
    "mean": lambda A: A + 5,
    "row means": lambda A: A + np.linspace(0, 1, len(A))[:, None],
    "low rank on top": lambda A: A + 30 * A[:, :3] @ A[:3],
    "condition": lambda A: set_condition_number(A, 1e3),
    "correlated": lambda A: A + 0.9 * np.roll(A, 1, 1) + 0.8 * np.roll(A, 2, 1),
    "uneven columns": lambda A: A * np.geomspace(0.1, 10, A.shape[1]),
    "uneven rows": lambda A: A * np.geomspace(0.01, 10, len(A))[:, None],
    "sparse": lambda A: sparse.csr_matrix(A * (np.abs(A) > 0.09)),
    "duplicated": lambda A: np.vstack([A, A[:30]]),
    "zero rows": lambda A: np.vstack([A, 0 * A[:30]]),
    "dft": lambda A: fft.fft(np.eye(A.shape[1]))[np.argsort(A[0])[: len(A)]],
    "tiny float32": lambda A: (1e-12 * A).astype(np.float32),
    "huge float32": lambda A: np.asfortranarray(1e12 * A, np.float32),
    "tall": lambda A: np.vstack([A, np.roll(A, 1, 1), np.roll(A, 5, 1)]),
    "wrapped": aslinearoperator,
    "scipy": lambda A: LinearOperator(A.shape, A.dot, A.T.dot),
    "pylops": lambda A: pylops.MatrixMult(A) @ pylops.Flip(A.shape[1]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_recover_handles_matrix_family(family, sparse_problem, error_db):
    _, A, x = sparse_problem
    A = FAMILIES[family](A)
    result = ampkit.recover(A @ x, A)
    assert result.converged
    assert error_db(result.mean, x) < -60


CONTAINERS = {
    "csr": sparse.csr_array,
    "matrix": operators.Matrix,
    "linear operator": lambda A: LinearOperator(A.shape, A.dot, A.T.dot),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("family", ["iid", "masks", "blocks", "blur", "selection"])
@pytest.mark.parametrize("prior", [None, denoisers.TotalVariation()], ids=["sparse", "total variation"])
def test_recover_is_independent_of_container(container, family, prior, rng):
    A = operators.random_matrix(60, 120, seed=rng)
    A = {
        "iid": A,
        "masks": 1.0 * (A > 0),
        "blocks": A * np.kron(np.eye(3), np.ones((20, 40))),
        "blur": gaussian_filter1d(np.eye(120), 1)[::2],
        "selection": np.eye(120)[::2],
    }[family]
    x = priors.GaussBernoulli(0.05).sample(120, rng)
    y = A @ (x if prior is None else x.cumsum()) + 1e-3 * rng.standard_normal(60)
    expected, actual = (ampkit.recover(y, B, prior, max_iterations=12) for B in (A, CONTAINERS[container](A)))
    assert (actual.solver, actual.status, actual.iterations) == (expected.solver, expected.status, expected.iterations)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-5)


@pytest.mark.parametrize(("y_scale", "matrix_scale"), [(1e-200, 1), (1e200, 1), (1e-200, 1e-200), (1e100, 1e200)])
@pytest.mark.parametrize("case", ["iid", "masks", "csr", "linear operator", "blur", "denoiser", "basis"])
def test_recover_is_scale_equivariant(y_scale, matrix_scale, case, rng):
    A, x = operators.random_matrix(60, 120, seed=rng), priors.GaussBernoulli(0.05).sample(120, rng)
    A = {"masks": 1.0 * (A > 0), "blur": gaussian_filter1d(np.eye(120), 1)[::2]}.get(case, A)
    options = {"denoiser": {"prior": denoisers.SoftThreshold()}, "basis": {"basis": "dct"}}.get(case, {})
    y, wrap = A @ x + 1e-3 * rng.standard_normal(60), CONTAINERS.get(case, np.asarray)
    expected = ampkit.recover(y, A, max_iterations=25, **options)
    actual = ampkit.recover(y * y_scale, wrap(A * matrix_scale), max_iterations=25, **options)
    assert (actual.solver, actual.status) == (expected.solver, expected.status)
    np.testing.assert_allclose(actual.mean * (matrix_scale / y_scale), expected.mean, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_recover_handles_extreme_float32(scale, sparse_problem, error_db):
    y, A, x = sparse_problem
    result = ampkit.recover((y * scale).astype(np.float32), (A * scale).astype(np.float32))
    assert result.converged
    assert error_db(result.mean, x) < -60


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "vamp"},
        {"basis": "haar"},
        {"prior": denoisers.TotalVariation()},
        {"channel": channels.Outliers()},
        {"noise_var": np.broadcast_to(np.linspace(1e-6, 1e-4, 200), 200)},
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_recover_accepts_read_only_inputs(options, dtype, sparse_problem):
    y, A, x = (values.astype(dtype) for values in sparse_problem)
    y.flags.writeable = A.flags.writeable = x.flags.writeable = False
    result = ampkit.recover(y, A, start=x, max_iterations=3, **options)
    assert np.isfinite(result.mean).all()
    assert not np.shares_memory(result.mean, x)


def test_recover_reads_xarray_eagerly(sparse_problem):
    xarray = pytest.importorskip("xarray")
    y, A, _ = sparse_problem
    result = ampkit.recover(xarray.DataArray(y), xarray.DataArray(A))
    assert isinstance(result.mean, np.ndarray)
    np.testing.assert_array_equal(result.mean, ampkit.recover(y, A).mean)


@pytest.mark.parametrize("container", CONTAINERS)
def test_recover_takes_column_major_matrix(container, sparse_problem, error_db):
    y, A, x = sparse_problem
    result = ampkit.recover(y, CONTAINERS[container](A), shape=(16, 25), order="F")
    assert error_db(result.mean, x.reshape((16, 25), order="F")) < -60


def test_recover_reports_learned_parameters_per_signal(rng):
    A = operators.random_matrix(1000, 2000, seed=rng)
    x = np.stack(
        [
            scale * priors.GaussBernoulli(density).sample(2000, rng)
            for density, scale in [(0.03, 1e-6), (0.15, 1e5), (0.9, 1)]
        ]
    )
    noise = 1e-3 * np.mean(x**2, 1)
    result = ampkit.recover(x @ A.T + np.sqrt(noise[:, None]) * rng.standard_normal((3, 1000)), A)
    np.testing.assert_allclose(result.learned["density"][:2], [0.03, 0.15], rtol=0.25)
    np.testing.assert_allclose(result.learned["noise_var"][:2], noise[:2], rtol=0.3)
    assert result.learned["determined"].tolist() == [True, True, False]
    np.testing.assert_allclose(result.variance.mean(1), np.mean((result.mean - x) ** 2, 1), rtol=0.5)


def test_recover_handles_complex_and_nonnegative_signals(rng, error_db):
    A = operators.random_matrix(64, 400, seed=rng)
    x, z = np.abs(PRIOR.sample(400, rng)), priors.GaussBernoulli(0.03).sample(400, rng, complex_signal=True)
    wide = A + 1j * operators.random_matrix(64, 400, seed=rng)
    assert error_db(ampkit.recover(A @ z, A).mean, z) < -60
    assert error_db(ampkit.recover(wide @ z, wide).mean, z) < -60
    result = ampkit.recover(wide @ x, wide, nonnegative=True)
    assert result.mean.dtype == float
    assert result.mean.min() >= 0
    assert error_db(result.mean, x) < -60


@pytest.mark.parametrize("basis", ["wavelet", "haar", "dct"])
def test_recover_finds_sparsity_in_basis(basis, rng, error_db):
    transform = (
        operators.DCT((16, 32)) if basis == "dct" else operators.Wavelet((16, 32), *["haar"] * (basis == "haar"))
    )
    x, A = transform.adjoint(PRIOR.sample(512, rng)), operators.random_matrix(256, 512, seed=rng)
    assert error_db(ampkit.recover(A @ x.ravel(), A, shape=x.shape, basis=basis).mean, x) < -60


def test_recover_honors_controls_and_reports_status(sparse_problem, error_db):
    y, A, x = sparse_problem
    y.flags.writeable = A.flags.writeable = False
    steps = []
    short = ampkit.recover(y, A, PRIOR, max_iterations=3, callback=steps.append)
    assert (short.status, short.converged, short.iterations, len(short.history["sigma"])) == ("step limit", False, 3, 3)
    np.testing.assert_array_equal(steps[-1].mean[0], short.mean)
    assert not ampkit.recover(y, A, PRIOR, damping=0.999, max_iterations=30).converged
    assert ampkit.recover(y, A, PRIOR, start=x).iterations < ampkit.recover(y, A, PRIOR).iterations / 2
    assert ampkit.recover(y, A, priors.Discrete((0, 0.01)), noise_var=1e-8).status == "does not fit"
    diverged = ampkit.recover(y, A, lambda noisy, sigma: 1e3 * np.roll(noisy, 1), solver="amp")
    assert diverged.status == "diverged"
    assert np.isfinite(diverged.mean).all()
    assert ampkit.recover(y.astype(np.float32), A).mean.dtype == np.float32


@pytest.mark.parametrize("prior", [None, PRIOR, denoisers.SoftThreshold()])
@pytest.mark.parametrize("solver", ["amp", "vamp"])
@pytest.mark.parametrize("noise_var", [None, 0, 1e-8])
def test_recover_maps_zero_measurements_to_zero(prior, solver, noise_var, sparse_problem):
    result = ampkit.recover(np.zeros(200, int), sparse_problem[1], prior, solver=solver, noise_var=noise_var)
    assert result.converged
    np.testing.assert_allclose(result.mean, 0, atol=1e-9)
    assert result.variance.max() < 1e-6
