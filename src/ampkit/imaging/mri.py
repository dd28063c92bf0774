"""MRI reconstruction from Cartesian or non-Cartesian k-space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import compute_row_rms
from ampkit.backend.devices import get_device
from ampkit.backend.threads import is_user_defined, parallel_map
from ampkit.backend.types import Array, Shape
from ampkit.denoisers import Function
from ampkit.imaging import coils, espirit
from ampkit.imaging.coils import CoilModel, CoilStatistics
from ampkit.imaging.kspace import Plane, Scan, average_planes, check_cartesian_scan, check_trajectory_scan
from ampkit.imaging.series import recover_series
from ampkit.imaging.slices import Index, Options, broadcast_argument, map_slices, recover_slice, transform_images
from ampkit.imaging.tiles import MAX_TILE_SIZES, Window, map_tiles, plan_tiles
from ampkit.inference.transfer import preserve_array_library
from ampkit.operators.stacked import Stacked
from ampkit.result import Result
from ampkit.steps import SignalStep

_STATISTICS_PLANE_COUNT = 8  # The planes of a volume from which the noise covariance is estimated.
_AMPLE_CALIBRATION_SIDE = 16  # A frame with this many central lines needs no others for its maps.
_MIN_PREVIEW_RIDGE = 0.005  # Relative to the mean eigenvalue. Lower amplifies the maps' errors.


@preserve_array_library
def reconstruct_mri(
    kspace: Any,
    mask: Any = None,
    maps: Any = None,
    coordinates: Any = None,
    shape: Shape | None = None,
    *,
    ndim: int = 2,
    calibration: Any = None,
    map_sets: int | None = None,
    noise_var: float | None = None,
    **options: Any,
) -> Result:
    """Reconstruct a complex image from one or several coils. The FFT is orthonormal, so it is in the data's units.

    Coil maps are estimated by ESPIRiT, many coils are compressed, and the noise is decorrelated between them.

    Args:
        kspace: Centred `(coils, height, width)` k-space, or `(height, width)` for one coil. With `coordinates`,
            `(coils, *samples)` or `(*samples,)`. A stack has its axes before the coil axis.
        mask: True where Cartesian k-space is sampled, broadcast against `kspace`. By default, where it is not zero.
        maps: `(coils, height, width)` coil sensitivities, or one set for each slice.
        coordinates: `(*samples, 2)` non-Cartesian positions as (ky, kx), or complex `kx + 1j * ky`, in cycles per
            pixel from -0.5 to 0.5. `(*stack, 1, *samples, 2)` gives each slice its own.
        shape: The image's `(height, width)`. With `coordinates` the default is that of `maps`, or else the
            largest square that the centre of the trajectory samples at the Nyquist rate. `(depth, height, width)`
            declares that `kspace`, `maps`, `calibration` and `coordinates` have three spatial axes.
        ndim: With 3, the axis before the coils holds the frames of one series or the planes of one volume.
        calibration: Centred Cartesian k-space of a reference scan with the same field of view and any matrix size,
            from which the maps are estimated. It is zero where unsampled, and may have the stack's axes.
        map_sets: The number of sets of maps, 1 or 2. None adds a second where the object folds over. With 2, `maps`
            has that axis before its coils.
        noise_var: E|noise|² of one sample, which declares the coils' noise equal and uncorrelated. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If several coils come with no calibration region, `calibration` or `maps`, nothing is sampled, or
            the shapes do not match.
    """
    variance = None if noise_var is None else np.array(checks.check_number("noise_var", noise_var, 0))
    job = _check_job(kspace, mask, maps, coordinates, shape, ndim, calibration, map_sets, variance is None)

    def recover_index(index: Index, options: Options) -> Result:
        adapted = job if _accepts_channels(options) else replace(job, set_count=job.set_count or 1)
        if job.has_planes:
            return _recover_volume(_Volume.build(adapted, index), variance, options)
        plane = job.scan.get_plane(index)
        model = adapted.calibrate(index, plane, job.measure_coils([plane]))
        result = recover_slice(model.mix_samples(plane), model.build_operator(plane), variance, options)
        return transform_images(_combine_sets(result, [model]), lambda x: x[0])

    return map_slices(recover_index, job.scan.stack_shape[: -1 if job.has_planes else None], options)


def preview_mri(
    kspace: Any,
    mask: Any = None,
    maps: Any = None,
    coordinates: Any = None,
    shape: Shape | None = None,
    *,
    ndim: int = 2,
    calibration: Any = None,
    map_sets: int | None = None,
    noise_var: float | None = None,
) -> tuple[Array, dict[str, Any]]:
    """Reconstruct the middle slice or frame linearly, with no prior. The arguments are those of `reconstruct_mri`.

    Returns:
        The complex `(height, width)` image, and "noise_var", "map_sets", "virtual_coils" and "acceleration".
    """
    job = _check_job(kspace, mask, maps, coordinates, shape, ndim, calibration, map_sets, noise_var is None)
    index = tuple(length // 2 for length in job.scan.stack_shape)
    plane = job.scan.get_plane(index)
    if job.has_planes:
        model = _Volume.build(job, index[:-1]).calibrate(index[-1])
    else:
        model = job.calibrate(index, plane, job.measure_coils([plane]))
    if noise_var is None:
        noise_var = compute_row_rms(coils.select_noise_samples(plane).reshape(1, -1)).item() ** 2
    operator = model.build_operator(plane)
    y = model.mix_samples(plane)[None].astype(np.complex64)
    pixel_power = (compute_row_rms(y).item() ** 2 or 1) * operator.shape[0] / operator.shape[1]
    noise_share = checks.check_number("noise_var", noise_var, 0) / pixel_power
    # The Wiener filter of a white signal. An image has less detail than that, so the solve also stops at the noise.
    ridge = max(noise_share, _MIN_PREVIEW_RIDGE) * operator.mean_column_power
    tolerance = float(np.clip(0.2 * noise_share**0.5, 3e-3, 3e-2))
    images = operator.solve_regularized(y, ridge, tolerance).reshape(1, *model.support.shape)
    image = _combine_images(images, model.phase[0])[0]
    learned = _describe_models([model]) | {"noise_var": noise_var}
    learned["acceleration"] = prod(plane.shape) / plane.samples.shape[1]
    return get_device(kspace).convert(image if image.ndim == 2 else image[len(image) // 2]), learned


@dataclass(frozen=True)
class _Job:
    """The validated arguments."""

    scan: Scan
    has_planes: bool  # Whether the last stack axis belongs to one signal.
    maps: Array | None  # (*stack, sets, coils, *shape)
    reference_scan: Scan | None
    set_count: int | None
    whitens: bool

    def measure_coils(self, planes: Sequence[Plane]) -> CoilStatistics:
        statistics = coils.measure_coils(planes)
        return statistics if self.whitens else statistics._replace(noise_covariance=np.eye(self.scan.coil_count))

    def calibrate(self, index: Index, plane: Plane, statistics: CoilStatistics) -> CoilModel:
        maps = None if self.maps is None else self.maps[index]
        reference_scan = None if self.reference_scan is None else self.reference_scan.get_plane(index)
        return coils.calibrate_coils(plane, statistics, maps, reference_scan, self.set_count)


def _check_job(
    kspace: Any,
    mask: Any,
    maps: Any,
    coordinates: Any,
    shape: Shape | None,
    ndim: int,
    calibration: Any,
    map_sets: int | None,
    whitens: bool,
) -> _Job:
    checks.check_choice("ndim", ndim, (2, 3))
    checks.check_choice("map_sets", map_sets, (None, 1, 2))
    shape = None if shape is None else checks.check_shape("shape", shape)
    if shape is not None and len(shape) not in (2, 3):
        raise ValueError(f"shape must be the image's (height, width) or (depth, height, width), got {shape}")
    if mask is not None and coordinates is not None:
        raise ValueError("mask and coordinates are alternatives: give one of them, got both")
    if maps is not None and calibration is not None:
        raise ValueError("maps and calibration are alternatives: give one of them, got both")
    maps = None if maps is None else checks.check_array("maps", maps)
    if coordinates is None:
        scan = check_cartesian_scan(kspace, mask, len(shape or (1, 1)))
        if shape not in (None, scan.shape):
            raise ValueError(f"shape must be that of Cartesian kspace, {scan.shape}, got {shape}")
    else:
        scan = check_trajectory_scan(kspace, coordinates, shape, np.shape(maps), ndim == 3)
    has_planes = ndim > len(scan.shape)
    if has_planes and scan.stack_shape[-1:] in ((), (1,)):
        raise ValueError(f"ndim=3 needs at least 2 planes before the coil axis, got kspace of shape {np.shape(kspace)}")
    if map_sets == 2 and scan.coil_count < 2:
        raise ValueError("map_sets=2 needs at least 2 coils, got 1")
    reference_scan = None if calibration is None else _check_reference_scan(calibration, scan)
    return _Job(scan, has_planes, _check_maps(maps, scan, map_sets or 1), reference_scan, map_sets, whitens)


def _check_maps(maps: Array | None, scan: Scan, set_count: int) -> Array | None:
    if maps is None:
        return None
    expected = (*[set_count] * (set_count > 1), scan.coil_count, *scan.shape)
    if (1, *maps.shape)[-len(expected) :] != expected:
        raise ValueError(f"maps must have shape {expected} to match kspace, got {maps.shape}")
    maps = broadcast_argument("maps", maps, scan.stack_shape + expected)
    return maps if set_count > 1 else np.expand_dims(maps, len(scan.stack_shape))


def _check_reference_scan(calibration: Any, scan: Scan) -> Scan:
    reference = check_cartesian_scan(calibration, None, len(scan.shape), "calibration")
    if reference.coil_count != scan.coil_count:
        raise ValueError(f"calibration must have the {scan.coil_count} coils of kspace, got {reference.coil_count}")
    data = broadcast_argument("calibration", reference.data, (*scan.stack_shape, scan.coil_count, *reference.shape))
    return replace(reference, data=data, masks=np.broadcast_to(reference.masks, scan.stack_shape + reference.shape))


def _accepts_channels(options: Options) -> bool:
    """Whether the prior takes an image for each set. A user's function, or a prior of a fixed size, does not."""
    prior = options["prior"]
    if prior is None:
        return True
    is_built_in = isinstance(prior, SignalStep) and not (isinstance(prior, Function) or is_user_defined(prior))
    return is_built_in and (prior.traits.is_recurrent or prior.traits.signal_shape is None)


