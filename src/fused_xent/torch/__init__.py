"""Drop-in losses for PyTorch."""

from fused_xent.torch._functional import (
    cross_entropy,
    divergence,
    linear_cross_entropy,
    linear_divergence,
    linear_token_log_probs,
    token_log_probs,
)
from fused_xent.torch._modules import CrossEntropyLoss, LinearCrossEntropyLoss

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_log_probs",
    "token_log_probs",
]
