"""MRI k-space from BART, fastMRI and ISMRMRD files and from plain arrays."""

from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, PathName, Shape
from ampkit.io.binary import CFL_DTYPE, read_cfl_shape
from ampkit.io.entries import Entries, check_declared_size
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.lazy import LazyArray, open_raw_array, stack_lazily
from ampkit.io.orientation import load_dense_array
from ampkit.io.reading import CONTAINER_SUFFIXES, check_file, get_suffix, list_entries, split_source

# The header, the (coils, samples) data and the flat trajectory of one readout.
type _Acquisition = tuple[np.void, Array, Array]

_KSPACE_NAMES = ("kspace", "ksp", "kdata", "data")
_MAX_IMAGE_LENGTH = 1 << 15
_TRAJECTORY_NAMES = ("coordinates", "coord", "traj", "trajectory", "k")
# ISMRMRD acquisition flags, numbered from 1: noise, navigator, phase correction, feedback, dummy and other scans.
_NON_IMAGING_FLAGS = sum(1 << (flag - 1) for flag in (19, 23, 24, 26, 27, 28, 29, 30, 31))
_CALIBRATION_FLAG, _REVERSE_FLAG = 1 << 19, 1 << 21


@dataclass(frozen=True)
class KSpace:
    """Raw MRI data, as `imaging.reconstruct_mri` takes it one slice at a time.

    Attributes:
        kspace: Centered (slices, coils, height, width) k-space that is zero where unsampled; or with
            `coordinates`, (slices, coils, samples).
        coordinates: Non-Cartesian (samples, 2) positions as (ky, kx), in cycles per pixel.
        shape: With `coordinates`, the image's (height, width).
        crop_shape: The central region of the image that the scanner's header asks for, without oversampling.
    """

    kspace: Array | LazyArray
    coordinates: Array | None = None
    shape: Shape | None = None
    crop_shape: Shape | None = None


def _split_readout(volume: Array) -> Array:
    """Turn 3-D (coils, readout, height, width) k-space into slices, by an inverse FFT along the full readout."""
    hybrid = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(volume, 1), axis=1, norm="ortho"), 1)
    return hybrid.swapaxes(0, 1)


def _open_cfl(path: Path) -> tuple[Shape, LazyArray]:
    """Return BART's three spatial dimensions, and the data as (slices, coils, *spatial dimensions)."""
    dimensions = read_cfl_shape(path)
    shape = (*dimensions[:4], prod(dimensions[4:]))
    check_declared_size(shape[:4], CFL_DTYPE)
    return shape[:3], open_raw_array(path, 0, shape, CFL_DTYPE, fortran=True).transpose((4, 3, 0, 1, 2))


def _read_cfl_slices(path: Path, is_kspace: bool) -> Array | LazyArray:
    spatial_shape, data = _open_cfl(path)
    if 1 in spatial_shape:
        return stack_lazily(path, len(data), lambda index: data[index].squeeze(1 + spatial_shape.index(1)))
    check_declared_size(data.shape, data.dtype)
    return np.concatenate([_split_readout(volume) if is_kspace else volume.swapaxes(0, 1) for volume in data[:]])


def _arrange_coils(array: Array | LazyArray, coil_axis: int | None) -> Array | LazyArray:
    """Return a plain Cartesian array as (slices, coils, height, width)."""
    if array.ndim not in (2, 3, 4):
        raise ContentError(f"expected an array with 2 to 4 axes, got shape {array.shape}")
    if array.ndim == 2:
        return np.asarray(array)[None, None]
    coil_axis = checks.check_axis("coil_axis", coil_axis, array.shape)
    if array.ndim == 3:  # There are fewer coils than lines.
        return np.moveaxis(np.asarray(array), np.argmin(array.shape) if coil_axis is None else coil_axis, 0)[None]
    if coil_axis is None and prod(array.shape[:2]) > prod(array.shape[2:]):
        raise ContentError(f"either of the last two axes of shape {array.shape} may be the coils: give --coil-axis")
    return array.transpose(
        [(1, 0, 2, 3), (0, 1, 2, 3), (3, 2, 0, 1), (2, 3, 0, 1)][1 if coil_axis is None else coil_axis]
    )


