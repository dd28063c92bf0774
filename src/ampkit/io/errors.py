"""The one error type for unreadable files."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ampkit.backend.types import PathName


class FileError(ValueError):
    """A file that cannot be read as requested. The message is one line with the path and the cause."""


class ContentError(ValueError):
    """A cause that our own parsers diagnosed. `wrap_file_errors` prefixes the path."""


@contextmanager
def wrap_file_errors(path: PathName, mismatch: str = "of another type") -> Iterator[None]:
    """Convert every exception to a `FileError` that names `path`: on damaged input, libraries raise any type.

    `mismatch` ends the sentence "the file is truncated, damaged or ...".
    """
    try:
        yield
    except FileError:
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # A stored exception must not keep the file open.
        if isinstance(error, ContentError | PermissionError):
            raise FileError(f"{path}: {_format_cause(error)}") from None
        if isinstance(error, MemoryError):
            raise FileError(f"{path}: the declared data does not fit in memory") from None
        raise FileError(f"{path}: the file is truncated, damaged or {mismatch} ({_format_cause(error)})") from error


def _format_cause(error: Exception) -> str:
    """Return one printable line. The message may quote arbitrary bytes of the file."""
    message = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    return "".join(character if character.isprintable() else "?" for character in message[:600])
