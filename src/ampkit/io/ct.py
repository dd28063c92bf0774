"""CT scans from Data Exchange, NXtomo and Helsinki Tomography files, image stacks and plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import numpy as np

from ampkit.backend.types import Array, PathName
from ampkit.io.entries import Entries
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.geometry import convert_length, parse_length_unit
from ampkit.io.images import convert_to_counts
from ampkit.io.lazy import LazyArray, Selection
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
from ampkit.io.tables import TableOptions

type Frames = Array | LazyArray

# Files store whole projections, so each pass over one reads a band of slices. Trades memory against passes.
_BAND_BYTES = 1 << 28
_ENTRY_NAMES = {
    "projections": ("sinogram", "projections", "data", "counts"),
    "angles": ("angles", "theta"),
    "flat": ("flat", "data_white"),
    "dark": ("dark", "data_dark"),
}
# The datasets that may hold the pixel size, with that at the sample before that of the detector.
_EXCHANGE_PIXEL_NAMES = ("actual_pixel_size_{}", "{}_actual_pixel_size", "pixel_size_{}", "{}_pixel_size")
_NXTOMO_PIXEL_NAMES = ("sample/{}_pixel_size", "instrument/detector/{}_pixel_size")
_NXTOMO_KEY_NAME = "instrument/detector/image_key"
_PROJECTION_KEY, _FLAT_KEY, _DARK_KEY = 0, 1, 2


@dataclass(frozen=True)
class Scan:
    """A CT scan, as `imaging.reconstruct_ct` takes it.

    Attributes:
        projections: (slices, views, detectors) counts if there is a flat field, and otherwise line integrals.
        angles: (views,) radians, if they are known.
        flat: (slices, frames, detectors) counts with no sample.
        dark: (slices, frames, detectors) counts with no beam.
        fan_beam: The arguments of `operators.FanBeam`, or None for a parallel beam.
        center: The detector position of the rotation axis, if the format fixes it.
        spacing: The detector's pitch in `unit`: "X" between its elements, and "Z" between its rows.
        unit: The unit of length.
        has_declared_rows: Whether the format says that the slices are the rows of one detector.
    """

    projections: Frames
    angles: Array | None = None
    flat: Frames | None = None
    dark: Frames | None = None
    fan_beam: tuple[float, float, float] | None = None
    center: float | None = None
    spacing: Mapping[str, float] = field(default_factory=dict)
    unit: str | None = None
    has_declared_rows: bool = False


def _read_counts(source: PathName) -> Frames:
    """Read an array. Images keep their integer values, so that fields of different bit depths stay comparable."""
    if not is_image_source(split_source(source)[0]):
        return load_dense_array(source)
    planes = read_image_stack(source, convert_to_counts).planes
    return planes[0] if len(planes) == 1 else planes


def _buffer_slices(slices: Frames) -> Frames:
    """Read a band of lazy slices at once, whenever consecutive ones are requested."""
    if not isinstance(slices, LazyArray):
        return slices
    band_length = max(1, _BAND_BYTES // (prod(slices.shape[1:]) * slices.dtype.itemsize))
    band, band_start, last_index = np.empty(0), 0, -1

    def read_axis(axis: int, selection: Selection) -> Array:
        nonlocal band, band_start, last_index
        indices = np.arange(slices.shape[axis])[selection]
        if axis or len(indices) != 1:
            return slices.read_axis(axis, selection)
        index = int(indices[0])
        if not 0 <= index - band_start < len(band):
            length = band_length if abs(index - last_index) == 1 else 1
            band_start = index // length * length
            band = slices[band_start : band_start + length]
        last_index = index
        return band[[index - band_start]]

    return replace(slices, read_axis=read_axis)


def _arrange_frames(frames: Frames, axes: str = "frame:y:x") -> Frames:
    """Return frames as (slices, frames, detectors). `axes` is a Data Exchange attribute, such as "theta:y:x"."""
    names = [name if name in ("x", "y") else "frame" for name in axes.replace(" ", "").replace(",", ":").split(":")]
    if len(names) != frames.ndim or len(set(names)) != len(names) or "x" not in names:
        raise ContentError(f"expected axes such as theta:y:x for an array of shape {frames.shape}, got {axes!r}")
    if frames.ndim < 3:
        frames = np.expand_dims(np.asarray(frames), tuple(range(frames.ndim, 3)))
        names += [name for name in ("y", "frame") if name not in names]
    return _buffer_slices(frames.transpose(tuple(names.index(name) for name in ("y", "frame", "x"))))


def _read_field(name: str, source: PathName, projections: Frames) -> Frames:
    """Read a flat or dark field: one number, one frame or a stack of frames."""
    slice_count, _, detector_count = projections.shape
    try:
        frames: Frames = np.array(float(str(source)))
    except ValueError:
        frames = _read_counts(source)
    if prod(frames.shape) == 1:
        return np.broadcast_to(np.reshape(frames, ()), (slice_count, 1, detector_count))
    if frames.ndim < 3 and detector_count in (frames.shape[-1], prod(frames.shape)):
        frames = np.reshape(frames, (-1, 1, detector_count) if slice_count == 1 else (1, -1, detector_count))
    if frames.shape[1:] != (slice_count, detector_count):
        raise ContentError(f"expected {name} frames of shape {(slice_count, detector_count)}, got {frames.shape[1:]}")
    return _arrange_frames(frames)


def _read_angles(source: PathName) -> Array:
    return np.ravel(load_dense_array(source, options=TableOptions(header=False))).astype(float)


def _convert_to_radians(angles: Array, unit: str | None) -> Array:
    """Convert a beamline's angles. With no known unit they are radians if they span one turn of those, or less."""
    prefix = (unit or "").strip().lower()[:3]
    is_radians = prefix == "rad" or (prefix not in ("deg", "°") and np.ptp(angles) < 2.1 * np.pi)
    return angles if is_radians else np.radians(angles)