def _estimate_image_shape(positions: Array) -> Shape:
    """Return the field of view that the sampling interval supports, along the readouts or between them."""
    points = np.atleast_2d(positions @ np.array([1, 1j]))
    if points.ndim > 2:
        points = (
            points.reshape(len(points), -1) if len(points) > points.shape[-1] else points.reshape(-1, points.shape[-1])
        )
    steps = [np.gradient(points, axis=axis) for axis in (0, 1) if points.shape[axis] > 1]
    along, *across = sorted(steps, key=lambda step: float(np.median(np.abs(step)))) or [np.zeros(1)]
    intervals = [np.abs(along), *(np.abs((step * np.sign(along).conj()).imag) for step in across)]
    # A high quantile ignores the oversampled center of k-space.
    interval = min(float(np.quantile(values, 0.9)) for values in intervals)
    if interval < 1 / _MAX_IMAGE_LENGTH:
        raise ContentError("expected coordinates that vary along and between the readouts")
    return (2 * round(0.5 / interval),) * 2


def _normalize_trajectory(positions: Array, shape: Shape | None = None) -> tuple[Array, Shape]:
    """Return (samples, 2) cycles per pixel and the image's shape, from (..., 2) cycles per pixel or field of view."""
    if not np.isfinite(positions).all():
        raise ContentError("expected finite coordinates, got NaN or infinity")
    extent = float(np.abs(positions).max())
    if 1 < extent < 4:
        raise ContentError(
            f"expected coordinates in cycles per pixel or per field of view, got a maximum of {extent:g}"
        )
    if extent > 1:
        shape = shape or (2 * ceil(extent - 1e-3),) * 2
        positions = positions / shape
    return positions.reshape(-1, 2), shape or _estimate_image_shape(positions)


def _read_non_cartesian(source: PathName, coordinates: PathName) -> KSpace:
    path, trajectory = split_source(source)[0], np.asarray(load_dense_array(coordinates))
    if get_suffix(coordinates) == ".cfl":  # BART: (3, samples, spokes), in the order of the image's axes.
        if len(trajectory) != 3 or trajectory[2].any():
            raise ContentError(f"expected a 2-D trajectory of shape (3, ...) with kz = 0, got shape {trajectory.shape}")
        positions = np.moveaxis(trajectory[:2].real, 0, -1)
    elif np.iscomplexobj(trajectory):
        positions = np.stack([trajectory.imag, trajectory.real], -1).squeeze()
    elif 2 in trajectory.shape[-1:] + trajectory.shape[:1]:
        positions = trajectory if trajectory.shape[-1] == 2 else np.moveaxis(trajectory, 0, -1)
    else:
        raise ContentError(f"expected coordinates as kx + 1j * ky or with an axis of 2, got shape {trajectory.shape}")
    if get_suffix(path) == ".cfl":
        data: Array | LazyArray = _open_cfl(path)[1]
    else:
        data = load_dense_array(source)
    sample_shape = positions.shape[:-1]
    axis_count = len(sample_shape)
    if get_suffix(path) == ".cfl" and tuple(length for length in data.shape[2:] if length > 1) == sample_shape:
        leading_shape = data.shape[:2]
    elif data.shape[-axis_count:] == sample_shape:
        leading_shape = data.shape[:-axis_count]
    elif data.shape[:axis_count] == sample_shape:  # MATLAB's habit: (*samples, coils, slices).
        data = data.transpose((*reversed(range(axis_count, data.ndim)), *range(axis_count)))
        leading_shape = data.shape[:-axis_count]
    else:
        raise ContentError(f"k-space of shape {data.shape} does not match coordinates of shape {sample_shape}")
    if len(leading_shape) == 2:
        kspace = stack_lazily(path, len(data), lambda index: data[index].reshape(leading_shape[1], -1))
        return KSpace(kspace, *_normalize_trajectory(positions))
    return KSpace(
        np.reshape(data, (-1, prod(leading_shape[-1:]), prod(sample_shape))), *_normalize_trajectory(positions)
    )


def _read_header(entries: Entries, name: str) -> ElementTree.Element:
    """Return the first encoding of an ISMRMRD XML header."""
    encoding = ElementTree.fromstring(entries[name].load(False).item()).find("{*}encoding")
    if encoding is None:
        raise ContentError(f"expected an encoding in the ISMRMRD header {name}")
    return encoding


