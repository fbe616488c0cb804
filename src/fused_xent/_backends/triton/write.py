"""The write stage: from logits and their rows' coefficients to the gradient.

In place, each value is stored by the program that loaded it. What a vector takes in of a
neighbouring row may be half written, and is never used.
"""

import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import exp, log1p, make_unit, number, quick_exp, softcap
from fused_xent._backends.triton.statistics import LONE


@tiles.kernel
def write(
    coefficients: tensor,
    inverse_divisor: tensor,
    upstream: tensor,
    row_upstream: tensor,
    out: tensor,
    out_outer: tensor,
    out_inner: tensor,
    out_step: tensor,
    hessian: tensor,
    hessian_outer: tensor,
    hessian_inner: tensor,
    hessian_step: tensor,
    logits: tensor,
    logits_outer: tensor,
    logits_inner: tensor,
    logits_step: tensor,
    probabilities: tensor,
    probabilities_outer: tensor,
    probabilities_inner: tensor,
    probabilities_step: tensor,
    labels: tensor,
    sample_weight: tensor,
    weight: tensor,
    rows: tensor,
    inner: tensor,
    classes: tensor,
    first_class: tensor,
    all_classes: tensor,
    ignore_index: tensor,
    pieces: tensor,
    rate: float64,
    high: float64,
    low: float64,
    cap: float64,
    cap_rate: float64,
    cap_high: float64,
    cap_low: float64,
    keep: float64,
    share: float64,
    gradient_scale: float64,
    hessian_scale: float64,
    z_loss: float64,
    T: constexpr,
    ROWS: constexpr,
    CLASSES: constexpr,
    AXIS: constexpr,
    VECTOR: constexpr,
    RAGGED: constexpr,
    LOGITS_VECTOR: constexpr,
    PROBABILITIES_VECTOR: constexpr,
    HESSIAN_VECTOR: constexpr,
    QUICK: constexpr,
    SOFTCAP: constexpr,
    MASS: constexpr,
    FORM: constexpr,
) -> None:
    row, piece = tiles.find_rows(pieces, ROWS, AXIS)
    label, scale = tiles.read_rows(row, rows, labels, sample_weight, ignore_index, all_classes)
    exists, counted = row < rows, scale != 0
    if row_upstream is not None:
        given = tl.load(row_upstream + row, exists, 0).to(float64)
        counted, scale = counted & (given != 0), scale * given
    if inverse_divisor is not None:
        inverse = tl.full(row.shape, tl.load(inverse_divisor), float64)
        counted, scale = counted & (inverse != 0), scale * inverse

    out_start = tiles.row_start(row, rows, inner, out_outer, out_inner)
    tile = tiles.place(out_start, piece, classes, CLASSES, AXIS, VECTOR, RAGGED)
    has_edge = tiles.has_edge(piece, pieces, RAGGED) & RAGGED
    start = tiles.row_start(row, rows, inner, logits_outer, logits_inner)
    z = tiles.load(logits, start, logits_step, tile, counted, LOGITS_VECTOR, T)
    at, size = coefficients + row, rows.to(tl.int64)
    # With zeros for its logits, coefficients and scale, a row that does not count gets zeros.
    top, rest = tl.load(at, counted, 0).to(T), tl.load(at + size, counted, 0).to(T)
    mass, pivot = tl.load(at + 2 * size, counted, 0), tl.load(at + 3 * size, counted, 0)
    if SOFTCAP:
        z, slope = softcap(z, number(cap, T), make_unit(cap_rate, cap_high, cap_low, T))
    e = quick_exp(z - top, rate) if QUICK else exp(z - top, make_unit(rate, high, low, T))
    to_p, is_lone_top = 1 / (1 + rest), (z == top) & (rest < LONE)

    if hessian is not None:
        p, curvature = e * to_p, scale * number(hessian_scale, float64)
        others = tl.where(is_lone_top, rest * to_p, 1 - p) * (curvature * mass).to(T)
        values = p * (others + p * (2 * number(z_loss, float64) * curvature).to(T))
        begin = tiles.row_start(row, rows, inner, hessian_outer, hessian_inner)
        values = tl.where(counted, values, 0)
        tiles.store(hessian, begin, hessian_step, tile, exists, values, has_edge, HESSIAN_VECTOR)

    if FORM == "log_softmax":
        values = z - top - log1p(rest)
    elif FORM == "softmax":
        values = e * to_p
    else:
        scale *= number(gradient_scale, float64)
        if upstream is not None:
            scale *= tl.load(upstream).to(float64)
        scale = tl.where(counted, scale, 0)
        factor = (scale * (mass * to_p)).to(T)
        values = e * factor
        if MASS:
            q = None
            if probabilities is not None:
                begin = tiles.row_start(row, rows, inner, probabilities_outer, probabilities_inner)
                q = tiles.load(
                    probabilities, begin, probabilities_step, tile, counted, PROBABILITIES_VECTOR, T
                )
            a = tiles.target_mass(q, keep, share, T)
            if weight is not None:
                w = tl.load(weight + first_class + tile.first + tile.offset, tile.inside)
                a = tl.where(counted, a * w.to(T), 0)
            values = tl.fma(e, factor, a * -scale.to(T))
        is_pivot = is_lone_top
        if labels is not None:
            is_pivot = tile.offset == tiles.label_offset(label - first_class, tile.first, CLASSES)
        values = tl.where(is_pivot, (scale * pivot).to(T), values)
        if SOFTCAP:
            values *= slope
    tiles.store(out, out_start, out_step, tile, exists, values, has_edge, VECTOR)
