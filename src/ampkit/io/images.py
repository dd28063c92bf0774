"""Images, stacks of images and directories of either."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.bitmaps import list_bitmap_frames
from ampkit.io.entries import check_declared_size
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.frames import Frame, FrameList
from ampkit.io.geometry import Geometry, ImageStack, label_axes
from ampkit.io.lazy import stack_lazily

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".png", ".apng", *TIFF_SUFFIXES, ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".webp")
# A smaller stack is decoded once and kept: trades memory against decoding it again on each pass.
MIN_STREAMED_STACK_BYTES = 1 << 30

# Maps a frame to its (height, width, samples) values.
type Conversion = Callable[[Frame], Array]


def convert_to_counts(frame: Frame) -> Array:
    """Return the file's own values. Transparent pixels are composited over white, as a viewer does."""
    if frame.opacity is None:
        return frame.values
    return frame.values * frame.opacity + (frame.full_scale or 1) * (1 - frame.opacity)


def convert_to_unit_range(frame: Frame) -> Array:
    """Return `convert_to_counts(frame)`, with integers of up to 16 bits as fractions of their full scale."""
    values = convert_to_counts(frame)
    return values / np.float32(frame.full_scale) if frame.full_scale else values


def convert_to_mask(frame: Frame) -> Array:
    """Return the painted pixels of a layer that has transparent ones, and otherwise the non-zero pixels."""
    is_layer = frame.opacity is not None and not frame.opacity.all()
    return np.asarray(frame.opacity if is_layer else frame.values).any(2, keepdims=True)


def list_image_files(directory: Path) -> list[Path]:
    """Return the images in `directory` in natural order, in which 2.png precedes 10.png."""
    return sorted(
        (file for file in directory.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."),
        key=lambda file: [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", file.name)],
    )


def list_series(path: Path) -> dict[str, FrameList]:
    """List the stacks of an image file or a directory by name. Only a TIFF file can have several."""
    if path.is_dir():
        return {"images": _list_directory_frames(path)}
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return {"image": list_bitmap_frames(path)}
    from ampkit.io.tiff import list_tiff_series

    return list_tiff_series(path)


def _list_directory_frames(directory: Path) -> FrameList:
    """Join the frames of all files along one axis. The first file gives the spacing."""

    def wrap_decoder(file: Path, decode: Callable[[], Frame]) -> Callable[[], Frame]:
        def decode_frame() -> Frame:
            with wrap_file_errors(file):
                frame = decode()
            size = frame.values.shape[:2]
            first_file, first_size = first_frame.setdefault("size", (file, size))
            if size != first_size:
                raise ContentError(
                    f"the images differ in size: {first_file.name} is {first_size}, but {file.name} is {size}"
                )
            return frame

        return decode_frame

    first_frame: dict[str, tuple[Path, tuple[int, ...]]] = {}
    decoders = []
    geometries = []
    for file in list_image_files(directory):
        with wrap_file_errors(file):
            for series in list_series(file).values():
                decoders += [wrap_decoder(file, decode) for decode in series.decoders]
                geometries.append(series.geometry)
    if not decoders:
        raise ContentError("found no images")
    first = geometries[0]
    header = {"has_color": any(other.header.get("has_color", True) for other in geometries)}
    is_uniform = all((other.axes, other.shape) == (first.axes, first.shape) for other in geometries)
    if is_uniform and set(first.axes) & set("TZC"):  # One hyperstack in each file.
        axes = label_axes("Q" + first.axes)
        shape = (len(geometries), *first.shape)
    else:
        axes = "Q"
        shape = (len(decoders),)
    return FrameList(decoders, Geometry(axes, shape, first.spacing, first.unit, format="directory", header=header))


def read_frames(path: Path, frames: FrameList, convert: Conversion, lazy: bool = False) -> ImageStack:
    """Read a stack that `list_series` listed.

    Three samples of a color image are its color, unless they are equal everywhere. Any other samples are channels.

    Args:
        path: The file or directory.
        frames: The stack.
        convert: Gives the values of each frame.
        lazy: Whether a large stack may stay on disk.
    """
    decoders, geometry = frames
    first_frame = decoders[0]()
    first_image = convert(first_frame)
    shape = (len(decoders), *first_image.shape)

    @lru_cache(1)
    def load_image(index: int) -> Array:
        return convert(decoders[index]()) if index else first_image

    is_streamed = lazy and len(decoders) * first_image.nbytes > MIN_STREAMED_STACK_BYTES
    check_declared_size(shape, first_image.dtype, is_streamed)
    header = dict(geometry.header)
    sample_count = shape[3]
    if not is_streamed:
        stack = np.stack(np.broadcast_arrays(*map(load_image, range(len(decoders)))))
        if stack.shape[3] == 3 and header.get("has_color", True) and (stack == stack[..., :1]).all():
            stack = np.ascontiguousarray(stack[..., :1])
            header["is_gray_rgb"] = not path.is_dir()
        sample_count = stack.shape[3]
    is_color = sample_count == 3 and header.get("has_color", True)
    labels = "YX"
    plane_shape = shape[1:3]
    if sample_count > 1:
        label = "S" if is_color else "C" if "C" not in geometry.axes else "K"
        is_leading = not is_color and header.get("is_planar", False)
        labels = label + labels if is_leading else labels + label
        plane_shape = (sample_count, *plane_shape) if is_leading else (*plane_shape, sample_count)
        header["sample_axis"] = label
    geometry = replace(
        geometry,
        axes=geometry.axes + labels,
        shape=geometry.shape + plane_shape,
        full_scale=first_frame.full_scale if convert is convert_to_counts else None,
        header=header,
    )
    if not is_streamed:
        return ImageStack(stack if is_color else np.moveaxis(stack, 3, 1).reshape(-1, *shape[1:3]), geometry)
    if is_color:
        return ImageStack(stack_lazily(path, len(decoders), load_image), geometry)

    def load_plane(index: int) -> Array:
        return load_image(index // sample_count)[..., index % sample_count]

    return ImageStack(stack_lazily(path, len(decoders) * sample_count, load_plane), geometry)
