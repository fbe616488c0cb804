"""The operations that extend a formula of logits. Each returns None for a case that it cannot."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from fused_xent.torch import _private
from fused_xent.torch._tensors import PLAIN, is_concrete
from fused_xent.transformers._lazy.expression import (
    Expression,
    Linear,
    Rows,
    Step,
    rebuild,
    tensors_of,
)
from fused_xent.transformers._lazy.tensor import (
    ForwardPass,
    Pending,
    PendingDTensor,
    Transposed,
    distribute,
)
from fused_xent.transformers._lazy.watch import Watch

_ARITHMETIC: Final = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "pow"),
    *("tanh", "sigmoid", "clamp", "clip", "clone", "masked_fill"),
}
_CASTS: Final = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
_RESHAPES: Final = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}


def _meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _meta_like(pending: Pending) -> Tensor:
    return torch.empty_strided(pending.shape, pending.stride(), dtype=pending.dtype, device="meta")


def linear(
    scope: ForwardPass, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Pending | None:
    """The formula keeps copies of all but the weight, which the model may then edit in place."""
    x = input.compute(None) if isinstance(input, Pending) else input
    operands = [t for t in (x, weight, bias) if t is not None]
    mesh = weight.device_mesh if isinstance(weight, DTensor) else None
    if mesh is not None:
        layouts = [getattr(t, "placements", None) for t in operands]
        has_empty_shard = (mesh.size() - 1) * -(-len(weight) // mesh.size()) >= len(weight)
        if (
            layouts != [(Replicate(),), (Shard(0),), (Shard(0),)][: len(operands)]
            or has_empty_shard
        ):
            return None
        operands = [t.to_local() for t in operands]  # type: ignore[attr-defined]
    is_plain = all(is_concrete(t) and t.is_floating_point() and not t.is_nested for t in operands)
    if type(operands[1]) not in PLAIN:
        scope.note_need(f"a head whose weight is a {type(operands[1]).__name__}")
    if (
        not is_plain
        or x.ndim < 2
        or weight.ndim != 2
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return None
    # No rows of it show the result's type, and raise what the whole would.
    dtype = _private.linear(
        operands[0].new_empty(0, x.shape[-1]), *(t[:1] for t in operands[1:])
    ).dtype
    expression = Linear(
        Rows(operands[0].clone()),
        weight.view_as(weight),
        bias if bias is None else bias.clone(),
        dtype,
        Watch(weight),
    )
    pending = Pending.make(
        expression, scope, _meta((*x.shape[:-1], len(weight)), dtype), operands[0].device
    )
    return pending if mesh is None else distribute(pending, mesh, [Shard(x.ndim - 1)])


def extend(name: str, function: Callable[..., Tensor], args: Any, kwargs: Any) -> Any:
    first = args[0] if args else None
    if isinstance(first, PendingDTensor):
        # Steps with numbers alone mean the same on the whole logits.
        if any(isinstance(a, Tensor) for a in (*args[1:], *kwargs.values())):
            return None
        whole = extend(name, function, (first.whole, *args[1:]), kwargs)
        if not isinstance(whole, Pending):
            return None
        placements = [Shard(whole.ndim - 1) if p.is_shard() else p for p in first.placements]
        is_by_class = all(
            p.is_replicate() or p in (Shard(-1), Shard(first.ndim - 1)) for p in first.placements
        )
        return distribute(whole, first.device_mesh, placements) if is_by_class else None
    if any(isinstance(value, Tensor) for value in kwargs.values()):
        return None
    if name.removeprefix("__").removesuffix("__") in _ARITHMETIC:
        return _arithmetic(function, args, kwargs)
    if not isinstance(first, Pending):
        return None
    if name == "__getitem__":
        return _select(first, args[1])
    if any(isinstance(a, Pending) for a in args[1:]):
        return None
    if name == "detach":
        with torch.no_grad():
            return _view(first, first.expression, _meta_like(first), Tensor.detach)
    if name in ("transpose", "permute") and first.ndim == 3:
        return _transpose(first, lambda t: function(t, *args[1:], **kwargs))
    if name == "exp":
        return _widened_step(first, torch.exp)
    if name in ("softmax", "log_softmax") and (rest := after_class_axis(args, kwargs)):
        sample = function(_no_rows(first), -1, *rest[0], **rest[1])
        return _widened_step(first, getattr(torch, name), -1, dtype=sample.dtype)
    if name in ("unbind", "chunk", "split") and first.ndim > 1:
        return _split(first, name, *args[1:], **kwargs)
    if name in _CASTS:
        return _cast(first, lambda t: function(t, *args[1:], **kwargs))
    return (
        _reshape(first, lambda t: function(t, *args[1:], **kwargs)) if name in _RESHAPES else None
    )


def _no_rows(pending: Pending) -> Tensor:
    return torch.empty(0, pending.shape[-1], dtype=pending.dtype, device=pending.device)


def after_class_axis(args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """A call's further arguments and keywords, if its `dim` is the axis of the classes."""
    keywords = dict(kwargs)
    axis = args[1] if args[1:] else keywords.pop("dim", keywords.pop("axis", None))
    axis = axis[0] if isinstance(axis, (list, tuple)) and len(axis) == 1 else axis
    is_last = type(axis) is int and axis in (-1, args[0].ndim - 1) and "out" not in keywords
    return (args[2:], keywords) if is_last else None


def sampled(source: Pending, function: Callable[[Tensor], Any]) -> tuple[Any, Pending]:
    """The result for no rows, and the logits in its type, which autocast or `dtype=` may widen."""
    sample = function(_no_rows(source))
    is_float = isinstance(sample, Tensor) and sample.is_floating_point()
    widened = _cast(source, lambda t: t.to(sample.dtype)) if is_float else None
    return sample, source if widened is None else widened


