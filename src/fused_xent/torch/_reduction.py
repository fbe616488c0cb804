"""From each row's loss to the result, and what that means for the rows that do not count.

Those get their 0 by selection. A product with 0 would turn a NaN or an infinity into NaN, whether
it is in their logits or in an upstream gradient.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _labels, _private
from fused_xent.torch._call import Call, Number, Targets
from fused_xent.torch._labels import Scan
from fused_xent.torch._tensors import is_readable


class RowScales(NamedTuple):
    """The reduction as a weight for each row, for a kernel that applies it before it rounds."""

    scales: Tensor  # a row's weight over the divisor
    undefined: Tensor  # NaN if there is no mean, and else 0

    @staticmethod
    def of(row_weight: Tensor, divisor: Tensor) -> "RowScales":
        # An infinite divisor would turn the scales to 0, and so hide itself.
        zero = divisor - divisor
        scales = (row_weight / (divisor + zero)).where(row_weight.logical_and(divisor), 0)
        return RowScales(scales, zero / divisor)


def row_scales(axes: Axes, targets: Targets, call: Call) -> RowScales:
    """It raises for a bad label if it can read the labels."""
    if call.tensor_options or not all(t is None or is_readable(t) for t in targets):
        rows = _labels.scan(axes, targets, call)
        return RowScales.of(rows.row_weight, rows.divisor)
    weights, denominator = _labels.scan_on_host(axes.shape, targets, call)
    divisor = denominator if call.reduction.divisor is None else call.reduction.divisor
    return RowScales.of(weights.view(axes.batch_shape), weights.new_tensor(divisor))


def times_upstream(scales: Tensor, upstream: Number) -> Tensor:
    return torch.where(scales == 0, 0, scales * upstream)


def reduce_rows(losses: Tensor, rows: Scan, targets: Targets, call: Call) -> Tensor:
    """Weigh and reduce the rows' losses, differentiably."""
    is_empty = rows.divisor == 0
    is_left_out = is_empty | (rows.row_weight == 0)
    weights = targets.sample_weight
    if weights is not None and (_private.is_recorded() or _private.may_have_derivative(weights)):
        # A finite loss is the derivative with respect to its weight, even if that is 0.
        is_left_out = is_empty | (is_left_out & ~losses.isfinite())
        is_left_out = is_left_out if rows.is_ignored is None else is_left_out | rows.is_ignored
    if weights is not None and _private.is_recorded():
        # Most such weights are masks, whose rows must get no gradient from an infinite one.
        losses = torch.where(rows.row_weight == 0, losses.detach(), losses)
    weighted = (rows.row_weight * losses.masked_fill(is_left_out, 0)).masked_fill(is_left_out, 0)
    if call.reduction.per_row:
        return weighted
    mean = weighted.sum() / rows.divisor.masked_fill(is_empty, 1)
    return mean + torch.where(is_empty, math.nan, 0)
