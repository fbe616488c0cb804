"""The divergence from a teacher, of logits or of two linear layers."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from fused_xent._api.linear import check_chunk_size
from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import check_teacher_shape
from fused_xent._spec.checks import check_constant
from fused_xent._spec.divergence import Divergence
from fused_xent.torch import (
    _chunks,
    _divergence_rows,
    _kernel,
    _labels,
    _private,
    _route,
    _self_check,
    _triton,
)
from fused_xent.torch._call import (
    Call,
    Number,
    Targets,
    check_floats,
    loss_type,
    read_call,
    read_targets,
)
from fused_xent.torch._chunks import Chunk, Layer, Plan
from fused_xent.torch._formulas import gradients_of
from fused_xent.torch._linear_autograd import scaled
from fused_xent.torch._products import Products, new_logits
from fused_xent.torch._rows import weigh_rows


def divergence(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Number | None = None,
    axis: int = -1,
) -> Tensor:
    """`fused_xent.divergence` under autograd. A teacher that requires grad gets a gradient."""
    if isinstance(input, Proxy):
        return _route.call_outside_graph(divergence, input, locals())
    check_floats("input", input)
    check_floats("teacher", teacher)
    if not _private.is_jit_tracing():
        check_teacher_shape("teacher", teacher, input)
    options: dict[str, Any] = {
        "beta": beta,
        "temperature": temperature,
        "softcap": softcap,
        "teacher_softcap": teacher_softcap,
    }
    # A tracer cannot read a number that is a tensor, so the operator does.
    unread = {k: v for k, v in options.items() if isinstance(v, Tensor) and _private.is_traced()}
    for name, number in unread.items():
        check_constant(name, number)
    loss = Divergence(**{k: v for k, v in options.items() if k not in unread})
    targets = read_targets(_savable(teacher), None, sample_weight)
    logits, call = _route.as_plain(input), read_call(axis, reduction, normalizer)
    if teacher.device != logits.device:
        raise TypeError(
            f"teacher must be on {logits.device}, as the input is, got {teacher.device}"
        )
    is_direct = (
        logits.is_cuda and _route.choose_route((logits,), targets, call, True) is _route.DIRECT
    )
    if is_direct and _self_check.DIVERGENCE.passes(logits.device):
        return _OnTriton.apply(logits, targets, loss, call)  # type: ignore[no-any-return, no-untyped-call]
    return _of_logits(logits, targets, loss, call, **unread)


def _savable(tensor: Tensor) -> Tensor:
    """A teacher often runs under `inference_mode`, whose tensors autograd refuses to keep."""
    is_refused = torch.is_grad_enabled() and _route.is_concrete(tensor) and tensor.is_inference()
    return tensor.clone() if is_refused else tensor


def _of_logits(
    logits: Tensor, targets: Targets, loss: Divergence, call: Call, **unread: Tensor
) -> Tensor:
    rows = _labels.scan(Axes("input", tuple(logits.shape), call.axis), targets, call)
    x, teacher = logits.movedim(call.axis, -1), targets.target.movedim(call.axis, -1)
    return weigh_rows(
        lambda scale, share: _divergence_rows.row_losses(
            x, teacher, scale, loss, None, share, **unread
        ),
        rows,
        call,
    )


class _OnTriton(torch.autograd.Function):
    """The kernel reduces the rows too, and keeps a few numbers of each for the gradient's sweep."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets, loss: Divergence, call: Call) -> Tensor:
        keeps, ctx.loss, ctx.call = ctx.needs_input_grad[0], loss, call
        value, kept, _ = _triton.evaluate(logits, targets, call, divergence=loss, keeps=keeps)
        if keeps and targets.sample_weight is not None:
            # A mask often comes from the teacher's inference mode, or is a buffer that is reused.
            targets = targets._replace(sample_weight=targets.sample_weight.clone())
        ctx.save_for_backward(kept, logits, *targets)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kept, logits, *saved = ctx.saved_tensors
        targets, loss, call = Targets(*saved), ctx.loss, ctx.call
        if _route.choose_backward_route(upstream, call) is not _route.DIRECT:
            by_rows = functools.partial(_of_logits, targets=targets, loss=loss, call=call)
            return *gradients_of(by_rows, [logits], [True], upstream), None, None, None
        grad = torch.empty_like(logits)
        _triton.write(logits, targets, call, kept, grad, _private.with_memory(upstream), loss)
        return grad, None, None, None


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Number | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`divergence` of two linear layers' logits, which exist only `chunk_size` rows at a time."""
    if isinstance(input, Proxy) or _route.is_compiling_to_run():
        return _route.call_outside_graph(linear_divergence, input, locals())
    layers = (
        Layer(input, linear_weight, linear_bias),
        Layer(teacher_input, teacher_weight, teacher_bias),
    )
    names = "teacher_input", "teacher_weight", "teacher_bias"
    dtypes = layers[0].product_type(), layers[1].product_type(names)
    axes = layers[0].axes()
    check_teacher_shape("the teacher's logits", layers[1].axes(names), axes)
    loss = Divergence(beta, temperature, softcap, teacher_softcap)
    call = read_call(-1, reduction, normalizer)
    # The scan takes the teacher for probability targets, and looks only at their shape.
    targets = read_targets(input.new_zeros(()).expand(axes.shape), None, sample_weight)
    task = _Task(loss, call, dtypes, check_chunk_size(chunk_size))
    tensors = *layers[0], *(t if t is None else _savable(t) for t in layers[1])
    if _route.choose_route(tensors, targets, call, has_kernel=True) is not _route.DIRECT:
        return task.unfused(targets, *tensors)
    # As in the cross-entropy, the student's gradients are found now if they are the smaller.
    wanted = [t for t in layers[0] if _route.needs_grad(t)]
    size = sum(t.numel() for t in wanted if t is not None) * loss_type(input).itemsize
    is_early = size <= math.prod(axes.shape) * dtypes[0].itemsize and dtypes[0] != torch.float16
    needs = [_route.needs_grad(t) and is_early and not call.reduction.per_row for t in layers[0]]
    return _Linear.apply(*tensors, targets, task, needs)  # type: ignore[no-any-return, no-untyped-call]


