"""Whether a CT scan fits its stated geometry, and which mistake is likely if it does not."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ampkit.backend.types import Array
from ampkit.imaging.consistency import CoarseScan
from ampkit.imaging.rotation import locate_center
from ampkit.operators import FanBeam

# The residual that a right geometry may leave is a share of what varies between views, within these shares of the
# whole sinogram. Beam hardening and drift leave about 0.005 of it on real scans.
_MAX_VARYING_SHARE = 0.25
_MIN_TOLERANCE = 0.02
_MAX_TOLERANCE = 0.05
_MIN_IMPROVEMENT = 2.0  # Another geometry must be this many times as consistent to overrule the stated one.
_MAX_CENTER_ERROR = 1.5  # In pixels, beyond three standard errors of the estimate.


class GeometryCheck(NamedTuple):
    model_error: float  # Above 1 where the geometry is wrong.
    cause: str


def check_scan_geometry(
    views: Array, angles: Array, center: float, geometry: FanBeam | None, is_center_given: bool
) -> GeometryCheck:
    """Compare the stated geometry of finite `(views, detectors)` line integrals with the likely alternatives."""
    scan = CoarseScan.build(views, angles, geometry)
    power = scan.compute_residual_power(center)
    inconsistency = max(power - scan.noise_var, 0) ** 0.5
    varying_rms = float(scan.views.var(0).mean()) ** 0.5
    model_error = inconsistency / min(max(_MAX_VARYING_SHARE * varying_rms, _MIN_TOLERANCE), _MAX_TOLERANCE)
    # Each likely mistake, with the residual power after its correction.
    suspects = []
    if is_center_given:
        estimate = locate_center(views, angles, geometry, allows_search=False)
        center_error = abs(center - estimate.center) / (_MAX_CENTER_ERROR + 3 * estimate.error)
        if (
            center_error > 1
            and (corrected := scan.compute_residual_power(estimate.center)) < power - scan.noise_var / 2
        ):
            model_error = max(model_error, center_error)
            suspects.append((corrected, f"the rotation center is probably {estimate.center:.1f}, not {center:g}"))
    if inconsistency > _MIN_TOLERANCE / 2:
        corrected, cause = min(_list_corrections(views, angles, center, geometry))
        if (improvement := (power / corrected) ** 0.5) > _MIN_IMPROVEMENT:
            model_error = max(model_error, improvement / _MIN_IMPROVEMENT)
            suspects.append((corrected, cause))
    if suspects and min(suspects)[0] < scan.noise_var + _MIN_TOLERANCE**2:
        return GeometryCheck(model_error, min(suspects)[1])
    cause = f"no image explains {inconsistency:.0%} of the sinogram: check the angles' order, their arc and the center"
    return GeometryCheck(model_error, cause if model_error > 1 else "")


def _list_corrections(
    views: Array, angles: Array, center: float, geometry: FanBeam | None
) -> Iterator[tuple[float, str]]:
    """The residual power after correcting each usual mistake, and that mistake."""

    def evaluate(views: Array, angles: Array, fallback_center: float) -> float:
        # A centre that was estimated in the wrong geometry is wrong too.
        estimate = locate_center(views, angles, geometry, allows_search=False)
        coarse = CoarseScan.build(views, angles, geometry)
        power = coarse.compute_residual_power(estimate.center if np.isfinite(estimate.error) else fallback_center)
        return max(power, coarse.noise_var)  # Smoothing across shuffled views would hide their disorder.

    arc = np.ptp(angles) * len(angles) / max(len(angles) - 1, 1)
    for scale in (0.5, 2.0):
        if 0.9 * np.pi < scale * arc < 2.2 * np.pi:  # Only half and full turns are likely.
            cause = f"the angles probably span {np.degrees(scale * arc):.0f} degrees, not {np.degrees(arc):.0f}"
            # A shorter arc is less redundant, and leaves less of any error in the residual.
            yield evaluate(views, scale * angles, center) / min(scale, 1) ** 2, cause
    steps = np.diff(angles)
    if (steps > 0).any() and (steps < 0).any():
        yield evaluate(views, np.sort(angles), center), "the angles are probably not in the order of the views"
    even_angles = np.linspace(0, arc, views.shape[1], endpoint=False)
    cause = "the sinogram is probably transposed: it must be (views, detectors)"
    yield evaluate(views.T, even_angles, len(views) // 2), cause
