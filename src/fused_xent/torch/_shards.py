"""Classes spread over the ranks of a process group, in rank order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._targets import LabelError


class Shard(NamedTuple):
    group: Any  # None if this process holds all classes
    first_class: int
    classes: int  # of all ranks

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, stacked on a new last axis."""
        return _Gather.apply(part, self.group)  # type: ignore[no-any-return, no-untyped-call]


def _all_gather(part: Tensor, group: Any) -> Tensor:
    part = part.contiguous()
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part, group)
    return torch.stack(parts, -1)


def find_shard(
    group: Any, own_classes: int, device: torch.device, check: Callable[[int], object]
) -> Shard:
    """Agree on the shards, and run `check(all classes)`: if one rank raises, all do."""
    sizes = _all_gather(torch.tensor(own_classes, device=device), group).tolist()
    failure: Exception | None = None
    try:
        check(sum(sizes))
    except (TypeError, ValueError) as error:
        failure = error
    code = 0 if failure is None else 2 if isinstance(failure, LabelError) else 1
    codes = _all_gather(torch.tensor(code, device=device), group).tolist()
    if failure is not None:
        raise failure
    if 2 in codes:
        raise LabelError(f"targets holds a label that is no class on rank {codes.index(2)}")
    if 1 in codes:
        raise ValueError(f"rank {codes.index(1)} refused its arguments; its error names the cause")
    return Shard(group, sum(sizes[: dist.get_rank(group)]), sum(sizes))


# All ranks compute the same loss from the gathered parts, so each holds the whole gradient and
# takes its own part of it. The two are each other's derivative.
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_gather(part, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return _TakeOwn.apply(upstream, ctx.group), None  # type: ignore[no-untyped-call]


class _TakeOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return parts[..., dist.get_rank(group)].clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return _Gather.apply(upstream, ctx.group), None  # type: ignore[no-untyped-call]
