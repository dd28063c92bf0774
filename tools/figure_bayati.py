"""The figures of Bayati et al. (2012): python tools/figure_bayati.py"""

from pathlib import Path

import numpy as np
from scipy import stats
from skimage import data

import ampkit
from ampkit import plots
from ampkit.operators import ModulatedFourier

OUTPUT_DIRECTORY, RATE = Path(__file__).parents[1] / "docs/images", 0.17
image, denoiser = data.camera() / 255, ampkit.denoisers.NonLocalMeans()
noise = np.random.default_rng(1).standard_normal(image.shape)


def compute_mse(estimate):
    return float(np.mean(np.abs(estimate - image) ** 2))


figure, axes = plots.grid(2, 4, 2.3, 2.45)
for column, sigma in zip(axes.T, (1, 0.5, 0.25, 0.12), strict=True):
    denoised = denoiser.denoise(image + sigma * noise, sigma).mean
    plots.show_image(column[0], image + sigma * noise, f"σ = {sigma}")
    plots.show_image(column[1], denoised, f"denoised: {-10 * np.log10(compute_mse(denoised)):.1f} dB")
plots.save(figure, OUTPUT_DIRECTORY / "bayati-denoising.jpg")

figure, ((matched, curve), (staircase, quantiles)) = plots.grid(2, 2, 5.2, 4)
rates = np.linspace(0.05, 0.9, 12)
filters = [ModulatedFourier.random(image.shape, rate, complex_signal=True) for rate in rates]
matched.semilogy(
    rates,
    [compute_mse(A.adjoint(A.forward(image)) / rate) / compute_mse(0) for A, rate in zip(filters, rates, strict=True)],
    "o",
    label="measured",
)
matched.semilogy(rates, (1 - rates) / rates, label="(1 - δ) / δ")
matched.set(title="The matched filter", xlabel="δ", ylabel="MSE out / MSE in")

inputs = np.geomspace(5e-4, 2, 25)
outputs = np.array(
    [compute_mse(denoiser.denoise(image + variance**0.5 * noise, variance**0.5).mean) for variance in inputs]
)
constant = np.exp(np.mean(np.log(outputs / np.sqrt(inputs))))
curve.loglog(inputs, outputs, "o", label="non-local means")
curve.loglog(inputs, constant * np.sqrt(inputs), label=f"{constant:.3f} √(MSE in)")
curve.set(title="The denoiser", xlabel="MSE in", ylabel="MSE out")

A, runs = ModulatedFourier.random(image.shape, RATE), {}
for solver in ("amp", "vamp", "no-onsager"):
    runs[solver] = []
    options = {"start": np.zeros(image.shape)} if solver == "vamp" else {}
    ampkit.recover(
        A.forward(image),
        A,
        denoiser,
        solver=solver,
        damping=0,
        tolerance=0,
        max_iterations=10,
        callback=runs[solver].append,
        **options,
    )
gain, corners, error = (1 - A.real_rate) / A.real_rate, [], compute_mse(0)
for _ in range(10):
    corners += [
        (gain * error, error),
        (gain * error, error := np.exp(np.interp(np.log(gain * error), np.log(inputs), np.log(outputs)))),
    ]
staircase.loglog(inputs, outputs, label="the denoiser")
staircase.loglog(inputs, inputs / gain, label="the matched filter")
staircase.loglog(*np.transpose(corners), "k", linewidth=1, label="what the two curves predict")
exact = ampkit.theory.state_evolution(
    denoiser, A.real_rate, spectrum=[1.0], examples=image[None], start=compute_mse(0), iterations=10
)
staircase.step(exact.sigma**2, exact.mse, "r:", where="post", label="state evolution of VAMP")
for solver, marker in (("amp", "o"), ("vamp", "x")):
    staircase.loglog(
        *np.transpose([(compute_mse(step.noisy), compute_mse(step.mean)) for step in runs[solver]]),
        marker,
        label=f"measured, {solver.upper()}",
    )
staircase.set(title="The staircase", xlabel="MSE into the denoiser", ylabel="MSE out of it")

levels = np.linspace(-4, 4, 41)
for solver, label in (("vamp", "VAMP"), ("amp", "AMP, with the Onsager term"), ("no-onsager", "without it")):
    sigma = runs[solver][9].sigma.item()
    effective = (runs[solver][9].noisy - image) / sigma
    quantiles.plot(levels, np.quantile(effective, stats.norm.cdf(levels)), ".", label=f"{label}: σ = {sigma:.2g}")
quantiles.plot(levels, levels, "k", linewidth=1)
quantiles.set(
    title="Effective noise at iteration 10", xlabel="normal quantile", ylabel="measured quantile over the solver's σ"
)
for cell in (matched, curve, staircase, quantiles):
    cell.legend(fontsize=8)
plots.save(figure, OUTPUT_DIRECTORY / "bayati-curves.png")
print({solver: f"{-10 * np.log10(compute_mse(steps[-1].mean)):.2f} dB" for solver, steps in runs.items()})
