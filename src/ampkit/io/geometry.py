"""What a file says about its array besides the values: the axes, their spacing and the position in space."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.lazy import LazyArray, stack_lazily

PLANE_AXES = "YXS"
# Labels for axes whose meaning the file does not state, as each axis needs a label of its own.
UNDECLARED_AXES = "QRUVWabcdefghijklmnop"
_MICROMETERS_PER_UNIT = {"nm": 1e-3, "um": 1.0, "mm": 1e3, "cm": 1e4, "inch": 25400.0, "m": 1e6}
_UNIT_SYMBOLS = {"nano": "nm", "micro": "um", "milli": "mm", "centi": "cm", "met": "m", "inch": "inch"}


@dataclass(frozen=True)
class Geometry:
    """The layout of an array of images. A reader returns it, and a writer puts it back.

    Attributes:
        axes: One label for each axis: Y for rows, X for columns, S for color, Z for slices, T for time, C for
            channels, and one of `UNDECLARED_AXES` for any other.
        shape: The length of each axis.
        spacing: The step along X, Y and Z in `unit`, and along T in seconds, for the axes that have one.
        unit: The unit of length, as `parse_length_unit` returns it.
        voxel_axes: The spatial axes in the order of the first three dimensions of NIfTI and BART.
        affine: The (4, 4) map from indices along `voxel_axes` to RAS coordinates in `unit`.
        full_scale: The value of white, if the samples are integers of up to 16 bits.
        format: The name of the source's format.
        header: Fields of the source that only a writer of the same format uses.
    """

    axes: str
    shape: Shape
    spacing: Mapping[str, float] = field(default_factory=dict)
    unit: str | None = None
    voxel_axes: str = "YXZ"
    affine: Array | None = None
    full_scale: int | None = None
    format: str | None = None
    header: Mapping[str, Any] = field(default_factory=dict)

    @property
    def stack_axes(self) -> str:
        """The axes along which the planes are stacked."""
        return "".join(axis for axis in self.axes if axis not in PLANE_AXES)

    @property
    def plane_axes(self) -> str:
        return "YXS" if "S" in self.axes else "YX"

    def get_shape(self, axes: str) -> Shape:
        """Return the lengths of `axes`. An absent axis has length 1."""
        lengths = dict(zip(self.axes, self.shape, strict=True))
        return tuple(lengths.get(axis, 1) for axis in axes)

    def get_spacing(self, axes: str) -> tuple[float, ...] | None:
        """Return the steps along `axes`, or None unless the file gives all of them."""
        return tuple(self.spacing[axis] for axis in axes) if set(axes) <= self.spacing.keys() else None

    def resize(self, lengths: Mapping[str, int]) -> Geometry:
        """Return the geometry with other `lengths`, after cropping or padding about the index `length // 2`."""
        shape = tuple(lengths.get(axis, length) for axis, length in zip(self.axes, self.shape, strict=True))
        resized = replace(self, shape=shape)
        if self.affine is None:
            return resized
        shift = np.eye(4)
        shift[:3, 3] = np.array(self.get_shape(self.voxel_axes)) // 2
        shift[:3, 3] -= np.array(resized.get_shape(self.voxel_axes)) // 2
        return replace(resized, affine=self.affine @ shift)

    def select_middle_plane(self) -> Geometry:
        """Return the geometry of the plane at the middle of every stack axis."""
        plane = self.resize(dict.fromkeys(self.stack_axes, 1))
        axes = "".join(axis for axis in self.axes if axis in PLANE_AXES)
        return replace(plane, axes=axes, shape=self.get_shape(axes), format=None, header={})

    def upsample(self, axes: str, factor: int) -> Geometry:
        """Return the geometry of a grid that is `factor` times finer along `axes`, with the same first voxel."""
        factors = dict.fromkeys(axes, factor)
        scales = [1 / factors.get(axis, 1) for axis in self.voxel_axes]
        return replace(
            self,
            shape=tuple(length * factors.get(axis, 1) for axis, length in zip(self.axes, self.shape, strict=True)),
            spacing={axis: step / factors.get(axis, 1) for axis, step in self.spacing.items()},
            affine=None if self.affine is None else self.affine * [*scales, 1],
        )


class ImageStack(NamedTuple):
    """The planes of a file, as (count, height, width) or with color last, in row-major order of its `stack_axes`."""

    planes: Array | LazyArray
    geometry: Geometry

    def to_array(self, axes: str | None = None) -> Array:
        """Read all planes, with the axes in the order `axes`, by default the file's own."""
        order = self.geometry.stack_axes + self.geometry.plane_axes
        array = np.reshape(self.planes[:], self.geometry.get_shape(order))
        return array.transpose([order.index(axis) for axis in axes or self.geometry.axes])


