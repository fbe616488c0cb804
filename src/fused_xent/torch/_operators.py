"""Registers a function as an operator, for tracers to record."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

library: Final = torch.library.Library("fused_xent", "DEF")
# How Call.pack() appears in a signature, where it comes last.
PACKED_CALL: Final = "Tensor[] numbers, str names, int? ignore_index, str reduction, int axis"


def define(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> None:
    """A CUDA graph would replay the numbers that it recorded, so a call with any stays out."""
    for overload, tags in (name, []), (f"{name}.with_numbers", [torch.Tag.cudagraph_unsafe]):
        library.define(overload + schema, tags=tags)
        library.impl(overload, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fused_xent::{overload}", fake, lib=library)
        if backward is not None:
            qualified = f"fused_xent::{overload}"
            torch.library.register_autograd(qualified, backward, setup_context=save, lib=library)


def run(operator: Any, operands: Sequence[object], packed: Sequence[Any]) -> Any:
    return (operator.with_numbers if packed[0] else operator.default)(*operands, *packed)


def no_gradients(needs_input_grad: Sequence[Any]) -> list[Any]:
    return [[None] * len(need) if isinstance(need, list) else None for need in needs_input_grad]
