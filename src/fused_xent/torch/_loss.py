"""The functions that take logits."""

import functools
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from fused_xent._layout import Axes
from fused_xent._options import check_integer, check_options, check_options_anew
from fused_xent._problem import Options
from fused_xent._solve import find_denominator
from fused_xent._tensors import view_of_torch
from fused_xent.torch import _formulas, _ops, _tracing
from fused_xent.torch._shards import find_shard

_FLOATS: Final = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensors(name: str, floats: Any, **others: Any) -> None:
    if not isinstance(floats, Tensor) or floats.dtype not in _FLOATS:
        got = floats.dtype if isinstance(floats, Tensor) else type(floats).__name__
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {got}")
    for other, value in others.items():
        if value is None and other != "target":
            continue
        if not isinstance(value, Tensor) or value.is_complex():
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
        return options, normalizer.reshape(())
    if options.normalizer is None:
        return options, None
    return options, torch.scalar_tensor(options.normalizer, dtype=torch.float64, device="cpu")


def check_targets(
    shape: Sequence[int],
    axis: int,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
    classes: int,
) -> None:
    """Check the shapes, and on the CPU the labels. `classes` counts those of all shards."""
    axes = Axes("input", tuple(shape), axis)
    if _formulas.check_shapes(axes, target, weight, sample_weight, classes) and _tracing.on_host(
        target
    ):
        labels = view_of_torch(target).reshape(axes.batch_shape)
        find_denominator((*axes.batch_shape, classes), labels, None, None, -1, options)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int | None = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    axis: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    process_group: Any = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with the options of `fused_softmax_xent` as keywords.

    The classes are on axis 1, or 0 without a batch, unless `axis` says otherwise. With a
    `process_group`, `input` holds this rank's share of the classes.
    """
    check_tensors("input", input, target=target, weight=weight, sample_weight=sample_weight)
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    options, divisor = read_options(
        ignore_index, label_smoothing, reduction, normalizer, temperature, softcap, z_loss
    )
    class_axis = min(1, input.ndim - 1) if axis is None else check_integer("axis", axis)
    tensors = input, target, weight, sample_weight, divisor

    if process_group is not None:
        check = functools.partial(
            check_targets, input.shape, class_axis, target, weight, sample_weight, options
        )
        shard = find_shard(process_group, input.shape[class_axis], input.device, check)
        return _formulas.loss(*tensors, class_axis, options, shard)
    if _tracing.has_kernel(*tensors):
        return _ops.loss(tensors, class_axis, options)  # type: ignore[no-any-return]
    return _formulas.loss(*tensors, class_axis, options)


def token_log_probs(
    logits: Tensor, index: Tensor, *, temperature: float = 1.0, return_entropy: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Return log_softmax(logits / temperature) at `index`, for classes on the last axis.

    With `return_entropy`, also return each row's entropy, detached.
    """
    check_tensors("logits", logits, index=index)
    if index.shape != logits.shape[:-1]:
        raise ValueError(
            f"index must have shape {tuple(logits.shape[:-1])}, got {tuple(index.shape)}"
        )
    options, _ = read_options(None, 0.0, "none", None, temperature, None, 0.0)
    tensors = logits, index, None, None, None
    if _tracing.has_kernel(*tensors):
        found = _ops.loss(tensors, -1, options, return_entropy)
        return (-found[0], found[1]) if return_entropy else -found
    loss = _formulas.loss(*tensors, -1, options)
    return (-loss, _formulas.entropy(logits, options.temperature)) if return_entropy else -loss