def _read_attributes(path: Path, requests: list[tuple[str, str]]) -> dict[tuple[str, str], str]:
    import h5py

    from ampkit.io.hdf5 import read_text_attributes

    with h5py.File(path, "r") as file:
        return read_text_attributes(file, requests)


def _find_pixel_sizes(entries: Entries, patterns: list[str]) -> dict[str, str]:
    """Return the names of the entries with the detector's pitch, by the axis of the result that it sets."""
    names = {
        axis: next((name for pattern in patterns if (name := pattern.format(letter)) in entries), None)
        for axis, letter in [("X", "x"), ("Z", "y")]
    }
    return {axis: name for axis, name in names.items() if name and entries[name].is_numeric}


def _read_pixel_sizes(
    entries: Entries, names: dict[str, str], attributes: dict[tuple[str, str], str]
) -> dict[str, float]:
    """Return the pitch in micrometers. Both formats default to meters."""
    spacing = {}
    for axis, name in names.items():
        size = float(np.ravel(entries[name].load(False))[0])
        if size > 0 and (unit := parse_length_unit(attributes.get((name, "units"), "m"))):
            spacing[axis] = convert_length(size, unit, "um")
    return spacing


def _read_exchange_scan(path: Path, entries: Entries, data_name: str) -> Scan:
    group = data_name.rpartition("/")[0]
    field_names = [name for name in (f"{group}/data_white", f"{group}/data_dark") if name in entries]
    vector_names = [name for name in entries if name.rpartition("/")[0] in (group, "exchange")]
    pixel_names = _find_pixel_sizes(
        entries, [f"measurement/instrument/detector/{name}" for name in _EXCHANGE_PIXEL_NAMES]
    )
    requests = [(name, "axes") for name in (data_name, *field_names)]
    attributes = _read_attributes(path, requests + [(name, "units") for name in (*vector_names, *pixel_names.values())])
    data = entries[data_name].load(True)
    axes = attributes.get((data_name, "axes"), "theta:y:x" if data.ndim == 3 else "theta:x")
    projections = _arrange_frames(data, axes)
    slice_count, view_count, detector_count = projections.shape

    def read_field(name: str) -> Frames | None:
        if name not in entries:
            return None
        frames = entries[name].load(True)
        if (name, "axes") not in attributes and frames.ndim < 3:
            return _read_field(name, f"{path}:{name}", projections)
        default_axes = "theta:y:x" if frames.shape[1:] == (slice_count, detector_count) else axes
        return _arrange_frames(frames, attributes.get((name, "axes"), default_axes))

    angles = np.linspace(0, np.pi, view_count)  # The format's default, with both ends.
    # A processed series need not repeat the angles of the raw one.
    for name in [
        *(f"{group}/{axis}" for axis in axes.split(":") if axis not in "xy"),
        f"{group}/theta",
        "exchange/theta",
    ]:
        if name in entries:
            values = np.ravel(entries[name].load(False)).astype(float)
            angles = _convert_to_radians(values, attributes.get((name, "units")))
            break
    flat, dark = read_field(f"{group}/data_white"), read_field(f"{group}/data_dark")
    spacing = _read_pixel_sizes(entries, pixel_names, attributes)
    return Scan(
        projections, angles, flat, dark, spacing=spacing, unit="um" if spacing else None, has_declared_rows=True
    )


def _select_frames(slices: Frames, indices: Array, is_mirrored: bool, is_inverted: bool) -> Frames:
    """Return the frames `indices` of (slices, frames, detectors), with the detector's columns or rows reversed."""
    columns = slice(None, None, -1 if is_mirrored else 1)
    rows = np.arange(len(slices))[:: -1 if is_inverted else 1]
    if not isinstance(slices, LazyArray):
        return slices[rows[:, None], indices, columns]

    def read_axis(axis: int, selection: Selection) -> Array:
        block = slices[rows if axis else rows[selection]][:, indices, columns]
        return block[(*(slice(None),) * axis, selection)] if axis else block

    return LazyArray(slices.path, read_axis, (len(slices), len(indices), slices.shape[2]), slices.dtype)


