"""The four stages in torch operations: for other devices, transforms and higher derivatives.

Autograd derives the write stage, so each step is arranged for its derivative too: the top class
stays out of the sums, and whatever is not counted is replaced before it can turn a 0 into NaN.
"""

import math
import operator
from typing import Final, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fused_xent._backends.protocol import Shard
from fused_xent._inputs.axes import Axes
from fused_xent.torch import _route
from fused_xent.torch._call import Call, Number, Targets, loss_type
from fused_xent.torch._collectives import Gather
from fused_xent.torch._labels import Scan, scan

# Autograd keeps about five float32 copies of what it measures, so large logits go in pieces of
# this many elements, each computed again on the way back.
_PIECE: Final = 1 << 21


class _Statistics(NamedTuple):
    """As in the backends' protocol, but gaps are divided by the temperature."""

    max: Tensor
    rest: Tensor
    mass: Tensor
    gap: Tensor
    has_label: Tensor  # 1 if the label is among these classes, else 0
    label_gap: Tensor


def _softcap(x: Tensor, cap: Number) -> Tensor:
    """The value comes from tanh, and the slope from a sigmoid, which is exact in the tails."""
    u = torch.where(x.isinf(), 0, x) / cap
    sign = torch.where(u < 0, -2, 2)
    sloped = -sign * torch.sigmoid(-sign * u)
    return torch.where(x.isinf(), x, cap * (u.detach().tanh() + (sloped - sloped.detach())))


def _product(mass: Tensor, gap: Tensor) -> Tensor:
    """No mass on a masked class costs nothing."""
    return mass * torch.where((mass == 0) & gap.isinf(), 0, gap)


def _one_hot(values: Tensor, index: Tensor) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, index, True)


def _pick(values: Tensor, one_hot: Tensor) -> Tensor:
    """Not `gather`, whose result on a class-sharded DTensor can be used only once."""
    return torch.where(one_hot, values, 0).sum(-1)


def _measure(logits: Tensor, rows: Scan, call: Call) -> _Statistics:
    counted, wide = (rows.row_weight != 0) & (rows.divisor != 0), rows.row_weight.dtype
    # A finite row of weight 0 is kept, for the derivative with respect to that weight.
    kept = counted | logits.detach().amax(-1).isfinite()
    z = torch.where(kept.unsqueeze(-1), logits, 0).to(loss_type(logits))
    if call.uses("softcap"):
        z = _softcap(z, call.number("softcap"))
    count = z.shape[-1]
    first, all_classes = call.shard or Shard(0, count)
    is_top = _one_hot(z, z.argmax(-1, keepdim=True))
    top = _pick(z, is_top).unsqueeze(-1)
    # Where all classes are masked, they are measured from 0 and the top counts for nothing.
    masked = top == -math.inf
    is_top = is_top & ~masked
    gaps = torch.where(is_top, 0, torch.where(masked, 0, top) - z) / call.number("temperature")
    rest = torch.exp(-gaps).masked_fill(is_top, 0).sum(-1).to(wide)

    mass = gap = has_label = label_gap = torch.zeros_like(rest)
    if rows.probabilities is not None or call.uses("label_smoothing"):
        smoothing = call.number("label_smoothing")
        q = (
            torch.zeros_like(z[..., :1])
            if rows.probabilities is None
            else rows.probabilities.to(z.dtype)
        )
        q = q.masked_fill(~counted.unsqueeze(-1) & ~q.isfinite(), 0)
        masses = (1 - smoothing) * q + smoothing / all_classes
        unit: Number = 1
        if rows.weight is not None:
            # Weights relative to the largest one fit the logits' type.
            unit = rows.weight.detach().nan_to_num(0, 0, 0).abs().amax()
            unit = torch.where(unit == 0, 1, unit)
            masses = masses * (rows.weight[first : first + count] / unit).to(z.dtype)
        mass = masses.expand(z.shape).sum(-1).to(wide) * unit
        gap = _product(masses, gaps).sum(-1).to(wide) * unit
    if rows.labels is not None:
        own = (rows.labels >= first) & (rows.labels < first + count)
        index = torch.where(own, rows.labels - first, 0).unsqueeze(-1)
        has_label, label_gap = (
            own.to(wide),
            torch.where(own, _pick(gaps, _one_hot(z, index)), 0).to(wide),
        )
    return _Statistics(top.squeeze(-1).to(wide), rest, mass, gap, has_label, label_gap)


