"""Real sensors' noise and volumes, beside BM3D, BM4D and Richardson-Lucy, which are told what ampkit has to learn."""

from functools import partial

import numpy as np
from harness import make_row, run_in_subprocess, run_sections, time_call
from microscopy_problems import CAMERA_BASELINE, CAMERA_GAIN, CAMERA_READ_STD, build_cases, compute_transfer
from scipy import fft, ndimage

from ampkit import imaging

RICHARDSON_LUCY_ITERATION_COUNTS = 3, 5, 8, 12, 20, 35, 60, 100, 170, 300


def run_block_matching(image, noise, thread_count):
    import bm3d
    import bm4d

    np.trapz = np.trapezoid  # noqa: NPY201  bm4d 4.2.5 calls the removed name.
    function, profile = (bm3d.bm3d, bm3d.BM3DProfile()) if image.ndim == 2 else (bm4d.bm4d, bm4d.BM4DProfile())
    profile.num_threads = thread_count
    return function(image, noise, profile)


def run_anscombe_bm3d(image, thread_count):
    """BM3D inside the generalized Anscombe transform, with the closed-form unbiased inverse of Mäkitalo and Foi."""
    residual = ndimage.convolve(image, np.outer([1, -2, 1], [1, -2, 1]) / 6)
    level = ndimage.uniform_filter(image, 7)
    bins = np.array_split(np.argsort(level, axis=None), 30)
    levels, variances = np.transpose([(level.flat[b].mean(), np.mean(residual.flat[b] ** 2)) for b in bins])
    gain, intercept = np.polyfit(levels, variances, 1, w=1 / (variances + 0.1 * variances.mean()))
    stabilized = 2 * np.sqrt((image / gain + 3 / 8 + intercept / gain**2).clip(0))
    root = run_block_matching(stabilized, 1.0, thread_count).clip(1e-3)
    safe = root.clip(1.2)
    counts = root**2 / 4 - 1 / 8 + 1.5**0.5 / 4 / safe - 11 / 8 / safe**2 + 5 / 8 * 1.5**0.5 / safe**3
    return gain * counts.clip(0) - intercept / gain


def run_richardson_lucy(counts, psf, iteration_count):
    """It models the read noise as a background."""
    background = (CAMERA_READ_STD / CAMERA_GAIN) ** 2
    photons = ((counts - CAMERA_BASELINE) / CAMERA_GAIN + background).clip(0).astype(np.float32)
    transfer = compute_transfer(psf, counts.shape).astype(np.complex64)
    estimate = np.full_like(photons, photons.mean() - background)
    for _ in range(iteration_count):
        ratio = photons / (fft.irfftn(fft.rfftn(estimate) * transfer, counts.shape) + background)
        estimate *= fft.irfftn(fft.rfftn(ratio) * transfer.conj(), counts.shape)
    return CAMERA_GAIN * estimate + CAMERA_BASELINE


def list_peer_runs(case, thread_count):
    """Return the peer's name, and a run for each of its settings."""
    image = case.arguments["image"]
    if case.function_name == "deconvolve":
        counts = RICHARDSON_LUCY_ITERATION_COUNTS
        return "Richardson-Lucy", [partial(run_richardson_lucy, image, case.arguments["psf"], n) for n in counts]
    if case.truth_noise_var:
        return "Anscombe and BM3D", [partial(run_anscombe_bm3d, image, thread_count)]
    if image.ndim == 3:
        return "BM4D", [partial(run_block_matching, image, 0.1, thread_count)]
    spectrum = ndimage.gaussian_filter(abs(fft.fft2(image - case.truth)) ** 2, 4, mode="wrap")
    return "BM3D, told the noise spectrum", [partial(run_block_matching, image, spectrum, thread_count)]


def tune_peer(case, runs):
    """Return the best PSNR, and the seconds that this one run took."""
    timed = (time_call(run, 1, warm_up=False) for run in runs)
    return max((case.compute_psnr(estimate), seconds) for estimate, seconds in timed)


def describe_error_bars(cases, results):
    ratios = []
    coverages = []
    for case, result in zip(cases, results, strict=True):
        squared_error = (result.mean - case.truth) ** 2
        variance = result.variance + case.truth_noise_var
        ratios.append(squared_error.mean() / variance.mean())
        coverages.append(np.mean((squared_error < 4 * variance)[case.truth >= np.quantile(case.truth, 0.9)]))
    return (
        f"MSE / variance {min(ratios):.2f} to {max(ratios):.2f}; {min(coverages):.0%} to {max(coverages):.0%} of the "
        f"brightest tenth within 2 sd; {sum(result.converged for result in results)} of {len(results)} converged"
    )


def evaluate_protocols(options, names):
    imaging.deconvolve(np.random.default_rng(0).random((32, 32)), np.ones((3, 3)))  # Loads the kernels.
    for name in names:
        cases = build_cases(options.data, name)
        results, seconds = zip(*(time_call(case.run_ampkit, 1, warm_up=False) for case in cases), strict=True)
        psnr = np.mean([case.compute_psnr(result.mean) for case, result in zip(cases, results, strict=True)])
        peers = [list_peer_runs(case, options.threads) for case in cases]
        peer_psnr, peer_seconds = np.transpose([tune_peer(c, runs) for c, (_, runs) in zip(cases, peers, strict=True)])
        peer_cell = f"{peer_psnr.mean():.2f} dB in {peer_seconds.sum():.3g} s"
        yield make_row(name, f"{psnr:.2f} dB in {sum(seconds):.2g} s", {peers[0][0]: peer_cell})
        yield make_row(f"{name}: error bars", describe_error_bars(cases, results))


def benchmark_denoising(options):
    yield from evaluate_protocols(options, ["confocal", "correlated-noise"])


def benchmark_deconvolution(options):
    yield from evaluate_protocols(options, ["photon-blur-10", "photon-blur-200", "widefield"])


def benchmark_volumes(options):
    yield from evaluate_protocols(options, ["volume-denoise"])


SCALING_SCRIPT = """
import time, numpy as np, ampkit
rng = np.random.default_rng(0)
for shape in ((16, 16, 16), (64, 96, 96), (100, 1024, 1024)):
    waves = sum(np.sin(axis / 7, dtype=np.float32) for axis in np.ogrid[tuple(map(slice, shape))])
    noisy = (waves > 0.5) + 0.1 * rng.standard_normal(shape, np.float32)
    del waves
    start = time.perf_counter()
    ampkit.imaging.denoise(noisy, ndim=3)
    print((time.perf_counter() - start) / noisy.size)
"""


def benchmark_scaling(options):
    _, small, large, memory = run_in_subprocess(SCALING_SCRIPT, options.threads)
    yield make_row("denoising 100 × 1,024²: time", large * 100 * 1024**2, unit=" s")
    yield make_row("denoising 100 × 1,024²: time per voxel over that at 64 × 96²", large / small, digits=2)
    yield make_row("denoising 100 × 1,024²: peak memory", memory, unit=" GB", digits=2)


if __name__ == "__main__":
    run_sections(__doc__, benchmark_denoising, benchmark_deconvolution, benchmark_volumes, benchmark_scaling)
