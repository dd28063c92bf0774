"""Recovery of one slice, and of a stack slice by slice."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.progress import show_progress
from ampkit.backend.types import Array, Shape
from ampkit.operators import Mask, Operator
from ampkit.priors.loading import load_prior
from ampkit.recovery import recover
from ampkit.result import Result

type Options = dict[str, Any]
type Index = tuple[int, ...]

DEFAULT_PRIOR = "photo-best"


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


def map_slices(recover_index: Callable[[Index, Options], Result], stack_shape: Shape, options: Options) -> Result:
    """Call `recover_index(index, options)` for each index of `stack_shape`, which is `()` for a single slice."""
    options = resolve_options(options)
    if not stack_shape:
        return recover_index((), options)
    results: list[Result] = []
    with show_progress("Recovering slices", int(np.prod(stack_shape)), options.get("progress")) as advance:
        for index in np.ndindex(stack_shape):
            result = recover_index(index, options | {"progress": False})
            if not results:
                stacks = {name: np.empty(stack_shape + x.shape, x.dtype) for name, x in get_images(result).items()}
            for name, image in get_images(result).items():
                stacks[name][index] = image
            results.append(drop_images(result))
            advance(1)

    def stack(values: Sequence[Any]) -> Array:
        return np.reshape(values, stack_shape + np.shape(values[0]))

    names = ("status", "iterations", "solver", "misfit", "noise_var")
    learned_names = [name for name in result.learned if all(name in other.learned for other in results)]
    fields: dict[str, Any] = stacks | {name: stack([getattr(other, name) for other in results]) for name in names}
    return Result(
        **fields,
        learned={name: stack([other.learned[name] for other in results]) for name in learned_names},
        history={name: _stack_histories([other.history[name] for other in results]) for name in result.history},
    )


def _stack_histories(histories: Sequence[Array]) -> Array:
    length = max(map(len, histories))
    return np.stack([np.pad(values, (0, length - len(values)), constant_values=np.nan) for values in histories], 1)
