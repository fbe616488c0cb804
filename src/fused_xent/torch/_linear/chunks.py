"""The one loop of the linear forms over chunks of rows."""

import math
import operator
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from fused_xent._host.chunks import even_chunk_size, most_chunk_rows
from fused_xent.torch import _private
from fused_xent.torch._call import Call, Number, Outputs, Targets, Upstreams
from fused_xent.torch._linear.layer import Layer, Operands, Plan
from fused_xent.torch._linear.products import (
    Products,
    add_bias_gradient,
    add_weight_gradient,
    chunk_type,
    new_logits,
)
from fused_xent.torch._losses import LOSSES
from fused_xent.torch._tensors import loss_type, on_host, rearrange, with_huge_pages

Chunk: TypeAlias = slice | Tensor  # of the flat rows

# An accelerator needs this many times as many rows to keep its matrix units busy.
_DEVICE_FACTOR: Final = 10


class Sweep(NamedTuple):
    """What the plan did not ask for is None."""

    outputs: Outputs
    logits: Tensor | None  # of the counted rows
    gradients: list[Tensor | None]  # for each of the layers' tensors


def classes_of_a_rank(layer: Layer, call: Call) -> int:
    """All ranks must have the same plan and chunks, so shards are taken to be of one size."""
    if call.shard is None:
        return layer.weight.shape[0]
    return math.ceil(call.shard.all_classes / dist.get_world_size(call.group))


def most_rows(operands: Operands, call: Call, plan: Plan) -> int:
    """In one chunk."""
    if plan.chunk_size is not None:
        return plan.chunk_size
    x, copies = operands.student.input, 1 + (operands.teacher is not None) + any(plan.gradients[3:])
    size = chunk_type(plan.dtypes[0], x.device).itemsize * classes_of_a_rank(operands.student, call)
    return most_chunk_rows(copies * size) * (1 if x.is_cpu else _DEVICE_FACTOR)


class _Head:
    """One layer's products with each chunk, and the sums of its gradients."""

    def __init__(
        self, layer: Layer, dtype: torch.dtype, needs: Sequence[bool], counted: Tensor, chunks: int
    ) -> None:
        self._layer, self._dtype, self._needs, self._counted = layer, dtype, needs, counted
        self._x = x = layer.input.reshape(len(counted), layer.input.shape[-1])
        self._products, sums = Products(layer.weight, layer.bias, dtype), loss_type(x)
        # The product of a single chunk is rounded once anyway.
        is_summed = chunks != 1 or layer.weight.dtype == sums
        self._weight_type = sums if is_summed else self._products.dtype
        self._grad_x = x.new_zeros(x.shape) if needs[0] else None
        self._grad_weight: Tensor | None = None
        self._grad_bias = x.new_zeros(len(layer.weight), dtype=sums) if needs[2] else None

    def new_buffer(self, rows: int) -> Tensor:
        classes = len(self._layer.weight)
        return with_huge_pages(new_logits(self._x, rows, classes, self._products.dtype))

    def select(self, chunk: Chunk) -> Tensor:
        """The chunk's input, as the products take it."""
        part = self._x[chunk].to(self._dtype).to(self._products.dtype)
        # Off the CPU the rows that do not count are still there, and may hold NaN.
        return part if on_host(part) else part.masked_fill(~self._counted[chunk][:, None], 0)

    def logits(self, part: Tensor, buffer: Tensor) -> Tensor:
        self._products.write_logits(part, out := buffer[: len(part)])
        return out

    def add_gradients(self, chunk: Chunk, part: Tensor, grad: Tensor) -> None:
        if self._grad_x is not None:
            self._grad_x[chunk] = self._products.input_gradient(grad).to(self._x.dtype)
        if self._needs[1]:
            is_first = self._grad_weight is None
            if self._grad_weight is None:  # Until now, temporaries may have needed the room.
                fresh = self._x.new_empty(self._layer.weight.shape, dtype=self._weight_type)
                self._grad_weight = with_huge_pages(fresh)
            add_weight_gradient(self._grad_weight, grad, part, is_first)
        if self._grad_bias is not None:
            add_bias_gradient(self._grad_bias, grad)

    def gradients(self) -> list[Tensor | None]:
        if self._needs[1] and self._grad_weight is None:
            self._grad_weight = self._x.new_zeros(self._layer.weight.shape, dtype=self._weight_type)
        grad_x = None if self._grad_x is None else self._grad_x.view(self._layer.input.shape)
        return [grad_x, self._grad_weight, self._grad_bias]


