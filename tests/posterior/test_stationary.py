import numpy as np
import pytest

from ampkit import operators
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.operators.weighted import RowWeighted
from ampkit.posterior.stationary import FourierGrid, create_stationary_posterior, general, sampled

GRIDS = [((30,), (0,)), ((7, 6), (0, 1)), ((12, 3), (0,))]


def build_fourier_atoms(grid):
    """The (N, grid size) complex exponentials, without an FFT."""
    positions = np.indices(grid.cropped_shape).reshape(len(grid.cropped_shape), -1).T
    frequencies = np.indices(grid.signal_shape).reshape(len(grid.signal_shape), -1).T / grid.signal_shape
    return np.exp(2j * np.pi * positions @ frequencies.T) / grid.size**0.5


def compute_expected_moments(A, grid, y, spectrum, noise_vars):
    atoms = build_fourier_atoms(grid)
    prior = atoms * spectrum @ atoms.conj().T
    covariance = A @ prior @ A.conj().T + np.diag(noise_vars)
    inverse = np.linalg.inv(covariance)
    rows = A @ atoms
    energy = (y.conj() @ inverse @ y).real
    return {
        "mean": prior @ A.conj().T @ inverse @ y,
        "variance": np.diag(prior - prior @ A.conj().T @ inverse @ A @ prior).real,
        "energies": spectrum * abs(rows.conj().T @ inverse @ y) ** 2,
        "leverages": spectrum * np.diag(rows.conj().T @ inverse @ rows).real,
        "weights": inverse @ y,
        "inverse_diagonal": np.diag(inverse).real,
        "log_evidence": -grid.half * (energy + np.linalg.slogdet(np.pi / grid.half * covariance)[1]),
    }


def draw_inputs(posterior, rng):
    """Measurements without an offset, for which `condition` leaves the constant term of the spectrum as it is."""
    grid = posterior.grid
    y = posterior.remove_offset(draw_gaussian_noise(rng, (1, posterior.operator.shape[0]), grid.field))[0]
    spectrum = grid.symmetrize(rng.lognormal(1, 1, (1, grid.size)))
    return y, spectrum


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("shape", "axes"), GRIDS)
@pytest.mark.parametrize("strategy", ["dense", "covariance", "precision"])
def test_condition_matches_explicit_formulas(strategy, shape, axes, is_complex, rng):
    grid = FourierGrid(shape, axes, is_complex)
    size = grid.shape[0]
    noise_vars = np.where(np.arange(20) % 3, 0.1, rng.uniform(1, 5, 20))
    A = draw_gaussian_noise(rng, (20, size), grid.field)
    if strategy != "dense":
        gains = rng.uniform(0.5, 2, 20)
        A = gains[:, None] * np.eye(size)[rng.permutation(size)[:20]]
        noise_vars *= gains**2
    posterior = create_stationary_posterior(operators.Matrix(A), grid)
    assert isinstance(posterior, sampled.SampledPosterior) == (strategy != "dense")
    if strategy == "precision":
        posterior._factorize_covariance = lambda inputs, _: posterior._factorize_precision(
            inputs, np.arange(20) % 3 == 0
        )
    y, spectrum = draw_inputs(posterior, rng)
    actual = posterior.condition(y, spectrum, noise_vars, is_final=True)._asdict()
    for name, expected in compute_expected_moments(A, grid, y[0], spectrum[0], noise_vars).items():
        values = actual[name][0]
        if name in ("energies", "leverages"):
            values, expected = values[1:], expected[1:]
        if strategy == "precision" and name in ("variance", "inverse_diagonal"):
            # The samples of least noise share one value.
            np.testing.assert_allclose(values.sum(), expected.sum(), rtol=0.02)
        else:
            np.testing.assert_allclose(values, expected, rtol=1e-7, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("is_complex", [False, True])
def test_iterative_strategy_approximates_explicit_formulas(is_complex, rng):
    grid = FourierGrid((400,), (0,), is_complex)
    A = operators.random_matrix(240, 400, seed=rng)
    noise_vars = rng.uniform(0.5, 2, 240)
    posterior = general.IterativeStationaryPosterior(operators.Matrix(A), grid, 0)
    y, spectrum = draw_inputs(posterior, rng)
    actual = posterior.condition(y, spectrum, noise_vars, is_final=True)
    expected = compute_expected_moments(A, grid, y[0], spectrum[0], noise_vars)
    np.testing.assert_allclose(actual.mean[0], expected["mean"], atol=0.1)
    for name in ("variance", "leverages", "inverse_diagonal"):
        assert getattr(actual, name).mean() == pytest.approx(expected[name].mean(), rel=0.15)


def test_find_sampled_entries_ignores_container(rng):
    mask = operators.Mask(50, np.array([7, 3, 41]))
    for operator in (mask, operators.Matrix(mask.to_array()), RowWeighted(mask, np.array([1, 1e-4, 30]))):
        assert sampled.find_sampled_entries(operator, np.dtype(float)).indices.tolist() == [7, 3, 41]
    for matrix in (np.eye(50)[[1, 1, 2]], np.eye(50)[:3] + np.eye(50)[2:5], np.eye(50)[:3] * [[1], [0], [1]]):
        assert sampled.find_sampled_entries(operators.Matrix(matrix), np.dtype(float)) is None
