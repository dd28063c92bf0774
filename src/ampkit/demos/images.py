"""Demos on one image: the experiment of Bayati et al. (2012), and simulated MRI and CT scans."""

import gzip
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from scipy import fft

import ampkit
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.backend.types import Array
from ampkit.demos.support import Demo, compare_results, import_demo_module, time_recovery
from ampkit.io.orientation import read_signals
from ampkit.plots.estimates import compute_zero_filled
from ampkit.result import Iterate, Result

_SHOWN_ITERATION_COUNT = 3
_COIL_COUNT = 8
_CALIBRATION_WIDTH = 24
_MRI_NOISE_STD = 0.01
_CT_SIZE = 200
_PHOTON_COUNT = 50_000
_ATTENUATION_PER_PIXEL = 0.04


def run_photo_demo(path: str | None = None, rate: float = 0.17, seed: int = 0) -> Demo:
    """Recover the image in `path`, by default the cameraman, from `rate` Fourier coefficients per pixel.

    Raises:
        ValueError: If `path` is not one image.
    """
    if path is None:
        truth = import_demo_module("skimage.data").camera() / 255
        channel_axis = None
    else:
        batch = read_signals(path)
        if not batch.single or len(batch.rows.shape) < 3:
            raise ValueError(f"{path}: expected one image, got an array of shape {batch.rows.shape}")
        truth = batch.rows[0].astype(float)
        channel_axis = batch.channel_axis
    A = ampkit.operators.ModulatedFourier.random(truth.shape, rate, seed, channel_axis=channel_axis)
    y = A.forward(truth)
    baselines = {"matched filter": A.adjoint(y) / rate}

    def record_iterate(iterate: Iterate) -> None:
        if iterate.iteration <= _SHOWN_ITERATION_COUNT:
            baselines[f"iteration {iterate.iteration}"] = iterate.mean[0]

    non_local_means = ampkit.denoisers.NonLocalMeans()
    results = {
        "non-local means": time_recovery(partial(ampkit.recover, y, A, non_local_means, callback=record_iterate)),
        "photo-best": time_recovery(partial(ampkit.recover, y, A, ampkit.load_prior("photo-best"))),
    }
    return _compare({"shape": truth.shape, "fourier_coefficients": len(y)}, truth, baselines, results)


def run_mri_demo(rate: float = 0.25, seed: int = 0) -> Demo:
    """Reconstruct Matplotlib's sample MRI slice from the fraction `rate` of the k-space lines of 8 simulated coils."""
    compressed = Path(get_sample_data("s1045.ima.gz", asfileobj=False)).read_bytes()
    truth = np.frombuffer(gzip.decompress(compressed), ">u2").reshape(256, 256).astype(float)
    truth, size, rng = truth / truth.max(), len(truth), np.random.default_rng(seed)
    axis = np.linspace(-1, 1, size)
    positions = axis + 1j * axis[:, None]
    coil_positions = 1.6 * np.exp(2j * np.pi * np.arange(_COIL_COUNT) / _COIL_COUNT)
    maps = 1 / (positions - coil_positions[:, None, None])  # The magnetic field of a straight wire.
    maps /= np.linalg.norm(maps, axis=0)
    kspace = fft.fftshift(fft.fft2(fft.ifftshift(maps * truth, (1, 2)), norm="ortho"), (1, 2))
    kspace += _MRI_NOISE_STD * draw_gaussian_noise(rng, kspace.shape, complex)
    distance = np.abs(np.arange(size) - size // 2 + 0.5)
    priority = np.where(distance < _CALIBRATION_WIDTH / 2, 0, rng.random(size) * (distance + 10))
    line_count = max(_CALIBRATION_WIDTH, round(rate * size))
    kspace[..., np.argsort(priority)[line_count:]] = 0
    results = {"photo-best": time_recovery(partial(ampkit.imaging.reconstruct_mri, kspace))}
    report = {"shape": truth.shape, "coils": _COIL_COUNT, "k-space_lines": line_count}
    return _compare(report, truth, {"zero-filled": compute_zero_filled(kspace)}, results)


def run_ct_demo(rate: float = 0.15, seed: int = 0) -> Demo:
    """Reconstruct the Shepp-Logan phantom from noisy views, with `rate` line integrals per pixel."""
    transform = import_demo_module("skimage.transform")
    truth = transform.resize(import_demo_module("skimage.data").shepp_logan_phantom(), (_CT_SIZE, _CT_SIZE))
    degrees = np.linspace(0, 180, max(2, round(rate * _CT_SIZE)), endpoint=False)
    transmission = np.exp(-_ATTENUATION_PER_PIXEL * transform.radon(truth, degrees).T)
    counts = np.random.default_rng(seed).poisson(_PHOTON_COUNT * transmission)
    sinogram = -np.log(counts / _PHOTON_COUNT) / _ATTENUATION_PER_PIXEL
    reconstruct = partial(ampkit.imaging.reconstruct_ct, sinogram, np.radians(degrees), center=_CT_SIZE // 2)
    baselines = {"filtered back-projection": transform.iradon(sinogram.T, degrees)}
    report = {"shape": truth.shape, "views": len(degrees)}
    return _compare(report, truth, baselines, {"photo-best": time_recovery(reconstruct)})


def _compare(
    report: dict[str, object], truth: Array, baselines: dict[str, Array], results: dict[str, tuple[Result, float]]
) -> Demo:
    comparison, panels = compare_results(truth, baselines, results)
    last_result, _ = list(results.values())[-1]
    return report | comparison, ampkit.plots.draw_reconstruction(panels, last_result.variance, (0, 1))
