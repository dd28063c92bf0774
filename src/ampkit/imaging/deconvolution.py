"""Deconvolution of images and volumes."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from ampkit.backend import checks
from ampkit.backend.types import Array, Shape
from ampkit.imaging import defects
from ampkit.imaging.psf import prepare_psf
from ampkit.imaging.slices import Index, Options, recover_slice, transform_images
from ampkit.imaging.stacks import ImageStack, apply_voxel_size
from ampkit.imaging.tiles import Window, map_tiles, plan_tiles
from ampkit.inference.transfer import preserve_array_library
from ampkit.noise.estimation import estimate_noise, estimate_white_noise
from ampkit.operators import Convolution
from ampkit.operators.convolution import BOUNDARIES
from ampkit.result import Result

_PREVIEW_RIDGE_FACTOR = 12.0  # A scene's spectrum at the limit of a blur is about this far below its variance.
_PREVIEW_RIDGE_RANGE = 1e-4, 0.3


@preserve_array_library
def deconvolve(
    image: Any,
    psf: Any,
    boundary: str = "open",
    upsampling: int = 1,
    channel_axis: int | None = None,
    *,
    ndim: int | None = None,
    voxel_size: Any = None,
    dark: float | None = None,
    saturation: float | None = None,
    noise_var: Any = None,
    **options: Any,
) -> Result:
    """Remove a known blur and the noise. The result has the frame's own pixels, times `upsampling` on each axis.

    The noise may grow with the signal, as photon noise does. Saturated pixels and isolated dead or hot pixels are
    treated as missing. The result does not fall below the level of no light, where the frame agrees.

    Args:
        image: `(height, width)` or `(depth, height, width)`, with any stack axes first. Integers keep their units.
        psf: The point spread function on the output grid, centred at `shape // 2` or at index 0. It is scaled to a sum
            of one. With `channel_axis` it may have a colour axis, in the position that it has in one slice.
        boundary: "open" if the scene continues past the frame, "zero" if it is dark there, or "periodic".
        upsampling: The frame holds every `upsampling`-th pixel of the blurred scene, from the first.
        channel_axis: The axis of `image` that holds colour.
        ndim: The number of spatial axes, 2 or 3. By default, that of `psf`.
        voxel_size: The spacing of each spatial axis, for total variation and wavelets. `photo-best` needs none.
        dark: The sensor's dark level, subtracted from `image` and `psf`. None removes a measured PSF's pedestal from
            it, and from `image` only if `boundary` is "zero". 0 subtracts nothing.
        saturation: The value at which `image` is clipped. None detects it; infinity declares that there is none.
        noise_var: The noise variance, as one number or one for each pixel. None learns it.
        **options: `prior` and the other options of `recover`.

    Raises:
        ValueError: If `psf` is zero or has another number of axes than the data, or `image` is not finite.
    """
    if saturation is not None and saturation != np.inf:
        checks.check_number("saturation", saturation)
    blur = _Blur(image, psf, boundary, upsampling, channel_axis, ndim, dark, noise_var)
    stack = blur.stack
    max_size = stack.get_max_tile_size(is_recurrent=True)
    ranges = plan_tiles(stack.spatial_shape, blur.upsampling, blur.psf.core_shape, max_size)
    if any(len(parts) > 1 for parts in ranges):
        blur.boundary = "open"  # The scene continues past a tile.
    operator, crop = blur.build_operator(tuple(parts[0].stop for parts in ranges))
    is_intensity = not (np.iscomplexobj(stack.images) or operator.is_complex)

    def recover_index(index: Index, options: Options) -> Result:
        level = saturation
        if saturation is None and is_intensity:
            level = defects.find_saturation_level(blur.split_channels(stack.images[index]))

        def recover_tile(window: Window, options: Options) -> Result:
            tile = stack.get_tile(index, window)
            is_valid = None if level is None else blur.find_valid_pixels(tile, level)
            variance = None if stack.noise_var is None else stack.noise_var[index][window]
            signal = tile - blur.dark_levels.astype(tile.dtype)
            background = 0.0 if options.get("channel") else blur.estimate_background(signal)
            result = recover_slice(signal - background, operator, variance, options, is_valid)
            return _add_background(transform_images(result, lambda x: x[crop]), background)

        result = map_tiles(recover_tile, ranges, options, blur.upsampling)
        return replace(result, learned=result.learned | blur.describe())

    return stack.recover(recover_index, apply_voxel_size(options, voxel_size, stack.ndim))


def preview_deconvolution(
    image: Any,
    psf: Any,
    boundary: str = "open",
    upsampling: int = 1,
    channel_axis: int | None = None,
    *,
    ndim: int | None = None,
    dark: float | None = None,
    **_: Any,
) -> tuple[Array, dict[str, Any]]:
    """Return a quick linear deconvolution of one image or volume, and its noise model and dark level.

    The arguments are those of `deconvolve`, whose other options are ignored.
    """
    blur = _Blur(image, psf, boundary, upsampling, channel_axis, ndim, dark, None)
    stack = blur.stack
    if stack.shape:
        raise ValueError(f"image must be one image or volume, got a stack of shape {stack.shape}")
    signal = stack.get_tile((), ()) - blur.dark_levels.astype(np.float32)
    frames = blur.split_channels(signal).real
    noise = estimate_noise(frames) or estimate_white_noise(frames)
    noise_var = max(noise.gain * float(frames.mean()) + noise.intercept, 0)
    relative_noise = noise_var * noise.peak_density / (float(frames.var()) + 1e-30)
    ridge = float(np.clip(_PREVIEW_RIDGE_FACTOR * relative_noise, *_PREVIEW_RIDGE_RANGE)) / blur.upsampling**stack.ndim
    operator, crop = blur.build_operator(stack.spatial_shape)
    # The regularised solve shrinks towards zero, so it is applied to what a constant scene leaves unexplained.
    flat = operator.apply(np.ones((1, operator.shape[1]), signal.real.dtype)).reshape(signal.shape)
    axes = tuple(range(stack.ndim))
    level = (signal * flat).sum(axes) / ((abs(flat) ** 2).sum(axes) + 1e-30)
    detail = operator.solve_regularized((signal - level * flat).reshape(1, -1), ridge)
    estimate = level + detail.reshape(operator.signal_shape)[crop]
    return stack.restore_axes(estimate), {"noise_var": noise_var, **noise.describe(1.0), **blur.describe()}


class _Blur:
    """The checked arguments of `deconvolve` that describe the instrument."""

    def __init__(
        self,
        image: Any,
        psf: Any,
        boundary: str,
        upsampling: int,
        channel_axis: int | None,
        ndim: int | None,
        dark: float | None,
        noise_var: Any,
    ) -> None:
        checks.check_choice("boundary", boundary, BOUNDARIES)
        self.boundary = boundary
        self.upsampling = checks.check_integer("upsampling", upsampling)
        ndim = _infer_ndim(np.shape(image), np.shape(psf), channel_axis) if ndim is None else ndim
        self.stack = stack = ImageStack.build(image, channel_axis, ndim, noise_var)
        if stack.images.dtype.kind in "fc" and not np.isfinite(stack.images).all():
            checks.check_array("image", image)
        shape = [length * self.upsampling for length in stack.spatial_shape]
        axis = None
        if stack.channel_axis is not None:
            axis = max(stack.channel_axis - len(stack.shape), 0)
            shape.insert(axis, stack.slice_shape[-1])
        self.psf = prepare_psf(psf, tuple(shape), axis, dark)
        # Under other boundaries a dark level is a constant in the scene, which the result keeps. An image that is
        # darker than the PSF's pedestal has been corrected already, or is in other units.
        pedestals = self.psf.pedestals
        is_shared = (
            boundary == "zero" and pedestals.any() and np.quantile(stack.images.real, 0.01) > pedestals.max() / 2
        )
        self.dark_levels = pedestals * (dark is not None or is_shared)

    def build_operator(self, frame_shape: Shape) -> tuple[Convolution, tuple[slice, ...]]:
        """Return the operator of a frame, and the part of its signal that lies under the frame."""
        kernels = self.psf.kernels
        margins = np.subtract(kernels.shape[1:], 1) * (self.boundary == "open")
        if self._has_short_margins:
            margins = np.minimum(margins, self.psf.core_shape)
        lengths = np.multiply(frame_shape, self.upsampling)
        operator = Convolution(
            kernels[0] if len(kernels) == 1 else np.moveaxis(kernels, 0, -1),
            (*(lengths + margins).tolist(), *self.stack.slice_shape[self.stack.ndim :]),
            self.boundary,
            self.upsampling,
            channel_axis=self.stack.tile_channel_axis,
            margins=margins.tolist(),
        )
        return operator, tuple(map(slice, (margins // 2).tolist(), (margins // 2 + lengths).tolist(), strict=True))

    @property
    def _has_short_margins(self) -> bool:
        """A widefield PSF is as large as its volume, so the scene beyond its core is taken to be background."""
        return self.boundary == "open" and self.stack.ndim == 3

    def estimate_background(self, signal: Array) -> float:
        """Return the level of the scene beyond the margins: that of the darkest part of the frame."""
        if not self._has_short_margins or np.iscomplexobj(signal):
            return 0.0
        return max(float(ndimage.uniform_filter(signal, 9, axes=(0, 1, 2)).min()), 0.0)

    def split_channels(self, image: Array) -> Array:
        return image[None] if self.stack.channel_axis is None else np.moveaxis(image, -1, 0)

    def find_valid_pixels(self, tile: Array, saturation: float) -> Array:
        planes = self.split_channels(tile)
        kernels = np.broadcast_to(self.psf.kernels, (len(planes), *self.psf.kernels.shape[1:]))
        is_invalid = [
            defects.find_saturated_pixels(plane, saturation, self.psf.core_shape)
            | defects.find_defective_pixels(plane, kernel, self.upsampling)
            for plane, kernel in zip(planes, kernels, strict=True)
        ]
        return ~np.stack(is_invalid, -1).reshape(tile.shape)

    def describe(self) -> dict[str, Any]:
        """Return the entries of `Result.learned`: what was subtracted from the frame, and from the PSF."""
        return {"dark": self.dark_levels.squeeze()[()], "psf_pedestal": self.psf.pedestals.squeeze()[()]}


def _infer_ndim(image_shape: Shape, psf_shape: Shape, channel_axis: int | None) -> int:
    """A PSF of three axes beside a colour image is a colour PSF, unless it lacks the colours and the image is deep."""
    if len(psf_shape) > max(len(image_shape), 2):
        raise ValueError(f"psf has {len(psf_shape)} axes, but image has only {len(image_shape)}: shape {image_shape}")
    if channel_axis is None or len(psf_shape) != 3:
        return 3 if len(psf_shape) >= 3 else 2
    axis = checks.check_axis("channel_axis", channel_axis, image_shape)
    assert axis is not None
    has_colors = psf_shape[max(axis - len(image_shape) + 3, 0)] in (1, image_shape[axis])
    return 2 if has_colors or len(image_shape) < 4 else 3


def _add_background(result: Result, background: float) -> Result:
    learned = dict(result.learned)
    if "noise_intercept" in learned:
        learned["noise_intercept"] = learned["noise_intercept"] - background * learned["noise_gain"]
    return replace(result, mean=result.mean + background, learned=learned) if background else result
