import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logsumexp

import ampkit
from ampkit import priors
from ampkit.priors.rbm import training as rbm_training
from ampkit.priors.rbm.machine import Machine
from ampkit.units import KINDS, Layer


def create_machine(rng, visible_kind, hidden_kind, shape, coupling):
    def create_layer(kind, size):
        parameters = np.stack([rng.uniform(1, 3, size), rng.normal(0, 0.7, size), rng.normal(0, 0.5, size)])
        return Layer(kind, parameters, *((-0.5, 1) if kind.startswith("truncated") else ()))

    return Machine(
        create_layer(visible_kind, shape[0]), create_layer(hidden_kind, shape[1]), coupling * rng.standard_normal(shape)
    )


def find_fixed_point(machine, precision=0.0, field=0.0):
    state = machine.clamp_visible(np.zeros((1, machine.visible.size)))
    return machine.find_fixed_point(state, precision, field, max_sweeps=2000, tolerance=1e-13)[::-1]


@pytest.mark.parametrize("kind", KINDS)
def test_machine_matches_exact_enumeration(kind, rng):
    machine = create_machine(rng, kind, "binary", (7, 6), 0.12)
    hidden = np.array(list(itertools.product([0.0, 1.0], repeat=6)))
    for precision, field in [(rng.uniform(0, 3, 7), rng.standard_normal(7)), (0.0, 0.0)]:
        given = machine.visible.moments(precision, field + hidden @ machine.weights.T)
        log_weights = machine.hidden.log_weight(hidden).sum(1) + machine.visible.log_partition(given).sum(1)
        probabilities = np.exp(log_weights - logsumexp(log_weights))
        mean = probabilities @ given.mean
        state, actual = find_fixed_point(machine, precision, field)
        np.testing.assert_allclose(actual.mean[0], mean, atol=2e-3)
        np.testing.assert_allclose(
            actual.variance[0], probabilities @ (given.variance + given.mean**2) - mean**2, rtol=1e-2
        )
    assert machine.compute_log_partition(state).item() == pytest.approx(logsumexp(log_weights), abs=2e-3)
    x = machine.visible.sample(np.zeros((3, 7)), rng)
    exact = machine.visible.log_weight(x).sum(1) + logsumexp(
        x @ machine.weights @ hidden.T + machine.hidden.log_weight(hidden).sum(1), 1
    )
    np.testing.assert_allclose(machine.compute_log_weight(x), exact)


def test_machine_matches_edge_messages(rng):
    """Equations (14)-(18) of Tramel et al. (2016), with a message on every edge."""
    machine = create_machine(rng, "truncated-gauss-bernoulli", "binary", (40, 30), 0.15)
    W, precision, field = machine.weights, rng.uniform(0, 3, 40), rng.standard_normal(40)
    hidden_mean = hidden_variance = np.zeros_like(W)
    for _ in range(60):
        A, B = -(W**2) * hidden_variance, W * hidden_mean
        _, mean, variance = machine.visible.moments(precision + A.sum(1) - A.T, field + B.sum(1) - B.T)
        A_h, B_h = -(W**2) * variance.T, W * mean.T
        _, hidden_mean, hidden_variance = machine.hidden.moments(A_h.sum(0) - A_h, B_h.sum(0) - B_h)
    beliefs = machine.visible.moments(precision + A.sum(1), field + B.sum(1))
    np.testing.assert_allclose(find_fixed_point(machine, precision, field)[1][1:], beliefs[1:], atol=5e-4)


@pytest.mark.parametrize(
    ("visible", "hidden"),
    [("truncated-gauss-bernoulli", "binary"), ("gaussian", "truncated-gaussian"), ("binary", "gauss-bernoulli")],
)
def test_gradient_matches_finite_differences(visible, hidden, rng):
    machine = create_machine(rng, visible, hidden, (4, 3), 0.3)
    data = machine.visible.sample(np.zeros((20, 4)), rng)

    def compute_likelihood():
        copy = replace(machine)
        return copy.compute_log_weight(data).mean() - copy.compute_log_partition(find_fixed_point(copy)[0]).item()

    observed, expected = (
        rbm_training.compute_clamped_statistics(machine, data),
        rbm_training.compute_tap_statistics(machine, find_fixed_point(machine)[0], 1)[0],
    )
    for values, *terms in zip(
        (machine.weights, machine.visible.parameters, machine.hidden.parameters), observed, expected, strict=True
    ):
        for index in list(np.ndindex(values.shape))[::2]:
            values[index] += 1e-5
            above = compute_likelihood()
            values[index] -= 2e-5
            below = compute_likelihood()
            values[index] += 1e-5
            assert (terms[0] - terms[1])[index] == pytest.approx((above - below) / 2e-5, abs=1e-6)


