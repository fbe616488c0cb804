"""The Numba kernel: one row at a time, in float64 whatever the storage type."""

import math
from typing import Final, NamedTuple

import numpy as np

from fused_xent._backends.numba.arithmetic import apply_softcap, exponentiate, largest, total
from fused_xent._backends.numba.primitives import (
    F32,
    I32,
    I64,
    MATRIX,
    UNIT,
    Pointer,
    Record,
    compiled,
    doubles,
    entry_point,
    floats,
    int32s,
    int64s,
    load,
    row_address,
    statistics_at,
    store,
)
from fused_xent._backends.protocol import STATISTICS, Array
from fused_xent._formulas.cross_entropy import LONE_TOP_REST

TASK: Final = np.dtype(
    [(name, MATRIX) for name in ("logits", "probabilities", "out", "hessian")]
    + [(name, UNIT) for name in ("temperature", "half_softcap")]
    + [(name, "f8") for name in ("softcap", "smoothing", "z_loss", "focal_gamma")]
    + [(name, "f8") for name in ("scale", "hessian_scale")]
    + [(name, "i8") for name in ("classes", "first_class", "all_classes", "weight")]
    + [(name, "i8") for name in ("has_labels", "has_loss", "is_log_softmax", "zero_derivatives")]
    + [(name, "i8") for name in ("measured", "statistics", "logsumexp", "entropy", "prediction")]
)
# The rows of `geometry`: the batch shape, then each matrix's strides in bytes.
_SHAPE, _LOGITS, _PROBABILITIES, _OUT, _HESSIAN = range(5)
_STATISTICS_BYTES: Final = STATISTICS.itemsize
_LOWEST: Final = np.finfo(np.float64).min
_TINY: Final = np.finfo(np.float64).tiny


class _Scratch(NamedTuple):
    """A value for each class of one row."""

    z: Pointer  # the logits, then their exponentials, then the output
    a: Pointer  # the probabilities, then the target masses
    side: Pointer  # the softcap's slopes, or the Hessian
    terms: Pointer


def scratch_size(classes: int) -> int:
    """The doubles that a thread needs: a _Scratch, one row's statistics, and a line of padding."""
    return len(_Scratch._fields) * classes + _STATISTICS_BYTES // 8 + 16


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
def _first_largest(values: Pointer, n: int) -> int:
    best = 0
    for c in range(n):
        if values[c] != values[c]:
            return c
        if values[c] > values[best]:
            best = c
    return best


@compiled()
def _total_without(values: Pointer, n: int, left_out: int) -> float:
    kept, values[left_out] = values[left_out], 0
    measured = total(values, n)
    values[left_out] = kept
    return measured


@compiled()
def _has_masses(task: Record) -> bool:
    return bool(task.has_loss and (task.smoothing != 0 or not task.has_labels))


@compiled()
def _fill_masses(task: Record, a: Pointer) -> None:
    keep, share = 1 - task.smoothing, task.smoothing / task.all_classes
    for c in range(task.classes):
        a[c] = share if task.has_labels else keep * a[c] + share
    if task.weight:
        weight = doubles(task.weight + 8 * task.first_class)
        for c in range(task.classes):
            a[c] *= weight[c]


@compiled()
def _weighted_gap(weights: Pointer, z: Pointer, top: float, n: int, terms: Pointer) -> float:
    for c in range(n):
        terms[c] = 0.0 if weights[c] == 0 else weights[c] * (top - z[c])
    return total(terms, n)


@compiled()
def _find_top(e: Pointer, n: int) -> int:
    for c in range(n):
        if e[c] == 1:
            return c
    return -1


@compiled()
def _measure(task: Record, label: int, scratch: _Scratch, measured: Record) -> None:
    """Fill the statistics, and leave the exponentials in `z`."""
    z, a, _, terms = scratch
    n = task.classes
    measured.max = max(largest(z, n), _LOWEST)
    measured.label_logit = (
        z[label - task.first_class] if 0 <= label - task.first_class < n else -np.inf
    )
    measured.mass = measured.gap = measured.low_mass = measured.top_mass = 0
    if _has_masses(task):
        measured.mass, measured.gap = total(a, n), _weighted_gap(a, z, measured.max, n, terms)
    if task.entropy or task.is_log_softmax:
        for c in range(n):
            terms[c] = z[c]
    exponentiate(z, n, measured.max, task.temperature, task.logits.code, z)
    measured.rest = total(z, n) - 1
    # A top class that is alone is kept out of the sums, in which the others would be lost.
    if 0 <= measured.rest < 1:
        top = _find_top(z, n)
        measured.rest = _total_without(z, n, top)
        if _has_masses(task):
            measured.low_mass, measured.top_mass = _total_without(a, n, top), a[top]


class _Finished(NamedTuple):
    loss: float  # before the row's weight
    rest: float
    log_total: float
    label_mass: float  # as it acts in the gradient
    z_mass: float  # what the z-loss adds to the mass that multiplies p in the gradient


