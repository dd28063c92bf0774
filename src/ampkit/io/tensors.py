"""The safetensors container of saved priors and training checkpoints."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from ampkit.backend.types import NamedArrays, PathName
from ampkit.io.atomic import atomic_write
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.records import check_format_version

FORMAT_VERSION = 1


def _compute_checksum(header: str, arrays: NamedArrays) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()


def write_tensors(
    path: PathName, kind: str, header: dict[str, Any], arrays: NamedArrays, *, private: bool = False
) -> None:
    """Atomically write `arrays`, a JSON `header` and their checksum as an ampkit file of this `kind`.

    With `private`, a new file gets mode 0600.
    """
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": f"ampkit-{kind}", "format_version": str(FORMAT_VERSION), "header": json.dumps(header)}
    content = save(arrays, metadata | {"sha256": _compute_checksum(metadata["header"], arrays)})
    with atomic_write(path, private=private) as temporary:
        temporary.write_bytes(content)


def read_tensors(path: PathName, kind: str) -> tuple[dict[str, Any], NamedArrays]:
    """Return the header and the arrays that `write_tensors` stored.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file is damaged, of another kind, or from a newer release.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file")
    with wrap_file_errors(path, f"not an ampkit {kind}"), safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != f"ampkit-{kind}":
            raise ContentError(f"the file is in safetensors format, but is not an ampkit {kind}")
        check_format_version(int(metadata["format_version"]), FORMAT_VERSION)
        arrays = file.get_tensors()
        if "sha256" in metadata and metadata["sha256"] != _compute_checksum(metadata["header"], arrays):
            raise ContentError("the file is damaged: its checksum does not match its content")
        return dict(json.loads(metadata["header"])), arrays
