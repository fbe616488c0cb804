"""A kernel under autograd, without the dispatcher.

As a rule the forward pass computes the loss alone, and the backward pass writes the gradient with
the upstream gradient folded in. That reads the logits twice, but holds no gradient in between, and
scales it before it is rounded.
"""

from typing import Any, Final

import torch
from torch import Tensor

from fused_xent.torch import _private, _routing
from fused_xent.torch._autograd import backward, early
from fused_xent.torch._call import Call, Outputs, Targets
from fused_xent.torch._losses import LOSSES
from fused_xent.torch._tensors import with_huge_pages


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, _: Tensor | None, targets: Targets, call: Call
    ) -> Outputs:
        loss, grad, keeps = LOSSES[call.form], None, logits.requires_grad
        if keeps and loss.prefers_early_gradient(logits, call):
            grad, keeps = with_huge_pages(torch.empty_like(logits)), False
        outputs, kept = loss.evaluate(logits, targets, call, grad, 1.0, keeps)
        ctx.call, ctx.is_handed_over = call, False
        ctx.save_for_backward(grad, logits, *targets, *kept)
        if call.extras:
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (grad, *operands), call, needs = ctx.saved_tensors, ctx.call, ctx.needs_input_grad
        route = _routing.choose_backward_route(upstreams, call)
        if grad is None or route is not _routing.DIRECT:
            return *backward.gradients(route, call, operands, upstreams, needs), None, None
        is_one, of_target = early.is_one(upstreams[0]), None
        if not (is_one or grad.itemsize > 2):  # A half type must be scaled before it is rounded.
            return *backward.gradients(route, call, operands, upstreams, needs), None, None
        if needs[1]:
            of_target = backward.gradients(route, call, operands, upstreams, (False, True))[1]
        if ctx.is_handed_over:  # A second backward pass must give the same bits as the first.
            grad = with_huge_pages(torch.empty_like(grad))
            LOSSES[call.form].evaluate(operands[0], Targets(*operands[1:4]), call, grad)
        grad, ctx.is_handed_over = grad.data, True
        if not is_one:
            early.scale(grad, upstreams[0], call.axis, grad)
        return grad, of_target, None, None


_apply: Final = _private.direct_apply(_Direct)


def evaluate(logits: Tensor, targets: Targets, call: Call) -> Outputs:
    logits = _private.unwrap_if_dead(logits)  # It may have outlived a transform.
    target = targets.target if targets.target.requires_grad else None
    if (logits.requires_grad or target is not None) and torch.is_grad_enabled():
        return _apply(logits, target, targets, call)  # type: ignore[no-any-return]
    return LOSSES[call.form].evaluate(logits, targets, call)[0]
