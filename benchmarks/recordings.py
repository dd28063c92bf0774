"""Gaps and clipping in real recordings"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import make_row, run_sections
from scipy import linalg

import ampkit
from ampkit import channels, operators

FRAME_LENGTH = 2048
FRAME_START = 8000
SEEDS = range(3)


class Case(NamedTuple):
    truth: np.ndarray
    is_scored: np.ndarray
    run_ampkit: Callable[[], ampkit.Result]
    run_peer: Callable[[], np.ndarray]


def interpolate_autoregressive(observed, is_known, order=256):
    """Alternate an autoregressive fit with least-squares interpolation (Janssen, Veldhuis and Vries, 1986)."""
    estimate = observed.copy()
    size = len(observed)
    missing = np.flatnonzero(~is_known)
    lags = abs(missing[:, None] - np.arange(size))
    for _ in range(10):
        periodogram = abs(np.fft.rfft(estimate * np.hanning(size + 2)[1:-1], 2 * size)) ** 2
        correlation = np.fft.irfft(periodogram)[: order + 1]
        correlation[0] *= 1 + 1e-9
        taps = np.r_[1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:])]
        rows = np.r_[np.correlate(taps, taps, "full")[order:], np.zeros(size)][lags]
        estimate[missing] = -np.linalg.solve(rows[:, missing], rows[:, is_known] @ observed[is_known])
    return estimate


def threshold_iteratively(y, indices, size, iteration_count=200):
    """Iterative soft thresholding on a spectrum of twice the length."""
    spectrum, residual = np.zeros((2, len(y), 2 * size), complex)
    for iteration in range(1, iteration_count + 1):
        residual[:, indices] = y - np.fft.ifft(spectrum)[:, indices]
        update = spectrum + np.fft.fft(residual)
        if iteration == 1:
            peak = abs(update).max(1, keepdims=True)
        threshold = peak * 0.01 ** (iteration / iteration_count)
        spectrum = update * (1 - threshold / abs(update).clip(1e-30)).clip(0)
    return np.fft.ifft(spectrum)[:, :size]


def interpolate_traces(traces, indices, trace_count):
    return np.transpose([np.interp(np.arange(trace_count), indices, column) for column in traces.T])


def score_cases(label, peer_name, cases):
    """Yield the means over `cases` of the SNR of the scored samples, the processor time and the calibration."""
    figures = []
    for case in cases:
        times = [time.process_time()]
        result = case.run_ampkit()
        times.append(time.process_time())
        peer_estimate = case.run_peer()
        times.append(time.process_time())
        errors = [np.mean(abs(x - case.truth)[case.is_scored] ** 2) for x in (result.mean, peer_estimate)]
        snrs = 10 * np.log10(np.mean(abs(case.truth[case.is_scored]) ** 2) / errors)
        ratio = errors[0] / result.variance[case.is_scored].mean()
        figures.append([*snrs, *np.diff(times), ratio, np.mean(result.converged)])
    snr, peer_snr, seconds, peer_seconds, ratio, converged_share = np.mean(figures, 0)
    yield make_row(f"{label}: SNR of the lost samples", snr, {peer_name: peer_snr}, unit=" dB")
    yield make_row(f"{label}: time", seconds, {peer_name: peer_seconds}, unit=" s", digits=2)
    yield make_row(f"{label}: MSE over variance, and the share that converged", [ratio, converged_share], digits=2)


def benchmark_seismic(options):
    truth = np.load(options.data / "signals" / "mobil.npy")[:, 300:812].astype(float)
    cases = []
    for seed in SEEDS:
        kept = np.sort(np.r_[0, 59, np.random.default_rng(seed).choice(np.arange(1, 59), 28, replace=False)])
        is_known = np.isin(np.arange(60), kept)[:, None].repeat(512, 1)
        run_ampkit = partial(ampkit.recover, truth[is_known], operators.Mask(truth.shape, is_known))
        cases.append(Case(truth, ~is_known, run_ampkit, partial(interpolate_traces, truth[kept], kept, 60)))
    yield from score_cases("seismic gather, half of 60 traces", "linear interpolation", cases)


def benchmark_nmr(options):
    truth = np.load(options.data / "signals" / "cyclosporin_hsqc.npy").astype(complex)
    weights = np.exp(-np.arange(1, 128) / 80)
    cases = []
    for seed in SEEDS:
        later = np.random.default_rng(seed).choice(np.arange(1, 128), 31, False, weights / weights.sum())
        indices = np.r_[0, np.sort(later)]
        is_missing = np.broadcast_to(~np.isin(np.arange(128), indices), truth.shape)
        run_ampkit = partial(ampkit.recover, truth[:, indices], operators.Mask(128, indices))
        run_peer = partial(threshold_iteratively, truth[:, indices], indices, 128)
        cases.append(Case(truth, is_missing, run_ampkit, run_peer))
    yield from score_cases("HSQC, a quarter of 128 increments", "iterative thresholding", cases)


def load_frames(options):
    recordings = np.load(options.data / "signals" / "audio.npz").values()
    frames = [recording[FRAME_START : FRAME_START + FRAME_LENGTH].astype(float) for recording in recordings]
    return [frame / abs(frame).max() for frame in frames]


def benchmark_gap(options):
    is_known = abs(np.arange(FRAME_LENGTH) - 1023.5) > 110
    cases = []
    for truth in load_frames(options):
        run_ampkit = partial(ampkit.recover, truth[is_known], operators.Mask(FRAME_LENGTH, is_known))
        run_peer = partial(interpolate_autoregressive, truth * is_known, is_known)
        cases.append(Case(truth, ~is_known, run_ampkit, run_peer))
    yield from score_cases("three instruments, a gap of 5 ms", "autoregression", cases)


def benchmark_clipping(options):
    is_central = abs(np.arange(FRAME_LENGTH) - 1024) <= 512
    cases = []
    for truth in load_frames(options):
        level = np.quantile(abs(truth), 0.7)
        channel = channels.Quantizer(12, -level, level)
        is_known = abs(truth) < level
        run_ampkit = partial(ampkit.recover, channel.sample(truth), operators.Mask(FRAME_LENGTH), channel=channel)
        run_peer = partial(interpolate_autoregressive, truth.clip(-level, level), is_known)
        cases.append(Case(truth, is_central & ~is_known, run_ampkit, run_peer))
    yield from score_cases("three instruments, 30% clipped", "autoregression", cases)


if __name__ == "__main__":
    run_sections(__doc__, benchmark_seismic, benchmark_nmr, benchmark_gap, benchmark_clipping)
