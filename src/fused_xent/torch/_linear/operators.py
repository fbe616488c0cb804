"""A sweep as an operator, for tracers to record. It returns only what the plan asks for."""

import math
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from fused_xent.torch import _operators
from fused_xent.torch._call import Call, Upstreams
from fused_xent.torch._linear.chunks import Sweep, sweep
from fused_xent.torch._linear.layer import Operands, Plan
from fused_xent.torch._linear.products import chunk_type, new_logits
from fused_xent.torch._losses import LOSSES
from fused_xent.torch._tensors import loss_type

FORWARD_OPERANDS: Final = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? teacher_x, Tensor? teacher_weight, "
    "Tensor? teacher_bias, Tensor target, Tensor? class_weight, Tensor? sample_weight, "
    "ScalarType dtype, ScalarType teacher_dtype, SymInt? chunk_size, str gradients, "
    "bool keeps_logits"
)


def sweep_as_operator(
    operands: Operands,
    call: Call,
    plan: Plan,
    upstreams: Upstreams = (),
    kept: Tensor | None = None,
) -> Sweep:
    gradients = "".join(["1" if need else "0" for need in plan.gradients])
    tensors = *operands.layer_tensors(), *operands.targets
    given = *tensors, *plan.dtypes, plan.chunk_size, gradients, plan.keeps_logits
    if not upstreams:
        return as_sweep(_operators.run(torch.ops.fused_xent.linear, call, *given), plan)
    operator = torch.ops.fused_xent.linear_gradients
    return as_sweep(_operators.run(operator, call, *given, list(upstreams), kept), plan)


def unpack(arguments: Sequence[Any]) -> tuple[Operands, Plan]:
    dtype, teacher_dtype, chunk_size, gradients, keeps_logits = arguments[9:14]
    needs = tuple(digit == "1" for digit in gradients)
    return Operands.of(arguments), Plan((dtype, teacher_dtype), chunk_size, needs, keeps_logits)


def as_sweep(results: Sequence[Tensor], plan: Plan) -> Sweep:
    """The results are the outputs, and then the logits and gradients that the plan asks for."""
    rest = list(results)
    asked = [rest.pop() if need else None for need in (plan.keeps_logits, *plan.gradients)[::-1]]
    return Sweep(tuple(rest), asked[-1], asked[-2::-1])


def run(call: Call, *arguments: Any) -> list[Tensor]:
    (operands, plan), (upstreams, kept) = unpack(arguments), arguments[14:] or ((), None)
    outputs, logits, gradients = sweep(operands, call, plan, 1.0, upstreams, kept)
    # The type of a weight's gradient must not depend on the number of chunks.
    wide = [t if t is None or i % 3 != 1 else t.to(loss_type(t)) for i, t in enumerate(gradients)]
    return [*outputs, *(t for t in (logits, *wide) if t is not None)]


def fake(call: Call, *arguments: Any) -> list[Tensor]:
    operands, plan = unpack(arguments)
    x, axes, results = operands.student.input, operands.student.axes(), list[Tensor]()
    if not arguments[14:]:
        results += LOSSES[call.form].new_outputs(x, axes, operands.targets.target, call)
    if plan.keeps_logits:
        dtype = chunk_type(plan.dtypes[0], x.device)
        results.append(new_logits(x, math.prod(axes.batch_shape), axes.classes, dtype))
    for place, (tensor, need) in enumerate(zip(arguments, plan.gradients, strict=False)):
        if need:
            dtype = loss_type(arguments[place // 3 * 3]) if place % 3 else tensor.dtype
            results.append(tensor.new_empty(tensor.shape, dtype=dtype))
    return results


_operators.define(
    "linear_gradients", f"{FORWARD_OPERANDS}, Tensor?[] upstreams, Tensor? kept", run, fake
)
