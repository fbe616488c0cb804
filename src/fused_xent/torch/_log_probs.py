"""Log-probabilities of given tokens, with the entropy and the prediction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import LabelError
from fused_xent._spec.divergence import Divergence
from fused_xent.torch import _formulas, _labels, _private, _route
from fused_xent.torch._autograd import evaluate
from fused_xent.torch._call import (
    Call,
    Number,
    Targets,
    check_floats,
    check_reals,
    loss_type,
    read_call,
)
from fused_xent.torch._divergence_rows import row_losses


class Tokens(NamedTuple):
    """What is asked of each row."""

    ids: Tensor
    call: Call
    has_several: bool
    with_entropy: bool
    with_prediction: bool

    @staticmethod
    def read(
        index: Tensor, axes: Axes, call: Call, with_entropy: bool, with_prediction: bool
    ) -> "Tokens":
        check_reals("index", index)
        has_several = index.ndim == len(axes.shape)
        shape = tuple(index.shape[:-1] if has_several else index.shape)
        if not _private.is_jit_tracing() and (
            shape != axes.batch_shape or (has_several and not index.shape[-1])
        ):
            raise ValueError(
                f"index must have shape {axes.batch_shape}, or that and one more axis of tokens, "
                f"got {tuple(index.shape)}"
            )
        return Tokens(_route.as_plain(index), call, has_several, with_entropy, with_prediction)

    def scan(self, classes: int) -> _labels.Scan:
        """It takes each token for a row."""
        return _labels.scan(
            Axes("index", (*self.ids.shape, classes), -1), Targets(self.ids), self.call
        )

    def counted(self, classes: int) -> Tensor:
        is_given = self.scan(classes).row_weight != 0
        return is_given.any(-1) if self.has_several else is_given


def token_log_probs(
    logits: Tensor,
    index: Tensor,
    *,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    return_prediction: bool = False,
) -> Any:
    """Return log_softmax(logits / temperature) at `index`, for classes on the last axis.

    `index` has the batch shape, or one more axis for several tokens a row. An ignored index gives
    0. If asked for, each row's entropy and then its argmax follow in a tuple; for a row with only
    ignored indices they are 0 and -1. The log-probabilities and the entropy are differentiable.
    """
    if isinstance(logits, Proxy):
        return _route.call_outside_graph(token_log_probs, logits, locals())
    check_floats("logits", logits)
    call = read_call(-1, "none", None, ignore_index, 0.0, temperature, softcap)
    axes = Axes("logits", tuple(logits.shape), -1)
    tokens = Tokens.read(index, axes, call, return_entropy, return_prediction)
    return as_returned(of_logits, _route.as_plain(logits), tokens)


def as_returned(compute: Callable[..., tuple[Tensor, ...]], *arguments: object) -> Any:
    """A single result comes without a tuple, and an error names the caller's argument."""
    try:
        results = compute(*arguments)
    except LabelError as error:
        raise LabelError(str(error).replace("targets", "index", 1)) from None
    return results if len(results) > 1 else results[0]


def of_logits(logits: Tensor, tokens: Tokens) -> tuple[Tensor, ...]:
    if tokens.has_several:
        log_p, entropy = _several(logits, tokens)
    else:
        loss, entropy = evaluate(logits, Targets(tokens.ids), tokens.call, tokens.with_entropy)
        log_p = 0 - loss
    results = [log_p]
    if entropy is not None:
        needs_graph = _route.needs_grad(logits) and not entropy.requires_grad
        results.append(_with_graph(entropy, logits, tokens) if needs_graph else entropy)
    if tokens.with_prediction:
        results.append(logits.argmax(-1).masked_fill(~tokens.counted(logits.shape[-1]), -1))
    return tuple(results)


def _several(logits: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
    """The kernel takes a row's likeliest token. The others lie below it, so nothing cancels."""
    call, given = tokens.call, tokens.scan(logits.shape[-1])
    assert given.labels is not None
    is_ignored = given.row_weight == 0
    # The gradient has two parts that cancel near a teacher, so they must be summed before rounding.
    logits = logits.to(loss_type(logits)) if _route.needs_grad(logits) else logits
    z = logits.gather(-1, given.labels).masked_fill(is_ignored, 0).to(loss_type(logits))
    best = z.detach().nan_to_num().masked_fill(is_ignored, -torch.inf).argmax(-1, keepdim=True)
    likeliest = _labels.rearrange(tokens.ids, lambda ids: ids.gather(-1, best).squeeze(-1))
    loss, entropy = evaluate(logits, Targets(likeliest), call, tokens.with_entropy)
    z = _formulas.softcap(z, call.number("softcap")) if call.uses("softcap") else z
    gaps = (z - z.gather(-1, best)).masked_fill(given.labels == given.labels.gather(-1, best), 0)
    gaps = gaps.masked_fill(z.isneginf() & gaps.isnan(), 0) / call.number("temperature")
    log_p = gaps * given.label_weight.to(z.dtype) - loss.unsqueeze(-1)
    return log_p.masked_fill(is_ignored, 0), entropy


def _with_graph(entropy: Tensor, logits: Tensor, tokens: Tokens) -> Tensor:
    """The entropy is a constant minus KL(p || uniform), and so has that divergence's gradient."""
    call, scale = tokens.call, -tokens.counted(logits.shape[-1]).to(entropy.dtype)
    loss = Divergence(1.0, call.loss.temperature, call.loss.softcap)
    uniform = logits.new_zeros(logits.shape[-1]).expand(logits.shape)
    return row_losses(logits, uniform, scale, loss, entropy, 1.0, **call.unread)
