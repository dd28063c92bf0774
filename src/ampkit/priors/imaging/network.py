"""The image network, written once for NumPy and PyTorch. Features are `(batch, height, width, channels)`."""

from itertools import pairwise
from types import ModuleType
from typing import Any, Protocol

from ampkit.backend.types import Shape

BackendArray = Any  # A NumPy array or a PyTorch tensor, which have no static type in common.

WIDTHS = (64, 128, 192)  # Channels at 1/2, 1/4 and 1/8 of the resolution.
STRIDE = 2 ** len(WIDTHS)
BLOCK_LEVELS = (0, 0, 1, 2, 1, 0, 0)  # The resolution level of each residual block, in the order of evaluation.
MAX_PLANE_COUNT = 3
INPUT_COUNT, OUTPUT_COUNT = 8, 4  # Per pixel.
STATISTIC_COUNT, CONTROL_COUNT = 24, 9  # The controller's inputs and outputs.
_EMBEDDING_WIDTH = 96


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


def get_weight_shapes() -> dict[str, Shape]:
    """Return the shape of each weight. Matrices and kernels have their outputs on the first axis."""
    shapes: dict[str, Shape] = {
        "head.kernel": (WIDTHS[0], 3, 3, 4 * INPUT_COUNT),
        "tail.kernel": (4 * OUTPUT_COUNT, 3, 3, WIDTHS[0]),
    }
    dense_layers = {
        "controller0": (_EMBEDDING_WIDTH, STATISTIC_COUNT),
        "controller1": (_EMBEDDING_WIDTH, _EMBEDDING_WIDTH),
        "controller2": (CONTROL_COUNT, _EMBEDDING_WIDTH + STATISTIC_COUNT),
    }
    for index, level in enumerate(BLOCK_LEVELS):
        width = WIDTHS[level]
        shapes[f"block{index}.first.kernel"] = shapes[f"block{index}.second.kernel"] = (width, 3, 3, width)
        dense_layers[f"block{index}.modulation"] = (2 * width, _EMBEDDING_WIDTH)
    for level, (fine, coarse) in enumerate(pairwise(WIDTHS)):
        shapes[f"down{level}.projection"], shapes[f"up{level}.projection"] = (coarse, 4 * fine), (4 * fine, coarse)
    for name, shape in dense_layers.items():
        shapes[f"{name}.matrix"], shapes[f"{name}.bias"] = shape, shape[:1]
    return shapes


class Network:
    """A U-Net that cleans one plane, and a small dense controller that steers it and the iteration.

    Args:
        weights: Arrays of the backend's library, shaped as `get_weight_shapes` says.
        backend: The array library.
    """

    def __init__(self, weights: dict[str, BackendArray], backend: Backend) -> None:
        self.backend = backend
        self.weights = {
            name: backend.prepare_kernel(weight) if weight.ndim == 4 else weight for name, weight in weights.items()
        }

    def compute_controls(self, statistics: BackendArray) -> tuple[BackendArray, BackendArray]:
        """Map `(..., STATISTIC_COUNT)` statistics to `(..., CONTROL_COUNT)` controls and the U-Net's embedding."""
        embedding = self._activate(self._apply_dense("controller0", statistics))
        embedding = self._activate(self._apply_dense("controller1", embedding))
        controls = self._apply_dense("controller2", self.backend.namespace.concat([embedding, statistics], axis=-1))
        return controls, embedding

    def evaluate(self, inputs: BackendArray, embedding: BackendArray | None) -> BackendArray:
        """Map `(planes, INPUT_COUNT, height, width)` to `OUTPUT_COUNT` images. Both sides are multiples of `STRIDE`."""
        backend, weights, xp = self.backend, self.weights, self.backend.namespace
        batch_size, _, height, width = inputs.shape

        def project(features: BackendArray, name: str) -> BackendArray:
            flat = features.reshape(-1, features.shape[-1]) @ backend.to_feature_dtype(weights[f"{name}.projection"]).T
            return flat.reshape(*features.shape[:-1], -1)

        pixels = backend.to_feature_dtype(inputs).reshape(batch_size, -1, height // 2, 2, width // 2, 2)
        pixels = xp.moveaxis(pixels, (2, 4), (1, 2)).reshape(batch_size, height // 2, width // 2, -1)
        features, skips = backend.convolve(pixels, weights["head.kernel"]), []
        for index, (previous_level, level) in enumerate(pairwise((0, *BLOCK_LEVELS))):
            rows, columns = features.shape[1:3]
            if level > previous_level:
                skips.append(features)
                cells = xp.moveaxis(features.reshape(batch_size, rows // 2, 2, columns // 2, -1), 2, 3)
                features = project(cells.reshape(batch_size, rows // 2, columns // 2, -1), f"down{previous_level}")
            elif level < previous_level:
                cells = project(features, f"up{level}").reshape(batch_size, rows, columns, 2, -1)
                features = skips.pop() + xp.moveaxis(cells, 3, 2).reshape(batch_size, 2 * rows, 2 * columns, -1)
            if embedding is None:  # A plain denoiser has no controller.
                modulation = xp.zeros_like(xp.concat([features[:, 0, 0]] * 2, axis=1))
            else:
                modulation = self._apply_dense(f"block{index}.modulation", embedding)
            activated = backend.convolve(features, weights[f"block{index}.first.kernel"], modulation=modulation)
            features = backend.convolve(activated, weights[f"block{index}.second.kernel"], residual=features)
        outputs = backend.convolve(features, weights["tail.kernel"])
        outputs = xp.moveaxis(outputs.reshape(batch_size, height // 2, width // 2, -1, 2, 2), (1, 2), (2, 4))
        return backend.to_float32(outputs).reshape(batch_size, OUTPUT_COUNT, height, width)

    def _apply_dense(self, name: str, values: BackendArray) -> BackendArray:
        return values @ self.weights[f"{name}.matrix"].T + self.weights[f"{name}.bias"]

    def _activate(self, values: BackendArray) -> BackendArray:
        """SiLU, in a form that cannot overflow."""
        return values * (1 + self.backend.namespace.tanh(values / 2)) / 2
