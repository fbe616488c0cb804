"""The four stages in torch operations: for higher derivatives, forward mode and subclasses.

Autograd derives the write stage, so each step is arranged for its derivative too: the top class
stays out of the sums, and whatever is not counted is replaced before it can turn a 0 into NaN.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fused_xent._backends.protocol import Shard
from fused_xent._inputs.axes import Axes
from fused_xent.torch import _route
from fused_xent.torch._call import Call, Number, Targets, loss_type
from fused_xent.torch._collectives import Gather
from fused_xent.torch._labels import Scan, scan, weight_unit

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


def softcap(x: Tensor, cap: Number) -> Tensor:
    """The value comes from tanh, and the slope from a sigmoid, which is exact in the tails."""
    u = torch.where(x.isinf(), 0, x) / cap
    sign = torch.where(u < 0, -2, 2)
    sloped = -sign * torch.sigmoid(-sign * u)
    return torch.where(x.isinf(), x, cap * (u.detach().tanh() + (sloped - sloped.detach())))


def product(mass: Tensor, gap: Tensor) -> Tensor:
    """No mass on a masked class costs nothing."""
    return mass * torch.where((mass == 0) & gap.isinf(), 0, gap)


def _one_hot(values: Tensor, index: Tensor) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, index, True)


def _mark_top(z: Tensor) -> Tensor:
    """Not `argmax`, which a DTensor of torch 2.9 lacks."""
    return _one_hot(z, z.detach().max(-1, keepdim=True).indices)


def _pick(values: Tensor, one_hot: Tensor) -> Tensor:
    """Not `gather`, whose result on a class-sharded DTensor can be used only once."""
    return torch.where(one_hot, values, 0).sum(-1)


def _measure(logits: Tensor, rows: Scan, call: Call) -> _Statistics:
    counted, wide = (rows.row_weight != 0) & (rows.divisor != 0), rows.row_weight.dtype
    # A finite row of weight 0 is kept, for the derivative with respect to that weight.
    kept = counted | logits.detach().amax(-1).isfinite()
    z = torch.where(kept.unsqueeze(-1), logits, 0).to(loss_type(logits))
    if call.uses("softcap"):
        z = softcap(z, call.number("softcap"))
    count = z.shape[-1]
    first, all_classes = call.shard or Shard(0, count)
    is_top = _mark_top(z)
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
            unit = weight_unit(rows.weight)
            masses = masses * (rows.weight[first : first + count] / unit).to(z.dtype)
        mass = masses.expand(z.shape).sum(-1).to(wide) * unit
        gap = product(masses, gaps).sum(-1).to(wide) * unit
    if rows.labels is not None:
        own = (rows.labels >= first) & (rows.labels < first + count)
        index = torch.where(own, rows.labels - first, 0).unsqueeze(-1)
        has_label = own.to(wide)
        label_gap = torch.where(own, _pick(gaps, _one_hot(z, index)), 0).to(wide)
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
        gap=(shards.gap + product(shards.mass, below_top)).sum(-1),
        has_label=shards.has_label.sum(-1),
        label_gap=(shards.label_gap + product(shards.has_label, below_top)).sum(-1),
    )


def _focal_factor(found: _Statistics, log_total: Tensor, gamma: Number) -> Tensor:
    """(1 - p[label])**gamma, from the exponentials of the other classes."""
    # Where p is small, the derivative of a difference of logarithms would cancel.
    is_low, p = found.label_gap > 0.1, torch.exp(-found.label_gap - log_total)
    others = found.rest - torch.expm1(-found.label_gap)
    log_others = others.clamp(min=torch.finfo(others.dtype).tiny).log() - log_total
    factor = torch.exp(gamma * torch.where(is_low, torch.log1p(-p.where(is_low, 0)), log_others))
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
        loss = loss + product(label_mass, found.label_gap + log_total)
    if call.uses("z_loss"):
        loss = (
            loss + call.number("z_loss") * (found.max / call.number("temperature") + log_total) ** 2
        )
    loss = torch.where(counted | loss.isfinite(), loss, 0)
    return rows.select(torch.where(rows.divisor == 0, 0, rows.row_weight) * loss)


def loss(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    rows = scan(Axes("input", tuple(logits.shape), call.axis), targets, call)
    found = _measure_in_pieces(logits.movedim(call.axis, -1), rows, call)
    if call.group is not None:
        shards = Gather.apply(torch.stack(found), call.group)  # type: ignore[no-untyped-call]
        found = _merge(_Statistics(*shards.movedim(0, -1)), call)
    losses, is_empty = _finish(found, rows, call), rows.divisor == 0
    if not call.reduction.per_row:
        losses = losses.sum() / torch.where(is_empty, 1, rows.divisor) + torch.where(
            is_empty, math.nan, 0
        )
    return losses.to(loss_type(logits))


def gradients_of(
    function: Callable[..., Tensor],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    upstream: Tensor,
) -> list[Tensor | None]:
    """A backward pass that autograd derives, and can differentiate in turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the hooks on the inputs from firing twice.
        aliases = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
        value = function(*aliases)
    sources = [t for t, want in zip(aliases, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(value, sources, upstream, create_graph=create_graph))
    return [next(found) if want else None for want in wanted]


def gradient(upstream: Tensor, logits: Tensor, targets: Targets, call: Call) -> Tensor | None:
    function = functools.partial(loss, targets=targets, call=call)
    return gradients_of(function, [logits], [True], upstream)[0]


def probabilities_gradient(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    """Of the rows' sum, for classes on the last axis."""
    q, weight, row_weight = targets
    assert row_weight is not None
    z = logits.to(loss_type(logits))
    if call.uses("softcap"):
        z = softcap(z, call.number("softcap"))
    if call.uses("temperature"):
        z = (z - z.detach().amax(-1, keepdim=True)) / call.number("temperature")
    scale = row_weight.unsqueeze(-1) * (call.number("label_smoothing") - 1)
    unused = (scale == 0) & ~z.detach().amax(-1, keepdim=True).isfinite()
    if torch.is_grad_enabled():  # This keeps NaN out of the next derivative.
        z = z.masked_fill(unused, 0)
    log_p = z.log_softmax(-1)
    log_p = log_p.masked_fill(unused | (log_p.isneginf() & ((q == 0) | (scale == 0))), 0)
    if weight is not None:
        unit = weight_unit(weight)
        log_p, scale = log_p * (weight / unit).to(z.dtype), scale * unit
    return torch.mul(log_p, scale.to(z.dtype)).to(q.dtype)


def entropy(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    """Along the last axis, and 0 for a row that is not counted."""
    counted = ~scan(Axes("input", tuple(logits.shape), -1), targets, call).dropped()
    z = logits.masked_fill(~counted.unsqueeze(-1), 0).to(loss_type(logits))
    if call.uses("softcap"):
        z = softcap(z, call.number("softcap"))
    is_top = _mark_top(z)
    top = _pick(z, is_top)
    gaps = torch.where(is_top, 0, top.unsqueeze(-1) - z) / call.number("temperature")
    others = torch.exp(-gaps).masked_fill(is_top, 0)
    rest = others.sum(-1) + (top - top).detach()
    return (torch.log1p(rest) + product(others, gaps).sum(-1) / (1 + rest)).masked_fill(~counted, 0)
