"""Small helpers for batches whose rows are signals. They take arrays of any library, on any device."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ampkit.backend.devices import get_device, get_namespace, is_numpy, map_arrays
from ampkit.backend.types import Array, Shape

# Added to a divisor that may be zero. Its reciprocal leaves room for ordinary factors in that precision.
TINY_SINGLE = float(np.finfo(np.float32).tiny / np.finfo(np.float32).eps)
TINY_DOUBLE = float(np.finfo(np.float64).tiny / np.finfo(np.float64).eps)
_DEVICE_CHECK_INTERVAL = 4  # Longer saves transfers, and wastes more iterations.


def is_complex_array(values: Array) -> bool:
    """Return whether `values` has a complex dtype."""
    return np.iscomplexobj(values) if is_numpy(values) else "complex" in str(values.dtype)


def as_real(values: Array) -> Array:
    """Complex rows with real and imaginary parts interleaved; real rows as they are."""
    if not is_complex_array(values):
        return values
    if (xp := get_namespace(values)) is np:
        return np.ascontiguousarray(values).view(values.real.dtype)
    return xp.reshape(xp.stack([xp.real(values), xp.imag(values)], axis=-1), (*values.shape[:-1], -1))


def as_complex(values: Array) -> Array:
    """The inverse of `as_real`."""
    if is_numpy(values):
        return np.ascontiguousarray(values).view(np.result_type(values, np.complex64))
    return values[..., 0::2] + 1j * values[..., 1::2]


def square_magnitude(values: Array) -> Array:
    if not is_complex_array(values):
        return values * values
    xp = get_namespace(values)
    return xp.real(values) ** 2 + xp.imag(values) ** 2


def compute_row_sum(values: Array) -> Array:
    """The sum along each row of real `values`, as a float64 column."""
    if (xp := get_namespace(values)) is np:
        return np.add.reduce(values, 1, keepdims=True).astype(float)
    return xp.astype(xp.sum(values, axis=1, keepdims=True), xp.float64)


def compute_row_dot(first: Array, second: Array) -> Array:
    """The mean of Re(conj(first) second) along each row, as a float64 column."""
    if (xp := get_namespace(first)) is np:
        return np.einsum("ij,ij->i", as_real(first), as_real(second))[:, None].astype(float) / first.shape[1]
    return compute_row_mean(xp.real(xp.conj(first) * second) if is_complex_array(first) else first * second)


def compute_row_power(values: Array) -> Array:
    """The mean of |x|² along each row, as a float64 column."""
    return compute_row_dot(values, values)


def compute_row_rms(values: Array) -> Array:
    """Return each row's root mean square as a float64 column, without underflow or overflow at any scale."""
    with np.errstate(over="ignore", under="ignore"):
        rms: Array = np.sqrt(compute_row_power(values))
    limit = float(np.finfo(values.dtype).max) ** 0.25
    if not ((rms > 1 / limit) & (rms < limit)).all():
        peak = np.maximum(np.abs(as_real(values)).max(1, keepdims=True), np.finfo(values.dtype).tiny)
        rms = np.sqrt(compute_row_power(values / peak)) * peak
    return rms


def compute_row_mean(values: Array) -> Array:
    return compute_row_sum(values) / values.shape[1]


def sum_segments(values: Array, edges: Array) -> Array:
    """Sum each row between successive `edges`, a NumPy array that increases from 0 to the row's length."""
    if (xp := get_namespace(values)) is np:
        return np.add.reduceat(values, edges[:-1], 1)
    return xp.stack([xp.sum(values[:, start:stop], axis=1) for start, stop in pairwise(edges.tolist())], axis=1)


def repeat_columns(values: Array, counts: Array) -> Array:
    """Repeat each column as often as the NumPy array `counts` says. Off the host, it is meant for few columns."""
    if (xp := get_namespace(values)) is np:
        return np.repeat(values, counts, 1)
    shapes = ((values.shape[0], count) for count in counts.tolist())
    return xp.concat([xp.broadcast_to(values[:, i : i + 1], shape) for i, shape in enumerate(shapes)], axis=1)


