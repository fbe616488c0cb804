"""The loss in torch operations: for other devices, transforms, higher derivatives and shards.

Autograd derives the gradient, so each step is arranged for its derivative too: the top class stays
out of the sums, and whatever is not counted is replaced before it can turn a 0 into NaN.
"""

import math
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fused_xent._layout import Axes
from fused_xent._problem import MEAN, NONE, Options
from fused_xent._targets import check_sample_weight_shape, check_weight_shape, holds_labels
from fused_xent.torch import _tracing
from fused_xent.torch._shards import Shard

# Autograd keeps about five float32 copies of what it measures, so large logits go in pieces of
# this many elements, each computed again on the way back.
_PIECE: Final = 1 << 21


class Targets(NamedTuple):
    """Per-row tensors have the batch shape; probabilities have their classes last."""

    labels: Tensor | None  # 0 where the row is ignored or the label is bad
    probabilities: Tensor | None
    weight: Tensor | None
    label_weight: Tensor
    row_weight: Tensor  # 0 where the row is ignored
    poison: Tensor  # NaN for a bad label, for which a device cannot raise; else 1

    def rows(self, index: Tensor | slice) -> "Targets":
        return self._map(lambda t: t[index])

    def flatten(self) -> "Targets":
        """With one batch axis."""
        return self._map(
            lambda t: t.reshape(self.row_weight.numel(), *t.shape[self.row_weight.ndim :])
        )

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        labels, probabilities = (
            t if t is None else change(t) for t in (self.labels, self.probabilities)
        )
        return Targets(
            labels,
            probabilities,
            self.weight,
            change(self.label_weight),
            change(self.row_weight),
            change(self.poison),
        )

    def denominator(self, options: Options, normalizer: Tensor | None) -> Tensor:
        if options.reduction != MEAN:
            return self.row_weight.new_ones(())
        if normalizer is not None:
            return normalizer.to(self.row_weight.device, self.row_weight.dtype, copy=True)
        dropped = (self.row_weight == 0) & ~self.label_weight.isfinite()
        return (self.row_weight * self.label_weight.masked_fill(dropped, 0)).sum()


