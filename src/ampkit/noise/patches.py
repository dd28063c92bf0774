"""The patches of a frame that carry information about its noise."""

from typing import NamedTuple

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from ampkit.backend.types import Array
from ampkit.noise.model import NoiseModel

SIDE = 8
MIN_PATCH_COUNT = 4
_MAX_PATCH_COUNT = 1600  # They give the noise's standard deviation to about 0.5%.
# Where fewer of the varying patches vary in every row and column, the frame is a drawing or has very few photons.
# Its constant patches are then evidence too.
_MIN_NOISY_SHARE = 0.2
DCT_MATRIX = scipy.fft.dct(np.eye(SIDE), norm="ortho", axis=0)


class Patches(NamedTuple):
    levels: Array  # (patches,): their means.
    energies: Array  # (patches, SIDE² - 1): their squared DCT coefficients, without the constant one.
    independent_count: float  # Fewer than the patches where those overlap.


def select_patches(frames: Array, is_valid: Array | None = None) -> Patches:
    """Return evenly spread patches of `(..., height, width)` frames, without padding, clipped or invalid pixels."""
    if min(frames.shape[-2:]) < SIDE:
        return Patches(np.empty(0), np.empty((0, SIDE**2 - 1)), 0)
    stride = SIDE if frames.size >= _MAX_PATCH_COUNT * SIDE**2 // 4 else SIDE // 2

    def get_windows(values: Array) -> Array:
        return sliding_window_view(values, (SIDE, SIDE), (-2, -1))[..., ::stride, ::stride, :, :]

    windows = get_windows(frames)
    total = windows.size // SIDE**2
    # Random positions, as regular ones could fall on one column of the frames.
    chosen = np.random.default_rng(0).choice(total, min(total, 2 * _MAX_PATCH_COUNT), replace=False)
    indices = np.unravel_index(np.sort(chosen), windows.shape[:-2])
    patches = windows[indices].astype(float)
    if is_valid is not None:
        patches = patches[get_windows(is_valid)[indices].all((1, 2))]
    if len(patches):
        is_informative = ~_is_clipped_or_padded(patches)
        is_varying = np.ptp(patches, (1, 2)) > 0
        is_noisy = is_informative & np.ptp(patches, 1).all(1) & np.ptp(patches, 2).all(1)
        if is_noisy.sum() >= max(_MIN_NOISY_SHARE * is_varying.sum(), MIN_PATCH_COUNT):
            patches = patches[is_informative]
    patches = patches[np.linspace(0, len(patches) - 1, min(len(patches), _MAX_PATCH_COUNT)).astype(int)]
    levels = patches.mean((1, 2))
    coefficients = DCT_MATRIX @ (patches - levels[:, None, None]) @ DCT_MATRIX.T
    return Patches(levels, coefficients.reshape(-1, SIDE**2)[:, 1:] ** 2, len(patches) * (stride / SIDE) ** 2)


def _is_clipped_or_padded(patches: Array) -> Array:
    """Zeros are not clipped photon counts, so at the low end only a whole row or column of one value counts."""
    highest = patches.max()
    is_excluded: Array = (patches == highest).sum((1, 2)) > 1
    for value in (patches.min(), 0):
        is_equal = patches == value
        is_excluded |= is_equal.all(1).any(1) | is_equal.all(2).any(1)
    return is_excluded


def find_noiseless_pixels(frames: Array, noise: NoiseModel) -> Array:
    """Return where `(..., height, width)` frames are constant over a patch that `noise` would vary."""
    is_equal = frames[..., 1:, 1:] == frames[..., :-1, 1:]
    is_equal &= frames[..., 1:, 1:] == frames[..., 1:, :-1]
    is_constant = np.zeros(frames.shape, bool)
    is_constant[..., 1:, 1:] = is_equal
    if not is_equal.any():
        return is_constant
    # Counts are constant by chance where their variance is far below the square of their step.
    steps = abs(np.diff(frames[..., :: max(1, frames.shape[-2] // 16), :]))
    variances = noise.gain * frames + noise.intercept
    is_constant &= (variances > steps.min(where=steps > 0, initial=np.inf) ** 2 / 4) | (variances < -(noise.gain**2))
    cores = ndimage.minimum_filter(is_constant, 5, axes=(-2, -1))
    # The window reaches one further, as each pixel was compared with the ones before it.
    return ndimage.maximum_filter(cores, 6, origin=-1, axes=(-2, -1))
