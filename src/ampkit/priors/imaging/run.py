"""One signal's passes of a Gaussian linear step and the recurrent network, behind any sensor."""

from math import exp

import numpy as np

from ampkit.backend.arrays import create_probe_rng, square_magnitude
from ampkit.backend.devices import to_numpy
from ampkit.backend.types import Array
from ampkit.noise.sensor import Sensor
from ampkit.priors.imaging.calibration import RunSummary
from ampkit.priors.imaging.layout import PlaneLayout, combine_orientations, replace_unmeasured_planes
from ampkit.priors.imaging.network import Network
from ampkit.priors.imaging.orientation import Orientation
from ampkit.priors.imaging.pass_state import LinearResponse
from ampkit.priors.imaging.refinement import fit_point_sources, remove_haze
from ampkit.steps import Estimate

# Of conjugate gradients in each pass. The first residuals are mostly low frequencies, at which a loose solve stops.
# Later, the next pass corrects what a solve leaves.
_SOLVE_TOLERANCES = 1e-2, 1.5e-2, 2e-2, 4e-2
# An operator whose non-zero eigenvalues spread more than this amplifies noise that the network does not expect. There a
# given noise level is used only while the network's own estimate is within the second factor of it.
_MAX_FLAT_DISPERSION = 1.2
_MAX_NOISE_EXCESS = 1.5
# A network's iterates end by fluctuating. After this pass they are averaged, with weights that fall by this power.
_FIRST_AVERAGED_PASS = 5
_WEIGHT_EXPONENT = 0.7
_MEASURED_NOISE_MARGIN = 1.2  # A residual within this factor of a frame's own noise is left as it is.
_MIN_DARK_SHARE = 0.05  # Where more of an estimate is at its lower bound, the last step must respect that bound.
_PEAK_VARIANCE_WEIGHT = 0.62  # Of both parts of the variance. Simulated frames' errors fit equal weights best.
_MAX_FREE_OFFSET_RESPONSE = 1e-4  # Of AᴴA to a constant, where that is rounding.
_MAX_FINAL_GAIN = 30.0  # Of the last correction. A larger one would amplify any noise that was missed.


