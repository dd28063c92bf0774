"""Array libraries and devices: finding an array's, and moving arrays between them.

Host arrays are NumPy arrays. Code that runs on a device takes its functions from `get_namespace`, and uses only what
the array API standard specifies.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

import numpy as np

from ampkit.backend.types import Array

# The array API namespace of each library, by the package that defines its array type.
_NAMESPACE_NAMES = {
    "torch": "array_api_compat.torch",
    "cupy": "array_api_compat.cupy",
    "array_api_strict": "array_api_strict",
}
_libraries: dict[type, str] = {}


def _get_library(values: object) -> str:
    """Return the name of the array library of `values`: "numpy" for anything that no other library defines."""
    kind = type(values)
    if kind not in _libraries:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__ if hasattr(base, "__dlpack__"))
        _libraries[kind] = next((package for package in packages if package in _NAMESPACE_NAMES), "numpy")
    return _libraries[kind]


def is_numpy(values: object) -> bool:
    """Return whether `values` is a NumPy array or a host scalar, which is read without a transfer."""
    return type(values) is np.ndarray or _get_library(values) == "numpy"


def get_namespace(*arrays: object) -> Any:
    """Return the array API namespace of the first of `arrays` that is not NumPy's, or else `numpy`."""
    for values in arrays:
        if type(values) is not np.ndarray and (library := _get_library(values)) != "numpy":
            return import_module(_NAMESPACE_NAMES[library])
    return np


def to_numpy(values: Any) -> Any:
    """Return an array of any library as a NumPy array, which shares its memory if it can. Return other values as is."""
    match _get_library(values):
        case "torch":
            if values.layout != import_module("torch").strided:
                entries = values.detach().to_sparse_coo().coalesce()
                parts = to_numpy(entries.values()), tuple(to_numpy(entries.indices()))
                return import_module("scipy.sparse").coo_array(parts, tuple(values.shape))
            is_reduced = values.is_floating_point() and values.element_size() < 4  # NumPy has no bfloat16.
            return (values.float() if is_reduced else values).numpy(force=True)
        case "cupy":
            return values.get()
        case "array_api_strict":
            return np.from_dlpack(values.to_device(get_namespace(values).Device("CPU_DEVICE")))
    return values


def map_arrays[T](function: Callable[[Any], Any], tree: T) -> T:
    """Apply `function` to each array with at least one axis, through any nesting of tuples and dictionaries."""
    if isinstance(tree, tuple):
        return cast(T, getattr(tree, "_make", tuple)([map_arrays(function, field) for field in tree]))
    if isinstance(tree, dict):
        return cast(T, {name: map_arrays(function, values) for name, values in tree.items()})
    return function(tree) if hasattr(tree, "__dlpack__") and getattr(tree, "ndim", 0) > 0 else tree


@dataclass(frozen=True)
class Device:
    """An array library, and one of its devices."""

    library: str = "numpy"
    handle: Any = "cpu"  # The library's own device object.

    @property
    def namespace(self) -> Any:
        return np if self.library == "numpy" else import_module(_NAMESPACE_NAMES[self.library])

    @property
    def is_cuda(self) -> bool:
        return self.library == "cupy" or (self.library == "torch" and self.handle.type == "cuda")

    @property
    def runs_natively(self) -> bool:
        """Whether solvers compute here. CPU tensors share their memory with NumPy, and Apple's GPUs lack float64."""
        return self.library != "torch" or self.is_cuda

    def activate(self) -> AbstractContextManager[object]:
        """Return a context in which this is the current device, which CuPy requires of its operands."""
        return cast(AbstractContextManager[object], self.handle) if self.library == "cupy" else nullcontext()

    def convert(self, values: Any) -> Array:
        """Return `values` as an array on this device, without a copy where the memory can be shared."""
        source = get_device(values)
        if source == self:
            return values
        if source.is_cuda and self.is_cuda:
            values = values.detach() if source.library == "torch" else values
            return self.namespace.asarray(self.namespace.from_dlpack(values), device=self.handle)
        if self.library == "numpy":
            return to_numpy(values)
        # PyTorch takes neither read-only memory nor negative strides.
        host = np.require(to_numpy(values), requirements="W")
        return self.namespace.asarray(host.copy() if min(host.strides, default=0) < 0 else host, device=self.handle)

    def move[T](self, tree: T) -> T:
        """Convert the arrays in nested tuples and dictionaries. Integer NumPy arrays are indices, and are kept."""
        return map_arrays(lambda x: x if is_numpy(x) and x.dtype.kind not in "bfc" else self.convert(x), tree)


HOST = Device()


def get_device(values: Any) -> Device:
    """Return the library and device of `values`. Anything that is not another library's array is on `HOST`."""
    return HOST if is_numpy(values) else Device(_get_library(values), values.device)


def select_device(device: Any) -> Device:
    """Return the device that computes, given the `device` argument of `recover`.

    Raises:
        ValueError: If `device` is not None, "cpu", "cuda" or "cuda:N", or there is no such GPU.
    """
    if isinstance(device, Device):
        return device if device.runs_natively else HOST
    if device is None or str(device) == "cpu":
        return HOST
    kind, separator, number = str(device).partition(":")
    if kind != "cuda" or (separator and not number.isdecimal()):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    count = 0
    if find_spec("torch") and (count := (torch := import_module("torch")).cuda.device_count()) > int(number or 0):
        return Device("torch", torch.device("cuda", int(number or torch.cuda.current_device())))
    cuda = import_module("cupy").cuda if find_spec("cupy") else None
    if cuda and cuda.is_available() and (count := cuda.runtime.getDeviceCount()) > int(number or 0):
        return Device("cupy", cuda.Device(int(number) if number else None))
    raise ValueError(f"device={device!r} needs a CUDA GPU and a CUDA build of PyTorch or CuPy, but found {count} GPUs")


def run_on_host[F: Callable[..., Array]](method: F) -> F:
    """Make a NumPy method take its first argument on any device, and return its result there."""

    @wraps(method)
    def call(self: object, values: Array, *arguments: Any, **options: Any) -> Array:
        return get_device(values).convert(method(self, to_numpy(values), *arguments, **options))

    return cast(F, call)


class Constant:
    """A NumPy array, with a cached copy for each library, device and precision in which it is used."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._copies: dict[tuple[object, ...], Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.values,)

    def match(self, x: Array) -> Array:
        """Return the values on the device of `x` and, if they are floating-point, in its precision."""
        key = type(x), x.dtype, None if is_numpy(x) else str(x.device)
        if key not in self._copies:
            bit_count = get_namespace(x).finfo(x.dtype).bits
            dtype = {"f": f"float{bit_count}", "c": f"complex{2 * bit_count}"}.get(self.values.dtype.kind)
            self._copies[key] = get_device(x).convert(np.asarray(self.values, dtype))
        return self._copies[key]
