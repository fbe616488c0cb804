"""The stages of the cross-entropy, for classes on the last axis.

A framework may differentiate them, so each step is arranged for its derivative too: a confident
class stays out of the sums, and no branch that is not taken can turn a 0 into NaN.

A row's pivot is the class whose gradient could cancel: its label, or else its top class. A class's
gap is its distance below the row's maximum, over the temperature. `options` holds those fields of
CrossEntropy that are turned on, as numbers or as arrays without axes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple, TypeAlias

Data: TypeAlias = Any  # an array or a tensor
Options: TypeAlias = Mapping[str, Any]

# Below this `rest`, the top class is alone: no other has e = 1.
LONE_TOP_REST: Final = 0.9


class Statistics(NamedTuple):
    """Here e = exp(-gap), and a is the target mass from probabilities and smoothing."""

    max: Data
    rest: Data  # sum(e) - 1
    pivot_gap: Data
    other_exps: Data  # sum(e) without the pivot
    pivot_mass: Data  # a at the pivot
    other_mass: Data  # sum(a) without the pivot
    gap: Data  # sum(a * gap)


class Finished(NamedTuple):
    """The gradient is p * mass - a over the temperature, with `at_pivot` for that at the pivot."""

    loss: Data
    mass: Data
    at_pivot: Data


def product(xp: Any, mass: Data, gap: Data) -> Data:
    """No mass on a masked class costs nothing."""
    return mass * xp.where((mass == 0) & xp.isinf(gap), 0, gap)


def softcap(xp: Any, x: Data, cap: Data, stop_gradient: Callable[[Data], Data]) -> Data:
    """The value comes from tanh, and the slope from a sigmoid, which is exact in the tails."""
    u = xp.where(xp.isinf(x), 0, x) / cap
    sign = xp.where(u < 0, -2, 2)
    tail = xp.exp(-sign * u)
    sloped = -sign * tail / (1 + tail)
    value = xp.tanh(stop_gradient(u)) + (sloped - stop_gradient(sloped))
    return xp.where(xp.isinf(x), x, cap * value)


def softcap_slope(xp: Any, x: Data, cap: Data) -> Data:
    return xp.where(xp.isinf(x), 1, xp.cosh(x / cap) ** -2)


def measure(
    xp: Any,
    top: Data,
    gaps: Data,
    is_pivot: Data,
    pivot_gap: Data,
    masses: Data | None,
    is_top: Data | None = None,
) -> Statistics:
    """Without `is_top`, which costs a pass, `rest` is only as exact as the pivot's own term."""
    exps = xp.where(is_pivot if is_top is None else is_top, 0, xp.exp(-gaps)).sum(-1)
    if is_top is None:
        rest, other_exps = exps + xp.expm1(-pivot_gap), exps
    else:
        rest, other_exps = exps, exps - xp.expm1(-pivot_gap)
    pivot_mass = other_mass = gap = xp.zeros_like(rest)
    if masses is not None:
        pivot_mass = xp.where(is_pivot, masses, 0).sum(-1)
        other_mass = xp.where(is_pivot, 0, masses).sum(-1)
        gap = product(xp, masses, gaps).sum(-1)
    return Statistics(top, rest, pivot_gap, other_exps, pivot_mass, other_mass, gap)


def _focal_factor(xp: Any, rows: Statistics, log_total: Data, others: Data, gamma: Data) -> Data:
    """(1 - p[label])**gamma, from the exponentials of the other classes."""
    # Where p is small, the derivative of a difference of logarithms would cancel.
    is_low, p = rows.pivot_gap > 0.1, xp.exp(-rows.pivot_gap - log_total)
    logarithm = xp.where(is_low, xp.log1p(-xp.where(is_low, p, 0)), xp.log(others) - log_total)
    # The infinite loss of a masked label must not reach the factor's derivative.
    return xp.where(rows.pivot_gap == math.inf, 1, xp.exp(gamma * logarithm))


def finish(xp: Any, rows: Statistics, label_weight: Data | None, options: Options) -> Finished:
    """`label_weight` is None if the targets are probabilities."""
    log_total, pivot_exp = xp.log1p(rows.rest), xp.exp(-rows.pivot_gap)
    pivot_mass, other_mass = rows.pivot_mass, rows.other_mass
    loss = (pivot_mass + other_mass) * log_total + rows.gap
    if label_weight is not None:
        label_loss = rows.pivot_gap + log_total
        label_mass = slope = label_weight * (1 - options.get("label_smoothing", 0))
        if (gamma := options.get("focal_gamma")) is not None:
            others = xp.clip(rows.other_exps, xp.finfo(rows.rest.dtype).tiny, None)
            label_mass = label_mass * _focal_factor(xp, rows, log_total, others, gamma)
            # The gradient is that of another mass. The odds are p / (1 - p) at the label.
            slope = label_mass * (1 + gamma * product(xp, pivot_exp / others, label_loss))
        loss, pivot_mass = loss + product(xp, label_mass, label_loss), pivot_mass + slope
    if (z_loss := options.get("z_loss")) is not None:
        # In the gradient, the z-loss acts as a mass of 2 z_loss lse that lies on no class.
        logsumexp = rows.max / options.get("temperature", 1) + log_total
        half_mass = z_loss * logsumexp
        loss, other_mass = loss + half_mass * logsumexp, other_mass + 2 * half_mass
    at_pivot = (other_mass * pivot_exp - pivot_mass * rows.other_exps) / (1 + rows.rest)
    return Finished(loss, pivot_mass + other_mass, at_pivot)
