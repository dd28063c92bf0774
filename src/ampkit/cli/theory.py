"""The `plan` and `phase-diagram` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.reporting import print_report

if TYPE_CHECKING:
    from ampkit.backend.types import Array

_MAX_EXAMPLE_COUNT = 100_000  # The examples are loaded into memory, and more would not change a simulation.
_MAX_GRID_LENGTH = 1000

NoiseVar = Annotated[float, typer.Option(help="The noise variance, for matrix entries of variance 1/N.")]
ExampleFile = Annotated[str | None, typer.Option(metavar="FILE", help="Example signals to simulate with.")]


def _read_examples(source: str | None, signals: str | None, decimal: str | None, header: bool | None) -> Array | None:
    from ampkit.io.orientation import read_signals

    return None if source is None else read_signals(source, signals, decimal, header=header).rows[:_MAX_EXAMPLE_COUNT]


def _parse_grid(name: str, text: str) -> Array:
    import numpy as np

    try:
        if ":" not in text:
            return np.array(text.split(","), float)
        first, last, count = text.split(":")
        if int(count) <= _MAX_GRID_LENGTH:
            return np.linspace(float(first), float(last), int(count))
    except ValueError:
        pass
    raise ValueError(
        f"{name} must be numbers joined by commas, or FIRST:LAST:COUNT with COUNT <= {_MAX_GRID_LENGTH}, got {text!r}"
    )


def plan_measurements(
    target_db: Annotated[
        float, typer.Option(help="The mean error to reach, in dB of the signal's mean square.")
    ] = -20.0,
    prior: options.PriorName = None,
    examples: ExampleFile = None,
    density: Annotated[float | None, typer.Option(help="Plan for Gauss-Bernoulli signals of this density.")] = None,
    size: Annotated[int | None, typer.Option(help="The signal's length N, with --density.")] = None,
    noise_var: NoiseVar = 0.0,
    max_rate: Annotated[float, typer.Option(help="The largest M/N to consider.")] = 1.0,
    picture: options.Picture = None,
    signals: options.Signals = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Compute how many measurements a target error requires. Given only examples, it first learns a prior from them."""
    options.check_outputs([prior, examples], picture=picture)
    if (prior is not None and density is not None) or (prior, density, examples) == (None, None, None):
        raise ValueError("expected one of --prior, --density with --size, or --examples")
    model = options.load_signal_step(prior) if density is None else ampkit.priors.GaussBernoulli(density)
    data = _read_examples(examples, signals, decimal, header)
    source, data = (data, None) if model is None else (model, data)
    result = ampkit.plan(source, target_db, noise_var, size=size, examples=data, max_rate=max_rate, seed=seed)
    if picture is not None:
        ampkit.plots.save(ampkit.plots.plan(result), picture)
    curve = [
        {"measurements": int(m), "error_db": float(db)}
        for m, db in zip(result.curve_measurements, result.curve_db, strict=True)
    ]
    report = {"curve": curve, "method": result.method, "measurements": result.measurements, "rate": result.rate}
    print_report(report | {"picture": picture}, as_json)


def measure_phase_diagram(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The picture (.png, .pdf, .svg) or the numbers (.npz, .mat, .h5).")
    ],
    rates: Annotated[str, typer.Option(help="Values of M/N: FIRST:LAST:COUNT, or joined by commas.")] = "0.05:0.95:12",
    densities: Annotated[str, typer.Option(help="Values of K/N, likewise.")] = "0.05:0.8:12",
    size: Annotated[int, typer.Option(help="The signals' length N.")] = 300,
    trials: Annotated[int, typer.Option(help="Signals per cell.")] = 10,
    prior: options.PriorName = None,
    examples: ExampleFile = None,
    ensemble: Annotated[str, typer.Option(help="The matrices: gaussian, rademacher or sparse.")] = "gaussian",
    noise_var: NoiseVar = 0.0,
    picture: options.Picture = None,
    signals: options.Signals = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    scheduler: options.Scheduler = None,
    workers: options.Workers = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Measure where recovery succeeds over (M/N, K/N). After an interruption, the same command resumes."""
    from ampkit.backend.tasks import open_client
    from ampkit.io.atomic import lock_output
    from ampkit.io.writing import ARRAY_SUFFIXES, write_arrays

    options.check_outputs([prior, examples], output, (*ARRAY_SUFFIXES, ".png", ".pdf", ".svg"), picture)
    data = _read_examples(examples, signals, decimal, header)
    checkpoint = output.with_name(output.name + ".checkpoint")
    grid = _parse_grid("--rates", rates), _parse_grid("--densities", densities) if data is None else None
    sweep_options: dict[str, Any] = {
        "size": size,
        "trials": trials,
        "matrix": ensemble.lower(),
        "noise_var": noise_var,
        "seed": seed,
    }
    step = options.load_signal_step(prior)
    with lock_output(output), open_client(scheduler, workers) as client:
        diagram = ampkit.theory.phase_diagram(
            *grid, prior=step, signals=data, checkpoint=checkpoint, client=client, **sweep_options
        )
        is_array_output = output.suffix.lower() in ARRAY_SUFFIXES
        if is_array_output:
            write_arrays(output, vars(diagram))
        for path in filter(None, (picture, None if is_array_output else output)):
            ampkit.plots.save(ampkit.plots.phase_diagram(diagram), path)
        checkpoint.unlink(missing_ok=True)
    print_report(
        {"recoveries": diagram.mse.size, "exact": int(diagram.success.sum()), "output": output, "picture": picture},
        as_json,
    )
