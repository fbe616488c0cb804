"""First derivatives without autograd: on the host, on Triton, or in torch operations."""

from typing import Protocol

from torch import Tensor

from fused_xent.torch import _private
from fused_xent.torch._call import Call, Kept, Number, Outputs, Targets
from fused_xent.torch._kernels import host, operations, self_check, triton
from fused_xent.torch._tensors import PLAIN


class Kernel(Protocol):
    """It takes the cross-entropy and the divergence. `grad` may be the logits."""

    def evaluate(
        self,
        logits: Tensor,
        targets: Targets,
        call: Call,
        grad: Tensor | None,
        scale: Number,
        keeps: bool,
    ) -> tuple[Outputs, Kept]:
        """Fill `grad` times `scale`, or if it `keeps`, return what helps a later `write`."""

    def write(
        self,
        logits: Tensor,
        targets: Targets,
        call: Call,
        kept: Kept,
        grad: Tensor,
        upstream: Number,
    ) -> None:
        """`upstream` is one number, or one for each row."""


def _read(logits: Tensor, call: Call) -> Call:
    """A divergence's numbers select among formulas, so they are read even from a device."""
    call = call.read(logits.is_cpu)
    return call.read_loss() if call.form == "divergence" else call


def is_on_triton(logits: Tensor, call: Call) -> bool:
    return logits.is_cuda and choose_kernel(logits, _read(logits, call)) is triton


def choose_kernel(logits: Tensor, call: Call) -> Kernel:
    if type(logits) not in PLAIN:
        return operations
    if logits.is_cpu:
        return host
    # Of the numbers on a device, Triton's kernels read only the normalizer.
    is_read = all(name == "normalizer" or t.is_cpu for name, t in call.tensor_options.items())
    return triton if is_read and self_check.of_triton(call).passes(logits.device) else operations


def evaluate(
    logits: Tensor,
    targets: Targets,
    call: Call,
    grad: Tensor | None = None,
    scale: Number = 1.0,
    keeps: bool = False,
) -> tuple[Outputs, Kept]:
    call = _read(logits, call) if call.tensor_options else call
    return choose_kernel(logits, call).evaluate(logits, targets, call, grad, scale, keeps)


def write(
    logits: Tensor, targets: Targets, call: Call, kept: Kept, grad: Tensor, upstream: Tensor
) -> None:
    call = _read(logits, call) if call.tensor_options else call
    upstream = _private.with_memory(upstream)
    choose_kernel(logits, call).write(logits, targets, call, kept, grad, upstream)
