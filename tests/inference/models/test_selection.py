import dask.array
import numpy as np
import pytest
from scipy import fft
from scipy.ndimage import gaussian_filter1d

import ampkit
from ampkit import denoisers, operators, priors
from ampkit.inference.models import selection
from ampkit.posterior import stationary

SIZE = 128


def draw_signals(rng, size=SIZE):
    sparse = priors.GaussBernoulli(0.06).sample(size, rng)
    return {
        "sparse": sparse,
        "dct": fft.idct(sparse, norm="ortho"),
        "wavelet": operators.Wavelet(size).adjoint(sparse),
        "gaussian process": 2 + fft.idct(rng.standard_normal(size) / (1 + np.arange(size) / 4) ** 1.5, norm="ortho"),
    }


def compute_error_ratio(result, x):
    return np.mean(abs(result.mean - x) ** 2) / result.variance.mean()


def test_recover_selects_model_per_signal(rng):
    A, signals = operators.random_matrix(64, SIZE, seed=rng), draw_signals(rng)
    x = np.stack(list(signals.values()))
    result = ampkit.recover(x @ A.T, A)
    assert result.learned["model"].tolist() == list(signals)
    assert result.converged.all()
    np.testing.assert_allclose(result.mean[:3], x[:3], atol=1e-3)
    assert 0.25 < np.mean((result.mean[3] - x[3]) ** 2) / result.variance[3].mean() < 4
    single = ampkit.recover(A @ x[3], A)
    np.testing.assert_allclose(single.mean, result.mean[3], atol=1e-6)
    assert (single.learned["model"], single.inclusion_probability) == ("gaussian process", None)


@pytest.mark.parametrize("model", ["dct", "wavelet", "gaussian process"])
def test_recover_selects_model_by_held_out_rows(model, rng, monkeypatch):
    monkeypatch.setattr(stationary, "MAX_DENSE_ROW_COUNT", 0)
    A, x = operators.Hadamard.random(1024, 0.5, seed=1), draw_signals(rng, 1024)[model]
    result = ampkit.recover(A.forward(x) + 1e-3 * rng.standard_normal(512), A)
    assert (result.learned["model"], result.status) == (model, "converged")
    assert 0.4 < compute_error_ratio(result, x) < 2.5


def test_recover_skips_comparison_for_clearly_sparse_signal(sparse_problem, rng, monkeypatch):
    monkeypatch.setattr(selection, "EvidenceComparison", None)
    y, A, _ = sparse_problem
    assert ampkit.recover(y + 0.1 * y.std() * rng.standard_normal(len(y)), A).learned["model"] == "sparse"


@pytest.mark.parametrize("family", ["low-pass", "blur", "samples", "identical columns", "complex"])
@pytest.mark.parametrize("basis", [None, "wavelet"])
def test_unmeasured_directions_keep_variance(family, basis, rng):
    gaussian = operators.random_matrix(64, SIZE, seed=rng)
    A = {
        "low-pass": fft.dct(np.eye(SIZE), axis=0, norm="ortho")[:32],
        "blur": gaussian_filter1d(np.eye(SIZE), 2)[::2],
        "samples": np.eye(SIZE)[rng.permutation(SIZE)[:64]],
        "identical columns": np.repeat(gaussian[:, ::2], 2, 1),
        "complex": gaussian[:32] + 1j * gaussian[32:],
    }[family]
    x = np.stack([draw_signals(rng)["gaussian process"] for _ in range(3)]) * (1 + 1j if family == "complex" else 1)
    result = ampkit.recover(x @ A.T, A, basis=basis)
    assert result.converged.all()
    assert 0.3 < compute_error_ratio(result, x) < 3


def test_separable_denoiser_keeps_variance_behind_mask(rng):
    x = priors.GaussBernoulli(0.1).sample((8, 256), rng)
    result = ampkit.recover(x[:, ::2], np.eye(256)[::2], denoisers.SoftThreshold())
    assert 0.5 < compute_error_ratio(result, x) < 2


def test_unmeasured_offset_is_undetermined_unless_sparsity_fixes_it(rng):
    A, signals = operators.random_matrix(64, SIZE, seed=rng), draw_signals(rng)
    A -= A.mean(1, keepdims=True)
    result = ampkit.recover(np.stack([signals["sparse"], signals["gaussian process"]]) @ A.T, A)
    assert result.status.tolist() == ["converged", "undetermined"]
    assert result.converged.tolist() == [True, False]


@pytest.mark.parametrize("prior", [denoisers.NonLocalMeans(), denoisers.TotalVariation(), "photo-best"])
def test_image_without_constant_term_is_undetermined(prior):
    image = np.kron([[0.2, 0.9], [0.6, 0.4]], np.ones((16, 16)))
    A = operators.Fourier(image.shape, np.arange(1, 200))
    result = ampkit.recover(A.forward(image), A, prior)
    assert result.status == "undetermined"
    assert compute_error_ratio(result, image) < 2


@pytest.mark.parametrize(
    ("row_count", "options"),
    [
        (60, {}),
        (90, {}),
        (60, {"noise_var": 0, "prior": denoisers.TotalVariation()}),
        (90, {"prior": denoisers.TotalVariation()}),
    ],
)
def test_noiseless_full_rank_system_is_solved_exactly(row_count, options, rng, error_db):
    A, x = rng.standard_normal((row_count, 60)).cumsum(1), rng.standard_normal(60)
    result = ampkit.recover(A @ x, A, **options)
    assert result.converged
    assert error_db(result.mean, x) < -100