def split_planes(array: Array | LazyArray, geometry: Geometry) -> ImageStack:
    """Return the planes of `array`, whose axes `geometry` labels."""
    order = geometry.stack_axes + geometry.plane_axes
    array = array.transpose(tuple(geometry.axes.index(axis) for axis in order))
    return ImageStack(merge_leading_axes(array, len(geometry.stack_axes)), geometry)


def merge_leading_axes(array: Array | LazyArray, axis_count: int) -> Array | LazyArray:
    """Return `array` with its first `axis_count` axes, which may be none, merged into one."""
    row_shape = array.shape[axis_count:]
    if axis_count == 1:
        return array
    if not axis_count or not isinstance(array, LazyArray):
        return np.reshape(array, (-1, *row_shape))
    block_length = prod(array.shape[1:axis_count])
    read_block = lru_cache(1)(lambda index: array[index].reshape(-1, *row_shape))
    return stack_lazily(
        array.path, len(array) * block_length, lambda index: read_block(index // block_length)[index % block_length]
    )


def label_axes(labels: str) -> str:
    """Keep the first Z, T and C of a stack's axis `labels`, and give every other axis an undeclared label."""
    undeclared = iter(UNDECLARED_AXES)
    return "".join(
        label if label in "ZTC" and labels.index(label) == index else next(undeclared)
        for index, label in enumerate(labels)
    )


def parse_length_unit(text: str | None) -> str | None:
    """Return "nm", "um", "mm", "cm", "inch" or "m" for a spelling of that unit, and None for any other text."""
    spelling = (text or "").strip().casefold().replace("μ", "u")
    if spelling in _MICROMETERS_PER_UNIT:
        return spelling
    return next((symbol for prefix, symbol in _UNIT_SYMBOLS.items() if spelling.startswith(prefix)), None)


def convert_length(length: float, unit: str, new_unit: str) -> float:
    """Convert `length` between two of the units that `parse_length_unit` returns."""
    return length * _MICROMETERS_PER_UNIT[unit] / _MICROMETERS_PER_UNIT[new_unit]


def convert_spacing(geometry: Geometry, unit: str) -> Geometry:
    """Return `geometry` with its lengths in `unit`, if it states a unit."""
    if geometry.unit is None:
        return geometry
    factor = convert_length(1.0, geometry.unit, unit)
    return replace(
        geometry,
        spacing={axis: step if axis == "T" else step * factor for axis, step in geometry.spacing.items()},
        affine=None if geometry.affine is None else geometry.affine * [[factor], [factor], [factor], [1]],
        unit=unit,
    )


def match_planes(name: str, companion: Geometry, geometry: Geometry) -> Array:
    """Return the index of the plane of `companion`, such as a mask, for each plane of `geometry`.

    Declared axes match by their labels. Otherwise the companion has one plane, one for each plane, or one for each
    index along the only axis of that length.

    Raises:
        ValueError: If none of these applies.
    """
    axes = geometry.stack_axes
    shape = geometry.get_shape(geometry.stack_axes)
    own_axes = "".join(axis for axis in companion.stack_axes if companion.get_shape(axis) != (1,))
    own_shape = companion.get_shape(own_axes)
    if not (set(own_axes) <= set("ZTC") and geometry.get_shape(own_axes) == own_shape):
        if prod(own_shape) == prod(shape):
            return np.arange(prod(shape))
        if shape.count(prod(own_shape)) != 1:
            raise ValueError(f"expected one {name}, or one for each of {prod(shape)} slices, got {prod(own_shape)}")
        own_axes = axes[shape.index(prod(own_shape))]
        own_shape = (prod(own_shape),)
    positions = dict(zip(axes, np.indices(shape).reshape(len(shape), prod(shape)), strict=True))
    indices = np.zeros(prod(shape), int)
    for axis, length in zip(own_axes, own_shape, strict=True):
        indices = indices * length + positions[axis]
    return indices
