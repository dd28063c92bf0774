"""Denoisers that shrink entries, blocks or wavelet coefficients towards zero."""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np
from scipy.special import chdtri, softmax

from ampkit.backend import checks
from ampkit.backend.arrays import cast_like, compute_row_mean, square_magnitude
from ampkit.backend.types import Array
from ampkit.denoisers.base import Denoiser, ImageDenoiser
from ampkit.operators.wavelet import Wavelet, check_spacing
from ampkit.steps import Batch, Estimate, Evidence, SignalSpec, StepTraits

_BIN_COUNT = 96  # Resolution of the threshold search against its cost.
_MIN_NOISE_ESTIMATE_SIZE = 256  # A quantile of fewer entries is too noisy.


@cache
def _compute_risk_table(dimension: int) -> tuple[Array, Array]:
    """Norms in units of one part's σ, and SURE for a block of each norm (rows) at each threshold (columns)."""
    grid = np.linspace(0, dimension**0.5 + 5, _BIN_COUNT)
    norm, threshold = grid[:, None], grid[None, :]
    active_risk = threshold**2 + 2 * (dimension - (dimension - 1) * threshold / np.maximum(norm, grid[1]))
    weight = np.clip((norm - threshold) / (4 * grid[1]) + 0.5, 0, 1)  # A soft edge keeps the threshold continuous.
    return grid, weight * active_risk + (1 - weight) * np.minimum(norm, threshold) ** 2


def _choose_threshold(norms: Array, dimension: int) -> Array:
    """Each row's threshold of least SURE, varying smoothly with the data so that the iteration can converge."""
    grid, table = _compute_risk_table(dimension)
    position = np.minimum(norms / cast_like(grid[1], norms), _BIN_COUNT - 1.001)
    lower = position.astype(np.intp)
    upper_weight = (position - lower).ravel()
    lower = (lower + _BIN_COUNT * np.arange(len(norms))[:, None]).ravel()
    upper_counts = np.bincount(lower, upper_weight, len(norms) * _BIN_COUNT)
    counts = np.bincount(lower, minlength=len(upper_counts)) - upper_counts + np.roll(upper_counts, 1)
    risk = counts.reshape(-1, _BIN_COUNT) @ table
    return np.asarray(softmax(-risk / (0.1 * norms.shape[1] ** 0.5 + 1), 1) @ grid[:, None])


def _compute_block_norms(noisy: Array, sigma: Array, block: int) -> tuple[Array, int]:
    """Each block's norm in units of one real part's σ, and its number of real parts."""
    planes = 2 if np.iscomplexobj(noisy) else 1
    energy = square_magnitude(noisy) if block == 1 else square_magnitude(noisy).reshape(len(noisy), -1, block).sum(2)
    return np.sqrt(energy) * cast_like(planes**0.5 / sigma, noisy), planes * block


