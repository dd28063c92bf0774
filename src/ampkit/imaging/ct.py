"""CT reconstruction from parallel-beam, fan-beam or cone-beam projections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, floor
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import get_device, to_numpy
from ampkit.backend.types import Array, Shape
from ampkit.imaging import rotation, sinograms
from ampkit.imaging.back_projection import back_project_filtered
from ampkit.imaging.ct_variance import compute_center_variance, compute_wedge_variance
from ampkit.imaging.misfit_causes import GeometryCheck, check_scan_geometry
from ampkit.imaging.scanner import Scanner, describe_stripes
from ampkit.imaging.sinograms import PreparedSlice
from ampkit.imaging.slices import Index, Options, UnusableSliceError, broadcast_noise_var, map_slices, recover_slice
from ampkit.inference.transfer import preserve_array_library
from ampkit.operators import ConeBeam, FanBeam, FourierRadon, Radon
from ampkit.operators.beams import check_geometry
from ampkit.operators.projector import Projector, check_center
from ampkit.result import Iterate, Result, Status

# Rays are traced while that is cheaper than FFTs, or takes under a millisecond: they also model sharp edges' aliasing.
_MAX_TRACED_VIEW_COUNT = 16
_MAX_TRACED_FAN_VIEW_COUNT = 160
_MAX_TRACED_SAMPLE_COUNT = 1 << 20


@preserve_array_library
def reconstruct_ct(
    sinogram: Any,
    angles: Any,
    center: Any = None,
    size: int | None = None,
    geometry: FanBeam | None = None,
    *,
    ndim: int = 2,
    flat: Any = None,
    dark: Any = None,
    noise_var: Any = None,
    **options: Any,
) -> Result:
    """Reconstruct attenuation per pixel, in scikit-image's geometry, with the rotation axis at pixel `size // 2`.

    Measurements that are not finite, zero counts and dead detector elements are treated as missing, and each element's
    offset and gain are learned. A sinogram that contradicts its geometry has the status `does not fit`.

    Args:
        sinogram: `(views, detectors)` line integrals, or detector counts if `flat` is given. Stack axes come first.
        angles: `(views,)` angles in radians.
        center: The detector position of the rotation axis, or one for each slice. None estimates it, and its tilt.
        size: The side of the result, by default the number of detectors. It sets the field of view; a pixel is
            always one detector element wide.
        geometry: An `operators.FanBeam`, an `operators.ConeBeam`, or None for parallel beams. A cone beam takes
            `(rows, views, detectors)` and implies `ndim=3`.
        ndim: 3 recovers `(slices, views, detectors)` as one volume, and 2 slice by slice.
        flat: Readings with no object, as `compute_line_integrals` takes them.
        dark: Readings with no beam.
        noise_var: The noise variance of the line integrals, as one number or one for each. None learns it.
        **options: `prior` and the other options of `recover`.

    Returns:
        A `Result`, whose `learned` has "center", "stripe_offsets", "stripe_gains", "dead_element_count" and
        "misfit_cause". A slice of a stack that has no usable measurement is `undetermined`, with infinite variance.

    Raises:
        ValueError: If `angles` does not match the views or looks like degrees, `center` is off the detector, or
            `sinogram` looks like counts and `flat` is None.
    """
    scan = _Scan.build(sinogram, angles, center, size, geometry, flat, dark, ndim)
    variance = broadcast_noise_var(noise_var, scan.values.shape)

    def recover_index(index: Index, options: Options) -> Result:
        rows = scan.prepare_rows(index)
        projector, slices = _build_projector(scan, index, rows)
        scanner = Scanner(projector, rows)
        row_variance = None if variance is None else variance[index].ravel()[scanner.selection]
        grid_options = _convert_options(options, projector, slices, scan.signal_shape)
        result = recover_slice(scanner.measurements, scanner, row_variance, grid_options)
        check = scan.check_geometry(index, rows)
        learned = scanner.describe_stripes() | result.learned | scan.describe_geometry(index, check)
        if check.model_error > 1 and result.status != Status.DIVERGED:
            result = replace(result, status=Status.DOES_NOT_FIT, misfit=max(result.misfit, check.model_error))
        result = _frame_result(replace(result, learned=learned), projector, slices, scan.side)
        pixel_variance = result.variance + compute_wedge_variance(result.mean, result.variance, scan.angles)
        pixel_variance += compute_center_variance(result.mean, scan.center_error or 0.0)
        return replace(result, variance=pixel_variance)

    return map_slices(recover_index, scan.stack_shape, options, scan.signal_shape)


def preview_ct(
    sinogram: Any,
    angles: Any,
    center: Any = None,
    size: int | None = None,
    geometry: FanBeam | None = None,
    *,
    flat: Any = None,
    dark: Any = None,
    slices: Sequence[int] | None = None,
) -> tuple[Array, dict[str, Any]]:
    """Reconstruct directly, by filtered back-projection, with the centre and the stripes that `reconstruct_ct` finds.

    A cone beam is reconstructed by the method of Feldkamp, Davis and Kress. The result has no error bars.

    Args:
        sinogram: As in `reconstruct_ct`, like the arguments up to `dark`.
        angles: `(views,)` angles in radians.
        center: The detector position of the rotation axis, or one for each slice. None estimates it.
        size: The side of the result, by default the number of detectors.
        geometry: An `operators.FanBeam`, an `operators.ConeBeam`, or None for parallel beams.
        flat: Readings with no object.
        dark: Readings with no beam.
        slices: The slices of a cone beam's volume to compute. By default, all.

    Returns:
        The attenuation per pixel, and the entries of `reconstruct_ct`'s `learned` with a rough "noise_var".

    Raises:
        ValueError: As `reconstruct_ct` does, or if a slice has no usable measurement.
    """
    scan = _Scan.build(sinogram, to_numpy(angles), to_numpy(center), size, geometry, flat, dark, 2)
    positions = None
    if isinstance(geometry, ConeBeam):
        row_count = scan.values.shape[-3]
        indices = range(row_count) if slices is None else slices
        positions = np.array([checks.check_integer("each of slices", index, 0, row_count - 1) for index in indices])
    elif slices is not None:
        raise ValueError(f"slices needs a ConeBeam, got {geometry=}: index the sinogram instead")
    images = []
    entries = []
    for index in np.ndindex(scan.stack_shape):
        rows = scan.prepare_rows(index)
        views = np.stack([row.views for row in rows], dtype=np.float32)
        center = float(np.mean(scan.centers[index]))
        volume = back_project_filtered(views, scan.angles, center, geometry, scan.side, positions)
        support = sinograms.find_support(views, scan.angles, center, geometry, scan.side)
        volume *= sinograms.resize_images(support, scan.side)
        images.append(volume[0] if positions is None else volume)
        learned = describe_stripes([row.stripes for row in rows], scan.signal_shape[:-2])
        learned |= scan.describe_geometry(index, scan.check_geometry(index, rows))
        entries.append(learned | {"noise_var": sinograms.estimate_noise_std(views) ** 2})

    def stack(values: Sequence[Any]) -> Any:
        return np.reshape(values, scan.stack_shape + np.shape(values[0])) if scan.stack_shape else values[0]

    learned = {name: stack([entry[name] for entry in entries]) for name in entries[0]}
    return get_device(sinogram).convert(stack(images)), learned


@dataclass(frozen=True)
class _Scan:
    """The validated arguments, and what the slices of a stack share."""

    values: Array  # (..., views, detectors) line integrals.
    angles: Array
    geometry: FanBeam | None
    centers: Array  # One for each detector row.
    center_error: float | None  # None where the centres were given.
    side: int
    is_volume: bool

    @staticmethod
    def build(
        sinogram: Any, angles: Any, center: Any, size: int | None, geometry: Any, flat: Any, dark: Any, ndim: int
    ) -> _Scan:
        values, angles = sinograms.check_sinogram(sinogram, angles, flat, dark)
        side = values.shape[-1] if size is None else checks.check_integer("size", size)
        check_geometry(geometry, side)
        is_volume = checks.check_integer("ndim", ndim, 2, 3) == 3 or isinstance(geometry, ConeBeam)
        if is_volume and (values.ndim < 3 or values.shape[-3] < 2):
            raise ValueError(
                f"a volume needs a sinogram of (rows, views, detectors) with at least 2 rows, got shape "
                f"{values.shape}: for one plane, use ndim=2 with a FanBeam or parallel beams"
            )
        center_error = None
        if center is None:
            centers, center_error = rotation.fit_rotation_axis(values, angles, geometry)
        else:
            centers = np.broadcast_to(check_center(center, values.shape[-1], values.shape[:-2]), values.shape[:-2])
        if isinstance(geometry, ConeBeam) and np.ptp(centers, -1).any():
            raise ValueError(f"center must be one number for a ConeBeam, got {centers.min():g} to {centers.max():g}")
        return _Scan(values, angles, geometry, centers, center_error, side, is_volume)

    @property
    def stack_shape(self) -> Shape:
        return self.values.shape[: -3 if self.is_volume else -2]

    @property
    def signal_shape(self) -> Shape:
        return (*self.values.shape[len(self.stack_shape) : -2], self.side, self.side)

    def prepare_rows(self, index: Index) -> list[PreparedSlice]:
        """The detector rows of one slice or volume. A volume's unusable rows are missing measurements."""
        values = self.values[index].reshape(-1, *self.values.shape[-2:])
        is_usable = np.isfinite(values).any((1, 2))
        if not is_usable.any():
            raise UnusableSliceError("sinogram must have a finite measurement, got only NaN or zero counts")
        centers = np.ravel(self.centers[index])
        usable = np.flatnonzero(is_usable)
        rows = {row: sinograms.prepare_slice(values[row], self.angles, centers[row]) for row in usable.tolist()}
        for row in np.flatnonzero(~is_usable).tolist():
            nearest = rows[usable[abs(usable - row).argmin()]]
            rows[row] = nearest._replace(is_valid=np.zeros_like(nearest.is_valid))
        return [rows[row] for row in range(len(values))]

    def check_geometry(self, index: Index, rows: Sequence[PreparedSlice]) -> GeometryCheck:
        """Judge a volume by its row of the greatest attenuation, and a cone beam by the plane of its orbit."""
        geometry = self.geometry
        row = int(np.argmax([np.mean(row.views) for row in rows]))
        if isinstance(geometry, ConeBeam):
            row = round(geometry.get_center_row(len(rows)))
            if not 0 <= row < len(rows):
                return GeometryCheck(0.0, "")  # Oblique rows alone are not consistent with any one image.
            geometry = geometry.central_fan
        center = float(np.ravel(self.centers[index])[row])
        return check_scan_geometry(rows[row].views, self.angles, center, geometry, self.center_error is None)

    def describe_geometry(self, index: Index, check: GeometryCheck) -> dict[str, Any]:
        return {"center": np.array(self.centers[index])[()], "misfit_cause": check.cause}