def _get_matrix_size(encoding: ElementTree.Element, space: str) -> Shape:
    return tuple(int(encoding.findtext(f"{{*}}{space}/{{*}}matrixSize/{{*}}{axis}", "1")) for axis in "xyz")


def _read_acquisitions(path: Path, group: str, indices: Array) -> list[_Acquisition]:
    import h5py

    # HDF5 can crash on variable-length data after another handle to the file closes, so none stays open.
    with h5py.File(path, "r") as file:
        records = file[f"{group}/data"][indices]
    return [
        (head, data.view(np.complex64).reshape(head["active_channels"], -1), trajectory)
        for head, trajectory, data in records[["head", "traj", "data"]]
    ]


def _fill_grid(acquisitions: list[_Acquisition], encoding: ElementTree.Element) -> Array:
    """Return the (coils, x, y, z) k-space of Cartesian acquisitions. Repeated lines are averaged."""
    size = _get_matrix_size(encoding, "encodedSpace")
    check_declared_size(shape := (len(acquisitions[0][1]), *size), CFL_DTYPE)
    total, weights = np.zeros(shape, np.complex64), np.zeros(size, np.float32)
    centers = [
        encoding.findtext(f"{{*}}encodingLimits/{{*}}kspace_encoding_step_{step}/{{*}}center") for step in (1, 2)
    ]
    offsets = [
        0 if center is None else length // 2 - int(center) for length, center in zip(size[1:], centers, strict=True)
    ]
    # Calibration-only lines come last, and fill only the lines that the image's own acquisitions skip.
    for head, data, _ in sorted(acquisitions, key=lambda acquisition: acquisition[0]["flags"] & _CALIBRATION_FLAG):
        line = tuple(int(head["idx"][f"kspace_encode_step_{step}"]) + offsets[step - 1] for step in (1, 2))
        data = data[:, ::-1] if head["flags"] & _REVERSE_FLAG else data
        data = data[:, head["discard_pre"] : data.shape[1] - int(head["discard_post"])]
        start = 0 if data.shape[1] == size[0] else size[0] // 2 - int(head["center_sample"]) + int(head["discard_pre"])
        window = (slice(start, stop := start + data.shape[1]), line[0], line[1])
        if min(start, *line) < 0 or stop > size[0] or line[0] >= size[1] or line[1] >= size[2]:
            raise ContentError(f"an acquisition at line {line} lies outside the encoded matrix {size}")
        if not (head["flags"] & _CALIBRATION_FLAG and weights[window].any()):
            total[:, *window] += data
            weights[window] += 1
    return total / np.maximum(weights, 1)


def _read_ismrmrd(path: Path, entries: Entries, group: str) -> KSpace:
    import h5py

    from ampkit.io.hdf5 import check_storage, read_heap

    encoding, read_acquisitions = _read_header(entries, f"{group}/xml"), partial(_read_acquisitions, path, group)
    with h5py.File(path, "r") as file:
        check_storage(dataset := file[f"{group}/data"])
        read_heap(dataset)  # Fails on damage that would hang this process.
        heads = np.concatenate([dataset[start : start + 256]["head"].copy() for start in range(0, len(dataset), 256)])
    indices = np.flatnonzero((heads["flags"] & _NON_IMAGING_FLAGS == 0) & (heads["encoding_space_ref"] == 0))
    if not len(indices):
        raise ContentError("found no imaging acquisitions")
    counters = np.stack(
        [heads["idx"][name][indices] for name in ("set", "repetition", "phase", "contrast", "slice")], 1
    )
    slice_numbers = np.unique(counters, axis=0, return_inverse=True)[1]
    slices = [indices[slice_numbers == number] for number in range(slice_numbers.max() + 1)]
    size, crop_shape = _get_matrix_size(encoding, "encodedSpace"), _get_matrix_size(encoding, "reconSpace")
    trajectory_type = encoding.findtext("{*}trajectory", "cartesian")
    if trajectory_type == "cartesian" and size[2] == 1:
        kspace = stack_lazily(
            path, len(slices), lambda index: _fill_grid(read_acquisitions(slices[index]), encoding)[..., 0]
        )
        return KSpace(kspace, crop_shape=crop_shape[:2])
    if trajectory_type == "cartesian":
        check_declared_size((len(slices), heads["active_channels"].max(), *size), CFL_DTYPE)
        volumes = [_split_readout(_fill_grid(read_acquisitions(indices), encoding)) for indices in slices]
        return KSpace(np.concatenate(volumes), crop_shape=crop_shape[1:])
    if size[2] > 1 or heads["trajectory_dimensions"][indices].min() < 2:
        raise ContentError(f"expected 2-D coordinates in each acquisition of the {trajectory_type} trajectory")

    def read_slice(index: int) -> tuple[Array, Array]:
        _, data, trajectories = zip(*read_acquisitions(slices[index]), strict=True)
        # A third component, if any, is a density weight.
        return np.hstack(data), np.concatenate(trajectories).reshape(-1, heads["trajectory_dimensions"][indices[0]])[
            :, :2
        ]

    def load_slice(index: int) -> Array:
        data, slice_positions = read_slice(index)
        if not np.array_equal(slice_positions, positions):
            raise ContentError(f"expected one trajectory for all slices, but slice {index} has its own")
        return data

    positions = read_slice(0)[1]
    return KSpace(
        stack_lazily(path, len(slices), load_slice), *_normalize_trajectory(positions, size[:2]), crop_shape[:2]
    )


