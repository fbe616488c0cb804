"""The Numba backend: describes a problem to the kernel, and runs it on threads."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Final

import numpy as np

from fused_xent._backends import protocol
from fused_xent._backends.numba import divergence, labelled, primitives, weight_entropy
from fused_xent._backends.numba.kernel import TASK, decode_labels, run_rows, scratch_size
from fused_xent._backends.protocol import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    BadRowError,
    DivergenceProblem,
    DType,
    Problem,
    Shard,
)
from fused_xent._backends.range_reduction import split_period
from fused_xent._runtime.float_mode import default_float_mode
from fused_xent._spec.cross_entropy import CrossEntropy

_CODES: Final = {
    protocol.FLOAT16: primitives.F16,
    protocol.BFLOAT16: primitives.BF16,
    protocol.FLOAT32: primitives.F32,
    protocol.FLOAT64: primitives.F64,
    protocol.INT32: primitives.I32,
    protocol.INT64: primitives.I64,
}
# Less work than this does not pay for starting a thread.
_ELEMENTS_PER_THREAD: Final = 1 << 18


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def _unit(unit: float) -> tuple[float, float, float]:
    return 1 / unit, *split_period(unit, 40)


def _describe(task: np.void, problem: Problem | DivergenceProblem, *names: str) -> Array:
    """Fill in the task's matrices, and return the kernel's `geometry`."""
    geometry = [problem.logits.shape[:-1] or (1,)]
    for name in names:
        matrix = getattr(problem, name)
        geometry.append((problem.logits if matrix is None else matrix).strides[:-1] or (0,))
        if matrix is not None:
            step = matrix.strides[-1] // matrix.itemsize
            task[name] = _address(matrix), _CODES[matrix.dtype], step
    table = np.array(geometry, INT64)
    # Batch axes that follow each other in memory become one, which makes longer runs of rows.
    if table.shape[1] > 1 and (table[1:, :-1] == table[1:, 1:] * table[0, 1:]).all():
        table[0, -1] = table[0].prod()
        return table[:, -1:].copy()
    return table


def _run_on_threads(
    run: Callable[[Array, int, int], None],
    rows: int,
    problem: Problem | DivergenceProblem,
    room: int,
    dtype: DType = FLOAT64,
) -> None:
    """Threads of the call's own keep it safe under fork, and they inherit its float mode."""
    work = problem.logits.size + 16 * rows
    threads = max(1, min(problem.threads, rows, work // _ELEMENTS_PER_THREAD))
    scratch = np.empty((threads, room), dtype)
    bounds = [rows * part // threads for part in range(threads + 1)]
    shares = list(zip(scratch, bounds, bounds[1:], strict=False))
    if threads > 1:  # This compiles, so that an error is raised here and not in a worker.
        run(scratch[0], 0, 0)
    workers = []
    with contextlib.suppress(RuntimeError):  # If no thread can be had, the caller does the rest.
        while len(shares) > 1:
            worker = threading.Thread(target=run, args=shares[-1])
            worker.start()
            workers.append(worker)
            shares.pop()
    try:
        for share in shares:
            run(*share)
    finally:
        for worker in workers:
            worker.join()


class _Call:
    """A scanned problem: each row's class, and its weight, which is 0 if it is ignored."""

    def __init__(self, problem: Problem) -> None:
        rows, given = math.prod(problem.logits.shape[:-1]), problem.sample_weight
        self.problem, self.shard = problem, problem.shard or Shard(0, problem.logits.shape[-1])
        self.weights = shares = np.ones(rows) if given is None else given.astype(float)
        self.labels = np.zeros(rows, INT64)
        if problem.labels is not None:
            address, code = _address(problem.labels), _CODES[problem.labels.dtype]
            classes, ignored = self.shard.all_classes, problem.ignore_index
            bad = decode_labels(
                address, code, classes, ignored is not None, ignored or 0, self.labels, self.weights
            )
            if bad >= 0:
                raise BadRowError(bad)
            if problem.weight is not None:
                shares = np.where(shares == 0, 0, shares * problem.weight[self.labels])
        self.shares, self.denominator = shares, float(shares.sum())
        self.divisor = self.denominator if problem.divisor is None else problem.divisor

    def run(self, measured: Array | None = None) -> Array:
        """Return the rows' losses; or, with `measured`, only fill that with their statistics."""
        problem, loss, rows = self.problem, self.problem.loss, len(self.labels)
        tasks = np.zeros(1, TASK)
        task = tasks[0]
        geometry = _describe(task, problem, "logits", "probabilities", "out", "hessian")
        task["temperature"] = _unit(loss.temperature)
        if loss.softcap is not None:
            task["softcap"], task["half_softcap"] = loss.softcap, _unit(loss.softcap / 2)
        task["smoothing"], task["z_loss"] = loss.label_smoothing, loss.z_loss
        task["focal_gamma"] = loss.focal_gamma
        scale = 1 / (self.divisor or 1) / loss.temperature
        task["scale"], task["hessian_scale"] = scale * problem.grad_scale, scale / loss.temperature
        task["classes"], task["weight"] = problem.logits.shape[-1], _address(problem.weight)
        task["first_class"], task["all_classes"] = self.shard
        task["has_labels"], task["zero_derivatives"] = problem.labels is not None, self.divisor == 0
        task["has_loss"] = problem.softmax_form is None
        task["is_log_softmax"] = problem.softmax_form == "log_softmax"
        task["measured"], task["statistics"] = _address(measured), _address(problem.statistics)
        wanted = (name for name in ("logsumexp", "entropy") if getattr(problem, name) is not None)
        columns = {name: np.zeros(rows) for name in wanted}
        for name, column in columns.items():
            task[name] = _address(column)
        if problem.prediction is not None:
            problem.prediction.fill(-1)
            task["prediction"] = _address(problem.prediction)

        losses = np.zeros(rows)
        arguments = tasks, geometry, self.labels, self.weights, losses
        room = scratch_size(problem.logits.shape[-1])
        _run_on_threads(functools.partial(run_rows, *arguments), rows, problem, room)
        for name, column in columns.items():
            getattr(problem, name)[...] = column
        return losses


@default_float_mode
def scan(problem: Problem, row_weights: Array | None, /) -> float:
    call = _Call(problem)
    if row_weights is not None:
        row_weights[:] = call.weights
    return call.denominator


@default_float_mode
def measure(problem: Problem, statistics: Array, /) -> None:
    statistics.fill(0)
    _Call(problem).run(statistics)


@default_float_mode
def evaluate(problem: Problem, /) -> float:
    if _is_common(problem) and (value := _evaluate_common(problem)) is not None:
        return value
    call = _Call(problem)
    return _reduce(problem, call.run(), call.divisor)


def _is_common(problem: Problem) -> bool:
    """Whether labelled.py can take it."""
    loss = problem.loss
    others = problem.hessian, problem.logsumexp, problem.entropy, problem.prediction, problem.shard
    return (
        problem.labels is not None
        and problem.logits.dtype in (FLOAT32, FLOAT64)
        and all(other is None for other in others)
        and not (loss.label_smoothing or loss.z_loss or loss.focal_gamma)
        and loss.suits_float32()
    )


def _evaluate_common(problem: Problem) -> float | None:
    """None, with nothing written, for a class weight of 0, or a scale that is undefined or huge."""
    assert problem.labels is not None
    labels, weights, rows, classes = (
        problem.labels,
        None,
        len(problem.labels),
        problem.logits.shape[-1],
    )
    ignored = -1 if problem.ignore_index is None else problem.ignore_index
    denominator: float = 0
    skipped = 0
    # Without weights, a count of the labels takes the place of the scan and its columns.
    if labels.dtype.kind == "i" and problem.weight is None and problem.sample_weight is None:
        labels = labels.astype(INT64, copy=False)
        denominator, skipped = labelled.count_labels(_address(labels), rows, classes, ignored)
    if denominator + (0 if problem.ignore_index is None else skipped) < rows:
        call = _Call(problem)
        labels, weights, denominator, ignored = call.labels, call.shares, call.denominator, -1
        if (weights == 0).sum() != (call.weights == 0).sum():
            return None
    divisor = denominator if problem.divisor is None else problem.divisor
    heaviest = 1 if weights is None else np.abs(weights).max(initial=0)
    if divisor == 0 or not abs(heaviest * problem.grad_scale / divisor) < 2.0**90:
        return None
    loss, losses = problem.loss, np.empty(rows)
    tasks = np.zeros(1, labelled.TASK)
    task = tasks[0]
    task["temperature"], task["scale"] = (
        _unit(loss.temperature),
        problem.grad_scale / divisor / loss.temperature,
    )
    if loss.softcap is not None:
        task["softcap"], task["half_softcap"] = loss.softcap, _unit(loss.softcap / 2)
    task["classes"], task["labels"], task["ignored"] = classes, _address(labels), ignored
    task["weights"], task["losses"] = _address(weights), _address(losses)
    run = functools.partial(labelled.run_rows, tasks, _describe(task, problem, "logits", "out"))
    _run_on_threads(run, rows, problem, labelled.scratch_size(classes), problem.logits.dtype)
    return _reduce(problem, losses, divisor)


@default_float_mode
def entropy(weights: Array, entropies: Array, threads: int, /) -> None:
    problem, tasks, found = (
        Problem(weights, CrossEntropy(), threads),
        np.zeros(1, TASK),
        np.empty(len(entropies)),
    )
    geometry, tasks["classes"] = _describe(tasks[0], problem, "logits"), weights.shape[-1]
    run = functools.partial(weight_entropy.run_rows, tasks, geometry, found)
    _run_on_threads(run, len(found), problem, 2 * weights.shape[-1] + 16)
    entropies[:] = found


@default_float_mode
def diverge(problem: DivergenceProblem, /) -> float:
    loss, tasks, classes = problem.loss, np.zeros(1, divergence.TASK), problem.logits.shape[-1]
    task, rows = tasks[0], math.prod(problem.logits.shape[:-1])
    geometry = _describe(task, problem, "logits", "teacher", "out")
    weights = (
        np.ones(rows) if problem.sample_weight is None else problem.sample_weight.astype(float)
    )
    divisor = float(weights.sum()) if problem.divisor is None else problem.divisor
    for name in "softcap", "teacher_softcap":
        if (cap := getattr(loss, name)) is not None:
            task[name], task[f"half_{name}"] = cap, _unit(cap / 2)
    task["temperature"], task["classes"] = _unit(loss.temperature), classes
    task["teacher_share"], task["student_share"] = loss.shares
    task["scale"] = problem.grad_scale / (divisor or 1) / loss.temperature
    task["zero_derivatives"], losses = divisor == 0, np.zeros(rows)
    run = functools.partial(divergence.run_rows, tasks, geometry, weights, losses)
    _run_on_threads(run, rows, problem, divergence.PLANES * classes + 16)
    return _reduce(problem, losses, divisor)


def _reduce(problem: Problem | DivergenceProblem, losses: Array, divisor: float) -> float:
    if problem.row_loss is not None:
        problem.row_loss[...] = losses
    reduced = losses.sum() / divisor if divisor else math.nan
    return float(protocol.LOSS_TYPES[problem.logits.dtype].type(reduced))
