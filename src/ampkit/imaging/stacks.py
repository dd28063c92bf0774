"""A camera's images or volumes, with their stack axes and colour."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape
from ampkit.denoisers import TotalVariation, WaveletShrinkage
from ampkit.denoisers.planes import MAX_COLOR_CHANNEL_COUNT
from ampkit.imaging.slices import Index, Options, broadcast_argument, map_slices, transform_images
from ampkit.imaging.tiles import MAX_TILE_SIZES, Window
from ampkit.result import Result


@dataclass(frozen=True)
class ImageStack:
    """Views of an image and its noise variances, as (*stack axes, *spatial axes) and then any colour axis."""

    images: Array
    channel_axis: int | None  # In the caller's layout.
    ndim: int  # Spatial axes.
    noise_var: Array | None = None

    @staticmethod
    def build(image: Any, channel_axis: int | None, ndim: int, noise_var: Any = None) -> ImageStack:
        """Raise `ValueError` if `image` has too few axes, a volume of one plane, or undeclared colour."""
        images = check_numeric("image", image)
        ndim = checks.check_integer("ndim", ndim, 2, 3)
        channel_axis = checks.check_axis("channel_axis", channel_axis, images.shape)
        if images.ndim < ndim + (channel_axis is not None):
            raise ValueError(f"image must have {ndim} spatial axes, got shape {images.shape} and {channel_axis=}")
        if channel_axis is None and images.ndim > 2 and images.shape[-1] <= MAX_COLOR_CHANNEL_COUNT:
            raise ValueError(f"image has shape {images.shape}, which looks like colour: pass channel_axis=-1")
        stack = ImageStack(
            images if channel_axis is None else np.moveaxis(images, channel_axis, -1), channel_axis, ndim
        )
        if ndim == 3 and min(stack.spatial_shape) == 1:
            raise ValueError(f"a volume must have more than one plane, got shape {stack.spatial_shape}: pass ndim=2")
        if noise_var is None:
            return stack
        return replace(stack, noise_var=stack.align("noise_var", checks.check_array("noise_var", noise_var)))

    @property
    def tile_channel_axis(self) -> int | None:
        return None if self.channel_axis is None else self.ndim

    @property
    def shape(self) -> Shape:
        """The shape of the stack axes."""
        return self.images.shape[: self.images.ndim - self.ndim - (self.channel_axis is not None)]

    @property
    def slice_shape(self) -> Shape:
        return self.images.shape[len(self.shape) :]

    @property
    def spatial_shape(self) -> Shape:
        return self.slice_shape[: self.ndim]

    def get_max_tile_size(self, is_recurrent: bool) -> int | None:
        """Return the most pixels in a tile, or None for the default. A volume's passes keep three states each."""
        if self.ndim == 2:
            return None
        return (MAX_TILE_SIZES[3] // 4 if is_recurrent else MAX_TILE_SIZES[3] // 2) // prod(self.slice_shape[3:])

    def restore_axes(self, images: Array) -> Array:
        return images if self.channel_axis is None else np.moveaxis(images, -1, self.channel_axis)

    def align(self, name: str, values: Array) -> Array:
        """Broadcast a per-pixel argument, which may omit the colour and stack axes, to the shape of `images`."""
        if self.channel_axis is not None:
            has_channels = values.ndim == self.images.ndim
            values = np.moveaxis(values, self.channel_axis, -1) if has_channels else values[..., None]
        return broadcast_argument(name, values, self.images.shape)

    def get_tile(self, index: Index, window: Window) -> Array:
        """A floating-point tile. Integers are converted here, so that a large image is never copied whole."""
        tile: Array = self.images[index][window]
        return tile.astype(np.result_type(tile, np.float32), copy=False)

    def recover(self, recover_index: Callable[[Index, Options], Result], options: Options) -> Result:
        return transform_images(map_slices(recover_index, self.shape, options), self.restore_axes)


def check_numeric(name: str, values: Any) -> Array:
    """`checks.check_array`, except that an integer or boolean array keeps its dtype."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biu" and values.size and not np.ma.is_masked(values):
        return np.asarray(values)
    return checks.check_array(name, values, finite=False)


def apply_voxel_size(options: Options, voxel_size: Any, ndim: int) -> Options:
    """Return `options` with the voxel size as the spacing of a prior that takes one and has none."""
    if voxel_size is None:
        return options
    sides = checks.check_array("voxel_size", voxel_size)
    if sides.shape not in ((), (ndim,)) or np.iscomplexobj(sides) or not (sides > 0).all():
        raise ValueError(f"voxel_size must be one positive length, or {ndim} of them, got {voxel_size}")
    prior = options.get("prior")
    if isinstance(prior, TotalVariation | WaveletShrinkage) and prior.spacing is None:
        return options | {"prior": replace(prior, spacing=tuple(np.broadcast_to(sides, ndim).tolist()))}
    return options
