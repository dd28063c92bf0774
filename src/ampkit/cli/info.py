"""The `info` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ampkit
from ampkit.backend.catalog import EXTRAS, SHIPPED_PRIORS
from ampkit.cli import options
from ampkit.cli.reporting import print_report


def print_info(
    source: Annotated[
        str | None, typer.Argument(metavar="[NAME_OR_FILE]", help="A prior, or a file of arrays.")
    ] = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    as_json: options.Json = False,
) -> None:
    """Describe a prior or a file. With no argument: the version, the shipped priors and the installed extras."""
    from importlib.util import find_spec

    report: dict[str, Any]
    if source is None:
        extras = [extra for extra, module in EXTRAS.items() if find_spec(module)]
        report = {
            "version": ampkit.__version__,
            "shipped_priors": SHIPPED_PRIORS,
            "denoisers": list(options.DENOISER_CLASS_NAMES),
            "extras": extras,
        }
    elif source in SHIPPED_PRIORS or Path(source).suffix.lower() == ".safetensors":
        prior = ampkit.load_prior(source)
        notes = {
            name: value
            for name, value in getattr(prior, "facts", {}).items()
            if name in ("shape", "card", "comparison")
        }
        card = notes.pop("card", {})
        report = {"family": type(prior).__name__, "settings": prior.settings, **notes, **card}
    else:
        report = _describe_arrays(source, decimal, header)
    print_report(report, as_json)


def _describe_arrays(source: str, decimal: str | None, header: bool | None) -> dict[str, object]:
    import numpy as np

    from ampkit.io.reading import list_arrays, split_source
    from ampkit.io.records import get_file_kind

    rows = []
    unreadable = []
    for name, array in list_arrays(source, decimal, header).items():
        if isinstance(array, Exception):
            unreadable.append({"unreadable": name, "reason": str(array).removeprefix(f"{split_source(source)[0]}: ")})
            continue
        row = {"name": name, "shape": array.shape, "type": str(array.dtype), "least": "", "mean": "", "most": ""}
        if isinstance(array, np.ndarray) and array.size and array.dtype.kind in "biufc":
            values = np.abs(array) if np.iscomplexobj(array) else array
            with np.errstate(all="ignore"):  # Infinite values give a mean of NaN.
                mean = float(values.mean(dtype=float))
            row |= {"least": float(values.min()), "mean": mean, "most": float(values.max())}
        rows.append(row)
    return {"kind": get_file_kind(source), "arrays": rows, "unreadable": unreadable}
