"""Decides how a call runs."""

import enum

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_xent.torch._call import Call, Targets, Upstreams
from fused_xent.torch._private import (
    has_only_reverse_mode,
    is_batched_gradient,
    is_jit_tracing,
    is_mapped,
    is_recorded,
    is_traced,
    is_transformed,
    may_have_derivative,
)
from fused_xent.torch._tensors import PLAIN, needs_grad


class Route(enum.Enum):
    DIRECT = "a kernel, without the dispatcher, which costs more than a small batch does"
    OPERATOR = "a kernel, inside an operator that a tracer can record"
    TRANSFORMED = "a kernel, below the levels of vmap and of reverse-mode derivatives"
    ROWS = "one of those for each row's loss, and torch operations to weigh and reduce them"
    FORMULAS = "torch operations, which autograd and every transform can see through"


DIRECT, OPERATOR, TRANSFORMED, ROWS, FORMULAS = Route


def choose_route(
    inputs: tuple[Tensor | None, ...], targets: Targets, call: Call, takes_subclasses: bool = False
) -> Route:
    """A kernel differentiates with respect to the `inputs` and the target alone."""
    options, (target, weight, sample_weight) = call.tensor_options, targets
    tensors = (*inputs, *targets, *options.values())
    for tensor in tensors:
        is_subclass = tensor is not None and type(tensor) not in PLAIN
        if is_subclass and not (takes_subclasses and not is_dynamo_compiling()):
            return FORMULAS
    has_transform = is_transformed(*tensors)
    if has_transform and not (
        _kernel_suits_transforms(call)
        and options.keys() <= {"normalizer"}
        and (weight is None or not is_mapped(weight))
    ):
        return FORMULAS
    # A trace must not depend on the grad mode. Its operator turns to the formulas if it must.
    if (weight is not None and may_have_derivative(weight) and not is_jit_tracing()) or (
        call.group is not None and needs_grad(target)
    ):
        return FORMULAS
    if (sample_weight is not None and may_have_derivative(sample_weight)) or (
        "normalizer" in options and (has_transform or needs_grad(options["normalizer"]))
    ):
        return ROWS
    if has_transform:
        return TRANSFORMED
    if call.group is not None or not is_traced():
        return DIRECT
    has_weights = (sample_weight is not None and not call.is_scaled) or "normalizer" in options
    return ROWS if has_weights and is_recorded() else OPERATOR


def choose_backward_route(upstreams: Upstreams, call: Call) -> Route:
    """A backward pass may itself be differentiated, batched or traced."""
    has_transform = torch.is_grad_enabled() or is_transformed(*upstreams)
    if has_transform and not _kernel_suits_transforms(call):
        return FORMULAS
    if not has_transform and call.group is None and is_traced():
        return OPERATOR
    for upstream in upstreams:
        if upstream is not None and is_batched_gradient(upstream):
            return FORMULAS
    return TRANSFORMED if has_transform else DIRECT


def _kernel_suits_transforms(call: Call) -> bool:
    return call.group is None and not is_traced() and has_only_reverse_mode()
