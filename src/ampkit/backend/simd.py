"""An explicit SIMD type for Numba kernels whose loops have too many pointers for automatic vectorisation.

A vector is `LANE_COUNT` float32 values. LLVM maps it to as many of the processor's registers as that takes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 16
_IR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("float32_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_TYPE)  # type: ignore[no-untyped-call]


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset], inbounds=True), _IR_TYPE.as_pointer())


@intrinsic
def _load(_: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_pointer(context, builder, array, *values), align=4)

    return _VECTOR(array, types.intp), generate


@intrinsic
def _store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_pointer(context, builder, array, *values[:2]), align=4)

    return types.void(array, types.intp, _VECTOR), generate


@intrinsic
def _broadcast(_: Any, scalar: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_IR_TYPE(ir.Undefined), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))

    return _VECTOR(types.float32), generate


@intrinsic
def _rectify(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", values[0], _IR_TYPE(None)), _IR_TYPE(None), values[0])

    return _VECTOR(_VECTOR), generate


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    def declare(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values, flags=["contract"])

        return _VECTOR(_VECTOR, _VECTOR), generate

    apply: Any = intrinsic(declare)

    def apply_to_vectors(left: Any, right: Any) -> Any:
        return apply(left, right)

    def apply_to_scalar(left: Any, right: Any) -> Any:
        return apply(broadcast(left), right)

    @overload(function, jit_options={"forceinline": True})
    def select_implementation(left: Any, right: Any) -> Any:
        if right == _VECTOR:
            return apply_to_vectors if left == _VECTOR else apply_to_scalar
        return None


for _function, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _register_operator(_function, _instruction)

# Inside kernels only. Offsets count entries from the start of a contiguous float32 array, and are not checked.
load: Any = _load
store: Any = _store
broadcast: Any = _broadcast
rectify: Any = _rectify
