"""What several benchmarks share, beyond the benchmark command's contenders and workloads."""

import numpy as np

import fused_xent
from fused_xent.benchmark._contenders import contenders

THREADS = fused_xent.get_num_threads()


def label(shape):
    return " × ".join(map(str, shape))  # noqa: RUF001


def named(under=None, device="cpu"):
    return {contender.name: contender for contender in contenders(under, device)}


def checker(work, read=tuple, slack=1):
    """Tells a right result from a wrong one, for the peers too. The tests hold the bounds."""

    def check(result):
        errors = work.errors(*read(result))
        assert max(errors.loss, errors.all_rows) < slack * (
            2e-2 if work.type.itemsize == 2 else 1e-4
        )

    return check if read else lambda copy: np.testing.assert_equal(copy.nbytes, work.nbytes)


def bare_products(x, w, *other_layers):
    """Returns a call of a layer's three products and one of each other layer, and a check."""
    import torch

    x, w = x.detach(), w.detach()
    logits, grad_x, grad_w = x.new_empty(len(x), len(w)), torch.empty_like(x), torch.empty_like(w)

    def call():
        for hidden, weight in *other_layers, (x, w):
            torch.mm(hidden, weight.T, out=logits)
        return torch.mm(logits, w, out=grad_x), torch.mm(logits.T, x, out=grad_w)

    return call, lambda grads: np.testing.assert_array_equal(grads[0].isfinite(), True)
