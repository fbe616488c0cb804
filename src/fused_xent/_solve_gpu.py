"""From a caller's CUDA arrays to the CUDA backend and back, with no value read on the host."""

from typing import Any

import numpy as np

from fused_xent._arrays import check_out
from fused_xent._backends import get_cuda
from fused_xent._gpu_arrays import Library
from fused_xent._layout import Axes
from fused_xent._problem import FLOAT64, INT64, LOSS_TYPES, NONE, Options, Problem, Result
from fused_xent._targets import (
    check_sample_weight_shape,
    check_weight_shape,
    holds_labels,
    label_type,
    match_ignore_index,
    probability_type,
)
from fused_xent._tensors import mark_written, on_gpu


def solve_on_gpu(
    logits: Any,
    targets: Any,
    weight: Any,
    sample_weight: Any,
    axis: int,
    options: Options,
    with_gradient: bool,
    extras: tuple[str, ...],
    out: Any,
    backend: str | None,
    owns_out: bool,
) -> Result:
    cuda, library = get_cuda(backend), Library(logits)
    inputs = {
        "logits": logits,
        "targets": targets,
        "weight": weight,
        "sample_weight": sample_weight,
    }
    inputs = {
        name: library.adopt(name, value) for name, value in inputs.items() if value is not None
    }
    x, y = inputs["logits"], inputs["targets"]
    if library.dtype(x) not in LOSS_TYPES:
        x = library.dense(x, FLOAT64)
    axes, loss_type = Axes("logits", tuple(x.shape), axis), LOSS_TYPES[library.dtype(x)]

    labels = probabilities = None
    if holds_labels(tuple(y.shape), library.dtype(y).kind in "iub", axes):
        options = match_ignore_index(library.dtype(y), options)
        labels = library.dense(y, label_type(library.dtype(y)))
    else:
        dtype = probability_type(library.dtype(y))
        probabilities = y if dtype == library.dtype(y) else library.dense(y, dtype)
    if weight is not None:
        check_weight_shape(tuple(inputs["weight"].shape), axes.classes)
        weight = library.dense(inputs["weight"], FLOAT64)
    if sample_weight is not None:
        check_sample_weight_shape(tuple(inputs["sample_weight"].shape), axes)
        sample_weight = library.dense(inputs["sample_weight"], FLOAT64)
    if out is not None and not owns_out:
        if not library.holds(out):
            raise TypeError(
                f"out must be of the logits' library and device, got {type(out).__name__}"
            )
        outlines = {name: library.outline(value) for name, value in inputs.items()}
        check_out(library.outline(library.adopt("out", out)), library.outline(x), outlines)
    scalars = {
        name: library.dense(library.adopt(name, value), FLOAT64)
        for name in ("normalizer", "grad_scale")
        if on_gpu(value := getattr(options, name))
    }
    options = options._replace(**dict.fromkeys(scalars, 1.0))  # type: ignore[arg-type]

    grad = library.empty_like(x) if with_gradient and out is None else out
    per_row = options.reduction == NONE
    loss = library.empty(axes.batch_shape if per_row else (), loss_type)
    found = {
        name: library.empty_like(x)
        if name == "hessian"
        else library.empty(axes.batch_shape, INT64 if name == "prediction" else loss_type)
        for name in extras
    }
    workspace = library.empty((int(np.prod(axes.batch_shape)) + cuda.PARTIAL_SUMS + 1,), FLOAT64)

    def matrix(array: Any) -> Any:
        return None if array is None else np.moveaxis(library.outline(array), axes.axis, -1)

    problem = Problem(
        matrix(x),
        library.outline(labels),
        matrix(probabilities),
        library.outline(weight),
        library.outline(sample_weight),
        options,
        out=matrix(grad),
        row_loss=library.outline(loss) if per_row else None,
        **{
            name: (matrix if name == "hessian" else library.outline)(array)
            for name, array in found.items()
        },
    )
    others = workspace, loss, scalars.get("normalizer"), scalars.get("grad_scale")
    cuda.enqueue(problem, *library.place(), *map(library.outline, others))
    mark_written(out)
    result = Result((loss, grad))
    vars(result).update(found)
    return result
