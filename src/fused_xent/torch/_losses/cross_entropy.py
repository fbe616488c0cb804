"""The cross-entropy, of labels or of probabilities."""

import torch
from torch import Tensor

from fused_xent.torch import _formulas
from fused_xent.torch._call import Call, Outputs, Targets
from fused_xent.torch._losses.protocol import Loss
from fused_xent.torch._reduction import times_upstream
from fused_xent.torch._tensors import on_host


class CrossEntropyLoss(Loss):
    def write_target(
        self, logits: Tensor, targets: Targets, call: Call, grad: Tensor, upstream: Tensor
    ) -> None:
        options, q = call.options(), targets.target.movedim(call.axis, -1)
        z = _formulas.capped(logits.movedim(call.axis, -1), options.get("softcap"))
        if "temperature" in options:
            z = (z - z.amax(-1, keepdim=True)) / options["temperature"]
        scales = times_upstream(self.row_scales(call.axes(logits), targets, call).scales, upstream)
        scale = scales.unsqueeze(-1) * (options.get("label_smoothing", 0) - 1)
        log_p = z.log_softmax(-1)
        if not (on_host(log_p) and log_p.sum().isfinite()):  # Masks take longer than the rest.
            log_p.masked_fill_((scale == 0) | (log_p.isneginf() & (q == 0)), 0)
        if targets.weight is not None:
            weight = targets.weight.to(scale.dtype)
            unit = _formulas.weight_unit(weight)
            log_p, scale = log_p.mul_((weight / unit).to(z.dtype)), scale * unit
        torch.mul(log_p, scale.to(z.dtype), out=grad.movedim(call.axis, -1))

    def formula(self, logits: Tensor, targets: Targets, call: Call) -> Outputs:
        return _formulas.cross_entropy(logits, targets, call)
