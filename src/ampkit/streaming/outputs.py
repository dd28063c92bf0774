"""Writing a job's result fields in the format that the output's suffix selects."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.estimates import ESTIMATE_SUFFIXES, check_estimate_output, write_estimates
from ampkit.io.reading import get_suffix
from ampkit.io.records import make_version_entry
from ampkit.io.writing import ARRAY_SUFFIXES, ChunkedArray, check_output, write_arrays

RESULT_SUFFIXES = ARRAY_SUFFIXES + ESTIMATE_SUFFIXES
PREVIEW_COUNT = 8


def check_result_output(output: Path, count: int, shape: Shape, dtype: np.dtype[Any], inputs: Sequence[Path]) -> None:
    """Raise `ValueError` if the format of `output` cannot store `count` signals of `shape`, or replaces an input."""
    check_output(output, RESULT_SUFFIXES, inputs, count * prod(shape) * dtype.itemsize)
    if get_suffix(output) in ESTIMATE_SUFFIXES:
        check_estimate_output(output, count, shape, dtype.kind == "c", inputs)


def write_result(
    output: Path,
    fields: dict[str, ChunkedArray],
    is_single: bool,
    channel_axis: int | None,
    signal_names: Sequence[str] | None = None,
    entry_names: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Write a result, and return the summary that `recover_file` documents.

    Args:
        output: The file to write, with one of `RESULT_SUFFIXES`.
        fields: The result's fields, with the signals first.
        is_single: Whether the input was one signal with no batch axis, which the output then omits too.
        channel_axis: The colour axis of one signal.
        signal_names: The name of each signal, for .csv.
        entry_names: The name of each entry of a signal, for .csv.
    """
    mean, variance = fields["mean"], fields["variance"]
    summary: dict[str, Any] = {"signals": mean.shape[0]}
    for name in ("status", "solver"):
        summary[name] = dict(Counter(value for chunk in fields[name].read() for value in chunk.tolist()))
    layout = {"shape": mean.shape[1:], "channel_axis": channel_axis}
    summary |= layout
    if get_suffix(output) in ARRAY_SUFFIXES:
        arrays: dict[str, object] = {
            name.replace(".", "_"): _read_first_rows(field, 1)[0] if is_single else field
            for name, field in fields.items()
        }
        arrays |= {name: value for name, value in layout.items() if value is not None}
        write_arrays(output, arrays | make_version_entry("result"))
    else:
        summary |= write_estimates(
            output, mean, variance, status=fields["status"], signal_names=signal_names, entry_names=entry_names
        )
    return summary | {"preview": {name: _read_first_rows(fields[name], PREVIEW_COUNT) for name in ("mean", "variance")}}


def _read_first_rows(field: ChunkedArray, max_count: int) -> Array:
    return np.array(next(iter(field.read()))[:max_count])
