"""Learning the noise model from frames, by the likelihood of their patches.

A patch's DCT coefficients are Gaussian. Their variance is the noise's, which follows the patch's mean, plus that of a
texture of unknown strength and shape. Noise is what all patches have in common, so flat patches decide it.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from ampkit.backend.types import Array
from ampkit.noise.model import NoiseModel
from ampkit.noise.patches import DCT_MATRIX, MIN_PATCH_COUNT, SIDE, Patches, select_patches

_COEFFICIENT_COUNT = SIDE**2 - 1
_FREQUENCIES = np.indices((SIDE, SIDE)).reshape(2, -1)[:, 1:]
_FLAT_PROBABILITY = 0.3
_OUTLIER_LOG_PROBABILITY = -14.0  # Of a patch of any strength with a flat spectrum, as round a hot pixel.
_WIDTH_RANGE = 0.2, 1.3  # Of the Gaussian filter that correlates the noise. Smoother noise would pass for signal.
_MIN_BOUND_SAMPLE_COUNT = 1000
_MAX_POSSIBLE_EXCESS = 1.5
_START_WIDTHS = 0.45, 0.6, 0.75, 0.9, 1.1
_WHITE_SHARE_RANGE = 1e-5, 0.03
# The log-likelihood that a gain or a correlation must add: in all, for chance, and for each patch, for texture.
_MIN_EVIDENCE = 6.0
_MIN_GAIN_EVIDENCE = 0.15
_MIN_CORRELATION_EVIDENCE = 0.6  # Up to three times this, for a correlation that would remove more of the image.


class _Fit(NamedTuple):
    cost: float
    parameters: Array


@cache
def _build_textures() -> tuple[Array, Array]:
    """Return `(textures, coefficients)` variances relative to the noise, from none up, and their log-probabilities."""
    rows, columns = _FREQUENCIES
    radii = [rows**2 + columns**2, 9 * rows**2 + columns**2, rows**2 + 9 * columns**2]
    shapes = [radii[0] ** -1.0, radii[0] ** -1.6, radii[0] ** -2.4, radii[1] ** -1.6, radii[2] ** -1.6]
    shapes.append(_compute_spectrum(1.5, 1.5, 0)[0])  # Optics leave no fine detail.
    strengths = np.geomspace(0.1, 3e4, 13)
    textures = [np.zeros(_COEFFICIENT_COUNT)] + [strength * x / x.mean() for x in shapes for strength in strengths]
    probabilities = np.full(len(textures), (1 - _FLAT_PROBABILITY) / (len(textures) - 1))
    probabilities[0] = _FLAT_PROBABILITY
    return np.array(textures), np.log(probabilities)


def _compute_spectrum(row_width: float, column_width: float, white_share: float) -> tuple[Array, list[Array]]:
    """Return the variance of each coefficient for filtered noise of variance one, and each axis's autocorrelation."""
    factors = []
    autocorrelations = []
    for width in (row_width, column_width):
        taps = np.exp(-0.5 * (np.arange(1 - SIDE, SIDE) / width) ** 2)
        autocorrelation = np.correlate(taps, taps, "full")[2 * SIDE - 2 :][:SIDE] / (taps @ taps)
        factors.append(((DCT_MATRIX @ linalg.toeplitz(autocorrelation)) * DCT_MATRIX).sum(1))
        autocorrelations.append(autocorrelation)
    return (1 - white_share) * np.outer(*factors).ravel()[1:] + white_share, autocorrelations


