"""The statistics of parts of rows: in memory, and merged."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import INFINITY, Unit, exp, lowest_like, product


class Statistics(NamedTuple):
    """In the notation of protocol.py. Memory holds the first few, as (fields, rows, parts).

    The pivot is the class whose gradient could cancel: the label, or else the top class.
    """

    max: tensor
    label_logit: tensor
    total: tensor  # sum(e)
    below_top: tensor  # the same without the top classes, beside which it could vanish
    spread: tensor  # sum(e * (max - z)), for the entropy
    gap: tensor
    pivot_mass: tensor
    other_mass: tensor


@triton.jit
def of_nothing(TILING: constexpr, WORK: constexpr) -> Statistics:
    zero = tiles.own_zero(TILING, WORK.dtype)
    mass = zero.to(WORK.mass_type)
    return Statistics(lowest_like(zero), zero - INFINITY, zero, zero, zero, mass, mass, mass)


@triton.jit
def raise_max(measured: Statistics, top: tensor, unit: Unit, WORK: constexpr) -> Statistics:
    """The same classes, measured against a maximum that may be higher."""
    has_top = measured.max == top
    rise = tl.where(has_top, 0, top - measured.max)
    shrink = exp(-rise, unit, WORK.is_quick)
    total = measured.total * shrink
    spread, gap = measured.spread, measured.gap
    pivot_mass, other_mass = measured.pivot_mass, measured.other_mass
    if WORK.has_entropy:
        spread = spread * shrink + product(total, rise)
    if WORK.has_mass:
        gap += product(pivot_mass + other_mass, rise)
        if not WORK.has_labels:
            other_mass += tl.where(has_top, 0, pivot_mass)
            pivot_mass = tl.where(has_top, pivot_mass, 0)
    below_top = tl.where(has_top, measured.below_top, total)
    return Statistics(
        top, measured.label_logit, total, below_top, spread, gap, pivot_mass, other_mass
    )


@triton.jit
def merge_lanes(parts: Statistics, label_logit: tensor, unit: Unit, WORK: constexpr) -> Statistics:
    top = tiles.row_max(parts.max)
    parts = raise_max(parts, top, unit, WORK)
    spread = tiles.row_sum(parts.spread) if WORK.has_entropy else tl.zeros_like(top)
    gap = tl.zeros(top.shape, WORK.mass_type)
    pivot_mass, other_mass = gap, gap
    if WORK.has_mass:
        gap, pivot_mass = tiles.row_sum(parts.gap), tiles.row_sum(parts.pivot_mass)
        other_mass = tiles.row_sum(parts.other_mass)
    total, below_top = tiles.row_sum(parts.total), tiles.row_sum(parts.below_top)
    return Statistics(top, label_logit, total, below_top, spread, gap, pivot_mass, other_mass)


@triton.jit
def save(
    pointer: tensor,
    at: tensor,
    size: tensor,
    measured: Statistics,
    wanted: tensor,
    TILING: constexpr,
    WORK: constexpr,
) -> None:
    FIELDS: constexpr = WORK.fields
    for field in tl.static_range(FIELDS):
        tiles.store_rows(pointer + field * size, at, measured[field], wanted, TILING)


@triton.jit
def _load(
    at: tensor, size: tensor, wanted: tensor, nothing: Statistics, FIELD: constexpr, WORK: constexpr
) -> tensor:
    value = nothing[FIELD]
    if WORK.fields > FIELD:
        value = tl.where(wanted, tl.load(at + FIELD * size, wanted).to(value.dtype), value)
    return value


@triton.jit
def merge_saved(
    at: tensor, size: tensor, wanted: tensor, unit: Unit, TILING: constexpr, WORK: constexpr
) -> Statistics:
    """Each lane reads one part."""
    nothing = of_nothing(TILING, WORK)
    parts = Statistics(
        _load(at, size, wanted, nothing, 0, WORK),
        _load(at, size, wanted, nothing, 1, WORK),
        _load(at, size, wanted, nothing, 2, WORK),
        _load(at, size, wanted, nothing, 3, WORK),
        _load(at, size, wanted, nothing, 4, WORK),
        _load(at, size, wanted, nothing, 5, WORK),
        _load(at, size, wanted, nothing, 6, WORK),
        _load(at, size, wanted, nothing, 7, WORK),
    )
    return merge_lanes(parts, tiles.row_max(parts.label_logit), unit, WORK)
