"""Error bars for a solver that reports none, from its error on a rescaled copy of its own estimate.

The estimate itself lacks the detail that the operator loses, so recovering it again would show too little error. Images
look alike at every scale: halved in size, the estimate has that detail again, and is a truth that we know.
"""

from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.optimize import nnls

from ampkit.backend.arrays import ProbeStream, create_probe_rng, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.calibration import Calibrator, Trial
from ampkit.inference.outcome import STATUS_CODES, Outcome
from ampkit.result import Status

_ACTIVITY_RADIUS = 1.5  # In pixels. Wider gives steadier but less local error bars.
_COVERAGE_RADIUS = 4.0  # Likewise.
_COVERAGE_RIDGE = 0.1  # A direction with an eigenvalue well above this counts as measured.
_MIN_CALIBRATION_ENTRIES = 2048  # A shorter signal has few edges, so it gets several copies. Each costs a run.
_UNIFORM_SHARE = 0.05  # Of the mean error, spread evenly, as no fit is exact enough to promise an error of zero.


class RegressionCalibrator(Calibrator):
    """Regresses the copy's squared error on local contrast and coverage, and predicts the estimate's."""

    def needs_trial(self, outcome: Outcome) -> Array:
        return outcome.status != STATUS_CODES[Status.DIVERGED]  # A diverged estimate is no guide.

    def synthesize_signals(self, mean: Array, rng: np.random.Generator) -> Array:
        spec = self.problem.spec
        shifts = range(np.clip(_MIN_CALIBRATION_ENTRIES // spec.size, 1, 4))
        image = mean.reshape(spec.shape)
        return np.stack([_halve_image(image, spec.spatial_axes, shift).ravel() for shift in shifts])

    def fit_variance(self, outcome: Outcome, trial: Trial) -> Outcome:
        count, size = outcome.mean.shape
        recovered = (trial.outcome.mean * trial.scale).reshape(count, -1, size)
        errors = trial.errors.reshape(count, -1)
        variance = np.empty(outcome.variance.shape, outcome.variance.dtype)
        for row in range(count):
            features = np.vstack(list(map(self._compute_features, recovered[row])))
            predicted = self._compute_features(outcome.mean[row]) @ nnls(features, errors[row])[0]
            variance[row] = predicted + _UNIFORM_SHARE * predicted.mean()
        return outcome._replace(variance=variance)

    @cached_property
    def _coverages(self) -> list[Array]:
        """Ones, the share of each entry that is unmeasured, and a feature of wide unmeasured regions."""
        spec = self.problem.spec
        operator = self.problem.operator
        rng = create_probe_rng(spec.seed, 0, ProbeStream.COVERAGE)
        probe = rng.choice([-1, 1], (1, spec.size)).astype(spec.dtype)
        response = operator.solve_regularized(operator.apply(probe), _COVERAGE_RIDGE, tolerance=0.1)
        unmeasured = np.clip(1 - (probe * response).real, 0, None).reshape(spec.shape)
        smoothed = gaussian_filter(unmeasured, _COVERAGE_RADIUS, axes=spec.spatial_axes)
        return [np.ones(spec.shape, spec.real_dtype), unmeasured, smoothed**4]

    def _compute_features(self, signal: Array) -> Array:
        spec = self.problem.spec
        image = signal.reshape(spec.shape)
        slopes = sum(square_magnitude(np.gradient(image, axis=axis)) for axis in spec.spatial_axes)
        activity = gaussian_filter(np.broadcast_to(slopes, spec.shape), _ACTIVITY_RADIUS, axes=spec.spatial_axes)
        contrasts = 1, np.sqrt(activity), activity
        return np.stack([(contrast * coverage).ravel() for contrast in contrasts for coverage in self._coverages], 1)


def _halve_image(image: Array, axes: tuple[int, ...], shift: int) -> Array:
    """Average pairs of entries along each axis, and mirror the result back to the full size."""
    for axis in axes:
        image = np.moveaxis(image, axis, 0)
        length = len(image)
        half = (image[0 : length - 1 : 2] + image[1::2]) / 2
        mirrored = np.concatenate([half, half[::-1], half[:1]])[:length]
        image = np.moveaxis(np.roll(mirrored, 7 * shift, 0), 0, axis)
    return image
