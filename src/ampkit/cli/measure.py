"""The `measure` command."""

from typing import Annotated

import typer

from ampkit.cli import options
from ampkit.cli.reporting import print_report


def measure_signals(
    source: Annotated[
        str, typer.Argument(metavar="SIGNALS", help="Signals: an array, an image or a directory of images.")
    ],
    output: options.Output,
    rate: Annotated[float, typer.Option(help="Measurements per entry, M/N.")] = 0.25,
    operator: Annotated[
        str | None,
        typer.Option(
            help="gaussian, rademacher, sparse; or matrix-free: fourier, dct, hadamard, mask. "
            "By default gaussian up to 4,096 entries, then dct."
        ),
    ] = None,
    matrix: Annotated[str | None, typer.Option(metavar="FILE", help="Measure with this matrix instead.")] = None,
    noise_var: Annotated[float, typer.Option(help="The variance of Gaussian noise to add.")] = 0.0,
    channel: options.Channel = None,
    shape: options.SignalShape = None,
    order: options.Order = None,
    signals: options.Signals = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Simulate measurements. The output contains them and their operator, for 'ampkit recover'."""
    from ampkit.io.writing import ARRAY_SUFFIXES
    from ampkit.simulation import measure_file

    options.check_outputs([source, matrix], output, ARRAY_SUFFIXES)
    if matrix is not None and operator is not None:
        raise ValueError("expected --matrix or --operator, got both")
    summary = measure_file(
        source,
        output,
        matrix=matrix,
        operator_kind=operator and operator.lower(),
        rate=rate,
        noise_var=noise_var,
        channel=channel,
        shape=options.parse_shape(shape),
        order=order,
        signals=signals,
        decimal=decimal,
        header=header,
        seed=seed,
    )
    print_report(summary | {"output": output}, as_json)
