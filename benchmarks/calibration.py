"""Error bars on any matrix, and the choice of model"""

from collections import Counter, defaultdict
from itertools import product

import numpy as np
from harness import (
    compute_gaussian_estimate,
    compute_signal_mse,
    load_test_images,
    make_row,
    run_sections,
    simulate_measurements,
)
from scipy import fft, linalg

import ampkit

SIZE, ROW_COUNT, SIGNAL_COUNT = 256, 128, 4
NEGLIGIBLE_ERROR = 1e-4  # Relative to the signal's energy.
TEST_COUNT, COMPRESSIONS = 60, (2, 4, 10)
WRONG_DIGIT_MSE = 0.01


def build_matrices(rng):
    gaussian, positions = rng.standard_normal((ROW_COUNT, SIZE)), np.arange(SIZE)
    rows = rng.permutation(np.arange(1, SIZE))[:ROW_COUNT]
    return {
        "gaussian": gaussian,
        "square": rng.standard_normal((SIZE, SIZE)),
        "zero-sum rows": gaussian - gaussian.mean(1, keepdims=True),
        "0/1 masks": 1.0 * (rng.random(gaussian.shape) < 0.5),
        "hadamard without its first row": 1.0 * linalg.hadamard(SIZE)[rows],
        "low-pass": fft.dct(np.eye(SIZE), axis=0, norm="ortho")[: SIZE // 4],
        "blur": np.exp(-0.5 * ((positions[::2, None] - positions) / 2) ** 2),
        "running sum": 1.0 * (positions[::2, None] >= positions),
        "samples": np.eye(SIZE)[rows],
        "identical columns": np.repeat(gaussian[:, ::2], 2, axis=1),
    }


def build_signals(rng):
    """Return each kind of signal, with the arguments that a user would pass for it."""
    shape = (SIGNAL_COUNT, SIZE)
    sparse = rng.standard_normal(shape) * (rng.random(shape) < 0.06)
    smooth = fft.idct(rng.standard_normal(shape) / (1 + np.arange(SIZE) / 4) ** 1.5, norm="ortho")
    return {
        "sparse": (sparse, {}),
        "non-negative": (abs(sparse), {"nonnegative": True}),
        "dense with an offset": (3 + rng.standard_normal(shape), {}),
        "smooth": (smooth, {}),
        "smooth, in wavelets": (1 + smooth, {"basis": "wavelet"}),
        "steps": (2 + sparse.cumsum(1), {"prior": ampkit.denoisers.TotalVariation()}),
    }


def compute_ridge_mse(A, y, x):
    """Return each signal's error under ridge regression, at the best weight for that signal."""
    left, singular, right = np.linalg.svd(A, full_matrices=False)
    gains = singular / (singular**2 + singular[0] ** 2 * np.logspace(-14, 1, 31)[:, None])
    return (((gains[:, None] * (y @ left)) @ right - x) ** 2).mean(2).min(0)


def count_failures(A, x, y, options):
    result = ampkit.recover(y, A, **options)
    mse, variance, floor = compute_signal_mse(result, x), result.variance.mean(1), NEGLIGIBLE_ERROR * (x**2).mean(1)
    # No data can reveal an offset that A maps to zero. Saying so is a right answer there, and only there.
    is_offset_unmeasured = np.linalg.norm(A.sum(1)) < 1e-9 * np.linalg.norm(A)
    is_scored = ~(is_offset_unmeasured & (result.status == "undetermined"))
    flags = {
        "converged with an error over 4x the variance": result.converged & (mse > 4 * variance) & (mse > floor),
        "variance over 10x the error": (variance > 10 * mse) & (variance > floor),
        "error over 2x that of the best ridge regression": (mse > 2 * compute_ridge_mse(A, y, x)) & (mse > floor),
        "not converged": ~result.converged,
    }
    return {name: int(np.sum(values & is_scored)) for name, values in flags.items()}


def benchmark_sweep(options):
    rng, totals = np.random.default_rng(0), Counter()
    cases = list(product(build_matrices(rng).values(), build_signals(rng).values(), (0, 0.01, 0.1)))
    for A, (x, arguments), noise_level in cases:
        y = x @ A.T
        y += noise_level * y.std(1, keepdims=True) * rng.standard_normal(y.shape)
        totals.update(count_failures(A, x, y, arguments))
    for name, count in totals.items():
        yield make_row(f"of {len(cases) * SIGNAL_COUNT} signals (10 matrices, 6 kinds, 3 noise levels): {name}", count)


def simulate_channels(z, rng):
    """Yield a label, a channel and its measurements of `z`. Outliers come with 3% noise, and counts need z ≥ 0."""
    spread = z.std(1).mean()
    channels = {
        "a noise variance for each": ampkit.channels.Gaussian((0.05 * spread * rng.lognormal(size=z.shape[1])) ** 2),
        "6 bits, 2% saturated": ampkit.channels.Quantizer(6, *np.quantile(z, [0.01, 0.99])),
    } | ({"200 counts": ampkit.channels.Poisson(200 / z.mean())} if z.min() >= 0 else {})
    for label, channel in channels.items():
        yield label, channel, channel.sample(z, rng)
    noisy = z + 0.03 * spread * rng.standard_normal(z.shape)
    yield "5% outliers", ampkit.channels.Outliers(), ampkit.channels.Outliers(0.05, 100 * spread**2).sample(noisy, rng)


def benchmark_channels(options):
    rng, totals = np.random.default_rng(0), defaultdict(lambda: np.zeros((2, 5), int))
    matrices, signals = build_matrices(rng), [x for x, _ in build_signals(rng).values()]
    for name, x in product(("gaussian", "0/1 masks", "blur", "samples"), signals):
        for label, channel, y in simulate_channels(x @ matrices[name].T, rng):
            for index, prior in enumerate((None, ampkit.priors.SparseMixture())):
                counts = count_failures(matrices[name], x, y, {"channel": channel, "prior": prior})
                totals[label][index] += len(x), *counts.values()
    for label, (counts, sparse_counts) in totals.items():
        peers = {"the sparse model alone": sparse_counts[1:]}
        yield make_row(f"{label}, {counts[0]} signals: the same four counts", counts[1:], peers)


def benchmark_gaps(options):
    """Three tones of random frequencies, in noise of standard deviation 0.02, with samples missing."""
    rng, times = np.random.default_rng(0), np.arange(400)
    frequencies, phases = rng.uniform(0, [[[[1.5]]], [[[2 * np.pi]]]], (2, 3, 20, 1))
    x = (rng.standard_normal(phases.shape) * np.cos(frequencies * times + phases)).sum(0)
    masks = {"the middle fifth": abs(times - 200) > 40, "the last fifth": times < 320, "10 of every 50": times % 50 > 9}
    for label, is_measured in masks.items():
        y = x[:, is_measured] + 0.02 * rng.standard_normal((len(x), is_measured.sum()))
        result = ampkit.recover(y, np.eye(len(times))[is_measured])
        ratios = compute_signal_mse(result, x) / result.variance.mean(1)
        yield make_row(f"20 signals of tones without {label}: median MSE over variance", np.median(ratios), digits=2)
        yield make_row("converged with an error over 4x the variance", np.sum(result.converged & (ratios > 4)))


def benchmark_few_measurements(options):
    images = load_test_images(options.data / "mnist", 5200)
    x, examples = images[:200], images[200:]
    for row_count in (10, 20, 40):
        y, A = simulate_measurements(x, row_count)
        gaussian = compute_gaussian_estimate(examples, y, A)
        result = ampkit.recover(y, A, "mnist-grbm", noise_var=1e-8)
        mse, peers = compute_signal_mse(result, x).mean(), {"one Gaussian": np.mean((gaussian - x) ** 2)}
        label = f"`mnist-grbm`, M = {row_count}, 200 digits: MSE, and that over the variance"
        yield make_row(label, [mse, mse / result.variance.mean()], peers, digits=2)


def benchmark_signals(options):
    """The last 60 of 2,500 ECG windows and of 825 shuffled soil spectra, through noiseless 0/1 masks."""
    directory = options.data / "signals"
    data_sets = {
        "ECG": np.load(directory / "ecg.npz")["recording"][: 2500 * 256].reshape(2500, 256),
        "soil spectra": np.random.default_rng(0).permutation(np.load(directory / "soil.npz")["signals"]),
    }
    for name, rows in data_sets.items():
        x, figures = rows[-TEST_COUNT:].astype(float), []
        for compression in COMPRESSIONS:
            A = 1.0 * (np.random.default_rng(compression).random((x.shape[1] // compression, x.shape[1])) < 0.5)
            result = ampkit.recover(x @ A.T, A)
            mse = compute_signal_mse(result, x).mean()
            figures.append([10 * np.log10(x.var(1).mean() / mse), mse / result.variance.mean()])
        snrs, ratios = np.transpose(figures)
        yield make_row(f"{name} without examples: SNR at 2x, 4x, 10x", snrs, unit=" dB")
        yield make_row("its MSE over the reported variance", ratios, digits=2)


def benchmark_shifted(options):
    images = load_test_images(options.data / "mnist", 30).reshape(-1, 28, 28)
    for prior, row_count in product(("mnist-grbm", "mnist-best"), (78, 118)):
        counts = []
        for axis in (1, 2):
            x = np.roll(images, 4, axis).reshape(len(images), -1)
            result = ampkit.recover(*simulate_measurements(x, row_count), prior)
            counts.append(np.sum(result.converged & (compute_signal_mse(result, x) > WRONG_DIGIT_MSE)))
        label = f"`{prior}`, M = {row_count}, 30 digits shifted 4 pixels down, right"
        yield make_row(f"{label}: converged with an MSE over {WRONG_DIGIT_MSE}", counts)


if __name__ == "__main__":
    sections = benchmark_sweep, benchmark_channels, benchmark_gaps, benchmark_few_measurements
    run_sections(__doc__, *sections, benchmark_signals, benchmark_shifted)
