"""The divergence from a teacher, whose logits are the target."""

import math

import torch
from torch import Tensor

from fused_xent._formulas.divergence import divergence_rows
from fused_xent._spec.divergence import Divergence
from fused_xent.torch import _formulas, _kernels, _labels
from fused_xent.torch._call import Call, Outputs, Targets
from fused_xent.torch._losses.protocol import Loss
from fused_xent.torch._reduction import reduce_rows
from fused_xent.torch._tensors import PLAIN, loss_type, widest_type


def _textbook(logits: Tensor, teacher: Tensor, counted: Tensor, loss: Divergence) -> Tensor:
    """Each row's loss, in a form whose value and gradient cancel near the teacher."""

    def log_softmax(x: Tensor, cap: float | None) -> Tensor:
        z = _formulas.capped(_formulas.without_undefined(x, counted), cap)
        shifted = (z - z.detach().amax(-1, keepdim=True)) / loss.temperature
        return shifted.clamp(-1e30).log_softmax(-1)

    log_p, log_t = log_softmax(logits, loss.softcap), log_softmax(teacher, loss.teacher_softcap)
    a, b = loss.shares
    if not (a and b):
        return (log_p.exp() * (log_p - log_t) if a else log_t.exp() * (log_t - log_p)).sum(-1)
    # The second derivative of `logaddexp` overflows.
    parts = log_t + math.log(a), log_p + math.log(b)
    larger = torch.maximum(*parts).detach()
    log_m = larger + ((parts[0] - larger).exp() + (parts[1] - larger).exp()).log()
    return (a * log_t.exp() * (log_t - log_m) + b * log_p.exp() * (log_p - log_m)).sum(-1)


def _formula(logits: Tensor, targets: Targets, call: Call, is_exact: bool) -> Outputs:
    """If it `is_exact`, the gradient takes the widest type, and the value the kernels' form."""
    rows = _labels.checked_scan(call.axes(logits), targets, call)
    assert isinstance(call.loss, Divergence)
    assert rows.probabilities is not None
    dtype = widest_type(logits) if is_exact or not call.loss.suits_float32() else loss_type(logits)
    x, teacher = logits.movedim(call.axis, -1).to(dtype), rows.probabilities.to(dtype)
    losses = _textbook(x, teacher, rows.counted(), call.loss)
    if is_exact:
        exact, _ = divergence_rows(torch, x.detach(), teacher.detach(), call.loss, False)
        losses = exact.squeeze(-1) + (losses - losses.detach())
    return (reduce_rows(losses, rows, targets, call).to(loss_type(logits)),)


class DivergenceLoss(Loss):
    takes_subclasses = True

    def prefers_early_gradient(self, logits: Tensor, call: Call) -> bool:
        """Only Triton can write the gradient without measuring again, which costs the most."""
        if type(logits) not in PLAIN or logits.is_cuda:
            return False
        return logits.itemsize > 2 or super().prefers_early_gradient(logits, call)

    def write_target(
        self, logits: Tensor, targets: Targets, call: Call, grad: Tensor, upstream: Tensor
    ) -> None:
        call = call.read_loss()
        assert isinstance(call.loss, Divergence)
        swapped = call._replace(loss=call.loss.swapped())
        _kernels.write(targets.target, targets._replace(target=logits), swapped, (), grad, upstream)

    def formula(self, logits: Tensor, targets: Targets, call: Call) -> Outputs:
        return _formula(logits, targets, call.read_loss(), is_exact=True)

    def formula_for_curvature(self, logits: Tensor, targets: Targets, call: Call) -> Outputs:
        return _formula(logits, targets, call.read_loss(), is_exact=False)
