"""Classes spread over the ranks of a process group, in rank order."""

import math

import torch.distributed as dist
from torch import Tensor

from fused_xent._backends.protocol import Shard
from fused_xent._inputs.axes import Axes
from fused_xent.torch import _kernel, _route
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._collectives import exchange, raise_on_all_ranks


def with_shard(
    group: dist.ProcessGroup, input: Tensor, axes: Axes, targets: Targets, call: Call
) -> Call:
    """Find this rank's classes, and check the targets against those of all ranks."""
    has_labels = Targets(targets.target).check_shapes(axes, axes.classes)
    own = [axes.classes, math.prod(axes.batch_shape), has_labels]
    classes, rows, kinds = exchange(own, group, input.device)
    if len(set(rows)) > 1:
        raise ValueError(f"all ranks must have the same number of rows, got {rows}")
    if len(set(kinds)) > 1:
        raise ValueError(
            "targets must be labels on all ranks or probabilities on all: give labels as integers"
        )
    call = call._replace(
        group=group, shard=Shard(sum(classes[: dist.get_rank(group)]), sum(classes))
    )
    with raise_on_all_ranks(group, input):
        targets.check_shapes(axes, sum(classes))
        if _route.needs_grad(targets.weight):
            raise ValueError("with a process_group, weight must not require grad")
        if has_labels and _route.on_host(targets.target):
            _kernel.scan(axes.shape, Targets(targets.target), call)
    return call
