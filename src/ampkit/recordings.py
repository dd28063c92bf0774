"""`repair_recording`: the missing or saturated samples of a long recording, in overlapping windows."""

from typing import Any, NamedTuple

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import TINY_DOUBLE, as_real
from ampkit.backend.devices import to_numpy
from ampkit.backend.progress import show_progress
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array, NamedArrays
from ampkit.channels import Channel
from ampkit.inference.batches import build_result
from ampkit.inference.outcome import STATUS_CODES
from ampkit.operators import Mask
from ampkit.priors import GaussianProcess
from ampkit.recovery import recover
from ampkit.result import Result, Status
from ampkit.solvers.process import ProcessSolver

_MIN_SAMPLE_COUNT = 8  # Fewer in a window say nothing about its spectrum.


class _Window(NamedTuple):
    """The posterior of a window's damaged samples."""

    indices: Array  # In the track.
    weights: Array
    mean: Array
    std: Array
    status: Status
    diagnostics: tuple[float, float, float]  # The iterations, the misfit and the noise variance.


def repair_recording(
    y: Any,
    is_known: Any = None,
    *,
    channel: Channel | None = None,
    noise_var: float | None = None,
    window: int = 2048,
    overlap: float = 0.5,
    progress: bool | None = None,
    seed: int = 0,
) -> Result:
    """Fill the gaps of a recording and restore its clipped peaks. Intact samples are returned unchanged.

    Each window that holds a damaged sample is recovered as a `priors.GaussianProcess` with a spectrum of its own, and
    the windows are cross-faded.

    Args:
        y: `(samples,)` or `(tracks, samples)` values at a constant rate. NaN marks a missing sample.
        is_known: A boolean array shaped like `y` or like one track, in which False marks a missing sample.
        channel: How the samples were observed, such as `channels.Clipping`. Its saturated samples are damaged. With a
            channel that does not saturate, such as `channels.Outliers`, every sample is.
        noise_var: The variance of Gaussian noise on the samples. None learns it in each window.
        window: Samples in a window. The spectrum should be steady over it, and it should be several times a gap.
        overlap: The share of a window that the next one repeats, from 0 to 0.9. More is smoother and slower.
        progress: Whether to show a progress bar. By default, only on a terminal.
        seed: Seeds any random probes.

    Returns:
        A `Result` whose `mean` and `variance` are shaped like `y`. The variance of an intact sample is `noise_var`, or
        zero. A track has the worst status and misfit of its windows, and is "undetermined" if a gap is too long for
        them. `learned["repaired_count"]` is its number of damaged samples.

    Raises:
        ValueError: If an argument has a wrong shape or value, or a track has fewer than 8 known samples.
        TypeError: If an argument has a wrong type.
    """
    tracks, is_known = _check_recording(y, is_known)
    window = min(checks.check_integer("window", window, 2 * _MIN_SAMPLE_COUNT), tracks.shape[1])
    hop = max(round(window * (1 - checks.check_number("overlap", overlap, 0, 0.9))), 1)
    noise_var = None if noise_var is None else checks.check_number("noise_var", noise_var, 0)
    is_damaged = ~is_known
    is_damaged[is_known] = _find_distorted_samples(tracks[is_known], channel)
    last_start = tracks.shape[1] - window
    spans = [slice(start, start + window) for start in (*range(0, last_start, hop), last_start)]
    options = {"channel": channel, "noise_var": noise_var, "seed": checks.check_integer("seed", seed, 0)}

    parts = []
    with show_progress("Repairing", len(tracks) * len(spans), progress) as advance:
        for track in map(_Track, tracks, is_known, is_damaged, strict=True):

            def recover_window(span: slice, track: _Track = track) -> _Window | None:
                result = track.recover_window(span, options)
                advance(1)
                return result

            windows = [result for result in parallel_map(recover_window, spans) if result is not None]
            parts.append(track.merge_windows(windows, noise_var or 0.0))
    arrays = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    return build_result(arrays, np.ndim(y) == 1)


