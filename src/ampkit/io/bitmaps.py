"""Reading PNG, JPEG, BMP, Netpbm and WebP files, and writing PNG."""

import io
import struct
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.entries import check_compressed_size
from ampkit.io.frames import (
    EXIF_ORIENTATION_TAG,
    Frame,
    FrameList,
    check_pixel_count,
    convert_samples,
    order_pixel_axes,
    orient_frame,
    restore_plane,
)
from ampkit.io.geometry import Geometry, convert_spacing
from ampkit.io.lazy import open_raw_array

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

PNG_RANGE_KEY = "ampkit:range"
_PNG_HEADER_SIZE = 33  # The signature and the IHDR chunk.
_DEFAULT_FRAME_SECONDS = 0.1


def _convert_to_rgba(image: Image) -> Array:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        source = io.BytesIO(profile)
        target = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    has_alpha = image.has_transparency_data
    return np.asarray(image.convert("RGBA" if has_alpha else "RGB"))


def _read_samples(path: Path, image: ImageFile) -> Frame:
    tile = next(iter(image.tile), None)
    # Pillow reduces 16-bit color to 8 bits, so it reads only the headers of such files.
    if image.format == "PNG" and tile and ";16" in str(tile.args):
        from imagecodecs import apng_decode, png_decode

        content = path.read_bytes()
        is_animated = getattr(image, "is_animated", False)
        return convert_samples(apng_decode(content, image.tell()) if is_animated else png_decode(content))
    if tile and tile.codec_name == "ppm" and isinstance(tile.args, tuple) and tile.args[-1] > 255:
        shape = (image.height, image.width, len(image.getbands()))
        return convert_samples(open_raw_array(path, tile.offset, shape, np.dtype(">u2"))[:], tile.args[-1])
    if image.mode.startswith(("I", "F")):
        return convert_samples(np.asarray(image, np.float32 if image.mode == "F" else np.uint16))
    is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data
    return convert_samples(np.asarray(image) if is_plain else _convert_to_rgba(image))


def decode_frame(path: Path, image: ImageFile) -> Frame:
    """Decode the current frame of `image`, which Pillow opened from `path`."""
    check_pixel_count(image.height, image.width)
    values, full_scale, _ = _read_samples(path, image)
    opacity = None
    if values.shape[2] in (2, 4):
        opacity = values[..., -1:] / np.float32(full_scale or 1)
        values = values[..., :-1]
    frame = Frame(values, full_scale, opacity)
    if full_scale and (value_range := image.info.get(PNG_RANGE_KEY)):
        black, white = map(float, value_range.split())
        frame = Frame(black + (white - black) * (values.astype(float) / full_scale), None, opacity)
    # After loading a TIFF, which Pillow itself rotates, the orientation is 1.
    return orient_frame(frame, image.getexif().get(EXIF_ORIENTATION_TAG, 1))


def list_bitmap_frames(path: Path) -> FrameList:
    """List the one image of a file, or the frames of an animated PNG or WebP."""
    from PIL import Image

    def decode_still() -> Frame:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            return decode_frame(path, image)

    def decode_animated(index: int) -> Frame:
        with lock, warnings.catch_warnings(action="ignore"):
            animation.seek(index)
            return decode_frame(path, animation)

    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        check_pixel_count(image.height, image.width)
        if image.format == "PNG":
            check_compressed_size(image.height * image.width // 8, path.stat().st_size)
        orientation = image.getexif().get(EXIF_ORIENTATION_TAG, 1)
        densities = zip(order_pixel_axes(orientation), reversed(image.info.get("dpi", (0, 0))), strict=True)
        spacing = {axis: 1 / float(density) for axis, density in densities if density > 0}
        # The further images of a JPEG file are previews or other views, not frames.
        frame_count = getattr(image, "n_frames", 1) if image.format in ("PNG", "WEBP") else 1
        first_index = int(bool(image.info.get("default_image")))  # A poster that is not part of the animation.
        geometry = Geometry("", (), spacing, "inch" if spacing else None, format=str(image.format).lower())
    geometry = replace(geometry, header={"orientation": orientation})
    if frame_count == 1:
        return FrameList([decode_still], geometry)
    # A frame is drawn over the earlier ones, so one decoder serves them all.
    animation = Image.open(io.BytesIO(path.read_bytes()))
    lock = threading.Lock()
    animation.seek(first_index)
    if duration := animation.info.get("duration"):
        spacing = spacing | {"T": duration / 1000}
    indices = range(first_index, frame_count)
    geometry = replace(geometry, axes="T", shape=(len(indices),), spacing=spacing)
    return FrameList([partial(decode_animated, index) for index in indices], geometry)


def write_png(
    path: Path, planes: Sequence[Array], geometry: Geometry, value_range: tuple[float, float] | None, software: str
) -> None:
    """Write real planes as one PNG, which is animated if there are several.

    Args:
        path: The file.
        planes: (height, width) or (height, width, 3) images.
        geometry: Their spacing and source.
        value_range: The values of black and white, which the file records; it then has 16 bits for gray and 8 for
            color. None stores counts, at the depth of `geometry.full_scale`.
        software: The text of the "Software" field.
    """
    import imagecodecs
    from PIL import Image
    from PIL.PngImagePlugin import putchunk

    stack = np.stack([restore_plane(plane, geometry) for plane in planes]).astype(float)
    is_deep = stack.ndim == 3 if value_range else (geometry.full_scale or 0) > 255
    max_value = 65535 if is_deep else 255
    texts = {"Software": software}
    if value_range:
        black, white = value_range
        stack = (stack - black) / (white - black) * max_value
        texts[PNG_RANGE_KEY] = f"{black!r} {white!r}"
    samples = np.rint(stack.clip(0, max_value)).astype("u2" if is_deep else "u1")
    if len(samples) == 1:
        content = imagecodecs.png_encode(samples[0])
    else:
        delay = round(1000 * min(geometry.spacing.get("T", _DEFAULT_FRAME_SECONDS), 3600))
        content = imagecodecs.apng_encode(samples.reshape(*samples.shape[:3], -1), delay=delay)
    orientation = geometry.header.get("orientation", 1)
    steps = convert_spacing(geometry, "m").get_spacing(order_pixel_axes(orientation)[::-1])
    with path.open("wb") as file:  # Pillow cannot encode 16-bit color, and imagecodecs writes no metadata.
        file.write(content[:_PNG_HEADER_SIZE])
        for key, text in texts.items():
            putchunk(file, b"tEXt", f"{key}\0{text}".encode())
        if geometry.unit and steps and all(1 <= 1 / step < 1 << 31 for step in steps):
            putchunk(file, b"pHYs", struct.pack(">IIB", *(round(1 / step) for step in steps), 1))
        if orientation != 1:
            exif = Image.Exif()
            exif[EXIF_ORIENTATION_TAG] = orientation
            putchunk(file, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
        file.write(content[_PNG_HEADER_SIZE:])
