"""A kernel for each row's loss. Autograd derives the gradients of row weights and normalizer."""

import math
from collections.abc import Callable

from fused_xent.torch._call import Call, Outputs, Targets
from fused_xent.torch._labels import Scan
from fused_xent.torch._reduction import RowScales, reduce_rows


def evaluate(
    row_losses: Callable[[Targets, Call], Outputs], rows: Scan, targets: Targets, call: Call
) -> Outputs:
    # The kernel applies scales, so that class weights of any size cancel before it rounds. A row
    # of no or little weight has a loss too, which is the derivative with respect to that weight.
    scales = RowScales.of(rows.row_weight.detach(), rows.divisor.detach()).scales.abs()
    scales = scales * (1 if call.reduction.per_row else math.prod(scales.shape))
    scales = scales.masked_fill(scales < 1 if targets.weight is None else scales == 0, 1)
    (losses,) = row_losses(targets._replace(sample_weight=scales), call.per_row())
    return (reduce_rows(losses / scales, rows, targets, call).to(losses.dtype),)