def cast_like(values: Array | float, other: Array) -> Array:
    """Real `values` on the device and in the precision of `other`, so that arithmetic does not promote it."""
    if (xp := get_namespace(other)) is np:
        return np.asarray(values, other.real.dtype)
    dtype = xp.float32 if xp.finfo(other.dtype).bits == 32 else xp.float64
    return xp.astype(get_device(other).convert(values), dtype, copy=False)


def create_full(shape: Shape, values: Array | float, dtype: DTypeLike, other: Array) -> Array:
    """Return a new array with a NumPy `dtype` on the device of `other`, to whose `shape` `values` are broadcast."""
    if (xp := get_namespace(other)) is np:
        return np.full(shape, values, dtype)
    zeros = xp.zeros(shape, dtype=getattr(xp, np.dtype(dtype).name), device=other.device)
    return zeros + xp.astype(get_device(other).convert(values), zeros.dtype)


def is_known_true(mask: Array) -> bool:
    """Return whether `mask` is all true and on the host. It guards shortcuts that are not worth a transfer."""
    return is_numpy(mask) and bool(mask.all())


def is_check_due(values: Array, iteration: int) -> bool:
    """Return whether an inner loop on the device of `values` should test for convergence, which needs a transfer."""
    return is_numpy(values) or iteration % _DEVICE_CHECK_INTERVAL == _DEVICE_CHECK_INTERVAL - 1


def get_float_dtype(single: bool, is_complex: bool) -> np.dtype[Any]:
    return np.result_type(np.float32 if single else np.float64, np.complex64 if is_complex else np.float32)


def is_single_precision(dtype: object) -> bool:
    return dtype in (np.float32, np.complex64)


class ProbeStream(IntEnum):
    """A key of `create_probe_rng`, which keeps apart the random numbers that different stages draw for one signal."""

    CALIBRATION = 2
    SAMPLING = 3
    ENSEMBLE = 4
    SPLITTING = 5
    COVERAGE = 6
    PROCESS = 7
    HOLDOUT = 8
    DRAWS = 9


def create_probe_rng(*keys: int) -> np.random.Generator:
    """A generator for probes. Users seed their matrices with small numbers too, and a probe must not equal a row."""
    return np.random.default_rng(np.random.SeedSequence(0x616D706B, spawn_key=tuple(map(int, keys))))


def draw_gaussian_noise(rng: np.random.Generator, shape: Shape, dtype: DTypeLike) -> Array:
    """Entries with E|x|² = 1, real or complex as `dtype` says."""
    real = np.empty(0, dtype).real.dtype
    if np.dtype(dtype).kind == "c":
        parts = rng.standard_normal((*shape[:-1], 2 * shape[-1]), real)
        return as_complex(parts * real.type(0.5**0.5))
    return rng.standard_normal(shape, real)


def select_rows[T](state: T, rows: Array) -> T:
    """Return `state` with only these `rows` of every array in it, through any nesting of tuples and dictionaries.

    Every array must have one row per signal. Other values, such as None or an iteration count, are kept as they are.
    `rows` is a NumPy array of indices or booleans.
    """
    uploaded = list[Array]()

    def select(values: Array) -> Array:
        if is_numpy(values):
            return values[rows]
        if not uploaded:  # Indices, because a boolean mask makes the host wait for the result's size.
            uploaded.append(get_device(values).convert(np.arange(values.shape[0])[rows]))
        return get_namespace(values).take(values, uploaded[0], axis=0)

    return map_arrays(select, state)


def combine_arrays[T](function: Callable[..., Array], states: Sequence[T]) -> T:
    """Call `function` on the corresponding arrays of states of the same structure, whose leaves are all arrays."""
    first = states[0]
    if isinstance(first, tuple):
        fields = zip(*cast(Sequence[tuple[object, ...]], states), strict=True)
        return cast(T, getattr(first, "_make", tuple)(combine_arrays(function, field) for field in fields))
    if isinstance(first, dict):
        mappings = cast(Sequence[dict[str, object]], states)
        return cast(T, {name: combine_arrays(function, [mapping[name] for mapping in mappings]) for name in first})
    return cast(T, function(*states))


def concatenate_rows[T](states: Sequence[T]) -> T:
    """Join states of the same structure, whose leaves are all arrays, along the rows."""
    return combine_arrays(lambda *arrays: get_namespace(*arrays).concat(arrays), states)
