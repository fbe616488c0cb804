"""A linear layer and the loss in one."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fused_xent._api.linear import check_chunk_size
from fused_xent.torch import _autograd, _linear_autograd
from fused_xent.torch._call import Number, read_call, read_targets
from fused_xent.torch._chunks import Layer, Plan
from fused_xent.torch._route import call_outside_graph
from fused_xent.torch._shards import tell_other_ranks, with_shard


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
    if isinstance(input, torch.fx.Proxy) or (
        process_group is not None and torch.compiler.is_compiling()
    ):
        return call_outside_graph(linear_cross_entropy, input, locals())
    ignore_index = -100 if ignore_index is None else ignore_index
    if chunk_size is None and options is not None:
        chunk_size = options.batch_chunk_size
    layer = Layer(input, linear_weight, linear_bias)
    try:
        dtype = layer.product_type()
        targets = read_targets(target, weight, sample_weight)
        call = read_call(
            -1,
            reduction,
            normalizer,
            ignore_index,
            label_smoothing,
            temperature,
            softcap,
            z_loss,
            focal_gamma,
        )
        plan = Plan(dtype, check_chunk_size(chunk_size))
    except Exception as error:
        tell_other_ranks(error, process_group, input)
        raise
    if process_group is not None:
        call = with_shard(process_group, input, layer.axes, targets, call)
    elif linear_weight.ndim > 2 and input.ndim == 2:
        # This is torch's form for several predictions a row, which it does not chunk either.
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), bias).unflatten(
            1, linear_weight.shape[:-1]
        )
        return _autograd.evaluate(logits, targets, call._replace(axis=1))[0]
    return _linear_autograd.evaluate(layer, targets, call, plan)
