"""The divergence from a teacher. divergence_formulas.py has the same in whole-array operations.

A class's log ratio needs sums over its row, so one program takes its rows through four sweeps. In
place, it writes a piece only after its last read of it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.range_reduction import split_period
from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import (
    INFINITY,
    LN2,
    Unit,
    excess,
    exp,
    exp_and_minus_1,
    log1p,
    make_unit,
    nan_unless,
    number,
    softcap,
)
from fused_xent._backends.triton.statistics import LONE, finite_max, product, total

_LN2_HIGH, _LN2_LOW = map(constexpr, split_period(1.0, 16))


class _Ratios(NamedTuple):
    """r = ((s - student_base) - (t - teacher_base) - difference) * per_logit - shift."""

    student_base: tensor
    teacher_base: tensor
    difference: tensor
    lost: tensor
    per_logit: tensor
    shift: tensor


@triton.jit
def _exact_difference(a: tensor, b: tensor) -> tuple[tensor, tensor]:
    difference = a - b
    taken = difference - a
    lost = (a - (difference - taken)) - (b + taken)
    return difference, tl.where(lost == lost, lost, 0)


@triton.jit
def _read(
    matrix: tensor,
    start: tensor,
    step: tensor,
    tile: tiles.Tile,
    counted: tensor,
    cap: tensor,
    half_cap: Unit,
    VECTOR: constexpr,
    SOFTCAP: constexpr,
) -> tuple[tensor, tensor]:
    """Return the capped logits, -inf outside the classes, and their slopes."""
    z = tiles.load(matrix, start, step, tile, counted, VECTOR, cap.dtype)
    slope = number(1, cap.dtype)
    if SOFTCAP:
        z, slope = softcap(z, cap, half_cap)
    return tl.where(tile.inside, z, -INFINITY), slope


@triton.jit
def _terms(
    s: tensor,
    t: tensor,
    p: tensor,
    q: tensor,
    ratios: _Ratios,
    teacher_share: tensor,
    student_share: tensor,
    FORM: constexpr,
) -> tuple[tensor, tensor]:
    """Each class's part of the loss, and u such that the gradient is u - p * sum(u)."""
    difference, lost = _exact_difference(s - ratios.student_base, t - ratios.teacher_base)
    gap = (difference - ratios.difference) + (lost - ratios.lost)
    r = gap * ratios.per_logit - ratios.shift
    r = tl.where(r == r, r, 0)  # It is NaN at a class that is masked on both sides.
    x, is_p_larger = -tl.abs(r), r > 0
    one = make_unit(1 / LN2, _LN2_HIGH, _LN2_LOW, s.dtype)
    ratio, minus_lack = exp_and_minus_1(x, one)
    larger = tl.where(is_p_larger, p, q)
    if FORM == "mixed":
        own = tl.where(is_p_larger, student_share, teacher_share)
        other = tl.where(is_p_larger, teacher_share, student_share)
        TINY: constexpr = 2.0 ** (2 - s.dtype.exponent_bias)
        ratio = tl.maximum(ratio, number(TINY, s.dtype))
        above, below = -other * minus_lack / (own + other * ratio), -own * minus_lack / ratio
        log_above, log_below = log1p(above), log1p(below)
        term = own * excess(-log_above, other * minus_lack) + other * (
            ratio * excess(log_below, below)
        )
        term, u = larger * term, student_share * p * tl.where(is_p_larger, log_above, -log_below)
    else:
        down = excess(x, minus_lack)
        up = tl.where(x > -0.5, x * minus_lack - down, product(ratio, x) - minus_lack)
        beyond = tl.where(tl.abs(gap) == INFINITY, down, larger * ratios.per_logit * tl.abs(gap))
        if FORM == "forward":
            is_up, u = is_p_larger, larger * tl.where(is_p_larger, -minus_lack, minus_lack)
        else:
            is_up, u = r < 0, tl.where(x == -INFINITY, tl.where(is_p_larger, beyond, 0), p * r)
        term = tl.where(is_up, larger * up, tl.where(x == -INFINITY, beyond, larger * down))
    return term, u


