"""Each loss as a row protocol. None of them knows of autograd, chunks or tracing."""

from typing import Final

from fused_xent.torch._call import Form
from fused_xent.torch._losses.cross_entropy import CrossEntropyLoss
from fused_xent.torch._losses.divergence import DivergenceLoss
from fused_xent.torch._losses.log_probs import LogProbs
from fused_xent.torch._losses.protocol import Loss

LOSSES: Final[dict[Form, Loss]] = {
    "cross_entropy": CrossEntropyLoss(),
    "divergence": DivergenceLoss(),
    "log_probs": LogProbs(),
}