def _soft_threshold_blocks(noisy: Array, sigma: Array, block: int, threshold: float | None) -> tuple[Array, Array]:
    norms, dimension = _compute_block_norms(noisy, sigma, block)
    cutoff = _choose_threshold(norms, dimension) if threshold is None else threshold * (dimension // block) ** 0.5
    ratio = cast_like(cutoff, norms) / np.maximum(norms, 1e-20)
    gain, derivative = np.maximum(1 - ratio, 0), (ratio < 1) * (1 - ratio * cast_like(1 - 1 / dimension, norms))
    return noisy * np.repeat(gain, block, 1), np.repeat(derivative, block, 1)


class _BlockDenoiser(Denoiser[None]):
    """Acts on runs of `block` consecutive entries."""

    block: int | None

    @property
    def traits(self) -> StepTraits:
        return replace(super().traits, is_separable=True, entry_precision=True)

    def step(self, evidence: Evidence, batch: Batch, state: None) -> tuple[Estimate, None]:
        """Scaling an entry keeps a zero at zero, so evidence of several precisions is scaled to one and back."""
        noisy, precision = evidence
        if precision.shape[1] == 1:
            return super().step(evidence, batch, state)
        is_seen = precision > 0
        seen_share = is_seen.mean(1, keepdims=True)
        level = compute_row_mean(precision) / seen_share
        gains = cast_like(np.sqrt(precision / level), noisy)
        mean, variance, divergence, _ = super().step(Evidence(noisy * gains, level), batch, state)[0]
        assert divergence is not None
        gains = np.where(is_seen, gains, np.inf)
        variance = np.where(is_seen, variance / gains**2, cast_like(batch.power, noisy))
        return Estimate(mean / gains, variance, divergence / seen_share), state

    def check(self, spec: SignalSpec) -> None:
        if self.block is not None and spec.size % self.block:
            raise ValueError(f"block must divide the signal's {spec.size} entries, got {self.block}")

    def estimate_noise_variance(self, noisy: Array, spec: SignalSpec) -> Array | None:
        """From the smallest entries. Signal among them inflates it by up to 1 / (1 - density)², so it is halved."""
        if spec.size < _MIN_NOISE_ESTIMATE_SIZE:
            return None
        planes = 1 + spec.is_complex
        quantile = np.quantile(square_magnitude(noisy), 0.3, 1, keepdims=True).astype(float)
        return np.asarray(quantile * planes / chdtri(planes, 0.7) / 2)


@dataclass(frozen=True)
class BlockSoftThreshold(_BlockDenoiser):
    """Shortens each run of `block` entries by `threshold` × σ. None takes the threshold of least estimated risk."""

    block: int = 4
    threshold: float | None = None

    def __post_init__(self) -> None:
        checks.check_integer("block", self.block)
        checks.check_number("threshold", self.threshold or 0, 0)

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: None) -> tuple[Array, Array]:
        return _soft_threshold_blocks(noisy, sigma, self.block, self.threshold)


@dataclass(frozen=True)
class SoftThreshold(BlockSoftThreshold):
    """Moves each entry towards zero by `threshold` × σ. None takes the threshold of least estimated risk."""

    block: int = field(default=1, init=False, repr=False)


@dataclass(frozen=True)
class JamesStein(_BlockDenoiser):
    """The positive-part James-Stein estimator on each run of `block` entries, or with None on the whole signal."""

    block: int | None = None

    def __post_init__(self) -> None:
        if self.block is not None:
            checks.check_integer("block", self.block, 3)

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: None) -> tuple[Array, Array]:
        block = self.block or batch.spec.size
        norms, dimension = _compute_block_norms(noisy, sigma, block)
        ratio = max(dimension - 2, 0) / np.maximum(norms**2, 1e-20)
        derivative = (ratio < 1) * (1 - ratio * (1 - 2 / dimension))
        return noisy * np.repeat(np.maximum(1 - ratio, 0), block, 1), np.repeat(derivative, block, 1)


_get_wavelet = lru_cache(8)(Wavelet)


@dataclass(frozen=True)
class WaveletShrinkage(ImageDenoiser[None]):
    """Soft-thresholds each detail subband at `threshold` × σ, or with None at its own level of least estimated risk.

    `spacing` is the side of a voxel on each spatial axis, as in `operators.Wavelet`.
    """

    wavelet: str = "sym4"
    levels: int | None = None
    threshold: float | None = None
    spacing: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "spacing", check_spacing(self.spacing))
        Wavelet(2, self.wavelet, self.levels)
        checks.check_number("threshold", self.threshold or 0, 0)

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: None) -> tuple[Array, Array]:
        spec = batch.spec
        transform = _get_wavelet(
            spec.shape, self.wavelet, self.levels, channel_axis=spec.channel_axis, spacing=self.spacing
        )
        coarse, *details = np.split(transform.apply(noisy), transform.edges[1:-1], 1)
        bands = [
            (coarse, np.ones_like(coarse.real)),
            *(_soft_threshold_blocks(band, sigma, 1, self.threshold) for band in details),
        ]
        coefficients, derivatives = (np.concatenate(parts, 1) for parts in zip(*bands, strict=True))
        return transform.apply_adjoint(coefficients), transform.signal_variance(derivatives)
