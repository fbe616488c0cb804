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

from fused_xent._layout import Axes
from fused_xent._options import check_scale
from fused_xent._problem import NONE, Options, Result
from fused_xent._solve import solve
from fused_xent._tensors import like, on_gpu, prefer_huge_pages, view_of_torch
from fused_xent.torch import _formulas, _tracing

# The logits, target, weight, sample_weight and normalizer. The last three may be None.
Operands = tuple[Any, ...]

# A gradient this small is found on the way forward, in case the upstream gradient is 1.
_EARLY_BYTES: Final = 1 << 20


def as_data(tensor: Tensor | None) -> Any:
    """A tensor as `solve` takes it, whether or not it requires grad."""
    if tensor is None:
        return None
    return tensor.detach() if on_gpu(tensor) else view_of_torch(tensor)


def as_tensor(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else torch.from_numpy(np.asarray(result, order="C"))


def as_scale(tensor: Tensor) -> Any:
    """One number as an option. On a GPU it stays there."""
    return tensor.detach() if on_gpu(tensor) else tensor.item()


def loss(operands: Operands, axis: int, options: Options, with_entropy: bool = False) -> Any:
    """Return the loss, or the loss and the entropy."""
    if _tracing.is_traced():
        results = torch.ops.fused_xent.loss(with_entropy, *operands, *_pack(axis, options))
        return results if with_entropy else results[0]
    logits = operands[0]
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return _find_loss(operands, axis, options, with_entropy)
    return _apply(logits, (operands, axis, options, with_entropy))


def _solve(
    operands: Operands,
    axis: int,
    options: Options,
    with_entropy: bool,
    with_gradient: bool = False,
    out: Tensor | None = None,
) -> Result:
    if operands[4] is not None:
        options = options._replace(normalizer=check_scale("normalizer", as_scale(operands[4])))
    x, y, weight, row_weight = [t if t is None else as_data(t) for t in operands[:4]]
    extras = ("entropy",) * with_entropy
    return solve(
        x, y, weight, row_weight, axis, options, with_gradient, extras, as_data(out), owns_out=True
    )


def _find_loss(operands: Operands, axis: int, options: Options, with_entropy: bool) -> Any:
    result = _solve(operands, axis, options, with_entropy)
    return (
        (as_tensor(result[0]), as_tensor(result.entropy)) if with_entropy else as_tensor(result[0])
    )


def _find_gradient(upstream: Tensor, operands: Operands, axis: int, options: Options) -> Tensor:
    logits, target, weight, row_weight, normalizer = operands
    if upstream.ndim == 0:
        options = options._replace(grad_scale=as_scale(upstream))
    elif row_weight is None:
        row_weight = torch.zeros_like(upstream) if upstream._is_zerotensor() else upstream
    else:
        row_weight = row_weight.reshape(upstream.shape).double()
        row_weight = torch.where(row_weight == 0, 0, row_weight * upstream)
    grad = torch.empty_like(logits)
    if grad.is_cpu:
        prefer_huge_pages(view_of_torch(grad))
    _solve((logits, target, weight, row_weight, normalizer), axis, options, False, out=grad)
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


def _backward(ctx: Any, upstream: Tensor, early: Any = None) -> Any:
    operands, axis, options = ctx.saved_tensors, ctx.axis, ctx.options
    if _tracing.needs_formulas(upstream):

        def formula(logits: Tensor) -> Tensor:
            return _formulas.loss((logits, *operands[1:]), axis, options)

        return gradients_of(formula, operands[:1], (True,), upstream)[0]
    if _tracing.is_traced():
        return torch.ops.fused_xent.gradient(upstream, *operands, *_pack(axis, options))
    if early is not None and upstream.item() == 1:
        return like(upstream, early)
    return _find_gradient(upstream, operands, axis, options)


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[Operands, int, Options, bool]) -> Any:
        operands, ctx.axis, ctx.options, with_entropy = call
        ctx.save_for_backward(*operands)
        ctx.early = None
        if ctx.options.reduction != NONE and logits.nbytes <= _EARLY_BYTES and logits.is_cpu:
            value, ctx.early = _solve(*call, with_gradient=True)
            return as_tensor(value)
        results = _find_loss(*call)
        if with_entropy:
            ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        early, ctx.early = ctx.early, None
        return _backward(ctx, upstream, early), None


# Past the wrapper of Function.apply, which is there for the transforms that never reach this.
_apply: Any = super(torch.autograd.Function, _EagerLoss).apply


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
library = torch.library.Library("fused_xent", "DEF")
library.define(f"loss(bool with_entropy, {_ARGUMENTS}) -> (Tensor, Tensor)")
library.define(f"gradient(Tensor upstream, {_ARGUMENTS}) -> Tensor")
for _device in "CPU", "CUDA":
    library.impl("loss", _loss_operator, _device)
    library.impl(
        "gradient", lambda upstream, *rest: _find_gradient(upstream, *_unpack(rest)), _device
    )
torch.library.register_fake("fused_xent::loss", _fake_loss, lib=library)
torch.library.register_fake(
    "fused_xent::gradient", lambda _, logits, *rest: torch.empty_like(logits), lib=library
)
torch.library.register_autograd(
    "fused_xent::loss", _operator_backward, setup_context=_save, lib=library
)
