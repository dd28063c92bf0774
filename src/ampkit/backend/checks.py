"""Argument checks. Each error names the argument, the value received and the value expected."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from ampkit.backend.devices import to_numpy
from ampkit.backend.types import Array, Shape


def check_array(name: str, values: Any, finite: bool = True) -> Array:
    """Return `values` as a non-empty float or complex NumPy array, without a copy where it already is one."""
    values = to_numpy(values)
    if np.ma.is_masked(values):
        raise ValueError(f"{name} must have no masked entries")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array, got rows of different lengths") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must contain numbers, got {type(values).__name__} of dtype {array.dtype}")
    if array.size == 0:
        raise ValueError(f"{name} must not be empty, got shape {array.shape}")
    if array.dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
    if finite and not np.isfinite(array).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0]) if array.ndim else ()
        raise ValueError(
            f"{name} must be finite, got {array[index]} at index {index}: NaN and infinity are not allowed"
        )
    return array


def check_number(name: str, value: Any, low: float = -np.inf, high: float = np.inf, ends: str = "[]") -> float:
    """Return a finite real number between `low` and `high`; a round bracket in `ends` excludes that end."""
    if isinstance(value := to_numpy(value), np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, got {type(value).__name__}")
    number = float(value)
    is_on_open_end = (ends[0] == "(" and number == low) or (ends[1] == ")" and number == high)
    if not (np.isfinite(number) and low <= number <= high) or is_on_open_end:
        interval = f"{'(' if low == -np.inf else ends[0]}{low:g}, {high:g}{')' if high == np.inf else ends[1]}"
        raise ValueError(f"{name} must be a finite number in {interval}, got {number:g}")
    return number


def check_integer(name: str, value: Any, low: int = 1, high: float = np.inf) -> int:
    """Return an integer from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(
            f"{name} must be at least {low}{f' and at most {high:,}' if high < np.inf else ''}, got {value}"
        )
    return int(value)


def check_choice(name: str, value: Any, options: Collection[object]) -> None:
    """Raise `ValueError` unless `value` is one of `options`."""
    if not any(value is option or (isinstance(value, str) and value == option) for option in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def check_shape(name: str, shape: Any) -> Shape:
    """Return a tuple of positive lengths, from such a sequence or one length."""
    lengths = tuple(
        check_integer(f"each length in {name}", length) for length in (shape if np.iterable(shape) else [shape])
    )
    if not lengths:
        raise ValueError(f"{name} must have at least one axis")
    return lengths


def check_axis(name: str, value: Any, shape: Shape) -> int | None:
    """Return a non-negative axis of `shape`, or None."""
    return None if value is None else check_integer(name, value, -len(shape), len(shape) - 1) % len(shape)
