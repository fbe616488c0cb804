"""The cross-entropy of logits that are a formula, a chunk of rows at a time."""

import itertools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fused_xent._spec.reduction import Reduction
from fused_xent.torch import cross_entropy, linear_cross_entropy
from fused_xent.torch._autograd.derived import gradients_of
from fused_xent.torch._tensors import loss_type
from fused_xent.transformers._expression import (
    Expression,
    Folded,
    evaluate,
    fold,
    rebuild,
    tensors_of,
    with_tensors,
)

# A chunk's temporaries are new each time. Above 32 MiB glibc maps each one and gives it back, where
# smaller ones would leave holes in its heap. A device needs more rows to keep busy.
_CHUNK_BYTES: Final = 33 << 20
_DEVICE_FACTOR: Final = 10


def expression_loss(
    expression: Expression, classes: int, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    """`labels` has the batch shape, and `options` are keywords of `cross_entropy`."""
    folded = fold(expression)
    has_two_caps = folded and options.get("softcap") is not None and folded != Folded(folded.linear)
    learns = any(getattr(value, "requires_grad", False) for value in options.values())
    if folded is None or has_two_caps or learns or options["ignore_index"] is None:
        return _in_chunks(expression, classes, labels, options)
    return _linear_form(folded, labels, options)


def _on_device(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {k: v.to(device) if isinstance(v, Tensor) and v.ndim else v for k, v in options.items()}


def _linear_form(folded: Folded, labels: Tensor, options: dict[str, Any]) -> Tensor:
    (x,), weight, bias, dtype = folded.linear
    options = _on_device(options, x.device)
    if folded.outer is not None:
        options["softcap"] = 1 / folded.inner
    options["temperature"] = options.get("temperature", 1) / (folded.inner * (folded.outer or 1))
    if isinstance(weight, DTensor):
        options["process_group"] = weight.device_mesh.get_group()
        weight, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else None
    # Under autocast the linear form rounds the weight a block at a time, and keeps no copy of it.
    is_mixed = weight.dtype != dtype
    with torch.autocast(x.device.type, dtype if is_mixed else None, enabled=is_mixed):
        x, bias = x.to(dtype), bias if bias is None or is_mixed else bias.to(dtype)
        return linear_cross_entropy(x, weight, labels.to(x.device), linear_bias=bias, **options)


def _in_chunks(
    expression: Expression, classes: int, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    options, flat = dict(options), labels.flatten()
    normalizer, row_weight = options.pop("normalizer", None), options.pop("sample_weight", None)
    kind = Reduction(options.pop("reduction"), None if normalizer is None else 1).kind
    expression = rebuild(expression, lambda t: t.reshape(len(flat), t.shape[-1]))
    tensors = tensors_of(expression)
    size = _CHUNK_BYTES * (1 if flat.is_cpu else _DEVICE_FACTOR)
    count = max(1, min(len(flat), len(flat) * classes * min(t.itemsize for t in tensors) // size))
    edges = [len(flat) * number // count for number in range(count + 1)]
    chunks = _Chunks(
        expression, flat, options, [slice(*pair) for pair in itertools.pairwise(edges)]
    )
    losses: Tensor = _RowLosses.apply(chunks, *tensors)  # type: ignore[no-untyped-call]

    flat, ignored = flat.to(losses.device).long(), options["ignore_index"]
    shares = torch.ones_like(losses) if row_weight is None else row_weight.flatten().to(losses)
    shares = shares if ignored is None else shares.masked_fill(flat == ignored, 0)
    losses = losses.masked_fill((shares == 0) & ~losses.isfinite(), 0) * shares
    if kind != "mean":
        return losses.sum() if kind == "sum" else losses.view(labels.shape).clone()
    if normalizer is None and (weight := options.get("weight")) is not None:
        shares = shares * weight.to(shares)[flat.clamp(0, classes - 1)]
    return losses.sum() / (shares.sum() if normalizer is None else normalizer)


class _Chunks(NamedTuple):
    expression: Expression
    labels: Tensor
    options: dict[str, Any]
    slices: list[slice]

    def losses(self, rows: slice, *tensors: Tensor) -> Tensor:
        """`tensors` stand for those of the formula, with these rows selected."""
        logits = evaluate(with_tensors(self.expression, tensors))
        options = _on_device(self.options, logits.device)
        return cross_entropy(
            logits, self.labels[rows].to(logits.device), reduction="none", **options
        )

    def select(self, rows: slice, tensors: Sequence[Tensor]) -> list[Tensor]:
        return tensors_of(rebuild(with_tensors(self.expression, tensors), lambda t: t[rows]))


class _RowLosses(torch.autograd.Function):
    """The backward pass computes each chunk again, which costs one more product.

    Nothing that a chunk allocates outlives it, or it would pin the holes around it in the heap.
    """

    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, *tensors: Tensor) -> Tensor:
        # The tensors are kept only where autograd's hooks, such as a checkpoint's, can see them.
        ctx.chunks = chunks._replace(
            expression=with_tensors(chunks.expression, [torch.empty(0)] * len(tensors))
        )
        ctx.save_for_backward(*tensors)
        losses = None
        for rows in chunks.slices:
            of_chunk = chunks.losses(rows, *chunks.select(rows, tensors))
            losses = of_chunk.new_empty(len(chunks.labels)) if losses is None else losses
            losses[rows] = of_chunk
        assert losses is not None
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        chunks, tensors, needs = ctx.chunks, ctx.saved_tensors, ctx.needs_input_grad[1:]
        totals = [
            torch.zeros_like(t, dtype=loss_type(t)) if need else t
            for t, need in zip(tensors, needs, strict=True)
        ]
        for rows in chunks.slices:
            with torch.enable_grad():
                of_chunk = chunks.select(rows, tensors)
            grads = gradients_of(
                lambda *t, rows=rows: [chunks.losses(rows, *t)], of_chunk, needs, [upstream[rows]]
            )
            for total, grad in zip(chunks.select(rows, totals), grads, strict=True):
                if grad is not None:
                    total += grad
            del of_chunk, grads, grad
        return None, *(total if need else None for total, need in zip(totals, needs, strict=True))
