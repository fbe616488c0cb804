"""Softmax and its relatives."""

import math
import sys

import numpy as np

from fused_xent._api import gpu
from fused_xent._backends import get_backend
from fused_xent._backends.protocol import LOSS_TYPES, Array, Problem, SoftmaxForm
from fused_xent._inputs.arrays import as_logits
from fused_xent._inputs.axes import Axis, class_axes, layout_of
from fused_xent._inputs.outputs import empty_like
from fused_xent._inputs.tensors import Data, on_gpu, to_library_of
from fused_xent._runtime import threads
from fused_xent._runtime.float_mode import default_float_mode
from fused_xent._spec.checks import Range, check_number
from fused_xent._spec.cross_entropy import CrossEntropy

_NO_OPTIONS = CrossEntropy()
_BASES = Range(sys.float_info.min, sys.float_info.max, "finite and > 0")


class _Rows:
    """An array whose class axes are made one. That copies it unless they adjoin in memory."""

    def __init__(self, name: str, given: Data, axis: Axis) -> None:
        self.values = x = as_logits(name, given)
        self._shape, self._order = x.shape, None
        if axis is None or isinstance(axis, tuple):
            self._axes = class_axes(axis, x.ndim)
            batch = [i for i in range(x.ndim) if i not in self._axes]
            self._order = batch + sorted(self._axes, key=lambda i: -abs(x.strides[i]))
            classes = math.prod(x.shape[i] for i in self._axes)
            self.values = x.transpose(self._order).reshape(*(x.shape[i] for i in batch), classes)
            axis = -1
        self.layout = layout_of(name, self.values, axis)
        self.matrix = self.layout.matrix(self.values)

    def split_classes(self, array: Array) -> Array:
        """An array of the shape of `values`, in the shape that was given."""
        if self._order is None:
            return array
        ordered = array.reshape([self._shape[i] for i in self._order])
        return ordered.transpose(np.argsort(self._order))

    def select(self, is_wanted: Array) -> Array:
        """A copy of the rows that a column of booleans names."""
        matrix = np.atleast_2d(self.matrix)
        return matrix[np.unravel_index(np.flatnonzero(is_wanted), matrix.shape[:-1])]

    def keep_axes(self, per_row: Array) -> Array:
        return np.expand_dims(per_row, self.layout.axis if self._order is None else self._axes)


def softmax(x: Data, axis: Axis = -1, *, backend: str | None = None) -> Data:
    """Return exp(x) / sum(exp(x)) over `axis`, or over all axes for None, in the type of `x`.

    >>> from fused_xent import softmax
    >>> softmax([0.0, 0.0, -float("inf")]).tolist()
    [0.5, 0.5, 0.0]
    """
    return _normalise(x, axis, "softmax", backend)


def log_softmax(x: Data, axis: Axis = -1, *, backend: str | None = None) -> Data:
    """Return the logarithm of the softmax, accurate even where that is 0 or 1 after rounding.

        log_softmax(x) = x - log(sum(exp(x)))

    >>> from fused_xent import log_softmax
    >>> [f"{x:.3g}" for x in log_softmax([50.0, 0.0])]
    ['-1.93e-22', '-50']
    """
    return _normalise(x, axis, "log_softmax", backend)


def _normalise(x: Data, axis: Axis, form: SoftmaxForm, backend: str | None) -> Data:
    if gpu.is_needed(x, backend):
        return gpu.calls(backend).normalise(x, axis, form)
    rows = _Rows("x", x, axis)
    out = empty_like(rows.values)
    problem = Problem(rows.matrix, _NO_OPTIONS, threads.count, softmax_form=form)
    problem.out = rows.layout.matrix(out)
    get_backend(backend).evaluate(problem)
    return to_library_of(x, rows.split_classes(out))


def logsumexp(
    x: Data, axis: Axis = -1, *, keepdims: bool = False, backend: str | None = None
) -> Data:
    """Return log(sum(exp(x))) over `axis`: float64 for float64, else float32.

    >>> from fused_xent import logsumexp
    >>> print(f"{logsumexp([1000.0, 1000.0]):.3f}")
    1000.693
    """
    if gpu.is_needed(x, backend):
        return gpu.calls(backend).logsumexp(x, axis, keepdims)
    rows = _Rows("x", x, axis)
    problem = Problem(rows.matrix, _NO_OPTIONS, threads.count, softmax_form="softmax")
    problem.logsumexp = column = np.empty(rows.layout.rows, LOSS_TYPES[rows.values.dtype])
    get_backend(backend).evaluate(problem)
    # Where the softmax is undefined, this still has a limit: the maximum, be it +inf, -inf or NaN.
    undefined = np.isnan(column)
    if count := np.count_nonzero(undefined):
        with np.errstate(invalid="ignore"):
            if count < len(column) // 16:  # Selecting the rows copies them.
                column[undefined] = rows.select(undefined).max(axis=-1)
            else:
                np.copyto(column, np.ravel(rows.matrix.max(axis=-1)), where=undefined)
    result = rows.layout.per_row(column)
    return to_library_of(x, rows.keep_axes(result) if keepdims else result[()])


@default_float_mode
def entropy(p: Data, axis: Axis = -1, base: float | None = None) -> Data:
    """Return -sum(p * log(p)) over `axis`, after dividing p by its sum there.

    0 * log(0) is 0. The result is in nats, or in bits with `base=2`.

    >>> from fused_xent import entropy
    >>> print(f"{entropy([2, 1, 1, 0], base=2):.3f}")
    1.500
    """
    unit = 1.0 if base is None else math.log(check_number("base", base, _BASES))
    if unit == 0:
        raise ValueError("base must not be 1, got 1")
    if on_gpu(p):
        return gpu.calls(None).entropy(p, axis, unit)
    rows = _Rows("p", p, axis)
    column = np.empty(rows.layout.rows, LOSS_TYPES[rows.values.dtype])
    get_backend(None).entropy(rows.matrix, column, threads.count)
    undefined = rows.select(np.isnan(column))
    if (negative := undefined[undefined < 0]).size:
        raise ValueError(f"p must hold probabilities >= 0, got {negative[0]}")
    if base is not None:
        column /= unit
    return to_library_of(p, rows.layout.per_row(column)[()])
