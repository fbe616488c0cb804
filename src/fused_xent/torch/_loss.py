"""The cross-entropy of logits."""

import functools

from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from fused_xent._inputs.axes import Axes
from fused_xent.torch import _dtensor
from fused_xent.torch._autograd import evaluate
from fused_xent.torch._call import (
    Number,
    check_floats,
    read_call,
    read_targets,
)
from fused_xent.torch._route import as_plain, call_outside_graph
from fused_xent.torch._shards import tell_other_ranks, with_shard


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
    if isinstance(input, Proxy) or (process_group is not None and is_compiling()):
        return call_outside_graph(cross_entropy, input, locals())
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce, reduction)
    if type(input) is not Tensor and hasattr(input, "__fused_cross_entropy__"):
        # These are the logits of a patched model, which have not been computed.
        return input.__fused_cross_entropy__(**locals())  # type: ignore[no-any-return]
    try:
        check_floats("input", input)
        targets = read_targets(target, weight, sample_weight)
        if axis is None:
            axis = 1 if input.ndim > 1 else 0
        call = read_call(
            axis,
            reduction,
            normalizer,
            ignore_index,
            label_smoothing,
            temperature,
            softcap,
            z_loss,
            focal_gamma,
        )
    except Exception as error:
        tell_other_ranks(error, process_group, input)
        raise
    if process_group is not None:
        find_axes = functools.partial(Axes, "input", tuple(input.shape), axis)
        call = with_shard(process_group, input, find_axes, targets, call)
    if type(input) is not Tensor:
        is_distributed = process_group is None and not is_compiling() and _dtensor.is_dtensor(input)
        if is_distributed and (loss := _dtensor.cross_entropy(input, targets, call)) is not None:
            return loss
        input = as_plain(input)
    return evaluate(input, targets, call)[0]


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
