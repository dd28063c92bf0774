"""Learned priors"""

import json
from functools import partial

import numpy as np
import photo_peers as peers
import torch
from harness import (
    compute_gaussian_estimate,
    compute_signal_mse,
    load_test_images,
    make_row,
    run_sections,
    simulate_measurements,
    time_call,
)
from scipy import fft
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

import ampkit
from ampkit.operators import ModulatedFourier, random_matrix

COMPRESSIONS = 2, 4, 10


def recover_photograph(signs, indices, y):
    return ampkit.recover(y, ModulatedFourier(signs, indices), "photo-best").mean


def benchmark_mnist(options):
    torch.set_num_threads(options.threads)
    x, clothes = load_test_images(options.data / "mnist"), load_test_images(options.fashion)
    results = [ampkit.recover(*simulate_measurements(x, M), "mnist-best", noise_var=1e-8) for M in (40, 78, 118, 157)]
    errors = np.array([compute_signal_mse(result, x).mean() for result in results])
    yield make_row("`mnist-best`, MSE at M = 40, 78, 118, 157", errors)
    yield make_row("reported variance over MSE", [result.variance.mean() for result in results] / errors)
    network_seconds, rbm_seconds = (
        time_call(partial(ampkit.recover, *simulate_measurements(x, 78), name, noise_var=1e-8), 1)[1]
        for name in ("mnist-best", "mnist-grbm")
    )
    yield make_row("time at M = 78", network_seconds, {"`mnist-grbm`": rbm_seconds}, unit=" s")
    for label, noise_var in (("given", 1e-8), ("not given", None)):
        mismatched, matched = (
            ampkit.recover(*simulate_measurements(images, 118), "mnist-best", noise_var=noise_var)
            for images in (clothes, x)
        )
        statuses = mismatched.status[compute_signal_mse(mismatched, clothes) > 0.02], matched.status
        yield make_row(
            f"flagged at M = 118, noise {label}: Fashion-MNIST items with MSE above 0.02, and digits",
            [100 * np.mean(status == "does not fit") for status in statuses],
            unit="%",
        )


def benchmark_unmixed(options):
    torch.set_num_threads(options.threads)
    x, rng = load_test_images(options.data / "mnist", 200), np.random.default_rng(7)
    pixels = np.eye(784).reshape(784, 28, 28)
    sensors = {
        "a blur of width 2, every third pixel each way": gaussian_filter(pixels, (0, 2, 2))[:, 1::3, 1::3],
        "the lowest 8×8 DCT frequencies": fft.dctn(pixels, axes=(1, 2), norm="ortho")[:, :8, :8],
        "a fifth of the pixels": np.eye(784)[:, rng.choice(784, 157, replace=False)],
        "the top half": pixels[:, :14],
    }
    for label, responses in sensors.items():
        A, cells = responses.reshape(784, -1).T, []
        y = x @ A.T + 1e-4 * rng.standard_normal((len(x), len(A)))
        for name in ("mnist-best", "mnist-grbm"):
            result, seconds = time_call(partial(ampkit.recover, y, A, name), 1, warm_up=False)
            error = compute_signal_mse(result, x).mean()
            ratio, milliseconds = result.variance.mean() / error, 1e3 * seconds / len(x)
            cells.append(f"{error:.2g}, {ratio:.2g}, {result.converged.mean():.0%}, {milliseconds:.0f} ms")
        yield make_row(f"{label}: MSE, variance over it, converged, time", cells[0], {"`mnist-grbm`": cells[1]})


def benchmark_photos(options):
    torch.set_num_threads(options.threads)
    images, recorded = peers.load_photographs(options.data), list(json.loads(peers.BM3D_RECORD.read_text()).values())
    psnrs = [peers.compute_psnr(recover_photograph(*peers.measure_image(image)), image) for image in images.values()]
    yield make_row("`photo-best` on camera", psnrs[0], {"`bm3d` loop": recorded[0]}, unit=" dB", digits=4)
    yield make_row(
        "test images, mean", np.mean(psnrs[1:]), {"`bm3d` loop": np.mean(recorded[1:])}, unit=" dB", digits=4
    )


