"""MRI k-space, coil maps and sampling masks from BART, fastMRI and ISMRMRD files and from plain arrays."""

from dataclasses import replace
from functools import lru_cache
from math import prod
from pathlib import Path

import numpy as np

from ampkit.backend import checks
from ampkit.backend.types import Array, PathName, Shape
from ampkit.io import bart
from ampkit.io.entries import check_declared_size
from ampkit.io.errors import ContentError, wrap_file_errors
from ampkit.io.geometry import Geometry, ImageStack
from ampkit.io.kspace import KSpace, normalize_trajectory, scale_trajectory, split_readout
from ampkit.io.lazy import LazyArray, open_raw_array, stack_lazily
from ampkit.io.orientation import load_dense_array
from ampkit.io.reading import CONTAINER_SUFFIXES, check_file, get_suffix, list_entries, split_source

_KSPACE_NAMES = ("kspace", "ksp", "kdata", "data")
_TRAJECTORY_NAMES = ("coordinates", "coord", "traj", "trajectory", "k")


def _open_cfl(path: Path, set_count: int = 1) -> LazyArray:
    """Return the data as (frames, sets, coils, *BART's three spatial dimensions)."""
    dimensions = bart.read_cfl_shape(path)
    shape = (*dimensions[:4], set_count, prod(dimensions[4:]) // set_count)
    check_declared_size(shape[:5], bart.CFL_DTYPE)
    return open_raw_array(path, 0, shape, bart.CFL_DTYPE, fortran=True).transpose((5, 4, 3, 0, 1, 2))


def _build_cfl_geometry(image_dimensions: Shape, frame_dimensions: Shape, voxel_axes: str) -> Geometry:
    """Return the geometry of images whose first three dimensions are followed by the coils' and `frame_dimensions`."""
    shape = (*image_dimensions, 1, *frame_dimensions)
    dimensions = bart.label_dimensions(shape, voxel_axes)
    frame_axes = [axis for axis, index in reversed(dimensions.items()) if index > bart.COIL_DIMENSION]
    axes = "".join([*frame_axes, *(axis for axis in "ZYX" if dimensions.get(axis, 3) < 3)])
    lengths = tuple(shape[dimensions[axis]] for axis in axes)
    return Geometry(axes, lengths, voxel_axes=voxel_axes, format="bart", header=dimensions)


def _read_cfl_planes(path: Path, is_kspace: bool, voxel_axes: str | None = None, set_count: int = 1) -> ImageStack:
    """Return (images, coils, height, width) planes, with an axis of sets before the coils if there are several."""
    shape = bart.read_cfl_shape(path)
    frames = _open_cfl(path, set_count)
    voxel_axes = voxel_axes or bart.label_voxel_axes(shape, 0)
    depth_index = voxel_axes.index("Z")
    depth = shape[depth_index]

    @lru_cache(1)
    def read_frame(index: int) -> Array:
        volumes = np.moveaxis(frames[index], 2 + depth_index, 0)
        planes = volumes[:, 0] if set_count == 1 else volumes
        return split_readout(planes.swapaxes(0, 1)) if is_kspace and depth > 1 else planes

    planes = stack_lazily(path, len(frames) * depth, lambda index: read_frame(index // depth)[index % depth])
    frame_dimensions = (shape[bart.MAPS_DIMENSION] // set_count, *shape[bart.MAPS_DIMENSION + 1 :])
    return ImageStack(planes, _build_cfl_geometry(shape[:3], frame_dimensions, voxel_axes))


def _build_plain_geometry(count: int, shape: Shape) -> Geometry:
    axes = "ZYX"[-len(shape) :]
    voxel_axes = "ZYX" if len(shape) == 3 else "YXZ"
    return Geometry("Q" * (count > 1) + axes, (count,) * (count > 1) + shape, voxel_axes=voxel_axes)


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
    permutations = [(1, 0, 2, 3), (0, 1, 2, 3), (3, 2, 0, 1), (2, 3, 0, 1)]
    return array.transpose(permutations[1 if coil_axis is None else coil_axis])


def _read_bart_trajectory(path: Path, shape: Shape | None) -> tuple[Array, Shape, str]:
    """Return (frames, samples, spokes, axes) cycles per pixel, the image's shape and its `voxel_axes`."""
    dimensions = bart.read_cfl_shape(path)
    if dimensions[0] != 3 or dimensions[bart.COIL_DIMENSION] != 1:
        raise ContentError(f"expected a trajectory of dimensions (3, samples, spokes) in {path}, got {dimensions[:4]}")
    positions = np.moveaxis(np.asarray(_open_cfl(path))[:, 0, 0].real, 1, -1)
    is_encoded = positions.any((0, 1, 2))
    voxel_axes = bart.label_voxel_axes(tuple(1 + is_encoded), 0)
    if not is_encoded.all():
        positions = np.delete(positions, voxel_axes.index("Z"), -1)
    # BART's unit is the field of view. Other programs write cycles per pixel into the same format.
    convert = scale_trajectory if np.abs(positions).max() > 1 else normalize_trajectory
    return *convert(positions, shape), voxel_axes


def _read_plain_trajectory(source: PathName, shape: Shape | None) -> tuple[Array, Shape]:
    """Return (*samples, axes) cycles per pixel, and the image's shape."""
    trajectory = np.asarray(load_dense_array(source))
    if np.iscomplexobj(trajectory):
        return normalize_trajectory(np.stack([trajectory.imag, trajectory.real], -1).squeeze(), shape)
    for length in (2, 3):
        for axis in (-1, 0):
            if trajectory.ndim > 1 and trajectory.shape[axis] == length:
                positions = np.moveaxis(trajectory, axis, -1).astype(np.result_type(trajectory, np.float32))
                is_planar = length == 3 and not positions[..., 2].any()
                return normalize_trajectory(positions[..., :2] if is_planar else positions, shape)
    raise ContentError(f"expected coordinates as kx + 1j * ky or with an axis of 2 or 3, got shape {trajectory.shape}")


def _read_bart_non_cartesian(path: Path, trajectory_path: Path, shape: Shape | None) -> KSpace:
    positions, shape, voxel_axes = _read_bart_trajectory(trajectory_path, shape)
    dimensions = bart.read_cfl_shape(path)
    own_dimensions = bart.read_cfl_shape(trajectory_path)
    frame_shape = (*dimensions[4:], *(1,) * len(own_dimensions))[::-1]
    own_frame_shape = (*own_dimensions[4:], *(1,) * len(dimensions))[::-1]
    sample_shape = tuple(length for length in dimensions[:3] if length > 1)
    has_same_frames = all(own in (1, length) for own, length in zip(own_frame_shape, frame_shape, strict=True))
    if sample_shape != tuple(length for length in own_dimensions[1:3] if length > 1) or not has_same_frames:
        raise ContentError(f"k-space of dimensions {dimensions} does not match a trajectory of {own_dimensions}")
    positions = positions.reshape(len(positions), -1, len(shape))
    if len(positions) > 1:
        positions = positions[np.broadcast_to(np.arange(len(positions)).reshape(own_frame_shape), frame_shape).ravel()]
    frames = _open_cfl(path)
    kspace = stack_lazily(path, len(frames), lambda index: frames[index].reshape(dimensions[bart.COIL_DIMENSION], -1))
    lengths = dict(zip("XYZ", reversed(shape), strict=False))
    geometry = _build_cfl_geometry(tuple(lengths.get(axis, 1) for axis in voxel_axes), dimensions[4:], voxel_axes)
    return KSpace(kspace, geometry, positions, shape, is_volume=len(shape) == 3)


def _read_non_cartesian(source: PathName, coordinates: PathName, shape: Shape | None) -> KSpace:
    path = split_source(source)[0]
    trajectory_path = split_source(coordinates)[0]
    if get_suffix(trajectory_path) != ".cfl":
        positions, shape = _read_plain_trajectory(coordinates, shape)
    else:
        with wrap_file_errors(trajectory_path):
            check_file(trajectory_path)
            bart.read_cfl_shape(trajectory_path)
        if get_suffix(path) == ".cfl":
            return _read_bart_non_cartesian(path, trajectory_path, shape)
        positions, shape, _ = _read_bart_trajectory(trajectory_path, shape)
        positions = positions.squeeze()
    data = load_dense_array(source)
    sample_shape = positions.shape[:-1]
    axis_count = len(sample_shape)
    if data.shape[-axis_count:] != sample_shape or get_suffix(path) == ".cfl":
        if data.shape[:axis_count] != sample_shape:
            raise ContentError(f"k-space of shape {data.shape} does not match coordinates of shape {sample_shape}")
        # MATLAB's and BART's order: (*samples, coils, slices).
        data = data.transpose((*reversed(range(axis_count, data.ndim)), *range(axis_count)))
    leading_shape = data.shape[:-axis_count]
    kspace: Array | LazyArray
    if len(leading_shape) == 2:
        kspace = stack_lazily(path, len(data), lambda index: data[index].reshape(leading_shape[1], -1))
    else:
        kspace = np.reshape(data, (-1, prod(leading_shape[-1:]), prod(sample_shape)))
    geometry = _build_plain_geometry(len(kspace), shape)
    return KSpace(kspace, geometry, positions.reshape(1, -1, len(shape)), shape, is_volume=len(shape) == 3)


def read_kspace(
    source: PathName, coordinates: PathName | None = None, coil_axis: int | None = None, shape: Shape | None = None
) -> KSpace:
    """Read k-space from a BART, fastMRI or ISMRMRD file, or from any array that `read_array` reads.

    Args:
        source: The file. If it has several arrays and names none, the k-space is `kspace`, `ksp`, `kdata` or `data`.
        coordinates: The source of a non-Cartesian trajectory. By default, the file's `coordinates`, `coord`,
            `traj`, `trajectory` or `k`.
        coil_axis: The coil axis of a plain Cartesian array. By default, the shortest of three, or the second of four.
        shape: The image's shape for a trajectory that no header describes. By default the trajectory gives it.

    Raises:
        ValueError: If a file is unreadable, or its arrays are not k-space in a known layout.
    """
    path, name = split_source(source)
    with wrap_file_errors(path):
        check_file(path)
        entries = list_entries(path) if get_suffix(path) in CONTAINER_SUFFIXES else {}
        groups = [key[:-4] for key in entries if key.endswith("/xml") and f"{key[:-4]}/data" in entries]
        if groups and name in (None, *groups):
            from ampkit.io.ismrmrd import read_ismrmrd

            if len(groups) > 1 and name is None and "dataset" not in groups:
                raise ContentError(f"found several scans ({', '.join(groups)}): choose one, as in {path}:{groups[0]}")
            group = name or ("dataset" if "dataset" in groups else groups[0])
            return read_ismrmrd(path, entries[f"{group}/xml"], f"{group}/data")
        names = {key.casefold(): f"{path}:{key}" for key in entries}
        source = source if name else next((names[key] for key in _KSPACE_NAMES if key in names), source)
        trajectories = (names[key] for key in _TRAJECTORY_NAMES if key in names and key != (name or "").casefold())
        if coordinates := coordinates or (next(trajectories, None) if len(entries) > 1 else None):
            return _read_non_cartesian(source, coordinates, shape)
        if get_suffix(path) == ".cfl":
            dimensions = bart.read_cfl_shape(path)
            return KSpace(*_read_cfl_planes(path, is_kspace=True), is_volume=min(dimensions[:3]) > 1)
        array = load_dense_array(source)
        if array.dtype.kind != "c":
            raise ContentError(f"expected complex k-space, got {array.dtype} values of shape {array.shape}")
        if "ismrmrd_header" not in entries:
            kspace = _arrange_coils(array, coil_axis)
            return KSpace(kspace, _build_plain_geometry(len(kspace), kspace.shape[2:]))
        from ampkit.io.ismrmrd import build_geometry, read_encodings

        # fastMRI omits the coil axis of single-coil data.
        kspace = array if array.ndim == 4 else stack_lazily(path, len(array), lambda index: array[index][None])
        encoding = read_encodings(entries["ismrmrd_header"])[0]
        encoding = encoding._replace(crop_shape=tuple(map(min, encoding.crop_shape[:2], kspace.shape[2:], strict=True)))
        stack_shape = (len(kspace),) * (len(kspace) > 1)
        return KSpace(kspace, build_geometry(encoding, "Z" * len(stack_shape), stack_shape))


def read_coil_maps(source: PathName, coil_axis: int | None = None) -> ImageStack:
    """Read (slices, coils, height, width) coil sensitivities, with the arguments and errors of `read_kspace`.

    A BART file with several sets of maps gives (slices, sets, coils, height, width).
    """
    path = split_source(source)[0]
    with wrap_file_errors(path):
        check_file(path)
        if get_suffix(path) == ".cfl":
            return _read_cfl_planes(path, is_kspace=False, set_count=bart.read_cfl_shape(path)[bart.MAPS_DIMENSION])
        maps = _arrange_coils(load_dense_array(source, "maps"), coil_axis)
        return ImageStack(maps, _build_plain_geometry(len(maps), maps.shape[2:]))


def read_sampling_mask(source: PathName, scan: KSpace) -> ImageStack:
    """Read (slices, height, width) masks for Cartesian `scan`. A mask of whole rows or columns has a length of 1."""
    path = split_source(source)[0]
    height, width = scan.kspace.shape[-2:]
    with wrap_file_errors(path):
        check_file(path)
        if get_suffix(path) == ".cfl" and scan.geometry.format == "bart":
            planes, geometry = _read_cfl_planes(path, False, scan.geometry.voxel_axes)
            return ImageStack(np.asarray(planes).any(1), replace(geometry, header={}))
        is_sampled = np.asarray(load_dense_array(source, "mask")) != 0
        lengths = is_sampled.squeeze().shape
        if len(lengths) == 1 and height != width and lengths[0] in (height, width):
            is_sampled = is_sampled.reshape((-1, 1) if lengths[0] == height else (1, -1))
        elif lengths[-2:] == (height, width):
            is_sampled = is_sampled.squeeze()
        masks = is_sampled.reshape(-1, *np.atleast_2d(is_sampled).shape[-2:])
        return ImageStack(masks, _build_plain_geometry(len(masks), masks.shape[1:]))
