"""A stationary Gaussian process that learns its spectrum from each signal's own measurements."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ampkit.backend.arrays import cast_like
from ampkit.backend.types import Shape
from ampkit.operators.transforms import Mask
from ampkit.posterior.stationary import FourierGrid, create_stationary_posterior
from ampkit.priors.base import Prior
from ampkit.priors.spectrum import Spectrum, SpectrumModel
from ampkit.steps import MIN_POWER, Batch, Estimate, Evidence, IterationDefaults, SignalSpec, StepTraits

_FIXED_POINT_STEP_COUNT = 12  # In `denoise`: accuracy against time.


@dataclass(frozen=True)
class GaussianProcess(Prior[Spectrum]):
    """A stationary signal, real or complex, with any number of axes and a free mean.

    The spectrum is learned from the measurements: a smooth background, which may differ between directions, and lines
    at any frequency if the data show them. It suits smooth signals, textures, sound and free induction decays.
    """

    traits = StepTraits(
        is_stationary=True, defaults=IterationDefaults(tolerance=0.05, min_error_bar=2e-3, max_iterations=60)
    )

    def get_spectrum_model(self, spec: SignalSpec) -> SpectrumModel:
        return _build_spectrum_model(spec.shape, spec.spatial_axes, spec.is_complex)

    def initialize_state(self, batch: Batch) -> tuple[Estimate, Spectrum]:
        return batch.create_estimate(0.0, batch.power), self.get_spectrum_model(batch.spec).initialize(batch.power)

    def step(self, evidence: Evidence, batch: Batch, state: Spectrum) -> tuple[Estimate, Spectrum]:
        """For white evidence. `solver="auto"` conditions the process on the measurements themselves."""
        model = self.get_spectrum_model(batch.spec)
        posterior = create_stationary_posterior(Mask(batch.spec.size), model.grid, batch.spec.seed)
        noise_var = 1 / np.maximum(evidence.precision.astype(float), MIN_POWER)
        moments = posterior.condition(evidence.noisy, state.variances, noise_var)
        estimate = Estimate(moments.mean.astype(batch.spec.dtype), cast_like(moments.variance, evidence.noisy))
        return estimate, model.refit(state, moments)

    def step_to_fixed_point(self, evidence: Evidence, batch: Batch, state: Spectrum) -> Estimate:
        for _ in range(_FIXED_POINT_STEP_COUNT):
            estimate, state = self.step(evidence, batch, state)
        return estimate


@lru_cache(maxsize=4)
def _build_spectrum_model(shape: Shape, spatial_axes: tuple[int, ...], is_complex: bool) -> SpectrumModel:
    return SpectrumModel(FourierGrid(shape, spatial_axes, is_complex))