def _read_nxtomo_scan(path: Path, entries: Entries, entry: str) -> Scan:
    def find_name(*names: str) -> str | None:
        return next((f"{entry}/{name}" for name in names if f"{entry}/{name}" in entries), None)

    def read_vector(*names: str) -> Array:
        name = find_name(*names)
        return np.ravel(entries[name].load(False)) if name else np.zeros(0)

    data_name = find_name("instrument/detector/data", "data/data")
    angle_name = find_name("sample/rotation_angle", "data/rotation_angle")
    if data_name is None:
        raise ContentError(f"the NXtomo entry {entry} has no instrument/detector/data")
    pixel_names = _find_pixel_sizes(entries, [f"{entry}/{name}" for name in _NXTOMO_PIXEL_NAMES])
    requests = [(name, "units") for name in (angle_name, *pixel_names.values()) if name]
    attributes = _read_attributes(path, [*requests, (entry, "NeXus_Coordinate_System")])
    slices = _arrange_frames(entries[data_name].load(True))
    # The control key also marks the alignment views, which the plain key counts as projections.
    keys = read_vector(f"{_NXTOMO_KEY_NAME}_control", _NXTOMO_KEY_NAME)
    angles = read_vector("sample/rotation_angle", "data/rotation_angle").astype(float)
    if len(keys) != slices.shape[1]:
        raise ContentError(f"expected an image_key for each of the {slices.shape[1]} frames, got {len(keys)}")
    if not (keys == _PROJECTION_KEY).any():
        raise ContentError(f"expected projections in {entry}, but no image_key is {_PROJECTION_KEY}")
    is_mcstas = attributes.get((entry, "NeXus_Coordinate_System")) == "McStas"
    flips = [
        read_vector(f"instrument/detector/{name}_flipped").any()
        or (is_mcstas and (read_vector(f"instrument/detector/transformations/{rotation}") == 180).any())
        for name, rotation in [("x", "ry"), ("y", "rx")]
    ]
    projections, flat, dark = (
        _select_frames(slices, np.flatnonzero(keys == key), bool(flips[0]), bool(flips[1])) if key in keys else None
        for key in (_PROJECTION_KEY, _FLAT_KEY, _DARK_KEY)
    )
    angles = angles[keys == _PROJECTION_KEY] if len(angles) == len(keys) else angles
    radians = _convert_to_radians(angles, attributes.get((angle_name, "units"))) if angle_name else None
    spacing = _read_pixel_sizes(entries, pixel_names, attributes)
    assert projections is not None
    return Scan(
        projections, radians, flat, dark, spacing=spacing, unit="um" if spacing else None, has_declared_rows=True
    )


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
    angles, center = np.radians(read_parameter("angles")), (sinogram.shape[1] - 1) / 2
    return Scan(sinogram[None], angles, fan_beam=fan_beam, center=center, spacing={"X": pitch}, unit=unit)


def _read_image_scan(source: PathName) -> Scan:
    planes, geometry = read_image_stack(source, convert_to_counts)
    if planes.ndim != 3:
        raise ContentError(f"expected a gray sinogram or a stack of projections, got shape {geometry.shape}")
    is_calibrated = geometry.unit not in (None, "inch")  # Dots per inch describe a print.
    spacing = {
        axis: geometry.spacing[name] for axis, name in ("XX", "ZY") if is_calibrated and name in geometry.spacing
    }
    projections = np.asarray(planes) if len(planes) == 1 else _arrange_frames(planes)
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
    projections = np.asarray(array)[None] if array.ndim == 2 else array if has_slices_first else _arrange_frames(array)
    flat, dark = (_read_field(role, entry, projections) if (entry := own[role]) else None for role in ("flat", "dark"))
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
        if entry := select_group(f"/{_NXTOMO_KEY_NAME}"):
            return _read_nxtomo_scan(path, entries, entry), True
        names = [name, f"{name}/data"] if name else ["exchange/data"]
        if data_name := next((key for key in names if key in entries and key.startswith("exchange")), None):
            return _read_exchange_scan(path, entries, data_name), True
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
            values, degrees = np.linspace(0, arc, view_count, endpoint=False), True
        elif values is None:
            values = scan.angles
        if values is not None and len(values) != view_count:
            raise ContentError(f"expected one angle for each of the {view_count} views, got {len(values)} angles")
        fields = {}
        for name, field_source, frames in [("flat", flat, scan.flat), ("dark", dark, scan.dark)]:
            frames = frames if field_source is None else _read_field(name, field_source, scan.projections)
            if frames is not None and frames.shape[::2] != (slice_count, detector_count):
                expected = (slice_count, detector_count)
                raise ContentError(f"expected {name} frames of shape {expected}, got {frames.shape[::2]}")
            fields[name] = frames
        radians = np.radians(values) if degrees and values is not None else values
        return replace(scan, angles=radians, flat=fields["flat"], dark=fields["dark"])
