"""The entry points on every array library and device."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import ampkit
from ampkit import channels, denoisers, imaging, operators, priors
from ampkit.backend.devices import HOST, get_device, to_numpy


@cache
def build_problems():
    """Return `{name: (signals, A, options)}`. The names of those that iterate on the host start with "host"."""
    rng, prior = np.random.default_rng(0), priors.GaussBernoulli(0.1)
    A, x = operators.random_matrix(100, 200, seed=rng), prior.sample((3, 200), rng)
    digits, digit_matrix = ampkit.load_prior("mnist-grbm").sample(2), operators.random_matrix(300, 784, seed=rng)
    left, _, right = np.linalg.svd(A, full_matrices=False)
    image = np.add.outer(np.arange(16) > 5, np.arange(24) > 9) / 2
    vamp, amp = {"solver": "vamp"}, {"solver": "amp"}
    return {
        "iid": (x, A, {}),
        "float32": (x[0].astype(np.float32), A.astype(np.float32), {}),
        "complex": (x + 1j * x[::-1], A + 1j * rng.permutation(A), amp),
        "known prior and start": (x, A, {"prior": prior, "noise_var": 1e-4, "start": 0.9 * x}),
        "discrete": (np.sign(x), A, {"prior": priors.Discrete((-1, 0, 1), (1, 18, 1))}),
        "nonnegative": (abs(x), A, {"nonnegative": True}),
        "projected": (abs(x), A, {"prior": priors.GaussBernoulli(0.1, 0.5), "nonnegative": True}),
        "uneven rows and columns": (x, A * np.geomspace(0.5, 2, 100)[:, None] * np.geomspace(0.5, 2, 200), amp),
        "ill-conditioned": (x, left * np.geomspace(1, 0.2, 100) @ right, vamp),
        "sparse matrix": (x, sparse.csr_array(A * (abs(A) > 0.03)), amp),
        "fourier": (x, operators.ModulatedFourier.random(200, 0.4), vamp),
        "wavelets": (image, operators.DCT.random(image.shape, 0.7), {"basis": "haar", **vamp}),
        "coupled": (x, operators.SpatiallyCoupled(200, 3, bulk_rate=0.7), {"prior": prior}),
        "factorized": (digits, digit_matrix, {"prior": "mnist-factorized"}),
        "grbm": (digits, digit_matrix, {"prior": "mnist-grbm"}),
        "support rbm": (digits, digit_matrix, {"prior": "mnist-support"}),
        "host channel": (x, A, {"channel": channels.Outliers()}),
        "host denoiser": (image, operators.DCT.random(image.shape, 0.7), {"prior": denoisers.TotalVariation()}),
        "host and conjugate gradients": (
            prior.sample(6000, rng),
            aslinearoperator(
                sparse.random_array(
                    (3000, 6000), density=0.01, rng=rng, data_sampler=lambda size: rng.standard_normal(size)
                )
            ),
            {"max_iterations": 5, **vamp},
        ),
    }


def simulate_problem(name):
    x, A, options = build_problems()[name]
    operator = operators.as_operator(A)
    y = operator.forward(x.reshape(len(x), -1) if x.ndim == 3 else x)
    return y + (0.01 * np.random.default_rng(1).standard_normal(y.shape)).astype(y.dtype), A, options


def assert_same_result(actual, expected, device, tolerance):
    assert get_device(actual.mean) == get_device(actual.variance) == device
    for name in ("mean", "variance", "inclusion_probability"):
        if (values := getattr(expected, name)) is None:
            continue
        assert to_numpy(getattr(actual, name)).dtype == values.dtype
        assert np.linalg.norm(to_numpy(getattr(actual, name)) - values) <= tolerance * np.linalg.norm(values)
    for name in ("status", "solver", "iterations"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("name", build_problems())
def test_recover_matches_numpy(name, device):
    y, A, options = simulate_problem(name)
    y_copy, A_copy, options_copy = device.move((y, A, options))
    actual, expected = ampkit.recover(y_copy, A_copy, **options_copy), ampkit.recover(y, A, **options)
    is_rough = y.dtype == np.float32 or isinstance(options.get("prior"), str) or name == "coupled"
    assert_same_result(actual, expected, device, 1e-2 if is_rough else 1e-6)
    np.testing.assert_allclose(actual.history["residual"], expected.history["residual"], rtol=1e-2)
    np.testing.assert_array_equal(to_numpy(y_copy), simulate_problem(name)[0])


def test_recover_with_network_matches_numpy(device, error_db):
    pytest.importorskip("torch")
    y, A, _ = simulate_problem("grbm")
    actual, expected = (ampkit.recover(values, A, "mnist-best", max_iterations=4) for values in (device.convert(y), y))
    assert get_device(actual.mean) == device
    assert error_db(to_numpy(actual.mean), expected.mean) < -35  # It may compute in bfloat16.


@pytest.fixture
def transfers(device, monkeypatch):
    """Return a counter of the calls that read an array on `device` from the host."""
    if device == HOST or not device.runs_natively or device.library == "cupy":
        pytest.skip("there is no transfer, or the array type cannot be patched")
    counter, kind = Counter(), type(device.convert(np.zeros(1)))
    names = "numpy", "cpu", "item", "tolist", "__dlpack__", "__array__", "__bool__", "__float__", "__int__", "__index__"

    def count_calls(method):
        def call(*arguments, **options):
            counter[method] += 1
            return method(*arguments, **options)

        return call

    for name in filter(lambda name: hasattr(kind, name), names):
        monkeypatch.setattr(kind, name, count_calls(getattr(kind, name)))
    return counter


@pytest.mark.parametrize("name", [name for name in build_problems() if not name.startswith("host")])
def test_iteration_transfers_only_the_stopping_mask(name, device, transfers):
    (y, A, options), totals = simulate_problem(name), []

    def record_total(iterate):
        assert get_device(iterate.mean) == device
        totals.append((iterate.iteration, transfers.total()))

    ampkit.recover(device.convert(y), A, **options, callback=record_total)
    iteration_steps, transfer_counts = np.diff(totals, axis=0).T
    assert set(transfer_counts[iteration_steps == 1]) == {1}  # Zero would mean that it iterated on the host.


def build_imaging_calls():
    rng = np.random.default_rng(0)
    image, psf = rng.random((16, 20), np.float32), np.ones((3, 3))
    maps = np.exp(1j * rng.random((2, 16, 20))).astype(np.complex64) / 2**0.5
    mask, coordinates, angles = rng.random((16, 20)) < 0.6, rng.uniform(-0.5, 0.5, (200, 2)), np.arange(8) * np.pi / 8
    cartesian = np.fft.fftshift(np.fft.fft2(maps * image, norm="ortho"), (1, 2)) * mask
    samples = operators.Sense(maps, coordinates=coordinates).forward(image).reshape(2, -1)
    return {
        "denoise": (imaging.denoise, (rng.random((2, 16, 20, 3), np.float32), -1)),
        "volume": (imaging.deconvolve, (rng.poisson(20 * rng.random((8, 12, 12)) ** 4) * 1.0, np.ones((3, 3, 3)))),
        "inpaint": (imaging.inpaint, (image, mask)),
        "deconvolve": (imaging.deconvolve, (image, psf)),
        "cartesian": (imaging.reconstruct_mri, (cartesian, mask, maps)),
        "non-cartesian": (imaging.reconstruct_mri, (samples, None, maps, coordinates)),
        "ct": (imaging.reconstruct_ct, (operators.Radon(16, angles).forward(image[:, :16]).reshape(8, 16), angles, 8)),
    }


@pytest.mark.parametrize("name", build_imaging_calls())
def test_imaging_matches_numpy(name, device):
    (function, arguments), options = build_imaging_calls()[name], {"max_iterations": 3}
    assert_same_result(function(*device.move(arguments), **options), function(*arguments, **options), device, 2e-2)


def test_denoiser_function_receives_the_library_of_y(device, sparse_problem, error_db):
    (y, A, x), xp = sparse_problem, device.namespace

    def threshold(noisy, sigma):
        assert get_device(noisy) == device
        return xp.sign(noisy) * xp.maximum(xp.abs(noisy) - 1.2 * sigma, 0.0)

    assert error_db(to_numpy(ampkit.recover(device.convert(y), A, threshold).mean), x) < -20


def test_result_gives_probabilities_and_draws_on_the_device(device, sparse_problem):
    y, A, x = sparse_problem
    result = ampkit.recover(device.convert(y), A)
    draws = result.sample(2)
    assert get_device(result.inclusion_probability) == get_device(draws) == device
    np.testing.assert_array_equal(to_numpy(result.inclusion_probability) > 0.5, x != 0)
    np.testing.assert_allclose(to_numpy(draws), [x, x], atol=1e-2)


def test_device_option_returns_numpy_for_numpy_input(device, sparse_problem):
    y, A, _ = sparse_problem
    assert_same_result(
        ampkit.recover(y, A, noise_var=1e-6, device=device), ampkit.recover(y, A, noise_var=1e-6), HOST, 1e-6
    )


@pytest.mark.parametrize("name", ["gpu", "cuda:x", "cuda:99"])
def test_device_option_rejects_unknown_device(name, sparse_problem):
    with pytest.raises(ValueError, match=f"device.*{name}"):
        ampkit.recover(*sparse_problem[:2], device=name)


def test_recover_accepts_tensors_that_numpy_cannot_view(sparse_problem, error_db):
    torch, (y, A, x) = pytest.importorskip("torch"), sparse_problem
    y, A = torch.nn.Parameter(torch.tensor(y)), torch.tensor(A)
    assert error_db(ampkit.recover(y, A.to_sparse()).mean.numpy(), x) < -60
    assert error_db(ampkit.recover(y.bfloat16(), A, noise_var=torch.tensor(1e-6)).mean.numpy(), x) < -30
