import numpy as np
import pytest
import skimage

from ampkit import denoisers, imaging, operators
from ampkit.imaging import coils, mri
from ampkit.imaging.kspace import Plane, check_cartesian_scan, estimate_shape

SHAPE = (63, 56)
IMAGE = skimage.transform.resize(skimage.data.shepp_logan_phantom(), SHAPE)


def build_maps(coil_count):
    positions = np.linspace(-1, 1, SHAPE[0])[:, None] + 1j * np.linspace(-1, 1, SHAPE[1])
    maps = 1 / (positions - 1.8 * np.exp(2j * np.pi * np.arange(coil_count) / coil_count)[:, None, None])
    return maps / np.linalg.norm(maps, axis=0)


def add_noise(kspace, rng, noise_std=0.003):
    return kspace + noise_std * rng.standard_normal((*kspace.shape, 2)).view(complex)[..., 0]


def simulate_kspace(maps, rng, noise_std=0.003):
    kspace = operators.Sense(maps).forward(IMAGE).reshape(maps.shape)
    mask = (abs(np.arange(SHAPE[1]) - SHAPE[1] // 2) < 8) | (rng.random(SHAPE[1]) < 0.35)
    return add_noise(kspace, rng, noise_std) * mask, mask


def compute_relative_error(result, expected=IMAGE):
    return np.linalg.norm(abs(result.mean) - expected) / np.linalg.norm(expected)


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


def test_reconstruct_mri_flags_empty_slice_of_stack(rng):
    kspace, _ = simulate_kspace(build_maps(4), rng)
    result = imaging.reconstruct_mri(np.stack([0 * kspace, kspace]))
    assert result.status.tolist() == ["undetermined", "converged"]
    with pytest.raises(ValueError, match="kspace must have a sample"):
        imaging.reconstruct_mri(0 * kspace)


def test_reconstruct_mri_single_coil_beats_zero_filling(rng):
    maps = np.ones((1, *SHAPE))
    kspace, _ = simulate_kspace(maps, rng)
    zero_filled_error = np.linalg.norm(abs(operators.Sense(maps).adjoint(kspace.ravel())) - IMAGE)
    assert compute_relative_error(imaging.reconstruct_mri(kspace[0])) < 0.8 * zero_filled_error / np.linalg.norm(IMAGE)


def test_reconstruct_mri_accepts_radial_samples():
    coordinates = np.outer(np.exp(1j * np.pi * np.arange(40) / 40), np.linspace(-0.5, 0.5, 100))
    kspace = operators.Sense(build_maps(4), coordinates=coordinates).forward(IMAGE).reshape(4, 40, 100)
    assert compute_relative_error(imaging.reconstruct_mri(kspace, coordinates=coordinates, shape=SHAPE)) < 0.1


def test_reconstruct_mri_unfolds_object_wider_than_field_of_view(rng):
    coil_images = build_maps(8) * (IMAGE + 0.3)
    folded = coil_images[..., 6:-6].copy()
    folded[..., :6] += coil_images[..., -6:]
    folded[..., -6:] += coil_images[..., :6]
    kspace = operators.Sense(folded).forward(np.ones(folded.shape[1:])).reshape(folded.shape)
    kspace = add_noise(kspace, rng) * ((abs(np.arange(44) - 22) <= 8) | (np.arange(44) % 2 == 0))
    expected = np.linalg.norm(folded, axis=0)
    result = imaging.reconstruct_mri(kspace)
    assert result.learned["map_sets"] == 2
    assert compute_relative_error(result, expected) < 0.04
    assert np.mean((abs(result.mean) - expected) ** 2) < 3 * result.variance.mean()
    one_set_image, _ = imaging.preview_mri(kspace, map_sets=1)
    assert np.linalg.norm(abs(one_set_image) - expected) > 2 * np.linalg.norm(abs(result.mean) - expected)
    assert imaging.reconstruct_mri(kspace, prior=lambda x, sigma: x, max_iterations=1).learned["map_sets"] == 1


def test_preview_mri_accepts_two_sets_of_maps(rng):
    maps = np.linalg.qr(np.stack([build_maps(6), build_maps(6)[::-1]]).T)[0].T
    images = np.stack([IMAGE, IMAGE[::-1]])
    kspace = operators.Sense(maps, has_sets=True).forward(images).reshape(maps.shape[1:])
    image, learned = imaging.preview_mri(add_noise(kspace, rng, 0.01), maps=maps, map_sets=2)
    assert np.std(abs(image) - np.hypot(*images)) < 0.02
    assert learned == {"map_sets": 2, "virtual_coils": 6, "acceleration": 1, "noise_var": pytest.approx(2e-4, rel=0.3)}


@pytest.mark.parametrize("step", [1, 2])
def test_support_keeps_small_isolated_object(step, rng):
    image = np.pad(skimage.transform.resize(IMAGE, (33, 26)), 15)
    image[6:8, 6:8] = 0.1
    kspace = add_noise(operators.Sense(build_maps(8)).forward(image).reshape(8, *SHAPE), rng)
    kspace *= (abs(np.arange(SHAPE[1]) - SHAPE[1] // 2) <= 10) | (np.arange(SHAPE[1]) % step == 0)
    magnitude = abs(imaging.preview_mri(kspace)[0])
    assert magnitude[6:8, 6:8].mean() == pytest.approx(0.1, abs=0.03)
    assert (magnitude == 0).mean() > 0.1


@pytest.mark.parametrize("is_cartesian", [False, True])
@pytest.mark.parametrize("shift", [(0, 14), (-17, 9)])
def test_maps_follow_kspace_peak(shift, is_cartesian, rng):
    kspace = operators.Sense(build_maps(4)).forward(IMAGE).reshape(4, *SHAPE)
    kspace = add_noise(np.roll(kspace, shift, (1, 2)), rng)
    coordinates = None if is_cartesian else (np.indices(SHAPE).T.swapaxes(0, 1) - np.floor_divide(SHAPE, 2)) / SHAPE
    image, _ = imaging.preview_mri(kspace, coordinates=coordinates, shape=SHAPE, noise_var=1.8e-5)
    assert np.linalg.norm(abs(image) - IMAGE) < 0.03 * np.linalg.norm(IMAGE)


def test_phase_of_real_object_is_zero_with_one_sided_calibration_region():
    maps = build_maps(4)
    kspace = operators.Sense(maps).forward(IMAGE + 1).reshape(maps.shape)
    plane = check_cartesian_scan(kspace, np.arange(SHAPE[1]) >= 22).get_plane(())
    model = coils.calibrate_coils(plane, coils.measure_coils([plane]), maps[None], None, None)
    assert np.median(abs(np.angle(model.phase))) < 0.02


def test_reconstruct_mri_takes_maps_from_reference_scan(rng):
    maps = build_maps(6)
    kspace = add_noise(operators.Sense(maps).forward(IMAGE).reshape(maps.shape), rng) * (np.arange(SHAPE[1]) % 3 == 1)
    other_contrast = operators.Sense(maps).forward(40j * IMAGE**0.5).reshape(maps.shape)
    result = imaging.reconstruct_mri(kspace, calibration=other_contrast[:, 19:43, 18:38])
    assert compute_relative_error(result) < 0.06


def build_series():
    return IMAGE + 0.3 * np.sin(np.arange(6) / 2)[:, None, None] * (abs(IMAGE - 0.3) < 0.05)


def test_cartesian_series_takes_maps_from_time_average(rng):
    series = build_series()
    kspace = add_noise(operators.Sense(build_maps(6)).forward(series).reshape(6, 6, *SHAPE), rng)
    masks = (np.arange(SHAPE[1]) % 3 == np.arange(6)[:, None] % 3)[:, None, None]
    result = imaging.reconstruct_mri(kspace, masks, ndim=3, prior=denoisers.TotalVariation(), max_iterations=8)
    assert result.mean.shape == result.variance.shape == series.shape
    assert compute_relative_error(result, series) < 0.1


@pytest.mark.parametrize("has_coil_axis", [False, True])
def test_series_accepts_trajectory_for_each_frame(has_coil_axis):
    series = build_series()
    angles = np.pi * 0.618034 * np.arange(6 * 24).reshape(6, 24)
    spokes = np.exp(1j * angles)[..., None] * np.linspace(-0.5, 0.5, 80)
    frames = [operators.Sense(build_maps(6), coordinates=k).forward(x) for k, x in zip(spokes, series, strict=True)]
    kspace = np.reshape(frames, (6, 6, 24, 80))
    kspace[3, :, 20:] = 0  # The frame has fewer spokes.
    coordinates = spokes[:, None] if has_coil_axis else spokes
    image, learned = imaging.preview_mri(kspace, coordinates=coordinates, shape=SHAPE, ndim=3)
    assert learned["acceleration"] == IMAGE.size / (20 * 80)
    assert np.linalg.norm(abs(image) - series[3]) < 0.15 * np.linalg.norm(series[3])


def simulate_volume(rng, shape=(14, 32, 28)):
    """An ellipsoid with an inclusion, and `(coils, *shape)` k-space from coils whose maps vary along every axis."""
    positions = np.stack(np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij"), -1)
    volume = (np.linalg.norm(positions, axis=-1) < 0.8) + 0.5 * (np.linalg.norm(positions - 0.2, axis=-1) < 0.3)
    directions = rng.standard_normal((6, 3))
    maps = np.moveaxis(np.exp((0.6 + 1j) * positions @ directions.T), -1, 0)
    maps /= np.linalg.norm(maps, axis=0)
    return volume, maps, add_noise(operators.Sense(maps).forward(volume).reshape(maps.shape), rng)


@pytest.mark.parametrize("layout", ["kspace", "hybrid", "slabs"])
def test_cartesian_acquisition_is_one_volume(layout, monkeypatch, rng):
    volume, _, kspace = simulate_volume(rng, (12, 24, 20))
    kspace *= (abs(np.arange(kspace.shape[-1]) - kspace.shape[-1] // 2) <= 6) | (np.arange(kspace.shape[-1]) % 2 == 0)
    if layout == "slabs":
        monkeypatch.setattr(mri, "plan_tiles", lambda shape, max_size: [[slice(0, 8), slice(4, 12)]])
    if layout == "kspace":
        result = imaging.reconstruct_mri(kspace, shape=volume.shape, max_iterations=6)
    else:
        hybrid = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(kspace, 1), axis=1, norm="ortho"), 1).swapaxes(0, 1)
        result = imaging.reconstruct_mri(hybrid, ndim=3, max_iterations=6)
    assert compute_relative_error(result, volume) < 0.04
    is_inside = (volume[1:] > 0) & (volume[:-1] > 0)
    assert np.quantile(abs(np.angle(result.mean[1:] * result.mean[:-1].conj()))[is_inside], 0.95) < 0.3


def test_preview_mri_accepts_three_dimensional_trajectory(rng):
    volume, maps, _ = simulate_volume(rng, (12, 12, 12))
    coordinates = rng.uniform(-0.5, 0.5, (5000, 3))
    kspace = operators.Sense(maps, coordinates=coordinates).forward(volume).reshape(6, -1)
    image, _ = imaging.preview_mri(kspace, maps=maps, coordinates=coordinates, noise_var=0)
    np.testing.assert_allclose(image, volume[6], atol=0.05)


def test_estimate_shape_finds_nyquist_field_of_view():
    grid = np.stack(np.mgrid[-32:32, -32:32], -1) / 64
    spiral = np.outer(
        np.exp(2j * np.pi * np.arange(8) / 8), (t := np.linspace(0, 0.5, 2000)) * np.exp(2j * np.pi * 12 * t)
    )
    assert estimate_shape(grid) == (64, 64)
    assert estimate_shape(np.stack([spiral.imag, spiral.real], -1))[0] == pytest.approx(96, abs=4)


def test_whitening_decorrelates_coil_noise(rng):
    mixing = np.array([[2, 0, 0], [0.5j, 1, 0], [0.3, -0.4, 1]])
    noise = 0.02 * mixing @ rng.standard_normal((3, 2 * IMAGE.size)).view(complex)
    samples = operators.Sense(build_maps(3)).forward(IMAGE).reshape(3, -1) + noise
    estimate = coils.measure_coils([Plane(samples, SHAPE, np.ones(SHAPE, bool), None)]).noise_covariance
    assert estimate.trace().real == pytest.approx(np.cov(noise).trace().real, rel=0.3)
    covariance = np.cov(coils.compute_whitening(estimate) @ noise)
    np.testing.assert_allclose(covariance / np.mean(abs(noise) ** 2), np.eye(3), atol=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": np.arange(32) % 2 == 0}, "no calibration region"),
        ({"ndim": 3}, "ndim=3 needs at least 2 planes"),
        ({"calibration": np.ones((3, 16, 16))}, "calibration must have the 2 coils"),
        ({"calibration": np.ones((2, 16, 4))}, "calibration has no calibration region"),
        ({"calibration": np.ones((2, 16, 16)), "maps": np.ones((2, 32, 32))}, "alternatives"),
        ({"coordinates": np.zeros((32, 32, 3))}, "shape must be given as"),
        ({"mask": np.zeros((32, 32), bool)}, "hides everything"),
        ({"maps": np.ones((3, 32, 32))}, "maps must have shape"),
        ({"coordinates": np.zeros((32, 32, 2))}, "shape must be given"),
        ({"coordinates": np.zeros((7, 2)), "shape": (8, 8)}, "to match coordinates"),
    ],
)
def test_reconstruct_mri_rejects_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        imaging.reconstruct_mri(np.ones((2, 32, 32), complex), **arguments)
