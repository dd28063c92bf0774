"""Random kernels, sampling densities and masks, of which the training problems' operators are made."""

from functools import cache

import cv2
import numpy as np
import scipy.fft
import scipy.linalg
from numpy.random import Generator

from ampkit.backend.types import Array
from ampkit.priors.imaging.training.synthetic import draw_log_uniform, draw_smooth_field


@cache
def build_basis(name: str, size: int) -> Array:
    if name == "hadamard":
        hadamard = scipy.linalg.hadamard(size) / size**0.5
        return hadamard[np.argsort((np.diff(hadamard, axis=1) != 0).sum(1))]
    if name == "identity":
        return np.eye(size)
    return (scipy.fft.dct if name == "dct" else scipy.fft.fft)(np.eye(size), axis=0, norm="ortho")


def draw_blur_kernel(rng: Generator, max_std: float) -> Array:
    """A 33 × 33 Gaussian, disc, box or motion blur with unit sum."""
    rows, columns = np.mgrid[-16:17, -16:17].astype(np.float32)
    kind, angle, std = rng.random(), rng.uniform(0, np.pi), draw_log_uniform(rng, 0.6, max_std)
    if kind < 0.38:
        along, across = rows * np.cos(angle) + columns * np.sin(angle), columns * np.cos(angle) - rows * np.sin(angle)
        aspect = 1 if rng.random() < 0.5 else rng.uniform(0.3, 1)
        kernel = np.exp(-0.5 * ((along / std) ** 2 + (across / (aspect * std)) ** 2))
    elif kind < 0.5:
        distance = np.hypot(rows, columns) if rng.random() < 0.6 else np.maximum(abs(rows), abs(columns))
        kernel = np.clip(1.5 * std + 0.5 - distance, 0, 1)
    else:
        heading = angle + np.cumsum(rng.standard_normal(200)) * draw_log_uniform(rng, 0.002, 0.4)
        path = np.cumsum(np.exp(1j * heading + 0.08 * np.cumsum(rng.standard_normal(200))))
        path -= path.mean()
        path *= rng.uniform(0.7, 3.5) * max_std / abs(path).max()
        kernel = np.histogram2d(path.real, path.imag, 33, [[-16.5, 16.5]] * 2)[0]
        kernel = cv2.GaussianBlur(kernel, (0, 0), rng.uniform(0.3, 0.8))
    return (kernel / kernel.sum()).astype(np.float32)


def draw_microscope_kernel(rng: Generator) -> Array:
    """A 33 × 33 point spread function in the focal plane, or along the axis, where it is a double cone of light."""
    axial, lateral = np.mgrid[-16:17, -16:17].astype(np.float32)
    width = draw_log_uniform(rng, 0.8, 2.6)
    if rng.random() < 0.55:
        squared = (axial**2 + lateral**2) / width**2
        kernel = np.exp(-squared / 2) + draw_log_uniform(rng, 0.0003, 0.04) / (1 + squared / 4) ** 1.5
    else:
        spread = width**2 * (1 + (axial / (width * rng.uniform(1.2, 3.5))) ** 2)
        kernel = np.exp(-(lateral**2) / (2 * spread)) * spread ** -rng.uniform(0.5, 1.3) * np.cos(axial * np.pi / 34)
        kernel = kernel.T if rng.random() < 0.5 else kernel
    return (kernel / kernel.sum()).astype(np.float32)


def draw_diffuser_kernel(rng: Generator, side: int) -> Array:
    """The wide, sparse point spread function of a lensless camera."""
    kernel: Array = (rng.random((side, side)) < draw_log_uniform(rng, 0.004, 0.1)) * rng.random((side, side))
    kernel = cv2.GaussianBlur(kernel, (0, 0), rng.uniform(0.4, 1.3)) + 1e-6
    return (kernel / kernel.sum()).astype(np.float32)


