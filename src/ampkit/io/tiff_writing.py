"""Writing TIFF files with their axes and spacing: plain, ImageJ or OME."""

import re
import warnings
from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ampkit.backend.types import Array, Shape
from ampkit.io.frames import (
    EXIF_ORIENTATION_TAG,
    order_pixel_axes,
    restore_plane,
)
from ampkit.io.geometry import Geometry, convert_spacing, parse_length_unit
from ampkit.io.tiff import parse_imagej_unit

_MAX_CLASSIC_BYTES = (1 << 32) - (1 << 25)


def order_tiff_axes(geometry: Geometry) -> str:
    """Return the axes in the order in which `write_tiff` takes the values: the source's own, or ImageJ's."""
    if geometry.format == "tiff" or not set(geometry.stack_axes) <= set("TZC"):
        sample_axis = geometry.header.get("sample_axis", geometry.plane_axes[2:])
        return "".join(axis for axis in geometry.stack_axes if axis != sample_axis) + "YX" + sample_axis
    return "".join(axis for axis in "TZCYXS" if axis in geometry.axes)


def _get_stored_steps(geometry: Geometry, unit: str | None) -> dict[str, float]:
    """Return the steps along the stored axes, in `unit` if there is one."""
    stored_axes = dict(zip("YX", order_pixel_axes(geometry.header.get("orientation", 1)), strict=True))
    spacing = convert_spacing(geometry, unit).spacing if unit else geometry.spacing
    return {stored_axes.get(axis, axis): float(f"{step:.12g}") for axis, step in spacing.items()}


def _describe_imagej(geometry: Geometry, axes: str, source: dict[str, Any]) -> dict[str, Any]:
    def get_step(axis: str, unit_field: str) -> float | None:
        return _get_stored_steps(geometry, parse_imagej_unit(source, unit_field) or "um").get(axis)

    fields = {"unit": geometry.unit and "um", "finterval": geometry.spacing.get("T")}
    metadata = {name: value for name, value in fields.items() if value} | source | {"axes": axes}
    if geometry.unit and not parse_imagej_unit(source, "unit"):
        metadata["unit"] = "um"
    if depth := get_step("Z", "zunit"):
        metadata["spacing"] = depth
    resolution = (1 / (get_step("X", "unit") or 1), 1 / (get_step("Y", "yunit") or 1))
    return {"imagej": True, "resolution": resolution, "metadata": metadata}


def _describe_ome(geometry: Geometry, axes: str, source: dict[str, Any]) -> dict[str, Any]:
    metadata = ({"TimeIncrement": geometry.spacing["T"]} if "T" in geometry.spacing else {}) | source | {"axes": axes}
    for axis in "XYZ":
        unit = parse_length_unit(source.get(f"PhysicalSize{axis}Unit", "um"))
        if unit and (step := _get_stored_steps(geometry, unit).get(axis)):
            metadata[f"PhysicalSize{axis}"] = step
    return _describe_resolution(geometry) | {"ome": True, "metadata": metadata}


def _describe_resolution(geometry: Geometry) -> dict[str, Any]:
    unit = geometry.unit if geometry.unit in (None, "inch") else "cm"
    steps = _get_stored_steps(geometry, unit)
    resolution = (1 / steps.get("X", 1), 1 / steps.get("Y", 1))
    return {"resolution": resolution, "resolutionunit": {None: "NONE", "inch": "INCH", "cm": "CENTIMETER"}[unit]}


def _describe_tiff(geometry: Geometry, axes: str, shape: Shape, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` that declare `axes`, which are in stored order, and the spacing."""
    source_kind = geometry.header.get("kind")
    source = dict(geometry.header.get("metadata", {}))
    has_hyperstack_axes = bool(set(axes) & set("TZC"))
    is_calibrated = source_kind is None and geometry.unit not in (None, "inch")
    is_plain = source_kind == "shaped" and "Z" not in geometry.spacing
    if set(axes) <= set("TZCYXS") and not is_plain:
        # ImageJ has one order of axes, and neither floating-point color nor double precision.
        fits_imagej = re.fullmatch("T?Z?C?YX", axes) and dtype == np.float32
        if source_kind != "ome" and fits_imagej and (source_kind == "imagej" or has_hyperstack_axes or is_calibrated):
            return _describe_imagej(geometry, axes, source if source_kind == "imagej" else {})
        if source_kind == "ome" or has_hyperstack_axes:
            return _describe_ome(geometry, axes, source if source_kind == "ome" else {})
    metadata: dict[str, Any] = source if source_kind == "shaped" else {"axes": re.sub("[^TZCYXS]", "Q", axes)}
    source_shape = tuple(metadata.pop("shape", shape))
    if [length for length in source_shape if length > 1] == [length for length in shape if length > 1]:
        shape = source_shape
    elif len(source_shape) != len(shape):
        metadata.pop("axes", None)
    return _describe_resolution(geometry) | {"ome": False, "shape": shape, "metadata": metadata}


def write_tiff(path: Path, pages: Iterable[Array], geometry: Geometry, dtype: np.dtype[Any], software: str) -> None:
    """Write real `pages` of `dtype`, in row-major order of `order_tiff_axes(geometry)`, as one series."""
    axes = order_tiff_axes(geometry)
    is_planar = geometry.header.get("is_planar", False)
    stack_axes = axes[: axes.index("Y")]
    page_shape = restore_plane(np.empty(geometry.get_shape(axes[len(stack_axes) :]), bool), geometry).shape
    page_axes = "YXS"[: len(page_shape)]
    layout = {"photometric": "minisblack"}
    if len(page_shape) == 3:
        layout = {"photometric": "rgb" if page_shape[2] == 3 and axes[-1] in "XS" else "minisblack"}
        layout["planarconfig"] = "separate" if is_planar else "contig"
    page_order = (2, 0, 1) if is_planar and len(page_shape) == 3 else tuple(range(len(page_shape)))
    shape = (*geometry.get_shape(stack_axes), *(page_shape[index] for index in page_order))
    options = _describe_tiff(geometry, stack_axes + "".join(page_axes[index] for index in page_order), shape, dtype)
    if (orientation := geometry.header.get("orientation", 1)) != 1:
        options["extratags"] = [(EXIF_ORIENTATION_TAG, "H", 1, orientation, False)]
    options["bigtiff"] = prod(shape) * dtype.itemsize > _MAX_CLASSIC_BYTES and "imagej" not in options
    stored_pages = (np.ascontiguousarray(restore_plane(page, geometry).transpose(page_order), dtype) for page in pages)
    with warnings.catch_warnings(action="ignore"):  # ImageJ's layout for files above 4 GB draws a warning.
        tifffile.imwrite(path, stored_pages, dtype=dtype, software=software, **{"shape": shape, **layout, **options})
