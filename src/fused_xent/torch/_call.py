"""The checked arguments of a call, and their form in the signature of an operator."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fused_xent._backends.protocol import Shard
from fused_xent._inputs.axes import Axes
from fused_xent._inputs.targets import check_weight_shapes, holds_labels
from fused_xent._spec import cross_entropy, divergence
from fused_xent._spec.cross_entropy import CrossEntropy
from fused_xent._spec.divergence import Divergence
from fused_xent._spec.reduction import PER_ROW, Reduction
from fused_xent.torch._tensors import widest_type

Number: TypeAlias = Tensor | float
Form: TypeAlias = Literal["cross_entropy", "divergence", "log_probs"]
# The loss or the log-probabilities, and then the extras.
Outputs: TypeAlias = tuple[Tensor, ...]
# A gradient for each output, or None for one that is not used.
Upstreams: TypeAlias = Sequence[Tensor | None]
# What a forward pass leaves for the backward pass, which can also do without.
Kept: TypeAlias = Sequence[Tensor | None]

_DEFAULTS: Final = {
    "cross_entropy": {name: getattr(CrossEntropy, name) for name in cross_entropy.RANGES},
    "divergence": {name: getattr(Divergence, name) for name in divergence.RANGES},
}
# How Call.pack() appears in a signature, where it comes last.
PACKED_CALL: Final = (
    "Tensor[] numbers, str names, str form, int? ignore_index, str reduction, int axis, str extras"
)


class Targets(NamedTuple):
    target: Tensor  # labels, probabilities, or a teacher's logits
    weight: Tensor | None = None
    sample_weight: Tensor | None = None

    def check_shapes(self, axes: Axes, all_classes: int) -> bool:
        """Return whether the targets are labels."""
        check_weight_shapes(self.weight, self.sample_weight, axes, all_classes)
        return holds_labels(tuple(self.target.shape), not self.target.is_floating_point(), axes)


class Call(NamedTuple):
    """What to compute.

    A tracer, a transform or a device can keep a number from being read. It then stays a tensor
    without axes in `tensor_options`, and takes the place of the one in `loss` or `reduction`.
    """

    form: Form
    loss: CrossEntropy | Divergence
    reduction: Reduction
    axis: int
    tensor_options: dict[str, Tensor]
    extras: tuple[str, ...] = ()
    group: ProcessGroup | None = None
    shard: Shard | None = None
    is_scaled: bool = False  # whether `sample_weight` is a constant that stands for a reduction

    def axes(self, logits: Tensor) -> Axes:
        return Axes("input", tuple(logits.shape), self.axis)

    def all_classes(self, axes: Axes) -> int:
        """Those of all shards."""
        return axes.classes if self.shard is None else self.shard.all_classes

    def _numbers(self) -> dict[str, Any]:
        defaults = _DEFAULTS["divergence" if self.form == "divergence" else "cross_entropy"]
        numbers = {name: getattr(self.loss, name) for name in defaults}
        return {name: n for name, n in numbers.items() if not _is_default(n, defaults[name])}

    def _loss_tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensor_options.items() if name != "normalizer"}

    def options(self) -> dict[str, Any]:
        """The numbers of the loss that are turned on. A tensor counts as that."""
        return self._numbers() | {k: t.to(widest_type(t)) for k, t in self._loss_tensors().items()}

    def per_row(self) -> "Call":
        """The call for each row's loss, once the rows' scales stand for this one's reduction."""
        return self._replace(reduction=PER_ROW, tensor_options=self._loss_tensors(), is_scaled=True)

    def read(
        self, all_devices: bool = False, pick: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> "Call":
        """Read and check the tensor options that are on the CPU, or all of them."""
        if not self.tensor_options:
            return self
        left = {k: t for k, t in self.tensor_options.items() if not (all_devices or t.is_cpu)}
        numbers: dict[str, Any] = {
            k: pick(t).item() for k, t in self.tensor_options.items() if k not in left
        }
        normalizer = numbers.pop("normalizer", self.reduction.normalizer)
        loss = dataclasses.replace(self.loss, **numbers)
        reduction = Reduction(self.reduction.kind, normalizer)
        return self._replace(loss=loss, reduction=reduction, tensor_options=left)

    def read_loss(self) -> "Call":
        """Read the tensor options on any device, but for the normalizer."""
        if not (tensors := self._loss_tensors()):
            return self
        left = {k: t for k, t in self.tensor_options.items() if k not in tensors}
        return self._replace(loss=self.per_row().read(all_devices=True).loss, tensor_options=left)

    def pack(self) -> tuple[list[Tensor], str, str, int | None, str, int, str]:
        """Every number becomes a tensor, so that a change to it does not compile anew."""
        numbers = self._numbers()
        if self.reduction.normalizer is not None:
            numbers["normalizer"] = self.reduction.normalizer
        numbers = numbers | self.tensor_options
        tensors, names = [_as_tensor(number) for number in numbers.values()], " ".join(numbers)
        index, extras = self.loss.ignore_index, " ".join(self.extras)
        return tensors, names, self.form, index, self.reduction.kind, self.axis, extras

    @staticmethod
    def unpack(
        numbers: list[Tensor],
        names: str,
        form: Form,
        ignore_index: int | None,
        reduction: str,
        axis: int,
        extras: str,
    ) -> "Call":
        options = dict(zip(names.split(), numbers, strict=True))
        loss = Divergence() if form == "divergence" else CrossEntropy(ignore_index)
        reducing = Reduction(reduction, 1.0 if "normalizer" in options else None)
        return Call(form, loss, reducing, axis, options, tuple(extras.split()))


def _is_default(value: float | None, default: float | None) -> bool:
    """A number that torch.compile keeps symbolic is not, which saves it a guard."""
    is_off = value is None if default is None else value == default
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(is_off)
    return is_off


def _as_tensor(number: Number) -> Tensor:
    if isinstance(number, Tensor):
        return number.detach()
    return torch.ones((), dtype=torch.float64, device="cpu") * number
