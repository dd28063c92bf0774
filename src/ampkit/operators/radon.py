"""The Radon transform for parallel, fan and cone beams, along rays by Joseph's method."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ampkit.backend import checks
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array, Shape
from ampkit.operators import ray_kernels
from ampkit.operators.beams import ConeBeam, FanBeam, compute_lines
from ampkit.operators.projector import Projector
from ampkit.operators.ray_kernels import PADDING

_INTERIOR = slice(PADDING, -PADDING)


class _Rays(NamedTuple):
    """One slice's rays, as `ray_kernels.trace_rays` describes them."""

    steps: Array
    lengths: Array
    origins: Array


class Radon(Projector):
    """Line integrals of a square image or a volume, in scikit-image's geometry and units: lengths are in pixels.

    The measurements are `(views, detectors)` or `(rows, views, detectors)`, flattened. The rotation axis passes through
    pixel `size // 2`. Each ray is traced, so a product costs views × pixels; `FourierRadon` is faster for many views.

    Args:
        size: The image's side, or a volume's shape `(slices, side, side)`. With a `ConeBeam`, a side means a cube.
        angles: `(views,)` angles in radians.
        center: The detector position onto which the rotation axis projects. The default is `detector_count // 2`.
            A volume in a parallel or fan beam may have one for each slice.
        geometry: A `FanBeam`, a `ConeBeam`, or None for parallel beams.
        detector_count: The number of elements in a detector row. The default is the image's side.
        row_count: The number of detector rows of a `ConeBeam`. The default is the number of slices.
        center_slice: The slice position of a `ConeBeam`'s orbit. The default aligns slice `slices // 2` with detector
            row `row_count // 2`.
        support: A `(side, side)` mask. The operator ignores the pixels where it is False.

    Raises:
        ValueError: If `angles` look like degrees, `center` is off the detector, or the source is inside the image.
    """

    def __init__(
        self,
        size: int | Shape,
        angles: Any,
        center: Any = None,
        geometry: FanBeam | None = None,
        *,
        detector_count: int | None = None,
        row_count: int | None = None,
        center_slice: float | None = None,
        support: Any = None,
    ) -> None:
        if isinstance(geometry, ConeBeam):
            size = size if np.iterable(size) else (checks.check_integer("size", size),) * 3
        elif row_count is not None or center_slice is not None:
            raise ValueError(f"row_count and center_slice need a ConeBeam, got geometry={geometry}")
        super().__init__(
            size, angles, center, geometry, detector_count=detector_count, row_count=row_count, support=support
        )
        if isinstance(geometry, ConeBeam):
            if len(self.signal_shape) != 3 or np.ndim(self.center):
                raise ValueError(
                    f"a ConeBeam needs a size of (slices, side, side) and one center, got {size=} and {center=}"
                )
            self._center_row = geometry.get_center_row(self.output_shape[0])
            aligned_slice = self._center_row + self.signal_shape[0] // 2 - self.output_shape[0] // 2
            self._center_slice = aligned_slice
            if center_slice is not None:
                self._center_slice = checks.check_number("center_slice", center_slice)

    @cached_property
    def _rays(self) -> list[_Rays]:
        """For each detector row. Rows with one centre share theirs."""
        centers = np.broadcast_to(self.center, self.output_shape[:-2]).ravel()
        rays = {}
        for center in np.unique(centers):
            lines = compute_lines(self.angles, np.arange(self.output_shape[-1]) - float(center), self.geometry)
            rays[center] = _Rays(*ray_kernels.trace_rays(self.size, *lines))
        return [rays[center] for center in centers]

    def _project(self, signal: Array) -> Array:
        if isinstance(self.geometry, ConeBeam):
            return self._project_cone(signal, self.geometry)
        images = signal.reshape(-1, self.size, self.size)
        sinograms = np.empty((len(images), self.shape[0] // len(images)), signal.dtype)
        planes = np.zeros((2, self.size, self.size + 2 * PADDING), signal.dtype)
        for image, rays, sums in zip(images, self._rays, sinograms, strict=True):
            planes[0, :, _INTERIOR] = image
            planes[1, :, _INTERIOR] = image.T
            split_kernel(ray_kernels.project_image, len(sums), self.size, rays.steps, planes.ravel(), sums)
            sums *= abs(rays.lengths)
        return sinograms.reshape(self.output_shape)

    def _back_project(self, sinogram: Array) -> Array:
        if isinstance(self.geometry, ConeBeam):
            return self._back_project_cone(sinogram, self.geometry)
        images = np.empty(self.signal_shape, sinogram.dtype).reshape(-1, self.size, self.size)
        sinograms = sinogram.reshape(len(images), -1)
        for image, rays, values in zip(images, self._rays, sinograms, strict=True):
            planes = np.zeros((2, self.size, self.size + 2 * PADDING), sinogram.dtype)
            weighted = (values * abs(rays.lengths)).astype(sinogram.dtype)
            split_kernel(ray_kernels.back_project_image, self.size, len(values), rays.steps, weighted, planes.ravel())
            np.add(planes[0, :, _INTERIOR], planes[1, :, _INTERIOR].T, out=image)
        return images.reshape(self.signal_shape)

    def _describe_cone(self, geometry: ConeBeam, dtype: Any) -> tuple[tuple[Any, ...], Array]:
        """The kernels' geometric arguments, and each ray's `(lines, rows)` length per image row."""
        row_count, view_count, detector_count = self.output_shape
        rays = self._rays[0]
        # Along each line, from the source to the detector as it is seen at the axis.
        ranges = np.tile(np.hypot(geometry.orbit_radius, np.arange(detector_count) - self.center), view_count)
        depths = np.column_stack([rays.origins + geometry.orbit_radius**2 / ranges, rays.lengths]) / ranges[:, None]
        heights = (np.arange(row_count) - self._center_row) * geometry.slice_spacing / geometry.pixel_size
        slopes = np.outer((1 / ranges).astype(dtype), heights.astype(dtype))
        lengths = abs(rays.lengths).astype(dtype)[:, None] * np.sqrt(1 + slopes**2)
        return (rays.steps, depths, self._center_row, self._center_slice), lengths

    def _create_columns(self, dtype: Any) -> Array:
        """Zeros for the padded volume and its transpose, with the slices last."""
        return np.zeros((2, self.size, self.size + 2 * PADDING, self.signal_shape[0] + 2 * PADDING), dtype)

    def _project_cone(self, volume: Array, geometry: ConeBeam) -> Array:
        arguments, lengths = self._describe_cone(geometry, volume.dtype)
        columns = self._create_columns(volume.dtype)
        columns[0, :, _INTERIOR, _INTERIOR] = volume.transpose(1, 2, 0)
        columns[1, :, _INTERIOR, _INTERIOR] = columns[0, :, _INTERIOR, _INTERIOR].swapaxes(0, 1)
        sums = np.zeros_like(lengths)
        flat_columns = columns.reshape(-1, columns.shape[-1])
        split_kernel(ray_kernels.project_volume, len(sums), self.size * sums.shape[1], *arguments, flat_columns, sums)
        return (sums * lengths).T.reshape(self.output_shape)

    def _back_project_cone(self, sinogram: Array, geometry: ConeBeam) -> Array:
        arguments, values = self._describe_cone(geometry, sinogram.dtype)
        values *= sinogram.reshape(len(sinogram), -1).T
        columns = self._create_columns(sinogram.dtype)
        flat_columns = columns.reshape(-1, columns.shape[-1])
        split_kernel(ray_kernels.back_project_volume, self.size, values.size, *arguments, values, flat_columns)
        volume = columns[0, :, _INTERIOR, _INTERIOR] + columns[1, :, _INTERIOR, _INTERIOR].swapaxes(0, 1)
        return volume.transpose(2, 0, 1)
