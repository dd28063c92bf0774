"""The `ct` command."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ampkit
from ampkit.cli.jobs import Settings, add_job_options

if TYPE_CHECKING:
    from ampkit.backend.types import Array
    from ampkit.io.geometry import Geometry
    from ampkit.io.scans import Scan
    from ampkit.streaming.slices import SliceJob

_CENTER_SLICE_COUNT = 8  # Slices that locate the rotation axis. More reduce the noise, and take longer to read.

Distances = tuple[float, float, float] | None


def _read_centers(text: str, slice_count: int) -> Array:
    """Return one center for each slice, from a number, the first and last slice's numbers, or a file."""
    import numpy as np

    if Path(text).suffix[1:2].isalpha():
        centers = np.ravel(ampkit.io.read_array(text, header=False)).astype(float)
    elif re.fullmatch(r"[\d.]+(:[\d.]+)?", text):
        ends = [float(part) for part in text.split(":")]
        centers = np.linspace(ends[0], ends[-1], slice_count)
    else:
        raise ValueError(f"--center must be a detector position such as 511.5, FIRST:LAST or a file, got {text!r}")
    if len(centers) != slice_count or not np.isfinite(centers).all():
        finite_count = np.count_nonzero(np.isfinite(centers))
        raise ValueError(f"--center must have a number for each of {slice_count} slices, got {finite_count} in {text}")
    return centers