class _Likelihood:
    """The parameters are the log-variances at the lowest and at a high level, two widths and the log white share."""

    def __init__(self, patches: Patches) -> None:
        totals = patches.energies.mean(1)
        self.scale = float(np.quantile(totals[totals > 0], 0.1))
        self.energies = (patches.energies / self.scale + 1e-9).astype(np.float32)
        self.low = float(patches.levels.min())
        self.span = float(np.quantile(patches.levels, 0.98) - self.low) or 1.0
        self.positions = (patches.levels - self.low) / self.span
        outlier_likelihoods = -_COEFFICIENT_COUNT / 2 * (1 + np.log(self.energies.mean(1)))
        self.outlier_terms = outlier_likelihoods + _OUTLIER_LOG_PROBABILITY

    def get_spectrum(self, parameters: Array) -> Array:
        if len(parameters) < 3:
            return np.ones(_COEFFICIENT_COUNT)
        return _compute_spectrum(parameters[-3], parameters[-2], np.exp(parameters[-1]))[0]

    def compute_cost(self, parameters: Array) -> tuple[float, Array]:
        """Return the mean negative log-likelihood and its gradient. Without a gain there is one log-variance."""
        textures, log_probabilities = _build_textures()
        level_count = 1 if len(parameters) in (1, 4) else 2
        shares = np.ones((1, 1)) if level_count == 1 else np.stack([1 - self.positions, self.positions])
        parts = np.exp(parameters[:level_count, None]) * shares
        noise = np.maximum(parts.sum(0), 0.5 * np.exp(parameters[:level_count].min()))
        spectrum = self.get_spectrum(parameters)
        precisions = 1 / (spectrum + textures)
        energies = self.energies / noise[:, None].astype(np.float32)
        squares = energies @ precisions.T.astype(np.float32)
        terms = (log_probabilities + np.log(precisions).sum(1) / 2).astype(np.float32) - squares / 2
        outlier_terms = self.outlier_terms + _COEFFICIENT_COUNT / 2 * np.log(noise)
        peaks = np.maximum(terms.max(1), outlier_terms)
        posterior = np.exp(np.maximum(terms - peaks[:, None].astype(np.float32), -40))
        totals = posterior.sum(1) + np.exp(outlier_terms - peaks)
        posterior /= totals[:, None].astype(np.float32)
        cost = np.mean(_COEFFICIENT_COUNT / 2 * np.log(noise) - peaks - np.log(totals))

        slopes = (posterior * (_COEFFICIENT_COUNT - squares)).sum(1) / 2
        gradient = list((parts / noise * slopes).mean(1))
        if len(parameters) > level_count:
            excess = posterior.sum(0)[:, None] - (posterior.T @ energies) * precisions
            spectrum_slopes = (excess * precisions).sum(0) / (2 * len(energies))
            for step in 1e-5 * np.eye(len(parameters))[level_count:]:
                gradient.append((self.get_spectrum(parameters + step) - spectrum) @ spectrum_slopes / 1e-5)
        return float(cost), np.array(gradient)

    def guess_parameters(self, shape: list[float], has_gain: bool) -> list[float]:
        """Complete the spectrum's parameters with levels from the finest coefficients, which texture inflates least."""
        is_fine = np.add(*_FREQUENCIES) >= SIDE - 2
        energies = self.energies[:, is_fine] @ (1 / self.get_spectrum(np.array(shape))[is_fine]) / is_fine.sum()
        if not has_gain:
            return [np.log(np.quantile(energies, 0.4)), *shape]
        low, high = np.quantile(self.positions, [0.15, 0.93])
        ends = np.median(energies[self.positions <= low]), np.median(energies[self.positions >= high])
        return [*np.log(np.maximum(ends, 1e-3 * max(ends))), *shape]

    def minimize_cost(self, start: list[float]) -> _Fit:
        bounds = [(-18.0, 12.0)] * len(start)
        if len(start) > 2:
            bounds[-3:] = [_WIDTH_RANGE, _WIDTH_RANGE, tuple(np.log(_WHITE_SHARE_RANGE))]
        options = {"ftol": 1e-5, "gtol": 0.02, "maxfun": 30}
        result = optimize.minimize(
            self.compute_cost, start, method="L-BFGS-B", jac=True, bounds=bounds, options=options
        )
        return _Fit(float(result.fun), result.x)

    def build_model(self, parameters: Array) -> NoiseModel:
        low_variance, high_variance = self.scale * np.exp(parameters[[0, int(len(parameters) in (2, 5))]])
        gain = float(high_variance - low_variance) / self.span
        model = NoiseModel(gain, float(low_variance) - gain * self.low)
        if len(parameters) < 3:
            return model
        white_share = np.exp(parameters[-1])
        rows, columns = _compute_spectrum(parameters[-3], parameters[-2], white_share)[1]
        correlations = float((1 - white_share) * rows[1]), float((1 - white_share) * columns[1])
        peak_density = float((2 * rows.sum() - 1) * (2 * columns.sum() - 1))
        return model._replace(correlations=correlations, peak_density=peak_density)


