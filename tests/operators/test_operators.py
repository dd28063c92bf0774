import numpy as np
import pytest
import pywt
from scipy import fft, linalg, sparse
from scipy.sparse.linalg import LinearOperator

from ampkit import operators


def build_operators():
    rng = np.random.default_rng(1)
    for shape in [(16,), (15,), (6, 8), (7, 9), (1, 5), (4, 1)]:
        for kind in (operators.Fourier, operators.ModulatedFourier):
            yield kind.random(shape, 0.7)
            yield kind.random(shape, 0.7, complex_signal=True)
        yield from (
            operators.DCT.random(shape, 0.5),
            operators.Mask.random(shape, 0.5),
            operators.Wavelet(shape, levels=2),
        )
        yield operators.Fourier.random(shape, 0.6) @ operators.Wavelet(shape).H
    yield from (operators.Hadamard.random((4, 32), 0.5), operators.Hadamard.random((4, 8, 3), 0.5, channel_axis=-1))
    yield from (operators.Fourier.random((5, 6, 3), 0.6, channel_axis=-1), operators.Wavelet((3, 9, 6), channel_axis=0))
    yield operators.Mask.random(12, 0.5) @ operators.Fourier(12)
    yield operators.Matrix(rng.standard_normal((5, 9)) + 1j * rng.standard_normal((5, 9)))
    yield operators.Matrix(np.tile(rng.standard_normal((6, 5)), (2, 1)))
    yield operators.Matrix(sparse.random(6, 9, 0.5, rng=rng))
    yield rng.standard_normal((4, 12)) @ operators.DCT(12)
    yield operators.SpatiallyCoupled(23, 3)


@pytest.mark.parametrize("A", list(build_operators()), ids=repr)
def test_operator_adjoint_and_decomposition_are_exact(A, rng):
    assert operators.dot_test(A) < 1e-6
    for is_complex in {bool(A.complex_signal), False}:
        resolved = A.for_signal(is_complex)
        if (decomposition := resolved.decomposition()) is None:
            continue
        x = rng.standard_normal((2, A.shape[1])) + (1j * rng.standard_normal((2, A.shape[1])) if is_complex else 0)
        y, rows = resolved.apply(x), decomposition.rows.apply(x)
        np.testing.assert_allclose(
            decomposition.rotate(y), np.repeat(decomposition.singular, decomposition.counts) * rows, atol=1e-9
        )
        np.testing.assert_allclose(decomposition.rows.apply(decomposition.rows.apply_adjoint(rows)), rows, atol=1e-9)
        assert np.linalg.norm(decomposition.rotate(y)) == pytest.approx(np.linalg.norm(y))


@pytest.mark.parametrize("operator", list(build_operators()), ids=repr)
def test_operator_matches_numpy_on_device(operator, check_operator_on_device):
    check_operator_on_device(operator)


def test_transforms_match_reference_implementations(rng):
    x, signs, indices = rng.standard_normal((8, 16)), rng.choice([-1, 1], (8, 16)), rng.permutation(128)[:40]
    hadamard = linalg.hadamard(8) @ (signs * x) @ linalg.hadamard(16) / 128**0.5
    np.testing.assert_allclose(
        operators.ModulatedFourier(signs, indices).forward(x), np.fft.fft2(signs * x, norm="ortho").ravel()[indices]
    )
    np.testing.assert_allclose(operators.DCT(x.shape, indices).forward(x), fft.dctn(x, norm="ortho").ravel()[indices])
    np.testing.assert_allclose(operators.Hadamard(x.shape, indices, signs).forward(x), hadamard.ravel()[indices])
    np.testing.assert_array_equal(operators.Mask(x.shape, x > 0).forward(x), x[x > 0])
    bands = pywt.wavedec(x.ravel(), "db2", "periodization", 3)
    np.testing.assert_allclose(operators.Wavelet(128, "db2", 3).forward(x.ravel()), np.concatenate(bands))


