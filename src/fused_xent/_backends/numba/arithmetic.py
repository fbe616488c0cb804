"""Loops that vectorise, over floats or doubles: the maximum, exp, the softcap and exact sums."""

import math
from typing import Any, Final

import numpy as np

from fused_xent._backends.numba.primitives import (
    F64,
    Pointer,
    Record,
    bits_of_double,
    bits_of_float,
    compiled,
    double_of_bits,
    float_of_bits,
)


@compiled()
def _ordered(bits: int) -> int:
    """Maps a double's bits to an integer of the same order, and back."""
    return bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF)


@compiled()
def _ordered_float(bits: Any) -> Any:
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@compiled()
def largest(values: Pointer, n: int) -> Any:
    """A NaN may or may not show. A maximum of integers vectorises; one of floats does not."""
    if isinstance(values[0], np.float32):
        narrow = np.int32(-(2**31))
        for i in range(n):
            narrow = max(narrow, _ordered_float(np.int32(bits_of_float(np.float32(values[i])))))
        return float(float_of_bits(np.uint32(_ordered_float(narrow))))
    top = _ordered(bits_of_double(np.float64(values[0])))
    for i in range(n):
        top = max(top, _ordered(bits_of_double(np.float64(values[i]))))
    return double_of_bits(_ordered(top))


# Taylor series of exp and of 2^x, highest power first.
_EXP: Final = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_EXP2: Final = tuple(math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1))
_LOG2_E: Final = 1 / math.log(2)
# Adding this rounds to an integer, and leaves the biased exponent in the low bits.
_ROUND: Final = 1.5 * 2.0**52 + 1023
_ROUND_FLOAT: Final = np.float32(1.5 * 2.0**23 + 127)
_EXP2_FLOAT: Final = tuple(map(np.float32, _EXP2[1:]))
# tanh(u) / u is the ratio of these polynomials in u^2, to 1e-16 for |u| < 1.
_TANH_ABOVE: Final = tuple(k / 34459425 for k in (1, 990, 135135, 4729725, 34459425))
_TANH_BELOW: Final = tuple(k / 34459425 for k in (45, 13860, 945945, 16216200, 34459425))


@compiled(fastmath={"contract"})
def _scaled_series(x: float, coefficients: Any, rounded: float) -> Any:
    """In pairs of terms, which halves the chain of dependent steps."""
    series = coefficients[0] * x + coefficients[1]
    for k in range(2, len(coefficients), 2):
        series = series * (x * x) + (coefficients[k] * x + coefficients[k + 1])
    return series * double_of_bits(bits_of_double(rounded) << 52)


@compiled(fastmath={"contract"})
def exponentiate(values: Pointer, n: int, top: float, unit: Record, code: int) -> None:
    """Replace each x <= top with exp((x - top) / unit), or 0 if that is subnormal.

    The relative error is 3e-7 for float32 values. For doubles it is 5e-16 if their storage `code`
    is float64, and else 1e-8. `unit` holds its own inverse, and ln 2 times itself in two parts.
    """
    inverse, high, low = unit.inverse, unit.high, unit.low
    floor, rate = -1023 * (high + low), inverse * _LOG2_E
    if isinstance(values[0], np.float32):
        _exponentiate_floats(values, n, top, unit)
    elif code == F64:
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


@compiled(fastmath={"contract"})
def _exponentiate_floats(values: Pointer, n: int, top: float, unit: Record) -> None:
    """The period has a short first part, whose multiples are exact even without an FMA."""
    rate = unit.inverse * _LOG2_E
    floor = np.float32(-127 * (unit.high + unit.low))
    shift = np.float32(top)
    high = float_of_bits(np.uint32(bits_of_float(np.float32(unit.high)) & 0xFFFFF000))
    low, narrow_rate = np.float32(unit.high - high + unit.low), np.float32(rate)

    def exp(value: Any) -> Any:
        x = np.float32(value) - shift  # Numba compiles this for doubles too, and never runs it.
        x = floor if x < floor else x
        rounded = x * narrow_rate + _ROUND_FLOAT
        power = rounded - _ROUND_FLOAT
        f = (x - power * high - power * low) * narrow_rate
        series = _EXP2_FLOAT[0]
        for coefficient in _EXP2_FLOAT[1:]:
            series = series * f + coefficient
        return series * float_of_bits(np.uint32(bits_of_float(rounded) << 23))

    # LLVM does not interleave this loop, so it gets three independent chains by hand.
    third = n // 24 * 8
    for i in range(third):
        j, k = i + third, i + 2 * third
        values[i], values[j], values[k] = exp(values[i]), exp(values[j]), exp(values[k])
    for i in range(3 * third, n):
        values[i] = exp(values[i])


@compiled(fastmath={"contract"})
def apply_softcap(z: Pointer, slopes: Pointer, n: int, cap: float, half: Record, code: int) -> None:
    """Below 1, tanh is a convergent of Lambert's continued fraction. Above, it comes from exp."""
    real = type(z[0])
    one, size, inverse_cap = real(1), real(cap), real(1 / cap)
    for c in range(n):
        slopes[c] = -abs(z[c])
    exponentiate(slopes, n, 0.0, half, code)

    def cap_one(x: Any, decay: Any) -> tuple[Any, Any]:
        square = (x * inverse_cap) * (x * inverse_cap)
        above, below = real(_TANH_ABOVE[0]), real(_TANH_BELOW[0])
        for k in range(1, len(_TANH_ABOVE)):
            above = above * square + real(_TANH_ABOVE[k])
            below = below * square + real(_TANH_BELOW[k])
        is_small = square < one
        inverse = one / (below if is_small else one + decay)
        capped = (
            x * (above * inverse)
            if is_small
            else math.copysign(size, x) * ((one - decay) * inverse)
        )
        tanh = capped * inverse_cap
        slope = (one - tanh) * (one + tanh) if is_small else real(4) * decay * inverse * inverse
        is_masked = abs(x) == real(np.inf)
        return x if is_masked else capped, one if is_masked else slope

    # As in `_exponentiate_floats`, independent chains hide the latency.
    middle = n // 16 * 8
    for c in range(middle):
        first, second = cap_one(z[c], slopes[c]), cap_one(z[middle + c], slopes[middle + c])
        (z[c], slopes[c]), (z[middle + c], slopes[middle + c]) = first, second
    for c in range(2 * middle, n):
        z[c], slopes[c] = cap_one(z[c], slopes[c])


@compiled(fastmath={"reassoc"})
def _plain_sum(values: Pointer, begin: int, end: int) -> float:
    found = type(values[0])(0)
    for i in range(begin, end):
        found += values[i]
    return float(found)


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
