"""First derivatives in a few torch operations, for devices without a kernel.

The cross-entropy is measured and written by hand, so that the logits' size is passed over as few
times as in torch's own loss. Per-row tensors keep the class axis, with length 1.
"""

from typing import Final, NamedTuple

import torch
from torch import Tensor

from fused_xent._formulas.cross_entropy import Options, Statistics, finish, product
from fused_xent._formulas.divergence import divergence_rows
from fused_xent._spec.divergence import Divergence
from fused_xent.torch import _formulas, _labels, _private
from fused_xent.torch._call import Call, Kept, Number, Outputs, Targets
from fused_xent.torch._labels import Scan
from fused_xent.torch._reduction import RowScales, reduce_rows, times_upstream
from fused_xent.torch._tensors import PLAIN, loss_type, row_blocks, widest_type

# A divergence holds some twenty copies of what it is given, so it gets this many logits at a time.
_BLOCK: Final = 1 << 22


class _Coefficients(NamedTuple):
    """A row's gradient is scale * (p * factor - a * unit), and scale * at_pivot at `pivot`."""

    p: Tensor
    scale: Tensor
    factor: Tensor
    at_pivot: Tensor
    pivot: Tensor
    a: Tensor | None  # None stands for 1
    unit: Tensor | None


class _Masses(NamedTuple):
    """The target mass from probabilities and smoothing: a * unit on each class, and its sums."""

    a: Tensor | None
    unit: Tensor | None
    at_pivot: Number
    elsewhere: Number
    gap: Number  # not yet divided by the temperature, which could overflow before the weighting


def _masses(
    z: Tensor, top: Tensor, pivot: Tensor, rows: Scan, axis: int, options: Options
) -> _Masses:
    smoothing, classes, wide = options.get("label_smoothing"), z.shape[axis], rows.row_weight.dtype
    if rows.labels is not None and smoothing is None:
        return _Masses(None, None, 0, 0, 0)
    if rows.labels is not None and rows.weight is None:
        unit = torch.full_like(top, 1 / classes, dtype=wide) * options["label_smoothing"]
        # A power of two keeps the sum finite, and rounds nothing.
        shrink = 0.5 ** classes.bit_length()
        gaps = torch.add(top * shrink, z, alpha=-shrink).sum(axis, keepdim=True).to(wide)
        return _Masses(None, unit, unit, unit * (classes - 1), product(torch, unit / shrink, gaps))
    weight = z.new_ones(classes, dtype=wide) if rows.weight is None else rows.weight
    unit, share = _formulas.weight_unit(weight), 0 if smoothing is None else smoothing
    along_classes = [-1 if i == axis % z.ndim else 1 for i in range(z.ndim)]
    shares = weight / unit * (share / classes)
    a, at_pivot = shares.to(z.dtype).view(along_classes), shares[pivot]
    # The heaviest class could swallow the others in their sum.
    heaviest = shares.abs().argmax(0, keepdim=True)
    elsewhere = shares.index_fill(0, heaviest, 0).sum() + (shares[heaviest] - at_pivot)
    if rows.probabilities is not None:
        q = rows.probabilities.movedim(-1, axis).to(z.dtype)
        if rows.weight is not None or smoothing is not None:
            q = q * (weight / unit * (1 - share)).to(z.dtype).view(along_classes)
        picked = q.gather(axis, pivot)
        at_pivot, elsewhere = at_pivot + picked, elsewhere + (q.sum(axis, keepdim=True) - picked)
        a = q if smoothing is None else q.add_(a)
    # No mass on a masked class gives NaN here. Any other NaN shows in the remaining terms.
    gap = (top - z).mul_(a).nansum(axis, keepdim=True).to(wide)
    return _Masses(a, unit, at_pivot * unit, elsewhere * unit, gap * unit)


def _cross_entropy(logits: Tensor, rows: Scan, call: Call) -> tuple[Tensor, _Coefficients]:
    """Return the rows' losses before their weights."""
    axis, wide, options = call.axis, rows.row_weight.dtype, call.options()
    z = logits.to(loss_type(logits) if call.loss.suits_float32() else wide)
    if (cap := options.get("softcap")) is not None:
        z = torch.where(z.isinf(), z, (z / cap).tanh_().mul_(cap))
    scaled, temperature = z, options.get("temperature", 1)
    if "temperature" in options:
        scaled = (z - z.amax(axis, keepdim=True)).div_(temperature)
    # A softmax is relatively exact. What is lost beside the top class is summed again without it.
    p = scaled.softmax(axis)
    del scaled
    p_top, top_class = p.max(axis, keepdim=True)
    rest = p.scatter_(axis, top_class, 0).sum(axis, keepdim=True).to(wide) / p_top
    p.scatter_(axis, top_class, p_top)

    top, pivot, label_weight = z.gather(axis, top_class), top_class, None
    if rows.labels is not None:
        pivot, label_weight = rows.labels.unsqueeze(axis), rows.label_weight.unsqueeze(axis)
    masses, wide_top = _masses(z, top, pivot, rows, axis, options), top.to(wide)
    pivot_gap = (wide_top - z.gather(axis, pivot)) / temperature
    other_exps = rest - torch.expm1(-pivot_gap)
    sums = masses.at_pivot, masses.elsewhere, masses.gap / temperature
    measured = Statistics(wide_top, rest, pivot_gap, other_exps, *sums)
    losses, mass, at_pivot = finish(torch, measured, label_weight, options)
    scale = RowScales.of(rows.row_weight, rows.divisor).scales.unsqueeze(axis)
    factor = mass / (p_top * (1 + rest))
    return losses.squeeze(axis), _Coefficients(p, scale, factor, at_pivot, pivot, *masses[:2])


