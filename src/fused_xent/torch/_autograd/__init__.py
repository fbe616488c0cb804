"""Any loss under autograd, on the route that suits the call."""

import math
from collections.abc import Sequence

from torch import Tensor

from fused_xent.torch import _labels, _routing
from fused_xent.torch._autograd import backward, direct, operator, transformed
from fused_xent.torch._call import Call, Outputs, Targets, Upstreams
from fused_xent.torch._losses import LOSSES
from fused_xent.torch._reduction import RowScales, reduce_rows
from fused_xent.torch._tensors import PLAIN


def evaluate(logits: Tensor, targets: Targets, call: Call) -> Outputs:
    loss = LOSSES[call.form]
    takes_subclass = loss.takes_subclasses and type(logits) not in PLAIN
    route = _routing.choose_route((logits,), targets, call, takes_subclass)
    if route is _routing.DIRECT:
        return direct.evaluate(logits, targets, call)
    if route is _routing.OPERATOR:
        return operator.evaluate(logits, targets, call)
    if route is _routing.TRANSFORMED:
        return transformed.apply(_FORWARD, call, logits, *targets)
    if route is _routing.ROWS:
        return _by_rows(logits, targets, call)
    return loss.formula(logits, targets, call)


def _by_rows(logits: Tensor, targets: Targets, call: Call) -> Outputs:
    """Autograd derives the gradients of the row weights and of the normalizer."""
    rows = _labels.checked_scan(call.axes(logits), targets, call)
    # The kernel applies the scales, so that a weight of any size cancels before it rounds. A row
    # of weight 0 is evaluated too, for the derivative with respect to that weight.
    scales = RowScales.of(rows.row_weight.detach(), rows.divisor.detach()).scales
    scales = scales * (1 if call.reduction.per_row else math.prod(scales.shape))
    scales = scales.masked_fill(scales == 0, 1)
    (losses,) = evaluate(logits, targets._replace(sample_weight=scales), call.per_row())
    return (reduce_rows(losses / scales, rows, targets, call).to(losses.dtype),)


def _forward(call: Call, logits: Tensor, targets: Targets, _: Upstreams) -> Outputs:
    return LOSSES[call.form].evaluate(logits, targets, call)[0]


def _backward(
    call: Call, operands: Sequence[Tensor], upstreams: Upstreams, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    route = _routing.choose_backward_route(upstreams, call)
    return *backward.gradients(route, call, operands, upstreams, needs), None, None


_FORWARD = transformed.Step(_forward, _backward)
