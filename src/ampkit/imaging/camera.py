"""Denoising and inpainting for cameras and microscopes."""

from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array
from ampkit.imaging.slices import Index, Options, recover_slice, transform_images
from ampkit.imaging.stacks import ImageStack, apply_voxel_size, check_numeric
from ampkit.imaging.tiles import Window, map_tiles, plan_tiles
from ampkit.inference.transfer import preserve_array_library
from ampkit.operators import Mask
from ampkit.result import Result


@preserve_array_library
def denoise(image: Any, channel_axis: int | None = None, *, ndim: int = 2, **options: Any) -> Result:
    """Remove noise. Unless `noise_var` is given, its level, its gain with the signal and its correlation are learned.

    Args:
        image: `(height, width)`, with any stack axes first. Integers keep their units.
        channel_axis: The axis of `image` that holds colour.
        ndim: 3 makes the last three axes, apart from colour, one volume or one series of frames.
        **options: `voxel_size`, `noise_var` and the other options of `inpaint`.

    Raises:
        ValueError: If `image` is not finite, or has colour that `channel_axis` does not declare.
    """
    return inpaint(image, False, channel_axis, ndim=ndim, **options)


@preserve_array_library
def inpaint(
    image: Any,
    mask: Any,
    channel_axis: int | None = None,
    *,
    ndim: int = 2,
    voxel_size: Any = None,
    noise_var: Any = None,
    **options: Any,
) -> Result:
    """Fill in missing pixels, and remove any noise from the others.

    Args:
        image: `(height, width)`, with any stack axes first. Missing pixels may hold anything, including NaN.
        mask: True or non-zero at each missing pixel. It has the shape of `image`, or omits its colour or stack axes.
        channel_axis: The axis of `image` that holds colour.
        ndim: 3 makes the last three axes, apart from colour, one volume or one series of frames.
        voxel_size: The spacing of each spatial axis, for total variation and wavelets. `photo-best` needs none.
        noise_var: The noise variance, as one number or one for each pixel. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If `mask` does not match `image` or hides every pixel of a slice, or a known pixel is not finite.
    """
    stack = ImageStack.build(image, channel_axis, ndim, noise_var)
    is_missing = stack.align("mask", check_numeric("mask", mask).astype(bool, copy=False))
    if is_missing.all(tuple(range(len(stack.shape), is_missing.ndim))).any():
        raise ValueError("mask must leave a known pixel in every slice, but it hides everything: True means missing")
    if stack.images.dtype.kind in "fc" and not (np.isfinite(stack.images) | is_missing).all():
        checks.check_array("image", stack.restore_axes(np.where(is_missing, 0, stack.images)))

    def recover_index(index: Index, options: Options) -> Result:
        def recover_tile(window: Window, options: Options) -> Result:
            # A tile inside a large hole widens until it reaches known pixels.
            context = _widen_window(window, is_missing[index])
            tile = stack.get_tile(index, context)
            is_known = ~is_missing[index][context]
            variance = None if stack.noise_var is None else stack.noise_var[index][context][is_known]
            operator = Mask(tile.shape, is_known, channel_axis=stack.tile_channel_axis)
            crop = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, context, strict=True))
            return transform_images(recover_slice(tile[is_known], operator, variance, options), lambda x: x[crop])

        return map_tiles(recover_tile, plan_tiles(stack.spatial_shape, max_size=max_size), options)

    max_size = stack.get_max_tile_size(is_recurrent=bool(is_missing.any()))
    return stack.recover(recover_index, apply_voxel_size(options, voxel_size, stack.ndim))


def _widen_window(window: Window, is_missing: Array) -> Window:
    while is_missing[window].all():
        margins = [(part.stop - part.start) // 4 + 1 for part in window]
        pairs = zip(window, margins, strict=True)
        window = tuple(slice(max(0, part.start - margin), part.stop + margin) for part, margin in pairs)
    return window
