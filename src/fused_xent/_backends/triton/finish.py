"""The finish stage: from statistics to losses and coefficients, and the losses' total."""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import (
    exp,
    inverse_power,
    log1p,
    make_unit,
    nan_unless,
    number,
)
from fused_xent._backends.triton.statistics import merge_parts, product


@triton.jit
def _emit(column: tensor, row: tensor, rows: tensor, counted: tensor, values: tensor) -> None:
    if column is not None:
        tl.store(column + row, tl.where(counted, values, 0), row < rows)


@triton.jit
def _conclude(
    loss: tensor,
    inverse_divisor: tensor,
    total: tensor,
    denominator: tensor,
    normalizer: tensor,
    divisor: tensor,
    OWN_DENOMINATOR: constexpr,
) -> None:
    if normalizer is not None:
        denominator = tl.load(normalizer).to(float64)
    elif not OWN_DENOMINATOR:
        denominator = number(divisor, float64)
    tl.store(loss, nan_unless(denominator != 0, total / denominator))
    # An infinite denominator must not turn the gradient to 0, which would hide it.
    inverse = 1 / (denominator + (denominator - denominator))
    tl.store(inverse_divisor, tl.where(denominator == 0, 0, inverse))


@tiles.kernel
def finish(
    statistics: tensor,
    coefficients: tensor,
    row_loss: tensor,
    logsumexp: tensor,
    entropy: tensor,
    prediction: tensor,
    sums: tensor,
    loss: tensor,
    inverse_divisor: tensor,
    normalizer: tensor,
    labels: tensor,
    sample_weight: tensor,
    weight: tensor,
    rows: tensor,
    parts: tensor,
    all_classes: tensor,
    ignore_index: tensor,
    divisor: float64,
    rate: float64,
    high: float64,
    low: float64,
    inverse_temperature: float64,
    keep: float64,
    z_loss: float64,
    gamma_high: float64,
    gamma_low: float64,
    ROWS: constexpr,
    PARTS: constexpr,
    FIELDS: constexpr,
    ENTROPY: constexpr,
    PIVOT_IS_TOP: constexpr,
    OWN_DENOMINATOR: constexpr,
    FORM: constexpr,
) -> None:
    F: constexpr = statistics.dtype.element_ty
    row = tiles.find_rows(1, ROWS, 1)[0]
    label, row_weight = tiles.read_rows(row, rows, labels, sample_weight, ignore_index, all_classes)
    counted, unit = row_weight != 0, make_unit(rate, high, low, F)
    found = merge_parts(statistics, row, rows, 0, parts, unit, PARTS, FIELDS, ENTROPY, PIVOT_IS_TOP)
    # A NaN or +inf has made `rest` NaN. It is -1 in a row of -inf.
    rest = found.rest if FORM == "logsumexp" else nan_unless(found.rest >= 0, found.rest)
    log_total, to_p, per_logit = log1p(rest), 1 / (1 + rest), number(inverse_temperature, F)
    lse = tl.fma(found.max, per_logit, log_total)
    _emit(logsumexp, row, rows, counted, lse)
    _emit(entropy, row, rows, counted, found.spread * to_p * per_logit + log_total)
    if prediction is not None:
        tl.store(prediction + row, -1, (row < rows) & ~counted)

    pivot_mass, other_mass = found.pivot_mass, found.other_mass
    value = (pivot_mass + other_mass) * log_total + found.gap * per_logit
    label_weight, pivot_exp = tl.full(row.shape, 1, F), tl.full(row.shape, 1, F)
    if labels is not None:
        if weight is not None:
            label_weight = tl.load(weight + label, label >= 0, 1).to(F)
        label_mass, shifted = label_weight * number(keep, F), found.label_logit - found.max
        label_loss, pivot_exp = log_total - shifted * per_logit, exp(shifted, unit)
        label_slope = label_mass
        if gamma_high + gamma_low != 0:
            # The odds are p / (1 - p) at the label. The gradient is that of another mass.
            TINY: constexpr = 2.0 ** (1 - F.exponent_bias)
            odds = pivot_exp / tl.maximum(rest + (1 - pivot_exp), number(TINY, F))
            label_mass *= inverse_power(odds, number(gamma_high, F), number(gamma_low, F))
            gamma = number(gamma_high + gamma_low, F)
            label_slope = label_mass + gamma * product(odds, label_loss) * label_mass
        value += product(label_mass, label_loss)
        pivot_mass += label_slope
    if z_loss != 0:
        # In the gradient, the z-loss acts as a mass of 2 z_loss lse that lies on no class.
        half_mass = number(z_loss, F) * lse
        value, other_mass = value + half_mass * lse, other_mass + 2 * half_mass

    if coefficients is not None:
        pivot = (other_mass * pivot_exp - pivot_mass * (rest + (1 - pivot_exp))) * to_p
        kept = found.max, rest, pivot_mass + other_mass, pivot
        for field in tl.static_range(4):
            tl.store(coefficients + field * rows.to(tl.int64) + row, kept[field], row < rows)
    weighted = product(row_weight, value.to(float64))
    _emit(row_loss, row, rows, counted, weighted)
    if loss is not None:
        # A bad label spoils its own row and the loss, and leaves the other rows' gradients.
        shares = product(row_weight, label_weight.to(float64))
        shares = shares if labels is None else tl.where(counted & (label < 0), 1, shares)
        total, denominator = tl.sum(weighted), tl.sum(shares)
        if tl.num_programs(0) == 1:
            _conclude(
                loss, inverse_divisor, total, denominator, normalizer, divisor, OWN_DENOMINATOR
            )
        else:
            tl.store(sums + 2 * tl.program_id(0), total)
            tl.store(sums + 2 * tl.program_id(0) + 1, denominator)


@tiles.kernel
def add_up(
    sums: tensor,
    count: tensor,
    loss: tensor,
    inverse_divisor: tensor,
    normalizer: tensor,
    divisor: float64,
    OWN_DENOMINATOR: constexpr,
) -> None:
    """One program adds the sums of `finish` in a fixed order, so that bits repeat."""
    index, first = tl.arange(0, 1024), tl.zeros([], tl.int32)
    total, denominator = tl.zeros([1024], float64), tl.zeros([1024], float64)
    while first < count:
        at, exists = sums + 2 * (first + index), first + index < count
        total += tl.load(at, exists, 0)
        denominator += tl.load(at + 1, exists, 0)
        first += 1024
    _conclude(
        loss,
        inverse_divisor,
        tl.sum(total),
        tl.sum(denominator),
        normalizer,
        divisor,
        OWN_DENOMINATOR,
    )
