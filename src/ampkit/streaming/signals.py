"""`recover_file`: `recover` from a file of measurements to a file of results."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.tasks import TaskClient
from ampkit.backend.threads import split_range
from ampkit.backend.types import Array, PathName
from ampkit.inference.batches import Job
from ampkit.io import records
from ampkit.io.atomic import lock_output
from ampkit.io.orientation import read_measurements
from ampkit.io.reading import read_column_names, split_source
from ampkit.io.writing import check_output
from ampkit.streaming.chunks import ChunkedJob, run_chunks
from ampkit.streaming.inputs import ReshapedRows, check_order, load_operator, parse_channel
from ampkit.streaming.outputs import RESULT_SUFFIXES, check_result_output, write_result

# Larger chunks cost memory and lose more work to an interruption. The size is independent of the number of workers,
# so that the results are too.
_CHUNK_ENTRY_COUNT = 1 << 20


def recover_file(
    source: PathName,
    A: Any,
    output: PathName,
    prior: Any = None,
    *,
    signals: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    order: str | None = None,
    client: TaskClient = None,
    progress: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Recover every signal in a file, and write the result. After an interruption, the same call resumes.

    The channel, noise variance, shape and colour axis in a file from `ampkit measure` apply unless `options`
    gives other values.

    Args:
        source: The measurements, as `io.read_array` takes them. Large .npy, .npz and HDF5 arrays are streamed.
        A: As in `recover`; or a file, as `io.read_operator` takes it; or None for the operator stored in `source`.
        output: A .npz, .mat or HDF5 file for the whole result; .csv, .cfl or .nii for the means and standard
            deviations; or .png or .tif for the means.
        prior: As in `recover`.
        signals: "rows" or "columns", where the array's shape is ambiguous.
        decimal: "." or ",", where a text file is ambiguous.
        header: Whether a table's first row of numbers is a header, where that is ambiguous.
        order: "C" if `A` acts on images flattened row by row, "F" if column by column. It is required where
            the signals are images and `A` names a .mat file that ampkit did not write; otherwise "C" is the default.
        client: A `dask.distributed.Client` to run the chunks on.
        progress: Whether to show a progress bar. By default, only on a terminal.
        **options: Other keywords of `recover`, except `start`.

    Returns:
        The number of "signals", how many had each "status" and "solver", their "shape" and "channel_axis", the
        median "noise_var", a summary of what was "learned", and a "preview" with the "mean" and "variance" of the
        first few. For the other programs' formats, "files" lists the files written. For PNG, "value_range" has the
        values of black and white, and "png_clipped_values" counts the values outside it.

    Raises:
        ValueError: If an input is invalid, or `OUTPUT.parts` belongs to a different job.
        OSError: If `output` is not writable or another running job has locked it, or the cluster is lost.
    """
    output = Path(output)
    inputs = [split_source(name)[0] for name in (source, A) if isinstance(name, str | PathLike)]
    check_output(output, RESULT_SUFFIXES, inputs)
    with lock_output(output):
        stored = _read_stored_options(source)
        if A is None and stored is None:
            raise ValueError(f"{source} has no stored operator: give the matrix with --matrix FILE or FILE:NAME")
        options = (stored or {}) | {name: value for name, value in options.items() if value is not None}
        if isinstance(options.get("channel"), str):
            options["channel"] = parse_channel(options["channel"])
        if order == "F":
            options["order"] = order
        operator = load_operator(inputs[0] if A is None else A, decimal, header)
        batch = read_measurements(inputs[0] if stored else source, operator.shape[0], signals, decimal, header)
        count = batch.rows.shape[0]
        job = Job(checks.check_array(str(source), batch.rows[:1], finite=False), operator, prior, options)
        spec = job.recovery.problem.spec
        check_order(order, spec.shape, A)
        check_result_output(output, count, spec.shape, job.recovery.dtype, inputs)
        chunks = split_range(count, -(-count * max(operator.shape) // _CHUNK_ENTRY_COUNT))

        def read_chunk(index: int) -> tuple[Array, int]:
            y = np.ascontiguousarray(batch.rows[chunks[index]])
            first_index = chunks[index].start
            if not np.isfinite(y).all():
                row, column = np.argwhere(~np.isfinite(y))[0]
                raise ValueError(
                    f"{source}: expected a finite value at measurement {column + 1} of signal "
                    f"{first_index + row + 1}, got {y[row, column]}"
                )
            return y, first_index

        entry_names = read_column_names(A, decimal, header) if isinstance(A, str | PathLike) else None
        if entry_names:
            entry_names = ReshapedRows(np.array([entry_names]), spec.shape, order)[:].ravel().tolist()
        settings = *job.arguments[:3], options | {"callback": None}
        with run_chunks(ChunkedJob(job, read_chunk, len(chunks), count, settings), output, client, progress) as fields:
            return write_result(output, fields, batch.single, spec.channel_axis, batch.names, entry_names, inputs)


def _read_stored_options(source: PathName) -> dict[str, Any] | None:
    """Return the options stored with the measurements by `ampkit measure`, or None for any other source."""
    path, name = split_source(source)
    if name not in (None, "y") or records.get_file_kind(path) != "measurements":
        return None
    channel = {name: str(values[0]) for name, values in records.read_fields(path, "channel").items()}
    return records.read_layout(path) | channel
