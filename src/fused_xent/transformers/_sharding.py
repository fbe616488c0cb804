"""How the head's weight is kept at hand, where a library shards or offloads it.

When the head returns, FSDP2 frees the weight's memory, so it is gathered again for the loss.
DeepSpeed's ZeRO-3 only lets go of it, so the formula's view keeps it. Both gather it for the
backward pass from a step on the head's output, which moves to the loss.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import Module

from fused_xent.torch import _private
from fused_xent.transformers._lazy.tensor import is_called_by


def stays_at_hand(head: Module) -> bool:
    """Whether its weights can be used after the forward pass, and by this process alone."""
    is_offloaded = any(getattr(vars(m).get("_hf_hook"), "offload", False) for m in head.modules())
    is_sharded = any(isinstance(p, DTensor) or hasattr(p, "ds_id") for p in head.parameters())
    # At any stage, DeepSpeed's engine hooks the gradient of each output.
    is_managed = any(map(_private.is_managed, head.modules())) or is_called_by("DeepSpeedEngine.")
    return not (is_offloaded or is_sharded or is_managed)


def is_gathering_hook(hook: object) -> bool:
    """FSDP's does not look at the gradient, so it can move to any result."""
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def gathering_on_the_way_back(head: Module | None, hooks: Sequence[Any], result: Tensor) -> Tensor:
    """`hooks` are FSDP's. DeepSpeed has an autograd function for each module."""
    if not result.requires_grad:
        return result
    for module in () if head is None else head.modules():
        if "pre_bwd_fn" in vars(module) and list(module.parameters(recurse=False)):
            result = vars(module)["pre_bwd_fn"].apply(result)
    for hook in hooks:
        result.register_hook(hook)
    return result


@contextlib.contextmanager
def gathered(head: Module | None, tensors: Sequence[Tensor]) -> Iterator[None]:
    local = (t.to_local() if isinstance(t, DTensor) else t for t in tensors)
    is_freed = any(t.numel() and not t.untyped_storage().nbytes() for t in local)
    with contextlib.ExitStack() as stack:
        for module in head.modules() if is_freed and head is not None else ():
            if isinstance(module, FSDPModule):
                module.unshard()
                stack.callback(module.reshard)
        yield


@contextlib.contextmanager
def with_torchs_linear() -> Iterator[None]:
    """ZeRO-3 replaces `F.linear` with an autograd function, which would compute the logits."""
    replaced = F.linear
    if not getattr(replaced, "__module__", "").startswith("deepspeed"):
        yield
        return
    F.linear = _private.linear
    try:
        yield
    finally:
        F.linear = replaced
