"""Estimates as TIFF and PNG files: one stack, or one numbered file for each plane."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.atomic import atomic_write
from ampkit.io.bitmaps import write_png
from ampkit.io.chunked import LabeledArray
from ampkit.io.geometry import Geometry

OUTPUT_IMAGE_SUFFIXES = (".png", ".apng", ".tif", ".tiff")
MAX_IMAGE_COUNT = 100_000
_PHASE_PART = "-phase"
# An estimate overshoots its image's range. An overshoot below both limits is estimation error, which PNG output clips
# and counts. Lower limits would rescale, and so discolor, more photographs.
_MAX_OVERSHOOT_STDS = 6.0
_MAX_RELATIVE_OVERSHOOT = 0.25


def _is_png(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".apng")


def _is_one_file(path: Path, geometry: Geometry) -> bool:
    """Return whether the stack stays whole: as an animation if it was one, and as TIFF if it has declared axes."""
    if _is_png(path):
        return geometry.format in ("png", "webp")
    return geometry.format == "tiff" or bool(set(geometry.axes) & set("ZTC"))


def _list_parts(path: Path, geometry: Geometry, is_complex: bool) -> list[list[str]]:
    """Return the endings that the files add to the stem of `path`: for the values, and for any phases."""
    count = 1 if _is_one_file(path, geometry) else prod(geometry.get_shape(geometry.stack_axes))
    numbers = [f"-{index:0{len(str(count - 1))}}" for index in range(count)] if count > 1 else [""]
    return [numbers, [number + _PHASE_PART for number in numbers]] if is_complex else [numbers]


def list_image_paths(path: Path, geometry: Geometry, is_complex: bool) -> list[Path]:
    """Return the files that stand for the output `path`, or raise `ValueError` if it cannot hold such images."""
    count = prod(geometry.get_shape(geometry.stack_axes))
    if not set("YX") <= set(geometry.axes) or geometry.get_shape("S") not in ((1,), (3,)):
        shape = geometry.get_shape(geometry.plane_axes)
        raise ValueError(f"cannot write {path}: expected gray or RGB images, got shape {shape}")
    if count > MAX_IMAGE_COUNT:
        raise ValueError(f"cannot write {path}: {count:,} signals exceed the limit of {MAX_IMAGE_COUNT:,} images")
    parts = zip(*_list_parts(path, geometry, is_complex), strict=True)
    return [path.with_stem(path.stem + part) for pair in parts for part in pair]


def select_single_precision(chunks: Iterable[Array], dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return single precision, which more programs open, unless the values would overflow or underflow in it."""
    single = np.dtype(np.complex64 if dtype.kind == "c" else np.float32)
    if dtype == single:
        return single
    peak = max(float(np.abs(chunk).max(initial=0, where=np.isfinite(chunk))) for chunk in chunks)
    return single if peak == 0 or 1e-30 < peak < 1e38 else np.promote_types(single, np.float64)


def _select_png_range(
    mean: LabeledArray, variance: LabeledArray, geometry: Geometry
) -> tuple[tuple[float, float], int]:
    """Return the values that map to black and white, and the number of values outside them.

    The range is the source's full scale if the images nearly lie in it. Without one it is [0, 1], if they lie in that
    to within their error bars and use at least half of the PNG's bits.
    """
    white = float(geometry.full_scale or 1)
    level_count = geometry.full_scale or 1 << (8 if "S" in geometry.axes else 16)
    low = np.inf
    high = -np.inf
    clipped_count = 0
    is_in_range = True
    for images, variances in zip(mean.values.iterate_chunks(), variance.values.iterate_chunks(), strict=True):
        if not np.isfinite(images).all():
            raise ValueError("PNG cannot store an estimate that has NaN or infinite values: write .tif or .npz")
        low = min(low, float(images.min()))
        high = max(high, float(images.max()))
        overshoot = np.abs(images - images.clip(0, white)) - 0.5 * white / level_count
        clipped_count += int(np.count_nonzero(overshoot > 0))
        is_in_range &= not np.any(overshoot > _MAX_RELATIVE_OVERSHOOT * white)
        # A full scale states the range. Without one, only estimation error may leave it.
        stds = np.sqrt(np.nan_to_num(variances))
        is_in_range &= bool(geometry.full_scale) or not np.any(overshoot > _MAX_OVERSHOOT_STDS * stds)
    if low == high:
        low = min(low, 0.0)
        high = max(high, 0.0)
    if low == high or (is_in_range and (geometry.full_scale or high - low >= level_count**-0.5)):
        return (0.0, white), clipped_count
    return (low, high), 0


