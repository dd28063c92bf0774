"""The arrays of an `ImagePrior`: the recurrent network's, and optionally those of a plain denoiser."""

import numpy as np

from ampkit.backend.types import NamedArrays, Shape
from ampkit.priors.imaging.network import get_denoiser_shapes, get_recurrent_shapes

DENOISER_PREFIX = "white."


def has_denoiser(arrays: NamedArrays) -> bool:
    return any(name.startswith(DENOISER_PREFIX) for name in arrays)


def get_array_shapes(arrays: NamedArrays) -> dict[str, Shape]:
    """Return the shape of each array that a prior with these `arrays` must have."""
    denoiser_shapes = get_denoiser_shapes() if has_denoiser(arrays) else {}
    return get_recurrent_shapes() | {DENOISER_PREFIX + name: shape for name, shape in denoiser_shapes.items()}


def select_weights(arrays: NamedArrays, prefix: str) -> NamedArrays:
    """Return the float32 weights of the denoiser for its prefix, and of the recurrent network for ""."""
    names = get_denoiser_shapes() if prefix else get_recurrent_shapes()
    return {name: arrays[prefix + name].astype(np.float32) for name in names}


def migrate_arrays(arrays: NamedArrays) -> NamedArrays:
    """Give a denoiser that was saved without modulations ones of zero, with which it computes what it did."""
    shapes = get_array_shapes(arrays)
    added = [name for name in shapes if name.startswith(DENOISER_PREFIX) and "modulation" in name]
    if any(name in arrays for name in added):
        return arrays
    return arrays | {name: np.zeros(shapes[name], np.float16) for name in added}
