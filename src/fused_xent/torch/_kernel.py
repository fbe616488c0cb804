"""Runs a backend on tensors."""

import numpy as np
import torch
from torch import Tensor

from fused_xent._api import cuda
from fused_xent._api.batch import Batch, without_logits
from fused_xent._backends import CORE_TYPES, evaluate_dense
from fused_xent._backends.merge import merge
from fused_xent._backends.protocol import STATISTICS, Array
from fused_xent._inputs.tensors import view_of_torch
from fused_xent._runtime import threads
from fused_xent._runtime.memory import prefer_huge_pages
from fused_xent.torch import _route
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._collectives import all_gather

CORE_TYPES.update({getattr(torch, str(dtype)): number for dtype, number in CORE_TYPES.items()})


def serves(logits: Tensor, call: Call) -> bool:
    """The CUDA backend has neither separate stages nor the focal loss."""
    if logits.is_cuda:
        return call.group is None and not call.uses("focal_gamma") and _route.has_cuda_kernel()
    return logits.is_cpu


def with_huge_pages(fresh: Tensor) -> Tensor:
    if fresh.is_cpu:
        prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def _view(name: str, tensor: Tensor) -> Array:
    if not tensor.is_cpu:
        raise TypeError(
            f"{name} must be on the CPU, as the logits are, got a tensor on {tensor.device}"
        )
    return view_of_torch(tensor)


def _batch(logits: Array, targets: Targets, call: Call) -> Batch:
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


def _as_tensor(result: Array) -> Tensor:
    return torch.from_numpy(np.asarray(result, order="C"))


def scan(shape: tuple[int, ...], targets: Targets, call: Call) -> tuple[Tensor, float]:
    """Check the labels. Return the flat row weights, 0 if ignored, and the mean's denominator."""
    row_weights, denominator = _batch(without_logits(shape), targets, call).scan()
    return torch.from_numpy(row_weights), denominator


def measure_shards(logits: Tensor, targets: Targets, call: Call) -> Tensor:
    """The statistics of the whole rows, with the batch axes in front."""
    call = call.read()
    assert call.group is not None
    batch = _batch(view_of_torch(logits), targets, call)
    # Ranks may hold their rows in different memory orders, so they exchange them by index.
    own = np.array(batch.layout.per_row(batch.measure())[..., None], order="C").view(np.float64)
    shards = all_gather(torch.from_numpy(own), call.group)
    rows = merge(view_of_torch(shards).view(STATISTICS).reshape(len(shards), -1), call.loss)
    return torch.from_numpy(rows.view(np.float64).reshape(own.shape))


def evaluate(
    logits: Tensor,
    targets: Targets,
    call: Call,
    statistics: Tensor | None = None,
    grad: Tensor | None = None,
    upstream: Tensor | None = None,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the loss and the entropy, and fill `grad`. `upstream` is a number that scales it."""
    if call.unread:
        call = call.read(keep_normalizer=logits.is_cuda)
    if logits.is_cuda:
        return _evaluate_on_cuda(logits, targets, call, grad, upstream, with_entropy)
    scale = 1.0 if upstream is None else upstream.item()
    if call.group is None and not with_entropy:
        target, weight, sample_weight = targets
        count = min(threads.count, torch.get_num_threads())
        loss = evaluate_dense(
            logits,
            target,
            weight,
            sample_weight,
            call.loss,
            call.axis,
            call.reduction,
            grad,
            scale,
            count,
        )
        if loss is not None:
            return torch.from_numpy(loss), None
    if call.group is not None and statistics is None:
        statistics = measure_shards(logits, targets, call)
    batch = _batch(view_of_torch(logits), targets, call)
    if statistics is not None:
        batch.statistics = batch.layout.column(
            view_of_torch(statistics.contiguous()).view(STATISTICS)
        )
    entropy = batch.add_extra("entropy") if with_entropy else None
    out = None if grad is None else view_of_torch(grad)
    loss = batch.evaluate(call.reduction, out, scale)
    return _as_tensor(loss), None if entropy is None else _as_tensor(entropy)


def _evaluate_on_cuda(
    logits: Tensor,
    targets: Targets,
    call: Call,
    grad: Tensor | None,
    upstream: Tensor | None,
    with_entropy: bool,
) -> tuple[Tensor, Tensor | None]:
    x, y, weight, sample_weight = (t if t is None else t.detach() for t in (logits, *targets))
    result = cuda.Call(x, y, weight, sample_weight, call.loss, call.axis).evaluate(
        call.reduction.kind,
        call.unread.get("normalizer", call.reduction.normalizer),
        grad,
        1.0 if upstream is None else upstream.detach(),
        ("entropy",) * with_entropy,
    )
    return result.loss, result.entropy if with_entropy else None
