"""`Result.sample`: posterior draws under the chosen model, conditioned on the measurements."""

from dataclasses import dataclass

import numpy as np

from ampkit.backend.arrays import create_probe_rng, draw_gaussian_noise, square_magnitude
from ampkit.backend.types import Array, NamedArrays
from ampkit.inference.models.candidates import Model, get_model
from ampkit.inference.models.conditioning import Conditioner
from ampkit.inference.models.stationary import compute_coefficient_stds
from ampkit.inference.models.system import LinearSystem, Target
from ampkit.operators import DCT, Operator, Wavelet
from ampkit.priors.scalar import GaussBernoulli
from ampkit.priors.sparse import SparseMixture
from ampkit.result import Status

_MIN_DRAW_COUNT = 32  # Fewer would estimate the draws' own variance too roughly.


def create_sampler(system: LinearSystem, y: Array, arrays: NamedArrays) -> PosteriorSampler | None:
    """Return the sampler for the `arrays` that were recovered from `y`, or None if their model has none."""
    if system.problem.channel is not None or not isinstance(system.problem.step, SparseMixture | GaussBernoulli):
        return None
    return PosteriorSampler(system, np.array(y, ndmin=2), arrays, y.ndim == 1)


@dataclass(frozen=True)
class PosteriorSampler:
    """Holds what draws need: the problem, the (batch, M) measurements, and the arrays that `Recovery.run` returned."""

    system: LinearSystem
    y: Array
    arrays: NamedArrays
    is_single: bool

    def __call__(self, count: int, seed: int) -> Array:
        mean, conditioners = self.arrays["mean"], dict[Model, Conditioner]()
        draws = np.empty((count, *mean.shape), mean.dtype)
        for index in range(len(mean)):
            model = self._get_model(index)
            if model not in conditioners:
                conditioners[model] = Conditioner(self.system, self._get_basis(model))
            with np.errstate(all="ignore"):
                signals = self._draw_signal(index, conditioners[model], count, create_probe_rng(seed, index, 9))
            draws[:, index] = signals.reshape(count, *mean.shape[1:])
        draws = np.maximum(draws, 0) if self.system.is_nonnegative else draws
        return draws[:, 0] if self.is_single else draws

    def _get_model(self, index: int) -> Model:
        models = self.arrays.get("learned.model")
        return get_model(self.system.problem) if models is None else Model(models[index])

    def _get_basis(self, model: Model) -> Operator | None:
        problem = self.system.problem
        if model is get_model(problem):
            return problem.basis
        basis_type = Wavelet if model is Model.WAVELET else DCT
        return basis_type(problem.spec.shape, channel_axis=problem.spec.channel_axis)

    def _draw_signal(self, index: int, conditioner: Conditioner, count: int, rng: np.random.Generator) -> Array:
        system, fields = self.system, {name: values[index] for name, values in self.arrays.items()}
        unit = float(max(abs(fields["mean"]).max(), fields["variance"].max() ** 0.5)) or 1.0
        mean, variance = fields["mean"].ravel().astype(system.dtype) / unit, fields["variance"].ravel() / unit / unit
        target = system.create_target(self.y[index, None], np.full((1, 1), unit))
        noise_var = max(
            fields["noise_var"] / target.noise_unit.item() / target.noise_unit.item(), target.min_noise_var.item()
        )
        # The errors of a Gaussian prior with the model's second moments have the posterior's correlations.
        if self._get_model(index) is Model.PROCESS:
            parameters = fields["learned.spectrum_exponent"], fields["learned.spectrum_knee"]
            std = compute_coefficient_stds(system, *parameters, fields["learned.spectrum_std"] / unit)
        elif conditioner.basis is None:
            std = np.sqrt(square_magnitude(mean) + variance)
        else:
            std = np.sqrt(square_magnitude(conditioner.basis.apply(mean[None])[0]) + variance.mean())
        zeros = np.zeros((max(count, _MIN_DRAW_COUNT), target.y.shape[1]), system.dtype)
        errors = conditioner.prepare(std, noise_var)(zeros, rng)
        if fields["status"] == Status.UNDETERMINED and len(system.unmeasured_offsets):
            errors += self._draw_offsets(variance, errors, rng)
        if conditioner.basis is None and "inclusion_probability" in fields:
            probability = fields["inclusion_probability"].ravel().astype(float)
            supports = _draw_supports(probability, (errors * mean.conj()).real, rng)[:count]
            slab_mean, slab_std = mean / (probability + 1e-30), std / np.sqrt(probability + 1e-30)
            draws = [
                self._draw_slab(conditioner, slab_mean * s, slab_std * s, target, noise_var, rng) for s in supports
            ]
            mean, missing = np.vstack(draws), variance.mean() - square_magnitude(np.vstack(draws) - mean).mean()
            is_ambiguous = fields["status"] != Status.CONVERGED and missing > 0
            variance = np.array(missing * is_ambiguous)  # Error that only a calibration found.
        # One factor for all entries keeps the correlations, and adds the error that other models contribute.
        factor = np.sqrt(variance.mean() / (square_magnitude(errors).mean() + 1e-300))
        return np.asarray(unit * (mean + factor * errors[:count]))

    def _draw_offsets(self, variance: Array, errors: Array, rng: np.random.Generator) -> Array:
        channels = self.system.unmeasured_offsets
        missing = np.maximum(variance - square_magnitude(errors).mean(0), 0) @ channels.T / channels.sum(1)
        return np.asarray(
            draw_gaussian_noise(rng, (len(errors), len(channels)), errors.dtype) * missing**0.5 @ channels
        )

    def _draw_slab(
        self,
        conditioner: Conditioner,
        mean: Array,
        std: Array,
        target: Target,
        noise_var: float,
        rng: np.random.Generator,
    ) -> Array:
        return mean + conditioner.prepare(std, noise_var)(target.y - self.system.operator.apply(mean[None]), rng)


def _draw_supports(probability: Array, scores: Array, rng: np.random.Generator) -> Array:
    """Include each entry in the share `probability` of the draws: those in which its score is highest.

    The scores carry the correlations, so of two identical columns exactly one tends to be included.
    """
    ranks = scores.argsort(0).argsort(0)
    return np.asarray((ranks + rng.random(scores.shape)) / len(scores) > 1 - probability)
