"""A series of MRI frames as a sum of images, each times a time course that is learned from the data."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.types import Array
from ampkit.imaging.slices import Options, recover_slice
from ampkit.operators import Operator, Sense
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.stacked import Stacked
from ampkit.result import Result
from ampkit.steps import SignalStep

# A component's error falls more slowly than its amplitude: as this power of it, down to this floor.
_ERROR_EXPONENT, _MIN_RELATIVE_ERROR = 1 / 3, 0.1
_COMPONENT_PASS_COUNT = 7
_BLEND_SIDE = 9  # Pixels over which two estimates are compared.


class TemporalComponents(Operator):
    """`frames` after a `(frames, components)` matrix of time courses. Each component is a channel of the signal.

    Args:
        frames: `Sense` operators with the same maps.
        time_courses: Orthogonal columns, whose norms are the components' expected errors.
    """

    is_complex = complex_signal = True
    is_randomised = False

    def __init__(self, frames: Stacked[Sense], time_courses: Array) -> None:
        *set_shape, height, width = frames.signal_shape[1:]
        channel_count = time_courses.shape[1] * int(np.prod(set_shape))
        super().__init__((channel_count, height, width), frames.shape[0], 0)
        self.frames = frames
        self.time_courses = time_courses
        self._synthesis = Constant(time_courses.astype(complex))
        self._analysis = Constant(self._synthesis.values.conj().T)
        self._powers = square_magnitude(time_courses).sum(0)

    def compute_frames(self, x: Array) -> Array:
        """`(batch, N)` components as the signals of `frames`."""
        return _mix_rows(self._synthesis.match(x), x)

    def compute_frame_variances(self, variance: Array) -> Array:
        """The same for the variances of components whose errors are independent."""
        return _mix_rows(square_magnitude(self.time_courses).astype(variance.dtype), variance)

    def apply(self, x: Array) -> Array:
        return self.frames.apply(self.compute_frames(x))

    def apply_adjoint(self, y: Array) -> Array:
        return _mix_rows(self._analysis.match(y), self.frames.apply_adjoint(y))

    def apply_normal(self, x: Array) -> Array:
        return _mix_rows(self._analysis.match(x), self.frames.apply_normal(self.compute_frames(x)))

    def solve_regularized(
        self, residual: Array, ridge: float, tolerance: float = 1e-2, start: Array | None = None
    ) -> Array:
        # The first component's low frequencies dominate the residual, and would end the solve before the others start.
        return super().solve_regularized(residual, ridge, tolerance / 4, start)

    @property
    def mean_column_power(self) -> float:
        frame_powers = [part.mean_column_power for part in self.frames.parts]
        return float(np.mean(frame_powers @ square_magnitude(self.time_courses)))

    @cached_property
    def mean_spectrum(self) -> Array:
        """The frames' mean sampling density, smoothed and scaled by the maps."""
        return np.sum([part.circulant_spectrum for part in self.frames.parts], 0) / len(self.frames.parts)

    def build_preconditioner(self, ridge: float) -> LinearMap:
        spectra = np.multiply.outer(self._powers, self.mean_spectrum)
        return self.frames.parts[0].build_circulant_preconditioner(spectra, ridge)


def recover_series(y: Array, frames: Stacked[Sense], noise_var: Array | None, options: Options) -> Result:
    """Recover the components, and from there the series as a volume.

    A change of contrast has few components, and each is measured by every frame. Motion has many, and is better
    followed along the time axis. The components' error bars miss it, so it shows where the two results disagree.
    """
    prior = options["prior"]
    if not (isinstance(prior, SignalStep) and prior.traits.is_recurrent) or options.get("start") is not None:
        return recover_slice(y, frames, noise_var, options)
    components = learn_components(frames, y)
    pass_count = min(options.get("max_iterations") or _COMPONENT_PASS_COUNT, _COMPONENT_PASS_COUNT)
    first = recover_slice(y, components, noise_var, options | {"max_iterations": pass_count, "callback": None})
    mean = components.compute_frames(first.mean.reshape(1, -1)).reshape(frames.signal_shape)
    variance = components.compute_frame_variances(first.variance.reshape(1, -1)).reshape(frames.signal_shape)
    return _blend_results(recover_slice(y, frames, noise_var, options | {"start": mean}), mean, variance)


def learn_components(frames: Stacked[Sense], y: Array) -> TemporalComponents:
    """Take the time courses from the principal components of a linear estimate, where every frame samples k-space."""
    frame_count = len(frames.parts)
    y = y[None] / abs(y).max()
    static = TemporalComponents(frames, np.full((frame_count, 1), frame_count**-0.5))
    power = static.mean_column_power
    estimate = static.compute_frames(static.solve_regularized(y, 0.01 * power, 0.08))
    estimate += frames.solve_regularized(y - frames.apply(estimate), 0.3 * power, 0.1)
    density = static.mean_spectrum / static.mean_spectrum.mean() * frames.parts[0].sampling_rate
    spectra = fft.fft2(estimate.reshape(-1, *density.shape)) * (density.clip(max=1) ** 2).astype(np.float32)
    rows = spectra.reshape(frame_count, -1).astype(np.complex128)
    energies, vectors = np.linalg.eigh(rows @ rows.conj().T)
    # An eigenvector's phase is arbitrary. This one leaves its image nearly real.
    images = vectors.conj().T @ estimate.reshape(frame_count, -1)
    phases = np.exp(0.5j * np.angle(np.sum(images**2, 1)))
    phases *= np.where((images.sum(1) / phases).real < 0, -1, 1)
    errors = (energies.clip(0) / energies[-1]) ** (_ERROR_EXPONENT / 2)
    return TemporalComponents(frames, (vectors * phases * errors.clip(_MIN_RELATIVE_ERROR))[:, ::-1])


def _blend_results(result: Result, mean: Array, variance: Array) -> Result:
    """Take the components' estimate wherever `result` agrees with it to within its own error bar."""
    shape = len(result.mean), -1, *result.mean.shape[-2:]

    def compute_local_mean(values: Array) -> Array:
        local_mean: Array = ndimage.uniform_filter(values.reshape(shape).mean(0), (1, _BLEND_SIDE, _BLEND_SIDE))
        return local_mean.reshape(result.mean.shape[1:])

    expected = compute_local_mean(variance.astype(float))
    observed = compute_local_mean(square_magnitude((mean - result.mean).astype(complex)))
    weights = (expected / np.hypot(expected, 2 * observed).clip(np.finfo(float).tiny)) ** 2
    weights = weights.astype(variance.dtype)
    return replace(
        result,
        mean=result.mean + weights * (mean - result.mean),
        variance=result.variance + weights * (variance - result.variance),
    )


def _mix_rows(matrix: Array, signals: Array) -> Array:
    xp = get_namespace(signals)
    count = signals.shape[0]
    rows = xp.astype(xp.reshape(signals, (count, matrix.shape[1], -1)), matrix.dtype, copy=False)
    mixed: Array = xp.reshape(matrix @ rows, (count, -1))
    return mixed
