"""One signal's measurement model: the operator's parameters and the noise, both refitted between passes."""

from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.arrays import as_complex, as_real, cast_like, create_full, is_complex_array
from ampkit.backend.devices import get_device, get_namespace, to_numpy
from ampkit.backend.types import Array
from ampkit.noise.estimation import bound_complex_noise, estimate_noise
from ampkit.noise.frames import Frames
from ampkit.noise.model import NoiseModel
from ampkit.operators.base import Composition, Operator, Scaled
from ampkit.operators.convolution import Convolution
from ampkit.operators.parameters import SensorFit, SupportsParameters
from ampkit.operators.transforms import Mask
from ampkit.operators.weighted import RowWeighted

_MIN_VARIANCE_RATIO = 2.0  # Weights for noise that varies less gain nothing, and slow the linear step.
_MAX_BLUR_ERROR = 0.08  # The residual beyond the noise that a right PSF leaves, over the frame's standard deviation.
_MIN_CONTRAST = 1e-6  # In working units. A constant frame leaves a residual of rounding errors.
_BLUR_CAUSE = "the frame has detail that this PSF cannot produce: it may be too wide, rotated or another instrument's"


class Units(NamedTuple):
    """What the user's signal and measurements were divided by."""

    signal: float
    measurements: float


class KnownNoise(NamedTuple):
    """What the caller said of the noise, in working units. With neither field, its model is learned."""

    model: NoiseModel | None = None
    precisions: Array | None = None  # (M,), in any unit.


