"""Options that several commands share, and their validation."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ampkit
from ampkit.backend.catalog import CHANNEL_SYNTAX

if TYPE_CHECKING:
    from ampkit.steps import SignalStep

PICTURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")
DENOISER_CLASS_NAMES = {
    "non-local-means": "NonLocalMeans",
    "total-variation": "TotalVariation",
    "wavelet-shrinkage": "WaveletShrinkage",
    "soft-threshold": "SoftThreshold",
}


def _check_decimal(decimal: str | None) -> str | None:
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', got {decimal!r}")
    return decimal


def _parse_order(order: str | None) -> str | None:
    if order not in (None, "C", "F", "c", "f"):
        raise ValueError(f"--order must be C or F, got {order!r}")
    return order and order.upper()


Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print machine-readable output.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of all random numbers.")]
Signals = Annotated[
    str | None, typer.Option(metavar="rows|columns", help="Whether signals lie along the first axis or the last.")
]
Decimal = Annotated[
    str | None,
    typer.Option(metavar=".|,", callback=_check_decimal, help="The decimal separator, where a text file is ambiguous."),
]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether a table's first row of numbers is a header.")
]
Order = Annotated[
    str | None,
    typer.Option(
        metavar="C|F", callback=_parse_order, help="How images are flattened: C by rows, F by columns (MATLAB's x(:))."
    ),
]
SignalShape = Annotated[str | None, typer.Option(metavar="HxW", help="The signal's shape, such as 64x64.")]
Channel = Annotated[str | None, typer.Option(help=CHANNEL_SYNTAX)]
NoiseVar = Annotated[float | None, typer.Option(help="The noise variance. By default it is learned.")]
MaxIterations = Annotated[int | None, typer.Option(help="The iteration limit.")]
Picture = Annotated[Path | None, typer.Option(help="Also draw a picture: .png, .pdf, .svg or .jpg.")]
Device = Annotated[str | None, typer.Option(help="Where to compute: cpu, cuda or cuda:N.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Workers = Annotated[int | None, typer.Option(min=1, max=1024, help="Run in this many local processes.")]
PriorName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME_OR_FILE",
        help=f"A prior's file, a shipped prior (see 'ampkit info'), or one of {', '.join(DENOISER_CLASS_NAMES)}.",
    ),
]


def load_signal_step(name: str | None) -> SignalStep | None:
    """Return the prior or denoiser that `--prior` names."""
    if name in DENOISER_CLASS_NAMES:
        denoiser: SignalStep = getattr(ampkit.denoisers, DENOISER_CLASS_NAMES[name])()
        return denoiser
    return None if name is None else ampkit.load_prior(name)


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    """Return the lengths in the value of `--shape`, or raise `ValueError`."""
    if text is None:
        return None
    if not re.fullmatch(r"\s*\d+(\s*[xX×,]\s*\d+)*\s*", text):
        raise ValueError(f"--shape must be lengths joined by x, such as 64x64, got {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def check_outputs(
    sources: Iterable[str | None],
    output: Path | None = None,
    suffixes: tuple[str, ...] = (),
    picture: Path | None = None,
) -> list[Path]:
    """Check that `output` and `picture` are writable and replace no source or each other; return the sources' paths."""
    from ampkit.io.reading import split_source
    from ampkit.io.writing import check_output

    inputs = [split_source(source)[0] for source in sources if source is not None]
    if output is not None:
        check_output(output, suffixes, inputs)
    if picture is not None:
        check_output(picture, PICTURE_SUFFIXES, inputs)
        if output is not None and picture.resolve() == output.resolve():
            raise ValueError(f"cannot write both the output and the picture to {picture}")
    return inputs