def _build_projector(scan: _Scan, index: Index, rows: Sequence[PreparedSlice]) -> tuple[Projector, slice]:
    """The fastest projector on a grid that holds everything that the rays cross, and the grid's slices to return."""
    centers = scan.centers[index]
    center = centers if np.ptp(centers) else float(np.min(centers))
    geometry = scan.geometry
    view_count, detector_count = scan.values.shape[-2:]
    support = sinograms.find_support(np.stack([row.views for row in rows]), scan.angles, center, geometry, scan.side)
    options: dict[str, Any] = {"detector_count": detector_count, "support": support}
    if isinstance(geometry, ConeBeam):
        # The outer rows' rays cross slices beyond those that they meet at the axis.
        center_row = geometry.get_center_row(len(rows))
        half_depth = min(len(support) / 2 / geometry.orbit_radius, 1)
        ends = center_row + np.outer(np.array([0, len(rows) - 1]) - center_row, [1 - half_depth, 1 + half_depth])
        first = floor(ends.min())
        shape = ceil(ends.max()) + 1 - first, *support.shape
        options |= {"row_count": len(rows), "center_slice": center_row - first}
        return Radon(shape, scan.angles, center, geometry, **options), slice(-first, len(rows) - first)
    max_view_count = _MAX_TRACED_VIEW_COUNT if geometry is None else _MAX_TRACED_FAN_VIEW_COUNT
    is_traced = view_count <= max_view_count or view_count * support.size <= _MAX_TRACED_SAMPLE_COUNT
    shape = *scan.signal_shape[:-2], *support.shape
    return (Radon if is_traced else FourierRadon)(shape, scan.angles, center, geometry, **options), slice(None)


