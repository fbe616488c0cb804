"""The label scan: in torch operations, and on the host, where a bad label raises."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_xent._backends.protocol import Array
from fused_xent._host.batch import Batch, without_logits
from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import as_int64_label
from fused_xent._inputs.tensors import view_of_torch
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent.torch import _operators, _private
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._tensors import is_concrete, on_host, widest_type


class Scan(NamedTuple):
    """Per-row tensors have the batch shape; probabilities have their classes last."""

    labels: Tensor | None  # some class where the row is ignored or the label is bad
    probabilities: Tensor | None
    weight: Tensor | None
    label_weight: Tensor  # NaN for a bad label, for which a device cannot raise
    row_weight: Tensor  # 0 where the row is ignored
    is_ignored: Tensor | None
    divisor: Tensor

    def counted(self) -> Tensor:
        return (self.row_weight != 0) & (self.divisor != 0)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Scan":
        per_row = ("labels", "probabilities", "label_weight", "row_weight")
        return self._replace(
            **{k: change(t) for k in per_row if (t := getattr(self, k)) is not None}
        )


def _equals(given: Tensor, whole: Tensor | int) -> Tensor:
    """By value, whatever the labels' type."""
    is_equal = given.long() == whole
    return is_equal & (given == given.trunc()) if given.is_floating_point() else is_equal