@dataclass(frozen=True)
class _Volume:
    """The planes of one volume or series."""

    job: _Job
    index: Index
    statistics: CoilStatistics
    shared_model: CoilModel | None  # From the time average, for a series whose sampling changes.

    @staticmethod
    def build(job: _Job, index: Index) -> _Volume:
        count = job.scan.stack_shape[-1]
        numbers = np.unique(np.linspace(0, count, _STATISTICS_PLANE_COUNT + 2)[1:-1].astype(int))
        planes = [job.scan.get_plane((*index, number)) for number in numbers]
        statistics = job.measure_coils(planes)
        sources = job.maps, None if job.reference_scan is None else job.reference_scan.data
        has_own_maps = any(source is not None and (source[index] != source[index][0]).any() for source in sources)
        if job.scan.has_fixed_sampling(index) or has_own_maps or all(map(_has_ample_calibration, planes)):
            return _Volume(job, index, statistics, None)
        average = average_planes([job.scan.get_plane((*index, number)) for number in range(count)])
        return _Volume(job, index, statistics, job.calibrate((*index, 0), average, statistics))

    def get_plane(self, number: int) -> Plane:
        return self.job.scan.get_plane((*self.index, number))

    def calibrate(self, number: int) -> CoilModel:
        return self.shared_model or self.job.calibrate((*self.index, number), self.get_plane(number), self.statistics)


