"""Softmax and its relatives."""

import math
from typing import Any

import numpy as np

from fused_xent import _threads
from fused_xent._arrays import as_logits, empty_like
from fused_xent._backends import get_backend
from fused_xent._float_mode import default_float_mode
from fused_xent._layout import Layout
from fused_xent._options import check_number
from fused_xent._problem import FLOAT64, LOG_SOFTMAX, LOSS_TYPES, SOFTMAX, Problem
from fused_xent._tensors import like


def softmax(x: Any, axis: int = -1, *, backend: str | None = None) -> Any:
    """Return exp(x) / sum(exp(x)) along `axis`, in the type of `x`."""
    return _normalise(x, axis, SOFTMAX, backend)


def log_softmax(x: Any, axis: int = -1, *, backend: str | None = None) -> Any:
    """Return the logarithm of the softmax, accurate even where that is 0 or 1 after rounding."""
    return _normalise(x, axis, LOG_SOFTMAX, backend)


def _normalise(x: Any, axis: int, output: int, backend: str | None) -> Any:
    logits = as_logits("x", x)
    layout = Layout("x", logits, axis)
    out = empty_like(logits)
    problem = Problem(layout.matrix(logits), output=output, out=layout.matrix(out))
    get_backend(backend).evaluate(problem, _threads.count)
    return like(x, out)


def logsumexp(x: Any, axis: int = -1, *, backend: str | None = None) -> Any:
    """Return log(sum(exp(x))) along `axis`: float64 for float64, else float32."""
    logits = as_logits("x", x)
    layout = Layout("x", logits, axis)
    column = np.empty(layout.rows, LOSS_TYPES[logits.dtype])
    matrix = layout.matrix(logits)
    get_backend(backend).evaluate(Problem(matrix, output=SOFTMAX, logsumexp=column), _threads.count)
    # Where the softmax is undefined, this still has a limit: the maximum, be it +inf, -inf or NaN.
    undefined = np.isnan(column)
    if undefined.any():
        with np.errstate(invalid="ignore"):
            np.copyto(column, np.ravel(matrix.max(axis=-1)), where=undefined)
    return like(x, layout.per_row(column))


@default_float_mode
def entropy(p: Any, axis: int = -1, base: float | None = None) -> Any:
    """Return -sum(p * log(p)) along `axis`, with 0 * log(0) = 0: in nats, or bits with `base=2`."""
    unit = 1.0 if base is None else math.log(check_number("base", base))
    if unit == 0:
        raise ValueError("base must not be 1, got 1")
    given = as_logits("p", p)
    layout = Layout("p", given, axis)
    values = np.ascontiguousarray(layout.matrix(given), FLOAT64)
    negative = values < 0
    if negative.any():
        raise ValueError(f"p must hold probabilities >= 0, got {values[negative][0]}")
    terms = np.log(values, out=np.zeros_like(values), where=values > 0)
    terms *= values
    nats = 0.0 - np.ravel(terms.sum(axis=-1))
    return like(p, layout.per_row((nats / unit).astype(LOSS_TYPES[given.dtype])))
