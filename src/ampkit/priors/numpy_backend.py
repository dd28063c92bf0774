"""The network's operations on the CPU.

Convolutions use Winograd's F(4 × 4, 3 × 3) (Lavin and Gray, 2016), which needs a quarter of the multiplications: each
6 × 6 input tile is transformed, multiplied by a transformed kernel as 36 small matrix products, and transformed back.
"""

from typing import Any

import numpy as np

from ampkit.backend.jit import formula, kernel
from ampkit.backend.simd import LANE_COUNT, broadcast, load, rectify, store
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array

_KERNEL_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32) / 24
_OUTPUT_TRANSFORM = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], "f")
_GROUP_SIZE = 6  # Tiles whose sums stay in registers together.
_BLOCK_SIZE = 4 * _GROUP_SIZE  # Tiles per pass over the kernel: more reuse of it, against a larger working set.


class NumpyBackend:
    namespace = np

    def prepare_kernel(self, kernel: Array) -> Array:
        """Return `(36, outputs / LANE_COUNT, inputs, LANE_COUNT)`, the order in which the products read it."""
        taps = kernel.reshape(-1, LANE_COUNT, 9, kernel.shape[3]).transpose(2, 0, 3, 1).astype(np.float32, order="C")
        transformed = np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM) @ taps.reshape(9, -1)
        return transformed.reshape(36, *taps.shape[1:])

    def convolve(
        self, features: Array, kernel: Array, modulation: Array | None = None, residual: Array | None = None
    ) -> Array:
        batch_size, height, width, input_count = features.shape
        outputs = np.empty((batch_size, height, width, kernel.shape[1] * LANE_COUNT), np.float32)
        tile_count, empty = -(-height // 4) * -(-width // 4), np.empty(0, np.float32)
        for index in range(batch_size):
            arrays = [np.ascontiguousarray(features[index]), kernel, outputs[index]]
            arrays += [empty if x is None else self.to_float32(x[index]).ravel() for x in (modulation, residual)]
            split_kernel(_convolve_tiles, tile_count, input_count * outputs.shape[3], *arrays)
        return outputs

    def compute_kernel_gradient(self, features: Array, output_gradient: Array) -> Array:
        """Return the gradient of `convolve` in its `(outputs, 3, 3, inputs)` kernel, by the transposed algorithm."""
        height, width, output_count = output_gradient.shape[1:]
        padding = (0, 0), (0, -height % 4), (0, -width % 4), (0, 0)
        padded = np.pad(output_gradient, padding) if height % 4 or width % 4 else output_gradient
        tiles = padded.reshape(-1, 4, padded.shape[2] // 4, 4, output_count).transpose(1, 3, 0, 2, 4)
        left = (np.kron(_OUTPUT_TRANSFORM, _OUTPUT_TRANSFORM).T @ tiles.reshape(16, -1)).reshape(36, -1, output_count)
        right = np.empty((36, left.shape[1], features.shape[3]), np.float32)
        _transform_tiles(np.ascontiguousarray(features), right)
        taps = np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).T @ (left.mT @ right).reshape(36, -1)
        return taps.reshape(3, 3, output_count, -1).transpose(2, 0, 1, 3)

    def to_feature_dtype(self, values: Array) -> Array:
        return self.to_float32(values)

    def to_float32(self, values: Array) -> Array:
        return values.astype(np.float32, copy=False)

    def stop_gradient(self, values: Array) -> Array:
        return values


@formula
def _transform_input(source: Array, start: int, stride: int, target: Array, offset: int, step: int) -> None:
    """Multiply six vectors by Bᵀ."""
    d0, d1, d2 = load(source, start), load(source, start + stride), load(source, start + 2 * stride)
    d3, d4, d5 = load(source, start + 3 * stride), load(source, start + 4 * stride), load(source, start + 5 * stride)
    even, odd, near_even, near_odd = d4 - 4 * d2, d3 - 4 * d1, d4 - d2, d3 - d1
    store(target, offset, 4 * (d0 - d2) + near_even)
    store(target, offset + step, even + odd)
    store(target, offset + 2 * step, even - odd)
    store(target, offset + 3 * step, near_even + 2 * near_odd)
    store(target, offset + 4 * step, near_even - 2 * near_odd)
    store(target, offset + 5 * step, d5 - d3 - 4 * near_odd)


@formula
def _transform_output(source: Array, start: int, stride: int, target: Array, offset: int, step: int) -> None:
    """Multiply six vectors by Aᵀ, which gives four."""
    m0, m1, m2 = load(source, start), load(source, start + stride), load(source, start + 2 * stride)
    m3, m4, m5 = load(source, start + 3 * stride), load(source, start + 4 * stride), load(source, start + 5 * stride)
    store(target, offset, m0 + (m1 + m2) + (m3 + m4))
    store(target, offset + step, (m1 - m2) + 2 * (m3 - m4))
    store(target, offset + 2 * step, (m1 + m2) + 4 * (m3 + m4))
    store(target, offset + 3 * step, (m1 - m2) + 8 * (m3 - m4) + m5)


@formula
def _transform_tile(
    features: Array, index: int, target: Array, offset: int, stride: int, scratch: tuple[Array, Array]
) -> None:
    """Write Bᵀ d B of one 6 × 6 tile d, with its 36 entries `stride` apart."""
    (height, width, channel_count), (edge, partial), lanes = features.shape, scratch, LANE_COUNT
    top, left = index // ((width + 3) // 4) * 4 - 1, index % ((width + 3) // 4) * 4 - 1
    is_interior = top >= 0 and left >= 0 and top + 6 <= height and left + 6 <= width
    for channel in range(0, channel_count, lanes):
        for row in range(6):
            start = ((top + row) * width + left) * channel_count + channel
            if is_interior:
                _transform_input(features, start, channel_count, partial, row * lanes, 6 * lanes)
                continue
            for column in range(6):
                is_inside = 0 <= top + row < height and 0 <= left + column < width
                store(
                    edge, column * lanes, load(features, start + column * channel_count) if is_inside else broadcast(0)
                )
            _transform_input(edge, 0, lanes, partial, row * lanes, 6 * lanes)
        for column in range(6):
            _transform_input(partial, 6 * column * lanes, lanes, target, offset + column * stride + channel, 6 * stride)


@formula
def _multiply_group(inputs: Array, start: int, count: int, weights: Array, weight_start: int) -> Any:
    """Multiply `_GROUP_SIZE` rows of `count` inputs by a `(count, LANE_COUNT)` panel."""
    s0 = s1 = s2 = s3 = s4 = s5 = broadcast(0)
    for channel in range(count):
        panel, index = load(weights, weight_start + channel * LANE_COUNT), np.uint64(start + channel)
        row = np.uint64(count)  # Unsigned indices skip the check for negative ones.
        s0, s1, s2 = (
            s0 + inputs[index] * panel,
            s1 + inputs[index + row] * panel,
            s2 + inputs[index + row + row] * panel,
        )
        index += row + row + row
        s3, s4, s5 = (
            s3 + inputs[index] * panel,
            s4 + inputs[index + row] * panel,
            s5 + inputs[index + row + row] * panel,
        )
    return s0, s1, s2, s3, s4, s5


@kernel
def _convolve_tiles(
    first: int, last: int, features: Array, weights: Array, outputs: Array, modulation: Array, residual: Array
) -> None:
    (height, width, input_count), output_count = features.shape, outputs.shape[2]
    column_count, lanes = (width + 3) // 4, LANE_COUNT
    # The extra lanes keep the 36 planes from mapping to the same cache sets.
    input_stride, output_stride = _BLOCK_SIZE * input_count + lanes, _BLOCK_SIZE * output_count + lanes
    transformed, products = np.zeros(36 * input_stride, np.float32), np.empty(36 * output_stride, np.float32)
    scratch = tile, partial = np.empty(36 * lanes, np.float32), np.empty(36 * lanes, np.float32)
    for block_start in range(first, last, _BLOCK_SIZE):
        tile_count = min(_BLOCK_SIZE, last - block_start)
        for tile_index in range(tile_count):
            _transform_tile(
                features, block_start + tile_index, transformed, tile_index * input_count, input_stride, scratch
            )

        for plane in range(36):
            for channel in range(0, output_count, lanes):
                weight_start = (plane * output_count + channel) * input_count
                for group in range(0, tile_count, _GROUP_SIZE):
                    start = plane * input_stride + group * input_count
                    sums = _multiply_group(transformed, start, input_count, weights, weight_start)
                    offset = plane * output_stride + group * output_count + channel
                    for member in range(_GROUP_SIZE):
                        store(products, offset + member * output_count, sums[member])

        for tile_index in range(tile_count):
            top, left = (block_start + tile_index) // column_count * 4, (block_start + tile_index) % column_count * 4
            for channel in range(0, output_count, lanes):
                for column in range(6):
                    start = column * output_stride + tile_index * output_count + channel
                    _transform_output(products, start, 6 * output_stride, partial, column * lanes, 6 * lanes)
                for row in range(min(4, height - top)):
                    _transform_output(partial, 6 * row * lanes, lanes, tile, 0, lanes)
                    for column in range(min(4, width - left)):
                        offset = ((top + row) * width + left + column) * output_count + channel
                        value = load(tile, column * lanes)
                        if len(modulation):
                            value = value + value * load(modulation, channel)
                            value = rectify(value + load(modulation, output_count + channel))
                        store(outputs, offset, value + load(residual, offset) if len(residual) else value)


@kernel
def _transform_tiles(images: Array, transformed: Array) -> None:
    scratch = np.empty(36 * LANE_COUNT, np.float32), np.empty(36 * LANE_COUNT, np.float32)
    tile_count, stride = transformed.shape[1] // len(images), transformed[0].size
    for index in range(transformed.shape[1]):
        _transform_tile(
            images[index // tile_count], index % tile_count, transformed, index * images.shape[3], stride, scratch
        )
