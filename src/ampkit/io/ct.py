"""CT scans from Data Exchange files, TIFF stacks, Helsinki Tomography .mat files and plain arrays."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path

import numpy as np

from ampkit.backend.types import Array, PathName
from ampkit.io.entries import Entries
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.images import read_image_stack
from ampkit.io.lazy import LazyArray, stack_lazily
from ampkit.io.orientation import load_dense_array
from ampkit.io.reading import CONTAINER_SUFFIXES, check_file, get_suffix, is_image_source, list_entries, split_source
from ampkit.io.tables import TableOptions

# Files store whole projections, so each pass over one reads a band of slices. Trades memory against passes.
_BAND_BYTES = 1 << 28
_ENTRY_NAMES = {
    "projections": ("exchange/data", "sinogram", "projections", "data"),
    "angles": ("exchange/theta", "angles", "theta"),
    "flat": ("exchange/data_white", "flat", "data_white"),
    "dark": ("exchange/data_dark", "dark", "data_dark"),
}


@dataclass(frozen=True)
class Scan:
    """A CT scan, as `imaging.reconstruct_ct` takes it one slice at a time.

    Attributes:
        projections: (slices, views, detectors) counts if there is a flat field, and otherwise line integrals.
        angles: (views,) radians, if they are known.
        flat: (slices, frames, detectors) counts with no sample.
        dark: (slices, frames, detectors) counts with no beam.
        fan_beam: The arguments of `operators.FanBeam`, or None for a parallel beam.
    """

    projections: Array | LazyArray
    angles: Array | None = None
    flat: Array | LazyArray | None = None
    dark: Array | LazyArray | None = None
    fan_beam: tuple[float, float, float] | None = None


def _read_counts(source: PathName) -> Array | LazyArray:
    """Read an array. Images keep their integer values, so that fields of different bit depths stay comparable."""
    if not is_image_source(path := split_source(source)[0]):
        return load_dense_array(source)
    with wrap_file_errors(path):
        check_file(path)
        stack = read_image_stack(path, lazy=True, normalize=False)
        return stack[0] if len(stack) == 1 else stack


def _move_slices_first(frames: Array | LazyArray) -> Array | LazyArray:
    """Return (frames, slices, detectors) as (slices, frames, detectors)."""
    slices = frames.transpose((1, 0, 2))
    if not isinstance(slices, LazyArray):
        return slices
    band_length = max(1, _BAND_BYTES // (prod(slices.shape[1:]) * slices.dtype.itemsize))
    read_band = lru_cache(1)(lambda band: slices[band * band_length : (band + 1) * band_length])
    return stack_lazily(slices.path, len(slices), lambda index: read_band(index // band_length)[index % band_length])


def _read_field(name: str, source: PathName | None, projections: Array | LazyArray) -> Array | LazyArray | None:
    if source is None:
        return None
    field, (slice_count, _, detector_count) = _read_counts(source), projections.shape
    if field.ndim < 3 and detector_count in (field.shape[-1:] or (0,)) + (prod(field.shape),):
        field = np.reshape(field, (-1, 1, detector_count) if slice_count == 1 else (1, -1, detector_count))
    if field.shape[1:] != (slice_count, detector_count):
        raise ContentError(f"expected {name} frames of shape {(slice_count, detector_count)}, got {field.shape[1:]}")
    return _move_slices_first(field)


def _read_helsinki_scan(entries: Entries, struct: str) -> Scan:
    def read_parameter(*names: str) -> Array:
        keys = [key for name in names if (key := f"{struct}/parameters/{name}") in entries]
        if not keys:
            raise ContentError(f"the scan's geometry lacks {struct}.parameters.{names[0]}")
        return np.ravel(entries[keys[0]].load(False)).astype(float)

    sinogram = entries[f"{struct}/sinogram"].load(False)
    if sinogram.ndim != 2:
        raise ContentError(f"expected a 2-D fan-beam sinogram, got shape {sinogram.shape}")
    fan_beam = (
        read_parameter("distanceSourceOrigin").item(),
        read_parameter("distanceSourceDetector").item(),
        read_parameter("pixelSizePost", "pixelSize").item(),
    )
    return Scan(sinogram[None], np.radians(read_parameter("angles")), fan_beam=fan_beam)


def _read_exchange_layout(path: Path) -> tuple[bool, bool]:
    """Return whether a Data Exchange file has its angles in degrees, and whether it has its slices first."""
    import h5py

    from ampkit.io.hdf5 import read_text_attribute

    with h5py.File(path, "r") as file:
        units = read_text_attribute(file["exchange/theta"], "units", "deg") if "exchange/theta" in file else "deg"
        return "rad" not in units.lower(), read_text_attribute(file["exchange/data"], "axes", "").startswith("y:")


def read_scan(
    source: PathName, angles: PathName | None = None, flat: PathName | None = None, dark: PathName | None = None
) -> Scan:
    """Read a CT scan.

    Args:
        source: A Data Exchange or Helsinki Tomography file; a stack of projection images; or an array that is
            (views, detectors), (views, slices, detectors) or, unless only its first axis matches the number of
            angles, (slices, views, detectors).
        angles: The source of the angles in radians. By default, the file's own.
        flat: The source of the flat field: one frame or a stack. By default, the file's own.
        dark: The source of the dark field, likewise.

    Raises:
        ValueError: If a file is unreadable, or the arrays' shapes disagree.
    """
    path, name = split_source(source)
    with wrap_file_errors(path):
        entries = list_entries(path) if get_suffix(path) in CONTAINER_SUFFIXES else {}
        own = {
            role: next((f"{path}:{key}" for key in keys if key in entries), None) for role, keys in _ENTRY_NAMES.items()
        }
        structs = [key.split("/")[0] for key in entries if key.endswith("/parameters/distanceSourceOrigin")]
        scan = _read_helsinki_scan(entries, structs[0]) if structs else None
        values = scan.angles if scan else None
        if angle_source := angles or own["angles"]:
            values = np.ravel(load_dense_array(angle_source, options=TableOptions(header=False))).astype(float)
        array = scan.projections[0] if scan else _read_counts(source if name else own["projections"] or source)
        if array.ndim not in (2, 3):
            raise ContentError(f"expected a gray sinogram or a stack of projections, got shape {array.shape}")
        has_slices_first = not is_image_source(path) and (values is None or len(values) == array.shape[1])
        if "exchange/data" in entries:
            has_degrees, has_slices_first = _read_exchange_layout(path)
            values = np.radians(values) if has_degrees and values is not None and angles is None else values
        projections = (
            np.asarray(array)[None] if array.ndim == 2 else array if has_slices_first else _move_slices_first(array)
        )
        if values is not None and len(values) != projections.shape[1]:
            raise ContentError(
                f"expected one angle for each of the {projections.shape[1]} views, got {len(values)} angles"
            )
        flat_field = _read_field("flat", flat or own["flat"], projections)
        dark_field = _read_field("dark", dark or own["dark"], projections)
        return Scan(projections, values, flat_field, dark_field, scan.fan_beam if scan else None)
