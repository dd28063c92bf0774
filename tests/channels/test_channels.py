import numpy as np
import pytest
from scipy import stats

import ampkit
from ampkit import channels, denoisers, operators, priors

LIKELIHOODS = [
    (channels.Sign(), -1.0, lambda z: z < 0),
    (channels.Quantizer(2, -2, 2), 0.5, lambda z: (z >= 0) & (z < 1)),
    (channels.Quantizer(2, -2, 2), 1.5, lambda z: z >= 1),
    (channels.Gaussian([0.3]), 0.7, lambda z: stats.norm.pdf(0.7, z, 0.3**0.5)),
    *[
        (channels.Poisson(3, 0.5), float(k), lambda z, k=k: np.nan_to_num(stats.poisson.pmf(k, 3 * z + 0.5)))
        for k in (0, 1, 12)
    ],
]


@pytest.mark.parametrize(("channel", "y", "likelihood"), LIKELIHOODS)
@pytest.mark.parametrize(("mean", "variance"), [(0.4, 1.0), (2.0, 0.1), (-0.5, 20.0)])
def test_posterior_matches_quadrature(channel, y, likelihood, mean, variance):
    z = mean + variance**0.5 * (np.arange(-200_000, 200_000) + 0.5) / 20_000
    weights = likelihood(z) * np.exp(-0.5 * (z - mean) ** 2 / variance)
    centre = np.average(z, weights=weights)
    actual = channel.posterior(*(np.full((1, 1), value) for value in (y, mean, variance)), None)
    np.testing.assert_allclose(
        np.ravel(actual), [centre, np.average((z - centre) ** 2, weights=weights)], rtol=3e-3, atol=2e-4
    )


def test_magnitude_posterior_matches_phase_average():
    z = 1.3 * np.exp(2j * np.pi * np.arange(4000) / 4000)
    centre = np.average(z, weights=np.exp(-(np.abs(z - (0.5 + 0.4j)) ** 2) / 0.6))
    mean, variance = channels.Magnitude().posterior(
        np.array([[1.3]]), np.array([[0.5 + 0.4j]]), np.array([[0.6]]), None
    )
    np.testing.assert_allclose([mean.item(), variance.item()], [centre, 1.3**2 - abs(centre) ** 2])


@pytest.mark.parametrize("solver", ["amp", "vamp"])
def test_sign_recovers_binary_signal(solver, rng):
    A, x = operators.random_matrix(800, 400, seed=rng), priors.Discrete().sample(400, rng)
    result = ampkit.recover(np.sign(A @ x), A, priors.Discrete(), channel=channels.Sign(), solver=solver)
    assert result.converged
    np.testing.assert_array_equal(np.sign(result.mean), x)


@pytest.mark.parametrize("prior", [None, priors.GaussBernoulli(1.0)])
def test_magnitude_retrieves_phase(prior, rng, error_db):
    A = operators.random_matrix(450, 150, seed=rng) + 1j * operators.random_matrix(450, 150, seed=rng)
    x = priors.GaussBernoulli(1.0).sample(150, rng, complex_signal=True)
    result = ampkit.recover(np.abs(A @ x), A, prior, channel=channels.Magnitude())
    assert result.converged
    assert error_db(result.mean * np.exp(1j * np.angle(np.vdot(result.mean, x))), x) < -60


@pytest.mark.parametrize("solver", ["amp", "vamp"])
@pytest.mark.parametrize(
    "channel",
    [channels.Outliers(0.05, 9.0), channels.Gaussian(np.geomspace(1e-7, 1, 200)), channels.Quantizer(7, -0.25, 0.25)],
)
def test_channel_beats_gaussian_model(channel, solver, sparse_problem, error_db):
    z, A, x = sparse_problem
    y = channel.sample(z)
    assumed = channels.Outliers() if isinstance(channel, channels.Outliers) else channel
    result = ampkit.recover(y, A, channel=assumed, solver=solver)
    assert error_db(result.mean, x) < min(-20, error_db(ampkit.recover(y, A).mean, x) - 6)


@pytest.mark.parametrize(
    ("channel", "kind", "limit"),
    [
        (channels.Sign(), "gaussian", -5),
        (channels.Magnitude(), "gaussian", -15),
        (channels.Magnitude(), "complex", -15),
        (channels.Quantizer(4, -1, 1), "gaussian", -12),
        (channels.Outliers(0.05, 9.0), "gaussian", -15),
        (channels.Poisson(300.0), "masks", -10),
    ],
)
@pytest.mark.parametrize("prior", ["mnist-grbm", denoisers.TotalVariation()])
def test_channels_work_with_learned_priors_and_denoisers(channel, kind, limit, prior, digits, rng, error_db):
    x, A = digits[:3], operators.random_matrix(300 if prior == "mnist-grbm" else 1200, 784, seed=rng)
    A = {"gaussian": A, "masks": A > 0, "complex": A + 1j * rng.permutation(A)}[kind]
    y = channel.sample(x.reshape(3, -1) @ A.T)
    mean = ampkit.recover(y, A, prior, channel=channel, shape=(28, 28), complex_signal=False).mean
    if not (channel.shows_scale and channel.shows_phase):
        mean = mean * (mean * x).sum((1, 2), keepdims=True) / (mean**2).sum((1, 2), keepdims=True)
    assert np.median([error_db(*pair) for pair in zip(mean, x, strict=True)]) < limit


@pytest.mark.parametrize(
    ("channel", "value"),
    [
        (channels.Poisson(), -1),
        (channels.Poisson(), 1.5),
        (channels.Sign(), 0),
        (channels.Magnitude(), -1),
        (channels.Quantizer(2), 0.4),
    ],
)
def test_channel_rejects_impossible_measurements(channel, value):
    with pytest.raises(ValueError, match="cannot produce"):
        ampkit.recover(np.full(3, value), np.eye(3), channel=channel)


def test_clipping_posterior_matches_truncated_normal():
    y = np.array([[-1.0, 0.3, 2.0, 2.0, np.float32(2 - 1e-7)]])
    mean = np.array([[0.5, 0.0, 1.0, -20.0, 9.0]])
    variance = np.full(y.shape, 0.25)
    actual_mean, actual_variance = channels.Clipping(-1, 2).posterior(y, mean, variance, None)
    assert (actual_mean[0, 1], actual_variance[0, 1]) == (0.3, 0)
    for index, bounds in ((0, (-np.inf, -1)), (2, (2, np.inf)), (3, (2, np.inf)), (4, (2, np.inf))):
        expected = stats.truncnorm(*(np.array(bounds) - mean[0, index]) / 0.5, mean[0, index], 0.5)
        assert actual_mean[0, index] == pytest.approx(expected.mean(), rel=1e-4)
        assert actual_variance[0, index] == pytest.approx(expected.var(), rel=1e-3)


@pytest.mark.parametrize("limits", [(1, 1), (2, -2), (np.nan, 1), (np.inf, np.inf)])
def test_clipping_rejects_invalid_limits(limits):
    with pytest.raises(ValueError, match="low"):
        channels.Clipping(*limits)
