"""A call off the CPU: on Triton if that can serve it, and else in torch operations."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fused_xent.torch import _formulas, _operations, _private, _self_check, _triton
from fused_xent.torch._call import Call, Targets

# What a forward pass leaves for the backward pass.
Kept: TypeAlias = Sequence[Tensor | None]


def has_triton(logits: Tensor, call: Call) -> bool:
    """Of the numbers on a device, its kernels read only the normalizer."""
    is_read = all(name == "normalizer" or t.is_cpu for name, t in call.unread.items())
    return is_read and _self_check.CROSS_ENTROPY.passes(logits.device)


def evaluate(
    logits: Tensor,
    targets: Targets,
    call: Call,
    grad: Tensor | None = None,
    upstream: Tensor | float = 1.0,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None, Kept]:
    """Either fill `grad`, or return what `write` needs for that."""
    if has_triton(logits, call):
        loss, kept, extras = _triton.evaluate(
            logits,
            targets,
            call,
            grad,
            upstream,
            extras=("entropy",) * with_entropy,
            keeps=grad is None,
        )
        return loss, extras.get("entropy"), [kept]
    with torch.no_grad(), _private.without_autocast():
        entropy = _formulas.entropy(logits, targets, call).contiguous() if with_entropy else None
        loss, saved = _operations.evaluate(logits, targets, call)
        if grad is not None:
            _operations.write(logits, call, saved, grad, upstream)
        return loss, entropy, saved


def write(
    logits: Tensor, targets: Targets, call: Call, kept: Kept, grad: Tensor, upstream: Tensor | float
) -> None:
    on_triton = has_triton(logits, call)
    # An operator passes on the one tensor that Triton keeps, and nothing of torch operations.
    if len(kept) < (1 if on_triton else 2):
        evaluate(logits, targets, call, grad, upstream)
    elif on_triton:
        assert kept[0] is not None
        _triton.write(logits, targets, call, kept[0], grad, upstream)
    else:
        with torch.no_grad(), _private.without_autocast():
            _operations.write(logits, call, kept, grad, upstream)
