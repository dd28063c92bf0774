"""The theory figures: python tools/figure_theory.py"""

from pathlib import Path

import numpy as np
from sklearn.decomposition import SparsePCA

import ampkit
from ampkit import channels, denoisers, operators, plots, theory
from ampkit.metrics import to_decibels
from ampkit.priors import GaussBernoulli

OUTPUT_DIRECTORY, PRIOR = Path(__file__).parents[1] / "docs/images", GaussBernoulli(0.1)
rng = np.random.default_rng(0)


def plot_comparison(axes, abscissas, predicted, measured, label):
    """Draw a line for the prediction, and dots of its colour for the measurement."""
    axes.plot(abscissas, measured, "o", markersize=4, color=axes.plot(abscissas, predicted, label=label)[0].get_color())


def record_errors(y, A, prior, x, count, **options):
    errors = np.zeros(count)

    def record_error(step):
        errors[step.iteration - 1] += np.sum((step.mean - x[step.indices]) ** 2) / x.size

    ampkit.recover(y, A, prior, damping=0, tolerance=0, max_iterations=count, callback=record_error, **options)
    return errors


def draw_evolution(axes):
    x, singular = PRIOR.sample((30, 2000), rng), np.geomspace(0.05, 2, 1000)
    gaussian = operators.random_matrix(1000, 2000, seed=rng)
    left, _, right = np.linalg.svd(gaussian, full_matrices=False)
    for label, A, spectrum in (
        ("AMP, Gaussian matrix", gaussian, None),
        ("VAMP, condition number 40", left * singular @ right, singular),
    ):
        measured = record_errors(x @ A.T + 1e-3**0.5 * rng.standard_normal((30, 1000)), A, PRIOR, x, 12, noise_var=1e-3)
        plot_comparison(
            axes,
            np.arange(1, 13),
            to_decibels(theory.state_evolution(PRIOR, 0.5, 1e-3, spectrum=spectrum, iterations=12).mse),
            to_decibels(np.array(measured)),
            label,
        )
    axes.set(title="State evolution", xlabel="iteration", ylabel="MSE, dB")


def draw_free_energy(axes):
    errors = np.geomspace(1e-8, 0.1, 200)
    for rate in (0.13, 0.16, 0.19, 0.22):
        energy = theory.free_energy(PRIOR, rate, 1e-6, errors)
        axes.semilogx(errors, energy - energy[-1], label=f"M/N = {rate}")
    axes.set(title="Replica free energy, density 0.1, noise 1e-6", xlabel="MSE")


def draw_lasso(axes):
    A, x, penalties = (
        operators.random_matrix(1000, 2000, seed=rng),
        PRIOR.sample((10, 2000), rng),
        np.geomspace(0.01, 1, 10),
    )
    for noise_var in (1e-3, 1e-2):
        y = x @ A.T + noise_var**0.5 * rng.standard_normal((10, 1000))
        measured = [np.mean((theory.lasso(y, A, penalty).mean - x) ** 2) for penalty in penalties]
        plot_comparison(
            axes,
            penalties,
            to_decibels(np.array([theory.lasso_risk(PRIOR, 0.5, noise_var, penalty).mse for penalty in penalties])),
            to_decibels(np.array(measured)),
            f"noise {noise_var:g}",
        )
    axes.set(title="Optimization: the Lasso's risk", xlabel="λ", ylabel="MSE, dB", xscale="log")


def find_min_rate(x, denoiser):
    """Bisect for the rate at which most of the signals are recovered."""
    low, high = 0.0, 1.0
    for _ in range(6):
        A = operators.random_matrix(round(x.shape[1] * (low + high) / 2), x.shape[1], seed=rng).astype(np.float32)
        error = np.mean(
            (ampkit.recover(x @ A.T, A, denoiser, noise_var=0, solver="amp", max_iterations=200).mean - x) ** 2, 1
        )
        low, high = (low, (low + high) / 2) if np.median(error / np.mean(x**2, 1)) < 1e-3 else ((low + high) / 2, high)
    return (low + high) / 2


