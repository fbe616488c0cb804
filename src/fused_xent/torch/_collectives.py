"""What the ranks of a process group exchange."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._inputs.targets import LabelError

_PASSED, _REFUSED, _BAD_LABEL = range(3)


def all_gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `part`, stacked on a new first axis."""
    parts = part.new_empty(dist.get_world_size(group), *part.shape)
    dist.all_gather(list(parts), part.contiguous(), group)
    return parts


def exchange(
    numbers: list[int], group: dist.ProcessGroup, device: torch.device | None
) -> list[list[int]]:
    """For each of these numbers, its value on every rank."""
    return all_gather(torch.tensor(numbers, device=device), group).T.tolist()


def raise_on_all_ranks(
    group: dist.ProcessGroup | None, input: object
) -> contextlib.AbstractContextManager[None]:
    """If the checks inside raise on one rank, raise on all, so that none is left waiting."""
    return (
        contextlib.nullcontext()
        if group is None
        else _exchange_errors(group, getattr(input, "device", None))
    )


@contextlib.contextmanager
def _exchange_errors(group: dist.ProcessGroup, device: torch.device | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        exchange([_BAD_LABEL if isinstance(error, LabelError) else _REFUSED], group, device)
        raise
    (codes,) = exchange([_PASSED], group, device)
    if _BAD_LABEL in codes:
        raise LabelError(
            f"targets holds a label that is no class on rank {codes.index(_BAD_LABEL)}"
        )
    if _REFUSED in codes:
        raise ValueError(
            f"rank {codes.index(_REFUSED)} refused its arguments; its error names the cause"
        )


# All ranks compute the same loss from the gathered parts, so each holds the whole gradient and
# takes its own part of it. The two are each other's derivative.
class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return all_gather(part, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _TakeOwn.apply(upstream, ctx.group), None  # type: ignore[no-untyped-call]


class _TakeOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return parts[dist.get_rank(group)].clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return Gather.apply(upstream, ctx.group), None  # type: ignore[no-untyped-call]
