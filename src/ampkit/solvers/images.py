"""What the solvers for images share: they need only products with the operator and its regularised solve."""

import numpy as np

from ampkit.backend.arrays import cast_like
from ampkit.backend.types import Array
from ampkit.channels import Gaussian
from ampkit.operators.weighted import RowWeighted
from ampkit.solvers.base import Observations, Solver
from ampkit.solvers.problem import Problem

_MIN_RELATIVE_VARIANCE = 1e-3  # Of the median. A wider range of row weights would stall conjugate gradients.


class ImageSolver[StateT](Solver[StateT]):
    """Treats the noise as white and Gaussian: after weighting rows of known variances, or on a channel's rough A x."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._row_weights: Array | None = None
        self._noise_ratio = 1.0  # The noise variance after weighting, over its mean before.
        if isinstance(problem.channel, Gaussian):
            variances = problem.channel.variance.repeat(problem.part_count)
            precisions = 1 / np.maximum(variances, _MIN_RELATIVE_VARIANCE * np.median(variances[variances > 0]))
            self._row_weights = np.sqrt(precisions / precisions.mean())
            self._noise_ratio = float(1 / (precisions.mean() * variances.mean()))
            self.operator = RowWeighted(self.operator, self._row_weights)

    def get_measurements(self, data: Observations) -> Array:
        """Return the measurements that go with `self.operator`."""
        return data.y if self._row_weights is None else data.y * cast_like(self._row_weights, data.y)

    def get_known_noise_var(self, data: Observations) -> Array:
        """Return a column of the noise variance that is known. If the noise is learned, this is a lower bound."""
        return data.min_noise_var + data.rough_noise_var * self._noise_ratio
