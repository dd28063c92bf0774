"""The imaging protocols. Images are in [0, 1], colour is the last axis, and ampkit runs on its defaults."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import skimage

import ampkit
from ampkit import imaging

type ArrayFunction = Callable[[np.ndarray], np.ndarray]

BLOCK_SIDE = 33


@dataclass(frozen=True)
class Problem:
    """One image's measurements. They are simulated without ampkit's operators."""

    reference: np.ndarray  # The true image, or the reconstruction from all the data.
    run_ampkit: Callable[..., ampkit.Result]  # Takes `recover`'s options.
    region: np.ndarray | None = None  # The pixels that are scored. None scores all, clipped to [0, 1].
    peer_inputs: dict[str, Any] = field(default_factory=dict)

    def compute_psnr(self, estimate: np.ndarray) -> float:
        estimate = np.reshape(abs(estimate) if np.iscomplexobj(estimate) else estimate, self.reference.shape)
        if self.region is None:
            return float(-10 * np.log10(np.mean((estimate.clip(0, 1) - self.reference) ** 2)))
        error = (estimate - self.reference)[self.region]
        return float(10 * np.log10(self.reference[self.region].max() ** 2 / np.mean(error**2)))


def load_images(data: Path, name: str, count: int | None = None) -> list[np.ndarray]:
    return [
        skimage.img_as_float(skimage.io.imread(path)) for path in sorted((data / "images" / name).iterdir())[:count]
    ]


def add_noise(y: np.ndarray, noise_std: float) -> np.ndarray:
    return y + noise_std * np.random.default_rng(0).standard_normal(y.shape)


def build_generic_problem(image: np.ndarray, forward: ArrayFunction, adjoint: ArrayFunction) -> Problem:
    """Noiseless, and seen by ampkit only as a SciPy `LinearOperator`."""
    y = forward(image)
    operator = scipy.sparse.linalg.LinearOperator(
        (y.size, image.size), lambda x: forward(x.reshape(image.shape)), lambda v: adjoint(v).ravel(), dtype=y.dtype
    )
    return Problem(image, partial(ampkit.recover, y, operator, prior="photo-best", shape=image.shape))


def build_block_problem(image: np.ndarray, matrix: np.ndarray) -> Problem:
    """One matrix on each block, row by row, after zero padding at the bottom and right. No noise."""
    block_shape = (BLOCK_SIDE, BLOCK_SIDE)
    padded = np.pad(image, [(0, -length % BLOCK_SIDE) for length in image.shape])
    y = (skimage.util.view_as_blocks(padded, block_shape).reshape(-1, BLOCK_SIDE**2) @ matrix.T).ravel()

    def run_ampkit() -> ampkit.Result:
        return ampkit.recover(y, ampkit.operators.Blockwise(matrix, image.shape, block_shape), "photo-best")

    return Problem(image, run_ampkit)


def build_hadamard_problem(image: np.ndarray, rate: float) -> Problem:
    """A single-pixel camera that takes its coarsest patterns first. The image is square, with a side of 2^k."""
    side = len(image)
    basis = scipy.linalg.hadamard(side) / side**0.5
    basis = basis[np.argsort((np.diff(basis, axis=1) != 0).sum(1))]
    order = np.add.outer(np.arange(side), np.arange(side)).ravel()
    indices = np.argsort(order, kind="stable")[: round(rate * image.size)]

    def apply_adjoint(y: np.ndarray) -> np.ndarray:
        return basis.T @ np.bincount(indices, y, image.size).reshape(side, side) @ basis

    return build_generic_problem(image, lambda x: (basis @ x @ basis.T).ravel()[indices], apply_adjoint)


def build_radial_problem(image: np.ndarray, mask: np.ndarray) -> Problem:
    """A real image seen on radial lines of its Fourier transform. `mask` has its origin at [0, 0]."""

    def apply_adjoint(y: np.ndarray) -> np.ndarray:
        spectrum = np.zeros(image.shape, complex)
        spectrum[mask] = y
        return scipy.fft.ifft2(spectrum, norm="ortho").real

    return build_generic_problem(image, lambda x: scipy.fft.fft2(x, norm="ortho")[mask], apply_adjoint)


def build_blur_problem(image: np.ndarray, kernel: np.ndarray, noise_std: float, boundary: str, stride=1) -> Problem:
    """Convolution with an odd, square kernel, then every `stride`-th pixel.

    With an open boundary `image` is the scene, and the frame that is scored is smaller by the kernel's size less one.
    """
    margin = len(kernel) // 2
    frame = (slice(margin, -margin) if boundary == "open" else slice(None),) * 2
    blurred = scipy.ndimage.convolve(image, kernel, mode="wrap", axes=(0, 1))
    y = add_noise(blurred[frame][::stride, ::stride], noise_std)
    return Problem(image[frame], partial(imaging.deconvolve, y, kernel, boundary, stride, -1 if y.ndim == 3 else None))


def build_mask_problem(image: np.ndarray, is_known: np.ndarray) -> Problem:
    return Problem(image, partial(imaging.inpaint, image * is_known, ~is_known))


def build_mri_problem(kspace: np.ndarray, acceleration: int = 4) -> Problem:
    """Keep the 24 central columns of `(coils, height, width)` k-space, and random others up to 1 / acceleration."""
    shifted = scipy.fft.ifftshift(kspace, (1, 2))
    reference = np.linalg.norm(scipy.fft.fftshift(scipy.fft.ifft2(shifted, norm="ortho"), (1, 2)), axis=0)
    region = scipy.ndimage.binary_fill_holes(scipy.ndimage.gaussian_filter(reference, 2) > 0.1 * reference.max())
    width = kspace.shape[2]
    distance = abs(np.arange(width) - width // 2 + 0.5)
    priority = np.where(distance < 12, 0, np.random.default_rng(0).random(width) * (distance + 10))
    y = kspace * np.isin(np.arange(width), np.argsort(priority, kind="stable")[: width // acceleration])
    return Problem(reference, partial(imaging.reconstruct_mri, y), region, {"kspace": y})


def iterate_kspaces(data: Path) -> Iterator[np.ndarray]:
    yield np.fromfile(data / "mri/espirit.cfl", np.complex64).reshape(8, 180, 230).transpose(0, 2, 1)
    yield scipy.io.loadmat(data / "mri/pvdamp.mat")["dcoil_full"].transpose(2, 0, 1)
    yield np.load(data / "mri/mprage.npy")


def build_problems(data: Path, name: str) -> list[Problem]:
    """The problems of the benchmark `name`, whose figure is the mean PSNR over them."""
    photos, kernels = load_images(data, "test", 7), list(np.load(data / "operators/levin_kernels.npz").values())
    pairs, matrices = list(zip(photos, kernels, strict=False)), np.load(data / "operators/block_matrices.npz")
    profile = scipy.signal.windows.gaussian(9, 1.2)
    gaussian, rng = np.outer(profile, profile) / profile.sum() ** 2, np.random.default_rng(0)
    radial_mask = np.load(data / "operators/radial_masks.npz")["percent_20"]
    builders = {
        "block-10": lambda: [build_block_problem(x, matrices["percent_10"]) for x in load_images(data, "set11")],
        "block-25": lambda: [build_block_problem(x, matrices["percent_25"]) for x in load_images(data, "set11")],
        "hadamard-10": lambda: [build_hadamard_problem(x, 0.1) for x in photos],
        "radial-20": lambda: [build_radial_problem(x, radial_mask) for x in load_images(data, "brain")],
        "deblur-periodic": lambda: [build_blur_problem(x, kernel, 0.01, "periodic") for x, kernel in pairs],
        "deblur-open": lambda: [build_blur_problem(x, kernel, 0.01, "open") for x, kernel in pairs],
        "deblur-colour": lambda: [
            build_blur_problem(x, kernels[1], 0.03, "periodic") for x in load_images(data, "set3c")
        ],
        "upsample-2": lambda: [build_blur_problem(x, gaussian, 0.01, "open", 2) for x in photos],
        "inpaint-20": lambda: [build_mask_problem(x, rng.random(x.shape) < 0.2) for x in photos],
        "denoise-25": lambda: [Problem(x, partial(imaging.denoise, add_noise(x, 25 / 255))) for x in photos],
        "mri-4x": lambda: list(map(build_mri_problem, iterate_kspaces(data))),
    }
    return builders[name]()
