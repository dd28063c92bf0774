"""Dividing a volume into overlapping slabs, and cross-fading their results one after another."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ampkit.backend.types import Array
from ampkit.imaging.tiles import compute_fade_weights

# Values in the input or output of one slab. Larger slabs repeat less work, take more memory and resume more coarsely.
MAX_SLAB_SIZE = 1 << 26
_MIN_DEPTH_PER_MARGIN = 6


def plan_slabs(depth: int, plane_size: int, margin: int, slab_depth: int | None = None) -> list[slice]:
    """Return equally long ranges of planes that cover `depth`, and overlap by at least twice `margin`.

    Args:
        depth: The number of planes.
        plane_size: The number of values in one plane.
        margin: The planes of context that a plane needs on each side.
        slab_depth: The most planes in a slab. By default `MAX_SLAB_SIZE` sets it.

    Raises:
        ValueError: If `slab_depth` leaves no planes between the margins.
    """
    if slab_depth is None:
        slab_depth = max(MAX_SLAB_SIZE // plane_size, _MIN_DEPTH_PER_MARGIN * margin, 2)
    if slab_depth >= depth:
        return [slice(0, depth)]
    if slab_depth <= 2 * margin:
        raise ValueError(f"--slab-depth must exceed the overlap of {2 * margin} planes, got {slab_depth}")
    count = -(-(depth - 2 * margin) // (slab_depth - 2 * margin))
    length = -(-(depth + 2 * margin * (count - 1)) // count)
    starts = [index * (depth - length) // (count - 1) for index in range(count)]
    return [slice(start, start + length) for start in starts]


def blend_slabs(slabs: Iterable[Array], ranges: Sequence[slice]) -> Iterator[Array]:
    """Yield the planes of consecutive volumes in order, from one array in `slabs` for each of their `ranges`."""
    all_weights = compute_fade_weights(list(ranges))
    pending = np.zeros(0)
    for position, slab in enumerate(slabs):
        index = position % len(ranges)
        weights = all_weights[index].astype(slab.real.dtype)
        planes = slab * weights.reshape(-1, *[1] * (slab.ndim - 1)) if len(ranges) > 1 else slab
        if index:
            planes[: len(pending)] += pending
        finished_count = ranges[index + 1].start - ranges[index].start if index + 1 < len(ranges) else len(planes)
        pending = planes[finished_count:]
        yield planes[:finished_count]
