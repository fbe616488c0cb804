"""The Numba kernel: one row at a time, in float64 whatever the storage type."""

import math
from typing import Any, Final

import numpy as np

from fused_xent._backends.jit_primitives import (
    F32,
    I32,
    I64,
    Pointer,
    compiled,
    doubles,
    entry_point,
    exponentiate,
    floats,
    int32s,
    int64s,
    largest,
    load,
    store,
    total,
)
from fused_xent._problem import GRADIENT, LOG_SOFTMAX, Array

# Arrays are given by address, which is 0 for one that is absent. Steps are in elements.
_MATRIX: Final = [("address", "i8"), ("code", "i8"), ("step", "i8")]
_UNIT: Final = [("inverse", "f8"), ("high", "f8"), ("low", "f8")]
TASK: Final = np.dtype(
    [(name, _MATRIX) for name in ("logits", "probabilities", "out", "hessian")]
    + [(name, _UNIT) for name in ("temperature", "half_softcap")]
    + [(name, "f8") for name in ("softcap", "smoothing", "z_loss", "scale", "hessian_scale")]
    + [(name, "i8") for name in ("classes", "output", "has_labels", "vanishes", "weight")]
    + [(name, "i8") for name in ("logsumexp", "entropy", "prediction")]
)
# The rows of `geometry`: the batch shape, then each matrix's strides in bytes.
_SHAPE, _LOGITS, _PROBABILITIES, _OUT, _HESSIAN = range(5)
SCRATCH_ROWS: Final = 4


@entry_point
def decode_labels(
    address: int,
    code: int,
    classes: int,
    ignores: bool,
    ignored: int,
    labels: Array,
    weights: Array,
) -> int:
    """Fill `labels`, and zero the weights of ignored rows. Return the first bad row, or -1."""
    for row in range(len(labels)):
        if code in (I32, I64):
            label = int32s(address)[row] if code == I32 else int64s(address)[row]
        else:
            value = floats(address)[row] if code == F32 else doubles(address)[row]
            if not (-(2.0**63) <= value < 2.0**63 and value == np.floor(value)):
                return row
            label = np.int64(value)
        if ignores and label == ignored:
            label = weights[row] = 0
        elif not 0 <= label < classes:
            return row
        labels[row] = label
    return -1


@compiled()
def _row_address(matrix: Any, geometry: Pointer, which: int, axes: int, row: int) -> Any:
    address = matrix.address
    for axis in range(axes - 1, 0, -1):
        row, index = divmod(row, geometry[axis])
        address += index * geometry[which * axes + axis]
    return address + row * geometry[which * axes]


@compiled()
def _first_largest(values: Pointer, n: int) -> int:
    best = 0
    for c in range(n):
        if values[c] != values[c]:
            return c
        if values[c] > values[best]:
            best = c
    return best


@compiled()
def _apply_softcap(task: Any, z: Pointer, slopes: Pointer) -> None:
    for c in range(task.classes):
        slopes[c] = -abs(z[c])
    exponentiate(slopes, task.classes, 0.0, task.half_softcap, task.logits.code)
    for c in range(task.classes):
        decay = slopes[c]
        if math.isinf(z[c]):
            slopes[c] = 1
        else:
            slopes[c] = 4 * decay / (1 + decay) ** 2
            z[c] = task.softcap * math.tanh(z[c] / task.softcap)


@compiled()
def _total_without(values: Pointer, n: int, left_out: int) -> float:
    kept, values[left_out] = values[left_out], 0
    found = total(values, n)
    values[left_out] = kept
    return found


@compiled()
def _fill_masses(task: Any, label: int, a: Pointer) -> None:
    """Turn the probabilities in `a`, or the label, into the target masses."""
    keep, share = 1 - task.smoothing, task.smoothing / task.classes
    if task.has_labels:
        for c in range(task.classes):
            a[c] = share
        a[label] += keep
    else:
        for c in range(task.classes):
            a[c] = keep * a[c] + share
    if task.weight:
        weight = doubles(task.weight)
        for c in range(task.classes):
            a[c] *= weight[c]


@compiled()
def _weighted_gap(weights: Pointer, z: Pointer, top: float, n: int, terms: Pointer) -> float:
    for c in range(n):
        terms[c] = 0.0 if weights[c] == 0 else weights[c] * (top - z[c])
    return total(terms, n)


