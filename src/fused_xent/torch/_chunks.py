"""The loop of the linear form over chunks of rows."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._api.chunks import choose_chunk_size
from fused_xent._api.linear import check_linear_shapes
from fused_xent._inputs.axes import Axes
from fused_xent._spec.reduction import PER_ROW
from fused_xent.torch import _formulas, _host, _kernel, _labels, _private, _route
from fused_xent.torch._call import Call, Targets, loss_type
from fused_xent.torch._products import Products, add_bias_gradient, add_weight_gradient, chunk_type

# An accelerator needs this many times as many rows to keep its matrix units busy.
_DEVICE_FACTOR: Final = 10


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def axes(self) -> Axes:
        """Check the shapes, and return the axes of the logits."""
        return check_linear_shapes("input", *self)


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


def _chunk_size(x: Tensor, classes: int, call: Call, plan: Plan) -> int:
    """The same on all ranks."""
    if call.shard is not None:
        classes = math.ceil(call.shard.all_classes / dist.get_world_size(call.group))
    size = chunk_type(plan.dtype, x.device).itemsize
    return plan.chunk_size or choose_chunk_size(
        len(x), classes * size, 1 if x.is_cpu else _DEVICE_FACTOR
    )


def _row_scales(axes: Axes, targets: Targets, call: Call) -> tuple[Tensor, Tensor]:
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
    scales, undefined = _row_scales(axes, targets, call)
    rows, classes, on_host = len(scales), axes.classes, _route.on_host(layer.input)
    x = layer.input.reshape(rows, layer.input.shape[-1])
    has_labels = Targets(targets.target).check_shapes(axes, classes)
    target = targets.target.reshape((rows,) if has_labels else (rows, classes))
    # Logits that are all held anyway are one chunk, which reads the weight once.
    is_held = plan.keeps_logits or kept is not None
    size = max(rows, 1) if is_held else _chunk_size(x, classes, call, plan)
    chunks: list[slice] | list[Tensor] = [slice(i, i + size) for i in range(0, rows, size)]
    if on_host and len(counted := scales.nonzero()[:, 0]) < rows:
        chunks = list(counted.tensor_split(math.ceil(len(counted) / size))) if len(counted) else []
    if isinstance(upstream, Tensor):
        upstream = _private.with_memory(upstream)
        if upstream.ndim:
            scales, upstream = torch.where(scales == 0, 0, scales * upstream.flatten()), None
    unread = {name: t for name, t in call.unread.items() if name != "normalizer"}
    row_call, factor = (
        call._replace(reduction=PER_ROW, unread=unread),
        1.0 if upstream is None else upstream,
    )

    def empty(*shape: int, dtype: torch.dtype) -> Tensor:
        return _kernel.with_huge_pages(x.new_empty(shape, dtype=dtype))

    products = Products(layer.weight, layer.bias, plan.dtype)
    losses = x.new_zeros(rows, dtype=sums)
    grad_x = x.new_zeros(x.shape) if "input" in plan.gradients else None
    grad_weight = None
    grad_bias = x.new_zeros(classes, dtype=sums) if "bias" in plan.gradients else None
    if buffer is None:
        buffer = empty(
            rows if plan.keeps_logits else min(rows, size), classes, dtype=products.dtype
        )
    done = 0
    for chunk in chunks:
        part, scale = x[chunk].to(plan.dtype).to(products.dtype), scales[chunk]
        if not on_host:
            part = part.masked_fill((scale == 0)[:, None], 0)
        own = slice(done, done + len(part))
        logits = grad = buffer[own] if len(buffer) == rows else buffer[: len(part)]
        if kept is None:
            products.write_logits(part, logits)
        else:
            logits = kept[own]
        own_targets = Targets(target[chunk], targets.weight, scale)
        losses[chunk] = _evaluate(
            logits, own_targets, row_call, grad if plan.gradients else None, factor
        )
        if grad_x is not None:
            grad_x[chunk] = products.input_gradient(grad).to(x.dtype)
        if "weight" in plan.gradients:
            if grad_weight is None:  # Until now, a chunk's temporaries may have needed the room.
                dtype = sums if len(chunks) > 1 or layer.weight.dtype == sums else products.dtype
                grad_weight = empty(*layer.weight.shape, dtype=dtype)
            add_weight_gradient(grad_weight, grad, part, first=done == 0)
        if grad_bias is not None:
            add_bias_gradient(grad_bias, grad)
        done = own.stop
    if "weight" in plan.gradients and not chunks:
        grad_weight = x.new_zeros(layer.weight.shape, dtype=sums)
    is_reduced = not call.reduction.per_row
    # Autograd would forbid changing a view in place, so the result is a tensor of its own.
    loss = (
        (losses.sum() + undefined).to(sums) if is_reduced else losses.view(axes.batch_shape).clone()
    )
    gradients = grad_x if grad_x is None else grad_x.view(layer.input.shape), grad_weight, grad_bias
    return Sweep(loss, buffer if plan.keeps_logits else None, gradients)
