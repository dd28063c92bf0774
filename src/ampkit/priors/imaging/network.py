"""The two networks of an `ImagePrior`: each is a U-Net that an embedding steers."""

from collections.abc import Mapping
from itertools import product

from ampkit.backend.types import Shape
from ampkit.priors.unet import Backend, BackendArray, UNet, get_unet_shapes, split_axis

WIDTHS = (64, 128, 192)  # Channels at 1/2, 1/4 and 1/8 of the resolution.
STRIDE = 2 ** len(WIDTHS)
BLOCK_LEVELS = (0, 0, 1, 2, 1, 0, 0)
MAX_PLANE_COUNT = 3
INPUT_COUNT = 8
OUTPUT_COUNT = 4
STATISTIC_COUNT = 24  # The controller's inputs.
CONTROL_COUNT = 9  # Its outputs.
NOISE_FEATURE_COUNT = 6  # The denoiser's embedding.
_CONTROLLER_WIDTH = 96
_MAX_BATCH_PIXELS = 1 << 16  # Smaller batches stay in the cache, and larger ones amortise the interpreter.


def get_denoiser_shapes(embedding_width: int = NOISE_FEATURE_COUNT) -> dict[str, Shape]:
    """Return the shape of each weight of the plain denoiser. Matrices have their outputs on the first axis."""
    shapes = get_unet_shapes(INPUT_COUNT, OUTPUT_COUNT, WIDTHS, BLOCK_LEVELS)
    for index, level in enumerate(BLOCK_LEVELS):
        shapes |= _get_dense_shapes(f"block{index}.modulation", 2 * WIDTHS[level], embedding_width)
    return shapes


def get_recurrent_shapes() -> dict[str, Shape]:
    """Return the shape of each weight of the recurrent network, which adds a controller."""
    return (
        get_denoiser_shapes(_CONTROLLER_WIDTH)
        | _get_dense_shapes("controller0", _CONTROLLER_WIDTH, STATISTIC_COUNT)
        | _get_dense_shapes("controller1", _CONTROLLER_WIDTH, _CONTROLLER_WIDTH)
        | _get_dense_shapes("controller2", CONTROL_COUNT, _CONTROLLER_WIDTH + STATISTIC_COUNT)
    )


def _get_dense_shapes(name: str, output_count: int, input_count: int) -> dict[str, Shape]:
    return {f"{name}.matrix": (output_count, input_count), f"{name}.bias": (output_count,)}


class Network:
    """Args:
    weights: Arrays of the backend's library, shaped as `get_denoiser_shapes` or `get_recurrent_shapes` says.
    backend: The array library.
    """

    def __init__(self, weights: Mapping[str, BackendArray], backend: Backend) -> None:
        self.backend = backend
        self._weights = weights
        self._unet = UNet(weights, BLOCK_LEVELS, backend)

    def compute_controls(self, statistics: BackendArray) -> tuple[BackendArray, BackendArray]:
        """Map `(..., STATISTIC_COUNT)` statistics to `(..., CONTROL_COUNT)` controls and the U-Net's embedding."""
        embedding = self._activate(self._apply_dense("controller0", statistics))
        embedding = self._activate(self._apply_dense("controller1", embedding))
        features = self.backend.namespace.concat([embedding, statistics], axis=-1)
        return self._apply_dense("controller2", features), embedding

    def evaluate(self, inputs: list[BackendArray], embedding: BackendArray) -> BackendArray:
        """Map `INPUT_COUNT` arrays of `(planes, height, width)` to `(planes, OUTPUT_COUNT, height, width)`."""
        height, width = inputs[0].shape[1:]
        stacked = _pad_to_stride(self.backend, self.backend.namespace.stack(inputs, axis=1))
        modulations = [self._apply_dense(f"block{index}.modulation", embedding) for index in range(len(BLOCK_LEVELS))]
        return self._unet.evaluate(stacked, modulations)[..., :height, :width]

    def _apply_dense(self, name: str, values: BackendArray) -> BackendArray:
        return values @ self._weights[f"{name}.matrix"].T + self._weights[f"{name}.bias"]

    def _activate(self, values: BackendArray) -> BackendArray:
        """SiLU, in a form that cannot overflow."""
        return values * (1 + self.backend.namespace.tanh(values / 2)) / 2


class TiledNetwork(Network):
    """For inference: it evaluates a few planes or one tile at a time, so that its memory is bounded."""

    def evaluate(self, inputs: list[BackendArray], embedding: BackendArray) -> BackendArray:
        xp = self.backend.namespace
        plane_count, height, width = inputs[0].shape
        outputs = xp.empty((plane_count, OUTPUT_COUNT, height, width), dtype=xp.float32, device=inputs[0].device)
        is_host = str(inputs[0].device) == "cpu"
        batch_size = max(1, (_MAX_BATCH_PIXELS if is_host else 64 * _MAX_BATCH_PIXELS) // (height * width))
        for start, rows, columns in product(range(0, plane_count, batch_size), split_axis(height), split_axis(width)):
            planes = slice(start, start + batch_size)
            tile = super().evaluate([values[planes, rows[0], columns[0]] for values in inputs], embedding[planes])
            outputs[planes, :, rows[1], columns[1]] = tile[:, :, rows[2], columns[2]]
        return outputs


def _pad_to_stride(backend: Backend, values: BackendArray) -> BackendArray:
    """Mirror the last two axes up to multiples of the network's stride."""
    for axis in (-2, -1):
        length = values.shape[axis]
        if length % STRIDE:
            mirrored = [max(length - 1 - offset, 0) for offset in range(-length % STRIDE)]
            padding = values[..., mirrored, :] if axis == -2 else values[..., mirrored]
            values = backend.namespace.concat([values, padding], axis=axis)
    return values
