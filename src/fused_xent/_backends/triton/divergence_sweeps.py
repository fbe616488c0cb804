"""The divergence's kernel.

A class's log ratio needs sums over its row, so one program takes its rows through four sweeps. They
go back and forth, so that each begins with what is still in the cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import (
    INFINITY,
    Unit,
    excess,
    exp,
    larger,
    log1p,
    lowest_like,
    make_unit,
    nan_unless,
    number,
    product,
    softcap,
)
from fused_xent._backends.triton.divergence_terms import Ratios, exact_difference, terms
from fused_xent._backends.triton.finish import LONE
from fused_xent._backends.triton.tiles import Matrix, own_max, own_sum, row_max, row_start, row_sum


class _Pair(NamedTuple):
    student: Matrix
    teacher: Matrix
    counted: tensor
    lead: tensor  # where the rows begin in the matrix that the tiles follow
    classes: tensor
    pieces: tensor
    temperature: Unit
    cap: tensor
    half_cap: Unit
    teacher_cap: tensor
    teacher_half_cap: Unit
    teacher_share: tensor
    student_share: tensor


class _Softmaxes(NamedTuple):
    student_max: tensor
    teacher_max: tensor
    to_p: tensor  # 1 over the student's total, or NaN if either side has none
    to_t: tensor


@triton.jit
def _read(
    pair: _Pair, piece: tensor, IS_LAST_USE: constexpr, TILING: constexpr, WORK: constexpr
) -> tuple[tensor, tensor, tensor, tiles.Tile]:
    """Return both sides' capped logits, -inf outside the classes, and the student's slopes."""
    tile = tiles.place(pair.lead, piece, pair.classes, TILING)
    s = tiles.load(
        pair.student, tile, pair.counted, TILING.logits_vector, WORK.dtype, IS_LAST_USE, TILING
    )
    t = tiles.load(
        pair.teacher, tile, pair.counted, TILING.other_vector, WORK.dtype, IS_LAST_USE, TILING
    )
    s, t = tiles.without_neighbours(s, tile, TILING), tiles.without_neighbours(t, tile, TILING)
    slope = number(1, WORK.dtype)
    if WORK.has_softcap:
        s, slope = softcap(s, pair.cap, pair.half_cap)
    if WORK.has_teacher_softcap:
        t = softcap(t, pair.teacher_cap, pair.teacher_half_cap)[0]
    return s, t, slope, tile


@triton.jit
def _find_maxima(pair: _Pair, TILING: constexpr, WORK: constexpr) -> tuple[tensor, tensor, tensor]:
    """Return both sides' maxima, and the student's logit at the teacher's top class."""
    at_top = tiles.own_zero(TILING, WORK.dtype) - INFINITY
    student_max, teacher_max, piece = lowest_like(at_top), lowest_like(at_top), pair.pieces * 0
    while piece < pair.pieces:
        s, t, _, _ = _read(pair, piece, False, TILING, WORK)
        top = larger(teacher_max, own_max(t))
        at_top = tl.where(top == teacher_max, at_top, -INFINITY)
        at_top, teacher_max = larger(at_top, own_max(tl.where(t == top, s, -INFINITY))), top
        student_max = larger(student_max, own_max(s))
        piece += 1
    top = row_max(teacher_max)
    return row_max(student_max), top, row_max(tl.where(teacher_max == top, at_top, -INFINITY))


@triton.jit
def _find_ratios(
    pair: _Pair, per_logit: tensor, TILING: constexpr, WORK: constexpr
) -> tuple[_Softmaxes, Ratios]:
    T: constexpr = WORK.dtype
    student_max, teacher_max, at_top = _find_maxima(pair, TILING, WORK)
    # Beyond this a row is far from its teacher, and the gain is not used.
    to_gain = 1 / tl.maximum(exp(at_top - student_max, pair.temperature), 2.0**-60)
    top_difference, top_lost = exact_difference(at_top, teacher_max)
    zeros, piece = tiles.own_zero(TILING, float64), pair.pieces
    student_total, teacher_total, gain = zeros, zeros, zeros
    while piece > 0:
        piece -= 1
        s, t, _, _ = _read(pair, piece, False, TILING, WORK)
        student_e = exp(s - student_max, pair.temperature, WORK.is_quick)
        teacher_e = exp(t - teacher_max, pair.temperature, WORK.is_quick)
        difference, lost = exact_difference(s, t)
        d = ((difference - top_difference) + (lost - top_lost)) * per_logit
        near = teacher_e * (d + excess(d, d))
        gains = tl.where(tl.abs(d) < 0.5, near, tl.fma(student_e, to_gain, -teacher_e))
        student_total += own_sum(student_e).to(float64)
        teacher_total += own_sum(teacher_e).to(float64)
        gain += own_sum(gains).to(float64)
    student_total, teacher_total = row_sum(student_total).to(T), row_sum(teacher_total).to(T)
    shift = tl.log(student_total / teacher_total)
    is_near = tl.abs((student_max - at_top) * per_logit + shift) < 0.5
    ratios = Ratios(
        tl.where(is_near, 0, student_max),
        tl.where(is_near, 0, teacher_max),
        tl.where(is_near, top_difference, 0),
        tl.where(is_near, top_lost, 0),
        tl.where(is_near, log1p(row_sum(gain).to(T) / teacher_total), shift),
        per_logit,
    )
    # A NaN or +inf has made a total NaN. In a row of -inf it is 0.
    to_p = nan_unless((student_total >= 0.5) & (teacher_total >= 0.5), 1 / student_total)
    return _Softmaxes(student_max, teacher_max, to_p, 1 / teacher_total), ratios