def test_learned_prior_flags_shifted_digits(digits):
    A, x = operators.random_matrix(78, 784), np.roll(digits[:20].reshape(-1, 28, 28), 4, 1).reshape(20, -1)
    result = ampkit.recover(x @ A.T, A, "mnist-grbm")
    is_wrong = np.mean((result.mean.reshape(x.shape) - x) ** 2, 1) > 0.01
    assert is_wrong.sum() > 10
    assert (is_wrong & result.converged).sum() <= 2


def test_model_fields_pass_through_dask_and_files(rng, tmp_path):
    A, x = operators.random_matrix(64, SIZE, seed=rng), np.stack(list(draw_signals(rng).values()))[[0, 3]]
    expected = ampkit.recover(x @ A.T, A)
    lazy = ampkit.recover(dask.array.from_array(x @ A.T, (1, 64)), A)
    np.testing.assert_allclose(lazy.inclusion_probability.compute(), expected.inclusion_probability, atol=1e-6)
    np.save(tmp_path / "y.npy", x @ A.T)
    for suffix in (".npz", ".h5", ".mat"):
        ampkit.recover_file(tmp_path / "y.npy", A, tmp_path / f"x{suffix}")
        saved = ampkit.io.read_array(f"{tmp_path}/x{suffix}:inclusion_probability")
        np.testing.assert_allclose(saved, expected.inclusion_probability, atol=1e-6)
    assert np.load(tmp_path / "x.npz")["learned_model"].tolist() == ["sparse", "gaussian process"]


def test_row_scales_do_not_change_model(rng):
    x = np.stack([draw_signals(rng)["gaussian process"] for _ in range(4)])
    A = np.eye(SIZE)[rng.permutation(SIZE)[:64]] * np.exp(rng.standard_normal((64, 1)))
    result = ampkit.recover(x @ A.T + 0.002 * rng.standard_normal((4, 64)), A)
    assert set(result.learned["model"]) == {"gaussian process"}


def recover_gap_in_tones(first, last, rng):
    """Return the squared errors, the variances, and the mask of the measured samples."""
    times = np.arange(400)
    x = np.cos(0.3 * times + 1) + 0.7 * np.cos(0.9 * times + 2)
    is_measured = (times < first) | (times > last)
    y = x[is_measured] + 0.02 * rng.standard_normal(is_measured.sum())
    result = ampkit.recover(y, operators.Mask(400, times[is_measured]))
    return (result.mean - x) ** 2, result.variance, is_measured


def test_short_gap_in_tones_is_filled_to_noise_level(rng):
    errors, variance, is_measured = recover_gap_in_tones(140, 220, rng)
    assert errors[~is_measured].mean() < 0.02**2
    assert 0.1 < errors.mean() / variance.mean() < 3
    assert 0.1 < errors[~is_measured].mean() / variance[~is_measured].mean() < 3


def test_long_gap_in_tones_is_filled_and_keeps_variance(rng):
    errors, variance, is_measured = recover_gap_in_tones(80, 320, rng)
    assert errors[~is_measured].mean() < 0.1
    assert 0.1 < errors.mean() / variance.mean() < 3
    assert variance[~is_measured].mean() > 10 * variance[is_measured].mean()


def test_large_process_is_calibrated_with_noiseless_conjugate_pairs(photo, rng):
    x, frequencies = photo[:64, :64], abs(fft.fftfreq(64))
    A = operators.Fourier(x.shape, np.flatnonzero(np.tile((rng.random(64) < 0.2) | (frequencies < 0.06), (64, 1))))
    assert 0.4 < compute_error_ratio(ampkit.recover(A.forward(x), A), x) < 2.5


def test_large_problem_compares_basis_behind_mask(photo):
    x, A = photo[:64, :64], operators.Mask.random((64, 64), 0.25)
    result = ampkit.recover(A.forward(x), A, basis="wavelet")
    assert result.learned["model"] == "gaussian process"
    assert 0.5 < compute_error_ratio(result, x) < 2


@pytest.mark.parametrize("size", [400, 4000])
def test_tones_between_dct_frequencies_are_recovered_to_noise_level(size, rng):
    times = np.arange(size)
    x = np.cos(0.3 * times + 1) + 0.7 * np.cos(0.9 * times + 2)
    is_measured = times % 50 > 9 if size == 400 else rng.random(size) < 0.5
    y = x[is_measured] + 0.02 * rng.standard_normal(is_measured.sum())
    result = ampkit.recover(y, operators.Mask(size, times[is_measured]))
    assert np.mean((result.mean - x) ** 2) < 2 * 0.02**2
    assert 0.2 < compute_error_ratio(result, x) < 4


def test_broadband_part_beside_tones_keeps_variance(rng):
    times = np.arange(1400)
    x = np.cos(0.3 * times + 1) + 0.7 * np.cos(0.9 * times + 2) + 0.05 * rng.standard_normal(1400)
    A = operators.Mask.random(1400, 0.5)
    result = ampkit.recover(A.forward(x) + 0.01 * rng.standard_normal(700), A, noise_var=1e-4)
    assert result.learned["model"] == "gaussian process"
    assert 0.5 < compute_error_ratio(result, x) < 2


def test_signal_under_noise_keeps_variance_in_dct(rng):
    A, x = operators.Mask.random(SIZE, 0.5), fft.idct(priors.GaussBernoulli(0.1).sample((12, SIZE), rng), norm="ortho")
    result = ampkit.recover(A.forward(x) + 0.6 * rng.standard_normal((12, SIZE // 2)), A, basis="dct", noise_var=0.36)
    assert 0.3 < compute_error_ratio(result, x) < 2