class Sensor:
    """`y = operator(x - offset) + white noise` in working units, where AᴴA has a mean eigenvalue of about 1.

    Args:
        source: The user's operator.
        normalized: `source` in working units.
        y: `(1, M)` working measurements.
        units: Theirs and the signal's.
        known: The noise.

    Attributes:
        noise: The noise before weighting, if it is known or the measurements form frames that show it.
        noise_var: The mean variance of `noise` after weighting, or 0.
        noise_ratio: The noise variance after weighting, over its mean before.
        offset: A camera's level of no light, so that the network sees a dark background as zero.
        is_bounded_blur: Whether the measurements are a blur of a signal that does not fall below that level.
        has_dark_background: Whether much of that frame is at that level.
    """

    operator: Operator
    y: Array
    _weighted: RowWeighted | None

    def __init__(self, source: Operator, normalized: Operator, y: Array, units: Units, known: KnownNoise) -> None:
        self._raw_y = y
        self._units = units
        self._precisions = known.precisions
        self._source = source
        self._fit = SensorFit(normalized, y)
        if isinstance(source, SupportsParameters):
            self._fit_parameters(None)
        elif isinstance(source, Composition) and _drops_pixels(source) and not is_complex_array(y):
            self._weight_dropped_pixels(source)
        elif is_complex_array(y) and known.precisions is None:
            self._fit = self._fit._replace(max_noise_var=bound_complex_noise(to_numpy(y)))
        frames = Frames.build(self._source, self._fit.y, self._fit.weights)
        self.noise = known.model
        if frames is not None and known.model is None and known.precisions is None:
            self.noise = estimate_noise(frames.values, frames.is_valid)
        self.noise_var = 0.0
        self.noise_ratio = 1.0
        self.offset = 0.0
        self.is_bounded_blur = False
        self.has_dark_background = False
        self._offset_response: Array | float = 0.0
        self._contrast = 0.0 if frames is None else float(frames.values.var())
        if frames is not None and self.noise is not None and _measures_light(self._source):
            bound, has_background = frames.find_lower_bound(self.noise)
            self._set_offset(bound)
            self.is_bounded_blur = bound is not None and isinstance(self._source, Convolution)
            self.has_dark_background = has_background and self.is_bounded_blur
        predicted = y
        if frames is not None and self.noise is not None and self.noise.gain:
            predicted = get_device(y).convert(frames.smooth_measurements())
        self._has_uneven_noise = self._is_noise_uneven(predicted)
        self._apply_weights(predicted)

    @property
    def max_noise_var(self) -> float:
        """The most that the weighted noise's variance can be, or infinity."""
        return self._fit.max_noise_var * self.noise_ratio

    def refit(self, mean: Array) -> Array:
        """Refit to the `(1, N)` estimate less `offset`, and return its weighted residual."""
        if isinstance(self._source, SupportsParameters):
            self._fit_parameters(mean)
        elif not self._has_uneven_noise:
            return self.y - self.operator.apply(mean)
        predicted = self._fit.operator.apply(mean)
        self._apply_weights(predicted + self._offset_response)
        return self.y - self._weight_rows(predicted)

    def constrain(self, mean: Array) -> Array:
        """Return an estimate, less `offset`, within the physical bound and the support."""
        if self._fit.lower_bound is not None and not is_complex_array(mean):
            mean = get_namespace(mean).clip(mean, min=self._fit.lower_bound)
        return mean if self._fit.support is None else mean * cast_like(self._fit.support.astype(np.float32), mean)

    def compute_model_error(self, residual_power: float) -> float:
        """Return the structured residual over the most that a right model leaves, given its weighted mean square."""
        if self.noise is None or not isinstance(self._source, Convolution):
            return self._fit.model_error
        # The noise that the frame shows directly cannot absorb a wrong PSF, as noise learned from the residual would.
        excess = max(residual_power - 2 * self.noise_var, 0) / self.noise_ratio
        return float((excess / (self._contrast + _MIN_CONTRAST)) ** 0.5 / _MAX_BLUR_ERROR)

    def describe(self, model_error: float) -> dict[str, Any]:
        """Return the entries of `Result.learned`, in the user's units."""
        learned = dict(self._fit.learned)
        if isinstance(self._source, Convolution):
            learned["misfit_cause"] = _BLUR_CAUSE if model_error > 1 else ""
        return learned

    def _fit_parameters(self, mean: Array | None) -> None:
        assert isinstance(self._source, SupportsParameters)
        signal_unit, unit = self._units
        y = to_numpy(self._raw_y)
        has_parts = y.shape[1] > self._source.shape[0]  # A real signal's complex measurements.
        estimate = None if mean is None else to_numpy(mean) * signal_unit
        fit = self._source.fit_parameters((as_complex(y) if has_parts else y) * unit, estimate)
        operator = self._fit.operator
        if mean is None or fit.operator is not self._source:
            operator = Scaled(fit.operator.for_signal(np.iscomplexobj(y)), signal_unit / unit)
        self._source = fit.operator
        corrected = (as_real(fit.y) if has_parts else fit.y) / unit
        self._fit = fit._replace(
            operator=operator,
            y=get_device(self._raw_y).convert(corrected.astype(y.dtype, copy=False)),
            weights=None if fit.weights is None else fit.weights.repeat(1 + has_parts),
            lower_bound=None if fit.lower_bound is None else fit.lower_bound / signal_unit,
            max_noise_var=fit.max_noise_var / unit / unit,
        )

    def _weight_dropped_pixels(self, source: Composition) -> None:
        """A weight of zero keeps the frame's shape, and with it the fast solve of a convolution."""
        self._source = source.inner
        weights = source.outer.apply_adjoint(np.ones((1, source.shape[0]), np.float32))[0]
        if self._precisions is not None:
            self._precisions = source.outer.apply_adjoint(self._precisions[None])[0]
        operator = Scaled(source.inner, self._units.signal / self._units.measurements)
        self._fit = SensorFit(operator, source.outer.apply_adjoint(self._raw_y), weights)

    def _set_offset(self, bound: float | None) -> None:
        if bound is None:
            return
        self._fit = self._fit._replace(lower_bound=0.0)
        if bound:
            ones = create_full((1, self._source.shape[1]), 1.0, np.float32, self._raw_y)
            response = self._fit.operator.apply(ones)
            self.offset = bound / float(to_numpy(response).max())
            self._offset_response = self.offset * response

    def _is_noise_uneven(self, predicted: Array) -> bool:
        if self.noise is None or not self.noise.gain:
            return False
        low, high = np.quantile(to_numpy(self.noise.compute_variances(predicted))[0, ::7], [0.01, 0.999])
        return bool(high > _MIN_VARIANCE_RATIO * low)

    def _apply_weights(self, predicted: Array) -> None:
        """Whiten the noise that `predicted` measurements have."""
        factors = [values for values in (self._precisions, self._fit.weights) if values is not None]
        precisions = self._precisions
        mean_variance = 0.0
        if self.noise is not None:
            variances = to_numpy(self.noise.compute_variances(predicted))[0]
            mean_variance = float(variances.mean())
            if self._has_uneven_noise:
                precisions = 1 / variances
                factors.append(precisions)
        if precisions is not None:
            measured = precisions[precisions > 0]
            self.noise_ratio = float(1 / (measured.mean() * (1 / measured).mean()))
        self.noise_var = mean_variance * self.noise_ratio
        self._weighted = None
        if factors:
            product = np.prod(factors, 0)
            weights = np.sqrt(product / product[product > 0].mean(), dtype=np.float32)
            self._weighted = RowWeighted(self._fit.operator, weights)
        self.operator = self._weighted or self._fit.operator
        self.y = self._weight_rows(self._fit.y - self._offset_response)

    def _weight_rows(self, y: Array) -> Array:
        return y if self._weighted is None else self._weighted.weight_measurements(y)


def _drops_pixels(source: Composition) -> bool:
    is_selection = isinstance(source.outer, Mask) and source.outer.signs is None
    return is_selection and isinstance(source.inner, Convolution) and not source.is_complex


def _measures_light(source: Operator) -> bool:
    """Whether a signal of zero or more gives measurements of zero or more, and a constant signal a constant frame."""
    if isinstance(source, Convolution):
        return not source.is_complex and bool(source.psf.sum() > abs(source.psf).sum() / 2)
    return isinstance(source, Mask)
