"""Decides how a call runs."""

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_xent.torch._private import (
    has_only_reverse_mode,
    is_batched_gradient,
    is_traced,
    is_transformed,
    is_wrapped_by_transform,
)

if TYPE_CHECKING:
    from fused_xent.torch._call import Call, Targets

T = TypeVar("T")

_PLAIN: Final = (Tensor, torch.nn.Parameter)


class Route(enum.Enum):
    DIRECT = "the kernel, without the dispatcher, which costs more than a small batch does"
    OPERATOR = "the kernel, inside an operator that a tracer can record"
    ROWS = "the kernel for each row's loss, and torch operations to weight and reduce those"
    FORMULAS = "torch operations, which autograd and every transform can see through"


DIRECT, OPERATOR, ROWS, FORMULAS = Route


def choose_route(
    inputs: Sequence[Tensor | None], targets: "Targets", call: "Call", has_kernel: bool
) -> Route:
    """A kernel reads plain tensors, and differentiates with respect to the `inputs` alone."""
    constants = (*targets, *call.unread.values()) if call.unread else targets
    if not has_kernel:
        return FORMULAS
    for tensor in inputs:
        if tensor is not None and type(tensor) not in _PLAIN:
            return FORMULAS
    needs_more = is_transformed(*inputs, *constants)
    for tensor in constants:
        if tensor is not None:
            if type(tensor) not in _PLAIN:
                return FORMULAS
            needs_more = needs_more or (tensor.requires_grad and torch.is_grad_enabled())
    if not needs_more:
        return OPERATOR if call.group is None and is_traced() else DIRECT
    if is_traced() or call.group is not None or not has_only_reverse_mode():
        return FORMULAS
    weight = targets.weight
    is_constant = weight is None or not (needs_grad(weight) or is_wrapped_by_transform(weight))
    return ROWS if is_constant and call.unread.keys() <= {"normalizer"} else FORMULAS


def choose_backward_route(upstream: Tensor, call: "Call") -> Route:
    """A kernel cannot serve a backward pass that is itself differentiated or batched."""
    if torch.is_grad_enabled() or is_transformed(upstream):
        return FORMULAS
    if call.group is None and is_traced():
        return OPERATOR
    return FORMULAS if is_batched_gradient(upstream) else DIRECT


def call_outside_graph(
    function: Callable[..., T], input: object, arguments: dict[str, object]
) -> T:
    """Make the whole call one node of torch.fx, or a graph break of torch.compile.

    The first traces without shapes or types, and the second cannot read what other ranks send.
    """
    if isinstance(input, torch.fx.Proxy):
        return cast(T, input.tracer.create_proxy("call_function", function, (), dict(arguments)))
    return torch.compiler.disable(function)(**arguments)  # type: ignore[no-any-return]


def is_compiling_to_run() -> bool:
    """Whether torch.compile is tracing, and could break its graph, which an export cannot."""
    return is_dynamo_compiling() and not torch.compiler.is_exporting()


def needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be looked at without stalling a device."""
    return tensor.is_cpu and type(tensor) in _PLAIN


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


def is_concrete(tensor: Tensor) -> bool:
    """Whether this is a plain tensor that nothing traces or transforms."""
    return type(tensor) in _PLAIN and not is_traced() and not is_transformed(tensor)


def as_plain(tensor: Tensor) -> Tensor:
    """A subclass that only marks a tensor, such as a torchvision mask, holds ordinary memory."""
    kind = type(tensor)
    if (
        kind in _PLAIN
        or is_dynamo_compiling()
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return tensor
    return tensor.as_subclass(Tensor)
