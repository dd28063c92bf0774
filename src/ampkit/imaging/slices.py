"""Recovery of one slice, and of a stack slice by slice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from os import PathLike
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.devices import HOST
from ampkit.backend.progress import show_progress
from ampkit.backend.threads import get_thread_count, parallel_map
from ampkit.backend.types import Array, Shape
from ampkit.operators import Mask, Operator
from ampkit.priors.loading import load_prior
from ampkit.recovery import recover
from ampkit.result import Result, Status

type Options = dict[str, Any]
type Index = tuple[int, ...]

DEFAULT_PRIOR = "photo-best"
_MAX_CONCURRENT_PIXEL_COUNT = 1 << 23  # In all running slices together, each of which needs some 400 bytes a pixel.
_UNUSABLE_DIAGNOSTICS = {
    "status": Status.UNDETERMINED.value,
    "iterations": 0,
    "solver": "none",
    "misfit": np.nan,
    "noise_var": np.nan,
}


class UnusableSliceError(ValueError):
    """A slice has no usable measurement. In a stack it is `undetermined`, with a mean of 0 and infinite variance."""


def resolve_options(options: Options) -> Options:
    """Copy `recover`'s options with the prior loaded, so that all slices and tiles share it."""
    prior = options.get("prior")
    if prior is None and options.get("basis") is None:
        prior = DEFAULT_PRIOR
    return options | {"prior": load_prior(prior) if isinstance(prior, str | PathLike) else prior}


def broadcast_argument(name: str, values: Array, shape: Shape) -> Array:
    """A read-only view of `values` with `shape`, or a `ValueError` that names the argument."""
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"{name} must broadcast to shape {shape}, got shape {values.shape}") from None


def broadcast_noise_var(noise_var: Any, shape: Shape) -> Array | None:
    """`noise_var` for each entry of data with `shape`, or None if it is to be learned."""
    if noise_var is None:
        return None
    return broadcast_argument("noise_var", checks.check_array("noise_var", noise_var), shape)


def recover_slice(
    data: Array, operator: Operator, noise_var: Array | None, options: Options, is_valid: Array | None = None
) -> Result:
    """Recover from `data`, the unflattened measurements of `operator`, ignoring those where `is_valid` is False."""
    selection: Array | slice = slice(None)
    if is_valid is not None and not is_valid.all():
        selection = is_valid.ravel()
        operator = Mask(is_valid.size, selection) @ operator
    variance = None if noise_var is None else noise_var.ravel()[selection]
    if variance is not None and variance.min() == variance.max():
        variance = variance[0]
    return recover(data.ravel()[selection], operator, noise_var=variance, **options)


def get_images(result: Result) -> dict[str, Any]:
    """The fields of `result` that have one value per pixel, by name."""
    images = {name: getattr(result, name) for name in ("mean", "variance", "inclusion_probability")}
    return {name: image for name, image in images.items() if image is not None}


def transform_images(result: Result, transform: Callable[[Array], Array]) -> Result:
    """Apply `transform`, which selects or rearranges pixels, to each image. The result then has no draws."""
    images: dict[str, Any] = {name: transform(image) for name, image in get_images(result).items()}
    return replace(result, **images, _sampler=None)


def drop_images(result: Result) -> Result:
    """Keep only the diagnostics of a result whose images have been copied elsewhere."""
    return transform_images(result, lambda image: np.empty(0))


def map_slices(
    recover_index: Callable[[Index, Options], Result],
    stack_shape: Shape,
    options: Options,
    slice_shape: Shape | None = None,
) -> Result:
    """Call `recover_index(index, options)` for each index of `stack_shape`, which is `()` for a single slice.

    The first slice runs alone, and fills the caches that all share. Small slices then run side by side, so
    `recover_index` must be thread-safe. A slice for which it raises `UnusableSliceError` is flagged. If every
    slice is unusable, the error is raised, unless `slice_shape` gives the shape of their results.
    """
    options = resolve_options(options)
    if not stack_shape:
        return recover_index((), options)
    indices = list(np.ndindex(stack_shape))
    stacks: dict[str, Array] = {}
    results: dict[Index, Result] = {}
    errors: list[UnusableSliceError] = []

    def recover_into_stacks(index: Index) -> None:
        try:
            result = recover_index(index, options | {"progress": False})
        except UnusableSliceError as error:
            errors.append(error)
        else:
            for name, image in get_images(result).items():
                if name not in stacks:
                    stacks[name] = np.zeros(stack_shape + image.shape, image.dtype)
                stacks[name][index] = image
            results[index] = drop_images(result)
        advance(1)

    with show_progress("Recovering slices", len(indices), options.get("progress")) as advance:
        remaining = iter(indices)
        while not results and (index := next(remaining, None)) is not None:
            recover_into_stacks(index)
        if not results:
            if slice_shape is None:
                raise errors[0]
            stacks = {name: np.zeros(stack_shape + slice_shape, np.float32) for name in ("mean", "variance")}
        slice_size = stacks["mean"].size // len(indices)
        if can_run_concurrently(slice_size, options):
            parallel_map(recover_into_stacks, list(remaining))
        else:
            for index in remaining:
                recover_into_stacks(index)
    for index in set(indices) - results.keys():
        stacks["variance"][index] = np.inf
    return _stack_results([results.get(index) for index in indices], stack_shape, stacks)


def can_run_concurrently(slice_size: int, options: Options) -> bool:
    """A callback expects one slice's iterations in order, and a device or a large slice has its own parallelism."""
    is_on_host = str(options.get("device") or "cpu") in ("cpu", str(HOST))
    fits_memory = slice_size * get_thread_count() <= _MAX_CONCURRENT_PIXEL_COUNT
    return is_on_host and fits_memory and options.get("callback") is None


def _stack_results(results: Sequence[Result | None], stack_shape: Shape, images: dict[str, Any]) -> Result:
    """Join the diagnostics of each slice, where None is an unusable one."""
    usable = [result for result in results if result is not None]

    def stack(get_value: Callable[[Result], Any], placeholder: Any) -> Array:
        values = [placeholder if result is None else get_value(result) for result in results]
        return np.reshape(values, stack_shape + np.shape(values[0]))

    def stack_learned(name: str) -> Array:
        example = np.asarray(usable[0].learned[name])
        placeholder = np.full_like(example, np.nan) if example.dtype.kind in "fc" else np.zeros_like(example)
        return stack(lambda result: result.learned[name], placeholder)

    def stack_history(name: str) -> Array:
        histories = [np.empty(0) if result is None else result.history[name] for result in results]
        length = max(map(len, histories))
        return np.stack([np.pad(row, (0, length - len(row)), constant_values=np.nan) for row in histories], 1)

    learned_names = [name for result in usable[:1] for name in result.learned]
    fields: dict[str, Any] = {name: stack(attrgetter(name), value) for name, value in _UNUSABLE_DIAGNOSTICS.items()}
    return Result(
        **images,
        **fields,
        learned={name: stack_learned(name) for name in learned_names if all(name in r.learned for r in usable)},
        history={name: stack_history(name) for result in usable[:1] for name in result.history},
    )
