import numpy as np
import pytest
from scipy import ndimage
from skimage.restoration import denoise_tv_chambolle

import ampkit
from ampkit import denoisers, operators
from ampkit.denoisers import planes
from ampkit.steps import SignalSpec


def build_volume(rng, shape, smoothing):
    return np.tanh(30 * ndimage.gaussian_filter(rng.standard_normal(shape), smoothing))


@pytest.mark.parametrize("channel_axis", [0, 2, 3])
def test_planes_of_complex_volume_round_trip(channel_axis, rng):
    spec = SignalSpec((3, 4, 5, 6), np.dtype(complex), channel_axis)
    values = rng.standard_normal((2, 2 * spec.size)).view(complex)
    stack = planes.to_planes(values, spec)
    np.testing.assert_array_equal(stack[1, 0], values[1].real.reshape(spec.shape).take(0, channel_axis))
    np.testing.assert_array_equal(planes.from_planes(stack, spec), values)


def test_noise_of_volume_is_estimated_from_flat_regions(rng):
    noisy = build_volume(rng, (20, 40, 40), 4) + 0.1 * rng.standard_normal((20, 40, 40))
    variance = planes.estimate_noise_from_flat_regions(noisy.reshape(1, -1), SignalSpec(noisy.shape, noisy.dtype))
    assert variance.item() == pytest.approx(0.01, rel=0.15)


def test_total_variation_of_volume_matches_scikit_image(rng):
    noisy = build_volume(rng, (9, 12, 14), 2) + 0.1 * rng.standard_normal((9, 12, 14))
    expected = denoise_tv_chambolle(noisy, weight=0.05, eps=1e-9, max_num_iter=1000)
    np.testing.assert_allclose(denoisers.TotalVariation(0.5).denoise(noisy, 0.1).mean, expected, atol=0.005)


@pytest.mark.parametrize("axis", range(3))
def test_total_variation_of_distant_planes_treats_each_alone(axis, rng):
    noisy = rng.standard_normal((6, 7, 8))
    spacing = 1 + 1e6 * np.eye(3)[axis]
    expected = np.stack([denoisers.TotalVariation().denoise(x, 0.5).mean for x in np.unstack(noisy, axis=axis)], axis)
    np.testing.assert_allclose(denoisers.TotalVariation(spacing=spacing).denoise(noisy, 0.5).mean, expected, atol=1e-4)


def test_wavelet_splits_coarse_axis_last():
    transform = operators.Wavelet((8, 32, 32), levels=3, spacing=(4, 1, 1))
    assert np.diff(transform.edges).tolist() == [4 * 4 * 4] * 8 + [8 * 8 * 8] * 3 + [8 * 16 * 16] * 3
    assert operators.dot_test(transform) < 1e-7
    frequency = np.ravel_multi_index((3, 2, 1), (8, 32, 32))
    wave = np.fft.ifftn(np.eye(1, 8192, frequency).reshape(8, 32, 32), norm="ortho")
    powers = np.add.reduceat(abs(transform.forward(wave)) ** 2, transform.edges[:-1])
    np.testing.assert_allclose(transform.spectra(np.array([frequency]))[:, 0], powers, atol=1e-9)


@pytest.mark.parametrize("denoiser_class", [denoisers.TotalVariation, denoisers.WaveletShrinkage])
def test_volume_is_recovered_with_calibrated_variance(denoiser_class, rng):
    volume = build_volume(rng, (12, 32, 32), (2, 4, 4))
    operator = operators.ModulatedFourier.random(volume.shape, 0.2)
    result = ampkit.recover(operator.forward(volume), operator, denoiser_class(spacing=(2, 1, 1)))
    error = np.mean((result.mean - volume) ** 2)
    assert error < 0.05 * volume.var()
    assert 0.4 < error / result.variance.mean() < 2.5


@pytest.mark.parametrize("denoiser_class", [denoisers.TotalVariation, denoisers.WaveletShrinkage])
@pytest.mark.parametrize("spacing", [(1, 1), (1, 0, 1), 2.0])
def test_denoiser_rejects_bad_spacing(denoiser_class, spacing):
    with pytest.raises(ValueError, match="spacing must"):
        denoiser_class(spacing=spacing).denoise(np.ones((4, 5, 6)), 1.0)
