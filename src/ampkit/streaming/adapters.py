"""The functions of `ampkit.imaging` in the forms that a `SliceJob` calls."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ampkit
from ampkit.backend.types import Array
from ampkit.result import Result

type Preview = tuple[Array, Mapping[str, Any]]


def run_in_unit_range(function: Callable[..., Result], full_scale: int, **arguments: Any) -> Result:
    """Call a camera function on counts divided by `full_scale`, and return its images and noise in counts."""
    for name, exponent in {"image": 1, "psf": 1, "dark": 1, "saturation": 1, "noise_var": 2}.items():
        if arguments.get(name) is not None:
            arguments[name] = arguments[name] / full_scale**exponent
    result = function(**arguments)
    variance = result.variance * full_scale**2
    noise_var = result.noise_var * full_scale**2
    return replace(result, mean=result.mean * full_scale, variance=variance, noise_var=noise_var, learned={})


def reconstruct_ct_slice(sinogram: Array, **arguments: Any) -> Result:
    """Reconstruct one slice of a stack. If it is unusable, its status says so and the other slices go on."""
    result = ampkit.imaging.reconstruct_ct(sinogram[None], **arguments)
    names = ("mean", "variance", "status", "iterations", "solver", "misfit", "noise_var")
    fields = {name: getattr(result, name)[0] for name in names}
    return replace(result, **fields, learned={name: values[0] for name, values in result.learned.items()})


def find_cone_band(beam: Any, row_count: int, detector_count: int, slab: slice) -> tuple[slice, dict[str, Any]]:
    """Return the detector rows that see the slices `slab`, and the geometry of a detector with only those rows."""
    band = beam.find_rows(slab.start, slab.stop, row_count, detector_count)
    return band, {"geometry": replace(beam, center_row=beam.center_row - band.start)}


def preview_ct(arguments: dict[str, Any], plane_index: int) -> Preview:
    is_volume = arguments.pop("ndim", 2) == 3
    if isinstance(arguments["geometry"], ampkit.operators.ConeBeam):
        images, learned = ampkit.imaging.preview_ct(**arguments, slices=[plane_index])
        return images[0], learned
    if is_volume:
        for name in arguments.keys() & {"sinogram", "flat", "dark", "center"}:
            arguments[name] = arguments[name][plane_index] if arguments[name].ndim else arguments[name]
    return ampkit.imaging.preview_ct(**arguments)


def preview_mri(arguments: dict[str, Any], plane_index: int) -> Preview:
    return ampkit.imaging.preview_mri(**arguments)


def preview_deconvolution(arguments: dict[str, Any], plane_index: int) -> Preview:
    image, learned = ampkit.imaging.preview_deconvolution(**arguments)
    return image[plane_index] if arguments.get("ndim") == 3 else image, learned