def compute_transfer(kernel: Array, size: int) -> Array:
    padded = np.pad(kernel, (0, size - len(kernel)))
    return scipy.fft.fft2(np.roll(padded, -(len(kernel) // 2), (0, 1)))


def draw_radial_density(rng: Generator, size: int, grid_size: int, max_view_share: float) -> Array:
    """The sampling density of radial spokes, which is also the spectrum of a parallel-beam scan's AᵀA."""
    view_count = int(draw_log_uniform(rng, 0.06, max_view_share) * size)
    span = np.pi if rng.random() < 0.85 else rng.uniform(0.5, 0.9) * np.pi
    angles = rng.uniform(0, np.pi) + span * np.arange(view_count) / view_count
    radii = np.arange(-grid_size, grid_size + 1) / 2
    rows, columns = (np.rint(np.outer(trig(angles), radii)).astype(int) % grid_size for trig in (np.sin, np.cos))
    weights = np.broadcast_to(np.sinc(radii / grid_size) ** rng.uniform(0, 4), rows.shape)
    return np.bincount((rows * grid_size + columns).ravel(), weights.ravel(), grid_size**2).reshape(grid_size, -1)


def draw_kspace_density(rng: Generator, size: int, line_share: float) -> Array:
    frequency = scipy.fft.fftfreq(size) * 2
    density: Array
    if rng.random() < line_share:
        acceleration, style = draw_log_uniform(rng, 2, 8), rng.random()
        if style < 0.3:
            lines = (np.arange(size) + rng.integers(8)) % round(acceleration) == 0
        else:
            density = (1.02 - abs(frequency)) ** (0 if style < 0.55 else rng.uniform(1, 4))
            lines = rng.random(size) < density / density.mean() / acceleration * 0.8
        lines |= abs(frequency) < rng.uniform(0.04, 0.16)
        if rng.random() < 0.1:
            lines &= frequency > -rng.uniform(0.2, 0.6)
        mask = np.broadcast_to(lines, (size, size)).astype(np.float32)
        return mask.T if rng.random() < 0.5 else mask
    if rng.random() < 0.5:
        density = draw_radial_density(rng, size, size, 0.86)
        return density if rng.random() < 0.45 else 1.0 * (density > 0)
    radius = np.hypot(*np.meshgrid(frequency, frequency))
    density = (radius + rng.uniform(0.03, 0.3)) ** -rng.uniform(0, 3)
    mask = rng.random((size, size)) < density / density.mean() / draw_log_uniform(rng, 2, 12)
    return 1.0 * ((mask | (radius < rng.uniform(0.02, 0.14))) & (radius < rng.choice([1, 2])))


def draw_pixel_weights(rng: Generator, size: int, plane_count: int) -> Array:
    kind = rng.random()
    if kind < 0.58:
        shape = (3 if plane_count == 3 and rng.random() < 0.3 else 1, size, size)
        return 1.0 * (rng.random(shape) < draw_log_uniform(rng, 0.06, 0.9))
    if kind < 0.7 and plane_count == 3:  # A Bayer mosaic.
        pattern = np.roll([[0, 1], [1, 2]], rng.integers(2, size=2), (0, 1))
        return 1.0 * (np.tile(pattern, (size // 2, size // 2)) == np.arange(3)[:, None, None])
    if kind < 0.76:
        lines = np.broadcast_to(rng.random(size) < rng.uniform(0.3, 0.85), (size, size))
        return 1.0 * (lines.T if rng.random() < 0.5 else lines)
    if kind < 0.82:
        return np.exp(rng.uniform(0.3, 1.2) * draw_smooth_field(rng, size, int(rng.integers(3, 30))))
    mask = np.ones((size, size), np.uint8)
    for _ in range(rng.integers(2, size // 9)):
        start = rng.integers(size, size=2)
        end = start + rng.integers(-50, 50, 2) * size // 128
        cv2.line(mask, start.tolist(), end.tolist(), (0,), int(draw_log_uniform(rng, 1, size / 5)))
    return 1.0 * mask


def draw_mixing_operator(rng: Generator, size: int, side: int) -> tuple[Array, Array, Array]:
    """Random signs, a transform and a random subset of its rows, repeated on blocks that start at any offset."""
    offsets = (np.arange(size) + (rng.integers(side) if side < size else 0)) % side
    blocks = np.split(offsets, np.flatnonzero(offsets[1:] == 0) + 1)
    name = "dct" if side < size else rng.choice(["fourier", "dct", "hadamard"])
    basis = scipy.linalg.block_diag(*(build_basis(name, len(block)) for block in blocks))
    weights = 1 if rng.random() < 0.7 else np.exp(rng.uniform(0.2, 1) * rng.standard_normal((side, side)))
    eigenvalues = (rng.random((side, side)) < draw_log_uniform(rng, 0.05, 0.55)) * weights
    eigenvalues[0, 0] = 1
    if name == "fourier":
        eigenvalues = symmetrize_spectrum(eigenvalues)
    return basis, rng.choice([-1, 1], (side, side))[np.ix_(offsets, offsets)], eigenvalues[np.ix_(offsets, offsets)]


def symmetrize_spectrum(eigenvalues: Array) -> Array:
    """A Fourier coefficient of a real image also fixes its conjugate."""
    return (eigenvalues + np.roll(eigenvalues[::-1, ::-1], 1, (0, 1))) / 2
