import pickle

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import skimage
from scipy.sparse.linalg import LinearOperator

from ampkit import operators
from ampkit.operators.base import Scaled
from ampkit.operators.stacked import Stacked
from ampkit.operators.weighted import RowWeighted


def draw_complex(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def build_operators():
    rng = np.random.default_rng(0)
    psf, maps = rng.random((3, 4)), draw_complex(rng, 3, 7, 6)
    coordinates, matrix = rng.uniform(-0.5, 0.5, (30, 2)), rng.standard_normal((6, 12))
    for boundary in ("open", "periodic", "zero"):
        for stride in (1, 2, 3):
            yield operators.Convolution(psf, (8, 10), boundary, stride)
        yield operators.Convolution(rng.random((3, 2, 3)), (5, 6, 3), boundary, channel_axis=-1)
        yield operators.Convolution(draw_complex(rng, 7), 7, boundary)
        yield operators.Convolution(rng.random((2, 3, 4)), (4, 5, 6), boundary)
    yield operators.Convolution(rng.random((9, 6)), (7, 8), margins=(2, 3))
    yield operators.Blockwise(matrix, (7, 9), (3, 4))
    yield operators.Blockwise(draw_complex(rng, 5, 4), (3, 5, 2), (2, 2), channel_axis=-1)
    yield from (operators.Sense(maps, mask) for mask in (None, rng.random((7, 6)) < 0.5, [1, 0, 1, 1, 0, 0]))
    yield operators.Sense(maps, coordinates=coordinates)
    two_sets = operators.Sense(
        draw_complex(rng, 2, 3, 4, 3), [1, 0, 1], has_sets=True, phase=np.exp(1j * rng.random((2, 4, 3)))
    )
    yield from (two_sets, two_sets.replace_sampling(coordinates=coordinates))
    yield Stacked([two_sets, two_sets.replace_sampling([0, 1, 0])])
    yield operators.NonuniformFourier((7, 6), coordinates)
    yield operators.Radon(9, np.arange(8) * np.pi / 8)
    yield operators.Radon(8, rng.uniform(0, 6, 5), 4.3, operators.FanBeam(20, 40, 2), detector_count=11)
    yield from (operators.Fourier.random((5, 6), 0.5, complex_signal=is_complex) for is_complex in (False, True))
    yield from (operators.Matrix(matrix), operators.Matrix(draw_complex(rng, 9, 4)), operators.DCT.random(12, 0.5))
    yield from (matrix @ operators.DCT(12), operators.DCT.random(6, 0.5) @ operators.Matrix(matrix))
    yield from (Scaled(operators.Matrix(matrix), factors) for factors in (3.0, 1 + rng.random(12)))
    yield operators.Matrix(matrix).H
    blur, mask, fourier = operators.Convolution(psf, (8, 10)), operators.Mask.random(20, 0.5), operators.Fourier(6)
    for inner in (blur, Scaled(blur, 0.1), mask, Scaled(mask, 3.0), fourier, operators.Radon(6, [0, 1, 2])):
        yield RowWeighted(inner, rng.random(inner.shape[0]) * (np.arange(inner.shape[0]) % 4 > 0))
    yield RowWeighted(blur, np.full(blur.shape[0], 2.0))
    yield operators.Mask.random(42, 0.8) @ operators.Convolution(psf, (8, 10))
    yield operators.Mask.random(18, 0.8) @ operators.Radon(6, [0, 1, 2])
    yield operators.as_operator(LinearOperator((6, 12), matrix.dot, matrix.T.dot))


@pytest.mark.parametrize("operator", list(build_operators()), ids=repr)
def test_operator_matches_numpy_on_device(operator, check_operator_on_device):
    check_operator_on_device(operator)


@pytest.mark.parametrize("operator", list(build_operators()), ids=repr)
@pytest.mark.parametrize("is_complex", [False, True])
def test_solve_regularized_matches_dense_solve(operator, is_complex, rng):
    assert operators.dot_test(operator) < 1e-7
    operator = operator.for_signal(is_complex)
    matrix = operator.apply(np.eye(operator.shape[1], dtype=complex if is_complex else float)).T
    residual = draw_complex(rng, 3, len(matrix)) if is_complex else rng.standard_normal((3, len(matrix)))
    residual[1] = 0
    normal = matrix.conj().T @ matrix
    ridge = 0.05 * np.trace(normal).real / len(normal)
    expected = np.linalg.solve(normal + ridge * np.eye(len(normal)), matrix.conj().T @ residual.T).T
    np.testing.assert_allclose(operator.solve_regularized(residual, ridge, 1e-9), expected, atol=1e-6)
    start = expected + 0.1 * rng.standard_normal(expected.shape)
    np.testing.assert_allclose(operator.solve_regularized(residual, ridge, 1e-9, start), expected, atol=1e-6)
    single = (1e-25 * residual).astype(np.complex64 if is_complex else np.float32)
    solution = operator.solve_regularized(single, ridge, 1e-5)
    assert solution.dtype == single.dtype
    np.testing.assert_allclose(1e25 * solution, expected, atol=2e-3 * abs(expected).max())
    restored = pickle.loads(pickle.dumps(operator))
    np.testing.assert_allclose(restored.apply(expected), expected @ matrix.T, atol=1e-7)


@pytest.mark.parametrize("psf_shape", [(3, 5), (4, 2), (9, 11)])
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_matches_scipy(psf_shape, stride, rng):
    image, psf = rng.standard_normal((9, 11)), rng.random(psf_shape)
    references = {
        "open": scipy.signal.convolve2d(image, psf, "valid"),
        "periodic": scipy.ndimage.convolve(image, psf, mode="wrap"),
        "zero": scipy.ndimage.convolve(image, psf, mode="constant"),
    }
    for boundary, expected in references.items():
        operator = operators.Convolution(psf, image.shape, boundary, stride)
        frame = operator.forward(image).reshape(operator.output_shape)
        np.testing.assert_allclose(frame, expected[::stride, ::stride], atol=1e-12)


def test_convolution_applies_each_channel_psf(rng):
    image, psf = rng.standard_normal((6, 7, 3)), rng.random((3, 3, 3))
    expected = np.stack([scipy.signal.convolve2d(image[..., c], psf[..., c], "valid") for c in range(3)], -1)
    np.testing.assert_allclose(operators.Convolution(psf, image.shape, channel_axis=2).forward(image), expected.ravel())


def test_blockwise_matches_explicit_loop(rng):
    image, matrix = rng.standard_normal((7, 9)), rng.standard_normal((5, 12))
    padded = np.pad(image, ((0, 2), (0, 3)))
    expected = [matrix @ padded[i : i + 3, j : j + 4].ravel() for i in (0, 3, 6) for j in (0, 4, 8)]
    np.testing.assert_allclose(operators.Blockwise(matrix, image.shape, (3, 4)).forward(image), np.ravel(expected))


@pytest.mark.parametrize("shape", [(9,), (7, 6), (3, 4, 5)])
def test_nonuniform_fourier_matches_direct_sum(shape, rng):
    signal, coordinates = draw_complex(rng, *shape), rng.uniform(-0.5, 0.5, (20, len(shape)))
    positions = np.indices(shape).reshape(len(shape), -1).T - np.array(shape) // 2
    expected = np.exp(-2j * np.pi * coordinates @ positions.T) @ signal.ravel() / signal.size**0.5
    np.testing.assert_allclose(operators.NonuniformFourier(shape, coordinates).forward(signal), expected, atol=1e-7)


@pytest.mark.parametrize("shape", [(7, 6), (8, 5)])
def test_sense_matches_centered_fft(shape, rng):
    image, maps, mask = draw_complex(rng, *shape), draw_complex(rng, 3, *shape), rng.random(shape) < 0.5
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(maps * image, (1, 2)), norm="ortho"), (1, 2))
    coordinates = (np.argwhere(mask) - np.array(shape) // 2) / shape
    for operator in (operators.Sense(maps, mask), operators.Sense(maps, coordinates=coordinates)):
        np.testing.assert_allclose(operator.forward(image), kspace[:, mask].ravel(), atol=1e-7)


@pytest.mark.parametrize("size", [64, 65])
def test_radon_matches_scikit_image(size):
    phantom = skimage.transform.resize(skimage.data.shepp_logan_phantom(), (size - 8, size - 8))
    image, degrees = np.pad(phantom, 4), np.arange(0, 360, 15)
    expected = skimage.transform.radon(image, degrees).T.ravel()
    error = operators.Radon(size, np.radians(degrees)).forward(image) - expected
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


def test_radon_fan_beam_matches_analytic_gaussian():
    rows, columns = np.mgrid[:81, :81] - 40
    image, angles = np.exp(-((columns - 12) ** 2 + (rows + 7) ** 2) / 50), np.linspace(0, 6, 11)
    operator = operators.Radon(81, angles, 47.5, operators.FanBeam(50, 150, 1.5), detector_count=90)
    # Points are x + iy in pixels of side 0.5, with y upwards.
    rotation = np.exp(1j * angles)[:, None]
    source, detector = -100j * rotation, (200j + 3 * (np.arange(90) - 47.5)) * rotation
    distance = ((12 + 7j - source) * np.conj(detector - source)).imag / abs(detector - source)
    expected = np.sqrt(50 * np.pi) * np.exp(-(distance**2) / 50)
    np.testing.assert_allclose(operator.forward(image), expected.ravel(), atol=0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: operators.Convolution(np.zeros((3, 3)), (8, 8)), "psf must have a non-zero"),
        (lambda: operators.Convolution(np.ones((9, 3)), (8, 8)), "psf must not be larger"),
        (lambda: operators.Convolution(np.ones((3, 3)), (8, 8, 3)), "channel_axis=None"),
        (lambda: operators.Convolution(np.ones(3), 8, "reflect"), "boundary must"),
        (lambda: operators.Blockwise(np.ones((2, 5)), (8, 8), (2, 2)), "4 columns"),
        (lambda: operators.Sense(np.ones((2, 4, 4)), np.zeros((4, 4))), "hides everything"),
        (lambda: operators.Sense(np.ones((2, 4, 4)), np.ones((4, 5))), "mask must broadcast"),
        (lambda: operators.NonuniformFourier((8, 8), [[3, 1]]), "cycles per pixel"),
        (lambda: operators.Radon(8, np.arange(180)), "degrees"),
        (lambda: operators.Radon(8, [0, 1], center=20), "center must"),
        (lambda: operators.Radon(64, [0, 1], geometry=operators.FanBeam(10, 20)), "source inside"),
    ],
)
def test_instrument_operator_rejects_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_fft_operators_solve_on_torch_tensors(rng):
    torch = pytest.importorskip("torch")
    convolution = operators.Convolution(rng.random((3, 4)), (9, 8, 3), channel_axis=-1)
    for operator, dtype in (
        (convolution, np.float32),
        (operators.Sense(rng.random((2, 4, 3)), [1, 0, 1]), np.complex64),
    ):
        residual = rng.random((2, operator.shape[0])).astype(dtype)
        solution = operator.solve_regularized(torch.tensor(residual), 0.1)
        np.testing.assert_allclose(solution.numpy(), operator.solve_regularized(residual, 0.1), atol=1e-4)
