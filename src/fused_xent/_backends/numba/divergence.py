"""The Numba kernel of the divergence. _formulas/divergence.py has the same in NumPy."""

import math
from typing import Final

import numpy as np

from fused_xent._backends.numba.arithmetic import apply_softcap, exponentiate, largest, total
from fused_xent._backends.numba.primitives import (
    F64,
    MATRIX,
    UNIT,
    Pointer,
    Record,
    compiled,
    doubles,
    entry_point,
    int64s,
    load,
    row_address,
    store,
)
from fused_xent._backends.protocol import Array
from fused_xent._formulas.cross_entropy import LONE_TOP_REST
from fused_xent._formulas.divergence import NEAR

TASK: Final = np.dtype(
    [(name, MATRIX) for name in ("logits", "teacher", "out")]
    + [(name, UNIT) for name in ("temperature", "half_softcap", "half_teacher_softcap")]
    + [(name, "f8") for name in ("softcap", "teacher_softcap", "teacher_share", "student_share")]
    + [("scale", "f8"), ("classes", "i8"), ("zero_derivatives", "i8")]
)
# The doubles that a thread needs for each class.
PLANES: Final = 6
_SERIES: Final = tuple(1 / math.factorial(k) for k in range(15, 1, -1))
_TINY: Final = np.finfo(np.float64).tiny


@compiled()
def _excess(x: float, expm1: float) -> float:
    """exp(x) - 1 - x."""
    series = 0.0
    for coefficient in _SERIES:
        series = series * x + coefficient
    return series * x * x if abs(x) < NEAR else expm1 - x


@compiled()
def _exact_difference(a: float, b: float) -> tuple[float, float]:
    difference = a - b
    taken = difference - a
    lost = (a - (difference - taken)) - (b + taken)
    return difference, lost if lost == lost else 0.0


@compiled()
def _gap(a: float, b: float, top: tuple[float, float]) -> float:
    difference, lost = _exact_difference(a, b)
    return (difference - top[0]) + (lost - top[1])


@compiled()
def _terms(task: Record, r: float, gap: float, p: float, t: float) -> tuple[float, float]:
    x, larger = -abs(r), p if r > 0 else t
    ratio, shortfall = math.exp(x), -math.expm1(x)
    if task.teacher_share == 0 or task.student_share == 0:
        is_reverse, term = task.student_share == 0, _excess(x, -shortfall)
        if (r > 0) != is_reverse:
            term = larger * (
                -x * shortfall - term if x > -NEAR else shortfall + (ratio * x if ratio else 0)
            )
        elif x != -np.inf:
            term *= larger
        elif math.isfinite(gap):  # No class is masked: r alone has overflowed.
            term = larger * task.temperature.inverse * abs(gap)
        if is_reverse:
            return term, 0.0 if r == -np.inf else term if r == np.inf else p * r
        return term, larger * (shortfall if r > 0 else -shortfall)
    larger_share, smaller_share = task.teacher_share, task.student_share
    larger_share, smaller_share, ratio = (
        smaller_share if r > 0 else larger_share,
        larger_share if r > 0 else smaller_share,
        max(ratio, _TINY),
    )
    above, below = (
        smaller_share * shortfall / (larger_share + smaller_share * ratio),
        larger_share * shortfall / ratio,
    )
    log_above, log_below = math.log1p(above), math.log1p(below)
    term = larger_share * _excess(-log_above, -smaller_share * shortfall) + smaller_share * (
        ratio * _excess(log_below, below)
    )
    return larger * term, task.student_share * p * (log_above if r > 0 else -log_below)


@compiled()
def _exponentials(task: Record, z: Pointer, e: Pointer) -> tuple[float, float]:
    """Return the maximum, and their sum."""
    n, top = task.classes, largest(z, task.classes)
    for c in range(n):
        e[c] = z[c]
    exponentiate(e, n, top, task.temperature, F64, e)
    return top, total(e, n)


@compiled()
def _run_row(task: Record, s: Pointer, t: Pointer, e: Pointer, u: Pointer, terms: Pointer) -> float:
    """Return the loss, and leave the gradient in `u`."""
    n, per_logit = task.classes, task.temperature.inverse
    student_max, student_total = _exponentials(task, s, e)
    teacher_max, teacher_total = _exponentials(task, t, u)
    at_top = -np.inf
    for c in range(n):
        at_top = s[c] if t[c] == teacher_max else at_top
    top_gap, shift = (student_max - at_top) * per_logit, math.log(student_total / teacher_total)
    student_base, teacher_base, difference = student_max, teacher_max, (0.0, 0.0)
    if abs(top_gap + shift) < NEAR:
        student_base, teacher_base, difference = 0.0, 0.0, _exact_difference(at_top, teacher_max)
        to_gain = math.exp(top_gap)
        for c in range(n):
            d = _gap(s[c], t[c], difference) * per_logit
            terms[c] = u[c] * (d + _excess(d, d)) if abs(d) < NEAR else e[c] * to_gain - u[c]
        shift = math.log1p(total(terms, n) / teacher_total)
    for c in range(n):
        gap = _gap(s[c] - student_base, t[c] - teacher_base, difference)
        r = gap * per_logit - shift
        terms[c], u[c] = _terms(
            task, r if r == r else 0.0, gap, e[c] / student_total, u[c] / teacher_total
        )
    undefined, top = 0 * (student_total + teacher_total), -1
    sum_of_u = total(u, n) + undefined
    for c in range(n):
        u[c] -= e[c] * (sum_of_u + 0 * sum_of_u) / student_total
        top = c if e[c] == 1 else top
    if student_total < 1 + LONE_TOP_REST:
        u[top] = 0
        u[top] = 0 * sum_of_u - total(u, n)
    return total(terms, n) + undefined


@entry_point
def run_rows(
    tasks: Array,
    geometry: Array,
    weights: Array,
    losses: Array,
    memory: Array,
    first: int,
    end: int,
) -> None:
    task = tasks[0]
    n, axes, where = task.classes, geometry.shape[1], int64s(np.int64(geometry.ctypes.data))
    base, x, teacher, out = np.int64(memory.ctypes.data), task.logits, task.teacher, task.out
    s, t, e = doubles(base), doubles(base + 8 * n), doubles(base + 16 * n)
    u, terms, slopes = doubles(base + 24 * n), doubles(base + 32 * n), doubles(base + 40 * n)
    for row in range(first, end):
        if weights[row] != 0:
            load(row_address(x, where, 1, axes, row), x.code, x.step, n, s)
            load(row_address(teacher, where, 2, axes, row), teacher.code, teacher.step, n, t)
            if task.teacher_softcap:
                apply_softcap(t, slopes, n, task.teacher_softcap, task.half_teacher_softcap, F64)
            if task.softcap:
                apply_softcap(s, slopes, n, task.softcap, task.half_softcap, F64)
            losses[row] = weights[row] * _run_row(task, s, t, e, u, terms)
        if out.address:
            is_zero, scale = weights[row] == 0 or task.zero_derivatives, weights[row] * task.scale
            for c in range(n):
                u[c] = 0.0 if is_zero else u[c] * (slopes[c] * scale if task.softcap else scale)
            store(u, n, row_address(out, where, 3, axes, row), out.code, out.step)
