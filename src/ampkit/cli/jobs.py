"""What the five imaging commands share.

Each is written as a function that reads its inputs into a `SliceJob`. `add_job_options` adds the shared options.
"""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isclose
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.reporting import report_recovery

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ampkit.backend.types import Array
    from ampkit.io.geometry import Geometry
    from ampkit.steps import SignalStep
    from ampkit.streaming.slices import SliceJob

_PREVIEW_OUTPUT = Path("ampkit-preview.png")
_VOXEL_SIZE_TOLERANCE = 0.02  # Relative. It allows for a size that was typed with two or three digits.

Ndim = Annotated[
    int | None,
    typer.Option(
        min=2,
        max=3,
        help="3 takes the slices or frames as one volume or series, 2 one by one. By default the file decides.",
    ),
]
VoxelSize = Annotated[
    tuple[float, float, float] | None,
    typer.Option(metavar="Z Y X", help="In the file's unit of length, or else micrometres. By default, the file's."),
]
SlabDepth = Annotated[
    int | None, typer.Option(min=2, help="The most planes of a volume to hold at once. By default, by their size.")
]
Preview = Annotated[
    bool,
    typer.Option("--preview", help="Only reconstruct the middle slice linearly, and estimate the whole job's time."),
]


@dataclass(frozen=True)
class Settings:
    """The shared options that decide how a command reads its input."""

    ndim: int | None
    voxel_size: tuple[float, float, float] | None
    step: SignalStep | None

    def select_depth_axis(self, geometry: Geometry, declared_axes: str = "ZT") -> str | None:
        """Return the axis of a volume or series: the first of `declared_axes`, or with `--ndim 3` the last of any."""
        axes = [axis for axis in geometry.stack_axes if geometry.get_shape(axis) != (1,)]
        declared = [axis for axis in declared_axes if axis in axes]
        if self.ndim is None:
            return declared[0] if declared and _supports_volumes(self.step) else None
        if self.ndim == 2:
            return None
        if not axes:
            raise ValueError(
                f"expected a volume or series of at least 2 planes, got one plane of shape {geometry.shape}"
            )
        return declared[0] if declared else min(reversed(axes), key=lambda axis: {"Z": 0, "T": 1, "C": 3}.get(axis, 2))

    def apply_voxel_size(self, geometry: Geometry, depth_axis: str | None) -> Geometry:
        """Return `geometry` with the given voxel size, or raise `ValueError` if that contradicts the file's."""
        from ampkit.io.geometry import convert_spacing

        if self.voxel_size is None:
            return geometry
        if not all(0 < size < float("inf") for size in self.voxel_size):
            raise ValueError(f"--voxel-size must be positive, got {self.voxel_size}")
        # NIfTI calls its first axis x, which is the rows here.
        sizes = dict(zip("ZXY" if geometry.format == "nifti" else "ZYX", self.voxel_size, strict=True))
        # Dots per inch describe a print, and unit steps with no unit or position are a writer's default.
        header = geometry.header.get("nifti")
        is_located = header is not None and (header["sform_code"] or header["qform_code"])
        is_default = geometry.unit is None and set(geometry.spacing.values()) <= {1} and not is_located
        if geometry.unit == "inch" or is_default:
            geometry = replace(geometry, spacing={}, unit=None, affine=None)
            geometry = geometry if header is None else replace(geometry, format=None, header={})
        elif geometry.unit == "cm":  # TIFF's only metric unit.
            geometry = convert_spacing(geometry, "um")
        check_spacing("--voxel-size", sizes, geometry)
        stack_axes = geometry.stack_axes
        if "Z" not in stack_axes and (axis := depth_axis or stack_axes[-1:]) and axis not in "TC":
            geometry = replace(geometry, axes=geometry.axes.replace(axis, "Z"))
        return replace(geometry, spacing={**sizes, **geometry.spacing}, unit=geometry.unit or "um")

    def arrange(self, geometry: Geometry, declared_axes: str = "ZT") -> tuple[Geometry, str | None]:
        """Return `geometry` with the given voxel size, and its depth axis."""
        depth_axis = self.select_depth_axis(geometry, declared_axes)
        arranged = self.apply_voxel_size(geometry, depth_axis)
        return arranged, depth_axis and arranged.axes[geometry.axes.index(depth_axis)]


