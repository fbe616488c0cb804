"""The tensors of a linear form, and how to sweep over them."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from fused_xent._inputs.axes import Axes
from fused_xent._inputs.linear import check_linear_shapes
from fused_xent.torch._arguments import check_floats
from fused_xent.torch._call import Targets

_NAMES: Final = ("input", "linear_weight", "linear_bias")


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def axes(self, names: Sequence[str] = _NAMES) -> Axes:
        """Check the shapes, and return the axes of the logits."""
        return check_linear_shapes(names, *self)

    def product_type(self, names: Sequence[str] = _NAMES) -> torch.dtype:
        """Check the types, and return that of the products' operands."""
        given = {
            name: t
            for name, t in zip(names, self, strict=True)
            if t is not None or name != names[2]
        }
        for name, tensor in given.items():
            check_floats(name, tensor)
        dtype, device = self.input.dtype, self.input.device.type
        # The compiler of torch 2.9 cannot trace the first question, and needs no answer to it.
        has_autocast = torch.compiler.is_dynamo_compiling() or torch.amp.is_autocast_available(
            device
        )
        is_mixed = has_autocast and torch.is_autocast_enabled(device)
        if is_mixed and dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        for name, tensor in given.items():
            if tensor is not None and tensor.dtype != dtype:
                raise TypeError(f"{name} must have the input's type {dtype}, got {tensor.dtype}")
        return dtype

    def without_undefined(self, is_dropped: Tensor) -> "Layer":
        """NaN in a dropped row must not reach the weight's gradient."""
        x = self.input.masked_fill(is_dropped[..., None] & ~self.input.isfinite(), 0)
        return self._replace(input=x)

    def logits(self, dtype: torch.dtype) -> Tensor:
        """All of them, under autograd."""
        bias = None if self.bias is None else self.bias.to(dtype)
        return torch.nn.functional.linear(self.input.to(dtype), self.weight.to(dtype), bias)


class Operands(NamedTuple):
    """With a teacher, the target is a stand-in of labels, and its logits take that place."""

    student: Layer
    teacher: Layer | None
    targets: Targets

    def layer_tensors(self) -> tuple[Tensor | None, ...]:
        return *self.student, *((None,) * 3 if self.teacher is None else self.teacher)

    def without_undefined(self, is_dropped: Tensor) -> "Operands":
        teacher = None if self.teacher is None else self.teacher.without_undefined(is_dropped)
        return Operands(self.student.without_undefined(is_dropped), teacher, self.targets)

    @staticmethod
    def of(tensors: Sequence[Any]) -> "Operands":
        """From the layers' tensors, followed by the targets."""
        teacher = None if tensors[3] is None else Layer(*tensors[3:6])
        return Operands(Layer(*tensors[:3]), teacher, Targets(*tensors[6:9]))


class Plan(NamedTuple):
    """How a sweep runs, and what it returns beside the outputs."""

    dtypes: tuple[torch.dtype, torch.dtype]  # of the operands of each layer's products
    chunk_size: int | None
    gradients: tuple[bool, ...] = (False,) * 6  # for each of the layers' tensors
    keeps_logits: bool = False
