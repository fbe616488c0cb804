"""A kernel's forward pass as an operator, for tracers to record."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_xent.torch import _kernels, _operators, _routing
from fused_xent.torch._autograd import backward
from fused_xent.torch._autograd.derived import gradients_of
from fused_xent.torch._call import Call, Outputs, Targets
from fused_xent.torch._losses import LOSSES


def evaluate(logits: Tensor, targets: Targets, call: Call) -> Outputs:
    return tuple(_operators.run(torch.ops.fused_xent.loss, call, logits, *targets)[:-1])


def _room_for_kept(logits: Tensor, call: Call) -> Tensor:
    """Of what the kernels keep, the last result holds Triton's tensor, if that runs."""
    if not logits.is_cuda:
        return logits.new_empty(0)
    size = _kernels.triton.kept_size(math.prod(call.axes(logits).batch_shape), call)
    return logits.new_empty(size, dtype=torch.float64)


def _forward(call: Call, logits: Tensor, *targets: Any) -> list[Tensor]:
    keeps, room = _kernels.is_on_triton(logits, call), _room_for_kept(logits, call)
    outputs, kept = LOSSES[call.form].evaluate(logits, Targets(*targets), call, keeps=keeps)
    return [*outputs, kept[0].resize_(room.shape) if kept and kept[0] is not None else room]


def _fake(call: Call, logits: Tensor, target: Tensor, *_: Any) -> list[Tensor]:
    outputs = LOSSES[call.form].new_outputs(logits, call.axes(logits), target, call)
    return [*outputs, _room_for_kept(logits, call)]


def _save(ctx: Any, results: list[Tensor], call: Call, *operands: Tensor | None) -> None:
    ctx.call = call
    ctx.save_for_backward(*operands, results[-1])
    ctx.mark_non_differentiable(results[-1])


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> Sequence[Tensor | None]:
    call, operands, upstreams = ctx.call, ctx.saved_tensors, upstreams[:-1]
    if ctx.needs_input_grad[2]:  # A class weight has come to require grad since it was recorded.

        def formula(logits: Tensor, *targets: Any) -> Outputs:
            return LOSSES[call.form].formula(logits, Targets(*targets), call)

        return gradients_of(formula, operands[:4], ctx.needs_input_grad[:4], upstreams)
    route = _routing.choose_backward_route(upstreams, call)
    if route is _routing.DIRECT and not _kernels.is_on_triton(operands[0], call):
        operands = operands[:-1]
    return backward.gradients(route, call, operands, upstreams, ctx.needs_input_grad)


_operators.define("loss", backward.OPERANDS, _forward, _fake, _backward, _save)
