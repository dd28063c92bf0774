"""The interface of a stationary posterior.

The model is x = F c with c ~ N(0, diag(spectrum)), and y = A x + N(0, diag(noise_vars)). F is a `FourierGrid`, and C
is the covariance of y. The signal's mean has a nearly flat prior, whatever the spectrum holds at frequency zero.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from ampkit.backend.arrays import TINY_DOUBLE, compute_row_power, concatenate_rows, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.base import Operator
from ampkit.posterior.base import MIN_RELATIVE_NOISE
from ampkit.posterior.stationary.grid import FourierGrid

MIN_CONSTANT_GAIN = 1e-4  # The norm of A·1, relative to that of 1, below which the signal's mean is unmeasured.
_BLOCK_ENTRIES = 1 << 19  # Of the work arrays of the signals that are conditioned together.


class Moments(NamedTuple):
    """One row per signal. They are NaN where a factorisation fails."""

    mean: Array  # (batch, N)
    variance: Array  # (batch, N). Unless `is_final`, only its mean is meaningful.
    energies: Array  # (batch, grid size): |E c|² / spectrum.
    leverages: Array  # 1 - Var c / spectrum, which is what the model expects of `energies`.
    weights: Array  # (batch, M): C⁻¹ y.
    inverse_diagonal: Array  # (batch, M): diag(C⁻¹), which is what the model expects of |weights|².
    log_evidence: Array  # (batch,). NaN if the strategy does not factorise.
    min_noise_var: Array  # (batch, 1): the smallest noise variance that the strategy resolves.
    solutions: Array  # The `start` of the next call.


class Inputs(NamedTuple):
    """The arguments of `StationaryPosterior.condition`, with the signal's mean removed."""

    y: Array
    spectrum: Array
    noise_vars: Array
    start: Array


class StationaryPosterior(ABC):
    """A strategy for one operator, whose columns have a norm of about one. It may be called from any thread."""

    def __init__(self, operator: Operator, grid: FourierGrid, seed: int) -> None:
        self.operator = operator
        self.grid = grid
        self.seed = seed
        self.work_entries = operator.shape[0] * grid.size  # For each signal.
        self.start_count = 0  # The vectors in each signal's `Moments.solutions`.
        size = operator.shape[1]
        self._constant_response = operator.apply(np.ones((1, size), grid.field))
        self._constant_energy = float(square_magnitude(self._constant_response).sum())
        self._measures_constant = self._constant_energy > MIN_CONSTANT_GAIN**2 * size

    def remove_offset(self, y: Array) -> tuple[Array, Array]:
        """Return `y` less the response to the constant signal that fits it best, and a column of those constants."""
        if not self._measures_constant:
            return y, np.zeros((len(y), 1))
        offset = y @ self._constant_response.conj().T / self._constant_energy
        return y - offset * self._constant_response, offset

    def condition(
        self, y: Array, spectrum: Array, noise_vars: Array, start: Array | None = None, *, is_final: bool = False
    ) -> Moments:
        """Return the posterior moments.

        Args:
            y: `(batch, M)` measurements of signals whose power is about one.
            spectrum: `(batch, grid.size)` positive variances.
            noise_vars: Positive variances that broadcast to the shape of `y`.
            start: `Moments.solutions` under a similar spectrum, which saves iterations.
            is_final: Whether to compute the variance of each entry.
        """
        y, offset = self.remove_offset(y.astype(self.grid.field))
        # The variance of the mean covers the error of `offset`, and no more, as a larger one costs precision.
        offset_error = compute_row_power(y) * y.shape[1] / (self._constant_energy + TINY_DOUBLE)
        level_variance = spectrum[:, 0] / self.grid.size + np.minimum(offset_error, square_magnitude(offset))[:, 0]
        spectrum = spectrum.copy()
        if self._measures_constant:
            spectrum[:, 0] = self.grid.size * level_variance
        if start is None:
            start = np.zeros((len(y), self.start_count, self.grid.size), self.grid.field)
        inputs = Inputs(y, spectrum, np.broadcast_to(noise_vars, y.shape), start)
        block_count = min(len(y), -(-len(y) * self.work_entries // _BLOCK_ENTRIES))
        blocks = np.array_split(np.arange(len(y)), block_count)
        moments = concatenate_rows([self._condition(select_rows(inputs, rows), is_final) for rows in blocks])

        energies = self.grid.symmetrize(moments.energies)
        leverages = self.grid.symmetrize(np.clip(moments.leverages, 0, 1))
        energies[:, 0] = leverages[:, 0] = 0
        return moments._replace(mean=moments.mean + offset, energies=energies, leverages=leverages)

    @abstractmethod
    def _condition(self, inputs: Inputs, is_final: bool) -> Moments: ...

    def _create_exact_moments(
        self,
        inputs: Inputs,
        scores: Array,
        curvatures: Array,
        variance: Array,
        weights: Array,
        inverse_diagonal: Array,
        log_determinant: Array,
    ) -> Moments:
        """Complete the results of a factorisation: Φᴴ C⁻¹ y and diag(Φᴴ C⁻¹ Φ), for Φ = A F, and the others."""
        y, spectrum, _, start = inputs
        half = self.grid.half
        energy = np.vecdot(y, weights).real
        prior_variance = spectrum.mean(1, keepdims=True)
        return Moments(
            mean=self.grid.apply(spectrum * scores),
            variance=np.maximum(variance, 1e-15 * prior_variance),
            energies=spectrum * square_magnitude(scores),
            leverages=spectrum * curvatures,
            weights=weights,
            inverse_diagonal=inverse_diagonal,
            log_evidence=-half * (y.shape[1] * np.log(np.pi / half) + log_determinant + energy),
            min_noise_var=MIN_RELATIVE_NOISE * prior_variance,
            solutions=start,
        )


def compute_whitening(matrices: Array, diagonals: Array) -> tuple[Array, Array]:
    """Return the inverse Cholesky factors and the log-determinants of Hermitian `matrices` plus `diagonals`.

    The factors are lower triangular, and overwrite `matrices`. They are NaN where a sum is not positive definite.
    """
    matrix_diagonals = np.einsum("bii->bi", matrices)
    matrix_diagonals += np.maximum(diagonals, MIN_RELATIVE_NOISE * matrix_diagonals.real)
    factorize, invert = get_lapack_funcs(("potrf", "trtri"), (matrices,))
    for matrix in matrices:
        # LAPACK works in place on the transpose, whose upper triangle is this matrix's lower one.
        factor, has_failed = factorize(matrix.T, overwrite_a=True)
        matrix[...] = np.nan if has_failed else invert(factor, overwrite_c=True)[0].T
    return matrices, -2 * np.log(matrix_diagonals.real).sum(1)
