"""Helpers that the demos share."""

import time
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from matplotlib.figure import Figure

from ampkit.result import Result

type Demo = tuple[dict[str, object], Figure]  # The report and the picture.


def import_demo_module(name: str) -> ModuleType:
    """Import a module of the `demo` extra, or raise an `ImportError` that says how to install it."""
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise ImportError(
            f"this demo requires {name}: install ampkit's 'demo' extra, as in pip install '.[demo]'"
        ) from None


def time_recovery(recover: Callable[..., Result]) -> tuple[Result, float]:
    """Return `recover()` and its duration in seconds, excluding compilation."""
    recover(max_iterations=1, progress=False)
    start = time.perf_counter()
    return recover(), round(time.perf_counter() - start, 2)
