"""Coil sensitivities from a fully sampled block of 2-D or 3-D k-space, by ESPIRiT (Uecker et al., 2014)."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, interpolate, linalg, ndimage

from ampkit.backend.arrays import square_magnitude
from ampkit.backend.types import Array, Shape
from ampkit.imaging.kspace import Plane
from ampkit.operators import NonuniformFourier

CALIBRATION_SIDE = 24  # The most k-space lines that calibrate the maps. More add little, since maps are smooth.
MIN_CALIBRATION_SIDE = 6
_KERNEL_SIDES = {2: 6, 3: 5}  # By the number of axes, as is the next.
_EIGEN_GRID_SIDES = {2: 48, 3: 24}  # The maps are computed on this grid and interpolated.
_SINGULAR_VALUE_THRESHOLD = 0.02  # Relative to the largest. Lower keeps more noise; higher loses faint regions.
_MAX_RANK_FACTOR = 3  # The signal's rank is at most this many kernel sizes. The other singular values are noise.
# A second set of maps is used if the pixels where its eigenvalue is high hold more than this share of the energy.
_MIN_FOLDED_EIGENVALUE, _MIN_FOLDED_ENERGY = 0.9, 5e-4


class Calibration(NamedTuple):
    """A fully sampled block of Cartesian k-space."""

    kspace: Array  # (coils, *sides)
    starts: Array  # The frequency of its first entry on each axis, in cycles per field of view.
    peak: Array  # The frequency round which it was grown.

    @property
    def min_side(self) -> int:
        return min(self.kspace.shape[1:])

    def mix_coils(self, matrix: Array) -> Calibration:
        return self._replace(kspace=np.tensordot(matrix, self.kspace, 1))

    def compute_images(self, positions: Sequence[Array]) -> Array:
        """Low-resolution coil images, on the grid of `positions` in fields of view. Their scale is arbitrary."""
        matrices = []
        for grid, start, peak, side in zip(positions, self.starts, self.peak, self.kspace.shape[1:], strict=True):
            frequencies = start + np.arange(side)
            # The block may extend farther on one side. A window that did too would add a phase of its own.
            radius = min(peak - frequencies[0], frequencies[-1] - peak) + 1
            window = np.cos(np.pi / 2 * np.minimum(abs(frequencies - peak) / radius, 1)) ** 2
            matrices.append(np.exp(2j * np.pi * np.outer(grid, frequencies)) * window)
        return _transform_axes(self.kspace / (abs(self.kspace).max() or 1), matrices)


class Eigenmaps(NamedTuple):
    maps: Array  # (sets, coils, *shape): orthonormal at each pixel.
    eigenvalues: Array  # (sets, *shape): near 1 where a set is consistent with the data.


def compute_positions(shape: Shape) -> list[Array]:
    """Each axis's pixel positions, in fields of view from the centre."""
    return [(np.arange(length) - length // 2) / length for length in shape]


def extract_calibration(plane: Plane) -> Calibration:
    """The fully sampled block round the peak of k-space. It may be too small to calibrate maps."""
    if plane.mask is None:
        return _grid_calibration(plane)
    kspace = plane.fill_grid()
    power = square_magnitude(kspace / (abs(plane.samples).max() or 1)).sum(0)
    center = np.floor_divide(plane.shape, 2)
    # The smoothed magnitude ignores a spike.
    peak = np.unravel_index(ndimage.uniform_filter(power**0.25, 5, mode="wrap").argmax(), plane.shape)
    seeds = center, np.array(peak)
    blocks = [_grow_block(plane.mask, seed) for seed in seeds]
    # The centre is kept unless it misses a part of the energy.
    scores = [power[np.ix_(*block)].sum() * (min(map(len, block)) >= MIN_CALIBRATION_SIDE) for block in blocks]
    choice = int(scores[1] > 1.02 * scores[0])
    block = blocks[choice]
    peak_frequency = seeds[choice] - center
    starts = peak_frequency - (seeds[choice] - [indices[0] for indices in block]) % plane.shape
    return Calibration(kspace[np.ix_(range(len(kspace)), *block)], starts, peak_frequency)


def _grow_block(is_sampled: Array, seed: Array) -> list[Array]:
    """The indices on each axis of a fully sampled block, grown from `seed` one side at a time. They may wrap round."""
    offsets = np.arange(-CALIBRATION_SIDE, CALIBRATION_SIDE + 1)
    indices = [(start + offsets) % length for start, length in zip(seed, is_sampled.shape, strict=True)]
    nearby = is_sampled[np.ix_(*indices)]
    bounds = [slice(CALIBRATION_SIDE, CALIBRATION_SIDE + 1)] * len(seed)
    for _, side, axis in np.ndindex(CALIBRATION_SIDE, 2, len(seed)):
        grown = bounds.copy()
        grown[axis] = slice(bounds[axis].start - 1 + side, bounds[axis].stop + side)
        is_allowed = grown[axis].stop - grown[axis].start <= min(CALIBRATION_SIDE, is_sampled.shape[axis])
        if is_allowed and nearby[*grown].all():
            bounds = grown
    return [axis_indices[part] for axis_indices, part in zip(indices, bounds, strict=True)]


def _grid_calibration(plane: Plane) -> Calibration:
    """A Cartesian block, fitted by least squares to the samples of a trajectory round its peak."""
    margin = 4  # Absorbs the error at the edge of the fitted region.
    sides = np.minimum(plane.shape, CALIBRATION_SIDE + 2 * margin)
    frequencies = plane.compute_frequencies() * plane.shape
    power = square_magnitude(plane.samples / (abs(plane.samples).max() or 1)).sum(0)
    peak = np.rint(np.median(frequencies[np.argsort(power)[-9:]], 0)).astype(int)
    coordinates = (frequencies - peak) / sides
    is_central = (abs(coordinates) < 0.5).all(1)
    if np.count_nonzero(is_central) < (2 * MIN_CALIBRATION_SIDE) ** len(sides):
        return Calibration(np.zeros((len(plane.samples), *[1] * len(sides)), plane.samples.dtype), peak, peak)
    fourier = NonuniformFourier(tuple(sides), coordinates[is_central])
    images = fourier.solve_regularized(plane.samples[:, is_central].astype(np.complex128), 1e-3, 1e-4)
    axes = tuple(range(1, 1 + len(sides)))
    kspace = fft.fftshift(fft.fftn(fft.ifftshift(images.reshape(-1, *sides), axes), axes=axes, norm="ortho"), axes)
    starts = (sides - CALIBRATION_SIDE).clip(0) // 2
    window = [slice(start, start + CALIBRATION_SIDE) for start in starts]
    return Calibration(kspace[:, *window].astype(plane.samples.dtype), peak + starts - sides // 2, peak)


def compute_eigenmaps(calibration: Calibration, shape: Shape, reference: Array, set_count: int | None) -> Eigenmaps:
    """Compute `set_count` sets of maps, or with None a second set only if the object folds over.

    The first set's phase is relative to the coil combination `reference`.
    """
    positions = compute_positions(shape)
    grids = [np.linspace(x[0], x[-1], min(len(x), _EIGEN_GRID_SIDES[len(shape)])) for x in positions]
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_pixel_matrices(calibration.kspace, grids))
    eigenvalues = np.moveaxis(eigenvalues, -1, 0)[::-1]
    maps = np.moveaxis(eigenvectors, (-1, -2), (0, 1))[::-1]
    images = calibration.compute_images(grids)
    if set_count is None:
        # With two coils, two sets would leave nothing to unfold with.
        is_folded = eigenvalues[1] > _MIN_FOLDED_EIGENVALUE if len(maps) > 2 else False
        folded_energy = np.sum(square_magnitude(np.sum(maps[1].conj() * images, 0)) * is_folded)
        set_count = 1 + int(folded_energy > _MIN_FOLDED_ENERGY * square_magnitude(images).sum())
    maps = maps[:set_count].copy()
    for index, set_maps in enumerate(maps):
        rows = set_maps.reshape(len(set_maps), -1)
        if index:  # The combination to which this set is most sensitive has the fewest zeros.
            reference = np.linalg.eigh(rows * eigenvalues[index].ravel() ** 8 @ rows.conj().T)[1][:, -1]
        set_maps *= np.exp(-1j * np.angle(reference.conj() @ rows)).reshape(set_maps.shape[1:])
    splines = [interpolate.CubicSpline(grid, np.eye(len(grid)))(x) for grid, x in zip(grids, positions, strict=True)]
    maps = _transform_axes(maps, splines)
    for index, set_maps in enumerate(maps):
        for previous in maps[:index]:
            set_maps -= previous * np.sum(previous.conj() * set_maps, 0)
        set_maps /= np.sqrt(square_magnitude(set_maps).sum(0)).clip(1e-12)
    return Eigenmaps(maps, _transform_axes(eigenvalues[:set_count], splines))


def _compute_pixel_matrices(kspace: Array, grids: Sequence[Array]) -> Array:
    """The projector onto the signal's patches of k-space, as one `(coils, coils)` matrix for each point of `grids`."""
    axis_count = len(grids)
    kernel_shape = tuple(min(_KERNEL_SIDES[axis_count], (length + 1) // 2) for length in kspace.shape[1:])
    normalized = (kspace / (abs(kspace).max() or 1)).astype(np.complex64)
    windows = sliding_window_view(normalized, kernel_shape, tuple(range(1, kspace.ndim)))
    patches = np.moveaxis(windows, range(1, kspace.ndim), range(-axis_count, 0))
    basis = _find_signal_subspace(patches.reshape(len(kspace) * prod(kernel_shape), -1), prod(kernel_shape))
    matrices = (basis @ basis.conj().T).reshape(2 * (len(kspace), *kernel_shape)) / prod(kernel_shape)
    for axis, (grid, side) in enumerate(zip(grids, kernel_shape, strict=True)):
        lags = np.subtract.outer(np.arange(side), np.arange(side))
        phases = np.exp(2j * np.pi * np.multiply.outer(lags, grid)).astype(np.complex64)
        matrices = np.tensordot(matrices, phases, ((1, 2 + axis_count - axis), (0, 1)))
    return np.moveaxis(matrices, (0, 1), (-2, -1))


def _find_signal_subspace(matrix: Array, kernel_size: int) -> Array:
    """The left singular vectors of the calibration matrix that stand above its noise."""
    row_count, column_count = matrix.shape
    max_rank = min(_MAX_RANK_FACTOR * kernel_size, 3 * row_count // 4)
    gram = matrix @ matrix.conj().T
    powers, vectors = linalg.eigh(gram, subset_by_index=(row_count - max_rank, row_count - 1))
    threshold = _SINGULAR_VALUE_THRESHOLD**2 * powers[-1]
    if column_count > 1.5 * max_rank:
        # The edge of the Marchenko-Pastur law, at the noise variance that the other singular values show.
        noise_var = (gram.trace().real - powers.sum()) / ((row_count - max_rank) * (column_count - max_rank))
        threshold = max(threshold, 1.5 * noise_var * (row_count**0.5 + column_count**0.5) ** 2)
    basis: Array = vectors[:, powers >= min(threshold, powers[-1])]
    return basis


def _transform_axes(values: Array, matrices: Sequence[Array]) -> Array:
    """Multiply each of the last axes of `values` by its matrix, in single precision."""
    dtype = np.complex64 if np.iscomplexobj(values) else np.float32
    values = values.astype(dtype)
    for matrix in matrices:
        values = np.tensordot(values, matrix.astype(dtype), (-len(matrices), 1))
    return values
