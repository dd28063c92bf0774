"""Every row of the plan is reached by a real problem."""

from functools import cache

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from ampkit import channels, denoisers, operators, priors
from ampkit.inference.analysis import Analysis
from ampkit.inference.planning import PLANS, OperatorKind, StepKind, classify_operator, classify_step, select_plan
from ampkit.inference.validation import as_signal_step, build_problem
from ampkit.steps import SignalStep

SHAPE, SIZE = (28, 28), 784
OUTLIERS, MAGNITUDE = {"channel": channels.Outliers()}, {"channel": channels.Magnitude()}


@cache
def build_operator(name):
    gaussian = operators.random_matrix(400, SIZE)
    return {
        "gaussian": lambda: gaussian,
        "few rows": lambda: gaussian[:30],
        "many rows": lambda: operators.random_matrix(1600, 2 * 28 * 29),
        "duplicate": lambda: np.column_stack([gaussian[:, 1:], gaussian[:, 5]]),
        "correlated": lambda: gaussian + 0.8 * np.roll(gaussian, 1, 1),
        "uneven": lambda: gaussian * np.random.default_rng(0).permutation(np.geomspace(0.3, 3, SIZE)),
        "blur": lambda: gaussian_filter1d(np.eye(SIZE), 4)[::8],
        "mask": lambda: operators.Mask.random(SHAPE, 0.5),
        "large mask": lambda: operators.Mask.random((56, 56), 0.6),
        "identity": lambda: operators.Mask(SHAPE),
        "convolution": lambda: operators.Convolution(np.eye(5), SHAPE),
        "fourier": lambda: operators.Fourier.random(SHAPE, 0.3, signs=False),
        "modulated": lambda: operators.DCT.random(SHAPE, 0.5),
        "coupled": lambda: operators.SpatiallyCoupled(SIZE),
    }[name]()


class OwnPrior(SignalStep):
    """A standard normal prior with the default traits."""

    def initialize_state(self, batch):
        return batch.create_estimate(0.0, 1.0), None

    def step(self, evidence, batch, state):
        variance = 1 / (1 + evidence.precision)
        return batch.create_estimate(evidence.noisy * (1 - variance), variance), None


@cache
def build_step(name):
    if name == "mnist-best":
        pytest.importorskip("torch")
    if name == "own prior":
        return OwnPrior()
    if name == "process":
        return priors.GaussianProcess()
    if name == "mixture":
        return priors.GaussianMixture(1, rank=4).fit(np.random.default_rng(0).standard_normal((20, SIZE)))
    steps = {"sparse": priors.SparseMixture(), "soft": denoisers.SoftThreshold(), "tv": denoisers.TotalVariation()}
    return as_signal_step(steps.get(name, name))


# The step, the operator, further arguments, the operator's kind, and the solver's name.
CASES = [
    ("sparse", "fourier", {"basis": "wavelet"}, "FOURIER_IN_WAVELETS", "vamp-subbands"),
    ("sparse", "blur", {}, "FACTORIZABLE", "vamp-entries"),
    ("sparse", "correlated", {}, "MILDLY_COHERENT", "vamp"),
    ("sparse", "duplicate", OUTLIERS, "COHERENT_IID", "amp"),
    ("sparse", "blur", OUTLIERS, "COHERENT", "vamp"),
    ("sparse", "gaussian", MAGNITUDE, "IID_FOR_VAMP", "vamp"),
    ("sparse", "gaussian", {}, "IID", "amp"),
    ("sparse", "coupled", {}, "COUPLED", "amp"),
    ("sparse", "modulated", {}, None, "vamp"),
    ("soft", "duplicate", {}, "COHERENT_IID", "amp"),
    ("soft", "blur", {}, "COHERENT", "vamp"),
    ("soft", "gaussian", OUTLIERS, "IID_FOR_VAMP", "vamp"),
    ("soft", "uneven", {}, "IID", "amp"),
    ("soft", "mask", {}, "LINEAR", "vamp"),
    ("tv", "convolution", {}, "COLORING", "splitting"),
    ("tv", "uneven", {}, "UNEVEN", "splitting"),
    ("tv", "gaussian", OUTLIERS, "IID_FOR_VAMP", "vamp"),
    ("tv", "gaussian", {}, "IID", "amp"),
    ("tv", "modulated", {}, "LINEAR", "vamp"),
    ("tv", "modulated", MAGNITUDE, None, "vamp"),
    ("photo-best", "identity", {}, "IDENTITY", "denoising"),
    ("photo-best", "mask", {}, "IMAGING", "recurrent"),
    ("photo-best", "identity", {"channel": channels.Poisson(10.0)}, "IDENTITY", "denoising"),
    ("photo-best", "convolution", {"channel": channels.Poisson(10.0)}, "COLORING", "recurrent"),
    ("photo-best", "uneven", {}, "UNEVEN", "recurrent"),
    ("photo-best", "gaussian", {}, "IID_FOR_VAMP", "vamp"),
    ("photo-best", "many rows", {"shape": (56, 29)}, "IID", "amp"),
    ("photo-best", "modulated", {}, "LINEAR", "vamp"),
    ("mnist-best", "mask", {}, "SAMPLED", "sampling"),
    ("mnist-best", "large mask", {"shape": (56, 56)}, "UNEVEN", "splitting"),
    ("mnist-best", "mask", OUTLIERS, "UNMIXED", "vamp"),
    ("mnist-best", "gaussian", {}, "IID_FOR_VAMP", "vamp"),
    ("mnist-best", "many rows", {"shape": (56, 29)}, "IID", "amp"),
    ("mnist-best", "modulated", {}, "LINEAR", "vamp"),
    ("process", "blur", {}, "SHOWS_PHASE", "gaussian-process"),
    ("mixture", "gaussian", {}, "CLOSED_FORM", "exact"),
    ("own prior", "mask", {}, "UNEVEN", "splitting"),
    ("mnist-grbm", "blur", {}, "FACTORIZABLE", "vamp-entries"),
    ("mnist-grbm", "mask", {}, "UNMIXED", "vamp"),
    ("mnist-grbm", "few rows", {}, "UNDERDETERMINED", "vamp"),
    ("mnist-grbm", "gaussian", MAGNITUDE, "IID_FOR_VAMP", "vamp"),
    ("mnist-grbm", "gaussian", {}, "IID", "amp"),
    ("mnist-factorized", "coupled", {}, "COUPLED", "amp"),
]


@pytest.mark.parametrize(("step", "operator", "options", "kind", "solver"), CASES)
def test_problem_selects_row(step, operator, options, kind, solver):
    A = build_operator(operator)
    problem = build_problem(np.zeros(A.shape[0]), A, build_step(step), **{"shape": SHAPE} | options)
    analysis = Analysis(problem)
    assert classify_operator(analysis, classify_step(problem.traits)) is (kind and OperatorKind[kind])
    assert select_plan(analysis, problem.traits).solver(problem).name == solver


def test_cases_cover_every_row():
    covered = {(classify_step(build_step(step).traits), kind) for step, _, _, kind, _ in CASES}
    assert {(step_kind, kind.name) for step_kind in StepKind for kind in PLANS[step_kind]} <= covered
