"""The loss, with and without its gradient."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fused_xent import _threads
from fused_xent._arrays import as_logits, as_real_array, check_out, empty_like
from fused_xent._backends import get_backend
from fused_xent._layout import Layout
from fused_xent._options import Reduction, check_extras, check_options
from fused_xent._problem import (
    GRADIENT,
    INT64,
    LOSS_TYPES,
    NONE,
    Array,
    BadRowError,
    Options,
    Problem,
)
from fused_xent._targets import (
    as_labels,
    as_probabilities,
    as_sample_weight,
    as_weight,
    holds_labels,
    label_error,
)


class Result(tuple[Any, Any]):
    """Unpacks to `(loss, grad)`. Each requested extra is an attribute."""

    logsumexp: Any
    entropy: Any
    prediction: Any
    hessian: Any

    @property
    def loss(self) -> Any:
        return self[0]

    @property
    def grad(self) -> Any:
        return self[1]


def fused_softmax_xent(
    logits: Any,
    targets: Any,
    *,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    grad_scale: float = 1.0,
    extras: Iterable[str] = (),
    out: Any = None,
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
        extras: Any of "logsumexp", "entropy", "prediction" and "hessian".
        out: Where the gradient goes. `out=logits` works in place.
        backend: "cpp", "numba" or "numpy". None takes the fastest present.
    """
    options = check_options(
        ignore_index,
        label_smoothing,
        reduction,
        normalizer,
        temperature,
        softcap,
        z_loss,
        grad_scale,
    )
    names = () if type(extras) is tuple and not extras else check_extras(extras, options)
    return solve(logits, targets, weight, sample_weight, axis, options, True, names, out, backend)


def cross_entropy(
    logits: Any,
    targets: Any,
    *,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
    axis: int = -1,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> Any:
    """Return the loss of `fused_softmax_xent` alone. Allocates nothing of the logits' size."""
    options = check_options(
        ignore_index, label_smoothing, reduction, normalizer, temperature, softcap, z_loss
    )
    return solve(logits, targets, weight, sample_weight, axis, options, False, (), None, backend)[0]


def solve(
    logits: Any,
    targets: Any,
    weight: Any,
    sample_weight: Any,
    axis: int,
    options: Options,
    with_gradient: bool,
    extras: tuple[str, ...] = (),
    out: Any = None,
    backend: str | None = None,
) -> Result:
    """Check the arrays, run a backend, and give the results the caller's axes."""
    engine = get_backend(backend)
    x = as_logits("logits", logits)
    layout = Layout("logits", x, axis)
    y = as_real_array("targets", targets)
    labels = probabilities = None
    backend_options = options
    if holds_labels(y.shape, y.dtype.kind in "iub", layout):
        labels, backend_options = as_labels(y, layout, options)
    else:
        probabilities = as_probabilities(y, layout)

    grad = destination = None
    if out is not None:
        inputs = {
            "logits": logits,
            "targets": targets,
            "weight": weight,
            "sample_weight": sample_weight,
        }
        destination = check_out(out, x, inputs)
        if destination.dtype.isnative and destination.flags.aligned:
            grad = destination
    if with_gradient and grad is None:
        grad = empty_like(x)

    loss_type = LOSS_TYPES[x.dtype]
    row_loss = np.empty(layout.rows, loss_type) if options.reduction == NONE else None
    problem = Problem(
        layout.matrix(x),
        labels,
        probabilities,
        None if weight is None else as_weight(weight, layout),
        None if sample_weight is None else as_sample_weight(sample_weight, layout),
        backend_options,
        GRADIENT,
        None if grad is None else layout.matrix(grad),
        None,
        row_loss,
    )
    if extras:
        problem, extra_results = _with_extras(problem, extras, x, layout)
    try:
        loss = engine.evaluate(problem, _threads.count)
    except BadRowError as bad:
        raise label_error(y, bad.args[0], layout, options) from None

    if destination is not None and destination is not grad:
        destination[...] = grad
    result = Result(
        (
            loss_type.type(loss) if row_loss is None else layout.per_row(row_loss),
            grad if out is None else out,
        )
    )
    for name in extras:
        array = extra_results[name]
        setattr(result, name, array if name == "hessian" else layout.per_row(array))
    return result


def _with_extras(
    problem: Problem, extras: tuple[str, ...], logits: Array, layout: Layout
) -> tuple[Problem, dict[str, Array]]:
    arrays: dict[str, Any] = {
        name: np.empty(layout.rows, INT64 if name == "prediction" else LOSS_TYPES[logits.dtype])
        for name in extras
        if name != "hessian"
    }
    problem = problem._replace(**arrays)
    if "hessian" in extras:
        arrays["hessian"] = empty_like(logits)
        problem = problem._replace(hessian=layout.matrix(arrays["hessian"]))
    return problem, arrays
