"""The Numba kernel of the common case: labels, and logits of float32 or float64.

It computes in the logits' own type, on tiles of several rows. Short rows lie across a tile, so that
every loop has many independent elements and vectorises.
"""

from typing import Final, NamedTuple

import numba
import numpy as np

from fused_xent._backends.numba.arithmetic import (
    apply_softcap,
    exponentiate,
    largest,
    log1p,
    multiply,
    total,
)
from fused_xent._backends.numba.primitives import (
    MATRIX,
    UNIT,
    Pointer,
    Record,
    advance,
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
    + [
        (name, "i8")
        for name in ("classes", "is_across", "tile_rows", "labels", "ignored", "weights", "losses")
    ]
    + [(name, MATRIX) for name in ("logits", "out")]
)
# Up to here, transposing rows costs less than the ends of their loops. A softcap has more loops.
_MOST_SHORT_CLASSES: Final = 15
_MOST_SHORT_CAPPED: Final = 48
# Classes that lie far apart are slow to gather into a row, and need no transposing.
_MOST_CLASS_MAJOR: Final = 256
_MOST_ROWS: Final = 128
# Four columns of eight bytes a row, in elements of at least four.
_COLUMNS_SIZE: Final = 8 * _MOST_ROWS
_TILE_ELEMENTS: Final = 4096
# A larger factor may not fit a float32, so it multiplies the row's finished gradient, as a double.
_MOST_SCALE: Final = 2.0**120


class _Rows(NamedTuple):
    start: Pointer
    step: int


class _Columns(NamedTuple):
    """Numbers for each row of a tile. `_finish` turns the last two into its coefficients."""

    counted: Pointer  # a list of the rows that count
    gap: Pointer  # the maximum less the label's logit
    others: Pointer  # the sum of the exponentials without the label's, and then their factor
    at_label: Pointer  # the label's exponential, and then its gradient


