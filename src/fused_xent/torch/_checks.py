"""Checks of what the torch functions are given."""

from typing import Any, Final

import torch
from torch import Tensor

from fused_xent._layout import Axes
from fused_xent._options import check_number, check_options, check_options_anew
from fused_xent._problem import Options
from fused_xent._solve import find_denominator
from fused_xent._tensors import view_of_torch
from fused_xent.torch import _formulas, _tracing
from fused_xent.torch._shards import Shard, exchange, find_shard, together

_FLOATS: Final = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensors(name: str, floats: Any, **others: Any) -> None:
    if not isinstance(floats, Tensor) or floats.dtype not in _FLOATS:
        got = floats.dtype if isinstance(floats, Tensor) else type(floats).__name__
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {got}")
    for other, value in others.items():
        if value is None and other not in ("target", "index"):
            continue
        if not isinstance(value, Tensor) or value.dtype.is_complex:
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{other} must be a tensor of real numbers, got {got}")


def read_options(
    ignore_index: Any,
    label_smoothing: Any,
    reduction: Any,
    normalizer: Any,
    temperature: Any,
    softcap: Any,
    z_loss: Any,
) -> tuple[Options, Tensor | None]:
    """The normalizer comes back as a tensor. One that is given as a tensor is not read here."""
    check = check_options_anew if torch.compiler.is_compiling() else check_options
    is_tensor = isinstance(normalizer, Tensor)
    options = check(
        ignore_index,
        label_smoothing,
        reduction,
        1 if is_tensor else normalizer,
        temperature,
        softcap,
        z_loss,
    )
    if is_tensor:
        if normalizer.numel() != 1:
            raise ValueError(f"normalizer must be one number, got shape {tuple(normalizer.shape)}")
        if _tracing.can_read(normalizer):
            check_number("normalizer", normalizer.item())
        return options, normalizer.reshape(())
    if options.normalizer is None:
        return options, None
    # As a product, a number that changes does not make torch.compile start again.
    divisor = torch.ones((), dtype=torch.float64, device="cpu") * options.normalizer
    return options._replace(normalizer=1.0), divisor


def check_targets(
    axes: Axes,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
    group: Any,
) -> Shard:
    """Check the shapes, and where they can be read, the labels. Return this rank's classes."""
    device = target.device
    shard = (
        Shard(None, 0, axes.classes) if group is None else find_shard(group, axes.classes, device)
    )
    with together(group, device):
        has_labels = _formulas.check_shapes(axes, target, weight, sample_weight, shard.classes)
        if has_labels and _tracing.can_read(target):
            labels = view_of_torch(target).reshape(axes.batch_shape)
            find_denominator((*axes.batch_shape, shard.classes), labels, None, None, -1, options)
        if group is not None and _tracing.needs_grad(weight):
            raise ValueError("with a process_group, weight must not require grad")
    if group is not None and len(set(exchange(int(has_labels), group, device))) > 1:
        raise ValueError(
            "targets must be labels on all ranks or probabilities on all: give labels as integers"
        )
    return shard
