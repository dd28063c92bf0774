"""MRI reconstruction from Cartesian or non-Cartesian k-space."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from scipy import spatial

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape
from ampkit.imaging import coils
from ampkit.imaging.slices import Index, Options, broadcast_argument, map_slices, recover_slice
from ampkit.inference.transfer import preserve_array_library
from ampkit.operators import Sense
from ampkit.operators.nonuniform import check_coordinates
from ampkit.operators.sense import check_sampling_mask
from ampkit.result import Result


@preserve_array_library
def reconstruct_mri(
    kspace: Any,
    mask: Any = None,
    maps: Any = None,
    coordinates: Any = None,
    shape: Shape | None = None,
    *,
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
            pixel from -0.5 to 0.5.
        shape: The image's `(height, width)`. With `coordinates` the default is that of `maps`, or else the
            largest square that the centre of the trajectory samples at the Nyquist rate.
        noise_var: E|noise|² of one sample, which declares the coils' noise equal and uncorrelated. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If several coils come with neither a calibration region nor `maps`, nothing is sampled, or the
            shapes do not match.
    """
    variance = None if noise_var is None else np.array(checks.check_number("noise_var", noise_var, 0))
    shape = None if shape is None else checks.check_shape("shape", shape)
    if maps is not None:
        maps = checks.check_array("maps", maps)
    if coordinates is None:
        data = coils.check_kspace(kspace)
        stack_shape, coil_count, image_shape = data.shape[:-3], data.shape[-3], data.shape[-2:]
        if shape not in (None, image_shape):
            raise ValueError(f"shape must be that of Cartesian kspace, {image_shape}, got {shape}")
        masks = _find_sampled(data, mask)
    else:
        image_shape = shape or np.shape(maps)[-2:] or _estimate_shape(check_coordinates(coordinates, (1, 1)))
        if len(image_shape) != 2:
            raise ValueError(f"shape must be the image's (height, width), got {image_shape}")
        if mask is not None:
            raise ValueError("mask and coordinates are alternatives: give one of them, got both")
        data, coordinates = _check_trajectory(kspace, check_coordinates(coordinates, image_shape))
        stack_shape, coil_count = data.shape[:-2], data.shape[-2]
    if maps is not None:
        if (1, *maps.shape)[-3:] != (coil_count, *image_shape):
            raise ValueError(f"maps must have shape {(coil_count, *image_shape)} to match kspace, got {maps.shape}")
        maps = broadcast_argument("maps", maps, (*stack_shape, coil_count, *image_shape))

    def recover_index(index: Index, options: Options) -> Result:
        is_sampled = masks[index] if coordinates is None else None
        samples, slice_maps, phase = _calibrate_coils(
            data[index], None if maps is None else maps[index], is_sampled, coordinates, image_shape, variance is None
        )
        # With its slowly varying phase moved into the maps, the image is nearly real, which suits any image prior.
        result = recover_slice(samples, Sense(slice_maps * phase, is_sampled, coordinates), variance, options)
        # Where the maps are zero the object is absent, to within the noise.
        support = slice_maps.any(0)
        pixel_variance = np.where(support, result.variance, np.minimum(result.variance, result.noise_var))
        mean = result.mean * phase.astype(result.mean.dtype) * support
        return replace(result, mean=mean, variance=pixel_variance, _sampler=None)

    return map_slices(recover_index, stack_shape, options)


def _find_sampled(kspace: Array, mask: Any) -> Array:
    """The `(*stack, height, width)` sampling masks."""
    is_sampled = kspace != 0 if mask is None else check_sampling_mask(mask, kspace.shape)
    masks: Array = np.asarray(is_sampled.any(-3))
    if mask is not None and (masks != is_sampled.all(-3)).any():
        raise ValueError(f"mask must be the same for every coil of kspace {kspace.shape}, got shape {np.shape(mask)}")
    if not masks.any((-2, -1)).all():
        raise ValueError("kspace must have a sample in every slice, but one is all zeros or hidden by mask")
    return masks


def _check_trajectory(kspace: Any, coordinates: Array) -> tuple[Array, Array]:
    """`(*stack, coils, samples)` data and `(samples, 2)` coordinates."""
    data, sample_shape = checks.check_array("kspace", kspace), coordinates.shape[:-1]
    for axis in range(data.ndim):
        if data.shape[axis:] == sample_shape or (axis == data.ndim - 1 and data.shape[axis] == prod(sample_shape)):
            return data.reshape(*(data.shape[:axis] or (1,)), -1), coordinates.reshape(-1, 2)
    raise ValueError(f"kspace must have shape (coils, *{sample_shape}) to match coordinates, got {data.shape}")


def _estimate_shape(coordinates: Array) -> Shape:
    """The largest square image for which the trajectory samples twice a calibration region at the Nyquist rate."""
    points = np.unique(coordinates.reshape(-1, 2), axis=0)
    if len(points) > coils.CALIBRATION_SIDE**2 and np.linalg.matrix_rank(points - points[0]) == 2:
        triangles = points[spatial.Delaunay(points).simplices]
        radii = np.linalg.norm(triangles.mean(1), axis=1)
        # A triangle's median edge is the sample spacing, both on a grid and between densely sampled curves.
        spacings = np.median(np.linalg.norm(triangles - np.roll(triangles, 1, 1), axis=2), 1)
        largest_spacings = np.maximum.accumulate(spacings[np.argsort(radii)])
        if (is_enough := np.sort(radii) >= coils.CALIBRATION_SIDE * largest_spacings).any():
            side = 2 * round(0.5 / largest_spacings[is_enough.argmax()])
            return side, side
    raise ValueError("shape must be given: the centre of the trajectory is too sparse to show the field of view")


def _calibrate_coils(
    data: Array, maps: Array | None, is_sampled: Array | None, coordinates: Array | None, shape: Shape, whiten: bool
) -> tuple[Array, Array, Array]:
    """One slice's `(coils, samples)` data and maps in compressed, whitened virtual coils, and its background phase."""
    dtype, phase = np.result_type(data, np.complex64), np.ones(shape)
    samples = data if is_sampled is None else data[:, is_sampled]
    if len(data) == 1:
        return samples.astype(dtype), np.ones((1, *shape), dtype) if maps is None else maps, phase
    frequencies = np.argwhere(is_sampled) / shape - 0.5 if is_sampled is not None else np.asarray(coordinates)
    if maps is None:
        if is_sampled is None:
            calibration = coils.grid_calibration(samples, frequencies, shape)
        else:
            calibration = coils.extract_calibration(data, is_sampled)
        compression = coils.compute_compression(calibration)
        calibration = np.tensordot(compression, calibration, 1)
        maps, eigenvalues = coils.compute_espirit_maps(calibration, shape)
        support, phase = coils.estimate_support_and_phase(calibration, maps, eigenvalues)
        maps = maps * support
    else:
        compression = coils.compute_compression(samples)
        maps = np.tensordot(compression, maps, 1)
    samples = compression.astype(dtype) @ samples
    if whiten:
        whitening = coils.compute_whitening(coils.select_noise_samples(samples, frequencies, is_sampled))
        samples, maps = whitening @ samples, np.tensordot(whitening, maps, 1)
    return samples.astype(dtype), maps.astype(dtype), phase
