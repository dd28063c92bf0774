"""ampkit's own measurement and result files: ordinary .npz, .mat or HDF5 files with a few agreed names."""

from pkgutil import resolve_name
from typing import Any, Protocol

import numpy as np

from ampkit.backend.types import Array, NamedArrays, PathName
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.geometry import Geometry
from ampkit.io.reading import CONTAINER_SUFFIXES, get_suffix, list_entries, read_array, split_source

FORMAT_VERSION = 1
KINDS = ("measurements", "result")
# The public class that each stored operator name denotes. Like an entry point, it is resolved only when a file
# uses it, so that this package stays a leaf.
_TRANSFORM_CLASS_NAMES = {"fourier": "Fourier", "dct": "DCT", "hadamard": "Hadamard", "mask": "Mask"}
TRANSFORMS = tuple(_TRANSFORM_CLASS_NAMES)


class StorableTransform(Protocol):
    """What a file stores of a subsampled transform."""

    @property
    def indices(self) -> Array: ...
    @property
    def signs(self) -> Array | None: ...
    @property
    def complex_signal(self) -> bool | None: ...


def check_format_version(version: int, supported_version: int) -> None:
    """Raise `ContentError` if a file's format `version` is newer than this release reads."""
    if version > supported_version:
        raise ContentError(f"format version {version} is newer than the supported {supported_version}: upgrade ampkit")


def make_version_entry(kind: str) -> dict[str, int]:
    """Return the entry that marks a file as one of `KINDS`, with the format version as its value."""
    return {f"ampkit_{kind}_version": FORMAT_VERSION}


def read_fields(source: PathName, *names: str) -> NamedArrays:
    """Return those of the named entries that a file has. They are flattened, as MATLAB gives each two axes."""
    path = split_source(source)[0]
    if get_suffix(path) not in CONTAINER_SUFFIXES:
        return {}
    with wrap_file_errors(path):
        entries = list_entries(path)
        return {name: np.ravel(entries[name].load(False)) for name in names if name in entries}


def get_file_kind(source: PathName) -> str | None:
    """Return which of `KINDS` a file is, or None if ampkit did not write it or `source` names one entry.

    Raises:
        ValueError: If the file is unreadable, or a newer release wrote it.
    """
    path, name = split_source(source)
    kinds = {key: kind for kind in KINDS for key in make_version_entry(kind)}
    for key, version in (read_fields(path, *kinds) if name is None else {}).items():
        with wrap_file_errors(path):
            check_format_version(int(version.item()), FORMAT_VERSION)
        return kinds[key]
    return None


def get_transform_class(kind: str) -> Any:
    """Return the operator class that a stored name, one of `TRANSFORMS`, denotes."""
    return resolve_name(f"ampkit.operators:{_TRANSFORM_CLASS_NAMES[kind]}")


def describe_transform(operator: StorableTransform) -> dict[str, object]:
    """Return the entries that `read_operator` needs. They include indices and signs, so no seed has to stay valid."""
    kind = next(kind for kind in TRANSFORMS if isinstance(operator, get_transform_class(kind)))
    signs = {} if operator.signs is None else {"signs": operator.signs.ravel().astype(np.int8)}
    return {"operator": kind, "indices": operator.indices, "complex_signal": int(bool(operator.complex_signal))} | signs


def read_layout(source: PathName) -> dict[str, Any]:
    """Return those of `shape`, `channel_axis` and `noise_var` that a file has, as keywords for `recover`."""
    fields = read_fields(source, "shape", "channel_axis", "noise_var")
    with wrap_file_errors(source):
        return {
            name: tuple(map(int, values)) if name == "shape" else values[0].item() for name, values in fields.items()
        }


def read_operator(source: PathName, decimal: str | None = None, *, header: bool | None = None) -> Any:
    """Read a matrix from any file, or the matrix or matrix-free operator of a measurement file.

    Args:
        source: As in `read_array`.
        decimal: As in `read_array`.
        header: As in `read_array`.

    Returns:
        An (M, N) array, sparse matrix or operator, which `recover` takes as `A`.

    Raises:
        ValueError: If the file is unreadable.
    """
    if get_file_kind(source) != "measurements":
        return read_array(source, decimal=decimal, header=header)
    fields = read_fields(source, "operator", "indices", "signs", "complex_signal")
    if "operator" not in fields:
        return read_array(f"{source}:A")
    with wrap_file_errors(source):
        layout = read_layout(source)
        kind = str(fields["operator"][0])
        signs = fields["signs"].reshape(layout["shape"]) if "signs" in fields else None
        options = {"complex_signal": bool(fields["complex_signal"][0])} if kind == "fourier" else {}
        return get_transform_class(kind)(
            layout["shape"], fields["indices"], signs, channel_axis=layout.get("channel_axis"), **options
        )


def describe_geometry(geometry: Geometry) -> dict[str, object]:
    """Return the entries of a result that `read_geometry` needs. An unknown spacing is NaN."""
    spacing = [geometry.spacing.get(axis, np.nan) for axis in geometry.axes]
    entries = {
        "axes": geometry.axes,
        "spacing": None if np.isnan(spacing).all() else spacing,
        "spacing_unit": geometry.unit,
        "affine": geometry.affine,
        "affine_axes": None if geometry.affine is None else geometry.voxel_axes,
        "full_scale": geometry.full_scale,
    }
    return {name: value for name, value in entries.items() if value is not None}


def read_geometry(source: PathName) -> Geometry | None:
    """Return the geometry of the mean in a result of an imaging command, or None for any other source."""
    path, name = split_source(source)
    if name not in (None, "mean") or get_file_kind(path) != "result":
        return None
    fields = read_fields(path, "axes", "spacing", "spacing_unit", "affine", "affine_axes", "full_scale")
    if "axes" not in fields:
        return None
    axes = str(fields["axes"][0])
    with wrap_file_errors(path):
        steps = zip(axes, fields.get("spacing", np.full(len(axes), np.nan)).tolist(), strict=True)
        return Geometry(
            axes,
            read_array(f"{path}:mean", lazy=True).shape,
            {axis: step for axis, step in steps if np.isfinite(step)},
            str(fields["spacing_unit"][0]) if "spacing_unit" in fields else None,
            str(fields["affine_axes"][0]) if "affine" in fields else "YXZ",
            fields["affine"].reshape(4, 4) if "affine" in fields else None,
            int(fields["full_scale"][0]) if "full_scale" in fields else None,
        )
