import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pylops
import pytest
from scipy.sparse.linalg import LinearOperator

import ampkit
from ampkit import operators

MATRIX = np.random.default_rng(5).standard_normal((30, 120)).view(complex)


class RealSignalOperator(operators.Operator):
    def __init__(self):
        super().__init__(60, 30)

    def apply(self, x):
        return x @ MATRIX.T

    def apply_adjoint(self, y):
        return (y @ MATRIX.conj()).real


@pytest.mark.parametrize(
    "A",
    [
        LinearOperator(MATRIX.shape, MATRIX.dot, lambda y: (y @ MATRIX.conj()).real, dtype=complex),
        LinearOperator(MATRIX.shape, MATRIX.dot, lambda y: (y @ MATRIX.conj()).real + 0j, dtype=float),
        pylops.MatrixMult(MATRIX, dtype=complex).toreal(forw=False),
        RealSignalOperator(),
        RealSignalOperator() @ operators.Mask(60),
    ],
    ids=["scipy", "scipy declared real", "pylops", "subclass", "composition"],
)
def test_recover_accepts_real_linear_operator(A):
    signal = np.zeros(60)
    signal[[3, 20, 41]] = 1, -2, 3
    result = ampkit.recover(MATRIX @ signal, A)
    assert np.isrealobj(result.mean)
    np.testing.assert_allclose(result.mean, signal, atol=1e-2)


def test_as_operator_treats_pylops_real_part_as_real():
    operator = operators.as_operator(pylops.MatrixMult(MATRIX, dtype=complex).toreal())
    assert not operator.is_complex
    np.testing.assert_allclose(operator.to_array(), MATRIX.real)


class BufferedOperator(operators.Operator):
    """Doubles its input in place and returns a shared buffer."""

    def __init__(self):
        super().__init__(4, 4)
        self.buffer = np.zeros((1, 4))

    def apply(self, x):
        x *= 2
        self.buffer[:] = x
        time.sleep(0.002)
        return self.buffer

    apply_adjoint = apply


@pytest.mark.parametrize("wrap", [operators.as_operator, lambda A: A.H, lambda A: operators.Mask(4) @ A])
def test_subclass_calls_are_serialized(wrap):
    operator, signals = wrap(BufferedOperator()), np.arange(32.0).reshape(8, 4)
    signals.flags.writeable = False
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(operator.forward, signals)), 2 * signals)


def test_thread_safe_subclass_runs_concurrently():
    class ConcurrentOperator(operators.Operator):
        thread_safe, barrier = True, threading.Barrier(1)

        def apply(self, x):
            self.barrier.wait(10)
            return x

        apply_adjoint = apply

    operator = operators.as_operator(ConcurrentOperator(3, 3))
    ConcurrentOperator.barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(operator.forward, np.eye(3)[:2])), np.eye(3)[:2])


@pytest.mark.filterwarnings("ignore")
def test_as_operator_wraps_sigpy_linop(rng):
    linop = pytest.importorskip("sigpy.mri.linop")
    maps, image = rng.standard_normal((3, 6, 16)).view(complex), rng.standard_normal((6, 16)).view(complex)
    operator = operators.as_operator(linop.Sense(maps))
    assert operator.signal_shape == (6, 8)
    assert operators.dot_test(operator) < 1e-6
    np.testing.assert_allclose(operator.forward(image), operators.Sense(maps).forward(image), atol=1e-9)


@pytest.mark.filterwarnings("ignore")
def test_as_operator_wraps_deepinverse_physics(rng):
    physics, torch = pytest.importorskip("deepinv").physics, pytest.importorskip("torch")
    psf, image = rng.random((3, 5)), rng.standard_normal((3, 8, 9))
    blur = physics.Blur(torch.tensor(psf, dtype=torch.float32)[None, None], padding="valid")
    operator = operators.as_operator(blur, image.shape)
    expected = operators.Convolution(psf, image.shape, channel_axis=0).forward(image)
    assert operator.channel_axis == 0
    assert operators.dot_test(operator) < 1e-5
    np.testing.assert_allclose(operator.forward(image), expected, atol=1e-4)
    assert operators.dot_test(physics.Inpainting((1, 8, 9), 0.5)) < 1e-5
    with pytest.raises(ValueError, match="shape must be given"):
        operators.as_operator(blur)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["spectrum", "coils", "stack", "approximate adjoint", "no adjoint", "complex"])
def test_as_operator_wraps_every_linear_physics(name, rng):
    physics, torch = pytest.importorskip("deepinv").physics, pytest.importorskip("torch")
    shape, kernel = (2, 8, 8), torch.tensor(rng.random((1, 1, 3, 3), np.float32))
    maps = torch.tensor(rng.random((1, 3, 8, 16), np.float32).view(np.complex64))
    model = {
        "spectrum": lambda: physics.Downsampling(shape, filter=kernel, factor=2),
        "coils": lambda: physics.MultiCoilMRI(mask=torch.ones(8, 8), coil_maps=maps),
        "stack": lambda: physics.stack(physics.BlurFFT(shape, kernel), physics.Blur(kernel)),
        "approximate adjoint": lambda: physics.Tomography(5, 8, normalize=False, adjoint_via_backprop=False),
        "no adjoint": lambda: physics.LinearPhysics(A=lambda x, **options: 2 * x[..., ::2]),
        "complex": lambda: physics.CompressedSensing(20, shape, dtype=torch.cfloat),
    }[name]()
    signal = rng.random(shape, np.float32).astype(np.complex64 if name == "complex" else np.float32)
    operator = operators.as_operator(model, shape)
    expected = model.A(torch.as_tensor(signal)[None]).flatten()
    np.testing.assert_allclose(operator.forward(signal).ravel(), expected, atol=1e-5)
    assert operators.dot_test(operator) < 1e-5


@pytest.mark.parametrize("convert", [np.asarray, lambda A: LinearOperator(A.shape, A.dot, A.T.dot)])
def test_recover_ignores_rows_that_a_mask_zeroes(convert, rng):
    is_sampled = rng.random(600) < 0.5
    A = rng.standard_normal((600, 20)) * is_sampled[:, None]
    y = A @ rng.standard_normal(20) + 0.1 * rng.standard_normal(600) * is_sampled
    assert ampkit.recover(y, convert(A)).noise_var == pytest.approx(0.01, rel=0.25)
