"""Next-token loss, with the arguments that Transformers passes."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fused_xent.torch import cross_entropy, linear_cross_entropy
from fused_xent.transformers._pending import PendingLogits


def causal_lm_loss(
    logits: Tensor | PendingLogits,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """A replacement for `ForCausalLMLoss`: `model.loss_function = causal_lm_loss`."""
    if shift_labels is None:
        # Shifting the labels, not the logits, leaves the gradient in one piece.
        labels = labels if labels.is_floating_point() else labels.long()
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    rows = logits.hidden if isinstance(logits, PendingLogits) else logits
    target = shift_labels.reshape(rows.shape[:-1]).to(rows.device)
    options: dict[str, Any] = {"ignore_index": ignore_index, "normalizer": num_items_in_batch}
    if isinstance(logits, PendingLogits):
        head = logits.head
        return linear_cross_entropy(
            rows, head.weight, target, linear_bias=head.bias, softcap=logits.softcap(), **options
        )
    return cross_entropy(logits, target, axis=-1, **options)
