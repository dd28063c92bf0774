"""Numba settings, and the elementary functions of formulas that run both compiled and in an array namespace."""
# mypy: allow-untyped-calls

import math
import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.core import caching, serialize
from numba.extending import intrinsic, overload, register_jitable

from ampkit.backend.devices import get_namespace

# No "nnan" or "ninf": bounds may be infinite, and a NaN must reach the driver.
_FASTMATH = {"contract", "arcp", "nsz"}
_OPTIONS: Any = {"fastmath": _FASTMATH, "error_model": "numpy", "nogil": True}
_INLINE_OPTIONS: Any = {"forceinline": True, **_OPTIONS}


class _ChecksummedEntry(caching.CompileResultCacheImpl):
    """Stores machine code with zlib's checksum, so that a damaged copy is never executed."""

    def reduce(self, result: Any) -> bytes:
        return zlib.compress(serialize.dumps(super().reduce(result)), 1)

    def rebuild(self, context: Any, payload: bytes) -> Any:
        return super().rebuild(context, pickle.loads(zlib.decompress(payload)))


@cache
def _announce_compilation() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("ampkit: compiling for this processor; later runs skip these few seconds", file=sys.stderr)


class _RecoveringCache(caching.FunctionCache):
    """Numba's disk cache, except that a damaged or unwritable one only costs a compilation."""

    _impl_class = _ChecksummedEntry

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            result = super().load_overload(signature, context)
        except Exception:  # A damaged pickle raises any type.
            with suppress(OSError):
                self.flush()
            result = None
        if result is None:
            _announce_compilation()
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # It also reads the index, which may be damaged and read-only.
            super().save_overload(signature, result)


def _compile_cached[F: Callable[..., Any]](function: F, fastmath: set[str]) -> F:
    dispatcher: Any = numba.njit(**_OPTIONS | {"fastmath": fastmath})(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        dispatcher._cache = _RecoveringCache(function)  # What `cache=True` does. Numba has no public hook.
    return cast(F, dispatcher)


def formula[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that kernels inline."""
    return cast(F, numba.njit(**_INLINE_OPTIONS)(function))


def portable_formula[F: Callable[..., Any]](function: F) -> F:
    """Make a function that kernels inline on scalars, and that Python evaluates on arrays of any library.

    It must not branch on its arguments, and may call only operators and the elementary functions below.
    """
    return register_jitable(**_INLINE_OPTIONS)(function)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that releases the GIL, and cache it on disk where that is possible."""
    return _compile_cached(function, _FASTMATH)


def reduction_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, but sums may be reordered, without which they do not vectorise."""
    return _compile_cached(function, _FASTMATH | {"reassoc"})


@intrinsic
def _reinterpret(context: Any, value: Any) -> Any:
    """Reinterpret the bits of an integer as a float of the same width, or those of a float as an integer."""
    result = getattr(types, f"{'int' if isinstance(value, types.Float) else 'float'}{value.bitwidth}")
    return result(value), lambda target, builder, _, values: builder.bitcast(values[0], target.get_value_type(result))


@intrinsic
def _create_borrowed_view(context: Any, array: Any) -> Any:
    def build(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = target.make_array(array)(target, builder, values[0])
        view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
        return view._getvalue()

    return array(array), build


# In a kernel: an argument as a view that counts no references. The caller's own keeps the data alive.
borrow_array: Any = _create_borrowed_view


def _compile_as[F: Callable[..., Any]](scalar_function: Callable[..., Any]) -> Callable[[F], F]:
    """Give the decorated array function this scalar implementation in kernels."""

    def register(function: F) -> F:
        overload(function, jit_options=_INLINE_OPTIONS, strict=False)(lambda *types: scalar_function)
        return function

    return register


@_compile_as(lambda x: type(x))
def get_scalar_type(x: Any) -> Any:
    """Return the type of constants that do not promote `x`."""
    return float


@_compile_as(lambda condition, first, second: first if condition else second)
def where(condition: Any, first: Any, second: Any) -> Any:
    return get_namespace(condition).where(condition, first, second)


@_compile_as(lambda x, low: max(x, low))
def clip_below(x: Any, low: Any) -> Any:
    xp = get_namespace(x)
    return xp.clip(x, min=low) if isinstance(low, float) else xp.maximum(x, low)


@_compile_as(lambda x, high: min(x, high))
def clip_above(x: Any, high: Any) -> Any:
    xp = get_namespace(x)
    return xp.clip(x, max=high) if isinstance(high, float) else xp.minimum(x, high)


@_compile_as(lambda x: math.sqrt(x))
def sqrt(x: Any) -> Any:
    return get_namespace(x).sqrt(x)


def exp(x: Any) -> Any:
    """In kernels it vectorises, is within 3 rounding errors, and saturates past ±87 in float32 or ±708 in float64."""
    return get_namespace(x).exp(x)


def log(x: Any) -> Any:
    """In float32 kernels, where it vectorises: within 3e-7, for positive `x`."""
    return get_namespace(x).log(x)


def _compute_exp32(x: Any) -> Any:
    f = np.float32
    clipped = min(max(x, f(-87)), f(87))
    power = np.floor(clipped * f(1.442695041) + f(0.5))
    r = clipped - power * f(0.693359375) + power * f(2.12194440e-4)
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720))))))
    value = series * _reinterpret(np.int32((np.int32(power) + 127) << 23))  # type: ignore[call-arg]
    return f(0) if x < f(-87) else value


def _compute_exp64(x: Any) -> Any:
    clipped = min(max(x, -708.0), 708.0)
    power = np.floor(clipped * 1.4426950408889634 + 0.5)
    r = clipped - power * 0.6931471803691238 - power * 1.9082149292705877e-10
    tail = 1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r * (1 / 39916800 + r * (1 / 479001600))))
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * tail)))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * tail)))
    value = series * _reinterpret((np.int64(np.int32(power)) + 1023) << 52)  # type: ignore[call-arg]
    return 0.0 if x < -708 else value


def _compute_log32(x: Any) -> Any:
    f = np.float32
    bits: Any = _reinterpret(x)  # type: ignore[call-arg]
    power = np.int32((bits - 0x3F3504F3) >> 23)  # Leaves a mantissa between √½ and √2.
    mantissa = _reinterpret(np.int32(bits - (power << 23)))
    r = (mantissa - f(1)) / (mantissa + f(1))
    s = r * r
    return f(power) * f(0.6931471806) + r * (f(2) + s * (f(2 / 3) + s * (f(2 / 5) + s * f(2 / 7))))


@overload(exp, jit_options=_INLINE_OPTIONS)
def _overload_exp(x: Any) -> Any:
    return _compute_exp32 if x == types.float32 else _compute_exp64


@overload(log, jit_options=_INLINE_OPTIONS)
def _overload_log(x: Any) -> Any:
    def compute_exact(x: Any) -> Any:
        return math.log(x)

    return _compute_log32 if x == types.float32 else compute_exact