@triton.jit
def _terms(
    s: tensor, t: tensor, pair: _Pair, found: _Softmaxes, ratios: Ratios, WORK: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Return the classes' terms, u and p, and whether each is the student's lone top class."""
    p = exp(s - found.student_max, pair.temperature, WORK.is_quick) * found.to_p
    q = exp(t - found.teacher_max, pair.temperature, WORK.is_quick) * found.to_t
    term, u = terms(s, t, p, q, ratios, pair.teacher_share, pair.student_share, WORK)
    return term, u, p, (found.to_p > 1 / (1 + LONE)) & (s == found.student_max)


@triton.jit
def _add_terms(
    pair: _Pair, found: _Softmaxes, ratios: Ratios, TILING: constexpr, WORK: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Return the loss, the sum of u, and the gradient at a lone top class."""
    zeros, piece = tiles.own_zero(TILING, float64), pair.pieces * 0
    loss, all_u, lower_u, lower_p = zeros, zeros, zeros, zeros
    while piece < pair.pieces:
        s, t, _, _ = _read(pair, piece, False, TILING, WORK)
        term, u, p, is_top = _terms(s, t, pair, found, ratios, WORK)
        loss += own_sum(term).to(float64)
        all_u += own_sum(u).to(float64)
        lower_u += own_sum(tl.where(is_top, 0, u)).to(float64)
        lower_p += own_sum(tl.where(is_top, 0, p)).to(float64)
        piece += 1
    is_defined, all_u = found.to_p == found.to_p, row_sum(all_u)
    all_u = nan_unless(is_defined, all_u + (all_u - all_u))
    # The gradient sums to 0. That finds it at a lone top class without cancelling.
    top_gradient = (row_sum(lower_p) * all_u - row_sum(lower_u)).to(WORK.dtype)
    return nan_unless(is_defined, row_sum(loss)), all_u.to(WORK.dtype), top_gradient


@tiles.kernel
def divergence(
    logits: tensor,
    logits_outer: tensor,
    logits_inner: tensor,
    logits_step: tensor,
    other: tensor,
    other_outer: tensor,
    other_inner: tensor,
    other_step: tensor,
    out: tensor,
    out_outer: tensor,
    out_inner: tensor,
    out_step: tensor,
    row_scale: tensor,
    upstream: tensor,
    row_loss: tensor,
    kept: tensor,
    rows: tensor,
    inner: tensor,
    classes: tensor,
    pieces: tensor,
    parts: tensor,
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
    TILING: constexpr,
    WORK: constexpr,
) -> None:
    """`other` is the teacher. Without `row_loss`, only the last sweep runs, from what was `kept`."""
    T: constexpr = WORK.dtype
    row, part = tiles.find_rows(parts, TILING)
    exists, size = row < rows, rows.to(tl.int64)
    scale, per_logit = tl.load(row_scale + row, exists, 0), number(inverse_temperature, T)
    student = Matrix(logits, row_start(row, rows, inner, logits_outer, logits_inner), logits_step)
    grad = Matrix(out, row_start(row, rows, inner, out_outer, out_inner), out_step)
    pair = _Pair(
        student,
        Matrix(other, row_start(row, rows, inner, other_outer, other_inner), other_step),
        scale != 0,
        student.start if out is None else grad.start,
        classes,
        pieces,
        make_unit(rate, high, low),
        cap,
        make_unit(cap_rate, cap_high, cap_low),
        teacher_cap,
        make_unit(teacher_cap_rate, teacher_cap_high, teacher_cap_low),
        number(teacher_share, T),
        number(student_share, T),
    )
    if row_loss is not None:
        found, ratios = _find_ratios(pair, per_logit, TILING, WORK)
        loss, all_u, top_gradient = _add_terms(pair, found, ratios, TILING, WORK)
        tl.store(row_loss + row, product(scale, loss), exists)
        if kept is not None:
            for i in tl.static_range(4):
                tl.store(kept + i * size + row, found[i], exists)
            for i in tl.static_range(5):
                tl.store(kept + (4 + i) * size + row, ratios[i], exists)
            tl.store(kept + 9 * size + row, all_u, exists)
            tl.store(kept + 10 * size + row, top_gradient, exists)
    else:
        k = [tl.load(kept + i * size + row, exists, 0) for i in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10)]
        found, all_u, top_gradient = _Softmaxes(k[0], k[1], k[2], k[3]), k[9], k[10]
        ratios = Ratios(k[4], k[5], k[6], k[7], k[8], per_logit)

    if out is not None:
        factor = scale * number(gradient_scale, float64)
        if upstream is not None:
            factor *= tl.load(upstream).to(float64)
        tl.debug_barrier()  # In place, no thread may write while another still sums.
        first, piece = tiles.find_pieces(part, pieces, pieces, TILING)
        while piece > first:
            piece -= 1
            s, t, slope, tile = _read(pair, piece, True, TILING, WORK)
            _, u, p, is_top = _terms(s, t, pair, found, ratios, WORK)
            values = tl.where(is_top, top_gradient, tl.fma(p, -all_u, u)) * factor.to(T) * slope
            values = tl.where(pair.counted, values, 0)
            tiles.store(grad, tile, exists, values, TILING.out_vector, TILING)
