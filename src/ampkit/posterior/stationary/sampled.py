"""The stationary posterior where each measurement is one entry of the signal.

On the padded domain, the covariance and its inverse are both circulant. So it is enough to factorise the covariance of
the observed entries, or the precision of the others, whichever are fewer.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from ampkit.backend.arrays import create_probe_rng, square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.base import Operator
from ampkit.posterior.stationary.base import Inputs, Moments, compute_whitening
from ampkit.posterior.stationary.general import IterativeStationaryPosterior
from ampkit.posterior.stationary.grid import FourierGrid

MAX_FACTORIZED_SIDE = 1400  # Past this, conjugate gradients are used. A window of 2,048 samples never needs them.
_MAX_SHARED_NOISE_RATIO = 5.0  # Samples within this factor of the least noise are given their mean noise variance.
_PROBED_ENTRY_COUNT = 16  # Missing entries from whose variances the mean variance is estimated.
_BLOCK_ENTRIES = 1 << 22  # Of the covariances between missing and observed entries.


class Samples(NamedTuple):
    """(A x)[i] = gains[i] · x[indices[i]]."""

    indices: Array
    gains: Array


def find_sampled_entries(operator: Operator, dtype: np.dtype[np.inexact]) -> Samples | None:
    """Return the distinct entries that `operator` selects and scales, in any container, or None if it mixes them."""
    row_count, size = operator.shape
    if row_count > size:
        return None
    probe = create_probe_rng().standard_normal(size)
    gains, ramp, response = operator.apply(np.stack([np.ones(size), np.arange(size), probe]).astype(dtype))
    if not gains.all():
        return None
    indices = np.rint(np.clip((ramp / gains).real, 0, size - 1)).astype(np.intp)
    is_selection = np.allclose(response / gains, probe[indices], atol=1e-5) and len(np.unique(indices)) == row_count
    return Samples(indices, gains) if is_selection else None


class SampledPosterior(IterativeStationaryPosterior):
    """Exact, unless both the observed and the other entries are too many to factorise."""

    def __init__(self, operator: Operator, grid: FourierGrid, seed: int, samples: Samples) -> None:
        super().__init__(operator, grid, seed)
        self._indices, self._gains = samples
        self._gain_powers = square_magnitude(self._gains)
        self._missing = np.setdiff1d(np.arange(grid.shape[0]), self._indices)
        self._padded_indices = grid.get_padded_indices()
        self._observed = self._padded_indices[self._indices]
        row_count = len(self._indices)
        self._is_factorizable = min(row_count, grid.size - row_count) <= MAX_FACTORIZED_SIDE
        self._has_few_rows = row_count <= min(MAX_FACTORIZED_SIDE, 2 * (grid.size - row_count))
        if self._has_few_rows:
            self.work_entries = 4 * row_count**2 + grid.size
            self.start_count = 0

    @cached_property
    def _observed_lags(self) -> Array:
        return self.grid.compute_lags(self._observed, self._observed)

    def _condition(self, inputs: Inputs, is_final: bool) -> Moments:
        scaled = inputs._replace(y=inputs.y / self._gains, noise_vars=inputs.noise_vars / self._gain_powers)
        is_noisier = scaled.noise_vars[0] > _MAX_SHARED_NOISE_RATIO * scaled.noise_vars[0].min()
        unknown_count = self.grid.size - int(np.count_nonzero(~is_noisier))
        row_count = len(self._indices)
        # Saturated samples may double the side, as conjugate gradients resolve a steep spectrum far worse.
        if not self._is_factorizable or min(row_count, unknown_count) > 2 * MAX_FACTORIZED_SIDE:
            return super()._condition(inputs, is_final)
        if self._has_few_rows or row_count <= unknown_count:
            moments = self._factorize_covariance(scaled, is_final)
        else:
            moments = self._factorize_precision(scaled, is_noisier)
        return moments._replace(
            weights=moments.weights / self._gains.conj(),
            inverse_diagonal=moments.inverse_diagonal / self._gain_powers,
            log_evidence=moments.log_evidence - self.grid.half * np.log(self._gain_powers).sum(),
        )

    def _factorize_covariance(self, inputs: Inputs, is_final: bool) -> Moments:
        y, spectrum, noise_vars, _ = inputs
        grid = self.grid
        kernel = self._compute_kernel(spectrum)
        whitening, log_determinant = compute_whitening(kernel.take(self._observed_lags, 1), noise_vars)
        weights = np.vecmat(np.matvec(whitening, y), whitening).conj()

        variance = np.empty((len(y), grid.shape[0]))
        stride = 1 if is_final else len(self._missing) // _PROBED_ENTRY_COUNT + 1
        entries = self._missing[::stride]
        for block in np.array_split(entries, len(entries) * y.size // _BLOCK_ENTRIES + 1):
            covariances = kernel.take(grid.compute_lags(self._observed, self._padded_indices[block]), 1)
            variance[:, block] = kernel[:, :1].real - square_magnitude(whitening @ covariances).sum(1)
        if stride > 1:
            variance[:, self._missing] = variance[:, entries].mean(1, keepdims=True)

        curvatures, inverse_diagonal = self._compute_inverse_spectrum(whitening, self._observed_lags)
        variance[:, self._indices] = noise_vars * (1 - noise_vars * inverse_diagonal)
        scattered = np.zeros(spectrum.shape, grid.field)
        scattered[:, self._observed] = weights
        scores = grid.analyze(scattered)
        return self._create_exact_moments(
            inputs, scores, curvatures, variance, weights, inverse_diagonal, log_determinant
        )

    def _factorize_precision(self, inputs: Inputs, is_noisier: Array) -> Moments:
        """For one signal. With the noise that all samples share, it is a process z that most of them give exactly."""
        (y,), spectrum, (noise_vars,), _ = inputs
        grid = self.grid
        noise_var = noise_vars[~is_noisier].mean()
        precision_spectrum = 1 / (spectrum + noise_var)
        precisions = np.zeros(grid.size)
        precisions[self._observed[is_noisier]] = 1 / (noise_vars[is_noisier] - noise_var)
        z = np.zeros((1, grid.size), grid.field)
        z[0, self._observed] = y
        is_unknown = np.ones(grid.size, bool)
        is_unknown[self._observed[~is_noisier]] = False
        unknown = np.flatnonzero(is_unknown)

        lags = grid.compute_lags(unknown, unknown)
        matrix = self._compute_kernel(precision_spectrum).take(lags, 1)
        whitening, log_determinant = compute_whitening(matrix, precisions[None, unknown])
        log_determinant -= np.log(precision_spectrum).sum() + np.log(precisions[precisions > 0]).sum()
        gradient = grid.synthesize(precision_spectrum * grid.analyze(z))[:, unknown]
        z[:, unknown] -= np.vecmat(np.matvec(whitening, gradient), whitening).conj()
        scores = precision_spectrum * grid.analyze(z)

        error_spectrum, unknown_variances = self._compute_inverse_spectrum(whitening, lags)
        curvatures = precision_spectrum * (1 - precision_spectrum * error_spectrum)
        z_variance = np.zeros(grid.size)
        z_variance[unknown] = unknown_variances[0]
        inverse_diagonal = (precisions * (1 - precisions * z_variance))[self._observed]
        # The exact samples share the remainder of the trace.
        inverse_diagonal[~is_noisier] = (curvatures.sum() - inverse_diagonal.sum()) / np.count_nonzero(~is_noisier)
        shared_noise_vars = np.where(is_noisier, noise_vars, noise_var)
        variance = z_variance[self._padded_indices] - noise_var
        variance[self._indices] = shared_noise_vars * (1 - shared_noise_vars * inverse_diagonal)
        weights = grid.synthesize(scores)[:, self._observed]
        moments = self._create_exact_moments(
            inputs, scores, curvatures, variance[None], weights, inverse_diagonal[None], log_determinant
        )
        # Each sample keeps its prediction from the others, and gets its own noise back.
        factors = 1 / (1 + inverse_diagonal * (noise_vars - shared_noise_vars))
        return moments._replace(weights=factors * weights, inverse_diagonal=factors * moments.inverse_diagonal)

    def _compute_kernel(self, spectrum: Array) -> Array:
        """Return the first column of each circulant matrix with these eigenvalues."""
        return self.grid.synthesize(spectrum / self.grid.size**0.5)

    def _compute_inverse_spectrum(self, whitening: Array, lags: Array) -> tuple[Array, Array]:
        """Return the diagonal of Wᴴ W in the Fourier basis, and its own diagonal. This overwrites `whitening`."""
        size = self.grid.size
        multiply = get_lapack_funcs("lauum", (whitening,))
        for matrix in whitening:
            matrix[...] = multiply(matrix.T, overwrite_c=True)[0].T
        diagonal = np.einsum("bii->bi", whitening).real
        # Only the lower triangle is stored. The upper one adds the conjugate.
        sums = np.zeros((len(whitening), size), complex if np.iscomplexobj(whitening) else float)
        for row, matrix in zip(sums, whitening, strict=True):
            np.add.at(row, lags.ravel(), matrix.ravel())
        transformed = self.grid.symmetrize(self.grid.analyze(sums).real) * size**0.5
        return (2 * transformed - diagonal.sum(1, keepdims=True)) / size, diagonal
