"""Describes a problem to a kernel, and runs that on threads."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
# Less work than this does not pay for waking a thread.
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
    """The caller works too, and takes over the shares that no worker has begun."""
    work = problem.logits.size + 16 * rows
    threads = max(1, min(problem.threads, rows, work // _ELEMENTS_PER_THREAD))
    scratch = np.empty((threads, room), dtype)
    # With workers this only compiles, so that an error is raised here and not in one of them.
    run(scratch[0], 0, rows if threads == 1 else 0)
    if threads == 1:
        return
    locks, waiting = [threading.Lock() for _ in scratch], dict(enumerate(scratch))

    def run_share(part: int) -> None:
        with locks[part]:
            if (memory := waiting.pop(part, None)) is not None:
                run(memory, rows * part // threads, rows * (part + 1) // threads)

    try:
        with contextlib.suppress(RuntimeError):  # No thread can be had, or Python is exiting.
            for part in range(1, threads):
                _workers(os.getpid(), problem.threads - 1).submit(run_share, part)
        for part in range(threads):
            run_share(part)
    finally:
        waiting.clear()
        for lock in locks:
            lock.acquire()
            lock.release()


@functools.lru_cache(maxsize=1)
def _workers(process: int, count: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's. They start in a call, and inherit its float mode."""
    return ThreadPoolExecutor(count, "fused-xent")
