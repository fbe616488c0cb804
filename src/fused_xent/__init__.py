"""Softmax fused with cross-entropy: the loss and its gradient in one call."""

from fused_xent._config import show_config
from fused_xent._linear import LinearResult, fused_linear_xent
from fused_xent._loss import cross_entropy, fused_softmax_xent
from fused_xent._problem import Result
from fused_xent._softmax import entropy, log_softmax, logsumexp, softmax
from fused_xent._targets import LabelError
from fused_xent._threads import get_num_threads, set_num_threads
from fused_xent._version import __version__

__all__ = [
    "LabelError",
    "LinearResult",
    "Result",
    "__version__",
    "cross_entropy",
    "entropy",
    "fused_linear_xent",
    "fused_softmax_xent",
    "get_num_threads",
    "log_softmax",
    "logsumexp",
    "set_num_threads",
    "show_config",
    "softmax",
]
