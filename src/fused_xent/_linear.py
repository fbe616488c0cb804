"""A linear layer and the loss in one, a chunk of rows at a time."""

import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from fused_xent._arrays import as_logits, as_real_array
from fused_xent._float_mode import default_float_mode
from fused_xent._layout import Axes
from fused_xent._options import Reduction, check_integer, check_options
from fused_xent._problem import FLOAT32, FLOAT64, LOSS_TYPES, MEAN, NONE, Array, Options
from fused_xent._solve import find_denominator, solve
from fused_xent._targets import holds_labels
from fused_xent._tensors import like

# A chunk of logits fits the cache if it can, but has enough rows to keep a matrix product
# efficient, unless that would take too much memory.
_CACHED_BYTES: Final = 1 << 21
_EFFICIENT_ROWS: Final = 1024
_MOST_BYTES: Final = 104 << 20
# The weight's gradient is updated in blocks of this many elements.
_BLOCK: Final = 1 << 20


class LinearResult(NamedTuple):
    loss: Any
    grad_x: Any
    grad_weight: Any
    grad_bias: Any


def check_linear_shapes(
    name: str, x: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None
) -> tuple[int, ...]:
    """Return the shape of the logits."""
    x, weight = tuple(x), tuple(weight)
    if not x or len(weight) != 2 or x[-1] != weight[1]:
        raise ValueError(
            f"{name} and linear_weight must have shapes (..., features) and (classes, features), "
            f"got {x} and {weight}"
        )
    if bias is not None and tuple(bias) != weight[:1]:
        raise ValueError(f"linear_bias must have shape {weight[:1]}, got {tuple(bias)}")
    return (*x[:-1], weight[0])


def check_chunk_size(given: int | None) -> int | None:
    size = None if given is None else check_integer("chunk_size", given)
    if size is not None and size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {size}")
    return size