@tiles.kernel
def diverge(
    row_loss: tensor,
    row_scale: tensor,
    upstream: tensor,
    logits: tensor,
    logits_outer: tensor,
    logits_inner: tensor,
    logits_step: tensor,
    teacher: tensor,
    teacher_outer: tensor,
    teacher_inner: tensor,
    teacher_step: tensor,
    out: tensor,
    out_outer: tensor,
    out_inner: tensor,
    out_step: tensor,
    rows: tensor,
    inner: tensor,
    classes: tensor,
    pieces: tensor,
    rate: float64,
    high: float64,
    low: float64,
    cap: float64,
    cap_rate: float64,
    cap_high: float64,
    cap_low: float64,
    teacher_cap: float64,
    teacher_cap_rate: float64,
    teacher_cap_high: float64,
    teacher_cap_low: float64,
    inverse_temperature: float64,
    gradient_scale: float64,
    teacher_share: float64,
    student_share: float64,
    T: constexpr,
    ROWS: constexpr,
    CLASSES: constexpr,
    AXIS: constexpr,
    VECTOR: constexpr,
    RAGGED: constexpr,
    TEACHER_VECTOR: constexpr,
    OUT_VECTOR: constexpr,
    SOFTCAP: constexpr,
    TEACHER_SOFTCAP: constexpr,
    FORM: constexpr,
) -> None:
    row = tiles.find_rows(1, ROWS, AXIS)[0]
    scale = tl.load(row_scale + row, row < rows, 0)
    counted, unit = scale != 0, make_unit(rate, high, low, T)
    start = tiles.row_start(row, rows, inner, logits_outer, logits_inner)
    teacher_start = tiles.row_start(row, rows, inner, teacher_outer, teacher_inner)
    half_cap = make_unit(cap_rate, cap_high, cap_low, T)
    teacher_half_cap = make_unit(teacher_cap_rate, teacher_cap_high, teacher_cap_low, T)
    per_logit = number(inverse_temperature, T)
    shares = (number(teacher_share, T), number(student_share, T))

    # `at_top` is the student's logit at the teacher's top class.
    at_top = tl.full(row.shape, -INFINITY, T)
    student_max, teacher_max = finite_max(at_top, AXIS), finite_max(at_top, AXIS)
    zeros = tl.zeros(row.shape, float64)
    student_total, teacher_total, gain, loss = zeros, zeros, zeros, zeros
    pull, pull_below, p_below = zeros, zeros, zeros
    for sweep in tl.static_range(3 if out is None else 4):
        if sweep == 1:
            # Beyond this a row is far from its teacher, and the gain is not used.
            to_gain = 1 / tl.maximum(exp(at_top - student_max, unit), 2.0**-60)
            top_difference, top_lost = _exact_difference(at_top, teacher_max)
        if sweep == 2:
            shift = tl.log(student_total / teacher_total).to(T)
            is_near = tl.abs((student_max - at_top) * per_logit + shift) < 0.5
            ratios = _Ratios(
                tl.where(is_near, 0, student_max),
                tl.where(is_near, 0, teacher_max),
                tl.where(is_near, top_difference, 0),
                tl.where(is_near, top_lost, 0),
                per_logit,
                tl.where(is_near, log1p(gain / teacher_total).to(T), shift),
            )
            # A NaN or +inf has made a total NaN. In a row of -inf it is 0.
            is_defined = (student_total >= 0.5) & (teacher_total >= 0.5)
            to_p, to_t = (1 / student_total).to(T), (1 / teacher_total).to(T)
            is_lone = student_total < 1 + LONE
        if sweep == 3:
            # The gradient sums to 0. That finds it at a lone top class without cancelling.
            pull = nan_unless(is_defined, pull + (pull - pull))
            top_gradient = (p_below * pull - pull_below).to(T)
            factor = scale * number(gradient_scale, float64)
            if upstream is not None:
                factor *= tl.load(upstream).to(float64)
            out_start = tiles.row_start(row, rows, inner, out_outer, out_inner)

        piece = tl.zeros([], tl.int32)
        while piece < pieces:
            tile = tiles.place(start, piece, classes, CLASSES, AXIS, VECTOR, RAGGED)
            s, slope = _read(
                logits, start, logits_step, tile, counted, number(cap, T), half_cap, VECTOR, SOFTCAP
            )
            t = _read(
                teacher,
                teacher_start,
                teacher_step,
                tile,
                counted,
                number(teacher_cap, T),
                teacher_half_cap,
                TEACHER_VECTOR,
                TEACHER_SOFTCAP,
            )[0]
            if sweep == 0:
                top = finite_max(t, AXIS)
                own = tl.max(tl.where(t == top, s, -INFINITY), AXIS, keep_dims=True)
                is_higher = (top > teacher_max) | ((top == teacher_max) & (own > at_top))
                at_top, teacher_max = tl.where(is_higher, own, at_top), tl.maximum(teacher_max, top)
                student_max = tl.maximum(student_max, finite_max(s, AXIS))
            else:
                student_e, teacher_e = exp(s - student_max, unit), exp(t - teacher_max, unit)
            if sweep == 1:
                difference, lost = _exact_difference(s, t)
                d = ((difference - top_difference) + (lost - top_lost)) * per_logit
                gains = tl.where(
                    tl.abs(d) < 0.5, teacher_e * (d + excess(d, d)), student_e * to_gain - teacher_e
                )
                student_total += total(student_e, AXIS).to(float64)
                teacher_total += total(teacher_e, AXIS).to(float64)
                gain += total(gains, AXIS).to(float64)
            if sweep >= 2:
                p, is_top = student_e * to_p, is_lone & (s == student_max)
                term, u = _terms(s, t, p, teacher_e * to_t, ratios, shares[0], shares[1], FORM)
            if sweep == 2:
                loss += total(term, AXIS).to(float64)
                pull += total(u, AXIS).to(float64)
                pull_below += total(tl.where(is_top, 0, u), AXIS).to(float64)
                p_below += total(tl.where(is_top, 0, p), AXIS).to(float64)
            if sweep == 3:
                values = tl.where(is_top, top_gradient, u - p * pull.to(T)) * factor.to(T) * slope
                has_edge = tiles.has_edge(piece, pieces, RAGGED) & RAGGED
                values = tl.where(counted, values, 0)
                tiles.store(
                    out, out_start, out_step, tile, row < rows, values, has_edge, OUT_VECTOR
                )
            piece += 1
    tl.store(row_loss + row, product(scale, nan_unless(is_defined, loss)), row < rows)
