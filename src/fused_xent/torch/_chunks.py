"""The loop of the linear form over chunks of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._api.chunks import choose_chunk_size
from fused_xent._api.linear import check_linear_shapes
from fused_xent._inputs.axes import Axes
from fused_xent._spec.reduction import PER_ROW
from fused_xent.torch import _formulas, _host, _kernel, _labels, _private, _route
from fused_xent.torch._call import Call, Targets, check_floats, loss_type
from fused_xent.torch._products import (
    Products,
    add_bias_gradient,
    add_weight_gradient,
    chunk_type,
    new_logits,
)

Chunk: TypeAlias = slice | Tensor  # of the flat rows

# An accelerator needs this many times as many rows to keep its matrix units busy.
_DEVICE_FACTOR: Final = 10
_NAMES: Final = ("input", "linear_weight", "linear_bias")


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def axes(self, names: Sequence[str] = _NAMES) -> Axes:
        """Check the shapes, and return the axes of the logits."""
        return check_linear_shapes(names, *self)

    def product_type(self, names: Sequence[str] = _NAMES) -> torch.dtype:
        """Check the types, and return that of the products' operands."""
        given = {
            name: t
            for name, t in zip(names, self, strict=True)
            if t is not None or name != names[2]
        }
        for name, tensor in given.items():
            check_floats(name, tensor)
        dtype, device = self.input.dtype, self.input.device.type
        # The compiler of torch 2.9 cannot trace the first question, and needs no answer to it.
        has_autocast = torch.compiler.is_dynamo_compiling() or torch.amp.is_autocast_available(
            device
        )
        is_mixed = has_autocast and torch.is_autocast_enabled(device)
        if is_mixed and dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        for name, tensor in given.items():
            if tensor is not None and tensor.dtype != dtype:
                raise TypeError(f"{name} must have the input's type {dtype}, got {tensor.dtype}")
        return dtype

    def logits(self, dtype: torch.dtype, dropped: Tensor) -> Tensor:
        """All of them, under autograd. NaN in a dropped row must not reach the gradients."""
        x = self.input.masked_fill(dropped[..., None] & ~self.input.isfinite(), 0)
        bias = None if self.bias is None else self.bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), self.weight.to(dtype), bias)


class Plan(NamedTuple):
    """How a sweep runs, and what it returns beside the loss."""

    dtype: torch.dtype  # of the products' operands
    chunk_size: int | None
    gradients: tuple[str, ...] = ()  # fields of Layer
    keeps_logits: bool = False


class Sweep(NamedTuple):
    """What the plan did not ask for is None."""

    loss: Tensor
    logits: Tensor | None  # of the counted rows
    gradients: Sequence[Tensor | None]  # in the order of Layer


def _evaluate(
    logits: Tensor, targets: Targets, call: Call, grad: Tensor | None, scale: Tensor | float
) -> Tensor:
    """Return the rows' losses, and fill `grad`, which may be the logits."""
    if _kernel.serves(logits, call):
        return _kernel.evaluate(logits, targets, call, grad, scale)[0]
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_(grad is not None)
        losses = _formulas.loss(leaf, targets, call)
        if grad is not None:
            grad.copy_(torch.autograd.grad(losses.sum() * scale, leaf)[0])
    return losses.detach()


def chunk_size(layer: Layer, plan: Plan, classes: int, copies: int = 1) -> int:
    """`copies` counts the tensors of a chunk's size that exist at once."""
    x = layer.input
    size = classes * copies * chunk_type(plan.dtype, x.device).itemsize
    rows = math.prod(x.shape[:-1])
    return plan.chunk_size or choose_chunk_size(rows, size, 1 if x.is_cpu else _DEVICE_FACTOR)


def row_scales(axes: Axes, targets: Targets, call: Call) -> tuple[Tensor, Tensor]:
    """Each row's weight over the divisor, and what to add to the sum: NaN if there is no mean."""
    if _route.on_host(targets.target):
        weights, denominator = _host.scan(axes.shape, targets, call)
        given = call.reduction.divisor
        divisor = weights.new_tensor(denominator if given is None else given)
    else:
        rows = _labels.scan(axes, targets, call)
        weights, divisor = rows.row_weight.flatten(), rows.divisor
    scales = weights / _labels.nan_if_infinite(divisor)
    return scales.masked_fill_((weights == 0) | (divisor == 0), 0), 0 / divisor


def sweep(
    layer: Layer,
    targets: Targets,
    call: Call,
    plan: Plan,
    upstream: Tensor | float | None = None,
    kept: Tensor | None = None,
    buffer: Tensor | None = None,
) -> Sweep:
    """`kept` is the logits of an earlier sweep. Their gradient may go to `buffer`.

    With an `upstream` gradient for each row, the loss is not meaningful.
    """
    with _private.without_autocast(), torch.no_grad():
        call = call.read(all_devices=_route.on_host(layer.input))
        return _sweep(layer, targets, call, plan, upstream, kept, buffer)