def _estimate_centers(scan: Scan, angles: Array, beam: Any) -> Array:
    """Return each slice's center on one line, so that the slices align."""
    import numpy as np

    slice_count = len(scan.projections)
    is_cone = isinstance(beam, ampkit.operators.ConeBeam)
    step = 1 if is_cone else max(1, slice_count // _CENTER_SLICE_COUNT)  # Only a cone's central rows are fan beams.
    count = min(slice_count, _CENTER_SLICE_COUNT if is_cone else slice_count // step)
    indices = (slice_count - 1 - step * (count - 1)) // 2 + step * np.arange(count)
    sinograms = scan.projections[indices]
    if scan.flat is not None:
        dark = None if scan.dark is None else scan.dark[indices]
        sinograms = ampkit.imaging.compute_line_integrals(sinograms, scan.flat[indices], dark)
    if is_cone:
        fan = ampkit.operators.FanBeam(beam.source_to_axis, beam.source_to_detector, beam.detector_spacing)
        return np.full(slice_count, ampkit.imaging.estimate_rotation_center(sinograms, angles, fan))
    centers = ampkit.imaging.estimate_rotation_axis(sinograms, angles, beam)
    slope = (centers[-1] - centers[0]) / max(1, indices[-1] - indices[0])
    return np.asarray(centers[0] + slope * (np.arange(slice_count) - indices[0]))


def _build_geometry(scan: Scan, size: int, distances: Distances, is_cone: bool) -> Geometry:
    from ampkit.io.geometry import Geometry

    slice_count = len(scan.projections)
    pitches = dict(scan.spacing)
    unit = scan.unit
    if distances is not None:
        pitches = pitches or {"X": distances[2]} | ({"Z": distances[2]} if is_cone else {})
        scale = distances[0] / distances[1]
        pitches = {axis: pitch * (scale if axis == "X" or is_cone else 1) for axis, pitch in pitches.items()}
    spacing = pitches | ({"Y": pitches["X"]} if "X" in pitches else {})
    stack_axes = "" if slice_count == 1 else "Z" if scan.has_declared_rows or "Z" in spacing else "Q"
    return Geometry(stack_axes + "YX", (slice_count,) * len(stack_axes) + (size, size), spacing, unit)


@add_job_options(has_preview=True)
def reconstruct_ct(
    settings: Settings,
    source: Annotated[
        str,
        typer.Argument(metavar="SCAN", help="A Data Exchange or NXtomo file, a stack of projections, or a sinogram."),
    ],
    angles: Annotated[
        str | None, typer.Option(metavar="FILE", help="The angle of each view, in radians. By default, the file's own.")
    ] = None,
    degrees: Annotated[bool, typer.Option("--degrees", help="The values in --angles are degrees.")] = False,
    arc: Annotated[
        float | None, typer.Option(metavar="DEGREES", help="Instead of --angles: view k of n is at k/n of this arc.")
    ] = None,
    flat: Annotated[
        str | None,
        typer.Option(metavar="FILE|COUNT", help="Frames with no sample, or their level. With these, SCAN is counts."),
    ] = None,
    dark: Annotated[str | None, typer.Option(metavar="FILE|COUNT", help="Frames with no beam, or their level.")] = None,
    center: Annotated[
        str | None,
        typer.Option(
            metavar="X|FIRST:LAST|FILE",
            help="The detector position of the rotation axis: in all slices, in the first and the last, or in each. "
            "By default it is estimated.",
        ),
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=1, help="The image's side in pixels. By default, the detector's width.")
    ] = None,
    fan_beam: Annotated[
        Distances,
        typer.Option(
            metavar="AXIS DETECTOR SPACING",
            help="The distances from the source to the axis and to the detector, and the detector spacing.",
        ),
    ] = None,
    cone_beam: Annotated[
        Distances,
        typer.Option(metavar="AXIS DETECTOR SPACING", help="Likewise, for a flat panel and a circular orbit."),
    ] = None,
    center_row: Annotated[
        float | None, typer.Option(help="The detector row of a cone beam's central ray. By default, the middle one.")
    ] = None,
) -> SliceJob:
    """Reconstruct attenuation per pixel from parallel-beam, fan-beam or cone-beam projections."""
    import numpy as np

    from ampkit.imaging.sinograms import check_sinogram
    from ampkit.io.ct import read_scan
    from ampkit.streaming import adapters
    from ampkit.streaming.slices import PlaneArgument, SliceJob

    if angles is not None and arc is not None:
        raise ValueError("expected --angles or --arc, got both")
    if cone_beam is not None and (fan_beam is not None or settings.ndim == 2):
        raise ValueError(f"expected --cone-beam or {'--fan-beam' if fan_beam else '--ndim 2'}, got both")
    if center_row is not None and cone_beam is None:
        raise ValueError("--center-row requires --cone-beam")
    scan = read_scan(source, angles, flat, dark, degrees, arc)
    slice_count, view_count, detector_count = scan.projections.shape
    radians = scan.angles
    if radians is None:
        raise ValueError(f"{source} has no angles for its {view_count} views: give --angles FILE or --arc DEGREES")
    distances = cone_beam or fan_beam or scan.fan_beam
    geometry = _build_geometry(scan, size or detector_count, distances, cone_beam is not None)
    geometry, depth_axis = (replace(settings, ndim=3) if cone_beam else settings).arrange(geometry, "")
    beam: Any = None
    if cone_beam is not None:
        row_spacing = (
            cone_beam[2] * scan.spacing.get("Z", 1) / scan.spacing.get("X", 1) if "Z" in scan.spacing else None
        )
        beam = ampkit.operators.ConeBeam(
            *cone_beam, row_spacing, slice_count // 2 if center_row is None else center_row
        )
    elif distances is not None:
        beam = ampkit.operators.FanBeam(*distances)
    fields = {"sinogram": scan.projections, "flat": scan.flat, "dark": scan.dark}
    arguments = {name: PlaneArgument(rows, np.arange(slice_count)) for name, rows in fields.items() if rows is not None}
    centers = None if scan.center is None else np.full(slice_count, scan.center)
    try:
        if scan.flat is None:  # Refuses counts before any work.
            check_sinogram(scan.projections[slice_count // 2], radians)
        if center is not None:
            centers = _read_centers(center, slice_count)
        elif centers is None and slice_count > 1:  # One slice finds its own, with that error in its variance.
            centers = _estimate_centers(scan, radians, beam)
    except ValueError as error:
        hint = next((f" (--{name})" for name in ("flat", "degrees") if name in str(error)), "")
        raise ValueError(f"{source}: {error}{hint}") from None
    if centers is not None:
        arguments["center"] = PlaneArgument(*np.unique(centers, return_inverse=True))
    job_options = {"angles": radians, "size": size, "geometry": beam} | ({"ndim": 3} if depth_axis else {})
    function = ampkit.imaging.reconstruct_ct if depth_axis or slice_count == 1 else adapters.reconstruct_ct_slice
    job = SliceJob(source, function, arguments, geometry, job_options, False, depth_axis, preview=adapters.preview_ct)
    if cone_beam is None:
        return job
    return replace(job, find_band=partial(adapters.find_cone_band, beam, slice_count, detector_count))
