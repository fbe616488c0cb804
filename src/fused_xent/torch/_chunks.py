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
from fused_xent.torch import _formulas, _kernel, _labels, _private, _route
from fused_xent.torch._call import Call, Targets, loss_type
from fused_xent.torch._products import Products, add_bias_gradient, add_weight_gradient, chunk_type

# An accelerator needs this many times as many rows to keep its matrix units busy.
_DEVICE_FACTOR: Final = 10
# Torch operations hold several float32 copies of a chunk, where a kernel works in place.
_FORMULA_BYTES: Final = 32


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


def _evaluate(logits: Tensor, targets: Targets, call: Call, grad: Tensor | None) -> Tensor:
    """Return the rows' losses, and fill `grad`, which may be the logits."""
    if _kernel.serves(logits, call):
        return _kernel.evaluate(logits, targets, call, grad=grad)[0]
    with _private.autograd_inside_operator(), torch.enable_grad():
        leaf = logits.detach().requires_grad_(grad is not None)
        losses = _formulas.loss(leaf, targets, call)
        if grad is not None:
            grad.copy_(torch.autograd.grad(losses.sum(), leaf)[0])
    return losses.detach()


def _chunk_size(x: Tensor, classes: int, call: Call, plan: Plan) -> int:
    """The same on all ranks."""
    if call.shard is not None:
        classes = math.ceil(call.shard.all_classes / dist.get_world_size(call.group))
    size = chunk_type(plan.dtype, x.device).itemsize if _kernel.serves(x, call) else _FORMULA_BYTES
    return plan.chunk_size or choose_chunk_size(
        len(x), classes * size, 1 if x.is_cpu else _DEVICE_FACTOR
    )


def _row_scales(axes: Axes, targets: Targets, call: Call) -> tuple[Tensor, Tensor]:
    """Each row's weight over the divisor, and what to add to the sum: NaN if there is no mean."""
    if _route.on_host(targets.target):
        weights, denominator = _kernel.scan(axes.shape, targets, call)
        given = call.reduction.divisor
        divisor = weights.new_tensor(denominator if given is None else given)
    else:
        rows = _labels.scan(axes, targets, call)
        weights, divisor = rows.row_weight.flatten(), rows.divisor
    # An infinite divisor must not turn the rows' scales to 0, which would hide it.
    scales = torch.where((weights == 0) | (divisor == 0), 0, weights / (divisor + 0 * divisor))
    return scales, 0 / divisor


def sweep(
    layer: Layer,
    targets: Targets,
    call: Call,
    plan: Plan,
    upstream: Tensor | None = None,
    kept: Tensor | None = None,
) -> Sweep:
    """With `upstream` the loss is not meaningful. `kept` is the logits of an earlier sweep."""
    with torch.autocast(layer.input.device.type, enabled=False), torch.no_grad():
        return _sweep(
            layer, targets, call.read(not _route.on_host(layer.input)), plan, upstream, kept
        )


def _sweep(
    layer: Layer,
    targets: Targets,
    call: Call,
    plan: Plan,
    upstream: Tensor | None,
    kept: Tensor | None,
) -> Sweep:
    axes, sums = layer.axes(), loss_type(layer.input)
    scales, undefined = _row_scales(axes, targets, call)
    rows, classes, on_host = len(scales), axes.classes, _route.on_host(layer.input)
    x = layer.input.reshape(rows, layer.input.shape[-1])
    has_labels = Targets(targets.target).check_shapes(axes, classes)
    target = targets.target.reshape((rows,) if has_labels else (rows, classes))
    size = _chunk_size(x, classes, call, plan)
    chunks: list[slice] | list[Tensor] = [slice(i, i + size) for i in range(0, rows, size)]
    if on_host and len(counted := scales.nonzero()[:, 0]) < rows:
        chunks = list(counted.tensor_split(math.ceil(len(counted) / size))) if len(counted) else []
    if upstream is not None:
        scales = torch.where(scales == 0, 0, scales * _private.with_memory(upstream).flatten())
    row_call = call._replace(reduction=PER_ROW, unread={})

    def empty(*shape: int, dtype: torch.dtype) -> Tensor:
        return _kernel.with_huge_pages(x.new_empty(shape, dtype=dtype))

    products = Products(layer.weight, layer.bias, plan.dtype)
    losses = x.new_zeros(rows, dtype=sums)
    grad_x = x.new_zeros(x.shape) if "input" in plan.gradients else None
    grad_weight = empty(*layer.weight.shape, dtype=sums) if "weight" in plan.gradients else None
    grad_bias = x.new_zeros(classes, dtype=sums) if "bias" in plan.gradients else None
    buffer = empty(rows if plan.keeps_logits else min(rows, size), classes, dtype=products.dtype)
    done = 0
    for chunk in chunks:
        part, scale = x[chunk].to(plan.dtype).to(products.dtype), scales[chunk]
        if not on_host:
            part = part.masked_fill((scale == 0)[:, None], 0)
        own = slice(done, done + len(part))
        logits = grad = buffer[own] if plan.keeps_logits else buffer[: len(part)]
        if kept is None:
            products.write_logits(part, logits)
        else:
            logits = kept[own]
        own_targets = Targets(target[chunk], targets.weight, scale)
        losses[chunk] = _evaluate(logits, own_targets, row_call, grad if plan.gradients else None)
        if grad_x is not None:
            grad_x[chunk] = products.input_gradient(grad).to(x.dtype)
        if grad_weight is not None:
            add_weight_gradient(grad_weight, grad, part, first=done == 0)
        if grad_bias is not None:
            add_bias_gradient(grad_bias, grad)
        done = own.stop
    if grad_weight is not None and not chunks:
        grad_weight.zero_()
    is_reduced = not call.reduction.per_row
    # Autograd would forbid changing a view in place, so the result is a tensor of its own.
    loss = (
        (losses.sum() + undefined).to(sums) if is_reduced else losses.view(axes.batch_shape).clone()
    )
    gradients = grad_x if grad_x is None else grad_x.view(layer.input.shape), grad_weight, grad_bias
    return Sweep(loss, buffer if plan.keeps_logits else None, gradients)
