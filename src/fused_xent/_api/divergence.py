"""The divergence from a teacher, with and without its gradient."""

from fused_xent._api import gpu
from fused_xent._host.pair import Pair
from fused_xent._inputs.arrays import as_logits
from fused_xent._inputs.outputs import Result, check_out, empty_like
from fused_xent._inputs.tensors import Data, mark_written, to_library_of
from fused_xent._spec.checks import FINITE, check_number
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import Kind, Reduction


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

        KL(t || p) = sum(t * log(t / p)), whose gradient is p - t

    Args:
        logits: The student's scores, which the gradient belongs to.
        teacher_logits: The teacher's, of the same shape.
        beta: 0 gives KL(t || p), and 1 gives KL(p || t). In between it is the Jensen-Shannon
            divergence beta KL(t || m) + (1 - beta) KL(p || m), with m = beta t + (1 - beta) p.
        temperature: Divides both sides' logits. The loss is not multiplied by its square.
        softcap: Caps the student's logits, and `teacher_softcap` the teacher's.

    The other options are those of `fused_softmax_xent`.

    >>> from fused_xent import fused_softmax_divergence
    >>> loss, grad = fused_softmax_divergence([0.0, 0.0], [0.0, -float("inf")])
    >>> print(f"{loss:.4f}", grad.round(4).tolist())
    0.6931 [-0.5, 0.5]
    """
    loss = Divergence(beta, temperature, softcap, teacher_softcap)
    if gpu.is_needed(logits, backend):
        arrays = gpu.calls(backend).Arrays(backend, logits, teacher_logits, None, sample_weight)
        result: Result = arrays.fused(loss, axis, reduction, normalizer, grad_scale, (), out)
        return result
    x, reducing = as_logits("logits", logits), Reduction(reduction, normalizer)
    pair = Pair(x, teacher_logits, sample_weight, loss, axis, backend)
    inputs = {"logits": logits, "teacher_logits": teacher_logits, "sample_weight": sample_weight}
    given = None if out is None else check_out(out, x, inputs)
    is_direct = given is not None and given.dtype.isnative and given.flags.aligned
    grad = given if given is not None and is_direct else empty_like(x)
    value = pair.evaluate(reducing, grad, check_number("grad_scale", grad_scale, FINITE))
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
    """Return the loss of `fused_softmax_divergence` alone.

        loss = sum(t * log(t / p)) at beta=0, where p = softmax(logits), t = softmax(teacher_logits)

    >>> from fused_xent import divergence
    >>> print(f"{divergence([0, 1, 2], [2, 0, 0], beta=0.1):.4f}")
    0.1176
    """
    loss = Divergence(beta, temperature, softcap, teacher_softcap)
    if gpu.is_needed(logits, backend):
        arrays = gpu.calls(backend).Arrays(backend, logits, teacher_logits, None, sample_weight)
        return arrays.loss(loss, axis, reduction, normalizer)
    pair = Pair(as_logits("logits", logits), teacher_logits, sample_weight, loss, axis, backend)
    return to_library_of(logits, pair.evaluate(Reduction(reduction, normalizer)))
