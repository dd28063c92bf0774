"""The frequencies of a stationary process."""

import numpy as np
from scipy import fft, ndimage

from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator

# The padding of each axis is its own length, up to the d-th root of this. More resolves narrower lines.
_MAX_PADDING_VOLUME = 512


class FourierGrid(Operator):
    """Maps Fourier coefficients on a padded periodic domain to the signal, which is the leading corner of that domain.

    The padding keeps the signal's ends independent, and lets a line lie between the signal's own frequencies. A real
    signal has Hartley coefficients, which are real, and a spectrum that is symmetric about the origin.

    Args:
        shape: The signal's shape.
        spatial_axes: The axes that are padded. Another axis, such as colour, is periodic at its own length.
        is_complex: Whether the signal is complex.
    """

    has_orthonormal_rows = True
    is_randomised = False
    thread_safe = True

    def __init__(self, shape: Shape, spatial_axes: tuple[int, ...], is_complex: bool) -> None:
        max_padding = round(_MAX_PADDING_VOLUME ** (1 / max(len(spatial_axes), 1)))
        padded_shape = list(shape)
        for axis in spatial_axes:
            padded_shape[axis] = fft.next_fast_len(shape[axis] + min(shape[axis], max_padding), real=True)
        super().__init__(tuple(padded_shape), int(np.prod(shape)))
        self.cropped_shape = shape
        self.spatial_axes = spatial_axes
        self.size = self.shape[1]
        self.field: np.dtype[np.inexact] = np.dtype(complex if is_complex else float)
        self.half = 1.0 if is_complex else 0.5  # The factor of a squared residual in a Gaussian log-density.
        self._batch_axes = tuple(range(1, len(shape) + 1))
        self._corner = (slice(None), *map(slice, shape))

    def _reshape(self, rows: Array) -> Array:
        return rows.reshape(-1, *self.signal_shape)

    def synthesize(self, coefficients: Array) -> Array:
        """Return `(batch, size)` values on the whole padded domain."""
        if self.field.kind != "c":
            return self.analyze(coefficients)
        return fft.ifftn(self._reshape(coefficients), axes=self._batch_axes, norm="ortho").reshape(coefficients.shape)

    def analyze(self, values: Array) -> Array:
        """The inverse of `synthesize`."""
        transformed = fft.fftn(self._reshape(values), axes=self._batch_axes, norm="ortho").reshape(values.shape)
        return transformed if self.field.kind == "c" else transformed.real - transformed.imag

    def apply(self, x: Array) -> Array:
        return self._reshape(self.synthesize(x))[self._corner].reshape(len(x), -1)

    def apply_adjoint(self, y: Array) -> Array:
        padded = np.zeros((len(y), *self.signal_shape), y.dtype)
        padded[self._corner] = y.reshape(-1, *self.cropped_shape)
        return self.analyze(padded.reshape(len(y), -1))

    def get_padded_indices(self) -> Array:
        """Return the flat index in the padded domain of each of the signal's entries."""
        return self._reshape(np.arange(self.size))[self._corner].ravel()

    def compute_lags(self, first: Array, second: Array) -> Array:
        """Return the flat index of each periodic difference between two sets of flat indices, as a matrix."""
        lags = np.zeros((len(first), len(second)), np.intp)
        coordinates = (np.unravel_index(indices, self.signal_shape) for indices in (first, second))
        for length, rows, columns in zip(self.signal_shape, *coordinates, strict=True):
            differences = rows[:, None] - columns
            lags *= length
            lags += np.where(differences < 0, differences + length, differences)
        return lags

    def symmetrize(self, powers: Array) -> Array:
        """For a real signal, average `(batch, size)` powers with those at the opposite frequencies."""
        if self.field.kind == "c":
            return powers
        mirrored = np.roll(np.flip(self._reshape(powers), self._batch_axes), 1, self._batch_axes)
        return np.asarray((powers + mirrored.reshape(powers.shape)) / 2)

    def smooth(self, powers: Array) -> Array:
        """Average `(batch, size)` powers over adjacent frequencies, as a Hann taper of the padded domain would."""
        smoothed = self._reshape(powers)
        for axis in self.spatial_axes:
            smoothed = ndimage.convolve1d(smoothed, [0.25, 0.5, 0.25], axis + 1, mode="wrap")
        return smoothed.reshape(powers.shape)
