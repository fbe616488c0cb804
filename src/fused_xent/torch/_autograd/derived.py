"""A backward pass that autograd derives, and can differentiate in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_xent.torch import _private
from fused_xent.torch._call import Upstreams


def gradients_of(
    function: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    upstreams: Upstreams,
) -> list[Tensor | None]:
    """A gradient for each input that needs one. `function` has an output for each upstream."""
    places = [place for place, need in enumerate(needs) if need]
    sources, used = [inputs[place] for place in places], [t for t in upstreams if t is not None]
    if not used or not sources:
        return [None] * len(needs)

    def used_outputs(*tensors: Tensor) -> list[Any]:
        replaced = dict(zip(places, tensors, strict=True))
        outputs = function(*(replaced.get(place, t) for place, t in enumerate(inputs)))
        return [t for t, upstream in zip(outputs, upstreams, strict=True) if upstream is not None]

    # The first way is the only one under a transform, and the second under saved-tensor hooks.
    if _private.is_transformed() or not all(t.requires_grad for t in sources):
        grads = torch.func.vjp(used_outputs, *sources)[1](used)
    else:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the hooks on the inputs from firing twice.
            aliases = [t.view_as(t) for t in sources]
            outputs = used_outputs(*aliases)
        grads = torch.autograd.grad(
            outputs, aliases, used, create_graph=create_graph, allow_unused=True
        )
    by_place = dict(zip(places, grads, strict=True))
    return [by_place.get(place) for place in range(len(needs))]
