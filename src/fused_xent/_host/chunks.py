"""The loop of the NumPy linear form over chunks of rows, and the size of a chunk in any form."""

import math
from typing import Final, NamedTuple

import numpy as np

from fused_xent._backends.protocol import Array
from fused_xent._host.batch import Batch
from fused_xent._inputs.tensors import Data
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import SUM, Reduction

# A chunk of logits fits the cache if it can, but has enough rows to keep a matrix product
# efficient, unless that would take too much memory.
_CACHED_BYTES: Final = 1 << 21
_EFFICIENT_ROWS: Final = 1024
_MOST_BYTES: Final = 104 << 20
# The weight's gradient is updated in blocks of this many elements.
_BLOCK: Final = 1 << 20


def most_chunk_rows(row_bytes: int) -> int:
    efficient = max(_CACHED_BYTES // row_bytes, _EFFICIENT_ROWS)
    return max(1, min(efficient, _MOST_BYTES // row_bytes))


def even_chunk_size(rows: int, most: int) -> int:
    return math.ceil(rows / math.ceil(rows / most)) if rows else 1


def split_rows(counted: Array, chunk_size: int) -> list[slice | Array]:
    """Chunks of these row numbers. Rows without a gap are a slice, which selects them uncopied."""
    chunks = (counted[i : i + chunk_size] for i in range(0, len(counted), chunk_size))
    return [slice(c[0], c[-1] + 1) if c[-1] - c[0] < len(c) else c for c in chunks]


class LinearLoss(NamedTuple):
    """The loss of x @ weight.T + bias over some chunks of rows, for any weight and bias."""

    x: Data  # a matrix, dense or sparse
    targets: Array  # a label or a row of probabilities for each row
    row_weights: Array  # already divided by the mean's denominator
    chunks: list[slice | Array]
    loss: CrossEntropy
    class_weight: Array | None = None
    reduction: Reduction = SUM
    grad_scale: float = 1.0
    backend: str | None = None
    threads: int | None = None

    def __call__(
        self, weight: Array, bias: Array | None, grad_x: Array | None = None
    ) -> tuple[Array, Array, Array | None]:
        """Return the float64 loss and the gradients of the weight and the bias; fill `grad_x`."""
        per_row, dense = self.reduction.per_row, isinstance(self.x, np.ndarray)
        losses = np.zeros(len(self.targets) if per_row else len(self.chunks))
        grad_weight = np.zeros(weight.shape, weight.dtype)
        grad_bias = None if bias is None else np.zeros(len(weight))
        size = len(self.row_weights[self.chunks[0]]) if self.chunks else 0
        buffer, ones = np.empty((size, len(weight)), weight.dtype), np.ones(size, weight.dtype)
        step = max(1, _BLOCK // max(1, weight.shape[1]))
        # A sparse product would make this copy for each chunk.
        transposed = weight.T if dense else np.ascontiguousarray(weight.T)
        for number, chunk in enumerate(self.chunks):
            x = self.x[chunk].astype(weight.dtype, copy=False)
            logits = np.matmul(x, transposed, out=buffer[: len(x)]) if dense else x @ transposed
            if bias is not None:
                logits += bias
            targets = self.targets[chunk], self.class_weight, self.row_weights[chunk]
            batch = Batch(logits, *targets, self.loss, backend=self.backend)
            batch.threads = self.threads or batch.threads
            loss = batch.evaluate(self.reduction, logits, self.grad_scale)
            losses[chunk if per_row else number] = loss
            if grad_x is not None:
                grad_x[chunk] = logits @ weight
            for first in range(0, len(weight), step):
                grad_weight[first : first + step] += logits[:, first : first + step].T @ x
            if grad_bias is not None:
                grad_bias += ones[: len(logits)] @ logits
        return losses if per_row else losses.sum(), grad_weight, grad_bias
