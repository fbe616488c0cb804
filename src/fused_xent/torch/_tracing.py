"""What a call's tensors and surroundings allow."""

import functools
import warnings
from typing import Final

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_xent._backends import NO_CUDA, has_cuda
from fused_xent._tensors import on_gpu

_HAS_CUDA: Final = has_cuda()
_PLAIN: Final = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether something records or intercepts operations, and would miss a direct call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether vmap, torch.func or forward mode is at work. Those cannot see through a kernel."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def is_plain(*tensors: Tensor | None) -> bool:
    return all(t is None or type(t) in _PLAIN for t in tensors)


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be looked at without stalling a device."""
    return tensor.is_cpu and type(tensor) in _PLAIN


def can_read(tensor: Tensor) -> bool:
    return on_host(tensor) and not is_traced() and not is_transformed(tensor)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def has_kernel(logits: Tensor, *others: Tensor | None) -> bool:
    """The kernels read plain tensors, and differentiate with respect to the logits alone."""
    for t in others:
        if t is not None and (
            type(t) not in _PLAIN or (t.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return (
        type(logits) in _PLAIN and not is_transformed(logits, *others) and has_device_kernel(logits)
    )


def has_device_kernel(tensor: Tensor) -> bool:
    if not on_gpu(tensor):
        return tensor.is_cpu
    if not _HAS_CUDA and not torch.compiler.is_compiling():
        _warn_once()
    return _HAS_CUDA


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"computing with torch operations, because {NO_CUDA}", RuntimeWarning, stacklevel=5
    )


def needs_formulas(upstream: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or batched."""
    if torch.is_grad_enabled() or is_transformed(upstream):
        return True
    return not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(
        upstream
    )
