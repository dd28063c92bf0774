"""Writing a job's result fields in the format that the output's suffix selects, and summarizing them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.chunked import ChunkedArray, LabeledArray, as_chunked_array
from ampkit.io.estimates import (
    ESTIMATE_SUFFIXES,
    check_estimate_output,
    label_signals,
    write_estimates,
    write_labeled_estimates,
)
from ampkit.io.geometry import Geometry
from ampkit.io.reading import get_suffix
from ampkit.io.records import describe_geometry, make_version_entry
from ampkit.io.writing import ARRAY_SUFFIXES, check_output, write_arrays

RESULT_SUFFIXES = ARRAY_SUFFIXES + ESTIMATE_SUFFIXES
IMAGE_FIELDS = ("mean", "variance")
LEARNED_PREFIX = "learned."
PREVIEW_COUNT = 8
_MAX_REPORTED_VALUE_COUNT = 8  # A longer learned array is only in the result file.


def check_result_output(output: Path, count: int, shape: Shape, dtype: np.dtype[Any], inputs: Sequence[Path]) -> None:
    """Raise `ValueError` if the format of `output` cannot store `count` signals of `shape`, or replaces an input."""
    check_output(output, RESULT_SUFFIXES, inputs, count * prod(shape) * dtype.itemsize)
    if get_suffix(output) in ESTIMATE_SUFFIXES:
        check_estimate_output(output, label_signals(output, count, shape)[1], dtype.kind == "c", inputs)


def check_image_output(output: Path, geometry: Geometry, is_complex: bool, inputs: Sequence[Path]) -> None:
    """Raise `ValueError` if the format of `output` cannot store images with `geometry`, or replaces an input."""
    check_output(output, RESULT_SUFFIXES, inputs, prod(geometry.shape) * (8 if is_complex else 4))
    if get_suffix(output) in ESTIMATE_SUFFIXES:
        check_estimate_output(output, geometry, is_complex, inputs)


def _count_texts(field: ChunkedArray) -> dict[str, int]:
    return dict(Counter(text for chunk in field.read() for text in chunk.ravel().tolist() if text))


def _summarize_field(field: ChunkedArray) -> Any:
    """Return how often each text occurs, or the median of the numbers over the signals that have them."""
    if field.dtype.kind == "U":
        return _count_texts(field) or None
    if not 0 < prod(field.shape[1:]) <= _MAX_REPORTED_VALUE_COUNT or field.dtype.kind == "c":
        return None
    values = field.to_array()
    values = values[np.isfinite(values).reshape(len(values), -1).all(1)]
    return np.sort(values, 0)[len(values) // 2].tolist() if len(values) else None


def summarize_diagnostics(fields: Mapping[str, ChunkedArray]) -> dict[str, Any]:
    """Return the number of signals, how their runs ended, and what was learned."""
    summary: dict[str, Any] = {"signals": fields["status"].shape[0]}
    summary |= {name: _summarize_field(fields[name]) for name in ("status", "solver", "noise_var") if name in fields}
    learned = {
        name.removeprefix(LEARNED_PREFIX): value
        for name, field in fields.items()
        if name.startswith(LEARNED_PREFIX) and (value := _summarize_field(field)) is not None
    }
    if centers := fields.get(f"{LEARNED_PREFIX}center"):  # A volume has one for each slice.
        learned["center"] = _summarize_field(as_chunked_array(centers.to_array().ravel()))
    learned.pop("noise_var", None)
    return summary | {"misfit_cause": learned.pop("misfit_cause", None), "learned": learned}


def _write_record(output: Path, arrays: Mapping[str, object]) -> None:
    entries = {name.replace(".", "_"): value for name, value in arrays.items() if value is not None}
    write_arrays(output, entries | make_version_entry("result"))


def write_result(
    output: Path,
    fields: dict[str, ChunkedArray],
    is_single: bool,
    channel_axis: int | None,
    signal_names: Sequence[str] | None = None,
    entry_names: Sequence[str] | None = None,
    inputs: Sequence[Path] = (),
) -> dict[str, Any]:
    """Write a result, and return the summary that `recover_file` documents.

    Args:
        output: The file to write, with one of `RESULT_SUFFIXES`.
        fields: The result's fields, with the signals first.
        is_single: Whether the input was one signal with no batch axis, which the output then omits too.
        channel_axis: The colour axis of one signal.
        signal_names: The name of each signal, for .csv.
        entry_names: The name of each entry of a signal, for .csv.
        inputs: The files that the job reads.
    """
    mean = fields["mean"]
    variance = fields["variance"]
    layout = {"shape": mean.shape[1:], "channel_axis": channel_axis}
    summary = summarize_diagnostics(fields) | layout
    if get_suffix(output) in ARRAY_SUFFIXES:
        arrays = {name: _read_first_rows(field, 1)[0] if is_single else field for name, field in fields.items()}
        _write_record(output, {**arrays, **layout})
    else:
        names = {"signal_names": signal_names, "entry_names": entry_names}
        summary |= write_estimates(output, mean, variance, status=fields["status"], inputs=inputs, **names)
    return summary | {"preview": {name: _read_first_rows(fields[name], PREVIEW_COUNT) for name in IMAGE_FIELDS}}


def write_image_result(
    output: Path,
    images: Mapping[str, LabeledArray],
    diagnostics: Mapping[str, ChunkedArray],
    geometry: Geometry,
    signal_axes: str,
    inputs: Sequence[Path] = (),
) -> dict[str, Any]:
    """Write the result of an imaging command with the axes of its input, and return its summary.

    Args:
        output: The file to write, with one of `RESULT_SUFFIXES`.
        images: The fields `IMAGE_FIELDS`.
        diagnostics: The other fields, with one row for each signal.
        geometry: The output's.
        signal_axes: The axes of one signal.
        inputs: The files that the job reads.
    """
    outer_axes = "".join(axis for axis in geometry.axes if axis not in signal_axes)
    own_axes = "".join(axis for axis in geometry.axes if axis in signal_axes)
    summary = summarize_diagnostics(diagnostics) | {"shape": geometry.get_shape(own_axes)}
    summary["channel_axis"] = own_axes.index("S") if "S" in own_axes else None
    summary["axes"] = geometry.axes if set(geometry.axes) & set("ZTC") else None
    summary["spacing"] = {axis: geometry.spacing[axis] for axis in geometry.axes if axis in geometry.spacing}
    summary["spacing_unit"] = geometry.unit if summary["spacing"] else None
    if get_suffix(output) in ARRAY_SUFFIXES:
        arrays = {name: image.transpose(geometry.axes, output.parent) for name, image in images.items()}
        for name, field in diagnostics.items():
            arrays[name] = _reshape_rows(field, geometry.get_shape(outer_axes))
        # A reader takes any axis before `shape` for the batch, so with another layout the whole array is one signal.
        axes = own_axes if len(outer_axes) < 2 and geometry.axes.startswith(outer_axes) else geometry.axes
        layout = {"shape": geometry.get_shape(axes), "channel_axis": axes.index("S") if "S" in axes else None}
        _write_record(output, {**arrays, **layout, **describe_geometry(geometry)})
    elif get_suffix(output) == ".csv":
        shape = (prod(geometry.get_shape(outer_axes)), *geometry.get_shape(own_axes))
        mean, variance = (
            _join_rows(images[name].transpose(outer_axes + own_axes, output.parent), shape) for name in images
        )
        summary |= write_estimates(output, mean, variance, status=diagnostics["status"])
    else:
        summary |= write_labeled_estimates(output, images["mean"], images["variance"], geometry, inputs)
    return summary


def _reshape_rows(field: ChunkedArray, stack_shape: Shape) -> ChunkedArray:
    """Return `field` with `stack_shape` in place of its first axis."""
    shape = (*stack_shape, *field.shape[1:])
    if stack_shape:
        return replace(field, shape=shape)
    return ChunkedArray(shape, field.dtype, lambda: (chunk.reshape(shape) for chunk in field.read()))


def _join_rows(values: ChunkedArray, shape: Shape) -> ChunkedArray:
    """Return `values` with `shape`, in chunks of whole rows."""

    def iterate_rows() -> Iterator[Array]:
        pending = np.zeros(0, values.dtype)
        for chunk in values.read():
            pending = np.concatenate([pending, chunk.ravel()])
            rows, pending = np.split(pending, [len(pending) - len(pending) % prod(shape[1:])])
            yield rows.reshape(-1, *shape[1:])

    return ChunkedArray(shape, values.dtype, iterate_rows)


def _read_first_rows(field: ChunkedArray, max_count: int) -> Array:
    return np.array(next(iter(field.read()))[:max_count])
