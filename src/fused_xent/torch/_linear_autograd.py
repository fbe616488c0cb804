"""The chunk loop under autograd, for direct calls and as an operator."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent.torch import _autograd, _labels, _operators, _private, _route
from fused_xent.torch._call import Call, Targets, loss_type
from fused_xent.torch._chunks import Layer, Plan, Sweep, sweep
from fused_xent.torch._formulas import gradients_of
from fused_xent.torch._operators import PACKED_CALL, no_gradients
from fused_xent.torch._products import chunk_type, new_logits


def evaluate(layer: Layer, targets: Targets, call: Call, plan: Plan) -> Tensor:
    route = _route.choose_route(layer, targets, call, has_kernel=True)
    if route in (_route.ROWS, _route.FORMULAS):
        return _unfused(targets, call, plan, *layer)
    plan = _plan_forward(layer, call, plan)
    if route is _route.OPERATOR:
        return _sweep_as_operator(layer, targets, call, plan).loss
    return _LinearLoss.apply(*layer, targets, call, plan)  # type: ignore[no-any-return, no-untyped-call]


def _plan_forward(layer: Layer, call: Call, plan: Plan) -> Plan:
    """Choose what to keep for the backward pass: never more than the logits, as torch does.

    The gradients or the logits each save a fourth product. The gradients cannot be found early
    under a gradient for each row, nor in float16, where the loss scale must precede the rounding.
    """
    wanted = {name: t for name, t in layer._asdict().items() if _route.needs_grad(t)}
    # A recorded program may run with other shapes, and with other tensors that require grad.
    if not wanted or torch.compiler.is_exporting() or _private.is_jit_tracing():
        return plan
    axes, sum_bytes = layer.axes(), loss_type(layer.input).itemsize
    # All ranks must choose alike, so shards are taken to be of one size.
    classes = (
        axes.classes
        if call.shard is None
        else call.shard.all_classes // dist.get_world_size(call.group)
    )
    rows, features = math.prod(axes.batch_shape), layer.weight.shape[1]
    sizes = {"input": rows * features, "weight": classes * features, "bias": classes}
    if sum(sizes[name] for name in wanted) * sum_bytes <= rows * classes * plan.dtype.itemsize:
        is_early = not call.reduction.per_row and plan.dtype != torch.float16
        return plan._replace(gradients=tuple(wanted) if is_early else ())
    is_allowed = plan.chunk_size is None or rows <= plan.chunk_size
    is_widened = chunk_type(plan.dtype, layer.input.device) != plan.dtype
    return plan._replace(keeps_logits=is_allowed and not is_widened)


def _unfused(
    targets: Targets, call: Call, plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The same loss by way of the whole logits, which any transform can differentiate."""
    if call.group is not None:
        raise NotImplementedError(
            "with a process_group, linear_cross_entropy has only first derivatives, "
            "of input, linear_weight and linear_bias, in reverse mode"
        )
    rows = _labels.scan(Layer(x, weight, bias).axes(), targets, call)
    logits = Layer(x, weight, bias).logits(plan.dtype, rows.dropped())
    return _autograd.evaluate(logits, targets, call)[0]


def _save(ctx: Any, layer: Layer, targets: Targets, call: Call, plan: Plan, found: Sweep) -> None:
    ctx.call, ctx.plan = call, plan
    ctx.save_for_backward(*layer, *targets, found.logits, *found.gradients)


def _factors(early: Sequence[Tensor | None], upstream: Tensor) -> list[Tensor]:
    """What multiplies each early gradient. A row without one gets none, even from an infinity.

    Without an axis, a device would round the factor to a half type first.
    """
    factor = upstream.reshape(1)
    if early[0] is None or (_route.is_concrete(upstream) and upstream.is_cpu and factor.isfinite()):
        return [factor] * len(early)
    return [torch.where(early[0].any(-1, keepdim=True), factor, 0), factor, factor]


def scaled(early: Sequence[Tensor | None], upstream: Tensor, layer: Sequence[Any]) -> list[Any]:
    """Scale a layer's early gradients in place, or in the one pass that rounds them."""
    grads = [grad if grad is None else grad.data for grad in early]
    if all(grad is None for grad in grads) or (_route.on_host(upstream) and upstream == 1):
        return grads
    for i, (grad, factor) in enumerate(zip(grads, _factors(grads, upstream), strict=True)):
        if grad is not None:
            fits = grad.is_cpu or grad.dtype == layer[i].dtype
            out = grad if fits else torch.empty_like(grad, dtype=layer[i].dtype)
            grads[i] = torch.mul(grad, factor, out=out)
    return grads


