"""The write stage: from logits and their rows' coefficients to the gradient.

In place, each value is stored by the program that loaded it. What a vector takes in of a
neighbouring row may be half written, and is never used.
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import operands, tiles
from fused_xent._backends.triton.arithmetic import exp, log1p, number, softcap
from fused_xent._backends.triton.finish import LONE, Coefficients
from fused_xent._backends.triton.operands import Operands, Options
from fused_xent._backends.triton.tiles import Matrix


@triton.jit
def write(
    out: Matrix,
    hessian: Matrix,
    given: Operands,
    options: Options,
    kept: Coefficients,
    counted: tensor,
    scale: tensor,
    gradient_scale: tensor,
    first: tensor,
    piece: tensor,
    TILING: constexpr,
    WORK: constexpr,
) -> None:
    """It goes backwards from `piece`, because what was measured last is still in the cache."""
    T: constexpr = WORK.dtype
    exists, top, rest = given.rows.exists, kept.max.to(T), kept.rest.to(T)
    # Short rows are read without waiting to learn whether they count.
    wanted = counted if TILING.rows == 1 else exists
    to_p, per_logit = 1 / (1 + rest), number(options.inverse_temperature, float64)
    curvature = scale * (per_logit * per_logit)
    scale *= gradient_scale
    factor, at_pivot = (scale * (kept.mass * to_p)).to(T), (scale * kept.pivot).to(T)
    while piece > first:
        piece -= 1
        tile = tiles.place(given.lead, piece, given.classes, TILING)
        z = tiles.load(given.logits, tile, wanted, TILING.logits_vector, T, True, TILING)
        if WORK.has_softcap:
            z, slope = softcap(z, options.cap, options.half_cap)
        e = exp(z - top, options.temperature, WORK.is_quick)
        is_lone_top = (z == top) & (rest < LONE)
        if hessian.pointer is not None:
            p = e * to_p
            others = tl.where(is_lone_top, rest * to_p, 1 - p) * (curvature * kept.mass).to(T)
            values = p * (others + p * (2 * number(options.z_loss, float64) * curvature).to(T))
            tiles.store(
                hessian, tile, exists, tl.where(counted, values, 0), TILING.hessian_vector, TILING
            )

        if WORK.form == "log_softmax":
            values = z - top - log1p(rest)
        elif WORK.form == "softmax":
            values = e * to_p
        else:
            values = e * factor
            if WORK.has_mass:
                a = operands.target_mass(given, options, tile, wanted, TILING, T, True)
                if given.weight is not None:
                    a *= operands.class_weights(given, tile, T, TILING)
                values = tl.fma(e, factor, a * -scale.to(T))
            is_pivot = operands.is_label(given, tile, TILING) if WORK.has_labels else is_lone_top
            values = tl.where(is_pivot, at_pivot, values)
            if WORK.has_softcap:
                values *= slope
            values = tl.where(counted, values, 0)
        tiles.store(out, tile, exists, values, TILING.out_vector, TILING)
