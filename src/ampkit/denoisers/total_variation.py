"""Total-variation denoising: exact along a line, and by accelerated dual ascent on an image."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from ampkit.backend import checks
from ampkit.backend.arrays import compute_row_power
from ampkit.backend.jit import kernel
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array
from ampkit.denoisers.base import ImageDenoiser, draw_probes, estimate_divergence
from ampkit.denoisers.planes import from_planes, get_image_shape, to_planes
from ampkit.steps import Batch, SignalSpec, StepTraits

_LINE_STRENGTHS = np.geomspace(0.25, 16, 13)  # Candidates for SURE: resolution against time.
_IMAGE_STRENGTH, _IMAGE_STEP_COUNT = 0.62, 25  # Tuned on training images. More steps cost time and gain nothing.


@kernel
def denoise_lines(lines: Array, weights: Array) -> tuple[Array, Array]:
    """Minimise ½‖x - line‖² + weight Σ|xᵢ₊₁ - xᵢ| for each row. Also return its divergence: the number of runs.

    Dynamic programming in linear time: the derivative of the best cost so far is piecewise linear in the last
    value, and each step clips it to ±weight, which drops knots from both ends of a queue and adds one to each.
    """
    size = lines.shape[1]
    result, runs = np.empty_like(lines), np.ones(len(lines))
    knots: Any = np.empty((3, 2 * size + 2))
    knot, slope_jump, intercept_jump = knots[0], knots[1], knots[2]
    lowest, highest = np.empty(size), np.empty(size)
    for row in range(len(lines)):
        line, weight = lines[row], float(weights[row])
        left, right = size + 1, size
        for i in range(size):
            clip, target = (weight if i else 0.0), (weight if i < size - 1 else 0.0)
            slope, intercept = 1.0, -line[i] - clip
            while left <= right and slope * knot[left] + intercept < -target:
                slope, intercept, left = slope + slope_jump[left], intercept + intercept_jump[left], left + 1
            lowest[i] = (-target - intercept) / slope
            top_slope, top_intercept = 1.0, -line[i] + clip
            while left <= right and top_slope * knot[right] + top_intercept > target:
                top_slope, top_intercept, right = (
                    top_slope - slope_jump[right],
                    top_intercept - intercept_jump[right],
                    right - 1,
                )
            highest[i] = (target - top_intercept) / top_slope
            left, right = left - 1, right + 1
            knot[left], slope_jump[left], intercept_jump[left] = lowest[i], slope, intercept + target
            knot[right], slope_jump[right], intercept_jump[right] = highest[i], -top_slope, target - top_intercept
        value = lowest[size - 1]
        result[row, size - 1] = value
        for i in range(size - 2, -1, -1):
            runs[row] += not lowest[i] <= value <= highest[i]
            value = min(max(value, lowest[i]), highest[i])
            result[row, i] = value
    return result, runs


@kernel
def _compute_primal(noisy: Array, down: Array, across: Array, image: Array) -> None:
    for plane in range(len(noisy)):
        for y in range(noisy.shape[1]):
            for x in range(noisy.shape[2]):
                dual = down[plane, y + 1, x] - down[plane, y, x] + across[plane, y, x + 1] - across[plane, y, x]
                image[plane, y, x] = noisy[plane, y, x] + dual


@kernel
def _denoise_image(noisy: Array, weight: float, steps: int) -> Array:
    """Isotropic total variation, with one gradient norm shared by all planes."""
    f = noisy.dtype.type
    planes, height, width = noisy.shape
    # Dual variables, with a zero border: the current ones, and those extrapolated by momentum.
    current, extrapolated = (
        np.zeros((2, planes, height + 1, width + 1), f),
        np.zeros((2, planes, height + 1, width + 1), f),
    )
    image, norm = np.empty_like(noisy), np.empty(width, f)
    for step in range(steps):
        _compute_primal(noisy, extrapolated[0], extrapolated[1], image)
        momentum = f(step / (step + 3))
        for y in range(height):
            below = min(y + 1, height - 1)
            norm[:] = 0
            for plane in range(planes):
                down, across, row, next_row = (
                    extrapolated[0, plane, y + 1],
                    extrapolated[1, plane, y, 1:],
                    image[plane, y],
                    image[plane, below],
                )
                for x in range(width - 1):
                    across[x] += f(0.125) * (row[x + 1] - row[x])
                for x in range(width):
                    down[x] += f(0.125) * (next_row[x] - row[x])
                    norm[x] += down[x] * down[x] + across[x] * across[x]
            for x in range(width):
                norm[x] = f(weight) / max(np.sqrt(norm[x]), f(weight))
            for plane in range(planes):
                for dual, previous in (
                    (extrapolated[0, plane, y + 1], current[0, plane, y + 1]),
                    (extrapolated[1, plane, y, 1:], current[1, plane, y, 1:]),
                ):
                    for x in range(width):
                        value = dual[x] * norm[x]
                        dual[x], previous[x] = value + momentum * (value - previous[x]), value
    _compute_primal(noisy, current[0], current[1], image)
    return image


@dataclass(frozen=True)
class TotalVariation(ImageDenoiser[Array | None]):
    """Minimises ½‖x - noisy‖² + `strength` σ TV(x).

    None takes the least estimated risk on a line, and 0.62 on an image.
    """

    strength: float | None = None

    @property
    def traits(self) -> StepTraits:
        traits = super().traits
        return replace(traits, defaults=replace(traits.defaults, tolerance=0.07, max_iterations=150))

    def __post_init__(self) -> None:
        checks.check_number("strength", 1 if self.strength is None else self.strength, 0, ends="(]")

    def check(self, spec: SignalSpec) -> None:
        get_image_shape(spec, self)

    def _create_state(self, batch: Batch) -> Array | None:
        return draw_probes(batch) if min(get_image_shape(batch.spec, self)) > 1 else None

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: Array | None) -> tuple[Array, Array]:
        spec = batch.spec
        std = sigma[:, 0] / (1 + spec.is_complex) ** 0.5
        if state is None:
            return self._apply_to_lines(to_planes(noisy, spec), std, spec)

        def denoise(rows: Array) -> Array:
            stack = to_planes(rows, spec)
            weights = (self.strength or _IMAGE_STRENGTH) * std * stack.shape[1] ** 0.5
            images = parallel_map(
                lambda row: _denoise_image(stack[row], weights[row], _IMAGE_STEP_COUNT), range(len(rows))
            )
            return from_planes(np.stack(images), spec)

        return estimate_divergence(denoise, noisy, sigma, state)

    def _apply_to_lines(self, stack: Array, std: Array, spec: SignalSpec) -> tuple[Array, Array]:
        count, planes, size = len(stack), stack.shape[1], stack[0, 0].size
        lines, std = stack.reshape(count * planes, size), np.repeat(std, planes)
        strength: Array | float | None = self.strength
        if strength is None:
            trials = (denoise_lines(lines, candidate * std) for candidate in _LINE_STRENGTHS)
            risks = [compute_row_power(mean - lines)[:, 0] * size / std**2 + 2 * runs for mean, runs in trials]
            strength = np.exp(softmax(-np.stack(risks, 1) / (0.3 * size**0.5), 1) @ np.log(_LINE_STRENGTHS))
        mean, runs = denoise_lines(lines, strength * std)
        return from_planes(mean.reshape(stack.shape), spec), runs.reshape(count, -1).mean(1, keepdims=True) / size
