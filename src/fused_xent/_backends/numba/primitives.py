"""What the Numba kernels are built from: raw memory and the storage types.

Loops run over pointers, not arrays: without index checks and reference counts they vectorise.
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from fused_xent._backends.protocol import STATISTICS, Array

F = TypeVar("F", bound=Callable[..., Any])
# Numba's own types, which have no Python counterpart.
Pointer = Any
Record = Any

# The codes of the storage types.
F16, BF16, F32, F64, I32, I64 = range(6)
# Arrays are given by address, which is 0 for one that is absent. Steps are in elements.
MATRIX: Final = [("address", "i8"), ("code", "i8"), ("step", "i8")]
UNIT: Final = [("inverse", "f8"), ("high", "f8"), ("low", "f8")]


_njit: Any = functools.partial(numba.njit, nogil=True, error_model="numpy")


def compiled(*, fastmath: Any = False) -> Callable[[F], F]:
    """For functions that only compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Callable[[F], F], _njit(fastmath=fastmath, **options))


def entry_point(function: F) -> F:
    """Compile on the first call, and keep the result on disk if any cache folder is writable."""
    # The cache notices changes to the function's own file only, and is named after the function.
    names = "primitives.py", "lanes.py", "arithmetic.py"
    shared = (Path(__file__).with_name(name).read_bytes() for name in names)
    function.__qualname__ += f"_{zlib.crc32(b''.join(shared)):x}"
    try:
        return cast(F, _njit(function, cache=True))
    except RuntimeError:
        return cast(F, _njit(function))


def _reinterpret(result: Any, instruction: str) -> Callable[[Any], Any]:
    def declare(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(arguments[0], context.get_value_type(result))

        return result(value), generate

    return cast(Callable[[Any], Any], intrinsic(declare))


halves: Final = _reinterpret(types.CPointer(types.uint16), "inttoptr")
floats: Final = _reinterpret(types.CPointer(types.float32), "inttoptr")
doubles: Final = _reinterpret(types.CPointer(types.float64), "inttoptr")
int32s: Final = _reinterpret(types.CPointer(types.int32), "inttoptr")
int64s: Final = _reinterpret(types.CPointer(types.int64), "inttoptr")
statistics_at: Final = _reinterpret(numba.from_dtype(STATISTICS), "inttoptr")
bits_of_float: Final = _reinterpret(types.uint32, "bitcast")
bits_of_double: Final = _reinterpret(types.int64, "bitcast")
float_of_bits: Final = _reinterpret(types.float32, "bitcast")
double_of_bits: Final = _reinterpret(types.float64, "bitcast")


def _declare_pointer_like(typing_context: Any, array: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[1], context.get_value_type(signature.return_type))

    return types.CPointer(array.dtype)(array, address), generate


# The address as a pointer to elements of the array's type.
pointer_like: Final[Callable[[Array, Any], Pointer]] = intrinsic(_declare_pointer_like)


def _declare_advance(typing_context: Any, pointer: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], arguments[1:])

    return pointer(pointer, types.int64), generate


advance: Final[Callable[[Pointer, int], Pointer]] = intrinsic(_declare_advance)


@compiled()
def pointer_into(array: Array, index: int) -> Pointer:
    return pointer_like(array, np.int64(array.ctypes.data) + index * array.itemsize)


@compiled()
def _from_half(half: int, code: int) -> Any:
    if code == BF16:
        return float_of_bits(np.uint32(half << 16))
    size = half & 0x7FFF
    normal = (size << 13) + (112 << 23) | (0x7F800000 if size >= 0x7C00 else 0)
    value = np.float32(size * 2.0**-24) if size < 0x400 else float_of_bits(np.uint32(normal))
    return -value if half & 0x8000 else value


@compiled()
def _to_half(value: float, code: int) -> Any:
    """Round to float32, then to the nearest even half."""
    single = np.float32(value)
    bits = int(bits_of_float(single))
    if code == BF16:
        return 0x7FC0 if single != single else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    size = bits & 0x7FFFFFFF
    half = min((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    if size < 113 << 23:
        half = int(bits_of_float(abs(single) + np.float32(0.5))) & 0x7FF
    return (0x7E00 if single != single else half) | (bits >> 16 & 0x8000)


@compiled()
def row_address(matrix: Record, geometry: Pointer, which: int, axes: int, row: int) -> int:
    """The rows of `geometry` are the batch shape, and then each matrix's strides in bytes."""
    address = matrix.address
    for axis in range(axes - 1, 0, -1):
        row, index = divmod(row, geometry[axis])
        address += index * geometry[which * axes + axis]
    return int(address + row * geometry[which * axes])


@compiled()
def copy(source: Pointer, source_step: int, n: int, target: Pointer, target_step: int) -> None:
    if source_step == 1 and target_step == 1:
        for i in range(n):
            target[i] = source[i]
    else:
        for i in range(n):
            target[i * target_step] = source[i * source_step]


@compiled()
def load(address: int, code: int, step: int, n: int, values: Pointer) -> None:
    if code == F32:
        copy(floats(address), step, n, values, 1)
    elif code == F64:
        copy(doubles(address), step, n, values, 1)
    else:
        source = halves(address)
        for i in range(n):
            values[i] = _from_half(int(source[i * step]), code)


@compiled()
def store(values: Pointer, n: int, address: int, code: int, step: int) -> None:
    if code == F32:
        copy(values, 1, n, floats(address), step)
    elif code == F64:
        copy(values, 1, n, doubles(address), step)
    else:
        target = halves(address)
        for i in range(n):
            target[i * step] = _to_half(values[i], code)