def test_wavelet_variances_and_spectra_are_exact_for_haar(rng):
    wavelet = operators.Wavelet((8, 8), "haar", 2)
    matrix, variance = wavelet.to_array(), rng.random((1, 64))
    np.testing.assert_allclose(wavelet.signal_variance(variance), variance @ matrix**2)
    power = np.abs(np.fft.fft2(matrix.reshape(64, 8, 8), norm="ortho")).reshape(64, 64) ** 2
    np.testing.assert_allclose(wavelet.spectra(np.arange(64)), np.add.reduceat(power, wavelet.edges[:-1]), atol=1e-12)


def test_matrix_fused_pass_equals_two_products(rng):
    A, x, y = rng.standard_normal((1027, 1030)), rng.standard_normal((2, 1030)), rng.standard_normal((2, 1027))
    residual, adjoint = operators.Matrix(A).residual_and_adjoint(x, y)
    np.testing.assert_allclose(residual, y - x @ A.T, atol=1e-9)
    np.testing.assert_allclose(adjoint, (y - x @ A.T) @ A, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_dot_test_detects_missing_conjugate(scale, rng):
    A = scale * (rng.standard_normal((5, 9)) + 1j * rng.standard_normal((5, 9)))
    with pytest.raises(ValueError, match="wrong adjoint"):
        operators.dot_test(LinearOperator(A.shape, lambda x: A @ x, lambda y: A.T @ y, dtype=complex))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: operators.ModulatedFourier(np.ones((4, 4)), [1, 5, 5]), "5 is repeated"),
        (lambda: operators.ModulatedFourier(np.ones((4, 4)), [1, 16]), "out of range"),
        (lambda: operators.ModulatedFourier(np.ones((4, 4)), [-1]), "out of range"),
        (lambda: operators.ModulatedFourier(np.zeros((4, 4)), [1]), "signs must"),
        (lambda: operators.Hadamard(12), "powers of two"),
        (lambda: operators.Wavelet(8, "bior2.2"), "orthogonal"),
        (lambda: operators.DCT.random(8, 1.5), "rate must"),
        (lambda: operators.DCT(8).adjoint(np.ones(7)), "y must have shape"),
        (lambda: operators.DCT(8) @ operators.DCT(9), "cannot compose"),
    ],
)
def test_operator_rejects_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 131, 258])
@pytest.mark.parametrize("order", ["C", "F"])
def test_matrix_moments_equal_sums(rows, order, rng):
    A = np.asarray(rng.standard_normal((rows, 7)), order=order)
    for actual, expected in zip(operators.Matrix(A).moments(), (A.sum(0), (A**2).sum(0), (A**2).sum(1)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_matmul_follows_numpy_or_refuses(rng):
    matrix, columns = rng.standard_normal((4, 6)), rng.standard_normal((6, 3))
    operator = operators.Matrix(matrix)
    np.testing.assert_allclose(operator @ columns, matrix @ columns)
    np.testing.assert_allclose(operator @ columns[:, :1], matrix @ columns[:, :1])
    np.testing.assert_allclose(operator @ columns[:, 0], matrix @ columns[:, 0])
    with pytest.raises(ValueError, match="ambiguous"):
        operator @ np.eye(6)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix])
def test_matrix_leaves_unsorted_sparse_input_unchanged(dtype, container):
    parts = np.array([1, 2, 3, 4, 5], dtype), np.array([2, 0, 2, 1, 0], np.int32), np.array([0, 3, 5, 5], np.int32)
    for part in parts:
        part.flags.writeable = False
    matrix = container(parts, shape=(3, 3))
    expected = matrix.toarray()
    operator = operators.Matrix(matrix)
    np.testing.assert_allclose(operator.moments()[1], (expected**2).sum(0))
    np.testing.assert_array_equal(operator.to_array(), expected)
    np.testing.assert_array_equal(matrix.indices, [2, 0, 2, 1, 0])


def test_matrix_distinguishes_tiny_entries_from_zeros():
    with pytest.raises(ValueError, match="too small to square"):
        operators.Matrix(np.full((3, 4), 1e-200)).check_entries()
