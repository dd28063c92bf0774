"""Reconstructing a stack of images from a file, one slice per chunk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.catalog import DIAGNOSTIC_DTYPES
from ampkit.backend.tasks import TaskClient
from ampkit.backend.types import Array, NamedArrays, Shape
from ampkit.io.lazy import LazyArray
from ampkit.result import Result
from ampkit.streaming.chunks import ChunkedJob, run_chunks
from ampkit.streaming.outputs import check_result_output, write_result


@dataclass(frozen=True)
class SliceJob:
    """A function of `ampkit.imaging`, and the stack of slices to call it on.

    Attributes:
        source: The input's name, for error messages.
        reconstruct: The function.
        stacks: Its keyword arguments that differ between slices, with the slices first. The first sets the number of
            slices; another may have one slice, which then applies to all.
        shape: The shape of one slice of the output. A larger reconstruction is cropped to its centre.
        options: The keyword arguments that all slices share.
        is_complex: Whether the output is complex.
        channel_axis: The colour axis of `shape`.
    """

    source: str
    reconstruct: Callable[..., Result]
    stacks: Mapping[str, Array | LazyArray]
    shape: Shape
    options: Mapping[str, Any] = field(default_factory=dict)
    is_complex: bool = False
    channel_axis: int | None = None


def run_slice_job(
    job: SliceJob, output: Path, inputs: Sequence[Path] = (), client: TaskClient = None, **options: object
) -> dict[str, Any]:
    """Reconstruct every slice and write the result. The caller holds `lock_output`.

    Args:
        job: The job.
        output: The file to write. For one slice, its arrays have no slice axis.
        inputs: The files that the job reads, which the output must not replace.
        client: Where to run the slices, as in `map_tasks`.
        **options: Options of `recover`.

    Returns:
        The summary that `recover_file` documents. Its "preview" has the middle slice's "mean" and "variance", and
        its entry of each stack as "arguments".

    Raises:
        ValueError: If the stacks' lengths differ, a slice is invalid, or `OUTPUT.parts` belongs to a different job.
    """
    count = len(next(iter(job.stacks.values())))
    for name, stack in job.stacks.items():
        if len(stack) not in (1, count):
            raise ValueError(f"{job.source}: expected one {name}, or one for each of {count} slices, got {len(stack)}")
    check_result_output(output, count, job.shape, np.dtype(np.complex64 if job.is_complex else np.float32), inputs)
    options = {**job.options, **options, "progress": None if count == 1 else False}
    compute = partial(_reconstruct_slice, partial(job.reconstruct, **options), job.shape)

    def read_slice(index: int) -> tuple[str, NamedArrays]:
        arrays = {name: np.asarray(stack[index % len(stack)]) for name, stack in job.stacks.items()}
        return job.source if count == 1 else f"{job.source}, slice {index}", arrays

    with run_chunks(ChunkedJob(compute, read_slice, count, count, compute), output, client, None) as fields:
        summary = write_result(output, fields, count == 1, job.channel_axis)
        preview = {
            name: np.array(next(islice(fields[name].read(), count // 2, None))[0]) for name in summary["preview"]
        }
    return summary | {"preview": preview | {"arguments": read_slice(count // 2)[1]}}


def _reconstruct_slice(
    reconstruct: Callable[..., Result], shape: Shape, labeled_arrays: tuple[str, NamedArrays]
) -> NamedArrays:
    label, arrays = labeled_arrays
    try:
        result = reconstruct(**arrays)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from None
    starts = (max(0, length // 2 - kept // 2) for length, kept in zip(result.mean.shape, shape, strict=True))
    window = tuple(slice(start, start + kept) for start, kept in zip(starts, shape, strict=True))
    fields = {name: np.array([getattr(result, name)], dtype) for name, dtype in DIAGNOSTIC_DTYPES.items()}
    return {"mean": result.mean[window][None], "variance": result.variance[window][None]} | fields
