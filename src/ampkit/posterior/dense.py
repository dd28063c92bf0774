"""The posterior for a prior variance per entry, by a Cholesky factorisation of C in the range of A."""

from functools import cached_property

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from ampkit.backend.arrays import square_magnitude
from ampkit.backend.types import Array
from ampkit.posterior.base import MIN_RELATIVE_NOISE, Conditional, Target
from ampkit.posterior.spectral import SpectralPosterior


class DensePosterior(SpectralPosterior):
    """A call costs about rank² · N multiplications. C is formed from orthonormal rows, so A's condition is harmless."""

    @cached_property
    def _rows(self) -> Array:
        dtype = np.result_type(self.dtype, float)
        return np.asfortranarray(self.svd.rows.to_array(dtype), dtype)

    def condition(self, target: Target, mean: Array | None, variance: Array | float, noise_var: float) -> Conditional:
        rows = self._rows
        noise_gains = self.singular.astype(float) ** -2
        scaled = rows * np.sqrt(variance)
        covariance = scaled @ scaled.conj().T
        noises = np.maximum(noise_var * noise_gains, MIN_RELATIVE_NOISE * covariance.diagonal().real)
        covariance[np.diag_indices(len(rows))] += noises

        factorize, invert = get_lapack_funcs(("potrf", "trtri"), (rows,))
        factor, has_failed = factorize(covariance, lower=True, overwrite_a=True)
        whitening = invert(factor, lower=True, overwrite_c=True)[0]
        if has_failed:
            whitening[...] = np.nan
        whitened_rows = get_blas_funcs("trmm", (rows,))(1.0, whitening, rows, lower=True)
        residual = target.values if mean is None else target.values - mean @ rows.T
        whitened = residual @ whitening.T
        log_determinant = -2 * np.log(whitening.diagonal().real).sum()
        in_range = Conditional(
            gradient=whitened @ whitened_rows.conj(),
            curvature=np.vecdot(whitened_rows.T, whitened_rows.T).real,
            weight_energy=square_magnitude(whitened @ whitening.conj()) @ noise_gains,
            inverse_trace=square_magnitude(whitening).sum(0) @ noise_gains,
            log_evidence=self._compute_log_density(square_magnitude(whitened).sum(1), log_determinant),
        )
        return self._add_null_space(in_range, target, noise_var)
