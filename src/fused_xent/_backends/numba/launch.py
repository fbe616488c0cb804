"""Describes a problem to a kernel, and runs that on threads."""

import contextlib
import threading
from collections.abc import Callable
from typing import Final

import numpy as np

from fused_xent._backends import protocol
from fused_xent._backends.numba import primitives
from fused_xent._backends.protocol import FLOAT64, INT64, Array, DivergenceProblem, DType, Problem
from fused_xent._backends.range_reduction import split_period

CODES: Final = {
    protocol.FLOAT16: primitives.F16,
    protocol.BFLOAT16: primitives.BF16,
    protocol.FLOAT32: primitives.F32,
    protocol.FLOAT64: primitives.F64,
    protocol.INT32: primitives.I32,
    protocol.INT64: primitives.I64,
}
# Less work than this does not pay for starting a thread.
_ELEMENTS_PER_THREAD: Final = 1 << 18


def address_of(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def _unit(unit: float) -> tuple[float, float, float]:
    return 1 / unit, *split_period(unit, 40)


def new_task(layout: DType, problem: Problem | DivergenceProblem) -> Array:
    """An array of one task, with the fields that every kernel has."""
    tasks = np.zeros(1, layout)
    task = tasks[0]
    task["classes"], task["temperature"] = problem.logits.shape[-1], _unit(problem.loss.temperature)
    for name in "softcap", "teacher_softcap":
        if (cap := getattr(problem.loss, name, None)) is not None:
            task[name], task[f"half_{name}"] = cap, _unit(cap / 2)
    return tasks


def describe(task: np.void, problem: Problem | DivergenceProblem, *names: str) -> Array:
    """Fill in the task's matrices, and return the kernel's `geometry`."""
    geometry = [problem.logits.shape[:-1] or (1,)]
    for name in names:
        matrix = getattr(problem, name)
        geometry.append((problem.logits if matrix is None else matrix).strides[:-1] or (0,))
        if matrix is not None:
            step = matrix.strides[-1] // matrix.itemsize
            task[name] = address_of(matrix), CODES[matrix.dtype], step
    table = np.array(geometry, INT64)
    # Batch axes that follow each other in memory become one, which makes longer runs of rows.
    if table.shape[1] > 1 and (table[1:, :-1] == table[1:, 1:] * table[0, 1:]).all():
        table[0, -1] = table[0].prod()
        return table[:, -1:].copy()
    return table


def run_on_threads(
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
