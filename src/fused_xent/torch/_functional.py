"""The public functions."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fused_xent.torch import _entries
from fused_xent.torch._arguments import legacy_reduction
from fused_xent.torch._call import Number
from fused_xent.torch._entries import entry_for


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int | None = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: Number = 0.0,
    *,
    sample_weight: Tensor | None = None,
    normalizer: Number | None = None,
    axis: int | None = None,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    z_loss: Number = 0.0,
    focal_gamma: Number = 0.0,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, with the options of `fused_softmax_xent` as keywords.

    The classes are on axis 1, or 0 without a batch, unless `axis` says otherwise. With a
    `process_group`, `input` holds this rank's share of the classes.
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce, reduction)
    options = {
        "axis": axis,
        "reduction": reduction,
        "normalizer": normalizer,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "temperature": temperature,
        "softcap": softcap,
        "z_loss": z_loss,
        "focal_gamma": focal_gamma,
    }
    entry = entry_for(_entries.cross_entropy, input, process_group)
    return entry(input, (target, weight, sample_weight), options, process_group)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: Number = 0.0,
    options: "torch.nn.LinearCrossEntropyOptions | None" = None,
    sample_weight: Tensor | None = None,
    normalizer: Number | None = None,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    z_loss: Number = 0.0,
    focal_gamma: Number = 0.0,
    chunk_size: int | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """Return the cross-entropy of `input @ linear_weight.T + linear_bias` without holding it.

    Follows `torch.nn.functional.linear_cross_entropy`, so `ignore_index=None` means -100. Of
    `options`, only `batch_chunk_size` is used, as `chunk_size`: the rows of logits held at a time.
    With a `process_group`, `linear_weight` and `linear_bias` hold this rank's share of the classes.
    """
    ignore_index = -100 if ignore_index is None else ignore_index
    if chunk_size is None and options is not None:
        chunk_size = options.batch_chunk_size
    keywords = {
        "reduction": reduction,
        "normalizer": normalizer,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "temperature": temperature,
        "softcap": softcap,
        "z_loss": z_loss,
        "focal_gamma": focal_gamma,
    }
    layer, targets = (input, linear_weight, linear_bias), (target, weight, sample_weight)
    entry = entry_for(_entries.linear_cross_entropy, input, process_group)
    return entry(*layer, targets, keywords, chunk_size, process_group)


def divergence(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Number | None = None,
    axis: int = -1,
) -> Tensor:
    """`fused_xent.divergence` under autograd. A teacher that requires grad gets a gradient."""
    options = {
        "axis": axis,
        "reduction": reduction,
        "normalizer": normalizer,
        "beta": beta,
        "temperature": temperature,
        "softcap": softcap,
        "teacher_softcap": teacher_softcap,
    }
    entry = entry_for(_entries.divergence, input)
    return entry(input, teacher, sample_weight, options)


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Number | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`divergence` of two linear layers' logits, which exist only `chunk_size` rows at a time."""
    options = {
        "reduction": reduction,
        "normalizer": normalizer,
        "beta": beta,
        "temperature": temperature,
        "softcap": softcap,
        "teacher_softcap": teacher_softcap,
    }
    student = input, linear_weight, linear_bias
    teacher = teacher_input, teacher_weight, teacher_bias
    entry = entry_for(_entries.linear_divergence, input)
    return entry(*student, teacher, sample_weight, options, chunk_size)


def token_log_probs(
    logits: Tensor,
    index: Tensor,
    *,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    return_prediction: bool = False,
) -> Any:
    """Return log_softmax(logits / temperature) at `index`, for classes on the last axis.

    `index` has the batch shape, or one more axis for several tokens a row. An ignored index gives
    0. If asked for, each row's entropy and then its argmax follow in a tuple; for a row with only
    ignored indices they are 0 and -1. The log-probabilities and the entropy are differentiable.
    """
    options = {"ignore_index": ignore_index, "temperature": temperature, "softcap": softcap}
    entry = entry_for(_entries.token_log_probs, logits)
    return entry(logits, index, options, return_entropy, return_prediction)


def linear_token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    return_prediction: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """`token_log_probs` of `input @ linear_weight.T + linear_bias`, `chunk_size` rows at a time."""
    options = {"ignore_index": ignore_index, "temperature": temperature, "softcap": softcap}
    layer, extras = (input, linear_weight, linear_bias), (return_entropy, return_prediction)
    entry = entry_for(_entries.linear_token_log_probs, input)
    return entry(*layer, index, options, chunk_size, *extras)
