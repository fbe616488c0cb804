"""The exponential, logarithm and tanh in float32 or float64, over the ranges that softmax needs.

The interpreter computes each function with NumPy, and a GPU does not. In float32 its PTX has:

- `ex2.approx` for exp2, within 2 ulp and exactly 1 at 0. Triton's `exp` would multiply by a rounded
  log2(e) and round again, which with a temperature can pass the bound of 1e-5 near -87.
- `div.full` for a quotient, within 2 ulp. A row's results pass through at most three.
- A polynomial for log, within 1 ulp, and not `lg2.approx`, whose error near 1 is absolute.
- `rsqrt.approx`, within 2 ulp, for a small part of the softcap. `tanh.approx` has only 11 bits.

With the sums, these take under 2e-6. Rounding z - max takes up to 5.2e-6, and a quick `exp` 2.7e-6.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INTERPRETED = constexpr(triton.knobs.runtime.interpret)
LN2 = constexpr(0.6931471805599453)
INFINITY = constexpr(float("inf"))


class Unit(NamedTuple):
    """high + low is unit * ln 2, and rate is its reciprocal. They are float64."""

    rate: tensor
    high: tensor
    low: tensor


@triton.jit
def number(value: tensor, dtype: constexpr) -> tensor:
    """Triton would take a bare constant for a float32."""
    return tl.full([], value, dtype)


@triton.jit
def make_unit(rate: tensor, high: tensor, low: tensor) -> Unit:
    return Unit(number(rate, tl.float64), number(high, tl.float64), number(low, tl.float64))


@triton.jit
def lowest_like(x: tensor) -> tensor:
    """A maximum starts from this, so that it is finite if all are -inf, and hides a NaN."""
    LOWEST: constexpr = -3.4028234663852886e38 if x.dtype == tl.float32 else -1.7976931348623157e308
    return tl.full(x.shape, LOWEST, x.dtype)


@triton.jit
def larger(so_far: tensor, x: tensor) -> tensor:
    """A NaN in `x` does not show. The interpreter's maximum would pass it on."""
    return tl.where(x > so_far, x, so_far)


@triton.jit
def product(mass: tensor, gap: tensor) -> tensor:
    """No mass on a masked class costs nothing."""
    return tl.where(mass == 0, 0, mass * gap)


@triton.jit
def nan_unless(condition: tensor, x: tensor) -> tensor:
    # A global NaN would fail Triton's check that globals have not changed.
    return tl.where(condition, x, number(float("nan"), x.dtype))


@triton.jit
def widen(stored: tensor, dtype: constexpr) -> tensor:
    if INTERPRETED and stored.dtype == tl.bfloat16:
        bits = stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        stored = bits.to(tl.float32, bitcast=True)
    return stored.to(dtype)


@triton.jit
def narrow(x: tensor, dtype: constexpr) -> tensor:
    """A GPU rounds to bfloat16 to nearest even. The interpreter cuts off, so it gets help."""
    if dtype != tl.float64:
        x = x.to(tl.float32)
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def _fused(a: tensor, b: tensor, c: tensor) -> tensor:
    """a * b + c in float32, where it matters that it is rounded once. The interpreter's is not."""
    if INTERPRETED:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def _reduce(x: tensor, unit: Unit) -> tuple[tensor, tensor]:
    """Return f in [-1/2, 1/2] and a power of two such that exp(x / unit) = power * 2^f."""
    MANTISSA: constexpr = x.dtype.fp_mantissa_width
    BIAS: constexpr = x.dtype.exponent_bias
    BITS: constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    shifter = number(1.5 * 2**MANTISSA + BIAS, x.dtype)
    rate, high, low = unit.rate.to(x.dtype), unit.high.to(x.dtype), unit.low.to(x.dtype)
    x = tl.maximum(x, -BIAS * high, propagate_nan=tl.PropagateNan.ALL)
    rounded = tl.fma(x, rate, shifter)
    minus_n = shifter - rounded
    power = (rounded.to(BITS, bitcast=True) << MANTISSA).to(x.dtype, bitcast=True)
    return tl.fma(minus_n, low, tl.fma(minus_n, high, x)) * rate, power


@triton.jit
def exp(x: tensor, unit: Unit, QUICK: constexpr = False) -> tensor:
    """exp(x / unit) for x <= 0. It is 1 at 0, 0 where it would be subnormal, and NaN for NaN.

    The QUICK form has a third of the instructions, which half types need to keep up with memory.
    """
    if QUICK:
        # The low part is positive, so that -inf stays -inf.
        high = unit.rate.to(tl.float32) * (1 - 2.0**-16)
        low = (unit.rate - high.to(tl.float64)).to(tl.float32)
        result = tl.exp2(_fused(x, high, x * low))
    else:
        f, power = _reduce(x, unit)
        result = tl.exp2(f) * power
    return result


