"""The measure stage: each thread follows the maximum of its own classes, and sums against that."""

import triton
import triton.language as tl
from triton.language import constexpr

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
from fused_xent._backends.triton.operands import Operands
from fused_xent._backends.triton.statistics import Statistics
from fused_xent._backends.triton.tiles import Stretch, Tile, own_max, own_sum


@triton.jit
def _add_tile(
    measured: Statistics, given: Operands, tile: Tile, TILING: constexpr, WORK: constexpr
) -> Statistics:
    T: constexpr = WORK.dtype
    exists, unit = given.rows.exists, given.options.temperature
    z = operands.read_logits(given, tile, exists, not WORK.writes, TILING, WORK)[0]
    top = larger(measured.max, own_max(z))
    if TILING.loops:
        measured = statistics.raise_max(measured, top, unit, WORK)
    shifted = z - top
    if WORK.form == "logsumexp":  # This has a limit at +inf, where the softmax has none.
        shifted = tl.where(z == top, 0, shifted)
    e = exp(shifted, unit, WORK.is_quick)
    total = measured.total + own_sum(e)
    below_top = measured.below_top + own_sum(tl.where(shifted == 0, 0, e))
    spread, gap = measured.spread, measured.gap
    pivot_mass, other_mass = measured.pivot_mass, measured.other_mass
    if WORK.has_entropy:
        spread -= own_sum(product(e, shifted))

    a = operands.target_mass(given, tile, exists, not WORK.writes, TILING, T)
    if WORK.has_even_mass:
        gap -= own_sum(tl.where(tile.inside, tl.sum(shifted * a, 3, keep_dims=True), 0))
        other_mass += own_sum(tl.where(tile.inside, a * TILING.vector, tl.zeros_like(top)))
    elif WORK.has_mass:
        largest = number(1, WORK.mass_type)
        if given.weight is not None:
            # Relative to the largest weight no sum overflows. The masses are float64.
            w = tl.where(tile.inside, operands.class_weights(given, tile, TILING, T), 0)
            size = own_max(tl.abs(w))
            size = tl.where((size > 2.0**-100) & (size < INFINITY), size, 1)
            a, largest = a * (w * (1 / size)), size.to(WORK.mass_type)
        a = tl.where(tile.inside, a, 0)
        is_pivot = operands.is_label(given, tile, TILING) if WORK.has_labels else shifted == 0
        gap -= own_sum(product(a, shifted)) * largest
        pivot_mass += own_sum(tl.where(is_pivot, a, 0)) * largest
        other_mass += own_sum(tl.where(is_pivot, 0, a)) * largest
    return Statistics(
        top, measured.label_logit, total, below_top, spread, gap, pivot_mass, other_mass
    )


@triton.jit
def measure(given: Operands, stretch: Stretch, TILING: constexpr, WORK: constexpr) -> Statistics:
    logits, options, measured = given.logits, given.options, statistics.of_nothing(TILING, WORK)
    measured = tiles.sweep(_add_tile, measured, given, stretch, False, TILING, WORK)
    label = given.rows.label - given.first_class
    has_label = (label >= 0) & (label < stretch.classes)
    at = logits.pointer + logits.start + (label if logits.step is None else label * logits.step)
    label_logit = widen(tl.load(at, has_label, -INFINITY), WORK.dtype)
    if WORK.has_softcap:
        label_logit = softcap(label_logit, options.cap, options.half_cap)[0]
    return statistics.merge_lanes(measured, label_logit, options.temperature, WORK)
