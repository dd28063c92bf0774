"""Recovery of a large image in overlapping tiles, cross-faded so that no seam shows."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ampkit.backend.progress import show_progress
from ampkit.backend.types import Array, Shape
from ampkit.imaging.slices import Options, drop_images, get_images
from ampkit.result import Result, Status

type Window = tuple[slice, slice]

MAX_UNTILED_PIXEL_COUNT = 1 << 20  # Above this, the prior's working memory would run to gigabytes.
TILE_SIDE = 640  # Output pixels before the overlap. Larger tiles repeat less work and take more memory.
CONTEXT_MARGIN = 16  # Output pixels on each side of a tile that give the prior its context.
MIN_SIDE_PER_MARGIN = 8  # Tiles grow with a wide PSF, so that the overlap stays a small part of the work.


def plan_tiles(frame_shape: Shape, upsampling: int = 1, psf_size: int = 0) -> list[list[slice]]:
    """For each of the frame's two axes, the equally long, overlapping ranges that its tiles cover."""
    margin = -(-(CONTEXT_MARGIN + psf_size) // upsampling)
    side = max(TILE_SIDE // upsampling, MIN_SIDE_PER_MARGIN * margin)
    is_large = frame_shape[0] * frame_shape[1] * upsampling**2 > MAX_UNTILED_PIXEL_COUNT
    ranges = []
    for length in frame_shape[:2]:
        count = max(1, round(length / side)) if is_large else 1
        size = -(-(length + 2 * margin * (count - 1)) // count)
        ranges.append([slice(start, start + size) for start in np.linspace(0, length - size, count).astype(int)])
    return ranges


def map_tiles(
    recover_tile: Callable[[Window, Options], Result], ranges: list[list[slice]], options: Options, upsampling: int = 1
) -> Result:
    """Blend `recover_tile(window, options)` over the tiles. The diagnostics are those of the worst tile."""
    if len(ranges[0]) == len(ranges[1]) == 1:
        return recover_tile((ranges[0][0], ranges[1][0]), options)
    outputs = [[slice(part.start * upsampling, part.stop * upsampling) for part in parts] for parts in ranges]
    axes = [list(zip(*lists, _compute_weights(lists[1]), strict=True)) for lists in zip(ranges, outputs, strict=True)]
    results: list[Result] = []
    with show_progress("Recovering tiles", len(axes[0]) * len(axes[1]), options.get("progress")) as advance:
        for (rows, output_rows, row_weights), (columns, output_columns, column_weights) in product(*axes):
            result = recover_tile((rows, columns), options | {"progress": False})
            if not results:
                shape = (outputs[0][-1].stop, outputs[1][-1].stop, *result.mean.shape[2:])
                images: dict[str, Any] = {name: np.zeros(shape, x.dtype) for name, x in get_images(result).items()}
            weights = np.expand_dims(np.outer(row_weights, column_weights), tuple(range(2, len(shape))))
            # Overlapping tiles see the same noise, so their errors are correlated and their variances average.
            for name, image in get_images(result).items():
                images[name][output_rows, output_columns] += weights * image
            results.append(drop_images(result))
            advance(1)
    worst = max(results, key=lambda result: (list(Status).index(result.status), result.iterations))
    noise_var = float(np.median([result.noise_var for result in results]))
    return replace(worst, **images, noise_var=noise_var)


def _compute_weights(ranges: list[slice]) -> list[Array]:
    """Weights that sum to one, and fall smoothly to zero at each tile's edge."""
    size, total = ranges[0].stop, np.zeros(ranges[-1].stop)
    window = np.minimum(np.arange(1.0, size + 1), np.arange(size, 0, -1)) ** 3
    for part in ranges:
        total[part] += window
    return [window / total[part] for part in ranges]
