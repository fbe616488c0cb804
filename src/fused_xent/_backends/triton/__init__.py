"""The Triton backend: the four stages on torch tensors, with no value read on the host.

Triton launches on the current device, in that device's current stream.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fused_xent._backends.triton.geometry import signature_of
from fused_xent._backends.triton.launch import IS_INTERPRETED
from fused_xent._backends.triton.plan import Plan, Settings, Step, find_plan

__all__ = ["IS_INTERPRETED", "Operands", "Settings", "evaluate", "write"]


class Operands(NamedTuple):
    """As in protocol.py, but of tensors on one device. The kernel's arguments have these names."""

    logits: Tensor
    other: Tensor | None = None  # the probabilities, or the teacher's logits
    labels: Tensor | None = None
    weight: Tensor | None = None
    sample_weight: Tensor | None = None
    normalizer: Tensor | None = None  # in place of the divisor
    out: Tensor | None = None
    hessian: Tensor | None = None
    upstream: Tensor | None = None  # a number that multiplies the gradient
    row_upstream: Tensor | None = None  # a column that does


def _plan(given: Operands, settings: Settings) -> Plan:
    return find_plan(given.logits.device, settings, given._fields, *map(signature_of, given))


def _reduce(step: Step, like: Tensor, loss: Tensor | None, **arguments: object) -> None:
    """Run a step that finishes the rows, and add up its programs' sums."""
    sums = None if loss is None else like.new_empty(2 * step.programs, dtype=torch.float64)
    step.launch(loss=loss, sums=sums, **arguments)
    if step.add_up:
        step.add_up(
            sums=sums,
            loss=loss,
            inverse_divisor=arguments.get("kept"),
            normalizer=arguments.get("normalizer"),
            divisor=arguments.get("divisor", 1.0),
        )


def evaluate(
    given: Operands,
    settings: Settings,
    divisor: float = 1.0,
    scale: float = 1.0,
    gather: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
    """Return the loss, what `write` needs, and the extras of each row.

    `gather` stacks the statistics of all shards.
    """
    plan, logits, extras = _plan(given, settings), given.logits, settings.extras
    fused = given.out is not None and plan.fused
    shape, dtype = logits.shape[:-1], torch.promote_types(logits.dtype, torch.float32)
    result, kept = logits.new_empty(shape if settings.per_row else (), dtype=dtype), None
    if settings.keeps or (given.out is not None and not fused):
        size = plan.rows * plan.work.coefficients * plan.mass_type.itemsize
        kept = logits.new_empty(1 + math.ceil(size / 8), dtype=torch.float64)
    columns = {name: result.new_empty(shape) for name in extras if name in ("logsumexp", "entropy")}
    if "prediction" in extras:
        columns["prediction"] = logits.argmax(-1).contiguous()
    loss, row_loss = (None, result) if settings.per_row else (result, None)
    outputs = {"kept": kept, "row_loss": row_loss, "divisor": divisor, **columns}
    rows = {"labels": given.labels, "weight": given.weight, "sample_weight": given.sample_weight}

    with torch.cuda.device_of(logits):
        if fused:
            inputs = given._asdict()
            if settings.own_denominator:
                inputs["normalizer"] = logits.new_empty((), dtype=torch.float64)
                _reduce(plan.scan, logits, inputs["normalizer"], **rows)
            scale /= settings.loss.temperature
            _reduce(fused, logits, loss, gradient_scale=scale, **inputs, **outputs)
            return result, kept, columns

        step, source = plan.measure, {"logits": logits, "other": given.other}
        while step.parts:
            measured = logits.new_empty(
                plan.work.fields, plan.rows, step.parts, dtype=plan.mass_type
            )
            step.launch(to_save=measured, **source, **rows)
            if gather and step.parts == 1:
                measured, gather = gather(measured[..., 0]).movedim(0, -1).contiguous(), None
            step, source = plan.merge(measured.shape[-1], gather is None), {"saved": measured}
        _reduce(step, logits, loss, normalizer=given.normalizer, **source, **rows, **outputs)
    if given.out is not None:
        assert kept is not None
        write(given, settings, kept, scale)
    return result, kept, columns


def write(given: Operands, settings: Settings, kept: Tensor, scale: float = 1.0) -> None:
    """Fill `out` with the gradient times `scale`."""
    launch, scale = _plan(given, settings).write.launch, scale / settings.loss.temperature
    with torch.cuda.device_of(given.logits):
        launch(kept=kept, gradient_scale=scale, **given._asdict())
