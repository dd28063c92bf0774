"""Images and stacks of images, with integer samples scaled to [0, 1]."""

import io
import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.entries import check_declared_size
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.lazy import LazyArray, open_raw_array, stack_lazily

if TYPE_CHECKING:
    from PIL.Image import Image

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".png", *TIFF_SUFFIXES, ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".webp")
MAX_PIXEL_COUNT = 1 << 26
# A smaller stack is decoded once and kept: trades memory against decoding it again on each pass.
MIN_STREAMED_STACK_BYTES = 1 << 30
PNG_RANGE_KEY = "ampkit:range"
# By EXIF orientation: whether to transpose, and then the axes to reverse.
_ORIENTATIONS = {2: (0, (1,)), 3: (0, (0, 1)), 4: (0, (0,)), 5: (1, ()), 6: (1, (1,)), 7: (1, (0, 1)), 8: (1, (0,))}

# Each decodes one page to (height, width, channels). The argument says whether to scale integers to [0, 1].
type _Pages = list[Callable[[bool], Array]]


def _check_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PIXEL_COUNT:
        raise ContentError(f"the declared {height} by {width} pixels exceed the limit of {MAX_PIXEL_COUNT:,}")


def _scale_samples(samples: Array, normalize: bool, max_value: int | None = None) -> Array:
    """Integers of up to 16 bits are fractions of `max_value`. Wider integers and floats keep their values."""
    values = samples.astype(np.result_type(samples.dtype, np.float32))
    if normalize and samples.dtype.kind in "ui" and samples.dtype.itemsize <= 2:
        values /= max_value or np.iinfo(samples.dtype).max
    return np.atleast_3d(values)


def _remove_alpha(values: Array, is_premultiplied: bool = False) -> Array:
    """Composite over white, as a viewer does. The last channel is the opacity."""
    color, alpha = values[..., :-1], values[..., -1:]
    return np.asarray((color if is_premultiplied else color * alpha) + (1 - alpha))


def _apply_orientation(values: Array, orientation: int) -> Array:
    is_transposed, reversed_axes = _ORIENTATIONS.get(orientation, (0, ()))
    return np.flip(values.swapaxes(0, 1) if is_transposed else values, reversed_axes)


def _convert_to_rgba(image: Image) -> Array:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    return np.asarray(image.convert("RGB") if image.mode == "LAB" else image.convert("RGBA"))


def _decode_with_pillow(path: Path, index: int, normalize: bool) -> Array:
    from PIL import Image

    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        image.seek(index)
        _check_pixel_count(image.height, image.width)
        tile, max_value = next(iter(image.tile), None), None
        # Pillow reduces 16-bit color to 8 bits, so it reads only the headers of such files.
        if image.format == "PNG" and tile and ";16" in str(tile.args):
            from imagecodecs import png_decode

            samples = png_decode(path.read_bytes())
        elif tile and tile.codec_name == "ppm" and isinstance(tile.args, tuple) and (max_value := tile.args[-1]) > 255:
            shape = (image.height, image.width, len(image.getbands()))
            samples = open_raw_array(path, tile.offset, shape, np.dtype(">u2"))[:]
        elif image.mode.startswith(("I", "F")):
            samples, max_value = np.asarray(image, np.float32 if image.mode == "F" else np.uint16), None
        else:
            is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data
            samples, max_value = np.asarray(image) if is_plain else _convert_to_rgba(image), None
        orientation = image.getexif().get(0x0112, 1)  # After loading a TIFF, which Pillow itself rotates, this is 1.
        value_range = image.info.get(PNG_RANGE_KEY)
    has_alpha = samples.ndim == 3 and samples.shape[2] in (2, 4)
    values = (
        _remove_alpha(_scale_samples(samples, True)) if has_alpha else _scale_samples(samples, normalize, max_value)
    )
    if value_range and normalize:
        black, white = map(float, value_range.split())
        values = black + (white - black) * values.astype(float)
    return _apply_orientation(values, orientation)