def read_kspace(source: PathName, coordinates: PathName | None = None, coil_axis: int | None = None) -> KSpace:
    """Read k-space from a BART, fastMRI or ISMRMRD file, or from any array that `read_array` reads.

    Args:
        source: The file. If it has several arrays and names none, the k-space is `kspace`, `ksp`, `kdata` or `data`.
        coordinates: The source of a non-Cartesian trajectory. By default, the file's `coordinates`, `coord`,
            `traj`, `trajectory` or `k`.
        coil_axis: The coil axis of a plain Cartesian array. By default, the shortest of three, or the second of four.

    Raises:
        ValueError: If a file is unreadable, or its arrays are not k-space in a known layout.
    """
    path, name = split_source(source)
    with wrap_file_errors(path):
        check_file(path)
        entries = list_entries(path) if get_suffix(path) in CONTAINER_SUFFIXES else {}
        groups = [key[:-4] for key in entries if key.endswith("/xml") and f"{key[:-4]}/data" in entries]
        if groups and name in (None, *groups):
            return _read_ismrmrd(path, entries, name or groups[0])
        names = {key.casefold(): f"{path}:{key}" for key in entries}
        source = source if name else next((names[key] for key in _KSPACE_NAMES if key in names), source)
        trajectories = (names[key] for key in _TRAJECTORY_NAMES if key in names and key != (name or "").casefold())
        if coordinates := coordinates or (next(trajectories, None) if len(entries) > 1 else None):
            return _read_non_cartesian(source, coordinates)
        if get_suffix(path) == ".cfl":
            return KSpace(_read_cfl_slices(path, is_kspace=True))
        array = load_dense_array(source)
        if array.dtype.kind != "c":
            raise ContentError(f"expected complex k-space, got {array.dtype} values of shape {array.shape}")
        if "ismrmrd_header" not in entries:
            return KSpace(_arrange_coils(array, coil_axis))
        # fastMRI omits the coil axis of single-coil data.
        kspace = array if array.ndim == 4 else stack_lazily(path, len(array), lambda index: array[index][None])
        return KSpace(kspace, crop_shape=_get_matrix_size(_read_header(entries, "ismrmrd_header"), "reconSpace")[:2])


def read_coil_maps(source: PathName, coil_axis: int | None = None) -> Array | LazyArray:
    """Read (slices, coils, height, width) coil sensitivities, with the arguments and errors of `read_kspace`."""
    path = split_source(source)[0]
    with wrap_file_errors(path):
        check_file(path)
        if get_suffix(path) != ".cfl":
            return _arrange_coils(load_dense_array(source, "maps"), coil_axis)
        maps, set_count = _read_cfl_slices(path, is_kspace=False), read_cfl_shape(path)[4]
        if set_count > 1:
            raise ContentError(f"expected one set of maps, got {set_count}: run BART's ecalib with -m1")
        return maps