class _Track(NamedTuple):
    values: Array
    is_known: Array
    is_damaged: Array

    def recover_window(self, span: slice, options: dict[str, Any]) -> _Window | None:
        """Return None if the window has nothing to repair, or too little to repair it from."""
        is_known = self.is_known[span]
        damaged = np.flatnonzero(self.is_damaged[span])
        if not len(damaged) or is_known.sum() < _MIN_SAMPLE_COUNT:
            return None
        result = recover(self.values[span][is_known], Mask(len(is_known), is_known), GaussianProcess(), **options)
        taper = np.sin(np.pi * (damaged + 0.5) / len(is_known)) ** 2
        diagnostics = result.iterations, result.misfit, result.noise_var
        std = np.sqrt(result.variance[damaged], dtype=float)
        weights = taper / (std + TINY_DOUBLE)  # A window that straddles a change of spectrum counts for less.
        return _Window(span.start + damaged, weights, result.mean[damaged], std, result.status, diagnostics)

    def merge_windows(self, windows: list[_Window], noise_var: float) -> NamedArrays:
        """Cross-fade `windows`. Their errors are taken as fully correlated, since they share their samples."""
        weights = np.zeros(len(self.values))
        weighted_means = np.zeros(len(self.values), np.result_type(self.values, float))
        weighted_stds = np.zeros(len(self.values))
        for window in windows:
            weights[window.indices] += window.weights
            weighted_means[window.indices] += window.weights * window.mean
            weighted_stds[window.indices] += window.weights * window.std
        mean = np.where(self.is_damaged, weighted_means / (weights + TINY_DOUBLE), self.values)
        variance = np.where(self.is_damaged, (weighted_stds / (weights + TINY_DOUBLE)) ** 2, noise_var)

        statuses = [Status.CONVERGED, *(window.status for window in windows)]
        if (is_unreached := self.is_damaged & (weights == 0)).any():
            known = self.values[self.is_known]
            mean[is_unreached] = np.where(self.is_known, self.values, known.mean())[is_unreached]
            variance[is_unreached] = known.var()
            statuses.append(Status.UNDETERMINED)
        iterations, misfits, noise_vars = np.transpose(
            [window.diagnostics for window in windows] or [(0, 1, noise_var)]
        )
        return {
            "mean": mean.astype(self.values.dtype),
            "variance": variance.astype(self.values.real.dtype),
            "status": np.array(max(statuses, key=STATUS_CODES.__getitem__).value),
            "iterations": np.array(int(iterations.max())),
            "solver": np.array(ProcessSolver.name),
            "misfit": misfits.max(),
            "noise_var": np.median(noise_vars),
            "learned.repaired_count": self.is_damaged.sum(),
        }


def _check_recording(y: Any, is_known: Any) -> tuple[Array, Array]:
    """Return `(tracks, samples)` values with zeros for the missing ones, and a mask of the others."""
    values = np.ma.asarray(to_numpy(y))
    if values.dtype.kind not in "biufc":
        raise TypeError(f"y must contain numbers, got dtype {values.dtype}")
    if values.ndim not in (1, 2) or values.shape[0] > values.shape[-1]:
        raise ValueError(f"y must have shape (samples,) or (tracks, samples), with tracks first, got {values.shape}")
    is_present = ~(np.ma.getmaskarray(values) | np.isnan(values.data))
    if is_known is not None:
        is_known = np.asarray(to_numpy(is_known))
        if is_known.dtype != bool:
            raise TypeError(f"is_known must be a boolean array, got dtype {is_known.dtype}")
        if is_known.shape not in (values.shape, values.shape[-1:]):
            raise ValueError(f"is_known must have shape {values.shape} or {values.shape[-1:]}, got {is_known.shape}")
        is_present &= is_known
    tracks = np.atleast_2d(checks.check_array("y", np.where(is_present, values.data, 0)))
    is_present = np.atleast_2d(is_present)
    if (count := is_present.sum(1).min()) < _MIN_SAMPLE_COUNT:
        raise ValueError(f"each track of y must have at least {_MIN_SAMPLE_COUNT} known samples, got {count}")
    return tracks, is_present


def _find_distorted_samples(samples: Array, channel: Channel | None) -> Array:
    """Return whether `channel` has changed each of the flat `samples` by more than their resolution."""
    if channel is None:
        return np.zeros(len(samples), bool)
    if not isinstance(channel, Channel):
        raise TypeError(f"channel must be an instance of one of ampkit.channels, got {channel!r}")
    parts = as_real(samples)[None].astype(float)
    channel.check(parts)
    if (bounds := channel.compute_saturation_bounds(parts)) is None:
        return np.ones(len(samples), bool)
    return np.asarray(np.isfinite(bounds).any(0).reshape(len(samples), -1).any(1))
