"""MRI beside BART, whose settings are tuned against the score. It needs the `bart` program."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import make_row, run_sections, time_call
from scipy import fft, ndimage

from ampkit import imaging


def compute_centered_fft(values, transform=fft.fft2):
    return fft.fftshift(transform(fft.ifftshift(values, (-2, -1)), norm="ortho"), (-2, -1))


def build_knee_problem(data):
    """Every fourth line and the 24 central ones. The reference combines the coils by their own smooth phases."""
    kspace = np.load(data / "mri/knee.npy")
    rows = np.arange(kspace.shape[1])
    taper = np.exp(-0.5 * ((rows - 160) / 12) ** 2)
    images = compute_centered_fft(kspace, fft.ifft2)
    smooth = compute_centered_fft(kspace * np.outer(taper, taper), fft.ifft2)
    reference = abs((smooth.conj() * images).sum(0)) / np.linalg.norm(smooth, axis=0)
    envelope = ndimage.gaussian_filter(reference, 4)
    region = ndimage.binary_fill_holes(envelope > 0.12 * envelope.max())

    def compute_psnr(estimate):
        return 10 * np.log10(reference[region].max() ** 2 / np.mean((abs(estimate) - reference)[region] ** 2))

    is_sampled = (rows % 4 == 0) | (abs(rows - 159.5) < 12)
    return kspace * is_sampled[:, None], compute_psnr


def build_series_problem(data):
    """18 frames of a contrast scan at 7.9x, scored on a held-out tenth of the samples outside the centre."""
    with np.load(data / "mri/contrast_series.npz") as file:
        kspace = file["kspace"]
        maps = file["maps"]
    radius = np.hypot(*np.meshgrid(*(np.linspace(-1, 1, length) for length in kspace.shape[2:]), indexing="ij"))
    draws = np.random.default_rng(0).random((len(kspace), 1, *radius.shape))
    is_held_out = (kspace != 0) & (radius > 0.15) & (draws < 0.1)

    def compute_snr(images):
        error = (compute_centered_fft(images[:, None] * maps) - kspace)[is_held_out]
        return 20 * np.log10(np.linalg.norm(kspace[is_held_out]) / np.linalg.norm(error))

    return kspace * ~is_held_out, maps, compute_snr


def run_bart(thread_count, command, *arrays):
    with tempfile.TemporaryDirectory() as directory:
        stems = [Path(directory, str(index)) for index in range(len(arrays) + 1)]
        for stem, array in zip(stems, arrays, strict=False):
            array.astype(np.complex64).ravel("F").tofile(stem.with_suffix(".cfl"))
            stem.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
        environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
        subprocess.run(["bart", *command.split(), *stems], check=True, capture_output=True, env=environment)
        shape = list(map(int, stems[-1].with_suffix(".hdr").read_text().splitlines()[1].split()))
        return np.fromfile(stems[-1].with_suffix(".cfl"), np.complex64).reshape(shape, order="F")


def compare_with_peer(name, reconstruct, compute_score, peer, run_peer, weights):
    def evaluate_peer(weight):
        estimate, seconds = time_call(partial(run_peer, weight), 1, warm_up=False)
        return compute_score(estimate), seconds

    result, seconds = time_call(reconstruct, 1)
    peer_score, peer_seconds = max(map(evaluate_peer, weights))
    cell = f"{compute_score(result.mean):.2f} dB in {seconds:.2g} s, {result.status}"
    yield make_row(name, cell, {peer: f"{peer_score:.2f} dB in {peer_seconds:.2g} s"})
    yield make_row(f"{name}: time over BART's", seconds / peer_seconds, digits=2)


def benchmark_knee(options):
    kspace, compute_psnr = build_knee_problem(options.data)
    bart = partial(run_bart, options.threads)
    data = kspace.transpose(1, 2, 0)[None]

    def run_peer(weight):
        return bart(f"pics -S -l1 -r{weight} -i60", data, bart("ecalib -m1", data)).squeeze()

    reconstruct = partial(imaging.reconstruct_mri, kspace)
    peer = "BART's ESPIRiT and wavelets"
    yield from compare_with_peer("knee", reconstruct, compute_psnr, peer, run_peer, (0.01, 0.02, 0.04))
    (image, _), seconds = time_call(partial(imaging.preview_mri, kspace))
    yield make_row("knee: preview", f"{compute_psnr(image):.2f} dB in {seconds:.2g} s")


def benchmark_series(options):
    kspace, maps, compute_snr = build_series_problem(options.data)
    data = np.expand_dims(kspace.transpose(2, 3, 1, 0), (0, *range(4, 10)))

    def run_peer(weight):
        images = run_bart(options.threads, f"pics -S -R L:7:7:{weight} -i60", data, maps.transpose(1, 2, 0)[None])
        return np.moveaxis(images.squeeze(), -1, 0)

    reconstruct = partial(imaging.reconstruct_mri, kspace, maps=maps, ndim=3)
    weights = 0.002, 0.005, 0.01, 0.02, 0.05
    yield from compare_with_peer("mri-series", reconstruct, compute_snr, "BART, locally low rank", run_peer, weights)


if __name__ == "__main__":
    run_sections(__doc__, benchmark_knee, benchmark_series)
