"""The mechanism of every resumable job: compute the missing chunks, and store each one."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np

import ampkit
from ampkit.backend.fingerprint import compute_fingerprint
from ampkit.backend.progress import show_progress
from ampkit.backend.tasks import LocalThreads, LocalWorkers, TaskClient, map_tasks
from ampkit.backend.types import Array, NamedArrays, Shape
from ampkit.io.atomic import atomic_write, create_private_directory
from ampkit.io.chunked import ChunkedArray, as_chunked_array

_CHUNK_FILE_NAME = re.compile(r"(0|[1-9]\d*)\.npz")
_FINGERPRINT_BYTES = 64
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 1 << 24

# The shape of one signal's entry, and the dtype, of each field.
type _Layout = dict[str, tuple[Shape, np.dtype[Any]]]


@dataclass(frozen=True)
class ChunkedJob[Input]:
    """A job that is divided into independent chunks of signals.

    Attributes:
        compute: Maps a chunk's input to its result fields, each with the signals first, and "status" among them.
            It must be picklable.
        read_input: Reads the input of the chunk with a given index. It runs in the calling process.
        chunk_count: The number of chunks.
        signal_count: The number of signals in all chunks together.
        settings: Everything other than a chunk's input that determines its result.
        is_concurrent: Whether chunks are small enough to run side by side on this process's threads.
    """

    compute: Callable[[Input], NamedArrays]
    read_input: Callable[[int], Input]
    chunk_count: int
    signal_count: int
    settings: object
    is_concurrent: bool = False


@contextmanager
def run_chunks[Input](
    job: ChunkedJob[Input], output: Path, client: TaskClient, progress: bool | None
) -> Iterator[dict[str, ChunkedArray]]:
    """Run `job` and yield its result fields, for the block to write to `output`. The caller holds `lock_output`.

    Finished chunks are kept in the private directory `OUTPUT.parts` until the block succeeds. A later run reuses a
    chunk only if it is intact and was computed from the same settings and input values.

    Args:
        job: The job.
        output: The file that the block writes.
        client: Where to run the chunks, as in `map_tasks`.
        progress: Whether to show a progress bar. None shows it only on a terminal.

    Raises:
        ValueError: If `OUTPUT.parts` belongs to a different job.
    """
    if job.chunk_count == 1:
        client = None if isinstance(client, LocalWorkers) else client  # This process has every thread.
        with show_progress("Recovering", None, progress):
            ((_, fields),) = map_tasks(client, job.compute, [(0, job.read_input(0))])
        yield {name: as_chunked_array(values) for name, values in fields.items()}
        return

    directory = output.with_name(output.name + ".parts")
    settings_fingerprint = compute_fingerprint(ampkit.__version__, job.settings)

    def read_task(index: int) -> tuple[tuple[int, str], Input]:
        chunk_input = job.read_input(index)
        return (index, compute_fingerprint(settings_fingerprint, index, chunk_input)), chunk_input

    finished = _find_finished_chunks(directory, job.chunk_count, lambda index: read_task(index)[0][1])
    layouts = {index: _get_layout(_read_chunk(directory / f"{index}.npz")) for index in finished}
    client = LocalThreads() if client is None and job.is_concurrent else client
    tasks = (read_task(index) for index in range(job.chunk_count) if index not in finished)
    with (
        show_progress("Recovering", job.chunk_count, progress) as advance,
        closing(map_tasks(client, job.compute, tasks)) as results,
    ):
        advance(len(finished))
        for (index, fingerprint), fields in results:
            _write_chunk(create_private_directory(directory) / f"{index}.npz", fields, fingerprint)
            layouts[index] = _get_layout(fields)
            del fields  # The next chunk needs its memory.
            advance(1)
    yield _join_chunks(job, directory, layouts)
    with suppress(OSError):  # The output is complete, so a leftover file is not a failure.
        for path in directory.iterdir():
            path.unlink()
        directory.rmdir()


def _get_layout(fields: NamedArrays) -> _Layout:
    return {name: (values.shape[1:], values.dtype) for name, values in fields.items()}


def _join_chunks[Input](
    job: ChunkedJob[Input], directory: Path, layouts: dict[int, _Layout]
) -> dict[str, ChunkedArray]:
    """Join each field over the chunks. Where a chunk has less of it, or none, the rest is NaN or empty text."""

    def iterate_field(name: str, shape: Shape, dtype: np.dtype[Any]) -> Iterator[Array]:
        for index in range(job.chunk_count):
            is_present = name in layouts[index]
            with np.load(directory / f"{index}.npz") as archive:
                values = archive[name if is_present else "status"]
            if not is_present or values.shape[1:] != shape:
                padded = np.full((len(values), *shape), "" if dtype.kind == "U" else np.nan, dtype)
                if is_present:
                    values = np.expand_dims(values, tuple(range(values.ndim, padded.ndim)))
                    padded[tuple(map(slice, values.shape))] = values
                values = padded
            yield values.astype(dtype, copy=False)

    fields = {}
    for name in dict.fromkeys(name for index in sorted(layouts) for name in layouts[index]):
        shapes, dtypes = zip(*{layout[name] for layout in layouts.values() if name in layout}, strict=True)
        shape = tuple(map(max, zip_longest(*shapes, fillvalue=1)))
        dtype = np.result_type(*dtypes)
        is_padded = len(set(shapes)) > 1 or any(name not in layout for layout in layouts.values())
        dtype = np.dtype(float) if is_padded and dtype.kind in "biu" else dtype
        fields[name] = ChunkedArray((job.signal_count, *shape), dtype, partial(iterate_field, name, shape, dtype))
    return fields


def _find_finished_chunks(directory: Path, chunk_count: int, get_fingerprint: Callable[[int], str]) -> set[int]:
    finished = set()
    for path in directory.glob("[!.]*"):  # A hidden file is the temporary file of an interrupted write.
        is_chunk = _CHUNK_FILE_NAME.fullmatch(path.name) and int(path.stem) < chunk_count
        if is_chunk and (fingerprint := _read_fingerprint(path)) is None:
            continue
        if not is_chunk or fingerprint != get_fingerprint(int(path.stem)):
            raise ValueError(
                f"{directory} contains the unfinished work of a different job: delete it, or choose another output"
            )
        finished.add(int(path.stem))
    return finished


def _compute_checksum(file: IO[bytes], byte_count: int) -> bytes:
    """Return the CRC-32 of the first `byte_count` bytes of `file`."""
    file.seek(0)
    checksum = 0
    for start in range(0, byte_count, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, byte_count - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)


def _write_chunk(path: Path, fields: NamedArrays, fingerprint: str) -> None:
    """Write `fields` in .npz format. The archive's comment is `fingerprint`, and the CRC-32 of all before it."""
    with atomic_write(path, private=True) as temporary, temporary.open("r+b") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = fingerprint.encode() + bytes(_CHECKSUM_BYTES)
            for name, values in fields.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)
        file.write(_compute_checksum(file, file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES))


def _read_fingerprint(path: Path) -> str | None:
    """Return the fingerprint in a chunk's file, or None if the file is damaged."""
    byte_count = path.stat().st_size - _CHECKSUM_BYTES
    with path.open("rb") as file:
        if byte_count < _FINGERPRINT_BYTES or _compute_checksum(file, byte_count) != file.read():
            return None
        file.seek(byte_count - _FINGERPRINT_BYTES)
        return file.read(_FINGERPRINT_BYTES).decode()


def _read_chunk(path: Path) -> NamedArrays:
    with np.load(path) as archive:
        return dict(archive)
