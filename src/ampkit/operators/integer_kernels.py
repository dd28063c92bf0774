"""Products of an int8 matrix and int16 signals. AVX2 multiplies 16 such pairs in the time of 8 floats."""
# mypy: allow-untyped-calls

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ampkit.backend.arrays import cast_like, compute_row_rms
from ampkit.backend.jit import kernel
from ampkit.backend.threads import split_kernel
from ampkit.backend.types import Array

MAX_LENGTH = 1 << 17  # Of a row. To keep longer sums from overflowing, the signals would lose too many bits.
_LANE_COUNT = 16
_TRANSPOSE_BLOCK_SIZE = 64  # One cache line.
_TILE_ROW_COUNT, _TILE_SIGNAL_COUNT = 3, 3  # A larger tile would not fit AVX2's 16 registers.
_BLOCK_BYTE_COUNT = 1 << 17  # Of the signals that are read again for each tile of rows. It fits the second-level cache.


@cache
def outpaces_blas() -> bool:
    """Return whether Numba's target has AVX2, but no wider float units, with which BLAS is as fast."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return "+avx2" in features and "+avx512f" not in features


@intrinsic
def _multiply_tile(_: Any, codes: Any, rows: Any, signals: Any, first_signal: Any, length: Any) -> Any:
    """Return the dot products of the first `length` entries of some `rows` of `codes` with successive `signals`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integer, index = ir.IntType(32), ir.IntType(64)
        shorts, ints = ir.VectorType(ir.IntType(16), _LANE_COUNT), ir.VectorType(integer, _LANE_COUNT // 2)
        matrix, batch = (context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2))

        def load(array: Any, row: Any, column: Any) -> Any:
            offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
            vector = ir.VectorType(array.data.type.pointee, _LANE_COUNT)
            return builder.sext(builder.load(builder.gep(array.data, [offset]), align=1, typ=vector), shorts)

        multiply_type = ir.FunctionType(ints, [shorts, shorts])
        multiply = cgutils.get_or_insert_function(builder.module, multiply_type, "llvm.x86.avx2.pmadd.wd")
        sums = [cgutils.alloca_once_value(builder, ints(None)) for _ in range(_TILE_ROW_COUNT * _TILE_SIGNAL_COUNT)]
        with cgutils.for_range_slice(builder, index(0), values[4], index(_LANE_COUNT)) as (column, _):
            entries = [load(matrix, row, column) for row in cgutils.unpack_tuple(builder, values[1])]
            for signal in range(_TILE_SIGNAL_COUNT):
                factors = load(batch, builder.add(values[3], index(signal)), column)
                for row, total in enumerate(sums[signal::_TILE_SIGNAL_COUNT]):
                    pairs = builder.call(multiply, [entries[row], factors])
                    builder.store(builder.add(builder.load(total), pairs), total)
        name = f"llvm.vector.reduce.add.v{_LANE_COUNT // 2}i32"
        reduce = cgutils.get_or_insert_function(builder.module, ir.FunctionType(integer, [ints]), name)
        return cgutils.pack_array(builder, [builder.call(reduce, [builder.load(total)]) for total in sums])

    result = types.UniTuple(types.int32, _TILE_ROW_COUNT * _TILE_SIGNAL_COUNT)
    return result(codes, rows, signals, types.int64, types.int64), generate


@kernel
def _multiply_rows(first: int, last: int, codes: Array, signals: Array, out: Array) -> None:
    length = codes.shape[1] // _LANE_COUNT * _LANE_COUNT
    block_size = max(1, _BLOCK_BYTE_COUNT // (2 * codes.shape[1] * _TILE_SIGNAL_COUNT)) * _TILE_SIGNAL_COUNT
    for start in range(0, len(signals), block_size):
        for row in range(first, last, _TILE_ROW_COUNT):
            rows = row, min(row + 1, last - 1), min(row + 2, last - 1)
            for signal in range(start, min(start + block_size, len(signals)), _TILE_SIGNAL_COUNT):
                sums: Any = _multiply_tile(codes, rows, signals, signal, length)  # type: ignore[call-arg]
                for i in range(_TILE_ROW_COUNT):
                    for j in range(_TILE_SIGNAL_COUNT):
                        total = sums[i * _TILE_SIGNAL_COUNT + j]
                        for column in range(length, codes.shape[1]):
                            total += np.int32(codes[rows[i], column]) * signals[signal + j, column]
                        out[signal + j, rows[i]] = total


@kernel
def _transpose_rows(first: int, last: int, codes: Array, out: Array) -> None:
    size = _TRANSPOSE_BLOCK_SIZE
    block = np.empty((size, size), codes.dtype)  # Rows a power of two apart would evict each other from the cache.
    for top in range(first, last, size):
        for left in range(0, codes.shape[1], size):
            height, width = min(size, last - top), min(size, codes.shape[1] - left)
            for i in range(height):
                source = codes[top + i, left:]
                for j in range(width):
                    block[j, i] = source[j]
            for j in range(width):
                target = out[left + j, top:]
                for i in range(height):
                    target[i] = block[j, i]


def transpose_codes(codes: Array) -> Array:
    """Return a C-contiguous copy of `codes.T`, ten times faster than NumPy does."""
    out = np.empty(codes.shape[::-1], codes.dtype)
    split_kernel(_transpose_rows, len(codes), codes.shape[1] / 2, codes, out)
    return out


def multiply_codes(codes: Array, values: Array) -> Array:
    """Return `values @ codes.T` for C-contiguous int8 `codes`, with each row of real `values` rounded to 16 bits."""
    count, size = values.shape
    # By the Cauchy-Schwarz inequality, the second bound keeps every sum within the range of int32.
    steps = np.maximum(np.abs(values).max(1, keepdims=True) / 32000, compute_row_rms(values) * (127 * size / 2e9))
    steps = cast_like(np.maximum(steps, np.finfo(values.dtype).tiny), values)
    signals = np.zeros((-(-count // _TILE_SIGNAL_COUNT) * _TILE_SIGNAL_COUNT, size), np.int16)
    np.rint(values / steps, out=signals[:count], casting="unsafe")
    out = np.empty((len(signals), len(codes)), values.dtype)
    split_kernel(_multiply_rows, len(codes), signals.size / 80, codes, signals, out)
    return out[:count] * steps
