import numpy as np
import pytest
from scipy import fft, ndimage

import ampkit
from ampkit import channels, operators, priors
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.posterior.stationary import sampled

PROCESS = priors.GaussianProcess()


def compute_error_ratio(result, x):
    return np.mean(abs(result.mean - x) ** 2) / result.variance.mean()


def test_process_approaches_estimate_that_knows_spectrum(rng):
    covariance = 0.9 ** abs(np.subtract.outer(np.arange(200), np.arange(200)))
    x = rng.multivariate_normal(np.zeros(200), covariance, 12)
    A = operators.random_matrix(100, 200, seed=rng)
    y = x @ A.T + 0.05 * rng.standard_normal((12, 100))
    expected = np.linalg.solve(A @ covariance @ A.T + 0.05**2 * np.eye(100), y.T).T @ A @ covariance
    result = ampkit.recover(y, A, PROCESS)
    assert result.converged.all() and set(result.solver) == {"gaussian-process"}
    assert np.mean((result.mean - x) ** 2) < 1.15 * np.mean((expected - x) ** 2)
    assert 0.7 < compute_error_ratio(result, x) < 1.4
    assert np.median(result.learned["spectrum_exponent"]) == pytest.approx(2, abs=0.5)


def test_process_finds_decaying_lines_between_frequencies(rng, error_db):
    times = np.arange(128)
    x = np.exp((2j * np.pi * np.array([[0.1234], [0.3021], [-0.2177]]) - 0.005) * times).sum(0)
    A = operators.Mask.random(128, 0.3)
    result = ampkit.recover(A.forward(x) + 0.01 * draw_gaussian_noise(rng, (38,), complex), A)
    assert result.learned["model"] == "gaussian process" and error_db(result.mean, x) < -20
    spectrum = ampkit.recover(A.forward(x), A, PROCESS).learned["amplitude_spectrum"]
    assert abs(fft.fftfreq(len(spectrum))[spectrum.argmax()] - np.array([0.1234, 0.3021, -0.2177])).min() < 0.004


@pytest.mark.parametrize("is_factorized", [True, False])
def test_process_learns_direction_of_texture(is_factorized, rng, monkeypatch, error_db):
    if not is_factorized:
        monkeypatch.setattr(sampled, "MAX_FACTORIZED_SIDE", 0)
    x = ndimage.gaussian_filter1d(rng.standard_normal((32, 32)), 4, axis=0)
    A = operators.Mask.random(x.shape, 0.35)
    result = ampkit.recover(A.forward(x), A, PROCESS)
    assert error_db(result.mean, x) < -14  # Rows are white, so an isotropic spectrum gives about -3 dB.
    assert 0.25 < compute_error_ratio(result, x) < 3


@pytest.mark.parametrize(("shape", "channel_axis"), [((1,), None), ((3,), None), ((6, 5, 4), None), ((8, 9, 3), 2)])
def test_process_takes_any_shape(shape, channel_axis, rng):
    x = 5 + ndimage.gaussian_filter(rng.standard_normal(shape), 1.5)
    A = operators.Mask.random(shape, 0.7, channel_axis=channel_axis)
    result = ampkit.recover(A.forward(x), A, PROCESS)
    assert np.mean((result.mean - x) ** 2) <= (0.3 if x.size > 3 else 10) * x.var() + 1e-12
    assert np.isfinite(result.variance).all()


@pytest.mark.parametrize("scale", [1e-120, 1e120])
def test_process_is_equivariant_to_scale_and_offset(scale, rng):
    A = rng.random((40, 80))
    x = np.cumsum(rng.standard_normal(80))
    expected = ampkit.recover(A @ x, A, PROCESS).mean
    actual = ampkit.recover(A @ (scale * (x + 1000)), A, PROCESS).mean / scale - 1000
    assert np.std(actual - expected) < 0.2 * np.std(expected - x)


@pytest.mark.parametrize("solver", ["amp", "vamp"])
def test_process_is_signal_step(solver, rng, error_db, tmp_path):
    x = np.sin(0.2 * np.arange(200)) + np.cos(0.71 * np.arange(200))
    assert error_db(PROCESS.denoise(x + 0.3 * rng.standard_normal(200), 0.3).mean, x) < -15
    PROCESS.save(tmp_path / "prior.safetensors")
    A = operators.random_matrix(100, 200, seed=rng)
    assert error_db(ampkit.recover(A @ x, A, tmp_path / "prior.safetensors", solver=solver).mean, x) < -20


def test_process_restores_clipped_peaks_behind_matrix(rng, error_db):
    x = np.sin(0.2 * np.arange(120)) + np.cos(0.71 * np.arange(120))
    A = operators.random_matrix(80, 120, seed=rng)
    channel = channels.Clipping(high=0.3)
    assert error_db(ampkit.recover(channel.sample(A @ x), A, PROCESS, channel=channel).mean, x) < -20


def test_draws_of_lines_have_reported_variance(rng):
    times = np.arange(200)
    A = operators.Mask(200, times < 150)
    result = ampkit.recover(A.forward(np.sin(0.4 * times)) + 0.02 * rng.standard_normal(150), A, PROCESS)
    ratios = result.sample(200).var(0) / result.variance
    assert 0.4 < ratios[:150].mean() < 2.5 and 0.4 < ratios[150:].mean() < 2.5


@pytest.mark.parametrize("noise_std", [0, 0.02])
def test_lines_converge_under_conjugate_gradients(noise_std, rng, error_db):
    x = np.sin(0.3 * np.arange(4096)) + 0.5 * np.cos(0.7123 * np.arange(4096))
    A = operators.Hadamard.random(4096, 0.2)
    result = ampkit.recover(A.forward(x) + noise_std * rng.standard_normal(A.shape[0]), A, PROCESS)
    assert result.converged and error_db(result.mean, x) < (-38 if noise_std else -65)


def test_signs_give_signal_of_unit_power(rng, error_db):
    x = ndimage.gaussian_filter1d(rng.standard_normal(100), 3)
    A = operators.random_matrix(300, 100, seed=rng)
    result = ampkit.recover(np.sign(A @ x), A, PROCESS, channel=channels.Sign())
    assert error_db(result.mean, x / np.sqrt(np.mean(x**2))) < -12