@compiled()
def _finish(task: Record, label: int, measured: Record) -> _Finished:
    rest, inverse = measured.rest if measured.rest >= 0 else np.nan, task.temperature.inverse
    log_total, label_mass, z_mass = math.log1p(rest), 0.0, 0.0
    loss = measured.mass * log_total + measured.gap * inverse
    if task.has_labels:
        label_mass = (1 - task.smoothing) * (doubles(task.weight)[label] if task.weight else 1.0)
        label_gap, odds = (measured.max - measured.label_logit) * inverse, 0.0
        if task.focal_gamma:
            # The odds are p / (1 - p) at the label.
            e = math.exp(-label_gap)
            odds = e / max(rest + (1 - e), _TINY)
            label_mass *= (1 + odds) ** -task.focal_gamma
        if label_mass != 0:
            loss += label_mass * (label_gap + log_total)
        if odds != 0:
            label_mass *= 1 + task.focal_gamma * (odds * (label_gap + log_total))
    if task.z_loss:
        lse = measured.max * inverse + log_total
        z_mass = 2 * task.z_loss * lse
        loss += z_mass / 2 * lse
    return _Finished(loss, rest, log_total, label_mass, z_mass)


@compiled()
def _write(
    task: Record, label: int, weight: float, scratch: _Scratch, measured: Record, row: _Finished
) -> None:
    """Turn the exponentials into the output, and fill `side` with the Hessian."""
    z, a, side, terms = scratch
    n, to_p, label = task.classes, 1 / (1 + row.rest), label - task.first_class
    if not task.has_loss:
        top, inverse = measured.max, task.temperature.inverse
        for c in range(n):
            z[c] = (
                (terms[c] - top) * inverse - row.log_total if task.is_log_softmax else z[c] * to_p
            )
        return

    top = _find_top(z, n) if row.rest < LONE_TOP_REST else -1
    mass = measured.mass + row.label_mass + row.z_mass
    if task.hessian.address:
        curvature = weight * task.hessian_scale
        for c in range(n):
            p = z[c] * to_p
            others = row.rest * to_p if c == top else 1 - p
            side[c] = curvature * p * (others * mass + 2 * task.z_loss * p)
    scale = weight * task.scale
    factor = scale * to_p * mass
    if _has_masses(task):
        for c in range(n):
            z[c] = z[c] * factor - a[c] * scale
    else:
        for c in range(n):
            z[c] *= factor
    if 0 <= label < n:
        z[label] -= row.label_mass * scale
    if top >= 0:
        own, other = (row.label_mass, 0.0) if top == label else (0.0, row.label_mass)
        others = measured.low_mass + other + row.z_mass
        z[top] = scale * to_p * (others - (measured.top_mass + own) * row.rest)
    if task.softcap:
        for c in range(n):
            z[c] *= side[c]


@compiled()
def _run_stages(
    task: Record, row: int, label: int, weight: float, scratch: _Scratch, measured: Record
) -> float:
    """Take a loaded row through the stages that the task asks for, and return its loss."""
    z, a, side, terms = scratch
    n, inverse = task.classes, task.temperature.inverse
    if task.prediction:
        int64s(task.prediction)[row] = _first_largest(z, n)
    if task.softcap:
        apply_softcap(z, side, n, task.softcap, task.half_softcap, task.logits.code)
    if _has_masses(task):
        _fill_masses(task, a)
    if task.statistics:
        exponentiate(z, n, measured.max, task.temperature, task.logits.code, z)
    else:
        _measure(task, label, scratch, measured)
    finished = _finish(task, label, measured)
    if task.logsumexp:
        doubles(task.logsumexp)[row] = measured.max * inverse + finished.log_total
    if task.entropy:
        mean_gap = _weighted_gap(z, terms, measured.max, n, terms) / (1 + finished.rest)
        doubles(task.entropy)[row] = finished.log_total + mean_gap * inverse
    if task.out.address:
        _write(task, label, weight, scratch, measured, finished)
    return weight * finished.loss


@entry_point
def run_rows(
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
    z, a, side = doubles(base), doubles(base + 8 * n), doubles(base + 16 * n)
    scratch = _Scratch(z, a, side, doubles(base + 24 * n))
    x, q, out, hessian = task.logits, task.probabilities, task.out, task.hessian
    kept = task.measured | task.statistics
    for row in range(first, end):
        if weights[row] != 0:
            load(row_address(x, where, _LOGITS, axes, row), x.code, x.step, n, z)
            if q.address:
                load(row_address(q, where, _PROBABILITIES, axes, row), q.code, q.step, n, a)
            measured = statistics_at(kept + row * _STATISTICS_BYTES if kept else base + 32 * n)
            losses[row] = _run_stages(task, row, labels[row], weights[row], scratch, measured)
        if out.address:
            if weights[row] == 0 or task.zero_derivatives:
                for c in range(n):
                    z[c] = side[c] = 0
            store(z, n, row_address(out, where, _OUT, axes, row), out.code, out.step)
        if hessian.address:
            address = row_address(hessian, where, _HESSIAN, axes, row)
            store(side, n, address, hessian.code, hessian.step)
