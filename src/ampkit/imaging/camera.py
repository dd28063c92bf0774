"""Denoising, inpainting and deconvolution for cameras and microscopes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape
from ampkit.imaging import defects
from ampkit.imaging.slices import (
    Index,
    Options,
    broadcast_argument,
    map_slices,
    recover_slice,
    transform_images,
)
from ampkit.imaging.tiles import Window, map_tiles, plan_tiles
from ampkit.inference.transfer import preserve_array_library
from ampkit.operators import Convolution, Mask
from ampkit.operators.convolution import BOUNDARIES, check_psf
from ampkit.result import Result

_MAX_COLOR_CHANNEL_COUNT = 4  # A last axis this short is undeclared colour, not the width of a stack.


@preserve_array_library
def denoise(image: Any, channel_axis: int | None = None, **options: Any) -> Result:
    """Remove white Gaussian noise, whose level is learned unless `noise_var` is given.

    Args:
        image: `(height, width)`, with any stack axes first. Integers keep their units.
        channel_axis: The axis of `image` that holds colour.
        **options: `prior`, `noise_var` and the other options of `recover`.

    Raises:
        ValueError: If `image` is not finite, or has colour that `channel_axis` does not declare.
    """
    return inpaint(image, False, channel_axis, **options)


@preserve_array_library
def inpaint(image: Any, mask: Any, channel_axis: int | None = None, *, noise_var: Any = None, **options: Any) -> Result:
    """Fill in missing pixels, and remove any noise from the others.

    Args:
        image: `(height, width)`, with any stack axes first. Missing pixels may hold anything, including NaN.
        mask: True or non-zero at each missing pixel. It has the shape of `image`, or omits its colour or stack axes.
        channel_axis: The axis of `image` that holds colour.
        noise_var: The noise variance, as one number or one for each pixel. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If `mask` does not match `image` or hides every pixel of a slice, or a known pixel is not finite.
    """
    stack = _ImageStack.build(image, channel_axis, noise_var)
    is_missing = stack.align("mask", _check_numeric("mask", mask).astype(bool, copy=False))
    if is_missing.reshape(*stack.shape, -1).all(-1).any():
        raise ValueError("mask must leave a known pixel in every slice, but it hides everything: True means missing")
    if not (np.isfinite(stack.images) | is_missing).all():
        checks.check_array("image", stack.restore_axes(np.where(is_missing, 0, stack.images)))

    def recover_index(index: Index, options: Options) -> Result:
        def recover_tile(window: Window, options: Options) -> Result:
            # A tile inside a large hole widens until it reaches known pixels.
            context = _widen_window(window, is_missing[index])
            tile, is_known = stack.get_tile(index, context), ~is_missing[index][context]
            variance = None if stack.noise_var is None else stack.noise_var[index][context][is_known]
            operator = Mask(tile.shape, is_known, channel_axis=stack.tile_channel_axis)
            crop = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, context, strict=True))
            return transform_images(recover_slice(tile[is_known], operator, variance, options), lambda x: x[crop])

        return map_tiles(recover_tile, plan_tiles(stack.slice_shape[:2]), options)

    return stack.recover(recover_index, options)


@preserve_array_library
def deconvolve(
    image: Any,
    psf: Any,
    boundary: str = "open",
    upsampling: int = 1,
    channel_axis: int | None = None,
    *,
    dark: float | None = None,
    saturation: float | None = None,
    noise_var: Any = None,
    **options: Any,
) -> Result:
    """Remove a known blur and the noise. The result has the frame's own pixels, times `upsampling` on each axis.

    Saturated pixels and isolated dead or hot pixels are treated as missing.

    Args:
        image: `(height, width)`, with any stack axes first. Integers keep their units.
        psf: The 2-D point spread function on the output grid, centred at `shape // 2`. It is scaled to a sum of one.
            With `channel_axis` it may have a colour axis, in the position that it has in one slice.
        boundary: "open" if the scene continues past the frame, "zero" if it is dark there, or "periodic".
        upsampling: The frame holds every `upsampling`-th pixel of the blurred scene, from the first.
        channel_axis: The axis of `image` that holds colour.
        dark: The sensor's dark level, subtracted from `image` and `psf`. None reads it from the corners of a
            measured PSF; 0 subtracts nothing.
        saturation: The value at which `image` is clipped. None detects it; infinity declares that there is none.
        noise_var: The noise variance, as one number or one for each pixel. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If `psf` is zero or larger than the frame, or `image` is not finite.
    """
    checks.check_choice("boundary", boundary, BOUNDARIES)
    upsampling = checks.check_integer("upsampling", upsampling)
    if saturation is not None and saturation != np.inf:
        checks.check_number("saturation", saturation)
    stack = _ImageStack.build(image, channel_axis, noise_var)
    if not np.isfinite(stack.images).all():
        checks.check_array("image", image)
    kernels, dark_levels = _calibrate_psf(psf, dark, stack, upsampling)
    psf_shape = kernels.shape[1:]
    ranges = plan_tiles(stack.slice_shape[:2], upsampling, psf_shape)
    if len(ranges[0]) * len(ranges[1]) > 1:
        boundary = "open"  # The scene continues past a tile.
    margins = [size - 1 if boundary == "open" else 0 for size in psf_shape]

    @cache
    def build_operator(height: int, width: int) -> Convolution:
        shape = (height * upsampling + margins[0], width * upsampling + margins[1], *stack.slice_shape[2:])
        kernel = kernels[0] if len(kernels) == 1 else np.moveaxis(kernels, 0, -1)
        return Convolution(kernel, shape, boundary, upsampling, channel_axis=stack.tile_channel_axis)

    def recover_index(index: Index, options: Options) -> Result:
        is_intensity = not (np.iscomplexobj(stack.images) or np.iscomplexobj(kernels))
        level = (
            defects.find_saturation_level(stack.images[index]) if saturation is None and is_intensity else saturation
        )

        def recover_tile(window: Window, options: Options) -> Result:
            tile = stack.get_tile(index, window)
            is_valid = None if level is None else _find_valid_pixels(tile, kernels, upsampling, level)
            variance = None if stack.noise_var is None else stack.noise_var[index][window]
            operator, signal = build_operator(*tile.shape[:2]), tile - dark_levels.astype(tile.dtype)
            crop = tuple(slice(m // 2, m // 2 + n * upsampling) for m, n in zip(margins, tile.shape, strict=False))
            return transform_images(recover_slice(signal, operator, variance, options, is_valid), lambda x: x[crop])

        return map_tiles(recover_tile, ranges, options, upsampling)

    return stack.recover(recover_index, options)


@dataclass(frozen=True)
class _ImageStack:
    """Views of an image and its noise variances, as (*stack axes, height, width) and then any colour axis."""

    images: Array
    channel_axis: int | None  # In the caller's layout.
    noise_var: Array | None = None

    @staticmethod
    def build(image: Any, channel_axis: int | None, noise_var: Any) -> _ImageStack:
        images = _check_numeric("image", image)
        channel_axis = checks.check_axis("channel_axis", channel_axis, images.shape)
        if images.ndim < 2 + (channel_axis is not None):
            raise ValueError(f"image must have two spatial axes, got shape {images.shape} and {channel_axis=}")
        if channel_axis is None and images.ndim > 2 and images.shape[-1] <= _MAX_COLOR_CHANNEL_COUNT:
            raise ValueError(f"image has shape {images.shape}, which looks like colour: pass channel_axis=-1")
        stack = _ImageStack(images if channel_axis is None else np.moveaxis(images, channel_axis, -1), channel_axis)
        if noise_var is None:
            return stack
        return replace(stack, noise_var=stack.align("noise_var", checks.check_array("noise_var", noise_var)))

    @property
    def tile_channel_axis(self) -> int | None:
        return None if self.channel_axis is None else 2

    @property
    def shape(self) -> Shape:
        """The shape of the stack axes."""
        return self.images.shape[: -2 if self.channel_axis is None else -3]

    @property
    def slice_shape(self) -> Shape:
        return self.images.shape[len(self.shape) :]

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


def _check_numeric(name: str, values: Any) -> Array:
    """`checks.check_array`, except that an integer or boolean array keeps its dtype."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biu" and values.size and not np.ma.is_masked(values):
        return np.asarray(values)
    return checks.check_array(name, values, finite=False)