def loss_type(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def check_shapes(
    axes: Axes, target: Tensor, weight: Tensor | None, sample_weight: Tensor | None, classes: int
) -> bool:
    """Return whether the targets are labels. `classes` counts those of all shards."""
    if weight is not None:
        check_weight_shape(tuple(weight.shape), classes)
    if sample_weight is not None:
        check_sample_weight_shape(tuple(sample_weight.shape), axes)
    return holds_labels(tuple(target.shape), not target.is_floating_point(), axes)


def read_targets(
    axes: Axes,
    dtype: torch.dtype,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
    classes: int,
) -> Targets:
    weight = None if weight is None else weight.to(dtype)
    labels = probabilities = None
    if check_shapes(axes, target, weight, sample_weight, classes):
        given = target.reshape(axes.batch_shape)
        labels = given.long()
        whole = labels == given
        ignored = (
            torch.zeros_like(whole)
            if options.ignore_index is None
            else whole & (labels == options.ignore_index)
        )
        valid = whole & (labels >= 0) & (labels < classes)
        labels = torch.where(valid & ~ignored, labels, 0)
        label_weight = (
            torch.ones_like(labels, dtype=dtype)
            if weight is None
            else weight[labels.unsqueeze(0)][0]
        )
        poison = torch.where(valid | ignored, torch.ones_like(label_weight), math.nan)
        if _tracing.on_host(target):
            # Raises IndexError without branching on a value, which vmap would not allow.
            torch.zeros(1).index_select(0, (~(valid | ignored)).long().flatten())
    else:
        probabilities = target.movedim(axes.axis, -1)
        label_weight = poison = torch.ones_like(probabilities[..., 0], dtype=dtype)
        ignored = label_weight == 0
    row_weight = torch.ones_like(label_weight)
    if sample_weight is not None:
        row_weight = sample_weight.reshape(axes.batch_shape).to(dtype)
    return Targets(
        labels, probabilities, weight, label_weight, torch.where(ignored, 0, row_weight), poison
    )


def _softcap(x: Tensor, cap: float) -> Tensor:
    """The value comes from tanh, and the slope from a sigmoid, which is exact in the tails."""
    u = torch.where(x.isinf(), 0, x) / cap
    sign = torch.where(u < 0, -2.0, 2.0)
    sloped = -sign * torch.sigmoid(-sign * u)
    return torch.where(x.isinf(), x, cap * (u.detach().tanh() + (sloped - sloped.detach())))


def _product(mass: Tensor, gap: Tensor) -> Tensor:
    """No mass on a masked class costs nothing."""
    return mass * torch.where((mass == 0) & gap.isinf(), 0, gap)


def _one_hot(like: Tensor, index: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.bool).scatter(-1, index, True)


def _pick(values: Tensor, one_hot: Tensor) -> Tensor:
    """Not `gather`, whose result on a class-sharded DTensor can be used only once."""
    return torch.where(one_hot, values, 0).sum(-1)


def _measure(
    logits: Tensor, counted: Tensor, targets: Targets, options: Options, shard: Shard
) -> list[Tensor]:
    """The maximum, the sum of the other exponentials, the mass, and the sum of mass * -log e."""
    # A sound row of weight 0 is kept, for the derivative with respect to that weight.
    sound = logits.detach().amax(-1).isfinite()
    z = torch.where((counted | sound).unsqueeze(-1), logits, 0).to(loss_type(logits))
    if options.softcap is not None:
        z = _softcap(z, options.softcap)
    first, count = shard.first_class, z.shape[-1]
    is_top = _one_hot(z, z.argmax(-1, keepdim=True))
    top = _pick(z, is_top).unsqueeze(-1)
    # Where all classes are masked, they are measured from 0 and the top counts for nothing.
    masked = top == -math.inf
    is_top = is_top & ~masked
    gaps = torch.where(is_top, 0, torch.where(masked, 0, top) - z) / options.temperature
    rest = torch.exp(-gaps).masked_fill(is_top, 0).sum(-1)

    keep, share = 1 - options.label_smoothing, options.label_smoothing / shard.classes
    mass = gap = torch.zeros_like(rest)
    if targets.probabilities is not None or share:
        if targets.probabilities is None:
            masses = torch.full_like(z[..., :1], share)
        else:
            q = targets.probabilities.to(z.dtype)
            dropped = (targets.row_weight == 0).unsqueeze(-1) & ~q.isfinite()
            masses = keep * q.masked_fill(dropped, 0) + share
        if targets.weight is not None:
            masses = masses * targets.weight[first : first + count]
        mass, gap = masses.expand(z.shape).sum(-1), _product(masses, gaps).sum(-1)
    if targets.labels is not None:
        own = (targets.labels >= first) & (targets.labels < first + count)
        index = torch.where(own, targets.labels - first, 0).unsqueeze(-1)
        weight = targets.label_weight * targets.poison
        on_label = torch.where(own & (counted | weight.isfinite()), keep * weight, 0)
        mass, gap = mass + on_label, gap + _product(on_label, _pick(gaps, _one_hot(z, index)))
    return [top.squeeze(-1), rest, mass, gap]


def _measure_in_pieces(
    logits: Tensor, counted: Tensor, targets: Targets, options: Options, shard: Shard
) -> list[Tensor]:
    if not _tracing.is_plain(logits) or _tracing.is_traced() or _tracing.is_transformed(logits):
        return _measure(logits, counted, targets, options, shard)
    step = max(1, _PIECE * (1 if logits.is_cpu else 16) // logits.shape[-1])
    if counted.numel() <= step:
        return _measure(logits, counted, targets, options, shard)
    flat, pieces = targets.flatten(), []
    for number, piece in enumerate(logits.reshape(-1, logits.shape[-1]).split(step)):
        rows = slice(number * step, (number + 1) * step)
        arguments = piece, counted.flatten()[rows], flat.rows(rows), options, shard
        pieces.append(
            checkpoint(_measure, *arguments, use_reentrant=False, preserve_rng_state=False)
        )
    return [torch.cat(parts).view(counted.shape) for parts in zip(*pieces, strict=True)]


def _merge(parts: Tensor, temperature: float) -> list[Tensor]:
    """Turn each shard's measures, stacked on the last axis, into the whole row's."""
    tops, rests, masses, gaps = parts.unbind()
    wins = _one_hot(tops, tops.argmax(-1, keepdim=True))
    top, masked = _pick(tops, wins).unsqueeze(-1), tops == -math.inf
    lead = torch.where(wins, 0, top - torch.where(masked, 0, tops)) / temperature
    others = (1 + rests) * torch.exp(-lead.masked_fill(masked, math.inf))
    rest = torch.where(wins, rests, others).sum(-1)
    return [top.squeeze(-1), rest, masses.sum(-1), (gaps + _product(masses, lead)).sum(-1)]


def row_losses(
    logits: Tensor, targets: Targets, options: Options, shard: Shard, vanishes: Tensor
) -> Tensor:
    """Each row's weighted loss, for classes on the last axis. If `vanishes`, no row is counted."""
    counted = (targets.row_weight != 0) & ~vanishes
    measures = _measure_in_pieces(logits, counted, targets, options, shard)
    if shard.group is not None:
        measures = _merge(shard.gather(torch.stack(measures)), options.temperature)
    top, rest, mass, gap = measures
    log_total = torch.log1p(rest + (top - top).detach())
    loss = mass * log_total + gap
    if options.z_loss:
        loss = loss + options.z_loss * (top / options.temperature + log_total) ** 2
    return torch.where(vanishes, 0, targets.row_weight) * torch.where(
        counted | loss.isfinite(), loss, 0
    )


def reduce(losses: Tensor, options: Options, divisor: Tensor) -> Tensor:
    if options.reduction == NONE:
        return losses
    return losses.sum() / torch.where(divisor == 0, 1, divisor) + torch.where(
        divisor == 0, math.nan, 0
    )


def loss(
    operands: tuple[Any, ...], axis: int, options: Options, shard: Shard | None = None
) -> Tensor:
    logits, target, weight, sample_weight, normalizer = operands
    axes = Axes("input", tuple(logits.shape), axis)
    shard = shard or Shard(None, 0, axes.classes)
    targets = read_targets(
        axes, loss_type(logits), target, weight, sample_weight, options, shard.classes
    )
    divisor = targets.denominator(options, normalizer)
    losses = row_losses(logits.movedim(axis, -1), targets, options, shard, divisor == 0)
    return reduce(losses, options, divisor)


def entropy(logits: Tensor, temperature: float) -> Tensor:
    """Along the last axis, detached."""
    z = logits.detach().to(loss_type(logits))
    top, where_top = z.max(-1, keepdim=True)
    gaps = (top - z) / temperature
    others = torch.exp(-gaps).scatter(-1, where_top, gaps.gather(-1, where_top))
    rest = others.sum(-1)
    return torch.log1p(rest) + _product(others, gaps).sum(-1) / (1 + rest)