def _sweep(
    layer: Layer,
    targets: Targets,
    call: Call,
    plan: Plan,
    upstream: Tensor | float | None,
    kept: Tensor | None,
    buffer: Tensor | None,
) -> Sweep:
    axes, sums = layer.axes(), loss_type(layer.input)
    scales, undefined = row_scales(axes, targets, call)
    rows, classes, counted = len(scales), axes.classes, scales != 0
    has_labels = Targets(targets.target).check_shapes(axes, classes)
    target = targets.target.reshape((rows,) if has_labels else (rows, classes))
    if call.shard is not None:  # All ranks must have the same chunks.
        classes = math.ceil(call.shard.all_classes / dist.get_world_size(call.group))
    scales, factor = with_upstream(scales, upstream)
    unread = {name: t for name, t in call.unread.items() if name != "normalizer"}
    row_call = call._replace(reduction=PER_ROW, unread=unread)
    losses = scales.new_zeros(rows, dtype=sums)

    def evaluate(chunk: Chunk, logits: Tensor, grad: Tensor | None) -> None:
        own = Targets(take(target, chunk), targets.weight, scales[chunk])
        losses[chunk] = _evaluate(logits, own, row_call, grad, factor)

    size = chunk_size(layer, plan, classes)
    logits, gradients = run_chunks(layer, plan, counted, size, evaluate, kept, buffer)
    return Sweep(reduce_rows(losses, undefined, axes, call), logits, gradients)


def with_upstream(scales: Tensor, upstream: Tensor | float | None) -> tuple[Tensor, Tensor | float]:
    """Return the rows' scales, and a number that multiplies the gradient alone."""
    if not isinstance(upstream, Tensor):
        return scales, 1.0 if upstream is None else upstream
    upstream = _private.with_memory(upstream)
    if not upstream.ndim:
        return scales, upstream
    return torch.where(scales == 0, 0, scales * upstream.flatten()), 1.0


def reduce_rows(losses: Tensor, undefined: Tensor, axes: Axes, call: Call) -> Tensor:
    # Autograd would forbid changing a view in place, so the result is a tensor of its own.
    if call.reduction.per_row:
        return losses.view(axes.batch_shape).clone()
    return (losses.sum() + undefined).to(losses.dtype)


def take(targets: Tensor, chunk: Chunk) -> Tensor:
    return _labels.rearrange(targets, lambda values: values[chunk])


def select_rows(x: Tensor, chunk: Chunk, counted: Tensor, plan: Plan) -> Tensor:
    """The chunk's input, as the products take it."""
    part = x[chunk].to(plan.dtype).to(chunk_type(plan.dtype, x.device))
    # Off the CPU the rows that do not count are still there, and may hold NaN.
    return part if _route.on_host(x) else part.masked_fill(~counted[chunk][:, None], 0)


def run_chunks(
    layer: Layer,
    plan: Plan,
    counted: Tensor,
    size: int,
    evaluate: Callable[[Chunk, Tensor, Tensor | None], None],
    kept: Tensor | None = None,
    buffer: Tensor | None = None,
) -> tuple[Tensor | None, Sequence[Tensor | None]]:
    """The one loop of the linear forms. Return the logits and gradients that the plan asks for.

    `evaluate(chunk, logits, grad)` keeps its own results, and fills `grad` unless that is None.
    """
    rows, classes, sums = len(counted), len(layer.weight), loss_type(layer.input)
    x = layer.input.reshape(rows, layer.input.shape[-1])
    # Logits that are all held anyway are one chunk, which reads the weight once.
    size = max(rows, 1) if plan.keeps_logits or kept is not None else size
    chunks: Sequence[Chunk] = [slice(i, i + size) for i in range(0, rows, size)]
    if _route.on_host(x) and len(numbers := counted.nonzero()[:, 0]) < rows:
        chunks = numbers.tensor_split(math.ceil(len(numbers) / size)) if len(numbers) else []

    products = Products(layer.weight, layer.bias, plan.dtype)
    grad_x = x.new_zeros(x.shape) if "input" in plan.gradients else None
    grad_weight = None
    grad_bias = x.new_zeros(classes, dtype=sums) if "bias" in plan.gradients else None
    if buffer is None:
        buffer = _kernel.with_huge_pages(new_logits(x, min(rows, size), classes, products.dtype))
    for number, chunk in enumerate(chunks):
        part = select_rows(x, chunk, counted, plan)
        logits = grad = buffer[: len(part)]
        if kept is None:
            products.write_logits(part, logits)
        else:
            logits = kept[: len(part)]
        evaluate(chunk, logits, grad if plan.gradients else None)
        if grad_x is not None:
            grad_x[chunk] = products.input_gradient(grad).to(x.dtype)
        if "weight" in plan.gradients:
            if grad_weight is None:  # Until now, a chunk's temporaries may have needed the room.
                dtype = sums if len(chunks) > 1 or layer.weight.dtype == sums else products.dtype
                grad_weight = _kernel.with_huge_pages(x.new_empty(layer.weight.shape, dtype=dtype))
            add_weight_gradient(grad_weight, grad, part, first=number == 0)
        if grad_bias is not None:
            add_bias_gradient(grad_bias, grad)
    if "weight" in plan.gradients and not chunks:
        grad_weight = x.new_zeros(layer.weight.shape, dtype=sums)
    gradients = grad_x if grad_x is None else grad_x.view(layer.input.shape), grad_weight, grad_bias
    return buffer if plan.keeps_logits else None, gradients
