"""CT scans from any file, and from Helsinki Tomography files, image stacks and plain arrays in particular."""

from dataclasses import replace

import numpy as np

from ampkit.backend.types import Array, PathName
from ampkit.io.beamlines import NXTOMO_KEY_NAME, read_exchange_scan, read_nxtomo_scan
from ampkit.io.entries import Entries
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.geometry import parse_length_unit
from ampkit.io.images import convert_to_counts
from ampkit.io.orientation import load_dense_array
from ampkit.io.reading import (
    CONTAINER_SUFFIXES,
    HDF5_SUFFIXES,
    get_suffix,
    is_image_source,
    list_entries,
    read_image_stack,
    split_source,
)
from ampkit.io.scans import Scan, arrange_frames, read_field
from ampkit.io.tables import TableOptions

_ENTRY_NAMES = {
    "projections": ("sinogram", "projections", "data", "counts"),
    "angles": ("angles", "theta"),
    "flat": ("flat", "data_white"),
    "dark": ("dark", "data_dark"),
}


def _read_angles(source: PathName) -> Array:
    return np.ravel(load_dense_array(source, options=TableOptions(header=False))).astype(float)


def _read_helsinki_scan(entries: Entries, struct: str) -> Scan:
    def read_parameter(*names: str) -> Array:
        keys = [key for name in names if (key := f"{struct}/parameters/{name}") in entries]
        if not keys:
            raise ContentError(f"the scan's geometry lacks {struct}.parameters.{names[0]}")
        return np.ravel(entries[keys[0]].load(False)).astype(float)

    sinogram = entries[f"{struct}/sinogram"].load(False)
    if sinogram.ndim != 2:
        raise ContentError(f"expected a 2-D fan-beam sinogram, got shape {sinogram.shape}")
    pitch = read_parameter("pixelSizePost", "pixelSize").item()
    fan_beam = (read_parameter("distanceSourceOrigin").item(), read_parameter("distanceSourceDetector").item(), pitch)
    unit_entry = entries.get(f"{struct}/parameters/distanceUnit")
    unit = parse_length_unit(str(unit_entry.load(False)[0])) if unit_entry else "mm"
    angles = np.radians(read_parameter("angles"))
    center = (sinogram.shape[1] - 1) / 2
    return Scan(sinogram[None], angles, fan_beam=fan_beam, center=center, spacing={"X": pitch}, unit=unit)


def _read_image_scan(source: PathName) -> Scan:
    planes, geometry = read_image_stack(source, convert_to_counts)
    if planes.ndim != 3:
        raise ContentError(f"expected a gray sinogram or a stack of projections, got shape {geometry.shape}")
    is_calibrated = geometry.unit not in (None, "inch")  # Dots per inch describe a print.
    spacing = {
        axis: geometry.spacing[name] for axis, name in ("XX", "ZY") if is_calibrated and name in geometry.spacing
    }
    projections = np.asarray(planes) if len(planes) == 1 else arrange_frames(planes)
    return Scan(projections, spacing=spacing, unit=geometry.unit if spacing else None)


def _read_plain_scan(source: PathName, entries: Entries, view_count: int | None) -> Scan:
    path, name = split_source(source)
    own = {role: next((f"{path}:{key}" for key in keys if key in entries), None) for role, keys in _ENTRY_NAMES.items()}
    array = load_dense_array(source if name else own["projections"] or source)
    if array.ndim not in (2, 3):
        raise ContentError(f"expected a gray sinogram or a stack of projections, got shape {array.shape}")
    angles = _read_angles(own["angles"]) if own["angles"] else None
    view_count = view_count or (None if angles is None else len(angles))
    has_slices_first = view_count in (None, array.shape[1])
    projections = np.asarray(array)[None] if array.ndim == 2 else array if has_slices_first else arrange_frames(array)
    flat, dark = (read_field(role, entry, projections) if (entry := own[role]) else None for role in ("flat", "dark"))
    return Scan(projections, angles, flat, dark)


def _read_own_scan(source: PathName, view_count: int | None) -> tuple[Scan, bool]:
    """Return the scan as its file alone describes it, and whether the format fixes the unit of its angles."""
    path, name = split_source(source)
    if is_image_source(path):
        return _read_image_scan(source), False
    entries = list_entries(path) if get_suffix(path) in CONTAINER_SUFFIXES else {}
    name = name and name.strip("/")

    def select_group(ending: str) -> str | None:
        groups = [key.removesuffix(ending) for key in entries if key.endswith(ending)]
        groups = [group for group in groups if name is None or f"{name}/".startswith(f"{group}/")]
        if len(groups) > 1:
            raise ContentError(f"found several scans ({', '.join(groups)}): choose one, as in {path}:{groups[0]}")
        return groups[0] if groups else None

    if struct := select_group("/parameters/distanceSourceOrigin"):
        return _read_helsinki_scan(entries, struct), True
    if get_suffix(path) in HDF5_SUFFIXES:
        if entry := select_group(f"/{NXTOMO_KEY_NAME}"):
            return read_nxtomo_scan(path, entries, entry), True
        names = [name, f"{name}/data"] if name else ["exchange/data"]
        if data_name := next((key for key in names if key in entries and key.startswith("exchange")), None):
            return read_exchange_scan(path, entries, data_name), True
    return _read_plain_scan(source, entries, view_count), False


def read_scan(
    source: PathName,
    angles: PathName | None = None,
    flat: PathName | None = None,
    dark: PathName | None = None,
    degrees: bool = False,
    arc: float | None = None,
) -> Scan:
    """Read a CT scan.

    Args:
        source: A Data Exchange, NXtomo or Helsinki Tomography file; a stack of projection images; or an array that is
            (views, detectors), (views, slices, detectors) or, unless only its first axis matches the number of
            angles, (slices, views, detectors).
        angles: The source of the angles. By default, the file's own.
        flat: The flat field: a number, or the source of one frame or a stack. By default, the file's own.
        dark: The dark field, likewise.
        degrees: Whether `angles`, or the angles beside a plain array, are degrees instead of radians.
        arc: In place of any angles, view k of n is at k/n of this many degrees.

    Raises:
        ValueError: If a file is unreadable, or the arrays' shapes disagree.
    """
    with wrap_file_errors(split_source(source)[0]):
        values = None if angles is None else _read_angles(angles)
        scan, has_angle_unit = _read_own_scan(source, None if values is None else len(values))
        if values is None and degrees and (has_angle_unit or scan.angles is None):
            raise ContentError("--degrees requires --angles")
        slice_count, view_count, detector_count = scan.projections.shape
        if arc is not None:
            values = np.linspace(0, arc, view_count, endpoint=False)
            degrees = True
        elif values is None:
            values = scan.angles
        if values is not None and len(values) != view_count:
            raise ContentError(f"expected one angle for each of the {view_count} views, got {len(values)} angles")
        fields = {}
        for name, field_source, frames in [("flat", flat, scan.flat), ("dark", dark, scan.dark)]:
            frames = frames if field_source is None else read_field(name, field_source, scan.projections)
            if frames is not None and frames.shape[::2] != (slice_count, detector_count):
                expected = (slice_count, detector_count)
                raise ContentError(f"expected {name} frames of shape {expected}, got {frames.shape[::2]}")
            fields[name] = frames
        radians = np.radians(values) if degrees and values is not None else values
        return replace(scan, angles=radians, flat=fields["flat"], dark=fields["dark"])