def _decode_tiff_page(path: Path, page: Any, read_samples: Callable[[], Array] | None, normalize: bool) -> Array:
    """Decode `page`, or the `read_samples()` that share its tags."""
    photometric = getattr(page.photometric, "name", page.photometric)
    if photometric == "YCBCR" and page.compression == 7:  # The JPEG decoder converts to RGB.
        photometric = "RGB"
    channel_count = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}.get(photometric)
    if channel_count is None or (photometric == "SEPARATED" and page.iccprofile):
        return _decode_with_pillow(path, page.index, normalize)
    _check_pixel_count(page.imagelength, page.imagewidth)
    check_declared_size(page.shape, np.dtype(float))
    if page.imagedepth > 1:
        raise ContentError(f"expected two-dimensional TIFF pages, got a page of depth {page.imagedepth}")
    samples = (read_samples() if read_samples else page.asarray(maxworkers=1)).reshape(page.shaped)[
        :, 0
    ]  # (planes, height, width, samples)
    samples = np.moveaxis(samples, 0, 2).reshape(*samples.shape[1:3], -1)
    max_value = 2**page.bitspersample - 1 if samples.dtype.kind == "u" and isinstance(page.bitspersample, int) else None
    values = _scale_samples(samples, normalize, max_value)
    color, extra = values[..., :channel_count], values[..., channel_count:]
    if photometric == "PALETTE":
        palette = page.colormap  # Writers fill its 16 bits with the 8-bit value times 257, 256 or 1.
        white = 255 if palette.max() < 256 else 65535 if (palette % 256).any() else 65280
        color = palette.T[samples[..., 0].astype(int)] / np.float32(white)
    elif photometric == "MINISWHITE":
        color = (max_value if max_value and not (normalize and samples.dtype.itemsize <= 2) else 1) - color
    elif photometric == "SEPARATED":
        color = (1 - color[..., :3]) * (1 - color[..., 3:])
    alpha_kind = page.extrasamples[0] if page.extrasamples else 0
    if alpha_kind and normalize:
        color = _remove_alpha(np.dstack([color, extra[..., 0]]), is_premultiplied=alpha_kind == 1)
    color = np.dstack([color, extra[..., bool(alpha_kind) :]])  # Extra samples other than opacity are data.
    return _apply_orientation(color, page.tags.valueof("Orientation", 1))


