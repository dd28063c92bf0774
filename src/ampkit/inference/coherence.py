"""How far some columns of an operator resemble each other, which message passing with one variance cannot see."""

from enum import IntEnum

import numpy as np

from ampkit.backend.arrays import compute_row_rms, create_probe_rng, draw_gaussian_noise, square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.base import Operator, Scaled
from ampkit.operators.matrices import Matrix
from ampkit.posterior.lanczos import run_lanczos

_PROBED_COLUMN_COUNT = 8  # Each costs two products.
_HASH_BIT_COUNT = 64
_MAX_HASH_DISTANCE = 4  # Columns whose hashes differ in more bits are not compared.
_MIN_PARALLEL_COSINE_SQUARED = 0.995
MILD_COHERENCE, STRONG_COHERENCE = 0.08, 0.25  # Of `probe_columns`. Lower sends more to slower solvers.
# For `is_well_conditioned`: of the Gram matrix, and of the squared column norms. Higher slows conjugate gradients.
_MAX_CONDITION, _MAX_POWER_RATIO = 50, 2
_CONDITION_STEP_COUNT = 30  # Of Lanczos iteration, which finds any eigenvalue that far from the rest.


class Coherence(IntEnum):
    NONE = 0
    MILD = 1
    STRONG = 2


def probe_columns(operator: Operator, dtype: np.dtype[np.inexact]) -> tuple[float, Array]:
    """Return a few columns' mean sum of correlations⁴ with the rest, beyond chance, and their squared norms."""
    size, excesses, powers = operator.shape[1], [], []
    for index in create_probe_rng().choice(size, min(_PROBED_COLUMN_COUNT, size), replace=False):
        products = np.abs(operator.apply_adjoint(operator.apply(np.eye(1, size, index, dtype))))[0].astype(float)
        shares = square_magnitude(np.delete(products, index) / (products[index] + 1e-30))
        chance = 4.5 * shares.sum() ** 2 / size  # Gaussian products give 3 for the 4.5.
        largest = shares.max(initial=0) - 2 * np.log(size) * shares.sum() / size  # Likewise beyond chance.
        excesses.append(max(shares @ shares - chance, max(largest, 0) ** 2))
        powers.append(products[index])
    return float(np.mean(excesses)), np.array(powers)


def is_well_conditioned(operator: Operator, dtype: np.dtype[np.inexact]) -> bool:
    """Return whether a few products show even columns, no strong coherence and a narrow spectrum."""
    probe = draw_gaussian_noise(create_probe_rng(), (1, operator.shape[1]), dtype)
    if not 0 < (scale := compute_row_rms(operator.apply(probe)).item()) < np.inf:
        return False
    operator = Scaled(operator, 1 / scale)
    excess, powers = probe_columns(operator, dtype)
    if not (excess <= STRONG_COHERENCE and powers.max() < _MAX_POWER_RATIO * powers.min()):
        return False
    apply_gram = operator.apply_gram if operator.shape[0] < operator.shape[1] else operator.apply_normal
    eigenvalues = run_lanczos(apply_gram, probe[:, : min(operator.shape)], _CONDITION_STEP_COUNT)[0][0]
    return bool(eigenvalues.max() < _MAX_CONDITION * eigenvalues.min())


def has_parallel_columns(matrix: Matrix) -> bool:
    """Nearly parallel columns have nearly the same signs under random projections, so sorting makes them adjacent."""
    sample = None if matrix.is_sparse or matrix.array.size < 1 << 18 else matrix.array[:_HASH_BIT_COUNT]
    if sample is None or len(sample) < _HASH_BIT_COUNT or not sample.all():  # Otherwise those rows serve.
        probes = draw_gaussian_noise(create_probe_rng(), (_HASH_BIT_COUNT, matrix.shape[0]), matrix.dtype)
        sample = matrix.apply_adjoint(probes)
    seen = np.flatnonzero(matrix.moments()[1] > 0)
    signs = (sample * sample[:1].conj()).real > 0 if matrix.is_complex else (sample > 0) ^ (sample[:1] > 0)
    # This is `packbits`, which is ten times slower down the columns.
    packed = np.einsum("ijk,j->ki", signs.view(np.uint8).reshape(8, 8, -1), 1 << np.arange(8, dtype=np.uint8))
    hashes = np.ascontiguousarray(packed).view(np.uint64)[seen, 0]
    for rotation in (1, 16, 32, 48):  # Other bits lead each time.
        order = np.argsort(hashes << rotation | hashes >> _HASH_BIT_COUNT - rotation)
        candidates = np.flatnonzero(np.bitwise_count(hashes[order[1:]] ^ hashes[order[:-1]]) <= _MAX_HASH_DISTANCE)
        first, second = (sample[:, seen[order[candidates + shift]]].astype(complex) for shift in (0, 1))
        powers = square_magnitude(first).sum(0) * square_magnitude(second).sum(0)
        if (square_magnitude((first * second.conj()).sum(0)) > _MIN_PARALLEL_COSINE_SQUARED * powers).any():
            return True
    return False
