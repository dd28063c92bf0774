"""The boundary between the user's array library and the entry points, which validate and analyse on the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from inspect import signature
from typing import Any

from ampkit.backend.devices import HOST, Device, get_device, is_numpy, to_numpy
from ampkit.denoisers.function import Function
from ampkit.result import Result
from ampkit.steps import SignalStep


def preserve_array_library[**P](entry_point: Callable[P, Result]) -> Callable[P, Result]:
    """Make `entry_point` compute on the device of its first argument, and return arrays of that library there.

    It receives NumPy arrays and the option `device`. The user's denoiser and callback receive the user's library.
    """
    function_signature = signature(entry_point)
    names = list(function_signature.parameters)

    @wraps(entry_point)
    def call(*arguments: Any, **options: Any) -> Result:
        if options.get("device") is None and all(map(is_numpy, (*arguments, *options.values()))):
            return entry_point(*arguments, **options)
        function_signature.bind(*arguments, **options)  # Raises TypeError for a missing, repeated or unknown argument.
        options = dict(zip(names, arguments, strict=False)) | options
        home = get_device(options[names[0]])
        options = {name: to_numpy(value) for name, value in options.items()}
        if options.get("device") is None:
            options["device"] = home
        if callable(callback := options.get("callback")):
            options["callback"] = lambda iterate: callback(home.move(iterate))
        if home != HOST and callable(prior := options.get("prior")) and not isinstance(prior, SignalStep | type):
            options["prior"] = Function(prior, home)
        return _convert_result(entry_point(**options), home)  # type: ignore[call-arg]

    return call


def _convert_result(result: Result, device: Device) -> Result:
    names = ("mean", "variance", "inclusion_probability")
    sampler = result._sampler
    arrays: dict[str, Any] = {name: device.convert(x) for name in names if (x := getattr(result, name)) is not None}
    return replace(result, **arrays, _sampler=sampler and (lambda count, seed: device.convert(sampler(count, seed))))