@contextmanager
def _check_tiff_log() -> Iterator[None]:
    """tifffile logs missing pixel data and pads it with zeros. Raise instead, and drop its other remarks."""

    def check_record(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        if re.search("strip|tile|segment|ByteCounts|data offset", record.getMessage(), re.IGNORECASE):
            raise ValueError(record.getMessage())
        return False

    logger, thread = logging.getLogger("tifffile"), threading.get_ident()
    logger.addFilter(check_record)
    try:
        yield
    finally:
        logger.removeFilter(check_record)


def _list_tiff_pages(path: Path) -> _Pages:
    import tifffile

    def decode(index: int, read_samples: Callable[[], Array] | None, normalize: bool) -> Array:
        with tiff.filehandle.lock, _check_tiff_log():  # The file is open only while a page is decoded.
            tiff.filehandle.open()
            try:
                return _decode_tiff_page(path, pages[index], read_samples, normalize)
            finally:
                tiff.filehandle.close()

    with _check_tiff_log(), tifffile.TiffFile(path) as tiff:
        tiff.filehandle.set_lock(True)
        all_pages: list[Any] = [page.aspage() for page in tiff.pages]
        pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)] or all_pages
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        if any(tiff.filehandle.read(tiff.tiff.offsetsize)):  # tifffile only logs a broken chain of pages.
            raise ContentError(f"the file is truncated or damaged after {len(all_pages)} pages")
        if len(pages) == 1 and (series := tiff.series[0]).size > pages[0].size and series.dataoffset:
            # ImageJ writes one page for a large stack, with the other images after its data.
            shape, dtype = (series.size // pages[0].size, pages[0].size), series.dtype.newbyteorder(tiff.byteorder)
            stack = open_raw_array(path, series.dataoffset, shape, dtype)
            return [partial(decode, 0, partial(stack.__getitem__, index)) for index in range(len(stack))]
    return [partial(decode, index, None) for index in range(len(pages))]


def _list_pages(path: Path) -> _Pages:
    if path.suffix.lower() in TIFF_SUFFIXES:
        return _list_tiff_pages(path)
    return [partial(_decode_with_pillow, path, 0)]


def list_image_files(directory: Path) -> list[Path]:
    """Return the images in `directory` in natural order, in which 2.png precedes 10.png."""
    return sorted(
        (file for file in directory.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."),
        key=lambda file: [int(part) if part.isdecimal() else part.casefold() for part in re.split(r"(\d+)", file.name)],
    )


def read_image_stack(path: Path, lazy: bool = False, normalize: bool = True) -> Array | LazyArray:
    """Read an image, the pages of a TIFF file or a directory of either.

    Args:
        path: The file or directory.
        lazy: Whether a large stack may stay on disk.
        normalize: Whether to scale integers of up to 16 bits to [0, 1].

    Returns:
        (images, height, width) if every image is gray, and otherwise (images, height, width, channels).
    """
    pages = []
    for file in list_image_files(path) if path.is_dir() else [path]:
        with wrap_file_errors(file):
            pages += [(file, number, decode) for number, decode in enumerate(_list_pages(file), 1)]
    if not pages:
        raise ContentError("found no images")

    def load_image(index: int) -> Array:
        file, number, decode = pages[index]
        with wrap_file_errors(file):
            image = decode(normalize)
        if index and image.shape[:2] != first_image.shape[:2]:
            raise ContentError(
                f"the images differ in size: {pages[0][0].name} is {first_image.shape[:2]}, "
                f"but {file.name} (page {number}) is {image.shape[:2]}"
            )
        return image

    first_image = load_image(0)
    shape = (len(pages), *first_image.shape)
    if lazy and len(pages) * first_image.nbytes > MIN_STREAMED_STACK_BYTES:
        check_declared_size(shape, first_image.dtype, lazy)
        return stack_lazily(
            path, len(pages), lambda index: load_image(index).squeeze(2) if shape[3] == 1 else load_image(index)
        )
    check_declared_size(shape, first_image.dtype)
    stack = np.stack(np.broadcast_arrays(first_image, *map(load_image, range(1, len(pages)))))
    is_gray = stack.shape[3] == 1 or (stack.shape[3] == 3 and (stack == stack[..., :1]).all())
    return np.ascontiguousarray(stack[..., 0]) if is_gray else stack


def write_image(path: Path, image: Array, value_range: tuple[float, float] = (0.0, 1.0)) -> None:
    """Write a real (height, width) or (height, width, 3) image as TIFF or PNG.

    TIFF keeps the values. PNG maps `value_range` to black and white, clips outside it, and records the range;
    it has 16 bits for gray and 8 for color.
    """
    if path.suffix.lower() in TIFF_SUFFIXES:
        import tifffile

        tifffile.imwrite(path, narrow_precision(image), photometric="rgb" if image.ndim == 3 else "minisblack")
        return
    from PIL import Image, PngImagePlugin

    (black, white), metadata = value_range, PngImagePlugin.PngInfo()
    if value_range != (0, 1):
        metadata.add_text(PNG_RANGE_KEY, f"{black!r} {white!r}")
    dtype, max_value = ("u2", 65535) if image.ndim == 2 else ("u1", 255)
    samples = np.rint(((image.astype(float) - black) / (white - black)).clip(0, 1) * max_value)
    Image.fromarray(samples.astype(dtype)).save(path, "PNG", pnginfo=metadata)


def narrow_precision(values: Array) -> Array:
    """Return `values` in single precision, which more programs open, unless they would overflow or underflow."""
    peak = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
    fits = peak == 0 or 1e-30 < peak < 1e38
    return values.astype(np.complex64 if np.iscomplexobj(values) else np.float32) if fits else values
