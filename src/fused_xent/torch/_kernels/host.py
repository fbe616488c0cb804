"""The CPU backends on a call's tensors."""

import numpy as np
import torch
from torch import Tensor

from fused_xent._backends import CORE_TYPES, evaluate_dense
from fused_xent._backends.merge import merge
from fused_xent._backends.protocol import STATISTICS, Array
from fused_xent._host.batch import Batch
from fused_xent._host.pair import Pair
from fused_xent._inputs.tensors import view_of_torch
from fused_xent._runtime import threads
from fused_xent._spec.divergence import Divergence
from fused_xent.torch._call import Call, Kept, Number, Outputs, Targets
from fused_xent.torch._distributed.collectives import all_gather
from fused_xent.torch._labels import make_batch, view_on_host
from fused_xent.torch._reduction import times_upstream

CORE_TYPES.update({getattr(torch, str(dtype)): number for dtype, number in CORE_TYPES.items()})


def _as_tensor(result: Array) -> Tensor:
    return torch.from_numpy(np.asarray(result, order="C"))


def _measure_shards(batch: Batch, call: Call) -> Tensor:
    """The statistics of the whole rows, with the batch axes in front."""
    assert call.group is not None
    # Ranks may hold their rows in different memory orders, so they exchange them by index.
    local = np.array(batch.layout.per_row(batch.measure())[..., None], order="C").view(np.float64)
    shards = all_gather(torch.from_numpy(local), call.group)
    rows = merge(view_of_torch(shards).view(STATISTICS).reshape(len(shards), -1), batch.loss)
    return torch.from_numpy(rows.view(np.float64).reshape(local.shape))


def evaluate(
    logits: Tensor,
    targets: Targets,
    call: Call,
    grad: Tensor | None,
    scale: Number,
    keeps: bool,
    kept: Kept = (),
) -> tuple[Outputs, Kept]:
    """Only shards keep anything. A gradient takes no longer to measure and write than to write."""
    loss, count = call.loss, min(threads.count, torch.get_num_threads())
    if call.group is None and not call.extras:
        value = evaluate_dense(
            logits, *targets, loss, call.axis, call.reduction, grad, float(scale), count
        )
        if value is not None:
            return (torch.from_numpy(value),), ()
    x, out = view_of_torch(logits), None if grad is None else view_of_torch(grad)
    if isinstance(loss, Divergence):
        teacher, _, sample_weight = map(view_on_host, Targets._fields, targets)
        pair = Pair(x, teacher, sample_weight, loss, call.axis)
        pair.threads = count
        return (_as_tensor(pair.evaluate(call.reduction, out, float(scale))),), ()
    batch = make_batch(x, targets, call)
    if call.group is not None:
        (statistics,) = kept = kept or [_measure_shards(batch, call)]
        assert statistics is not None
        batch.statistics = batch.layout.column(
            view_of_torch(statistics.contiguous()).view(STATISTICS)
        )
    extras = list(map(batch.add_extra, call.extras))
    return tuple(
        map(_as_tensor, [batch.evaluate(call.reduction, out, float(scale)), *extras])
    ), kept


def write(
    logits: Tensor, targets: Targets, call: Call, kept: Kept, grad: Tensor, upstream: Number
) -> None:
    if isinstance(upstream, Tensor) and upstream.ndim:
        row_weight, upstream = upstream.contiguous(), 1.0
        if targets.sample_weight is not None:
            given = targets.sample_weight.reshape(row_weight.shape).double()
            row_weight = times_upstream(given, row_weight)
        targets = targets._replace(sample_weight=row_weight)
    evaluate(logits, targets, call, grad, upstream, False, kept)
