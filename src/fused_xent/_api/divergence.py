"""The divergence from a teacher, with and without its gradient."""

import numpy as np

from fused_xent._api import gpu
from fused_xent._api.batch import Result
from fused_xent._backends import get_backend
from fused_xent._backends.protocol import FLOAT64, LOSS_TYPES, Array, DivergenceProblem
from fused_xent._inputs.arrays import as_logits, as_real_array
from fused_xent._inputs.axes import layout_of
from fused_xent._inputs.outputs import check_out, empty_like
from fused_xent._inputs.targets import check_teacher_shape, check_weight_shapes
from fused_xent._inputs.tensors import Data, mark_written, to_library_of
from fused_xent._runtime import threads
from fused_xent._spec.checks import FINITE, check_number
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import Kind, Reduction


class Pair(DivergenceProblem):
    """The problem of logits that have passed `as_logits`. The rest is checked here."""

    def __init__(
        self, logits: Array, teacher: Data, sample_weight: Data, loss: Divergence, axis: int = -1
    ) -> None:
        self.layout = layout = layout_of("logits", logits, axis)
        teacher = as_logits("teacher_logits", teacher)
        check_teacher_shape("teacher_logits", teacher, logits)
        self.logits, self.teacher = layout.matrix(logits), layout.matrix(teacher)
        self.loss, self.threads = loss, threads.count
        if sample_weight is not None:
            by_row = as_real_array("sample_weight", sample_weight)
            check_weight_shapes(None, by_row, layout, layout.classes)
            self.sample_weight = layout.column(by_row).astype(FLOAT64, copy=False)

    def evaluate(
        self,
        reduction: Reduction,
        grad: Array | None = None,
        scale: float = 1.0,
        backend: str | None = None,
    ) -> Data:
        """Return the loss, and fill `grad` with `scale` times its gradient."""
        layout, loss_type = self.layout, LOSS_TYPES[self.logits.dtype]
        self.divisor, self.grad_scale = reduction.divisor, scale
        self.out = None if grad is None else layout.matrix(grad)
        self.row_loss = np.empty(layout.rows, loss_type) if reduction.per_row else None
        loss = get_backend(backend).diverge(self)
        return loss_type.type(loss) if self.row_loss is None else layout.per_row(self.row_loss)[()]


def fused_softmax_divergence(
    logits: Data,
    teacher_logits: Data,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Data = None,
    reduction: Kind = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    grad_scale: float = 1.0,
    out: Data = None,
    backend: str | None = None,
) -> Result:
    """Return the divergence of the student's softmax p from the teacher's t, and its gradient.

    Args:
        logits: The student's scores, which the gradient belongs to.
        teacher_logits: The teacher's, of the same shape.
        beta: 0 gives KL(t || p), and 1 gives KL(p || t). In between it is the Jensen-Shannon
            divergence beta KL(t || m) + (1 - beta) KL(p || m), with m = beta t + (1 - beta) p.
        temperature: Divides both sides' logits. The loss is not multiplied by its square.
        softcap: Caps the student's logits, and `teacher_softcap` the teacher's.

    The other options are those of `fused_softmax_xent`.
    """
    loss = Divergence(beta, temperature, softcap, teacher_softcap)
    if gpu.serves(logits, backend):
        arrays = gpu.calls(backend).Arrays(backend, logits, teacher_logits, None, sample_weight)
        found: Result = arrays.divergence(loss, axis, reduction, normalizer, grad_scale, out)
        return found
    x, reducing = as_logits("logits", logits), Reduction(reduction, normalizer)
    pair = Pair(x, teacher_logits, sample_weight, loss, axis)
    inputs = {"logits": logits, "teacher_logits": teacher_logits, "sample_weight": sample_weight}
    given = None if out is None else check_out(out, x, inputs)
    is_direct = given is not None and given.dtype.isnative and given.flags.aligned
    grad = given if given is not None and is_direct else empty_like(x)
    value = pair.evaluate(reducing, grad, check_number("grad_scale", grad_scale, FINITE), backend)
    if given is not None and not is_direct:
        given[...] = grad
    mark_written(out)
    return Result(
        (to_library_of(logits, value), to_library_of(logits, grad) if out is None else out)
    )


def divergence(
    logits: Data,
    teacher_logits: Data,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Data = None,
    reduction: Kind = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    backend: str | None = None,
) -> Data:
    """Return the loss of `fused_softmax_divergence` alone."""
    loss = Divergence(beta, temperature, softcap, teacher_softcap)
    if gpu.serves(logits, backend):
        arrays = gpu.calls(backend).Arrays(backend, logits, teacher_logits, None, sample_weight)
        return arrays.divergence(loss, axis, reduction, normalizer).loss
    pair = Pair(as_logits("logits", logits), teacher_logits, sample_weight, loss, axis)
    return to_library_of(logits, pair.evaluate(Reduction(reduction, normalizer), backend=backend))
