"""The measure stage: each thread follows the maximum of its own classes, and sums against that."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton import operands, statistics, tiles
from fused_xent._backends.triton.arithmetic import (
    INFINITY,
    exp,
    larger,
    number,
    product,
    softcap,
    widen,
)
from fused_xent._backends.triton.operands import Operands, Options
from fused_xent._backends.triton.statistics import Statistics
from fused_xent._backends.triton.tiles import Tile, own_max, own_sum


@triton.jit
def _add_tile(
    found: Statistics,
    z: tensor,
    tile: Tile,
    given: Operands,
    options: Options,
    TILING: constexpr,
    WORK: constexpr,
) -> Statistics:
    T: constexpr = WORK.dtype
    top = larger(found.max, own_max(z))
    found = statistics.raise_max(found, top, options.temperature, WORK)
    shifted = z - top
    if WORK.form == "logsumexp":  # This has a limit at +inf, where the softmax has none.
        shifted = tl.where(z == top, 0, shifted)
    e = exp(shifted, options.temperature, WORK.is_quick)
    total = found.total + own_sum(e)
    below_top = found.below_top + own_sum(tl.where(shifted == 0, 0, e))
    spread, gap = found.spread, found.gap
    pivot_mass, other_mass = found.pivot_mass, found.other_mass
    if WORK.has_entropy:
        spread -= own_sum(product(e, shifted))

    a = operands.target_mass(given, options, tile, given.rows.exists, TILING, T, TILING.reads_once)
    inside = tiles.inside(tile, TILING)
    if WORK.has_even_mass:
        gap -= own_sum(tl.where(inside, shifted * a, 0))
        other_mass += own_sum(tl.broadcast(inside, z)[0].to(tl.int32)).to(T) * a
    elif WORK.has_mass:
        largest = number(1, WORK.mass_type)
        if given.weight is not None:
            # Relative to the largest weight no sum overflows. The masses are float64.
            w = tl.where(inside, operands.class_weights(given, tile, T, TILING), 0)
            size = own_max(tl.abs(w))
            size = tl.where((size > 2.0**-100) & (size < INFINITY), size, 1)
            a, largest = a * (w * (1 / size)), size.to(WORK.mass_type)
        a = tl.where(inside, a, 0)
        is_pivot = operands.is_label(given, tile, TILING) if WORK.has_labels else shifted == 0
        gap -= own_sum(product(a, shifted)) * largest
        pivot_mass += own_sum(tl.where(is_pivot, a, 0)) * largest
        other_mass += own_sum(tl.where(is_pivot, 0, a)) * largest
    return Statistics(top, found.label_logit, total, below_top, spread, gap, pivot_mass, other_mass)


@triton.jit
def measure(
    given: Operands,
    options: Options,
    piece: tensor,
    end: tensor,
    TILING: constexpr,
    WORK: constexpr,
) -> Statistics:
    T: constexpr = WORK.dtype
    rows, logits, found = given.rows, given.logits, statistics.of_nothing(TILING, WORK)
    if TILING.rows == 1 and TILING.loops:
        end = tl.where(tl.sum(rows.weight) == 0, piece, end)
    while piece < end:
        tile = tiles.place(given.lead, piece, given.classes, TILING)
        z = tiles.load(
            logits, tile, rows.exists, TILING.logits_vector, T, TILING.reads_once, TILING
        )
        z = tiles.without_neighbours(z, tile, TILING)
        if WORK.has_softcap:
            z = softcap(z, options.cap, options.half_cap)[0]
        found = _add_tile(found, z, tile, given, options, TILING, WORK)
        piece += 1

    label = rows.label - given.first_class
    has_label = (label >= 0) & (label < given.classes)
    at = logits.pointer + logits.start + (label if logits.step is None else label * logits.step)
    label_logit = widen(tl.load(at, has_label, 0.0), T)
    if WORK.has_softcap:
        label_logit = softcap(label_logit, options.cap, options.half_cap)[0]
    label_logit = tl.where(has_label, label_logit, -INFINITY)
    return statistics.merge_lanes(found, label_logit, options.temperature, WORK)
