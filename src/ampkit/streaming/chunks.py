"""The mechanism of every resumable job: compute the missing chunks, and store each one."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import ampkit
from ampkit.backend.fingerprint import compute_fingerprint
from ampkit.backend.progress import show_progress
from ampkit.backend.tasks import LocalWorkers, TaskClient, map_tasks
from ampkit.backend.types import Array, NamedArrays
from ampkit.io.atomic import atomic_write, create_private_directory
from ampkit.io.writing import ChunkedArray

_CHUNK_FILE_NAME = re.compile(r"(0|[1-9]\d*)\.npy")
_FINGERPRINT_BYTES, _CHECKSUM_BYTES = 64, 4


@dataclass(frozen=True)
class ChunkedJob[Input]:
    """A job that is divided into independent chunks of signals.

    Attributes:
        compute: Maps a chunk's input to its result fields, each with the signals first. It must be picklable.
        read_input: Reads the input of the chunk with a given index. It runs in the calling process.
        chunk_count: The number of chunks.
        signal_count: The number of signals in all chunks together.
        settings: Everything other than a chunk's input that determines its result.
    """

    compute: Callable[[Input], NamedArrays]
    read_input: Callable[[int], Input]
    chunk_count: int
    signal_count: int
    settings: object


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
        yield _join_chunks(job, lambda index: fields)
        return

    directory = output.with_name(output.name + ".parts")
    settings_fingerprint = compute_fingerprint(ampkit.__version__, job.settings)

    def read_task(index: int) -> tuple[tuple[int, str], Input]:
        chunk_input = job.read_input(index)
        return (index, compute_fingerprint(settings_fingerprint, index, chunk_input)), chunk_input

    finished = _find_finished_chunks(directory, job.chunk_count, lambda index: read_task(index)[0][1])
    tasks = (read_task(index) for index in range(job.chunk_count) if index not in finished)
    with (
        show_progress("Recovering", job.chunk_count, progress) as advance,
        closing(map_tasks(client, job.compute, tasks)) as results,
    ):
        advance(len(finished))
        for (index, fingerprint), fields in results:
            _write_chunk(create_private_directory(directory) / f"{index}.npy", fields, fingerprint)
            advance(1)
    yield _join_chunks(job, lambda index: _read_chunk(directory / f"{index}.npy"))
    with suppress(OSError):  # The output is complete, so a leftover file is not a failure.
        for path in directory.iterdir():
            path.unlink()
        directory.rmdir()


def _join_chunks[Input](job: ChunkedJob[Input], read_fields: Callable[[int], NamedArrays]) -> dict[str, ChunkedArray]:
    def iterate_field(name: str) -> Iterator[Array]:
        return (read_fields(index)[name] for index in range(job.chunk_count))

    return {
        name: ChunkedArray((job.signal_count, *values.shape[1:]), values.dtype, partial(iterate_field, name))
        for name, values in read_fields(0).items()
    }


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


def _write_chunk(path: Path, fields: NamedArrays, fingerprint: str) -> None:
    """Write one record per signal in .npy format, followed by `fingerprint` and the CRC-32 of both."""
    records = np.rec.fromarrays(
        list(fields.values()), [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
    )
    with atomic_write(path, private=True) as temporary, temporary.open("r+b") as file:
        np.save(file, records)
        file.write(fingerprint.encode())
        file.seek(0)
        file.write(zlib.crc32(file.read()).to_bytes(_CHECKSUM_BYTES))


def _read_fingerprint(path: Path) -> str | None:
    """Return the fingerprint in a chunk's file, or None if the file is damaged."""
    content = path.read_bytes()
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    is_intact = body and zlib.crc32(body).to_bytes(_CHECKSUM_BYTES) == checksum
    return body[-_FINGERPRINT_BYTES:].decode() if is_intact else None


def _read_chunk(path: Path) -> NamedArrays:
    records = np.load(path, "r")
    return {name: records[name] for name in records.dtype.names}
