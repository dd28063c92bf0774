"""ISMRMRD raw data, and the XML header that fastMRI shares with it."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import h5py
import numpy as np

from ampkit.backend.types import Array, Shape
from ampkit.io.entries import Entry, check_declared_size
from ampkit.io.errors import ContentError
from ampkit.io.geometry import Geometry, label_axes
from ampkit.io.hdf5 import check_storage, read_heap
from ampkit.io.kspace import KSpace, match_slices, normalize_trajectory, split_readout
from ampkit.io.lazy import LazyArray, stack_lazily

# Acquisition flags, numbered from 1: noise, navigator, phase correction, feedback, dummy and other scans.
_NON_IMAGING_FLAGS = sum(1 << (flag - 1) for flag in (19, 23, 24, 26, 27, 28, 29, 30, 31))
_CALIBRATION_FLAG = 1 << 19
_CALIBRATION_AND_IMAGING_FLAG = 1 << 20
_REVERSE_FLAG = 1 << 21
_COUNTER_LABELS = {"set": "Q", "repetition": "T", "phase": "T", "contrast": "C", "slice": "Z"}
_CURVED_TRAJECTORIES = ("epi", "radial", "goldenangle", "spiral")
_MAX_ACCELERATION = 1000  # A matrix with more points for each stored sample is a damaged header.
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


class Encoding(NamedTuple):
    """One encoding space of the header. The tuples run over the readout, the phase and the slice direction."""

    size: Shape
    crop_shape: Shape  # The voxels of `size` that lie in the field of view to reconstruct.
    voxel_size: tuple[float, ...] | None  # In millimeters.
    line_offsets: Shape  # What centers each of the two phase-encoding counters in `size`.
    trajectory: str
    calibration_mode: str | None


class _Readout(NamedTuple):
    head: np.void
    data: Array  # (coils, samples), without the discarded ones.
    positions: Array  # (samples, axes), with no axes if the file stores no trajectory.


def _parse_encoding(element: ElementTree.Element) -> Encoding:
    def find_text(path: str) -> str | None:
        text = element.findtext("/".join(f"{{*}}{name}" for name in path.split("/")))
        return text and text.strip().lower()

    def find_vector(path: str) -> Array | None:
        texts = [find_text(f"{path}/{axis}") for axis in "xyz"]
        vector = np.array([float(text or 1) for text in texts])
        return np.where(vector > 0, vector, 1) if texts[0] and vector[0] > 0 else None

    size = find_vector("encodedSpace/matrixSize")
    field_of_view = find_vector("encodedSpace/fieldOfView_mm")
    if size is None:
        raise ContentError("expected encodedSpace/matrixSize in the ISMRMRD header")
    recon_size = find_vector("reconSpace/matrixSize")
    recon_field_of_view = find_vector("reconSpace/fieldOfView_mm")
    crop_shape = size if recon_size is None else recon_size
    if field_of_view is not None and recon_field_of_view is not None:
        # The matrix may ask for interpolation as well. It only settles the rounding of the fields of view.
        lengths = size * recon_field_of_view / field_of_view
        crop_shape = np.where(abs(lengths - crop_shape) < 0.02 * lengths, crop_shape, np.rint(lengths))
    centers = [find_text(f"encodingLimits/kspace_encoding_step_{step}/center") for step in (1, 2)]
    return Encoding(
        tuple(map(int, size)),
        tuple(map(int, crop_shape.clip(1, size))),
        None if field_of_view is None else tuple((field_of_view / size).tolist()),
        tuple(
            int(length) // 2 - int(center) if center else 0 for length, center in zip(size[1:], centers, strict=True)
        ),
        find_text("trajectory") or "cartesian",
        find_text("parallelImaging/calibrationMode"),
    )


def read_encodings(header: Entry) -> list[Encoding]:
    """Read the encoding spaces of an XML header."""
    elements = ElementTree.fromstring(header.load(False).item()).findall("{*}encoding")
    if not elements:
        raise ContentError("expected an encoding in the ISMRMRD header")
    return [_parse_encoding(element) for element in elements]


@dataclass(frozen=True)
class _Acquisitions:
    """The headers of a file's acquisitions, whose data is read on request."""

    path: Path
    name: str
    heads: Array

    @staticmethod
    def open(path: Path, name: str) -> _Acquisitions:
        # HDF5 can crash on variable-length data after another handle to the file closes, so none stays open.
        with h5py.File(path, "r") as file:
            check_storage(dataset := file[name])
            read_heap(file, [(name, "")])  # Fails on damage that would hang this process.
            blocks = [dataset[start : start + 256]["head"].copy() for start in range(0, len(dataset), 256)]
        return _Acquisitions(path, name, np.concatenate(blocks))

    def read(self, indices: Array) -> list[_Readout]:
        with h5py.File(self.path, "r") as file:
            records = file[self.name][indices]
        readouts = []
        for head, trajectory, values in records[["head", "traj", "data"]]:
            data = values.view(np.complex64).reshape(head["active_channels"], -1)
            sample_count = data.shape[1]
            positions = trajectory.reshape(sample_count, len(trajectory) // sample_count)
            kept = slice(int(head["discard_pre"]), sample_count - int(head["discard_post"]))
            readouts.append(_Readout(head, data[:, kept], positions[kept]))
        return readouts


def _check_matrix_size(size: Shape, readouts: list[_Readout]) -> None:
    sample_count = sum(readout.data.shape[1] for readout in readouts)
    if prod(size) > _MAX_ACCELERATION * sample_count:
        raise ContentError(f"the header declares the matrix {size}, but an image has only {sample_count:,} samples")
    check_declared_size((len(readouts[0].data), *size), np.dtype(np.complex64))


def _fill_grid(readouts: list[_Readout], encoding: Encoding) -> Array:
    """Return the (coils, x, y, z) k-space of Cartesian readouts. Repeated lines are averaged."""
    size = encoding.size
    _check_matrix_size(size, readouts)
    total = np.zeros((len(readouts[0].data), *size), np.complex64)
    weights = np.zeros(size, np.float32)
    for head, data, _ in readouts:
        line = [int(head["idx"][f"kspace_encode_step_{step}"]) + encoding.line_offsets[step - 1] for step in (1, 2)]
        is_reversed = head["flags"] & _REVERSE_FLAG
        skipped_count = int(head["discard_post" if is_reversed else "discard_pre"])
        start = 0 if data.shape[1] == size[0] else size[0] // 2 - int(head["center_sample"]) + skipped_count
        stop = start + data.shape[1]
        if min(start, *line) < 0 or stop > size[0] or line[0] >= size[1] or line[1] >= size[2]:
            raise ContentError(f"an acquisition at line {tuple(line)} lies outside the encoded matrix {size}")
        total[:, start:stop, line[0], line[1]] += data[:, ::-1] if is_reversed else data
        weights[start:stop, line[0], line[1]] += 1
    total /= np.maximum(weights, 1)
    return total


def _stack_grids(acquisitions: _Acquisitions, groups: list[Array], encoding: Encoding) -> LazyArray:
    """Return the (images, coils, height, width) k-space of each group of acquisitions, or of its cropped slices."""
    if encoding.size[2] == 1:
        return stack_lazily(
            acquisitions.path, len(groups), lambda index: _fill_grid(acquisitions.read(groups[index]), encoding)[..., 0]
        )
    depth = encoding.crop_shape[0]
    first = encoding.size[0] // 2 - depth // 2
    read_volume = lru_cache(1)(lambda index: split_readout(_fill_grid(acquisitions.read(groups[index]), encoding)))
    return stack_lazily(
        acquisitions.path, len(groups) * depth, lambda index: read_volume(index // depth)[first + index % depth]
    )


def _group_images(heads: Array, indices: Array, is_volume: bool) -> tuple[list[Array], str, Shape]:
    """Return each image's acquisitions, with the slices in spatial order, and the axes and shape of their stack."""
    counters = {name: heads["idx"][name][indices].astype(int) for name in _COUNTER_LABELS}
    numbers, first_indices, inverse = np.unique(counters["slice"], return_index=True, return_inverse=True)
    heights = heads["position"][indices[first_indices]] @ heads["slice_dir"][indices[0]]
    counters["slice"] = np.argsort(np.lexsort([numbers, heights]))[inverse]
    lengths = {name: len(np.unique(values)) for name, values in counters.items()}
    image_numbers = np.unique(np.stack(list(counters.values()), 1), axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(image_numbers, kind="stable")
    groups = np.split(indices[order], np.flatnonzero(np.diff(image_numbers[order])) + 1)
    if len(groups) != prod(lengths.values()):  # An aborted scan lacks some combinations.
        return groups, "Q", (len(groups),)
    names = [name for name, length in lengths.items() if length > 1]
    labels = "".join("Q" if is_volume and name == "slice" else _COUNTER_LABELS[name] for name in names)
    return groups, label_axes(labels), tuple(lengths[name] for name in names)


def build_geometry(encoding: Encoding, stack_axes: str, stack_shape: Shape, is_volume: bool = False) -> Geometry:
    """Return the geometry of the cropped images, without their position. A volume's slices lie along the readout."""
    voxel_axes = "ZYX" if is_volume else "YXZ"
    axis_count = 3 if is_volume else 2
    spacing = dict(zip(voxel_axes, encoding.voxel_size or (), strict=False))
    axes = stack_axes + voxel_axes[:axis_count]
    shape = stack_shape + encoding.crop_shape[:axis_count]
    return Geometry(axes, shape, spacing, "mm" if spacing else None, voxel_axes)


def _locate_images(geometry: Geometry, heads: Array, is_volume: bool) -> Geometry:
    """Add the position in the scanner, from the header of one acquisition of each image."""
    steps = geometry.get_spacing(geometry.voxel_axes)
    if steps is None:
        return geometry
    directions = np.stack([heads[0][name] for name in ("read_dir", "phase_dir", "slice_dir")], 1).astype(float)
    columns = directions * steps
    center_index = np.array(geometry.get_shape(geometry.voxel_axes)) // 2
    if not is_volume:
        positions = heads["position"][: geometry.get_shape("Z")[0]].astype(float)
        center_index[2] = 0
        if (span := positions[-1] - positions[0]).any():
            columns[:, 2] = span / (len(positions) - 1)
            geometry = replace(geometry, spacing={**geometry.spacing, "Z": float(np.linalg.norm(columns[:, 2]))})
    if abs(np.linalg.det(directions)) < 0.5:  # A simulator leaves the directions zero.
        return geometry
    affine = np.eye(4)
    affine[:3, :3] = columns
    affine[:3, 3] = heads[0]["position"] - columns @ center_index
    return replace(geometry, affine=_LPS_TO_RAS @ affine)


def _has_separate_calibration(heads: Array, is_reference: Array, is_imaging: Array, mode: str | None) -> bool:
    """Return whether the calibration lines are a scan of their own. Without a mode, they are if they repeat a line."""
    if mode in ("separate", "external", "embedded", "interleaved"):
        return mode in ("separate", "external")
    lines = heads["idx"][["kspace_encode_step_1", "kspace_encode_step_2", *_COUNTER_LABELS]]
    return not set(lines[is_reference].tolist()).isdisjoint(lines[is_imaging].tolist())


def _select_calibration(heads: Array, slice_numbers: Array, is_calibration: Array) -> list[Array] | None:
    """Return each slice's calibration acquisitions of its first contrast, or None if a slice has none."""
    selections = []
    for number in slice_numbers:
        indices = np.flatnonzero(is_calibration & (heads["idx"]["slice"] == number))
        if not len(indices):
            return None
        counters = heads["idx"][["set", "contrast"]][indices]
        spaces = heads["encoding_space_ref"][indices]
        selections.append(indices[(counters == counters[0]) & (spaces == spaces[0])])
    return selections


def _read_trajectories(
    acquisitions: _Acquisitions, groups: list[Array], encoding: Encoding
) -> tuple[LazyArray, Array | LazyArray]:
    """Return (images, coils, samples) data and their positions. An image with fewer samples is padded with zeros."""
    shape = encoding.size if encoding.size[2] > 1 else encoding.size[:2]
    heads = acquisitions.heads
    counts = heads["number_of_samples"].astype(int) - heads["discard_pre"] - heads["discard_post"]
    sample_count = max(int(counts[group].sum()) for group in groups)

    @lru_cache(1)
    def read_image(index: int) -> tuple[Array, Array]:
        readouts = acquisitions.read(groups[index])
        _check_matrix_size(shape, readouts)
        if min(readout.positions.shape[1] for readout in readouts) < 2:
            raise ContentError(f"expected coordinates in each acquisition of the {encoding.trajectory} trajectory")
        partitions = np.concatenate(
            [[int(head["idx"]["kspace_encode_step_2"])] * data.shape[1] for head, data, _ in readouts]
        )
        is_stacked = len(shape) == 3 and np.ptp(partitions) > 0  # A planar trajectory in each Cartesian partition.
        axis_count = 2 if is_stacked else len(shape)  # A further component is a density weight.
        stored = np.concatenate([readout.positions[:, :axis_count] for readout in readouts])
        positions = normalize_trajectory(stored, shape[:axis_count])[0]
        if is_stacked:
            positions = np.column_stack([positions, (partitions + encoding.line_offsets[1] - shape[2] // 2) / shape[2]])
        padding = (0, sample_count - len(positions))
        data = np.hstack([readout.data for readout in readouts])
        return np.pad(data, ((0, 0), padding)), np.pad(positions, (padding, (0, 0)))

    kspace = stack_lazily(acquisitions.path, len(groups), lambda index: read_image(index)[0])
    return kspace, stack_lazily(acquisitions.path, len(groups), lambda index: read_image(index)[1])


def read_ismrmrd(path: Path, header: Entry, name: str) -> KSpace:
    """Read the acquisitions in the dataset `name`. Those of the first encoding space are the images."""
    encodings = read_encodings(header)
    acquisitions = _Acquisitions.open(path, name)
    encoding = encodings[0]
    heads = acquisitions.heads
    is_signal = heads["flags"] & _NON_IMAGING_FLAGS == 0
    is_shared = is_signal & (heads["flags"] & _CALIBRATION_AND_IMAGING_FLAG != 0)
    is_reference = is_signal & ~is_shared & (heads["flags"] & _CALIBRATION_FLAG != 0)
    is_first_space = is_signal & (heads["encoding_space_ref"] == 0)
    is_imaging = is_first_space & ~is_reference
    is_separate = _has_separate_calibration(heads, is_reference & is_first_space, is_imaging, encoding.calibration_mode)
    if not (is_separate and is_imaging.any()):
        is_imaging = is_first_space
    if not is_imaging.any():
        raise ContentError("found no imaging acquisitions")
    is_volume = encoding.size[2] > 1
    groups, stack_axes, stack_shape = _group_images(heads, np.flatnonzero(is_imaging), is_volume)
    geometry = build_geometry(encoding, stack_axes, stack_shape, is_volume)
    geometry = _locate_images(geometry, heads[[group[0] for group in groups]], is_volume)

    has_trajectory = any(readout.positions.any() for readout in acquisitions.read(groups[0][:2]))
    if encoding.trajectory in _CURVED_TRAJECTORIES or (encoding.trajectory != "cartesian" and has_trajectory):
        kspace, coordinates = _read_trajectories(acquisitions, groups, encoding)
        return KSpace(kspace, geometry, coordinates, encoding.size[: 2 + is_volume], is_volume=is_volume)

    scan = KSpace(_stack_grids(acquisitions, groups, encoding), geometry, is_volume=is_volume)
    is_interleaved = encoding.calibration_mode == "interleaved"
    is_calibration = is_imaging if is_interleaved else is_reference | is_shared
    if not is_separate and not is_interleaved and all(is_calibration[group].any() for group in groups):
        return scan
    numbers, indices = np.unique(heads["idx"]["slice"][[group[0] for group in groups]], return_inverse=True)
    if (selections := _select_calibration(heads, numbers, is_calibration)) is None:
        return scan
    calibration = _stack_grids(acquisitions, selections, encodings[heads["encoding_space_ref"][selections[0][0]]])
    reference_depth = len(calibration) // len(selections)
    indices = np.add.outer(indices * reference_depth, match_slices(len(scan.kspace) // len(groups), reference_depth))
    return replace(scan, calibration=calibration, calibration_indices=indices.ravel())
