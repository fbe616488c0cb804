"""What several benchmarks share, beyond the benchmark command's contenders and workloads."""

import numpy as np

import fused_xent
from fused_xent.benchmark._contenders import OURS, contenders

THREADS = fused_xent.get_num_threads()


def label(shape):
    return " × ".join(map(str, shape))  # noqa: RUF001


def named(under=None, device="cpu"):
    return {contender.name: contender for contender in contenders(under, device)}


def checker(work, read=tuple, contender=OURS, slack=1):
    """Holds ours to the documented bound. For a peer, it tells a right result from a wrong one."""

    def check_copy(copy):
        np.testing.assert_array_equal(np.asarray(copy).view(work.type), work.arrays()[0])

    def check(result):
        errors = work.errors(*read(result))
        if contender.startswith(OURS):
            assert max(errors) <= work.bound()
        tolerance = slack * (2e-2 if work.type.itemsize == 2 else 1e-4)
        assert max(errors.loss, errors.all_rows) < tolerance

    return check if read else check_copy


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
