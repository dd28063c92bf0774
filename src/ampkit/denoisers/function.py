"""A user's own denoiser."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ampkit.backend.devices import HOST, Device, to_numpy
from ampkit.backend.threads import get_call_lock
from ampkit.backend.types import Array
from ampkit.denoisers.base import ImageDenoiser, draw_probes, estimate_divergence
from ampkit.steps import Batch, StepTraits


@dataclass(frozen=True)
class Function(ImageDenoiser[Array]):
    """Any `function(noisy, sigma)`. It gets a copy of one signal at a time, shaped, in the units of the data.

    It is called twice per iteration: the second call estimates its divergence. Calls never overlap, unless
    `function.thread_safe` is True. A result of another shape, or that is not finite, raises `ValueError`.
    """

    function: Callable[[Array, float], Any]
    device: Device = HOST  # Of the arrays that it receives.

    @cached_property
    def traits(self) -> StepTraits:
        traits, thread_safe = super().traits, getattr(self.function, "thread_safe", False) is True
        return replace(traits, thread_safe=thread_safe, defaults=replace(traits.defaults, tolerance=0.1))

    def _create_state(self, batch: Batch) -> Array:
        return draw_probes(batch)

    def apply(self, noisy: Array, sigma: Array, batch: Batch, state: Array) -> tuple[Array, Array]:
        def denoise(rows: Array) -> Array:
            signals = zip(
                rows.reshape(-1, *batch.spec.shape), sigma.ravel().tolist(), batch.unit.ravel().tolist(), strict=True
            )
            results = [self._call_function(signal * unit, std * unit) / unit for signal, std, unit in signals]
            return np.array(results, rows.dtype).reshape(rows.shape)

        return estimate_divergence(denoise, noisy, sigma, state)

    def _call_function(self, noisy: Array, sigma: float) -> Array:
        # The lock belongs to the function, or to a bound method's object, which several recoveries may share.
        with (
            nullcontext()
            if self.traits.thread_safe
            else get_call_lock(getattr(self.function, "__self__", self.function))
        ):
            result = np.array(to_numpy(self.function(self.device.convert(noisy), sigma)))  # It may reuse its buffer.
        name = getattr(self.function, "__name__", "function")
        if result.shape != noisy.shape:
            raise ValueError(f"the denoiser {name} must return shape {noisy.shape}, got shape {result.shape}")
        if result.dtype.kind not in ("biufc" if np.iscomplexobj(noisy) else "biuf"):
            raise ValueError(f"the denoiser {name} must return numbers castable to {noisy.dtype}, got {result.dtype}")
        if not np.isfinite(result).all():
            raise ValueError(f"the denoiser {name} returned NaN or infinity for a finite input, at sigma = {sigma:.3g}")
        return result
