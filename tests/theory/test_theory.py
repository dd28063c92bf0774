import numpy as np
import pytest
from sklearn.linear_model import Lasso

import ampkit
from ampkit import channels, denoisers, operators, priors, theory
from ampkit.priors import GaussBernoulli
from ampkit.theory import sweeps


def test_thresholds_match_published_values():
    np.testing.assert_allclose(
        [theory.spinodal(GaussBernoulli(d)) for d in (0.1, 0.2, 0.4)], [0.2075, 0.3560, 0.5894], atol=1e-3
    )
    np.testing.assert_allclose(
        [theory.l1_threshold(rate) for rate in (0.1, 0.2, 0.5)], [0.1894, 0.2433, 0.3857], atol=1e-4
    )
    np.testing.assert_allclose([theory.minimax(d).mse for d in (0.01, 0.05, 0.1)], [0.0612, 0.2039, 0.3288], atol=1e-4)
    np.testing.assert_allclose(
        [theory.minimax(d, "block", 5).mse for d in (0.01, 0.05, 0.1)], [0.0335, 0.1335, 0.2367], atol=1e-4
    )
    assert theory.spinodal(priors.Discrete(), channel=channels.Sign()) == pytest.approx(1.49, abs=0.01)


def test_state_evolution_matches_gaussian_closed_form():
    prior, singular = GaussBernoulli(1.0, variance=2.0), np.geomspace(0.1, 3, 50)
    error = theory.state_evolution(prior, 0.7, 0.1).mse[-1]
    assert 1 / error == pytest.approx(1 / 2 + 0.7 / (0.1 + error), rel=1e-6)
    assert theory.bayes_optimal_error(prior, 0.7, 0.1) == pytest.approx(error, rel=1e-6)
    expected = 0.3 * 2 + 0.7 * np.mean(1 / (1 / 2 + singular**2 / 0.1))
    assert theory.state_evolution(prior, 0.7, 0.1, spectrum=singular).mse[-1] == pytest.approx(expected, rel=1e-6)


def test_state_evolution_gaussian_channel_equals_noise(rng):
    plain = theory.state_evolution(GaussBernoulli(), 0.5, 0.01, iterations=5).mse
    for variance in (0.01, np.full(7, 0.01)):
        channel = channels.Gaussian(variance)
        np.testing.assert_allclose(
            theory.state_evolution(GaussBernoulli(), 0.5, channel=channel, iterations=5).mse, plain
        )
        assert np.var(channel.sample(np.zeros((3000, 7), complex), rng)) == pytest.approx(0.01, rel=0.05)


def test_free_energy_separates_the_two_thresholds():
    prior = GaussBernoulli(0.1)
    threshold = theory.bayes_threshold(prior, 1e-8)
    assert theory.bayes_threshold(prior) == pytest.approx(0.1)
    assert 0.1 < threshold < theory.spinodal(prior)
    amp_error = theory.state_evolution(prior, threshold + 0.005, 1e-8).mse[-1]
    assert (
        theory.bayes_optimal_error(prior, threshold + 0.005, 1e-8)
        < 1e-6
        < 0.01
        < theory.bayes_optimal_error(prior, threshold - 0.005, 1e-8)
    )
    energies = theory.free_energy(prior, threshold + 0.005, 1e-8, amp_error * np.array([0.99, 1, 1.01]))
    assert energies[1] < min(energies[0], energies[2])


@pytest.mark.parametrize("case", ["amp", "vamp", "soft", "sign", "quantizer"])
def test_state_evolution_predicts_solver(case, rng):
    truth, A = GaussBernoulli(0.1), operators.random_matrix(1000, 2000, seed=rng)
    prior = denoisers.SoftThreshold(1.5) if case == "soft" else truth
    channel = {"sign": channels.Sign(), "quantizer": channels.Quantizer(3, -0.6, 0.6)}.get(case)
    A = operators.DCT.random(2000, 0.5) if case == "vamp" else operators.Matrix(A)
    x, errors = truth.sample((40, 2000), rng), []
    y = A.forward(x) + 1e-3**0.5 * rng.standard_normal((40, 1000))
    options = {
        "noise_var": 1e-3,
        "channel": channel,
        "damping": 0,
        "tolerance": 0,
        "max_iterations": 6,
        "solver": "vamp" if case == "vamp" else "amp",
    }
    ampkit.recover(
        channel.sample(y) if channel else y,
        A,
        prior,
        callback=lambda step: errors.append(np.mean((step.mean - x) ** 2)),
        **options,
    )
    extra = {"vamp": {"spectrum": [1.0]}, "soft": {"examples": truth}}.get(case, {})
    predicted = theory.state_evolution(prior, 0.5, 1e-3, channel=channel, iterations=6, **extra).mse
    assert np.abs(10 * np.log10(errors / predicted)).max() < 0.6


def test_state_evolution_predicts_photograph(photo):
    A, denoiser = operators.DCT.random(photo.shape, 0.3), denoisers.NonLocalMeans()
    measured = np.mean((ampkit.recover(A.forward(photo), A, denoiser).mean - photo) ** 2)
    assert theory.state_evolution(denoiser, 0.3, spectrum=[1.0], examples=photo[None]).mse[-1] == pytest.approx(
        measured, rel=0.2
    )


def test_state_evolution_warns_without_convergence():
    with pytest.warns(UserWarning, match="not converged"):
        assert not theory.state_evolution(GaussBernoulli(1.0), 1.0).converged


