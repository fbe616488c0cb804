"""The label scan in torch operations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import as_int64_label
from fused_xent.torch import _host, _private, _route
from fused_xent.torch._call import Call, Targets, widest_type
from fused_xent.torch._operators import PACKED_CALL, library


class Scan(NamedTuple):
    """Per-row tensors have the batch shape; probabilities have their classes last."""

    labels: Tensor | None  # some class where the row is ignored or the label is bad
    probabilities: Tensor | None
    weight: Tensor | None
    label_weight: Tensor  # NaN for a bad label, for which a device cannot raise
    row_weight: Tensor  # 0 where the row is ignored
    divisor: Tensor
    # The dropped rows, but for those whose weight of 0 may have a derivative.
    left_out: Tensor

    def select(self, losses: Tensor) -> Tensor:
        """A product with 0 would turn an infinite upstream gradient into NaN, and this does not."""
        return losses.masked_fill(self.left_out, 0)

    def dropped(self) -> Tensor:
        return (self.row_weight == 0) | (self.divisor == 0)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Scan":
        per_row = ("labels", "probabilities", "label_weight", "row_weight")
        return self._replace(
            **{k: change(t) for k in per_row if (t := getattr(self, k)) is not None}
        )


def scan(axes: Axes, targets: Targets, call: Call) -> Scan:
    target, classes = targets.target, axes.classes if call.shard is None else call.shard.all_classes
    # Weights may be far outside the range of float32, and still have a mean within it.
    wide = widest_type(target)
    weight = None if targets.weight is None else targets.weight.to(wide)
    labels = probabilities = given = ignored = valid = None
    if targets.check_shapes(axes, classes):
        given = target.reshape(axes.batch_shape)
        whole = given.long()
        labels = whole.clamp(0, classes - 1)
        valid = labels == whole
        index = as_int64_label(call.loss.ignore_index, not given.dtype.is_signed)
        if index is not None:
            ignored = whole == index
            valid = valid | ignored
        if given.is_floating_point():
            valid = valid & (whole == given)
            ignored = None if ignored is None else ignored & valid
        row_weight = torch.ones_like(labels, dtype=wide)
        label_weight = row_weight if weight is None else weight[labels[None]][0]
        if target.is_cpu and torch.compiler.is_exporting() and not _private.is_transformed():
            _private.assert_async(valid.all(), "targets holds a label that is no class")
    else:
        call.loss.check_probability_targets()
        probabilities = target.movedim(axes.axis, -1)
        label_weight = row_weight = torch.ones_like(probabilities[..., 0], dtype=wide)
    if not all(t.is_cpu for t in call.unread.values()) and call.uses("focal_gamma"):
        _check_focal_unread(call, labels is not None)
    if targets.sample_weight is not None:
        row_weight = targets.sample_weight.reshape(axes.batch_shape).to(wide)
    if ignored is not None:
        row_weight = row_weight.masked_fill(ignored, 0)
    if _route.on_host(target) and all(map(_route.on_host, call.unread.values())):
        # A compiler would drop the check if nothing used its result, which is 0.
        row_weight = row_weight + torch.ops.fused_xent.check(
            given if given is None else given.detach(), classes, *call.pack()
        )

    if "normalizer" in call.unread:
        divisor = call.unread["normalizer"].to(target.device, wide)
    elif call.reduction.divisor is not None:
        divisor = torch.ones((), dtype=wide, device=target.device) * call.reduction.divisor
    elif weight is None or labels is None:
        divisor = row_weight.sum()
    else:
        dropped = (row_weight == 0) & ~label_weight.isfinite()
        divisor = (row_weight * label_weight.masked_fill(dropped, 0)).sum()
    if valid is not None and weight is None:
        label_weight = label_weight.masked_fill(~valid, math.nan)
    elif valid is not None:  # A product lets the NaN into the weight's gradient too.
        label_weight = label_weight * torch.ones_like(label_weight).masked_fill(~valid, math.nan)
    left_out = divisor == 0
    if targets.sample_weight is None or not _private.may_have_derivative(targets.sample_weight):
        left_out = left_out | (row_weight == 0)
    elif ignored is not None:
        left_out = left_out | ignored
    return Scan(labels, probabilities, weight, label_weight, row_weight, divisor, left_out)


def _check_focal_unread(call: Call, has_labels: bool) -> None:
    """An option on a device is not read, so it counts as not 0."""
    is_on = {
        name: not call.unread[name].is_cpu if name in call.unread else getattr(call.loss, name) != 0
        for name in ("focal_gamma", "label_smoothing")
    }
    if is_on["focal_gamma"] and (is_on["label_smoothing"] or not has_labels):
        raise ValueError("focal_gamma needs targets that are labels, and no label_smoothing")


def rearrange(targets: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """Torch cannot index or gather the wider unsigned types, but can select from their bits."""
    if targets.dtype.is_signed or targets.itemsize == 1:
        return select(targets)
    signed = {2: torch.int16, 4: torch.int32, 8: torch.int64}[targets.itemsize]
    return select(targets.view(signed)).view(targets.dtype)


def weight_unit(weight: Tensor) -> Tensor:
    """Relative to this, the class weights fit the logits' type."""
    largest = weight.detach().nan_to_num(0, 0, 0).abs().amax()
    return largest.masked_fill(largest == 0, 1)


def nan_if_infinite(divisor: Tensor) -> Tensor:
    """An infinite divisor would turn the rows' scales to 0, and so hide itself."""
    return divisor + 0 * divisor


def _check(labels: Tensor | None, classes: int, *packed: Any) -> Tensor:
    """Raise for a bad label or option. Under vmap an option has many values."""
    for extreme in torch.amin, torch.amax:
        call = Call.unpack(*packed).read(pick=extreme)
    if labels is None:
        call.loss.check_probability_targets()
    else:
        _host.scan((*labels.shape, classes), Targets(labels), call._replace(axis=-1))
    return _fake_check()


def _fake_check(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.float64, device="cpu")


library.define(f"check(Tensor? labels, SymInt classes, {PACKED_CALL}) -> Tensor")
library.impl("check", _check, "CompositeExplicitAutograd")
torch.library.register_fake("fused_xent::check", _fake_check, lib=library)
torch.library.register_vmap(
    "fused_xent::check",
    lambda _, __, *given: (torch.ops.fused_xent.check(*given), None),
    lib=library,
)
