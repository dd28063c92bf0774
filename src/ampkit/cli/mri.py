"""The `mri` command."""

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Annotated

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.jobs import Settings, add_job_options

if TYPE_CHECKING:
    from ampkit.io.geometry import ImageStack
    from ampkit.io.kspace import KSpace
    from ampkit.streaming.slices import PlaneArgument, SliceJob


def _match_calibration(source: str, coil_axis: int | None, scan: KSpace) -> PlaneArgument:
    from ampkit.io.geometry import Geometry, match_planes
    from ampkit.io.kspace import match_slices
    from ampkit.io.mri import read_kspace
    from ampkit.streaming.slices import PlaneArgument

    reference = read_kspace(source, None, coil_axis)
    if reference.coordinates is not None or scan.has_3d_trajectory:
        raise ValueError(f"{source}: --calibration takes Cartesian k-space, for slices or a Cartesian volume")
    if not (reference.is_volume and scan.is_volume):
        return PlaneArgument(reference.kspace, match_planes("calibration", reference.geometry, scan.geometry))
    shape = scan.geometry.get_shape("Z")
    nearest_slices = match_slices(*shape, *reference.geometry.get_shape("Z"))
    return PlaneArgument(reference.kspace, nearest_slices[match_planes("slice", Geometry("Z", shape), scan.geometry)])


def _list_arguments(scan: KSpace, maps: ImageStack | None, masks: ImageStack | None) -> dict[str, PlaneArgument]:
    import numpy as np

    from ampkit.io.geometry import match_planes
    from ampkit.streaming.slices import PlaneArgument

    plane_count = prod(scan.geometry.get_shape(scan.geometry.stack_axes))
    image_indices = np.arange(plane_count) // (plane_count // len(scan.kspace))
    arguments = {"kspace": PlaneArgument(scan.kspace, image_indices)}
    if scan.coordinates is not None:
        arguments["coordinates"] = PlaneArgument(scan.coordinates, image_indices % len(scan.coordinates))
    if maps is not None and scan.has_3d_trajectory:
        volume_maps = np.moveaxis(np.asarray(maps.planes), 0, -3)
        arguments["maps"] = PlaneArgument(volume_maps[None], np.zeros(plane_count, int))
    elif maps is not None:
        arguments["maps"] = PlaneArgument(maps.planes, match_planes("set of maps", maps.geometry, scan.geometry))
    elif scan.calibration is not None and scan.calibration_indices is not None:
        arguments["calibration"] = PlaneArgument(scan.calibration, scan.calibration_indices)
    if masks is not None:
        indices = match_planes("mask", masks.geometry, scan.geometry)
        arguments["mask"] = PlaneArgument(np.asarray(masks.planes)[:, None], indices)
    return arguments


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
    from ampkit.io.mri import read_coil_maps, read_kspace, read_sampling_mask
    from ampkit.streaming.adapters import preview_mri
    from ampkit.streaming.slices import SliceJob

    if maps is not None and calibration is not None:
        raise ValueError("expected --maps or --calibration, got both")
    given_shape = image_shape = options.parse_shape(shape)
    coil_maps = None if maps is None else read_coil_maps(maps, coil_axis)
    if coil_maps is not None and image_shape is None:
        is_volume = coil_maps.geometry.voxel_axes == "ZYX" and "Z" in coil_maps.geometry.axes
        image_shape = coil_maps.geometry.get_shape("ZYX" if is_volume else "YX")
    scan = read_kspace(source, coordinates, coil_axis, image_shape)
    if scan.coordinates is not None and given_shape is not None:
        scan = replace(scan, geometry=scan.geometry.resize(dict(zip("XYZ", reversed(given_shape), strict=False))))
    if scan.has_3d_trajectory and settings.ndim == 2:
        raise ValueError(f"{source} has a 3-D trajectory, which --ndim 2 cannot divide into slices")
    arguments = _list_arguments(scan, coil_maps, None if mask is None else read_sampling_mask(mask, scan))
    if calibration is not None:
        arguments["calibration"] = _match_calibration(calibration, coil_axis, scan)

    settings = replace(settings, ndim=3) if scan.has_3d_trajectory else settings
    geometry, depth_axis = settings.arrange(scan.geometry, "ZT" if scan.is_volume else "T")
    job_options: dict[str, object] = {"ndim": 2 if depth_axis is None else 3}
    job_options["shape"] = given_shape if scan.coordinates is None else image_shape or scan.shape
    if coil_maps is not None and coil_maps.planes.ndim == 5:
        job_options["map_sets"] = coil_maps.planes.shape[1]
    job = SliceJob(source, ampkit.imaging.reconstruct_mri, arguments, geometry, job_options, True, depth_axis)
    return replace(job, preview=preview_mri, margin=None if scan.has_3d_trajectory else job.margin)
