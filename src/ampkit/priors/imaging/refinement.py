"""Last steps for a blurred scene that is dark in places, where a linear step would add ringing and haze."""

from math import log

from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import solve_conjugate_gradient

_STEP_COUNT = 7
_ITERATION_COUNT = 40  # Of conjugate gradients, in each step.
_BRIGHTNESS_EXPONENT = 1.5  # 1 is maximum entropy, which is slow. 2 is sparsest, and splits a faint source.
_MAX_MULTIPLICATIVE_STEP_COUNT = 30
_MIN_SHRINKAGE = 0.1  # A pixel at zero could never rise again, so none falls further than this in one step.


def fit_point_sources(operator: Operator, y: Array, mean: Array, noise_var: float) -> Array | None:
    """Return a non-negative `(1, N)` signal of few pixels, if it explains `y` clearly better than `mean` does.

    Stars and beads are sharper than a network makes anything. So each pixel's prior variance is set from its brightness
    and the linear step is repeated, as in FOCUSS (Gorodnitsky and Rao, 1997), which gathers the light in few pixels.
    """
    xp = get_namespace(mean)
    sources = xp.clip(mean, min=0.0)
    for _ in range(_STEP_COUNT):
        peak = xp.max(sources) + noise_var**0.5
        variance = peak**2 * (sources / peak) ** _BRIGHTNESS_EXPONENT + 0.01 * noise_var
        correction = _solve_with_variances(operator, y - operator.apply(sources), variance, noise_var)
        sources = xp.maximum(sources + correction, _MIN_SHRINKAGE * sources)
    old_energy, new_energy = (float(xp.sum(square_magnitude(y - operator.apply(x)))) for x in (mean, sources))
    # The risk inflation criterion (Foster and George, 1994) charges 2 ln N for each pixel that is lit.
    penalty = 2 * log(mean.shape[1]) * int(xp.count_nonzero(sources > 3 * noise_var**0.5))
    return sources if old_energy - new_energy > penalty * noise_var else None


def remove_haze(operator: Operator, y: Array, mean: Array, noise_var: float) -> Array:
    """Return `mean` after Richardson-Lucy steps, which keep it non-negative, until its residual is that of the noise.

    Clipping a linear step's ringing leaves its positive half as a haze, which adds light that `y` does not have.
    """
    xp = get_namespace(mean)
    background = noise_var**0.5 + 1e-3 * float(xp.mean(xp.abs(y)))
    target = xp.clip(y + background, min=0.0)
    coverage = operator.apply_adjoint(xp.ones_like(y))
    coverage = xp.clip(coverage, min=0.0) + 0.01 * xp.max(coverage)
    signal = xp.clip(mean, min=0.0)
    signal = signal + 0.01 * xp.mean(signal)
    for _ in range(_MAX_MULTIPLICATIVE_STEP_COUNT):
        predicted = xp.clip(operator.apply(signal), min=0.0) + background
        if float(xp.mean((target - predicted) ** 2)) <= noise_var:
            break
        factor = 1 + operator.apply_adjoint(target / predicted - 1) / coverage
        signal = signal * xp.clip(factor, min=_MIN_SHRINKAGE) ** 1.5  # Powers below 2 converge, and sooner.
    return signal


def _solve_with_variances(operator: Operator, residual: Array, variance: Array, noise_var: float) -> Array:
    std = get_namespace(variance).sqrt(variance)
    whitened = solve_conjugate_gradient(
        lambda x: std * operator.apply_normal(std * x),
        std * operator.apply_adjoint(residual),
        1e-3,
        lambda x: x / (variance + 30 * noise_var),
        ridge=noise_var,
        max_iterations=_ITERATION_COUNT,
    )
    return std * whitened
