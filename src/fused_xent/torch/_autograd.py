"""The kernel under autograd, for direct calls and as two operators.

The forward pass computes the loss alone, and the backward pass runs the fused kernel with the
upstream gradient folded in. That reads the logits twice, but holds no gradient in between, and
scales it before it is rounded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _formulas, _kernel, _private, _route
from fused_xent.torch._call import PACKED_CALL, Call, Targets, library, loss_type

# Up to this size, a second call of the kernel would make us slower than torch. So the gradient of
# a reduced loss is found on the way forward, and scaled on the way back.
_EARLY_BYTES: Final = 1 << 18


def evaluate(
    logits: Tensor, targets: Targets, call: Call, with_entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the loss, and the entropy if it is asked for."""
    route = _route.choose_route((logits,), targets, call, _kernel.serves(logits, call))
    if route is _route.DIRECT:
        if logits.requires_grad and torch.is_grad_enabled():
            results = _apply(logits, targets, call, with_entropy)
            return results if with_entropy else (results, None)
        return _kernel.evaluate(logits, targets, call, with_entropy=with_entropy)
    if route is _route.OPERATOR:
        loss, entropy = torch.ops.fused_xent.loss(logits, *targets, with_entropy, *call.pack())
        return loss, entropy if with_entropy else None
    entropy = _formulas.entropy(logits, call) if with_entropy else None
    return _formulas.loss(logits, targets, call), entropy


def gradients_of(
    function: Callable[..., Tensor],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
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


def _gradient(
    upstream: Tensor, logits: Tensor, targets: Targets, call: Call, statistics: Tensor | None = None
) -> Tensor:
    grad = _kernel.with_huge_pages(torch.empty_like(logits))
    if not upstream.ndim:
        _kernel.evaluate(logits, targets, call, statistics, grad, upstream)
        return grad
    row_weight = _private.with_memory(upstream).contiguous()
    if targets.sample_weight is not None:
        given = targets.sample_weight.reshape(upstream.shape).double()
        row_weight = torch.where(given == 0, 0, given * upstream)
    _kernel.evaluate(
        logits, Targets(targets.target, targets.weight, row_weight), call, statistics, grad
    )
    return grad


def _backward(
    route: _route.Route,
    call: Call,
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    statistics: Tensor | None = None,
) -> Any:
    targets = Targets(target, weight, sample_weight)
    if route is _route.FORMULAS:
        loss = functools.partial(_formulas.loss, targets=targets, call=call)
        return gradients_of(loss, [logits], [True], upstream)[0]
    if route is _route.OPERATOR:
        return torch.ops.fused_xent.gradient(upstream, logits, *targets, *call.pack())
    return _gradient(upstream, logits, targets, call, statistics)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Targets, call: Call, with_entropy: bool
    ) -> object:
        statistics = None if call.group is None else _kernel.measure_shards(logits, targets, call)
        is_small = logits.nbytes <= _EARLY_BYTES and logits.is_cpu and statistics is None
        is_early = is_small and not call.reduction.per_row
        grad = torch.empty_like(logits) if is_early else None
        results = _kernel.evaluate(logits, targets, call, statistics, grad, None, with_entropy)
        ctx.call, ctx.is_early = call, is_early
        ctx.save_for_backward(grad, logits, *targets, statistics)
        if with_entropy:
            ctx.mark_non_differentiable(results[1])
        return results if with_entropy else results[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad, *saved), route = ctx.saved_tensors, _route.choose_backward_route(upstream, ctx.call)
        if ctx.is_early and route is _route.DIRECT:
            # It is handed over, so a second backward pass computes it anew.
            ctx.is_early, scale = False, upstream.item()
            if scale == 1:
                return grad.data, None, None, None
            # A half type must be scaled before it is rounded, and zeros must stay zeros.
            if grad.itemsize > 2 and math.isfinite(scale):
                return grad.data.mul_(upstream), None, None, None
        return _backward(route, ctx.call, upstream, *saved), None, None, None


_apply: Final = _private.direct_apply(_Loss)


def _loss_operator(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    with_entropy: bool,
    *packed: Any,
) -> tuple[Tensor, Tensor]:
    targets, call = Targets(target, weight, sample_weight), Call.unpack(*packed)
    loss, entropy = _kernel.evaluate(logits, targets, call, with_entropy=with_entropy)
    return loss, loss.new_empty(0) if entropy is None else entropy


def _fake_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    with_entropy: bool,
    *packed: Any,
) -> tuple[Tensor, Tensor]:
    call, dtype = Call.unpack(*packed), loss_type(logits)
    rows = Axes("input", tuple(logits.shape), call.axis).batch_shape
    loss = logits.new_empty(rows if call.reduction.per_row else (), dtype=dtype)
    return loss, logits.new_empty(rows if with_entropy else (0,), dtype=dtype)


def _gradient_operator(
    upstream: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    *packed: Any,
) -> Tensor:
    return _gradient(upstream, logits, Targets(target, weight, sample_weight), Call.unpack(*packed))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.call = Call.unpack(*inputs[5:])
    ctx.save_for_backward(*inputs[:4])
    ctx.mark_non_differentiable(output[1])


def _operator_backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Any, ...]:
    route = _route.choose_backward_route(upstream, ctx.call)
    grad = _backward(route, ctx.call, upstream, *ctx.saved_tensors)
    return grad, *no_gradients(ctx.needs_input_grad[1:])


def no_gradients(needs_input_grad: Sequence[Any]) -> list[Any]:
    return [[None] * len(need) if isinstance(need, list) else None for need in needs_input_grad]


_OPERANDS: Final = "Tensor logits, Tensor target, Tensor? weight, Tensor? sample_weight"
library.define(f"loss({_OPERANDS}, bool with_entropy, {PACKED_CALL}) -> (Tensor, Tensor)")
library.define(f"gradient(Tensor upstream, {_OPERANDS}, {PACKED_CALL}) -> Tensor")
library.impl("loss", _loss_operator, "CompositeExplicitAutograd")
library.impl("gradient", _gradient_operator, "CompositeExplicitAutograd")
torch.library.register_fake("fused_xent::loss", _fake_loss, lib=library)
torch.library.register_fake(
    "fused_xent::gradient", lambda _, logits, *rest: torch.empty_like(logits), lib=library
)
torch.library.register_autograd(
    "fused_xent::loss", _operator_backward, setup_context=_save, lib=library
)
