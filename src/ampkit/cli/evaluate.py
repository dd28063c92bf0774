"""The `evaluate` command."""

from math import prod
from typing import Annotated

import typer

import ampkit
from ampkit.cli import options
from ampkit.cli.reporting import print_report

_BLOCK_ENTRY_COUNT = 1 << 20  # Entries compared at a time; it bounds the memory.


def evaluate_result(
    result: Annotated[str, typer.Argument(help="A .npz, .mat or .h5 result from ampkit.")],
    truth: Annotated[str, typer.Argument(help="The true signals, in the same order.")],
    peak: Annotated[
        float | None, typer.Option(help="The peak value for PSNR. By default 1, or an integer image's full scale.")
    ] = None,
    picture: options.Picture = None,
    order: options.Order = None,
    signals: options.Signals = None,
    decimal: options.Decimal = None,
    header: options.Header = None,
    as_json: options.Json = False,
) -> None:
    """Compare a result with the truth."""
    import numpy as np

    from ampkit import metrics
    from ampkit.backend import checks
    from ampkit.io import read_array, records
    from ampkit.io.images import convert_to_counts
    from ampkit.io.orientation import read_signals
    from ampkit.io.reading import is_image_source, read_image_stack, split_source
    from ampkit.streaming.inputs import reshape_signals
    from ampkit.streaming.outputs import PREVIEW_COUNT

    options.check_outputs([result, truth], picture=picture)
    if records.get_file_kind(result) != "result":
        raise ValueError(f"{result}: not a result from 'ampkit recover'")
    layout = records.read_layout(result)
    geometry = records.read_geometry(result)
    full_scale = (geometry and geometry.full_scale) or 1
    peak = checks.check_number("--peak", full_scale if peak is None else peak, 0, ends="(]")
    shape = layout["shape"]
    size = prod(layout["shape"])
    arrays = [read_array(result, default=name, lazy=True) for name in ("mean", "variance")]
    arrays = [array[:].reshape(1, size) if prod(array.shape) == size else array for array in arrays]
    count = arrays[0].shape[0]
    true_rows = read_signals(truth, signals, decimal, size, header=header).rows
    if is_image_source(split_source(truth)[0]):
        true_rows = read_array(truth)[None] if count == 1 else true_rows
        if full_scale > 1 and read_image_stack(truth, convert_to_counts).geometry.full_scale:
            true_rows = np.asarray(true_rows) * full_scale  # The result is in its input's counts.
    if (true_rows.shape[0], prod(true_rows.shape[1:])) != (count, size):
        raise ValueError(f"{truth}: expected {count} signals of shape {shape}, as in {result}, got {true_rows.shape}")
    arrays.append(reshape_signals(true_rows, shape, order, truth))

    scores = []
    block_size = max(1, _BLOCK_ENTRY_COUNT // size)
    for first in range(0, count, block_size):
        mean, variance, true = (
            checks.check_array(name, array[first : first + block_size]).reshape(-1, size)
            for name, array in zip((result, result, truth), arrays, strict=True)
        )
        errors = metrics.compute_mse(mean, true), metrics.compute_mse(0 * true, true)
        scores.append([*errors, metrics.compute_correlation(mean, true), variance.mean(1)])
    mse, power, correlation, reported_variance = np.hstack(scores)
    if picture is not None:
        mean, variance, true = (array[:PREVIEW_COUNT].reshape(-1, *shape) for array in arrays)
        figure = ampkit.plots.recoveries({"estimate": (mean, variance)}, true, layout.get("channel_axis"))
        ampkit.plots.save(figure, picture)
    report = {
        "signals": count,
        "mse": float(mse.mean()),
        "error_db": float(metrics.to_decibels(mse.sum() / max(power.sum(), np.finfo(float).tiny))),
        "psnr_db": float(-metrics.to_decibels(mse / peak**2).mean()),
        "correlation": float(correlation.mean()),
        "variance_over_mse": float(reported_variance.mean() / mse.mean()) if mse.any() else None,
        "picture": picture,
    }
    print_report(report, as_json)
