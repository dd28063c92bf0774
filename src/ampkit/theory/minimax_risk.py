"""Minimax theory: a denoiser's worst error over signals of a given sparsity is the M/N at which its AMP succeeds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import chdtrc, gammaln

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.denoisers.total_variation import denoise_lines

KINDS = ("soft", "block", "total-variation")


class Minimax(NamedTuple):
    """The worst-case error of a denoiser at its best threshold."""

    mse: float  # Per entry, in units of σ².
    threshold: float  # In units of σ: the `threshold` or `strength` to give the denoiser.


def _create_block_risk(density: float, block: int) -> Callable[[float], float]:
    """The worst signal has its non-zero blocks at infinity. The zero ones cost E(χ - threshold)₊²."""
    mean_norm = 2**0.5 * np.exp(gammaln((block + 1) / 2) - gammaln(block / 2))

    def compute_risk(threshold: float) -> float:
        tail = [chdtrc(block + power, threshold**2) for power in range(3)]
        at_zero = block * tail[2] - 2 * threshold * mean_norm * tail[1] + threshold**2 * tail[0]
        return float(density * (block + threshold**2) + (1 - density) * at_zero) / block

    return compute_risk


def _create_total_variation_risk(density: float) -> Callable[[float], float]:
    """With infinite jumps, the constant runs decouple, and a jump only shifts the end of its run by the strength.

    The worst signal mixes two run lengths with the right mean, so its risk is the concave envelope over lengths
    of a run's risk, which is simulated.
    """
    rng = np.random.default_rng(0)
    lengths = np.unique(np.geomspace(1, 8 / density, 24).round().astype(int))
    noises = [rng.standard_normal((max(100, 30_000 // length), length)) for length in lengths]
    short, long = lengths[:, None], lengths[None, :]
    weight = (1 / density - short) / np.maximum(long - short, 1)
    allowed = (short <= 1 / density) & (1 / density <= long)

    def simulate_run_risk(noise: Array, strength: float, direction: int) -> float:
        shifted = noise.copy()
        shifted[:, 0] += strength
        shifted[:, -1] += direction * strength
        return float((denoise_lines(shifted, np.full(len(shifted), strength))[0] ** 2).sum(1).mean())

    def compute_risk(strength: float) -> float:
        runs = np.array(
            [max(simulate_run_risk(noise, strength, direction) for direction in (-1, 1)) for noise in noises]
        )
        return float(density * ((1 - weight) * runs[:, None] + weight * runs[None, :])[allowed].max())

    return compute_risk


def minimax(density: float, kind: str = "soft", block: int = 5) -> Minimax:
    """Return the least worst-case error of a denoiser, and the tuning that reaches it.

    Args:
        density: The non-zero fraction of entries ("soft"), blocks ("block") or differences ("total-variation").
        kind: The denoiser. The "total-variation" figure is simulated, to about 1%.
        block: The block length, for "block".

    Raises:
        ValueError: If `density` is not in (0, 1], or is below 0.001 for "total-variation".
    """
    checks.check_choice("kind", kind, KINDS)
    is_simulated = kind == "total-variation"
    density = checks.check_number("density", density, 1e-3 if is_simulated else 0, 1, "[]" if is_simulated else "(]")
    length = checks.check_integer("block", block) if kind == "block" else 1
    risk = _create_total_variation_risk(density) if is_simulated else _create_block_risk(density, length)
    max_threshold = 1 + density**-0.5 if is_simulated else length**0.5 + 8
    best = minimize_scalar(risk, bounds=(0, max_threshold), options={"xatol": 2e-2 if is_simulated else 1e-8})
    return Minimax(float(best.fun), float(best.x))


def minimax_transition(rate: float, kind: str = "soft", block: int = 5) -> float:
    """Return the largest density that AMP with the minimax denoiser recovers from M/N = `rate`.

    `kind` and `block` are as for `minimax`. A `rate` outside (0, 1], or too small for any density, raises `ValueError`.
    """
    rate, is_simulated = checks.check_number("rate", rate, 0, 1, "(]"), kind == "total-variation"
    min_density = 1e-3 if is_simulated else 1e-12
    if rate <= (min_rate := minimax(min_density, kind, block).mse):
        raise ValueError(f"rate must be above {min_rate:.3g} for {kind}, got {rate:g}")
    if rate >= minimax(1, kind, block).mse:
        return 1.0
    return float(
        brentq(
            lambda density: minimax(density, kind, block).mse - rate,
            min_density,
            1,
            rtol=2e-3 if is_simulated else 1e-10,
        )
    )


def l1_threshold(rate: float) -> float:
    """Return Donoho and Tanner's K/M: the most non-zero entries per measurement that ℓ1 recovers at M/N = `rate`."""
    return minimax_transition(rate) / rate