def _write_cross_entropy(
    logits: Tensor, call: Call, kept: _Coefficients, grad: Tensor, upstream: Number
) -> None:
    axis, options, is_dropped, dtype = call.axis, call.options(), kept.scale == 0, kept.p.dtype
    if isinstance(upstream, Tensor) and upstream.ndim:
        upstream = upstream.unsqueeze(axis)
        is_dropped = is_dropped | (upstream == 0)
    scale, slope = kept.scale * upstream / options.get("temperature", 1), None
    if "softcap" in options:
        slope = (logits.to(dtype) / options["softcap"]).cosh_().pow_(-2)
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
    values.scatter_(axis, kept.pivot, (scale * kept.at_pivot).to(dtype).to(values.dtype))
    if slope is not None:
        torch.mul(values, slope, out=grad)
    elif not is_direct:
        grad.copy_(values)
    grad.masked_fill_(is_dropped, 0)


def _divergence(
    logits: Tensor, rows: Scan, loss: Divergence, axis: int, grad: Tensor | None, upstream: Number
) -> Tensor:
    """Return the rows' losses before their weights."""
    x, teacher, losses = logits.movedim(axis, -1), rows.probabilities, []
    assert teacher is not None
    is_narrow = loss.suits_float32() and torch.float64 not in (x.dtype, teacher.dtype)
    dtype = torch.float32 if is_narrow else widest_type(x)
    scales = times_upstream(RowScales.of(rows.row_weight, rows.divisor).scales, upstream)
    for block in row_blocks(x.shape, _BLOCK if type(x) in PLAIN else x.numel()):
        sides = x[block].to(dtype), teacher[block].to(dtype)
        values, unit_grad = divergence_rows(torch, *sides, loss, grad is not None)
        losses.append(values.squeeze(-1))
        if grad is not None:
            scale = scales[block].unsqueeze(-1)
            unit_grad.mul_(scale.to(dtype)).masked_fill_(scale == 0, 0)
            grad.movedim(axis, -1)[block].copy_(unit_grad)
    return torch.cat([t.flatten() for t in losses]).view(scales.shape) if losses[1:] else losses[0]


def _of_shards(
    logits: Tensor, targets: Targets, call: Call, grad: Tensor | None, upstream: Number
) -> Tensor:
    """Only the differentiable formulas have their stages apart."""
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_(grad is not None)
        (loss,) = _formulas.cross_entropy(leaf, targets, call)
        if grad is not None:
            grad.copy_(torch.autograd.grad((loss * upstream).sum(), leaf)[0])
    return loss.detach()


def evaluate(
    logits: Tensor, targets: Targets, call: Call, grad: Tensor | None, scale: Number, keeps: bool
) -> tuple[Outputs, Kept]:
    with torch.no_grad(), _private.without_autocast():
        if call.group is not None:
            return (_of_shards(logits, targets, call, grad, scale),), ()
        rows = _labels.scan(call.axes(logits), targets, call)
        extras, kept = _formulas.extras(logits, rows, call), list[Tensor | None]()
        if isinstance(call.loss, Divergence):
            losses = _divergence(logits, rows, call.loss, call.axis, grad, scale)
        else:
            losses, coefficients = _cross_entropy(logits, rows, call)
            kept += coefficients if keeps else ()
            if grad is not None:
                _write_cross_entropy(logits, call, coefficients, grad, scale)
        loss = reduce_rows(losses, rows, targets, call).to(loss_type(logits)).contiguous()
    return (loss, *extras), kept


def write(
    logits: Tensor, targets: Targets, call: Call, kept: Kept, grad: Tensor, upstream: Number
) -> None:
    if not kept:
        evaluate(logits, targets, call, grad, upstream, False)
        return
    with torch.no_grad(), _private.without_autocast():
        _write_cross_entropy(logits, call, _Coefficients(*kept), grad, upstream)  # type: ignore[arg-type]
