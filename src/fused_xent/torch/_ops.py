"""The kernel as two torch operators, and its backward pass.

The forward pass computes the loss alone, and the backward pass runs the fused kernel with the
upstream gradient folded in. That reads the logits twice, but holds no gradient in between, and
scales it before it is rounded.
"""

from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fused_xent._layout import Axes
from fused_xent._options import check_number
from fused_xent._problem import NONE, Array, Options
from fused_xent._solve import solve
from fused_xent._tensors import like, prefer_huge_pages, view_of_torch
from fused_xent.torch import _formulas

_PLAIN: Final = (Tensor, torch.nn.Parameter)
# After the axis come the fields of Options up to `z_loss`, less the normalizer.
_ARGUMENTS: Final = (
    "Tensor logits, Tensor target, Tensor? weight, Tensor? sample_weight, Tensor? normalizer, "
    "int axis, int? ignore_index, int reduction, float label_smoothing, float temperature, "
    "float? softcap, float z_loss"
)

_library = torch.library.Library("fused_xent", "DEF")
_library.define(f"loss(bool with_entropy, {_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(f"gradient(Tensor upstream, {_ARGUMENTS}) -> Tensor")


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether vmap, torch.func or forward mode is at work. Those cannot see through a kernel."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def is_plain(*tensors: Tensor | None) -> bool:
    return all(t is None or type(t) in _PLAIN for t in tensors)


def has_kernel(*tensors: Tensor | None) -> bool:
    return all(t is None or (t.is_cpu and type(t) in _PLAIN) for t in tensors)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def loss(
    tensors: tuple[Tensor | None, ...], axis: int, options: Options, with_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """`tensors` are the logits, target, weight, sample_weight and normalizer."""
    return _LOSS(with_entropy, *tensors, axis, *options[:3], *options[4:7])  # type: ignore[no-any-return]


def _options(
    scalars: tuple[Any, ...], normalizer: Tensor | None = None, scale: float = 1.0
) -> Options:
    divisor = None if normalizer is None else check_number("normalizer", normalizer.item())
    return Options(*scalars[:3], divisor, *scalars[3:], scale)  # type: ignore[call-arg]


def _view(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else view_of_torch(tensor)


def _loss(
    with_entropy: bool,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    normalizer: Tensor | None,
    axis: int,
    *scalars: Any,
) -> tuple[Tensor, Tensor]:
    arrays = _view(logits), _view(target), _view(weight), _view(sample_weight)
    result = solve(
        *arrays, axis, _options(scalars, normalizer), False, ("entropy",) if with_entropy else ()
    )
    value = like(logits, result.loss).contiguous()
    return value, like(logits, result.entropy).contiguous() if with_entropy else value.new_empty(0)


def _fake_loss(with_entropy: bool, logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    axis, _, reduction = rest[4:7]
    rows, dtype = Axes("input", tuple(logits.shape), axis).batch_shape, _formulas.loss_type(logits)
    value = logits.new_empty(rows if reduction == NONE else (), dtype=dtype)
    return value, logits.new_empty(rows if with_entropy else (0,), dtype=dtype)


def _gradient(
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    normalizer: Tensor | None,
    axis: int,
    *scalars: Any,
) -> Tensor:
    row_weight, scale = _view(sample_weight), 1.0
    if upstream.ndim == 0:
        scale = upstream.item()
    elif row_weight is None:
        row_weight = view_of_torch(upstream)
    else:
        row_weight = row_weight.reshape(upstream.shape).astype(np.float64)
        row_weight *= np.where(row_weight == 0, 0, view_of_torch(upstream))
    grad = torch.empty_like(logits)
    out = view_of_torch(grad)
    prefer_huge_pages(out)
    options = _options(scalars, normalizer, scale)
    solve(
        _view(logits),
        _view(target),
        _view(weight),
        row_weight,
        axis,
        options,
        True,
        out=out,
        owns_out=True,
    )
    return grad


def _fake_gradient(upstream: Tensor, logits: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(logits)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:6])
    ctx.scalars = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, *others = ctx.saved_tensors
    differentiable = torch.is_grad_enabled()
    if differentiable or is_transformed(upstream):
        with torch.enable_grad():
            # A view keeps the hooks on the logits from firing twice.
            alias = logits.view_as(logits)
            target, weight, sample_weight, normalizer = others
            axis, options = ctx.scalars[0], _options(ctx.scalars[1:])
            value = _formulas.loss(alias, target, weight, sample_weight, normalizer, axis, options)
        (grad,) = torch.autograd.grad(value, alias, upstream, create_graph=differentiable)
    else:
        grad = _GRADIENT(upstream, logits, *others, *ctx.scalars)
    return None, grad, *[None] * (len(others) + len(ctx.scalars))


_library.impl("loss", _loss, "CPU")
_library.impl("gradient", _gradient, "CPU")
torch.library.register_fake("fused_xent::loss", _fake_loss, lib=_library)
torch.library.register_fake("fused_xent::gradient", _fake_gradient, lib=_library)
torch.library.register_autograd("fused_xent::loss", _backward, setup_context=_save, lib=_library)
_LOSS: Final = torch.ops.fused_xent.loss.default
_GRADIENT: Final = torch.ops.fused_xent.gradient.default
