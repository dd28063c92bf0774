"""Whether any image at all could have given a sinogram in a geometry, judged at a coarse resolution.

Views are redundant at low frequencies, however few they are. So the least-squares residual of a coarse image needs no
prior, is not absorbed by a learned noise level, and is cheap enough to compare several geometries.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ampkit.backend.types import Array
from ampkit.imaging.sinograms import estimate_noise_std, find_support
from ampkit.operators import FanBeam, Radon

_MAX_VIEW_COUNT = 48
_MAX_DETECTOR_COUNT = 40
_SMOOTHING = 1.0  # In coarse elements. It removes the detail that coarse pixels cannot represent.
_RELATIVE_RIDGE = 1e-3
_SOLVE_TOLERANCE = 1e-3
_MIN_RELATIVE_RESIDUAL = 2e-3  # What the coarse model and its solve leave on exact data.


@dataclass(frozen=True)
class CoarseScan:
    """A few smoothed and subsampled views. Centres are positions on the original detector."""

    views: Array  # With a mean square of 1.
    angles: Array
    geometry: FanBeam | None
    spacing: float  # Original detector elements for each coarse one.
    noise_var: float  # The most residual power that noise and the coarse model explain.

    @staticmethod
    def build(views: Array, angles: Array, geometry: FanBeam | None) -> CoarseScan:
        """Reduce finite `(views, detectors)` line integrals."""
        rows = np.linspace(0, len(views) - 1, min(len(views), _MAX_VIEW_COUNT)).round().astype(int)
        selected = views[rows] / (abs(views).max() or 1)
        detector_count = views.shape[1]
        positions = np.linspace(0, detector_count - 1, min(detector_count, _MAX_DETECTOR_COUNT))
        spacing = max(detector_count - 1, 1) / max(len(positions) - 1, 1)
        smooth = ndimage.gaussian_filter1d(selected, _SMOOTHING * spacing, mode="nearest")
        coarse = np.array([np.interp(positions, np.arange(detector_count), view) for view in smooth], np.float32)
        noise_var = estimate_noise_std(selected) ** 2 / (2 * np.pi**0.5 * _SMOOTHING * spacing)
        scale = float(np.sqrt(np.mean(coarse**2))) or 1.0
        if geometry is not None:
            geometry = replace(geometry, detector_spacing=geometry.detector_spacing * spacing)
        return CoarseScan(
            coarse / scale, angles[rows], geometry, spacing, noise_var / scale**2 + _MIN_RELATIVE_RESIDUAL**2
        )

    def compute_residual_power(self, center: float) -> float:
        """The mean squared residual of the best image, relative to that of the views."""
        angles = self.angles
        detector_count = self.views.shape[1]
        coarse_center = min(center / self.spacing, detector_count - 1)
        # Smoothing widens the object, so the support is that of a wider detector.
        padded = np.pad(self.views, ((0, 0), (2, 2)), "edge")
        support = find_support(padded, angles, coarse_center + 2, self.geometry, noise_std=self.noise_var**0.5)
        operator = Radon(
            len(support), angles, coarse_center, self.geometry, detector_count=detector_count, support=support
        )
        y = self.views.reshape(1, -1)
        image = operator.solve_regularized(y, _RELATIVE_RIDGE * len(angles), _SOLVE_TOLERANCE)
        return float(np.mean((y - operator.apply(image)) ** 2)) + _MIN_RELATIVE_RESIDUAL**2

    def search_center(self) -> tuple[float, float]:
        """The most consistent centre in the middle half of the detector, and a rough standard error."""
        last_position = (self.views.shape[1] - 1) * self.spacing
        candidates, step = np.linspace(0.25 * last_position, 0.75 * last_position, 7, retstep=True)
        best = int(np.argmin([self.compute_residual_power(center) for center in candidates]))
        if best in (0, len(candidates) - 1):
            return 0.0, np.inf
        # The minimum is shallow, and the residual ripples with the pixel grid, so a parabola is fitted to it.
        shifts = np.linspace(-step, step, 9)
        powers = [self.compute_residual_power(candidates[best] + shift) for shift in shifts]
        (curvature, slope, level), covariance = np.polyfit(shifts, powers, 2, cov=True)
        if abs(slope) >= 2 * curvature * step:
            return 0.0, np.inf
        independent_count = self.views.size / 8  # Of the smoothed residuals.
        variance = covariance[1, 1] / (2 * curvature) ** 2 + level / (curvature * independent_count)
        return float(candidates[best] - slope / (2 * curvature)), float(variance**0.5)