def draw_minimax(axes):
    densities = np.array([0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3])

    def draw_blocks(density, length):
        return np.repeat(
            rng.permuted(np.tile(np.arange(1000 // length) < density * 1000 / length, (5, 1)), axis=1), length, 1
        ) * rng.standard_normal((5, 1000))

    def draw_alternating(density):
        return np.pad(
            (-1.0) ** np.arange(round(1000 * density)) * rng.uniform(0.5, 1, (5, round(1000 * density))),
            ((0, 0), (0, 1000 - round(1000 * density))),
        )

    for kind, draw, denoiser in (
        ("soft", lambda density: draw_blocks(density, 1), denoisers.SoftThreshold),
        (
            "block",
            lambda density: draw_blocks(density, 5),
            lambda threshold: denoisers.BlockSoftThreshold(5, threshold),
        ),
        ("total-variation", draw_alternating, denoisers.TotalVariation),
    ):
        bounds = [theory.minimax(density, kind) for density in densities]
        measured = [
            find_min_rate(draw(density), denoiser(bound.threshold))
            for density, bound in zip(densities, bounds, strict=True)
        ]
        plot_comparison(axes, densities, [bound.mse for bound in bounds], measured, kind)
    axes.set(title="Minimax error, and the M/N that AMP needs", xlabel="density", ylabel="minimax MSE, or M/N")


def draw_coupling(axes):
    prior, A, errors = GaussBernoulli(0.4), operators.SpatiallyCoupled(20_000), []
    x = prior.sample(20_000, 1)
    ampkit.recover(
        A.forward(x),
        A,
        prior,
        noise_var=0,
        damping=0,
        callback=lambda step: errors.append(((step.mean[0] - x) ** 2).reshape(5, -1).mean(1)),
    )
    predicted = theory.coupled_state_evolution(prior, A, iterations=len(errors)).blocks
    for block in range(5):
        plot_comparison(
            axes,
            np.arange(1, len(errors) + 1)[::8],
            to_decibels(predicted[::8, block]),
            to_decibels(np.array(errors)[::8, block]),
            f"block {block + 1}",
        )
    axes.set(title="Spatial coupling: density 0.4 from M/N = 0.5", xlabel="iteration", ylabel="MSE, dB", ylim=(-50, 0))


def draw_universality(axes):
    rates = np.linspace(0.3, 0.42, 9)
    for matrix in ("gaussian", "rademacher", "sparse"):
        axes.plot(
            rates,
            theory.phase_diagram(rates, [0.2], size=2000, trials=30, matrix=matrix).success.mean(1),
            "o:",
            label=matrix,
        )
    axes.axvline(theory.spinodal(GaussBernoulli(0.2)), color="k", label="spinodal")
    axes.set(title="Universality, density 0.2", xlabel="M/N", ylabel="fraction recovered")


def draw_generalized(axes):
    rates, x = np.array([0.8, 1.1, 1.4, 1.7, 2.0]), PRIOR.sample((20, 1000), rng)
    x *= 0.1**0.5 / x.std(1, keepdims=True)  # `Sign` cannot see a signal's size.
    for channel in (
        channels.Sign(),
        channels.Quantizer(3, -0.8, 0.8),
        channels.Poisson(100, 200),
        channels.Outliers(0.1, 1.0),
        channels.Magnitude(),
        channels.Gaussian(0.005),
    ):
        measured = []
        for rate in rates:
            A = operators.random_matrix(round(1000 * rate), 1000, seed=rng)
            mean = ampkit.recover(
                channel.sample(x @ A.T + 1e-2 * rng.standard_normal((20, len(A))), rng),
                A,
                PRIOR,
                channel=channel,
                noise_var=1e-4,
            ).mean
            measured.append(np.median(np.minimum(*(np.mean((mean - sign * x) ** 2, 1) for sign in (1, -1)))))
        plot_comparison(
            axes,
            rates,
            to_decibels(
                np.array([theory.state_evolution(PRIOR, rate, 1e-4, channel=channel).mse[-1] for rate in rates])
            ),
            to_decibels(np.array(measured)),
            type(channel).__name__,
        )
    axes.set(title="Generalized AMP", xlabel="M/N", ylabel="MSE, dB")


def draw_sparse_pca(axes, rate):
    def compute_overlap(estimate, truth):
        return abs(estimate @ truth) / (np.linalg.norm(estimate) * np.linalg.norm(truth) + 1e-30)

    snrs, rows = np.linspace(1.2, 4, 6) * (100 if rate is None else 10 / rate**0.5), []
    for snr in snrs:
        # One draw's power is off the prior's by chance; this keeps the spike at the strength on the axis.
        excess = np.mean(theory.spiked_matrix(PRIOR, 1500, snr, rate)[1] ** 2) / 0.1
        Y, v = theory.spiked_matrix(PRIOR, 1500, snr / excess ** (2 if rate is None else 1), rate)
        leading = np.linalg.eigh(Y if rate is None else Y.T @ Y)[1][:, -1]
        fits = (
            SparsePCA(1, alpha=alpha, method="cd", max_iter=15, random_state=0).fit(Y) for alpha in (0.5, 1, 1.5, 2)
        )
        prediction = theory.sparse_pca_evolution(PRIOR, snr, rate)
        rows.append(
            [
                prediction.overlap[-1],
                compute_overlap(theory.sparse_pca(Y, PRIOR, snr).mean, v),
                prediction.pca_overlap,
                compute_overlap(leading, v),
                max(compute_overlap(fit.components_[0], v) for fit in fits),
            ]
        )
    columns = np.transpose(rows)
    plot_comparison(axes, snrs, *columns[:2], "low-rank AMP")
    plot_comparison(axes, snrs, *columns[2:4], "PCA")
    axes.plot(snrs, columns[4], "x", label="SparsePCA, best of four α")
    axes.set(title=f"Sparse PCA, {'symmetric' if rate is None else f'M/N = {rate}'}", xlabel="snr", ylabel="overlap")


figure, grid = plots.grid(3, 3, 4.6, 3.6)
panels = (
    draw_evolution,
    draw_free_energy,
    draw_lasso,
    draw_minimax,
    draw_coupling,
    draw_universality,
    draw_generalized,
    lambda axes: draw_sparse_pca(axes, None),
    lambda axes: draw_sparse_pca(axes, 0.5),
)
for cell, panel in zip(grid.flat, panels, strict=True):
    panel(cell)
    cell.legend(fontsize=8)
plots.save(figure, OUTPUT_DIRECTORY / "theory.png")
sweep = theory.phase_diagram(np.linspace(0.05, 0.95, 19), np.linspace(0.04, 0.8, 20), size=500, trials=10)
plots.save(plots.phase_diagram(sweep), OUTPUT_DIRECTORY / "phase-diagram.png")