@compiled()
def _solve_row(task: Any, row: int, label: int, weight: float, scratch: Any) -> Any:
    """From logits in `z` and probabilities in `a`, to the output in `z` and the Hessian in `side`.

    Returns the row's loss before its weight.
    """
    z, a, side, terms = scratch
    n, inverse = task.classes, task.temperature.inverse
    has_loss = task.output == GRADIENT
    has_masses = has_loss and (task.smoothing != 0 or not task.has_labels)
    if task.prediction:
        int64s(task.prediction)[row] = _first_largest(z, n)
    if task.softcap:
        _apply_softcap(task, z, side)
    top = largest(z, n)

    if has_masses:
        _fill_masses(task, label, a)
        mass, gap = total(a, n), _weighted_gap(a, z, top, n, terms)
    else:
        mass = doubles(task.weight)[label] if task.weight else 1.0
        gap = 0.0 if mass == 0 else mass * (top - z[label])
    if task.entropy or task.output == LOG_SOFTMAX:
        for c in range(n):
            terms[c] = z[c]
    exponentiate(z, n, top, task.temperature, task.logits.code)

    # A top class that stands alone is kept out of the sums, in which the others would vanish.
    rest, lone = total(z, n) - 1, -1
    if rest < 1:
        lone = 0
        while z[lone] != 1:
            lone += 1
        rest = _total_without(z, n, lone)
    to_p, log_total = 1 / (1 + rest), math.log1p(rest)
    lse = top * inverse + log_total
    if task.logsumexp:
        doubles(task.logsumexp)[row] = lse
    if task.entropy:
        spread = _weighted_gap(z, terms, top, n, terms)
        doubles(task.entropy)[row] = log_total + spread * to_p * inverse
    if not has_loss:
        for c in range(n):
            z[c] = (
                (terms[c] - top) * inverse - log_total
                if task.output == LOG_SOFTMAX
                else z[c] * to_p
            )
        return 0.0

    loss, pull = mass * log_total + gap * inverse, 0.0
    if task.z_loss:
        pull = 2 * task.z_loss * lse
        loss += pull / 2 * lse
    if not task.out.address:
        return loss

    if task.hessian.address:
        curvature = weight * task.hessian_scale
        for c in range(n):
            p = z[c] * to_p
            others = rest * to_p if c == lone else 1 - p
            side[c] = curvature * p * (others * (mass + pull) + 2 * task.z_loss * p)
    scale = weight * task.scale
    factor = scale * to_p * (mass + pull)
    if has_masses:
        for c in range(n):
            z[c] = z[c] * factor - a[c] * scale
        if lone >= 0:
            z[lone] = scale * to_p * (_total_without(a, n, lone) + pull - a[lone] * rest)
    else:
        for c in range(n):
            z[c] *= factor
        z[label] = scale * to_p * (pull - mass * rest) if label == lone else z[label] - mass * scale
    if task.softcap:
        for c in range(n):
            z[c] *= side[c]
    return loss


@entry_point
def solve_rows(
    tasks: Array,
    geometry: Array,
    labels: Array,
    weights: Array,
    losses: Array,
    memory: Array,
    first: int,
    end: int,
) -> None:
    task = tasks[0]
    n, axes, where = task.classes, geometry.shape[1], int64s(np.int64(geometry.ctypes.data))
    base = np.int64(memory.ctypes.data)
    scratch = doubles(base), doubles(base + 8 * n), doubles(base + 16 * n), doubles(base + 24 * n)
    z, a, side, _ = scratch
    x, q, out, hessian = task.logits, task.probabilities, task.out, task.hessian
    for row in range(first, end):
        if weights[row] != 0:
            load(_row_address(x, where, _LOGITS, axes, row), x.code, x.step, n, z)
            if q.address:
                load(
                    _row_address(q, where, _PROBABILITIES, axes, row),
                    q.code,
                    q.step,
                    n,
                    a,
                )
            losses[row] = weights[row] * _solve_row(task, row, labels[row], weights[row], scratch)
        if out.address:
            if weights[row] == 0 or task.vanishes:
                for c in range(n):
                    z[c] = 0
                    if hessian.address:
                        side[c] = 0
            store(z, n, _row_address(out, where, _OUT, axes, row), out.code, out.step)
        if hessian.address:
            address = _row_address(hessian, where, _HESSIAN, axes, row)
            store(side, n, address, hessian.code, hessian.step)
