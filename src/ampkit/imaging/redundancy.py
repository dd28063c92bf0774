"""The noise level that a scan's redundant measurements show, whatever the object.

A point at radius R moves along the detector by at most R per radian. So at detector frequency f, a sinogram has no
angular harmonic above 2π f R, and the rest of its 2-D spectrum is noise. Unlike the residual of a reconstruction, that
part holds none of the object's texture.
"""

import numpy as np
import scipy.fft

from ampkit.backend.types import Array
from ampkit.operators import FanBeam

_MIN_SAMPLE_COUNT = 200  # The standard deviation is then known to about a tenth.
_INTERPOLATION_ERROR = 0.2  # The share of the views' finest detail by which models of a pixel differ.
_LEAKAGE = 3  # Frequency bins over which the window spreads a component.


def measure_noise_var(views: Array, angles: Array, radius: float, geometry: FanBeam | None) -> float:
    """The noise variance of finite `(rows, views, detectors)` line integrals of an object within `radius` pixels.

    It includes jitter between views. It is infinite if the views are too few or unevenly spaced.
    """
    order = np.argsort(angles)
    steps = np.diff(angles[order])
    if len(steps) < 2 * _LEAKAGE or not np.ptp(steps) < 0.1 * steps.mean():
        return np.inf
    view_count, detector_count = views.shape[-2:]
    speed = radius if geometry is None else radius / max(1 - radius / geometry.orbit_radius, 0.1)
    # Both in bins. The lowest detector frequencies are left out, as they hold the beam's flicker.
    harmonics = abs(np.fft.fftfreq(view_count, 1 / view_count))[:, None]
    frequencies = np.arange(detector_count // 2 + 1)
    bandwidths = (frequencies + _LEAKAGE) / detector_count * speed * view_count * steps.mean()
    is_noise = (harmonics > bandwidths + _LEAKAGE) & (frequencies >= _LEAKAGE)
    if is_noise.sum() * len(views) < _MIN_SAMPLE_COUNT:
        return np.inf
    window = np.outer(np.hanning(view_count), np.hanning(detector_count)).astype(views.dtype)
    rows = views[:: len(views) // 32 + 1]
    powers = [abs(scipy.fft.rfft2(row[order] * window)[is_noise]) ** 2 for row in rows]
    noise_var = np.median(powers) / np.log(2) / np.sum(window**2)  # The median of an exponential distribution.
    return float(noise_var)


def estimate_projector_error(views: Array) -> float:
    """The variance of the error that any model of a pixel makes on `(rows, views, detectors)`, which acts as noise."""
    second_differences = np.diff(views[:: len(views) // 32 + 1], 2)
    return _INTERPOLATION_ERROR**2 * float(np.sum(second_differences**2)) / (6 * max(second_differences.size, 1))
