"""Reading TIFF files by their series: plain, ImageJ, OME and the other kinds that tifffile knows."""

import logging
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ampkit.backend.types import Array
from ampkit.io.bitmaps import decode_frame
from ampkit.io.entries import check_declared_size, check_stored_size
from ampkit.io.errors import ContentError
from ampkit.io.frames import (
    Frame,
    FrameList,
    check_pixel_count,
    convert_samples,
    order_pixel_axes,
    orient_frame,
)
from ampkit.io.geometry import Geometry, convert_length, label_axes, parse_length_unit
from ampkit.io.lazy import open_raw_array

_COLOR_SAMPLE_COUNTS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}
# ImageJ's calibration, which stays true of a result. Its other fields describe the layout or the display.
_IMAGEJ_FIELDS = ("unit", "yunit", "zunit", "spacing", "finterval", "fps", "tunit", "xorigin", "yorigin", "zorigin")
_OME_CHANNEL_FIELDS = re.compile("Name|Color|AcquisitionMode|(Emission|Excitation)Wavelength(Unit)?")
_REFRACTIVE_INDICES = {"Air": 1.0, "Water": 1.333, "WaterDipping": 1.333, "Glycerol": 1.47, "Oil": 1.518}


@contextmanager
def _check_tiff_log() -> Iterator[None]:
    """tifffile logs missing pixel data and pads it with zeros. Raise instead, and drop its other remarks."""

    def check_record(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        if re.search("strip|tile|segment|ByteCounts|data offset|corrupted file", record.getMessage(), re.IGNORECASE):
            raise ValueError(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    thread = threading.get_ident()
    logger.addFilter(check_record)
    try:
        yield
    finally:
        logger.removeFilter(check_record)


def _read_page(page: Any) -> Array:
    """Return the samples of a page, whose file is open only meanwhile."""
    tags = page.keyframe
    file = page.parent.filehandle
    check_pixel_count(tags.imagelength, tags.imagewidth)
    check_declared_size(tags.shape, np.dtype(float))
    if tags.compression == tifffile.COMPRESSION.NONE and tags.bitspersample == 8 * tags.dtype.itemsize:
        check_stored_size(tags.shape, tags.dtype, file.size)
    with file.lock, _check_tiff_log():
        file.open()
        try:
            return np.asarray(page.asarray(maxworkers=1))
        finally:
            file.close()


def _arrange_samples(samples: Array, tags: Any) -> Array:
    """Return the samples of a page as (height, width, samples)."""
    if tags.imagedepth > 1:
        raise ContentError(f"expected two-dimensional TIFF pages, got a page of depth {tags.imagedepth}")
    planes = samples.reshape(tags.shaped)[:, 0]
    return np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)


def _get_photometric(tags: Any) -> str:
    name = str(getattr(tags.photometric, "name", tags.photometric))
    is_decoded_to_rgb = name == "YCBCR" and tags.compression == tifffile.COMPRESSION.JPEG
    return "RGB" if is_decoded_to_rgb else name


def _is_opacity(alpha: Array, series: Any) -> bool:
    """Return whether a sample that is tagged as alpha is opacity.

    Scientific writers tag any fourth plane so. Their data must then agree: most visible pixels are fully opaque.
    """
    tags = series.keyframe
    if series.kind in ("generic", "uniform") and tags.dtype == np.uint8 and tags.shaped[0] == 1:
        return True
    return bool(np.count_nonzero(alpha == 1) > np.count_nonzero(alpha) / 2 and alpha.max() == 1)


def _convert_page(samples: Array, tags: Any) -> tuple[Frame, int]:
    """Return the color and the extra samples of a page as one frame, and the number of color samples in it."""
    samples = _arrange_samples(samples, tags)
    photometric = _get_photometric(tags)
    is_unsigned = samples.dtype.kind == "u" and isinstance(tags.bitspersample, int)
    max_value = 2**tags.bitspersample - 1 if is_unsigned else None
    values, full_scale, _ = convert_samples(samples, max_value)
    color, extra = np.split(values, [_COLOR_SAMPLE_COUNTS[photometric]], 2)
    white = max_value or 1
    if photometric == "PALETTE" and tags.parent.is_imagej:  # ImageJ's palette only displays the counts.
        pass
    elif photometric == "PALETTE":
        palette = tags.colormap  # Writers fill its 16 bits with the 8-bit value times 257, 256 or 1.
        step = 1 if palette.max() < 256 else 257 if (palette % 256).any() else 256
        color = palette.T[samples[..., 0].astype(int)] / np.float32(step)
        full_scale = 255
    elif photometric == "MINISWHITE":
        color = white - color
    elif photometric == "SEPARATED":
        color = (white - color[..., :3]) * (1 - color[..., 3:] / white)
    return Frame(np.dstack([color, extra]), full_scale), color.shape[2]


def _list_decoders(path: Path, series: Any) -> list[Callable[[], Frame]]:
    tags = series.keyframe
    page_count = series.size // tags.size
    pages = list(series)
    if None in pages:
        raise ContentError(
            f"the file is truncated: {pages.count(None)} of the {page_count} declared planes are missing"
        )
    photometric = _get_photometric(tags)
    tags.colormap  # noqa: B018  # Loads it while the file is open.
    if photometric not in _COLOR_SAMPLE_COUNTS or (photometric == "SEPARATED" and tags.iccprofile):
        return [partial(_decode_with_pillow, path, page.index) for page in pages]
    readers: list[Callable[[], Array]] = [partial(_read_page, page) for page in pages]
    if len(pages) < page_count:  # ImageJ writes one page for a large stack, with the other images after its data.
        shape = (page_count, tags.size)
        dtype = series.dtype.newbyteorder(tags.parent.byteorder)
        check_stored_size(shape, dtype, path.stat().st_size - series.dataoffset)
        stack = open_raw_array(path, series.dataoffset, shape, dtype)
        readers = [partial(stack.__getitem__, index) for index in range(page_count)]
    alpha_kind = tags.extrasamples[0] if tags.extrasamples else tifffile.EXTRASAMPLE.UNSPECIFIED
    orientation = tags.tags.valueof("Orientation", 1)

    @cache
    def has_opacity() -> bool:  # The first page decides for all.
        frame, index = _convert_page(readers[0](), tags)
        return _is_opacity(frame.values[..., index] / (frame.full_scale or 1), series)

    def decode_page(read_samples: Callable[[], Array]) -> Frame:
        frame, index = _convert_page(read_samples(), tags)
        if alpha_kind != tifffile.EXTRASAMPLE.UNSPECIFIED and has_opacity():
            opacity = frame.values[..., [index]] / np.float32(frame.full_scale or 1)
            values = np.delete(frame.values, index, 2)
            if alpha_kind == tifffile.EXTRASAMPLE.ASSOCALPHA:
                values[..., :index] /= np.where(opacity > 0, opacity, 1)
            frame = Frame(values, frame.full_scale, opacity)
        return orient_frame(frame, orientation)

    return [partial(decode_page, read_samples) for read_samples in readers]


def _decode_with_pillow(path: Path, index: int) -> Frame:
    from PIL import Image

    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        image.seek(index)
        return decode_frame(path, image)


def parse_imagej_unit(metadata: dict[str, Any], field: str) -> str | None:
    """ImageJ escapes the micro sign. Its "yunit" and "zunit" default to its "unit"."""
    return parse_length_unit(str(metadata.get(field, metadata.get("unit", ""))).replace("\\u00B5", "u"))


def _read_spacing(tiff: Any, series: Any, orientation: int) -> tuple[dict[str, float], str | None]:
    """Return the steps along the upright axes, and their unit of length."""
    steps = {axis: abs(float(step)) for axis, step in series.coord_scales.items() if axis in "XYZT" and step}
    units = {axis: parse_length_unit(name) for axis, name in series.coord_units.items()}
    if series.kind in ("imagej", "shaped", "generic", "uniform"):  # tifffile rounds the resolution.
        steps |= {axis: 1 / density for axis, density in zip("XY", series.keyframe.resolution, strict=True) if density}
    if series.kind == "imagej":
        metadata = tiff.imagej_metadata
        units = {axis: parse_imagej_unit(metadata, f"{name}unit") for axis, name in [("X", ""), ("Y", "y"), ("Z", "z")]}
        steps.pop("Z", None)
        steps |= {"Z": abs(float(metadata["spacing"]))} if metadata.get("spacing") else {}
    unit = "um" if units.get("X") and series.kind == "imagej" and units["X"] != "inch" else units.get("X")
    if unit is None and steps.get("X", 1) == steps.get("Y", 1) == 1:  # The default of an uncalibrated file.
        steps = {axis: step for axis, step in steps.items() if axis in "ZT"}
    for axis in steps.keys() - {"T"}:
        if unit and (axis_unit := units.get(axis)):
            steps[axis] = convert_length(steps[axis], axis_unit, unit)
    upright_axes = dict(zip("YX", order_pixel_axes(orientation), strict=True))
    return {upright_axes.get(axis, axis): step for axis, step in steps.items()}, unit


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _read_ome_header(tiff: Any, index: int) -> dict[str, Any]:
    """Return the calibration of an OME image as tifffile's writer takes it, and its optics for `compute_psf`."""
    ome = tifffile.xml2dict(tiff.ome_metadata)["OME"]
    image = _as_list(ome["Image"])[index]
    pixels = image["Pixels"]
    settings = image.get("ObjectiveSettings") or {}
    channels = _as_list(pixels.get("Channel"))
    objectives = [
        item for instrument in _as_list(ome.get("Instrument")) for item in _as_list(instrument.get("Objective"))
    ]
    objective: dict[str, Any] = next(
        (item for item in objectives if item.get("ID") == settings.get("ID", item.get("ID"))), {}
    )
    metadata = {name: value for name, value in pixels.items() if name.startswith(("PhysicalSize", "TimeIncrement"))}
    metadata["Channel"] = [
        {name: channel[name] for name in filter(_OME_CHANNEL_FIELDS.fullmatch, channel)} for channel in channels
    ]

    def read_wavelength(channel: dict[str, Any], name: str) -> float | None:
        unit = parse_length_unit(channel.get(f"{name}Unit", "nm"))
        return convert_length(channel[name], unit, "um") if name in channel and unit else None

    optics = [
        {
            "numerical_aperture": objective.get("LensNA"),
            "refractive_index": settings.get(
                "RefractiveIndex", _REFRACTIVE_INDICES.get(objective.get("Immersion", ""))
            ),
            "wavelength": read_wavelength(channel, "EmissionWavelength"),
            "excitation_wavelength": read_wavelength(channel, "ExcitationWavelength"),
            "modality": "confocal" if "Confocal" in channel.get("AcquisitionMode", "") else None,
        }
        for channel in channels or [{}]
    ]
    return {"metadata": metadata, "optics": optics}


def _read_geometry(tiff: Any, series: Any) -> Geometry:
    tags = series.keyframe
    axis_count = min(series.axes.index(axis) for axis in "YS" if axis in series.axes) if "Y" in series.axes else 0
    labels = series.axes[:axis_count]
    shape = series.shape[:axis_count]
    if prod(shape) != series.size // tags.size:  # The declared axes do not follow the pages.
        labels = "Q"
        shape = (series.size // tags.size,)
    orientation = int(tags.tags.valueof("Orientation", 1))
    spacing, unit = _read_spacing(tiff, series, orientation)
    header = {"kind": series.kind, "orientation": orientation, "is_planar": tags.shaped[0] > 1}
    header["has_color"] = _get_photometric(tags) not in ("MINISBLACK", "MINISWHITE")
    if series.kind == "imagej":
        header["metadata"] = {name: value for name, value in tiff.imagej_metadata.items() if name in _IMAGEJ_FIELDS}
    elif series.kind == "ome":
        header |= _read_ome_header(tiff, tiff.series.index(series))
    elif series.kind == "shaped":
        header["metadata"] = tiff.shaped_metadata[tiff.series.index(series)]
    return Geometry(label_axes(labels), tuple(shape), spacing, unit, format="tiff", header=header)


def list_tiff_series(path: Path) -> dict[str, FrameList]:
    """List the series of a file by name. Series of one shape, such as appended pages, form one stack."""
    with _check_tiff_log(), tifffile.TiffFile(path) as tiff:
        tiff.filehandle.set_lock(True)
        page_count = len(tiff.pages)
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        if any(tiff.filehandle.read(tiff.tiff.offsetsize)):  # tifffile only logs a broken chain of pages.
            raise ContentError(f"the file is truncated or damaged after {page_count} pages")
        all_series: list[Any] = [
            series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)
        ]
        all_series = all_series or list(tiff.series)
        stacks = [FrameList(_list_decoders(path, series), _read_geometry(tiff, series)) for series in all_series]
    first = stacks[0].geometry
    if len(stacks) == 1:
        return {"image": stacks[0]}
    decoders = [decoder for stack in stacks for decoder in stack.decoders]
    if not any(set(stack.geometry.axes) & set("ZTC") for stack in stacks):
        if len({series.keyframe.shape[:2] for series in all_series}) == 1:
            if first.header["kind"] == "generic":  # tifffile groups pages by their encoding.
                order = np.argsort([page.index for series in all_series for page in series])
                decoders = [decoders[index] for index in order]
            return {"image": FrameList(decoders, replace(first, axes="Q", shape=(len(decoders),)))}
    elif len({(series.shape, series.axes) for series in all_series}) == 1:
        geometry = replace(first, axes=label_axes("Q" + first.axes), shape=(len(stacks), *first.shape))
        return {"image": FrameList(decoders, geometry)}
    return {f"series{index}": stack for index, stack in enumerate(stacks)}
