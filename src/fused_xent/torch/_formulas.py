"""The cross-entropy in torch operations that autograd and every transform can see through."""

import math
import operator
from typing import Final

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fused_xent._backends.protocol import Shard
from fused_xent._formulas import cross_entropy as stages
from fused_xent._formulas.cross_entropy import Options, Statistics, product
from fused_xent.torch import _private
from fused_xent.torch._call import Call, Number, Outputs, Targets
from fused_xent.torch._distributed.collectives import Gather
from fused_xent.torch._labels import Scan, checked_scan
from fused_xent.torch._reduction import reduce_rows
from fused_xent.torch._tensors import is_concrete, is_readable, loss_type

# Autograd keeps about five float32 copies of what it measures, so large logits go in blocks of
# this many elements, each computed again on the way back.
_BLOCK: Final = 1 << 21


def capped(logits: Tensor, cap: Number | None) -> Tensor:
    z = logits.to(loss_type(logits))
    return z if cap is None else stages.softcap(torch, z, cap, Tensor.detach)


def without_undefined(logits: Tensor, is_needed: Tensor) -> Tensor:
    """Zeros for a row that is not needed and has no softmax. Its derivative would be NaN."""
    if is_readable(is_needed) and is_needed.all():
        return logits
    return torch.where((is_needed | logits.detach().amax(-1).isfinite()).unsqueeze(-1), logits, 0)


def weight_unit(weight: Tensor) -> Tensor:
    """Relative to this, the class weights fit the logits' type."""
    largest = weight.detach().nan_to_num(0, 0, 0).abs().amax()
    return largest.masked_fill(largest == 0, 1)


def _one_hot(values: Tensor, index: Tensor) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, index, True)


def _pick(values: Tensor, one_hot: Tensor) -> Tensor:
    """Not `gather`, whose result on a class-sharded DTensor can be used only once."""
    return torch.where(one_hot, values, 0).sum(-1)