def choose_tile(logits: Array, has_softcap: bool) -> tuple[bool, int]:
    """Return whether rows lie across a tile, and how many it holds."""
    classes = logits.shape[-1]
    row_step, class_step = map(abs, (0, *logits.strides)[-2:])
    is_class_major = 0 < row_step < class_step != logits.itemsize and logits.shape[-2] >= 4
    most_short = _MOST_SHORT_CAPPED if has_softcap else _MOST_SHORT_CLASSES
    if classes <= (_MOST_CLASS_MAJOR if is_class_major else most_short):
        return True, _MOST_ROWS
    return False, max(1, min(_MOST_ROWS, _TILE_ELEMENTS // classes))


def scratch_size(classes: int, tile_rows: int) -> int:
    """A thread needs its columns, a tile, the tile's slopes, and two numbers for each row."""
    return _COLUMNS_SIZE + (2 * classes + 2) * tile_rows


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
def _class_of(task: Record, row: int) -> int:
    """Any class will do for an ignored row."""
    return int(int64s(task.labels)[row]) if _counts(task, row) else 0


@compiled()
def _finish(task: Record, first: int, rows: int, columns: _Columns) -> None:
    """Store the rows' losses. A confident row's others do not vanish in a sum with the label."""
    losses, weights = doubles(task.losses + 8 * first), doubles(task.weights + 8 * first)
    has_weights, inverse, common_scale = task.weights != 0, task.temperature.inverse, task.scale
    for r in range(rows):
        rest = columns.others[r] + (columns.at_label[r] - 1)
        losses[r] = log1p(rest) + (rest - rest)
    for r in range(rows):
        weight, others = weights[r] if has_weights else 1.0, columns.others[r]
        losses[r] = weight * (losses[r] + (columns.gap[r] * inverse if weight else 0))
        scale = weight * common_scale
        factor = (1 if abs(scale) > _MOST_SCALE else scale) / (others + columns.at_label[r])
        columns.others[r], columns.at_label[r] = factor, -others * factor


@compiled()
def _mend_rows(task: Record, first: int, rows: int, out: _Rows) -> None:
    """Zero the ignored rows, and apply the scales that `_finish` left out."""
    classes = task.classes if task.out.address else 0
    for r in range(rows):
        if not _counts(task, first + r):
            doubles(task.losses)[first + r] = 0
            for c in range(classes):
                out.start[r * out.step + c * task.out.step] = 0
        elif task.weights:
            scale = doubles(task.weights)[first + r] * task.scale
            for c in range(classes if abs(scale) > _MOST_SCALE else 0):
                out.start[r * out.step + c * task.out.step] *= scale


@compiled()
def _run_short(
    task: Record, first: int, rows: int, x: _Rows, out: _Rows, columns: _Columns, memory: Array
) -> None:
    """Class c of row r lies at c * lanes + r. Rows beyond `rows` only fill up a vector."""
    n, lanes = task.classes, (rows + 31) // 32 * 32
    z, slopes = pointer_into(memory, 0), pointer_into(memory, n * lanes)
    tops, sums = pointer_into(memory, 2 * n * lanes), pointer_into(memory, (2 * n + 1) * lanes)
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
        columns.gap[r] = -z[_class_of(task, first + r) * lanes + r]
    exponentiate(z, n * lanes, 0.0, task.temperature, task.logits.code, z)
    for r in range(rows):
        place = _class_of(task, first + r) * lanes + r
        columns.at_label[r], z[place] = z[place], 0
    for c in range(n):
        for r in range(lanes):
            sums[r] += z[c * lanes + r]
    for r in range(rows):
        columns.others[r] = sums[r]
    _finish(task, first, rows, columns)
    if not task.out.address:
        return
    for r in range(rows):
        sums[r] = columns.others[r]
    for c in range(n):
        for r in range(lanes):
            z[c * lanes + r] *= sums[r]
    for r in range(rows):
        z[_class_of(task, first + r) * lanes + r] = columns.at_label[r]
    for i in range(n * lanes if task.softcap else 0):
        z[i] *= slopes[i]
    for c in range(n):
        for r in range(rows):
            out.start[r * out.step + c * out_step] = z[c * lanes + r]


@compiled()
def _run_long(
    task: Record, first: int, rows: int, x: _Rows, out: _Rows, columns: _Columns, memory: Array
) -> None:
    """Each pass takes all rows before the next begins, so that their latencies overlap."""
    n, code, unit = task.classes, task.logits.code, task.temperature
    z, slopes = _Rows(pointer_into(memory, 0), n), pointer_into(memory, n * rows)
    count = 0
    for r in range(rows):
        columns.counted[count] = r
        count += _counts(task, first + r)
    counted = numba.carray(columns.counted, count)
    if task.logits.step != 1 or task.softcap:
        for r in counted:
            copy(advance(x.start, r * x.step), task.logits.step, n, advance(z.start, r * n), 1)
        x = z
    if task.softcap and count:
        apply_softcap(z.start, slopes, n * rows, task.softcap, task.half_softcap, code)
    for r in counted:
        row = advance(x.start, r * x.step)
        columns.others[r] = largest(row, n)
        columns.gap[r] = columns.others[r] - row[_class_of(task, first + r)]
    for r in counted:
        e = advance(z.start, r * n)
        exponentiate(advance(x.start, r * x.step), n, columns.others[r], unit, code, e)
    for r in counted:
        place = r * n + _class_of(task, first + r)
        columns.at_label[r], z.start[place] = z.start[place], 0
    for r in counted:
        columns.others[r] = total(advance(z.start, r * n), n)
    _finish(task, first, rows, columns)
    if not task.out.address:
        return
    is_direct = task.out.step == 1 and not task.softcap
    to = out if is_direct else z
    for r in counted:
        row = advance(to.start, r * to.step)
        multiply(advance(z.start, r * n), n, columns.others[r], row)
        row[_class_of(task, first + r)] = columns.at_label[r]
        for c in range(n if task.softcap else 0):
            row[c] *= slopes[r * n + c]
        if not is_direct:
            copy(row, 1, n, advance(out.start, r * out.step), task.out.step)


@entry_point
def run_rows(tasks: Array, geometry: Array, memory: Array, first: int, end: int) -> None:
    """`memory` has the type of the logits. `geometry` is that of `row_address`."""
    task, axes, where = tasks[0], geometry.shape[1], int64s(np.int64(geometry.ctypes.data))
    run, row = geometry[0, -1], first
    x_step, out_step = geometry[1, -1] // memory.itemsize, geometry[2, -1] // memory.itemsize
    start = doubles(np.int64(memory.ctypes.data))
    gap, others = advance(start, _MOST_ROWS), advance(start, 2 * _MOST_ROWS)
    columns = _Columns(
        int64s(np.int64(memory.ctypes.data)), gap, others, advance(others, _MOST_ROWS)
    )
    tile = memory[_COLUMNS_SIZE:]
    while row < end:
        x = _Rows(pointer_like(memory, row_address(task.logits, where, 1, axes, row)), x_step)
        out = _Rows(pointer_like(memory, row_address(task.out, where, 2, axes, row)), out_step)
        rows = min(task.tile_rows, end - row, run - row % run)
        if task.is_across:
            _run_short(task, row, rows, x, out, columns, tile)
        else:
            _run_long(task, row, rows, x, out, columns, tile)
        _mend_rows(task, row, rows, out)
        row += rows
