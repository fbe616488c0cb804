"""A linear layer and the loss in one, without holding the logits."""

import math
from typing import NamedTuple

import numpy as np

from fused_xent._api import gpu
from fused_xent._backends.protocol import FLOAT32, FLOAT64
from fused_xent._host.batch import Batch, without_logits
from fused_xent._host.chunks import LinearLoss, even_chunk_size, most_chunk_rows, split_rows
from fused_xent._inputs.arrays import as_logits
from fused_xent._inputs.linear import check_chunk_size, check_linear_shapes
from fused_xent._inputs.tensors import Data, to_library_of
from fused_xent._runtime.float_mode import default_float_mode
from fused_xent._spec.checks import FINITE, check_number
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import PER_ROW, SUM, Kind, Reduction


class LinearResult(NamedTuple):
    loss: Data
    grad_x: Data
    grad_weight: Data
    grad_bias: Data


@default_float_mode
def fused_linear_xent(
    x: Data,
    linear_weight: Data,
    targets: Data,
    *,
    linear_bias: Data = None,
    weight: Data = None,
    sample_weight: Data = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Kind = "mean",
    normalizer: float | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    grad_scale: float = 1.0,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> LinearResult:
    """Return the loss of `x @ linear_weight.T + linear_bias` and the gradients of those three.

        loss, g = fused_softmax_xent(x @ linear_weight.T + linear_bias, targets, ...)
        grad_x = g @ linear_weight, grad_weight = g.T @ x, grad_bias = g.sum(0)

    The logits exist only `chunk_size` rows at a time. `grad_bias` is None without a bias. The
    other options are those of `fused_softmax_xent`.

    >>> from fused_xent import fused_linear_xent
    >>> result = fused_linear_xent([[1.0, 2.0]], [[0.0, 0.0], [0.0, 0.0]], [1])
    >>> print(f"{result.loss:.4f}", result.grad_weight.round(4).tolist())
    0.6931 [[0.5, 1.0], [-0.5, -1.0]]
    """
    loss = CrossEntropy(ignore_index, label_smoothing, temperature, softcap, z_loss, focal_gamma)
    if gpu.is_needed(x, backend):
        arrays = gpu.calls(backend).Arrays(backend, x, targets, weight, sample_weight, "x")
        options = reduction, normalizer, grad_scale, check_chunk_size(chunk_size)
        return LinearResult(*arrays.linear(linear_weight, linear_bias, loss, *options))
    divisor = Reduction(reduction, normalizer).divisor
    inputs, matrix = as_logits("x", x), as_logits("linear_weight", linear_weight)
    bias = None if linear_bias is None else as_logits("linear_bias", linear_bias)
    axes = check_linear_shapes(("x", "linear_weight", "linear_bias"), inputs, matrix, bias)
    batch = Batch(without_logits(axes.shape), targets, weight, sample_weight, loss, -1, backend)
    row_weights, denominator = batch.scan()
    divisor = denominator if divisor is None else divisor
    counted = np.flatnonzero((row_weights != 0) & (divisor != 0))

    # NumPy has no fast product for half types.
    dtype = FLOAT64 if FLOAT64 in (inputs.dtype, matrix.dtype) else FLOAT32
    rows, row_bytes = len(row_weights), axes.classes * dtype.itemsize
    size = check_chunk_size(chunk_size) or even_chunk_size(rows, most_chunk_rows(row_bytes))
    is_soft = batch.labels is None
    objective = LinearLoss(
        x=inputs.reshape(rows, inputs.shape[-1]),
        targets=batch.targets.reshape((rows, axes.classes) if is_soft else rows),
        row_weights=row_weights / (divisor if math.isfinite(divisor) else math.nan),
        chunks=split_rows(counted, size),
        loss=loss,
        class_weight=batch.weight,
        reduction=PER_ROW if reduction == "none" else SUM,
        grad_scale=check_number("grad_scale", grad_scale, FINITE),
        backend=backend,
    )
    grad_x = np.zeros(objective.x.shape, inputs.dtype)
    value, grad_weight, grad_bias = objective(matrix.astype(dtype, copy=False), bias, grad_x)
    value = np.asarray(value if divisor else math.nan, dtype)
    results = (
        value.reshape(axes.batch_shape if reduction == "none" else ())[()],
        grad_x.reshape(inputs.shape),
        grad_weight.astype(matrix.dtype, copy=False),
        None if bias is None or grad_bias is None else grad_bias.astype(bias.dtype),
    )
    return LinearResult(*(to_library_of(x, result) for result in results))
