import numpy as np
import pytest
from scipy import ndimage
from skimage import data

from ampkit import channels, denoisers, imaging

SCENE = data.camera()[60:156, 170:266] / 1.0
PSF = ndimage.gaussian_filter(np.pad([[1.0]], 6), 1.5)


def compute_mse(estimate, truth):
    return np.mean((estimate - truth) ** 2)


def assert_calibrated(result, truth, factor=2):
    assert result.converged
    assert 1 / factor < compute_mse(result.mean, truth) / result.variance.mean() < factor


def draw_counts(rng, photons):
    return 2 * rng.poisson(photons) + 100 + 3 * rng.standard_normal(photons.shape)


def create_blobs(rng, shape):
    """Bright bodies on a black background, from 0 to 1."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape), 4, mode="wrap")
    return ndimage.gaussian_filter(1.0 * (field > 0.6 * field.std()), 0.8, mode="wrap")


@pytest.mark.parametrize("peak", [2, 50])
def test_denoise_learns_photon_noise_as_well_as_being_told(rng, peak):
    truth = SCENE * peak / 255
    counts = rng.poisson(truth)
    learned = imaging.denoise(counts)
    assert_calibrated(learned, truth)
    assert learned.learned["noise_gain"] == pytest.approx(1, rel=0.25)
    told = imaging.denoise(counts, channel=channels.Poisson())
    assert compute_mse(told.mean, truth) == pytest.approx(compute_mse(learned.mean, truth), rel=0.1)
    best_blur = min(compute_mse(ndimage.gaussian_filter(1.0 * counts, width), truth) for width in (0.6, 1, 1.5, 2.5))
    assert compute_mse(learned.mean, truth) < best_blur


def test_denoise_removes_correlated_noise(rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(SCENE.shape), 0.8)
    result = imaging.denoise(SCENE + 20 * noise / noise.std())
    assert_calibrated(result, SCENE)
    assert compute_mse(result.mean, SCENE) < 20**2 / 2.5


def test_denoise_keeps_padding_and_ignores_copied_channels(rng):
    noisy = np.pad(SCENE + 12 * rng.standard_normal(SCENE.shape), ((0, 0), (24, 0)))
    grey = imaging.denoise(noisy)
    assert abs(grey.mean[:, :24]).max() < 1e-3
    assert compute_mse(grey.mean[:, 24:], SCENE) < 12**2 / 2.5
    color = imaging.denoise(np.dstack([noisy] * 3), channel_axis=-1)
    np.testing.assert_allclose(color.mean, np.dstack([grey.mean] * 3), atol=2)


def test_denoise_follows_a_variance_for_each_pixel(rng):
    std = np.broadcast_to(np.where(np.arange(96) < 48, 4.0, 30.0), SCENE.shape)
    result = imaging.denoise(SCENE + std * rng.standard_normal(SCENE.shape), noise_var=std**2)
    for half in (np.s_[:, :44], np.s_[:, 52:]):
        assert 0.5 < compute_mse(result.mean[half], SCENE[half]) / result.variance[half].mean() < 2


def test_denoise_stays_in_range_with_overstated_noise():
    result = imaging.denoise(SCENE / 1e4, noise_var=1e4)
    assert result.mean.std() <= SCENE.std() / 1e4


def test_volume_is_denoised_better_than_its_slices(rng):
    truth = create_blobs(rng, (20, 32, 40))
    noisy = truth + 0.3 * rng.standard_normal(truth.shape)
    result = imaging.denoise(noisy, ndim=3)
    assert_calibrated(result, truth, 2.5)
    assert compute_mse(result.mean, truth) < 0.6 * compute_mse(imaging.denoise(noisy).mean, truth)


def test_deconvolve_models_photon_noise_above_a_baseline(rng):
    photons = 30 * create_blobs(rng, (96, 96))
    counts = draw_counts(rng, ndimage.convolve(photons, PSF, mode="wrap").clip(0))
    result = imaging.deconvolve(counts, PSF, "periodic")
    assert_calibrated(result, 2 * photons + 100, 3)
    assert result.learned["noise_gain"] == pytest.approx(2, rel=0.25)
    assert result.mean.min() > 94  # The level of zero variance is 95.5.
    noiseless_frame = ndimage.convolve(2 * photons + 100, PSF, mode="wrap")
    assert compute_mse(result.mean, 2 * photons + 100) < 0.5 * compute_mse(noiseless_frame, 2 * photons + 100)


def test_deconvolve_does_not_amplify_correlated_noise(rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(SCENE.shape), 0.7)
    frame = ndimage.convolve(SCENE, PSF) + 5 * noise / noise.std()
    result = imaging.deconvolve(frame, PSF)
    assert_calibrated(result, SCENE, 3)
    assert compute_mse(result.mean, SCENE) < 0.8 * compute_mse(frame, SCENE)


def test_stars_keep_their_height(rng):
    stars = np.zeros((64, 64))
    stars[tuple(rng.integers(6, 58, (2, 10)))] = 10 ** rng.uniform(3, 4.5, 10)
    result = imaging.deconvolve(100 + ndimage.convolve(stars, PSF) + 3 * rng.standard_normal(stars.shape), PSF)
    assert result.converged
    np.testing.assert_allclose(result.mean[stars > 0] - 100, stars[stars > 0], rtol=0.15)


def test_plateau_is_not_saturation():
    truth = np.pad(np.full((40, 40), 200.0), 16)
    frame = ndimage.convolve(truth, PSF).round().astype(np.uint8)
    assert compute_mse(imaging.deconvolve(frame, PSF).mean, truth) < compute_mse(frame, truth) / 4


def test_wrong_psf_does_not_fit(rng):
    frame = ndimage.gaussian_filter(SCENE, 0.7) + rng.standard_normal(SCENE.shape)
    result = imaging.deconvolve(frame, ndimage.gaussian_filter(np.pad([[1.0]], 14), 4))
    assert result.status == "does not fit"
    assert "PSF" in result.learned["misfit_cause"]


@pytest.mark.parametrize("boundary", ["open", "periodic", "zero"])
def test_deconvolve_sharpens_a_volume(rng, boundary):
    truth = 100 * create_blobs(rng, (16, 24, 32))
    psf = ndimage.gaussian_filter(np.pad([[[1.0]]], 4), (1.8, 1, 1))
    mode = {"open": "nearest", "periodic": "wrap", "zero": "constant"}[boundary]
    frame = ndimage.convolve(truth, psf, mode=mode) + rng.standard_normal(truth.shape)
    result = imaging.deconvolve(frame, psf, boundary)
    assert result.converged
    assert compute_mse(result.mean, truth) < compute_mse(frame, truth) / 3


def test_preview_sharpens_and_reports_the_noise(rng):
    frame = 500 + ndimage.convolve(SCENE, PSF) + 2 * rng.standard_normal(SCENE.shape)
    image, learned = imaging.preview_deconvolution(frame, PSF)
    assert compute_mse(image, 500 + SCENE) < 0.7 * compute_mse(frame, 500 + SCENE)
    assert learned["noise_var"] == pytest.approx(4, rel=0.3)


def test_voxel_size_sets_the_spacing_of_total_variation(rng):
    noisy = create_blobs(rng, (8, 16, 16)) + 0.2 * rng.standard_normal((8, 16, 16))
    options = {"ndim": 3, "noise_var": 0.04}
    expected = imaging.denoise(noisy, prior=denoisers.TotalVariation(spacing=(4, 1, 1)), **options)
    actual = imaging.denoise(noisy, prior=denoisers.TotalVariation(), voxel_size=(4, 1, 1), **options)
    np.testing.assert_array_equal(actual.mean, expected.mean)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: imaging.denoise(SCENE, ndim=3), "3 spatial axes"),
        (lambda: imaging.denoise(SCENE[None], ndim=3), "more than one plane"),
        (lambda: imaging.denoise(np.ones((9, 9, 9)), ndim=3, voxel_size=(1, 1)), "voxel_size"),
        (lambda: imaging.deconvolve(SCENE, np.ones((3, 3, 3))), "psf has 3 axes"),
        (lambda: imaging.deconvolve(np.ones((9, 9, 9)), PSF, ndim=3), "psf"),
    ],
)
def test_volume_arguments_are_checked(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("channel_count", [1, 3])
def test_denoise_pools_photons_rarer_than_one_a_pixel(rng, channel_count):
    truth = np.dstack([SCENE / 800] * channel_count)
    result = imaging.denoise(rng.poisson(truth), channel_axis=-1)
    assert result.converged
    assert compute_mse(result.mean, truth) < truth.mean() / 20


@pytest.mark.parametrize("rate", [0, 0.2])
def test_deconvolve_converges_on_dark_frames(rng, rate):
    assert imaging.deconvolve(rng.poisson(rate * SCENE / SCENE.mean()), PSF).converged


def test_deconvolve_keeps_constant_frame():
    result = imaging.deconvolve(np.full((24, 24), 5), PSF)
    assert result.converged
    np.testing.assert_allclose(result.mean, 5, rtol=1e-4)
