"""Training data of a network: the examples normalised, split, and for photographs cropped and rotated."""

import numpy as np

from ampkit.backend.types import Array
from ampkit.priors.examples import Examples

_CROP_SIZE = 64  # Context per crop against crops per batch.
_MAX_VALIDATION_ENTRIES = 400_000  # Precision of the validation error against its time.


class TrainingData:
    """Examples with zero mean and unit variance, split into a `validation` array and a source of batches."""

    def __init__(self, examples: Examples, stationary: bool, batch_size: int, seed: int) -> None:
        self.examples, self.stationary, self.batch_size = examples, stationary, batch_size
        self.offset, self.unit = float(examples.mean.mean()), examples.scale
        order = np.random.default_rng(seed).permutation(examples.count)
        count = max(1, min(examples.count // (40 if stationary else 10), _MAX_VALIDATION_ENTRIES // examples.size))
        self.training_indices = order[count:]
        self.validation = self._read_normalized(np.sort(order[:count]))

    def _read_normalized(self, indices: Array) -> Array:
        values = (self.examples.read_rows(indices) - self.offset) / self.unit
        return values.astype(np.float32).reshape(-1, *self.examples.shape)

    def draw_batch(self, rng: np.random.Generator) -> Array:
        """Return `batch_size` training examples, as float32."""
        indices, inverse = np.unique(rng.choice(self.training_indices, self.batch_size), return_inverse=True)
        batch = self._read_normalized(indices)[inverse]
        if not self.stationary:
            return batch
        size, crops = min(_CROP_SIZE, *self.examples.shape), []
        for image in batch:
            top, left = (rng.integers(length - size + 1) for length in image.shape)
            crop = np.rot90(image[top : top + size, left : left + size], int(rng.integers(4)))
            crops.append(crop.T if rng.integers(2) else crop)
        return np.stack(crops)
