"""How far some columns of an operator resemble each other, which message passing with one variance cannot see."""

from enum import IntEnum

import numpy as np

from ampkit.backend.arrays import TINY_SINGLE, compute_row_rms, create_probe_rng, draw_gaussian_noise, square_magnitude
from ampkit.backend.types import Array
from ampkit.operators.base import Operator, Scaled
from ampkit.operators.matrices import Matrix
from ampkit.posterior.lanczos import run_lanczos
from ampkit.solvers.problem import Problem

_PROBED_COLUMN_COUNT = 8  # Each costs two products.
_MAX_HASH_DISTANCE = 4  # Columns whose 64-bit hashes differ in more bits are not compared.
_MIN_PARALLEL_COSINE_SQUARED = 0.995
_MILD_COHERENCE = 0.08  # Of `_probe_columns`. Lower values send more problems to slower solvers.
_STRONG_COHERENCE = 0.25
_MAX_CONDITION = 50  # Of the Gram matrix. Higher slows conjugate gradients.


class Coherence(IntEnum):
    NONE = 0
    MILD = 1
    STRONG = 2


def classify_coherence(problem: Problem, is_iid: bool) -> Coherence:
    """Classify the operator from the correlations of a few columns with the rest."""
    excess, powers = _probe_columns(problem.operator, problem.spec.dtype)
    if excess <= _STRONG_COHERENCE and not is_iid:  # Without noise, only the span of the rows matters.
        svd = problem.operator.decomposition()
        if svd is not None and len(svd.singular) > 1:
            excess = max(excess, _probe_columns(svd.rows, problem.spec.dtype)[0])
    if excess > _STRONG_COHERENCE:
        return Coherence.STRONG
    # A basis can align with the operator in a few coarse coefficients, or leave some of them unmeasured.
    is_aligned = problem.basis is not None and (
        not problem.source.is_randomised or problem.selects_entries or powers.std() > 0.7 * powers.mean()
    )
    return Coherence.MILD if is_aligned or excess > _MILD_COHERENCE else Coherence.NONE


def _probe_columns(operator: Operator, dtype: np.dtype[np.inexact]) -> tuple[float, Array]:
    """Return a few columns' mean sum of correlations⁴ with the rest, beyond chance, and their squared norms."""
    size = operator.shape[1]
    excesses = []
    powers = []
    for index in create_probe_rng().choice(size, min(_PROBED_COLUMN_COUNT, size), replace=False):
        products = np.abs(operator.apply_adjoint(operator.apply(np.eye(1, size, index, dtype))))[0].astype(float)
        shares = square_magnitude(np.delete(products, index) / (products[index] + TINY_SINGLE))
        chance = 4.5 * shares.sum() ** 2 / size  # Gaussian products give 3 for the 4.5.
        largest = shares.max(initial=0) - 2 * np.log(size) * shares.sum() / size  # Likewise beyond chance.
        # If most columns are orthogonal to it, as among blocks, errors stay local and one variance cannot hold.
        is_local = 0 < 2 * np.count_nonzero(shares > 1e-12) < size
        excesses.append(max(shares @ shares - chance, max(largest, 0) ** 2, is_local * 2 * _MILD_COHERENCE))
        powers.append(products[index])
    return float(np.mean(excesses)), np.array(powers)


def is_well_conditioned(operator: Operator, dtype: np.dtype[np.inexact]) -> bool:
    """Return whether a few products show even columns, no strong coherence and a narrow spectrum."""
    probe = draw_gaussian_noise(create_probe_rng(), (1, operator.shape[1]), dtype)
    if not 0 < (scale := compute_row_rms(operator.apply(probe)).item()) < np.inf:
        return False
    operator = Scaled(operator, 1 / scale)
    excess, powers = _probe_columns(operator, dtype)
    if not (excess <= _STRONG_COHERENCE and powers.max() < 2 * powers.min()):
        return False
    apply_gram = operator.apply_gram if operator.shape[0] < operator.shape[1] else operator.apply_normal
    step_count = round(4 * _MAX_CONDITION**0.5)  # Lanczos iteration finds any eigenvalue that far from the rest.
    eigenvalues = run_lanczos(apply_gram, probe[:, : min(operator.shape)], step_count)[0][0]
    return bool(eigenvalues.max() < _MAX_CONDITION * eigenvalues.min())


def has_parallel_columns(matrix: Matrix) -> bool:
    """Nearly parallel columns have nearly the same signs under random projections, so sorting makes them adjacent."""
    is_seen = matrix.moments()[1] > 0
    # Columns that are parallel are so in any rows too. That rules them out in a dense matrix without a product.
    if not matrix.is_sparse and matrix.shape[0] >= 64:
        first_rows = matrix.array[:64]
        if first_rows.all() and not _has_parallel_samples(first_rows):
            return False
    probes = draw_gaussian_noise(create_probe_rng(), (64, matrix.shape[0]), matrix.dtype)
    return _has_parallel_samples(matrix.apply_adjoint(probes)[:, is_seen])


def _has_parallel_samples(samples: Array) -> bool:
    """Return whether two columns of the (64, N) `samples` are nearly parallel."""
    is_complex = np.iscomplexobj(samples)
    signs = (samples * samples[:1].conj()).real > 0 if is_complex else (samples > 0) ^ (samples[:1] > 0)
    # This is `packbits`, which is ten times slower down the columns.
    bits = np.ascontiguousarray(signs).view(np.uint8).reshape(8, 8, -1)
    packed = np.einsum("ijk,j->ki", bits, 1 << np.arange(8, dtype=np.uint8))
    hashes = np.ascontiguousarray(packed).view(np.uint64)[:, 0]
    for rotation in (1, 16, 32, 48):  # Other bits lead each time.
        order = np.argsort(hashes << rotation | hashes >> 64 - rotation)
        candidates = np.flatnonzero(np.bitwise_count(hashes[order[1:]] ^ hashes[order[:-1]]) <= _MAX_HASH_DISTANCE)
        first = samples[:, order[candidates]].astype(complex)
        second = samples[:, order[candidates + 1]].astype(complex)
        powers = square_magnitude(first).sum(0) * square_magnitude(second).sum(0)
        if (square_magnitude((first * second.conj()).sum(0)) > _MIN_PARALLEL_COSINE_SQUARED * powers).any():
            return True
    return False
