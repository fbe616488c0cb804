"""First derivatives in a few torch operations, for devices without a kernel.

The gradient is written out by hand, so that the logits' size is passed over as few times as in
torch's own loss. Per-row tensors keep the class axis, with length 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _formulas, _labels
from fused_xent.torch._call import Call, Targets, loss_type


class _Kept(NamedTuple):
    """A row's gradient is scale * (p * factor - a * unit), and scale * pivot at `pivot_at`."""

    p: Tensor
    scale: Tensor
    factor: Tensor
    pivot: Tensor
    pivot_at: Tensor
    a: Tensor | None  # None stands for 1
    unit: Tensor | None


class _Masses(NamedTuple):
    """The target mass from probabilities and smoothing: a * unit on each class, and its sums."""

    a: Tensor
    unit: Tensor
    at_pivot: Tensor
    elsewhere: Tensor


def _masses(z: Tensor, rows: _labels.Scan, pivot_at: Tensor, call: Call) -> _Masses:
    axis, wide = call.axis, rows.row_weight.dtype
    smoothing, classes = call.number("label_smoothing"), z.shape[axis]
    w = z.new_ones(classes, dtype=wide) if rows.weight is None else rows.weight
    unit = _labels.weight_unit(w)
    w = w / unit
    along_classes = [-1 if i == axis % z.ndim else 1 for i in range(z.ndim)]
    shares = w * (smoothing / classes)
    a, at_pivot = shares.to(z.dtype).view(along_classes), shares[pivot_at]
    # The heaviest class could swallow the others in their sum.
    heaviest = shares.abs().argmax(0, keepdim=True)
    elsewhere = shares.index_fill(0, heaviest, 0).sum() + (shares[heaviest] - at_pivot)
    if rows.probabilities is not None:
        q = rows.probabilities.movedim(-1, axis).to(z.dtype)
        if rows.weight is not None or call.uses("label_smoothing"):
            q = q * (w * (1 - smoothing)).to(z.dtype).view(along_classes)
        own = q.gather(axis, pivot_at)
        at_pivot, elsewhere = at_pivot + own, elsewhere + (q.sum(axis, keepdim=True) - own)
        a = q.add_(a) if call.uses("label_smoothing") else q
    return _Masses(a, unit, at_pivot * unit, elsewhere * unit)


