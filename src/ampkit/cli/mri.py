"""The `mri` command."""

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Annotated

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.jobs import Settings, add_job_options

if TYPE_CHECKING:
    from ampkit.backend.types import Array
    from ampkit.io.geometry import Geometry
    from ampkit.io.lazy import LazyArray
    from ampkit.streaming.slices import PlaneArgument, SliceJob


def _match_slices(rows: Array | LazyArray, geometry: Geometry) -> PlaneArgument:
    """Give each plane the row of its slice. A volume's reference may have fewer rows over the same field of view."""
    import numpy as np

    from ampkit.io.geometry import Geometry, match_planes
    from ampkit.streaming.slices import PlaneArgument

    depth = geometry.get_shape("Z")[0]
    slice_indices = match_planes("slice", Geometry("Z", (depth,)), geometry)
    positions = np.rint((slice_indices - depth // 2) * len(rows) / depth) + len(rows) // 2
    return PlaneArgument(rows, positions.clip(0, len(rows) - 1).astype(int))


@add_job_options(has_preview=True)
def reconstruct_mri(
    settings: Settings,
    source: Annotated[
        str, typer.Argument(metavar="KSPACE", help="A BART .cfl, fastMRI or ISMRMRD file, or a complex array.")
    ],
    maps: Annotated[
        str | None, typer.Option(metavar="FILE", help="The coil sensitivities. By default they are estimated.")
    ] = None,
    calibration: Annotated[
        str | None, typer.Option(metavar="FILE", help="Cartesian k-space of a reference scan, to estimate them from.")
    ] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="FILE", help="Non-zero where sampled. By default, where k-space is non-zero.")
    ] = None,
    coordinates: Annotated[
        str | None, typer.Option(metavar="FILE", help="A non-Cartesian trajectory. By default, the file's own.")
    ] = None,
    shape: Annotated[str | None, typer.Option(metavar="HxW", help="The image's shape, for non-Cartesian data.")] = None,
    coil_axis: Annotated[
        int | None, typer.Option(help="The coil axis of a plain array: by default the shortest of 3, or 1 of 4.")
    ] = None,
) -> SliceJob:
    """Reconstruct complex images from single-coil or multi-coil k-space."""
    import numpy as np

    from ampkit.io.geometry import match_planes
    from ampkit.io.mri import read_coil_maps, read_kspace, read_sampling_mask
    from ampkit.streaming.adapters import preview_mri
    from ampkit.streaming.slices import PlaneArgument, SliceJob

    if maps is not None and calibration is not None:
        raise ValueError("expected --maps or --calibration, got both")
    image_shape, coil_maps = options.parse_shape(shape), None if maps is None else read_coil_maps(maps, coil_axis)
    if coil_maps is not None and image_shape is None:
        is_volume = coil_maps.geometry.voxel_axes == "ZYX" and "Z" in coil_maps.geometry.axes
        image_shape = coil_maps.geometry.get_shape("ZYX" if is_volume else "YX")
    scan = read_kspace(source, coordinates, coil_axis, image_shape)
    geometry, is_cartesian = scan.geometry, scan.coordinates is None
    is_undivided = scan.is_volume and not is_cartesian  # Each sample of a 3-D trajectory depends on every slice.
    job_options: dict[str, object] = {}
    if not is_cartesian or shape is not None:
        job_options["shape"] = image_shape or scan.shape
    if not is_cartesian and shape is not None and image_shape is not None:
        geometry = geometry.resize(dict(zip("XYZ", reversed(image_shape), strict=False)))
    if is_undivided and settings.ndim == 2:
        raise ValueError(f"{source} has a 3-D trajectory, which --ndim 2 cannot divide into slices")
    plane_count = prod(geometry.get_shape(geometry.stack_axes))
    image_indices = np.arange(plane_count) // (plane_count // len(scan.kspace))
    arguments = {"kspace": PlaneArgument(scan.kspace, image_indices)}
    if scan.coordinates is not None:
        arguments["coordinates"] = PlaneArgument(scan.coordinates, image_indices % len(scan.coordinates))
    if coil_maps is not None and is_undivided:
        volume_maps = np.moveaxis(np.asarray(coil_maps.planes), 0, -3)
        arguments["maps"] = PlaneArgument(volume_maps[None], np.zeros(plane_count, int))
    elif coil_maps is not None:
        arguments["maps"] = PlaneArgument(coil_maps.planes, match_planes("set of maps", coil_maps.geometry, geometry))
    elif calibration is not None:
        reference = read_kspace(calibration, None, coil_axis)
        if reference.coordinates is not None or is_undivided:
            raise ValueError(f"{calibration}: --calibration takes Cartesian k-space, for slices or a Cartesian volume")
        if reference.is_volume and scan.is_volume:
            arguments["calibration"] = _match_slices(reference.kspace, geometry)
        else:
            indices = match_planes("calibration", reference.geometry, geometry)
            arguments["calibration"] = PlaneArgument(reference.kspace, indices)
    elif scan.calibration is not None:
        arguments["calibration"] = _match_slices(scan.calibration, geometry)
    if coil_maps is not None and coil_maps.planes.ndim == 5:
        job_options["map_sets"] = coil_maps.planes.shape[1]
    if mask is not None:
        masks = read_sampling_mask(mask, scan)
        arguments["mask"] = PlaneArgument(
            np.asarray(masks.planes)[:, None], match_planes("mask", masks.geometry, geometry)
        )

    settings = replace(settings, ndim=3) if is_undivided else settings
    geometry, depth_axis = settings.arrange(geometry, "ZT" if scan.is_volume else "T")
    if depth_axis == "Z" and not scan.is_volume and "T" in geometry.axes:
        depth_axis = "T"
    job_options |= {} if depth_axis is None else {"ndim": 3}
    job = SliceJob(source, ampkit.imaging.reconstruct_mri, arguments, geometry, job_options, True, depth_axis)
    return replace(job, preview=preview_mri, margin=None if is_undivided else job.margin)