class ImageRun:
    """Signals and measurements are single rows in working units, and variances are those of the weighted noise.

    A volume has one linear step. The network then runs across each axis, and the next pass starts from their mean.

    Args:
        network: The recurrent network.
        layout: The signal's.
        sensor: The measurements.
        start: The first estimate, to which the constant that best explains its residual is added.
        index: Seeds the probe.

    Attributes:
        corrected: The estimate after the last linear step.
        residual_power: The mean square of the residual before that step.
        corrected_power: The same after it.
    """

    corrected: Array
    residual_power: float
    corrected_power: float

    def __init__(self, network: Network, layout: PlaneLayout, sensor: Sensor, start: Array, index: int) -> None:
        self.sensor = sensor
        self._layout = layout
        spec = layout.spec
        self._part_count = 1 + spec.is_complex
        operator = sensor.operator
        backprojection = layout.to_planes(operator.apply_adjoint(sensor.y - operator.apply(start)))
        signs = 1 - 2 * create_probe_rng(spec.seed, index).integers(0, 2, tuple(backprojection.shape), np.int8)
        probe = layout.network_device.convert(signs.astype(np.float32))
        self._probe = layout.to_signal(probe)
        self._measured_probe = operator.apply(self._probe)
        self._probed_operator = operator
        # Zero-filled data has rows that measure nothing, and carry no noise either.
        is_measured = square_magnitude(sensor.y) + square_magnitude(self._measured_probe)
        self._measurement_count = max(int(np.count_nonzero(to_numpy(is_measured))), 1)
        ones = 1 + 0 * start
        initial = backprojection, layout.to_planes(ones if spec.is_complex else operator.apply_normal(ones))
        self._has_free_offset = float(abs(initial[1]).max()) < _MAX_FREE_OFFSET_RESPONSE
        rate = self._measurement_count / spec.size
        self._orientations = [Orientation(network, layout, axis, rate, probe, initial) for axis in layout.normal_axes]
        # A plane that nothing measures, as behind a dead detector row, is known only from the planes that cross it.
        coverages = [
            abs(initial[1]).mean(tuple({0, 1, 2, 3} - {1 + axis}), keepdims=True) for axis in layout.normal_axes
        ]
        self._are_planes_measured = [values > _MAX_FREE_OFFSET_RESPONSE * values.max() for values in coverages]
        self._solutions: Array | None = None
        self._is_amplifying: bool | None = None
        self._pass_count = 0
        self._variance_history: list[float] = []
        mean, variance, *_ = self._combine_orientations()
        self.estimate = Estimate(mean + start + sensor.offset, variance)

    @property
    def noise_var(self) -> float:
        """The network's own estimate, whether or not it was told one."""
        powers = [to_numpy(orientation.state.noise_std).ravel() ** 2 for orientation in self._orientations]
        return float(np.median(np.concatenate(powers))) * self._part_count

    def run_linear_step(self, mean: Array) -> None:
        """Refit the sensor to `mean`, and find the Gaussian posterior's response to its residual and to the probe."""
        self._mean = mean - self.sensor.offset
        residual = self.sensor.refit(self._mean) if self._pass_count else None
        operator = self.sensor.operator
        if residual is None:
            residual = self.sensor.y - operator.apply(self._mean)
        if operator is not self._probed_operator:
            self._measured_probe = operator.apply(self._probe)
            self._probed_operator = operator
        self._log_gain = float(np.mean([float(part.state.log_gain.mean()) for part in self._orientations]))
        targets = self._layout.device.namespace.concat([residual, self._measured_probe])
        tolerance = _SOLVE_TOLERANCES[min(self._pass_count, len(_SOLVE_TOLERANCES) - 1)]
        self._solutions = operator.solve_regularized(targets, exp(-self._log_gain), tolerance, self._solutions)
        correction = self._solutions[:1, :]
        self.corrected = mean + correction
        self.residual_power = self._compute_power(residual)
        self.corrected_power = self._compute_power(residual - operator.apply(correction))

    def run_network(self, noise_var: float | None) -> None:
        """Turn the last linear step into a new `estimate`. With no `noise_var` the network uses its own."""
        assert self._solutions is not None
        noise_var = self.select_noise_var(noise_var)
        noise_std = None if noise_var is None else (noise_var / self._part_count) ** 0.5
        correction, observed_probe = (self._layout.to_planes(self._solutions[row : row + 1, :]) for row in range(2))
        powers = self.residual_power / self._part_count, self.corrected_power / self._part_count
        response = LinearResponse(correction, observed_probe, *powers)
        previous_planes = self._layout.to_planes(self._mean)
        for orientation in self._orientations:
            orientation.run_pass(previous_planes, response, self._log_gain, noise_std)
        mean, variance, *_ = self._combine_orientations()
        if self._has_free_offset:  # No measurement would stop the network from shifting it in every pass.
            mean = mean - self._layout.device.namespace.mean(mean - self._mean)
        mean = self.sensor.constrain(mean)
        self._pass_count += 1
        self._variance_history.append(float(self._layout.device.namespace.mean(variance)) / self._part_count)
        if self._pass_count > _FIRST_AVERAGED_PASS:
            mean = self._mean + (_FIRST_AVERAGED_PASS / self._pass_count) ** _WEIGHT_EXPONENT * (mean - self._mean)
        self.estimate = Estimate(mean + self.sensor.offset, variance)

    def select_noise_var(self, noise_var: float | None) -> float | None:
        """Return a given `noise_var` if it is safe to use, the sensor's bound if it is exceeded, and otherwise None."""
        if noise_var is None:
            return self.sensor.max_noise_var if self.noise_var > self.sensor.max_noise_var else None
        if self._is_amplifying is None:
            self._is_amplifying = self._compute_dispersion() > _MAX_FLAT_DISPERSION
        is_plausible = self._pass_count > 0 and self.noise_var < _MAX_NOISE_EXCESS**2 * noise_var
        return noise_var if is_plausible or not self._is_amplifying else None

    def remove_excess_residual(self, mean: Array, noise_var: float, error: float) -> tuple[Array, bool]:
        """Return `mean` without the part of its residual that exceeds the noise, and whether a linear step did that.

        `error` is the mean variance of `mean`.
        """
        sensor = self.sensor
        lowered = mean - sensor.offset
        residual = sensor.y - sensor.operator.apply(lowered)
        power = self._compute_power(residual)
        if not power > _MEASURED_NOISE_MARGIN * sensor.noise_var:
            return mean, False
        problem = sensor.operator, sensor.y, lowered, sensor.noise_var
        if sensor.has_dark_background and sensor.noise_var and (sources := fit_point_sources(*problem)) is not None:
            return sources + sensor.offset, False
        dark_count = int(self._layout.device.namespace.count_nonzero(square_magnitude(lowered) < sensor.noise_var))
        if sensor.is_bounded_blur and dark_count > _MIN_DARK_SHARE * self._layout.spec.size:
            return remove_haze(*problem) + sensor.offset, False
        rate = self._measurement_count / self._layout.spec.size
        if self._layout.spec.is_complex:
            # A posterior mean fits part of the noise: its residual is smaller by the variance of A x. The network
            # leaves all of it, and with it a real scan's fine texture.
            noise_var = max(noise_var - error / rate, noise_var / 2)
        excess = power / max(noise_var, _MEASURED_NOISE_MARGIN * sensor.noise_var) - 1
        if not excess > 0:
            return mean, False
        gain = min(excess * rate, _MAX_FINAL_GAIN)
        correction = sensor.operator.solve_regularized(residual, 1 / gain, 0.1)
        return sensor.constrain(lowered + correction) + sensor.offset, True

    def add_peak_variance(self, mean: Array, variance: Array) -> Array:
        """Return `variance` with a share for the bright parts of a photon-limited scene, where a blur hides peaks."""
        sensor = self.sensor
        if not (sensor.is_bounded_blur and sensor.noise is not None and sensor.noise.gain > 0):
            return variance
        xp = self._layout.device.namespace
        power = (mean - sensor.offset) ** 2
        return _PEAK_VARIANCE_WEIGHT * (variance + xp.mean(variance) * power / (xp.mean(power) + 1e-30))

    def summarize(self) -> RunSummary:
        assert self._solutions is not None
        layout = self._layout
        signals = self.estimate.mean, self._probe, self._solutions[:1, :], self._solutions[1:, :]
        mean, probe, correction, observed_probe = (to_numpy(layout.to_planes(values)) for values in signals)
        return RunSummary(
            mean=mean,
            probe=probe,
            observed_probe=observed_probe,
            variance_history=self._variance_history,
            correction_power=float(np.mean(correction**2)),
            noise_var=self.noise_var / self._part_count,
            log_gain=self._log_gain,
            rate=self._measurement_count / layout.spec.size,
            is_complex=layout.spec.is_complex,
            is_weighted=self.sensor.noise_ratio < 1,
        )

    def _combine_orientations(self) -> Estimate:
        estimates = [orientation.get_estimate() for orientation in self._orientations]
        if len(estimates) > 1 and not self._has_free_offset:
            estimates = replace_unmeasured_planes(estimates, self._are_planes_measured)
        return self._layout.to_estimate(*combine_orientations(estimates))

    def _compute_power(self, residual: Array) -> float:
        return float(self._layout.device.namespace.sum(square_magnitude(residual))) / self._measurement_count

    def _compute_dispersion(self) -> float:
        """m₁ m₃ / m₂² for the moments m of the eigenvalues of AᴴA, which is 1 if all that are not zero are equal."""
        backprojected = self.sensor.operator.apply_adjoint(self._measured_probe)
        products = self._measured_probe, backprojected, self.sensor.operator.apply(backprojected)
        first, second, third = map(self._compute_power, products)
        return first * third / second**2