def choose_chunk_size(rows: int, row_bytes: int, factor: int = 1) -> int:
    most = factor * max(
        1, min(max(_CACHED_BYTES // row_bytes, _EFFICIENT_ROWS), _MOST_BYTES // row_bytes)
    )
    return math.ceil(rows / math.ceil(rows / most)) if rows else 1


class LinearLoss:
    """Checked targets for rows of inputs, to be evaluated for any weights.

    `x` is a matrix, dense or sparse. `targets` has a label or a row of probabilities for each row.
    With `rows`, the results are those rows' share.
    """

    def __init__(
        self,
        x: Any,
        targets: Array,
        weight: Any,
        sample_weight: Array | None,
        options: Options,
        divisor: float,
        chunk_size: int,
        backend: str | None = None,
        threads: int | None = None,
        rows: range | None = None,
    ) -> None:
        self._x, self._targets, self._weight, self._sample_weight = (
            x,
            targets,
            weight,
            sample_weight,
        )
        self._backend, self._threads = backend, threads
        self._options = options._replace(normalizer=divisor if options.reduction == MEAN else None)

        rows = range(len(targets)) if rows is None else rows
        own = slice(rows.start, rows.stop)
        counted = np.full(len(rows), divisor != 0)
        if targets.ndim == 1 and options.ignore_index is not None:
            counted &= targets[own].astype(FLOAT64) != max(-1e300, min(options.ignore_index, 1e300))
        if sample_weight is not None:
            counted &= sample_weight[own] != 0
        kept = rows.start + np.flatnonzero(counted)
        self._chunk_size = min(chunk_size, len(kept))
        chunks = (kept[i : i + chunk_size] for i in range(0, len(kept), chunk_size))
        # Rows without a gap are a view, not a copy.
        self._chunks: list[Any] = [
            slice(c[0], c[-1] + 1) if c[-1] - c[0] < len(c) else c for c in chunks
        ]

    def __call__(
        self, weight: Array, bias: Array | None, grad_x: Array | None = None
    ) -> tuple[Any, Array, Array | None]:
        """Return the float64 loss and the gradients of the weight and the bias; fill `grad_x`."""
        per_row = self._options.reduction == NONE
        losses = np.zeros(len(self._targets) if per_row else len(self._chunks))
        grad_weight = np.zeros(weight.shape, weight.dtype)
        grad_bias = None if bias is None else np.zeros(len(weight))
        buffer = np.empty((self._chunk_size, len(weight)), weight.dtype)
        ones = np.ones(self._chunk_size, weight.dtype)
        step = max(1, _BLOCK // max(1, weight.shape[1]))
        dense = isinstance(self._x, np.ndarray)
        # A sparse product would make this copy for each chunk.
        transposed = weight.T if dense else np.ascontiguousarray(weight.T)
        for number, chunk in enumerate(self._chunks):
            x = self._x[chunk].astype(weight.dtype, copy=False)
            logits = np.matmul(x, transposed, out=buffer[: len(x)]) if dense else x @ transposed
            if bias is not None:
                logits += bias
            row_weight = None if self._sample_weight is None else self._sample_weight[chunk]
            losses[chunk if per_row else number] = solve(
                logits,
                self._targets[chunk],
                self._weight,
                row_weight,
                -1,
                self._options,
                True,
                out=logits,
                backend=self._backend,
                owns_out=True,
                threads=self._threads,
            ).loss
            if grad_x is not None:
                grad_x[chunk] = logits @ weight
            for first in range(0, len(weight), step):
                grad_weight[first : first + step] += logits[:, first : first + step].T @ x
            if grad_bias is not None:
                grad_bias += ones[: len(logits)] @ logits
        nothing = np.nan if self._options.normalizer == 0 else 0
        return losses if per_row else losses.sum() + nothing, grad_weight, grad_bias


@default_float_mode
def fused_linear_xent(
    x: Any,
    linear_weight: Any,
    targets: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    grad_scale: float = 1.0,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> LinearResult:
    """Return the loss of `x @ linear_weight.T + linear_bias` and the gradients of those three.

    The logits exist only `chunk_size` rows at a time. `grad_bias` is None without a bias. The
    other options are those of `fused_softmax_xent`.
    """
    options = check_options(
        ignore_index,
        label_smoothing,
        reduction,
        normalizer,
        temperature,
        softcap,
        z_loss,
        grad_scale,
    )
    inputs, matrix = as_logits("x", x), as_logits("linear_weight", linear_weight)
    bias = None if linear_bias is None else as_logits("linear_bias", linear_bias)
    shape = check_linear_shapes(
        "x", inputs.shape, matrix.shape, None if bias is None else bias.shape
    )
    axes, rows = Axes("linear_weight", shape, -1), math.prod(shape[:-1])
    y = as_real_array("targets", targets)
    divisor = find_denominator(shape, y, weight, sample_weight, -1, options, backend)
    y = y.reshape(
        rows if holds_labels(y.shape, y.dtype.kind in "iub", axes) else (rows, axes.classes)
    )
    if sample_weight is not None:
        sample_weight = as_real_array("sample_weight", sample_weight).reshape(rows)
    if weight is not None:
        weight = as_real_array("weight", weight)

    # NumPy has no fast product for half types.
    dtype = FLOAT64 if FLOAT64 in (inputs.dtype, matrix.dtype) else FLOAT32
    size = check_chunk_size(chunk_size) or choose_chunk_size(rows, axes.classes * dtype.itemsize)
    flat = inputs.reshape(rows, inputs.shape[-1])
    grad_x = np.zeros(flat.shape, inputs.dtype)
    objective = LinearLoss(flat, y, weight, sample_weight, options, divisor, size, backend)
    loss, grad_weight, grad_bias = objective(matrix.astype(dtype, copy=False), bias, grad_x)
    results = (
        loss.astype(LOSS_TYPES[dtype]).reshape(
            axes.batch_shape if options.reduction == NONE else ()
        )[()],
        grad_x.reshape(inputs.shape),
        grad_weight.astype(matrix.dtype, copy=False),
        None if bias is None or grad_bias is None else grad_bias.astype(bias.dtype),
    )
    return LinearResult(*(like(x, result) for result in results))
