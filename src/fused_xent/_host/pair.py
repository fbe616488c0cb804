"""The way from a student's and a teacher's arrays to a CPU backend."""

import numpy as np

from fused_xent._backends import get_backend
from fused_xent._backends.protocol import FLOAT64, LOSS_TYPES, Array, DivergenceProblem
from fused_xent._inputs.arrays import as_logits, as_real_array
from fused_xent._inputs.axes import layout_of
from fused_xent._inputs.targets import check_teacher_shape, check_weight_shapes
from fused_xent._inputs.tensors import Data
from fused_xent._runtime import threads
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import Reduction


class Pair(DivergenceProblem):
    """The problem of logits that have passed `as_logits`. The rest is checked here."""

    def __init__(
        self,
        logits: Array,
        teacher: Data,
        sample_weight: Data,
        loss: Divergence,
        axis: int = -1,
        backend: str | None = None,
    ) -> None:
        self._backend = get_backend(backend)
        self.layout = layout = layout_of("logits", logits, axis)
        teacher = as_logits("teacher_logits", teacher)
        check_teacher_shape("teacher_logits", teacher, logits)
        self.logits, self.teacher = layout.matrix(logits), layout.matrix(teacher)
        self.loss, self.threads = loss, threads.count
        if sample_weight is not None:
            by_row = as_real_array("sample_weight", sample_weight)
            check_weight_shapes(None, by_row, layout, layout.classes)
            self.sample_weight = layout.column(by_row).astype(FLOAT64, copy=False)

    def evaluate(self, reduction: Reduction, grad: Array | None = None, scale: float = 1.0) -> Data:
        """Return the loss, and fill `grad` with `scale` times its gradient."""
        layout, loss_type = self.layout, LOSS_TYPES[self.logits.dtype]
        self.divisor, self.grad_scale = reduction.divisor, scale
        self.out = None if grad is None else layout.matrix(grad)
        self.row_loss = np.empty(layout.rows, loss_type) if reduction.per_row else None
        loss = self._backend.evaluate_divergence(self)
        return loss_type.type(loss) if self.row_loss is None else layout.per_row(self.row_loss)[()]
