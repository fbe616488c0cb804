"""Log-probabilities from hidden states, without holding the logits."""

import math
from typing import Any, Final

import torch
from torch import Tensor
from torch.fx import Proxy

from fused_xent._api.linear import check_chunk_size
from fused_xent.torch import _kernel, _private, _route
from fused_xent.torch._call import Number, Targets, loss_type, read_call
from fused_xent.torch._chunks import Chunk, Layer, Plan, chunk_size, run_chunks, take
from fused_xent.torch._formulas import gradients_of
from fused_xent.torch._log_probs import Tokens, as_returned, of_logits
from fused_xent.torch._products import chunk_type

# Fewer logits than this do not repay the steps in Python.
_LEAST_PART: Final = 1 << 21


def linear_token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    return_prediction: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """`token_log_probs` of `input @ linear_weight.T + linear_bias`, `chunk_size` rows at a time."""
    if isinstance(input, Proxy) or _route.is_compiling_to_run():
        return _route.call_outside_graph(linear_token_log_probs, input, locals())
    layer = Layer(input, linear_weight, linear_bias)
    plan, axes = Plan(layer.product_type(), check_chunk_size(chunk_size)), layer.axes()
    call = read_call(-1, "none", None, ignore_index, 0.0, temperature, softcap)
    tokens = Tokens.read(index, axes, call, return_entropy, return_prediction)
    if _route.choose_route(layer, Targets(tokens.ids), call, has_kernel=True) is _route.DIRECT:
        return as_returned(_LogProbs.apply, *layer, tokens, plan)
    return as_returned(_unfused, tokens, plan, layer)


def _unfused(tokens: Tokens, plan: Plan, layer: Layer) -> tuple[Tensor, ...]:
    return of_logits(layer.logits(plan.dtype, ~tokens.counted(len(layer.weight))), tokens)


def _flat(tensor: Tensor, layer: Layer) -> Tensor:
    batch_shape = layer.input.shape[:-1]
    return tensor.reshape((math.prod(batch_shape), *tensor.shape[len(batch_shape) :]))


class _LogProbs(torch.autograd.Function):
    """The backward pass computes the logits again, unless they were a single chunk."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tokens, plan: Plan
    ) -> tuple[Tensor, ...]:
        layer, counted = Layer(x, weight, bias), tokens.counted(len(weight))
        results = [x.new_zeros(tokens.ids.shape, dtype=loss_type(x))]
        if tokens.with_entropy:
            results.append(results[0].new_zeros(counted.shape))
        if tokens.with_prediction:
            results.append(torch.full(counted.shape, -1, device=x.device))
            ctx.mark_non_differentiable(results[-1])
        index, size = _flat(tokens.ids, layer), chunk_size(layer, plan, len(weight))

        def evaluate(chunk: Chunk, logits: Tensor, _: Tensor | None) -> None:
            for result, own in zip(
                results, of_logits(logits, tokens._replace(ids=take(index, chunk))), strict=True
            ):
                _flat(result, layer)[chunk] = own

        fits = len(index) <= size and chunk_type(plan.dtype, x.device) == plan.dtype
        keeping = plan._replace(keeps_logits=fits and any(ctx.needs_input_grad))
        with _private.without_autocast():
            logits, _ = run_chunks(layer, keeping, counted.flatten(), size, evaluate)
        ctx.save_for_backward(*layer, tokens.ids, counted, logits)
        ctx.tokens = tokens._replace(ids=torch.empty(0))
        ctx.plan, ctx.has_logits = plan, logits is not None
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, index, counted, kept = ctx.saved_tensors
        layer, needs = Layer(x, weight, bias), ctx.needs_input_grad[:3]
        used = {number: t for number, t in enumerate(upstreams) if t is not None}
        tokens = ctx.tokens._replace(ids=index, with_entropy=1 in used, with_prediction=False)
        if not used:
            return (None,) * 5

        routes = {_route.choose_backward_route(t, tokens.call) for t in used.values()}
        if routes != {_route.DIRECT}:
            grads = gradients_of(
                lambda *given: torch.cat(
                    [_unfused(tokens, ctx.plan, Layer(*given))[n].flatten() for n in used]
                ),
                layer,
                needs,
                torch.cat([t.reshape(-1) for t in used.values()]),
            )
            return *grads, None, None
        index = _flat(index, layer)
        flat = {n: _flat(_private.with_memory(t), layer) for n, t in used.items()}
        is_plain = not (tokens.has_several or tokens.with_entropy)

        def evaluate(chunk: Chunk, logits: Tensor, grad: Tensor | None) -> None:
            assert grad is not None
            if is_plain:
                _kernel.evaluate(
                    logits, Targets(take(index, chunk), None, -flat[0][chunk]), tokens.call, grad
                )
                return
            # Autograd holds several copies of its rows, so it gets a part of the chunk at a time.
            per_row = logits, grad, take(index, chunk), *(t[chunk] for t in flat.values())
            step = max(len(logits) // 8, _LEAST_PART // logits.shape[1], 1)
            for rows, out, ids, *seeds in zip(*(t.split(step) for t in per_row), strict=True):
                with torch.enable_grad():
                    leaf = rows.to(loss_type(rows)).detach().requires_grad_()
                    results = of_logits(leaf, tokens._replace(ids=ids))
                out.copy_(torch.autograd.grad([results[n] for n in flat], leaf, seeds)[0])

        wanted = tuple(name for name, need in zip(Layer._fields, needs, strict=True) if need)
        plan = ctx.plan._replace(gradients=wanted)
        # Kept logits are overwritten by their gradient, so a second backward pass computes them.
        kept, ctx.has_logits = kept.data if ctx.has_logits else None, False
        size = chunk_size(layer, plan, len(weight))
        with _private.without_autocast():
            grads = list(run_chunks(layer, plan, counted.flatten(), size, evaluate, kept, kept)[1])
        return *grads, None, None
