"""Any loss under autograd, on the route that suits the call."""

import functools
from collections.abc import Sequence

from torch import Tensor

from fused_xent.torch import _labels, _routing
from fused_xent.torch._autograd import backward, direct, operator, rows, transformed
from fused_xent.torch._call import Call, Outputs, Targets, Upstreams
from fused_xent.torch._losses import LOSSES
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
        loss.check_shapes(logits, targets, call)  # Below vmap, an error would count its axis.
        return transformed.apply(_FORWARD, call, logits, *targets)
    if route is _routing.ROWS:
        scanned = _labels.scan(call.axes(logits), targets, call)
        return rows.evaluate(functools.partial(evaluate, logits), scanned, targets, call)
    return loss.formula(logits, targets, call)


def _forward(call: Call, logits: Tensor, targets: Targets, _: Upstreams) -> Outputs:
    return LOSSES[call.form].evaluate(logits, targets, call)[0]


def _backward(
    call: Call, operands: Sequence[Tensor], upstreams: Upstreams, needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    route = _routing.choose_backward_route(upstreams, call)
    return *backward.gradients(route, call, operands, upstreams, needs), None, None


_FORWARD = transformed.Step(_forward, _backward)
