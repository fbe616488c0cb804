"""A kernel below the levels of vmap and of reverse-mode derivatives."""

import itertools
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
            return _apply(step, call, None, *tensors)
        return step.compute(call, tensors[0], Targets(*tensors[1:4]), tensors[4:])
    if not level.is_vmap:
        return level.record(_apply, step, call, level, *tensors)
    pairs = [(t, None) if t is None else level.unwrap(t) for t in tensors]
    if all(axis is None for _, axis in pairs):
        return level.call_below(apply, step, call, *tensors)
    return tuple(map(level.wrap, level.call_below(_map, step, call, level.batch_size(), pairs)))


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
            return apply(step, call, *operands)
        inner = [t if t is None else level.unwrap(t)[0] for t in operands]
        return tuple(map(level.wrap, level.call_below(apply, step, call, *inner)))

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, needs = _alive(ctx.saved_tensors), ctx.needs_input_grad[3:]
        grads = ctx.step.differentiate(ctx.call, operands, _alive(upstreams), needs)
        return None, None, None, *grads


_apply: Final[Callable[..., Outputs]] = _private.direct_apply(_OneLevel)


def _map(step: Step, call: Call, size: int, pairs: Sequence[tuple[Any, int | None]]) -> Outputs:
    """The axis of vmap is one more batch axis, but has a mean or a sum for each index."""

    def in_front(tensor: Any, axis: int | None) -> Any:
        if axis is None:
            return tensor if tensor is None else tensor.expand(size, *tensor.shape)
        return tensor.movedim(axis, 0) if axis else tensor

    logits, target, _, sample_weight, *upstreams = itertools.starmap(in_front, pairs)
    targets = Targets(target, pairs[2][0], sample_weight)
    call = call._replace(axis=call.axis + (call.axis >= 0))
    if call.reduction.per_row:
        return apply(step, call, logits, *targets, *upstreams)
    scales, undefined = RowScales.of(*_labels.count_mapped(call.axes(logits), targets, call))
    by_row = [t.view(size, *[1] * (scales.ndim - 1)).expand_as(scales) for t in upstreams]
    results = apply(step, call.per_row(), logits, *targets[:2], scales, *by_row)
    if upstreams:
        return results
    total = _labels.sum_mapped(results[0])
    return (total + undefined.flatten().to(total.dtype),)
