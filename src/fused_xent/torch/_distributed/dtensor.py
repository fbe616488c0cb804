"""Logits that are a DTensor with sharded classes, as a call on this rank's shard."""

import math
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_xent._backends.protocol import Shard
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._labels import scan_on_host
from fused_xent.torch._tensors import needs_grad, on_host

T = TypeVar("T")


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def whole(value: T) -> T:
    return value.full_tensor() if is_dtensor(value) else value  # type: ignore[attr-defined]


def local_call(logits: Any, targets: Targets, call: Call) -> tuple[Tensor, Targets, Call] | None:
    """Return None for any other layout. All ranks know all shapes, so only statistics are sent."""
    axes, mesh = call.axes(logits), logits.device_mesh
    split = [dim for dim, placement in enumerate(logits.placements) if not placement.is_replicate()]
    layout = sys.modules["torch.distributed.tensor"]
    by_class = layout.Shard(axes.axis), layout.Shard(axes.axis - logits.ndim)
    if len(split) != 1 or logits.placements[split[0]] not in by_class:
        return None
    ranks, size = mesh.size(split[0]), math.ceil(axes.classes / mesh.size(split[0]))
    if (ranks - 1) * size >= axes.classes or any(map(needs_grad, targets[:2])):
        return None
    local, first = logits.to_local(), size * mesh.get_local_rank(split[0])
    target: Any = targets.target
    if targets.check_shapes(axes, axes.classes):
        target = whole(target).reshape(axes.batch_shape)
    elif is_dtensor(target):
        target = target.redistribute(mesh, logits.placements).to_local()
    else:
        target = target.narrow(axes.axis, first, local.shape[axes.axis])
    if target.shape == local.shape and not target.is_floating_point():
        target = target.to(torch.float32)  # On a shard of one class, integers would be labels.
    options = {name: whole(number) for name, number in call.tensor_options.items()}
    call = call._replace(
        group=mesh.get_group(split[0]), shard=Shard(first, axes.classes), tensor_options=options
    )
    if on_host(target):
        scan_on_host(tuple(local.shape), Targets(target), call)
    return local, Targets(target, whole(targets.weight), whole(targets.sample_weight)), call


def replicated(loss: Tensor, logits: Any) -> Tensor:
    layout, mesh = sys.modules["torch.distributed.tensor"], logits.device_mesh
    return layout.DTensor.from_local(loss, mesh, [layout.Replicate()] * mesh.ndim)  # type: ignore[no-any-return]
