import numpy as np
import pytest
from scipy import fft
from scipy.ndimage import gaussian_filter1d

import ampkit
from ampkit import channels, operators, priors
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.posterior import stationary

SIZE = 96
CHANNELS = {
    "variances": channels.Gaussian(np.geomspace(1e-5, 1e-1, SIZE // 2)),
    "saturating": channels.Quantizer(5, -1.5, 1.5),
    "outliers": channels.Outliers(0.05, 9.0),
    "sign": channels.Sign(),
}


def draw_smooth_signals(rng, count, dtype=float):
    x = fft.idct(draw_gaussian_noise(rng, (count, SIZE), dtype) / (1 + np.arange(SIZE) / 3) ** 1.5, norm="ortho")
    return x / np.sqrt(np.mean(abs(x) ** 2, 1, keepdims=True))


def compute_mse(result, x):
    return np.mean(abs(result.mean - x) ** 2)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("name", CHANNELS)
def test_smooth_signal_beats_sparse_model(name, is_dense, rng, monkeypatch):
    if not is_dense:
        monkeypatch.setattr(stationary, "MAX_DENSE_ROW_COUNT", 0)
    A, x, channel = operators.random_matrix(SIZE // 2, SIZE, seed=rng), draw_smooth_signals(rng, 4), CHANNELS[name]
    y = channel.sample(x @ A.T, rng)
    result = ampkit.recover(y, A, channel=channel)
    assert compute_mse(result, x) < 0.7 * compute_mse(ampkit.recover(y, A, priors.SparseMixture(), channel=channel), x)
    assert 1 / 3 < compute_mse(result, x) / result.variance.mean() < 3


@pytest.mark.parametrize("is_signal_complex", [True, False])
@pytest.mark.parametrize("name", ["variances", "saturating"])
def test_complex_measurements_are_calibrated(name, is_signal_complex, rng):
    A = draw_gaussian_noise(rng, (SIZE // 2, SIZE), complex) / SIZE**0.5
    x, channel = draw_smooth_signals(rng, 4, complex if is_signal_complex else float), CHANNELS[name]
    result = ampkit.recover(channel.sample(x @ A.T, rng), A, channel=channel, complex_signal=is_signal_complex)
    assert compute_mse(result, x) < 0.04
    assert 0.5 < compute_mse(result, x) / result.variance.mean() < 2


@pytest.mark.parametrize("gain", [2, 200])
def test_counts_behind_blur_are_calibrated(gain, rng):
    A, x = gaussian_filter1d(np.eye(SIZE), 2), draw_smooth_signals(rng, 6)
    x, channel = x - x.min(1, keepdims=True), channels.Poisson(gain)
    result = ampkit.recover(channel.sample(x @ A.T, rng), A, channel=channel, nonnegative=True)
    assert result.converged.all() and result.mean.min() >= 0
    assert 1 / 3 < compute_mse(result, x) / result.variance.mean() < 2


def test_noise_variances_equal_scaled_rows(rng):
    A, x = operators.random_matrix(SIZE // 2, SIZE, seed=rng), draw_smooth_signals(rng, 2)
    y, stds = CHANNELS["variances"].sample(x @ A.T, rng), CHANNELS["variances"].variance ** 0.5
    actual, expected = ampkit.recover(y, A, noise_var=stds**2), ampkit.recover(y / stds, A / stds[:, None], noise_var=1)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-8)
    np.testing.assert_allclose(actual.variance, expected.variance, rtol=1e-6)


def test_each_signal_of_batch_gets_own_model(rng):
    A, channel = operators.random_matrix(SIZE // 2, SIZE, seed=rng), channels.Quantizer(8, -4, 4)
    x = np.vstack([priors.GaussBernoulli(0.06).sample((1, SIZE), rng), draw_smooth_signals(rng, 1)])
    y = channel.sample(x @ A.T)
    result = ampkit.recover(y, A, channel=channel)
    assert result.learned["model"].tolist() == ["sparse", "gaussian process"]
    assert result.inclusion_probability[0].mean() < 0.2 < 0.9 < result.inclusion_probability[1].mean()
    sparse = ampkit.recover(y[0], A, priors.SparseMixture(), channel=channel)
    np.testing.assert_allclose(result.mean[0], sparse.mean, atol=1e-6)


@pytest.mark.parametrize("channel", [None, channels.Quantizer(levels=[0, 1]), channels.Outliers()])
def test_constant_measurements_give_finite_result_on_large_problem(channel, monkeypatch):
    monkeypatch.setattr(stationary, "MAX_DENSE_ROW_COUNT", 0)
    result = ampkit.recover(np.ones(32), gaussian_filter1d(np.eye(64), 2)[::2], channel=channel)
    assert (abs(result.mean - 1) < 3 * result.variance**0.5 + 1e-3).all()


def test_peaks_behind_blur_are_not_taken_for_outliers(rng):
    A, x = gaussian_filter1d(np.eye(SIZE), 2), priors.GaussBernoulli(0.06).sample((4, SIZE), rng)
    result = ampkit.recover(x @ A.T + 0.003 * rng.standard_normal(x.shape), A, channel=channels.Outliers())
    assert result.learned["outlier_fraction"].max() < 0.1
    assert compute_mse(result, x) < 0.5 * np.mean(x**2)


@pytest.mark.parametrize("channel", [None, channels.Outliers()])
def test_zero_signal_in_dct_stays_zero(channel):
    y = np.eye(32)[3] * (channel is not None)
    result = ampkit.recover(y, operators.Mask.random(64, 0.5), basis="dct", channel=channel)
    assert abs(result.mean).max() < 1e-3 and np.isfinite(result.variance).all()
