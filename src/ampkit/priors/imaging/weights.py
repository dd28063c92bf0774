"""The arrays of an `ImagePrior`: the recurrent network's, and optionally its calibration and a plain denoiser."""

import numpy as np

from ampkit.backend.types import NamedArrays, Shape
from ampkit.priors.imaging.calibration import FEATURE_COUNT, HIDDEN_COUNT
from ampkit.priors.imaging.network import get_denoiser_shapes, get_recurrent_shapes

DENOISER_PREFIX = "white."
CALIBRATION_PREFIX = "calibration."
CALIBRATION_SHAPES: dict[str, Shape] = {
    "hidden.matrix": (HIDDEN_COUNT, FEATURE_COUNT),
    "hidden.bias": (HIDDEN_COUNT,),
    "output.matrix": (1, HIDDEN_COUNT),
    "output.bias": (1,),
}


def _get_optional_shapes() -> dict[str, dict[str, Shape]]:
    return {DENOISER_PREFIX: get_denoiser_shapes(), CALIBRATION_PREFIX: CALIBRATION_SHAPES}


def has_part(arrays: NamedArrays, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in arrays)


def get_array_shapes(arrays: NamedArrays) -> dict[str, Shape]:
    """Return the shape of each array that a prior with these `arrays` must have."""
    shapes = get_recurrent_shapes()
    for prefix, part in _get_optional_shapes().items():
        if has_part(arrays, prefix):
            shapes |= {prefix + name: shape for name, shape in part.items()}
    return shapes


def select_weights(arrays: NamedArrays, prefix: str) -> NamedArrays:
    """Return the float32 weights of the part with `prefix`, which is "" for the recurrent network."""
    names = _get_optional_shapes()[prefix] if prefix else get_recurrent_shapes()
    return {name: arrays[prefix + name].astype(np.float32) for name in names}


def migrate_arrays(arrays: NamedArrays) -> NamedArrays:
    """Give a denoiser that was saved without modulations ones of zero, with which it computes what it did."""
    shapes = get_array_shapes(arrays)
    added = [name for name in shapes if name.startswith(DENOISER_PREFIX) and "modulation" in name]
    if any(name in arrays for name in added):
        return arrays
    return arrays | {name: np.zeros(shapes[name], np.float16) for name in added}
