"""Pictures of phase diagrams and plans."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

import ampkit
from ampkit.backend.types import Array
from ampkit.plots.canvas import grid

if TYPE_CHECKING:
    from ampkit.theory import PhaseDiagram, Plan

_MAX_UNBINNED_DENSITY_COUNT = 40
_DENSITY_BIN_COUNT = 12


@cache
def _compute_thresholds() -> tuple[Array, Array, Array]:
    densities = np.linspace(0.005, 1, 60)
    spinodal = [ampkit.theory.spinodal(ampkit.priors.GaussBernoulli(density)) for density in densities]
    return densities, np.array(spinodal), np.array([ampkit.theory.minimax(density).mse for density in densities])


def draw_phases(axes: Axes, rates: Array, densities: Array, values: Array, l1: bool = True, **style: Any) -> QuadMesh:
    """Colour a grid, with K/N on the x axis and M/N on the y axis, and draw the theoretical thresholds on it.

    Args:
        axes: Where to draw.
        rates: The values of M/N.
        densities: The values of K/N.
        values: The `(rates, densities)` values to colour.
        l1: Whether to include the threshold of ℓ1 minimisation.
        **style: Keywords of `Axes.pcolormesh`.
    """
    columns = np.argsort(densities)
    rows = np.argsort(rates)
    mesh = axes.pcolormesh(densities[columns], rates[rows], values[rows][:, columns], shading="nearest", **style)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim(), xlabel="ρ = K/N", ylabel="α = M/N")
    curve_densities, spinodal, donoho_tanner = _compute_thresholds()
    axes.plot(curve_densities, curve_densities, "k:", label="M = K")
    axes.plot(curve_densities, spinodal, "k-", label="Gauss-Bernoulli spinodal")
    if l1:
        axes.plot(curve_densities, donoho_tanner, "k--", label="ℓ1 threshold")
    return mesh


def phase_diagram(diagram: PhaseDiagram) -> Figure:
    """Draw the fraction of exact recoveries in a result of `theory.phase_diagram`. Many densities are binned."""
    edges = None
    if len(np.unique(diagram.density)) > _MAX_UNBINNED_DENSITY_COUNT:
        edges = np.linspace(diagram.density.min(), diagram.density.max() + 1e-9, _DENSITY_BIN_COUNT + 1)
    figure, ((axes,),) = grid(1, 1, 6.4, 5)
    mesh = draw_phases(axes, diagram.rates, *diagram.grid(diagram.success, edges), cmap="RdYlBu", vmin=-0.1, vmax=1.1)
    label = "fraction of recoveries below -40 dB"
    figure.colorbar(mesh, label=label, boundaries=np.linspace(0, 1, 21), ticks=[0, 0.5, 1])
    axes.legend(loc="lower right", fontsize=8)
    return figure


def plan(result: Plan) -> Figure:
    """Draw the error against the number of measurements, from a result of `ampkit.plan`."""
    figure, ((axes,),) = grid(1, 1, 6, 4)
    axes.plot(result.curve_measurements, result.curve_db, ".-")
    axes.axvline(result.measurements, color="k", linestyle=":")
    axes.set(xlabel="measurements", ylabel="error, dB", title=f"M = {result.measurements}, by {result.method}")
    return figure
