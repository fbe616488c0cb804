"""The Numba kernel of the common case: labels, and logits of float32 or float64.

It computes in the logits' own type, on tiles of several rows. Short rows lie across a tile, so that
every loop has many independent elements and vectorises.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from fused_xent._backends.numba.arithmetic import apply_softcap, exponentiate, largest, total
from fused_xent._backends.numba.primitives import (
    F64,
    MATRIX,
    UNIT,
    Pointer,
    Record,
    compiled,
    copy,
    doubles,
    entry_point,
    int64s,
    pointer_into,
    pointer_like,
    row_address,
)
from fused_xent._backends.protocol import Array

# What this kernel reads of a Problem and of its loss. One that uses anything else goes elsewhere.
SERVED_FIELDS: Final = frozenset(
    {"logits", "loss", "threads", "labels", "ignore_index", "weight", "sample_weight"}
    | {"divisor", "grad_scale", "out", "row_loss"}
)
SERVED_OPTIONS: Final = frozenset({"ignore_index", "temperature", "softcap"})

TASK: Final = np.dtype(
    [(name, UNIT) for name in ("temperature", "half_softcap")]
    + [(name, "f8") for name in ("softcap", "scale")]
    + [(name, "i8") for name in ("classes", "labels", "ignored", "weights", "losses")]
    + [(name, MATRIX) for name in ("logits", "out")]
)
# Up to here, transposing rows costs less than the ends of their loops.
_MOST_SHORT_CLASSES: Final = 48
_SHORT_ROWS: Final = 128
# A larger factor may not fit a float32, so it multiplies the row's finished gradient, as a double.
_MOST_SCALE: Final = 2.0**120


class _Rows(NamedTuple):
    start: Pointer
    step: int


def scratch_size(classes: int) -> int:
    """A thread needs a tile, its slopes, and three numbers for each of its rows."""
    return (2 * classes + 3) * (_SHORT_ROWS if classes <= _MOST_SHORT_CLASSES else 1) + 32


@entry_point
def count_labels(labels: int, rows: int, classes: int, ignored: int) -> tuple[int, int]:
    """Return how many are classes that count, and how many are ignored."""
    given, counted, skipped = int64s(labels), 0, 0
    for row in range(rows):
        counted += (given[row] >= 0) & (given[row] < classes) & (given[row] != ignored)
        skipped += given[row] == ignored
    return counted, skipped


@compiled()
def _counts(task: Record, row: int) -> bool:
    """A row whose class has the weight 0 still counts, so that a NaN in it shows."""
    return bool(int64s(task.labels)[row] != task.ignored)


@compiled()
def _weight(task: Record, row: int) -> float:
    return float(doubles(task.weights)[row]) if task.weights else 1.0


@compiled()
def _apply_huge_scale(task: Record, row: int, out: Pointer, start: int) -> None:
    scale = _weight(task, row) * task.scale
    for c in range(task.classes if abs(scale) > _MOST_SCALE else 0):
        out[start + c * task.out.step] *= scale


@compiled()
def _finish(task: Record, row: int, gap: float, e: float, others: float) -> tuple[float, float]:
    """Store the row's loss. Return the factor of its exponentials, and its label's gradient.

    `gap` is the maximum less the label's logit, `e` the label's exponential, and `others` the sum
    of the rest, in which those of a confident row do not vanish.
    """
    weight, whole = _weight(task, row), others + e
    # This is faster than log1p, and as good if the storage is narrower than a double.
    rest = others + (e - 1)
    log_total = math.log1p(rest) if task.logits.code == F64 or rest < 1e-7 else math.log(whole)
    loss = weight * (log_total + (gap * task.temperature.inverse if weight else 0))
    doubles(task.losses)[row] = loss if _counts(task, row) else 0
    scale = weight * task.scale
    factor = (1 if abs(scale) > _MOST_SCALE else scale) / whole
    return factor, -others * factor


@compiled()
def _run_short(task: Record, first: int, rows: int, x: _Rows, out: _Rows, memory: Array) -> None:
    """Class c of row r lies at c * lanes + r. Rows beyond `rows` only fill up a vector."""
    n, labels, lanes = task.classes, int64s(task.labels + 8 * first), (rows + 31) // 32 * 32
    z, slopes = pointer_into(memory, 0), pointer_into(memory, n * lanes)
    tops, sums = pointer_into(memory, 2 * n * lanes), pointer_into(memory, (2 * n + 1) * lanes)
    at_label = pointer_into(memory, (2 * n + 2) * lanes)
    x_step, out_step = task.logits.step, task.out.step
    for c in range(n):
        for r in range(rows):
            z[c * lanes + r] = x.start[r * x.step + c * x_step]
        for r in range(rows, lanes):
            z[c * lanes + r] = 0
    if task.softcap:
        apply_softcap(z, slopes, n * lanes, task.softcap, task.half_softcap, task.logits.code)
    for r in range(lanes):
        tops[r], sums[r] = z[r], 0
    for c in range(1, n):
        for r in range(lanes):
            tops[r] = z[c * lanes + r] if z[c * lanes + r] > tops[r] else tops[r]
    for c in range(n):
        for r in range(lanes):
            z[c * lanes + r] -= tops[r]
    for r in range(rows):
        tops[r] = z[_class_of(task, labels[r]) * lanes + r]
    exponentiate(z, n * lanes, 0.0, task.temperature, task.logits.code)
    for r in range(rows):
        own = _class_of(task, labels[r]) * lanes + r
        at_label[r], z[own] = z[own], 0
    for c in range(n):
        for r in range(lanes):
            sums[r] += z[c * lanes + r]
    for r in range(rows):
        sums[r], at_label[r] = _finish(
            task, first + r, -np.float64(tops[r]), np.float64(at_label[r]), np.float64(sums[r])
        )
    if not task.out.address:
        return
    for c in range(n):
        for r in range(lanes):
            z[c * lanes + r] *= sums[r]
    for r in range(rows):
        z[_class_of(task, labels[r]) * lanes + r] = at_label[r]
    for i in range(n * lanes if task.softcap else 0):
        z[i] *= slopes[i]
    for c in range(n):
        for r in range(rows):
            out.start[r * out.step + c * out_step] = z[c * lanes + r]
    for r in range(rows if task.weights else 0):
        _apply_huge_scale(task, first + r, out.start, r * out.step)
    for r in range(rows):
        for c in range(0 if _counts(task, first + r) else n):
            out.start[r * out.step + c * out_step] = 0


@compiled()
def _class_of(task: Record, label: int) -> int:
    """Any class will do for an ignored row."""
    return 0 if label == task.ignored else label


@compiled()
def _run_long(task: Record, row: int, x: Pointer, out: Pointer, memory: Array) -> None:
    n, label = task.classes, int64s(task.labels)[row]
    z, slopes = pointer_into(memory, 0), pointer_into(memory, n)
    if not _counts(task, row):
        doubles(task.losses)[row] = 0
        for c in range(n if task.out.address else 0):
            out[c * task.out.step] = 0
        return
    copy(x, task.logits.step, n, z, 1)
    if task.softcap:
        apply_softcap(z, slopes, n, task.softcap, task.half_softcap, task.logits.code)
    top = largest(z, n)
    gap = top - z[label]
    exponentiate(z, n, top, task.temperature, task.logits.code)
    e, z[label] = z[label], 0
    factor, at_label = _finish(task, row, gap, np.float64(e), total(z, n))
    if not task.out.address:
        return
    narrow = type(e)(factor)
    if task.out.step == 1 and not task.softcap:
        for c in range(n):
            out[c] = z[c] * narrow
        out[label] = at_label
    else:
        for c in range(n):
            z[c] *= narrow
        z[label] = at_label
        for c in range(n if task.softcap else 0):
            z[c] *= slopes[c]
        copy(z, 1, n, out, task.out.step)
    _apply_huge_scale(task, row, out, 0)


@entry_point
def run_rows(tasks: Array, geometry: Array, memory: Array, first: int, end: int) -> None:
    """`memory` has the type of the logits. `geometry` is that of `row_address`."""
    task, axes, where = tasks[0], geometry.shape[1], int64s(np.int64(geometry.ctypes.data))
    run, row = geometry[0, -1], first
    x_step, out_step = geometry[1, -1] // memory.itemsize, geometry[2, -1] // memory.itemsize
    while row < end:
        x = pointer_like(memory, row_address(task.logits, where, 1, axes, row))
        out = pointer_like(memory, row_address(task.out, where, 2, axes, row))
        if task.classes > _MOST_SHORT_CLASSES:
            _run_long(task, row, x, out, memory)
            row += 1
        else:
            rows = min(_SHORT_ROWS, end - row, run - row % run)
            _run_short(task, row, rows, _Rows(x, x_step), _Rows(out, out_step), memory)
            row += rows