def _measure_in_pieces(logits: Tensor, rows: Scan, call: Call) -> _Statistics:
    shape, classes = logits.shape[:-1], logits.shape[-1]
    step = max(1, _PIECE * (1 if logits.is_cpu else 16) // classes)
    if not _route.is_concrete(logits) or shape.numel() <= step:
        return _measure(logits, rows, call)
    flat, pieces = rows.map_rows(lambda t: t.flatten(0, len(shape) - 1)), []
    for number, piece in enumerate(logits.reshape(-1, classes).split(step)):
        own = flat.map_rows(operator.itemgetter(slice(number * step, (number + 1) * step)))
        pieces.append(
            checkpoint(_measure, piece, own, call, use_reentrant=False, preserve_rng_state=False)
        )
    return _Statistics(*(torch.cat(parts).view(shape) for parts in zip(*pieces, strict=True)))


def _merge(shards: _Statistics, call: Call) -> _Statistics:
    """Turn each shard's statistics, stacked on the last axis, into the whole row's."""
    has_top = _one_hot(shards.max, shards.max.argmax(-1, keepdim=True))
    top, masked = _pick(shards.max, has_top), shards.max == -math.inf
    below_top = top.unsqueeze(-1) - torch.where(masked, 0, shards.max)
    below_top = torch.where(has_top, 0, below_top) / call.number("temperature")
    others = (1 + shards.rest) * torch.exp(-below_top.masked_fill(masked, math.inf))
    return _Statistics(
        max=top,
        rest=torch.where(has_top, shards.rest, others).sum(-1),
        mass=shards.mass.sum(-1),
        gap=(shards.gap + _product(shards.mass, below_top)).sum(-1),
        has_label=shards.has_label.sum(-1),
        label_gap=(shards.label_gap + _product(shards.has_label, below_top)).sum(-1),
    )


def _focal_factor(found: _Statistics, log_total: Tensor, gamma: Number) -> Tensor:
    """(1 - p[label])**gamma, from the exponentials of the other classes."""
    others = found.rest - torch.expm1(-found.label_gap)
    factor = torch.exp(gamma * (others.clamp(min=torch.finfo(others.dtype).tiny).log() - log_total))
    # The infinite loss of a masked label must not reach the factor's derivative.
    return torch.where(found.label_gap.isinf(), 1, factor)


def _finish(found: _Statistics, rows: Scan, call: Call) -> Tensor:
    """Each row's weighted loss."""
    counted = (rows.row_weight != 0) & (rows.divisor != 0)
    # This is NaN for a row without a finite maximum, and so is then every derivative.
    undefined = (found.max - found.max).detach()
    log_total = torch.log1p(found.rest + undefined)
    loss = found.mass * log_total + found.gap + found.max * undefined
    if rows.labels is not None:
        label_mass = (1 - call.number("label_smoothing")) * rows.label_weight
        label_mass = torch.where(counted | label_mass.isfinite(), label_mass, 0)
        if call.uses("focal_gamma"):
            label_mass = label_mass * _focal_factor(found, log_total, call.number("focal_gamma"))
        loss = loss + _product(label_mass, found.label_gap + log_total)
    if call.uses("z_loss"):
        loss = (
            loss + call.number("z_loss") * (found.max / call.number("temperature") + log_total) ** 2
        )
    loss = torch.where(counted | loss.isfinite(), loss, 0)
    return torch.where(rows.divisor == 0, 0, rows.row_weight) * loss


def loss_of_scan(logits: Tensor, rows: Scan, call: Call) -> Tensor:
    """For classes on the last axis."""
    found = _measure_in_pieces(logits, rows, call)
    if call.group is not None:
        shards = Gather.apply(torch.stack(found), call.group)  # type: ignore[no-untyped-call]
        found = _merge(_Statistics(*shards.movedim(0, -1)), call)
    losses, is_empty = _finish(found, rows, call), rows.divisor == 0
    if not call.reduction.per_row:
        losses = losses.sum() / torch.where(is_empty, 1, rows.divisor) + torch.where(
            is_empty, math.nan, 0
        )
    return losses.to(loss_type(logits))


def loss(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    rows = scan(Axes("input", tuple(logits.shape), call.axis), targets, call)
    return loss_of_scan(logits.movedim(call.axis, -1), rows, call)


def entropy(logits: Tensor, call: Call) -> Tensor:
    """Along the last axis, detached."""
    z = logits.detach().to(loss_type(logits))
    top, where_top = z.max(-1, keepdim=True)
    gaps = (top - z) / call.number("temperature")
    others = torch.exp(-gaps).scatter(-1, where_top, gaps.gather(-1, where_top))
    rest = others.sum(-1)
    return (torch.log1p(rest) + _product(others, gaps).sum(-1) / (1 + rest)).detach()
