import numpy as np
import pytest
import scipy.signal
from skimage import data

from ampkit import imaging
from ampkit.imaging import defects, tiles

PROFILE = scipy.signal.windows.gaussian(7, 1.2)
PSF = np.outer(PROFILE, PROFILE[1:]) / (PROFILE.sum() * PROFILE[1:].sum())
SCENE = data.camera()[60:250:2, 150:330:2] / 255
FRAME = SCENE[3:-3, 2:-3]  # The pixels under the centre of the even-width PSF.


def compute_rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


def blur_scene(rng):
    return scipy.signal.convolve2d(SCENE, PSF, "valid") + 0.005 * rng.standard_normal(FRAME.shape)


def test_denoise_keeps_integer_units_and_axis_order(rng):
    clean = np.moveaxis(data.astronaut()[60:121, 180:233], -1, 0) * 100.0 + 5000
    noisy = (clean + 1500 * rng.standard_normal(clean.shape)).clip(0).astype(np.uint16)
    noisy.flags.writeable = False
    result = imaging.denoise(noisy, channel_axis=0)
    assert result.mean.shape == result.variance.shape == clean.shape
    assert compute_rmse(result.mean, clean) < 900


def test_denoise_stack_equals_separate_slices(rng):
    stack = SCENE[:40, :41] + np.array([0.05, 0.1])[:, None, None] * rng.standard_normal((2, 40, 41))
    result = imaging.denoise(stack)
    assert result.status.shape == result.noise_var.shape == (2,)
    np.testing.assert_allclose(result.mean[1], imaging.denoise(stack[1]).mean, atol=1e-5)


def test_inpaint_ignores_values_under_mask(rng):
    mask = rng.random(SCENE.shape) < 0.5
    result = imaging.inpaint(np.where(mask, np.nan, SCENE), mask)
    assert compute_rmse(result.mean, SCENE) < 0.05
    assert result.variance[mask].mean() > result.variance[~mask].mean()


@pytest.mark.parametrize("upsampling", [1, 2])
def test_deconvolve_returns_sharper_frame(upsampling, rng):
    blurred = blur_scene(rng)[:88, :84]
    result = imaging.deconvolve(blurred[::upsampling, ::upsampling], 50 * PSF, upsampling=upsampling)
    assert compute_rmse(result.mean, FRAME[:88, :84]) < 0.8 * compute_rmse(blurred, FRAME[:88, :84])


def test_deconvolve_tolerates_dead_hot_and_saturated_pixels(rng):
    blurred = blur_scene(rng)
    reference_error = compute_rmse(imaging.deconvolve(blurred, PSF).mean, FRAME)
    damaged = blurred.clip(max=np.quantile(blurred, 0.98))
    damaged[5::20, 3::20], damaged[40, 30] = 0, damaged.max()
    assert compute_rmse(imaging.deconvolve(damaged, PSF).mean, FRAME) < 1.25 * reference_error


def test_tiles_match_whole_image(monkeypatch, rng):
    blurred = blur_scene(rng)
    whole = imaging.deconvolve(blurred, PSF, noise_var=0.005**2)
    monkeypatch.setattr(tiles, "MAX_TILE_SIZES", {2: 3200})
    monkeypatch.setattr(tiles, "MIN_SIDE_PER_MARGIN", 1)
    monkeypatch.setattr(tiles, "CONTEXT_MARGIN", 4)
    assert [len(ranges) for ranges in tiles.plan_tiles(blurred.shape, 1, PSF.shape)] == [2, 2]
    tiled = imaging.deconvolve(blurred, PSF, noise_var=0.005**2)
    assert compute_rmse(tiled.mean, FRAME) < 1.1 * compute_rmse(whole.mean, FRAME)
    mask = np.zeros(SCENE.shape, bool)
    mask[:60, :60] = True  # A hole that covers a whole tile.
    assert compute_rmse(imaging.inpaint(SCENE, mask).mean[~mask], SCENE[~mask]) < 0.01


def test_find_defective_pixels_keeps_point_sources(rng):
    scene = np.zeros((30, 30))
    scene[10, 12] = 100
    for psf in (PSF, PSF**4, np.ones((1, 1)), np.ones((1, 5))):
        frame = scipy.signal.convolve2d(scene, psf / psf.sum(), "same") + 0.01 * rng.standard_normal(scene.shape)
        assert not defects.find_defective_pixels(frame, psf, 1).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: imaging.denoise(np.ones((20, 20, 3))), "channel_axis=-1"),
        (lambda: imaging.denoise(np.full((9, 9), np.nan)), "image must be finite"),
        (lambda: imaging.inpaint(SCENE, np.ones(SCENE.shape, bool)), "hides everything"),
        (lambda: imaging.inpaint(SCENE, np.ones((3, 3), bool)), "mask must broadcast"),
        (lambda: imaging.deconvolve(SCENE, np.zeros((3, 3))), "psf must have a non-zero"),
        (lambda: imaging.deconvolve(SCENE, PSF, dark=1), "positive sum"),
    ],
)
def test_camera_functions_reject_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
