"""The Numba backend: describes a problem to the kernel, and runs it on threads."""

import contextlib
import functools
import math
import threading
from fractions import Fraction
from typing import Final

import numpy as np

from fused_xent._backends import jit_primitives as codes
from fused_xent._backends.jit_kernel import SCRATCH_ROWS, TASK, decode_labels, solve_rows
from fused_xent._float_mode import default_float_mode
from fused_xent._problem import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    LOSS_TYPES,
    MEAN,
    Array,
    BadRowError,
    Problem,
)

_CODES: Final = {
    FLOAT16: codes.F16,
    BFLOAT16: codes.BF16,
    FLOAT32: codes.F32,
    FLOAT64: codes.F64,
    INT32: codes.I32,
    INT64: codes.I64,
}
_LN2: Final = Fraction("0.693147180559945309417232121458176568")
# Less work than this does not pay for starting a thread.
_ELEMENTS_PER_THREAD: Final = 1 << 18


def _address(array: Array | None) -> int:
    return 0 if array is None else array.ctypes.data


def _describe(matrix: Array | None) -> tuple[int, int, int]:
    if matrix is None:
        return 0, 0, 0
    return _address(matrix), _CODES[matrix.dtype], matrix.strides[-1] // matrix.itemsize


@functools.lru_cache
def _unit(unit: float) -> tuple[float, float, float]:
    """1 / unit, and unit * ln 2 as a part whose multiples are exact plus what that leaves."""
    period = Fraction(unit) * _LN2
    mantissa, exponent = math.frexp(period)
    high = math.ldexp(round(mantissa * 2**40), exponent - 40)
    return 1 / unit, high, float(period - Fraction(high))


def _scan(problem: Problem) -> tuple[Array, Array, float]:
    """Each row's class and weight (0 if it is ignored), and the mean's denominator."""
    rows, given = math.prod(problem.logits.shape[:-1]), problem.sample_weight
    weights = shares = np.ones(rows) if given is None else given.astype(FLOAT64)
    labels = np.zeros(rows, INT64)
    if problem.labels is not None:
        address, code = _address(problem.labels), _CODES[problem.labels.dtype]
        classes, ignored = problem.logits.shape[-1], problem.options.ignore_index
        bad = decode_labels(
            address, code, classes, ignored is not None, ignored or 0, labels, weights
        )
        if bad >= 0:
            raise BadRowError(bad)
        if problem.weight is not None:
            shares = np.where(weights == 0, 0, weights * problem.weight[labels])
    return labels, weights, float(shares.sum())


@default_float_mode
def denominator(problem: Problem, threads: int, /) -> float:
    return _scan(problem)[2]


@default_float_mode
def evaluate(problem: Problem, threads: int, /) -> float:
    options, logits = problem.options, problem.logits
    labels, weights, divisor = _scan(problem)
    if options.reduction != MEAN:
        divisor = 1.0
    elif options.normalizer is not None:
        divisor = options.normalizer

    rows = len(labels)
    losses = np.zeros(rows)
    lse = None if problem.logsumexp is None else np.zeros(rows)
    entropy = None if problem.entropy is None else np.zeros(rows)
    if problem.prediction is not None:
        problem.prediction.fill(-1)
    matrices = logits, problem.probabilities, problem.out, problem.hessian
    batch_shape = logits.shape[:-1] or (1,)
    strides = [(logits if m is None else m).strides[:-1] or (0,) for m in matrices]
    geometry = np.array([batch_shape, *strides], INT64)
    scale = 1 / (divisor or 1) / options.temperature
    task = (
        *map(_describe, matrices),
        *(_unit(options.temperature), _unit((options.softcap or 2) / 2)),
        *(options.softcap or 0, options.label_smoothing, options.z_loss),
        *(scale * options.grad_scale, scale / options.temperature),
        *(logits.shape[-1], problem.output, problem.labels is not None, divisor == 0),
        *map(_address, (problem.weight, lse, entropy, problem.prediction)),
    )
    run = functools.partial(solve_rows, np.array([task], TASK), geometry, labels, weights, losses)

    threads = max(1, min(threads, rows, (logits.size + 16 * rows) // _ELEMENTS_PER_THREAD))
    scratch = np.empty((threads, SCRATCH_ROWS * logits.shape[-1]))
    # Threads of its own keep the call safe under fork, and they inherit its float mode.
    bounds = [rows * part // threads for part in range(threads + 1)]
    shares = list(zip(scratch, bounds, bounds[1:], strict=False))
    run(scratch[0], 0, 0)  # compiles, and raises, here and not in a helper
    helpers = []
    with contextlib.suppress(RuntimeError):  # no more threads: the rest is ours
        while len(shares) > 1:
            helper = threading.Thread(target=run, args=shares[-1])
            helper.start()
            helpers.append(helper)
            shares.pop()
    try:
        for share in shares:
            run(*share)
    finally:
        for helper in helpers:
            helper.join()

    for output, values in (
        (problem.row_loss, losses),
        (problem.logsumexp, lse),
        (problem.entropy, entropy),
    ):
        if output is not None:
            output[...] = values
    return float(LOSS_TYPES[logits.dtype].type(losses.sum() / divisor if divisor else math.nan))
