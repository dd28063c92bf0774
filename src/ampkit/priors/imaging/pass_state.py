"""The recurrent network's state between passes.

Images are `(batch, planes, height, width)` float32 arrays, and scalars `(batch, 1, 1, 1)`. A complex image has two
planes, and every variance is per plane. The operator is scaled so that the mean eigenvalue of AᴴA is 1.
"""

from math import log
from typing import NamedTuple

from ampkit.priors.imaging.planes import compute_plane_mean
from ampkit.priors.unet import Backend, BackendArray

_INITIAL_GAIN = 3.0
_MEAN_RIDGE = 0.01  # Keeps the initial constant near zero where the operator hardly measures it.


class PassContext(NamedTuple):
    """What stays fixed during a run."""

    plane_mask: BackendArray  # (batch, planes, 1, 1): 1 for the planes in use.
    plane_count: BackendArray
    probe: BackendArray  # Random ±1 entries, whose response shows the network what the operator does not measure.
    rate: BackendArray  # Real measurements per real unknown.
    known_noise_std: BackendArray  # Negative where the noise is to be estimated.


class PassState(NamedTuple):
    mean: BackendArray
    variance: BackendArray
    noise_std: BackendArray  # The network's estimate, even where the noise is known.
    log_gain: BackendArray  # Of the next linear step: its prior variance over the noise variance.
    is_initial: BackendArray  # 1 before the first pass, then 0.
    # The rest are in luminance and chrominance.
    rotated_variance: BackendArray
    extrapolation: BackendArray  # The last correction with its memory terms.
    correction: BackendArray
    change: BackendArray  # Of the mean, in the last pass.


class LinearResponse(NamedTuple):
    """The linear step's output. With S = (AᴴA + I / gain)⁻¹ Aᴴ and r = y - A mean:"""

    correction: BackendArray  # S r.
    observed_probe: BackendArray  # S A probe.
    residual_power: BackendArray  # The mean square of r.
    corrected_power: BackendArray  # The mean square of r - A S r.


def create_initial_state(
    backend: Backend, context: PassContext, adjoint_y: BackendArray, normal_ones: BackendArray
) -> PassState:
    """Start each real plane at its least-squares constant, given Aᴴ y and AᴴA 1, and a complex image at zero."""
    xp = backend.namespace
    level = compute_plane_mean(adjoint_y) / (compute_plane_mean(normal_ones) + _MEAN_RIDGE)
    ones = xp.ones_like(adjoint_y)
    zeros = xp.zeros_like(adjoint_y)
    one = xp.ones_like(context.rate)
    mean = level * (context.plane_count != 2) * context.plane_mask * ones
    return PassState(mean, ones, one, one * log(_INITIAL_GAIN), one, ones, zeros, zeros, zeros)


def compute_image_mean(values: BackendArray, context: PassContext) -> BackendArray:
    """Return the mean over each image's planes in use."""
    return (compute_plane_mean(values) * context.plane_mask).sum(1)[:, None] / context.plane_count
