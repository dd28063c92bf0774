"""The spectrum of a Gaussian process, fitted to the posterior that it gave: a smooth background, times lines."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import fft, sparse
from scipy.special import expit

from ampkit.backend.arrays import TINY_DOUBLE, select_rows
from ampkit.backend.types import Array
from ampkit.posterior.stationary import FourierGrid, Moments

_KNOT_SPACING = 0.6  # In the natural logarithm of the frequency.
# Prior standard deviations of the logarithm of the background. The first two are over a unit of log frequency.
# Each signal refits one common factor of them.
_CURVATURE_STD = 0.5
_SLOPE_STD = 5.0
_EXPONENT_STD = 1.0
_LEVEL_STD = 1e3
_PRIOR_EXPONENT = 1.5  # Of the power law that is expected before any measurement.
_LEVEL_PSEUDO_COUNT = 1.0  # Keeps a signal that noise hides at the limit of detection, and not at zero.
_MIN_LINE_LEVERAGE = 12.0  # Fewer resolved values cannot tell lines from chance.
_MAX_STEP = 5.0  # In the logarithm of the background.
_MIN_STIFFNESS = 0.01
_MOMENTUM = 0.75
_LINE_TEST_STEP = 4  # Before this step, the background's own error would pass for lines.
_LINE_REVIEW_STEP = 8  # At this step, lines are removed if the evidence was higher without them.
_TAIL_INDICES = np.array([2.4, 4, 8, 16])  # The alternatives of the test for lines. A lower index is a heavier tail.
_LINE_TEST_MARGIN = 2.0  # Nats. Few measurements cannot show many lines until these are fitted, so a tie admits them.
_FLOOR_QUANTILE = 0.2
_MAX_CHANCE_RATIO = 6.0  # Of a line that was fitted to white noise, to the background.
_PSEUDO_COUNT_RATIO = 1 / 6  # To the tail index. Less gives sharper lines, and overfits them.


class Background(NamedTuple):
    """One row per signal."""

    knot_values: Array  # (batch, knots): its logarithm.
    last_step: Array  # (batch, knots): their last change.
    stiffness: Array  # (batch,): a factor on their prior precision.
    parameter_count: Array  # (batch,): their effective number, counted as real parameters.


class Spectrum(NamedTuple):
    """One row per signal."""

    variances: Array  # (batch, grid size)
    background: Background
    pseudo_count: Array  # (batch, 1): the background's weight at each frequency. It is infinite without lines.
    cost: Array  # (batch,): the nats by which the fit overstates the log evidence.
    background_evidence: Array  # (batch,): the log evidence before the test for lines.
    best_evidence: Array  # (batch,): the highest log evidence so far.
    step_count: int = 0

    def compute_log_evidence(self, moments: Moments) -> Array:
        """Each iteration bounds it from below. The bound can fall again, as lines sharpen past any gain."""
        return np.asarray(np.maximum(self.best_evidence, moments.log_evidence - self.cost))

    def find_lines(self, moments: Moments) -> Array:
        """Return whether each spectrum has lines that raise the evidence, as far as `moments` give that."""
        gain = self.compute_log_evidence(moments) - self.background_evidence
        return np.asarray(np.isfinite(self.pseudo_count[:, 0]) & ~(gain < _LINE_TEST_MARGIN))


class SpectrumModel:
    """The logarithm of the background is a tensor-product linear spline in the logarithms of the signed frequencies.

    Its prior penalises curvature about a radial power law, which it follows wherever the measurements are silent. Each
    frequency's variance then has an inverse-gamma prior about the background, if a test finds tails that are heavier
    than a Gaussian's. Both are refitted by MacKay's update: the variance times the energy over the leverage.
    """

    def __init__(self, grid: FourierGrid) -> None:
        self.grid = grid
        spacing = _KNOT_SPACING * max(1, len(grid.spatial_axes) - 1)
        longest = max((grid.signal_shape[axis] for axis in grid.spatial_axes), default=1)
        self._bases = list[sparse.csr_array]()
        squared_frequencies = []
        for axis, length in enumerate(grid.signal_shape):
            basis, knots = _build_spline_basis(length, spacing)
            self._bases.append(basis)
            squared_frequencies.append((knots * longest / length * (axis in grid.spatial_axes)) ** 2)
        self._knot_shape = tuple(basis.shape[1] for basis in self._bases)
        # In half-cycles along the signal's longest axis.
        half_cycles = 2 * max((grid.cropped_shape[axis] for axis in grid.spatial_axes), default=1) / longest
        self._knot_frequencies = half_cycles * np.sqrt(reduce(np.add.outer, squared_frequencies)).ravel()
        power_law = -np.log1p((self._knot_frequencies / half_cycles / 2) ** 2) / 2
        self._penalty = _build_penalty(self._knot_shape, spacing, power_law)
        self._prior_mean = _PRIOR_EXPONENT * power_law

    def initialize(self, power: Array) -> Spectrum:
        """Return the prior's power law for signals with the `(batch, 1)` mean square `power`."""
        shape = np.exp(self._interpolate(self._prior_mean[None]))
        scale = power / shape.mean()
        zeros = np.zeros(len(power))
        knot_values = np.log(scale) + self._prior_mean
        background = Background(knot_values, np.zeros_like(knot_values), zeros + 1, zeros)
        no_evidence = np.full(len(power), -np.inf)
        return Spectrum(scale * shape, background, np.full(power.shape, np.inf), zeros, no_evidence, no_evidence)

    def refit(self, spectrum: Spectrum, moments: Moments, *, has_fixed_data: bool = True) -> Spectrum:
        """Return the next spectrum, from the `moments` that `spectrum` gave.

        Without `has_fixed_data`, as behind a channel, the evidence of different steps is not compared.
        """
        log_evidence = spectrum.compute_log_evidence(moments)
        is_exact = bool(np.isfinite(log_evidence).any())
        pseudo_count = spectrum.pseudo_count
        background_evidence = spectrum.background_evidence
        if spectrum.step_count == _LINE_TEST_STEP:
            can_review = is_exact and has_fixed_data
            pseudo_count = _test_lines(self.grid, moments, admits_tie=can_review)
            background_evidence = log_evidence if can_review else background_evidence
        elif spectrum.step_count == _LINE_REVIEW_STEP:
            pseudo_count = np.where((log_evidence <= background_evidence)[:, None], np.inf, pseudo_count)

        background = self._refit_background(spectrum.background, moments)
        variances = np.exp(self._interpolate(background.knot_values))
        cost = background.parameter_count.copy()  # Akaike's criterion.
        if (rows := np.isfinite(pseudo_count[:, 0])).any():
            powers = moments.energies[rows] * spectrum.variances[rows]
            arguments = select_rows((variances, moments.leverages, pseudo_count), rows)
            ratios, line_cost = self._refit_lines(powers, *arguments, is_exact)
            variances[rows] *= ratios
            cost[rows] += line_cost
        step_count = spectrum.step_count + 1
        return Spectrum(variances, background, pseudo_count, cost, background_evidence, log_evidence, step_count)

    def _refit_background(self, background: Background, moments: Moments) -> Background:
        """Take one Newton step on the knot values, with MacKay's bound for the information."""
        information = self._accumulate(moments.leverages) + 1e-12
        gradients = information * np.log((self._accumulate(moments.energies) + 1e-12) / information)
        penalties = background.stiffness[:, None, None] * self._penalty
        gradients += _LEVEL_PSEUDO_COUNT * information / (information.sum(1, keepdims=True) + _LEVEL_PSEUDO_COUNT)
        deviations = background.knot_values - self._prior_mean
        gradients -= np.matvec(penalties, deviations)
        covariances = np.linalg.inv(penalties + information[:, :, None] * np.eye(len(self._penalty)))
        step = add_momentum(np.matvec(covariances, gradients), background.last_step)
        step = np.clip(step, -_MAX_STEP, _MAX_STEP)
        knot_values = background.knot_values + step
        knot_values = np.maximum(knot_values, knot_values.max(1, keepdims=True) + 2 * np.log(np.finfo(float).eps))

        parameter_count = self.grid.half * np.einsum("bii,bi->b", covariances, information)
        roughness = self.grid.half * np.vecdot((deviations + step) @ self._penalty, deviations + step)
        stiffness = np.maximum((parameter_count + 1) / (roughness + 1), _MIN_STIFFNESS)
        return Background(knot_values, step, stiffness, parameter_count)

    def _refit_lines(
        self, powers: Array, background: Array, leverages: Array, pseudo_count: Array, is_exact: bool
    ) -> tuple[Array, Array]:
        """Return each variance's ratio to `background`, given the squared posterior means, and the cost in nats."""
        powers = self.grid.smooth(powers) / background
        leverages = self.grid.smooth(leverages)
        ratios = (powers + pseudo_count) / (leverages + pseudo_count)
        if not is_exact:  # The error of estimated leverages would grow into lines, so each must be significant.
            significance = powers / (leverages + TINY_DOUBLE)
            ratios = 1 + (ratios - 1) * expit(significance - 2 * np.log(self.grid.size))
        # Laplace's approximation. Smoothing leaves 3/8 of the frequencies along each axis independent.
        widths = (3 / 8) ** len(self.grid.spatial_axes) * np.log1p(leverages / pseudo_count) / 2
        penalties = pseudo_count * (np.log(ratios) + 1 / ratios - 1)
        return ratios, self.grid.half * (penalties + widths).sum(1)

    def flatten_floor(self, spectrum: Spectrum) -> tuple[Array, Array]:
        """Return the variances without the chance lines of their white floor, and a column of that floor's level."""
        background = np.exp(self._interpolate(spectrum.background.knot_values))
        floor = np.quantile(background, _FLOOR_QUANTILE, 1, keepdims=True)
        is_floor = (background < 2 * floor) & (spectrum.variances < _MAX_CHANCE_RATIO * background)
        # The background is the harmonic mean of the variances, and the floor keeps their power.
        growth = (is_floor * spectrum.variances).sum(1) / ((is_floor * background).sum(1) + TINY_DOUBLE)
        return np.where(is_floor, growth[:, None] * background, spectrum.variances), growth[:, None] * floor

    def summarize(self, spectrum: Spectrum) -> tuple[Array, Array, Array]:
        """Return the p, knee and √c of the c (1 + (k / knee)²)^(-p/2) that is nearest to each background."""
        knees = np.geomspace(1, max(self._knot_frequencies.max() / 4, 1), 13)
        shapes = -np.log1p((self._knot_frequencies / knees[:, None]) ** 2) / 2
        centered = shapes - shapes.mean(1, keepdims=True)
        knot_values = spectrum.background.knot_values
        products = knot_values @ centered.T
        exponents = products / (np.vecdot(centered, centered) + TINY_DOUBLE)
        best = (products * exponents).argmax(1)
        exponent = exponents[np.arange(len(best)), best]
        return exponent, knees[best], np.exp((knot_values.mean(1) - exponent * shapes.mean(1)[best]) / 2)

    def _interpolate(self, knot_values: Array) -> Array:
        return _multiply_axes(self._bases, knot_values.reshape(-1, *self._knot_shape))

    def _accumulate(self, values: Array) -> Array:
        """The adjoint of `_interpolate`."""
        return _multiply_axes([basis.T for basis in self._bases], values.reshape(-1, *self.grid.signal_shape))


