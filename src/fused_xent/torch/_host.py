"""CPU tensors as a Batch."""

import numpy as np
import torch
from torch import Tensor

from fused_xent._api.batch import Batch, without_logits
from fused_xent._backends.merge import merge
from fused_xent._backends.protocol import STATISTICS, Array
from fused_xent._inputs.tensors import view_of_torch
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._collectives import all_gather


def _view(name: str, tensor: Tensor) -> Array:
    if not tensor.is_cpu:
        raise TypeError(
            f"{name} must be on the CPU, as the logits are, got a tensor on {tensor.device}"
        )
    return view_of_torch(tensor)


def make_batch(logits: Array, targets: Targets, call: Call) -> Batch:
    target, weight, sample_weight = targets
    batch = Batch(
        logits,
        _view("target", target),
        None if weight is None else _view("weight", weight),
        None if sample_weight is None else _view("sample_weight", sample_weight),
        call.loss,
        call.axis,
        shard=call.shard,
    )
    batch.threads = min(batch.threads, torch.get_num_threads())
    return batch


def as_tensor(result: Array) -> Tensor:
    return torch.from_numpy(np.asarray(result, order="C"))


def scan(shape: tuple[int, ...], targets: Targets, call: Call) -> tuple[Tensor, float]:
    """Check the labels. Return the flat row weights, 0 if ignored, and the mean's denominator."""
    row_weights, denominator = make_batch(without_logits(shape), targets, call).scan()
    return torch.from_numpy(row_weights), denominator


def measure_shards(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    """The statistics of the whole rows, with the batch axes in front."""
    assert call.group is not None
    batch = make_batch(view_of_torch(logits), targets, call)
    # Ranks may hold their rows in different memory orders, so they exchange them by index.
    own = np.array(batch.layout.per_row(batch.measure())[..., None], order="C").view(np.float64)
    shards = all_gather(torch.from_numpy(own), call.group)
    rows = merge(view_of_torch(shards).view(STATISTICS).reshape(len(shards), -1), call.loss)
    return torch.from_numpy(rows.view(np.float64).reshape(own.shape))
