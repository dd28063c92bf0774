"""The `recover` command."""

from typing import Annotated

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.reporting import report_recovery


def recover_signals(
    source: Annotated[
        str, typer.Argument(metavar="Y", help="The measurements. Name one array of several as FILE:NAME.")
    ],
    output: options.Output,
    matrix: Annotated[
        str | None, typer.Option(metavar="FILE", help="The (M, N) matrix. A file from 'ampkit measure' has its own.")
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(min=16, help="With no matrix: repair a recording, in overlapping windows of this many samples."),
    ] = None,
    mask: Annotated[
        str | None, typer.Option(metavar="FILE", help="For a recording: non-zero at each missing sample, as NaN is.")
    ] = None,
    prior: options.PriorName = None,
    noise_var: options.NoiseVar = None,
    channel: options.Channel = None,
    shape: options.SignalShape = None,
    order: options.Order = None,
    channel_axis: Annotated[int | None, typer.Option(help="The colour axis of the shape.")] = None,
    basis: Annotated[
        str | None, typer.Option(help="The basis in which the signal is sparse: wavelet, dct or a wavelet's name.")
    ] = None,
    nonnegative: Annotated[bool, typer.Option("--nonnegative", help="Allow no negative values.")] = False,
    real: Annotated[bool, typer.Option("--real", help="The signal is real although the matrix is complex.")] = False,
    solver: Annotated[str, typer.Option(help="auto, amp or vamp.")] = "auto",
    max_iterations: options.MaxIterations = None,
    picture: options.Picture = None,
    signals: options.Signals = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    workers: options.Workers = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Recover signals from measurements and their matrix.

    A .npz, .mat or .h5 output has the mean, variance and status; .csv the mean and standard deviation; an image the
    mean. After an interruption, the same command resumes.

    With no matrix, it repairs the gaps and the clipped samples of a recording, such as a .wav file.
    """
    from ampkit.backend.tasks import open_client
    from ampkit.io.reading import get_suffix, split_source
    from ampkit.io.records import get_file_kind
    from ampkit.streaming.outputs import RESULT_SUFFIXES

    has_operator = matrix is not None or get_file_kind(split_source(source)[0]) == "measurements"
    is_clipped = (channel or "").lower().startswith("clipping")
    if window or mask or (not has_operator and (is_clipped or get_suffix(source) == ".wav")):
        from ampkit.streaming.recordings import RECORDING_SUFFIXES, repair_file

        unused: dict[str, object] = {
            "matrix": has_operator,
            "prior": prior,
            "shape": shape,
            "basis": basis,
            "nonnegative": nonnegative,
        }
        unused |= {"max-iterations": max_iterations, "device": device, "scheduler": scheduler, "workers": workers}
        if names := [name for name, value in unused.items() if value]:
            raise ValueError(f"a recording is repaired in windows, which excludes --{names[0]}")
        inputs = options.check_outputs([source, mask], output, RECORDING_SUFFIXES, picture)
        table_options = {"decimal": decimal, "header": header}
        settings = {"noise_var": noise_var, "seed": seed} | ({"window": window} if window else {})
        summary = repair_file(source, output, inputs, mask, channel, signals, table_options, **settings)
    else:
        options.check_outputs([source, matrix, prior], output, RESULT_SUFFIXES, picture)
        with open_client(scheduler, workers) as client:
            summary = ampkit.recover_file(
                source,
                matrix,
                output,
                options.load_signal_step(prior),
                signals=signals,
                decimal=decimal,
                header=header,
                order=order,
                client=client,
                noise_var=noise_var,
                channel=channel,
                shape=options.parse_shape(shape),
                channel_axis=channel_axis,
                basis=basis,
                nonnegative=nonnegative,
                complex_signal=False if real else None,
                solver=solver.lower(),
                max_iterations=max_iterations,
                device=device,
                seed=seed,
            )
    if picture is not None:
        estimates = {"estimate": (summary["preview"]["mean"], summary["preview"]["variance"])}
        ampkit.plots.save(ampkit.plots.recoveries(estimates, channel_axis=summary["channel_axis"]), picture)
    report_recovery(summary | {"output": output, "picture": picture}, as_json)
