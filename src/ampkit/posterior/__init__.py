"""The posterior of a Gaussian signal under linear measurements: one interface, and four strategies."""

from math import prod

import numpy as np

from ampkit.operators.base import Operator
from ampkit.posterior.banded import BandedPosterior
from ampkit.posterior.base import FactorizedPosterior, GaussianPosterior
from ampkit.posterior.dense import DensePosterior
from ampkit.posterior.iterative import IterativePosterior
from ampkit.posterior.spectral import SpectralPosterior

__all__ = [
    "BandedPosterior",
    "DensePosterior",
    "FactorizedPosterior",
    "GaussianPosterior",
    "IterativePosterior",
    "SpectralPosterior",
    "create_posterior",
]

_MAX_DENSE_ENTRIES = 1 << 22  # Up to here a factorisation costs no more than conjugate gradients, and is exact.


def create_posterior(operator: Operator, dtype: np.dtype[np.inexact]) -> GaussianPosterior:
    """Return the cheapest strategy that takes a prior variance for each entry, for signals of `dtype`."""
    if (banded := BandedPosterior.from_operator(operator, dtype)) is not None:
        return banded
    if prod(operator.shape) <= _MAX_DENSE_ENTRIES:
        return DensePosterior(operator, dtype)
    return IterativePosterior(operator, dtype)
