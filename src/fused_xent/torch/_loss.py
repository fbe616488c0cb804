"""The functions that take logits."""

from typing import Any

import torch
from torch import Tensor

from fused_xent._layout import Axes
from fused_xent._options import check_integer
from fused_xent._problem import Options
from fused_xent.torch import _formulas, _ops, _tracing
from fused_xent.torch._checks import check_targets, check_tensors, read_options
from fused_xent.torch._shards import together


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int | None = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    axis: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with the options of `fused_softmax_xent` as keywords.

    The classes are on axis 1, or 0 without a batch, unless `axis` says otherwise. With a
    `process_group`, `input` holds this rank's share of the classes.
    """
    if size_average is not None or reduce is not None:
        reduction = (
            "none"
            if reduce is not None and not reduce
            else "sum"
            if size_average is not None and not size_average
            else "mean"
        )
    given = ignore_index, label_smoothing, reduction, normalizer, temperature, softcap, z_loss
    if process_group is not None:
        run = torch.compiler.disable(_sharded) if torch.compiler.is_compiling() else _sharded
        return run(input, target, weight, sample_weight, axis, given, process_group)
    tensors, class_axis, options = _read(input, target, weight, sample_weight, axis, given)
    if _tracing.has_kernel(*tensors):
        return _ops.loss(tensors, class_axis, options)  # type: ignore[no-any-return]
    return _formulas.loss(tensors, class_axis, options)


def _read(
    input: Tensor,
    target: Tensor,
    weight: Any,
    sample_weight: Any,
    axis: int | None,
    given: tuple[Any, ...],
) -> tuple[_ops.Operands, int, Options]:
    check_tensors("input", input, target=target, weight=weight, sample_weight=sample_weight)
    options, divisor = read_options(*given)
    class_axis = min(1, input.ndim - 1) if axis is None else check_integer("axis", axis)
    return (input, target, weight, sample_weight, divisor), class_axis, options


def _sharded(
    input: Tensor,
    target: Tensor,
    weight: Any,
    sample_weight: Any,
    axis: int | None,
    given: tuple[Any, ...],
    group: Any,
) -> Tensor:
    with together(group, input.device):
        tensors, class_axis, options = _read(input, target, weight, sample_weight, axis, given)
        axes = Axes("input", tuple(input.shape), class_axis)
    shard = check_targets(axes, target, weight, sample_weight, options, group)
    return _formulas.loss(tensors, class_axis, options, shard)


def token_log_probs(
    logits: Tensor, index: Tensor, *, temperature: float = 1.0, return_entropy: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Return log_softmax(logits / temperature) at `index`, for classes on the last axis.

    With `return_entropy`, also return each row's entropy, detached.
    """
    check_tensors("logits", logits, index=index)
    if index.shape != logits.shape[:-1]:
        raise ValueError(
            f"index must have shape {tuple(logits.shape[:-1])}, got {tuple(index.shape)}"
        )
    options, _ = read_options(None, 0.0, "none", None, temperature, None, 0.0)
    tensors = logits, index, None, None, None
    if _tracing.has_kernel(*tensors):
        found = _ops.loss(tensors, -1, options, return_entropy)
        return (-found[0], found[1]) if return_entropy else -found
    loss = _formulas.loss(tensors, -1, options)
    return (-loss, _formulas.entropy(logits, options.temperature)) if return_entropy else -loss
