"""The kernel under autograd, for direct calls and as two operators.

The forward pass computes the loss alone, and the backward pass writes the gradient with the
upstream gradient folded in. That reads the logits twice, but holds no gradient in between, and
scales it before it is rounded.
"""

import math
from typing import Any, Final

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _formulas, _kernel, _operators, _private, _route, _rows
from fused_xent.torch._call import Call, Targets, loss_type
from fused_xent.torch._operators import PACKED_CALL, no_gradients

# Up to this size, a second call of the kernel would make us slower than torch. So the gradient of
# a reduced loss is found on the way forward, and scaled on the way back.
_EARLY_BYTES: Final = 1 << 16


def evaluate(
    logits: Tensor, targets: Targets, call: Call, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the loss, and the entropy if it is asked for. That has a graph only from formulas."""
    route = _route.choose_route((logits,), targets, call, _kernel.serves(logits, call))
    if route is _route.DIRECT:
        if logits.requires_grad and torch.is_grad_enabled():
            results = _apply(logits, targets, call, with_entropy)
            return results if with_entropy else (results, None)
        return _kernel.evaluate(logits, targets, call, with_entropy=with_entropy)[:2]
    if route is _route.OPERATOR:
        operands = logits, *targets, with_entropy
        loss, entropy, _ = _operators.run(torch.ops.fused_xent.loss, operands, call.pack())
        return loss, entropy if with_entropy else None
    entropy = _formulas.entropy(logits, targets, call) if with_entropy else None
    return (_rows if route is _route.ROWS else _formulas).loss(logits, targets, call), entropy


def _backward(
    route: _route.Route,
    call: Call,
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    *kept: Tensor | None,
) -> Any:
    targets = Targets(target, weight, sample_weight)
    if route is _route.FORMULAS:
        return _formulas.gradient(upstream, logits, targets, call)
    if route is _route.OPERATOR:
        operands = upstream, kept[0] if len(kept) == 1 else None, logits, *targets
        return _operators.run(torch.ops.fused_xent.gradient, operands, call.pack())
    return _kernel.gradient(upstream, logits, targets, call, kept)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Targets, call: Call, with_entropy: bool
    ) -> object:
        is_small = logits.nbytes <= _EARLY_BYTES and logits.is_cpu and call.group is None
        is_early = is_small and not call.reduction.per_row
        grad = torch.empty_like(logits) if is_early else None
        loss, entropy, kept = _kernel.evaluate(logits, targets, call, grad, 1.0, with_entropy)
        ctx.call, ctx.is_early = call, is_early
        ctx.save_for_backward(grad, logits, *targets, *kept)
        if with_entropy:
            ctx.mark_non_differentiable(entropy)
        return (loss, entropy) if with_entropy else loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad, *saved), route = ctx.saved_tensors, _route.choose_backward_route(upstream, ctx.call)
        if ctx.is_early and route is _route.DIRECT:
            # It is handed over, so a second backward pass computes it anew.
            ctx.is_early, scale = False, upstream.item()
            if scale == 1:
                return grad.data, None, None, None
            # A half type must be scaled before it is rounded, and zeros must stay zeros.
            if grad.itemsize > 2 and math.isfinite(scale):
                return grad.data.mul_(upstream), None, None, None
        return _backward(route, ctx.call, upstream, *saved), None, None, None


_apply: Final = _private.direct_apply(_Loss)


def _loss_operator(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    with_entropy: bool,
    *packed: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    targets, call = Targets(target, weight, sample_weight), Call.unpack(*packed)
    loss, entropy, kept = _kernel.evaluate(logits, targets, call, with_entropy=with_entropy)
    rows = kept[0] if len(kept) == 1 and kept[0] is not None else _room_for_rows(logits, call)
    rows = rows.resize_(_room_size(logits, call))
    return loss, loss.new_empty(0) if entropy is None else entropy, rows


def _room_size(logits: Tensor, call: Call) -> int:
    """The most that Triton keeps of the rows. The other backends compute again."""
    return 1 + 4 * logits.numel() // logits.shape[call.axis] if logits.is_cuda else 0


def _room_for_rows(logits: Tensor, call: Call) -> Tensor:
    dtype = torch.float64 if logits.is_cuda else torch.float32
    return logits.new_empty(_room_size(logits, call), dtype=dtype)


def _fake_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    with_entropy: bool,
    *packed: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    call, dtype = Call.unpack(*packed), loss_type(logits)
    rows = Axes("input", tuple(logits.shape), call.axis).batch_shape
    loss = logits.new_empty(rows if call.reduction.per_row else (), dtype=dtype)
    entropy = logits.new_empty(rows if with_entropy else (0,), dtype=dtype)
    return loss, entropy, _room_for_rows(logits, call)


def _gradient_operator(
    upstream: Tensor,
    rows: Tensor | None,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    *packed: Any,
) -> Tensor:
    targets, kept = Targets(target, weight, sample_weight), () if rows is None else [rows]
    return _kernel.gradient(upstream, logits, targets, Call.unpack(*packed), kept)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.call = Call.unpack(*inputs[5:])
    ctx.save_for_backward(*inputs[:4], output[2])
    ctx.mark_non_differentiable(*output[1:])


def _operator_backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Any, ...]:
    route = _route.choose_backward_route(upstream, ctx.call)
    grad = _backward(route, ctx.call, upstream, *ctx.saved_tensors)
    return grad, *no_gradients(ctx.needs_input_grad[1:])


_OPERANDS: Final = "Tensor logits, Tensor target, Tensor? weight, Tensor? sample_weight"
_operators.define(
    "loss",
    f"({_OPERANDS}, bool with_entropy, {PACKED_CALL}) -> (Tensor, Tensor, Tensor)",
    _loss_operator,
    _fake_loss,
    _operator_backward,
    _save,
)
_operators.define(
    "gradient",
    f"(Tensor upstream, Tensor? rows, {_OPERANDS}, {PACKED_CALL}) -> Tensor",
    _gradient_operator,
    lambda _, __, logits, *rest: torch.empty_like(logits),
)
