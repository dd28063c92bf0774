"""The inputs of the camera commands: stacks of images with their geometry, from any file."""

from dataclasses import replace

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import PathName
from ampkit.io import bart, records
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.geometry import UNDECLARED_AXES, Geometry, ImageStack, split_planes
from ampkit.io.images import Conversion, convert_to_counts
from ampkit.io.orientation import load_dense_array
from ampkit.io.reading import NIFTI_SUFFIXES, check_file, get_suffix, is_image_source, read_image_stack, split_source

_MAX_CHANNEL_COUNT = 4  # An array's last axis of up to this length is undeclared color, not the image's width.


def read_stack(
    source: PathName,
    channel_axis: int | None = None,
    convert: Conversion = convert_to_counts,
    template: Geometry | None = None,
) -> ImageStack:
    """Read images in the file's own counts, lazily if they are large.

    Args:
        source: As in `read_array`. A result file stands for its mean.
        channel_axis: The color axis of the array that `read_array` returns, which overrides the file's own axes.
        convert: Gives the values of each frame of an image file.
        template: The geometry of the images that this array accompanies. A plain array has their order of axes.

    Raises:
        ValueError: If the file is unreadable, or its array is not a stack of images.
    """
    path = split_source(source)[0]
    with wrap_file_errors(path):
        check_file(path)
        stack = None
        if is_image_source(path):
            stack = read_image_stack(source, convert)
        elif get_suffix(path) == ".cfl":
            stack = bart.read_cfl_stack(path)
        elif get_suffix(path) in NIFTI_SUFFIXES:
            from ampkit.io.nifti import read_nifti_stack

            stack = read_nifti_stack(path)
    if stack is not None and channel_axis is None:
        return stack
    if stack is None:
        array = load_dense_array(source, "mean")
        geometry = records.read_geometry(source)
    else:
        array = stack.to_array()
        geometry = stack.geometry
    color_index = checks.check_axis("--channel-axis", channel_axis, array.shape)
    with wrap_file_errors(path):
        if geometry is not None and color_index is None:
            return split_planes(array, geometry)
        if geometry is not None and geometry.axes[color_index or 0] not in "YX":
            axes = geometry.axes.replace(geometry.axes[color_index or 0], "S")
            if axes.count("S") == 1 and geometry.format in ("nifti", None):
                return split_planes(array, replace(geometry, axes=axes))
            if axes == geometry.axes:
                return split_planes(array, geometry)
        if template is not None and array.ndim > 1:
            return split_planes(array, Geometry(_label_companion(array.shape, template), array.shape))
        labeled = Geometry(_label_plain_array(array.shape, color_index), array.shape)
        if geometry is not None:
            labeled = replace(labeled, spacing=geometry.spacing, unit=geometry.unit, full_scale=geometry.full_scale)
        return split_planes(array, labeled)


def _label_plain_array(shape: tuple[int, ...], color_index: int | None) -> str:
    stack_axis_count = len(shape) - (2 if color_index is None else 3)
    if stack_axis_count < 0:
        raise ContentError(f"expected an image or a stack with the slices first, got shape {shape}")
    if color_index is None and stack_axis_count and shape[-1] <= _MAX_CHANNEL_COUNT:
        raise ContentError(f"shape {shape} looks like a colour image: give --channel-axis -1")
    labels = np.array([*UNDECLARED_AXES[:stack_axis_count], "Y", "X"])
    return "".join(labels if color_index is None else np.insert(labels, color_index, "S"))


def _label_companion(shape: tuple[int, ...], template: Geometry) -> str:
    for kept_axes in (template.axes, "ZYXS", "YXS", "ZYX"):
        axes = "".join(axis for axis in template.axes if axis in kept_axes)
        if len(axes) == len(shape) and ("S" not in axes or (shape[axes.index("S")],) == template.get_shape("S")):
            return axes
    return UNDECLARED_AXES[: len(shape) - 2] + "YX"
