import itertools

import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

from ampkit.units import KINDS, Layer, Mixture, match_moments, mixture_posterior

PRECISIONS = [-1e6, -3000, -120, -30, -2, -1e-6, 0, 1e-6, 1, 40, 1e3, 1e5, 1e8, 1e12]


def compute_exact_slab(precision, field, low, high):
    """Return the closed forms, at enough digits to survive their cancellation."""
    with mp.workdps(200):
        a, b, low, high = (mp.mpf(float(value)) for value in (precision or 1e-20, field, low, high))
        root = mp.sqrt(abs(a) / 2)
        ends = sorted([(low - b / a) * root, (high - b / a) * root])
        if a > 0:
            ends = ends if sum(ends) > 0 else [-ends[1], -ends[0]]
            area = mp.erfc(ends[0]) - mp.erfc(ends[1])
        else:
            area = mp.erfi(ends[1]) - mp.erfi(ends[0])
        mass = area * mp.sqrt(mp.pi) / (2 * root) * mp.exp(b * b / (2 * a))
        at_low, at_high = (mp.exp(b * x - a * x * x / 2) / mass for x in (low, high))
        mean = (b + at_low - at_high) / a
        second = (1 + b * mean + low * at_low - high * at_high) / a
        return float(mp.log(mass)), float(mean), float(second - mean**2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 2e-3)])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-2, 0.5)])
def test_layer_truncated_moments_match_high_precision(dtype, tolerance, low, high):
    modes, offsets = [-50, -0.02, 0, 0.003, 0.3, 0.45, 0.99, 1.2], [-3e4, -25, 0, 0.7, 300]
    cases = np.array(
        [(a, a * mode + offset) for a, mode, offset in itertools.product(PRECISIONS, modes, offsets)], dtype
    )
    cases = cases[(cases[:, 0] != 0) | (cases[:, 1] != 0)]
    layer = Layer("truncated-gaussian", np.zeros((3, len(cases)), dtype), low, high)
    log_mass, mean, variance = (row[0] for row in layer.moments(cases[:, 0][None], cases[:, 1][None]))
    expected = np.array([compute_exact_slab(a, b, low, high) for a, b in cases]).T
    rounding = 4 * np.finfo(dtype).eps
    assert (variance > 0).all()
    np.testing.assert_array_less(np.abs(log_mass - expected[0]), tolerance + 4 * rounding * np.abs(cases).sum(1))
    np.testing.assert_array_less(np.abs(mean - expected[1]), tolerance * np.sqrt(expected[2]) + rounding)
    # The mode is known only to rounding, which matters once the bell is as narrow as that.
    np.testing.assert_array_less(
        np.abs(variance / expected[2] - 1), tolerance + 2 * rounding * np.sqrt(np.abs(cases[:, 0]))
    )


def test_layer_without_parameters_is_uniform():
    moments = Layer("truncated-gaussian", np.zeros((3, 1)), -1, 2).moments()
    np.testing.assert_allclose(np.ravel(moments), [np.log(3), 0.5, 9 / 12], rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_layer_moments_match_direct_integration(kind):
    bounds = (-0.5, 1.0) if kind.startswith("truncated") else (-np.inf, np.inf)
    layer = Layer(kind, np.array([[2.0], [0.4], [-0.3]]), *bounds)
    for precision, field in [(0.0, 0.0), (5.0, 3.0), (-1.5, -1.0)]:
        if kind == "binary":
            sums = [np.exp(0.4 + field - precision / 2)] * 3
        else:
            weight = lambda x, k, a=precision, b=field: x**k * np.exp(-0.3 + (0.4 + b) * x - (2 + a) * x * x / 2)  # noqa: E731
            sums = [integrate.quad(weight, *bounds, args=(k,))[0] for k in range(3)]
        total, moments = sums[0] + layer.has_spike, layer.moments(precision, field)
        actual = layer.log_partition(moments), moments.mean, moments.variance
        np.testing.assert_allclose(
            np.ravel(actual), [np.log(total), sums[1] / total, sums[2] / total - (sums[1] / total) ** 2], rtol=1e-7
        )


def test_layer_untruncated_precision_stays_positive():
    variance = Layer("gaussian", np.array([[2.0], [0.0], [0.0]])).moments(-100.0, 0.0).variance
    assert variance == pytest.approx(1 / (0.05 * 2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", [-20.0, 3.0, 400.0])
def test_layer_sample_matches_moments(kind, precision, rng):
    truncated = kind.startswith("truncated")
    precision = precision if truncated else abs(precision)
    layer = Layer(
        kind,
        np.array([[precision], [0.4 * precision], [-0.08 * precision]], np.float32),
        *((0, 1) if truncated else ()),
    )
    draws, moments = layer.sample(np.zeros((40_000, 1), np.float32), rng), layer.moments()
    assert draws.mean() == pytest.approx(moments.mean.item(), abs=4 * np.sqrt(moments.variance.item() / 40_000) + 1e-6)
    assert draws.var() == pytest.approx(moments.variance.item(), rel=0.08, abs=1e-4)


def test_match_moments_reproduces_moments():
    density, mean, variance = np.array([0.2, 0.9, 0.5]), np.array([0.5, 0.8, 0.1]), np.array([0.15, 0.02, 0.005])
    moments = match_moments("truncated-gauss-bernoulli", density, mean, variance, 0, 1).moments()
    np.testing.assert_allclose(moments.mean[0], density * mean, rtol=1e-3)
    np.testing.assert_allclose(moments.variance[0], density * (variance + mean**2) - (density * mean) ** 2, rtol=1e-3)


@pytest.mark.parametrize("planes", [1, 2])
def test_mixture_posterior_matches_bayes_rule(planes, rng):
    mixture = Mixture(np.array([0.6, 0.3, 0.1]), np.array([0, 1.0, -2]), np.array([0, 0.5, 3]))
    noisy = 2 * rng.standard_normal((2, 700)) + (1j * rng.standard_normal((2, 700)) if planes == 2 else 0)
    noise = 10 ** rng.uniform(-2, 2, noisy.shape)
    total, residual = mixture.variances + noise[..., None], noisy[..., None] - mixture.means
    responsibilities = mixture.weights * total ** (-planes / 2) * np.exp(-planes / 2 * np.abs(residual) ** 2 / total)
    responsibilities /= responsibilities.sum(-1, keepdims=True)
    means = mixture.means + residual * mixture.variances / total
    mean = (responsibilities * means).sum(-1)
    second = responsibilities * (np.abs(means) ** 2 + mixture.variances * noise[..., None] / total)
    actual = mixture_posterior(mixture, noisy, 1 / noise)
    np.testing.assert_allclose(actual[0], mean, atol=1e-12)
    np.testing.assert_allclose(actual[1], second.sum(-1) - np.abs(mean) ** 2, atol=1e-12)
    np.testing.assert_allclose(actual[2].variances[:, 0], second.sum(1))


def test_mixture_posterior_nonnegative_matches_truncated_normal():
    noisy = np.array([[-3.0, 0.1, 2.0]])
    mean, variance, _ = mixture_posterior(
        Mixture(np.ones(1), np.zeros(1), np.ones(1)), noisy, np.array(4.0), nonnegative=True
    )
    expected = stats.truncnorm(-0.8 * noisy / 0.2**0.5, np.inf, 0.8 * noisy, 0.2**0.5)
    np.testing.assert_allclose([mean, variance], [expected.mean(), expected.var()], rtol=1e-8)
