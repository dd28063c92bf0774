"""Coil calibration for MRI: sensitivity maps, compression and noise covariance."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, interpolate, linalg, ndimage

from ampkit.backend import checks
from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import get_device
from ampkit.backend.types import Array, Shape
from ampkit.operators import NonuniformFourier

CALIBRATION_SIDE = 24  # The most k-space lines that calibrate the maps. More add little, since maps are smooth.
MIN_CALIBRATION_SIDE = 6
_KERNEL_SIDE = 6
_SINGULAR_VALUE_THRESHOLD = 0.02  # Relative to the largest. Lower keeps more noise; higher loses faint regions.
# In noisy data every singular value passes that threshold, so the rank is also limited, in units of kernel size.
_MAX_RANK_FACTOR = 3.0
# A pixel is air if its eigenvalue and its fraction of the low-resolution image's peak are both below these. Higher
# values unfold better, and crop faint tissue.
_MIN_SUPPORT_EIGENVALUE, _MAX_AIR_LEVEL = 0.95, 0.02
_EIGEN_GRID_SIDE = 48  # The maps are computed on this grid and interpolated. The cost grows with its square.
_MAX_DISCARDED_ENERGY = 1e-3  # The fraction that coil compression may drop.
_MIN_VIRTUAL_COIL_COUNT, _MAX_VIRTUAL_COIL_COUNT = 8, 16  # Time grows with the count, and so does acceleration.
_NOISE_PIXEL_FRACTION = 0.1  # The quietest pixels, from which the noise covariance is estimated.
_MIN_NOISE_EIGENVALUE = 0.1  # Relative to the mean. It bounds the gain of whitening when the estimate is poor.


def estimate_coil_maps(kspace: Any) -> Array:
    """Estimate coil sensitivities from the fully sampled centre of k-space, by ESPIRiT (Uecker et al., 2014).

    Args:
        kspace: Centred `(coils, height, width)` k-space, with exact zeros where it is unsampled. It may have stack
            axes first, or be `(height, width)` for one coil.

    Returns:
        Complex maps with a coil axis and the shape of `kspace`, and a root sum of squares of one.

    Raises:
        ValueError: If k-space has no calibration region.
    """
    values = check_kspace(kspace)
    maps = np.ones(values.shape, np.result_type(values, np.complex64))
    for index in np.ndindex(values.shape[:-3]) if values.shape[-3] > 1 else ():
        calibration = extract_calibration(values[index], values[index].any(0))
        compression = compute_compression(calibration)
        virtual_maps, _ = compute_espirit_maps(np.tensordot(compression, calibration, 1), values.shape[-2:])
        maps[index] = np.tensordot(compression.conj().T, virtual_maps, 1)
    return get_device(kspace).convert(maps)


def check_kspace(kspace: Any) -> Array:
    """Validate Cartesian k-space, and return it as `(..., coils, height, width)`."""
    values = checks.check_array("kspace", kspace)
    if values.ndim < 2:
        raise ValueError(f"kspace must have shape (coils, height, width) or (height, width), got {values.shape}")
    return values[None] if values.ndim == 2 else values


def extract_calibration(kspace: Array, is_sampled: Array) -> Array:
    """The fully sampled rectangle round the centre of `(coils, height, width)` k-space, grown one side at a time."""
    bounds = np.array([[length // 2, length // 2 + 1] for length in is_sampled.shape])
    for _, side, axis in np.ndindex(CALIBRATION_SIDE, 2, 2):
        grown = bounds.copy()
        grown[axis, side] = np.clip(grown[axis, side] + 2 * side - 1, 0, is_sampled.shape[axis])
        if np.ptp(grown[axis]) <= CALIBRATION_SIDE and is_sampled[slice(*grown[0]), slice(*grown[1])].all():
            bounds = grown
    calibration = kspace[:, slice(*bounds[0]), slice(*bounds[1])]
    if min(calibration.shape[1:]) < MIN_CALIBRATION_SIDE:
        raise ValueError(
            f"kspace has no calibration region: coil maps need at least {MIN_CALIBRATION_SIDE} fully sampled lines "
            f"each way at its centre, got {calibration.shape[1:]}. Pass maps, or centre k-space with fftshift"
        )
    return calibration


def grid_calibration(samples: Array, coordinates: Array, shape: Shape) -> Array:
    """A Cartesian calibration region, fitted by least squares to the central `(coils, samples)` of a trajectory."""
    side = CALIBRATION_SIDE + 8  # The margin absorbs the error at the edge of the fitted region.
    frequencies = coordinates * shape / side
    is_central = (abs(frequencies) < 0.5).all(1)
    if (count := np.count_nonzero(is_central)) < 4 * MIN_CALIBRATION_SIDE**2:
        raise ValueError(f"kspace has no calibration region: only {count} samples lie near its centre. Pass maps")
    fourier = NonuniformFourier((side, side), frequencies[is_central])
    images = fourier.solve_regularized(samples[:, is_central].astype(np.complex128), 1e-3, 1e-4)
    kspace: Array = fft.fftshift(fft.fft2(fft.ifftshift(images.reshape(-1, side, side), (1, 2)), norm="ortho"), (1, 2))
    return kspace[:, 4:-4, 4:-4]


def compute_compression(data: Array) -> Array:
    """The `(virtual coils, coils)` matrix with orthonormal rows that keeps nearly all of `data`, strongest first."""
    vectors, singular_values, _ = np.linalg.svd(data.reshape(len(data), -1), full_matrices=False)
    energy = np.cumsum((singular_values / (singular_values[0] or 1)) ** 2)
    count = np.searchsorted(energy, (1 - _MAX_DISCARDED_ENERGY) * energy[-1]) + 1
    compression: Array = vectors[:, : np.clip(count, _MIN_VIRTUAL_COIL_COUNT, _MAX_VIRTUAL_COIL_COUNT)].conj().T
    return compression


def compute_espirit_maps(calibration: Array, shape: Shape) -> tuple[Array, Array]:
    """`(coils, *shape)` maps of unit root sum of squares, in phase with the first coil, and their eigenvalues."""
    coil_count = len(calibration)
    kernel_shape = tuple(min(_KERNEL_SIDE, (length + 1) // 2) for length in calibration.shape[1:])
    normalized = (calibration / (abs(calibration).max() or 1)).astype(np.complex64)
    patches = sliding_window_view(normalized, kernel_shape, (1, 2)).transpose(0, 3, 4, 1, 2)
    matrix = patches.reshape(coil_count * kernel_shape[0] * kernel_shape[1], -1)
    max_rank = int(min(_MAX_RANK_FACTOR / coil_count, 0.75) * len(matrix))
    powers, vectors = linalg.eigh(matrix @ matrix.conj().T, subset_by_index=(len(matrix) - max_rank, len(matrix) - 1))
    basis = vectors[:, powers >= _SINGULAR_VALUE_THRESHOLD**2 * powers[-1]]
    projector = (basis @ basis.conj().T).reshape(2 * (coil_count, *kernel_shape))

    # In the image domain the projector is one small matrix per pixel, whose leading eigenvector is the maps.
    positions = [(np.arange(length) - length // 2) / length for length in shape]
    grids = [np.linspace(x[0], x[-1], min(len(x), _EIGEN_GRID_SIDE)) for x in positions]
    row_phases, column_phases = (
        np.exp(2j * np.pi * np.multiply.outer(grid, np.subtract.outer(np.arange(side), np.arange(side))))
        for grid, side in zip(grids, kernel_shape, strict=True)
    )
    matrices = np.einsum("cpqdrs,xpr,yqs->xycd", projector, row_phases, column_phases, optimize="greedy")
    eigenvalues, eigenvectors = np.linalg.eigh(matrices / np.prod(kernel_shape))
    maps = np.moveaxis(eigenvectors[..., -1], -1, 0)
    maps = maps * np.exp(-1j * np.angle(maps[0]))
    rows, columns = (
        interpolate.CubicSpline(grid, np.eye(len(grid)))(x) for grid, x in zip(grids, positions, strict=True)
    )
    maps = rows @ maps @ columns.T
    return maps / np.linalg.norm(maps, axis=0), rows @ eigenvalues[..., -1] @ columns.T


def estimate_support_and_phase(calibration: Array, maps: Array, eigenvalues: Array) -> tuple[Array, Array]:
    """Where the object is, and the phase of its low-resolution image as complex numbers of magnitude one."""
    rows, columns = (
        np.exp(2j * np.pi * np.outer(np.arange(length) - length // 2, np.arange(side) - side // 2) / length)
        * np.hanning(side + 2)[1:-1]
        for length, side in zip(maps.shape[1:], calibration.shape[1:], strict=True)
    )
    image = (maps.conj() * (rows @ calibration @ columns.T)).sum(0)
    is_object = (eigenvalues > _MIN_SUPPORT_EIGENVALUE) | (abs(image) > _MAX_AIR_LEVEL * abs(image).max())
    return ndimage.binary_fill_holes(is_object), np.exp(1j * np.angle(image))


def select_noise_samples(samples: Array, frequencies: Array, is_sampled: Array | None) -> Array:
    """`(coils, count)` values in which noise dominates, from `(coils, samples)` at `(samples, 2)` frequencies."""
    radius = np.hypot(*frequencies.T)
    if is_sampled is None:
        return samples[:, radius >= np.quantile(radius, 1 - _NOISE_PIXEL_FRACTION)]
    # High frequencies still hold the edges. In the image domain, flat regions and air are free of those.
    kspace = np.zeros((len(samples), *is_sampled.shape), samples.dtype)
    kspace[:, is_sampled] = samples * (radius >= np.median(radius)) / (abs(samples).max() or 1)
    images = fft.ifft2(kspace, norm="ortho")
    energy = ndimage.uniform_filter(square_magnitude(images).sum(0), 9, mode="wrap")
    noise: Array = images[:, energy <= np.quantile(energy, _NOISE_PIXEL_FRACTION)]
    return noise


def compute_whitening(noise: Array) -> Array:
    """The `(coils, coils)` matrix that decorrelates `(coils, count)` noise and keeps its mean variance."""
    normalized = noise.astype(np.complex128) / (abs(noise).max() or 1)
    powers, vectors = np.linalg.eigh(normalized @ normalized.conj().T)
    relative_powers = np.maximum(powers / (powers.mean() or 1), _MIN_NOISE_EIGENVALUE)
    whitening: Array = (vectors / np.sqrt(relative_powers)) @ vectors.conj().T
    return whitening