def _format_software(part: str) -> str:
    """Return the "Software" field, by which a later run recognizes the file as a part of the same output."""
    return f"ampkit, part {part}" if part else "ampkit"


def _write_parts(
    path: Path, parts: Sequence[str], values: LabeledArray, geometry: Geometry, value_range: tuple[float, float] | None
) -> None:
    from ampkit.io.tiff_writing import order_tiff_axes, write_tiff

    def iterate_pages(axes: str) -> Iterator[Array]:
        page_shape = geometry.get_shape(axes[axes.index("Y") :])
        for chunk in values.transpose(axes, path.parent).iterate_chunks():
            yield from chunk.reshape(-1, *page_shape)

    files: Iterable[Iterable[Array]]
    if _is_one_file(path, geometry) and not _is_png(path):
        files = [iterate_pages(order_tiff_axes(geometry))]
        file_geometry = geometry
    else:
        pages = iterate_pages(geometry.stack_axes + geometry.plane_axes)
        files = [pages] if len(parts) == 1 else ([page] for page in pages)
        file_geometry = replace(geometry, axes=geometry.plane_axes, shape=geometry.get_shape(geometry.plane_axes))
    dtype = select_single_precision(values.values.iterate_chunks(), values.values.dtype)
    for part, file_pages in zip(parts, files, strict=True):
        with atomic_write(path.with_stem(path.stem + part)) as temporary:
            if _is_png(path):
                write_png(temporary, list(file_pages), file_geometry, value_range, _format_software(part))
            else:
                write_tiff(temporary, file_pages, file_geometry, dtype, _format_software(part))


def _read_software(path: Path) -> str | None:
    import tifffile
    from PIL import Image

    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # An unreadable file is not ours.
        if _is_png(path):
            with Image.open(path) as image:
                return str(image.info.get("Software"))
        with tifffile.TiffFile(path) as tiff:
            return str(tiff.pages.first.software)
    return None


def _remove_stale_parts(path: Path, kept_paths: Iterable[Path]) -> None:
    """Delete the files that an earlier run wrote for the same output, and that this one has not replaced."""
    pattern = re.compile(rf"{re.escape(path.stem)}((?:-\d+)?(?:{_PHASE_PART})?){re.escape(path.suffix)}")
    kept = {kept_path.resolve() for kept_path in kept_paths}
    for file in path.parent.iterdir():
        match = pattern.fullmatch(file.name)
        if match and file.resolve() not in kept and _read_software(file) == _format_software(match[1]):
            file.unlink()


def write_images(
    path: Path, mean: LabeledArray, variance: LabeledArray, geometry: Geometry, inputs: Iterable[Path]
) -> dict[str, object]:
    """Write the means, and return the report that `write_estimates` documents. No file of `inputs` is deleted."""
    is_complex = mean.values.dtype.kind == "c"
    paths = list_image_paths(path, geometry, is_complex)
    parts = _list_parts(path, geometry, is_complex)
    if geometry.format != ("png" if _is_png(path) else "tiff"):
        geometry = replace(geometry, header={})
    values = mean.map_values(np.abs) if is_complex else mean
    report: dict[str, object] = {"files": paths}
    value_range = None
    if _is_png(path):
        value_range, clipped_count = _select_png_range(values, variance, geometry)
        report |= {"value_range": value_range, "png_clipped_values": clipped_count}
    is_in_counts = value_range == (0, geometry.full_scale)
    _write_parts(path, parts[0], values, geometry, None if is_in_counts else value_range)
    if is_complex:
        _write_parts(path, parts[1], mean.map_values(np.angle), geometry, (-np.pi, np.pi))
    _remove_stale_parts(path, [*paths, *inputs])
    return report