def _weigh_rows(
    axes: Axes, targets: Targets, call: Call
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Return the labels as they were given, which of them are ignored, and the rows' weights."""
    target, given, is_ignored = targets.target, None, None
    if targets.check_shapes(axes, call.all_classes(axes)):
        given = target.reshape(axes.batch_shape)
        index = as_int64_label(call.loss.ignore_index, not given.dtype.is_signed)
        is_ignored = None if index is None else _equals(given, index)
    else:
        call.loss.check_probability_targets()
    # Weights may be far outside the range of float32, and still have a mean within it.
    wide = widest_type(target)
    if targets.sample_weight is not None:
        row_weight = targets.sample_weight.reshape(axes.batch_shape).to(wide)
        row_weight = row_weight if is_ignored is None else row_weight.masked_fill(is_ignored, 0)
    elif is_ignored is not None:
        row_weight = (~is_ignored).to(wide)
    else:
        column = target.movedim(axes.axis, -1)[..., 0] if given is None else given
        row_weight = torch.ones_like(column, dtype=wide)
    return given, is_ignored, row_weight


def _divisor(
    row_weight: Tensor, label_weight: Tensor | None, call: Call, is_mapped: bool
) -> Tensor:
    if "normalizer" in call.tensor_options:
        return call.tensor_options["normalizer"].to(row_weight.device, row_weight.dtype)
    if call.reduction.divisor is not None:
        return (
            torch.ones((), dtype=row_weight.dtype, device=row_weight.device)
            * call.reduction.divisor
        )
    shares = row_weight
    if label_weight is not None:
        shares = shares * label_weight.masked_fill((row_weight == 0) & ~label_weight.isfinite(), 0)
    return sum_mapped(shares, keepdim=True) if is_mapped else shares.sum()


def scan(axes: Axes, targets: Targets, call: Call) -> Scan:
    given, is_ignored, row_weight = _weigh_rows(axes, targets, call)
    if not all(t.is_cpu for t in call.tensor_options.values()):
        _check_focal_on_device(call, given is not None)
    weight = None if targets.weight is None else targets.weight.to(row_weight.dtype)
    ones = torch.ones_like(row_weight)
    if given is None:
        probabilities = targets.target.movedim(axes.axis, -1)
        divisor = _divisor(row_weight, None, call, False)
        return Scan(None, probabilities, weight, ones, row_weight, None, divisor)
    labels = given.long().clamp(0, call.all_classes(axes) - 1)
    is_valid = _equals(given, labels)
    nan_if_bad = ones.where(is_valid if is_ignored is None else is_valid | is_ignored, math.nan)
    picked = None if weight is None else weight[labels[None]][0]
    # A product lets the NaN into the weight's gradient too.
    label_weight = nan_if_bad if picked is None else picked * nan_if_bad
    divisor = _divisor(row_weight, picked, call, False)
    return Scan(labels, None, weight, label_weight, row_weight, is_ignored, divisor)


def count_mapped(axes: Axes, targets: Targets, call: Call) -> tuple[Tensor, Tensor]:
    """The rows' weights, and a divisor for each index of the first axis, which is that of vmap."""
    given, _, row_weight = _weigh_rows(axes, targets, call)
    picked = None
    if given is not None and targets.weight is not None:
        picked = targets.weight.to(row_weight.dtype)[given.long().clamp(0, axes.classes - 1)]
    return row_weight, _divisor(row_weight, picked, call, True)


def sum_mapped(rows: Tensor, keepdim: bool = False) -> Tensor:
    """A sum for each index of the first axis."""
    return rows.sum(tuple(range(1, rows.ndim)), keepdim) if rows.ndim > 1 else rows


def checked_scan(axes: Axes, targets: Targets, call: Call) -> Scan:
    """The scan where no kernel follows that would raise for a bad label or option."""
    rows, target = scan(axes, targets, call), targets.target
    labels = None if rows.labels is None else target.detach().reshape(axes.batch_shape)
    is_exporting = torch.compiler.is_exporting() and not _private.is_transformed()
    if labels is not None and rows.labels is not None and target.is_cpu and is_exporting:
        is_valid = torch.eq(labels.long(), rows.labels)
        is_valid = is_valid if rows.is_ignored is None else is_valid | rows.is_ignored
        _private.assert_async(is_valid.all(), "targets holds a label that is no class")
    if not all(map(on_host, (target, *call.tensor_options.values()))):
        return rows
    classes = call.all_classes(axes)
    if is_concrete(target):
        _check(call, labels, classes)
        return rows
    # A compiler would drop the check if nothing used its result, which is 0.
    (zero,) = _operators.run(torch.ops.fused_xent.check, call, labels, classes)
    return rows._replace(row_weight=rows.row_weight + zero)


def _check_focal_on_device(call: Call, has_labels: bool) -> None:
    """An option on a device is not read, so it counts as not 0."""
    tensors = call.tensor_options
    is_on = {
        name: not tensors[name].is_cpu if name in tensors else name in call.options()
        for name in ("focal_gamma", "label_smoothing")
    }
    if is_on["focal_gamma"] and (is_on["label_smoothing"] or not has_labels):
        raise ValueError("focal_gamma needs targets that are labels, and no label_smoothing")


def view_on_host(name: str, tensor: Tensor | None) -> Array | None:
    if tensor is not None and not tensor.is_cpu:
        raise TypeError(
            f"{name} must be on the CPU, as the logits are, got a tensor on {tensor.device}"
        )
    return None if tensor is None else view_of_torch(tensor)


def make_batch(logits: Array, targets: Targets, call: Call) -> Batch:
    """For a divergence it can only be scanned."""
    loss = call.loss if isinstance(call.loss, CrossEntropy) else CrossEntropy()
    target, weight, sample_weight = map(view_on_host, Targets._fields, targets)
    batch = Batch(logits, target, weight, sample_weight, loss, call.axis, shard=call.shard)
    batch.threads = min(batch.threads, torch.get_num_threads())
    if call.form == "log_probs":
        batch.targets_name = "index"
    return batch


def scan_on_host(shape: tuple[int, ...], targets: Targets, call: Call) -> tuple[Tensor, float]:
    """Check the labels. Return the flat row weights, 0 if ignored, and the mean's denominator."""
    row_weights, denominator = make_batch(without_logits(shape), targets, call).scan()
    return torch.from_numpy(row_weights), denominator


def _check(call: Call, labels: Tensor | None, classes: int) -> list[Tensor]:
    for extreme in torch.amin, torch.amax:  # Under vmap an option has many values.
        numbers = call.read(pick=extreme)
    if labels is None:
        numbers.loss.check_probability_targets()
    else:
        scan_on_host((*labels.shape, classes), Targets(labels), numbers._replace(axis=-1))
    return _fake_check()


def _fake_check(*_: Any) -> list[Tensor]:
    return [torch.zeros((), dtype=torch.float64, device="cpu")]


_operators.define("check", "Tensor? labels, SymInt classes", _check, _fake_check)
for _overload in torch.ops.fused_xent.check.default, torch.ops.fused_xent.check.with_numbers:
    torch.library.register_vmap(
        _overload,
        lambda _, __, *given, check=_overload: (check(*given), [None]),
        lib=_operators.library,
    )