def _find_gaps(z: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's maximum, the gaps, and which class is the top one."""
    # A DTensor of torch 2.9 lacks `argmax`.
    is_top = _one_hot(z, z.detach().max(-1, keepdim=True).indices)
    top = _pick(z, is_top).unsqueeze(-1)
    # Where all classes are masked, they are measured from 0 and the top counts for nothing.
    is_masked = top == -math.inf
    is_top = is_top & ~is_masked
    gaps = torch.where(is_top, 0, torch.where(is_masked, 0, top) - z)
    return top.squeeze(-1), gaps / options.get("temperature", 1), is_top


def _measure(logits: Tensor, rows: Scan, call: Call) -> Statistics:
    """On a shard without the label, the pivot's gap is 0."""
    counted, options, count = rows.counted(), call.options(), logits.shape[-1]
    z = capped(without_undefined(logits, counted), options.get("softcap"))
    top, gaps, is_top = _find_gaps(z, options)
    first, all_classes = call.shard or Shard(0, count)
    is_pivot, pivot_gap, masses = is_top, torch.zeros_like(top), None
    if rows.labels is not None:
        index = (rows.labels - first).unsqueeze(-1)
        is_pivot = _one_hot(z, index.clamp(0, count - 1)) & (index >= 0) & (index < count)
        pivot_gap = _pick(gaps, is_pivot)
    unit: Number = 1
    if rows.probabilities is not None or "label_smoothing" in options:
        smoothing = options.get("label_smoothing", 0)
        q = torch.zeros_like(z[..., :1]) if rows.probabilities is None else rows.probabilities
        q = q.to(z.dtype).masked_fill(~counted.unsqueeze(-1) & ~q.isfinite(), 0)
        masses = (1 - smoothing) * q + smoothing / all_classes
        if rows.weight is not None:
            unit = weight_unit(rows.weight)
            masses = masses * (rows.weight[first : first + count] / unit).to(z.dtype)
    narrow = stages.measure(torch, top, gaps, is_pivot, pivot_gap, masses, is_top)
    wide = Statistics(*(t.to(rows.row_weight.dtype) for t in narrow))
    return wide._replace(
        pivot_mass=wide.pivot_mass * unit, other_mass=wide.other_mass * unit, gap=wide.gap * unit
    )


def _measure_in_blocks(logits: Tensor, rows: Scan, call: Call) -> Statistics:
    shape, classes = logits.shape[:-1], logits.shape[-1]
    step = max(1, _BLOCK * (1 if logits.is_cpu else 16) // classes)
    if not is_concrete(logits) or shape.numel() <= step:
        return _measure(logits, rows, call)
    flat, blocks = rows.map_rows(lambda t: t.flatten(0, len(shape) - 1)), []
    for number, block in enumerate(logits.reshape(-1, classes).split(step)):
        part = flat.map_rows(operator.itemgetter(slice(number * step, (number + 1) * step)))
        blocks.append(
            checkpoint(_measure, block, part, call, use_reentrant=False, preserve_rng_state=False)
        )
    return Statistics(*(torch.cat(parts).view(shape) for parts in zip(*blocks, strict=True)))


def _merge(measured: Statistics, rows: Scan, call: Call) -> Statistics:
    """The whole rows' statistics, from those of all shards. They serve the loss alone."""
    assert call.shard is not None
    has_label = torch.zeros_like(measured.max)
    if rows.labels is not None:
        # Of the shards that begin at or before the label, the last one has it.
        has_label = (rows.labels >= call.shard.first_class).to(has_label.dtype)
    gathered = Gather.apply(torch.stack([*measured, has_label]), call.group).movedim(0, -1)  # type: ignore[no-untyped-call]
    shards, begun = Statistics(*gathered[:-1]), gathered[-1].detach()
    has_label = begun - torch.nn.functional.pad(begun[..., 1:], (0, 1))
    has_top = _one_hot(shards.max, shards.max.argmax(-1, keepdim=True))
    top, is_masked = _pick(shards.max, has_top), shards.max == -math.inf
    below_top = top.unsqueeze(-1) - torch.where(is_masked, 0, shards.max)
    below_top = torch.where(has_top, 0, below_top) / call.options().get("temperature", 1)
    totals = (1 + shards.rest) * torch.exp(-below_top.masked_fill(is_masked, math.inf))
    rest = torch.where(has_top, shards.rest, totals).sum(-1)
    pivot_gap = (shards.pivot_gap + product(torch, has_label, below_top)).sum(-1)
    mass = shards.pivot_mass + shards.other_mass
    gap = (shards.gap + product(torch, mass, below_top)).sum(-1)
    other_exps = rest - torch.expm1(-pivot_gap)
    return Statistics(top, rest, pivot_gap, other_exps, torch.zeros_like(rest), mass.sum(-1), gap)


def cross_entropy(logits: Tensor, targets: Targets, call: Call) -> Outputs:
    if call.group is not None and _private.is_transformed():
        raise NotImplementedError("torch.func cannot transform a loss whose classes are sharded")
    rows = checked_scan(call.axes(logits), targets, call)
    x = logits.movedim(call.axis, -1)
    measured = _measure_in_blocks(x, rows, call)
    if call.group is not None:
        measured = _merge(measured, rows, call)
    # This is NaN for a row without a finite maximum, and so is then every derivative.
    undefined = (measured.max - measured.max).detach()
    measured = measured._replace(
        rest=measured.rest + undefined, gap=measured.gap + measured.max * undefined
    )
    label_weight = None
    if rows.labels is not None:
        label_weight = rows.label_weight.where(rows.counted() | rows.label_weight.isfinite(), 0)
    losses = stages.finish(torch, measured, label_weight, call.options()).loss
    return reduce_rows(losses, rows, targets, call).to(loss_type(x)), *extras(x, rows, call)


def extras(logits: Tensor, rows: Scan, call: Call) -> list[Tensor]:
    """The entropy and the prediction along the last axis, if the call asks for them."""
    results = []
    if "entropy" in call.extras:
        counted, options = rows.counted(), call.options()
        z = capped(logits.where(counted.unsqueeze(-1), 0), options.get("softcap"))
        top, gaps, is_top = _find_gaps(z, options)
        exps = torch.exp(-gaps).masked_fill(is_top, 0)
        rest = exps.sum(-1) + (top - top).detach()
        entropy = torch.log1p(rest) + product(torch, exps, gaps).sum(-1) / (1 + rest)
        results.append(entropy.where(counted, 0).contiguous())
    if "prediction" in call.extras:
        results.append(logits.argmax(-1).where(rows.counted(), -1).contiguous())
    return results
