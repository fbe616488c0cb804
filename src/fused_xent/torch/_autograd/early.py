"""A gradient that the forward pass has written, for an upstream gradient of 1."""

import math

import torch
from torch import Tensor

from fused_xent.torch._tensors import is_readable


def is_one(upstream: Tensor) -> bool:
    """False where that cannot be seen without stalling a device."""
    if not upstream.is_cpu:
        return False
    return bool((upstream == 1).all()) if upstream.ndim else upstream.item() == 1


def scale(grad: Tensor, upstream: Tensor, row_axis: int | None, out: Tensor | None) -> Tensor:
    """`grad * upstream`. If `grad` has rows along `row_axis`, those that are 0 stay so.

    A row without an upstream gradient gets none, whatever it holds.
    """
    can_read, is_per_row = is_readable(upstream), upstream.ndim > 0
    if can_read and not is_per_row and math.isfinite(upstream.item()):
        return torch.mul(grad, upstream, out=out)
    # Without an axis, a device would round the factor to a half type first.
    factor = upstream.unsqueeze((row_axis or 0) if is_per_row else 0)
    if row_axis is not None and not (can_read and upstream.isfinite().all()):
        factor = torch.where(grad.any(row_axis, keepdim=True), factor, 0)
    scaled = torch.mul(grad, factor, out=out)
    has_zeros = is_per_row and not (can_read and upstream.all())
    return scaled.masked_fill_(factor == 0, 0) if has_zeros else scaled
