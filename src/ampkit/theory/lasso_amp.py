"""The Lasso, ½‖y - A x‖² + λ‖x‖₁, as a fixed point of AMP; and its predicted risk.

AMP with a soft threshold θ stops at the Lasso's solution for λ = θ (1 - non-zeros / M).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from ampkit.backend import checks
from ampkit.backend.arrays import cast_like
from ampkit.backend.types import Array
from ampkit.denoisers.base import Denoiser
from ampkit.inference.batches import Recovery, build_result
from ampkit.operators import as_operator
from ampkit.priors.scalar import ScalarPrior
from ampkit.result import Result, Status
from ampkit.steps import Batch, Estimate, Evidence, IterationDefaults, StepTraits
from ampkit.theory.risk import check_scalar_prior


@dataclass(frozen=True)
class _CalibratedThreshold(Denoiser[Array | None]):
    """Its state is the column θ · non-zeros / M of the previous iteration."""

    penalty: float  # For columns of norm one.

    traits = StepTraits(is_real=True, is_posterior=False, defaults=IterationDefaults(min_error_bar=0.1))

    def _compute_threshold(self, sigma: Array, batch: Batch, state: Array | None) -> Array:
        return self.penalty / batch.unit + (1.5 * sigma if state is None else state)

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: Array | None) -> tuple[Array, Array]:
        threshold = self._compute_threshold(sigma, batch, state)
        active = np.abs(noisy) > threshold
        return active * (noisy - np.sign(noisy) * cast_like(threshold, noisy)), cast_like(active, noisy)

    def step(self, evidence: Evidence, batch: Batch, state: Array | None) -> tuple[Estimate, Array]:
        estimate, _ = super().step(evidence, batch, state)
        assert estimate.divergence is not None
        threshold = self._compute_threshold(np.maximum(evidence.precision.astype(float), 1e-30) ** -0.5, batch, state)
        return estimate, threshold * estimate.divergence / batch.spec.rate


def lasso(y: Any, A: Any, penalty: float, *, max_iterations: int = 5000) -> Result:
    """Solve the Lasso with λ = `penalty` by AMP, for a real matrix that looks zero-mean and i.i.d.

    scikit-learn's `alpha` is `penalty / M`. "converged" means that the Lasso's optimality conditions hold.

    Args:
        y: `(M,)` or `(batch, M)` measurements.
        A: The `(M, N)` matrix or operator.
        penalty: λ, above zero.
        max_iterations: The iteration limit.

    Raises:
        ValueError: If `A` has a non-zero mean, or the data are complex.
    """
    y, operator = checks.check_array("y", y), as_operator(A)
    penalty = checks.check_number("penalty", penalty, 0, ends="(]")
    normalization = Recovery(y, operator, _CalibratedThreshold(1.0), solver="amp").problem.normalization
    if normalization.mean_weight:
        raise ValueError(
            "A has a non-zero mean, where AMP does not reach the Lasso's solution: center it, or use recover"
        )
    step = _CalibratedThreshold(penalty / normalization.norm**2)
    recovery = Recovery(y, operator, step, solver="amp", max_iterations=max_iterations, tolerance=1e-6, damping=0.1)
    fields = recovery.run(y)
    x = fields["mean"].reshape(len(fields["mean"]), -1).astype(float)
    gradient = operator.apply_adjoint(np.atleast_2d(y) - operator.apply(x)) / penalty
    optimal = np.where(x == 0, np.abs(gradient) - 1, np.abs(gradient - np.sign(x))).max(1) < 1e-2
    failed = np.where(fields["status"] == Status.DIVERGED.value, Status.DIVERGED.value, Status.STEP_LIMIT.value)
    return replace(
        build_result(fields | {"status": np.where(optimal, Status.CONVERGED.value, failed)}, y.ndim == 1), learned={}
    )


class LassoRisk(NamedTuple):
    """The predicted fixed point of the Lasso."""

    mse: float
    threshold: float  # The equivalent soft threshold, in units of σ.
    sigma: float
    density: float  # The fraction of the solution's entries that are non-zero.


def _compute_soft_threshold_risk(prior: ScalarPrior, sigma: float, threshold: float) -> tuple[float, float]:
    """Return the error and the fraction of non-zeros of x + σ z after soft thresholding, by Stein's identity."""
    weights, means, variances = prior.mixture
    width = np.sqrt(variances + sigma**2)
    low, high = (-threshold - means) / width, (threshold - means) / width
    inside = ndtr(high) - ndtr(low)
    edge = (
        width
        * ((means - threshold) * np.exp(-(low**2) / 2) - (means + threshold) * np.exp(-(high**2) / 2))
        / np.sqrt(2 * np.pi)
    )
    squared_shift = weights @ ((means**2 + width**2) * inside + edge + threshold**2 * (1 - inside))
    active = float(weights @ (1 - inside))
    return float(squared_shift + sigma**2 * (2 * active - 1)), active


def lasso_risk(prior: ScalarPrior, rate: float, noise_var: float, penalty: float) -> LassoRisk:
    """Predict the Lasso's error at λ = `penalty`, for signals from `prior` and matrix entries of variance 1/N."""
    rate, penalty = (
        checks.check_number("rate", rate, 0, ends="(]"),
        checks.check_number("penalty", penalty, 0, ends="(]"),
    )
    noise_var, unit = checks.check_number("noise_var", noise_var, 0), check_scalar_prior(prior).unit

    def find_threshold(sigma: float) -> float:
        def compute_penalty_residual(threshold: float) -> float:
            return threshold * (rate - _compute_soft_threshold_risk(prior, sigma, threshold)[1]) - penalty

        upper_bound = 2 * penalty / rate + 10 * sigma + 10 * unit / min(rate, 1) ** 0.5
        return float(brentq(compute_penalty_residual, 0, upper_bound, xtol=1e-14 * unit))

    def compute_rate_residual(log_sigma: float) -> float:
        sigma = float(np.exp(log_sigma))
        return (noise_var + _compute_soft_threshold_risk(prior, sigma, find_threshold(sigma))[0]) / sigma**2 - rate

    sigma = float(
        np.exp(brentq(compute_rate_residual, np.log(1e-12 * unit), np.log(1e3 * ((noise_var + unit**2) / rate) ** 0.5)))
    )
    threshold = find_threshold(sigma)
    mse, density = _compute_soft_threshold_risk(prior, sigma, threshold)
    return LassoRisk(mse, threshold / sigma, sigma, density)
