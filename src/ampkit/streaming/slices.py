"""Reconstructing the images of a file, one slice or one slab of a volume in each chunk."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ampkit.backend.catalog import DIAGNOSTIC_DTYPES
from ampkit.backend.progress import show_progress
from ampkit.backend.tasks import TaskClient
from ampkit.backend.types import Array, NamedArrays, Shape
from ampkit.imaging.slices import can_run_concurrently
from ampkit.io.chunked import ChunkedArray, LabeledArray, as_chunked_array
from ampkit.io.errors import FileError
from ampkit.io.geometry import Geometry
from ampkit.io.lazy import LazyArray
from ampkit.io.records import get_file_kind, read_fields
from ampkit.result import Result, Status
from ampkit.streaming.chunks import ChunkedJob, run_chunks
from ampkit.streaming.outputs import IMAGE_FIELDS, LEARNED_PREFIX, check_image_output, write_image_result
from ampkit.streaming.slabs import blend_slabs, plan_slabs

type Arguments = dict[str, Any]

CONTEXT_PLANE_COUNT = 6  # On each side of a slab, for the prior.
_PREVIEW_STATUS = "preview"


class PlaneArgument(NamedTuple):
    """An argument that differs between planes: plane `k` of the input takes `rows[indices[k]]`."""

    rows: Array | LazyArray
    indices: Array


@dataclass(frozen=True)
class SliceJob:
    """A function of `ampkit.imaging`, and the planes to call it on.

    Attributes:
        source: The input's name, for error messages.
        reconstruct: The function.
        arguments: Its keyword arguments that differ between planes. The first has the measurements. Where a slab's
            planes share one row, that is passed alone.
        geometry: That of the output. A larger reconstruction is cropped to its center.
        options: The keyword arguments that all planes share.
        is_complex: Whether the output is complex.
        depth_axis: The stack axis whose planes form one volume or series, or None if each plane stands alone.
        margin: The planes of context on each side of a slab, or None if the volume cannot be divided.
        upsampling: Output planes for each input plane along `depth_axis`.
        find_band: Maps the planes of a slab to the wider range of input planes that they need, and to further options.
        preview: Maps the function's arguments and a plane's index in them to its linear reconstruction, and to what
            was learned for that.
    """

    source: str
    reconstruct: Callable[..., Result]
    arguments: Mapping[str, PlaneArgument]
    geometry: Geometry
    options: Mapping[str, Any] = field(default_factory=dict)
    is_complex: bool = False
    depth_axis: str | None = None
    margin: int | None = CONTEXT_PLANE_COUNT
    upsampling: int = 1
    find_band: Callable[[slice], tuple[slice, Arguments]] | None = None
    preview: Callable[[Arguments, int], tuple[Array, Mapping[str, Any]]] | None = None

    @property
    def outer_axes(self) -> str:
        """The axes whose images or volumes run in turn."""
        return "".join(axis for axis in self.geometry.stack_axes if axis != self.depth_axis)

    @property
    def signal_axes(self) -> str:
        return (self.depth_axis or "") + self.geometry.plane_axes

    def list_planes(self) -> Array:
        """Return the (signals, depth) indices of the input planes."""
        axes = self.geometry.stack_axes
        shape = [
            length // self.upsampling if axis == self.depth_axis else length
            for axis, length in zip(axes, self.geometry.get_shape(axes), strict=True)
        ]
        indices = np.arange(prod(shape)).reshape(shape)
        if self.depth_axis is None:
            return indices.reshape(-1, 1)
        indices = np.moveaxis(indices, axes.index(self.depth_axis), -1)
        return indices.reshape(-1, indices.shape[-1])

    def plan_slabs(self, slab_depth: int | None) -> list[slice]:
        """Return the ranges of input planes into which each signal is divided."""
        depth = self.list_planes().shape[1]
        if self.depth_axis is None or self.margin is None:
            return [slice(0, depth)]
        input_size = prod(next(iter(self.arguments.values())).rows.shape[1:])
        output_size = self.upsampling * prod(self.geometry.get_shape(self.geometry.plane_axes))
        return plan_slabs(depth, max(input_size, output_size), self.margin, slab_depth)

    def read_slab(self, planes: Array, slab: slice) -> tuple[Arguments, int]:
        """Return the arguments for the range `slab` of one signal's `planes`, and the index of its first plane."""
        band, arguments = self.find_band(slab) if self.find_band else (slab, {})
        for name, (rows, indices) in self.arguments.items():
            selection = indices[planes[band]]
            is_shared = (selection == selection[0]).all() and (self.depth_axis is None or len(selection) > 1)
            arguments[name] = np.asarray(rows[int(selection[0])] if is_shared else rows[selection])
        return arguments, slab.start - band.start


