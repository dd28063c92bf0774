"""Checkpoints that resume only the job that wrote them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ampkit.backend.fingerprint import compute_fingerprint
from ampkit.backend.types import NamedArrays, PathName
from ampkit.io.atomic import lock_output
from ampkit.io.tensors import read_tensors, write_tensors


class Snapshot(NamedTuple):
    counters: dict[str, Any]  # JSON values.
    arrays: NamedArrays


@dataclass(frozen=True)
class Checkpoint:
    """One named section of a checkpoint file. A `path` of None stores nothing."""

    path: PathName | None = None
    fingerprint: str = ""
    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # Shared by all sections of the file.
    section: str = "main"

    def get_section(self, name: str) -> Checkpoint:
        """Return the checkpoint of one stage of the job, which is stored in the same file."""
        return replace(self, section=name)

    def load(self) -> Snapshot | None:
        """Return the last snapshot of this section, or None for a new run."""
        return self.snapshots.get(self.section)

    def save(self, counters: dict[str, Any], arrays: NamedArrays) -> None:
        """Replace the snapshot of this section, and rewrite the file atomically."""
        if self.path is not None:
            self.snapshots[self.section] = Snapshot(counters, arrays)
            self._write(self.path)

    def _write(self, path: PathName) -> None:
        sections = self.snapshots.items()
        header = {"fingerprint": self.fingerprint, "sections": {name: part.counters for name, part in sections}}
        arrays = {f"{name}/{key}": array for name, part in sections for key, array in part.arrays.items()}
        write_tensors(path, "checkpoint", header, arrays, private=True)  # Training state can resemble examples.


@contextmanager
def open_checkpoint(path: PathName | Checkpoint | None, get_identity: Callable[[], object]) -> Iterator[Checkpoint]:
    """Lock and read the checkpoint file `path`, which need not exist.

    Args:
        path: The file; or None for no file; or a section of a file that the caller has opened.
        get_identity: Returns everything that determines the job's result. It is called only for a file.

    Raises:
        ValueError: If the file is damaged, or was written by a job with another identity.
        OSError: If `path` is not writable, or another job has locked it.
    """
    if path is None or isinstance(path, Checkpoint):
        yield path or Checkpoint()
        return
    with lock_output(path):
        checkpoint = Checkpoint(path, compute_fingerprint(get_identity()))
        if Path(path).exists():
            header, arrays = read_tensors(path, "checkpoint")
            if header.get("fingerprint") != checkpoint.fingerprint:
                raise ValueError(
                    f"checkpoint {path} belongs to other settings or examples: delete it or choose another path"
                )
            checkpoint.snapshots.update({name: Snapshot(values, {}) for name, values in header["sections"].items()})
            for key, array in arrays.items():
                section, _, name = key.partition("/")
                checkpoint.snapshots[section].arrays[name] = array
        try:
            yield checkpoint
        except KeyboardInterrupt:
            if not checkpoint.snapshots:
                checkpoint._write(path)
            raise


@contextmanager
def save_on_interrupt(save: Callable[[], None]) -> Iterator[None]:
    """Defer Ctrl-C to the end of the block, where the state is consistent; then call `save` and raise it."""
    interrupted = threading.Event()
    can_defer = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if can_defer:
        signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield
        if interrupted.is_set():
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        save()
        raise
    finally:
        if can_defer:
            signal.signal(signal.SIGINT, signal.default_int_handler)
