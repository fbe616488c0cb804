"""Softmax fused with cross-entropy: the loss and its gradient in one call."""

from fused_xent._api.config import show_config
from fused_xent._api.divergence import divergence, fused_softmax_divergence
from fused_xent._api.linear import LinearResult, fused_linear_xent
from fused_xent._api.loss import cross_entropy, fused_softmax_xent
from fused_xent._api.softmax import entropy, log_softmax, logsumexp, softmax
from fused_xent._inputs.outputs import Result
from fused_xent._inputs.targets import LabelError
from fused_xent._runtime.threads import get_num_threads, set_num_threads
from fused_xent._version import __version__

__all__ = [
    "LabelError",
    "LinearResult",
    "Result",
    "__version__",
    "cross_entropy",
    "divergence",
    "entropy",
    "fused_linear_xent",
    "fused_softmax_divergence",
    "fused_softmax_xent",
    "get_num_threads",
    "log_softmax",
    "logsumexp",
    "set_num_threads",
    "show_config",
    "softmax",
]
