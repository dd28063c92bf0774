"""MRI data as the readers return it, and the units of trajectories."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.errors import ContentError
from ampkit.io.geometry import Geometry
from ampkit.io.lazy import LazyArray

_MAX_IMAGE_LENGTH = 1 << 15
# Spokes or interleaves reach slightly different extents along the axes. Above this ratio the matrix is square.
_MIN_SQUARE_RATIO = 0.9


@dataclass(frozen=True)
class KSpace:
    """Raw MRI data, as `imaging.reconstruct_mri` takes it.

    Attributes:
        kspace: Centered (images, coils, height, width) k-space that is zero where unsampled; or with
            `coordinates`, (images, coils, samples). A Cartesian volume is transformed along its readout.
        geometry: That of the images, cropped to the field of view that the scanner's header asks for.
        coordinates: Non-Cartesian positions in cycles per pixel, in the order of the image's axes: (1, samples, axes)
            for all images, or one row for each.
        shape: With `coordinates`, the shape of one image or volume before it is cropped.
        calibration: (rows, coils, height, width) k-space for the coil maps, if the images' own does not serve.
        calibration_indices: The row of `calibration` for each row of `kspace`.
        is_volume: Whether the slices are one 3-D acquisition.
    """

    kspace: Array | LazyArray
    geometry: Geometry
    coordinates: Array | LazyArray | None = None
    shape: Shape | None = None
    calibration: Array | LazyArray | None = None
    calibration_indices: Array | None = None
    is_volume: bool = False

    @property
    def has_3d_trajectory(self) -> bool:
        """Whether each sample depends on every slice, so that one row of `kspace` gives a whole volume."""
        return self.is_volume and self.coordinates is not None


def split_readout(volume: Array) -> Array:
    """Turn 3-D (coils, readout, height, width) k-space into slices, by an inverse FFT along the full readout."""
    hybrid = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(volume, 1), axis=1, norm="ortho"), 1)
    return hybrid.swapaxes(0, 1)


def match_slices(depth: int, reference_depth: int) -> Array:
    """Return the nearest of `reference_depth` slices to each of `depth` slices over the same field of view."""
    positions = np.rint((np.arange(depth) - depth // 2) * reference_depth / depth) + reference_depth // 2
    return positions.clip(0, reference_depth - 1).astype(int)


def _estimate_image_shape(positions: Array) -> Shape:
    """Return the field of view that the sampling interval supports, along the readouts or between them."""
    if positions.shape[-1] != 2:
        raise ContentError("the size of the volume is unknown for a 3-D trajectory in cycles per pixel: give --shape")
    points = np.atleast_2d(positions @ np.array([1, 1j]))
    if points.ndim > 2:
        has_samples_first = len(points) > points.shape[-1]
        points = points.reshape(len(points), -1) if has_samples_first else points.reshape(-1, points.shape[-1])
    steps = [np.gradient(points, axis=axis) for axis in (0, 1) if points.shape[axis] > 1]
    along, *across = sorted(steps, key=lambda step: float(np.median(np.abs(step)))) or [np.zeros(1)]
    intervals = [np.abs(along), *(np.abs((step * np.sign(along).conj()).imag) for step in across)]
    # A high quantile ignores the oversampled center of k-space.
    interval = min(float(np.quantile(values, 0.9)) for values in intervals)
    if interval < 1 / _MAX_IMAGE_LENGTH:
        raise ContentError("expected coordinates that vary along and between the readouts")
    return (2 * round(0.5 / interval),) * 2


def _measure_extents(positions: Array) -> Array:
    if not np.isfinite(positions).all():
        raise ContentError("expected finite coordinates, got NaN or infinity")
    return np.asarray(np.abs(positions).reshape(-1, positions.shape[-1]).max(0))


def scale_trajectory(positions: Array, shape: Shape | None) -> tuple[Array, Shape]:
    """Return cycles per pixel and the image's shape, from (..., axes) `positions` in cycles per field of view."""
    extents = _measure_extents(positions)
    if shape is None:
        if not 0 < extents.min() <= extents.max() <= _MAX_IMAGE_LENGTH / 2:
            raise ContentError(f"expected a trajectory in cycles per field of view, got the extents {extents.tolist()}")
        extents = np.where(extents > _MIN_SQUARE_RATIO * extents.max(), extents.max(), extents)
        shape = tuple(2 * ceil(extent - 1e-3) for extent in extents)
    if len(shape) != len(extents):
        raise ContentError(f"the trajectory has {len(extents)} axes, but the image's shape is {shape}")
    return positions / np.array(shape, positions.dtype), shape


def normalize_trajectory(positions: Array, shape: Shape | None) -> tuple[Array, Shape]:
    """Return cycles per pixel and the image's shape, from (..., axes) cycles per pixel or per field of view."""
    extent = float(_measure_extents(positions).max())
    if 1 < extent < 4:
        raise ContentError(
            f"expected coordinates in cycles per pixel or per field of view, got a maximum of {extent:g}"
        )
    return scale_trajectory(positions, shape) if extent > 1 else (positions, shape or _estimate_image_shape(positions))
