"""Helpers that the demos share."""

import time
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import numpy as np
from matplotlib.figure import Figure

from ampkit.backend.types import Array
from ampkit.metrics import to_decibels
from ampkit.plots.canvas import to_real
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


def compare_results(
    truth: Array, baselines: dict[str, Array], results: dict[str, tuple[Result, float]]
) -> tuple[dict[str, object], dict[str, Array]]:
    """Return a report on timed `results` beside the first of `baselines`, and every image under its title."""
    images = baselines | {name: result.mean for name, (result, _) in results.items()}
    mse = {name: float(np.mean((to_real(image) - truth) ** 2)) for name, image in images.items()}
    psnr = {name: float(-to_decibels(value)) for name, value in mse.items()}
    rows = [
        {
            "denoiser": name,
            "psnr_db": psnr[name],
            "mse": mse[name],
            "reported_variance": float(result.variance.mean()),
            "status": str(result.status),
            "iterations": result.iterations,
            "seconds": seconds,
        }
        for name, (result, seconds) in results.items()
    ]
    baseline_name = next(iter(baselines))
    report = {"baseline": baseline_name, "baseline_psnr_db": psnr[baseline_name], "results": rows}
    return report, {"truth": truth} | {f"{name}: {psnr[name]:.1f} dB": image for name, image in images.items()}
