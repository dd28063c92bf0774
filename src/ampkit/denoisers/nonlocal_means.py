"""Non-local means, the denoiser of Bayati et al. (2012)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ampkit.backend import checks
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array
from ampkit.denoisers.base import ImageDenoiser, draw_probes, estimate_divergence
from ampkit.denoisers.nonlocal_kernel import apply_nonlocal_means
from ampkit.denoisers.planes import from_planes, get_image_shape, to_planes, variance_from_planes
from ampkit.steps import Batch, SignalSpec, StepTraits


@dataclass(frozen=True)
class NonLocalMeans(ImageDenoiser[Array | None]):
    """Averages each pixel with those nearby whose surrounding patches look alike. Real, complex or colour.

    Args:
        patch: The side of a patch, odd.
        window: The diameter of the round search window, odd.
        strength: Scales the patch distance up to which a pixel has weight.
        weights: "smooth" gives the exact divergence in the same pass. "binary" is the 0/1 rule of
            Bayati et al. (2012), whose divergence takes a second pass.
    """

    patch: int = 5
    window: int = 11
    strength: float = 1.0
    weights: str = "smooth"

    def __post_init__(self) -> None:
        for name, minimum in (("patch", 1), ("window", 3)):
            if checks.check_integer(name, getattr(self, name), minimum, 101) % 2 == 0:
                raise ValueError(f"{name} must be odd, got {getattr(self, name)}")
        checks.check_number("strength", self.strength, 0, ends="(]")
        checks.check_choice("weights", self.weights, ("smooth", "binary"))

    @cached_property
    def traits(self) -> StepTraits:
        traits = replace(super().traits, single_precision=True)
        # Binary weights keep switching, so the step size does not tend to zero.
        return traits if self.weights == "smooth" else replace(traits, defaults=replace(traits.defaults, tolerance=0.4))

    def check(self, spec: SignalSpec) -> None:
        get_image_shape(spec, self)

    def _create_state(self, batch: Batch) -> Array | None:
        return draw_probes(batch) if self.weights == "binary" else None

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: Array | None) -> tuple[Array, Array]:
        if state is not None:
            return estimate_divergence(lambda rows: self._filter(rows, sigma, batch.spec)[0], noisy, sigma, state)
        return self._filter(noisy, sigma, batch.spec)

    def _compute_profile(self, planes: int, standalone: bool) -> tuple[tuple[np.float32, ...], tuple[np.float32, ...]]:
        """Return a patch's 1-D weights, and the kernel's (knee, cutoff, center weight). Tuned on training images."""
        if self.weights == "binary":
            taps, cutoff = np.ones(self.patch), 1 + 5 * self.strength / (self.patch * planes**0.5)
            profile = cutoff, cutoff, 1.0
        else:
            # A wider patch denoises slightly better, but a narrower one preserves more detail for later iterations.
            widening, decay_width, center_weight = (0.11, 3.4, 0.3) if standalone else (0.06, 4.0, 0.45)
            taps = np.exp(-0.5 * ((np.arange(self.patch) - self.patch // 2) / (0.7 + widening * self.patch)) ** 2)
            # More planes average more noise out of a distance, so the decay can be steeper.
            knee = 1 - 0.5 / planes**0.5
            profile = knee, knee + decay_width * self.strength / planes**0.5, center_weight
        return tuple((taps / taps.sum()).astype(np.float32)), tuple(np.array(profile, np.float32))

    def _filter(self, noisy: Array, sigma: Array, spec: SignalSpec) -> tuple[Array, Array]:
        stack = to_planes(noisy, spec)
        count, planes, height, width = stack.shape
        std = (sigma / (1 + spec.is_complex) ** 0.5).astype(np.float32)
        mean, derivatives = np.empty_like(stack), np.empty((count, 1, height, width), np.float32)
        scaled, profile = np.empty(stack.shape[1:], np.float32), self._compute_profile(planes, spec.standalone)
        for row in range(count):
            np.divide(stack[row], std[row], out=scaled)
            cost = planes * width * self.window**2 / 4
            split_kernel(
                apply_nonlocal_means, height, cost, scaled, self.window // 2, *profile, mean[row], derivatives[row, 0]
            )
            mean[row] *= std[row]
        if planes > 1:
            derivatives = np.broadcast_to(derivatives / np.float32(1 + spec.is_complex), stack.shape)
        return from_planes(mean, spec), variance_from_planes(derivatives, spec)
