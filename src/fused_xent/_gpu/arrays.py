"""The array calls of the top level, for arrays on a GPU.

Each is a graph break of torch.compile, which would otherwise try to compile the kernels itself.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fused_xent._backends.protocol import SoftmaxForm
from fused_xent._gpu.dlpack import as_tensor, in_library_of, is_reversed, memory_of
from fused_xent._inputs.axes import Axes, Axis, class_axes
from fused_xent._inputs.outputs import Result, check_out
from fused_xent._inputs.targets import check_teacher_shape
from fused_xent._inputs.tensors import Data, is_jax, mark_written, on_gpu
from fused_xent._spec.checks import FINITE, check_number
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import PER_ROW, Reduction
from fused_xent.torch._arguments import check_floats
from fused_xent.torch._call import Call, Form, Number, Outputs, Targets
from fused_xent.torch._kernels import operations, self_check, triton
from fused_xent.torch._linear.chunks import sweep
from fused_xent.torch._linear.layer import Layer, Operands, Plan
from fused_xent.torch._tensors import loss_type


def _read_logits(name: str, given: Data) -> Tensor:
    logits = as_tensor(name, given)
    check_floats(name, logits)
    if not (logits.is_cuda or (logits.is_cpu and triton.is_interpreted())):
        raise ValueError(
            f"{name} on {logits.device} cannot run on Triton, which serves NVIDIA and AMD GPUs, "
            "and the CPU only under TRITON_INTERPRET=1"
        )
    return logits


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.double()


def _require(check: self_check.Check, logits: Tensor) -> None:
    if reason := check.failure(logits.device):
        raise ValueError(f"this call needs Triton, but {reason}")


class Arrays:
    """The arguments of a loss, as tensors on the logits' device."""

    @torch.compiler.disable
    def __init__(
        self,
        backend: str | None,
        logits: Data,
        targets: Data,
        weight: Data,
        sample_weight: Data,
        name: str = "logits",
    ) -> None:
        self._needs_triton = backend == "triton"
        self._given, self._x = logits, _read_logits(name, logits)
        self._targets = Targets(
            self._tensor("targets", targets),
            None if weight is None else self._tensor("weight", weight),
            None if sample_weight is None else self._tensor("sample_weight", sample_weight),
        )

    def _evaluate(self, call: Call, grad: Tensor | None = None, scale: Number = 1.0) -> Outputs:
        check, needs_triton = self_check.of_triton(call), self._needs_triton or bool(call.extras)
        if needs_triton:
            _require(check, self._x)
        kernel = triton if needs_triton or check.passes(self._x.device) else operations
        return kernel.evaluate(self._x, self._targets, call, grad, scale, False)[0]  # type: ignore[no-any-return]

    def _tensor(self, name: str, value: Data) -> Tensor:
        return as_tensor(name, value, self._x.device)

    def _on_device(self, name: str, value: Data) -> Tensor | None:
        """A number on a GPU stays there, since reading it would stall the device."""
        if not on_gpu(value):
            return None
        if value.ndim:
            raise ValueError(f"{name} must be one number, got shape {tuple(value.shape)}")
        return as_tensor(name, value).to(self._x.device)

    def _call(
        self, loss: CrossEntropy | Divergence, axis: int, reduction: str, normalizer: Data
    ) -> Call:
        form: Form = "cross_entropy"
        if isinstance(loss, Divergence):
            form, teacher = "divergence", self._targets.target
            check_teacher_shape("teacher_logits", teacher, self._x)
            self._targets = self._targets._replace(target=_as_floats(teacher))
        if (tensor := self._on_device("normalizer", normalizer)) is None:
            return Call(form, loss, Reduction(reduction, normalizer), axis, {})
        return Call(form, loss, Reduction(reduction, 1.0), axis, {"normalizer": tensor})

    def _scale(self, grad_scale: Data) -> Number:
        tensor = self._on_device("grad_scale", grad_scale)
        return check_number("grad_scale", grad_scale, FINITE) if tensor is None else tensor

    def _check_out(self, out: Data) -> Tensor:
        is_host_array = isinstance(out, np.ndarray) and not on_gpu(self._given)
        if is_jax(out) or not (is_host_array or on_gpu(out) or type(out) is type(self._given)):
            raise TypeError(f"out must be a writable array on {self._x.device}, got {type(out)}")
        if isinstance(out, Tensor) and out.is_neg():
            raise ValueError("out must be plain memory, got a tensor with the negative bit set")
        tensor = self._tensor("out", out)
        inputs = zip(
            ("logits", "targets", "weight", "sample_weight"), (self._x, *self._targets), strict=True
        )
        memories = {name: memory_of(t) for name, t in inputs if t is not None}
        check_out(out if is_host_array else memory_of(tensor), memory_of(self._x), memories)
        return tensor

    @torch.compiler.disable
    def loss(
        self, loss: CrossEntropy | Divergence, axis: int, reduction: str, normalizer: Data
    ) -> Data:
        call = self._call(loss, axis, reduction, normalizer)
        return in_library_of(self._given, self._evaluate(call)[0])

    @torch.compiler.disable
    def fused(
        self,
        loss: CrossEntropy | Divergence,
        axis: int,
        reduction: str,
        normalizer: Data,
        grad_scale: Data,
        extras: tuple[str, ...],
        out: Data,
    ) -> Result:
        call, scale = self._call(loss, axis, reduction, normalizer), self._scale(grad_scale)
        grad = torch.empty_like(self._x) if out is None else self._check_out(out)
        outputs = self._evaluate(call._replace(extras=extras), grad, scale)
        value, *values = (in_library_of(self._given, t) for t in outputs)
        if out is None:
            out = in_library_of(self._given, grad)
        elif is_reversed(out):
            out[...] = in_library_of(out, grad)
        else:
            mark_written(out)
        result = Result((value, out))
        vars(result).update(zip(extras, values, strict=True))
        return result

    @torch.compiler.disable
    def linear(
        self,
        linear_weight: Data,
        linear_bias: Data,
        loss: CrossEntropy,
        reduction: str,
        normalizer: Data,
        grad_scale: Data,
        chunk_size: int | None,
    ) -> list[Data]:
        weight = _as_floats(self._tensor("linear_weight", linear_weight))
        bias = None if linear_bias is None else _as_floats(self._tensor("linear_bias", linear_bias))
        layer, dtype = (
            Layer(self._x, weight, bias),
            torch.promote_types(self._x.dtype, weight.dtype),
        )
        plan = Plan((dtype, dtype), chunk_size, (True, True, bias is not None, False, False, False))
        call = self._call(loss, -1, reduction, normalizer)
        if self._needs_triton:
            _require(self_check.CROSS_ENTROPY, self._x)
        operands = Operands(layer._replace(input=self._x.to(dtype)), None, self._targets)
        (value,), _, gradients = sweep(operands, call, plan, self._scale(grad_scale))
        return [in_library_of(self._given, value)] + [
            None if t is None or grad is None else in_library_of(self._given, grad.to(t.dtype))
            for t, grad in zip(layer, gradients[:3], strict=True)
        ]


