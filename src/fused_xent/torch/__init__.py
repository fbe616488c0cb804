"""Drop-in losses for PyTorch."""

from fused_xent.torch._divergence import divergence, linear_divergence
from fused_xent.torch._linear import linear_cross_entropy
from fused_xent.torch._linear_log_probs import linear_token_log_probs
from fused_xent.torch._log_probs import token_log_probs
from fused_xent.torch._loss import cross_entropy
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
