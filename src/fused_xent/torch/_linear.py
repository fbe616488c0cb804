"""A linear layer and the loss in one, a chunk of rows at a time."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fused_xent._layout import Axes
from fused_xent._linear import check_linear_shapes, choose_chunk_size
from fused_xent._options import check_number
from fused_xent._problem import NONE, Options
from fused_xent._solve import solve
from fused_xent._tensors import prefer_huge_pages, view_of_torch
from fused_xent.torch import _formulas, _ops, _tracing
from fused_xent.torch._formulas import Targets
from fused_xent.torch._loss import check_targets, check_tensors, cross_entropy, read_options
from fused_xent.torch._products import Products, add_bias_gradient, add_weight_gradient, chunk_type
from fused_xent.torch._shards import Shard, find_shard

# An accelerator needs this many times as many rows to keep its matrix units busy.
_DEVICE_CHUNKS = 10


class _Job(NamedTuple):
    """What is not differentiated. Rows are flat."""

    targets: Targets
    options: Options
    divisor: Tensor
    shard: Shard
    chunk_size: int
    dtype: torch.dtype  # of the operands


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        prefer_huge_pages(view_of_torch(tensor))
    return tensor


def _solve_chunk(logits: Tensor, targets: Targets, job: _Job, scales: Tensor | None) -> Tensor:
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


def _sweep(
    job: _Job,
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
    chunks: list[Any] = [slice(i, i + job.chunk_size) for i in range(0, rows, job.chunk_size)]
    if _tracing.on_host(x):
        counted = ((job.targets.row_weight != 0) & (job.divisor != 0)).nonzero()[:, 0]
        if len(counted) < rows:
            rows = len(counted)
            chunks = list(counted.tensor_split(math.ceil(rows / job.chunk_size))) if rows else []
    scales = upstream.double() if _tracing.on_host(x) else upstream
    scales = scales / torch.where(job.divisor == 0, 1, job.divisor)

    losses = x.new_zeros(len(x), dtype=sums)
    grad_x = torch.zeros_like(x) if wanted[0] else None
    grad_weight = _empty(weight.shape, sums, device) if wanted[1] else None
    grad_bias = x.new_zeros(len(weight), dtype=sums) if wanted[2] else None
    products = Products(weight, bias, job.dtype)
    buffer = _empty((min(rows, job.chunk_size), len(weight)), products.dtype, device)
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


class _LinearLoss(torch.autograd.Function):
    """A reduced loss finds its gradients on the way forward, which saves a fourth product.

    That cannot be done under a gradient for each row, nor in float16, where the loss scale must
    come before the rounding. Those, and a second backward pass, run the chunks again.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, job: _Job, records: bool
    ) -> Tensor:
        early = records and job.options.reduction != NONE and job.dtype != torch.float16
        wanted = ctx.needs_input_grad[:3] if early else (False,) * 3
        with torch.autocast(x.device.type, enabled=False):
            losses, grads = _sweep(job, x, weight, bias, wanted, job.divisor.new_ones(()))
        ctx.save_for_backward(x, weight, bias, *job.targets)
        ctx.job, ctx.grads = job, grads if early else None
        return _formulas.reduce(losses, job.options, job.divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        x, weight, bias, *_ = ctx.saved_tensors
        job, wanted = ctx.job, ctx.needs_input_grad[:3]
        grads, ctx.grads = ctx.grads, None
        if torch.is_grad_enabled() or _tracing.is_transformed(upstream):
            formula = functools.partial(_unfused, job)
            return *_ops.gradients_of(formula, (x, weight, bias), wanted, upstream), None, None
        if grads is None:
            with torch.autocast(x.device.type, enabled=False):
                _, grads = _sweep(job, x, weight, bias, wanted, upstream)
        elif not (_tracing.on_host(x) and upstream == 1):
            grads = [grad if grad is None else grad.mul_(upstream) for grad in grads]
        if job.shard.group is not None and grads[0] is not None:
            grads[0] = grads[0].to(_formulas.loss_type(x)).contiguous()
            dist.all_reduce(grads[0], group=job.shard.group)
        return *grads, None, None


def _unfused(job: _Job, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same loss by way of the whole logits, which any transform can differentiate."""
    if job.shard.group is not None:
        raise NotImplementedError(
            "with a process_group, linear_cross_entropy has only first derivatives, "
            "of input, linear_weight and linear_bias, in reverse mode"
        )
    dropped = (job.targets.row_weight == 0)[:, None] & ~x.isfinite()
    operands = x.masked_fill(dropped, 0).to(job.dtype), weight.to(job.dtype)
    logits = F.linear(*operands, None if bias is None else bias.to(job.dtype))
    losses = _formulas.row_losses(logits, job.targets, job.options, job.shard, job.divisor == 0)
    return _formulas.reduce(losses, job.options, job.divisor)


def _product_type(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    device = x.device.type
    if (
        torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
        and x.dtype != torch.float64
    ):
        return torch.get_autocast_dtype(device)
    for name, other in ("linear_weight", weight), ("linear_bias", bias):
        if other is not None and other.dtype != x.dtype:
            raise TypeError(f"{name} must have the input's type {x.dtype}, got {other.dtype}")
    return x.dtype


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    process_group: Any = None,
) -> Tensor:
    """Return the cross-entropy of `input @ linear_weight.T + linear_bias` without holding it.

    Follows `torch.nn.functional.linear_cross_entropy`, so `ignore_index=None` means -100. Of
    `options`, only `batch_chunk_size` is used, as `chunk_size`: the rows of logits held at a time.
    With a `process_group`, `linear_weight` and `linear_bias` hold this rank's share of the classes.
    """
    check_tensors("input", input, target=target, weight=weight, sample_weight=sample_weight)
    check_tensors("linear_weight", linear_weight, linear_bias=linear_bias)
    keywords: dict[str, Any] = {
        "sample_weight": sample_weight,
        "normalizer": normalizer,
        "temperature": temperature,
        "softcap": softcap,
        "z_loss": z_loss,
    }
    ignore_index = -100 if ignore_index is None else ignore_index
    if linear_weight.ndim > 2 and input.ndim == 2 and process_group is None:
        # Several predictions a row: torch's K-dimensional form, which it does not chunk either.
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias).unflatten(
            1, linear_weight.shape[:-1]
        )
        return cross_entropy(
            logits, target, weight, None, ignore_index, None, reduction, label_smoothing, **keywords
        )
    checked, divisor = read_options(
        ignore_index, label_smoothing, reduction, normalizer, temperature, softcap, z_loss
    )
    if chunk_size is None and options is not None:
        chunk_size = options.batch_chunk_size
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(
        input,
        linear_weight,
        linear_bias,
        target,
        weight,
        sample_weight,
        divisor,
        checked,
        chunk_size,
        process_group,
    )


def _run(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    chunk_size: int | None,
    group: Any,
) -> Tensor:
    tensors = x, linear_weight, bias, target, weight, sample_weight, normalizer
    transformed = _tracing.is_transformed(*tensors)

    def check(classes: int) -> None:
        shape = check_linear_shapes(
            "input", x.shape, linear_weight.shape, None if bias is None else bias.shape
        )
        if not transformed:
            check_targets(shape, -1, target, weight, sample_weight, options, classes)
            if normalizer is not None and _tracing.on_host(normalizer):
                check_number("normalizer", normalizer.item())

    dtype = _product_type(x, linear_weight, bias)
    if group is None:
        shard, share = Shard(None, 0, len(linear_weight)), len(linear_weight)
        check(shard.classes)
    else:
        shard = find_shard(group, len(linear_weight), x.device, check)
        share = math.ceil(shard.classes / dist.get_world_size(group))

    axes = Axes("linear_weight", (*x.shape[:-1], len(linear_weight)), -1)
    rows = math.prod(axes.batch_shape)
    read = _formulas.read_targets(
        axes, _formulas.loss_type(x), target, weight, sample_weight, options, shard.classes
    )
    targets = read.flatten()
    # Torch operations hold several float32 copies of a chunk, where a kernel works in place.
    in_place = group is None and _tracing.has_device_kernel(x)
    row_bytes = share * (chunk_type(dtype, x.device).itemsize if in_place else 32)
    chunk_size = choose_chunk_size(chunk_size, rows, row_bytes, 1 if x.is_cpu else _DEVICE_CHUNKS)
    job = _Job(targets, options, targets.denominator(options, normalizer), shard, chunk_size, dtype)
    x = x.reshape(rows, x.shape[-1])
    if (
        transformed
        or _tracing.needs_grad(*tensors[3:])
        or not _tracing.is_plain(*tensors)
        or x.is_meta
    ):
        loss = _unfused(job, x, linear_weight, bias)
    else:
        loss = _LinearLoss.apply(x, linear_weight, bias, job, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return loss.reshape(axes.batch_shape) if options.reduction == NONE else loss
