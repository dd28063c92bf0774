import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from skimage import data

import ampkit
from ampkit import operators, priors


@pytest.fixture(scope="module")
def prior():
    return ampkit.load_prior("photo-best")


def compute_mse(result, image):
    return np.mean(abs(result.mean - image) ** 2)


def blur_image(image, rng, noise_std=0.01, channel_axis=None):
    operator = operators.Convolution(np.eye(7) / 7, image.shape, "periodic", channel_axis=channel_axis)
    y = operator.forward(image)
    noise = rng.standard_normal((2, len(y)))
    return y + noise_std * ((noise[0] + 1j * noise[1]) / 2**0.5 if np.iscomplexobj(y) else noise[0]), operator


@pytest.mark.parametrize("kind", ["grey", "odd size", "colour", "colour first", "two channels", "complex"])
def test_recover_beats_total_variation_with_honest_variance_and_noise(prior, photo, rng, kind):
    color = data.astronaut()[100:164, 180:260] / 255
    image, channel_axis = {
        "grey": (photo, None),
        "odd size": (photo[:61, :83], None),
        "colour": (color, 2),
        "colour first": (color.transpose(2, 0, 1), 0),
        "two channels": (color[..., :2], 2),
        "complex": (photo * np.exp(1j * np.linspace(0, 2, photo.shape[1])), None),
    }[kind]
    y, operator = blur_image(image, rng, channel_axis=channel_axis)
    result, baseline = (ampkit.recover(y, operator, step) for step in (prior, ampkit.denoisers.TotalVariation()))
    assert (result.solver, result.status) == ("recurrent", "converged")
    assert compute_mse(result, image) < compute_mse(baseline, image)
    assert 1 / 3 < compute_mse(result, image) / result.variance.mean() < 3
    assert 1 / 2 < result.noise_var / 0.01**2 < 2


def test_recover_scales_with_data_and_ignores_batch(prior, photo, rng):
    y, operator = blur_image(photo[:48, :56], rng)
    single, batch = ampkit.recover(y, operator, prior), ampkit.recover(np.stack([1e-9 * y, y[::-1]]), operator, prior)
    np.testing.assert_allclose(batch.mean[0] * 1e9, single.mean, atol=1e-3)
    np.testing.assert_allclose(batch.variance[0] * 1e18, single.variance, rtol=0.05)


@pytest.mark.parametrize("level", [0.0, 7.0])
@pytest.mark.parametrize("shape", [(2, 3), (32, 40)])
def test_recover_keeps_constant_image(prior, shape, level):
    result = ampkit.imaging.denoise(np.full(shape, level), prior=prior)
    assert result.converged
    np.testing.assert_allclose(result.mean, level, atol=1e-2)


def test_recover_flags_understated_noise(prior, photo, rng):
    y, operator = blur_image(photo, rng, noise_std=0.05)
    assert ampkit.recover(y, operator, prior, noise_var=0.05**2).converged
    assert ampkit.recover(y, operator, prior, noise_var=0.002**2).status == "does not fit"


def test_recover_flags_measurements_of_no_image(prior, rng):
    operator = operators.Convolution(np.ones((5, 5)) / 25, (64, 64), "periodic")
    assert ampkit.recover(rng.standard_normal(64 * 64), operator, prior).status == "does not fit"


def test_recover_takes_photon_counts(prior, photo, rng):
    operator = operators.Convolution(np.eye(5) / 5, photo.shape, "periodic")
    counts = rng.poisson(200 * operator.forward(photo))
    result = ampkit.recover(counts, operator, prior, channel=ampkit.channels.Poisson(200))
    assert result.converged
    assert compute_mse(result, photo) < np.mean((counts.reshape(photo.shape) / 200 - photo) ** 2) / 3


def test_denoise_reports_its_error(prior, photo, rng):
    mean, variance = prior.denoise(photo + 0.1 * rng.standard_normal(photo.shape), 0.1)
    assert np.mean((mean - photo) ** 2) < 0.1**2 / 5
    assert 1 / 2 < np.mean((mean - photo) ** 2) / variance.mean() < 2


def test_recover_imports_no_pytorch():
    program = "import ampkit, numpy, sys; ampkit.imaging.denoise(numpy.eye(16)); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("images", "message"),
    [([np.eye(16)], "at least 2 images"), (np.ones((3, 16, 16, 3)), "channel_axis"), (np.ones((3, 4, 4)), "8 pixels")],
)
def test_fit_rejects_bad_images(images, message):
    with pytest.raises(ValueError, match=message):
        priors.ImagePrior().fit(images)


def test_fit_adapts_to_new_images_and_resumes(prior, rng, tmp_path):
    torch = pytest.importorskip("torch")
    images = np.kron(rng.integers(2, size=(11, 1, 72)), np.ones((72, 1)))  # Bar codes, unlike any photograph.
    unfitted, checkpoint = priors.Neural(steps=8, learning_rate=1e-3), tmp_path / "checkpoint"
    with torch.no_grad():
        fitted = unfitted.fit(images[:10], checkpoint=checkpoint)
    unfitted.fit(images[:10], checkpoint=checkpoint).save(tmp_path / "prior.safetensors")
    loaded = ampkit.load_prior(tmp_path / "prior.safetensors")
    assert isinstance(loaded, priors.ImagePrior)
    np.testing.assert_equal(loaded.arrays, fitted.arrays)
    y, operator = blur_image(images[10], rng, 0.1)
    errors = [compute_mse(ampkit.recover(y, operator, step), images[10]) for step in (loaded, prior)]
    assert errors[0] < errors[1]


def test_recover_uses_vamp_behind_random_operator(prior, photo):
    operator = operators.ModulatedFourier.random(photo.shape, 0.17)
    steps = prior, ampkit.denoisers.NonLocalMeans()
    result, baseline = (ampkit.recover(operator.forward(photo), operator, step) for step in steps)
    assert (result.solver, result.status) == ("vamp", "converged")
    assert compute_mse(result, photo) < 0.8 * compute_mse(baseline, photo)


def test_prior_saved_without_denoiser_modulations_opens_and_runs(prior, photo, rng, tmp_path):
    """The first releases saved a denoiser that had no modulations, and a fine-tuned prior that had no denoiser."""
    is_modulation = re.compile(r"white\..*modulation").match
    noisy = photo + 0.1 * rng.standard_normal(photo.shape)
    for is_dropped, solver in ((is_modulation, "denoising"), (re.compile(r"white\.").match, "recurrent")):
        arrays = {name: values for name, values in prior.arrays.items() if not is_dropped(name)}
        replace(prior, arrays=arrays).save(tmp_path / "prior.safetensors")
        loaded = ampkit.load_prior(tmp_path / "prior.safetensors")
        np.testing.assert_equal({name: loaded.arrays[name] for name in arrays}, arrays)
        assert not any(loaded.arrays[name].any() for name in loaded.arrays.keys() - arrays.keys())
        result = ampkit.imaging.denoise(noisy, prior=loaded)
        assert result.solver == solver
        assert compute_mse(result, photo) < 0.1**2 / 4
