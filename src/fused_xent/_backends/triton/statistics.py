"""The statistics of rows or of their parts: in memory, and merged."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.protocol import LONE_TOP_REST
from fused_xent._backends.triton.arithmetic import INFINITY, Unit, exp, make_unit, number
from fused_xent._backends.triton.tiles import find_rows, kernel

LONE = constexpr(LONE_TOP_REST)


class Statistics(NamedTuple):
    """As in protocol.py. Memory holds the first FIELDS of them, as (fields, rows, parts).

    The pivot is the class whose gradient could cancel: the label, or else the top class.
    """

    max: tensor
    rest: tensor
    label_logit: tensor
    spread: tensor  # sum(e * (max - z)), for the entropy
    gap: tensor
    pivot_mass: tensor
    other_mass: tensor


@triton.jit
def finite_max(values: tensor, AXIS: constexpr) -> tensor:
    """It is finite if all are -inf, and a NaN does not show in it."""
    LOWEST: constexpr = (
        -3.4028234663852886e38 if values.dtype == tl.float32 else -1.7976931348623157e308
    )
    top, lowest = tl.max(values, AXIS, keep_dims=True), number(LOWEST, values.dtype)
    return tl.where(top > lowest, top, lowest)


@triton.jit
def total(terms: tensor, AXIS: constexpr = 1) -> tensor:
    return tl.sum(terms, AXIS, keep_dims=True)


@triton.jit
def product(mass: tensor, gap: tensor) -> tensor:
    """No mass on a masked class costs nothing."""
    return tl.where(mass == 0, 0, mass * gap)


@triton.jit
def save(
    at: tensor,
    size: tensor,
    found: Statistics,
    wanted: tensor,
    FIELDS: constexpr,
    ENTROPY: constexpr,
) -> None:
    for field in tl.static_range(FIELDS):
        if ENTROPY or field != 3:
            tl.store(at + field * size, found[field], wanted)


@triton.jit
def merge_parts(
    statistics: tensor,
    row: tensor,
    rows: tensor,
    first_part: tensor,
    parts: tensor,
    unit: Unit,
    PARTS: constexpr,
    FIELDS: constexpr,
    ENTROPY: constexpr,
    PIVOT_IS_TOP: constexpr,
) -> Statistics:
    part = tl.arange(0, PARTS)[None, :]
    at, size = statistics + row * parts + first_part + part, rows.to(tl.int64) * parts
    exists = (row < rows) & (first_part + part < parts)
    maxima, rests = tl.load(at, exists, -INFINITY), tl.load(at + size, exists, -1)
    top = finite_max(maxima, 1)
    has_top = part == tl.min(tl.where(maxima == top, part, PARTS), 1, keep_dims=True)
    below_top = tl.where(maxima == top, 0, top - maxima)
    totals = (1 + rests) * exp(-below_top, unit)
    rest = total(tl.where(has_top, rests, totals))
    label_logit = tl.max(tl.load(at + 2 * size, exists, -INFINITY), 1, keep_dims=True)
    spread = tl.zeros_like(rest)
    gap, pivot_mass, other_mass = spread, spread, spread
    if ENTROPY:
        spreads = tl.load(at + 3 * size, exists, 0) * exp(-below_top, unit)
        spread = total(spreads + product(totals, below_top))
    if FIELDS > 4:
        pivots, others = tl.load(at + 5 * size, exists, 0), tl.load(at + 6 * size, exists, 0)
        gap = total(tl.load(at + 4 * size, exists, 0) + product(pivots + others, below_top))
        if PIVOT_IS_TOP:
            pivots, others = tl.where(has_top, pivots, 0), others + tl.where(has_top, 0, pivots)
        pivot_mass, other_mass = total(pivots), total(others)
    return Statistics(top, rest, label_logit, spread, gap, pivot_mass, other_mass)


@kernel
def merge(
    merged: tensor,
    statistics: tensor,
    rows: tensor,
    parts: tensor,
    groups: tensor,
    rate: float64,
    high: float64,
    low: float64,
    ROWS: constexpr,
    PARTS: constexpr,
    FIELDS: constexpr,
    ENTROPY: constexpr,
    PIVOT_IS_TOP: constexpr,
) -> None:
    """Makes one part of each PARTS parts."""
    row, group = find_rows(groups, ROWS, 1)
    unit = make_unit(rate, high, low, statistics.dtype.element_ty)
    found = merge_parts(
        statistics, row, rows, group * PARTS, parts, unit, PARTS, FIELDS, ENTROPY, PIVOT_IS_TOP
    )
    save(
        merged + row * groups + group,
        rows.to(tl.int64) * groups,
        found,
        row < rows,
        FIELDS,
        ENTROPY,
    )
