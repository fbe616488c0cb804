"""Classes spread over the ranks of a process group, in rank order."""

import contextlib
from collections.abc import Iterator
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


@contextlib.contextmanager
def together(group: Any, device: Any) -> Iterator[None]:
    """If the checks inside raise on one rank, raise on all, so that none is left waiting."""
    if group is None:
        yield
        return
    try:
        yield
    except Exception as error:
        exchange(2 if isinstance(error, LabelError) else 1, group, device)
        raise
    codes = exchange(0, group, device)
    if 2 in codes:
        raise LabelError(f"targets holds a label that is no class on rank {codes.index(2)}")
    if 1 in codes:
        raise ValueError(f"rank {codes.index(1)} refused its arguments; its error names the cause")


def exchange(number: int, group: Any, device: torch.device) -> list[int]:
    return _all_gather(torch.tensor(number, device=device), group).tolist()


def find_shard(group: Any, own_classes: int, device: torch.device) -> Shard:
    sizes = exchange(own_classes, group, device)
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
