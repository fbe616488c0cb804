"""The kernel under autograd.

The forward pass computes the loss alone, and the backward pass runs the fused kernel with the
upstream gradient folded in. That reads the logits twice, but holds no gradient in between, and
scales it before it is rounded.

Tracers see two operators. Plain eager calls go around the dispatcher, which would cost several
times as much as a small batch.
"""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_xent._layout import Axes
from fused_xent._options import check_number
from fused_xent._problem import NONE, Options
from fused_xent._solve import solve
from fused_xent._tensors import prefer_huge_pages, view_of_torch
from fused_xent.torch import _formulas

# The logits, target, weight, sample_weight and normalizer. The last three may be None.
Operands = tuple[Any, ...]

_PLAIN: Final = (Tensor, torch.nn.Parameter)
# A gradient this small is found on the way forward, in case the upstream gradient is 1.
_EARLY_BYTES: Final = 1 << 20


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether vmap, torch.func or forward mode is at work. Those cannot see through a kernel."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def is_plain(*tensors: Tensor | None) -> bool:
    return all(t is None or type(t) in _PLAIN for t in tensors)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def has_kernel(logits: Tensor, *others: Tensor | None) -> bool:
    """The kernel reads plain CPU tensors, and differentiates with respect to the logits alone."""
    for t in others:
        if t is not None and (
            not t.is_cpu or type(t) not in _PLAIN or (t.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return logits.is_cpu and type(logits) in _PLAIN and not is_transformed(logits, *others)


def loss(operands: Operands, axis: int, options: Options, with_entropy: bool = False) -> Any:
    """Return the loss, or the loss and the entropy."""
    if _is_traced():
        results = torch.ops.fused_xent.loss(with_entropy, *operands, *_pack(axis, options))
        return results if with_entropy else results[0]
    logits = operands[0]
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return _find_loss(operands, axis, options, with_entropy)
    return _EagerLoss.apply(logits, (operands, axis, options, with_entropy))  # type: ignore[no-untyped-call]


def _is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _arrays(operands: Operands, options: Options) -> tuple[list[Any], Options]:
    if operands[4] is not None:
        options = options._replace(normalizer=check_number("normalizer", operands[4].item()))
    return [t if t is None else view_of_torch(t) for t in operands[:4]], options


def _find_loss(
    operands: Operands, axis: int, options: Options, with_entropy: bool, grad: Tensor | None = None
) -> Any:
    (x, y, weight, row_weight), options = _arrays(operands, options)
    out = None if grad is None else view_of_torch(grad)
    result = solve(
        x,
        y,
        weight,
        row_weight,
        axis,
        options,
        False,
        ("entropy",) * with_entropy,
        out,
        owns_out=True,
    )
    value = torch.from_numpy(np.asarray(result[0], order="C"))
    return (
        (value, torch.from_numpy(np.asarray(result.entropy, order="C"))) if with_entropy else value
    )


def _find_gradient(upstream: Tensor, operands: Operands, axis: int, options: Options) -> Tensor:
    (x, y, weight, row_weight), options = _arrays(operands, options)
    if upstream.ndim == 0:
        options = options._replace(grad_scale=upstream.item())
    elif row_weight is None:
        row_weight = view_of_torch(upstream)
    else:
        row_weight = row_weight.reshape(upstream.shape).astype(np.float64)
        row_weight *= np.where(row_weight == 0, 0, view_of_torch(upstream))
    grad = torch.empty_like(operands[0])
    out = view_of_torch(grad)
    prefer_huge_pages(out)
    solve(x, y, weight, row_weight, axis, options, True, (), out, owns_out=True)
    return grad


def gradients_of(
    function: Callable[..., Tensor],
    inputs: tuple[Any, ...],
    wanted: tuple[bool, ...],
    upstream: Tensor,
) -> list[Tensor | None]:
    """A backward pass that autograd derives, and can differentiate in turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the hooks on the inputs from firing twice.
        aliases = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
        value = function(*aliases)
    sources = [t for t, want in zip(aliases, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(value, sources, upstream, create_graph=create_graph))
    return [next(found) if want else None for want in wanted]


def _backward(ctx: Any, upstream: Tensor, early: Tensor | None = None) -> Any:
    operands, axis, options = ctx.saved_tensors, ctx.axis, ctx.options
    if torch.is_grad_enabled() or is_transformed(upstream):

        def formula(logits: Tensor) -> Tensor:
            target, weight, sample_weight, normalizer = operands[1:]
            return _formulas.loss(logits, target, weight, sample_weight, normalizer, axis, options)

        return gradients_of(formula, operands[:1], (True,), upstream)[0]
    if _is_traced() or torch._C._functorch.is_legacy_batchedtensor(upstream):
        return torch.ops.fused_xent.gradient(upstream, *operands, *_pack(axis, options))
    if early is not None and upstream.item() == 1:
        return early
    return _find_gradient(upstream, operands, axis, options)


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Operands, int, Options, bool]) -> Any:
        operands, ctx.axis, ctx.options, with_entropy = call
        ctx.save_for_backward(*operands)
        ctx.early = None
        if ctx.options.reduction != NONE and logits.nbytes <= _EARLY_BYTES:
            ctx.early = torch.empty_like(logits)
        results = _find_loss(*call, ctx.early)
        if with_entropy:
            ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        early, ctx.early = ctx.early, None
        return _backward(ctx, upstream, early), None


def _pack(axis: int, options: Options) -> tuple[Any, ...]:
    return axis, *options[:3], *options[4:7]


def _unpack(arguments: tuple[Any, ...]) -> tuple[Operands, int, Options]:
    return arguments[:5], arguments[5], Options._make((*arguments[6:9], None, *arguments[9:], 1.0))


def _loss_operator(with_entropy: bool, *arguments: Any) -> Any:
    results = _find_loss(*_unpack(arguments), with_entropy)
    return results if with_entropy else (results, results.new_empty(0))


def _fake_loss(with_entropy: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    (logits, *_), axis, options = _unpack(arguments)
    rows, dtype = Axes("input", tuple(logits.shape), axis).batch_shape, _formulas.loss_type(logits)
    value = logits.new_empty(rows if options.reduction == NONE else (), dtype=dtype)
    return value, logits.new_empty(rows if with_entropy else (0,), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    operands, ctx.axis, ctx.options = _unpack(inputs[1:])
    ctx.save_for_backward(*operands)
    ctx.mark_non_differentiable(output[1])


def _operator_backward(ctx: Any, upstream: Tensor, _: Tensor) -> Any:
    return None, _backward(ctx, upstream), *[None] * (len(ctx.needs_input_grad) - 2)


_ARGUMENTS: Final = (
    "Tensor logits, Tensor target, Tensor? weight, Tensor? sample_weight, Tensor? normalizer, "
    "int axis, int? ignore_index, int reduction, float label_smoothing, float temperature, "
    "float? softcap, float z_loss"
)
_library = torch.library.Library("fused_xent", "DEF")
_library.define(f"loss(bool with_entropy, {_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(f"gradient(Tensor upstream, {_ARGUMENTS}) -> Tensor")
_library.impl("loss", _loss_operator, "CPU")
_library.impl("gradient", lambda upstream, *rest: _find_gradient(upstream, *_unpack(rest)), "CPU")
torch.library.register_fake("fused_xent::loss", _fake_loss, lib=_library)
torch.library.register_fake(
    "fused_xent::gradient", lambda _, logits, *rest: torch.empty_like(logits), lib=_library
)
torch.library.register_autograd(
    "fused_xent::loss", _operator_backward, setup_context=_save, lib=_library
)