class _Task(NamedTuple):
    label: str
    arguments: Arguments
    first_plane: int | None  # Where the slab starts in the result, or None to crop the result about its center.


def _crop_center(image: Array, shape: Shape) -> Array:
    starts = (max(0, length // 2 - kept // 2) for length, kept in zip(image.shape, shape, strict=True))
    return image[tuple(slice(start, start + kept) for start, kept in zip(starts, shape, strict=True))]


def _run_task(reconstruct: Callable[..., Result], shape: Shape, task: _Task) -> NamedArrays:
    try:
        result = reconstruct(**task.arguments)
    except ValueError as error:
        raise ValueError(f"{task.label}: {error}") from None
    fields = {}
    for name in IMAGE_FIELDS:
        image = getattr(result, name)
        image = image if task.first_plane is None else image[task.first_plane : task.first_plane + shape[0]]
        fields[name] = _crop_center(image, shape)[None]
    fields |= {name: np.array([getattr(result, name)], dtype) for name, dtype in DIAGNOSTIC_DTYPES.items()}
    return fields | _convert_learned(result.learned)


def _convert_learned(learned: Mapping[str, Any]) -> NamedArrays:
    return {LEARNED_PREFIX + name: np.asarray(value)[None] for name, value in learned.items() if value is not None}


def _report_passes(reconstruct: Callable[..., Result], **arguments: Any) -> Result:
    with show_progress("Passes", arguments.get("max_iterations"), None, show_count=True) as advance:
        return reconstruct(**arguments, callback=lambda iterate: advance(1))


def _select_worst_slabs(fields: Mapping[str, ChunkedArray], slab_count: int) -> dict[str, ChunkedArray]:
    """Give each volume the diagnostics of its worst slab, or of the most central one among equals."""
    diagnostics = {name: values for name, values in fields.items() if name not in IMAGE_FIELDS}
    if slab_count == 1:
        return diagnostics
    ranks = np.array([list(Status).index(status) for status in fields["status"].to_array()]).reshape(-1, slab_count)
    distances = abs(np.arange(slab_count) - slab_count // 2)
    indices = np.argmax(ranks * slab_count - distances, 1) + slab_count * np.arange(len(ranks))
    return {name: as_chunked_array(values.to_array()[indices]) for name, values in diagnostics.items()}


def _extract_sections(planes: Iterator[Array], depth: int, signal_index: int, is_volume: bool) -> list[Array]:
    """Return the middle plane of one signal, and for a volume also its two other central sections."""
    middle = []
    row_sections = []
    column_sections = []
    for index, plane in enumerate(planes):
        if index >= (signal_index + 1) * depth:
            break
        if index == signal_index * depth + depth // 2:
            middle.append(np.array(plane))
        if index >= signal_index * depth:
            row_sections.append(np.array(plane[plane.shape[0] // 2]))
            column_sections.append(np.array(plane[:, plane.shape[1] // 2]))
    return [*middle, np.stack(row_sections), np.stack(column_sections)] if is_volume else middle


def run_slice_job(
    job: SliceJob,
    output: Path,
    inputs: Sequence[Path] = (),
    client: TaskClient = None,
    slab_depth: int | None = None,
    has_picture: bool = False,
    show_passes: bool = False,
    **options: object,
) -> dict[str, Any]:
    """Reconstruct every slice or volume, and write the result. The caller holds `lock_output`.

    Args:
        job: The job.
        output: The file to write.
        inputs: The files that the job reads, which the output must not replace.
        client: Where to run the chunks, as in `map_tasks`.
        slab_depth: As in `plan_slabs`.
        has_picture: Whether the summary has a "preview": the middle signal's central sections of the "mean" and the
            "variance", and the "arguments" of its middle plane.
        show_passes: Whether a job of one chunk shows a progress bar over its passes.
        **options: Options of `recover`.

    Returns:
        The summary that `recover_file` documents.

    Raises:
        ValueError: If a slice is invalid, or `OUTPUT.parts` belongs to a different job.
    """
    check_image_output(output, job.geometry, job.is_complex, inputs)
    planes = job.list_planes()
    slabs = job.plan_slabs(slab_depth)
    chunk_count = len(planes) * len(slabs)
    output_slabs = [slice(slab.start * job.upsampling, slab.stop * job.upsampling) for slab in slabs]
    plane_shape = job.geometry.get_shape(job.geometry.plane_axes)
    shape = plane_shape if job.depth_axis is None else (output_slabs[0].stop, *plane_shape)
    options = {**job.options, **options, "progress": None if chunk_count == 1 else False}
    if len(slabs) > 1 and options.get("boundary") == "periodic":
        raise ValueError(f"--boundary periodic needs the whole volume at once: give --slab-depth {planes.shape[1]}")
    reconstruct = partial(_report_passes, job.reconstruct) if show_passes and chunk_count == 1 else job.reconstruct
    compute = partial(_run_task, partial(reconstruct, **options), shape)

    def read_task(index: int) -> _Task:
        signal_index = index // len(slabs)
        slab = slabs[index % len(slabs)]
        label = job.source
        if len(planes) > 1:
            label += f", {'slice' if job.depth_axis is None else 'volume'} {signal_index}"
        if len(slabs) > 1:
            label += f", planes {slab.start} to {slab.stop - 1}"
        arguments, first_plane = job.read_slab(planes[signal_index], slab)
        return _Task(label, arguments, first_plane if job.find_band else None)

    def join_planes(chunks: ChunkedArray) -> LabeledArray:
        def read_planes() -> Iterator[Array]:
            arrays = (chunk.reshape(-1, *plane_shape) for chunk in chunks.iterate_chunks())
            return blend_slabs(arrays, output_slabs)

        axes = job.outer_axes + job.signal_axes
        return LabeledArray(
            ChunkedArray(job.geometry.get_shape(axes), chunks.dtype, read_planes), axes, len(plane_shape)
        )

    is_concurrent = can_run_concurrently(prod(shape), options)
    chunked_job = ChunkedJob(compute, read_task, chunk_count, chunk_count, (compute, slabs[0].stop), is_concurrent)
    with run_chunks(chunked_job, output, client, False if show_passes and chunk_count == 1 else None) as fields:
        images = {name: join_planes(fields[name]) for name in IMAGE_FIELDS}
        diagnostics = _select_worst_slabs(fields, len(slabs))
        summary = write_image_result(output, images, diagnostics, job.geometry, job.signal_axes, inputs)
        summary["slabs"] = len(slabs) if len(slabs) > 1 else None
        if not has_picture:
            return summary
        middle = len(planes) // 2
        depth = output_slabs[-1].stop
        preview: dict[str, Any] = {}
        for name, image in images.items():
            all_planes = (plane for chunk in image.values.read() for plane in chunk)
            preview[name] = _extract_sections(all_planes, depth, middle, job.depth_axis is not None)
    preview["arguments"] = job.read_slab(planes[middle], slice(0, 1))[0] if job.depth_axis is None else {}
    return summary | {"preview": preview}


def run_preview(job: SliceJob, output: Path, inputs: Sequence[Path] = ()) -> dict[str, Any]:
    """Write the linear reconstruction of the middle plane, whose variance is NaN. Return a summary like a job's."""
    assert job.preview is not None
    axes = job.geometry.plane_axes
    geometry = job.geometry.select_middle_plane()
    check_image_output(output, geometry, job.is_complex, inputs)
    with suppress(FileError):  # Any other file is the user's to replace.
        is_result = get_file_kind(output) == "result"
        if is_result and read_fields(output, "status")["status"][0] != _PREVIEW_STATUS:
            raise OSError(f"cannot write {output}: a preview does not replace a finished result")
    inputs = [*inputs, *output.parent.glob(f"{glob.escape(output.stem)}-[0-9]*")]  # Nor does it delete one's files.
    planes = job.list_planes()
    middle = planes.shape[1] // 2
    depth = planes.shape[1]
    margin = depth if job.margin is None else 0 if job.find_band else job.margin
    slab = slice(max(0, middle - margin), min(depth, middle + margin + 1))
    arguments, first_plane = job.read_slab(planes[len(planes) // 2], slab)
    plane_index = (first_plane + middle - slab.start) * job.upsampling
    try:
        image, learned = job.preview({**job.options, **arguments}, plane_index)
    except ValueError as error:
        raise ValueError(f"{job.source}: {error}") from None
    mean = _crop_center(image, geometry.get_shape(axes))
    arrays = {"mean": mean, "variance": np.full(mean.shape, np.nan, mean.real.dtype)}
    images = {name: LabeledArray(as_chunked_array(values), axes, len(axes)) for name, values in arrays.items()}
    learned = dict(learned)
    fields = {"status": np.array([_PREVIEW_STATUS]), "noise_var": np.array([learned.pop("noise_var", np.nan)], float)}
    diagnostics = {name: as_chunked_array(values) for name, values in (fields | _convert_learned(learned)).items()}
    summary = write_image_result(output, images, diagnostics, geometry, axes, inputs)
    preview = {"mean": [mean], "variance": [None], "arguments": arguments if job.depth_axis is None else {}}
    return summary | {"signals": len(planes), "preview": preview}
