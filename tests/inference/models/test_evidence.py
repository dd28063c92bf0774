from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import ampkit
from ampkit.inference.convergence import Controls
from ampkit.inference.models import evidence
from ampkit.inference.models.candidates import Candidate
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.validation import build_problem


def test_sparse_evidence_matches_enumeration(rng, monkeypatch):
    monkeypatch.setattr(evidence, "_MIXTURE_COST", 0)
    A, x = rng.standard_normal((20, 9)), np.array([0, 1.0, 0, 0, -2, 0, 0, 0, 0])
    y = (A @ x + 0.3 * rng.standard_normal(20))[None]
    problem = build_problem(y, A, ampkit.priors.SparseMixture(components=1), noise_var=0.09)
    outcome = Candidate(problem).executor.run(y, np.arange(1), None, Controls())
    weights, means, variances = (outcome.learned[name][0] for name in ("weights", "means", "variances"))
    terms = [
        np.log(weights[support]).sum()
        + stats.multivariate_normal.logpdf(y[0], A @ means[support], A * variances[support] @ A.T + 0.09 * np.eye(20))
        for support in map(list, product((0, 1), repeat=9))
    ]
    expected = logsumexp(terms)
    actual = evidence.compute_log_evidence(LinearSystem(problem), problem, outcome, y)
    assert actual.item() == pytest.approx(expected, abs=0.3)
