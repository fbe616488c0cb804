"""The kernel under `torch.func`, and where targets, row weights or a normalizer require grad.

It gives each row's loss and its first derivative. Autograd derives the weighting and the reduction
around those, and a second derivative comes from the formulas.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import PER_ROW
from fused_xent.torch import _formulas, _kernel, _labels, _private, _route
from fused_xent.torch._call import Call, Targets


def loss(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    rows = _labels.scan(Axes("input", tuple(logits.shape), call.axis), targets, call)
    target = rows.probabilities
    if target is None:
        target = targets.target.detach().reshape(rows.row_weight.shape)
    x = logits.movedim(call.axis, -1)
    apply: Callable[..., Tensor] = _Losses.apply
    return weigh_rows(lambda scale, _: apply(x, target, scale, rows.weight, call.loss), rows, call)


def weigh_rows(
    losses_of: Callable[[Tensor, float], Tensor], rows: _labels.Scan, call: Call
) -> Tensor:
    """Weigh and reduce the rows' losses, differentiably.

    `losses_of(scale, share)` gives them times `scale`. Each then enters the result times `share`.
    """
    is_empty, dropped = rows.divisor == 0, rows.dropped()
    scale = rows.row_weight / _labels.nan_if_infinite(rows.divisor.masked_fill(is_empty, 1))
    scale = scale.masked_fill(is_empty | (dropped & scale.isnan()), 0)
    # The kernel applies the scale, so that a weight of any size cancels before it rounds. A row
    # of weight 0 is still evaluated if there may be a derivative with respect to that weight.
    count = 1 if call.reduction.per_row else scale.numel()
    applied = scale.detach() * count
    is_constant = _route.is_concrete(scale) and not scale.requires_grad
    nonzero = applied.masked_fill(applied == 0, 1)
    found = losses_of(applied if is_constant else nonzero, 1 / max(count, 1))
    losses = rows.select(found.masked_fill(dropped & ~found.isfinite(), 0) * (scale / nonzero))
    if not call.reduction.per_row:
        losses = losses.sum() + torch.where(is_empty, math.nan, 0)
    return losses.to(found.dtype)


def _call(loss: CrossEntropy) -> Call:
    return Call(loss, PER_ROW, -1, {})


def apply_batched(
    function: Any, size: int, axes: Sequence[int | None], inputs: Sequence[Any], constants: int
) -> tuple[Any, int]:
    """The rule for vmap: its axis is one more batch axis. The last `constants` have no rows."""
    per_row = [
        t if t is None else t.expand(size, *t.shape) if axis is None else t.movedim(axis, 0)
        for t, axis in zip(inputs[:-constants], axes, strict=False)
    ]
    return function.apply(*per_row, *inputs[-constants:]), 0


def _gradient_by_formulas(
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    loss: CrossEntropy,
) -> Tensor:
    # As in the kernel, a row without an upstream gradient gets none, whatever it holds.
    unused = (upstream == 0) & ~_Losses.apply(
        logits.detach(), target.detach(), scale, weight, loss
    ).isfinite()  # type: ignore[no-untyped-call]
    targets = Targets(target, weight, scale.masked_fill(unused, 0))
    losses = functools.partial(_formulas.loss, targets=targets, call=_call(loss))
    return torch.func.vjp(losses, logits)[1](upstream)[0]  # type: ignore[no-any-return]


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        logits: Tensor, target: Tensor, scale: Tensor, weight: Tensor | None, loss: CrossEntropy
    ) -> Tensor:
        return _kernel.evaluate(logits, Targets(target, weight, scale), _call(loss))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:-1])
        ctx.loss = inputs[-1]

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return apply_batched(_Losses, info.batch_size, axes, inputs, 2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, scale, weight = ctx.saved_tensors
        grad_logits = grad_target = None
        # This comes first, so that its temporaries are gone before the other gradient is made.
        if ctx.needs_input_grad[1]:
            targets = Targets(target, weight, upstream * scale)
            grad_target = _formulas.probabilities_gradient(logits, targets, _call(ctx.loss))
        if ctx.needs_input_grad[0] and _private.is_batched_gradient(upstream):
            grad_logits = _formulas.gradient(
                upstream, logits, Targets(target, weight, scale), _call(ctx.loss)
            )
        elif ctx.needs_input_grad[0]:
            run = _Gradient.apply if _private.has_only_reverse_mode() else _gradient_by_formulas
            grad_logits = run(upstream, logits, target, scale, weight, ctx.loss)
        return grad_logits, grad_target, None, None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        upstream: Tensor,
        logits: Tensor,
        target: Tensor,
        scale: Tensor,
        weight: Tensor | None,
        loss: CrossEntropy,
    ) -> Tensor:
        targets = Targets(target, weight, scale * _private.with_memory(upstream))
        grad = _kernel.with_huge_pages(torch.empty_like(logits))
        _kernel.evaluate(logits, targets, _call(loss), grad)
        return grad

    setup_context = _Losses.setup_context

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return apply_batched(_Gradient, info.batch_size, axes, inputs, 2)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, 3 if ctx.needs_input_grad[2] else 2

        def gradient(*first: Tensor) -> Tensor:
            return _gradient_by_formulas(*first, *saved[count:], ctx.loss)  # type: ignore[call-arg, arg-type]

        return *torch.func.vjp(gradient, *saved[:count])[1](cotangent), *[None] * (6 - count)
