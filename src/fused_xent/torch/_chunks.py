"""The loop of the linear form over chunks of rows, and the same as an operator for tracers."""

import math
from typing import Any, Final, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._linear import choose_chunk_size
from fused_xent._problem import NONE, Options
from fused_xent._solve import solve
from fused_xent._tensors import prefer_huge_pages, view_of_torch
from fused_xent.torch import _formulas, _ops, _tracing
from fused_xent.torch._formulas import Targets
from fused_xent.torch._products import Products, add_bias_gradient, add_weight_gradient, chunk_type
from fused_xent.torch._shards import Shard

# An accelerator needs this many times as many rows to keep its matrix units busy.
_DEVICE_FACTOR: Final = 10


class Job(NamedTuple):
    """What is not differentiated. Rows are flat."""

    targets: Targets
    options: Options
    divisor: Tensor
    shard: Shard
    chunk_size: int | None
    dtype: torch.dtype  # of the operands


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        prefer_huge_pages(view_of_torch(tensor))
    return tensor


def _solve_chunk(logits: Tensor, targets: Targets, job: Job, scales: Tensor | None) -> Tensor:
    """Return the rows' losses. With `scales`, turn the logits into the scaled gradient."""
    if job.shard.group is not None or not _tracing.has_device_kernel(logits):
        with torch.enable_grad():
            leaf = logits.detach().requires_grad_(scales is not None)
            losses = _formulas.row_losses(leaf, targets, job.options, job.shard, job.divisor == 0)
        if scales is not None:
            logits.copy_(
                torch.autograd.grad(losses, leaf, scales.to(losses.dtype).expand_as(losses))[0]
            )
        return losses.detach()

    given = targets.probabilities if targets.labels is None else targets.labels
    row_weight = torch.where(job.divisor == 0, 0, targets.row_weight * targets.poison)
    options = job.options._replace(reduction=NONE, normalizer=None, ignore_index=None)
    if scales is not None and scales.ndim:
        row_weight = torch.where(row_weight == 0, 0, row_weight.double() * scales)
    elif scales is not None:
        options = options._replace(grad_scale=_ops.as_scale(scales))
    x, y, weight, row_weight = map(_ops.as_data, (logits, given, targets.weight, row_weight))
    out = None if scales is None else x
    return _ops.as_tensor(
        solve(x, y, weight, row_weight, -1, options, False, out=out, owns_out=True).loss
    )


def _chunk_size(job: Job, x: Tensor) -> int:
    """The same on all ranks."""
    group = job.shard.group
    classes = math.ceil(job.shard.classes / (1 if group is None else dist.get_world_size(group)))
    # Torch operations hold several float32 copies of a chunk, where a kernel works in place.
    in_place = group is None and _tracing.has_device_kernel(x)
    row_bytes = classes * (chunk_type(job.dtype, x.device).itemsize if in_place else 32)
    return job.chunk_size or choose_chunk_size(len(x), row_bytes, 1 if x.is_cpu else _DEVICE_FACTOR)


def _sweep(
    job: Job,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: tuple[bool, ...],
    upstream: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    """The rows' losses, and the wanted gradients of x, the weight and the bias.

    With a gradient for each row in `upstream`, the losses are not meaningful.
    """
    device, rows, sums = x.device, len(x), _formulas.loss_type(x)
    size = _chunk_size(job, x)
    chunks: list[Any] = [slice(i, i + size) for i in range(0, rows, size)]
    if _tracing.on_host(x):
        counted = ((job.targets.row_weight != 0) & (job.divisor != 0)).nonzero()[:, 0]
        if len(counted) < rows:
            rows = len(counted)
            chunks = list(counted.tensor_split(math.ceil(rows / size))) if rows else []
    scales = upstream.double() if _tracing.on_host(x) else upstream
    scales = scales / torch.where(job.divisor == 0, 1, job.divisor)

    losses = x.new_zeros(len(x), dtype=sums)
    grad_x = x.new_zeros(x.shape) if wanted[0] else None
    grad_weight = _empty(weight.shape, sums, device) if wanted[1] else None
    grad_bias = x.new_zeros(len(weight), dtype=sums) if wanted[2] else None
    products = Products(weight, bias, job.dtype)
    buffer = _empty((min(rows, size), len(weight)), products.dtype, device)
    for number, chunk in enumerate(chunks):
        targets, part = job.targets.rows(chunk), x[chunk].to(job.dtype).to(products.dtype)
        if not _tracing.on_host(x):
            part = part.masked_fill(((targets.row_weight == 0) | (job.divisor == 0))[:, None], 0)
        logits = buffer[: len(part)]
        products.write_logits(part, logits)
        scale = scales[chunk] if scales.ndim else scales
        losses[chunk] = _solve_chunk(logits, targets, job, scale if any(wanted) else None)
        if grad_x is not None:
            grad_x[chunk] = products.input_gradient(logits).to(x.dtype)
        if grad_weight is not None:
            add_weight_gradient(grad_weight, logits, part, number == 0)
        if grad_bias is not None:
            add_bias_gradient(grad_bias, logits)
    if grad_weight is not None and not chunks:
        grad_weight.zero_()
    return losses, [grad_x, grad_weight, grad_bias]


def sweep(
    job: Job,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: tuple[bool, ...],
    upstream: Tensor,
) -> tuple[Tensor, list[Tensor | None]]:
    if job.shard.group is not None or not _tracing.is_traced():
        with torch.autocast(x.device.type, enabled=False):
            return _sweep(job, x, weight, bias, wanted, upstream)
    options = job.options
    scalars = options.label_smoothing, options.temperature, options.softcap, options.z_loss
    losses, *grads = torch.ops.fused_xent.linear(
        x,
        weight,
        bias,
        list(wanted),
        upstream,
        *job.targets,
        job.divisor,
        job.chunk_size,
        job.dtype,
        *scalars,
    )
    return losses, [grad if want else None for grad, want in zip(grads, wanted, strict=True)]


def _operator(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool], upstream: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    *targets, divisor, chunk_size, dtype, smoothing, temperature, softcap, z_loss = rest
    options = Options(None, NONE, smoothing, None, temperature, softcap, z_loss)
    job = Job(Targets(*targets), options, divisor, Shard(None, 0, len(weight)), chunk_size, dtype)
    with torch.autocast(x.device.type, enabled=False), torch.no_grad():
        losses, grads = _sweep(job, x, weight, bias, tuple(wanted), upstream)
    return losses, *(x.new_empty(0) if grad is None else grad for grad in grads)


def _fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool], *rest: Any
) -> tuple[Tensor, ...]:
    sums = _formulas.loss_type(x)
    kinds = (x.shape, x.dtype), (weight.shape, sums), (weight.shape[:1], sums)
    grads = (
        x.new_empty(shape, dtype=dtype) if want else x.new_empty(0)
        for (shape, dtype), want in zip(kinds, wanted, strict=True)
    )
    return x.new_empty(x.shape[0], dtype=sums), *grads


_ops.library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool[] wanted, Tensor upstream, Tensor? labels, "
    "Tensor? probabilities, Tensor? class_weight, Tensor label_weight, Tensor row_weight, "
    "Tensor poison, Tensor divisor, SymInt? chunk_size, ScalarType dtype, float label_smoothing, "
    "float temperature, float? softcap, float z_loss) -> (Tensor, Tensor, Tensor, Tensor)"
)
_ops.library.impl("linear", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("fused_xent::linear", _fake, lib=_ops.library)
