"""The linear system y = A x + noise, which all models of a problem share."""

from functools import cached_property

import numpy as np

from ampkit.backend.arrays import compute_row_power, get_float_dtype, is_single_precision
from ampkit.backend.types import Array
from ampkit.inference.constraints import is_nonnegative
from ampkit.operators import Mask, Matrix
from ampkit.operators.base import Composition, Operator, Scaled
from ampkit.posterior.stationary import is_small_system
from ampkit.posterior.stationary.base import MIN_CONSTANT_GAIN
from ampkit.solvers.problem import Problem


def take_rows(operator: Operator, rows: Array) -> Operator:
    """Return the operator that gives only the measurements `rows`."""
    if isinstance(operator, Matrix):
        return Matrix(operator.array[rows])
    return Mask(operator.shape[0], rows) @ operator


class LinearSystem:
    """The user's operator, scaled as a whole. Unlike a solver's, it does not depend on the prior."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.spec = problem.spec
        self.dtype = get_float_dtype(False, problem.spec.is_complex)
        self.operator = Scaled(problem.source.for_signal(problem.spec.is_complex), 1 / problem.normalization.norm)
        self.is_small = is_small_system(self.operator)

    def scale_measurements(self, y: Array, unit: Array) -> Array:
        """Return the user's (batch, M) measurements as those of signals that are divided by the column `unit`."""
        return self.problem.estimate_projections(y)[0] / (unit * self.problem.normalization.norm)

    def get_noise_unit(self, unit: Array) -> Array:
        """Return what converts a standard deviation of scaled measurements to the user's units."""
        return unit * self.problem.normalization.norm * self.problem.part_count**0.5

    def compute_min_noise_var(self, y: Array, unit: Array) -> Array:
        """Return a column of the noise variance that was given, or that of rounding, for the scaled measurements."""
        is_single = is_single_precision(y.dtype) or is_single_precision(self.problem.source.dtype)
        rounding = (3e-7 if is_single else 1e-12) ** 2 * compute_row_power(self.scale_measurements(y, unit))
        noise_unit = self.get_noise_unit(unit)
        return np.maximum((self.problem.noise_var or 0) / noise_unit / noise_unit, rounding + 1e-100)

    @cached_property
    def _matrix(self) -> Matrix:
        return Matrix(self.operator.to_array(get_float_dtype(False, self.spec.is_complex and self.operator.is_complex)))

    def compose_basis(self, basis: Operator | None) -> Operator:
        """Return the operator on coefficients in `basis`. On a small system, all bases share one decomposition."""
        operator = self._matrix if self.is_small else self.operator
        return operator if basis is None else Composition(operator, basis.H)

    @cached_property
    def unmeasured_offsets(self) -> Array:
        """The signals that are one in a single colour channel, or everywhere, and that A maps to zero, as rows."""
        spec = self.spec
        labels = np.zeros(spec.size, int)
        if spec.channel_axis is not None:
            labels = np.broadcast_to(np.indices(spec.shape, sparse=True)[spec.channel_axis], spec.shape).ravel()
        offsets = (labels == np.arange(labels.max() + 1)[:, None]).astype(spec.real_dtype)
        gains = np.linalg.norm(self.operator.apply(offsets.astype(spec.dtype)), axis=1) / offsets.sum(1) ** 0.5
        return np.asarray(offsets[gains <= MIN_CONSTANT_GAIN])

    @property
    def is_nonnegative(self) -> bool:
        return self.problem.nonnegative or is_nonnegative(self.problem.step)
