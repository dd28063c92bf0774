"""Multi-coil MRI: coil sensitivities, then Cartesian or non-Cartesian Fourier samples."""

from copy import copy
from functools import cached_property, reduce
from math import ceil, prod
from operator import iadd
from typing import Any, Self

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import square_magnitude
from ampkit.backend.devices import Constant, get_namespace
from ampkit.backend.threads import parallel_map, split_range
from ampkit.backend.types import Array, Shape
from ampkit.operators.base import Operator
from ampkit.operators.conjugate_gradient import LinearMap
from ampkit.operators.fft import CirculantFilter, compute_fft
from ampkit.operators.nonuniform import NonuniformFourier
from ampkit.operators.selection import Selection

_COIL_GROUP_SIZE = 1 << 16  # Entries of the coil images that are transformed together, and stay in the cache.
_PRECONDITIONER_FLOOR = 0.3  # Of the mean eigenvalue. Without it, unsampled frequencies double the iterations.


class Sense(Operator):
    """The centred, orthonormal Fourier transform of `maps * x`, sampled. The signal is complex.

    The measurements are `(coils, samples)`, flattened: `kspace[:, mask].ravel()` for Cartesian samples.

    Args:
        maps: `(coils, *shape)` coil sensitivities.
        mask: True where centred k-space is sampled. It broadcasts to `shape`. None samples everything.
        coordinates: Non-Cartesian sample positions, as `NonuniformFourier` takes them, instead of `mask`.
        has_sets: Whether `maps` is `(sets, coils, *shape)`. The signal then has one image for each set on its first
            axis, and a coil measures their sum.
        phase: Factors of magnitude one that multiply the signal. Unlike `maps`, they need not be smooth for the
            preconditioner to work.

    Raises:
        ValueError: If the shapes do not match, `maps` or `mask` is all zeros, or `mask` comes with `coordinates`.
    """

    is_complex = complex_signal = True
    is_randomised = False

    def __init__(
        self, maps: Any, mask: Any = None, coordinates: Any = None, *, has_sets: bool = False, phase: Any = 1.0
    ) -> None:
        values = checks.check_array("maps", maps)
        if values.ndim < 2 + has_sets:
            raise ValueError(f"maps must have shape ({'sets, ' * has_sets}coils, height, width), got {values.shape}")
        if not values.any():
            raise ValueError("maps must have a non-zero entry, got all zeros")
        self.maps = np.array(values, np.result_type(values, np.complex64), order="C")
        self._image_shape = values.shape[1 + has_sets :]
        phase = np.broadcast_to(phase, np.delete(values.shape, int(has_sets))).astype(self.maps.dtype)
        flat_maps = (self.maps * np.expand_dims(phase, int(has_sets))).reshape(
            -1, values.shape[int(has_sets)], prod(self._image_shape)
        )
        self._set_count, self._coil_count, _ = flat_maps.shape
        self._maps = Constant(flat_maps)
        self._conjugate_maps = Constant(flat_maps.conj())
        # The solution is zero where the maps are, so the preconditioner keeps the iterates zero there too.
        self._supported_phase = Constant((phase * self.maps.any(int(has_sets))).reshape(-1, *self._image_shape))
        self._mean_power = float(square_magnitude(flat_maps).sum(dtype=float)) / flat_maps[:, 0].size
        self._set_sampling(mask, coordinates, has_sets)

    def _set_sampling(self, mask: Any, coordinates: Any, has_sets: bool) -> None:
        if mask is not None and coordinates is not None:
            raise ValueError("mask and coordinates are alternatives: give one of them, got both")
        shape = self._image_shape
        self._fourier = _CenteredFourier(shape, mask) if coordinates is None else NonuniformFourier(shape, coordinates)
        signal_shape = (self._set_count, *shape) if has_sets else shape
        super().__init__(signal_shape, self._coil_count * self._fourier.shape[0], 0 if has_sets else None)

    def replace_sampling(self, mask: Any = None, coordinates: Any = None) -> Self:
        """Return the operator of other samples, such as another frame's, which shares these maps' memory."""
        operator = copy(self)
        vars(operator).pop("circulant_spectrum", None)
        operator._set_sampling(mask, coordinates, self.channel_axis is not None)
        return operator

    @property
    def sampling_rate(self) -> float:
        """Samples of each coil for each pixel."""
        return self._fourier.shape[0] / self._fourier.shape[1]

    @property
    def mean_column_power(self) -> float:
        return self._mean_power * self.sampling_rate

    def _expand_coils(self, x: Array, coils: slice) -> Array:
        """Signals as `(batch * coils, pixels)` coil images."""
        xp = get_namespace(x)
        maps = self._maps.match(x)
        images = xp.reshape(x, (x.shape[0], self._set_count, 1, -1))
        total = reduce(iadd, (images[:, index, ...] * maps[index, coils, :] for index in range(self._set_count)))
        rows: Array = xp.reshape(total, (-1, self._fourier.shape[1]))
        return rows

    def _combine_coils(self, rows: Array, coils: slice) -> Array:
        """The adjoint of `_expand_coils`."""
        xp = get_namespace(rows)
        products = xp.reshape(rows, (-1, 1, coils.stop - coils.start, rows.shape[1]))
        products = products * self._conjugate_maps.match(rows)[:, coils, :]
        total = products[:, :, 0, :] if products.shape[2] == 1 else xp.sum(products, axis=2)
        signals: Array = xp.reshape(total, (products.shape[0], -1))
        return signals

    def apply(self, x: Array) -> Array:
        samples = self._fourier.apply(self._expand_coils(x, slice(0, self._coil_count)))
        rows: Array = get_namespace(x).reshape(samples, (x.shape[0], -1))
        return rows

    def apply_adjoint(self, y: Array) -> Array:
        images = self._fourier.apply_adjoint(get_namespace(y).reshape(y, (-1, self._fourier.shape[0])))
        return self._combine_coils(images, slice(0, self._coil_count))

    def apply_normal(self, x: Array) -> Array:
        def apply_coils(coils: slice) -> Array:
            return self._combine_coils(self._fourier.apply_normal(self._expand_coils(x, coils)), coils)

        if get_namespace(x) is not np:
            return apply_coils(slice(0, self._coil_count))
        group_count = ceil(len(x) * self._coil_count * self._fourier.shape[1] / _COIL_GROUP_SIZE)
        total: Array = reduce(iadd, parallel_map(apply_coils, split_range(self._coil_count, group_count)))
        return total

    @cached_property
    def circulant_spectrum(self) -> Array:
        """The eigenvalues of the circulant matrix nearest to AᴴA, for the first set and without `phase`."""
        return self._fourier.compute_circulant_spectrum(self.maps if self.channel_axis is None else self.maps[0])

    def build_preconditioner(self, ridge: float) -> LinearMap | None:
        # Cartesian samples have a density of 0 or 1, so there is no spread of densities to precondition.
        if isinstance(self._fourier, _CenteredFourier):
            return None
        return self.build_circulant_preconditioner(self.circulant_spectrum[None], ridge)

    def build_circulant_preconditioner(self, spectra: Array, ridge: float) -> LinearMap:
        """Divide by `spectra + ridge`, on rows that hold one signal of this operator for each of the `spectra`."""
        floors = _PRECONDITIONER_FLOOR * spectra.mean(tuple(range(1, spectra.ndim)), keepdims=True)
        inverse = CirculantFilter(1 / (spectra + floors + ridge)[:, None], self._image_shape, is_real=False)

        def precondition(x: Array) -> Array:
            xp = get_namespace(x)
            phase = self._supported_phase.match(x)
            images = xp.reshape(x, (x.shape[0], len(spectra), *phase.shape))
            rows: Array = xp.reshape(inverse.apply(images * phase) * xp.conj(phase), x.shape)
            return rows

        return precondition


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
        images = compute_fft("ifftn", spectra, range(1, spectra.ndim), norm="ortho", overwrite_x=True)
        signals: Array = xp.reshape(images, (y.shape[0], -1))
        return signals

    def apply_normal(self, x: Array) -> Array:
        xp = get_namespace(x)
        axes = self._masked_axes or (1,)
        spectra = compute_fft("fftn", xp.reshape(x, (-1, *self.signal_shape)), axes)
        spectra *= self._weights.match(x)
        signals: Array = xp.reshape(compute_fft("ifftn", spectra, axes, overwrite_x=True), x.shape)
        return signals

    def compute_circulant_spectrum(self, maps: Array) -> Array:
        """The mask correlated with the power spectrum of `(coils, *shape)` maps."""
        axes = range(-len(self.signal_shape), 0)
        power = square_magnitude(compute_fft("fftn", maps, axes, norm="forward")).sum(0)
        product = compute_fft("fftn", self._weights.values, axes) * compute_fft("fftn", power, axes).conj()
        return np.maximum(compute_fft("ifftn", product, axes).real, 0)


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
