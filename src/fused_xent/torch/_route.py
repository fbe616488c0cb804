"""Decides how a call runs."""

import enum
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final, TypeVar, cast

import torch
from torch import Tensor

from fused_xent._backends import NO_CUDA, has_cuda
from fused_xent.torch._private import is_batched_gradient, is_traced, is_transformed

if TYPE_CHECKING:
    from fused_xent.torch._call import Call, Targets

T = TypeVar("T")

_HAS_CUDA: Final = has_cuda()
_PLAIN: Final = (Tensor, torch.nn.Parameter)


class Route(enum.Enum):
    DIRECT = "the kernel, without the dispatcher, which costs more than a small batch does"
    OPERATOR = "the kernel, inside an operator that a tracer can record"
    FORMULAS = "torch operations, which autograd and every transform can see through"


DIRECT, OPERATOR, FORMULAS = Route


def choose_route(
    inputs: Sequence[Tensor | None], targets: "Targets", call: "Call", has_kernel: bool
) -> Route:
    """A kernel reads plain tensors, and differentiates with respect to the `inputs` alone."""
    constants = (*targets, *call.unread.values()) if call.unread else targets
    if not has_kernel or is_transformed(*inputs, *constants):
        return FORMULAS
    for tensor in inputs:
        if tensor is not None and type(tensor) not in _PLAIN:
            return FORMULAS
    for tensor in constants:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return FORMULAS
    return OPERATOR if call.group is None and is_traced() else DIRECT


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


def needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be looked at without stalling a device."""
    return tensor.is_cpu and type(tensor) in _PLAIN


def is_concrete(tensor: Tensor) -> bool:
    """Whether this is a plain tensor that nothing traces or transforms."""
    return type(tensor) in _PLAIN and not is_traced() and not is_transformed(tensor)


def has_cuda_kernel() -> bool:
    if not _HAS_CUDA and not torch.compiler.is_compiling():
        _warn_once()
    return _HAS_CUDA


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"computing with torch operations, because {NO_CUDA}", RuntimeWarning, stacklevel=5
    )
