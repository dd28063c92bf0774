import numpy as np
import pytest
from sklearn.datasets import load_digits

import ampkit
from ampkit import operators, priors
from ampkit.priors import learning


@pytest.fixture
def quick_families_only(monkeypatch):
    monkeypatch.setattr(learning, "_compare_slow_families", lambda *_: None)


def draw_pulse_train(length, rng):
    pulses = np.convolve(rng.random(length) < 0.01, np.hanning(9) * np.sin(np.arange(9)), "same")
    return pulses + 0.003 * rng.standard_normal(length)


def test_learn_prior_beats_one_gaussian_and_reports(rng, tmp_path):
    X = rng.permutation(load_digits().data)
    prior, x, A = ampkit.learn_prior(X[:1500], time_limit=10), X[1500:], operators.random_matrix(16, 64, seed=rng)
    covariance, center = np.cov(X[:1500].T), X[:1500].mean(0)
    linear = center + (x - center) @ A.T @ np.linalg.solve(A @ covariance @ A.T, A @ covariance)
    assert np.mean((ampkit.recover(x @ A.T, A, prior, noise_var=0).mean - x) ** 2) < 0.75 * np.mean((linear - x) ** 2)
    prior.save(tmp_path / "prior.safetensors")
    reports = ampkit.load_prior(tmp_path / "prior.safetensors").comparison
    assert [report["mse"] for report in reports if report["chosen"]] == [min(report["mse"] for report in reports)]


def test_learn_prior_rejects_too_few_examples():
    with pytest.raises(ValueError, match="at least 20"):
        ampkit.learn_prior(np.eye(19))


@pytest.mark.parametrize("scale", [1, 1e-200])
def test_learn_prior_returns_one_gaussian_for_gaussian_examples(scale, rng, quick_families_only):
    X = scale * rng.standard_normal((300, 24)).cumsum(1).cumsum(1)
    assert ampkit.learn_prior(X).components == 1


def test_learn_prior_accepts_recording(rng, quick_families_only):
    prior = ampkit.learn_prior(draw_pulse_train(4000, rng), window=32)
    x, A = draw_pulse_train(3200, rng).reshape(100, 32), operators.random_matrix(8, 32)
    assert prior.signal_shape == (32,)
    assert np.mean((ampkit.recover(x @ A.T, A, prior, noise_var=0).mean - x) ** 2) < 0.2 * x.var()


def test_split_examples_shares_no_sample_between_windows(rng):
    windows, stride = learning.split_recording(np.arange(5000.0), 64)
    training, validation = learning._split_examples(learning.Examples(windows), 63 // stride, rng)
    assert training.high < validation.min()


def test_learn_prior_resumes_without_repeating_candidates(rng, tmp_path, monkeypatch):
    X, path, fitted_families = rng.random((60, 8)), tmp_path / "checkpoint", []
    monkeypatch.setattr(learning, "has_torch", lambda: False)
    expected = ampkit.learn_prior(X)
    fit_factorized, fit_grbm = priors.Factorized.fit, priors.GRBM.fit

    def record_fit(prior, *arguments, **options):
        fitted_families.append(type(prior).__name__)
        if fitted_families == ["Factorized", "GRBM"]:
            raise KeyboardInterrupt
        return (fit_grbm if options else fit_factorized)(prior, *arguments, **options)

    for family in (priors.Factorized, priors.GRBM):
        monkeypatch.setattr(family, "fit", record_fit)
    with pytest.raises(KeyboardInterrupt):
        ampkit.learn_prior(X, checkpoint=path)
    actual = ampkit.learn_prior(X, checkpoint=path)
    assert fitted_families[:3] == ["Factorized", "GRBM", "GRBM"]
    np.testing.assert_equal(actual.arrays, expected.arrays)
    with pytest.raises(ValueError, match="other settings or examples"):
        ampkit.learn_prior(X[::-1], checkpoint=path)
