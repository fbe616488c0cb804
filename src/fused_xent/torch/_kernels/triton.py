"""Runs the Triton backend on a call's tensors. Triton is imported when the first one arrives."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fused_xent._inputs.targets import as_int64_label
from fused_xent.torch._call import Call, Kept, Number, Outputs, Targets
from fused_xent.torch._distributed.collectives import all_gather


@functools.cache
def _backend() -> ModuleType:
    return importlib.import_module("fused_xent._backends.triton")


def is_interpreted() -> bool:
    return bool(_backend().IS_INTERPRETED)


def _on_device(name: str, tensor: Tensor, logits: Tensor) -> Tensor:
    if tensor.device != logits.device:
        raise TypeError(
            f"{name} must be on {logits.device}, as the logits are, got a tensor on {tensor.device}"
        )
    return tensor.resolve_neg()


def _as_floats(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.itemsize > 1:
        return tensor
    return tensor.to(torch.float32 if tensor.itemsize < 4 else torch.float64)


def _classes_last(tensor: Tensor | None, axis: int) -> Tensor | None:
    return tensor if tensor is None or axis in (-1, tensor.ndim - 1) else tensor.movedim(axis, -1)


def _read_targets(
    logits: Tensor, targets: Targets, call: Call
) -> tuple[dict[str, Any], int | None]:
    """Return the backend's operands, and `ignore_index` as it compares with the labels."""
    axes, index = call.axes(logits), None
    target, given = _on_device("target", targets.target, logits), dict[str, Any]()
    if targets.check_shapes(axes, call.all_classes(axes)):
        index = as_int64_label(call.loss.ignore_index, not target.dtype.is_signed)
        if target.dtype not in (torch.int64, torch.int32):
            target = target.double() if target.is_floating_point() else target.long()
        given["labels"] = target.contiguous()
    else:
        call.loss.check_probability_targets()
        given["other"] = _classes_last(_as_floats(target), call.axis)
    for name in "weight", "sample_weight":
        if (weights := getattr(targets, name)) is not None:
            weights = _as_floats(_on_device(name, weights, logits))
            given[name] = (weights.float() if weights.itemsize < 4 else weights).contiguous()
    return given, index


def _split_upstream(upstream: Number, logits: Tensor) -> tuple[dict[str, Tensor], float]:
    """A kernel takes it as a number, as a tensor of one, or as one for each row."""
    if not isinstance(upstream, Tensor):
        return {}, upstream
    name = "row_upstream" if upstream.ndim else "upstream"
    return {name: upstream.resolve_neg().to(logits.device).contiguous()}, 1.0


def kept_size(rows: int, call: Call) -> int:
    """The most float64 numbers that `evaluate` keeps."""
    return 1 + rows * (9 if call.form == "divergence" else 4)


def evaluate(
    logits: Tensor,
    targets: Targets | None,
    call: Call,
    grad: Tensor | None = None,
    scale: Number = 1.0,
    keeps: bool = False,
    output: str = "loss",
) -> tuple[Outputs, Kept]:
    """Without targets, `output` is "softmax", "log_softmax" or "logsumexp"."""
    backend, divisor, extras = _backend(), call.reduction.divisor, call.extras
    given, index = ({}, None) if targets is None else _read_targets(logits, targets, call)
    factors, number = _split_upstream(scale, logits)
    hessian = torch.empty_like(logits) if "hessian" in extras else None
    if "normalizer" in call.tensor_options:
        given["normalizer"] = call.tensor_options["normalizer"].resolve_neg().to(logits.device)
    operands = backend.Operands(
        _classes_last(logits.resolve_neg(), call.axis),
        out=_classes_last(grad, call.axis),
        hessian=_classes_last(hessian, call.axis),
        **given,
        **factors,
    )
    settings = backend.Settings(
        call.loss, call.reduction.per_row, divisor is None, keeps, index, call.shard, output, extras
    )
    gather = None if (group := call.group) is None else lambda local: all_gather(local, group)
    loss, kept, columns = backend.evaluate(
        operands, settings, 1.0 if divisor is None else divisor, number, gather
    )
    return (loss, *(columns.get(name, hessian) for name in extras)), [kept] * keeps


def write(
    logits: Tensor, targets: Targets, call: Call, kept: Kept, grad: Tensor, upstream: Number
) -> None:
    if not kept:
        evaluate(logits, targets, call, grad, upstream)
        return
    backend, (given, index) = _backend(), _read_targets(logits, targets, call)
    factors, scale = _split_upstream(upstream, logits)
    x, out = _classes_last(logits.resolve_neg(), call.axis), _classes_last(grad, call.axis)
    settings = backend.Settings(call.loss, call.reduction.per_row, False, False, index, call.shard)
    backend.write(backend.Operands(x, out=out, **given, **factors), settings, kept[0], scale)
