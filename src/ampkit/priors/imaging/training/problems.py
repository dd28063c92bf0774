"""Random training problems: an image, an operator whose AᴴA has a mean eigenvalue of 1, and a noise level."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import scipy.fft
from numpy.random import Generator

from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.imaging.training.images import CAMERA, MICROSCOPE, SCANNER, ImageSource, Subjects
from ampkit.priors.imaging.training.noise import draw_photon_noise
from ampkit.priors.imaging.training.sensors import (
    build_basis,
    compute_transfer,
    draw_blur_kernel,
    draw_diffuser_kernel,
    draw_kspace_density,
    draw_microscope_kernel,
    draw_mixing_operator,
    draw_pixel_weights,
    draw_radial_density,
    symmetrize_spectrum,
)
from ampkit.priors.imaging.training.synthetic import draw_log_uniform, get_coordinates

# Operators that are diagonal in a separable unitary basis, with the share of each.
_DIAGONAL_SHARES = {
    "identity": 0.04,
    "mask": 0.14,
    "blur": 0.36,
    "kspace": 0.15,
    "ordered": 0.09,
    "mixing": 0.03,
    "block": 0.19,
}
_CONVOLUTION_SHARES = {"downsample": 0.15, "border": 0.15, "lensless": 0.02, "photon": 0.33, "ct": 0.35}
KINDS = (*_DIAGONAL_SHARES, *_CONVOLUTION_SHARES, "sense")
_KNOWN_NOISE_SHARE = 0.3
_COIL_COUNT = 8
_NOISELESS_STD = 1e-4


class BatchLayout(NamedTuple):
    """The side of the images, a power of two, and the number of problems in each group of a batch."""

    size: int
    diagonal_count: int
    grey_convolution_count: int
    colour_convolution_count: int
    sense_count: int

    @property
    def padded_size(self) -> int:
        return self.size * 3 // 2

    @property
    def max_plane_count(self) -> int:
        """The most planes in use in one batch. Diagonal problems are grey once they have had their share."""
        extra_count = self.diagonal_count // 3 + 2 + 2 * self.colour_convolution_count + self.sense_count
        return sum(self[1:]) + extra_count


def draw_batch(rng: Generator, source: ImageSource, layouts: Sequence[BatchLayout]) -> NamedArrays:
    """Return the fields of problems in one of `layouts`, each stacked over the problems that have it."""
    layout = layouts[int(rng.integers(len(layouts)))]
    problems: list[NamedArrays] = []
    for index in range(layout.diagonal_count):
        extra_count = sum(problem["plane_count"].item() for problem in problems) - index
        problems.append(_draw_diagonal_problem(rng, source, layout.size, extra_count > layout.diagonal_count // 3))
    plane_counts = [1] * layout.grey_convolution_count + [3] * layout.colour_convolution_count
    problems += [_draw_convolution_problem(rng, source, layout, plane_count) for plane_count in plane_counts]
    problems += [_draw_sense_problem(rng, source, layout.size) for _ in range(layout.sense_count)]
    names = dict.fromkeys(name for problem in problems for name in problem)
    return {name: np.stack([problem[name] for problem in problems if name in problem]) for name in names}


def _describe_problem(rng: Generator, signal: Array, plane_count: int, noise_std: float, kind: str) -> NamedArrays:
    scalars = {
        "plane_count": plane_count,
        "true_noise_std": noise_std,
        "known_noise_std": noise_std if rng.random() < _KNOWN_NOISE_SHARE else -1,
        "kind": KINDS.index(kind),
    }
    problem = {name: np.full((1, 1, 1), value, np.float32) for name, value in scalars.items()}
    return problem | {"signal": signal, "probe": 1 - 2 * rng.integers(2, size=signal.shape, dtype=np.int8)}


def _draw_signal(rng: Generator, source: ImageSource, size: int, plane_count: int, subjects: Subjects) -> Array:
    """A few real images are negative, or have a baseline."""
    planes = source.draw_planes(rng, size, plane_count, subjects)
    if source.scans and plane_count != 2 and rng.random() < 0.08:
        planes[:plane_count] = rng.choice([-1, 1]) * (planes[:plane_count] + rng.uniform(-1, 1.5))
    return planes


def _draw_noise_std(rng: Generator, low: float, high: float, noiseless_share: float) -> float:
    return _NOISELESS_STD if rng.random() < noiseless_share else draw_log_uniform(rng, low, high)


def _draw_diagonal_problem(rng: Generator, source: ImageSource, size: int, is_grey: bool) -> NamedArrays:
    kind = str(rng.choice(list(_DIAGONAL_SHARES), p=list(_DIAGONAL_SHARES.values())))
    shares = [0.8, 0.2, 0] if kind == "kspace" else [0.87, 0.01, 0.12]
    plane_count = 1 if is_grey else int(rng.choice([1, 2, 3], p=shares))
    basis, signs = build_basis("identity", size), np.ones((size, size))
    noise_std = _draw_noise_std(rng, 0.003, 0.15, 0.45)
    subjects = CAMERA
    if kind == "identity":
        eigenvalues, noise_std = np.ones((size, size)), _draw_noise_std(rng, 0.01, 0.35, 0.02)
    elif kind == "mask":
        eigenvalues = draw_pixel_weights(rng, size, plane_count)
    elif kind == "blur":
        kernel = draw_blur_kernel(rng, 4) if rng.random() < 0.92 else draw_diffuser_kernel(rng, size * 4 // 5)
        if rng.random() < 0.2:
            kernel = draw_microscope_kernel(rng)
            subjects = MICROSCOPE
        basis, eigenvalues = build_basis("fourier", size), abs(compute_transfer(kernel, size)) ** 2 + 1e-14
        if rng.random() < 0.3:  # A band limit stands in for downsampling, which has no exact solve here.
            stride, frequency = rng.choice([2, 2, 3, 4]), abs(scipy.fft.fftfreq(size))
            eigenvalues = abs(compute_transfer(draw_blur_kernel(rng, 0.9 * stride), size)) ** 2 + 1e-14
            eigenvalues *= np.maximum.outer(frequency, frequency) < 0.5 / stride
        noise_std = min(_draw_noise_std(rng, 0.0015, 0.06, 0.04) / eigenvalues.mean() ** 0.5, 0.6)
    elif kind == "kspace":
        basis, eigenvalues = build_basis("fourier", size), draw_kspace_density(rng, size, 0.3)
        eigenvalues = eigenvalues if plane_count == 2 else symmetrize_spectrum(eigenvalues)
    elif kind == "ordered":  # A single-pixel camera that takes its coarsest patterns first.
        basis, index = build_basis("hadamard" if rng.random() < 0.75 else "dct", size), np.arange(size) + 1.0
        orders = [np.add.outer(index, index), np.multiply.outer(index, index) ** 0.5, np.maximum.outer(index, index)]
        order = orders[rng.integers(3)] * rng.random((size, size)) ** rng.choice([0, 0, 0.5, 1])
        eigenvalues = 1.0 * (order <= np.quantile(order, draw_log_uniform(rng, 0.03, 0.5)))
    else:
        side = size if kind == "mixing" else int(rng.integers(16, 41))
        basis, signs, eigenvalues = draw_mixing_operator(rng, size, side)
    eigenvalues = np.broadcast_to(eigenvalues / eigenvalues.mean(), (3, size, size))
    signal = _draw_signal(rng, source, size, plane_count, SCANNER if kind == "kspace" else subjects)
    return _describe_problem(rng, signal, plane_count, noise_std, kind) | {
        "diagonal_noise": rng.standard_normal(signal.shape, np.float32),
        "basis": basis[None].astype(np.complex64),
        "signs": signs[None].astype(np.int8),
        "singular_values": np.sqrt(eigenvalues, dtype=np.float32),
    }


def _draw_convolution_problem(
    rng: Generator, source: ImageSource, layout: BatchLayout, plane_count: int
) -> NamedArrays:
    """Zero padding, a convolution and weights: downsampling, borders, a lensless camera, photon noise or tomography."""
    size = layout.size
    shares = list(_CONVOLUTION_SHARES.values()) if plane_count == 1 else [0.3, 0.6, 0.1, 0, 0]
    kind = str(rng.choice(list(_CONVOLUTION_SHARES), p=shares))
    noise = rng.standard_normal((3, layout.padded_size, layout.padded_size), np.float32)
    noise_std = _draw_noise_std(rng, 0.005, 0.15 if kind == "ct" else 0.4, 0.1)
    if kind == "ct":
        signal = _draw_signal(rng, source, size, 1, SCANNER)
        transfer = draw_radial_density(rng, size, layout.padded_size, 1.6) ** 0.5
        window = np.ones(transfer.shape, np.float32)
    else:
        transfer, window = _draw_camera(rng, layout, kind)
        if kind == "photon":
            scene = source.draw_planes(rng, size, 1, MICROSCOPE)
            signal, noise[0], window = _add_photon_noise(rng, scene, transfer, window)
        else:
            signal = _draw_signal(rng, source, size, plane_count, CAMERA)
    mean_eigenvalue = (abs(transfer) ** 2).mean() * (1 if kind == "ct" else (window**2).sum() / size**2)
    transfer = transfer / mean_eigenvalue**0.5
    problem = _describe_problem(
        rng, signal, plane_count, mean_eigenvalue**-0.5 if kind == "photon" else noise_std, kind
    )
    # The nearest circulant preconditions the problems whose weights are seldom zero.
    spectrum = np.ones((size, size))
    if kind in ("ct", "photon"):
        spectrum = _compute_circulant_spectrum(abs(transfer) ** 2, size) * np.mean(window[window > 0] ** 2)
    if plane_count == 3:
        problem["colour_marker"] = np.ones(1, bool)
    return problem | {
        "transfer": transfer[:, : layout.padded_size // 2 + 1].astype(np.complex64),
        "window": window.astype(np.float32),
        "spectrum": spectrum[:, : size // 2 + 1].astype(np.float32),
        "convolution_noise": noise,
    }


def _draw_camera(rng: Generator, layout: BatchLayout, kind: str) -> tuple[Array, Array]:
    """Return the transfer function, and the window of the pixels that are measured."""
    size = layout.size
    stride = int(rng.choice([2, 2, 2, 3, 4])) if kind == "downsample" else 1
    if kind == "lensless":
        kernel = draw_diffuser_kernel(rng, int(rng.integers(size // 3, size - 8)))
    elif kind == "photon" and rng.random() < 0.8:
        kernel = draw_microscope_kernel(rng)
    else:
        kernel = draw_blur_kernel(rng, 1.8 if stride == 2 else 3.2)
    # An open boundary: the frame excludes the pixels that the zero padding would reach.
    reach = int(abs(np.argwhere(kernel > 0.01 * kernel.max()) - len(kernel) // 2).max())
    is_open = rng.random() < {"lensless": 0, "photon": 0.3}.get(kind, 0.8)
    margin = is_open * (min(reach, size // 6) + int(rng.integers(3)))
    window = np.zeros((layout.padded_size, layout.padded_size), np.float32)
    window[margin : size - margin : stride, margin : size - margin : stride] = 1
    return compute_transfer(kernel, layout.padded_size), window


def _add_photon_noise(rng: Generator, signal: Array, transfer: Array, window: Array) -> tuple[Array, Array, Array]:
    """Return the signal above the level of zero variance, its unit noise, and the weights that whiten that noise."""
    signal = signal.clip(0)
    blurred = scipy.fft.ifft2(scipy.fft.fft2(signal[0], transfer.shape) * transfer).real.clip(0)
    noise, gain, intercept = draw_photon_noise(rng, blurred, 2)
    variance = (gain * cv2.GaussianBlur(blurred + noise, (0, 0), 2.0)).clip(0) + intercept
    variance = variance + 0.05 * variance[window > 0].mean() + 1e-3 * gain**2
    weights = window / np.sqrt(variance)
    weights /= np.sqrt(np.mean((weights * noise)[window > 0] ** 2) + 1e-3)
    signal[0] += min(intercept / gain, 0.3)
    return signal, weights * noise, weights


def _compute_circulant_spectrum(padded_spectrum: Array, size: int) -> Array:
    """Return the eigenvalues of the circulant that is nearest to a zero-padded convolution (Chan, 1988)."""
    kernel = scipy.fft.ifft2(padded_spectrum).real
    lags = np.arange(1 - size, size)
    taper = 1 - abs(lags) / size
    tapered = kernel[np.ix_(lags, lags)] * np.outer(taper, taper)
    folded = np.pad(tapered, (1, 0)).reshape(2, size, 2, size).sum((0, 2))
    return scipy.fft.fft2(folded).real.clip(0)


def _draw_sense_problem(rng: Generator, source: ImageSource, size: int) -> NamedArrays:
    """Multi-coil MRI: smooth sensitivity maps with a unit root sum of squares, then weighted k-space."""
    signal = source.draw_planes(rng, size, 2, SCANNER)
    coil_count = rng.choice([2, 4, 6, 8, 8, 8])
    angles = rng.uniform(0, 7) + 2 * np.pi * (np.arange(_COIL_COUNT) + rng.normal(0, 0.2, _COIL_COUNT)) / coil_count
    centres = (rng.uniform(1.15, 2.2) * np.exp(1j * angles)).astype(np.complex64)
    rows, columns = get_coordinates(size)
    offsets = (columns + 1j * rows)[None] - centres[:, None, None]
    maps = offsets / (abs(offsets) ** 2 + 0.1) ** np.float32(rng.uniform(0.9, 1.7))
    maps[coil_count:] = 0
    maps *= maps[0].conj() / abs(maps[0]) / np.sqrt((abs(maps) ** 2).sum(0))
    if rng.random() < 0.5:  # Estimated maps are often zero outside the object.
        magnitude = np.hypot(signal[0], signal[1])
        support = cv2.dilate((magnitude > 0.04 * magnitude.max()).astype(np.uint8), np.ones((13, 13), np.uint8))
        if support.mean() > 0.2:
            maps, signal = maps * support, signal * support
    density = draw_kspace_density(rng, size, 0.7)
    mean_eigenvalue = density.mean() * (abs(maps) ** 2).sum(0).mean()
    return _describe_problem(rng, signal, 2, _draw_noise_std(rng, 0.004, 0.15, 0.04), "sense") | {
        "coil_noise": rng.standard_normal((*maps.shape, 2), np.float32),
        "maps": maps.astype(np.complex64),
        "weights": np.sqrt(density / mean_eigenvalue).astype(np.float32)[None],
    }
