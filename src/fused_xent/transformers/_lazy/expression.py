"""Logits as a formula: linear layers, and steps that treat each row by itself.

Selecting rows of the logits is the same as selecting them in every `Rows` of the formula.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fused_xent.torch._private import linear, without_autocast
from fused_xent.transformers._lazy.watch import Watch


class Rows(NamedTuple):
    """A tensor with the logits' batch axes, and one more. Any other is the same for all rows."""

    tensor: Tensor


class Linear(NamedTuple):
    input: Rows
    weight: Tensor  # a DTensor if the classes are sharded
    bias: Tensor | None
    dtype: torch.dtype  # of the product, as autocast chose it
    watch: Watch


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[object, ...]
    keywords: dict[str, object]


Expression: TypeAlias = Linear | Step
Change: TypeAlias = Callable[[Tensor], Tensor]


def _visit(
    expression: Expression,
    of_linear: Callable[[Linear], Any],
    of_step: Callable[[Step, list[Any]], Any],
) -> Any:
    """From the leaves up, in a fixed order. A part that occurs twice is visited once."""
    results: dict[int, Any] = {}

    def visit(part: Any, visit: Any) -> Any:  # As an argument, it forms no reference cycle.
        if isinstance(part, Linear) and id(part) not in results:
            results[id(part)] = of_linear(part)
        elif isinstance(part, Step) and id(part) not in results:
            results[id(part)] = of_step(part, [visit(a, visit) for a in part.arguments])
        return results.get(id(part), part)

    return visit(expression, visit)


def rebuild(expression: Expression, rows: Change, others: Change = lambda t: t) -> Expression:
    """The same formula of changed tensors."""

    def change(part: Any) -> Any:
        if isinstance(part, Rows):
            return Rows(rows(part.tensor))
        return others(part) if isinstance(part, Tensor) else part

    def of_step(step: Step, arguments: list[Any]) -> Step:
        return step._replace(arguments=tuple(map(change, arguments)))

    return _visit(expression, lambda layer: Linear(*map(change, layer)), of_step)  # type: ignore[no-any-return]


def watches_of(expression: Expression) -> list[Watch]:
    watches: list[Watch] = []
    _visit(expression, lambda layer: watches.append(layer.watch), lambda *_: None)
    return list(dict.fromkeys(watches))


def tensors_of(expression: Expression, rows_only: bool = False) -> list[Tensor]:
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    rebuild(expression, note, (lambda t: t) if rows_only else note)
    return tensors


def with_tensors(expression: Expression, tensors: Sequence[Tensor]) -> Expression:
    """The inverse of `tensors_of`."""
    remaining = iter(tensors)
    return rebuild(expression, lambda _: next(remaining), lambda _: next(remaining))


def _product(layer: Linear) -> Tensor:
    (x,), weight, bias, dtype, _ = layer
    if isinstance(weight, DTensor):
        x = DTensor.from_local(x, weight.device_mesh, [Replicate()])
    logits = linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return logits.full_tensor() if isinstance(logits, DTensor) else logits


def evaluate(expression: Expression) -> Any:
    """Each part's value is dropped after its last use."""
    uses: collections.Counter[int] = collections.Counter()
    _visit(expression, lambda _: None, lambda step, _: uses.update(map(id, step.arguments)))
    with without_autocast():
        return _evaluate(expression, uses, {})


def _evaluate(part: Any, uses: collections.Counter[int], values: dict[int, Any]) -> Any:
    if not isinstance(part, Expression):
        return part.tensor if isinstance(part, Rows) else part
    if id(part) not in values and isinstance(part, Linear):
        values[id(part)] = _product(part)
    elif id(part) not in values and isinstance(part, Step):
        arguments = [_evaluate(argument, uses, values) for argument in part.arguments]
        values[id(part)] = part.function(*arguments, **part.keywords)
    uses[id(part)] -= 1
    return values[id(part)] if uses[id(part)] > 0 else values.pop(id(part))


@dataclasses.dataclass(frozen=True)
class Folded:
    """inner * linear, or with a softcap outer * tanh(inner * linear)."""

    linear: Linear
    inner: float = 1.0
    outer: float | None = None
    is_shifted: bool = False

    def scale(self) -> float:
        return self.inner * (self.outer or 1)

    def suits(self, teacher: "Folded") -> bool:
        """Whether one linear form serves both: they share its temperature and its autocast."""
        layers = self.linear, teacher.linear
        is_mixed = [layer.weight.dtype != layer.dtype for layer in layers]
        is_alike = layers[0].dtype == layers[1].dtype if is_mixed[0] else not is_mixed[1]
        is_near = layers[0].weight.device == layers[1].weight.device
        return is_alike and is_near and math.isclose(self.scale(), teacher.scale(), rel_tol=1e-12)


def fold(expression: object) -> Folded | None:
    """The formula as one that the linear form of the loss computes, if it is one."""
    if not isinstance(expression, Step):
        return Folded(expression) if isinstance(expression, Linear) else None
    folded = fold(expression.arguments[0])
    if folded is None or expression.keywords:
        return None
    layer, inner, outer = folded.linear, folded.inner, folded.outer
    match expression.function.__name__.strip("_"), *expression.arguments[1:]:
        case "to", _, torch.dtype() as dtype if (
            dtype == layer.dtype or layer.dtype.itemsize < dtype.itemsize <= 4
        ):
            return folded
        case "getitem", (_, slice() as classes) if type(layer.weight) is not DTensor:
            bias = None if layer.bias is None else layer.bias[classes]
            sliced = layer._replace(weight=layer.weight[classes], bias=bias)
            return dataclasses.replace(folded, linear=sliced)
        # A shift may mask classes with -inf, which a softcap keeps and a tanh does not.
        case ("tanh",) if outer is None and not folded.is_shifted:
            return Folded(layer, inner, 1.0)
        case ("mul" | "rmul" | "div" | "truediv") as name, int(by) | float(by) if (
            2**-20 < by < 2**20
        ):
            factor = by if "mul" in name else 1 / by
            if outer is None:
                return dataclasses.replace(folded, inner=inner * factor)
            return Folded(layer, inner, outer * factor)
        case "add" | "radd", Tensor() as shift if (
            outer is None
            and shift.shape == layer.weight.shape[:1]
            and type(layer.weight) is not DTensor
            # The product's type may round the model's own bias, but not the caller's numbers.
            and (layer.dtype.itemsize >= max(4, shift.itemsize) or not layer.watch.is_started())
        ):
            shift = shift.to(layer.weight.device) / inner
            bias = shift if layer.bias is None else layer.bias + shift
            return Folded(layer._replace(bias=bias), inner, is_shifted=True)
    return None
