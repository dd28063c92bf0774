"""CT reconstruction from parallel-beam or fan-beam projections."""

from functools import cache
from typing import Any

from ampkit.backend import checks
from ampkit.imaging import sinograms
from ampkit.imaging.slices import Index, Options, broadcast_noise_var, map_slices, recover_slice, transform_images
from ampkit.inference.transfer import preserve_array_library
from ampkit.operators import FanBeam, Radon
from ampkit.result import Result

# The grid's side over the detector's when the object overfills it. Larger leaves less of a bright rim, and is slower.
_TRUNCATED_GRID_FACTOR = 1.4


@preserve_array_library
def reconstruct_ct(
    sinogram: Any,
    angles: Any,
    center: float | None = None,
    size: int | None = None,
    geometry: FanBeam | None = None,
    *,
    flat: Any = None,
    dark: Any = None,
    noise_var: Any = None,
    **options: Any,
) -> Result:
    """Reconstruct attenuation per pixel, in scikit-image's geometry, with the rotation axis at pixel `size // 2`.

    Measurements that are not finite, zero counts and dead detector elements are treated as missing.

    Args:
        sinogram: `(views, detectors)` line integrals, or detector counts if `flat` is given. Stack axes come first.
        angles: `(views,)` angles in radians.
        center: The detector position of the rotation axis. None estimates it, once for a stack.
        size: The side of the result, by default the number of detectors. It sets the field of view; a pixel is
            always one detector element wide.
        geometry: An `operators.FanBeam`, or None for parallel beams.
        flat: Readings with no object, as `compute_line_integrals` takes them.
        dark: Readings with no beam.
        noise_var: The noise variance of the line integrals, as one number or one for each. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If `angles` does not match the views or looks like degrees, or `center` is off the detector.
    """
    values, angles = sinograms.check_sinogram(sinogram, angles)
    if flat is not None:
        values = sinograms.compute_line_integrals(values, flat, dark)
    elif dark is not None:
        raise ValueError("dark must come with flat, got flat=None")
    variance, detector_count = broadcast_noise_var(noise_var, values.shape), values.shape[-1]
    side = detector_count if size is None else checks.check_integer("size", size)
    if center is None:
        center = sinograms.estimate_rotation_center(values, angles, geometry)

    @cache
    def build_operator(grid_size: int) -> Radon:
        return Radon(grid_size, angles, center, geometry, detector_count=detector_count)

    def recover_index(index: Index, options: Options) -> Result:
        is_valid = sinograms.find_valid_measurements(values[index])
        # The grid must hold everything that the rays cross, however little of it is returned.
        is_truncated = sinograms.is_truncated(sinograms.fill_invalid(values[index], is_valid))
        grid_size = max(side, round(detector_count * (_TRUNCATED_GRID_FACTOR if is_truncated else 1)))
        slice_variance = None if variance is None else variance[index]
        result = recover_slice(values[index], build_operator(grid_size), slice_variance, options, is_valid)
        crop = slice(grid_size // 2 - side // 2, grid_size // 2 - side // 2 + side)
        return transform_images(result, lambda image: image[crop, crop])

    return map_slices(recover_index, values.shape[:-2], options)
