"""Vectorised loops over floats or doubles: the maximum, exp, the softcap and exact sums."""

import math
from typing import Any, Final

import numpy as np

from fused_xent._backends.numba.lanes import (
    Lanes,
    add_lanes,
    fma,
    lane_count,
    largest_lane,
    load_lanes,
    maximum,
    power_of_two,
    store_lanes,
)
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

# So few values are faster one by one: a vector would wait for the stores that wrote them.
_FEW: Final = 15


@compiled()
def largest(values: Pointer, n: int) -> float:
    """A NaN may or may not show."""
    if n <= _FEW:
        so_far = values[0]
        for i in range(1, n):
            so_far = values[i] if values[i] > so_far else so_far
        return np.float64(so_far)
    width = lane_count(values)
    top = load_lanes(values, 0, n, -np.inf)
    for i in range(width, n, 2 * width):
        both = load_lanes(values, i, n, -np.inf), load_lanes(values, i + width, n, -np.inf)
        top = maximum(maximum(both[0], both[1]), top)
    return np.float64(largest_lane(top))


@compiled()
def multiply(values: Pointer, n: int, factor: float, products: Pointer) -> None:
    for i in range(0, n, lane_count(values)):
        store_lanes(products, i, n, load_lanes(values, i, n, 0) * factor)


# Taylor series of exp and of 2^x, highest power first.
_EXP: Final = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_EXP2: Final = tuple(math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1))
_LOG2_E: Final = 1 / math.log(2)
# Adding this rounds to an integer, and leaves the biased exponent in the low bits.
_ROUND: Final = 1.5 * 2.0**52 + 1023
_ROUND_FLOAT: Final = 1.5 * 2.0**23 + 127
_EXP2_FLOAT: Final = _EXP2[1:]
# The series of atanh(s) / s in s^2, likewise.
_ATANH: Final = tuple(1 / k for k in range(19, 0, -2))
# tanh(u) / u is the ratio of these polynomials in u^2, to 1e-16 for |u| < 1.
_TANH_ABOVE: Final = tuple(k / 34459425 for k in (1, 990, 135135, 4729725, 34459425))
_TANH_BELOW: Final = tuple(k / 34459425 for k in (45, 13860, 945945, 16216200, 34459425))


@compiled()
def _scaled_series(x: Lanes, coefficients: Any, rounded: Lanes) -> Lanes:
    """Terms go in pairs, which halves the chain of dependent steps."""
    odd, square = len(coefficients) % 2, x * x
    series = fma(x, coefficients[0], coefficients[1])
    if odd:
        series = fma(series, x, coefficients[2])
    for k in range(2 + odd, len(coefficients), 2):
        series = fma(series, square, fma(x, coefficients[k], coefficients[k + 1]))
    return series * power_of_two(rounded)


@compiled()
def exponentiate(x: Pointer, n: int, top: float, unit: Record, code: int, e: Pointer) -> None:
    """Write exp((x - top) / unit) for each x <= top, or 0 if that is subnormal. `e` may be `x`.

    The relative error is 3e-7 for float32 values. For doubles it is 5e-16 if their storage `code`
    is float64, and else 1e-8. `unit` holds its own inverse, and ln 2 times itself in two parts.
    """
    inverse, high, low = unit.inverse, unit.high, unit.low
    floor, rate, rounding = -1023 * (high + low), inverse * _LOG2_E, _ROUND
    if isinstance(x[0], np.float32):
        # Multiples of the period's first part must be exact, even without an FMA.
        short = float_of_bits(np.uint32(bits_of_float(np.float32(high)) & 0xFFFFF000))
        floor, rounding, high, low = -127 * (high + low), _ROUND_FLOAT, short, high - short + low

    def exp(value: Any) -> Any:
        shifted = maximum(floor, value - top)
        rounded = fma(shifted, rate, rounding)
        power = rounded - rounding
        rest = fma(power, -low, fma(power, -high, shifted))
        if isinstance(x[0], np.float32):
            return _scaled_series(rest * rate, _EXP2_FLOAT, rounded)
        if code == F64:
            return _scaled_series(rest * inverse, _EXP, rounded)
        return _scaled_series(rest * rate, _EXP2, rounded)

    if n <= _FEW and not isinstance(x[0], np.float32):
        for i in range(n):
            e[i] = exp(np.float64(x[i]))
    else:
        for i in range(0, n, lane_count(x)):
            store_lanes(e, i, n, exp(load_lanes(x, i, n, top)))


@compiled()
def log1p(x: float) -> float:
    """For finite x >= 0, to 1e-15. It has no call and no branch, so a loop over it vectorises."""
    exponent = (bits_of_double((1 + x) * math.sqrt(2)) >> 52) - 1023
    f = (1 + x) * double_of_bits(1023 - exponent << 52) - 1 if exponent else x
    s = f / (2 + f)
    series = 0.0
    for coefficient in _ATANH:
        series = series * (s * s) + coefficient
    return float(np.int32(exponent)) * math.log(2) + 2 * s * series


@compiled(fastmath={"contract"})
def apply_softcap(z: Pointer, slopes: Pointer, n: int, cap: float, half: Record, code: int) -> None:
    """Below 1, tanh is a convergent of Lambert's continued fraction. Above, it comes from exp."""
    real = type(z[0])
    one, size, inverse_cap = real(1), real(cap), real(1 / cap)
    for c in range(n):
        slopes[c] = -abs(z[c])
    exponentiate(slopes, n, 0.0, half, code, slopes)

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

    # LLVM does not interleave this loop, so it gets two independent chains by hand.
    middle = n // 16 * 8
    for c in range(middle):
        first, second = cap_one(z[c], slopes[c]), cap_one(z[middle + c], slopes[middle + c])
        (z[c], slopes[c]), (z[middle + c], slopes[middle + c]) = first, second
    for c in range(2 * middle, n):
        z[c], slopes[c] = cap_one(z[c], slopes[c])


@compiled()
def total(values: Pointer, n: int) -> float:
    """Sums of 65 vectors, added up with compensation."""
    width = lane_count(values)
    so_far = lost = 0.0
    if n <= _FEW:
        for i in range(n):
            so_far += values[i]
        return so_far
    for begin in range(0, n, 65 * width):
        lanes = load_lanes(values, begin, n, 0)
        for i in range(begin + width, min(n, begin + 65 * width), 2 * width):
            lanes = lanes + (load_lanes(values, i, n, 0) + load_lanes(values, i + width, n, 0))
        part = np.float64(add_lanes(lanes))
        following = so_far + part
        taken = following - so_far
        lost += (so_far - (following - taken)) + (part - taken)
        so_far = following
    return so_far if lost != lost else so_far + lost
