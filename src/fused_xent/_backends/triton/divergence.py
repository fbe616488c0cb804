"""The stages of a divergence.

A class's log ratio needs sums over its row, so one program measures its rows in three sweeps. They
go back and forth, so that each begins with what is still in the cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import operands, tiles
from fused_xent._backends.triton.arithmetic import (
    INFINITY,
    excess,
    exp,
    larger,
    log1p,
    lowest_like,
    nan_unless,
    number,
    softcap,
)
from fused_xent._backends.triton.divergence_terms import (
    Ratios,
    exact_difference,
    gap_between,
    terms,
)
from fused_xent._backends.triton.finish import LONE
from fused_xent._backends.triton.operands import Operands, Output
from fused_xent._backends.triton.tiles import Stretch, Tile, own_max, own_sum, row_max, row_sum


class _Maxima(NamedTuple):
    student: tensor
    teacher: tensor
    at_top: tensor  # the student's logit at the teacher's top class


class _Totals(NamedTuple):
    student: tensor
    teacher: tensor
    gain: tensor  # the teacher's exponentials times expm1 of the differences


class _Softmaxes(NamedTuple):
    student_max: tensor
    teacher_max: tensor
    to_p: tensor  # 1 over the student's total, or NaN if either side has none
    to_t: tensor
    ratios: Ratios


class _Sums(NamedTuple):
    loss: tensor
    u: tensor
    lower_u: tensor  # this and the next leave out the student's lone top class
    lower_p: tensor


@triton.jit
def _read(
    given: Operands,
    tile: Tile,
    wanted: tensor,
    IS_LAST_USE: constexpr,
    TILING: constexpr,
    WORK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Return both sides' capped logits, and the student's slopes."""
    s, slope = operands.read_logits(given, tile, wanted, IS_LAST_USE, TILING, WORK)
    t = tiles.load(given.other, tile, wanted, TILING.other_vector, s.dtype, IS_LAST_USE, TILING)
    if WORK.has_teacher_softcap:
        t = softcap(t, given.options.teacher_cap, given.options.teacher_half_cap)[0]
    return s, t, slope


@triton.jit
def _find_maxima(
    so_far: _Maxima, given: Operands, tile: Tile, TILING: constexpr, WORK: constexpr
) -> _Maxima:
    s, t, _ = _read(given, tile, given.rows.exists, False, TILING, WORK)
    top = larger(so_far.teacher, own_max(t))
    at_top = tl.where(top == so_far.teacher, so_far.at_top, -INFINITY)
    at_top = larger(at_top, own_max(tl.where(t == top, s, -INFINITY)))
    return _Maxima(larger(so_far.student, own_max(s)), top, at_top)


@triton.jit
def _add_totals(
    so_far: _Totals,
    context: "tuple[Operands, _Maxima]",
    tile: Tile,
    TILING: constexpr,
    WORK: constexpr,
) -> _Totals:
    given, maxima = context
    unit = given.options.temperature
    # Beyond this a row is far from its teacher, and the gain is not used.
    to_gain = 1 / tl.maximum(exp(maxima.at_top - maxima.student, unit), 2.0**-60)
    top_difference, top_lost = exact_difference(maxima.at_top, maxima.teacher)
    s, t, _ = _read(given, tile, given.rows.exists, False, TILING, WORK)
    student_e = exp(s - maxima.student, unit, WORK.is_quick)
    teacher_e = exp(t - maxima.teacher, unit, WORK.is_quick)
    d = gap_between(s, t, top_difference, top_lost, WORK)
    d *= number(given.options.inverse_temperature, d.dtype)
    near = teacher_e * (d + excess(d, d))
    gains = tl.where(tl.abs(d) < 0.5, near, tl.fma(student_e, to_gain, -teacher_e))
    return _Totals(
        so_far.student + own_sum(student_e).to(float64),
        so_far.teacher + own_sum(teacher_e).to(float64),
        so_far.gain + own_sum(gains).to(float64),
    )


