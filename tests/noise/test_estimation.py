import numpy as np
import pytest
from scipy import ndimage
from skimage import data

from ampkit.noise import estimation
from ampkit.noise.estimation import estimate_noise
from ampkit.noise.patches import find_noiseless_pixels, select_patches
from ampkit.noise.stabilizer import Stabilizer

SCENE = data.coins()[:192, :256] / 1.0


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_white_noise_has_no_gain_and_no_correlation(rng, scale):
    model = estimate_noise(scale * (SCENE + 15 * rng.standard_normal(SCENE.shape)))
    assert (model.gain, model.correlations) == (0, (0, 0))
    assert model.intercept / scale**2 == pytest.approx(15**2, rel=0.1)


@pytest.mark.parametrize(("photons", "read_std"), [(2, 0), (30, 1.5), (300, 3)])
def test_photon_noise_gives_gain_and_variance(rng, photons, read_std):
    rate = ndimage.gaussian_filter(SCENE - SCENE.min(), 1.5) * photons / 255
    model = estimate_noise(100 + 4 * (rng.poisson(rate) + read_std * rng.standard_normal(rate.shape)))
    assert model.gain == pytest.approx(4, rel=0.12)
    expected = 16 * (rate.mean() + read_std**2)
    assert model.gain * (100 + 4 * rate.mean()) + model.intercept == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("widths", [(0.6, 0.6), (1.0, 1.0), (0.0, 0.8)])
def test_correlated_noise_gives_variance_and_correlations(rng, widths):
    noise = ndimage.gaussian_filter(rng.standard_normal(SCENE.shape), widths, mode="wrap")
    noise /= noise.std()
    model = estimate_noise(SCENE + 20 * noise)
    assert model.intercept == pytest.approx(20**2, rel=0.3)
    expected = np.mean(noise[1:] * noise[:-1]), np.mean(noise[:, 1:] * noise[:, :-1])
    np.testing.assert_allclose(model.correlations, expected, atol=0.06)


@pytest.mark.parametrize("defect", ["padding", "highlights", "hot pixels", "invalid"])
def test_uninformative_pixels_do_not_change_the_estimate(rng, defect):
    frame = SCENE + 15 * rng.standard_normal(SCENE.shape)
    is_valid = None
    if defect == "padding":
        frame = np.pad(frame, 90)
    elif defect == "highlights":
        frame = frame.clip(max=150)
    elif defect == "hot pixels":
        frame[5::31, 7::29] = 65535
    else:
        frame[:, 100:] = 50
        is_valid = np.broadcast_to(np.arange(256) < 100, frame.shape)
    model = estimate_noise(frame, is_valid)
    assert model.gain * 70 + model.intercept == pytest.approx(15**2, rel=0.12)


def test_drawing_has_no_noise():
    drawing = ndimage.gaussian_filter(np.pad(np.full((50, 50), 200.0), 23), 1.5).round()
    model = estimate_noise(drawing)
    assert model.gain * 100 + model.intercept < 0.01


def test_likelihood_gradient_matches_finite_differences(rng):
    likelihood = estimation._Likelihood(select_patches(SCENE + 15 * rng.standard_normal(SCENE.shape)))
    parameters = np.array([-0.1, 0.2, 0.45, 0.55, -4.0])
    steps = 1e-2 * np.eye(5)
    expected = [likelihood.compute_cost(parameters + s)[0] - likelihood.compute_cost(parameters - s)[0] for s in steps]
    np.testing.assert_allclose(likelihood.compute_cost(parameters)[1], np.divide(expected, 2e-2), rtol=0.03, atol=0.02)


def test_padding_is_noiseless_but_empty_counts_are_not(rng):
    padded = np.pad(SCENE + 15 * rng.standard_normal(SCENE.shape), ((0, 0), (20, 0)))
    is_noiseless = find_noiseless_pixels(padded, estimate_noise(padded))
    assert is_noiseless[:, :20].all() and not is_noiseless[:, 20:].any()
    counts = rng.poisson(SCENE / 1000).astype(float)
    assert not find_noiseless_pixels(counts, estimate_noise(counts)).any()


@pytest.mark.parametrize("rate", [5, 40, 900])
def test_stabilizer_gives_unit_noise_and_an_unbiased_inverse(rng, rate):
    stabilizer = Stabilizer(level=100 + 3 * 50, std=3 * 50**0.5, skewness=50**-0.5)
    stabilized, _ = stabilizer.apply(100 + 3.0 * rng.poisson(rate, 200_000))
    assert stabilized.std() == pytest.approx(1, rel=0.02)
    mean, variance = stabilizer.invert(stabilized.mean(keepdims=True), np.ones(1))
    assert mean[0] == pytest.approx(100 + 3 * rate, abs=0.02 * 3 * rate**0.5)
    assert variance[0] == pytest.approx(9 * rate, rel=0.1)


def test_bound_on_complex_noise_is_tight_for_kspace(rng):
    noise = 30 * (rng.standard_normal(SCENE.shape) + 1j * rng.standard_normal(SCENE.shape))
    kspace = np.fft.fftshift(np.fft.fft2(SCENE, norm="ortho")) + noise
    kspace[::2] = 0
    assert 0.95 < estimation.bound_complex_noise(kspace) / (2 * 30**2) < 1.1
