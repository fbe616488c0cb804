"""Reads and checks what a caller passes."""

import functools
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_xent._inputs.axes import Axes
from fused_xent._spec.checks import are_plain, check_constant, check_integer
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import Reduction
from fused_xent.torch import _private
from fused_xent.torch._call import Call, Form, Targets
from fused_xent.torch._tensors import as_plain, is_concrete, on_host

_FLOATS: Final = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_floats(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {got}")


def read_reals(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype.is_complex:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a tensor of real numbers, got {got}")
    return value if type(value) is Tensor else as_plain(value)


def read_targets(target: Tensor, weight: Tensor | None, sample_weight: Tensor | None) -> Targets:
    return Targets(
        read_reals("target", target),
        None if weight is None else read_reals("weight", weight),
        None if sample_weight is None else read_reals("sample_weight", sample_weight),
    )


def read_index(index: Tensor, axes: Axes) -> Targets:
    index = read_reals("index", index)
    has_several = index.ndim == len(axes.shape)
    shape = tuple(index.shape[:-1] if has_several else index.shape)
    if not _private.is_jit_tracing() and (
        shape != axes.batch_shape or (has_several and not index.shape[-1])
    ):
        raise ValueError(
            f"index must have shape {axes.batch_shape}, or that and one more axis of tokens, "
            f"got {tuple(index.shape)}"
        )
    return Targets(index.detach() if index.requires_grad else index)


def read_teacher(tensor: Tensor) -> Tensor:
    """A teacher often runs under `inference_mode`, whose tensors autograd refuses to keep."""
    is_refused = torch.is_grad_enabled() and is_concrete(tensor) and tensor.is_inference()
    return tensor.clone() if is_refused else as_plain(tensor)


def read_mask(sample_weight: Tensor | None) -> Tensor | None:
    """A divergence's mask often comes from the teacher's mode, or is a buffer that is reused."""
    return None if sample_weight is None else read_reals("sample_weight", sample_weight).clone()


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def _can_read(number: Tensor) -> bool:
    if not on_host(number) or _private.is_traced() or _private.is_mapped(number):
        return False
    return not _private.may_have_derivative(number)


def _read_call(
    form: Form, axis: int = -1, reduction: str = "none", normalizer: Any = None, **fields: Any
) -> Call:
    tensor_options = {}
    for name, value in list(fields.items()):
        if is_dynamo_compiling() and isinstance(value, np.ndarray):  # It traces NumPy scalars so.
            fields[name] = value = torch.as_tensor(value)
        is_number = isinstance(value, Tensor) and value.ndim == 0 and name != "ignore_index"
        if is_number and not _can_read(value):
            check_constant(name, value)
            tensor_options[name] = fields.pop(name).clone()
    if isinstance(normalizer, Tensor):
        if normalizer.numel() != 1:
            raise ValueError(f"normalizer must be one number, got shape {tuple(normalizer.shape)}")
        if _can_read(normalizer):
            normalizer = normalizer.item()
        else:
            tensor_options["normalizer"], normalizer = normalizer.reshape(()).clone(), 1.0
    loss = Divergence(**fields) if form == "divergence" else CrossEntropy(**fields)
    axis = check_integer("axis", axis)
    return Call(form, loss, Reduction(reduction, normalizer), axis, tensor_options)


@functools.lru_cache(typed=True)
def _read_plain_call(form: Form, **options: Any) -> Call:
    if not are_plain(options.values()):
        raise TypeError  # A cache keeps no exception, and so no tensor.
    return _read_call(form, **options)


def read_call(form: Form, options: dict[str, Any]) -> Call:
    """`options` has the keywords of the loss, and any of axis, reduction and normalizer."""
    if not is_dynamo_compiling():
        try:
            return _read_plain_call(form, **options)
        except TypeError:
            pass
    return _read_call(form, **options)
