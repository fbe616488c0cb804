"""The measure stage: each program reduces one piece of some rows against its own maximum.

No program loops, so no sum is long, and a few long rows make as many programs as many short ones.
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import (
    INFINITY,
    Unit,
    exp,
    make_unit,
    number,
    quick_exp,
    softcap,
    widen,
)
from fused_xent._backends.triton.statistics import (
    LONE,
    Statistics,
    finite_max,
    product,
    save,
    total,
)


@triton.jit
def _sums(
    z: tensor,
    inside: tensor,
    unit: Unit,
    rate: tensor,
    even_mass: tensor,
    AXIS: constexpr,
    QUICK: constexpr,
    FORM: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Return max, rest, spread, and the gap of a mass that is the same on every class."""
    if inside is not None:
        z = tl.where(inside, z, -INFINITY)
    top = finite_max(z, AXIS)
    shifted = z - top
    if FORM == "logsumexp":  # This has a limit at +inf, where the softmax has none.
        shifted = tl.where(z == top, 0, shifted)
    e = quick_exp(shifted, rate) if QUICK else exp(shifted, unit)
    # Beside a top class that is alone, the others would vanish in a sum with it.
    rest, others = total(e, AXIS) - 1, total(tl.where(shifted == 0, 0, e), AXIS)
    rest = tl.where((rest >= 0) & (rest < LONE), others, rest)
    spread = -total(product(e, shifted), AXIS)
    if inside is not None:
        shifted = tl.where(inside, shifted, 0)
    return top, rest, spread, total(shifted * -even_mass, AXIS)


@tiles.kernel
def measure(
    statistics: tensor,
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
    T: constexpr,
    ROWS: constexpr,
    CLASSES: constexpr,
    AXIS: constexpr,
    VECTOR: constexpr,
    RAGGED: constexpr,
    PROBABILITIES_VECTOR: constexpr,
    QUICK: constexpr,
    SOFTCAP: constexpr,
    MASS: constexpr,
    FIELDS: constexpr,
    ENTROPY: constexpr,
    FORM: constexpr,
) -> None:
    row, piece = tiles.find_rows(pieces, ROWS, AXIS)
    label, row_weight = tiles.read_rows(row, rows, labels, sample_weight, ignore_index, all_classes)
    counted = row_weight != 0
    start = tiles.row_start(row, rows, inner, logits_outer, logits_inner)
    tile = tiles.place(start, piece, classes, CLASSES, AXIS, VECTOR, RAGGED)
    z = tiles.load(logits, start, logits_step, tile, counted, VECTOR, T)

    # The label's logit is read here, a launch before any program can overwrite it in place.
    own = label - first_class
    at_label = tiles.label_offset(own, tile.first, CLASSES)
    has_label = (at_label >= 0) & (own >= 0) & (own < classes)
    step = 1 if logits_step is None else logits_step
    label_logit = widen(tl.load(logits + start + own * step, has_label), T)
    if SOFTCAP:
        half_cap = make_unit(cap_rate, cap_high, cap_low, T)
        z = softcap(z, number(cap, T), half_cap)[0]
        label_logit = softcap(label_logit, number(cap, T), half_cap)[0]
    label_logit = tl.where(has_label, label_logit, -INFINITY)

    unit, even_mass = make_unit(rate, high, low, T), number(share, T)
    if tiles.has_edge(piece, pieces, RAGGED):
        sums = _sums(z, tile.inside, unit, rate, even_mass, AXIS, QUICK, FORM)
    else:
        sums = _sums(z, None, unit, rate, even_mass, AXIS, QUICK, FORM)
    top, rest, spread, gap = sums  # The compiler drops those that are not saved.
    pivot_mass, other_mass = tl.zeros_like(top), tl.zeros_like(top)
    q = None
    if probabilities is not None:
        begin = tiles.row_start(row, rows, inner, probabilities_outer, probabilities_inner)
        q = tiles.load(
            probabilities, begin, probabilities_step, tile, counted, PROBABILITIES_VECTOR, T
        )
    a = tiles.target_mass(q, keep, share, T)
    if MASS and probabilities is None and weight is None:
        count = tl.minimum(tile.first + CLASSES, classes) - tl.maximum(tile.first, 0)
        pivot_mass = tl.where(has_label, a, 0)
        other_mass = (tl.maximum(count, 0) - has_label.to(tl.int64)).to(T) * a
    elif MASS:
        largest = number(1, statistics.dtype.element_ty)
        if weight is not None:
            # Relative to the largest weight no sum overflows. The statistics are float64.
            w = tl.load(weight + first_class + tile.first + tile.offset, tile.inside, 0).to(T)
            size = finite_max(tl.abs(w), AXIS)
            size = tl.where((size > 2.0**-100) & (size < INFINITY), size, 1)
            a, largest = a * (w * (1 / size)), size.to(float64)
        a = tl.where(tile.inside, a, 0)
        is_pivot = z == top if labels is None else tile.offset == at_label
        gap = total(product(a, top - z), AXIS) * largest
        pivot_mass = total(tl.where(is_pivot, a, 0), AXIS) * largest
        other_mass = total(tl.where(is_pivot, 0, a), AXIS) * largest
    found = Statistics(top, rest, label_logit, spread, gap, pivot_mass, other_mass)
    save(
        statistics + row * pieces + piece,
        rows.to(tl.int64) * pieces,
        found,
        row < rows,
        FIELDS,
        ENTROPY,
    )