@pytest.fixture(scope="module")
def patterned_signals():
    """Noisy copies of a few patterns: far from independent entries."""
    rng = np.random.default_rng(0)
    patterns = (rng.random((4, 24)) < 0.4) * rng.uniform(0.4, 0.9, (4, 24))
    signals = patterns[rng.integers(4, size=700)]
    return signals + 0.05 * (signals > 0) * rng.standard_normal(signals.shape)


def compute_denoising_error(prior, clean):
    return np.mean(
        (prior.denoise(clean + 0.4 * np.random.default_rng(1).standard_normal(clean.shape), 0.4).mean - clean) ** 2
    )


@pytest.mark.parametrize(
    "prior",
    [
        *(priors.GRBM(12, kind, epochs=50) for kind in KINDS),
        *(priors.GRBM(12, visible=kind, epochs=50) for kind in KINDS[1:4]),
        priors.GRBM(12, "gaussian", visible="gaussian", epochs=50),
        priors.GRBM(12, method="cd", epochs=50),
        priors.GRBM.paper(hidden=12, epochs=150, learning_rate=0.05),
    ],
    ids=lambda prior: f"{prior.visible}-{prior.hidden_units}-{prior.method}-{prior.optimizer}",
)
def test_fit_learns_correlations(prior, patterned_signals):
    baseline = compute_denoising_error(
        priors.Factorized(prior.visible).fit(patterned_signals[100:]), patterned_signals[:100]
    )
    assert compute_denoising_error(prior.fit(patterned_signals[100:]), patterned_signals[:100]) < 0.75 * baseline


def test_log_likelihood_ranks_signals_and_follows_units(patterned_signals, rng):
    prior, scaled = (priors.GRBM(12, epochs=20).fit(scale * patterned_signals) for scale in (1, 256))
    assert (
        prior.log_likelihood(patterned_signals).mean()
        > prior.log_likelihood(rng.permuted(patterned_signals, axis=0)).mean() + 3
    )
    expected = prior.log_likelihood(patterned_signals[:5]) - np.count_nonzero(patterned_signals[:5], 1) * np.log(256)
    np.testing.assert_allclose(scaled.log_likelihood(256 * patterned_signals[:5]), expected, atol=1e-3)
    assert np.mean(prior.sample(200) == 0) == pytest.approx(np.mean(patterned_signals == 0), abs=0.1)


def test_shipped_priors_rank_as_published(digits, rng):
    x, A = digits[:40].reshape(40, -1), ampkit.operators.random_matrix(118, 784, seed=rng)
    grbm = ampkit.load_prior("mnist-grbm")
    results = [
        ampkit.recover(x @ A.T, A, prior, noise_var=1e-8) for prior in (grbm, "mnist-support", "mnist-factorized")
    ]
    errors = [np.mean((result.mean - digits[:40]) ** 2) for result in results]
    assert errors[0] < 0.0015 < errors[1] < errors[2]
    assert 0.5 < results[0].variance.mean() / errors[0] < 2
    restarted = ampkit.recover(x[:8] @ A.T, A, replace(grbm, inference="restart"), noise_var=1e-8, max_iterations=30)
    assert np.mean((restarted.mean - digits[:8]) ** 2) < 0.004


@pytest.mark.parametrize("noise_var", [None, 1e-8])
@pytest.mark.parametrize("masks", [False, True])
def test_grbm_flags_digits_on_wrong_scale(noise_var, masks, digits, rng):
    A = ampkit.operators.random_matrix(118, 784, seed=rng)
    A = A > 0 if masks else A
    result = ampkit.recover(255 * digits[:4].reshape(4, -1) @ A.T, A, "mnist-grbm", noise_var=noise_var)
    assert set(result.status) <= {"does not fit", "diverged"}
