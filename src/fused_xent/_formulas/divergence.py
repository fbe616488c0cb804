"""The divergence in whole-array operations, of NumPy for the reference and of torch for devices.

With r = log(p / t), each form is a sum of terms that are never negative, and that an error common
to all r changes only in the second order. docs/mathematics.md derives them.
"""

import math
from typing import Any, Final, NamedTuple

from fused_xent._formulas.cross_entropy import LONE_TOP_REST, Data, softcap_slope
from fused_xent._spec.divergence import Divergence

# Up to this size, series take the place of differences that would cancel.
NEAR: Final = 0.5


class _Side(NamedTuple):
    z: Data
    max: Data
    e: Data
    total: Data


def _sum(terms: Data) -> Data:
    return terms.sum(-1)[..., None]


def _measure(xp: Any, x: Data, cap: float | None, temperature: float) -> _Side:
    z = x if cap is None else xp.where(xp.isinf(x), x, cap * xp.tanh(x / cap))
    top = xp.amax(z, -1)[..., None]
    e = xp.exp((z - top) / temperature)
    return _Side(z, top, e, _sum(e))


def _excess(xp: Any, x: Data, expm1: Data) -> Data:
    """exp(x) - 1 - x."""
    series = 0.0
    for k in range(9 if x.itemsize == 4 else 16, 1, -1):
        series = series * x + 1 / math.factorial(k)
    return xp.where(abs(x) < NEAR, series * x * x, expm1 - x)


def _exact_difference(xp: Any, a: Data, b: Data) -> tuple[Data, Data]:
    """a - b, and what its rounding loses, which counts under a large offset between the sides."""
    difference = a - b
    taken = difference - a
    lost = (a - (difference - taken)) - (b + taken)
    return difference, xp.where(xp.isnan(lost), 0, lost)


def _log_ratios(xp: Any, student: _Side, teacher: _Side, temperature: float) -> tuple[Data, Data]:
    """Return r, and the gap that the temperature divides on the way to it.

    Near the teacher, they come from the differences of the logits and not from two softmaxes.
    """
    at_top = xp.amax(xp.where(teacher.z == teacher.max, student.z, -math.inf), -1)[..., None]
    top_gap, shift = (student.max - at_top) / temperature, xp.log(student.total / teacher.total)
    each = _exact_difference(xp, student.z, teacher.z)
    top = _exact_difference(xp, at_top, teacher.max)
    gap, is_near = (each[0] - top[0]) + (each[1] - top[1]), abs(top_gap + shift) < NEAR
    d = gap / temperature
    gains = xp.where(
        abs(d) < NEAR, teacher.e * xp.expm1(d), student.e * xp.exp(top_gap) - teacher.e
    )
    gap = xp.where(is_near, gap, (student.z - student.max) - (teacher.z - teacher.max))
    r = gap / temperature - xp.where(is_near, xp.log1p(_sum(gains) / teacher.total), shift)
    return xp.where(xp.isnan(r), 0, r), gap  # It is NaN at a class that is masked on both sides.


def _terms(xp: Any, r: Data, gap: Data, p: Data, t: Data, loss: Divergence) -> tuple[Data, Data]:
    """Each class's part of the loss, and u such that the gradient is u - p * sum(u)."""
    x, is_p_larger = -abs(r), r > 0
    larger, ratio, shortfall = xp.where(is_p_larger, p, t), xp.exp(x), -xp.expm1(x)
    teacher_share, student_share = loss.shares
    if teacher_share == 0 or student_share == 0:
        down = _excess(xp, x, -shortfall)
        up = xp.where(
            x > -NEAR, -x * shortfall - down, shortfall + xp.where(ratio == 0, 0, ratio * x)
        )
        is_up = is_p_larger if teacher_share == 0 else ~is_p_larger
        # Either a class is masked, or r alone has overflowed.
        beyond = xp.where(xp.isinf(gap), math.inf, larger / loss.temperature * abs(gap))
        terms = xp.where(is_up, larger * up, xp.where(xp.isinf(x), beyond, larger * down))
        if teacher_share == 0:
            return terms, larger * xp.where(is_p_larger, shortfall, -shortfall)
        return terms, xp.where(xp.isinf(x), xp.where(is_p_larger, beyond, 0), p * r)
    ones = xp.ones_like(r)
    larger_share = xp.where(is_p_larger, student_share * ones, teacher_share * ones)
    smaller_share = xp.where(is_p_larger, teacher_share * ones, student_share * ones)
    ratio = xp.clip(ratio, xp.finfo(r.dtype).tiny, None)
    # These are larger / m - 1 and m / smaller - 1.
    above, below = (
        smaller_share * shortfall / (larger_share + smaller_share * ratio),
        larger_share * shortfall / ratio,
    )
    log_above, log_below = xp.log1p(above), xp.log1p(below)
    terms = larger_share * _excess(xp, -log_above, -smaller_share * shortfall)
    terms = terms + smaller_share * (ratio * _excess(xp, log_below, below))
    return larger * terms, student_share * p * xp.where(is_p_larger, log_above, -log_below)


def divergence_rows(
    xp: Any, logits: Data, teacher_logits: Data, loss: Divergence, with_gradient: bool = True
) -> tuple[Data, Data]:
    """Each row's loss, with the class axis kept, and its gradient. `xp` is NumPy or torch."""
    student = _measure(xp, logits, loss.softcap, loss.temperature)
    teacher = _measure(xp, teacher_logits, loss.teacher_softcap, loss.temperature)
    p, ratios = student.e / student.total, _log_ratios(xp, student, teacher, loss.temperature)
    terms, u = _terms(xp, *ratios, p, teacher.e / teacher.total, loss)
    undefined = 0 * (student.total + teacher.total)
    if not with_gradient:
        return _sum(terms) + undefined, None
    sum_of_u = _sum(u) + undefined
    grad = u - p * (sum_of_u + 0 * sum_of_u)
    # The gradient sums to 0. At a top class that is alone, that finds it without cancelling.
    is_top = (student.z == student.max) & (student.total < 1 + LONE_TOP_REST)
    grad = xp.where(is_top, 0 * sum_of_u - _sum(xp.where(is_top, 0, grad)), grad) / loss.temperature
    if loss.softcap is not None:
        grad = grad * softcap_slope(xp, logits, loss.softcap)
    return _sum(terms) + undefined, grad
