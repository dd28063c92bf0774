import numpy as np
import pytest

from ampkit.imaging import compute_psf
from ampkit.imaging.psf import prepare_psf

RADIUS = np.hypot(*np.mgrid[-16:17, -16:17])


def build_gaussian(shape, sigma=1.5):
    offsets = np.indices(shape).T - np.array(shape) // 2
    return np.exp(-np.sum(offsets**2, -1).T / (2 * sigma**2))


def compute_relative_error(kernel, expected):
    """Compare with the normalised `expected`, with the centres aligned."""
    starts = np.array(expected.shape) // 2 - np.array(kernel.shape) // 2
    padded = np.zeros(expected.shape)
    padded[tuple(map(slice, starts, starts + kernel.shape, strict=True))] = kernel
    return np.linalg.norm(padded * expected.sum() - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(15, 15), (31, 32), (200, 200), (16, 24, 24)])
@pytest.mark.parametrize("peak", [300, 3000])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_prepare_psf_removes_pedestal_and_its_noise(shape, peak, is_shifted, rng):
    expected = build_gaussian(shape)
    measured = peak * expected + 100 + 2 * rng.standard_normal(shape)
    kernels, pedestals = prepare_psf(np.fft.ifftshift(measured) if is_shifted else measured, [20] * len(shape))
    assert pedestals == pytest.approx([100], abs=0.5)
    support_noise = 2 * 13 ** (len(shape) / 2) / np.linalg.norm(peak * expected)
    assert compute_relative_error(kernels[0], expected) < 1.5 * support_noise
    assert max(kernels.shape) <= 21


def test_prepare_psf_drops_hot_pixel_of_each_channel(rng):
    expected = build_gaussian((64, 64))
    measured = rng.poisson(3000 * expected[..., None] + [20, 50, 90])
    measured[5, 9] += 200
    kernels, pedestals = prepare_psf(measured, (32, 32, 3), 2)
    assert pedestals == pytest.approx([20, 50, 90], abs=0.5)
    assert max(kernels.shape) <= 21


@pytest.mark.parametrize(
    "psf",
    [
        np.ones((15, 15)),
        np.eye(15),
        1 / (1 + RADIUS**2),
        np.exp(-(RADIUS**2) / 1e4),
        1.0 * (RADIUS < 9),
        1.0 * (abs(RADIUS - 15.5) < 1),
        np.sinc(RADIUS / 3),
        np.exp(-np.indices((15, 15)).sum(0) / 1.5),
        np.array([[1.0, 0, 0, 0, 0, 0, 1]]),
        np.random.default_rng(0).random((20, 20)),
        compute_psf((15, 15), 0.1, 1.4, 0.52, 1.515),
        compute_psf((12, 32, 31), (0.2, 0.1, 0.1), 1.4, 0.52, 1.515),
    ],
)
def test_prepare_psf_only_normalises_computed_kernel(psf):
    kernels, pedestals = prepare_psf(7 * psf, [40] * psf.ndim)
    assert pedestals == [0]
    assert compute_relative_error(kernels[0], psf) < 1e-4


def test_prepare_psf_subtracts_given_dark_level():
    expected = build_gaussian((13, 13))
    assert compute_relative_error(prepare_psf(expected + 3, (20, 20), dark=3).kernels[0], expected) < 1e-3
    assert compute_relative_error(prepare_psf(expected + 3, (20, 20), dark=0).kernels[0], expected + 3) < 1e-9


@pytest.mark.parametrize(
    ("psf", "dark", "message"),
    [
        (np.ones((3, 3, 3)), None, "psf must have 2 spatial axes .* got 3 axes"),
        (np.zeros((3, 3)), None, "psf must have a non-zero"),
        (np.ones((3, 3)), 2, "positive sum after subtracting dark=2"),
    ],
)
def test_prepare_psf_rejects_bad_input(psf, dark, message):
    with pytest.raises(ValueError, match=message):
        prepare_psf(psf, (8, 8), dark=dark)
