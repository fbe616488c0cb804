"""A linear layer and the loss in one, under autograd."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fused_xent._layout import Axes
from fused_xent._linear import check_chunk_size, check_linear_shapes
from fused_xent._problem import NONE
from fused_xent.torch import _formulas, _ops, _tracing
from fused_xent.torch._checks import check_targets, check_tensors, read_options
from fused_xent.torch._chunks import Job, sweep
from fused_xent.torch._loss import cross_entropy
from fused_xent.torch._shards import together


class _LinearLoss(torch.autograd.Function):
    """A reduced loss finds its gradients on the way forward, which saves a fourth product.

    That cannot be done under a gradient for each row, nor in float16, where the loss scale must
    come before the rounding. Those, and a second backward pass, run the chunks again.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, job: Job, wanted: tuple[bool, ...]
    ) -> Tensor:
        early = job.options.reduction != NONE and job.dtype != torch.float16
        losses, grads = sweep(
            job, x, weight, bias, wanted if early else (False,) * 3, job.divisor.new_ones(())
        )
        # Saved so that autograd notices a change to them.
        ctx.save_for_backward(x, weight, bias, job.targets.probabilities, job.targets.weight)
        ctx.job, ctx.wanted, ctx.grads = job, wanted, grads if early else None
        return _formulas.reduce(losses, job.options, job.divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs, job, grads = ctx.saved_tensors[:3], ctx.job, ctx.grads
        if _tracing.needs_formulas(upstream):
            return (
                *_ops.gradients_of(functools.partial(_unfused, job), inputs, ctx.wanted, upstream),
                None,
                None,
            )
        if grads is None:
            _, grads = sweep(job, inputs[0], inputs[1], inputs[2], ctx.wanted, upstream)
        elif torch.compiler.is_compiling():
            grads = [grad if grad is None else grad * upstream for grad in grads]
        else:
            ctx.grads = None
            if not (_tracing.can_read(upstream) and upstream == 1):
                grads = [grad if grad is None else grad.mul_(upstream) for grad in grads]
        if job.shard.group is not None and grads[0] is not None:
            grads[0] = grads[0].to(_formulas.loss_type(grads[0]))
            dist.all_reduce(grads[0], group=job.shard.group)
        return *grads, None, None


def _unfused(job: Job, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
    ignore_index = -100 if ignore_index is None else ignore_index
    if getattr(linear_weight, "ndim", 2) > 2 and input.ndim == 2 and process_group is None:
        # Several predictions a row: torch's K-dimensional form, which it does not chunk either.
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias).unflatten(
            1, linear_weight.shape[:-1]
        )
        return cross_entropy(
            logits,
            target,
            weight,
            None,
            ignore_index,
            None,
            reduction,
            label_smoothing,
            sample_weight=sample_weight,
            normalizer=normalizer,
            temperature=temperature,
            softcap=softcap,
            z_loss=z_loss,
        )
    if chunk_size is None and options is not None:
        chunk_size = options.batch_chunk_size
    given = ignore_index, label_smoothing, reduction, normalizer, temperature, softcap, z_loss
    run = (
        torch.compiler.disable(_run)
        if process_group is not None and torch.compiler.is_compiling()
        else _run
    )
    return run(
        input,
        linear_weight,
        linear_bias,
        target,
        weight,
        sample_weight,
        given,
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
    given: tuple[Any, ...],
    chunk_size: int | None,
    group: Any,
) -> Tensor:
    with together(group, getattr(x, "device", None)):
        check_tensors("input", x, target=target, weight=weight, sample_weight=sample_weight)
        check_tensors("linear_weight", linear_weight, linear_bias=bias)
        options, normalizer = read_options(*given)
        shape = check_linear_shapes(
            "input", x.shape, linear_weight.shape, None if bias is None else bias.shape
        )
        axes, dtype = Axes("linear_weight", shape, -1), _product_type(x, linear_weight, bias)
        chunk_size = check_chunk_size(chunk_size)
    shard = check_targets(axes, target, weight, sample_weight, options, group)
    targets = _formulas.read_targets(
        axes, _formulas.loss_type(x), target, weight, sample_weight, options, shard.classes
    ).flatten()
    job = Job(targets, options, targets.denominator(options, normalizer), shard, chunk_size, dtype)

    layer = x.reshape(targets.row_weight.shape[0], x.shape[-1]), linear_weight, bias
    others = target, weight, sample_weight, normalizer
    scripted = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    opaque = _tracing.is_transformed(*layer, *others) or scripted or x.is_meta
    if opaque or _tracing.needs_grad(*others) or not _tracing.is_plain(*layer, *others):
        loss = _unfused(job, *layer)
    else:
        loss = _LinearLoss.apply(*layer, job, tuple(map(_tracing.needs_grad, layer)))  # type: ignore[no-untyped-call]
    return loss.reshape(axes.batch_shape) if options.reduction == NONE else loss
