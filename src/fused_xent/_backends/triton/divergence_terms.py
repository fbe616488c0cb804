"""One class of a divergence. _formulas/divergence.py has the same in whole-array operations."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.range_reduction import split_period
from fused_xent._backends.triton.arithmetic import (
    INFINITY,
    LN2,
    excess,
    exp,
    log1p_and_deficit,
    make_unit,
    number,
    product,
)
from fused_xent._backends.triton.operands import Options

_LN2_HIGH, _LN2_LOW = map(constexpr, split_period(1.0, 16))


class Ratios(NamedTuple):
    """r = (s - t - (difference + lost)) / temperature - shift."""

    difference: tensor
    lost: tensor
    shift: tensor


@triton.jit
def exact_difference(a: tensor, b: tensor) -> tuple[tensor, tensor]:
    """a - b, and what its rounding loses, which is NaN beside an infinity."""
    difference = a - b
    taken = difference - a
    return difference, (a - (difference - taken)) - (b + taken)


@triton.jit
def gap_between(s: tensor, t: tensor, difference: tensor, lost: tensor, WORK: constexpr) -> tensor:
    """s - t - (difference + lost).

    Float32 holds the difference of two half types, unless one is thousands of times the other.
    """
    if WORK.is_quick and not (WORK.has_softcap or WORK.has_teacher_softcap):
        gap = (s - t) - difference
    else:
        each, each_lost = exact_difference(s, t)
        gap = (each - difference) + tl.where(each_lost == each_lost, each_lost - lost, 0)
    return gap


@triton.jit
def terms(
    s: tensor,
    t: tensor,
    p: tensor,
    q: tensor,
    ratios: Ratios,
    options: Options,
    NEEDS_TERM: constexpr,
    WORK: constexpr,
) -> tuple[tensor, tensor]:
    """Each class's part of the loss, and u such that the gradient is u - p * sum(u).

    Without NEEDS_TERM only u is meaningful.
    """
    per_logit = number(options.inverse_temperature, s.dtype)
    gap = gap_between(s, t, ratios.difference, ratios.lost, WORK)
    r = gap * per_logit - ratios.shift
    r = tl.where(r == r, r, 0)  # It is NaN at a class that is masked on both sides.
    x, is_p_larger = -tl.abs(r), r > 0
    ratio = exp(x, make_unit(1 / LN2, _LN2_HIGH, _LN2_LOW), s.dtype == tl.float32)
    down = excess(x, ratio - 1)
    ratio_minus_1 = tl.where(x > -0.5, x + down, ratio - 1)
    larger = tl.where(is_p_larger, p, q)
    if WORK.form == "mixed":
        teacher_share = number(options.teacher_share, s.dtype)
        student_share = number(options.student_share, s.dtype)
        larger_share = tl.where(is_p_larger, student_share, teacher_share)
        smaller_share = tl.where(is_p_larger, teacher_share, student_share)
        TINY: constexpr = 2.0 ** (2 - s.dtype.exponent_bias)
        ratio = tl.maximum(ratio, number(TINY, s.dtype))
        # These are m / larger - 1 and m / smaller - 1.
        fall, rise = smaller_share * ratio_minus_1, -larger_share * ratio_minus_1 / ratio
        over_larger, over_smaller = tl.fma(smaller_share, ratio, larger_share), 1 + rise
        if NEEDS_TERM:
            log_fall, fall_deficit = log1p_and_deficit(fall, over_larger)
            log_rise, rise_deficit = log1p_and_deficit(rise, over_smaller)
            term = larger * (larger_share * fall_deficit + smaller_share * (ratio * rise_deficit))
            log_over_p = tl.where(is_p_larger, log_fall, log_rise)
        else:
            over_p = tl.where(is_p_larger, over_larger, over_smaller)
            log_over_p, term = log1p_and_deficit(tl.where(is_p_larger, fall, rise), over_p)
        u = -student_share * p * log_over_p
    else:
        up = tl.where(x > -0.5, x * ratio_minus_1 - down, product(ratio, x) - ratio_minus_1)
        beyond = tl.where(tl.abs(gap) == INFINITY, down, larger * per_logit * tl.abs(gap))
        if WORK.form == "forward":
            is_up, u = is_p_larger, larger * tl.where(is_p_larger, -ratio_minus_1, ratio_minus_1)
        else:
            is_up, u = r < 0, tl.where(x == -INFINITY, tl.where(is_p_larger, beyond, 0), p * r)
        term = tl.where(is_up, larger * up, tl.where(x == -INFINITY, beyond, larger * down))
    return term, u
