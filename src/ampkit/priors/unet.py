"""The U-Net of every image network, written once for NumPy and PyTorch.

It works at half resolution and below, where accuracy per multiplication is highest. Features are
`(batch, height, width, channels)`.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any, Protocol

from ampkit.backend.types import Shape

BackendArray = Any  # A NumPy array or a PyTorch tensor, which have no static type in common.

# An evaluation takes about 400 bytes a pixel. Smaller tiles repeat more of the work, in their margins.
_MAX_TILE_SIDE = 768
_TILE_MARGIN = 32
_TILE_ALIGNMENT = 16


class Backend(Protocol):
    """The few operations that differ between array libraries."""

    @property
    def namespace(self) -> ModuleType: ...

    def prepare_kernel(self, kernel: BackendArray) -> BackendArray:
        """Convert an `(outputs, 3, 3, inputs)` kernel to the form that `convolve` takes."""

    def convolve(
        self,
        features: BackendArray,
        kernel: BackendArray,
        modulation: BackendArray | None = None,
        residual: BackendArray | None = None,
    ) -> BackendArray:
        """Convolve with zero padding, and add `residual`.

        With a `(batch, 2 * outputs)` `modulation` of scales and shifts, return relu((1 + scale) * output + shift).
        """

    def to_feature_dtype(self, values: BackendArray) -> BackendArray: ...

    def to_float32(self, values: BackendArray) -> BackendArray: ...

    def stop_gradient(self, values: BackendArray) -> BackendArray: ...


def get_unet_shapes(input_count: int, output_count: int, widths: Shape, block_levels: Shape) -> dict[str, Shape]:
    """Return the shape of each kernel and projection, with its outputs on the first axis.

    Args:
        input_count: Input images.
        output_count: Output images.
        widths: The channels of each level, from half resolution down.
        block_levels: The level of each residual block, in the order of evaluation.
    """
    shapes: dict[str, Shape] = {
        "head.kernel": (widths[0], 3, 3, 4 * input_count),
        "tail.kernel": (4 * output_count, 3, 3, widths[0]),
    }
    for index, level in enumerate(block_levels):
        for name in ("first", "second"):
            shapes[f"block{index}.{name}.kernel"] = (widths[level], 3, 3, widths[level])
    for level, (fine, coarse) in enumerate(pairwise(widths)):
        shapes[f"down{level}.projection"] = (coarse, 4 * fine)
        shapes[f"up{level}.projection"] = (4 * fine, coarse)
    return shapes


class UNet:
    """Args:
    weights: As `get_unet_shapes` says. A layer may also have a `.bias`.
    block_levels: The level of each residual block.
    backend: The library of the weights.
    """

    def __init__(self, weights: Mapping[str, BackendArray], block_levels: Shape, backend: Backend) -> None:
        self.backend = backend
        self._block_levels = block_levels
        self._weights = {
            name: backend.prepare_kernel(weight) if name.endswith("kernel") else weight
            for name, weight in weights.items()
        }

    def evaluate(self, inputs: BackendArray, modulations: Sequence[BackendArray] = ()) -> BackendArray:
        """Map `(batch, inputs, height, width)` to `(batch, outputs, height, width)`.

        `modulations` has the scales and shifts of each block's first layer. Without them, that layer has its bias.
        """
        xp = self.backend.namespace
        batch_size, _, height, width = inputs.shape
        pixels = self._pad_to_even(self.backend.to_feature_dtype(inputs), (2, 3))
        row_count = pixels.shape[2] // 2
        column_count = pixels.shape[3] // 2
        cells = xp.moveaxis(pixels.reshape(batch_size, -1, row_count, 2, column_count, 2), (2, 4), (1, 2))
        features = self._convolve(cells.reshape(batch_size, row_count, column_count, -1), "head")
        skips = []
        for index, (previous_level, level) in enumerate(pairwise((0, *self._block_levels))):
            if level > previous_level:
                skips.append(features)
                features = self._downsample(features, previous_level)
            elif level < previous_level:
                features = self._upsample(features, skips.pop(), level)
            name = f"block{index}.first"
            if modulations:
                activated = self.backend.convolve(features, self._weights[f"{name}.kernel"], modulations[index])
            else:
                activated = xp.relu(self._convolve(features, name))
            features = self._convolve(activated, f"block{index}.second", residual=features)
        cells = self._convolve(features, "tail").reshape(batch_size, row_count, column_count, -1, 2, 2)
        outputs = self.backend.to_float32(xp.moveaxis(cells, (1, 2), (2, 4)))
        return outputs.reshape(batch_size, -1, 2 * row_count, 2 * column_count)[..., :height, :width]

    def _downsample(self, features: BackendArray, level: int) -> BackendArray:
        features = self._pad_to_even(features, (1, 2))
        batch_size, height, width, _ = features.shape
        cells = self.backend.namespace.moveaxis(features.reshape(batch_size, height // 2, 2, width // 2, -1), 2, 3)
        return self._project(cells.reshape(batch_size, height // 2, width // 2, -1), f"down{level}")

    def _upsample(self, features: BackendArray, skip: BackendArray, level: int) -> BackendArray:
        batch_size, height, width, _ = features.shape
        cells = self._project(features, f"up{level}").reshape(batch_size, height, width, 2, -1)
        upsampled = self.backend.namespace.moveaxis(cells, 3, 2).reshape(batch_size, 2 * height, 2 * width, -1)
        return skip + upsampled[:, : skip.shape[1], : skip.shape[2]]

    def _convolve(self, features: BackendArray, name: str, residual: BackendArray | None = None) -> BackendArray:
        outputs = self.backend.convolve(features, self._weights[f"{name}.kernel"], residual=residual)
        return self._add_bias(outputs, name)

    def _project(self, features: BackendArray, name: str) -> BackendArray:
        matrix = self.backend.to_feature_dtype(self._weights[f"{name}.projection"])
        outputs = features.reshape(-1, features.shape[-1]) @ matrix.T
        return self._add_bias(outputs.reshape(*features.shape[:-1], -1), name)

    def _add_bias(self, features: BackendArray, name: str) -> BackendArray:
        bias = self._weights.get(f"{name}.bias")
        return features if bias is None else features + self.backend.to_feature_dtype(bias)

    def _pad_to_even(self, values: BackendArray, axes: tuple[int, int]) -> BackendArray:
        xp = self.backend.namespace
        for axis in axes:
            if values.shape[axis] % 2:
                edge = values[(slice(None),) * axis + (slice(1),)]
                values = xp.concat([values, xp.zeros_like(edge)], axis=axis)
        return values


def split_axis(length: int) -> list[tuple[slice, slice, slice]]:
    """Return each tile's input range with its margins, its output range, and that range within the input."""
    tile_count = -(-length // _MAX_TILE_SIDE)
    side = -(-length // (tile_count * _TILE_ALIGNMENT)) * _TILE_ALIGNMENT
    tiles = []
    for start in range(0, length, side):
        low = max(start - _TILE_MARGIN, 0)
        stop = min(start + side, length)
        tiles.append((slice(low, stop + _TILE_MARGIN), slice(start, stop), slice(start - low, stop - low)))
    return tiles
