"""Atomic, private and exclusive output files."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ampkit.backend.types import PathName


def _create_temporary_file(path: PathName, mode: int) -> Path:
    """Create an empty hidden file beside `path`. It keeps the suffix, from which some writers infer the format."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not a regular file")
    temporary = target.with_name(f".{target.stem[:32]}.{secrets.token_hex(4)}{target.suffix}")
    try:
        temporary.touch(mode, exist_ok=False)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    return temporary


def _copy_permissions(source: Path, destination: Path) -> None:
    group = source.stat().st_gid
    if destination.stat().st_gid != group:
        try:
            shutil.chown(destination, group=group)
        except OSError:
            return  # The same mode under another group would admit other users, so the file stays private.
    with suppress(PermissionError):  # FAT and some network file systems have no modes.
        shutil.copystat(source, destination)  # Unlike chmod, this includes access control lists.
    os.utime(destination)


@contextmanager
def atomic_write(path: PathName, *, private: bool = False) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` only if the block succeeds.

    Neither the temporary file nor the result is ever more readable than the file that it replaces.

    Args:
        path: The output file. A symbolic link is followed.
        private: Whether a new file gets mode 0600 instead of the umask's default.

    Raises:
        OSError: If `path` is not a regular file, or its directory is not writable.
    """
    target = Path(path).resolve()
    temporary = _create_temporary_file(path, 0o600 if private or target.exists() else 0o666)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"cannot write {path}: {error.strerror}") from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: PathName) -> None:
    """Raise `OSError` now if `path` could not be written later."""
    _create_temporary_file(path, 0o600).unlink()


@contextmanager
def lock_output(path: PathName) -> Iterator[None]:
    """Hold an exclusive lock on the output `path`. The operating system releases it if the process is killed.

    The lock is not reentrant, and every spelling of a path shares it.

    Raises:
        OSError: At once, if another job holds the lock or `path` is not writable.
    """
    from filelock import FileLock, Timeout

    check_writable(path)
    target = Path(path).resolve()
    lock_path = target.with_name(f".{target.name}.lock")
    lock = FileLock(lock_path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise OSError(
            f"cannot write {path}: it is locked by another running job; wait for that job, or choose another output"
        ) from None
    try:
        yield
    finally:
        # Unlinking before the release is safe, as filelock rejects an unlinked inode. On Windows it unlinks itself.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()


def create_private_directory(path: PathName) -> Path:
    """Create the directory `path` with mode 0700, or restrict an existing one to that mode, and return it."""
    directory = Path(path)
    directory.mkdir(0o700, exist_ok=True)
    if directory.stat().st_mode & 0o077:
        with suppress(PermissionError):  # FAT and some network file systems have no modes.
            directory.chmod(0o700)
    return directory
