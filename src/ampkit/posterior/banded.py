"""The Gaussian posterior with a variance per entry, in linear time, for a matrix whose columns are short runs of rows.

C = A diag(variance) Aᴴ + noise is then block tridiagonal. A sweep from each end gives its Schur complement on each
window of two blocks. Factorizing those is as stable as factorizing C, which the entries of C⁻¹ alone would not be.
"""

from math import prod
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ampkit.backend.arrays import square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.base import Operator, Scaled
from ampkit.operators.matrices import Matrix
from ampkit.posterior.base import MIN_RELATIVE_NOISE, Conditional, FactorizedPosterior, Target

_MIN_BLOCK_SIZE = 16  # Larger blocks mean fewer steps of the interpreter, and more arithmetic.
_MIN_BLOCK_COUNT = 10  # With fewer, one dense factorization is as fast.
_MIN_DENSE_WORK = 2e7  # Likewise for a matrix whose dense factorization takes fewer multiplications.
_MAX_WORK = 4e8  # Entries of the windows times the block size, which is proportional to the time of one solve.
_NEGLIGIBLE_EPSILONS = 8  # An entry below this many rounding errors of the largest counts as zero.


class BandedMatrix:
    """A matrix as dense windows. Window k holds blocks k and k + 1 of the rows, and the columns that start in block k.

    Args:
        order: The permutation of the rows that makes the matrix banded.
        windows: (blocks, 2 * block size, columns per window), padded with zeros.
        slots: Each column's index in the flattened (blocks, columns per window).
    """

    def __init__(self, order: Array, windows: Array, slots: Array) -> None:
        self.order = order
        self.windows = windows
        self.slots = slots

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> Self | None:
        """Return `matrix` in banded form, or None if no order of its rows gives a band that is narrow enough."""
        row_count, column_count = matrix.shape
        if row_count**2 * column_count < _MIN_DENSE_WORK:
            return None
        magnitudes = abs(matrix.array)
        is_entry = magnitudes > _NEGLIGIBLE_EPSILONS * np.finfo(matrix.dtype).eps * magnitudes.max()
        if is_entry.sum() * _MIN_BLOCK_COUNT > prod(matrix.shape):
            return None
        pattern = sparse.csr_array(is_entry)
        vertices = reverse_cuthill_mckee(sparse.block_array([[None, pattern], [pattern.T, None]], format="csr"), True)
        order = vertices[vertices < row_count]
        entries: Any = sparse.coo_array(pattern.multiply(matrix.array))
        rows = np.argsort(order)[entries.row]
        columns = entries.col
        first_rows = np.full(column_count, row_count - 1)
        np.minimum.at(first_rows, columns, rows)
        block_size = max(_MIN_BLOCK_SIZE, int((rows - first_rows[columns]).max()))
        blocks = first_rows // block_size
        block_count = -(-row_count // block_size)
        counts = np.bincount(blocks, minlength=block_count)
        shape = block_count, 2 * block_size, int(counts.max())
        if block_count < _MIN_BLOCK_COUNT or prod(shape) * block_size > _MAX_WORK:
            return None
        ranks = np.argsort(np.argsort(blocks, kind="stable")) - (np.cumsum(counts) - counts)[blocks]
        windows = np.zeros(shape, np.result_type(matrix.dtype, float))
        windows[blocks[columns], rows - block_size * blocks[columns], ranks[columns]] = entries.data
        return cls(order, windows, blocks * shape[2] + ranks)

    def build_covariances(self, variance: Array, noise_var: float) -> Array:
        """Return (blocks, 2 * block size, 2 * block size) windows that add up to C, where they overlap."""
        windows = self.windows
        count = len(windows)
        size = windows.shape[1] // 2
        first = np.arange(size)
        second = size + first
        weights = np.zeros(count * windows.shape[2])
        weights[self.slots] = variance
        covariances = (windows * weights.reshape(count, 1, -1)) @ windows.conj().mT
        powers = np.zeros((count + 1, size))
        powers[:-1] = covariances[:, first, first].real
        powers[1:] += covariances[:, second, second].real
        noises = np.maximum(noise_var, MIN_RELATIVE_NOISE * powers)
        noises.flat[len(self.order) :] = 1  # Padding adds nothing to the log determinant.
        covariances[:, second, second] += noises[1:]
        covariances[0, first, first] += noises[0]
        return covariances


def get_banded(matrix: Matrix | None) -> BandedMatrix | None:
    """Return the cached banded form of `matrix`, if it has one."""
    return None if matrix is None else matrix.get_cached("banded", lambda: BandedMatrix.from_matrix(matrix))


class BandedPosterior(FactorizedPosterior):
    """For `banded` with its columns multiplied by `factors`."""

    def __init__(self, operator: Operator, dtype: np.dtype[np.inexact], banded: BandedMatrix, factors: Array) -> None:
        super().__init__(operator, dtype)
        self._banded = banded
        self._factors = factors

    @classmethod
    def from_operator(cls, operator: Operator, dtype: np.dtype[np.inexact]) -> Self | None:
        """Return the strategy if `operator` is a banded `Matrix`, perhaps scaled, and otherwise None."""
        matrix = operator.inner if isinstance(operator, Scaled) else operator
        factors = operator.factors if isinstance(operator, Scaled) else np.ones(())
        banded = get_banded(matrix) if isinstance(matrix, Matrix) else None
        return None if banded is None else cls(operator, dtype, banded, factors)

    def condition(self, target: Target, mean: Array | None, variance: Array | float, noise_var: float) -> Conditional:
        banded = self._banded
        residual = target.values if mean is None else target.values - self.operator.apply(mean)
        signal_count, row_count = residual.shape
        covariances = banded.build_covariances(variance * self._factors**2, noise_var)
        count = len(covariances)
        size = covariances.shape[1] // 2

        # Each system is a window's matrix with the right-hand sides as further columns.
        blocks = np.zeros((count + 1, size, signal_count), residual.dtype)
        blocks.reshape(-1, signal_count)[:row_count] = residual.T[banded.order]
        right_sides = np.concatenate([np.zeros_like(blocks[1:]), blocks[1:]], 1)
        right_sides[0, :size] = blocks[0]
        systems = np.concatenate([covariances, right_sides], 2)
        try:
            log_determinant = _add_schur_complements(systems)
            whitening = np.linalg.inv(np.linalg.cholesky(systems[..., : 2 * size]))
        except np.linalg.LinAlgError:
            log_determinant = np.nan
            whitening = np.full_like(covariances, np.nan)
        log_determinant -= 2 * np.log(whitening[-1].diagonal().real).sum()

        columns = whitening @ banded.windows
        whitened = whitening @ systems[..., 2 * size :]
        gradient = (columns.conj().mT @ whitened).reshape(-1, signal_count)[banded.slots].T
        solution = (whitening[..., :size].conj().mT @ whitened).reshape(-1, signal_count)[:row_count].T
        energy = np.vecdot(residual[:, banded.order], solution).real
        return Conditional(
            gradient=gradient * self._factors,
            curvature=square_magnitude(columns).sum(1).ravel()[banded.slots] * self._factors**2,
            weight_energy=square_magnitude(solution).sum(1),
            inverse_trace=square_magnitude(whitening[..., :size]).sum(1).ravel()[:row_count].sum(),
            log_evidence=self._compute_log_density(energy, log_determinant),
        )


def _add_schur_complements(systems: Array) -> float:
    """Add to each window's first block what the earlier windows contribute, and to its second what later ones do.

    Returns the log determinant of the rows of C before the last window.
    """
    size = systems.shape[1] // 2
    swapped = np.roll(np.arange(2 * size), size)
    swapped_columns = np.append(swapped, np.arange(2 * size, systems.shape[2]))
    # The second sweep is the first one on the mirrored problem, so both share each call.
    sweeps = np.stack([systems, systems[::-1, swapped][..., swapped_columns]], 1)
    updates = np.zeros((len(systems), 2, size, systems.shape[2] - size), systems.dtype)
    pivots = []
    for system, update, next_update in zip(sweeps, updates, updates[1:], strict=False):
        right_sides = system[:, :size, size:].copy()
        right_sides[..., size:] += update[..., size:]
        factors = np.linalg.cholesky(system[:, :size, :size] + update[..., :size])
        whitened = np.linalg.solve(factors, right_sides)
        np.subtract(system[:, size:, size:], whitened[..., :size].conj().mT @ whitened, out=next_update)
        pivots.append(factors[0].diagonal())
    systems[:, :size, :size] += updates[:, 0, :, :size]
    systems[:, :size, 2 * size :] += updates[:, 0, :, size:]
    systems[:, size:, size:] += updates[::-1, 1]
    return float(2 * np.log(np.real(pivots)).sum())
