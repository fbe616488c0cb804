"""From a caller's CUDA arrays to the CUDA backend and back, with no value read on the host."""

import math

import numpy as np

from fused_xent._api.batch import Result
from fused_xent._backends import get_cuda
from fused_xent._backends.protocol import FLOAT64, INT64, LOSS_TYPES, Problem
from fused_xent._inputs import targets as checks
from fused_xent._inputs.axes import Axes
from fused_xent._inputs.cuda import Library
from fused_xent._inputs.outputs import check_out
from fused_xent._inputs.tensors import Data, mark_written, numpy_type, on_gpu
from fused_xent._spec.checks import FINITE, check_number
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.reduction import Reduction


class Call:
    def __init__(
        self,
        logits: Data,
        targets: Data,
        weight: Data,
        sample_weight: Data,
        loss: CrossEntropy,
        axis: int,
        backend: str | None = None,
    ) -> None:
        self._cuda, self._library = get_cuda(backend), Library(logits)
        if loss.focal_gamma:
            raise ValueError(f"focal_gamma must be 0 on a GPU, got {loss.focal_gamma}")
        library = self._library
        given = {
            "logits": logits,
            "targets": targets,
            "weight": weight,
            "sample_weight": sample_weight,
        }
        self._inputs = inputs = {k: library.adopt(k, v) for k, v in given.items() if v is not None}
        x, y = inputs["logits"], inputs["targets"]
        self._logits = x if numpy_type(x.dtype) in LOSS_TYPES else library.dense(x, FLOAT64)
        self._axes = axes = Axes("logits", tuple(x.shape), axis)
        self._problem = problem = Problem(self._matrix(self._logits), loss, threads=1)

        dtype = numpy_type(y.dtype)
        if checks.holds_labels(tuple(y.shape), dtype.kind in "iub", axes):
            problem.labels = library.outline(library.dense(y, checks.label_type(dtype)))
            problem.ignore_index = checks.as_int64_label(loss.ignore_index, dtype.kind == "u")
        else:
            read_as = checks.probability_type(dtype)
            problem.probabilities = self._matrix(
                y if read_as == dtype else library.dense(y, read_as)
            )
        checks.check_weight_shapes(
            inputs.get("weight"), inputs.get("sample_weight"), axes, axes.classes
        )
        for name in inputs.keys() & {"weight", "sample_weight"}:
            setattr(problem, name, library.outline(library.dense(inputs[name], FLOAT64)))

    def _matrix(self, array: Data) -> Data:
        return np.moveaxis(self._library.outline(array), self._axes.axis, -1)

    def check_out(self, out: Data) -> Data:
        """Return `out`, or a new array for None."""
        library = self._library
        if out is None:
            return library.empty_like(self._logits)
        if not library.holds(out):
            raise TypeError(
                f"out must be of the logits' library and device, got {type(out).__name__}"
            )
        outlines = {name: library.outline(value) for name, value in self._inputs.items()}
        check_out(
            library.outline(library.adopt("out", out)), library.outline(self._logits), outlines
        )
        return out

    def _on_device(self, name: str, number: Data) -> Data:
        """A number on the GPU stays there unread, since reading it would stall the device."""
        if not (on_gpu(number) and number.ndim == 0):
            return None
        return self._library.outline(
            self._library.dense(self._library.adopt(name, number), FLOAT64)
        )

    def evaluate(
        self,
        reduction: str,
        normalizer: Data,
        grad: Data = None,
        grad_scale: Data = 1.0,
        extras: tuple[str, ...] = (),
    ) -> Result:
        library, problem, batch_shape = self._library, self._problem, self._axes.batch_shape
        divisor = self._on_device("normalizer", normalizer)
        scale = self._on_device("grad_scale", grad_scale)
        problem.divisor = Reduction(reduction, normalizer if divisor is None else 1).divisor
        if scale is None:
            problem.grad_scale = check_number("grad_scale", grad_scale, FINITE)
        if grad is not None:
            problem.out = self._matrix(grad)
        loss_type = LOSS_TYPES[problem.logits.dtype]
        result = Result(
            (library.empty(batch_shape if reduction == "none" else (), loss_type), grad)
        )
        if reduction == "none":
            problem.row_loss = library.outline(result.loss)
        for name in extras:
            if name == "hessian":
                result.hessian = library.empty_like(self._logits)
                problem.hessian = self._matrix(result.hessian)
            else:
                column = library.empty(batch_shape, INT64 if name == "prediction" else loss_type)
                setattr(result, name, column)
                setattr(problem, name, library.outline(column))
        workspace = library.empty((math.prod(batch_shape) + self._cuda.PARTIAL_SUMS + 1,), FLOAT64)
        outputs = library.outline(workspace), library.outline(result.loss)
        self._cuda.enqueue(problem, *library.place(), *outputs, divisor, scale)
        mark_written(grad)
        return result
