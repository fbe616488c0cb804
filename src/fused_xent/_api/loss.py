"""The loss, with and without its gradient."""

from collections.abc import Iterable

import numpy as np

from fused_xent._api import gpu
from fused_xent._backends import evaluate_dense
from fused_xent._host.batch import Batch
from fused_xent._inputs.arrays import as_logits
from fused_xent._inputs.outputs import Result, check_out, empty_like
from fused_xent._inputs.tensors import Data, mark_written, to_library_of
from fused_xent._runtime import threads
from fused_xent._spec.checks import FINITE, cached, check_number
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import Kind, Reduction

_CPP = (None, "cpp")
_make_loss, _make_reduction = cached(CrossEntropy), cached(Reduction)


def fused_softmax_xent(
    logits: Data,
    targets: Data,
    *,
    weight: Data = None,
    sample_weight: Data = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Kind = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    grad_scale: float = 1.0,
    extras: Iterable[str] = (),
    out: Data = None,
    backend: str | None = None,
) -> Result:
    """Return the cross-entropy of softmax(logits) and its gradient with respect to the logits.

        loss = -sum(weight * targets * log(p)), where p = softmax(logits)
        grad = p * sum(weight * targets) - weight * targets, and a label is 1 at its class

    Args:
        logits: Scores, with the classes along `axis`. -inf masks a class.
        targets: A label for each row, or probabilities of the logits' shape.
        weight: A weight for each class.
        sample_weight: A weight for each row. A row of weight 0 is not counted.
        ignore_index: Rows with this label are not counted. None turns it off.
        label_smoothing: The share of the target that is spread evenly over the classes.
        reduction: "mean", "sum", or "none" for each row's loss and the gradient of their sum.
        normalizer: Replaces the mean's denominator.
        axis: The class axis. Every other axis is a batch axis.
        temperature: Divides the logits, after the softcap.
        softcap: Replaces each logit x with softcap * tanh(x / softcap).
        z_loss: Adds z_loss * logsumexp**2 to each row's loss.
        focal_gamma: Multiplies a row's cross-entropy by (1 - p[label])**focal_gamma.
        grad_scale: Multiplies the gradient alone, before it is rounded.
        extras: Any of "logsumexp", "entropy", "prediction" and "hessian".
        out: Where the gradient goes. `out=logits` works in place.
        backend: "cpp", "numba", "numpy" or "triton". None takes the fastest present.

    >>> from fused_xent import fused_softmax_xent
    >>> loss, grad = fused_softmax_xent([[0.0, 0.0], [20.0, 0.0]], [1, 0], reduction="none")
    >>> [f"{x:.3g}" for x in loss]
    ['0.693', '2.06e-09']
    >>> grad[0].round(4).tolist()
    [0.5, -0.5]
    """
    loss = _make_loss(ignore_index, label_smoothing, temperature, softcap, z_loss, focal_gamma)
    names = () if type(extras) is tuple and not extras else loss.check_extras(extras)
    is_plain = type(logits) is np.ndarray and backend in _CPP
    if not is_plain and gpu.is_needed(logits, backend):
        arrays = gpu.calls(backend).Arrays(backend, logits, targets, weight, sample_weight)
        fused: Result = arrays.fused(loss, axis, reduction, normalizer, grad_scale, names, out)
        return fused
    reducing = _make_reduction(reduction, normalizer)
    if type(grad_scale) is not float or grad_scale != 1:
        grad_scale = check_number("grad_scale", grad_scale, FINITE)
    if is_plain and not names:
        grad = empty_like(logits) if out is None else out
        value = evaluate_dense(
            logits,
            targets,
            weight,
            sample_weight,
            loss,
            axis,
            reducing,
            grad,
            grad_scale,
            threads.count,
        )
        if value is not None:
            return Result((value[()], grad))

    x = as_logits("logits", logits)
    batch = Batch(x, targets, weight, sample_weight, loss, axis, backend)
    inputs = {
        "logits": logits,
        "targets": targets,
        "weight": weight,
        "sample_weight": sample_weight,
    }
    given = None if out is None else check_out(out, x, inputs)
    grad = (
        given
        if given is not None and given.dtype.isnative and given.flags.aligned
        else empty_like(x)
    )
    extra_arrays = list(map(batch.add_extra, names))
    value = to_library_of(logits, batch.evaluate(reducing, grad, grad_scale))
    if given is not None and given is not grad:
        given[...] = grad
    mark_written(out)
    result = Result((value, to_library_of(logits, grad) if out is None else out))
    for name, array in zip(names, extra_arrays, strict=True):
        setattr(result, name, to_library_of(logits, array[()]))
    return result


def cross_entropy(
    logits: Data,
    targets: Data,
    *,
    weight: Data = None,
    sample_weight: Data = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Kind = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    focal_gamma: float = 0.0,
    backend: str | None = None,
) -> Data:
    """Return the loss of `fused_softmax_xent` alone. Allocates nothing of the logits' size.

        loss = -sum(weight * targets * log_softmax(logits))

    >>> from fused_xent import cross_entropy
    >>> print(f"{cross_entropy([1.0, 2.0, 3.0], 2):.4f}")
    0.4076
    """
    loss = _make_loss(ignore_index, label_smoothing, temperature, softcap, z_loss, focal_gamma)
    if gpu.is_needed(logits, backend):
        arrays = gpu.calls(backend).Arrays(backend, logits, targets, weight, sample_weight)
        return arrays.loss(loss, axis, reduction, normalizer)
    reducing, value = _make_reduction(reduction, normalizer), None
    if type(logits) is np.ndarray and backend in _CPP:
        value = evaluate_dense(
            logits, targets, weight, sample_weight, loss, axis, reducing, None, 1.0, threads.count
        )
    if value is not None:
        return value[()]
    batch = Batch(as_logits("logits", logits), targets, weight, sample_weight, loss, axis, backend)
    return to_library_of(logits, batch.evaluate(reducing))