@pytest.mark.parametrize("penalty", [0.01, 0.1])
def test_lasso_matches_scikit_learn_and_its_predicted_risk(penalty, rng):
    A, x = operators.random_matrix(500, 1000, seed=rng), GaussBernoulli(0.1).sample((12, 1000), rng)
    y = x @ A.T + 0.03 * rng.standard_normal((12, 500))
    result, reference = (
        theory.lasso(y, A, penalty),
        Lasso(penalty / 500, fit_intercept=False, tol=1e-10).fit(A, y[0]).coef_,
    )
    assert result.converged.all()
    assert np.linalg.norm(result.mean[0] - reference) < 1e-4 * np.linalg.norm(reference)
    assert np.mean((result.mean - x) ** 2) == pytest.approx(
        theory.lasso_risk(GaussBernoulli(0.1), 0.5, 9e-4, penalty).mse, rel=0.15
    )
    assert not theory.lasso(y[0], A, penalty, max_iterations=3).converged


def test_total_variation_minimax_is_met_by_the_worst_signal(rng):
    bound = theory.minimax(0.1, "total-variation")
    risks = []
    zigzag = 100.0 * (np.arange(3000) % 2)
    for x in (np.repeat(100.0 * np.arange(3000), 10), np.repeat(zigzag, 10), np.pad(zigzag, (0, 27_000))):
        risks.append(
            np.mean(
                (denoisers.TotalVariation(bound.threshold).denoise(x + rng.standard_normal(len(x)), 1.0).mean - x) ** 2
            )
        )
    assert max(risks) == pytest.approx(bound.mse, rel=0.05)


def test_spatial_coupling_passes_the_spinodal(error_db):
    prior, A = GaussBernoulli(0.4), operators.SpatiallyCoupled(4000, bulk_rate=0.47)
    x = prior.sample(4000, 1)
    assert A.shape[0] / 4000 < 0.54 < theory.spinodal(prior)
    assert error_db(ampkit.recover(A.forward(x), A, prior).mean, x) < -40
    assert theory.coupled_state_evolution(prior, A).mse[-1] < 1e-10
    assert theory.coupled_state_evolution(prior, operators.SpatiallyCoupled(100, bulk_rate=0.3)).mse[-1] > 0.01


@pytest.mark.parametrize(("rate", "snr"), [(None, 250), (0.5, 25)])
def test_sparse_pca_reaches_its_prediction(rate, snr):
    prior = priors.Discrete((-1, 0, 1), (0.05, 0.9, 0.05))
    Y, v = theory.spiked_matrix(prior, 1500, snr, rate)
    mean, prediction = theory.sparse_pca(Y, prior, snr).mean, theory.sparse_pca_evolution(prior, snr, rate)
    overlap = abs(mean @ v) / np.linalg.norm(mean) / np.linalg.norm(v)
    assert overlap == pytest.approx(prediction.overlap[-1], abs=0.04)
    assert overlap > prediction.pca_overlap + 0.1


@pytest.mark.parametrize("matrix", ["gaussian", "rademacher", "sparse"])
def test_phase_diagram_is_universal(matrix):
    diagram = theory.phase_diagram([0.28, 0.43], [0.2], size=1000, trials=6, matrix=matrix)
    assert diagram.grid(diagram.success)[1].ravel().tolist() == [0, 1]


def test_phase_diagram_resumes(tmp_path, monkeypatch):
    options, call, calls = {"size": 60, "trials": 2, "checkpoint": tmp_path / "sweep"}, sweeps.Trial.__call__, []

    def fail_once(trial, cell):
        calls.append(cell)
        if cell[0] == 0.9 and calls.count(cell) == 1:
            raise OSError
        return call(trial, cell)

    uninterrupted = theory.phase_diagram([0.3, 0.9], [0.1], size=60, trials=2)
    monkeypatch.setattr(sweeps.Trial, "__call__", fail_once)
    with pytest.raises(OSError):
        theory.phase_diagram([0.3, 0.9], [0.1], **options)
    np.testing.assert_allclose(theory.phase_diagram([0.3, 0.9], [0.1], **options).mse, uninterrupted.mse, atol=1e-12)
    assert calls.count((0.3, 0.1)) == 1
    with pytest.raises(ValueError, match="other settings"):
        theory.phase_diagram([0.3, 0.8], [0.1], **options)


def test_plan_matches_state_evolution_and_simulation():
    prior = GaussBernoulli(0.1)
    large = ampkit.plan(prior, -20, 1e-3, size=100_000)
    errors = [theory.state_evolution(prior, large.rate * factor, 1e-3).mse[-1] for factor in (0.98, 1.001)]
    assert errors[0] > 1e-3 >= errors[1]
    small = ampkit.plan(prior, -10, 1e-3, size=60)
    assert (large.method, small.method[:10]) == ("state evolution", "simulation")
    assert 0.22 < small.rate < 0.45
    with pytest.raises(ValueError, match=r"M = 100000 reaches -28\.\d dB"):
        ampkit.plan(prior, -60, 1e-3, size=100_000)


@pytest.mark.parametrize(
    "call",
    [
        lambda: theory.l1_threshold(1.2),
        lambda: theory.minimax(0),
        lambda: theory.state_evolution(GaussBernoulli(), -1),
        lambda: GaussBernoulli(2),
    ],
)
def test_theory_rejects_out_of_range_arguments(call):
    with pytest.raises(ValueError, match=r"must be a finite number in \(0, "):
        call()
