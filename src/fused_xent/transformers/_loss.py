"""Next-token loss, with the arguments that Transformers passes."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForMaskedLMLoss

from fused_xent.torch import cross_entropy
from fused_xent.torch._call import Number
from fused_xent.transformers._scope import check_label_count, current


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    label_smoothing: Number = 0.0,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    z_loss: Number = 0.0,
    focal_gamma: Number = 0.0,
    **kwargs: Any,
) -> Tensor:
    """A replacement for `ForCausalLMLoss`: `model.loss_function = causal_lm_loss`.

    The keywords are those of `fused_xent.torch.cross_entropy`. Bind them with `functools.partial`.
    """
    if shift_labels is None and _caller_aligns_labels():
        shift_labels = labels
    elif shift_labels is None:
        # Shifting the labels, not the logits, leaves the gradient in one piece.
        labels = labels if labels.is_floating_point() else labels.long()
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    check_label_count(shift_labels, logits)
    target = shift_labels.reshape(logits.shape[:-1]).to(logits.device)
    options: dict[str, Any] = {
        "weight": None if weight is None else weight.to(logits.device),
        "ignore_index": ignore_index,
        "reduction": "mean",
        "normalizer": num_items_in_batch,
        "axis": -1,
        "label_smoothing": label_smoothing,
        "temperature": temperature,
        "softcap": softcap,
        "z_loss": z_loss,
        "focal_gamma": focal_gamma,
    }
    if current.scope is not None:
        return current.scope.cross_entropy(logits, target, options)
    return cross_entropy(logits, target, **options)


def _caller_aligns_labels() -> bool:
    """A model whose own loss does not shift, such as T5Gemma, says so in none of the arguments."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    for _ in range(5):
        if frame is None:
            return False
        if frame.f_code.co_name == "forward" and "self" in frame.f_locals:
            return (
                LOSS_MAPPING.get(getattr(frame.f_locals["self"], "loss_type", ""))
                is ForMaskedLMLoss
            )
        frame = frame.f_back
    return False
