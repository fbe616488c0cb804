"""Any loss of a linear layer's logits under autograd, without holding them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent.torch import _autograd, _labels, _operators, _private, _routing
from fused_xent.torch._autograd import early, rows
from fused_xent.torch._autograd.derived import gradients_of
from fused_xent.torch._call import Call, Outputs, Upstreams
from fused_xent.torch._linear import operators
from fused_xent.torch._linear.chunks import Sweep, classes_of_a_rank, most_rows, sweep
from fused_xent.torch._linear.layer import Operands, Plan
from fused_xent.torch._linear.products import chunk_type
from fused_xent.torch._losses import LOSSES
from fused_xent.torch._tensors import loss_type, needs_grad


def evaluate(operands: Operands, call: Call, plan: Plan) -> Outputs:
    tensors, targets = operands.layer_tensors(), operands.targets
    route = _routing.choose_route(tensors, targets, call)
    if route is _routing.ROWS:
        scanned = _labels.scan(operands.student.axes(), targets, call)
        layers = operands.without_undefined(~scanned.counted())[:2]
        return rows.evaluate(
            lambda scaled, per_row: evaluate(Operands(*layers, scaled), per_row, plan),
            scanned,
            targets,
            call,
        )
    target_learns = needs_grad(targets.target) and not _private.is_jit_tracing()
    if route not in (_routing.DIRECT, _routing.OPERATOR) or target_learns:
        return _unfused(call, plan, *tensors, *targets)
    plan = _plan_forward(operands, call, plan)
    if route is _routing.OPERATOR:
        return operators.sweep_as_operator(operands, call, plan).outputs
    return _Linear.apply(*tensors, *targets, call, plan)  # type: ignore[no-any-return, no-untyped-call]


def _plan_forward(operands: Operands, call: Call, plan: Plan) -> Plan:
    """Choose what to keep for the backward pass: never more than the logits, as torch does.

    The gradients or the logits each save a product. The gradients cannot be found early under a
    gradient for each row, nor in float16, where the loss scale must precede the rounding.
    """
    needs = tuple([needs_grad(t) for t in operands.layer_tensors()])
    if not any(needs) or _private.is_recorded():
        return plan
    layer, dtype = operands.student, plan.dtypes[0]
    count, features = math.prod(layer.axes().batch_shape), layer.weight.shape[1]
    classes = classes_of_a_rank(layer, call)
    size = needs[0] * count * features + needs[1] * classes * features + needs[2] * classes
    are_smaller = size * loss_type(layer.input).itemsize <= count * classes * dtype.itemsize
    if are_smaller and not (call.reduction.per_row or dtype == torch.float16 or any(needs[3:])):
        return plan._replace(gradients=needs)
    is_allowed = (plan.chunk_size is None and not are_smaller) or count <= most_rows(
        operands, call, plan
    )
    is_widened = chunk_type(dtype, layer.input.device) != dtype
    return plan._replace(keeps_logits=bool(is_allowed and not is_widened))


def _unfused(call: Call, plan: Plan, *tensors: Tensor | None) -> Outputs:
    """The same outputs by way of the whole logits, which any transform can differentiate."""
    if call.group is not None:
        raise NotImplementedError(
            "with a process_group, linear_cross_entropy has only first derivatives, "
            "of input, linear_weight and linear_bias, in reverse mode"
        )
    operands = Operands.of(tensors)
    scales, _ = LOSSES[call.form].row_scales(operands.student.axes(), operands.targets, call)
    student, teacher, targets = operands.without_undefined(scales == 0)
    if teacher is not None:
        targets = targets._replace(target=teacher.logits(plan.dtypes[1]))
    return _autograd.evaluate(student.logits(plan.dtypes[0]), targets, call)


def _save(ctx: Any, operands: Operands, call: Call, plan: Plan, swept: Sweep) -> None:
    ctx.call, ctx.plan = call, plan
    tensors = *operands.layer_tensors(), *operands.targets
    ctx.save_for_backward(*tensors, swept.logits, *swept.gradients)


def _scale_early(
    grads: Sequence[Tensor | None], tensors: Sequence[Any], upstream: Tensor, is_traced: bool
) -> list[Tensor | None]:
    """In place, or in the one pass that rounds them."""
    scaled: list[Tensor | None] = []
    is_one = not is_traced and early.is_one(upstream)
    for place, grad in enumerate(grads):
        row_axis = -1 if place == 0 else None
        if grad is not None and is_traced:
            grad = early.scale(grad, upstream, row_axis, None).to(grad.dtype)
        elif grad is not None:
            out = grad = grad.data
            if not (grad.is_cpu or grad.dtype == tensors[place].dtype):
                out = torch.empty_like(grad, dtype=tensors[place].dtype)
            grad = grad if is_one else early.scale(grad, upstream, row_axis, out)
        scaled.append(grad)
    return scaled


def _backward(ctx: Any, upstreams: Upstreams, owns_logits: bool) -> Sequence[Tensor | None]:
    saved, call, plan, needs = ctx.saved_tensors, ctx.call, ctx.plan, ctx.needs_input_grad[:6]
    tensors, logits = saved[:9], saved[9] if plan.keeps_logits else None
    again = Plan(plan.dtypes, plan.chunk_size, needs)
    if all(upstream is None for upstream in upstreams):
        return [None] * 6
    route = _routing.choose_backward_route(upstreams, call)
    # In a recorded program, the targets may have come to require grad.
    if route not in (_routing.DIRECT, _routing.OPERATOR) or any(ctx.needs_input_grad[6:9]):
        unfused = functools.partial(_unfused, call, plan)
        return gradients_of(unfused, tensors, ctx.needs_input_grad[:9], upstreams)
    if route is _routing.DIRECT:
        # What was kept is used up in place, so a second backward pass sweeps again.
        ctx.plan = Plan(plan.dtypes, plan.chunk_size)
    if needs == plan.gradients:
        assert upstreams[0] is not None
        grads = _scale_early(saved[10:], tensors, upstreams[0], route is _routing.OPERATOR)
    elif route is _routing.OPERATOR:
        grads = operators.sweep_as_operator(
            Operands.of(tensors), call, again, upstreams, logits
        ).gradients
    else:
        buffer = logits.data if logits is not None and owns_logits else None
        grads = sweep(Operands.of(tensors), call, again, 1.0, upstreams, logits, buffer).gradients
    if call.group is not None and grads[0] is not None:
        grads[0] = grads[0].to(loss_type(grads[0]))
        dist.all_reduce(grads[0], group=call.group)
    return grads


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        operands, (call, plan) = Operands.of(arguments), arguments[9:]
        swept = sweep(operands, call, plan)
        _save(ctx, operands, call, plan, swept)
        ctx.set_materialize_grads(False)
        return swept.outputs

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_backward(ctx, upstreams, owns_logits=True), *[None] * 5)[:11]


def _save_operator(ctx: Any, results: list[Tensor], call: Call, *arguments: Any) -> None:
    operands, plan = operators.unpack(arguments)
    swept = operators.as_sweep(results, plan)
    _save(ctx, operands, call, plan, swept)
    ctx.mark_non_differentiable(*results[len(swept.outputs) :])


def _operator_backward(ctx: Any, upstreams: list[Tensor | None]) -> Sequence[Tensor | None]:
    return _backward(ctx, upstreams[: 1 + len(ctx.call.extras)], owns_logits=False)


_operators.define(
    "linear",
    operators.FORWARD_OPERANDS,
    operators.run,
    operators.fake,
    _operator_backward,
    _save_operator,
)
