"""The finish stage: from statistics to losses and coefficients, and the losses' total."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import tiles
from fused_xent._backends.triton.arithmetic import (
    exp,
    inverse_power,
    log1p,
    nan_unless,
    number,
    product,
    widen,
)
from fused_xent._backends.triton.operands import Options
from fused_xent._backends.triton.statistics import Statistics
from fused_xent._formulas.cross_entropy import LONE_TOP_REST

LONE = constexpr(LONE_TOP_REST)


class Coefficients(NamedTuple):
    """Before a row's scale, its gradient is p * mass - a, and `pivot` at the pivot."""

    max: tensor
    rest: tensor
    mass: tensor
    pivot: tensor


class Finished(NamedTuple):
    loss: tensor
    logsumexp: tensor
    entropy: tensor
    coefficients: Coefficients


@triton.jit
def finish(
    measured: Statistics, label_weight: tensor, options: Options, WORK: constexpr
) -> Finished:
    T: constexpr = WORK.dtype
    F: constexpr = WORK.mass_type
    # A NaN or +inf has made the total NaN. It is 0 in a row of -inf.
    rest = measured.total - 1
    rest = tl.where((rest >= 0) & (rest < LONE), measured.below_top, rest)
    rest = rest if WORK.form == "logsumexp" else nan_unless(rest >= 0, rest)
    log_total, to_p, per_logit = log1p(rest), 1 / (1 + rest), number(options.inverse_temperature, T)
    lse = tl.fma(measured.max, per_logit, log_total)
    entropy = measured.spread * to_p * per_logit + log_total

    pivot_mass, other_mass = measured.pivot_mass, measured.other_mass
    if WORK.has_even_mass:
        pivot_mass = number(options.share, F)
        other_mass -= pivot_mass
    loss = (pivot_mass + other_mass) * log_total + measured.gap * per_logit
    pivot_exp = tl.full(rest.shape, 1, T)
    if WORK.has_labels:
        label_mass, shifted = (
            label_weight * number(options.keep, F),
            measured.label_logit - measured.max,
        )
        label_loss = log_total - shifted * per_logit
        pivot_exp, label_slope = exp(shifted, options.temperature), label_mass
        gamma_high, gamma_low = number(options.gamma_high, T), number(options.gamma_low, T)
        if gamma_high != 0:
            # The odds are p / (1 - p) at the label. The gradient is that of another mass.
            TINY: constexpr = 2.0 ** (1 - T.exponent_bias)
            odds = pivot_exp / tl.maximum(rest + (1 - pivot_exp), number(TINY, T))
            label_mass *= inverse_power(odds, gamma_high, gamma_low)
            gain = (gamma_high + gamma_low) * product(odds, label_loss)
            label_slope = label_mass + gain * label_mass
        loss += product(label_mass, label_loss)
        pivot_mass += label_slope
    if options.z_loss != 0:
        # In the gradient, the z-loss acts as a mass of 2 z_loss lse that lies on no class.
        half_mass = number(options.z_loss, F) * lse
        loss, other_mass = loss + half_mass * lse, other_mass + 2 * half_mass
    pivot = (other_mass * pivot_exp - pivot_mass * (rest + (1 - pivot_exp))) * to_p
    return Finished(
        loss, lse, entropy, Coefficients(measured.max, rest, pivot_mass + other_mass, pivot)
    )


@triton.jit
def given_denominator(normalizer: tensor, divisor: tensor) -> tensor:
    return number(divisor, float64) if normalizer is None else widen(tl.load(normalizer), float64)


@triton.jit
def invert(denominator: tensor) -> tensor:
    """An infinite denominator must not turn the gradient to 0, which would hide it."""
    return tl.where(denominator == 0, 0, 1 / (denominator + (denominator - denominator)))


@triton.jit
def conclude(
    loss: tensor,
    inverse_divisor: tensor,
    total: tensor,
    denominator: tensor,
    normalizer: tensor,
    divisor: tensor,
    OWN_DENOMINATOR: constexpr,
) -> None:
    if not OWN_DENOMINATOR:
        denominator = given_denominator(normalizer, divisor)
    tl.store(loss, nan_unless(denominator != 0, total / denominator))
    if inverse_divisor is not None:
        tl.store(inverse_divisor, invert(denominator))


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
    """One program adds the sums of the others in a fixed order, so that bits repeat."""
    index, first = tl.arange(0, 4096), tl.zeros([], tl.int32)
    total, denominator = tl.zeros([4096], float64), tl.zeros([4096], float64)
    while first < count:
        at, exists = sums + first + index, first + index < count
        total += tl.load(at, exists, 0)
        denominator += tl.load(at + count, exists, 0)
        first += 4096
    conclude(
        loss,
        inverse_divisor,
        tl.sum(total),
        tl.sum(denominator),
        normalizer,
        divisor,
        OWN_DENOMINATOR,
    )
