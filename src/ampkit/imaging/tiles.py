"""Recovery of a large image or volume in overlapping tiles, cross-faded so that no seam shows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import batched, product
from math import prod
from typing import Any

import numpy as np

from ampkit.backend.progress import show_progress
from ampkit.backend.threads import get_thread_count, parallel_map
from ampkit.backend.types import Array, Shape
from ampkit.imaging.slices import Options, drop_images, get_images
from ampkit.result import Result, Status

type Window = tuple[slice, ...]

# Output pixels in a tile of an image and of a volume. Larger tiles repeat less work and take more memory.
MAX_TILE_SIZES = {2: 1 << 19, 3: 1 << 23}
CONTEXT_MARGIN = 12  # Output pixels on each side of a tile that give the prior its context.
MIN_SIDE_PER_MARGIN = 6  # Tiles grow with a wide PSF, so that the overlap stays a small part of the work.
_SIDE_MULTIPLE = 8  # The network pads to this, and FFTs are faster on it.
_MAX_CONCURRENT_SIZE = 1 << 24  # Output pixels of the tiles that run at once. Past it, threads share one tile.


def plan_tiles(
    frame_shape: Shape, upsampling: int = 1, psf_shape: Shape = (), max_size: int | None = None
) -> list[list[slice]]:
    """For each spatial axis of the frame, the equally long, overlapping ranges that its tiles cover.

    Args:
        frame_shape: The frame's spatial axes.
        upsampling: Output pixels for each pixel of the frame, on each axis.
        psf_shape: The extent of the blur on each axis, in output pixels. It adds to the overlap.
        max_size: The most output pixels in a tile. A frame of up to twice as many is not split.
    """
    lengths = np.array(frame_shape)
    max_size = (max_size or MAX_TILE_SIZES[len(lengths)]) // upsampling ** len(lengths)
    margins = -(-(CONTEXT_MARGIN + np.array(psf_shape or [0] * len(lengths))) // upsampling)

    def compute_sides(counts: Array) -> Array:
        sides = -(-(lengths + 2 * margins * (counts - 1)) // counts)
        return np.minimum(sides + -sides % _SIDE_MULTIPLE, lengths)

    counts = np.ones_like(lengths)
    while lengths.prod() > 2 * max_size and compute_sides(counts).prod() > max_size:
        # Split the axis that then has the smallest share of overlap.
        ratios = compute_sides(counts + 1) / margins * (counts < lengths / margins)
        if ratios.max() < MIN_SIDE_PER_MARGIN:
            break
        counts[ratios.argmax()] += 1
    return [
        [slice(start, start + side) for start in np.linspace(0, length - side, count).astype(int).tolist()]
        for length, side, count in zip(frame_shape, compute_sides(counts).tolist(), counts.tolist(), strict=True)
    ]


def map_tiles(
    recover_tile: Callable[[Window, Options], Result],
    ranges: Sequence[Sequence[slice]],
    options: Options,
    upsampling: int = 1,
) -> Result:
    """Blend `recover_tile(window, options)`, which runs on several threads. The diagnostics are the worst tile's.

    The images of a tile's result have the axes of `ranges` first.
    """
    windows = list(product(*ranges))
    if len(windows) == 1:
        return recover_tile(windows[0], options)
    outputs = [[slice(part.start * upsampling, part.stop * upsampling) for part in parts] for parts in ranges]
    tiles = zip(windows, product(*outputs), product(*map(compute_fade_weights, outputs)), strict=True)
    tile_options = options | {"progress": False}
    images: dict[str, Any] = {}
    results: list[Result] = []
    with show_progress("Recovering tiles", len(windows), options.get("progress")) as advance:
        for group in batched(tiles, _count_concurrent_tiles(outputs, options), strict=False):
            group_results = parallel_map(lambda tile: recover_tile(tile[0], tile_options), group)
            for _, window, axis_weights in group:
                result = group_results.pop(0)
                color_shape = result.mean.shape[len(window) :]
                weights = reduce(np.multiply.outer, [*axis_weights, *[np.ones(1)] * len(color_shape)])
                # Overlapping tiles see the same noise, so their errors are correlated and their variances average.
                for name, image in get_images(result).items():
                    if name not in images:
                        images[name] = np.zeros([parts[-1].stop for parts in outputs] + [*color_shape], image.dtype)
                    images[name][window] += weights * image
                results.append(drop_images(result))
                advance(1)
    worst = max(results, key=lambda result: (list(Status).index(result.status), result.iterations))
    noise_var = float(np.median([result.noise_var for result in results]))
    return replace(worst, **images, noise_var=noise_var)


def _count_concurrent_tiles(outputs: list[list[slice]], options: Options) -> int:
    thread_count = get_thread_count()
    is_too_large = thread_count * prod(parts[0].stop for parts in outputs) > _MAX_CONCURRENT_SIZE
    # A callback expects one run at a time, and a GPU is kept busy by one.
    is_serial = options.get("callback") is not None or str(options.get("device") or "cpu").startswith("cuda")
    return 1 if is_too_large or is_serial else thread_count


def compute_fade_weights(ranges: list[slice]) -> list[Array]:
    """Weights that sum to one, and fall smoothly to zero at each tile's edge."""
    size = ranges[0].stop
    window = np.minimum(np.arange(1.0, size + 1), np.arange(size, 0, -1)) ** 3
    total = np.zeros(ranges[-1].stop)
    for part in ranges:
        total[part] += window
    return [window / total[part] for part in ranges]
