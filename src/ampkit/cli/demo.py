"""The `demo` command."""

from pathlib import Path
from typing import Annotated

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.reporting import print_report


def run_demo(
    kind: Annotated[str, typer.Argument(metavar="[digits|photo|mri|ct|volume]", help="Which demo.")] = "digits",
    image: Annotated[str | None, typer.Argument(metavar="[IMAGE]", help="For photo: your own picture.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="Measurements per pixel: by default 0.1, 0.17, 0.25 or 0.15, respectively.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The picture to write.")] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Measure and recover digits, a photograph, an MRI slice, a CT phantom or a z-stack.

    It prints a table and writes a picture.
    """
    from ampkit import demos
    from ampkit.backend import checks

    checks.check_choice("the demo", kind, ("digits", "photo", "mri", "ct", "volume"))
    if kind != "photo" and image is not None:
        raise ValueError(f"only 'ampkit demo photo' takes an image, got {image} for {kind}")
    if kind == "volume" and rate is not None:
        raise ValueError(f"'ampkit demo volume' measures every voxel, so it takes no --rate, got {rate}")
    output = output or Path(f"ampkit-{kind}.png")
    options.check_outputs([image], picture=output)
    arguments = {"path": image, "rate": None if rate is None else checks.check_number("--rate", rate, 0, 1, "(]")}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    report, figure = getattr(demos, f"run_{kind}_demo")(seed=seed, **arguments)
    ampkit.plots.save(figure, output)
    print_report(report | {"picture": output}, as_json)