def estimate_noise(frames: Array, is_valid: Array | None = None, *, allows_gain: bool = True) -> NoiseModel | None:
    """Return the simplest noise model that real `(..., height, width)` frames support, or None if they are too small.

    Args:
        frames: The measurements, arranged so that neighbours are alike.
        is_valid: Where they were measured, if not everywhere.
        allows_gain: Whether the variance may depend on the signal.
    """
    patches = select_patches(frames, is_valid)
    if len(patches.levels) < MIN_PATCH_COUNT:
        return None
    if not patches.energies.any():
        return NoiseModel(0.0, 0.0)
    likelihood = _Likelihood(patches)
    chance = _MIN_EVIDENCE / patches.independent_count

    def fit_levels(shape: list[float], min_gain_evidence: float) -> _Fit:
        fit = likelihood.minimize_cost(likelihood.guess_parameters(shape, False))
        extended = likelihood.minimize_cost(likelihood.guess_parameters(shape, True)) if allows_gain else fit
        return extended if fit.cost - extended.cost > min_gain_evidence + chance else fit

    white = fit_levels([], _MIN_GAIN_EVIDENCE)
    # The likelihood is flat far from its peak, where any noise passes for texture. So the search starts from a grid.
    has_gain = len(white.parameters) == 2
    starts = [likelihood.guess_parameters([width, width, -7.0], has_gain) for width in _START_WIDTHS]
    start = min(starts, key=lambda parameters: likelihood.compute_cost(np.array(parameters))[0])
    correlated = likelihood.minimize_cost(start)
    alternative = likelihood.build_model(correlated.parameters)
    evidence = white.cost - correlated.cost - chance
    if evidence < _MIN_CORRELATION_EVIDENCE * (1 + 2.5 * max(alternative.correlations)):
        excess = min(alternative.peak_density, _MAX_POSSIBLE_EXCESS) if evidence > 0 else 1.0
        return likelihood.build_model(white.parameters)._replace(possible_excess=excess)
    # Texture is harder to tell from correlated noise, and is often stronger where the image is bright.
    return likelihood.build_model(fit_levels(list(correlated.parameters[-3:]), _MIN_CORRELATION_EVIDENCE).parameters)


def estimate_white_noise(frames: Array) -> NoiseModel:
    """Return a rough level for frames that are too small for patches, from second differences along their long side."""
    axis = -1 if frames.shape[-1] >= frames.shape[-2] else -2
    if frames.shape[axis] < 3:
        return NoiseModel(0.0, 0.0)
    return NoiseModel(0.0, float(np.median(abs(np.diff(frames, 2, axis))) / 0.6745) ** 2 / 6)


def bound_complex_noise(samples: Array) -> float:
    """Return an upper bound on the variance of circular noise. Outer k-space holds little else, so there it is tight.

    The mean power of a run of such noise has a gamma distribution, and a signal only raises its quantiles. A lower
    quantile than the quartile would find the edge of a filtered k-space. Exact zeros were not measured.
    """
    powers = abs(samples[samples != 0]) ** 2
    if powers.size < _MIN_BOUND_SAMPLE_COUNT:
        return np.inf
    means = powers[: powers.size // SIDE**2 * SIDE**2].reshape(-1, SIDE**2).mean(1)
    return float(np.quantile(means, 0.25) * SIDE**2 / special.gammaincinv(SIDE**2, 0.25))
