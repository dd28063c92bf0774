import shutil
import signal
from functools import partial

import numpy as np
import pytest
from skimage import data

from ampkit import demos, operators, priors
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.backend.devices import HOST, Device, get_device, to_numpy

GPU_DEVICE_NAMES = ["torch-cuda", "cupy"] if shutil.which("nvidia-smi") else []


@pytest.fixture(params=["numpy", "strict", "torch", "torch-namespace", *GPU_DEVICE_NAMES])
def device(request, monkeypatch):
    """Return each `Device` in turn. "torch-namespace" runs CPU tensors through the code that a GPU runs."""
    if request.param == "numpy":
        return HOST
    if request.param == "strict":  # This device refuses implicit conversion to NumPy.
        return Device("array_api_strict", pytest.importorskip("array_api_strict").Device("device1"))
    library = pytest.importorskip(request.param.partition("-")[0])
    if request.param in GPU_DEVICE_NAMES and not library.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if request.param == "cupy":
        return Device("cupy", library.cuda.Device(0))
    if request.param == "torch-namespace":
        monkeypatch.setattr(Device, "runs_natively", True)
    return Device("torch", library.device("cuda:0" if request.param == "torch-cuda" else "cpu"))


@pytest.fixture
def check_operator_on_device(device, rng):
    """Return a function that asserts that an operator gives NumPy's values and dtypes on `device`."""

    def check(operator):
        for dtype in (np.float32, np.float64) if operator.complex_signal is False else (np.float32, np.complex128):
            resolved = operator.for_signal(np.dtype(dtype).kind == "c")
            x, y = (draw_gaussian_noise(rng, (2, size), dtype) for size in resolved.shape[::-1])
            calls = [(resolved.apply, x), (resolved.apply_adjoint, y), (resolved.apply_normal, x)]
            calls.append((partial(resolved.solve_regularized, ridge=1.0, tolerance=1e-6), y))
            for function, values in calls:
                actual, expected = function(device.convert(values)), function(values)
                assert get_device(actual) == device
                np.testing.assert_allclose(to_numpy(actual), expected, atol=2e-4 * abs(expected).max(), strict=True)

    return check


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits():
    return demos.unseen_digits(1500)


@pytest.fixture(scope="session")
def photo():
    return data.coins()[20:116, 20:148] / 255


@pytest.fixture
def sparse_problem(rng):
    """Return y, A and x for a noiseless problem well above the phase transition."""
    A, x = operators.random_matrix(200, 400, seed=rng), priors.GaussBernoulli(0.1).sample(400, rng)
    return A @ x, A, x


@pytest.fixture(scope="session")
def error_db():
    """Return a function that computes the squared error relative to the energy of the true signal, in dB."""

    def compute_error_db(estimate, truth):
        return 10 * np.log10(np.sum(np.abs(estimate - truth) ** 2) / np.sum(np.abs(truth) ** 2) + 1e-30)

    return compute_error_db


@pytest.fixture(autouse=True, scope="session")
def restore_interrupt_handler():
    """A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need Python's handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
