"""Each row's divergence times a constant, on any device and under autograd. Classes come last."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from fused_xent._api.divergence import Pair
from fused_xent._backends.divergence_formulas import divergence_rows
from fused_xent._inputs.tensors import view_of_torch
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import PER_ROW
from fused_xent.torch import (
    _formulas,
    _host,
    _kernel,
    _operators,
    _private,
    _route,
    _self_check,
    _triton,
)
from fused_xent.torch._call import (
    EACH_ROW,
    Number,
    Targets,
    is_default,
    loss_type,
    number_as_tensor,
    widest_type,
)
from fused_xent.torch._rows import apply_batched

# Torch operations hold some twenty copies of what they are given, so they get this many logits.
_PIECE: Final = 1 << 22
_PACKED: Final = "Tensor[] numbers, str names"


def compute(
    logits: Tensor,
    teacher: Tensor,
    scale: Tensor,
    loss: Divergence,
    grad: Tensor | None = None,
    factor: Tensor | float = 1.0,
) -> Tensor:
    """Return the scaled losses. Fill `grad`, which may be the logits, times `factor`."""
    if _route.on_host(logits) and _route.on_host(teacher):
        pair = Pair(view_of_torch(logits), view_of_torch(teacher), view_of_torch(scale), loss)
        pair.threads = min(pair.threads, torch.get_num_threads())
        out = None if grad is None else view_of_torch(grad)
        return _host.as_tensor(pair.evaluate(PER_ROW, out, float(factor)))
    is_plain = _route.is_plain(logits) and _route.is_plain(teacher)
    if is_plain and _self_check.DIVERGENCE.passes(logits.device):
        targets = Targets(teacher, None, scale)
        return _triton.evaluate(logits, targets, EACH_ROW, grad, factor, divergence=loss)[0]
    if logits.ndim > 1 and logits.numel() > _PIECE and _route.is_plain(logits):
        step = max(1, _PIECE * len(logits) // logits.numel())
        parts = (slice(i, i + step) if step > 1 else i for i in range(0, len(logits), step))
        found = [
            compute(
                logits[i], teacher[i], scale[i], loss, grad if grad is None else grad[i], factor
            )
            for i in parts
        ]
        return torch.cat(found) if step > 1 else torch.stack(found)
    is_narrow = loss.suits_float32() and torch.float64 not in (logits.dtype, teacher.dtype)
    dtype, scale = torch.float32 if is_narrow else widest_type(logits), scale.unsqueeze(-1)
    with torch.no_grad(), _private.without_autocast():
        losses, own = divergence_rows(
            torch, logits.to(dtype), teacher.to(dtype), loss, grad is not None
        )
        if grad is not None:
            grad.copy_(own.mul_((scale * factor).to(dtype)).masked_fill_(scale == 0, 0))
        return (
            torch.where(scale == 0, 0, scale * losses)
            .squeeze(-1)
            .to(loss_type(logits))
            .contiguous()
        )


def _gradient(scale: Tensor, logits: Tensor, teacher: Tensor, loss: Divergence) -> Tensor:
    grad = torch.empty_like(logits)
    compute(
        logits,
        teacher,
        scale,
        loss,
        _kernel.with_huge_pages(grad) if _route.is_plain(grad) else grad,
    )
    return grad


def _smooth_gradient(scale: Tensor, logits: Tensor, teacher: Tensor, loss: Divergence) -> Tensor:
    """The textbook form, which cancels near the teacher. Only its derivatives are used."""

    def log_softmax(x: Tensor, cap: float | None) -> Tensor:
        is_unused = (scale == 0).unsqueeze(-1) & ~x.detach().amax(-1, keepdim=True).isfinite()
        z = x.masked_fill(is_unused, 0).to(loss_type(logits))
        z = z if cap is None else _formulas.softcap(z, cap)
        return (
            ((z - z.detach().amax(-1, keepdim=True)) / loss.temperature).clamp(-1e4).log_softmax(-1)
        )

    def losses(x: Tensor) -> Tensor:
        log_p, log_t = log_softmax(x, loss.softcap), log_softmax(teacher, loss.teacher_softcap)
        a, b = loss.shares
        if not (a and b):
            return (log_p.exp() * (log_p - log_t) if a else log_t.exp() * (log_t - log_p)).sum(-1)
        log_m = torch.logaddexp(log_t + math.log(a), log_p + math.log(b))
        return (a * log_t.exp() * (log_t - log_m) + b * log_p.exp() * (log_p - log_m)).sum(-1)

    return torch.func.vjp(losses, logits)[1](scale.to(loss_type(logits)))[0]  # type: ignore[no-any-return]


def row_losses(
    logits: Tensor,
    teacher: Tensor,
    scale: Tensor,
    loss: Divergence,
    known: Tensor | None = None,
    likely_upstream: float = 1.0,
    **unread: Tensor,
) -> Tensor:
    """`known` stands for the result, so that only its derivatives are computed.

    If the backward pass brings `likely_upstream`, it need not scale the gradient.
    """
    if not _private.is_traced() or _private.is_transformed():
        loss = dataclasses.replace(loss, **{name: t.item() for name, t in unread.items()})
        # A half type must be scaled before it is rounded, so its gradient cannot be found early.
        is_early = known is None and _route.needs_grad(logits) and logits.itemsize > 2
        if is_early and _route.is_concrete(logits) and _route.is_concrete(teacher):
            return _EarlyLosses.apply(logits, teacher, scale, loss, likely_upstream)  # type: ignore[no-any-return, no-untyped-call]
        return _Losses.apply(logits, teacher, scale, known, loss)  # type: ignore[no-any-return, no-untyped-call]
    fields = {f.name: getattr(loss, f.name) for f in dataclasses.fields(loss)}
    numbers: dict[str, Number] = {
        k: v for k, v in fields.items() if not is_default(v, getattr(Divergence, k))
    }
    packed = [number_as_tensor(v) for v in (numbers | unread).values()], " ".join(numbers | unread)
    return _operators.run(torch.ops.fused_xent.divergence, (logits, teacher, scale, known), packed)  # type: ignore[no-any-return]


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        logits: Tensor, teacher: Tensor, scale: Tensor, known: Tensor | None, loss: Divergence
    ) -> Tensor:
        return compute(logits, teacher, scale, loss) if known is None else known.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.loss = inputs[-1]

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return apply_batched(_Losses, info.batch_size, axes, inputs, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (
            *_gradients(ctx.saved_tensors, ctx.loss, upstream, ctx.needs_input_grad[:2]),
            None,
            None,
            None,
        )


def _gradients(
    saved: Sequence[Tensor], loss: Divergence, upstream: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Those of the student and of the teacher."""
    logits, teacher, scale = saved
    weights = torch.where(scale == 0, 0, scale * upstream)
    apply: Callable[..., Tensor] = _Gradient.apply

    def gradient(own: Tensor, other: Tensor, form: Divergence) -> Tensor:
        if not _private.is_batched_gradient(upstream):
            return apply(weights, own, other, form)
        # No kernel can read such an upstream gradient, but the result is linear in it.
        unit = apply((scale != 0).to(scale.dtype), own.to(loss_type(own)), other, form)
        factor = weights.unsqueeze(-1)
        return torch.where(factor == 0, 0, unit * factor).to(own.dtype)

    roles = (logits, teacher, loss), (teacher, logits, loss.swapped())
    return [gradient(*role) if need else None for need, role in zip(needs, roles, strict=True)]


