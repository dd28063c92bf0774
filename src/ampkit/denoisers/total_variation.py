"""Total-variation denoising: exact along a line, and by accelerated dual ascent on an image or volume."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import softmax

from ampkit.backend import checks
from ampkit.backend.arrays import compute_row_power
from ampkit.backend.jit import formula, kernel
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array
from ampkit.denoisers.base import ImageDenoiser, draw_probes, estimate_divergence
from ampkit.denoisers.planes import from_planes, get_spatial_shape, to_planes
from ampkit.operators.wavelet import check_spacing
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
def _compute_primal(noisy: Array, duals: Array, scales: Array, volume: Array) -> None:
    """Add the divergence of `duals`, whose components are those of the last axes, to `noisy`."""
    plane_count, depth, height, width = noisy.shape
    for plane in range(plane_count):
        for z in range(depth):
            for y in range(height):
                row = volume[plane, z, y]
                source = noisy[plane, z, y]
                across = duals[0, plane, z + 1, y + 1]
                down = duals[1, plane, z + 1, y + 1, 1:]
                above = duals[1, plane, z + 1, y, 1:]
                for x in range(width):
                    row[x] = source[x] + scales[0] * (across[x + 1] - across[x]) + scales[1] * (down[x] - above[x])
                if len(scales) == 3:
                    inward = duals[2, plane, z + 1, y + 1, 1:]
                    before = duals[2, plane, z, y + 1, 1:]
                    for x in range(width):
                        row[x] += scales[2] * (inward[x] - before[x])


@formula
def _ascend_row(dual: Array, row: Array, neighbors: Array, step: float, norm: Array) -> None:
    for x in range(len(neighbors)):
        dual[x] += step * (neighbors[x] - row[x])
        norm[x] += dual[x] * dual[x]


@kernel
def _denoise_volume(noisy: Array, weight: float, scales: Array, step_count: int) -> Array:
    """Isotropic total variation of `(planes, depth, height, width)`, with one gradient norm shared by all planes.

    `scales` multiply the differences along the width, the height and, unless it is an image, the depth.
    """
    f = noisy.dtype.type
    plane_count, depth, height, width = noisy.shape
    # Dual variables, with a zero border: the current ones, and those extrapolated by momentum.
    current = np.zeros((len(scales), plane_count, depth + 1, height + 1, width + 1), f)
    extrapolated = np.zeros(current.shape, f)
    volume = np.empty_like(noisy)
    norm = np.empty(width, f)
    steps = scales / f(4 * np.sum(scales**2))
    for iteration in range(step_count):
        _compute_primal(noisy, extrapolated, scales, volume)
        momentum = f(iteration / (iteration + 3))
        for z in range(depth):
            for y in range(height):
                norm[:] = 0
                for plane in range(plane_count):
                    row = volume[plane, z, y]
                    below = volume[plane, z, min(y + 1, height - 1)]
                    _ascend_row(extrapolated[0, plane, z + 1, y + 1, 1:], row, row[1:], steps[0], norm)
                    _ascend_row(extrapolated[1, plane, z + 1, y + 1, 1:], row, below, steps[1], norm)
                    if len(scales) == 3:
                        behind = volume[plane, min(z + 1, depth - 1), y]
                        _ascend_row(extrapolated[2, plane, z + 1, y + 1, 1:], row, behind, steps[2], norm)
                for x in range(width):
                    norm[x] = f(weight) / max(np.sqrt(norm[x]), f(weight))
                for axis in range(len(scales)):
                    for plane in range(plane_count):
                        dual = extrapolated[axis, plane, z + 1, y + 1, 1:]
                        previous = current[axis, plane, z + 1, y + 1, 1:]
                        for x in range(width):
                            value = dual[x] * norm[x]
                            dual[x] = value + momentum * (value - previous[x])
                            previous[x] = value
    _compute_primal(noisy, current, scales, volume)
    return volume


@dataclass(frozen=True)
class TotalVariation(ImageDenoiser[Array | None]):
    """Minimises ½‖x - noisy‖² + `strength` σ TV(x).

    Args:
        strength: None takes the least estimated risk on a line, and 0.62 on an image. On a volume it is lower.
        spacing: The side of a voxel on each spatial axis, in any unit. A difference is divided by it.
    """

    strength: float | None = None
    spacing: tuple[float, ...] | None = None

    @property
    def traits(self) -> StepTraits:
        traits = super().traits
        return replace(traits, defaults=replace(traits.defaults, tolerance=0.07, max_iterations=150))

    def __post_init__(self) -> None:
        checks.check_number("strength", 1 if self.strength is None else self.strength, 0, ends="(]")
        object.__setattr__(self, "spacing", check_spacing(self.spacing))

    def check(self, spec: SignalSpec) -> None:
        get_spatial_shape(spec, self)
        check_spacing(self.spacing, len(spec.shape) - (spec.channel_axis is not None))

    def _create_state(self, batch: Batch) -> Array | None:
        return draw_probes(batch) if len(batch.spec.spatial_axes) > 1 else None

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: Array | None) -> tuple[Array, Array]:
        spec = batch.spec
        std = sigma[:, 0] / (1 + spec.is_complex) ** 0.5
        if state is None:
            return self._apply_to_lines(to_planes(noisy, spec), std, spec)

        shape = get_spatial_shape(spec, self)
        scales = (np.array(shape) > 1) / np.array(self.spacing or 1.0)
        scales = np.array(scales[::-1] / scales.max(), spec.real_dtype)
        # White noise has a gradient in proportion to the norm of the scales.
        strength = self.strength or _IMAGE_STRENGTH * (2 / np.sum(scales**2)) ** 0.5

        def denoise(rows: Array) -> Array:
            stack = to_planes(rows, spec).reshape(len(rows), -1, *(1, *shape)[-3:])
            weights = strength * std * stack.shape[1] ** 0.5
            volumes = parallel_map(
                lambda row: _denoise_volume(stack[row], weights[row], scales, _IMAGE_STEP_COUNT), range(len(rows))
            )
            return from_planes(np.stack(volumes), spec)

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
