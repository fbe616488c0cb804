"""The Numba backend: chooses a kernel, and prepares what it needs of each row."""

import dataclasses
import functools
import math

import numpy as np

from fused_xent._backends import protocol
from fused_xent._backends.numba import divergence, labelled, weight_entropy
from fused_xent._backends.numba.kernel import TASK, decode_labels, run_rows, scratch_size
from fused_xent._backends.numba.launch import CODES, address_of, describe, new_task, run_on_threads
from fused_xent._backends.protocol import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    BadRowError,
    DivergenceProblem,
    Problem,
    Shard,
)
from fused_xent._runtime.float_mode import default_float_mode
from fused_xent._spec.cross_entropy import CrossEntropy


class _Call:
    """A scanned problem: each row's class, and its weight, which is 0 if it is ignored."""

    def __init__(self, problem: Problem) -> None:
        rows, given = math.prod(problem.logits.shape[:-1]), problem.sample_weight
        self.problem, self.shard = problem, problem.shard or Shard(0, problem.logits.shape[-1])
        self.weights = shares = np.ones(rows) if given is None else given.astype(float)
        self.labels = np.zeros(rows, INT64)
        if problem.labels is not None:
            address, code = address_of(problem.labels), CODES[problem.labels.dtype]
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
        tasks = new_task(TASK, problem)
        task = tasks[0]
        geometry = describe(task, problem, "logits", "probabilities", "out", "hessian")
        task["smoothing"], task["z_loss"] = loss.label_smoothing, loss.z_loss
        task["focal_gamma"] = loss.focal_gamma
        scale = 1 / (self.divisor or 1) / loss.temperature
        task["scale"], task["hessian_scale"] = scale * problem.grad_scale, scale / loss.temperature
        task["weight"] = address_of(problem.weight)
        task["first_class"], task["all_classes"] = self.shard
        task["has_labels"], task["zero_derivatives"] = problem.labels is not None, self.divisor == 0
        task["has_loss"] = problem.softmax_form is None
        task["is_log_softmax"] = problem.softmax_form == "log_softmax"
        task["measured"], task["statistics"] = address_of(measured), address_of(problem.statistics)
        wanted = (name for name in ("logsumexp", "entropy") if getattr(problem, name) is not None)
        columns = {name: np.zeros(rows) for name in wanted}
        for name, column in columns.items():
            task[name] = address_of(column)
        if problem.prediction is not None:
            problem.prediction.fill(-1)
            task["prediction"] = address_of(problem.prediction)

        losses = np.zeros(rows)
        arguments = tasks, geometry, self.labels, self.weights, losses
        room = scratch_size(problem.logits.shape[-1])
        run_on_threads(functools.partial(run_rows, *arguments), rows, problem, room)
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
    """Whether labelled.py can take it. No row has a say, or it would change the others' bits."""
    return (
        problem.labels is not None
        and problem.logits.dtype in (FLOAT32, FLOAT64)
        and _uses_only(problem, labelled.SERVED_FIELDS)
        and _uses_only(problem.loss, labelled.SERVED_OPTIONS)
        and problem.loss.suits_float32()
    )


def _uses_only(given: Problem | CrossEntropy, served: frozenset[str]) -> bool:
    """Whether every other field has its default."""
    kind: type = type(given)
    for name, default in _other_fields(kind, served):
        value = getattr(given, name)
        if value is not None if default is None else value != default:
            return False
    return True


@functools.cache
def _other_fields(kind: type, served: frozenset[str]) -> list[tuple[str, object]]:
    return [(f.name, f.default) for f in dataclasses.fields(kind) if f.name not in served]


def _evaluate_common(problem: Problem) -> float | None:
    """None, with nothing written, for a scale that is undefined or huge."""
    assert problem.labels is not None
    labels, weights = problem.labels, None
    rows, classes = len(labels), problem.logits.shape[-1]
    ignored = -1 if problem.ignore_index is None else problem.ignore_index
    denominator: float = 0
    skipped = 0
    # Without weights, a count of the labels takes the place of the scan and its columns.
    if labels.dtype.kind == "i" and problem.weight is None and problem.sample_weight is None:
        labels = labels.astype(INT64, copy=False)
        denominator, skipped = labelled.count_labels(address_of(labels), rows, classes, ignored)
    if denominator + (0 if problem.ignore_index is None else skipped) < rows:
        call = _Call(problem)
        labels, weights, denominator, ignored = call.labels, call.shares, call.denominator, -1
        labels[call.weights == 0] = ignored
    divisor = denominator if problem.divisor is None else problem.divisor
    if divisor == 0 or not abs(problem.grad_scale / divisor) < 2.0**90:
        return None
    tasks, losses = new_task(labelled.TASK, problem), np.empty(rows)
    task = tasks[0]
    task["scale"] = problem.grad_scale / divisor / problem.loss.temperature
    is_across, tile_rows = labelled.choose_tile(problem.logits, problem.loss.softcap is not None)
    task["is_across"], task["tile_rows"] = is_across, tile_rows
    task["labels"], task["ignored"] = address_of(labels), ignored
    task["weights"], task["losses"] = address_of(weights), address_of(losses)
    run = functools.partial(labelled.run_rows, tasks, describe(task, problem, "logits", "out"))
    room = labelled.scratch_size(classes, tile_rows)
    run_on_threads(run, rows, problem, room, problem.logits.dtype)
    return _reduce(problem, losses, divisor)


@default_float_mode
def entropy(weights: Array, entropies: Array, threads: int, /) -> None:
    problem, values = Problem(weights, CrossEntropy(), threads), np.empty(len(entropies))
    tasks = new_task(TASK, problem)
    geometry = describe(tasks[0], problem, "logits")
    run = functools.partial(weight_entropy.run_rows, tasks, geometry, values)
    run_on_threads(run, len(values), problem, 2 * weights.shape[-1] + 16)
    entropies[:] = values


@default_float_mode
def evaluate_divergence(problem: DivergenceProblem, /) -> float:
    rows, classes = math.prod(problem.logits.shape[:-1]), problem.logits.shape[-1]
    loss, given, tasks = problem.loss, problem.sample_weight, new_task(divergence.TASK, problem)
    task = tasks[0]
    geometry = describe(task, problem, "logits", "teacher", "out")
    weights = np.ones(rows) if given is None else given.astype(float)
    divisor = float(weights.sum()) if problem.divisor is None else problem.divisor
    task["teacher_share"], task["student_share"] = loss.shares
    task["scale"] = problem.grad_scale / (divisor or 1) / loss.temperature
    task["zero_derivatives"], losses = divisor == 0, np.zeros(rows)
    run = functools.partial(divergence.run_rows, tasks, geometry, weights, losses)
    run_on_threads(run, rows, problem, divergence.PLANES * classes + 16)
    return _reduce(problem, losses, divisor)


def _reduce(problem: Problem | DivergenceProblem, losses: Array, divisor: float) -> float:
    if problem.row_loss is not None:
        problem.row_loss[...] = losses
    reduced = losses.sum() / divisor if divisor else math.nan
    return float(protocol.LOSS_TYPES[problem.logits.dtype].type(reduced))