def _widen_window(window: Window, is_missing: Array) -> Window:
    while is_missing[window].all():
        rows, columns = (
            slice(max(0, part.start - (part.stop - part.start) // 4 - 1), part.stop + (part.stop - part.start) // 4 + 1)
            for part in window
        )
        window = rows, columns
    return window


def _calibrate_psf(psf: Any, dark: float | None, stack: _ImageStack, upsampling: int) -> tuple[Array, Array]:
    """The normalised (1 or channels, height, width) PSF, and the dark level of the image in each of its channels."""
    shape, axis = [length * upsampling for length in stack.slice_shape[:2]], None
    if stack.channel_axis is not None:
        axis = max(stack.channel_axis - len(stack.shape), 0)
        shape.insert(axis, stack.slice_shape[2])
    kernels = check_psf(psf, tuple(shape), axis)
    if dark is None:
        levels = np.array([defects.estimate_dark_level(kernel) for kernel in kernels])
        # An image that is darker than the PSF's pedestal has been corrected already, or is in other units.
        is_shared = levels.any() and np.quantile(stack.images.real, 0.01) > levels.max() / 2
        image_levels = levels * is_shared
    else:
        image_levels = levels = np.array([checks.check_number("dark", dark)])
    kernels = kernels - levels[:, None, None]
    sums, magnitudes = kernels.sum((1, 2), keepdims=True).real, abs(kernels).sum((1, 2), keepdims=True)
    if dark and (sums <= 0).any():
        raise ValueError(f"psf must have a positive sum after subtracting dark={dark:g}, got {sums.min():g}")
    # A kernel that sums to about zero, such as a derivative, has no gain to normalise.
    return kernels / np.where(sums > 1e-3 * magnitudes, sums, 1), image_levels


def _find_valid_pixels(tile: Array, kernels: Array, stride: int, saturation: float) -> Array:
    planes = np.moveaxis(np.atleast_3d(tile), -1, 0)
    is_invalid = [
        defects.find_saturated_pixels(plane, saturation, kernel.shape)
        | defects.find_defective_pixels(plane, kernel, stride)
        for plane, kernel in zip(planes, np.broadcast_to(kernels, (len(planes), *kernels.shape[1:])), strict=True)
    ]
    return ~np.stack(is_invalid, -1).reshape(tile.shape)