class _Task(NamedTuple):
    loss: Divergence
    call: Call
    dtypes: tuple[torch.dtype, torch.dtype]
    chunk_size: int | None

    def swapped(self) -> "_Task":
        return self._replace(loss=self.loss.swapped(), dtypes=(self.dtypes[1], self.dtypes[0]))

    def unfused(self, targets: Targets, *tensors: Any) -> Tensor:
        student, teacher = Layer(*tensors[:3]), Layer(*tensors[3:])
        dropped = _labels.scan(student.axes(), targets, self.call).dropped()
        targets = targets._replace(target=teacher.logits(self.dtypes[1], dropped))
        return _of_logits(student.logits(self.dtypes[0], dropped), targets, self.loss, self.call)

    def sweep(
        self,
        tensors: Sequence[Any],
        targets: Targets,
        needs: Sequence[bool],
        upstream: Tensor | None = None,
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Return the loss, and the gradients that are needed of the first layer."""
        student, teacher = Layer(*tensors[:3]), Layer(*tensors[3:])
        axes, call = student.axes(), self.call.read(all_devices=_route.on_host(student.input))
        wanted = tuple(name for name, need in zip(Layer._fields, needs, strict=True) if need)
        plan = Plan(self.dtypes[0], self.chunk_size, wanted)
        teacher_plan = Plan(self.dtypes[1], None)
        scales, undefined = _chunks.row_scales(axes, targets, call)
        counted, (scales, factor) = scales != 0, _chunks.with_upstream(scales, upstream)
        size = _chunks.chunk_size(student, plan, axes.classes, 2)
        products = Products(*teacher[1:], self.dtypes[1])
        rows = teacher.input.reshape(len(scales), teacher.input.shape[-1])
        room = _kernel.with_huge_pages(
            new_logits(rows, min(size, len(rows)), axes.classes, products.dtype)
        )
        losses = scales.new_zeros(len(scales), dtype=loss_type(student.input))

        def evaluate(chunk: Chunk, logits: Tensor, grad: Tensor | None) -> None:
            other = room[: len(logits)]
            products.write_logits(_chunks.select_rows(rows, chunk, counted, teacher_plan), other)
            losses[chunk] = _divergence_rows.compute(
                logits, other, scales[chunk], self.loss, grad, factor
            )

        with _private.without_autocast():
            gradients = _chunks.run_chunks(student, plan, counted, size, evaluate)[1]
        return _chunks.reduce_rows(losses, undefined, axes, call), gradients


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, targets, ctx.task, ctx.found = arguments
        loss, early = ctx.task.sweep(tensors, targets, ctx.found)
        ctx.save_for_backward(*tensors, *targets, *early)
        return loss  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, task, needs = ctx.saved_tensors, ctx.task, list(ctx.needs_input_grad[:6])
        tensors, targets, grads = saved[:6], Targets(*saved[6:9]), list[Tensor | None]([None] * 6)
        if _route.choose_backward_route(upstream, task.call) is not _route.DIRECT:
            unfused = functools.partial(task.unfused, targets)
            return *gradients_of(unfused, tensors, needs, upstream), None, None, None
        if needs[:3] == ctx.found:
            # They are scaled in place and handed over, so a second backward pass sweeps again.
            grads[:3] = scaled(saved[9:], upstream, tensors)
            ctx.found = None
        elif any(needs[:3]):
            grads[:3] = task.sweep(tensors, targets, needs[:3], upstream)[1]
        if any(needs[3:]):
            grads[3:] = task.swapped().sweep(
                tensors[3:] + tensors[:3], targets, needs[3:], upstream
            )[1]
        return *grads, None, None, None