@triton.jit
def log1p(x: tensor) -> tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def log1p_and_deficit(y: tensor, one_plus_y: tensor) -> tuple[tensor, tensor]:
    """log(1 + y) and y minus that, both relatively exact.

    `one_plus_y` must be finite and normal.
    """
    MANTISSA: constexpr = y.dtype.fp_mantissa_width
    BITS: constexpr = tl.int32 if y.dtype == tl.float32 else tl.int64
    TERMS: constexpr = 4 if y.dtype == tl.float32 else 11
    # 1 + y is 2^exponent (1 + f), with f from -1/3 to 1/3.
    bits = one_plus_y.to(BITS, bitcast=True)
    exponent = (bits - number(2 / 3, y.dtype).to(BITS, bitcast=True)) >> MANTISSA
    f = tl.where(exponent == 0, y, (bits - (exponent << MANTISSA)).to(y.dtype, bitcast=True) - 1)
    # log(1 + f) is 2 atanh(w), and f - 2 w is f w.
    w = f * tl.rsqrt((2 + f) * (2 + f)) if y.dtype == tl.float32 else f / (2 + f)
    series = number(2 / (2 * TERMS + 1), y.dtype)
    for k in tl.static_range(TERMS - 1, 0, -1):
        series = tl.fma(series, w * w, number(2 / (2 * k + 1), y.dtype))
    deficit = w * tl.fma(-series, w * w, f)
    logarithm = tl.fma(exponent.to(y.dtype), number(LN2, y.dtype), f - deficit)
    return logarithm, tl.where(exponent == 0, deficit, y - logarithm)


@triton.jit
def inverse_power(x: tensor, gamma_high: tensor, gamma_low: tensor) -> tensor:
    """(1 + x)^-gamma. Its large part, gamma_high times a whole exponent, is not rounded."""
    exponent = tl.floor(tl.log2(1 + x))
    logarithm = log1p(tl.where(exponent == 0, x, (1 + x) * tl.exp2(-exponent) - 1))
    small = gamma_low * exponent + (gamma_high + gamma_low) * (logarithm * (1 / LN2))
    return tl.exp2(-gamma_high * exponent) * tl.exp2(-small)


@triton.jit
def _exp2_minus_1(f: tensor) -> tensor:
    """Taylor's series, for a float64 f in [-1/2, 1/2]."""
    TERMS: constexpr = 13
    total = number(_taylor(TERMS, LN2), f.dtype)
    for k in tl.static_range(TERMS - 1, 0, -1):
        total = tl.fma(total, f, number(_taylor(k, LN2), f.dtype))
    return f * total


@triton.constexpr_function
def _taylor(k: int, rate: float) -> float:
    """The coefficient of x^k in exp(rate * x)."""
    coefficient = 1.0
    for factor in range(1, k + 1):
        coefficient *= rate / factor
    return coefficient


@triton.jit
def _exp_and_minus_1(x: tensor, unit: Unit) -> tuple[tensor, tensor]:
    """As `exp`, and that minus 1, which is relatively exact too."""
    f, power = _reduce(x, unit)
    part = _exp2_minus_1(f)
    return tl.fma(power, part, power), tl.fma(power, part, power - 1)


@triton.jit
def excess(x: tensor, expm1: tensor) -> tensor:
    """exp(x) - 1 - x, from Taylor's series where the difference would cancel."""
    TERMS: constexpr = 8 if x.dtype == tl.float32 else 15
    series = number(_taylor(TERMS, 1.0), x.dtype)
    for k in tl.static_range(TERMS - 1, 1, -1):
        series = tl.fma(series, x, number(_taylor(k, 1.0), x.dtype))
    return tl.where(tl.abs(x) < 0.5, series * x * x, expm1 - x)


@triton.constexpr_function
def _tanh_coefficient(k: int) -> float:
    """Of u^(2k + 3), in the polynomial nearest to tanh(u) up to 1: within a relative 5e-9."""
    first = -0.33333295583724976, 0.13332344591617584, -0.05387980118393898, 0.021486656740307808
    return (*first, -0.007946104742586613, 0.002301363041624427, -0.00035845153615809977)[k]


@triton.jit
def softcap(x: tensor, cap: tensor, half_cap: Unit) -> tuple[tensor, tensor]:
    """cap * tanh(x / cap) and its slope. Infinities pass through with slope 1."""
    size, limit = tl.abs(x), number(cap, x.dtype)
    unchanged = size == INFINITY
    if x.dtype == tl.float32:
        decay = exp(-size, half_cap, True)
        inverse = tl.rsqrt((1 + decay) * (1 + decay))  # A quotient takes twice the instructions.
        share = decay * inverse
        sign = x.to(tl.int32, bitcast=True) & -(2**31)
        far = _fused(share, -2 * limit, limit).to(tl.int32, bitcast=True) | sign
        u = x * (half_cap.rate * number(LN2 / 2, tl.float64)).to(x.dtype)
        series = number(_tanh_coefficient(6), x.dtype)
        for k in tl.static_range(5, -1, -1):
            series = _fused(series, u * u, number(_tanh_coefficient(k), x.dtype))
        near = _fused(u * u * series, x, x)
        capped = tl.where(size < limit, near, far.to(x.dtype, bitcast=True))
    else:
        decay, decay_minus_1 = _exp_and_minus_1(-size, half_cap)
        inverse = 1 / (decay_minus_1 + 2)
        share, capped = decay * inverse, decay_minus_1 * inverse * tl.where(x < 0, limit, -limit)
        unchanged |= size < limit * 2.0**-27
    return tl.where(unchanged, x, capped), tl.where(unchanged, 1, 4 * share * inverse)
