"""Next-token loss, with the arguments that Transformers passes."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_xent.torch import cross_entropy
from fused_xent.torch._call import Number
from fused_xent.transformers._alignment import labels_are_aligned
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

        loss = mean(-log_softmax(logits[..., i, :])[labels[..., i + 1]])

    The keywords are those of `fused_xent.torch.cross_entropy`. Bind them with `functools.partial`.

    >>> import torch
    >>> from fused_xent.transformers import causal_lm_loss
    >>> causal_lm_loss(torch.zeros(1, 3, 1000), torch.tensor([[7, 8, 9]]))
    tensor(6.9078)
    """
    if shift_labels is None and labels_are_aligned():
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
        return current.scope.loss("cross_entropy", logits, target, options)  # type: ignore[no-any-return]
    return cross_entropy(logits, target, **options)
