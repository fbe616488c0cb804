"""The Numba kernel of the entropy of weights. reference.py has the same in NumPy."""

import math

import numpy as np

from fused_xent._backends.numba.arithmetic import largest, total
from fused_xent._backends.numba.primitives import (
    entry_point,
    int64s,
    load,
    pointer_into,
    row_address,
)
from fused_xent._backends.protocol import Array


@entry_point
def run_rows(
    tasks: Array, geometry: Array, entropies: Array, memory: Array, first: int, end: int
) -> None:
    x, n = tasks[0].logits, tasks[0].classes
    axes, where = geometry.shape[1], int64s(np.int64(geometry.ctypes.data))
    ratios, terms = pointer_into(memory, 0), pointer_into(memory, n)
    for row in range(first, end):
        load(row_address(x, where, 1, axes, row), x.code, x.step, n, ratios)
        top, tops = largest(ratios, n), 0
        for c in range(n):
            ratio = np.nan if ratios[c] < 0 else ratios[c] / top
            tops += ratio == 1
            ratios[c] = 0 if ratio == 1 else ratio
            terms[c] = ratio * math.log(ratio) if ratio else 0
        rest = (tops - 1) + total(ratios, n)
        entropies[row] = math.log1p(rest) - total(terms, n) / (1 + rest)
