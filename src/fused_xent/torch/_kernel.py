"""Runs a backend on tensors."""

import torch
from torch import Tensor

from fused_xent._backends import CORE_TYPES, evaluate_dense
from fused_xent._backends.protocol import STATISTICS
from fused_xent._inputs.tensors import view_of_torch
from fused_xent._runtime import threads
from fused_xent._runtime.memory import prefer_huge_pages
from fused_xent.torch import _device, _host, _private
from fused_xent.torch._call import Call, Targets
from fused_xent.torch._device import Kept

CORE_TYPES.update({getattr(torch, str(dtype)): number for dtype, number in CORE_TYPES.items()})


def serves(logits: Tensor, call: Call) -> bool:
    """Shards need a backend that has the stages apart."""
    return call.group is None or logits.is_cpu or _device.has_triton(logits, call)


def with_huge_pages(fresh: Tensor) -> Tensor:
    if fresh.is_cpu:
        prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def evaluate(
    logits: Tensor,
    targets: Targets,
    call: Call,
    grad: Tensor | None = None,
    scale: Tensor | float = 1.0,
    with_entropy: bool = False,
    kept: Kept = (),
) -> tuple[Tensor, Tensor | None, Kept]:
    """Return the loss, the entropy and what `gradient` can reuse. Fill `grad`, times `scale`."""
    if call.unread:
        call = call.read(all_devices=logits.is_cpu)
    if not logits.is_cpu:
        return _device.evaluate(logits, targets, call, grad, scale, with_entropy)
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
            float(scale),
            count,
        )
        if loss is not None:
            return torch.from_numpy(loss), None, ()
    batch = _host.make_batch(view_of_torch(logits), targets, call)
    if call.group is not None:
        kept = kept or [_host.measure_shards(logits, targets, call)]
        assert kept[0] is not None
        batch.statistics = batch.layout.column(view_of_torch(kept[0].contiguous()).view(STATISTICS))
    entropy = batch.add_extra("entropy") if with_entropy else None
    out = None if grad is None else view_of_torch(grad)
    loss = batch.evaluate(call.reduction, out, float(scale))
    return _host.as_tensor(loss), None if entropy is None else _host.as_tensor(entropy), kept


def gradient(
    upstream: Tensor, logits: Tensor, targets: Targets, call: Call, kept: Kept = ()
) -> Tensor:
    grad, upstream = with_huge_pages(torch.empty_like(logits)), _private.with_memory(upstream)
    if not logits.is_cpu:
        _device.write(logits, targets, call.read(), kept, grad, upstream)
    elif not upstream.ndim:
        evaluate(logits, targets, call, grad, upstream.item(), kept=kept)
    else:
        row_weight = upstream.contiguous()
        if targets.sample_weight is not None:
            given = targets.sample_weight.reshape(upstream.shape).double()
            row_weight = torch.where(given == 0, 0, given * upstream)
        evaluate(logits, targets._replace(sample_weight=row_weight), call, grad, kept=kept)
    return grad
