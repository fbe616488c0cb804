"""From a caller's arrays to a backend and back. The options are already checked."""

from typing import Any

import numpy as np

from fused_xent import _threads
from fused_xent._arrays import as_logits, as_real_array, check_out, empty_like
from fused_xent._backends import get_backend
from fused_xent._layout import Layout
from fused_xent._problem import (
    GRADIENT,
    INT64,
    LOSS_TYPES,
    MEAN,
    NONE,
    Array,
    BadRowError,
    Options,
    Problem,
    Result,
)
from fused_xent._solve_gpu import solve_on_gpu
from fused_xent._targets import (
    as_labels,
    as_probabilities,
    as_sample_weight,
    as_weight,
    holds_labels,
    label_error,
    match_ignore_index,
)
from fused_xent._tensors import like, mark_written, on_gpu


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
    owns_out: bool = False,
    threads: int | None = None,
) -> Result:
    """With `owns_out`, `out` is an array made for this call, and is not checked."""
    if type(logits) is not np.ndarray and on_gpu(logits):
        return solve_on_gpu(
            logits,
            targets,
            weight,
            sample_weight,
            axis,
            options,
            with_gradient,
            extras,
            out,
            backend,
            owns_out,
        )
    engine = get_backend(backend)
    x = as_logits("logits", logits)
    layout = Layout("logits", x, axis)
    grad = destination = None
    if owns_out:
        grad = out
    elif out is not None:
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
    problem = _describe(x, layout, targets, weight, sample_weight, options, grad, row_loss)
    if extras:
        problem, extra_results = _with_extras(problem, extras, x, layout)
    try:
        loss: Any = engine.evaluate(problem, threads or _threads.count)
    except BadRowError as bad:
        raise label_error(targets, bad.args[0], layout, options) from None

    if destination is not None:
        if destination is not grad:
            destination[...] = grad
        mark_written(out)
    loss = loss_type.type(loss) if row_loss is None else layout.per_row(row_loss)
    if x is not logits:
        loss, grad = like(logits, loss), like(logits, grad if out is None else None)
    result = Result((loss, grad if out is None else out))
    for name in extras:
        array = extra_results[name]
        setattr(result, name, like(logits, array if name == "hessian" else layout.per_row(array)))
    return result


def find_denominator(
    shape: tuple[int, ...],
    targets: Any,
    weight: Any,
    sample_weight: Any,
    axis: int,
    options: Options,
    backend: str | None = None,
) -> float:
    """Check the targets and weights for logits of this shape, and return what divides the sum."""
    x = np.broadcast_to(np.float32(0), shape)
    layout = Layout("logits", x, axis)
    problem = _describe(x, layout, targets, weight, sample_weight, options, None, None)
    try:
        found = get_backend(backend).denominator(problem, _threads.count)
    except BadRowError as bad:
        raise label_error(targets, bad.args[0], layout, options) from None
    if options.reduction != MEAN:
        return 1.0
    return found if options.normalizer is None else options.normalizer


def _describe(
    x: Array,
    layout: Layout,
    targets: Any,
    weight: Any,
    sample_weight: Any,
    options: Options,
    grad: Array | None,
    row_loss: Array | None,
) -> Problem:
    y = as_real_array("targets", targets)
    labels = probabilities = None
    if holds_labels(y.shape, y.dtype.kind in "iub", layout):
        labels, options = as_labels(y, layout), match_ignore_index(y.dtype, options)
    else:
        probabilities = as_probabilities(y, layout)
    return Problem(
        layout.matrix(x),
        labels,
        probabilities,
        None if weight is None else as_weight(weight, layout),
        None if sample_weight is None else as_sample_weight(sample_weight, layout),
        options,
        GRADIENT,
        None if grad is None else layout.matrix(grad),
        None,
        row_loss,
    )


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
