"""Multi-coil MRI: coil sensitivities, then Cartesian or non-Cartesian Fourier samples."""

from functools import cached_property
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.threads import parallel_map
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.fft import build_circulant_inverse, compute_fft
from ampkit.operators.nonuniform import NonuniformFourier
from ampkit.operators.selection import Selection


class Sense(Operator):
    """The centred, orthonormal Fourier transform of `maps * x`, sampled. The signal is complex.

    The measurements are `(coils, samples)`, flattened: `kspace[:, mask].ravel()` for Cartesian samples.

    Args:
        maps: `(coils, *shape)` coil sensitivities.
        mask: True where centred k-space is sampled. It broadcasts to `shape`. None samples everything.
        coordinates: Non-Cartesian sample positions, as `NonuniformFourier` takes them, instead of `mask`.

    Raises:
        ValueError: If the shapes do not match, `maps` or `mask` is all zeros, or `mask` comes with `coordinates`.
    """

    is_complex = complex_signal = True
    is_randomised = False

    def __init__(self, maps: Any, mask: Any = None, coordinates: Any = None) -> None:
        values = checks.check_array("maps", maps)
        if values.ndim < 2:
            raise ValueError(f"maps must have shape (coils, height, width), got {values.shape}")
        if not values.any():
            raise ValueError("maps must have a non-zero entry, got all zeros")
        if mask is not None and coordinates is not None:
            raise ValueError("mask and coordinates are alternatives: give one of them, got both")
        self.maps = np.array(values, np.result_type(values, np.complex64), order="C")
        self._maps, self._conjugate_maps = Constant(self.maps), Constant(self.maps.conj())
        shape, self._support = values.shape[1:], Constant(self.maps.any(0).ravel().astype(np.float32))
        self._fourier = _CenteredFourier(shape, mask) if coordinates is None else NonuniformFourier(shape, coordinates)
        super().__init__(shape, len(values) * self._fourier.shape[0])

    def apply(self, x: Array) -> Array:
        xp = get_namespace(x)
        images = xp.reshape(x, (-1, 1, *self.signal_shape)) * self._maps.match(x)
        samples: Array = xp.reshape(self._fourier.apply(xp.reshape(images, (-1, self.shape[1]))), (x.shape[0], -1))
        return samples

    def apply_adjoint(self, y: Array) -> Array:
        xp = get_namespace(y)
        images = self._fourier.apply_adjoint(xp.reshape(y, (-1, self._fourier.shape[0])))
        combined = xp.sum(xp.reshape(images, (-1, *self.maps.shape)) * self._conjugate_maps.match(y), axis=1)
        signals: Array = xp.reshape(combined, (y.shape[0], -1))
        return signals

    def apply_normal(self, x: Array) -> Array:
        xp = get_namespace(x)
        maps, conjugates = (
            xp.reshape(constant.match(x), (-1, self.shape[1])) for constant in (self._maps, self._conjugate_maps)
        )

        if xp is not np:
            images = self._fourier.apply_normal(xp.reshape(x[:, None, :] * maps, (-1, self.shape[1])))
            return xp.sum(xp.reshape(images, (-1, *maps.shape)) * conjugates, axis=1)

        def apply_coil(coil: int) -> Array:  # One coil at a time stays in the cache.
            images = self._fourier.apply_normal(x * maps[coil, :])
            images *= conjugates[coil, :]
            return images

        total, *others = parallel_map(apply_coil, range(len(self.maps)))
        for images in others:
            total += images
        return total

    @cached_property
    def _circulant_spectrum(self) -> Array | None:
        # Cartesian samples have a density of 0 or 1, so there is no spread of densities to precondition.
        fourier = self._fourier
        return fourier.compute_circulant_spectrum(self.maps) if isinstance(fourier, NonuniformFourier) else None

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        if self._circulant_spectrum is None:
            return None
        inverse = build_circulant_inverse(self._circulant_spectrum + ridge, self.signal_shape, is_real=False)
        return lambda x: inverse(x) * self._support.match(x)  # The solution is zero elsewhere, so the iterates are too.


class _CenteredFourier(Operator):
    """`fftshift(fftn(ifftshift(x), norm="ortho"))[mask]`, with the shifts folded into indices and phases."""

    def __init__(self, shape: Shape, mask: Any) -> None:
        is_sampled = check_sampling_mask(np.ones(shape, bool) if mask is None else mask, shape)
        frequencies = np.argwhere(is_sampled) - np.floor_divide(shape, 2)
        super().__init__(shape, len(frequencies))
        self._selection = Selection(np.ravel_multi_index(tuple(frequencies.T), shape, mode="wrap"), self.shape[1])
        self._phases = Constant(np.exp(2j * np.pi * (frequencies @ (np.floor_divide(shape, 2) / shape))))
        # Along an axis on which the mask is constant, the FFT and its inverse cancel in AᴴA.
        self._masked_axes = tuple(axis + 1 for axis in range(len(shape)) if np.diff(is_sampled, axis=axis).any())
        self._weights = Constant(np.fft.ifftshift(is_sampled).astype(np.complex64))

    def apply(self, x: Array) -> Array:
        xp = get_namespace(x)
        images = xp.reshape(x, (-1, *self.signal_shape))
        spectra = xp.reshape(compute_fft("fftn", images, range(1, images.ndim), norm="ortho"), x.shape)
        return self._selection.gather(spectra) * self._phases.match(x)

    def apply_adjoint(self, y: Array) -> Array:
        xp = get_namespace(y)
        spectra = xp.reshape(self._selection.scatter(y * xp.conj(self._phases.match(y))), (-1, *self.signal_shape))
        images = compute_fft("ifftn", spectra, range(1, spectra.ndim), norm="ortho")
        signals: Array = xp.reshape(images, (y.shape[0], -1))
        return signals

    def apply_normal(self, x: Array) -> Array:
        xp = get_namespace(x)
        axes = self._masked_axes or (1,)
        spectra = compute_fft("fftn", xp.reshape(x, (-1, *self.signal_shape)), axes)
        spectra *= self._weights.match(x)
        signals: Array = xp.reshape(compute_fft("ifftn", spectra, axes), x.shape)
        return signals


def check_sampling_mask(mask: Any, shape: Shape) -> Array:
    """Validate a k-space sampling mask, and return it as a boolean array of `shape`."""
    values = checks.check_array("mask", mask)
    if not np.isin(values, (0, 1)).all():
        raise ValueError(f"mask must be boolean, or hold only 0 and 1, got values up to {abs(values).max():g}")
    while values.ndim > len(shape) and len(values) == 1:
        values = values[0]
    try:
        is_sampled = np.broadcast_to(values != 0, shape)
    except ValueError:
        raise ValueError(f"mask must broadcast to the k-space shape {shape}, got shape {np.shape(mask)}") from None
    if not is_sampled.any():
        raise ValueError("mask must select at least one k-space sample, but it hides everything")
    return is_sampled
