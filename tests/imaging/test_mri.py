import numpy as np
import pytest
import skimage

from ampkit import imaging, operators
from ampkit.imaging import coils, mri

SHAPE = (63, 56)
IMAGE = skimage.transform.resize(skimage.data.shepp_logan_phantom(), SHAPE)


def build_maps(coil_count):
    positions = np.linspace(-1, 1, SHAPE[0])[:, None] + 1j * np.linspace(-1, 1, SHAPE[1])
    maps = 1 / (positions - 1.8 * np.exp(2j * np.pi * np.arange(coil_count) / coil_count)[:, None, None])
    return maps / np.linalg.norm(maps, axis=0)


def simulate_kspace(maps, rng, noise_std=0.003):
    kspace = operators.Sense(maps).forward(IMAGE).reshape(maps.shape)
    mask = (abs(np.arange(SHAPE[1]) - SHAPE[1] // 2) < 8) | (rng.random(SHAPE[1]) < 0.35)
    return (kspace + noise_std * rng.standard_normal((*kspace.shape, 2)).view(complex)[..., 0]) * mask, mask


def compute_relative_error(result):
    return np.linalg.norm(abs(result.mean) - IMAGE) / np.linalg.norm(IMAGE)


@pytest.mark.parametrize(("coil_count", "noise_std"), [(2, 0.003), (6, 0.05), (20, 0.003)])
def test_estimate_coil_maps_matches_truth_up_to_phase(coil_count, noise_std, rng):
    expected = build_maps(coil_count)
    maps = imaging.estimate_coil_maps(1e-20 * simulate_kspace(expected, rng, noise_std)[0])
    np.testing.assert_allclose(np.linalg.norm(maps, axis=0), 1, atol=1e-5)
    assert abs(np.vecdot(maps, expected, axis=0))[IMAGE > 0.1].mean() > 0.99


def test_reconstruct_mri_estimates_mask_and_maps(rng):
    kspace, _ = simulate_kspace(build_maps(6), rng)
    kspace.flags.writeable = False
    result = imaging.reconstruct_mri(kspace)
    assert result.converged
    assert compute_relative_error(result) < 0.06
    assert (result.variance > 0).all()
    expected = IMAGE * np.vecdot(imaging.estimate_coil_maps(kspace), build_maps(6), axis=0)
    assert abs(np.vdot(result.mean, expected)) > 0.99 * np.linalg.norm(result.mean) * np.linalg.norm(expected)


def test_reconstruct_mri_accepts_stack_mask_and_maps(rng):
    maps = build_maps(4)
    kspace, mask = simulate_kspace(maps, rng)
    result = imaging.reconstruct_mri(np.stack([kspace, 3 * kspace]) + ~mask, mask, maps)
    for mean, scale in zip(result.mean, (1, 3), strict=True):
        assert np.linalg.norm(mean / scale - IMAGE) < 0.06 * np.linalg.norm(IMAGE)


def test_reconstruct_mri_single_coil_beats_zero_filling(rng):
    maps = np.ones((1, *SHAPE))
    kspace, _ = simulate_kspace(maps, rng)
    zero_filled_error = np.linalg.norm(abs(operators.Sense(maps).adjoint(kspace.ravel())) - IMAGE)
    assert compute_relative_error(imaging.reconstruct_mri(kspace[0])) < 0.8 * zero_filled_error / np.linalg.norm(IMAGE)


def test_reconstruct_mri_accepts_radial_samples():
    coordinates = np.outer(np.exp(1j * np.pi * np.arange(40) / 40), np.linspace(-0.5, 0.5, 100))
    kspace = operators.Sense(build_maps(4), coordinates=coordinates).forward(IMAGE).reshape(4, 40, 100)
    assert compute_relative_error(imaging.reconstruct_mri(kspace, coordinates=coordinates, shape=SHAPE)) < 0.1


def test_estimate_shape_finds_nyquist_field_of_view():
    grid = np.stack(np.mgrid[-32:32, -32:32], -1) / 64
    spiral = np.outer(
        np.exp(2j * np.pi * np.arange(8) / 8), (t := np.linspace(0, 0.5, 2000)) * np.exp(2j * np.pi * 12 * t)
    )
    assert mri._estimate_shape(grid) == (64, 64)
    assert mri._estimate_shape(np.stack([spiral.imag, spiral.real], -1))[0] == pytest.approx(96, abs=4)


def test_whitening_decorrelates_coil_noise(rng):
    mixing = np.array([[2, 0, 0], [0.5j, 1, 0], [0.3, -0.4, 1]])
    noise = 0.02 * mixing @ rng.standard_normal((3, 2 * IMAGE.size)).view(complex)
    samples = operators.Sense(build_maps(3)).forward(IMAGE).reshape(3, -1) + noise
    is_sampled = np.ones(SHAPE, bool)
    selected = coils.select_noise_samples(samples, np.argwhere(is_sampled) / SHAPE - 0.5, is_sampled)
    covariance = np.cov(coils.compute_whitening(selected) @ noise)
    np.testing.assert_allclose(covariance / np.mean(abs(noise) ** 2), np.eye(3), atol=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": np.arange(32) % 2 == 0}, "no calibration region"),
        ({"mask": np.zeros((32, 32), bool)}, "hides everything"),
        ({"maps": np.ones((3, 32, 32))}, "maps must have shape"),
        ({"coordinates": np.zeros((32, 32, 2))}, "shape must be given"),
        ({"coordinates": np.zeros((7, 2)), "shape": (8, 8)}, "to match coordinates"),
    ],
)
def test_reconstruct_mri_rejects_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        imaging.reconstruct_mri(np.ones((2, 32, 32), complex), **arguments)
