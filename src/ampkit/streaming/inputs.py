"""Interpreting a file job's arguments: the channel's text form, the matrix file and the order of pixels."""

from math import prod
from os import PathLike
from typing import Any

import numpy as np

from ampkit import channels
from ampkit.backend import checks
from ampkit.backend.catalog import CHANNEL_SYNTAX
from ampkit.backend.types import Array, PathName, Shape
from ampkit.io import records
from ampkit.io.reading import split_source
from ampkit.operators import Matrix, Operator, as_operator

_CHANNEL_NAMES = ("sign", "magnitude", "poisson", "outliers", "quantizer", "clipping")


def parse_channel(text: str) -> channels.Channel:
    """Return the channel that `text` describes, such as "poisson:100", or raise `ValueError`."""
    name, _, arguments = text.lower().partition(":")
    try:
        checks.check_choice("the name", name, _CHANNEL_NAMES)
        numbers = [int(part) if part.strip().isdecimal() else float(part) for part in arguments.split(",") if part]
        channel: channels.Channel = getattr(channels, name.capitalize())(*numbers)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--channel must be {CHANNEL_SYNTAX}, got {text!r} ({error})") from None
    return channel


def load_operator(A: Any, decimal: str | None, header: bool | None) -> Operator:
    """Return `A` as an operator. A path is read with `io.read_operator`, and an error then names the file."""
    if not isinstance(A, str | PathLike):
        return as_operator(A)
    loaded = records.read_operator(A, decimal, header=header)
    try:
        operator = as_operator(loaded)
        if isinstance(operator, Matrix):
            operator.check_entries()
    except ValueError as error:
        raise ValueError(f"{A}: the matrix {str(error).removeprefix('A ')}") from None
    return operator


def check_order(order: str | None, shape: Shape, source: object) -> None:
    """Raise `ValueError` if `order` is invalid, or is None where `source` may be flattened in MATLAB's order.

    Args:
        order: "C", "F" or None.
        shape: The shape of one signal.
        source: The origin of a matrix whose rows each have one value per entry of the signal.
    """
    checks.check_choice("order", order, ("C", "F", None))
    if order is not None or prod(shape) == max(shape) or not isinstance(source, str | PathLike):
        return
    path = split_source(source)[0]
    if path.suffix.lower() == ".mat" and records.get_file_kind(path) is None:
        raise ValueError(
            f"{source}: the pixel order of a .mat matrix is ambiguous for signals of shape {shape}: "
            "give --order F for column-major (MATLAB's x(:)), or --order C for row-major (NumPy's ravel)"
        )


class ReshapedRows:
    """A lazy view of flat rows as signals of a given shape.

    Args:
        rows: An array-like of shape `(count, N)`.
        shape: The shape of one signal, with N entries.
        order: "F" if each row is in column-major order; "C" or None for row-major.
    """

    def __init__(self, rows: Any, shape: Shape, order: str | None) -> None:
        self.rows = rows
        self.shape = (rows.shape[0], *shape)
        self.dtype = rows.dtype
        self._indices = np.arange(prod(shape)).reshape(shape, order="F" if order == "F" else "C")

    def __getitem__(self, selection: Array | slice) -> Array:
        return np.take(self.rows[selection], self._indices, axis=1)


def reshape_signals(rows: Any, shape: Shape | None, order: str | None, source: PathName) -> Any:
    """Return the signals `rows`, which were read from `source`, with `shape` if they are flat and it is given.

    Raises:
        ValueError: If the signals' size differs from that of `shape`, or `check_order` fails.
    """
    if shape is not None and prod(rows.shape[1:]) != prod(shape):
        raise ValueError(f"{source}: expected signals of shape {shape}, got {tuple(rows.shape[1:])}")
    if shape is None or len(rows.shape) > 2:
        return rows
    check_order(order, shape, source)
    return ReshapedRows(rows, shape, order)
