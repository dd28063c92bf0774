"""Simulated measurements of the signals in a file."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import draw_gaussian_noise
from ampkit.backend.threads import split_range
from ampkit.backend.types import Array, PathName, Shape
from ampkit.io import records
from ampkit.io.chunked import ChunkedArray
from ampkit.io.orientation import read_signals
from ampkit.io.writing import write_arrays
from ampkit.operators import Matrix, Operator
from ampkit.operators.ensembles import ENSEMBLES, random_matrix
from ampkit.operators.transforms import SubsampledTransform
from ampkit.streaming.inputs import ReshapedRows, check_order, load_operator, parse_channel, reshape_signals

_MAX_DENSE_SIGNAL_SIZE = 4096  # Longer signals default to a matrix-free operator, which keeps the file small.
_BLOCK_ENTRY_COUNT = 1 << 20  # Entries measured at a time; it bounds the memory.


def measure_file(
    source: PathName,
    output: PathName,
    *,
    matrix: PathName | None,
    operator_kind: str | None,
    rate: float,
    noise_var: float,
    channel: str | None,
    shape: Shape | None,
    order: str | None,
    signals: str | None,
    decimal: str | None,
    header: bool | None,
    seed: int,
) -> dict[str, Any]:
    """Measure the signals in `source`, and write the measurements with their operator, noise and channel.

    The keywords are the options of `ampkit measure`; `operator_kind` is `--operator`.

    Returns:
        The number of "signals", their "shape", the number of "measurements" of each, and the kind of "operator".

    Raises:
        ValueError: If an option is invalid, or the signals' size differs from the matrix's column count.
    """
    noise_std = checks.check_number("--noise-var", noise_var, 0) ** 0.5
    observation = None if channel is None else parse_channel(channel)
    given = None if matrix is None else load_operator(matrix, decimal, header)
    expected_size = given.shape[1] if given else prod(shape) if shape else None
    batch = read_signals(source, signals, decimal, expected_size, header=header)
    rows = reshape_signals(batch.rows, shape, order, source)
    shape, is_complex = shape or tuple(rows.shape[1:]), rows.dtype.kind == "c"
    count, size = rows.shape[0], prod(shape)
    operator = given or _draw_operator(operator_kind, shape, batch.channel_axis, is_complex, rate, seed)
    if operator.shape[1] != size:
        raise ValueError(f"{source}: expected signals of {operator.shape[1]} entries, as in {matrix}, got {size}")
    check_order(order, shape, matrix)
    if order == "F" and given:  # The stored matrix is always in row-major order.
        operator = Matrix(ReshapedRows(given.to_array(), shape, order)[:].reshape(given.shape))

    def iterate_measurements() -> Iterator[Array]:
        rng = np.random.default_rng([seed, 1])
        for block in split_range(count, -(-count * size // _BLOCK_ENTRY_COUNT)):
            x = checks.check_array(f"{source}: the signals", rows[block])
            z = operator.forward(x.reshape(-1, size).astype(complex if is_complex else float)).reshape(len(x), -1)
            if noise_std:
                z = z + noise_std * draw_gaussian_noise(rng, z.shape, z.dtype)
            yield z if observation is None else observation.sample(z, rng)

    first_block = next(iterate_measurements())
    y = (
        first_block[0]
        if batch.single
        else ChunkedArray((count, operator.shape[0]), first_block.dtype, iterate_measurements)
    )
    arrays: dict[str, object] = {"y": y}
    if isinstance(operator, SubsampledTransform):
        arrays |= records.describe_transform(operator)
    else:
        arrays["A"] = operator.to_array()
    layout = {"shape": shape, "noise_var": noise_var, "channel_axis": batch.channel_axis, "channel": channel}
    arrays |= {name: value for name, value in layout.items() if value is not None}
    write_arrays(output, arrays | records.make_version_entry("measurements"))
    kind = arrays.get("operator", "matrix")
    return {"signals": count, "shape": shape, "measurements": operator.shape[0], "operator": kind}


def _draw_operator(
    kind: str | None, shape: Shape, channel_axis: int | None, is_complex: bool, rate: float, seed: int
) -> Operator:
    size = prod(shape)
    kind = kind or ("gaussian" if size <= _MAX_DENSE_SIGNAL_SIZE else "dct")
    checks.check_choice("--operator", kind, ENSEMBLES + records.TRANSFORMS)
    if kind in ENSEMBLES:
        row_count = max(1, round(checks.check_number("--rate", rate, 0, 10, "(]") * size))
        return Matrix(random_matrix(row_count, size, kind, seed))
    options = {"complex_signal": is_complex} if kind == "fourier" else {}
    operator: Operator = records.get_transform_class(kind).random(
        shape, rate, seed, channel_axis=channel_axis, **options
    )
    return operator
