"""What the decoders of image files return."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.errors import ContentError
from ampkit.io.geometry import Geometry

MAX_PIXEL_COUNT = 1 << 26
EXIF_ORIENTATION_TAG = 0x0112
# By EXIF orientation: whether to transpose, and then the axes to reverse.
_ORIENTATIONS = {2: (0, (1,)), 3: (0, (0, 1)), 4: (0, (0,)), 5: (1, ()), 6: (1, (1,)), 7: (1, (0, 1)), 8: (1, (0,))}


class Frame(NamedTuple):
    """One decoded page or frame, upright.

    Attributes:
        values: (height, width, samples) floating-point values in the file's own counts.
        full_scale: The value of white, if the samples are integers of up to 16 bits.
        opacity: (height, width, 1) values from 0 to 1, if the image has transparency.
    """

    values: Array
    full_scale: int | None
    opacity: Array | None = None


class FrameList(NamedTuple):
    """The frames of one file. The geometry has the stack axes alone, and the spacing of all axes."""

    decoders: list[Callable[[], Frame]]
    geometry: Geometry


def check_pixel_count(height: int, width: int) -> None:
    """Raise `ContentError` if a header declares a frame beyond `MAX_PIXEL_COUNT`."""
    if height * width > MAX_PIXEL_COUNT:
        raise ContentError(f"the declared {height} by {width} pixels exceed the limit of {MAX_PIXEL_COUNT:,}")


def convert_samples(samples: Array, max_value: int | None = None) -> Frame:
    """Return `samples` as a frame. `max_value` is that of the declared depth, by default that of their dtype."""
    values = np.atleast_3d(samples.astype(np.result_type(samples.dtype, np.float32)))
    has_full_scale = samples.dtype.kind in "ui" and samples.dtype.itemsize <= 2
    return Frame(values, max_value or int(np.iinfo(samples.dtype).max) if has_full_scale else None)


def orient_frame(frame: Frame, orientation: int) -> Frame:
    """Turn a stored frame upright, by its EXIF `orientation`."""
    is_transposed, reversed_axes = _ORIENTATIONS.get(orientation, (0, ()))

    def orient_array(values: Array) -> Array:
        return np.flip(values.swapaxes(0, 1) if is_transposed else values, reversed_axes)

    opacity = None if frame.opacity is None else orient_array(frame.opacity)
    return Frame(orient_array(frame.values), frame.full_scale, opacity)


def restore_plane(plane: Array, geometry: Geometry) -> Array:
    """Return an upright `plane` as the source stored it: in its orientation, and as RGB if that held gray."""
    is_transposed, reversed_axes = _ORIENTATIONS.get(geometry.header.get("orientation", 1), (0, ()))
    plane = np.flip(plane, reversed_axes)
    plane = plane.swapaxes(0, 1) if is_transposed else plane
    return np.dstack([plane] * 3) if geometry.header.get("is_gray_rgb") else plane


def order_pixel_axes(orientation: int) -> str:
    """Return the labels that the stored rows and columns have in the upright image."""
    return "XY" if _ORIENTATIONS.get(orientation, (0, ()))[0] else "YX"
