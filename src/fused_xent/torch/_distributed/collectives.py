"""Gathering a tensor from all ranks, with and without derivatives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `part`, stacked on a new first axis."""
    parts = part.new_empty(dist.get_world_size(group), *part.shape)
    dist.all_gather(list(parts), part.contiguous(), group)
    return parts


# All ranks compute the same loss from the gathered parts, so each holds the whole gradient and
# takes its own part of it. The two are each other's derivative.
class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return all_gather(part, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _TakeLocal.apply(upstream, ctx.group), None  # type: ignore[no-untyped-call]


class _TakeLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return parts[dist.get_rank(group)].clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return Gather.apply(upstream, ctx.group), None  # type: ignore[no-untyped-call]
