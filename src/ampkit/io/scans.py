"""CT data as the readers return it, with the slices first."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from ampkit.backend.types import Array, PathName
from ampkit.io.errors import ContentError
from ampkit.io.images import convert_to_counts
from ampkit.io.lazy import LazyArray, Selection
from ampkit.io.orientation import load_dense_array
from ampkit.io.reading import (
    is_image_source,
    read_image_stack,
    split_source,
)

type Frames = Array | LazyArray

# Files store whole projections, so each pass over one reads a band of slices. Trades memory against passes.
_BAND_BYTES = 1 << 28


@dataclass(frozen=True)
class Scan:
    """A CT scan, as `imaging.reconstruct_ct` takes it.

    Attributes:
        projections: (slices, views, detectors) counts if there is a flat field, and otherwise line integrals.
        angles: (views,) radians, if they are known.
        flat: (slices, frames, detectors) counts with no sample.
        dark: (slices, frames, detectors) counts with no beam.
        fan_beam: The arguments of `operators.FanBeam`, or None for a parallel beam.
        center: The detector position of the rotation axis, if the format fixes it.
        spacing: The detector's pitch in `unit`: "X" between its elements, and "Z" between its rows.
        unit: The unit of length.
        has_declared_rows: Whether the format says that the slices are the rows of one detector.
    """

    projections: Frames
    angles: Array | None = None
    flat: Frames | None = None
    dark: Frames | None = None
    fan_beam: tuple[float, float, float] | None = None
    center: float | None = None
    spacing: Mapping[str, float] = field(default_factory=dict)
    unit: str | None = None
    has_declared_rows: bool = False


def _read_counts(source: PathName) -> Frames:
    """Read an array. Images keep their integer values, so that fields of different bit depths stay comparable."""
    if not is_image_source(split_source(source)[0]):
        return load_dense_array(source)
    planes = read_image_stack(source, convert_to_counts).planes
    return planes[0] if len(planes) == 1 else planes


def _buffer_slices(slices: Frames) -> Frames:
    """Read a band of lazy slices at once, whenever consecutive ones are requested."""
    if not isinstance(slices, LazyArray):
        return slices
    band_length = max(1, _BAND_BYTES // (prod(slices.shape[1:]) * slices.dtype.itemsize))
    band = np.empty(0)
    band_start = 0
    last_index = -1

    def read_axis(axis: int, selection: Selection) -> Array:
        nonlocal band, band_start, last_index
        indices = np.arange(slices.shape[axis])[selection]
        if axis or len(indices) != 1:
            return slices.read_axis(axis, selection)
        index = int(indices[0])
        if not 0 <= index - band_start < len(band):
            length = band_length if abs(index - last_index) == 1 else 1
            band_start = index // length * length
            band = slices[band_start : band_start + length]
        last_index = index
        return band[[index - band_start]]

    return replace(slices, read_axis=read_axis)


def arrange_frames(frames: Frames, axes: str = "frame:y:x") -> Frames:
    """Return frames as (slices, frames, detectors). `axes` is a Data Exchange attribute, such as "theta:y:x"."""
    names = [name if name in ("x", "y") else "frame" for name in axes.replace(" ", "").replace(",", ":").split(":")]
    if len(names) != frames.ndim or len(set(names)) != len(names) or "x" not in names:
        raise ContentError(f"expected axes such as theta:y:x for an array of shape {frames.shape}, got {axes!r}")
    if frames.ndim < 3:
        frames = np.expand_dims(np.asarray(frames), tuple(range(frames.ndim, 3)))
        names += [name for name in ("y", "frame") if name not in names]
    return _buffer_slices(frames.transpose(tuple(names.index(name) for name in ("y", "frame", "x"))))


def read_field(name: str, source: PathName, projections: Frames) -> Frames:
    """Read a flat or dark field: one number, one frame or a stack of frames."""
    slice_count, _, detector_count = projections.shape
    try:
        frames: Frames = np.array(float(str(source)))
    except ValueError:
        frames = _read_counts(source)
    if prod(frames.shape) == 1:
        return np.broadcast_to(np.reshape(frames, ()), (slice_count, 1, detector_count))
    if frames.ndim < 3 and detector_count in (frames.shape[-1], prod(frames.shape)):
        frames = np.reshape(frames, (-1, 1, detector_count) if slice_count == 1 else (1, -1, detector_count))
    if frames.shape[1:] != (slice_count, detector_count):
        raise ContentError(f"expected {name} frames of shape {(slice_count, detector_count)}, got {frames.shape[1:]}")
    return arrange_frames(frames)
