"""The write stage: from logits and their rows' coefficients to the gradient."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import operands, tiles
from fused_xent._backends.triton.arithmetic import exp, log1p, number
from fused_xent._backends.triton.finish import LONE, Coefficients
from fused_xent._backends.triton.operands import Operands, Output
from fused_xent._backends.triton.tiles import Stretch, Tile


class _Context(NamedTuple):
    given: Operands
    out: Output
    kept: Coefficients


@triton.jit
def _write_tile(
    unused: tensor, context: _Context, tile: Tile, TILING: constexpr, WORK: constexpr
) -> tensor:
    T: constexpr = WORK.dtype
    given, out, kept = context.given, context.out, context.kept
    exists, counted, options = given.rows.exists, out.counted, given.options
    # A row that does not count is not read. With these, it gets zeros.
    top, rest = tl.where(counted, kept.max.to(T), 0), kept.rest.to(T)
    to_p, scale = 1 / (1 + rest), out.gradient_scale
    factor = tl.where(counted, (scale * (kept.mass * to_p)).to(T), 0)
    at_pivot = tl.where(counted, (scale * kept.pivot).to(T), 0)

    z, slope = operands.read_logits(given, tile, counted, True, TILING, WORK)
    e = exp(z - top, options.temperature, WORK.is_quick)
    is_lone_top = (z == top) & (rest < LONE)
    if out.hessian.pointer is not None:
        p, per_logit = e * to_p, number(options.inverse_temperature, float64)
        curvature = out.scale * (per_logit * per_logit)
        others = tl.where(is_lone_top, rest * to_p, 1 - p) * (curvature * kept.mass).to(T)
        values = p * (others + p * (2 * number(options.z_loss, float64) * curvature).to(T))
        values = tl.where(counted, values, 0)
        tiles.store(out.hessian, tile, exists, values, TILING.hessian_vector, TILING)

    if WORK.form == "log_softmax":
        values = z - top - log1p(rest)
    elif WORK.form == "softmax":
        values = e * to_p
    else:
        values = e * factor
        if WORK.has_mass:
            a = operands.target_mass(given, tile, counted, True, TILING, T)
            if given.weight is not None:
                a *= operands.class_weights(given, tile, TILING, T)
            values = tl.fma(e, factor, tl.where(counted, a * -scale.to(T), 0))
        is_pivot = operands.is_label(given, tile, TILING) if WORK.has_labels else is_lone_top
        values = tl.where(is_pivot, at_pivot, values)
        if WORK.has_softcap:
            values *= slope
    tiles.store(out.grad, tile, exists, values, TILING.out_vector, TILING)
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
    """It goes backwards, because what was measured last is still in the cache."""
    context = _Context(given, out, Coefficients(kept[0], kept[1], kept[2], kept[3]))
    tiles.sweep(_write_tile, stretch.first, context, stretch, True, TILING, WORK)
