"""The `denoise`, `inpaint` and `deconvolve` commands."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ampkit
from ampkit.cli.jobs import Settings, add_job_options, check_spacing, get_voxel_size

if TYPE_CHECKING:
    from ampkit.io.geometry import Geometry, ImageStack
    from ampkit.streaming.slices import PlaneArgument, SliceJob

_MAX_COMPUTED_PSF_LENGTH = 128
_MIN_NANOMETERS = 50  # A smaller wavelength is in micrometers.

Image = Annotated[str, typer.Argument(help="An image, a TIFF stack, a NIfTI file, a directory of images, or an array.")]
ChannelAxis = Annotated[int | None, typer.Option(help="The colour axis of an array. An image file declares its own.")]


def _build_job(settings: Settings, source: str, images: ImageStack, function_name: str, **options: object) -> SliceJob:
    import numpy as np

    from ampkit.streaming.adapters import run_in_unit_range
    from ampkit.streaming.slices import PlaneArgument, SliceJob

    geometry, depth_axis = settings.arrange(images.geometry)
    function = getattr(ampkit.imaging, function_name)
    prior_unit = settings.step and settings.step.traits.unit
    if geometry.full_scale and prior_unit and prior_unit <= 1:  # `train` reads integer images as 0 to 1.
        function = partial(run_in_unit_range, function, geometry.full_scale)
    options["channel_axis"] = -1 if "S" in geometry.axes else None
    if depth_axis is not None:
        options |= {"ndim": 3, "voxel_size": get_voxel_size(geometry, depth_axis)}
    arguments = {"image": PlaneArgument(images.planes, np.arange(len(images.planes)))}
    return SliceJob(source, function, arguments, geometry, options, images.planes.dtype.kind == "c", depth_axis)


@add_job_options(has_preview=False)
def denoise_images(settings: Settings, image: Image, channel_axis: ChannelAxis = None) -> SliceJob:
    """Remove noise from an image, a stack or a volume."""
    from ampkit.io.stacks import read_stack

    return _build_job(settings, image, read_stack(image, channel_axis), "denoise")


@add_job_options(has_preview=False)
def inpaint_images(
    settings: Settings,
    image: Image,
    mask: Annotated[
        str, typer.Option(metavar="FILE", help="Non-zero or painted at each missing pixel: one mask or a stack.")
    ],
    channel_axis: ChannelAxis = None,
) -> SliceJob:
    """Fill in the missing pixels of an image, a stack or a volume."""
    from ampkit.io.geometry import match_planes
    from ampkit.io.images import convert_to_mask
    from ampkit.io.stacks import read_stack
    from ampkit.streaming.slices import PlaneArgument

    images = read_stack(image, channel_axis)
    masks = read_stack(mask, None, convert_to_mask, images.geometry)
    job = _build_job(settings, image, images, "inpaint")
    indices = match_planes("mask", masks.geometry, images.geometry)
    return replace(job, arguments={**job.arguments, "mask": PlaneArgument(masks.planes, indices)})


def _match_channels(kernels: Any, geometry: Geometry) -> PlaneArgument:
    """Give each plane the one of `kernels` that belongs to its channel, or the only one."""
    from ampkit.io.geometry import Geometry, match_planes
    from ampkit.streaming.slices import PlaneArgument

    return PlaneArgument(kernels, match_planes("PSF", Geometry("C", (len(kernels),)), geometry))


def _read_psf(source: str, geometry: Geometry, ndim: int | None, upsampling: int) -> tuple[Any, int]:
    """Return the (1 or channels, ...) kernels in `source`, and their number of spatial axes."""
    import numpy as np

    from ampkit.io.geometry import convert_spacing
    from ampkit.io.stacks import read_stack

    stack = read_stack(source, template=geometry)
    if "S" in geometry.axes and "S" not in stack.geometry.axes and len(stack.geometry.axes) == len(geometry.axes):
        color_index = geometry.axes.index("S")
        if stack.geometry.shape[color_index] == geometry.shape[color_index]:  # As --channel-axis declared the image's.
            stack = read_stack(source, color_index, template=geometry)
    own = stack.geometry
    axes = "".join(axis for axis in own.stack_axes if own.get_shape(axis) != (1,))
    has_channels = "C" in axes and own.get_shape("C") == geometry.get_shape("C") and (len(axes) > 1 or ndim != 3)
    depth_axes = axes.replace("C", "") if has_channels else axes
    psf_ndim = 2 + len(depth_axes)
    plane_count = np.prod(geometry.get_shape(geometry.stack_axes))
    expected = ndim or (3 if psf_ndim > 2 and plane_count > 1 else 2)
    if psf_ndim != expected:
        raise ValueError(
            f"{source}: expected a PSF with {expected} spatial axes for images of shape {geometry.shape}"
            f"{f' and --ndim {ndim}' if ndim else ''}, got shape {own.shape}"
        )
    if {own.unit, geometry.unit}.isdisjoint([None, "inch"]):
        sizes = dict(convert_spacing(own, str(geometry.unit)).spacing)
        check_spacing(f"the PSF {source}", sizes, geometry.upsample("ZYX", upsampling))
    order = "C" * has_channels + depth_axes + own.plane_axes
    kernels = stack.to_array(order + "".join(axis for axis in own.axes if axis not in order))
    return kernels.reshape(-1, *own.get_shape(depth_axes + own.plane_axes)), psf_ndim


def _compute_psfs(geometry: Geometry, depth_axis: str | None, given: dict[str, Any]) -> Any:
    """Return a PSF for each channel, from the `given` optics and those of the file."""
    import numpy as np

    from ampkit.io.geometry import convert_spacing

    for name in ("wavelength", "excitation_wavelength"):
        if given[name] is not None and given[name] >= _MIN_NANOMETERS:
            given[name] /= 1000
    axes = (depth_axis or "") + "YX"
    voxel_size = convert_spacing(geometry, "um").get_spacing(axes) if geometry.unit not in (None, "inch") else None
    shape = tuple(min(length, _MAX_COMPUTED_PSF_LENGTH) for length in geometry.get_shape(axes))
    channels = geometry.header.get("optics", [{}])
    kernels = []
    for own in channels if len(channels) == geometry.get_shape("C")[0] else channels[:1]:
        optics = {name: value for source in (own, given) for name, value in source.items() if value is not None}
        optics |= {"voxel_size": voxel_size} if voxel_size else {}
        required = ("numerical_aperture", "wavelength", "refractive_index", "voxel_size")
        if missing := [f"--{name.replace('_', '-')}" for name in required if name not in optics]:
            raise ValueError(f"expected --psf FILE, or {', '.join(missing)} to compute the point spread function")
        if optics.get("modality") != "confocal":
            optics.pop("excitation_wavelength", None)
        kernels.append(ampkit.imaging.compute_psf(shape, **optics))
    return np.stack(kernels)


@add_job_options(has_preview=True)
def deconvolve_images(
    settings: Settings,
    image: Image,
    psf: Annotated[
        str | None, typer.Option(metavar="FILE", help="The point spread function, at any scale. It may be 3-D.")
    ] = None,
    numerical_aperture: Annotated[
        float | None, typer.Option(help="Instead of --psf: the objective's. By default, the file's.")
    ] = None,
    wavelength: Annotated[float | None, typer.Option(help="Of the emission, in nanometres or micrometres.")] = None,
    refractive_index: Annotated[float | None, typer.Option(help="Of the immersion medium.")] = None,
    modality: Annotated[str | None, typer.Option(metavar="widefield|confocal", help="The kind of microscope.")] = None,
    excitation_wavelength: Annotated[float | None, typer.Option(help="For a confocal microscope.")] = None,
    pinhole: Annotated[float | None, typer.Option(help="A confocal pinhole's diameter, in Airy units.")] = None,
    boundary: Annotated[
        str, typer.Option(metavar="open|zero|periodic", help="Whether the scene continues, is dark or repeats outside.")
    ] = "open",
    upsampling: Annotated[int, typer.Option(min=1, help="Output pixels per input pixel, along each axis.")] = 1,
    dark: Annotated[
        float | None, typer.Option(help="The sensor's dark level, in counts. By default it is estimated.")
    ] = None,
    saturation: Annotated[
        float | None, typer.Option(help="The count at which the image is clipped. By default it is detected.")
    ] = None,
    channel_axis: ChannelAxis = None,
) -> SliceJob:
    """Remove a known blur from an image, a stack or a volume."""
    from ampkit.imaging.psf import prepare_psf
    from ampkit.io.stacks import read_stack
    from ampkit.streaming.adapters import preview_deconvolution
    from ampkit.streaming.slices import CONTEXT_PLANE_COUNT

    optics = {
        "numerical_aperture": numerical_aperture,
        "wavelength": wavelength,
        "refractive_index": refractive_index,
        "modality": modality and modality.lower(),
        "excitation_wavelength": excitation_wavelength,
        "pinhole": pinhole,
    }
    if psf is not None and (names := [name for name, value in optics.items() if value is not None]):
        raise ValueError(f"expected --psf or --{names[0].replace('_', '-')}, got both")
    images = read_stack(image, channel_axis)
    if psf is not None:
        kernels, ndim = _read_psf(psf, images.geometry, settings.ndim, upsampling)
        settings = replace(settings, ndim=ndim)
    elif settings.ndim is None and settings.select_depth_axis(settings.apply_voxel_size(images.geometry, None)) != "Z":
        settings = replace(settings, ndim=2)  # Optics do not blur along time.
    elif settings.ndim is None:
        settings = replace(settings, ndim=3)
    options = {"boundary": boundary.lower(), "upsampling": upsampling, "dark": dark, "saturation": saturation}
    job = _build_job(settings, image, images, "deconvolve", **options)
    geometry = job.geometry.upsample((job.depth_axis or "") + "YX", upsampling)
    if psf is None:
        kernels = _compute_psfs(geometry, job.depth_axis, optics)
    arguments = {**job.arguments, "psf": _match_channels(kernels, job.geometry)}
    job = replace(job, arguments=arguments, geometry=geometry, preview=preview_deconvolution)
    if job.depth_axis is None:
        return job
    shape = geometry.get_shape(job.signal_axes)
    blur_depth = max(prepare_psf(kernel, shape, 3 if len(shape) > 3 else None).core_shape[0] for kernel in kernels)
    return replace(job, upsampling=upsampling, margin=-(-(CONTEXT_PLANE_COUNT + blur_depth // 2) // upsampling))
