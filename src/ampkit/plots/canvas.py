"""Figures created without pyplot, so that they need no display and change no global state."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from ampkit.backend.types import Array, PathName
from ampkit.io.atomic import atomic_write


def grid(rows: int, columns: int, width: float = 4.0, height: float = 3.2) -> tuple[Figure, Any]:
    """Return a figure and its `(rows, columns)` array of axes, each about `width` by `height` inches."""
    figure = Figure((columns * width, rows * height), dpi=100, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def to_real(values: Array) -> Array:
    """Return the magnitude of complex `values`, and real `values` unchanged."""
    return np.abs(values) if np.iscomplexobj(values) else values


def show_image(
    axes: Axes, image: Array, title: str = "", limits: tuple[float, float | None] = (0, 1), colours: str = "gray"
) -> AxesImage:
    """Draw an image, and return it as Matplotlib's object, for a colour bar.

    Args:
        axes: Where to draw.
        image: `(height, width)` or `(height, width, 3)` values. A complex image is drawn by its magnitude.
        title: The text above the image.
        limits: The values at the two ends of the colour map. An upper limit of None means the maximum.
        colours: The name of the colour map for a grey image.
    """
    image = to_real(image)
    low = limits[0]
    high = float(np.nanmax(image)) if limits[1] is None else limits[1]
    if image.ndim == 3:
        image = ((image - low) / ((high - low) or 1)).clip(0, 1)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=9, parse_math=False)
    return axes.imshow(image, cmap=colours, vmin=low, vmax=high)


def save(figure: Figure, path: PathName) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`, or raise `OSError`."""
    with atomic_write(path) as temporary:
        figure.savefig(temporary)
