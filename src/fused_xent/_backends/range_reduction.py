"""The constants with which a kernel finds exp(x / unit) without rounding the quotient."""

import functools
import math
from fractions import Fraction
from typing import Final

_LN2: Final = Fraction("0.693147180559945309417232121458176568")


@functools.lru_cache
def split_period(unit: float, bits: int) -> tuple[float, float]:
    """unit * ln 2 as a part of so many bits, whose multiples are exact, plus what that leaves."""
    period = Fraction(unit) * _LN2
    mantissa, exponent = math.frexp(period)
    high = math.ldexp(round(mantissa * 2**bits), exponent - bits)
    return high, float(period - Fraction(high))