def _convert_options(options: Options, projector: Projector, slices: slice, shape: Shape) -> Options:
    """The user's `start` and `callback` have images of the result's `shape`, and the solver those of the grid."""
    options = dict(options)
    if options.get("start") is not None:
        start = checks.check_array("start", options["start"])
        if start.size != np.prod(shape):
            raise ValueError(f"start must have shape {shape}, got {start.shape}")
        options["start"] = np.zeros(projector.signal_shape, start.dtype)
        options["start"][slices] = sinograms.resize_images(start.reshape(shape), projector.size)
    if callable(callback := options.get("callback")) and projector.signal_shape != shape:

        def report_iterate(iterate: Iterate) -> object:
            images = {name: to_numpy(getattr(iterate, name))[:, slices] for name in ("mean", "variance", "noisy")}
            fields: dict[str, Any] = {name: sinograms.resize_images(x, shape[-1]) for name, x in images.items()}
            return callback(iterate._replace(**fields))

        options["callback"] = report_iterate
    return options


def _frame_result(result: Result, projector: Projector, slices: slice, side: int) -> Result:
    """Crop or pad the grid to the result's shape. Pixels outside the support are air, as certain as any other."""
    support = projector.support
    assert support is not None

    def frame(image: Array, outside: float) -> Array:
        inside = np.where(support, image[slices], outside).astype(image.dtype, copy=False)
        return np.ascontiguousarray(sinograms.resize_images(inside, side, outside))

    probability = result.inclusion_probability
    return replace(
        result,
        mean=frame(result.mean, 0),
        variance=frame(result.variance, result.variance[..., support].min()),
        inclusion_probability=None if probability is None else frame(probability, 0),
        _sampler=None,
    )
