"""Figure 2 of Tramel et al. (2016): python tools/figure_tramel.py --data DATA. It resumes if interrupted."""

import argparse
from pathlib import Path

import numpy as np

import ampkit
from ampkit import plots

METHODS = {"non-i.i.d. AMP": "mnist-factorized", "BRBM-AMP": "mnist-support", "GRBM-AMP": "mnist-grbm"}
RATES, DENSITY_EDGES, STRIP_RATES = (
    np.arange(1, 17) * 0.025,
    np.arange(0.06, 0.35, 0.02),
    (0.025, 0.05, 0.075, 0.1, 0.125, 0.15),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="a directory with mnist/")
directory = parser.parse_args().data / "mnist"
digits = ampkit.io.read_array(directory / "t10k-images-idx3-ubyte.gz")[:1000].astype(float)
sixes = digits[ampkit.io.read_array(directory / "t10k-labels-idx1-ubyte.gz")[:1000] == 6]
six = sixes[np.abs((sixes > 0).mean((1, 2)) - 0.25).argmin()]

figure, _ = plots.grid(1, 1, 15, 7)
figure.clear()
left, right = figure.subfigures(1, 2, width_ratios=(3, 1))
maps, strip = left.subplots(2, 3, sharex=True, sharey=True), right.subplots(len(STRIP_RATES) + 1, 3)
for column, (title, name) in enumerate(METHODS.items()):
    diagram = ampkit.theory.phase_diagram(
        RATES, prior=name, signals=digits, noise_var=1e-8, checkpoint=f"{name}-sweep.checkpoint"
    )
    densities, mse = diagram.grid(diagram.mse, DENSITY_EDGES)
    error_mesh = plots.draw_phases(
        maps[0, column], RATES, densities, 10 * np.log10(mse), False, cmap="RdYlBu_r", vmin=-60, vmax=-8
    )
    correlation_mesh = plots.draw_phases(
        maps[1, column],
        RATES,
        *diagram.grid(diagram.correlation, DENSITY_EDGES),
        False,
        cmap="RdYlBu",
        vmin=0.5,
        vmax=1.03,
    )
    maps[0, column].set_title(title)
    plots.show_image(strip[0, column], six, title)
    for row, rate in zip(strip[1:], STRIP_RATES, strict=True):
        rng = np.random.default_rng(0)
        A = ampkit.operators.random_matrix(round(784 * rate), 784, seed=rng)
        plots.show_image(
            row[column],
            ampkit.recover(A @ six.ravel() + 1e-4 * rng.standard_normal(len(A)), A, name, noise_var=1e-8).mean,
        )
        row[0].set_ylabel(f"α = {rate}", fontsize=9)
    print(title, "mean correlation by rate:", diagram.correlation.mean(1).round(3))
strip[0, 0].set_ylabel("truth", fontsize=9)
for axes in maps.flat:
    axes.label_outer()
maps[0, 0].legend(loc="upper left", fontsize=8)
left.colorbar(error_mesh, ax=maps[0], label="MSE, dB")
left.colorbar(
    correlation_mesh, ax=maps[1], label="correlation", boundaries=np.linspace(0.5, 1, 51), ticks=np.linspace(0.5, 1, 6)
)
plots.save(figure, Path(__file__).parents[1] / "docs/images/tramel.png")
for name in METHODS.values():
    Path(f"{name}-sweep.checkpoint").unlink()
