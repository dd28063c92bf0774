"""The generalized Anscombe transform (Mäkitalo and Foi, 2013), in a form that becomes linear as the gain vanishes."""

from typing import Any, NamedTuple

from ampkit.backend.devices import get_namespace


class Stabilizer(NamedTuple):
    """Maps values whose noise variance is affine in their mean to values with unit noise.

    Each field is a number, or an array that broadcasts against the values.
    """

    level: Any  # Any typical value.
    std: Any  # The noise standard deviation at `level`.
    skewness: Any  # The gain over `std`.

    def apply(self, values: Any) -> tuple[Any, Any]:
        """Return the stabilized values, and the skewness that the noise had at each."""
        xp = get_namespace(values)
        standardized = (values - self.level) / self.std + 3 / 8 * self.skewness
        variance = 1 + self.skewness * standardized
        root = xp.sqrt(xp.clip(variance, min=0.0))
        # Below the value of zero variance the root has no meaning, so the transform continues as a line.
        stabilized = 2 * standardized / (root + 1)
        return stabilized, self.skewness / xp.sqrt(root**2 + self.skewness**2 / 2 + 1e-12)

    def invert(self, mean: Any, variance: Any) -> tuple[Any, Any]:
        """Return the moments in the original units, without the bias that the root gives to a mean."""
        xp = get_namespace(mean)
        slope = 1 + self.skewness * mean / 2
        curvature = xp.where(slope > 0, self.skewness * mean**2 / 4, -mean / 2)
        standardized = mean + curvature - self.skewness / 8
        gain = slope**2 + self.skewness**2 * variance / 8
        return self.level + self.std * standardized, self.std**2 * gain * variance
