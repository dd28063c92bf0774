"""CT scans in the synchrotrons' HDF5 formats: Data Exchange and NXtomo."""

from pathlib import Path

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.entries import Entries
from ampkit.io.errors import ContentError
from ampkit.io.geometry import convert_length, parse_length_unit
from ampkit.io.lazy import LazyArray, Selection
from ampkit.io.scans import Frames, Scan, arrange_frames, read_field

# The datasets that may hold the pixel size, with that at the sample before that of the detector.
_EXCHANGE_PIXEL_NAMES = ("actual_pixel_size_{}", "{}_actual_pixel_size", "pixel_size_{}", "{}_pixel_size")
_NXTOMO_PIXEL_NAMES = ("sample/{}_pixel_size", "instrument/detector/{}_pixel_size")
NXTOMO_KEY_NAME = "instrument/detector/image_key"
_PROJECTION_KEY = 0
_FLAT_KEY = 1
_DARK_KEY = 2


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


def read_exchange_scan(path: Path, entries: Entries, data_name: str) -> Scan:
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
    projections = arrange_frames(data, axes)
    slice_count, view_count, detector_count = projections.shape

    def read_own_field(name: str) -> Frames | None:
        if name not in entries:
            return None
        frames = entries[name].load(True)
        if (name, "axes") not in attributes and frames.ndim < 3:
            return read_field(name, f"{path}:{name}", projections)
        default_axes = "theta:y:x" if frames.shape[1:] == (slice_count, detector_count) else axes
        return arrange_frames(frames, attributes.get((name, "axes"), default_axes))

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
    flat = read_own_field(f"{group}/data_white")
    dark = read_own_field(f"{group}/data_dark")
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


def read_nxtomo_scan(path: Path, entries: Entries, entry: str) -> Scan:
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
    slices = arrange_frames(entries[data_name].load(True))
    # The control key also marks the alignment views, which the plain key counts as projections.
    keys = read_vector(f"{NXTOMO_KEY_NAME}_control", NXTOMO_KEY_NAME)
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
