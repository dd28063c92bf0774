"""`repair_recording` from a file to a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ampkit
from ampkit import channels
from ampkit.backend.catalog import DIAGNOSTIC_DTYPES
from ampkit.backend.types import Array
from ampkit.io import read_array
from ampkit.io.atomic import lock_output
from ampkit.io.audio import read_wav, write_wav
from ampkit.io.chunked import LabeledArray, as_chunked_array
from ampkit.io.errors import wrap_file_errors
from ampkit.io.geometry import Geometry
from ampkit.io.reading import get_suffix
from ampkit.io.writing import ARRAY_SUFFIXES
from ampkit.streaming.inputs import parse_channel
from ampkit.streaming.outputs import IMAGE_FIELDS, summarize_diagnostics, write_image_result

RECORDING_SUFFIXES = (*ARRAY_SUFFIXES, ".csv", ".wav")


def _read_tracks(source: str, signals: str | None, **table_options: Any) -> tuple[Array, str]:
    """Return (tracks, samples) values, and the file's axes: X for the samples and Q for the tracks."""
    values = read_array(source, **table_options)
    if not isinstance(values, np.ndarray) or values.ndim not in (1, 2):
        raise ValueError(f"{source}: expected a recording of one or several tracks, got shape {values.shape}")
    if values.ndim == 1:
        return values[None], "X"
    has_rows = values.shape[0] < values.shape[1] if signals is None else signals == "rows"
    return (values, "QX") if has_rows else (values.T, "XQ")


def repair_file(
    source: str,
    output: Path,
    inputs: Sequence[Path],
    mask: str | None,
    channel: str | None,
    signals: str | None,
    table_options: dict[str, Any],
    **options: Any,
) -> dict[str, Any]:
    """Repair the missing and the clipped samples of a recording, and write the result with the recording's axes.

    Args:
        source: The recording, as `io.read_array` takes it. NaN marks a missing sample.
        output: The file to write, with one of `RECORDING_SUFFIXES`.
        inputs: The files that the job reads.
        mask: A source that is non-zero at each missing sample, of one track or of all.
        channel: A channel's text form. "clipping" with no bounds takes the recording's extremes.
        signals: Whether the tracks are "rows" or "columns". By default, the shorter axis runs over them.
        table_options: The `decimal` and `header` of `io.read_array`.
        **options: Other keywords of `repair_recording`.

    Returns:
        The summary that `recover_file` documents.
    """
    if get_suffix(output) == ".wav" and get_suffix(source) != ".wav":
        raise ValueError(f"cannot write {output}: {source} has no sample rate, so write .npz, .mat, .h5 or .csv")
    with lock_output(output):
        tracks, axes = _read_tracks(source, signals, **table_options)
        is_known = np.isfinite(tracks)
        if mask is not None:
            is_missing = _read_tracks(mask, signals, **table_options)[0] != 0
            if is_missing.shape not in (tracks.shape, (1, tracks.shape[1])):
                raise ValueError(f"{mask}: expected a mask of shape {tracks.shape}, got {is_missing.shape}")
            is_known &= ~is_missing
        if channel is not None and channel.lower() == "clipping" and is_known.any():
            options["channel"] = channels.Clipping(float(tracks[is_known].min()), float(tracks[is_known].max()))
        elif channel is not None:
            options["channel"] = parse_channel(channel)
        elif is_known.all():
            raise ValueError(
                f"{source} has no missing samples: give --mask FILE or --channel clipping to repair it, "
                "or --matrix FILE to recover from it"
            )
        result = ampkit.repair_recording(tracks, is_known, **options)
        diagnostics = {
            name: as_chunked_array(np.asarray(getattr(result, name), dtype))
            for name, dtype in DIAGNOSTIC_DTYPES.items()
        }
        arrays = {name: getattr(result, name) for name in IMAGE_FIELDS}
        if get_suffix(output) == ".wav":
            with wrap_file_errors(source):
                audio = read_wav(Path(source))
            write_wav(output, audio._replace(samples=result.mean.T))
            summary = summarize_diagnostics(diagnostics)
        else:
            lengths = dict(zip("QX", tracks.shape, strict=True))
            geometry = Geometry(axes, tuple(lengths[axis] for axis in axes))
            images = {name: LabeledArray(as_chunked_array(values), "QX", 1) for name, values in arrays.items()}
            summary = write_image_result(output, images, diagnostics, geometry, "X", inputs)
    return summary | {"channel_axis": None, "preview": arrays}