class _EarlyLosses(torch.autograd.Function):
    """The gradient costs little more than the loss, so it is found on the way forward."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        teacher: Tensor,
        scale: Tensor,
        loss: Divergence,
        likely_upstream: float,
    ) -> Tensor:
        grad = _kernel.with_huge_pages(torch.empty_like(logits))
        losses = compute(logits, teacher, scale, loss, grad, likely_upstream)
        ctx.save_for_backward(grad, logits, teacher, scale)
        ctx.loss, ctx.likely_upstream, ctx.is_unused = loss, likely_upstream, True
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (grad, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[:2]
        is_batched = _private.is_batched_gradient(upstream)
        if torch.is_grad_enabled() or is_batched or not _route.is_concrete(upstream):
            return *_gradients(saved, ctx.loss, upstream, needs), None, None, None
        # It is scaled in place and handed over, so a second backward pass computes it anew.
        if not ctx.is_unused:
            grad = torch.empty_like(grad)
            compute(saved[0], saved[1], saved[2], ctx.loss, grad, ctx.likely_upstream)
        grad, ctx.is_unused = grad.data, False
        factor, counts = upstream / ctx.likely_upstream, saved[2] != 0
        is_off = (factor - 1).abs().le(2 * torch.finfo(factor.dtype).eps).logical_not()
        if not grad.is_cpu or (is_off & counts).any():
            grad.mul_(factor.unsqueeze(-1))
        is_discarded = (upstream == 0) & counts
        if not grad.is_cpu or is_discarded.any():  # Such a row may hold NaN.
            grad.masked_fill_(is_discarded.unsqueeze(-1), 0)
        return grad, _gradients(saved, ctx.loss, upstream, (False, needs[1]))[1], None, None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(scale: Tensor, logits: Tensor, teacher: Tensor, loss: Divergence) -> Tensor:
        return _gradient(scale, logits, teacher, loss)

    setup_context = _Losses.setup_context

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return apply_batched(_Gradient, info.batch_size, axes, inputs, 1)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        gradient = functools.partial(_smooth_gradient, loss=ctx.loss)
        return *torch.func.vjp(gradient, *ctx.saved_tensors)[1](cotangent), None


def _unpack(numbers: Sequence[Tensor], names: str) -> Divergence:
    return Divergence(**{name: t.item() for name, t in zip(names.split(), numbers, strict=True)})


def _operator(
    logits: Tensor, teacher: Tensor, scale: Tensor, known: Tensor | None, *packed: Any
) -> Tensor:
    return _Losses.forward(logits, teacher, scale, known, _unpack(*packed))


def _gradient_operator(
    scale: Tensor, logits: Tensor, teacher: Tensor, swapped: bool, *packed: Any
) -> Tensor:
    loss = _unpack(*packed)
    return _gradient(scale, logits, teacher, loss.swapped() if swapped else loss)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.packed = inputs[4:]


def _operator_backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    logits, teacher, scale = ctx.saved_tensors
    scale = torch.where(scale == 0, 0, scale * upstream)
    operator = torch.ops.fused_xent.divergence_gradient
    grads = (
        _operators.run(operator, (scale, *role), ctx.packed) if need else None
        for need, role in zip(
            ctx.needs_input_grad, [(logits, teacher, False), (teacher, logits, True)], strict=False
        )
    )
    return *grads, *_operators.no_gradients(ctx.needs_input_grad[2:])


_operators.define(
    "divergence",
    f"(Tensor logits, Tensor teacher, Tensor scale, Tensor? known, {_PACKED}) -> Tensor",
    _operator,
    lambda logits, *_: logits.new_empty(logits.shape[:-1], dtype=loss_type(logits)),
    _operator_backward,
    _save,
)
_operators.define(
    "divergence_gradient",
    f"(Tensor scale, Tensor logits, Tensor teacher, bool swapped, {_PACKED}) -> Tensor",
    _gradient_operator,
    lambda _, logits, *rest: torch.empty_like(logits),
)
