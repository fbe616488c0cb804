"""A kernel below the levels of vmap and of reverse-mode derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from fused_xent.torch import _labels, _private
from fused_xent.torch._call import Call, Outputs, Targets, Upstreams
from fused_xent.torch._private import Level
from fused_xent.torch._reduction import RowScales


class Step(NamedTuple):
    """A forward or a backward pass. Its operands are the logits, the targets and any upstreams."""

    compute: Callable[[Call, Tensor, Targets, Upstreams], Outputs]
    # This takes the operands, the upstream gradients of the results, and which operands need one.
    differentiate: Callable[
        [Call, Sequence[Any], Upstreams, Sequence[bool]], Sequence[Tensor | None]
    ]


def apply(step: Step, call: Call, *operands: Any) -> Outputs:
    level, tensors = Level.innermost(), _alive(operands)
    if level is None:
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            return _apply(step, call, None, *tensors)  # type: ignore[no-any-return]
        return step.compute(call, tensors[0], Targets(*tensors[1:4]), tensors[4:])
    if level.is_vmap:
        return _map(step, call, level, tensors)
    with _private.for_one_level():
        return _apply(step, call, level, *tensors)  # type: ignore[no-any-return]


def _alive(tensors: Sequence[Tensor | None]) -> list[Any]:
    """A backward pass may run after its transform has returned."""
    return [t if t is None else _private.unwrap_if_dead(t) for t in tensors]


class _OneLevel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, call: Call, level: Level | None, *operands: Any) -> Outputs:
        ctx.step, ctx.call = step, call
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        if level is None:
            return step.compute(call, operands[0], Targets(*operands[1:4]), operands[4:])
        inner = [t if t is None else level.unwrap(t)[0] for t in operands]
        with torch.enable_grad(), level.below():
            results = apply(step, call, *inner)
        return tuple(map(level.wrap, results))

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, needs = _alive(ctx.saved_tensors), ctx.needs_input_grad[3:]
        if all(upstream is None for upstream in upstreams):
            return (None,) * (3 + len(operands))
        return (
            None,
            None,
            None,
            *ctx.step.differentiate(ctx.call, operands, _alive(upstreams), needs),
        )


_apply: Final = _private.direct_apply(_OneLevel)


def _map(step: Step, call: Call, level: Level, operands: Sequence[Any]) -> Outputs:
    """The axis of vmap is one more batch axis, but has a mean or a sum for each index."""
    pairs: list[Any] = [(t, None) if t is None else level.unwrap(t) for t in operands]
    size = level.batch_size()
    with level.below():
        if all(axis is None for _, axis in pairs):
            return apply(step, call, *operands)
        mapped: list[Any] = [
            t if t is None else t.expand(size, *t.shape) if axis is None else t.movedim(axis, 0)
            for t, axis in pairs
        ]
        logits, target, _, sample_weight, *upstreams = mapped
        targets = Targets(target, operands[2], sample_weight)
        call = call._replace(axis=call.axis + (call.axis >= 0))
        if call.reduction.per_row:
            results = apply(step, call, logits, *targets, *upstreams)
        else:
            rows = _labels.scan(call.axes(logits), targets, call, is_mapped=True)
            scales, undefined = RowScales.of(rows.row_weight, rows.divisor)
            per_row = [t.view(size, *[1] * (scales.ndim - 1)).expand_as(scales) for t in upstreams]
            results = apply(step, call.per_row(), logits, *targets[:2], scales, *per_row)
            if not upstreams:
                total = _labels.sum_mapped(results[0])
                results = (total + undefined.flatten().to(total.dtype),)
    return tuple(map(level.wrap, results))
