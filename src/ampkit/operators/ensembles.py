"""Random matrices with independent entries of variance 1/N."""

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array

ENSEMBLES = ("gaussian", "rademacher", "sparse")
MAX_ENTRY_COUNT = 1 << 29


def random_matrix(rows: int, columns: int, kind: str = "gaussian", seed: int | np.random.Generator = 0) -> Array:
    """Entries are Gaussian, ±1 ("rademacher"), or ±1 with nine in ten set to zero ("sparse"), then scaled.

    Returns a `(rows, columns)` array with entries of variance `1 / columns`. Raises `ValueError` for an unknown `kind`
    or more than 2²⁹ entries.
    """
    checks.check_choice("kind", kind, ENSEMBLES)
    shape, rng = checks.check_shape("the matrix's shape", (rows, columns)), np.random.default_rng(seed)
    if rows * columns > MAX_ENTRY_COUNT:
        raise ValueError(
            f"a {rows:,} by {columns:,} matrix is past the limit of {MAX_ENTRY_COUNT:,} entries: "
            "use a matrix-free operator"
        )
    if kind == "gaussian":
        matrix = rng.standard_normal(shape)
    else:
        density = 0.1 if kind == "sparse" else 1.0
        matrix = rng.choice([-1.0, 0.0, 1.0], shape, p=[density / 2, 1 - density, density / 2]) / density**0.5
    matrix /= columns**0.5
    return matrix
