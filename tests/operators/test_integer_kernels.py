import numpy as np
import pytest

from ampkit.operators import integer_kernels

pytestmark = pytest.mark.skipif(not integer_kernels.outpaces_blas(), reason="the kernels are used only with AVX2")


@pytest.mark.parametrize("shape", [(1, 5), (7, 16), (130, 1003)])
@pytest.mark.parametrize("scale", [np.float32(1e-30), np.float32(1), np.float64(1e200)])
def test_multiply_codes_matches_float_product(shape, scale, rng):
    codes, values = rng.integers(-127, 128, shape, np.int8), rng.standard_normal((5, shape[1])).astype(scale.dtype)
    codes[0], values[0], values[1] = 127, 1, 0  # The largest possible sum, and the smallest.
    actual, expected = integer_kernels.multiply_codes(codes, values * scale), values.astype(float) @ codes.T
    assert actual.dtype == scale.dtype
    np.testing.assert_allclose(actual / scale, expected, rtol=1e-4, atol=0.03 * shape[1] ** 0.5)
    np.testing.assert_array_equal(integer_kernels.transpose_codes(codes), codes.T)