def _split(counted: Tensor, size: int) -> Sequence[Chunk]:
    """On the host, the rows that do not count are dropped before the products."""
    if on_host(counted) and len(numbers := counted.nonzero()[:, 0]) < len(counted):
        return numbers.tensor_split(math.ceil(len(numbers) / size)) if len(numbers) else []
    return [slice(first, first + size) for first in range(0, len(counted), size)]


@torch.no_grad()
def sweep(
    operands: Operands,
    call: Call,
    plan: Plan,
    scale: Number = 1.0,
    upstreams: Upstreams = (),
    kept: Tensor | None = None,
    buffer: Tensor | None = None,
) -> Sweep:
    """A forward sweep gives the outputs, and the student's gradients times `scale`.

    With `upstreams` it gives only gradients. `kept` is then the logits of the forward sweep, if it
    kept them, and their gradient may go to `buffer`.
    """
    layer, targets, loss = operands.student, operands.targets, LOSSES[call.form]
    axes, call = layer.axes(), call.read(all_devices=on_host(layer.input))
    rows, row_call = math.prod(axes.batch_shape), call.per_row()

    def flat(tensor: Tensor) -> Tensor:
        return tensor.reshape((rows, *tensor.shape[len(axes.batch_shape) :]))

    scales, undefined = loss.row_scales(axes, targets, call)
    scales, target = flat(scales), flat(targets.target)
    counted = scales != 0
    if call.reduction.per_row:
        upstreams = [t if t is None else flat(_private.with_memory(t)) for t in upstreams]
    outputs = () if upstreams else loss.new_outputs(layer.input, axes, targets.target, row_call)

    # Logits that are all held anyway are one chunk, which reads the weight once.
    most = (
        max(rows, 1) if plan.keeps_logits or kept is not None else most_rows(operands, call, plan)
    )
    size = most if plan.chunk_size is not None else even_chunk_size(rows, most)
    chunks, size = _split(counted, size), min(rows, size)
    student = _Head(layer, plan.dtypes[0], plan.gradients[:3], counted, len(chunks))
    buffer = student.new_buffer(size) if buffer is None else buffer
    teacher = None
    if operands.teacher is not None:
        teacher = _Head(operands.teacher, plan.dtypes[1], plan.gradients[3:], counted, len(chunks))
        teacher_buffers = [teacher.new_buffer(size) for _ in range(1 + any(plan.gradients[3:]))]

    with _private.without_autocast():
        for chunk in chunks:
            part = student.select(chunk)
            logits = student.logits(part, buffer) if kept is None else kept[: len(part)]
            grad = buffer[: len(part)] if any(plan.gradients[:3]) else None
            given = [t[chunk] if t is not None and t.ndim else t for t in upstreams]
            if teacher is None:
                chunk_target = rearrange(target, operator.itemgetter(chunk))
            else:
                teacher_part = teacher.select(chunk)
                chunk_target = teacher.logits(teacher_part, teacher_buffers[0])
            chunk_targets = Targets(chunk_target, targets.weight, scales[chunk])
            if teacher is not None and any(plan.gradients[3:]):
                assert given[0] is not None
                teacher_grad = teacher_buffers[1][: len(part)]
                loss.write_target(logits, chunk_targets, row_call, teacher_grad, given[0])
                teacher.add_gradients(chunk, teacher_part, teacher_grad)
            if not upstreams:
                results, _ = loss.evaluate(logits, chunk_targets, row_call, grad, scale)
                for output, result in zip(outputs, results, strict=True):
                    flat(output)[chunk] = result
            elif grad is not None:
                loss.write(logits, chunk_targets, row_call, (), grad, given)
            if grad is not None:
                student.add_gradients(chunk, part, grad)
    if outputs and not call.reduction.per_row:
        outputs = ((outputs[0].sum() + undefined).to(outputs[0].dtype),)
    gradients = student.gradients() + ([None] * 3 if teacher is None else teacher.gradients())
    return Sweep(outputs, buffer if plan.keeps_logits else None, gradients)
