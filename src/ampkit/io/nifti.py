"""NIfTI files. Their first three dimensions are the rows, the columns and the slices."""

import gzip
from collections.abc import Iterable
from contextlib import nullcontext
from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from ampkit.backend.types import Array
from ampkit.io.entries import check_declared_size, check_stored_size, read_declared_bytes
from ampkit.io.geometry import UNDECLARED_AXES, Geometry, ImageStack, convert_spacing, parse_length_unit
from ampkit.io.lazy import LazyArray, open_raw_array, stack_lazily

_MAX_NIFTI1_LENGTH = 32767
_SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_UNIT_NAMES = {None: "unknown", "m": "meter", "mm": "mm", "um": "micron"}


def _open_values(path: Path, image: Any, lazy: bool) -> Array | LazyArray:
    """Return the stored values with their axes reversed, which makes them row-major."""
    shape = image.shape[::-1]
    dtype = image.get_data_dtype()
    offset = image.dataobj.offset
    is_compressed = path.suffix.lower() == ".gz"
    is_streamed = check_declared_size(shape, dtype, lazy and not is_compressed)
    if not is_compressed:
        check_stored_size(shape, dtype, path.stat().st_size - offset)
        if is_streamed and len(shape) > 2:
            return open_raw_array(path, offset, (prod(shape[:-2]), *shape[-2:]), dtype)
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        file.seek(offset)
        return read_declared_bytes(file, shape, dtype)


def _apply_scale(values: Array, image: Any) -> Array:
    return np.asarray(nibabel.volumeutils.apply_read_scaling(values, image.dataobj.slope, image.dataobj.inter))


def read_nifti(path: Path) -> Array:
    """Read the array in its stored axis order, with its slope and intercept applied."""
    image = nibabel.load(path, mmap=False)
    return _apply_scale(np.asarray(_open_values(path, image, False)).T, image)


def read_nifti_stack(path: Path) -> ImageStack:
    """Read the planes of an array of two or more axes, lazily if it is large and uncompressed."""
    image: Any = nibabel.load(path, mmap=False)
    shape = tuple(map(int, image.shape))
    axes = ("YXZT" + UNDECLARED_AXES)[: len(shape)]
    length_unit, time_unit = image.header.get_xyzt_units()
    spacing = {axis: abs(float(step)) for axis, step in zip("YXZT", image.header.get_zooms(), strict=False) if step}
    if "T" in spacing:
        spacing["T"] *= _SECONDS_PER_UNIT.get(time_unit, 1.0)
    unit = parse_length_unit(length_unit)
    geometry = Geometry(axes, shape, spacing, unit, affine=image.affine, format="nifti", header={"nifti": image.header})
    values = _open_values(path, image, True)
    stored_planes = values if isinstance(values, LazyArray) else values.reshape(-1, *shape[1::-1])
    indices = np.arange(len(stored_planes)).reshape(shape[:1:-1]).T.ravel()
    planes = stack_lazily(path, len(indices), lambda index: _apply_scale(stored_planes[indices[index]].T, image))
    return ImageStack(planes, geometry)


def order_nifti_axes(geometry: Geometry) -> str:
    """Return the axis of each NIfTI dimension. Time is the fourth, so a series without slices gets a Z of length 1."""
    if geometry.format == "nifti":
        return geometry.axes
    other_axes = "".join(axis for axis in reversed(geometry.axes) if axis not in "XYZT")
    has_slices = "Z" in geometry.axes or "T" in geometry.axes or geometry.affine is not None
    if other_axes or "T" in geometry.axes or "Z" in geometry.axes:
        return (geometry.voxel_axes if has_slices else "YX") + "T" * ("T" in geometry.axes) + other_axes
    return geometry.voxel_axes[: max(geometry.voxel_axes.index(axis) for axis in geometry.axes) + 1]


def _build_header(geometry: Geometry) -> Any:
    axes = order_nifti_axes(geometry)
    shape = geometry.get_shape(axes)
    header: Any
    if geometry.format == "nifti" and geometry.affine is not None:
        header = geometry.header["nifti"].copy()
        # Whatever changed the grid changes both of the source's coordinate systems alike.
        grid_change = (np.linalg.pinv(header.get_best_affine()) @ geometry.affine).round(9)
        if not np.array_equal(geometry.affine, header.get_best_affine()):
            header.set_sform(header.get_sform() @ grid_change, int(header["sform_code"]))
            header.set_qform(header.get_qform() @ grid_change, int(header["qform_code"]))
        header.set_data_shape(shape)
        header["pixdim"][4:] = geometry.header["nifti"]["pixdim"][4:]
        header["cal_min"] = header["cal_max"] = header["vox_offset"] = 0
        header.set_slope_inter(1, 0)
        return header
    geometry = convert_spacing(geometry, geometry.unit if geometry.unit in ("um", "m") else "mm")
    header_class: Any = nibabel.Nifti1Header if max(shape) <= _MAX_NIFTI1_LENGTH else nibabel.Nifti2Header
    header = header_class()
    header.set_data_shape(shape)
    header.set_xyzt_units(_UNIT_NAMES[geometry.unit], "sec" if "T" in geometry.spacing else "unknown")
    if geometry.affine is not None or geometry.spacing.keys() - {"T"}:
        steps = [geometry.spacing.get(axis, 1.0) for axis in geometry.voxel_axes]
        affine, code = (np.diag([*steps, 1]), "aligned") if geometry.affine is None else (geometry.affine, "scanner")
        header.set_sform(affine, code)
        header.set_qform(affine, code)
    header["pixdim"][4] = geometry.spacing.get("T", 1.0)
    return header


def write_nifti(path: Path, blocks: Iterable[Array], geometry: Geometry, dtype: np.dtype[Any], compress: bool) -> None:
    """Write `blocks`, which hold the values in column-major order of `order_nifti_axes(geometry)`."""
    header = _build_header(geometry)
    header.set_data_dtype(dtype)
    with path.open("wb") as raw, gzip.GzipFile("", "wb", 1, raw) if compress else nullcontext(raw) as file:
        header.write_to(file)
        for block in blocks:
            file.write(block.astype(header.get_data_dtype()).tobytes())
