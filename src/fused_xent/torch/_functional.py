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

        loss = -sum(weight * target * log_softmax(input)), where a label is 1 at its class

    The classes are on axis 1, or 0 without a batch, unless `axis` says otherwise. With a
    `process_group`, `input` holds this rank's share of the classes.

    >>> import torch
    >>> from fused_xent.torch import cross_entropy
    >>> logits = torch.tensor([[20.0, 0.0]], requires_grad=True)
    >>> cross_entropy(logits, torch.tensor([0])).backward()
    >>> logits.grad
    tensor([[-2.0612e-09,  2.0612e-09]])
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

        loss = cross_entropy(input @ linear_weight.T + linear_bias, target, axis=-1, ...)

    Follows `torch.nn.functional.linear_cross_entropy`, so `ignore_index=None` means -100. Of
    `options`, only `batch_chunk_size` is used, as `chunk_size`: the rows of logits held at a time.
    With a `process_group`, `linear_weight` and `linear_bias` hold this rank's share of the classes.

    >>> import torch
    >>> from fused_xent.torch import linear_cross_entropy
    >>> linear_cross_entropy(torch.ones(2, 8), torch.zeros(1000, 8), torch.tensor([7, 8]))
    tensor(6.9078)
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
    """`fused_xent.divergence` under autograd. A teacher that requires grad gets a gradient.

        loss = sum(t * log(t / p)) at beta=0, where p = softmax(input), t = softmax(teacher)

    >>> import torch
    >>> from fused_xent.torch import divergence
    >>> divergence(torch.tensor([0.0, 1.0, 2.0]), torch.tensor([2.0, 0.0, 0.0]), beta=0.1)
    tensor(0.1176)
    """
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
    """`divergence` of two linear layers' logits, which exist only `chunk_size` rows at a time.

        loss = divergence(input @ linear_weight.T + linear_bias,
                          teacher_input @ teacher_weight.T + teacher_bias, ...)

    >>> import torch
    >>> from fused_xent.torch import linear_divergence
    >>> student, teacher = torch.tensor([[0.0, 1.0, 2.0]]), torch.tensor([[2.0]])
    >>> linear_divergence(student, torch.eye(3), teacher, torch.eye(3, 1), beta=0.1)
    tensor(0.1176)
    """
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
    A `softcap` applies before the temperature.

    >>> import torch
    >>> from fused_xent.torch import token_log_probs
    >>> token_log_probs(torch.zeros(2, 4), torch.tensor([3, 0]), return_entropy=True)
    (tensor([-1.3863, -1.3863]), tensor([1.3863, 1.3863]))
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
    """`token_log_probs` of `input @ linear_weight.T + linear_bias`, `chunk_size` rows at a time.

        log_p = log_softmax((input @ linear_weight.T + linear_bias) / temperature)[index]

    >>> import torch
    >>> from fused_xent.torch import linear_token_log_probs
    >>> linear_token_log_probs(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([3, 0]))
    tensor([-1.3863, -1.3863])
    """
    options = {"ignore_index": ignore_index, "temperature": temperature, "softcap": softcap}
    layer, extras = (input, linear_weight, linear_bias), (return_entropy, return_prediction)
    entry = entry_for(_entries.linear_token_log_probs, input)
    return entry(*layer, index, options, chunk_size, *extras)
