"""Coil calibration for MRI: compression, noise covariance, sensitivity maps and the object's support."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, ndimage

from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import get_device
from ampkit.backend.types import Array
from ampkit.imaging import espirit
from ampkit.imaging.kspace import Plane, check_cartesian_scan
from ampkit.operators import Sense

# A pixel is air if its eigenvalue and its fraction of the low-resolution image's peak are both below these, and the
# residual shows nothing there. Higher values unfold better, and leave more to the residual.
_MIN_SUPPORT_EIGENVALUE, _MAX_AIR_LEVEL = 0.95, 0.02
_MIN_AIR_FRACTION = 0.05  # Less air does not help to unfold.
_MIN_SECOND_EIGENVALUE = 0.75  # Where a second set of maps applies.
_DETECTION_THRESHOLD = 5.0  # In medians of the residual's image, which Rayleigh noise exceeds once in 3e7 pixels.
_MAX_DISCARDED_ENERGY = 1e-3  # The fraction that coil compression may drop.
_MIN_VIRTUAL_COIL_COUNT, _MAX_VIRTUAL_COIL_COUNT = 8, 16  # Time grows with the count, and so does acceleration.
_NOISE_PIXEL_FRACTION = 0.1  # The quietest pixels, from which the noise covariance is estimated.
_MIN_NOISE_EIGENVALUE = 0.1  # Relative to the mean. It bounds the gain of whitening when the estimate is poor.


class CoilStatistics(NamedTuple):
    """What the planes of a volume or series share."""

    reference: Array  # (coils,): the strongest combination of coils. The image's phase is relative to it.
    noise_covariance: Array  # (coils, coils)


class CoilModel(NamedTuple):
    """`mixing @ samples` measures the sum over the sets of `maps * support * image`."""

    mixing: Array  # (virtual coils, coils): compresses and whitens.
    maps: Array  # (sets, virtual coils, *shape)
    support: Array  # (sets, *shape)
    phase: Array  # Of each set's image at low resolution. The operator's signal lacks it, so it is nearly real.

    def build_operator(self, plane: Plane) -> Sense:
        maps = self.maps * self.support[:, None]
        sets = slice(None) if len(maps) > 1 else 0
        return Sense(maps[sets], plane.mask, plane.coordinates, has_sets=len(maps) > 1, phase=self.phase[sets])

    def mix_samples(self, plane: Plane) -> Array:
        return (self.mixing.astype(plane.samples.dtype) @ plane.samples).ravel()

    def pad_sets(self, set_count: int) -> CoilModel:
        """Append sets that measure nothing, so that all planes of a volume have as many."""
        if set_count == len(self.maps):
            return self
        indices = np.arange(set_count).clip(max=len(self.maps) - 1)
        support = self.support[indices]
        support[len(self.maps) :] = False
        return CoilModel(self.mixing, self.maps[indices], support, self.phase[indices])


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
    scan = check_cartesian_scan(kspace)
    maps = np.ones(scan.data.shape, np.result_type(scan.data, np.complex64))
    for index in np.ndindex(scan.stack_shape) if scan.coil_count > 1 else ():
        calibration = _check_calibration(espirit.extract_calibration(scan.get_plane(index)), "kspace")
        compression = compute_compression(calibration.kspace)
        reference = np.eye(len(compression))[0]
        virtual_maps = espirit.compute_eigenmaps(calibration.mix_coils(compression), scan.shape, reference, 1).maps
        maps[index] = np.tensordot(compression.conj().T, virtual_maps[0], 1)
    return get_device(kspace).convert(maps)


def measure_coils(planes: Sequence[Plane]) -> CoilStatistics:
    noise = np.hstack([select_noise_samples(plane) for plane in planes]).astype(np.complex128)
    reference = compute_compression(np.hstack([plane.samples for plane in planes]))[0].conj()
    return CoilStatistics(reference, noise @ noise.conj().T / noise.shape[1])


def calibrate_coils(
    plane: Plane, statistics: CoilStatistics, maps: Array | None, reference_scan: Plane | None, set_count: int | None
) -> CoilModel:
    """Build the model of `plane` from its `(sets, coils, *shape)` maps, or a reference scan, or else its own centre."""
    calibration = espirit.extract_calibration(plane)
    if maps is None and len(plane.samples) == 1:
        maps = np.ones((1, 1, *plane.shape), np.complex64)
    if maps is None:
        source = calibration if reference_scan is None else espirit.extract_calibration(reference_scan)
        _check_calibration(source, "kspace" if reference_scan is None else "calibration")
        compression = compute_compression(source.kspace)
        reference = compression @ statistics.reference
        maps, eigenvalues = espirit.compute_eigenmaps(source.mix_coils(compression), plane.shape, reference, set_count)
        if calibration.min_side < espirit.MIN_CALIBRATION_SIDE:
            calibration = source
    else:
        compression = compute_compression(plane.samples)
        maps = _mix_maps(compression, maps)
        eigenvalues = None
    images = np.ones((len(maps), *plane.shape), np.complex64)
    if calibration.min_side >= espirit.MIN_CALIBRATION_SIDE:
        coil_images = calibration.mix_coils(compression).compute_images(espirit.compute_positions(plane.shape))
        images = np.sum(maps.conj() * coil_images, 1)
    phases = np.exp(1j * np.angle(images))
    whitening = compute_whitening(compression @ statistics.noise_covariance @ compression.conj().T)
    maps = _mix_maps(whitening, maps).astype(plane.samples.dtype, copy=False)
    if eigenvalues is None:
        return CoilModel(whitening @ compression, maps, np.asarray(maps.any(1)), phases)
    support = eigenvalues > _MIN_SECOND_EIGENVALUE
    magnitude = abs(images[0])
    is_object = (eigenvalues[0] > _MIN_SUPPORT_EIGENVALUE) | (magnitude >= _MAX_AIR_LEVEL * magnitude.max())
    support[0] = ndimage.binary_fill_holes(is_object)
    return _extend_support(CoilModel(whitening @ compression, maps, support, phases), plane)


def _check_calibration(calibration: espirit.Calibration, name: str) -> espirit.Calibration:
    if calibration.min_side < espirit.MIN_CALIBRATION_SIDE:
        raise ValueError(
            f"{name} has no calibration region: coil maps need at least {espirit.MIN_CALIBRATION_SIDE} fully sampled "
            f"lines each way at its centre, got {calibration.kspace.shape[1:]}. Pass maps, or a reference scan as "
            "calibration"
        )
    return calibration


def _mix_maps(matrix: Array, maps: Array) -> Array:
    rows = maps.reshape(*maps.shape[:2], -1)
    mixed: Array = (matrix.astype(np.result_type(maps, np.complex64)) @ rows).reshape(len(maps), -1, *maps.shape[2:])
    return mixed


def _extend_support(model: CoilModel, plane: Plane) -> CoilModel:
    """Add whatever the residual of a linear fit shows in the air, such as an object too small for the calibration."""
    support = model.support.copy()
    is_air = ~support[0]
    y = model.mix_samples(plane)[None]
    if is_air.mean() < _MIN_AIR_FRACTION or not y.any():
        support[0] = True
        return model._replace(support=support)
    y = (y / abs(y).max()).astype(np.complex64)
    operator = model.build_operator(plane)
    residual = y - operator.apply(operator.solve_regularized(y, 2e-3 * operator.mean_column_power, 2e-3))
    unmasked = Sense(model.maps[0], plane.mask, plane.coordinates)
    image = unmasked.solve_regularized(residual, unmasked.mean_column_power, 0.3).reshape(plane.shape)
    is_object = np.zeros(plane.shape, bool)
    for side in (1, 3, 9):
        magnitude = abs(ndimage.uniform_filter(image, side))
        is_object |= is_air & (magnitude > _DETECTION_THRESHOLD * np.median(magnitude[is_air]))
    support[0] |= ndimage.maximum_filter(is_object, 9)
    return model._replace(support=support)


def compute_compression(data: Array) -> Array:
    """The `(virtual coils, coils)` matrix with orthonormal rows that keeps nearly all of `data`, strongest first."""
    rows = data.reshape(len(data), -1) / (abs(data).max() or 1)
    powers, vectors = np.linalg.eigh((rows @ rows.conj().T).astype(np.complex128))
    energy = np.cumsum(powers[::-1])
    count = np.searchsorted(energy, (1 - _MAX_DISCARDED_ENERGY) * energy[-1]) + 1
    compression: Array = vectors[:, ::-1].conj().T[: np.clip(count, _MIN_VIRTUAL_COIL_COUNT, _MAX_VIRTUAL_COIL_COUNT)]
    return compression


def select_noise_samples(plane: Plane) -> Array:
    """`(coils, count)` values in which noise dominates, at the scale of one sample's."""
    scale = abs(plane.samples).max() or 1
    frequencies = plane.compute_frequencies()
    peak = frequencies[square_magnitude(plane.samples / scale).sum(0).argmax()]
    radius = np.linalg.norm(frequencies - peak, axis=1)
    if plane.mask is None:
        return plane.samples[:, radius >= np.quantile(radius, 1 - _NOISE_PIXEL_FRACTION)]
    # High frequencies still hold the edges. In the image domain, flat regions and air are free of those.
    is_high = radius >= np.median(radius)
    kspace = plane._replace(samples=plane.samples * is_high / scale).fill_grid()
    images = fft.ifftn(kspace, axes=range(1, kspace.ndim), norm="forward", overwrite_x=True)
    energy = ndimage.uniform_filter(square_magnitude(images).sum(0), 9, mode="wrap")
    noise: Array = images[:, energy <= np.quantile(energy, _NOISE_PIXEL_FRACTION)]
    return noise * (scale / np.count_nonzero(is_high) ** 0.5)


def compute_whitening(covariance: Array) -> Array:
    """The matrix that decorrelates noise of this `(coils, coils)` covariance, and keeps its mean variance."""
    powers, vectors = np.linalg.eigh(covariance)
    if not powers.mean() > 0:
        return np.eye(len(powers))
    whitening: Array = (vectors / np.sqrt(np.maximum(powers / powers.mean(), _MIN_NOISE_EIGENVALUE))) @ vectors.conj().T
    return whitening
