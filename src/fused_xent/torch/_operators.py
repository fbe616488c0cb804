"""Registers a function as an operator, for tracers to record."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from fused_xent.torch import _private
from fused_xent.torch._call import PACKED_CALL, Call

library: Final = torch.library.Library("fused_xent", "DEF")
_PACKED_COUNT: Final = PACKED_CALL.count(",") + 1


def _unpacking(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return function(Call.unpack(*arguments[-_PACKED_COUNT:]), *arguments[:-_PACKED_COUNT])

    return call


def define(
    name: str,
    operands: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Sequence[torch.Tensor | None]] | None = None,
    save: Callable[..., None] | None = None,
) -> None:
    """The operator returns a list of tensors. The functions take the Call and then the operands.

    `save` gets the context and the results before those. `backward` gets the context and the
    upstream gradients, and returns the gradients of the leading operands.
    """

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        assert save is not None
        ctx.set_materialize_grads(False)
        _unpacking(lambda *arguments: save(ctx, output, *arguments))(*inputs)

    def differentiate(ctx: Any, upstreams: list[torch.Tensor | None]) -> tuple[Any, ...]:
        assert backward is not None
        grads = backward(ctx, upstreams)
        rest = ctx.needs_input_grad[len(grads) :]
        return *grads, *([None] * len(need) if isinstance(need, list) else None for need in rest)

    def compute(call: Call, *given: Any) -> Any:
        if backward is not None and _private.is_in_forward_mode():  # Torch would drop the tangents.
            raise NotImplementedError("a loss that was recorded as an operator has no forward mode")
        return function(call, *given)

    # A CUDA graph would replay the numbers that it recorded, so a call with any stays out.
    for overload, tags in (name, []), (f"{name}.with_numbers", [torch.Tag.cudagraph_unsafe]):
        qualified = f"fused_xent::{overload}"
        library.define(f"{overload}({operands}, {PACKED_CALL}) -> Tensor[]", tags=tags)
        library.impl(overload, _unpacking(compute), "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, _unpacking(fake), lib=library)
        if backward is not None:
            torch.library.register_autograd(
                qualified, differentiate, setup_context=set_up, lib=library
            )


def run(operator: Any, call: Call, *operands: object) -> list[torch.Tensor]:
    packed = call.pack()
    return (operator.with_numbers if packed[0] else operator.default)(*operands, *packed)  # type: ignore[no-any-return]