def _join_classes(name: str, x: Tensor, axis: Axis) -> tuple[Tensor, list[int], tuple[int, ...]]:
    """Return `x` with its class axes as the last one, the order of its axes, and the class axes."""
    if not x.ndim and axis is not None:
        raise ValueError(f"{name} must have a class axis, got a scalar")
    axes = class_axes(axis, x.ndim)
    batch = [i for i in range(x.ndim) if i not in axes]
    order = batch + sorted(axes, key=lambda i: -x.stride()[i])
    shape = *(x.shape[i] for i in batch), math.prod(x.shape[i] for i in axes)
    return x.permute(order).reshape(Axes(name, shape, -1).shape), order, axes


def _without_targets(
    rows: Tensor, form: str, out: Tensor | None = None, extras: tuple[str, ...] = ()
) -> Outputs:
    """Return the extras."""
    _require(self_check.CROSS_ENTROPY, rows)
    call = Call("cross_entropy", CrossEntropy(), PER_ROW, -1, {}, extras)
    return triton.evaluate(rows, None, call, out, output=form)[0][1:]


@torch.compiler.disable
def normalise(given: Data, axis: Axis, form: SoftmaxForm) -> Data:
    x = _read_logits("x", given)
    rows, order, _ = _join_classes("x", x, axis)
    out = torch.empty_like(rows)
    _without_targets(rows, form, out)
    out = out.reshape([x.shape[i] for i in order]).permute(np.argsort(order).tolist())
    return in_library_of(given, out)


@torch.compiler.disable
def logsumexp(given: Data, axis: Axis, keepdims: bool) -> Data:
    x = _read_logits("x", given)
    rows, _, axes = _join_classes("x", x, axis)
    (sums,) = _without_targets(rows, "logsumexp", extras=("logsumexp",))
    shape = [1 if i in axes else length for i, length in enumerate(x.shape)]
    return in_library_of(given, sums.reshape(shape) if keepdims else sums)


@torch.compiler.disable
def entropy(given: Data, axis: Axis, unit: float) -> Data:
    """A negative value cannot raise without stalling the device, so it gives NaN."""
    p = _read_logits("p", given)
    logits = _join_classes("p", p, axis)[0].to(torch.float64, copy=True)
    (nats,) = _without_targets(logits.log_(), "softmax", extras=("entropy",))
    return in_library_of(given, (nats / unit).to(loss_type(p)))
