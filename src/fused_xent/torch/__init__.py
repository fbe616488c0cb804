"""Drop-in losses for PyTorch."""

from fused_xent.torch._linear import linear_cross_entropy
from fused_xent.torch._loss import cross_entropy, token_log_probs
from fused_xent.torch._modules import CrossEntropyLoss, LinearCrossEntropyLoss

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "cross_entropy",
    "linear_cross_entropy",
    "token_log_probs",
]
