"""The contract of every prior."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy import sparse

import ampkit
from ampkit import operators, priors
from ampkit.backend.devices import get_device, to_numpy
from ampkit.priors.neural import has_torch

LEARNED = {
    "factorized": lambda: priors.Factorized(),
    "grbm": lambda: priors.GRBM(16, epochs=30),
    "support": lambda: priors.SupportRBM(16, epochs=30),
    "mixture": lambda: priors.GaussianMixture(4),
} | ({"neural": lambda: priors.Neural(widths=(16,), steps=120, batch_size=32)} if has_torch() else {})
FIXED = {"gauss-bernoulli": priors.GaussBernoulli(0.3, 0.6, 0.05), "sparse": priors.SparseMixture()}


@cache
def get_signals():
    rng = np.random.default_rng(0)
    patterns = (rng.random((4, 6, 8)) < 0.3) * rng.uniform(0.3, 0.9, (4, 6, 8))
    return patterns[rng.integers(4, size=520)] * rng.uniform(0.8, 1.1, (520, 6, 8))


@cache
def get_fitted_prior(name):
    return FIXED[name] if name in FIXED else LEARNED[name]().fit(get_signals()[20:])


@pytest.fixture(params=[*LEARNED, *FIXED])
def prior(request):
    return get_fitted_prior(request.param)


@pytest.fixture
def problem(rng):
    A = operators.random_matrix(36, 48, seed=rng)
    return get_signals()[:20].reshape(20, -1) @ A.T + 0.01 * rng.standard_normal((20, 36)), A


@pytest.mark.parametrize("solver", ["auto", "amp", "vamp"])
def test_prior_recovers_with_every_solver(prior, solver, problem, error_db, device):
    result = ampkit.recover(*device.move(problem), prior, noise_var=1e-4, solver=solver, shape=(6, 8))
    assert get_device(result.mean) == get_device(result.variance) == device
    assert np.median([error_db(*pair) for pair in zip(to_numpy(result.mean), get_signals(), strict=False)]) < -15
    assert (to_numpy(result.variance) >= 0).all()


def test_prior_result_is_independent_of_batch(prior, problem):
    y, A = problem
    batched, single = (ampkit.recover(rows, A, prior, noise_var=1e-4) for rows in (y, y[0]))
    np.testing.assert_allclose(batched.mean[0], single.mean, atol=0.02 if isinstance(prior, priors.Neural) else 1e-4)


def test_prior_survives_save_and_pickle(prior, problem, tmp_path):
    prior.save(tmp_path / "prior.safetensors")
    expected = ampkit.recover(*problem, prior, max_iterations=3).mean
    for copy in (ampkit.load_prior(tmp_path / "prior.safetensors"), pickle.loads(pickle.dumps(prior))):
        assert copy.settings == prior.settings
        np.testing.assert_array_equal(ampkit.recover(*problem, copy, max_iterations=3).mean, expected)


def test_denoise_follows_precise_evidence(prior, device):
    x = get_signals()[0]
    moments = prior.denoise(device.convert(x), 1e-4)
    assert get_device(moments.mean) == device
    mean, variance = map(to_numpy, moments)
    np.testing.assert_allclose(mean, x, atol=1e-3)
    assert variance.max() < 1e-6


@pytest.mark.parametrize("name", LEARNED)
class TestLearned:
    def test_recover_rejects_unfitted_prior(self, name, problem):
        with pytest.raises(ValueError, match="not fitted"):
            ampkit.recover(*problem, LEARNED[name]())

    def test_recover_rejects_other_size(self, name):
        with pytest.raises(ValueError, match="48 entries, but A has 30"):
            ampkit.recover(np.ones(10), np.ones((10, 30)), get_fitted_prior(name))

    @pytest.mark.parametrize(("scale", "offset"), [(255, 0), (1e-9, 0), (1e-200, 0), (1e150, 0), (2, -1), (1, 1000)])
    def test_fit_learns_any_range(self, name, scale, offset, problem, error_db):
        x, A = scale * get_signals() + offset, operators.random_matrix(44, 48)
        result = ampkit.recover(x[:20].reshape(20, -1) @ A.T, A, LEARNED[name]().fit(x[20:]), noise_var=0)
        assert error_db((result.mean - offset) / scale, get_signals()[:20]) < -10

    def test_fit_accepts_constant_and_duplicated_examples(self, name, problem):
        A = problem[1]
        for example in (np.full(48, 7), get_signals()[0].ravel()):
            result = ampkit.recover(A @ example, A, LEARNED[name]().fit(np.tile(example, (40, 1))), noise_var=1e-8)
            np.testing.assert_allclose(result.mean, example, atol=0.05, rtol=0.01)

    @pytest.mark.parametrize(
        ("X", "message"),
        [
            (np.ones((4, 4)), "at least"),
            (np.ma.masked_equal(np.eye(30), 1), "masked"),
            (np.ones(30), "non-empty"),
            (np.full((30, 4), np.nan), "finite"),
            ([np.ones(3)] * 20 + [np.ones(4)], "one shape"),
            (np.ones((30, 4), complex), "real numbers"),
        ],
    )
    def test_fit_rejects_invalid_examples(self, name, X, message):
        with pytest.raises((ValueError, TypeError), match=message):
            LEARNED[name]().fit(X)

    def test_fit_accepts_read_only_and_sparse_examples(self, name):
        X = get_signals()[:60].reshape(60, -1).copy()
        matrix = sparse.csr_array(X)
        for array in (X, matrix.data, matrix.indices, matrix.indptr):
            array.flags.writeable = False
        np.testing.assert_equal(LEARNED[name]().fit(matrix).arrays, LEARNED[name]().fit(X).arrays)

    @pytest.mark.parametrize("kind", ["large", "unusual direction", "duplicated", "fewer than entries"])
    def test_save_discloses_no_outlier(self, name, kind, rng):
        X = rng.standard_normal((20 if kind == "fewer than entries" else 200, 64))
        if kind == "unusual direction":
            X[3:] = X[3:, :4] @ rng.standard_normal((4, 64)) + 0.01 * X[3:]
        else:
            X[:3] *= [[1e4], [40], [10]]
        if kind == "duplicated":
            X[3] = X[1]
        prior = LEARNED[name]().fit(X)
        vectors = np.vstack([array.reshape(-1, 64) for array in prior.arrays.values() if array.shape[-1] == 64])
        vectors = vectors[vectors.std(1, dtype=float) > 0].astype(float)
        assert np.abs(np.corrcoef([*X[:3], *X[:3] ** 2], vectors)[:6, 6:]).max() < 0.8
        if kind != "unusual direction":  # There, only the axes along the outliers are left out.
            assert prior.facts["excluded_example_count"] == 3 + (kind == "duplicated")


def rewrite_file(path, change):
    with safe_open(path, "numpy") as file:
        metadata, arrays = file.metadata(), file.get_tensors()
    del metadata["sha256"]
    change(metadata, arrays)
    save_file(arrays, path, metadata)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "not an ampkit prior"),
        (lambda path: rewrite_file(path, lambda metadata, _: metadata.update(format_version="2")), "upgrade ampkit"),
        (
            lambda path: rewrite_file(path, lambda metadata, _: metadata.update(header=json.dumps({"family": "np"}))),
            "unknown",
        ),
        (lambda path: rewrite_file(path, lambda _, arrays: arrays.pop("weights")), "lacks 'weights'"),
        (
            lambda path: rewrite_file(path, lambda _, arrays: arrays.update(visible=np.ones((3, 5), np.float32))),
            "has shape",
        ),
    ],
)
def test_load_prior_rejects_damaged_file(damage, message, tmp_path):
    get_fitted_prior("grbm").save(path := tmp_path / "prior.safetensors")
    damage(path)
    with pytest.raises(ValueError, match=message):
        ampkit.load_prior(path)
