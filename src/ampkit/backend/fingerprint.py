"""A digest of a job's inputs, so that saved progress is resumed only by the same job."""

import inspect
import sys
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from joblib.hashing import NumpyHasher

_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_CLASS_MEMBER_TYPES = (FunctionType, staticmethod, classmethod, property, np.ndarray, int, float, complex, str, tuple)


def compute_fingerprint(*parts: object) -> str:
    """Return a hexadecimal digest that changes when any of `parts` does, and is the same in every process.

    Arrays count by value, in full. A user's function or class counts by its code, defaults, closure and the
    globals that it uses; an installed library's counts by name. Values of `cached_property` attributes do not count.

    Args:
        parts: Any objects. One that cannot be pickled counts by its `repr`.
    """
    return str(_CodeHasher("sha256").hash(parts))


class _CodeHasher(NumpyHasher):  # type: ignore[misc]
    """joblib's hasher, which identifies a function by its name alone, extended to the contents of user code."""

    def save(self, value: object) -> None:
        is_dense = isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value)
        super().save(np.asarray(value, order="C") if is_dense else value)

    def reducer_override(self, value: Any) -> Any:
        if (description := _describe_object(value)) is not None:
            return _Description, (), [description]  # As pickled state, so that recursive references terminate.
        if isinstance(value, type | FunctionType) or type(value) in self.dispatch:
            return NotImplemented
        try:
            reduction = value.__reduce_ex__(self.proto)
        except TypeError, ValueError:
            return str, (type(value).__name__ if isinstance(value, _LOCK_TYPES) else repr(value),)
        if isinstance(reduction, str):
            return str, (reduction,)
        if len(reduction) < 3 or not isinstance(reduction[2], dict):
            return reduction
        state = {
            name: item
            for name, item in reduction[2].items()
            if not isinstance(getattr(type(value), str(name), None), cached_property)
        }
        return *reduction[:2], state or None, *reduction[3:]


class _Description:
    """The pickled substitute for an object that `_describe_object` handles. It is hashed and never loaded."""


def _describe_object(value: Any) -> object:
    """Return the contents that identify `value`, or None if its pickled form does."""
    match value:
        case ModuleType():
            return value.__name__
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case frozenset():
            return set(value)  # joblib sorts only sets.
        case staticmethod() | classmethod():
            return value.__func__
        case property():
            return [value.fget]
        case FunctionType() | type() if _is_library_module(value.__module__) and "<" not in value.__qualname__:
            return None if value is _Description else f"{value.__module__}.{value.__qualname__}"
        case FunctionType():
            return value.__code__, value.__defaults__, value.__kwdefaults__, dict(_iterate_variables(value))
        case type():
            members = {
                name: member
                for name, member in vars(value).items()
                if isinstance(member, _CLASS_MEMBER_TYPES) and name not in ("__firstlineno__", "__doc__")
            }
            return value.__qualname__, value.__bases__, members
    package = type(value).__module__.partition(".")[0]
    if package == "torch" and hasattr(value, "detach"):  # A pickled tensor contains its memory address.
        return str(value.dtype), value.detach().cpu().to_dense().cdouble().resolve_conj().numpy()
    if hasattr(type(value), "matvec"):  # A PyLops operator counts its calls, so use its response to a probe.
        probe = np.random.default_rng(0).standard_normal(value.shape[1])
        return value.shape, getattr(value, "dims", None), np.asarray(value.matvec(probe), np.complex64)
    if package in ("numba", "functools") and hasattr(value, "__wrapped__"):  # `njit` and `cache` wrappers.
        return value.__wrapped__
    return None


def _is_library_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    directories = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return package in {"ampkit", *sys.stdlib_module_names} or not {"site-packages", "dist-packages"}.isdisjoint(
        directories
    )


def _iterate_variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the closure variables and globals that `function` can read, and those in user modules among them."""
    variables = dict(inspect.getclosurevars(function).nonlocals)
    names = set(_iterate_names(function.__code__))
    if not _is_library_module(function.__globals__.get("__name__")):
        variables |= {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    pending, visited = list(variables.items()), set[str]()
    for name, value in pending:
        yield name, value
        if isinstance(value, ModuleType) and not _is_library_module(value.__name__) and value.__name__ not in visited:
            visited.add(value.__name__)
            pending += [(f"{name}.{key}", vars(value)[key]) for key in sorted(names & vars(value).keys())]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