def evaluate(
    logits: Tensor, targets: Targets, call: Call
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """Return the loss, and what `write` needs."""
    rows = _labels.scan(Axes("input", tuple(logits.shape), call.axis), targets, call)
    axis, wide, temperature = call.axis, rows.row_weight.dtype, call.number("temperature")
    z = logits.to(loss_type(logits) if call.loss.suits_float32() else wide)
    if call.uses("softcap"):
        cap = call.number("softcap")
        z = torch.where(z.isinf(), z, (z / cap).tanh_().mul_(cap))
    capped, offset = z, None
    if call.uses("temperature"):
        offset = z.amax(axis, keepdim=True)
        z = (z - offset).div_(temperature)
    # A softmax is relatively exact. What is lost beside the top class is summed again without it.
    p = z.softmax(axis)
    p_top, top = p.max(axis, keepdim=True)
    others = p.scatter_(axis, top, 0).sum(axis, keepdim=True).to(wide)
    p.scatter_(axis, top, p_top)
    total, log_total, z_top = others + p_top, (others / p_top).log1p(), z.gather(axis, top)

    # The pivot is the class whose gradient could cancel: the label, or else the top class.
    pivot_at, p_pivot = top, p_top
    if rows.labels is None:
        loss = mass = torch.zeros_like(total)
    else:
        pivot_at = rows.labels.unsqueeze(axis)
        p_pivot = p.gather(axis, pivot_at)
        others = torch.where(pivot_at == top, others, total - p_pivot)
        loss, mass = z_top - z.gather(axis, pivot_at) + log_total, rows.label_weight.unsqueeze(axis)
        if call.uses("label_smoothing"):
            mass = mass * (1 - call.number("label_smoothing"))
        gain = None
        if call.uses("focal_gamma"):
            gamma, odds = call.number("focal_gamma"), p_pivot / others.clamp(torch.finfo(wide).tiny)
            mass, gain = mass * (1 + odds) ** -gamma, gamma * _formulas.product(odds, loss)
        may_lack_mass = rows.weight is not None or call.uses("label_smoothing")
        loss = _formulas.product(mass, loss) if may_lack_mass else mass * loss
        mass = mass if gain is None else mass + mass * gain
    a = unit = other_mass = None
    # These gaps are weighted before the temperature divides them, which could overflow.
    z, capped_top = capped, z_top if offset is None else offset
    if rows.labels is not None and rows.weight is None and call.uses("label_smoothing"):
        classes, smoothing = z.shape[axis], call.number("label_smoothing")
        unit = torch.full_like(total, 1 / classes) * smoothing
        # A power of two keeps the sum finite, and rounds nothing.
        shrink = 0.5 ** classes.bit_length()
        gaps = torch.add(capped_top * shrink, z, alpha=-shrink).sum(axis, keepdim=True).to(wide)
        loss = loss + _formulas.product(unit / (shrink * temperature), gaps) + smoothing * log_total
        mass, other_mass = mass + unit, unit * (classes - 1)
    elif rows.labels is None or call.uses("label_smoothing"):
        a, unit, at_pivot, other_mass = _masses(z, rows, pivot_at, call)
        # No mass on a masked class gives NaN here. Any other NaN shows in the remaining terms.
        gap = (capped_top - z).mul_(a).nansum(axis, keepdim=True).to(wide) * (unit / temperature)
        loss, mass = loss + gap + (at_pivot + other_mass) * log_total, mass + at_pivot
    if call.uses("z_loss"):
        lse = capped_top.to(wide) / temperature + log_total
        half_mass = call.number("z_loss") * lse
        loss = loss + half_mass * lse
        other_mass = 2 * half_mass if other_mass is None else other_mass + 2 * half_mass
    pivot = -mass * others
    if other_mass is not None:
        pivot, mass = pivot + other_mass * p_pivot, mass + other_mass

    weights = rows.row_weight.unsqueeze(axis)
    loss, dropped = weights * loss, weights == 0
    loss = loss.masked_fill_(dropped, 0).squeeze(axis)
    if not call.reduction.per_row:
        is_empty = rows.divisor == 0
        loss = (loss.sum() / rows.divisor).masked_fill_(is_empty, math.nan)
        weights = (weights / _labels.nan_if_infinite(rows.divisor)).masked_fill_(
            dropped | is_empty, 0
        )
    kept = _Kept(p, weights, mass / total, pivot / total, pivot_at, a, unit)
    return loss.to(loss_type(logits), memory_format=torch.contiguous_format, copy=True), kept


def write(
    logits: Tensor,
    call: Call,
    saved: Sequence[Tensor | None],
    grad: Tensor,
    upstream: Tensor | float,
) -> None:
    """Fill `grad`, which may be the logits."""
    kept, axis = _Kept(*saved), call.axis  # type: ignore[arg-type]
    dropped, dtype = kept.scale == 0, kept.p.dtype
    if isinstance(upstream, Tensor) and upstream.ndim:
        upstream = upstream.unsqueeze(axis)
        dropped = dropped | (upstream == 0)
    scale = kept.scale * upstream
    if call.uses("temperature"):
        scale = scale / call.number("temperature")
    slope = None
    if call.uses("softcap"):
        slope = (logits.to(dtype) / call.number("softcap")).cosh_().pow_(-2)
        slope.masked_fill_(logits.isinf(), 1)
    # A half type is rounded once, by the last operation.
    is_direct = grad.dtype == dtype or (kept.a is None and slope is None)
    values = grad if is_direct else torch.empty_like(kept.p)
    factor = (scale * kept.factor).to(dtype)
    unit = None if kept.unit is None else (scale * -kept.unit).to(dtype)
    if unit is not None and kept.a is None:
        torch.addcmul(unit, kept.p, factor, out=values)
    else:
        torch.mul(kept.p, factor, out=values)
    if unit is not None and kept.a is not None:
        values.addcmul_(kept.a, unit)
    values.scatter_(axis, kept.pivot_at, (scale * kept.pivot).to(dtype).to(values.dtype))
    if slope is not None:
        torch.mul(values, slope, out=grad)
    elif not is_direct:
        grad.copy_(values)
    grad.masked_fill_(dropped, 0)
