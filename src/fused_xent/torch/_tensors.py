"""What kind of tensor one is, and small operations that torch lacks."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_xent._runtime.memory import HUGE_FROM, prefer_huge_pages
from fused_xent.torch._private import is_traced, is_transformed

# Tensors of these types hold ordinary memory.
PLAIN: Final = (Tensor, torch.nn.Parameter)


def needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be looked at without stalling a device."""
    return tensor.is_cpu and type(tensor) in PLAIN


def is_concrete(tensor: Tensor) -> bool:
    """Whether this is a plain tensor that nothing traces or transforms."""
    return type(tensor) in PLAIN and not is_traced() and not is_transformed(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether a call may branch on its values."""
    return tensor.is_cpu and is_concrete(tensor)


def as_plain(tensor: Tensor) -> Tensor:
    """A subclass that only marks a tensor, such as a torchvision mask, holds ordinary memory."""
    kind = type(tensor)
    if (
        kind in PLAIN
        or is_dynamo_compiling()
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return tensor
    return tensor.as_subclass(Tensor)


def loss_type(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def widest_type(tensor: Tensor) -> torch.dtype:
    """MPS and some other devices have no float64."""
    return torch.float64 if tensor.device.type in ("cpu", "cuda") else torch.float32


def with_huge_pages(fresh: Tensor) -> Tensor:
    if fresh.nbytes >= HUGE_FROM and on_host(fresh):
        prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def rearrange(targets: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """Torch cannot index or gather the wider unsigned types, but can select from their bits."""
    if targets.dtype.is_signed or targets.itemsize == 1:
        return select(targets)
    signed = {2: torch.int16, 4: torch.int32, 8: torch.int64}[targets.itemsize]
    return select(targets.view(signed)).view(targets.dtype)


def row_blocks(shape: Sequence[int], size: int) -> Iterator[tuple[int | slice | EllipsisType, ...]]:
    """Indices that cut logits into blocks of whole rows: one row, or at most `size` elements."""
    if len(shape) < 2 or math.prod(shape) <= size:
        yield (...,)
    elif step := size // math.prod(shape[1:]):
        yield from ((slice(first, first + step),) for first in range(0, shape[0], step))
    else:
        yield from ((i, *inner) for i in range(shape[0]) for inner in row_blocks(shape[1:], size))
