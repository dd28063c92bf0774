"""BART's .cfl files, each beside a .hdr file that lists its dimensions."""

from collections.abc import Iterable
from math import prod
from pathlib import Path

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.entries import check_declared_size, check_stored_size
from ampkit.io.errors import ContentError
from ampkit.io.geometry import UNDECLARED_AXES, Geometry, ImageStack, split_planes
from ampkit.io.lazy import LazyArray, open_raw_array

CFL_DTYPE = np.dtype("<c8")
COIL_DIMENSION = 3
MAPS_DIMENSION = 4
_TIME_DIMENSION = 10
_SLICE_DIMENSION = 13


def get_header_path(path: Path) -> Path:
    """Return the .hdr file that belongs to the .cfl file `path`."""
    return path.with_suffix(".HDR" if path.suffix.isupper() else ".hdr")


def read_cfl_shape(path: Path) -> Shape:
    """Return the dimensions of a .cfl file from its .hdr file, padded with ones to at least five."""
    header_path = get_header_path(path)
    if not header_path.is_file():
        raise ContentError(f"the header file {header_path.name}, which gives the dimensions, is missing")
    lengths = header_path.read_bytes().partition(b"# Dimensions")[2].partition(b"#")[0].split()
    if not lengths or not all(length.isdigit() for length in lengths):
        raise ContentError(f"expected '# Dimensions' and a line of integers in {header_path.name}")
    shape = (*map(int, lengths), *(1,) * (5 - len(lengths)))
    check_declared_size(shape, CFL_DTYPE, lazy=True)
    check_stored_size(shape, CFL_DTYPE, path.stat().st_size)
    if path.stat().st_size > prod(shape) * CFL_DTYPE.itemsize:
        raise ContentError(f"the file is larger than the dimensions {shape} in {header_path.name} declare")
    return shape


def read_cfl(path: Path, lazy: bool) -> Array | LazyArray:
    """Read the array without its dimensions of length 1."""
    shape = tuple(length for length in read_cfl_shape(path) if length != 1) or (1,)
    array = open_raw_array(path, 0, shape, CFL_DTYPE, fortran=True)
    if check_declared_size(shape, CFL_DTYPE, lazy):
        return array
    return np.fromfile(path, CFL_DTYPE).reshape(shape, order="F")


def label_dimensions(shape: Shape, voxel_axes: str) -> dict[str, int]:
    """Return the index of each of the dimensions `shape` that is longer than 1, or is a row or column, by its label."""
    labels = dict(enumerate(voxel_axes)) | {COIL_DIMENSION: "C", _TIME_DIMENSION: "T"}
    if shape[voxel_axes.index("Z")] == 1:
        labels[_SLICE_DIMENSION] = "Z"
    undeclared = iter(UNDECLARED_AXES)
    return {
        labels.get(index) or next(undeclared): index
        for index, length in enumerate(shape)
        if length > 1 or labels.get(index) in ("Y", "X")
    }


def label_voxel_axes(shape: Shape, depth_index: int) -> str:
    """Label the first three dimensions. The slices are one of length 1, or else the dimension `depth_index`."""
    index = max((index for index in range(3) if shape[index] == 1), default=depth_index)
    return "YX"[:index] + "Z" + "YX"[index:]


def read_cfl_stack(path: Path) -> ImageStack:
    """Read the planes of a file of images."""
    shape = read_cfl_shape(path)
    if sum(length > 1 for length in shape[:3]) < 2:
        raise ContentError(f"expected an image in the first three dimensions, got {shape[:3]}")
    voxel_axes = label_voxel_axes(shape, 2)
    dimensions = label_dimensions(shape, voxel_axes)
    array = read_cfl(path, lazy=True)
    geometry = Geometry("".join(dimensions), array.shape, voxel_axes=voxel_axes, format="bart", header=dimensions)
    return split_planes(array, geometry)


def order_bart_axes(geometry: Geometry) -> dict[str, int]:
    """Return the index of each axis's dimension, in increasing order."""
    if geometry.format == "bart":
        dimensions = {axis: geometry.header[axis] for axis in geometry.axes}
    else:
        dimensions = {axis: index for index, axis in enumerate(geometry.voxel_axes) if axis in geometry.axes}
        dimensions |= {"T": _TIME_DIMENSION} if "T" in geometry.axes else {}
        free_indices = (index for index in range(2, 16) if index not in dimensions.values())
        dimensions |= {axis: next(free_indices) for axis in reversed(geometry.axes) if axis not in dimensions}
    return dict(sorted(dimensions.items(), key=lambda item: item[1]))


def write_cfl(path: Path, header_path: Path, blocks: Iterable[Array], geometry: Geometry) -> None:
    """Write `blocks`, which hold the values in column-major order of `order_bart_axes(geometry)`."""
    dimensions = order_bart_axes(geometry)
    shape = np.ones(max(dimensions.values()) + 1, int)
    shape[list(dimensions.values())] = geometry.get_shape("".join(dimensions))
    header_path.write_text(f"# Dimensions\n{' '.join(map(str, shape))}\n")
    with path.open("wb") as file:
        for block in blocks:
            file.write(block.astype(CFL_DTYPE).tobytes())
