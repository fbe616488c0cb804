"""Logits as a formula: linear layers, and steps that treat each row by itself.

Selecting rows of the logits is the same as selecting them in every `Rows` of the formula.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fused_xent.torch._private import without_autocast


class Rows(NamedTuple):
    """A tensor with the logits' batch axes, and one more. Any other is the same for all rows."""

    tensor: Tensor


class Linear(NamedTuple):
    input: Rows
    weight: Tensor  # a DTensor if the classes are sharded
    bias: Tensor | None
    dtype: torch.dtype  # of the product, as autocast chose it


class Step(NamedTuple):
    function: Callable[..., Tensor]
    arguments: tuple[object, ...]
    keywords: dict[str, object]


Expression: TypeAlias = Linear | Step
Change: TypeAlias = Callable[[Tensor], Tensor]


def rebuild(expression: Expression, rows: Change, others: Change = lambda t: t) -> Expression:
    """The same formula of changed tensors, which are visited in a fixed order."""
    if isinstance(expression, Linear):
        (x,), weight, bias, dtype = expression
        return Linear(Rows(rows(x)), others(weight), None if bias is None else others(bias), dtype)
    arguments = list(expression.arguments)
    for number, part in enumerate(arguments):
        if isinstance(part, Expression):
            arguments[number] = rebuild(part, rows, others)
        elif isinstance(part, Rows):
            arguments[number] = Rows(rows(part.tensor))
        elif isinstance(part, Tensor):
            arguments[number] = others(part)
    return expression._replace(arguments=tuple(arguments))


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


def evaluate(expression: Expression) -> Tensor:
    with without_autocast():
        if isinstance(expression, Step):
            arguments = (
                evaluate(a) if isinstance(a, Expression) else a.tensor if isinstance(a, Rows) else a
                for a in expression.arguments
            )
            return expression.function(*arguments, **expression.keywords)
        (x,), weight, bias, dtype = expression
        if isinstance(weight, DTensor):
            x = DTensor.from_local(x, weight.device_mesh, [Replicate()])
        logits = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return logits.full_tensor() if isinstance(logits, DTensor) else logits


@dataclasses.dataclass(frozen=True)
class Folded:
    """inner * linear, or with a softcap outer * tanh(inner * linear)."""

    linear: Linear
    inner: float = 1.0
    outer: float | None = None
    is_shifted: bool = False


def fold(expression: object) -> Folded | None:
    """The formula as one that the linear form of the loss computes, if it is one."""
    if not isinstance(expression, Step):
        return Folded(expression) if isinstance(expression, Linear) else None
    folded = fold(expression.arguments[0])
    if folded is None or expression.keywords:
        return None
    linear, inner, outer = folded.linear, folded.inner, folded.outer
    match expression.function.__name__.strip("_"), *expression.arguments[1:]:
        case "to", _, torch.dtype() as dtype if (
            dtype == linear.dtype or dtype.itemsize > linear.dtype.itemsize
        ):
            return folded
        # A shift may mask classes with -inf, which a softcap keeps and a tanh does not.
        case ("tanh",) if outer is None and not folded.is_shifted:
            return Folded(linear, inner, 1.0)
        case ("mul" | "rmul" | "div" | "truediv") as name, int(by) | float(by) if (
            2**-20 < by < 2**20
        ):
            factor = by if "mul" in name else 1 / by
            if outer is None:
                return dataclasses.replace(folded, inner=inner * factor)
            return Folded(linear, inner, outer * factor)
        case "add" | "radd", Tensor() as shift if (
            outer is None
            and shift.shape == linear.weight.shape[:1]
            and type(linear.weight) is not DTensor
        ):
            shift = shift.to(linear.weight.device) / inner
            bias = shift if linear.bias is None else linear.bias + shift
            return Folded(linear._replace(bias=bias), inner, is_shifted=True)
    return None
