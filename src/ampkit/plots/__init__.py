"""Pictures. Each function returns a Matplotlib figure, which `save` writes."""

from ampkit.plots.canvas import grid, save, show_image
from ampkit.plots.diagrams import draw_phases, phase_diagram, plan
from ampkit.plots.estimates import draw_reconstruction, draw_sections, recoveries

__all__ = [
    "draw_phases",
    "draw_reconstruction",
    "draw_sections",
    "grid",
    "phase_diagram",
    "plan",
    "recoveries",
    "save",
    "show_image",
]
