"""The level of a finished run's variance.

The network learns its variance on small crops and in its first few passes. A last stage of training runs whole
recoveries of larger images, and regresses the log of their MSE over their variance on the features below.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.fft

from ampkit.backend.types import Array

FEATURE_COUNT = 18
HIDDEN_COUNT = 12
_MAX_LOG_FACTOR = 2.0
_RING_COUNT = 48  # For each cycle per pixel.
_BAND_EDGES = 0.03, 0.1, 0.25, 1.0


class RunSummary(NamedTuple):
    """Host arrays of `(channels, depth, height, width)`, and mean squares in their units."""

    mean: Array
    probe: Array
    observed_probe: Array
    variance_history: list[float]  # The mean variance after each pass.
    correction_power: float  # Of the last linear step.
    noise_var: float
    log_gain: float
    rate: float
    is_complex: bool
    is_weighted: bool


def compute_features(run: RunSummary) -> Array:
    """Return `(FEATURE_COUNT,)` numbers of about unit size, which do not depend on the signal's scale or size."""
    history = np.array(run.variance_history) + 1e-30
    variance = history[-1]
    # The finest detail that a run recovers says how much finer detail it has missed.
    fine = run.mean
    coarse = (fine[..., :-1:2, :-1:2] + fine[..., 1::2, 1::2] + fine[..., 1::2, :-1:2] + fine[..., :-1:2, 1::2]) / 4
    powers = [_compute_curvature_power(fine), _compute_curvature_power(coarse), fine.var((1, 2, 3)).mean()]
    powers += [run.correction_power, run.noise_var, *history[np.minimum([1, 3, 5], len(history) - 1)]]
    powers += _estimate_missing_powers(run)
    probe_power = np.mean(run.observed_probe**2) + 1e-9
    features = [
        *(np.log(np.clip(power / variance, 1e-3, 1e4)) / 3 for power in powers),
        run.log_gain / 4,
        np.log(probe_power) / 2,
        probe_power / max(np.mean(run.probe * run.observed_probe), probe_power),
        np.log(np.clip(np.mean((run.observed_probe**2) ** 2) / probe_power**2, 1, 20)),
        np.log(np.clip(run.rate, 0.02, 8)) / 2,
        run.is_complex,
        run.is_weighted,
    ]
    return np.array(features, float)


def predict_variance_factor(weights: dict[str, Array], features: Array) -> float:
    hidden = np.tanh(weights["hidden.matrix"] @ features + weights["hidden.bias"])
    log_factor = weights["output.matrix"] @ hidden + weights["output.bias"]
    return float(np.exp(np.clip(log_factor[0], -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)))


def _estimate_missing_powers(run: RunSummary) -> list[float]:
    """The estimate's power in three bands, at the frequencies that the operator misses, if it were isotropic."""
    depth, height, width = run.mean.shape[1:]
    step = 1 + depth // 8
    window = np.outer(np.hanning(height + 2)[1:-1], np.hanning(width + 2)[1:-1]).astype(np.float32)
    images = run.mean[:, ::step]
    spectra = []
    for planes in ((images - images.mean((2, 3), keepdims=True)) * window, (run.probe - run.observed_probe)[:, ::step]):
        spectra.append((abs(scipy.fft.rfft2(planes, norm="ortho")) ** 2).mean((0, 1)).ravel())
    radius = np.hypot(*np.ix_(np.fft.fftfreq(height), np.fft.rfftfreq(width))).ravel()
    rings = (radius * _RING_COUNT).astype(int)
    ring_powers = np.bincount(rings, spectra[0]) / np.maximum(np.bincount(rings), 1)
    missing = ring_powers[rings] * spectra[1] / (radius.size * np.mean(window**2))
    return [float(missing[(low <= radius) & (radius < high)].sum()) for low, high in pairwise(_BAND_EDGES)]


def _compute_curvature_power(planes: Array) -> float:
    curvatures = (np.diff(planes, 2, axis) for axis in (-2, -1))
    return sum(float(np.mean(values**2)) for values in curvatures if values.size)