def add_momentum(step: Array, last_step: Array) -> Array:
    """Lengthen a step of MacKay's update that keeps its direction. That update is slow where leverages are low."""
    direction = np.sign(step)
    return np.asarray(step + _MOMENTUM * direction * np.clip(direction * last_step, 0, 2 * abs(step)))


def _test_lines(grid: FourierGrid, moments: Moments, *, admits_tie: bool) -> Array:
    """Return a column of pseudo-counts, for the heaviest tail that the data admit.

    Without lines, energy over leverage has an exponential distribution. With them it has a Lomax distribution.
    """
    growth = moments.energies.sum(1, keepdims=True) / (moments.leverages.sum(1, keepdims=True) + TINY_DOUBLE)
    ratios = moments.energies / (growth * moments.leverages + TINY_DOUBLE)
    indices = _TAIL_INDICES[:, None, None]
    gains = np.log(indices / (indices - 1)) - (indices + 1) * np.log1p(ratios / (indices - 1)) + ratios
    log_evidence = grid.half * np.vecdot(gains, moments.leverages)
    best = log_evidence.max(0)
    is_admitted = log_evidence > np.maximum(best, 0) - _LINE_TEST_MARGIN
    has_lines = (is_admitted[0] & admits_tie) | (best > _LINE_TEST_MARGIN)
    has_lines &= moments.leverages.sum(1) > _MIN_LINE_LEVERAGE
    return np.where(has_lines, _PSEUDO_COUNT_RATIO * _TAIL_INDICES[is_admitted.argmax(0)], np.inf)[:, None]


