"""Counts what the path on torch operations moves, beside torch's own loss, on meta tensors."""

import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_xent.torch import cross_entropy, linear_cross_entropy

ROWS, CLASSES, HIDDEN = 4096, 128256, 4096
aten = torch.ops.aten
# These touch only the elements that an index names, in the tensors of the logits' size.
INDEXED = {aten.gather, aten.scatter_, aten.index, aten.nll_loss_forward}
# These do not read the tensor that they are given first.
OVERWRITING = {
    aten.copy_,
    aten.zero_,
    aten.new_zeros,
    aten.new_ones,
    aten.zeros_like,
    aten.ones_like,
}
ALLOCATING = {aten.empty, aten.empty_like, aten.new_empty}


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Traffic(TorchDispatchMode):
    """Each operation reads its inputs and writes its outputs once. Views are free."""

    def __init__(self, *inputs: Tensor) -> None:
        super().__init__()
        self.bytes = self.operations = self.live = self.peak = 0
        self._storages = weakref.WeakSet(t.untyped_storage() for t in inputs)

    def _free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = func(*args, **kwargs or {}), func.overloadpacket
        for storage in (t.untyped_storage() for t in tensors(result)):
            if storage not in self._storages:
                self._storages.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        if not func.is_view and kind not in ALLOCATING:
            moved = tensors([args[kind in OVERWRITING :], result])
            if kind is aten.nll_loss_backward:
                moved = [result]
            if kind in INDEXED:
                moved = [t for t in moved if CLASSES not in t.shape]
            self.bytes += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in moved)
            self.operations += 1
        return result


def count(loss: Callable[..., Tensor], *inputs: Tensor) -> Traffic:
    # Under a dispatch mode the adapter would show only its operator, and not what that runs.
    with (
        mock.patch("fused_xent.torch._routing.is_traced", return_value=False),
        Traffic(*inputs) as traffic,
    ):
        torch.autograd.grad(loss(*inputs), [t for t in inputs if t.requires_grad])
    return traffic


def report(name: str, ours: Traffic, theirs: Traffic) -> None:
    logits = ROWS * CLASSES
    print(
        f"| {name} | {ours.bytes / logits:.0f} | {theirs.bytes / logits:.0f} "
        f"| **{ours.bytes / theirs.bytes:.2f}** | {ours.operations} | {theirs.operations} "
        f"| {ours.peak / logits:.1f} | {theirs.peak / logits:.1f} |"
    )


def main() -> None:
    print("| | bytes a logit | torch's | ratio | operations | torch's | peak a logit | torch's |")
    print("| --- |" + " --: |" * 7)
    labels = torch.empty(ROWS, dtype=torch.int64, device="meta")
    for dtype in torch.float32, torch.bfloat16:
        name = str(dtype).removeprefix("torch.")
        logits, x, weight = (
            torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
            for shape in [(ROWS, CLASSES), (ROWS, HIDDEN), (CLASSES, HIDDEN)]
        )
        for case, target, smoothing in [
            ("labels", labels, 0.0),
            ("smoothing", labels, 0.1),
            ("probabilities", torch.empty_like(logits, dtype=torch.float32), 0.0),
        ]:
            losses = (
                lambda x, y, e=smoothing: cross_entropy(x, y, label_smoothing=e),
                lambda x, y, e=smoothing: F.cross_entropy(x.float(), y, label_smoothing=e),
            )
            report(f"{name}, {case}", *(count(loss, logits, target) for loss in losses))
        losses = linear_cross_entropy, lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y)
        report(f"{name}, linear form", *(count(loss, x, weight, labels) for loss in losses))


if __name__ == "__main__":
    main()
