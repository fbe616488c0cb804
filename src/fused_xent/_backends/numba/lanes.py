"""Vectors of 64 bytes for Numba, which LLVM splits into the registers that the CPU has.

A loop that LLVM vectorises by itself checks for overlap first and ends in scalar steps, and on a
short row those take longer than the rest. A number beside a vector is converted to its lanes' type.
"""

import operator
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Lanes: TypeAlias = Any
_BITS: Final = 512
_INT32: Final = ir.IntType(32)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, _BITS // dtype.bitwidth
        super().__init__(f"lanes({dtype})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.count))


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(order))(order))


def _repeat(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
    return _shuffle(builder, single, [0] * count)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _suffix(kind: Any) -> str:
    is_vector = isinstance(kind, ir.VectorType)
    return f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else str(kind.intrinsic_name)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """The signature and the code generator of an intrinsic that `emit` writes for whole vectors.

    It serves numbers too, if all are of one type.
    """
    lanes = next((kind for kind in kinds if isinstance(kind, _LanesType)), kinds[0])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def as_lanes(value: Any, kind: Any) -> Any:
            if kind == lanes:
                return value
            return _repeat(builder, context.cast(builder, value, kind, lanes.dtype), lanes.count)

        return emit(builder, *map(as_lanes, arguments, kinds))

    return lanes(*kinds), generate


def _define_operator(symbol: Any, emit: Callable[..., Any]) -> None:
    apply = intrinsic(lambda _, a, b: _lanewise(emit, a, b))

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        return (lambda a, b: apply(a, b)) if isinstance(a, _LanesType) else None

    overload(symbol)(choose)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.{_suffix(a.type)}", a.type, a, b, c)


def _emit_power_of_two(builder: Any, x: Any) -> Any:
    size, mantissa = (32, 23) if _suffix(x.type).endswith("32") else (64, 52)
    shift = ir.IntType(size)(mantissa)
    if isinstance(x.type, ir.VectorType):
        shift = _repeat(builder, shift, x.type.count)
    return builder.bitcast(builder.shl(builder.bitcast(x, shift.type), shift), x.type)


# It is b where either is NaN.
maximum: Final = intrinsic(lambda _, a, b: _lanewise(_emit_maximum, a, b))
fma: Final = intrinsic(lambda _, a, b, c: _lanewise(_emit_fma, a, b, c))
# The power of two whose biased exponent is in the low bits.
power_of_two: Final = intrinsic(lambda _, x: _lanewise(_emit_power_of_two, x))


def _folding(emit: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,) = arguments
        while half := x.type.count // 2:
            low, high = (_shuffle(builder, x, [*range(at, at + half)]) for at in (0, half))
            x = emit(builder, low, high)
        return builder.extract_element(x, _INT32(0))

    return intrinsic(lambda _, x: (x.dtype(x), generate))


add_lanes: Final = _folding(ir.IRBuilder.fadd)
largest_lane: Final = _folding(_emit_maximum)
# How many of a pointer's elements a vector holds.
lane_count: Final = intrinsic(
    lambda _, values: (
        types.int64(values),
        lambda *_: ir.IntType(64)(_LanesType(values.dtype).count),
    )
)


def _accessing(is_store: bool) -> Any:
    def declare(_: Any, values: Any, index: Any, end: Any, other: Any) -> Any:
        lanes = _LanesType(values.dtype)
        count, size = lanes.count, values.dtype.bitwidth // 8

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            start, first, last, given = arguments
            vector = context.get_value_type(lanes)
            at = builder.bitcast(builder.gep(start, [first]), vector.as_pointer())
            x = given if is_store else _repeat(builder, given, count)
            result, left = cgutils.alloca_once_value(builder, x), builder.sub(last, first)
            # Some CPUs take long over a mask, so only the last vector gets one.
            is_whole = builder.icmp_signed(">=", left, left.type(count))
            with builder.if_else(is_whole, likely=True) as (whole, partly):
                with whole:
                    if is_store:
                        builder.store(x, at, align=size)
                    else:
                        builder.store(builder.load(at, typ=vector, align=size), result)
                with partly:
                    numbers = ir.VectorType(_INT32, count)([*range(count)])
                    limit = _repeat(builder, builder.trunc(left, _INT32), count)
                    operands = at, _INT32(size), builder.icmp_signed("<", numbers, limit)
                    name = f"{_suffix(vector)}.p0{_suffix(vector)}"
                    if is_store:
                        _call(builder, f"llvm.masked.store.{name}", ir.VoidType(), x, *operands)
                    else:
                        loaded = _call(builder, f"llvm.masked.load.{name}", vector, *operands, x)
                        builder.store(loaded, result)
            return builder.load(result)

        last_type = lanes if is_store else values.dtype
        return lanes(values, types.int64, types.int64, last_type), generate

    return intrinsic(declare)


# load_lanes(values, index, end, fill) and store_lanes(values, index, end, lanes) stop at `end`.
load_lanes: Final = _accessing(is_store=False)
store_lanes: Final = _accessing(is_store=True)