def check_spacing(name: str, sizes: dict[str, float], geometry: Geometry) -> None:
    """Raise `ValueError` if the voxel `sizes` of `name`, in the unit of `geometry`, differ from its own."""
    for axis in "ZYX":
        size = sizes.get(axis)
        expected = geometry.spacing.get(axis)
        if size and expected and not isclose(size, expected, rel_tol=_VOXEL_SIZE_TOLERANCE):
            raise ValueError(
                f"{name} contradicts the file's voxel size along {axis}: "
                f"expected {expected:.4g} {geometry.unit or 'units'}, got {size:.4g}"
            )


def _supports_volumes(step: SignalStep | None) -> bool:
    volume_steps = (ampkit.priors.ImagePrior, ampkit.denoisers.TotalVariation, ampkit.denoisers.WaveletShrinkage)
    return step is None or isinstance(step, volume_steps)


def add_job_options(has_preview: bool) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Turn a function of `Settings` and its own options, which returns a `SliceJob`, into a command that runs it."""

    def build_command(build_job: Callable[..., Any]) -> Callable[..., None]:
        def run_command(
            *,
            output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")] = None,
            prior: options.PriorName = None,
            noise_var: options.NoiseVar = None,
            ndim: Ndim = None,
            voxel_size: VoxelSize = None,
            preview: Preview = False,
            max_iterations: options.MaxIterations = None,
            picture: options.Picture = None,
            device: options.Device = None,
            scheduler: options.Scheduler = None,
            workers: options.Workers = None,
            slab_depth: SlabDepth = None,
            seed: options.Seed = 0,
            as_json: options.Json = False,
            **arguments: object,
        ) -> None:
            from ampkit.backend.tasks import open_client
            from ampkit.io.atomic import lock_output
            from ampkit.streaming.costs import estimate_seconds
            from ampkit.streaming.outputs import RESULT_SUFFIXES
            from ampkit.streaming.slices import run_preview, run_slice_job

            if output is None and not preview:
                raise ValueError("missing option --output: give the file to write, as in -o result.npz")
            output = output or _PREVIEW_OUTPUT
            sources = [prior, *(value for value in arguments.values() if isinstance(value, str))]
            inputs = options.check_outputs(sources, output, RESULT_SUFFIXES, picture)
            with lock_output(output), open_client(None if preview else scheduler, workers) as client:
                step = options.load_signal_step(prior)
                job = build_job(Settings(ndim, voxel_size, step), **arguments)
                if preview:
                    summary = run_preview(job, output, inputs)
                    summary["estimated_seconds"] = estimate_seconds(job, slab_depth, workers)
                else:
                    summary = run_slice_job(
                        job,
                        output,
                        inputs,
                        client,
                        slab_depth,
                        has_picture=picture is not None,
                        show_passes=scheduler is None and sys.stderr.isatty(),
                        prior=step,
                        noise_var=noise_var,
                        max_iterations=max_iterations,
                        device=device,
                        seed=seed,
                    )
            if picture is not None:
                ampkit.plots.save(_draw_result(job, **summary["preview"]), picture)
            summary["center"] = summary["learned"].pop("center", None)
            report_recovery(summary | {"output": output, "picture": picture}, as_json)

        *shared_parameters, _ = inspect.signature(run_command).parameters.values()
        # The return annotation is unavailable at run time, and Typer does not need it.
        _, *own_parameters = inspect.signature(build_job, annotation_format=Format.FORWARDREF).parameters.values()
        parameters = [*own_parameters, *(item for item in shared_parameters if has_preview or item.name != "preview")]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run_command.__doc__ = build_job.__doc__
        return run_command

    return build_command


def get_voxel_size(geometry: Geometry, depth_axis: str | None) -> tuple[float, ...] | None:
    """Return the (z, y, x) steps of a volume, if they are known."""
    return geometry.get_spacing("ZYX") if depth_axis == "Z" else None


def _draw_result(job: SliceJob, mean: list[Array], variance: list[Array], arguments: dict[str, Array]) -> Figure:
    from ampkit.plots.estimates import compute_zero_filled

    if len(mean) > 1:
        voxel_size = get_voxel_size(job.geometry, job.depth_axis)
        return ampkit.plots.draw_sections({"result": mean}, variance, voxel_size)
    panels = dict(list(arguments.items())[:1])
    if "kspace" in arguments:
        zero_filled = compute_zero_filled(arguments["kspace"], arguments.get("coordinates"), mean[0].shape)
        panels = {"zero-filled input": zero_filled}
    elif "flat" in arguments:
        panels = {"sinogram": ampkit.imaging.compute_line_integrals(*map(arguments.get, ("sinogram", "flat", "dark")))}
    return ampkit.plots.draw_reconstruction(panels | {"result": mean[0]}, variance[0])
