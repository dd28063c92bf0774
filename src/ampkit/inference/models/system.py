"""The linear system y = A x + noise in working units, on which models are compared."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ampkit.backend.arrays import get_float_dtype, is_single_precision, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.constraints import is_nonnegative
from ampkit.inference.normalization import MAX_DENSIFIED_ENTRIES
from ampkit.operators import Mask, Matrix
from ampkit.operators.base import Composition, Operator, Scaled
from ampkit.solvers.problem import Problem

# Up to both limits, evidence is computed by dense linear algebra. That takes a few seconds at most.
MAX_DENSE_SIDE, MAX_DENSE_WORK = 640, 7e8
_MIN_SINGULAR_VALUE = 1e-9  # Relative to the largest. A weaker direction counts as unmeasured.
_MIN_CONSTANT_GAIN = 1e-4  # The relative norm of A·1 below which the constant counts as unmeasured.
_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 3e-7, 1e-12  # The relative error of a measurement, which counts as noise.


class Target(NamedTuple):
    """The measurements of signals that have been divided by `unit`. Scalars are (batch, 1) columns."""

    y: Array
    unit: Array
    noise_unit: Array  # Converts a standard deviation of `y` to the user's units.
    min_noise_var: Array  # The given noise variance, or that of rounding.


def take_rows(operator: Operator, rows: Array) -> Operator:
    """Return the operator that gives only the measurements `rows`."""
    return Matrix(operator.array[rows]) if isinstance(operator, Matrix) else Mask(operator.shape[0], rows) @ operator


def weight_rows(operator: Operator, weights: Array) -> Operator:
    """Return `operator` with each row multiplied by its weight."""
    if isinstance(operator, Matrix):
        return Matrix(sparse.diags_array(weights) @ operator.array)
    return Composition(Scaled(Mask(len(weights)), weights), operator)


class LinearSystem:
    """The user's operator, scaled as a whole. Unlike a solver's, it does not depend on the prior."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.spec = problem, problem.spec
        self.dtype = get_float_dtype(False, problem.spec.is_complex)
        self.operator = Scaled(problem.source.for_signal(problem.spec.is_complex), 1 / problem.normalization.norm)
        side, length = sorted(self.operator.shape)
        self.is_dense = side <= MAX_DENSE_SIDE and side * length <= min(MAX_DENSIFIED_ENTRIES, MAX_DENSE_WORK / side)

    def create_target(self, y: Array, unit: Array) -> Target:
        """Convert the user's (batch, M) measurements of signals whose scale is the column `unit`."""
        problem = self.problem
        scale = unit * problem.normalization.norm
        values = problem.estimate_projections(y)[0] / scale
        is_single = is_single_precision(y.dtype) or is_single_precision(problem.source.dtype)
        rounding = (_SINGLE_ROUNDING if is_single else _DOUBLE_ROUNDING) ** 2 * square_magnitude(values).mean(1)
        noise_unit = scale * problem.part_count**0.5
        noise_var = (problem.noise_var or 0) / noise_unit / noise_unit
        return Target(values, unit, noise_unit, np.maximum(noise_var, rounding[:, None] + 1e-100))

    @cached_property
    def constant_response(self) -> Array:
        """A applied to a signal of ones, as a (1, M) row."""
        return self.operator.apply(np.ones((1, self.spec.size), self.spec.dtype)).astype(self.dtype)

    @cached_property
    def measures_constant(self) -> bool:
        return bool(np.linalg.norm(self.constant_response) > _MIN_CONSTANT_GAIN * self.spec.size**0.5)

    @cached_property
    def unmeasured_offsets(self) -> Array:
        """The signals that are one in a single colour channel, or everywhere, and that A maps to zero, as rows."""
        spec = self.spec
        labels = np.zeros(spec.size, int)
        if spec.channel_axis is not None:
            labels = np.broadcast_to(np.indices(spec.shape, sparse=True)[spec.channel_axis], spec.shape).ravel()
        offsets = (labels == np.arange(labels.max() + 1)[:, None]).astype(spec.real_dtype)
        gains = np.linalg.norm(self.operator.apply(offsets.astype(spec.dtype)), axis=1) / offsets.sum(1) ** 0.5
        return np.asarray(offsets[gains <= _MIN_CONSTANT_GAIN])

    @property
    def is_nonnegative(self) -> bool:
        return self.problem.nonnegative or is_nonnegative(self.problem.step)

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        dtype = get_float_dtype(False, self.spec.is_complex and self.operator.is_complex)
        left, singular, right = np.linalg.svd(self.operator.to_array(dtype), full_matrices=False)
        is_kept = singular > _MIN_SINGULAR_VALUE * singular[0]
        return left[:, is_kept], singular[is_kept, None] * right[is_kept]

    @property
    def rows(self) -> Array:
        """For a dense system: the (rank, N) matrix that maps x to the values of `rotate`."""
        return self._factors[1]

    @property
    def null_count(self) -> int:
        """For a dense system: the number of combinations of the measurements that contain noise alone."""
        return self.operator.shape[0] - len(self.rows)

    def rotate(self, y: Array) -> tuple[Array, Array]:
        """For a dense system: return y in the range of A, and a column of the squared norm of the remainder."""
        left = self._factors[0]
        values = y @ left.conj()
        return values, square_magnitude(y - values @ left.T).sum(1, keepdims=True) * (self.null_count > 0)
