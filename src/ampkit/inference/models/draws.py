"""`Result.sample`: posterior draws under the chosen model, conditioned on the measurements."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, ProbeStream, create_probe_rng, draw_gaussian_noise, square_magnitude
from ampkit.backend.types import Array, NamedArrays
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.models.candidates import Model, create_process_executor, get_model
from ampkit.inference.models.system import LinearSystem
from ampkit.operators import DCT, Operator, Wavelet
from ampkit.posterior import FactorizedPosterior, GaussianPosterior, create_posterior
from ampkit.posterior.stationary import FourierGrid
from ampkit.priors.process import GaussianProcess
from ampkit.priors.scalar import GaussBernoulli
from ampkit.priors.sparse import SparseMixture
from ampkit.result import Status

_MIN_DRAW_COUNT = 32  # Fewer would estimate the draws' own variance too roughly.
_BLOCK_ENTRIES = 1 << 22  # Conjugate gradients hold a few arrays of this size.
_ITERATIVE_RESOLUTION = 1e-7  # The smallest noise variance that they resolve, relative to the prior's mean variance.


def create_sampler(system: LinearSystem, y: Array, arrays: NamedArrays) -> PosteriorSampler | None:
    """Return the sampler for the `arrays` that were recovered from `y`, or None if their model has none."""
    has_draws = isinstance(system.problem.step, SparseMixture | GaussBernoulli | GaussianProcess)
    if system.problem.channel is not None or not has_draws:
        return None
    return PosteriorSampler(system, np.array(y, ndmin=2), arrays, y.ndim == 1)


class _Conditioner:
    """Conditions independent Gaussian coefficients in `basis` on the measurements."""

    def __init__(self, system: LinearSystem, basis: Operator | None) -> None:
        self.basis = basis
        self._posterior: GaussianPosterior = create_posterior(system.compose_basis(basis), system.dtype)

    def draw(self, y: Array, variance: Array, noise_var: float, rng: np.random.Generator) -> Array:
        """Return one signal for each row of `y`, under the prior N(0, variance) on the coefficients."""
        if not isinstance(self._posterior, FactorizedPosterior):
            noise_var = max(noise_var, _ITERATIVE_RESOLUTION * variance.mean())
        blocks = np.array_split(y, min(len(y), len(y) * len(variance) // _BLOCK_ENTRIES + 1))
        draws = np.vstack([self._posterior.draw(block, variance, noise_var, rng) for block in blocks])
        return draws if self.basis is None else self.basis.apply_adjoint(draws)


@dataclass(frozen=True)
class PosteriorSampler:
    """Holds what draws need: the problem, the (batch, M) measurements, and the arrays that `Recovery.run` returned."""

    system: LinearSystem
    y: Array
    arrays: NamedArrays
    is_single: bool

    def __call__(self, count: int, seed: int) -> Array:
        mean = self.arrays["mean"]
        conditioners = dict[Model, _Conditioner]()
        draws = np.empty((count, *mean.shape), mean.dtype)
        for index in range(len(mean)):
            model = self._get_model(index)
            if model not in conditioners:
                conditioners[model] = _Conditioner(self.system, self._get_basis(model))
            with np.errstate(all="ignore"):
                rng = create_probe_rng(seed, index, ProbeStream.DRAWS)
                signals = self._draw_signal(index, conditioners[model], count, rng)
            draws[:, index] = signals.reshape(count, *mean.shape[1:])
        draws = np.maximum(draws, 0) if self.system.is_nonnegative else draws
        return draws[:, 0] if self.is_single else draws

    def _get_model(self, index: int) -> Model:
        models = self.arrays.get("learned.model")
        return get_model(self.system.problem) if models is None else Model(models[index])

    def _get_basis(self, model: Model) -> Operator | None:
        spec = self.system.spec
        if model is Model.PROCESS:
            return FourierGrid(spec.shape, spec.spatial_axes, spec.is_complex).H
        if model is get_model(self.system.problem):
            return self.system.problem.basis
        basis_type = Wavelet if model is Model.WAVELET else DCT
        return basis_type(spec.shape, channel_axis=spec.channel_axis)

    @cached_property
    def _process_executor(self) -> PlanExecutor:
        return create_process_executor(self.system.problem)

    def _compute_spectrum(self, index: int, unit: float) -> Array:
        """Fit the process again, as a result does not keep a spectrum for every signal of a batch."""
        process = self._process_executor.run(self.y[index, None], np.array([index]), None, Controls())
        spectrum = (process.learned["amplitude_spectrum"].ravel() / unit) ** 2
        spectrum[0] = 0 if len(self.system.unmeasured_offsets) else spectrum.sum()  # The mean is free.
        return np.asarray(spectrum)

    def _draw_signal(self, index: int, conditioner: _Conditioner, count: int, rng: np.random.Generator) -> Array:
        system = self.system
        fields = {name: values[index] for name, values in self.arrays.items()}
        unit = float(max(abs(fields["mean"]).max(), fields["variance"].max() ** 0.5)) or 1.0
        mean = fields["mean"].ravel().astype(system.dtype) / unit
        variance = fields["variance"].ravel() / unit / unit
        units = np.full((1, 1), unit)
        y = system.scale_measurements(self.y[index, None], units)
        noise_var = (fields["noise_var"] ** 0.5 / system.get_noise_unit(units).item()) ** 2
        noise_var = max(noise_var, system.compute_min_noise_var(self.y[index, None], units).item())

        # The errors of a Gaussian prior with the model's second moments have the posterior's correlations.
        if self._get_model(index) is Model.PROCESS:
            powers = self._compute_spectrum(index, unit)
        elif conditioner.basis is None:
            powers = square_magnitude(mean) + variance
        else:
            powers = square_magnitude(conditioner.basis.apply(mean[None])[0]) + variance.mean()
        zeros = np.zeros((max(count, _MIN_DRAW_COUNT), y.shape[1]), system.dtype)
        errors = conditioner.draw(zeros, powers, noise_var, rng)
        if fields["status"] == Status.UNDETERMINED and len(system.unmeasured_offsets):
            errors += self._draw_offsets(variance, errors, rng)
        error = variance.mean()

        if conditioner.basis is None and "inclusion_probability" in fields:
            probability = fields["inclusion_probability"].ravel().astype(float)
            supports = _draw_supports(probability, (errors * mean.conj()).real, rng)[:count]
            draws = np.empty(supports.shape, system.dtype)
            for draw, factors in zip(draws, supports / (probability + 1e-30), strict=True):
                residual = y - system.operator.apply(factors * mean[None])
                draw[:] = factors * mean + conditioner.draw(residual, factors * powers, noise_var, rng)
            # What remains is error that only a calibration found.
            error = max(error - square_magnitude(draws - mean).mean(), 0) * (fields["status"] != Status.CONVERGED)
            mean = draws
        # One factor for all entries keeps the correlations, and adds the error that other models contribute.
        factor = np.sqrt(error / (square_magnitude(errors).mean() + TINY_DOUBLE))
        return np.asarray(unit * (mean + factor * errors[:count]))

    def _draw_offsets(self, variance: Array, errors: Array, rng: np.random.Generator) -> Array:
        channels = self.system.unmeasured_offsets
        missing = np.maximum(variance - square_magnitude(errors).mean(0), 0) @ channels.T / channels.sum(1)
        offsets = draw_gaussian_noise(rng, (len(errors), len(channels)), errors.dtype) * missing**0.5
        return np.asarray(offsets @ channels)


def _draw_supports(probability: Array, scores: Array, rng: np.random.Generator) -> Array:
    """Include each entry in the share `probability` of the draws: those in which its score is highest.

    The scores carry the correlations, so of two identical columns exactly one tends to be included.
    """
    ranks = scores.argsort(0).argsort(0)
    return np.asarray((ranks + rng.random(scores.shape)) / len(scores) > 1 - probability)
