"""The evidence of a sparse model on a small system, by expectation propagation from any solver's last step."""

import numpy as np
from scipy.special import logsumexp

from ampkit.backend.arrays import concatenate_rows, select_rows
from ampkit.backend.types import Array
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import STATUS_CODES, Outcome
from ampkit.posterior import DensePosterior
from ampkit.priors.sparse import SparseMixture
from ampkit.result import Status
from ampkit.solvers.expectation_propagation import compute_sites
from ampkit.solvers.problem import Problem
from ampkit.steps import Estimate, Evidence
from ampkit.units.mixture import mixture_posterior
from ampkit.units.responsibilities import compute_log_density, compute_log_joint

_MAX_UNCONVERGED_GAIN = 1.0  # Nats per entry of its prior over its site, which may be far from its fixed point.
_MIXTURE_COST = 4.5  # Nats for the parameters of each mixture, which are maximised and not integrated.
_RESOLUTION = 1e-11  # The smallest variance, relative to the largest, that the factorisation can tell from zero.


def compute_log_evidence(system: LinearSystem, problem: Problem, outcome: Outcome, y: Array) -> Array:
    """Return ln p(y) for each signal, in the user's units. It is NaN for a signal whose run overflowed.

    Each entry's prior is replaced by a Gaussian site. The evidence is that of the sites, which has a closed form,
    times each entry's ratio of its true prior to its site under the cavity distribution.
    """
    step = problem.step
    assert isinstance(step, SparseMixture)
    evidence, mixture = outcome.last_step
    edges = np.array(step.groups or (0, system.spec.size))
    evidence = Evidence(evidence.noisy.astype(system.dtype), evidence.precision.astype(float))
    estimate = Estimate(*mixture_posterior(mixture, *evidence, edges, step.nonnegative)[:2])
    site_means, site_variances = compute_sites(estimate, evidence)
    site_variances = site_variances + _RESOLUTION * site_variances.max(1, keepdims=True)
    noise_vars = (outcome.noise_std[:, None] / system.get_noise_unit(outcome.unit)) ** 2
    noise_vars = np.maximum(noise_vars, system.compute_min_noise_var(y, outcome.unit))

    posterior = DensePosterior(system.compose_basis(problem.basis), system.dtype)
    target = posterior.prepare_target(system.scale_measurements(y, outcome.unit))
    parts = []
    for row in np.arange(len(y))[:, None]:
        part = posterior.condition(
            select_rows(target, row), site_means[row], site_variances[row[0]], noise_vars[row[0], 0]
        )
        parts.append((part.gradient, part.curvature[None], part.log_evidence))
    gradients, curvatures, gaussian_part = concatenate_rows(parts)
    curvatures = np.maximum(curvatures, 1e-15)
    cavity_means = site_means + gradients / curvatures
    cavity_variances = np.maximum(1 / curvatures - site_variances, _RESOLUTION * site_variances)

    log_priors = logsumexp(compute_log_joint(mixture, cavity_means, 1 / cavity_variances, edges, step.nonnegative), 0)
    log_sites = compute_log_density(cavity_means - site_means, site_variances + cavity_variances)
    max_gain = np.where(outcome.status == STATUS_CODES[Status.CONVERGED], np.inf, _MAX_UNCONVERGED_GAIN)
    gains = np.minimum(log_priors - log_sites, max_gain[:, None]).sum(1)
    real_count = system.operator.shape[0] * (1 + system.spec.is_complex)
    jacobian = real_count * np.log(outcome.unit[:, 0] * system.problem.normalization.norm)
    return np.asarray(gaussian_part + gains - _MIXTURE_COST * (len(edges) - 1) - jacobian)
