"""The checked arguments of a call, and their form in the signature of an operator."""

import dataclasses
from collections.abc import Callable
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from fused_xent._backends.protocol import Shard
from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import check_weight_shapes, holds_labels
from fused_xent._spec.checks import cached, check_constant, check_integer
from fused_xent._spec.cross_entropy import RANGES, CrossEntropy
from fused_xent._spec.reduction import PER_ROW, Reduction
from fused_xent.torch import _route

Number: TypeAlias = Tensor | float

_FLOATS: Final = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LOSS_FIELDS: Final = tuple(field.name for field in dataclasses.fields(CrossEntropy))
_DEFAULTS: Final = {name: getattr(CrossEntropy, name) for name in RANGES}


class Targets(NamedTuple):
    target: Tensor
    weight: Tensor | None = None
    sample_weight: Tensor | None = None

    def check_shapes(self, axes: Axes, all_classes: int) -> bool:
        """Return whether the targets are labels."""
        check_weight_shapes(self.weight, self.sample_weight, axes, all_classes)
        return holds_labels(tuple(self.target.shape), not self.target.is_floating_point(), axes)


class Call(NamedTuple):
    """What to compute. An option in `unread` takes the place of the one in `loss` or `reduction`.

    Those are tensors without axes that a tracer, a transform or a device keeps from being read.
    """

    loss: CrossEntropy
    reduction: Reduction
    axis: int
    unread: dict[str, Tensor]
    group: ProcessGroup | None = None
    shard: Shard | None = None

    def number(self, name: str) -> Any:
        """An option of the loss, as a number or a tensor."""
        if name not in self.unread:
            return getattr(self.loss, name)
        return self.unread[name].to(widest_type(self.unread[name]))

    def uses(self, name: str) -> bool:
        return name in self.unread or not is_default(getattr(self.loss, name), _DEFAULTS[name])

    def read(
        self, all_devices: bool = False, pick: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> "Call":
        """Read and check the unread options that are on the CPU, or all of them."""
        if not self.unread:
            return self
        kept = {k: t for k, t in self.unread.items() if not (all_devices or t.is_cpu)}
        numbers: dict[str, Any] = {
            k: pick(t).item() for k, t in self.unread.items() if k not in kept
        }
        reduction = Reduction(
            self.reduction.kind, numbers.pop("normalizer", self.reduction.normalizer)
        )
        loss = dataclasses.replace(self.loss, **numbers)
        return self._replace(loss=loss, reduction=reduction, unread=kept)

    def pack(self) -> tuple[list[Tensor], str, int | None, str, int]:
        """Every number becomes a tensor, so that a change to it does not compile anew."""
        numbers = {name: getattr(self.loss, name) for name in RANGES if self.uses(name)}
        if self.reduction.normalizer is not None:
            numbers["normalizer"] = self.reduction.normalizer
        tensors = {k: number_as_tensor(self.unread.get(k, v)) for k, v in numbers.items()}
        names = " ".join(tensors)
        return list(tensors.values()), names, self.loss.ignore_index, self.reduction.kind, self.axis

    @staticmethod
    def unpack(
        numbers: list[Tensor], names: str, ignore_index: int | None, reduction: str, axis: int
    ) -> "Call":
        unread = dict(zip(names.split(), numbers, strict=True))
        reducing = Reduction(reduction, 1.0 if "normalizer" in unread else None)
        return Call(CrossEntropy(ignore_index), reducing, axis, unread)


# A call without options, for classes on the last axis.
EACH_ROW: Final = Call(CrossEntropy(), PER_ROW, -1, {})


def is_default(value: float | None, default: float | None) -> bool:
    """A number that torch.compile keeps symbolic is not, which saves it a guard."""
    is_off = value is None if default is None else value == default
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(is_off)
    return is_off


def number_as_tensor(number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number.detach()
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _read_call(axis: int, reduction: str, normalizer: Any, *loss_fields: Any) -> Call:
    fields, unread = dict(zip(LOSS_FIELDS[: len(loss_fields)], loss_fields, strict=True)), {}
    for name in RANGES:
        value = fields.get(name)
        if is_dynamo_compiling() and isinstance(value, np.ndarray):  # It traces NumPy scalars so.
            fields[name] = value = torch.as_tensor(value)
        if isinstance(value, Tensor) and value.ndim == 0 and not _can_read(value):
            check_constant(name, value)
            unread[name] = fields.pop(name).clone()
    if isinstance(normalizer, Tensor):
        if normalizer.numel() != 1:
            raise ValueError(f"normalizer must be one number, got shape {tuple(normalizer.shape)}")
        if _can_read(normalizer) and not _route.needs_grad(normalizer):
            normalizer = normalizer.item()
        else:
            unread["normalizer"], normalizer = normalizer.reshape(()).clone(), 1.0
    loss, axis = CrossEntropy(**fields), check_integer("axis", axis)
    return Call(loss, Reduction(reduction, normalizer), axis, unread)


def _can_read(tensor: Tensor) -> bool:
    return _route.on_host(tensor) and _route.is_concrete(tensor)


_known_call: Final = cached(_read_call)


def read_call(*arguments: object) -> Call:
    """Takes the axis, the reduction, the normalizer, and then the arguments of CrossEntropy."""
    return (_read_call if is_dynamo_compiling() else _known_call)(*arguments)  # type: ignore[arg-type]


def check_floats(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.dtype not in _FLOATS:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {got}")


def check_reals(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.dtype.is_complex:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a tensor of real numbers, got {got}")


def read_targets(target: Tensor, weight: Tensor | None, sample_weight: Tensor | None) -> Targets:
    if type(target) is not Tensor or target.dtype.is_complex:
        check_reals("target", target)
        target = _route.as_plain(target)
    if weight is not None:
        check_reals("weight", weight)
        weight = _route.as_plain(weight)
    if sample_weight is not None:
        check_reals("sample_weight", sample_weight)
        sample_weight = _route.as_plain(sample_weight)
    return Targets(target, weight, sample_weight)


def loss_type(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def widest_type(tensor: Tensor) -> torch.dtype:
    """MPS and some other devices have no float64."""
    return torch.float64 if tensor.device.type in ("cpu", "cuda") else torch.float32