def _backward(ctx: Any, upstream: Tensor, owns_logits: bool) -> Sequence[Tensor | None]:
    x, weight, bias, target, class_weight, sample_weight, logits, *early = ctx.saved_tensors
    layer, targets = Layer(x, weight, bias), Targets(target, class_weight, sample_weight)
    call, plan, route = ctx.call, ctx.plan, _route.choose_backward_route(upstream, ctx.call)
    needs, logits = ctx.needs_input_grad[:3], logits if plan.keeps_logits else None
    if route is _route.FORMULAS:
        return gradients_of(
            functools.partial(_unfused, targets, call, plan), layer, needs, upstream
        )
    wanted = tuple(name for name, need in zip(Layer._fields, needs, strict=True) if need)
    again = Plan(plan.dtype, plan.chunk_size, wanted)
    if route is _route.OPERATOR and wanted == plan.gradients:
        grads = [
            grad if grad is None else (grad * factor).to(grad.dtype)
            for grad, factor in zip(early, _factors(early, upstream), strict=True)
        ]
    elif route is _route.OPERATOR:
        grads = list(_sweep_as_operator(layer, targets, call, again, upstream, logits).gradients)
    else:
        # What was kept is used up in place, so a second backward pass sweeps again.
        ctx.plan = Plan(plan.dtype, plan.chunk_size)
        if wanted == plan.gradients:
            grads = scaled(early, upstream, layer)
        else:
            room = logits.data if logits is not None and owns_logits else None
            grads = list(sweep(layer, targets, call, again, upstream, logits, room).gradients)
    if call.group is not None and grads[0] is not None:
        grads[0] = grads[0].to(loss_type(grads[0]))
        dist.all_reduce(grads[0], group=call.group)
    return grads


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        call: Call,
        plan: Plan,
    ) -> Tensor:
        found = sweep(Layer(x, weight, bias), targets, call, plan)
        _save(ctx, Layer(x, weight, bias), targets, call, plan, found)
        return found.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, upstream, owns_logits=True), None, None, None


def _sweep_as_operator(
    layer: Layer,
    targets: Targets,
    call: Call,
    plan: Plan,
    upstream: Tensor | None = None,
    kept: Tensor | None = None,
) -> Sweep:
    packed_plan = plan.dtype, plan.chunk_size, " ".join(plan.gradients), plan.keeps_logits
    operands = *layer, *targets, *packed_plan, upstream, kept
    return _as_sweep(_operators.run(torch.ops.fused_xent.linear, operands, call.pack()), plan)


def _as_sweep(outputs: Sequence[Tensor], plan: Plan) -> Sweep:
    """An operator returns an empty tensor for what the plan did not ask for."""
    loss, logits, *found = outputs
    gradients = [
        t if name in plan.gradients else None for name, t in zip(Layer._fields, found, strict=True)
    ]
    return Sweep(loss, logits if plan.keeps_logits else None, gradients)


def _unpack(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    sample_weight: Tensor | None,
    dtype: torch.dtype,
    chunk_size: int | None,
    gradients: str,
    keeps_logits: bool,
    upstream: Tensor | None,
    kept: Tensor | None,
    *packed: Any,
) -> tuple[Layer, Targets, Call, Plan, Tensor | None, Tensor | None]:
    """The arguments of the operator, as those of `sweep`."""
    plan = Plan(dtype, chunk_size, tuple(gradients.split()), keeps_logits)
    targets = Targets(target, class_weight, sample_weight)
    return Layer(x, weight, bias), targets, Call.unpack(*packed), plan, upstream, kept


def _operator(*arguments: Any) -> tuple[Tensor, ...]:
    loss, logits, (grad_x, grad_weight, grad_bias) = sweep(*_unpack(*arguments))
    outputs = (
        logits,
        grad_x,
        grad_weight if grad_weight is None else grad_weight.to(loss),
        grad_bias,
    )
    return loss, *(loss.new_empty(0) if t is None else t for t in outputs)


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    layer, _, call, plan, _, _ = _unpack(*arguments)
    x, axes = layer.input, layer.axes()
    loss = x.new_empty(axes.batch_shape if call.reduction.per_row else (), dtype=loss_type(x))
    rows, dtype = math.prod(axes.batch_shape), chunk_type(plan.dtype, x.device)
    logits = new_logits(x, rows, axes.classes, dtype)
    gradients = (
        x.new_empty(x.shape),
        loss.new_empty(layer.weight.shape),
        loss.new_empty(axes.classes),
    )
    _, kept, wanted = _as_sweep((loss, logits, *gradients), plan)
    return loss, *(loss.new_empty(0) if t is None else t for t in (kept, *wanted))


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    layer, targets, call, plan, _, _ = _unpack(*inputs)
    _save(ctx, layer, targets, call, plan, _as_sweep(output, plan))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _operator_backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Any, ...]:
    grads = _backward(ctx, upstream, owns_logits=False)
    return *grads, *no_gradients(ctx.needs_input_grad[3:])


_operators.define(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? sample_weight, ScalarType dtype, SymInt? chunk_size, str gradients, "
    f"bool keeps_logits, Tensor? upstream, Tensor? kept, {PACKED_CALL}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _operator,
    _fake,
    _operator_backward,
    _save_operator,
)