@triton.jit
def _find_softmaxes(
    given: Operands, stretch: Stretch, TILING: constexpr, WORK: constexpr
) -> _Softmaxes:
    T: constexpr = WORK.dtype
    none, zero = tiles.own_zero(TILING, T) - INFINITY, tiles.own_zero(TILING, float64)
    of_lanes = _Maxima(lowest_like(none), lowest_like(none), none)
    of_lanes = tiles.sweep(_find_maxima, of_lanes, given, stretch, False, TILING, WORK)
    student_max, teacher_max = row_max(of_lanes.student), row_max(of_lanes.teacher)
    at_top = row_max(tl.where(of_lanes.teacher == teacher_max, of_lanes.at_top, -INFINITY))

    context = given, _Maxima(student_max, teacher_max, at_top)
    totals = tiles.sweep(
        _add_totals, _Totals(zero, zero, zero), context, stretch, True, TILING, WORK
    )
    student_total, teacher_total = row_sum(totals.student).to(T), row_sum(totals.teacher).to(T)
    shift = tl.log(student_total / teacher_total)
    per_logit = number(given.options.inverse_temperature, T)
    is_near = tl.abs((student_max - at_top) * per_logit + shift) < 0.5
    difference, lost = exact_difference(tl.where(is_near, at_top, student_max), teacher_max)
    shift = tl.where(is_near, log1p(row_sum(totals.gain).to(T) / teacher_total), shift)
    ratios = Ratios(difference, lost, shift)
    # A NaN or +inf has made a total NaN. In a row of -inf it is 0.
    to_p = nan_unless((student_total >= 0.5) & (teacher_total >= 0.5), 1 / student_total)
    return _Softmaxes(student_max, teacher_max, to_p, 1 / teacher_total, ratios)


@triton.jit
def _terms(
    s: tensor,
    t: tensor,
    given: Operands,
    softmaxes: _Softmaxes,
    NEEDS_TERM: constexpr,
    WORK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Return the classes' terms, u and p, and whether each is the student's lone top class."""
    p = exp(s - softmaxes.student_max, given.options.temperature, WORK.is_quick) * softmaxes.to_p
    q = exp(t - softmaxes.teacher_max, given.options.temperature, WORK.is_quick) * softmaxes.to_t
    term, u = terms(s, t, p, q, softmaxes.ratios, given.options, NEEDS_TERM, WORK)
    return term, u, p, (softmaxes.to_p > 1 / (1 + LONE)) & (s == softmaxes.student_max)


@triton.jit
def _add_terms(
    sums: _Sums,
    context: "tuple[Operands, _Softmaxes]",
    tile: Tile,
    TILING: constexpr,
    WORK: constexpr,
) -> _Sums:
    given, softmaxes = context
    s, t, _ = _read(given, tile, given.rows.exists, not WORK.writes, TILING, WORK)
    term, u, p, is_top = _terms(s, t, given, softmaxes, True, WORK)
    return _Sums(
        sums.loss + own_sum(term).to(float64),
        sums.u + own_sum(u).to(float64),
        sums.lower_u + own_sum(tl.where(is_top, 0, u)).to(float64),
        sums.lower_p + own_sum(tl.where(is_top, 0, p)).to(float64),
    )


@triton.jit
def measure(
    given: Operands, stretch: Stretch, TILING: constexpr, WORK: constexpr
) -> tuple[tensor, tuple[tensor, ...]]:
    """Return the loss, and what `write` needs."""
    softmaxes, zero = _find_softmaxes(given, stretch, TILING, WORK), tiles.own_zero(TILING, float64)
    sums = _Sums(zero, zero, zero, zero)
    sums = tiles.sweep(_add_terms, sums, (given, softmaxes), stretch, False, TILING, WORK)
    is_defined, u, r = softmaxes.to_p == softmaxes.to_p, row_sum(sums.u), softmaxes.ratios
    u = nan_unless(is_defined, u + (u - u))
    # The gradient sums to 0. That finds it at a lone top class without cancelling.
    at_top = (row_sum(sums.lower_p) * u - row_sum(sums.lower_u)).to(WORK.dtype)
    kept = (
        softmaxes[0],
        softmaxes[1],
        softmaxes[2],
        softmaxes[3],
        r[0],
        r[1],
        r[2],
        u.to(WORK.dtype),
        at_top,
    )
    return nan_unless(is_defined, row_sum(sums.loss)), kept


@triton.jit
def _write_tile(
    unused: tensor,
    context: "tuple[Operands, Output, _Softmaxes, tensor, tensor]",
    tile: Tile,
    TILING: constexpr,
    WORK: constexpr,
) -> tensor:
    given, out, softmaxes, sum_of_u, at_top = context
    s, t, slope = _read(given, tile, out.counted, True, TILING, WORK)
    _, u, p, is_top = _terms(s, t, given, softmaxes, False, WORK)
    values = tl.where(is_top, at_top, tl.fma(p, -sum_of_u, u)) * out.gradient_scale.to(s.dtype)
    values = tl.where(out.counted, values * slope, 0)
    tiles.store(out.grad, tile, given.rows.exists, values, TILING.out_vector, TILING)
    return unused


@triton.jit
def write(
    given: Operands,
    out: Output,
    kept: "tuple[tensor, ...]",
    stretch: Stretch,
    TILING: constexpr,
    WORK: constexpr,
) -> None:
    ratios = Ratios(kept[4], kept[5], kept[6])
    context = given, out, _Softmaxes(kept[0], kept[1], kept[2], kept[3], ratios), kept[7], kept[8]
    tiles.sweep(_write_tile, stretch.first, context, stretch, True, TILING, WORK)
