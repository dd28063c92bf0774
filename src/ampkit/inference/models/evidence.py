"""The evidence of a sparse model on a dense system, by expectation propagation from any solver's last step."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import logsumexp

from ampkit.backend.arrays import select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.models.system import LinearSystem, Target
from ampkit.inference.outcome import STATUS_CODES, Outcome
from ampkit.priors.sparse import SparseMixture
from ampkit.result import Status
from ampkit.solvers.expectation_propagation import compute_sites
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence
from ampkit.units.mixture import mixture_posterior
from ampkit.units.responsibilities import compute_log_density, compute_log_joint

_MAX_UNCONVERGED_GAIN = 1.0  # Nats per entry of its prior over its site, which may be far from its fixed point.
_MIXTURE_COST, _GROUP_COST = 4.0, 5.0  # Nats for parameters that are maximized and not integrated.
_NOISE_COST = 2.0  # Likewise for the noise level.
_RESOLUTION = 1e-11  # The smallest variance, relative to the largest, that the factorization can tell from zero.


def compute_log_evidence(system: LinearSystem, problem: Problem, outcome: Outcome, y: Array) -> Array:
    """Return ln p(y) for each signal, with y in the units in which the signal's scale is `outcome.unit`.

    Each entry's prior is replaced by a Gaussian site. The evidence is that of the sites, which has a closed form,
    times each entry's ratio of its true prior to its site under the cavity distribution.
    """
    step, (evidence, mixture) = problem.step, outcome.last_step
    assert isinstance(step, SparseMixture)
    target, edges = system.create_target(y, outcome.unit), np.array(step.groups or (0, system.spec.size))
    evidence = Evidence(evidence.noisy.astype(system.dtype), evidence.precision.astype(float))
    estimate = Estimate(*mixture_posterior(mixture, *evidence, edges, step.nonnegative)[:2])
    site_means, site_variances = compute_sites(estimate, evidence)
    noise_vars = np.maximum((outcome.noise_std[:, None] / target.noise_unit) ** 2, target.min_noise_var)
    rows, log_evidence = problem.to_coefficients(system.rows), np.full(len(y), -np.inf)
    for index in np.flatnonzero(np.isfinite(site_means + site_variances + noise_vars).all(1)):
        row = np.array([index])
        site = site_means[index], site_variances[index] + _RESOLUTION * site_variances[index].max()
        gaussian_part, cavity = _integrate_sites(system, rows, select_rows(target, row), *site, noise_vars[index, 0])
        log_joint = compute_log_joint(select_rows(mixture, row), *cavity, edges, step.nonnegative)
        log_sites = compute_log_density(cavity.noisy - site[0], site[1] + 1 / cavity.precision)
        max_gain = np.inf if outcome.status[index] == STATUS_CODES[Status.CONVERGED] else _MAX_UNCONVERGED_GAIN
        log_evidence[index] = gaussian_part + np.minimum(logsumexp(log_joint, 0) - log_sites, max_gain).sum()
    return log_evidence - _MIXTURE_COST - _GROUP_COST * (len(edges) - 1) - _NOISE_COST * problem.learns_noise


def _integrate_sites(
    system: LinearSystem, rows: Array, target: Target, mean: Array, variance: Array, noise_var: float
) -> tuple[float, Evidence]:
    """Return one signal's log-evidence under the prior N(mean, variance), and each entry's cavity distribution."""
    half, (values, null_energy) = 1.0 if system.spec.is_complex else 0.5, system.rotate(target.y)
    covariance = rows * variance @ rows.conj().T
    noise_var = max(noise_var, 1e-3 * _RESOLUTION * covariance.diagonal().real.max())
    factor = cholesky(covariance + noise_var * np.eye(len(rows)), lower=True)
    residual, whitened = (solve_triangular(factor, x, lower=True) for x in (values[0] - rows @ mean, rows))
    log_determinant = 2 * np.log(factor.diagonal().real).sum() + system.null_count * np.log(noise_var)
    energy = square_magnitude(residual).sum() + null_energy.item() / noise_var
    log_evidence = -half * (target.y.size * np.log(np.pi / half) + log_determinant + energy)
    curvature = np.maximum(square_magnitude(whitened).sum(0), 1e-15)
    precision = 1 / np.maximum(1 / curvature - variance, _RESOLUTION * variance)
    return log_evidence, Evidence((mean + residual @ whitened.conj() / curvature)[None], precision[None])
