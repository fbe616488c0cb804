"""Training a causal language model without its logits.

The model's own forward pass runs unchanged. Only its head is made to return a stand-in, which the
loss function then evaluates a chunk at a time.
"""

import functools
from typing import Any, Final, TypeVar

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from fused_xent.transformers._loss import causal_lm_loss
from fused_xent.transformers._pending import PendingLogits, UnsupportedModelError

Model = TypeVar("Model", bound=torch.nn.Module)

# These are known before the first step. The stand-in refuses any other change as it happens.
_LOGIT_SCALES: Final = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


def patch(model: Model) -> Model:
    """Make `model` skip its logits whenever it is in training mode and is given `labels=`.

    Its output then has `logits=None`. Raises ValueError for a model whose loss would change.
    """
    given: Any = model
    name = type(model).__name__
    if (
        not hasattr(given, "get_output_embeddings")
        or not given.can_generate()
        or given.config.is_encoder_decoder
    ):
        raise UnsupportedModelError(name, "it is not a causal language model")
    if hasattr(type(model), "get_base_model"):  # a PEFT wrapper
        patch(given.get_base_model())
        return model
    if given.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        raise UnsupportedModelError(name, "it has a loss_function of its own")
    for scale in _LOGIT_SCALES:
        if getattr(given.config.get_text_config(), scale, None) not in (None, 1):
            raise UnsupportedModelError(name, f"it scales them by {scale}")
    _plain_head(model)

    given.loss_function = causal_lm_loss
    if getattr(model.forward, "func", None) is not _forward:
        # The wrapper keeps the signature, from which Trainer learns what to pass.
        wrapper = functools.partial(_forward, model, model.forward)
        given.forward = functools.update_wrapper(wrapper, model.forward, updated=())
    return model


def _plain_head(model: Any) -> torch.nn.Linear:
    head, name = model.get_output_embeddings(), type(model).__name__
    if type(head) is not torch.nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise UnsupportedModelError(name, f"its head is a {kind}, not a plain torch.nn.Linear")
    hooks = (
        head._forward_hooks,
        head._forward_pre_hooks,
        head._backward_hooks,
        head._backward_pre_hooks,
    )
    if any(hooks) or "forward" in vars(head):
        raise UnsupportedModelError(name, "its head has hooks")
    return head


def _forward(model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        not model.training
        or kwargs.get("labels") is None
        or model.loss_function is not causal_lm_loss
    ):
        return forward(*args, **kwargs)
    head: Any = _plain_head(model)
    head.forward = lambda hidden: PendingLogits(type(model).__name__, hidden, head)
    try:
        output = forward(*args, **kwargs)
    finally:
        del head.forward
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, PendingLogits) else item for item in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, PendingLogits)})
