"""The stationary posterior behind any operator: by a factorisation if it is small, otherwise by conjugate gradients."""

from functools import cached_property

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, ProbeStream, create_probe_rng, draw_gaussian_noise, square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.base import Composition, Operator
from ampkit.operators.weighted import RowWeighted
from ampkit.posterior.iterative import IterativePosterior
from ampkit.posterior.stationary.base import Inputs, Moments, StationaryPosterior, compute_whitening
from ampkit.posterior.stationary.grid import FourierGrid

_PROBE_ENTRIES = 1 << 15  # Simulated coefficients in each call. A small grid needs several probes for this many.
_MAX_PROBE_COUNT = 4
_VARIANCE_DRAW_COUNT = 8
_SOLVE_TOLERANCE = 0.02  # Of the posterior's standard deviation. Each solve continues from the last.
_MIN_RESOLVED_GAIN = 0.1
_MIN_NOISE_SHARE = 0.01  # Of the estimate's error. With less, conjugate gradients do not converge, for little gain.


class DenseStationaryPosterior(StationaryPosterior):
    """A call costs about 2 M² · `grid.size` multiplications for each signal."""

    @cached_property
    def _rows(self) -> Array:
        """A F, as an (M, grid size) matrix."""
        return self.grid.apply_adjoint(self.operator.to_array(self.grid.field).conj().astype(self.grid.field)).conj()

    def _condition(self, inputs: Inputs, is_final: bool) -> Moments:
        y, spectrum, noise_vars, _ = inputs
        scaled = self._rows * np.sqrt(spectrum)[:, None]
        whitening, log_determinant = compute_whitening(scaled @ scaled.conj().mT, noise_vars)
        whitened_rows = whitening @ self._rows
        whitened_y = np.matvec(whitening, y)
        covariances = self.grid.apply((whitened_rows.conj() * spectrum[:, None]).reshape(-1, self.grid.size))
        explained = square_magnitude(covariances).reshape(*y.shape, -1).sum(1)
        return self._create_exact_moments(
            inputs,
            scores=np.vecmat(whitened_y, whitened_rows).conj(),
            curvatures=square_magnitude(whitened_rows).sum(1),
            variance=spectrum.mean(1, keepdims=True) - explained,
            weights=np.vecmat(whitened_y, whitening).conj(),
            inverse_diagonal=square_magnitude(whitening).sum(1),
            log_determinant=log_determinant,
        )


class IterativeStationaryPosterior(StationaryPosterior):
    """Solves for the mean, and for simulated signals whose errors estimate every expectation."""

    def __init__(self, operator: Operator, grid: FourierGrid, seed: int) -> None:
        super().__init__(operator, grid, seed)
        self.work_entries = 1 << 30  # One signal at a time.
        self.start_count = 1 + int(np.clip(_PROBE_ENTRIES // grid.size, 1, _MAX_PROBE_COUNT))
        self._unweighted = IterativePosterior(Composition(operator, grid), grid.field, tolerance=_SOLVE_TOLERANCE)

    def _condition(self, inputs: Inputs, is_final: bool) -> Moments:
        y, (spectrum,), (noise_vars,), (start,) = inputs
        grid = self.grid
        noise_var = float(noise_vars.min())
        row_weights = np.sqrt(noise_var / noise_vars)
        posterior = self._unweighted
        if row_weights.min() < 1:
            weighted = RowWeighted(posterior.operator, row_weights)
            posterior = IterativePosterior(weighted, grid.field, tolerance=_SOLVE_TOLERANCE)

        # Every call draws the same probes, so that `start` applies to them.
        rng = create_probe_rng(self.seed, ProbeStream.PROCESS)
        std = np.sqrt(spectrum)
        probes = draw_gaussian_noise(rng, (self.start_count - 1, grid.size), grid.field)
        noise = noise_var**0.5 * draw_gaussian_noise(rng, (len(probes), y.shape[1]), grid.field)
        targets = np.vstack([row_weights * y, posterior.operator.apply(std * probes) + noise])
        solutions = posterior.solve(targets, spectrum, noise_var, np.vstack([start[0], std * start[1:]]))
        residuals = targets - posterior.operator.apply(solutions)
        weights = residuals * row_weights / noise_var
        # At the solution these agree. Where noise dominates, only the second is accurate relative to its own size.
        is_resolved = spectrum * posterior.column_powers > _MIN_RESOLVED_GAIN * noise_var
        whitened = np.where(is_resolved, solutions / std, std * posterior.operator.apply_adjoint(residuals) / noise_var)

        recovered = grid.smooth(square_magnitude(whitened[1:]).sum(0, keepdims=True))
        lost = grid.smooth(square_magnitude(probes - whitened[1:]).sum(0, keepdims=True))
        # All rows share the variance of their prediction from the other rows.
        leverage_sum = square_magnitude(residuals[1:] - noise).sum() / noise_var
        prediction_variance = leverage_sum / square_magnitude(weights[1:]).sum()
        errors = grid.apply(std * probes - solutions[1:])
        error = square_magnitude(errors).mean()
        variance = np.full(grid.shape[0], error)
        if is_final:
            zeros = np.zeros((_VARIANCE_DRAW_COUNT - len(probes), y.shape[1]), grid.field)
            errors = np.vstack([errors, grid.apply(posterior.draw(zeros, spectrum, noise_var, rng))])
            variance = _estimate_variance(square_magnitude(errors))
        return Moments(
            mean=grid.apply(solutions[:1]),
            variance=variance[None],
            energies=square_magnitude(whitened[:1]),
            leverages=recovered / (recovered + lost),
            weights=weights[:1],
            inverse_diagonal=1 / (prediction_variance + noise_vars[None]),
            log_evidence=np.full(1, np.nan),
            min_noise_var=np.full((1, 1), _MIN_NOISE_SHARE * error * grid.shape[0] / y.shape[1]),
            solutions=np.vstack([solutions[:1], whitened[1:]])[None],
        )


def _estimate_variance(squared_errors: Array) -> Array:
    """Shrink each entry's mean over a few draws towards the overall mean, as far as two halves of them disagree."""
    level = squared_errors.mean()
    first, second = (half.mean(0) - level for half in np.split(squared_errors, 2))
    deviation = (first + second) / 2
    reliability = np.clip(first @ second / (deviation @ deviation + TINY_DOUBLE), 0, 1)
    return np.asarray(level + reliability * deviation)