def _has_ample_calibration(plane: Plane) -> bool:
    return plane.mask is not None and espirit.extract_calibration(plane).min_side >= _AMPLE_CALIBRATION_SIDE


def _recover_volume(volume: _Volume, noise_var: Array | None, options: Options) -> Result:
    """Recover in overlapping slabs of whole planes, which are independent in the data."""

    def recover_slab(window: Window, options: Options) -> Result:
        numbers = range(window[0].start, window[0].stop)
        planes = [volume.get_plane(number) for number in numbers]
        models = parallel_map(volume.calibrate, numbers)
        set_count = max(len(model.maps) for model in models)
        models = [model.pad_sets(set_count) for model in models]
        y = np.concatenate(list(map(CoilModel.mix_samples, models, planes, strict=True)))
        if volume.shared_model is None:
            operator = Stacked(list(map(CoilModel.build_operator, models, planes, strict=True)))
            return _combine_sets(recover_slice(y, operator, noise_var, options), models)
        first = models[0].build_operator(planes[0])
        frames = Stacked([first.replace_sampling(plane.mask, plane.coordinates) for plane in planes])
        return _combine_sets(recover_series(y, frames, noise_var, options), models)

    scan = volume.job.scan
    max_plane_count = max(1, MAX_TILE_SIZES[3] // (2 * prod(scan.shape)))
    return map_tiles(recover_slab, plan_tiles(scan.stack_shape[-1:], max_size=max_plane_count), options)


def _combine_sets(result: Result, models: Sequence[CoilModel]) -> Result:
    """The `(planes, *shape)` images in the data's phase, from a result with an image for each plane and set."""
    support = np.stack([model.support for model in models])
    mean = _combine_images(result.mean.reshape(support.shape) * support, np.stack([model.phase[0] for model in models]))
    variance = result.variance.reshape(support.shape)
    # Outside its support the first set is absent to within the noise, and the second is absent.
    variance = np.where(support, variance, np.minimum(variance, result.noise_var))
    variance = variance[:, 0] + np.sum(variance[:, 1:] * support[:, 1:], 1)
    first_set = transform_images(result, lambda image: image.reshape(support.shape)[:, 0])
    return replace(first_set, mean=mean, variance=variance, learned=result.learned | _describe_models(models))


def _combine_images(images: Array, phase: Array) -> Array:
    """The root sum of squares over axis 1, the sets, with the phase of the first."""
    first = images[:, 0]
    if images.shape[1] > 1:
        first = np.hypot.reduce(abs(images), 1) * np.exp(1j * np.angle(first))
    combined: Array = first * phase.astype(images.dtype)
    return combined


def _describe_models(models: Sequence[CoilModel]) -> dict[str, Any]:
    return {"map_sets": len(models[0].maps), "virtual_coils": max(len(model.mixing) for model in models)}
