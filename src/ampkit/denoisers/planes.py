"""Colour and complex images or volumes as stacks of real planes, and a noise estimate from such planes."""

from math import prod
from operator import add

import numpy as np
from scipy import fft
from scipy.special import chdtri

from ampkit.backend.arrays import as_complex, is_complex_array
from ampkit.backend.devices import get_namespace
from ampkit.backend.types import Array, Shape
from ampkit.steps import SignalSpec

MAX_COLOR_CHANNEL_COUNT = 4  # A last axis this short is undeclared colour, not the width of a stack or a volume.
_BLOCK_ENTRIES, _MIN_BLOCK_COUNT = 64, 16  # Larger blocks give a steadier energy, but fewer of them are flat.


def get_spatial_shape(spec: SignalSpec, step: object, max_axis_count: int = 3) -> Shape:
    """Return the (height, width) or (depth, height, width), with a 1-D signal as one row."""
    lengths = tuple(length for axis, length in enumerate(spec.shape) if axis != spec.channel_axis)
    if not 1 <= len(lengths) <= max_axis_count:
        raise ValueError(
            f"{type(step).__name__} takes 1-D to {max_axis_count}-D signals, got shape {spec.shape}: "
            "declare colour with channel_axis"
        )
    if len(lengths) == 3 and spec.channel_axis is None and lengths[-1] <= MAX_COLOR_CHANNEL_COUNT:
        raise ValueError(f"the signal has shape {spec.shape}, which looks like colour: pass channel_axis=-1")
    return (1, *lengths) if len(lengths) == 1 else lengths


def get_image_shape(spec: SignalSpec, step: object) -> Shape:
    """Return the height and width, for a `step` that takes no volumes."""
    return get_spatial_shape(spec, step, 2)


def to_planes(values: Array, spec: SignalSpec) -> Array:
    """Convert (batch, N) to a real (batch, planes, *spatial shape). Each complex part has half the noise."""
    xp = get_namespace(values)
    images = xp.reshape(values, (-1, *spec.shape))
    images = images[:, None, ...] if spec.channel_axis is None else xp.moveaxis(images, spec.channel_axis + 1, 1)
    if is_complex_array(images):
        images = xp.stack([xp.real(images), xp.imag(images)], axis=1)
    planes = xp.reshape(images, (values.shape[0], -1, *get_spatial_shape(spec, spec)))
    return np.ascontiguousarray(planes) if xp is np else planes


def from_planes(planes: Array, spec: SignalSpec) -> Array:
    """The inverse of `to_planes`."""
    if spec.is_complex:
        planes = as_complex(get_namespace(planes).stack(_split_parts(planes), axis=-1))[..., 0]
    return _flatten_planes(planes, spec)


def variance_from_planes(planes: Array, spec: SignalSpec) -> Array:
    """Like `from_planes`, but add the variances of the real and imaginary parts."""
    return _flatten_planes(add(*_split_parts(planes)) if spec.is_complex else planes, spec)


def _split_parts(planes: Array) -> tuple[Array, Array]:
    half = planes.shape[1] // 2
    return planes[:, :half, ...], planes[:, half:, ...]


def _flatten_planes(planes: Array, spec: SignalSpec) -> Array:
    xp, count = get_namespace(planes), planes.shape[0]
    if spec.channel_axis is not None:
        lengths = [length for axis, length in enumerate(spec.shape) if axis != spec.channel_axis]
        planes = xp.moveaxis(xp.reshape(planes, (count, -1, *lengths)), 1, spec.channel_axis + 1)
    return xp.reshape(planes, (count, -1))


def compute_color_rotation(spec: SignalSpec) -> Array:
    """Return the orthogonal map from colour planes to luminance and chrominance, which are nearly independent."""
    channel_count = 1 if spec.channel_axis is None else spec.shape[spec.channel_axis]
    return np.kron(np.eye(1 + spec.is_complex), fft.dct(np.eye(channel_count), norm="ortho", axis=0)).astype(np.float32)


def estimate_noise_from_flat_regions(noisy: Array, spec: SignalSpec) -> Array | None:
    """Return a column of σ² from the finest Haar details of the flattest blocks, or None for a small signal."""
    if len(spec.shape) - (spec.channel_axis is not None) not in (1, 2, 3):
        return None
    detail = to_planes(noisy, spec)
    gain = 1
    for axis in range(2, detail.ndim):
        if (half := detail.shape[axis] // 2) > 0:
            detail = np.moveaxis(detail, axis, 0)
            detail = np.moveaxis(detail[0 : 2 * half : 2] - detail[1 : 2 * half : 2], 0, axis)
            gain *= 2
    depth = prod(detail.shape[2:-2])
    detail = detail.reshape(len(noisy), -1, *detail.shape[-2:])
    height = min(8, detail.shape[2])
    width = _BLOCK_ENTRIES // height
    rows, columns = detail.shape[2] // height, detail.shape[3] // width
    if depth * rows * columns < _MIN_BLOCK_COUNT:
        return None
    squares = np.square(detail[:, :, : rows * height, : columns * width]).reshape(
        len(noisy), -1, height, columns * width
    )
    energy = squares.sum(2).reshape(len(noisy), -1, width).sum(2)
    quintile = np.partition(energy, energy.shape[1] // 5, 1)[:, energy.shape[1] // 5, None].astype(float)
    return np.asarray(quintile * (1 + spec.is_complex) / (gain * chdtri(height * width, 0.8)))
