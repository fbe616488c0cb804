"""The loss, with and without its gradient."""

from collections.abc import Iterable

import numpy as np

from fused_xent._api import cuda
from fused_xent._api.batch import Batch, Result
from fused_xent._backends.protocol import Array
from fused_xent._inputs.arrays import as_logits
from fused_xent._inputs.outputs import check_out, empty_like, is_plainly_writable
from fused_xent._inputs.tensors import Data, mark_written, on_gpu, to_library_of
from fused_xent._spec.checks import FINITE, cached, check_number
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import Kind, Reduction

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
    grad_scale: float = 1.0,
    extras: Iterable[str] = (),
    out: Data = None,
    backend: str | None = None,
) -> Result:
    """Return the cross-entropy of softmax(logits) and its gradient with respect to the logits.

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
        grad_scale: Multiplies the gradient alone, before it is rounded.
        extras: Data of "logsumexp", "entropy", "prediction" and "hessian".
        out: Where the gradient goes. `out=logits` works in place.
        backend: "cpp", "numba", "numpy" or "cuda". None takes the fastest present.
    """
    loss = _make_loss(ignore_index, label_smoothing, temperature, softcap, z_loss)
    names = () if type(extras) is tuple and not extras else loss.check_extras(extras)
    if type(logits) is not np.ndarray and on_gpu(logits):
        call = cuda.Call(logits, targets, weight, sample_weight, loss, axis, backend)
        return call.evaluate(reduction, normalizer, call.check_out(out), grad_scale, names)
    reducing = _make_reduction(reduction, normalizer)
    if type(grad_scale) is not float or grad_scale != 1:
        grad_scale = check_number("grad_scale", grad_scale, FINITE)
    x = as_logits("logits", logits)
    batch = Batch(x, targets, weight, sample_weight, loss, axis, backend)
    if out is None:
        grad = empty_like(x)
    elif x is logits and weight is sample_weight is None and is_plainly_writable(out, x, targets):
        grad = out
    else:
        inputs = {
            "logits": logits,
            "targets": targets,
            "weight": weight,
            "sample_weight": sample_weight,
        }
        return _evaluate(batch, reducing, grad_scale, names, logits, out, check_out(out, x, inputs))
    if x is logits and not names:  # There is nothing to convert.
        return Result((batch.evaluate(reducing, grad, grad_scale), grad))
    return _evaluate(batch, reducing, grad_scale, names, logits, out, grad)


def _evaluate(
    batch: Batch,
    reduction: Reduction,
    grad_scale: float,
    extras: tuple[str, ...],
    logits: Data,
    out: Data,
    grad: Array,
) -> Result:
    """Fill `grad`, the memory of `out` if that is given, and answer in the logits' library."""
    found = {name: batch.add_extra(name) for name in extras}
    written = (
        grad
        if grad.dtype.isnative and grad.flags.aligned
        else np.empty_like(grad, batch.logits.dtype)
    )
    loss = batch.evaluate(reduction, written, grad_scale)
    if written is not grad:
        grad[...] = written
    mark_written(out)
    result = Result(
        (to_library_of(logits, loss), to_library_of(logits, grad) if out is None else out)
    )
    for name, array in found.items():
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
    backend: str | None = None,
) -> Data:
    """Return the loss of `fused_softmax_xent` alone. Allocates nothing of the logits' size."""
    loss = _make_loss(ignore_index, label_smoothing, temperature, softcap, z_loss)
    if type(logits) is not np.ndarray and on_gpu(logits):
        call = cuda.Call(logits, targets, weight, sample_weight, loss, axis, backend)
        return call.evaluate(reduction, normalizer).loss
    x = as_logits("logits", logits)
    batch = Batch(x, targets, weight, sample_weight, loss, axis, backend)
    return to_library_of(logits, batch.evaluate(_make_reduction(reduction, normalizer)))