def _widened_step(
    source: Pending, function: Callable[..., Tensor], *arguments: object, **keywords: object
) -> Pending:
    sample, source = sampled(source, lambda t: function(t, *arguments, **keywords))
    return _derive(source, Step(function, (source.expression, *arguments), {}), sample)


def _view(
    source: Pending, expression: Expression, meta: Tensor, take: Callable[[Tensor], Tensor]
) -> Pending:
    pending = Pending.make(expression, source.scope, meta, source.device)
    pending.view_of = source, take
    return pending


def _transpose(source: Pending, take: Callable[[Tensor], Tensor]) -> Pending | None:
    if take(_meta((2, 3, 4), source.dtype)).shape != (2, 4, 3):
        return None
    step, meta = Step(Tensor.transpose, (source.expression, 1, 2), {}), take(_meta_like(source))
    pending = Transposed.make(step, source.scope, meta, source.device)
    pending.view_of = source, operator.methodcaller("transpose", 1, 2)
    return pending


def _as_constant(key: Any) -> Any:
    """A tensor that bounds a slice may be edited before the formula is evaluated."""
    if isinstance(key, slice):
        return slice(
            *(n if n is None else operator.index(n) for n in (key.start, key.stop, key.step))
        )
    is_number = isinstance(key, np.integer) or (
        type(key) is Tensor and not key.ndim and key.dtype == torch.int64
    )
    if type(key) is list and key and all(type(n) is int for n in key):
        return torch.tensor(key)
    return operator.index(key) if is_number else key


def _split(source: Pending, name: str, *args: Any, **kwargs: Any) -> Any:
    """Parts along the first axis, as the rows of a batch or a pair's two halves are taken."""
    parts = getattr(_meta_like(source), name)(*args, **kwargs)
    if kwargs.get("dim", args[name != "unbind"] if args[name != "unbind" :] else 0) != 0:
        return None
    if name == "unbind":
        return tuple(_select(source, row) for row in range(len(parts)))
    ends = itertools.accumulate(map(len, parts), initial=0)
    return tuple(_select(source, slice(*pair)) for pair in itertools.pairwise(ends))


def _derive(source: Pending, expression: Expression, sample: Tensor) -> Pending:
    return Pending.make(expression, source.scope, _meta(source.shape, sample.dtype), sample.device)


def _arithmetic(function: Callable[..., Tensor], args: Any, kwargs: Any) -> Pending | None:
    source = next((operand for operand in args if type(operand) is Pending), None)
    if source is None:
        return None
    shape, parts, samples = source.shape, list[object](), list[object]()
    for operand in args:
        part = sample = operand
        if type(operand) is Pending and operand.shape == shape:
            part, sample = operand.expression, _no_rows(operand)
        elif isinstance(operand, Tensor):
            if not is_concrete(operand) or torch.broadcast_shapes(operand.shape, shape) != shape:
                return None
            if operand.shape[:-1].numel() == 1:
                part = sample = operand.reshape(operand.shape[-1:]).clone()
            elif operand.shape[-1] == 1:
                part, sample = Rows(operand.expand(*shape[:-1], 1).clone()), operand.new_empty(0, 1)
            else:
                return None
        parts.append(part)
        samples.append(sample)
    return _derive(source, Step(function, tuple(parts), kwargs), function(*samples, **kwargs))


def _cast(source: Pending, convert: Callable[[Tensor], Tensor]) -> Pending | None:
    before = _no_rows(source)
    after = convert(before)
    if after is before:
        return source
    if not isinstance(after, Tensor) or not after.is_floating_point():
        return None
    return _derive(
        source, Step(Tensor.to, (source.expression, after.device, after.dtype), {}), after
    )


def _reshape(source: Pending, reshape: Callable[[Tensor], Tensor]) -> Pending | None:
    before = _meta_like(source)
    after = reshape(before)
    if after is before:
        return source
    if after.shape[-1:] != before.shape[-1:] or after.dtype != before.dtype:
        return None
    expression = rebuild(source.expression, lambda t: t.reshape(*after.shape[:-1], t.shape[-1]))
    if after.untyped_storage() is before.untyped_storage():
        return _view(source, expression, after, reshape)
    return Pending.make(expression, source.scope, after, source.device)


def _select(source: Pending, index: Any) -> Pending | None:
    """Any choice of rows, and a slice of the classes."""
    key = tuple(map(_as_constant, index if isinstance(index, tuple) else (index,)))
    tensors = [k for k in key if isinstance(k, Tensor)]
    if not all(
        k is None or k is ... or type(k) in (int, slice) for k in key if not isinstance(k, Tensor)
    ):
        return None
    if not key or not all(is_concrete(t) and t.ndim and t.dtype != torch.uint8 for t in tensors):
        return None
    axes = sum(
        k.ndim if getattr(k, "dtype", None) == torch.bool else k is not None and k is not ...
        for k in key
    )
    of_rows, of_classes = key, slice(None)
    if key[-1] is not ... and (axes == source.ndim or any(k is ... for k in key)):
        of_rows, of_classes = (*key[:-1], slice(None)), key[-1]
    if not isinstance(of_classes, slice) or (key[-1] is ... and axes == source.ndim):
        return None
    expression = rebuild(source.expression, operator.itemgetter(of_rows))
    if of_classes != slice(None):
        expression = Step(operator.getitem, (expression, (..., of_classes)), {})
    if tensors:
        batch_shape = tensors_of(expression, rows_only=True)[0].shape[:-1]
        shape = *batch_shape, len(range(source.shape[-1])[of_classes])
        return Pending.make(expression, source.scope, _meta(shape, source.dtype), source.device)
    return _view(source, expression, _meta_like(source)[key], operator.itemgetter(key))
