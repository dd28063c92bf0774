"""Error bars for an image denoiser, from its error on a rescaled copy of its own estimate.

The estimate itself lacks the detail that the operator loses, so recovering it again would show too little error. Images
look alike at every scale: halved in size, the estimate has that detail again, and is a truth that we know.
"""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.optimize import nnls

from ampkit.backend.arrays import create_probe_rng, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.calibration import Runner, simulate_measurements
from ampkit.inference.outcome import STATUS_CODES, Outcome
from ampkit.result import Status
from ampkit.solvers.problem import Problem

_ACTIVITY_RADIUS, _COVERAGE_RADIUS = 1.5, 4.0  # Pixels. Wider gives steadier but less local error bars.
_COVERAGE_RIDGE = 0.1  # A direction with an eigenvalue well above this counts as measured.
_COVERAGE_TOLERANCE = 0.1  # The coverage is smoothed afterwards.
_MIN_CALIBRATION_ENTRIES, _MAX_COPY_COUNT = 2048, 4  # More gives steadier error bars, and each copy costs a run.
_UNIFORM_SHARE = 0.05  # Of the mean error, spread evenly, as no fit is exact enough to promise an error of zero.


def _recover_copies(
    problem: Problem, outcome: Outcome, y: Array, indices: Array, run: Runner
) -> tuple[Array, Array, Array]:
    """Return the rescaled copies, their recovered means and their variances, each (batch, copies, N)."""
    spec = problem.spec
    axes = spec.spatial_axes
    # A short signal has few edges, whose positions decide its error. So it gets several copies, each shifted.
    copy_count = int(np.clip(_MIN_CALIBRATION_ENTRIES // spec.size, 1, _MAX_COPY_COUNT))
    images = (mean.reshape(spec.shape) for mean in outcome.mean)
    copies = np.stack([_halve_image(image, axes, copy).ravel() for image in images for copy in range(copy_count)])
    rngs = (rng for index in indices for rng in [create_probe_rng(spec.seed, index, 2)] * copy_count)
    unit, noise_std, copy_indices = (x.repeat(copy_count, 0) for x in (outcome.unit, outcome.noise_std, indices))
    cases = zip(copies * unit, noise_std, rngs, strict=True)
    other = run(np.stack([simulate_measurements(problem, *case, y) for case in cases]), copy_indices, None)
    shape, scale = (len(y), copy_count, -1), other.unit / unit
    return copies.reshape(shape), (other.mean * scale).reshape(shape), (other.variance * scale**2).reshape(shape)


def _replace_variance(outcome: Outcome, variance: Array) -> Outcome:
    """A diverged signal keeps its own variance, as its estimate is no guide."""
    has_diverged = (outcome.status == STATUS_CODES[Status.DIVERGED])[:, None]
    return outcome._replace(variance=np.where(has_diverged, outcome.variance, variance))


def calibrate_by_rescaling(problem: Problem, outcome: Outcome, y: Array, indices: Array, run: Runner) -> Outcome:
    """Recover the rescaled copy, regress its squared error on local features, and predict the estimate's."""
    spec, axes = problem.spec, problem.spec.spatial_axes
    copies, means, _ = _recover_copies(problem, outcome, y, indices, run)
    probe = create_probe_rng(spec.seed, 0, 6).choice([-1, 1], (1, spec.size)).astype(spec.dtype)
    response = problem.operator.solve_regularized(problem.operator.apply(probe), _COVERAGE_RIDGE, _COVERAGE_TOLERANCE)
    unmeasured = np.clip(1 - (probe * response).real, 0, None).reshape(spec.shape)
    coverages = np.ones(spec.shape), unmeasured, gaussian_filter(unmeasured, _COVERAGE_RADIUS, axes=axes) ** 4

    def compute_features(signal: Array) -> Array:
        slopes = sum((square_magnitude(np.gradient(signal.reshape(spec.shape), axis=axis)) for axis in axes), 0.0)
        activity = gaussian_filter(np.broadcast_to(slopes, spec.shape), _ACTIVITY_RADIUS, axes=axes)
        return np.stack([(activity**power * coverage).ravel() for power in (0, 0.5, 1) for coverage in coverages], 1)

    variance = np.empty(outcome.variance.shape, outcome.variance.dtype)
    for row, recovered in enumerate(means):
        errors = square_magnitude(recovered - copies[row]).ravel()
        weights = nnls(np.vstack(list(map(compute_features, recovered))), errors)[0]
        predicted = compute_features(outcome.mean[row]) @ weights
        variance[row] = predicted + _UNIFORM_SHARE * predicted.mean()
    return _replace_variance(outcome, variance)


def _halve_image(image: Array, axes: tuple[int, ...], shift: int) -> Array:
    """Average pairs of entries along each axis, and mirror the result back to the full size."""
    for axis in axes:
        length, image = image.shape[axis], np.moveaxis(image, axis, 0)
        half = (image[0 : length - 1 : 2] + image[1::2]) / 2
        image = np.moveaxis(np.roll(np.concatenate([half, half[::-1], half[:1]])[:length], 7 * shift, 0), 0, axis)
    return image
