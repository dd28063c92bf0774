import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal

from ampkit import operators
from ampkit.operators.conjugate_gradient import solve_conjugate_gradient


@pytest.mark.parametrize("seed", range(30))
def test_convolution_matches_cropped_full_convolution(seed):
    rng = np.random.default_rng(seed)
    axis_count = 1 + seed % 3
    psf = rng.random(rng.integers(1, 9, axis_count))
    margins = rng.integers(0, psf.shape)
    frame_shape = rng.integers(1, 7, axis_count)
    signal = rng.standard_normal(frame_shape + margins)
    stride = int(rng.integers(1, 3))
    starts = np.array(psf.shape) // 2 + margins // 2
    window = tuple(slice(start, start + length, stride) for start, length in zip(starts, frame_shape, strict=True))
    operator = operators.Convolution(psf, signal.shape, stride=stride, margins=margins)
    np.testing.assert_allclose(operator.forward(signal), scipy.signal.convolve(signal, psf)[window].ravel(), atol=1e-12)
    matrix = operator.to_array()
    np.testing.assert_allclose(operator.apply_gram(np.eye(len(matrix))), matrix @ matrix.T, atol=1e-11)


@pytest.mark.parametrize(("boundary", "mode"), [("periodic", "wrap"), ("zero", "constant")])
def test_convolution_accepts_psf_larger_than_volume(boundary, mode, rng):
    volume = rng.standard_normal((4, 5, 6))
    psf = rng.random((7, 4, 9))
    expected = scipy.ndimage.convolve(volume, psf, mode=mode)
    np.testing.assert_allclose(operators.Convolution(psf, volume.shape, boundary).forward(volume), expected.ravel())


@pytest.mark.parametrize("boundary", ["open", "periodic", "zero"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_solve_weighted_matches_dense_solve(boundary, dtype, rng):
    operator = operators.Convolution(rng.random((2, 3, 3)), (4, 6, 5), boundary)
    matrix = operator.to_array()
    weights = (rng.exponential(size=len(matrix)) * (rng.random(len(matrix)) < 0.8)).astype(dtype)
    residual = rng.standard_normal((2, len(matrix))).astype(dtype)
    expected = np.linalg.solve(matrix.T * weights @ matrix + 0.5 * np.eye(120), matrix.T * weights @ residual.T).T
    solution = operator.solve_weighted(residual, weights, 0.5, 1e-6)
    assert solution.dtype == dtype
    np.testing.assert_allclose(solution, expected, atol=1e-4)


def test_cosine_spectrum_is_diagonal_of_gram_matrix(rng):
    operator = operators.Convolution(rng.random((3, 6)), (8, 9))
    basis = scipy.fft.idctn(np.eye(24).reshape(24, 6, 4), axes=(1, 2), norm="ortho").reshape(24, 24)
    np.testing.assert_allclose(operator._cosine_spectrum.ravel(), np.vecdot(basis, operator.apply_gram(basis)))


def test_open_boundary_needs_few_iterations_for_symmetric_psf(rng):
    """A circulant preconditioner needs about 30."""
    psf = scipy.ndimage.gaussian_filter(np.pad([[1.0]], 6), 1.5)
    operator = operators.Convolution(psf / np.linalg.norm(psf), (96, 96))
    products = []

    def apply_matrix(y):
        products.append(y)
        return operator.apply_gram(y) + 0.003 * y

    rhs = rng.standard_normal((1, operator.shape[0]))
    solve_conjugate_gradient(apply_matrix, rhs, 0.04, operator.build_gram_preconditioner(0.003))
    assert len(products) <= 6