def _multiply_axes(matrices: list[sparse.csr_array], values: Array) -> Array:
    """Multiply each axis of a batch by its own matrix, and return flat rows."""
    for axis, matrix in enumerate(matrices, 1):
        moved = np.moveaxis(values, axis, 0)
        product = matrix @ moved.reshape(len(moved), -1)
        values = np.moveaxis(product.reshape(-1, *moved.shape[1:]), 0, axis)
    return np.ascontiguousarray(values).reshape(len(values), -1)


def _build_spline_basis(length: int, spacing: float) -> tuple[sparse.csr_array, Array]:
    """Return the (length, knots) hat functions on an FFT's frequencies, and the frequencies of the knots."""
    if length == 1:
        return sparse.csr_array(np.ones((1, 1))), np.zeros(1)
    limit = np.arcsinh(length // 2 / 2)
    side_count = int(np.ceil(limit / spacing))
    positions = (np.arcsinh(fft.fftfreq(length, 1 / length) / 2) / limit + 1) * side_count
    left = np.clip(positions.astype(int), 0, 2 * side_count - 1)
    rows = np.tile(np.arange(length), 2)
    columns = np.concatenate([left, left + 1])
    weights = np.clip(np.concatenate([left + 1 - positions, positions - left]), 0, 1)
    if length % 2 == 0:  # Nyquist's frequency has both signs, which keeps a real signal's background symmetric.
        weights[length // 2] = weights[length + length // 2] = 0.5
        columns[length + length // 2] = 2 * side_count
    basis = sparse.csr_array((weights, (rows, columns)), (length, 2 * side_count + 1))
    return basis, 2 * np.sinh(np.linspace(-limit, limit, 2 * side_count + 1))


def _build_penalty(knot_shape: tuple[int, ...], spacing: float, power_law: Array) -> Array:
    """Return the prior precision of the knot values, with the multiple of `power_law` integrated out."""
    penalty = np.full((len(power_law), len(power_law)), (_LEVEL_STD * len(power_law)) ** -2)
    for axis, count in enumerate(knot_shape):
        slopes = np.diff(np.eye(count), 1, 0) / (_SLOPE_STD * spacing**0.5)
        curvatures = np.diff(np.eye(count), 2, 0) / (_CURVATURE_STD * spacing**1.5)
        factors: list[Array] = [np.eye(length) for length in knot_shape]
        factors[axis] = slopes.T @ slopes + curvatures.T @ curvatures
        penalty += reduce(np.kron, factors)
    response = penalty @ power_law
    return np.asarray(penalty - np.outer(response, response) / (response @ power_law + _EXPONENT_STD**-2))