def benchmark_bm3d(options):
    torch.set_num_threads(options.threads)
    problem = peers.measure_image(peers.load_photographs(options.data)["camera"])
    seconds = time_call(partial(recover_photograph, *problem))[1]
    run_peer = partial(peers.run_peer_loop, peers.denoise_bm3d, *problem, iterations=8)
    yield make_row("time on camera", seconds, {"`bm3d` loop": time_call(run_peer, 1, warm_up=False)[1]}, unit=" s")


def benchmark_fashion(options):
    torch.set_num_threads(options.threads)
    X, x = ampkit.io.read_array(options.fashion / "train-images-idx3-ubyte.gz"), load_test_images(options.fashion)
    prior, seconds = time_call(partial(ampkit.learn_prior, X), 1, warm_up=False)
    result = ampkit.recover(*simulate_measurements(x, 78), prior, noise_var=1e-8)
    yield make_row(f"`learn_prior` on Fashion-MNIST ({type(prior).__name__}): time", seconds / 60, unit=" min")
    yield make_row("its MSE at M = 78", compute_signal_mse(result, x).mean())


def benchmark_small_digits(options):
    torch.set_num_threads(options.threads)
    X, x = np.split(load_digits().data, [1500])
    (prior, seconds), errors = time_call(partial(ampkit.learn_prior, X), 1, warm_up=False), []
    for seed in range(10):
        A = random_matrix(16, 64, seed=seed)
        means = ampkit.recover(x @ A.T, A, prior, noise_var=1e-8).mean, compute_gaussian_estimate(X, x @ A.T, A)
        errors.append([np.mean((mean - x) ** 2) for mean in means])
    error, gaussian_error = np.mean(errors, 0)
    label = f"`learn_prior` on `load_digits` ({type(prior).__name__}, {seconds:.0f} s): MSE at M = 16"
    yield make_row(label, error, {"one Gaussian": gaussian_error})


def benchmark_signals(options):
    """The last 60 of 2,500 ECG windows and of 825 shuffled soil spectra, through noiseless 0/1 masks."""
    torch.set_num_threads(options.threads)
    data_sets = {
        "ECG": np.load(options.data / "signals" / "ecg.npz")["recording"][: 2500 * 256].reshape(2500, 256),
        "soil spectra": np.random.default_rng(0).permutation(np.load(options.data / "signals" / "soil.npz")["signals"]),
    }
    for name, rows in data_sets.items():
        (X, x), figures = np.split(rows.astype(float), [-60]), []
        prior = ampkit.learn_prior(X, time_limit=60)
        for compression in COMPRESSIONS:
            A = 1.0 * (np.random.default_rng(compression).random((x.shape[1] // compression, x.shape[1])) < 0.5)
            result = ampkit.recover(x @ A.T, A, prior)
            errors = [np.mean((mean - x) ** 2) for mean in (result.mean, compute_gaussian_estimate(X, x @ A.T, A))]
            figures.append([*10 * np.log10(x.var(1).mean() / np.array(errors)), errors[0] / result.variance.mean()])
        snrs, gaussian_snrs, ratios = np.transpose(figures)
        yield make_row(
            f"`learn_prior` on {name}: SNR at 2x, 4x, 10x", snrs, {"one Gaussian": gaussian_snrs}, unit=" dB"
        )
        yield make_row("its MSE over the reported variance", ratios, digits=2)


if __name__ == "__main__":
    run_sections(
        __doc__,
        benchmark_mnist,
        benchmark_unmixed,
        benchmark_photos,
        benchmark_bm3d,
        benchmark_fashion,
        benchmark_small_digits,
        benchmark_signals,
    )
