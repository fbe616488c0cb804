"""Runs the Triton backend on a call's tensors. Triton is imported when the first one arrives."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import as_int64_label
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import SUM
from fused_xent.torch import _private
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._collectives import all_gather

if TYPE_CHECKING:
    from fused_xent._backends.triton import Stages


@functools.cache
def _backend() -> ModuleType:
    return importlib.import_module("fused_xent._backends.triton")


@functools.cache
def why_unavailable(device: torch.device) -> str | None:
    """Triton may be absent, lack a C compiler, or not know the GPU. Only a launch tells."""
    if device.type not in ("cuda", "cpu"):
        return "it serves only NVIDIA and AMD GPUs"
    try:
        if device.type == "cpu" and not _backend().IS_INTERPRETED:
            return "it takes arrays on the CPU only under TRITON_INTERPRET=1"
        with _private.without_transforms():  # The answer is kept, whatever the first caller does.
            labels = torch.zeros(1, dtype=torch.int64, device=device)
            logits = labels.new_zeros(1, 2, dtype=torch.float32)
            evaluate(logits, Targets(labels), Call(CrossEntropy(), SUM, -1, {}))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@functools.cache
def serves(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if reason := why_unavailable(device):
        message = f"fused-xent computes with torch operations, because Triton fails: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return reason is None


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


def stages(
    logits: Tensor,
    targets: Targets | None,
    call: Call,
    extras: tuple[str, ...] = (),
    form: str = "loss",
) -> "Stages":
    axes, given = Axes("input", tuple(logits.shape), call.axis), dict[str, object]()
    if targets is not None:
        target = _on_device("target", targets.target, logits)
        if targets.check_shapes(
            axes, axes.classes if call.shard is None else call.shard.all_classes
        ):
            labels = target.double() if target.is_floating_point() else target.long()
            given["labels"] = labels.contiguous()
            is_unsigned = not target.dtype.is_signed
            given["ignore_index"] = as_int64_label(call.loss.ignore_index, is_unsigned)
        else:
            call.loss.check_probability_targets()
            given["probabilities"] = _as_floats(target).movedim(call.axis, -1)
        for name in "weight", "sample_weight":
            if (weights := getattr(targets, name)) is not None:
                weights = _as_floats(_on_device(name, weights, logits))
                given[name] = (weights.float() if weights.itemsize < 4 else weights).contiguous()
    matrix = logits.resolve_neg().movedim(call.axis, -1)
    problem = _backend().Problem(matrix, call.loss, shard=call.shard, form=form, extras=extras)
    return _backend().Stages(problem._replace(**given))  # type: ignore[no-any-return]


def evaluate(
    logits: Tensor, targets: Targets, call: Call, extras: tuple[str, ...] = ()
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return the loss, what `write` needs, and the extras."""
    own = stages(logits, targets, call, extras)
    found = own.measure()
    if call.group is not None:
        found = all_gather(own.merge(found)[..., 0], call.group).movedim(0, -1).contiguous()
    divisor: Tensor | float | None = call.reduction.divisor
    if "normalizer" in call.unread:
        divisor = call.unread["normalizer"].to(logits.device, torch.float64)
    return own.finish(found, call.reduction.per_row, divisor)


def write(
    logits: Tensor,
    targets: Targets,
    call: Call,
    kept: Tensor,
    grad: Tensor,
    upstream: Tensor | float,
    hessian: Tensor | None = None,
) -> None:
    if isinstance(upstream, Tensor):
        upstream = upstream.resolve_neg().to(logits.device).contiguous()
    hessian = None if hessian is None else hessian.movedim(call.axis, -1)
    out, per_row = grad.movedim(call.axis, -1), call.reduction.per_row
    stages(logits, targets, call).write(kept, per_row, out, upstream, hessian)


def diverge(
    logits: Tensor,
    teacher: Tensor,
    scale: Tensor,
    loss: Divergence,
    grad: Tensor | None,
    upstream: Tensor | float = 1.0,
) -> Tensor:
    """For classes on the last axis."""
    operands = (
        logits.resolve_neg(),
        _on_device("teacher", teacher, logits),
        scale.double().contiguous(),
    )
    return _backend().diverge(*operands, loss, grad, upstream)  # type: ignore[no-any-return]
