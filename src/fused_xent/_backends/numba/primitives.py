"""What the Numba kernel is built from: raw memory, the storage types, exp and exact sums.

Loops run over pointers, not arrays: without index checks and reference counts they vectorise.
"""

import functools
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from fused_xent._backends.protocol import STATISTICS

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
    function.__qualname__ += f"_{zlib.crc32(Path(__file__).read_bytes()):x}"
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
_bits_of_float: Final = _reinterpret(types.uint32, "bitcast")
_bits_of_double: Final = _reinterpret(types.int64, "bitcast")
_float_of_bits: Final = _reinterpret(types.float32, "bitcast")
_double_of_bits: Final = _reinterpret(types.float64, "bitcast")


@compiled()
def _from_half(half: int, code: int) -> Any:
    if code == BF16:
        return _float_of_bits(np.uint32(half << 16))
    size = half & 0x7FFF
    normal = (size << 13) + (112 << 23) | (0x7F800000 if size >= 0x7C00 else 0)
    value = np.float32(size * 2.0**-24) if size < 0x400 else _float_of_bits(np.uint32(normal))
    return -value if half & 0x8000 else value


@compiled()
def _to_half(value: float, code: int) -> Any:
    """Round to float32, then to the nearest even half."""
    single = np.float32(value)
    bits = int(_bits_of_float(single))
    if code == BF16:
        return 0x7FC0 if single != single else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    size = bits & 0x7FFFFFFF
    half = min((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    if size < 113 << 23:
        half = int(_bits_of_float(abs(single) + np.float32(0.5))) & 0x7FF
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
def _copy(source: Pointer, source_step: int, n: int, target: Pointer, target_step: int) -> None:
    if source_step == 1 and target_step == 1:
        for i in range(n):
            target[i] = source[i]
    else:
        for i in range(n):
            target[i * target_step] = source[i * source_step]


@compiled()
def load(address: int, code: int, step: int, n: int, values: Pointer) -> None:
    if code == F32:
        _copy(floats(address), step, n, values, 1)
    elif code == F64:
        _copy(doubles(address), step, n, values, 1)
    else:
        source = halves(address)
        for i in range(n):
            values[i] = _from_half(int(source[i * step]), code)


@compiled()
def store(values: Pointer, n: int, address: int, code: int, step: int) -> None:
    if code == F32:
        _copy(values, 1, n, floats(address), step)
    elif code == F64:
        _copy(values, 1, n, doubles(address), step)
    else:
        target = halves(address)
        for i in range(n):
            target[i * step] = _to_half(values[i], code)


@compiled()
def _ordered(bits: int) -> int:
    """Maps a double's bits to an integer of the same order, and back."""
    return bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF)


@compiled()
def largest(values: Pointer, n: int) -> Any:
    """A NaN may or may not show. A maximum of integers vectorises; one of floats does not."""
    top = _ordered(_bits_of_double(values[0]))
    for i in range(n):
        top = max(top, _ordered(_bits_of_double(values[i])))
    return _double_of_bits(_ordered(top))


# Taylor series of exp and of 2^x, highest power first.
_EXP: Final = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_EXP2: Final = tuple(math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1))
_LOG2_E: Final = 1 / math.log(2)
# Adding this rounds to an integer, and leaves the biased exponent in the low bits.
_ROUND: Final = 1.5 * 2.0**52 + 1023


@compiled(fastmath={"contract"})
def _scaled_series(x: float, coefficients: Any, rounded: float) -> Any:
    """In pairs of terms, which halves the chain of dependent steps."""
    series = coefficients[0] * x + coefficients[1]
    for k in range(2, len(coefficients), 2):
        series = series * (x * x) + (coefficients[k] * x + coefficients[k + 1])
    return series * _double_of_bits(_bits_of_double(rounded) << 52)


@compiled(fastmath={"contract"})
def exponentiate(values: Pointer, n: int, top: float, unit: Record, code: int) -> None:
    """Replace each x <= top with exp((x - top) / unit), or 0 if that is subnormal.

    The relative error is 5e-16 for float64 storage, else 1e-8. `unit` holds its own inverse, and
    ln 2 times itself in two parts.
    """
    inverse, high, low = unit.inverse, unit.high, unit.low
    floor, rate = -1023 * (high + low), inverse * _LOG2_E
    if code == F64:
        for i in range(n):
            x = floor if values[i] - top < floor else values[i] - top
            rounded = x * rate + _ROUND
            power = rounded - _ROUND
            values[i] = _scaled_series((x - power * high - power * low) * inverse, _EXP, rounded)
    else:
        for i in range(n):
            x = (values[i] - top) * rate
            x = -1023.0 if x < -1023.0 else x
            rounded = x + _ROUND
            values[i] = _scaled_series(x - (rounded - _ROUND), _EXP2, rounded)


@compiled()
def apply_softcap(z: Pointer, slopes: Pointer, n: int, cap: float, half: Record, code: int) -> None:
    for c in range(n):
        slopes[c] = -abs(z[c])
    exponentiate(slopes, n, 0.0, half, code)
    for c in range(n):
        decay = slopes[c]
        if math.isinf(z[c]):
            slopes[c] = 1
        else:
            slopes[c] = 4 * decay / (1 + decay) ** 2
            z[c] = cap * math.tanh(z[c] / cap)


@compiled(fastmath={"reassoc"})
def _plain_sum(values: Pointer, begin: int, end: int) -> float:
    found = 0.0
    for i in range(begin, end):
        found += values[i]
    return found


@compiled()
def total(values: Pointer, n: int) -> float:
    """Short vectorised sums, added up with compensation."""
    found = lost = 0.0
    for begin in range(0, n, 256):
        part = _plain_sum(values, begin, min(n, begin + 256))
        following = found + part
        taken = following - found
        lost += (found - (following - taken)) + (part - taken)
        found = following
    return found if lost != lost else found + lost
